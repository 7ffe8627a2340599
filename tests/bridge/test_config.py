import pytest

from kvbus import KvbusError
from kvbus.bridge.config import load
from kvbus.plugin import ZmqSource

CLEAN = """bus = "nats://bus:4222"

[[worker]]
engine = "vllm"
model = "org/model"
events = "tcp://gpu-1:5557"
replay = "tcp://gpu-1:5657"
ranks = 2
role = "prefill"
options.eagle = false
"""
URL = '[[worker]]\nengine = "vllm"\nurl = "http://gpu-1:8000"\n'


def read(tmp_path, text):
    path = tmp_path / "kvbus.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(path)


def test_rank_n_is_on_the_base_ports_plus_n(tmp_path):
    (instance,) = read(tmp_path, CLEAN).instances
    assert instance.name == "gpu-1:5557"
    assert instance.sources[1] == ZmqSource("tcp://gpu-1:5558", "tcp://gpu-1:5658", rank=1)


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    messy = CLEAN.replace("\n", "\r\n\r\n").replace('"vllm"', '"vLLM"').replace("prefill", "Prefill")
    messy = messy.replace("[[worker]]", "[[Worker]]").replace("events", "EVENTS").replace("tcp:", "TCP:")
    assert read(tmp_path, "\ufeff" + messy) == read(tmp_path, CLEAN)


def test_a_sidecar_is_named_by_the_url_that_it_advertises_and_no_login_is_published(tmp_path):
    (instance,) = read(tmp_path, URL + 'advertise_url = "http://me:secret@pod-7:8000/"').instances
    assert (instance.name, instance.advertised_url) == ("pod-7:8000", "http://pod-7:8000")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no workers; add a [[worker]]"),
        ("bus = ", "not valid TOML"),
        (URL.encode("utf-16"), "save it as UTF-8"),
        ('bus = "gpu-1:7600"\n' + URL, "`bus` is not a usable address; write it like tcp://"),
        ('bus = "tcp://gpu-1"\n' + URL, "`bus` must be a host and a port"),
        (URL.replace("[[worker]]", "[[workers]]"), "unknown key `workers`; did you mean `worker`?"),
        (URL.replace("[[worker]]", "[worker]"), "`worker`: expected `list`, got `table`"),
        (URL + 'modle = "m"', "worker 1: unknown key `modle`; did you mean `model`?"),
        (URL + 'role = "both"', "`role` has an unknown value; use one of: aggregated, decode, prefill"),
        (URL + "options.chunk_size = 0", "options: `chunk_size`: expected `int` >= 1"),
        (URL + "options.egle = true", "options: unknown key `egle`; did you mean `eagle`?"),
        (URL + 'replay = "tcp://gpu-1:5558"', "`replay` goes with a ZMQ `events` endpoint"),
        (URL + 'events = "tcp://*:5557"', "`events` has a wildcard host"),
        (URL + URL, "worker 2: the name 'gpu-1:8000' is taken"),
        (URL.replace("http://", ""), "`url` is not a usable address"),
        (URL.replace("vllm", "other"), "pip install './plugins/other"),
        (URL.replace("vllm", "vlm"), "did you mean `vllm`?"),
        ('[[worker]]\nurl = "http://a"', "`engine` is missing"),
        ('[[worker]]\nengine = "vllm"\nmodel = "m"', "`events` is missing"),
        (CLEAN.replace("5657", "5558"), "tcp://gpu-1:5558 is used twice"),
    ],
)
def test_a_wrong_config_names_the_file_the_key_and_the_remedy(tmp_path, text, words):
    with pytest.raises(KvbusError) as refusal:
        read(tmp_path, text)
    assert str(refusal.value).startswith(str(tmp_path / "kvbus.toml"))
    assert words in str(refusal.value)
