"""`match_batch`: the forms that its arguments take, and what it refuses. `match` gives the truth."""

import random
from array import array

import numpy as np
import pytest

import kvbus
from support.indexes import Fleet, flat
from support.indexes import kind as kind

rng = random.Random(0)
PROMPTS = [[rng.randrange(30_000) for _ in range(length)] for length in (70, 0, 300, 1, 33)] * 20
IMAGE = [kvbus.Media("cat", 40), kvbus.Media("dog", 3)]


@pytest.fixture
def fleet(kind):
    fleet = Fleet(kind)
    fleet.add("b", PROMPTS[0], 16)
    fleet.add("a", PROMPTS[2], 4, aliases=("any",))
    fleet.add("c", PROMPTS[2][:100], 1, model="other", aliases=("any",))
    fleet.add("d", PROMPTS[0], 8, adapter="sql", salt="s", media=IMAGE)
    return fleet


FORMS = {
    "lists": lambda: (PROMPTS, None),
    "an iterator of tuples": lambda: (map(tuple, PROMPTS), None),
    "arrays": lambda: ([np.array(prompt, np.int64) for prompt in PROMPTS], None),
    "a flat list": lambda: [part.tolist() for part in flat(PROMPTS)],
    "a flat buffer": lambda: [array("I", part) for part in flat(PROMPTS)],
    "strided": lambda: (flat(PROMPTS)[0].repeat(2)[::2], flat(PROMPTS)[1]),
} | {t: lambda t=t: flat(PROMPTS, t) for t in ("int16", "int32", "uint32", "int64", "uint64", ">i4")}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_prompts_gives_the_same_array(fleet, form):
    prompts, offsets = FORMS[form]()
    result = fleet.view.match_batch(prompts, model="m", offsets=offsets, threads=3)
    assert result.workers == ("a", "b", "c", "d")
    assert result.tokens.tolist() == [[0, 64, 0, 0], [0] * 4, [296, 0, 0, 0], [0] * 4, [0] * 4] * 20
    assert result.tokens[2][0] == result.tokens[2, 0] == 296


def test_each_prompt_can_have_its_own_scope_and_an_alias_can_name_two_models(fleet):
    result = fleet.view.match_batch(
        [PROMPTS[0], PROMPTS[2], PROMPTS[0], PROMPTS[0], PROMPTS[2]],
        model=["m", "any", "m", "m", "unknown"],
        adapter=[None, None, "sql", "sql", None],
        salt=[None, "", "s", "s", None],
        media=[(), (), IMAGE, IMAGE[1:], ()],
    )
    expected = [[0, 64, 0, 0], [296, 0, 100, 0], [0, 0, 0, 64], [0, 0, 0, 40], [0] * 4]
    assert result.tokens.tolist() == expected


def test_no_prompts_and_no_workers_give_empty_arrays(fleet, kind):
    assert fleet.view.match_batch([], model="m").tokens.shape == (0, 4)
    assert fleet.view.match_batch([], model=[], offsets=[0]).tokens.shape == (0, 4)
    assert fleet.view.match_batch([[], []], model="m").tokens.tolist() == [[0] * 4] * 2
    assert Fleet(kind).view.match_batch(PROMPTS, model="m").tokens.shape == (100, 0)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "words"),
    [
        ([1, 2, 3], {}, TypeError, "pass offsets="),
        (["some text"], {}, TypeError, "tokenize"),
        ([[1], [-1]], {}, ValueError, "outside 0 to"),
        (np.array([1] * 99 + [-1], np.int32), {"offsets": range(101)}, ValueError, "outside 0 to"),
        (np.array([-1] + [1] * 99, np.int32), {"offsets": [0, 100]}, ValueError, "outside 0 to"),
        (np.array([1, 2**32] * 50), {"offsets": range(101)}, ValueError, "outside 0 to"),
        (np.zeros(4), {"offsets": [0, 4]}, TypeError, "flat array of integers"),
        (np.zeros((2, 2), int), {"offsets": [0, 2]}, TypeError, "flat array of integers"),
        *[
            ([1, 2, 3], {"offsets": offsets}, ValueError, "rise from 0 to the number of tokens, 3")
            for offsets in ([], [0, 2], [1, 3], [0, 4], [0, 2, 1, 3], [0, -1, 3], [0.0, 3.0], 3)
        ],
        ([[1], [2]], {"salt": ["s"]}, ValueError, "2 prompts, but salt lists 1"),
        ([[1], [2]], {"adapter": 7}, TypeError, "must be a string"),
        ([[1], [2]], {"media": IMAGE}, TypeError, "a list of items for each prompt"),
        ([[1], [2]], {"threads": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_input_is_refused_and_harms_nothing(fleet, prompts, options, error, words):
    with pytest.raises(error, match=words):
        fleet.view.match_batch(prompts, model="m", **options)
    assert fleet.view.match_batch(PROMPTS[:1], model="m").tokens.tolist() == [[0, 64, 0, 0]]
