import pytest

from kvbus_trtllm import Options
from kvbus_trtllm.releases import BLOCKS, GATHERS
from support.discovery import discover_at
from support.rig import MODEL
from support.trtllm import V2, TrtllmServer


def test_the_server_outranks_the_configured_block_size_and_its_queue_is_not_drained():
    with TrtllmServer(V2) as server:
        server.send(V2.created())
        found = discover_at("trtllm", server.url, tokens_per_block=32)
        assert (found.models, [each.events for each in found.sources]) == (
            [MODEL],
            [f"{server.url}/kv_cache_events"],
        )
        assert found.options == Options(tokens_per_block=4, hash_algo="v2_sha256")
        assert len(server.drain()) == 1


@pytest.mark.parametrize("info", [None, {}, {"kv_cache_hash_algo": "auto", "tokens_per_block": None}])
def test_what_the_server_does_not_say_is_left_to_the_options_and_the_events(info):
    with TrtllmServer(models=False) as server:
        server.routes["/server_info"] = info
        found = discover_at("trtllm", server.url, tokens_per_block=32)
        assert (found.models, found.options) == ([], Options(tokens_per_block=32))


@pytest.mark.parametrize(
    ("version", "wait"),
    [
        *(({"version": each}, GATHERS) for each in ("0.21.0", "1.0.0", "1.1.0rc5")),
        *(({"version": each}, BLOCKS) for each in ("1.2.0", "1.2.0rc6.post2", "v1.2.1")),
        *(({"version": each}, None) for each in ("1.3.0rc2", "1.10.0", "2.0.0", "dev", None)),
        (None, None),
        ("not JSON", None),
    ],
)
def test_the_release_says_how_a_poll_is_expected_to_wait(version, wait):
    with TrtllmServer() as server:
        server.routes["/version"] = version
        assert [source.wait for source in discover_at("trtllm", server.url).sources] == [wait]
