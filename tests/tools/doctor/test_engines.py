"""Each finding about an engine, from a stand-in that is set up wrongly in just that way."""

import json

import pytest

from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus
from support import sglang, trtllm, vllm
from support.doctoring import START, StandIn, config, doctor
from support.engines import CannedServer, ZmqEngine
from support.rig import MODEL

BRIEF = 1
STORE = vllm.batch(vllm.stored([1], vllm.A))


def test_a_sound_engine_passes_the_probe():
    with StandIn() as engine:
        report = doctor(engine.argument, "--probe", "--model", MODEL)
    assert (report.faults, report.warnings) == (set(), set())
    assert (
        "264 tokens, kvbus predicted 0 cached and then 260; the engine reported 0 and 260"
        in report["probe"]["text"]
    )


def test_coming_late_is_not_held_against_the_engine():
    late = vllm.batch(vllm.stored([2], vllm.B, parent=1))
    with StandIn(history=[STORE, late], keep=1) as engine:
        report = doctor(engine.argument)
    assert (report.faults, report.warnings, "events" in report) == (set(), set(), True)


def test_unreachable_url():
    done = kvbus("doctor", f"vllm=http://user:hunter2@127.0.0.1:{free_ports()}")
    assert done.returncode == 1
    assert "fault    unreachable: cannot reach" in done.stdout
    assert "fix: check that the engine runs there" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr


def test_unreachable_events(tmp_path):
    table = {"engine": "vllm", "model": MODEL, "events": free_endpoint()}
    assert doctor(*config(tmp_path, table), wait=0.1).faults == {"unreachable"}
    assert doctor(*config(tmp_path, table | {"bind": True}), wait=0.1).faults == {"unreachable"}


def test_the_wrong_port_is_given_the_right_one(tmp_path):
    with StandIn() as engine:
        table = {"engine": "vllm", "url": engine.url, "events": free_endpoint()}
        report = doctor(*config(tmp_path, table), wait=0.1)
    fix = f'set `events = "{engine.zmq.events}"` and `replay = "{engine.zmq.replay}"`'
    assert report["unreachable"]["fix"] == fix


def test_events_off():
    with StandIn(events=False) as engine:
        report = doctor(engine.argument)
    assert (report.faults, report.warnings) == (set(), {"events_off"})
    assert "--kv-events-config" in report["events_off"]["fix"]


def test_events_off_where_the_engine_does_not_admit_it():
    with StandIn() as engine:
        engine.source["endpoint"] = f"tcp://*:{free_ports()}"
        report = doctor(engine.argument, wait=0.1)
    assert report.faults == {"events_off"}
    assert "--kv-events-config" in report["events_off"]["fix"]


@pytest.mark.parametrize("has_url", [True, False])
def test_both_ends_connect_and_the_fix_works(tmp_path, has_url):
    with StandIn(connect=True, history=[STORE]) as engine:
        table = vllm.worker(engine.zmq, replay=True, url=engine.url if has_url else None)
        report = doctor(*config(tmp_path, table), wait=0.1)
        assert report.faults == {"both_connect"}
        assert "`bind = true`" in report["both_connect"]["fix"]
        assert "events" in doctor(*config(tmp_path, table | {"bind": True}))


@pytest.mark.parametrize(("has_url", "code"), [(True, "both_bind"), (False, "cannot_listen")])
def test_both_ends_bind(tmp_path, has_url, code):
    with StandIn() as engine:
        table = vllm.worker(engine.zmq, bind=True, url=engine.url if has_url else None)
        assert doctor(*config(tmp_path, table)).faults == {code}


def test_silence_is_a_fault_only_after_a_probe():
    with StandIn(publishes=False) as engine:
        idle = doctor(engine.argument, wait=BRIEF)
        probed = doctor(engine.argument, "--probe", wait=BRIEF)
    assert (idle.faults, idle.warnings) == (set(), {"silent"})
    assert probed.faults == {"silent", "probe_differs"}


def test_cannot_decode(tmp_path):
    with ZmqEngine(history=[b'{"another": "format"}']) as engine:
        report = doctor(*config(tmp_path, vllm.worker(engine, replay=True)))
    assert (report.faults, "silent" in report) == ({"cannot_decode"}, False)


@pytest.mark.parametrize("has_url", [True, False])
def test_wrong_topic(tmp_path, has_url):
    with StandIn(topic=b"kv-events", history=[] if has_url else [STORE]) as engine:
        table = vllm.worker(engine.zmq, replay=True, topic="kv", url=engine.url if has_url else None)
        report = doctor(*config(tmp_path, table), wait=BRIEF)
    assert (report.faults, report.warnings) == ({"wrong_topic"}, set())
    assert '`topic = "kv-events"`' in report["wrong_topic"]["fix"]


def test_wrong_model(tmp_path):
    with StandIn(history=[STORE]) as engine:
        assert (
            "did you mean `org/model`?"
            in doctor(engine.argument, "--model", "org/Model")["wrong_model"]["fix"]
        )
        assert "--adapter" in doctor(engine.argument, "--model", "sql")["wrong_model"]["fix"]
        renamed = doctor(*config(tmp_path, {"engine": "vllm", "url": engine.url, "model": "other"}))
    assert (renamed.faults, renamed.warnings) == (set(), {"wrong_model"})


def test_an_engine_that_names_no_model():
    with trtllm.TrtllmServer(models=False) as engine:
        assert doctor(f"trtllm={engine.url}")["bad_config"]["fix"] == "set `model`"


