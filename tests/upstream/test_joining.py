from kvbus.plugin import Media
from kvbus.upstream.tokenizer.joining import join
from kvbus.upstream.tokenizer.routes import Tokens

OLD_END, OPENING = list(range(100, 120)), [1, 2]


def test_the_new_turns_media_keep_their_places_in_the_whole_prompt():
    prompt = Tokens([*range(1000, 2000), *OLD_END, *OPENING], [Media("old", 5)])
    new = Tokens([7, *OLD_END, 9, 50, 50, *OPENING], [Media("in the excerpt", 0), Media("new", 22)])
    joined = join(prompt, [7, *OLD_END, *OPENING], new, is_text=False)
    assert list(joined.ids) == [*range(1000, 2000), *OLD_END, 9, 50, 50, *OPENING]
    assert joined.media == [Media("old", 5), Media("new", 1021)]


def test_an_excerpt_that_ends_otherwise_than_the_old_prompt_proves_nothing():
    prompt = Tokens([*range(1000, 2000), *OLD_END[:-1], 0, *OPENING], [])
    assert join(prompt, [*OLD_END, *OPENING], Tokens([*OLD_END, 9], []), is_text=False) is None
