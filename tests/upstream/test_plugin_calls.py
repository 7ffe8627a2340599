from kvbus.upstream.plugin_calls import dialect_of


def test_a_dialect_is_not_asked_about_an_api_that_it_does_not_know():
    body = {"prompt": "hi"}
    assert dialect_of("vllm", "completions").tokenize(body) == ("/tokenize", body)
    assert dialect_of("vllm", "of a later release").tokenize(body) is None