def test_no_replay(tmp_path):
    with StandIn() as engine:
        left_out = doctor(*config(tmp_path, vllm.worker(engine.zmq, url=engine.url)), wait=BRIEF)
        engine.source["replay_endpoint"] = free_endpoint()
        dead = doctor(engine.argument, "--probe")
    assert left_out["no_replay"]["fix"] == f'set `replay = "{engine.zmq.replay}"`'
    assert "does not answer" in dead["no_replay"]["text"]
    assert dead.faults == set()


@pytest.mark.parametrize("tapped", [False, True])
def test_a_window_model_with_no_tap(tapped):
    events = [sglang.stored(vllm.A), *([sglang.report()] if tapped else [])]
    with ZmqEngine(history=[vllm.batch(*events)]) as sockets:
        published = {"publisher": "zmq", "endpoint": sockets.events, "replay_endpoint": sockets.replay}
        scheduler = {"memory_usage": {"token_capacity_swa": 512}, "max_mamba_cache_size": None}
        pools = {"internal_states": [scheduler]}
        routes = {
            "/server_info": {"version": "1.0.1", "kv_events_config": published | {"bind": True}} | pools,
            "/model_info": {"model_path": MODEL, "architectures": ["GptOssForCausalLM"]},
        }
        with CannedServer(routes) as engine:
            report = doctor(f"sglang={engine.url}")
    assert report.warnings == (set() if tapped else {"inexact"})
    assert tapped or (
        "sliding-window" in report["inexact"]["text"] and "kvbus-sglang" in report["inexact"]["fix"]
    )


@pytest.mark.parametrize("salts", [[], ["tenant-a"]])
def test_unknown_scopes(tmp_path, salts):
    with trtllm.TrtllmServer(trtllm.V2) as engine:
        engine.send(trtllm.V2.created(), trtllm.V2.stored(trtllm.PROMPT, salt="tenant-a"))
        report = doctor(*config(tmp_path, engine.worker(salts=salts)), "--poll")
    assert ("unknown_scopes" in report) == (not salts)
    assert "tenant-a" not in json.dumps(report)


def test_a_polled_engine_is_read_only_when_asked_and_then_with_a_warning():
    with trtllm.TrtllmServer() as engine:
        engine.send(trtllm.V1.created())
        assert doctor(f"trtllm={engine.url}", "--probe").warnings == {"not_read"}
        assert len(engine.drain()) == 1
        engine.send(trtllm.V1.stored(trtllm.PROMPT))
        assert "away from any running bridge" in kvbus("doctor", f"trtllm={engine.url}", "--poll").stderr
        assert engine.drain() == []


def test_a_second_poller_shows_as_lost_events():
    with trtllm.TrtllmServer() as engine:
        engine.send(trtllm.V1.created())
        engine.ids[None] += 1
        engine.send(trtllm.V1.stored(trtllm.PROMPT))
        assert "lost_events" in doctor(f"trtllm={engine.url}", "--poll").warnings


@pytest.mark.parametrize(
    ("settings", "faults", "warnings"),
    [
        ({"report": lambda hit: None}, set(), {"no_cached_tokens"}),
        ({"report": lambda hit: hit or None}, set(), set()),
        ({"report": lambda hit: hit and hit + 3}, set(), set()),  # part of a block
        ({"report": lambda hit: hit and hit + 4}, {"probe_differs"}, set()),
        ({"report": lambda hit: hit and hit - 1}, {"probe_differs"}, set()),
        ({"caches": False}, {"cache_off", "silent"}, set()),
    ],
)
def test_the_probe_against_what_the_engine_reports(settings, faults, warnings):
    with StandIn(**settings) as engine:
        report = doctor(engine.argument, "--probe", wait=BRIEF if "caches" in settings else 20)
    assert (report.faults, report.warnings) == (faults, warnings)


def test_a_probe_needs_a_url(tmp_path, engine):
    assert doctor(*config(tmp_path, vllm.worker(engine)), "--probe").faults == {"cannot_probe"}


def test_a_prompt_without_its_template(tmp_path):
    text = "Twelve bytes and then some"
    request = tmp_path / "request.json"
    body = json.dumps({"messages": [{"role": "user", "content": text}]}, indent=1)
    request.write_bytes(f"\ufeff{body}\n\n".replace("\n", "\r\n").encode())
    whole = START + list(text.encode())
    with StandIn() as engine:
        engine.serve(whole)

        def ask(tokens):
            return doctor(engine.argument, "--request", request, "--tokens", tokens)

        bare, edited, right = ask(list(text.encode())), ask([*whole[:9], 0, *whole[10:]]), ask(whole)
        alone = doctor(engine.argument, "--request", request)
        salted = doctor(engine.argument, "--tokens", whole, "--salt", "s")
        engine.tokenize = None
        assert ask(whole).faults == {"cannot_tokenize"}
    assert (bare.faults, bare.warnings) == ({"prompt_differs"}, {"nothing_matches"})
    assert "first differ at token 9, in block 2" in edited["prompt_differs"]["text"]
    assert (
        "matches 8 of 29 tokens (exact): it does not hold the block of tokens 8 to 11"
        in edited["explain"]["text"]
    )
    assert (right.faults, right.warnings, salted.warnings) == (set(), set(), {"nothing_matches"})
    assert "matches 28 of 29" in alone["explain"]["text"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--tokens", "hello"], "give token ids"),
        (["--salt", "s"], "there is no prompt"),
        (["--request", __file__], "is not a request"),
    ],
)
def test_bad_questions(arguments, words):
    done = kvbus("doctor", "--bus", free_endpoint(), *arguments)
    assert (done.returncode, words in done.stderr) == (2, True)
