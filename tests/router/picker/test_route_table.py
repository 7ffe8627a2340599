import pytest

from kvbus.http.errors import NotFound, WrongMethod
from kvbus.router.frontend import engine_routes
from kvbus.router.picker.route_table import RouteTable

TABLE = RouteTable(engine_routes.standard(["/v1/completions", "/v1/chat/completions", "/tokenize"]))


@pytest.mark.parametrize(
    "prefix", ["", "/team/llama", "/anthropic", "/v1", "/v1/models/a", "/a.b/my%20team/~c:1"]
)
def test_a_route_is_found_under_any_prefix(prefix):
    assert TABLE.find("POST", f"{prefix}/v1/chat/completions")[0].path == "/v1/chat/completions"
    assert TABLE.find("DELETE", f"{prefix}/v1/responses/resp_1")[1] == {"id": "resp_1"}


@pytest.mark.parametrize(
    "path",
    [
        "/team/llama/reset_prefix_cache",
        "/v1/completions/../../sleep",
        "/v1/completions/sleep",
        "/detokenize",
        "sleep/v1/completions",
        *(
            f"/sleep{mark}/v1/completions"
            for mark in ("#", ";", "%3F", "%23", "%2f..", "%00", "%253F", "\\", "/")
        ),
        *(f"/a/{dots}/tokenize" for dots in (".", "..", "%2e%2E")),
    ],
)
def test_no_path_can_lead_to_another_route_of_the_engine(path):
    with pytest.raises(NotFound):
        TABLE.find("POST", path)


@pytest.mark.parametrize("prefix", ["/metrics", "/metrics2", "/%6detrics/a", "/team/llama/metrics"])
def test_no_prefix_leads_to_an_engines_metrics(prefix):
    for method, ending in (("GET", "/version"), ("POST", "/v1/completions"), ("OPTIONS", "/tokenize")):
        with pytest.raises(NotFound, match="another prefix"):
            TABLE.find(method, prefix + ending)
    assert TABLE.find("GET", f"/team-metrics/v1/models{prefix}")[0].kind == "model"


def test_a_wrong_method_is_told_the_right_ones():
    with pytest.raises(WrongMethod, match="OPTIONS or POST"):
        TABLE.find("GET", "/team/v1/completions")
