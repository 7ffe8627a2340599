"""Real Envoy, on the config that the project ships or on a variant of it."""

import json
from contextlib import suppress
from urllib.request import urlopen

import yaml

from harness import ROOT
from harness.ports import free_ports
from harness.processes import Process
from harness.waiting import PATIENCE, until
from support.router import Router

PROGRAM = ROOT / "build/envoy/envoy"
DESTINATION = "x-gateway-destination-endpoint"


def _typed(kind, **fields):
    return {"name": kind, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}}


def _address(endpoint):
    host, _, port = endpoint.rpartition(":")
    return {"socket_address": {"address": host, "port_value": int(port)}}


def _members(endpoints):
    return [{"lb_endpoints": [{"endpoint": {"address": _address(each)}} for each in endpoints]}]


def config(pickers, *, pool=None, subset_header=None, **modes):
    """deploy/envoy/envoy.yaml with these pickers, each given as IP:PORT.

    With `pool`, a list of engines' IP:PORT, it is wired as Kubernetes gateways are: by the `override_host` policy,
    which reports who served and can try fallbacks. `subset_header` names a request header that becomes the subset
    hint. `modes` replace those of the `processing_mode`.
    """
    whole = yaml.safe_load((ROOT / "deploy/envoy/envoy.yaml").read_text())
    engines, picker = whole["static_resources"]["clusters"]
    manager = whole["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    picker["load_assignment"]["endpoints"] = _members(pickers)
    manager["http_filters"][0]["typed_config"]["processing_mode"] |= modes
    if subset_header:
        hint = {"metadata_namespace": "envoy.lb.subset_hint", "key": f"{DESTINATION}-subset"}
        rules = [{"header": subset_header, "on_header_present": hint}]
        manager["http_filters"].insert(
            0, _typed("filters.http.header_to_metadata.v3.Config", request_rules=rules)
        )
    if pool:
        round_robin = _typed("load_balancing_policies.round_robin.v3.RoundRobin")
        policy = _typed(
            "load_balancing_policies.override_host.v3.OverrideHost",
            override_host_sources=[{"metadata": {"key": "envoy.lb", "path": [{"key": DESTINATION}]}}],
            selected_host_key={"key": "envoy.lb", "path": [{"key": f"{DESTINATION}-served"}]},
            fallback_policy={"policies": [{"typed_extension_config": round_robin}]},
        )
        for key in ("type", "lb_policy", "original_dst_lb_config"):
            del engines[key]
        engines["load_assignment"] = {"cluster_name": "engines", "endpoints": _members(pool)}
        engines["load_balancing_policy"] = {"policies": [{"typed_extension_config": policy}]}
        route = manager["route_config"]["virtual_hosts"][0]["routes"][0]["route"]
        route["retry_policy"] = {"retry_on": "connect-failure", "num_retries": 2}
    return whole


class Envoy(Router):
    """Runs a `config` on free ports, with its files in `folder`. Use it in `with`, and send requests as to a router."""

    def __init__(self, whole, folder):
        assert PROGRAM.exists(), "Envoy is not installed; run: make build/envoy/envoy"
        self.port, self.headers = free_ports(2), {}
        self.url, self._admin = f"http://127.0.0.1:{self.port}", f"127.0.0.1:{self.port + 1}"
        whole["static_resources"]["listeners"][0]["address"] = _address(f"127.0.0.1:{self.port}")
        path = folder / f"envoy-{self.port}.json"
        path.write_text(json.dumps(whole | {"admin": {"address": _address(self._admin)}}))
        command = [PROGRAM, "-c", path, "--concurrency", "1", "--disable-hot-restart", "-l", "warn"]
        self.process = Process(command, path.with_suffix(".log"))

    def healthy_pickers(self):
        assert self.process.poll() is None, self.process.log
        with suppress(OSError):
            if self._ask_admin("ready").startswith("LIVE"):
                return int(self._ask_admin("stats?filter=^cluster.picker.membership_healthy$").split()[1])
        return 0

    def wait_for_pickers(self, count):
        until(lambda: self.healthy_pickers() == count, f"Envoy to find {count} healthy pickers")

    def _ask_admin(self, path):
        with urlopen(f"http://{self._admin}/{path}", timeout=PATIENCE) as response:
            return response.read().decode()

    def __enter__(self):
        try:
            until(self.healthy_pickers, "Envoy to find a healthy picker")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.stop()
