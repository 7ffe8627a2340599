"""The tap's render routes never stop a server from starting. `make live-vllm PART=shapes` checks their tokens."""

import sys
from types import SimpleNamespace

import pytest

from kvbus_vllm_tap import rendering


@pytest.mark.parametrize(
    ("version", "has_own_routes", "logged"),
    [
        ("0.99.0", False, "rendering is off: it knows vLLM 0.30"),
        ("0.36.0", False, "rendering is off: it met an error (ModuleNotFoundError)"),
        ("0.36.0", True, ""),
    ],
    ids=["an unknown release", "other modules than expected", "--enable-scale-out"],
)
def test_only_vllms_own_routes_are_added(monkeypatch, caplog, version, has_own_routes, logged):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    routers = []
    flags = SimpleNamespace(enable_scale_out=has_own_routes, tokens_only=False)
    app = SimpleNamespace(state=SimpleNamespace(args=flags), include_router=routers.append)
    factories = SimpleNamespace(register_scale_out_api_routers=lambda app, _: app.include_router("vLLM's"))
    rendering.add_routes_at_start(factories)
    factories.register_scale_out_api_routers(app, ("generate",))
    assert routers == ["vLLM's"]
    assert logged in caplog.text if logged else not caplog.text
