"""A stand-in for the Kubernetes API server, which lists and watches Pods, InferencePools and their rules over HTTP."""

import asyncio
import json
import time

from aiohttp import web

from support.engines import CannedServer

NAMESPACE, TOKEN = "serving", "a-token"
_GROUPS = {"pods": "/api/v1", "inferencepools": "/apis/inference.networking.k8s.io/v1"}
_ATTACHED_GROUP = "/apis/llm-d.ai/v1alpha2"  # it has no CRDs of the older group


def pod(name, ip="127.0.0.1", *, ready=True, terminating=False, phase="Running", labels=None, **metadata):
    metadata |= {"name": name, "uid": f"uid-{name}", "labels": labels or {"app": "llm"}}
    metadata |= {"deletionTimestamp": "2026-01-01T00:00:00Z"} if terminating else {}
    conditions = [{"type": "PodScheduled", "status": "True"}, {"type": "Ready", "status": str(ready)}]
    return {
        "kind": "Pod",
        "metadata": metadata,
        "status": {"phase": phase, "podIP": ip, "conditions": conditions},
    }


def pool(name, ports, **labels):
    spec = {"selector": {"matchLabels": labels}, "targetPorts": [{"number": port} for port in ports]}
    return {"kind": "InferencePool", "metadata": {"name": name}, "spec": spec}


def model_rewrite(name, pool_name, *rules, created="2026-01-01T00:00:00Z"):
    """A rule is the names that it matches, and the weight of each target."""
    rules = [
        {
            "matches": [{"model": {"type": "Exact", "value": each}} for each in names],
            "targets": [{"modelRewrite": target, "weight": weight} for target, weight in targets.items()],
        }
        for names, targets in rules
    ]
    return {
        "kind": "InferenceModelRewrite",
        "metadata": {"name": name, "creationTimestamp": created},
        "spec": {"poolRef": {"name": pool_name}, "rules": rules},
    }


def objective(name, pool_name, priority):
    spec = {"poolRef": {"name": pool_name}, "priority": priority}
    return {"kind": "InferenceObjective", "metadata": {"name": name}, "spec": spec}


class KubernetesServer(CannedServer):
    """It writes its `kubeconfig`, and has one namespace.

    Attributes:
        refusal: None, or the HTTP status of every answer.
        refusal_headers: The headers of those answers.
        forbidden: The plural of a kind that it does not let be read.
        asked: The query of each request.
        listings: How many listings of Pods and pools it has given.
        watches: How many watches of those are open.
        watched_from: The version at which each of them began.
    """

    def __init__(self, folder):
        self.refusal, self.listings, self.watches, self.watched_from = None, 0, 0, []
        self.refusal_headers, self.forbidden, self.asked = {}, None, []
        self._objects, self._changes, self._oldest = {}, [], 0
        super().__init__({})
        self.kubeconfig = folder / "kubeconfig"
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": self.url}}],
            "users": [{"name": "c", "user": {"token": TOKEN}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": NAMESPACE}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def put(self, item):
        self._call(self._change(item, item))

    def delete(self, item, *, unseen=False):
        """With `unseen`, the history up to here is compacted before any watch can report it."""
        self._call(self._change(item, None, unseen))

    def go_down(self):
        """It cuts its watches and stops listening. Its objects can still be changed."""
        self._call(self._cut_watches())
        self._call(self._runner.cleanup())

    def come_back(self):
        self._call(self._start("127.0.0.1", None))

    def stop(self):
        self._call(self._cut_watches())  # which would never finish
        super().stop()

    async def _cut_watches(self):
        for connection in self._runner.server.connections:
            connection.force_close()

    async def _change(self, item, after, unseen=False):
        key = item["kind"], item["metadata"]["name"]
        self._changes.append((self._objects.get(key), after))
        self._objects[key] = after
        if unseen:
            self._oldest = len(self._changes)

    async def _handle(self, request):
        *_, namespace, plural = request.path.split("/")
        self.asked.append(request.query)
        if request.path != f"{_GROUPS.get(plural, _ATTACHED_GROUP)}/namespaces/{namespace}/{plural}":
            return web.Response(text="404 page not found", status=404)
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return web.json_response(_status(401), status=401)
        if code := self.refusal or (403 if namespace != NAMESPACE or plural == self.forbidden else None):
            return web.json_response(_status(code), status=code, headers=self.refusal_headers)
        if request.query.get("watch"):
            return await self._watch(request)
        self.listings += plural in _GROUPS
        items = [item for item in self._objects.values() if _selects(request, item)]
        return web.json_response({"items": items, "metadata": {"resourceVersion": f"v{len(self._changes)}"}})

    async def _watch(self, request):
        version, response = int(request.query["resourceVersion"].removeprefix("v")), web.StreamResponse()
        await response.prepare(request)

        async def send(kind, item):
            await response.write(json.dumps({"type": kind, "object": item}).encode() + b"\n")

        is_counted = request.url.name in _GROUPS
        self.watches += is_counted
        self.watched_from += [version] * is_counted
        ends_at = time.monotonic() + float(request.query["timeoutSeconds"])
        try:
            while version >= self._oldest:
                if version == len(self._changes) and time.monotonic() > ends_at:
                    if request.query.get("allowWatchBookmarks") == "true":
                        await send("BOOKMARK", {"metadata": {"resourceVersion": f"v{version}"}})
                    return response
                if version == len(self._changes):
                    await asyncio.sleep(0.002)
                    continue
                before, after = (item if _selects(request, item) else None for item in self._changes[version])
                version += 1
                if item := after or before:
                    item = item | {"metadata": item["metadata"] | {"resourceVersion": f"v{version}"}}
                    await send("DELETED" if not after else "MODIFIED" if before else "ADDED", item)
            await send("ERROR", _status(410))
            return response
        finally:
            self.watches -= is_counted


def _status(code):
    return {"kind": "Status", "status": "Failure", "code": code, "message": "the server's words"}


def _selects(request, item):
    if not item or f"{item['kind'].lower()}s" != request.url.name:
        return False
    metadata, query = item["metadata"], request.query
    have = {f"{key}={value}" for key, value in metadata.get("labels", {}).items()}
    asked = query.get("labelSelector") or query.get("fieldSelector")
    return not asked or set(asked.split(",")) <= {*have, f"metadata.name={metadata['name']}"}
