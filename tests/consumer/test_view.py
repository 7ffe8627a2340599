import pytest

from support.rig import MODEL
from support.vllm import END, A, B, C, Vllm, removed, stored


def test_an_unknown_model_gives_nothing_and_one_warning_with_the_known_ones(caplog):
    view = Vllm(stored([1], A)).view
    assert [view.match(A + END, model="other") for _ in range(3)] == [{}] * 3
    assert caplog.messages == [f"no worker serves the model 'other'; the models are: {MODEL}"]


@pytest.mark.parametrize(
    ("prompt", "scope", "tokens", "reason"),
    [
        (A + C + END, {}, 16, "does not hold the block of tokens 16 to 31"),
        (A + B, {}, 16, "the 1 that the engine always computes"),
        (A + B, {"salt": "s"}, 0, "does not hold the first 16 tokens under this adapter, salt and media"),
        (A + B, {"model": "other"}, 0, f"it serves '{MODEL}', not 'other'"),
    ],
)
def test_explain_says_how_far_and_why(prompt, scope, tokens, reason):
    explanation = Vllm(stored([1, 2], A + B)).view.explain(prompt, **{"model": MODEL} | scope)["w"]
    assert (explanation.tokens, explanation.accuracy) == (tokens, "exact")
    assert reason in explanation.reason


def test_explain_names_a_missing_state_and_a_lost_engine():
    rig = Vllm(stored([1, 2, 3], A + B + C, kv_cache_spec_kind="mamba"), removed(2))
    assert (
        "first 32 tokens, but lacks the window or state" in rig.view.explain(A + B + END, MODEL)["w"].reason
    )
    rig.feed.on_connection(False, 0)
    assert rig.status.state == "down"
    assert "lost touch with the engine" in rig.view.explain(A + END, MODEL)["w"].reason
