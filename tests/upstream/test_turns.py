import pytest

from kvbus.upstream.turns import read_turns


@pytest.mark.parametrize("later", ["hello", [{"type": "text", "text": "hello"}]])
def test_a_turn_is_known_again_once_its_cache_mark_has_moved_on(later):
    def digests(content):
        return read_turns({"messages": [{"role": "user", "content": content}]}).digests

    marked = [{"type": "text", "cache_control": {"type": "ephemeral"}, "text": "hello"}]
    assert digests(marked) == digests(later) != digests("goodbye")
