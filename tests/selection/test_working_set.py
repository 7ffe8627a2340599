from hypothesis import given
from hypothesis import strategies as st

from kvbus.selection.working_set import WorkingSet, segments_of


def hashes(*parts):
    """Each part is a name and a number of blocks. A block's hash covers all before it."""
    blocks = [name for name, length in parts for _ in range(length)]
    return [hash(tuple(blocks[: end + 1])) for end in range(len(blocks))]


@given(st.integers(0, 200), st.lists(st.integers(1, 200), min_size=1, max_size=5))
def test_a_shared_prefix_counts_once_within_the_length_of_a_segment(shared, own_lengths):
    working_set = WorkingSet()
    for number, length in enumerate(own_lengths):
        working_set.begin(segments_of(hashes(("system", shared), (number, length)), 1))
    distinct = shared + sum(own_lengths)
    assert distinct - len(own_lengths) * shared / 4 <= working_set.tokens(0) <= distinct


def test_a_conversation_keeps_its_space_while_it_runs_and_for_a_while_after():
    working_set = WorkingSet()
    first, second = (segments_of(hashes(("chat", blocks)), 64) for blocks in (100, 150))
    working_set.touch(first, now=1)
    working_set.begin(second)
    assert working_set.tokens(used_since=50) == 150 * 64
    working_set.end(second, now=60)
    assert [working_set.tokens(used_since) for used_since in (60, 61)] == [150 * 64, 0]
