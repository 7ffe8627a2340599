"""Workers on the command line, and endpoints as ports and lists."""

import pytest

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import load


def instance(argument):
    [config] = load(None, [argument]).instances
    return config


@pytest.mark.parametrize(
    ("settings", "endpoints"),
    [
        ("events=5567,replay=5568", [("gpu:5567", "gpu:5568")]),
        ("Events=5567, REPLAY=tcp://relay:1", [("gpu:5567", "relay:1")]),
        ("events=5557,replay=5657,ranks=2", [("gpu:5557", "gpu:5657"), ("gpu:5558", "gpu:5658")]),
        (
            "events=5557,events=tcp://b:5558,replay=5657,replay=tcp://b:5658",
            [("gpu:5557", "gpu:5657"), ("b:5558", "b:5658")],
        ),
    ],
)
def test_ports_and_lists_give_each_ranks_endpoints(settings, endpoints):
    sources = instance(f"vllm=http://gpu:8001,{settings}").sources
    assert [(s.rank, s.events, s.replay) for s in sources] == [
        (rank, f"tcp://{events}", f"tcp://{replay}") for rank, (events, replay) in enumerate(endpoints)
    ]


def test_a_port_that_the_bridge_binds_is_on_loopback():
    assert instance("vllm=http://gpu:8001,events=5567,bind=true").sources[0].events == "tcp://127.0.0.1:5567"


def test_other_keys_are_a_workers_or_the_plugins():
    config = instance("vllm=http://[::1]:8001/v1,name=left,role=Prefill,chunk_size=8192,eagle=false,events=7")
    assert (config.name, config.role, config.url) == ("left", "prefill", "http://[::1]:8001")
    assert (config.options.chunk_size, config.options.eagle, config.sources[0].events) == (
        8192,
        False,
        "tcp://[::1]:7",
    )


@pytest.mark.parametrize(
    "url", ["http://user:a,b=c@gpu:8000", "http://user:12,b=c@gpu", "http://gpu:8000/a,b"]
)
def test_a_comma_inside_a_url_stays_there(url):
    assert instance(f"vllm={url}").url == url


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("event=5567", "did you mean `events`"),
        ("chunksize=1", "did you mean `chunk_size`"),
        ("events=70000", "is not a port"),
        ("events=0", "is not a port"),
        ("events=", "`events`"),
        ("replay=5568", "goes with a ZMQ `events`"),
        ("events=1,events=2,ranks=3", "lists 2 endpoints for 3 ranks"),
        ("events=1,events=tcp://b:2,replay=5657", "`replay`"),
        ("name=a,name=b", "`name`"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(settings, words):
    with pytest.raises(KvbusError, match=words):
        instance(f"vllm=http://gpu:8001,{settings}")
