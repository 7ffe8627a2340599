"""Lists the routes and metrics that a running router and its bridge serve, as a surface."""

from contextlib import ExitStack
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from harness.ports import free_ports
from harness.processes import toml
from harness.waiting import PATIENCE, until
from support.router import Router
from support.serving import Server

# The bridge has no document that lists its routes.
_BRIDGE_ROUTES = ("/health", "/ready", "/metrics")


def of_servers(processes, folder):
    with ExitStack() as stack:
        server, port, config = Server(), free_ports(), folder / "served.toml"
        stack.callback(server.stop)
        config.write_text(toml({"metrics": port}, [{"engine": "vllm", "url": server.url}]))
        router = Router(processes, "--config", config).wait_for(1)
        # A counter shows its labels only once it has counted. A batch of prompts is not tokenized.
        assert router.complete().status == 200
        server.fault = 400
        assert router.complete(["one", "two"]).status == 400
        until(lambda: router.metric("comparisons_total") and router.metric("untokenized_total"))

        pages = {path: _get(f"http://127.0.0.1:{port}{path}") for path in _BRIDGE_ROUTES}
        facts = [
            *(f"bridge GET {path}" for path in pages),
            *_routes(router.get("/openapi.json").json),
            *_metrics(pages["/metrics"]),
            *_metrics(_get(f"{router.url}/metrics")),
        ]
    return dict.fromkeys(sorted(facts), True)


def _get(url):
    with urlopen(url, timeout=PATIENCE) as response:
        return response.read().decode()


def _routes(document):
    def fields(schema, path=""):
        """Gives the dotted name of each field at any depth. A star stands for any key or index."""
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for name, inner in schema.get("properties", {}).items():
            yield path + name
            yield from fields(inner, f"{path}{name}.")
        for inner in schema.get("anyOf", ()):
            yield from fields(inner, path)
        for inner in (schema.get("items"), schema.get("additionalProperties")):
            yield from fields(inner, f"{path}*.") if isinstance(inner, dict) else ()

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"router {method.upper()} {path}")
            bodies = {f"answers {status} with": body for status, body in operation["responses"].items()}
            for verb, body in (bodies | {"takes": operation.get("requestBody", {})}).items():
                schema = body.get("content", {}).get("application/json", {}).get("schema", {})
                yield from (f"{route} {verb} {name}" for name in fields(schema))


def _metrics(text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("kvbus_") and not family.name.endswith("_created"):
            yield f"metric {family.name} is a {family.type}"
            for sample in family.samples:
                yield f"metric {sample.name}"
                yield from (f"metric {sample.name} has the label {label}" for label in sample.labels)
