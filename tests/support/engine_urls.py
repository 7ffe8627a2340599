"""A local stand-in for each kind of engine that the manual and the manifests name."""

import json
import subprocess
import sys
from contextlib import contextmanager

from harness.ports import free_ports
from harness.waiting import listening, until
from support.engines import CannedServer, ZmqEngine
from support.manual import ROOT
from support.rig import MODEL
from support.serving import Server
from support.sglang import server_info
from support.trtllm import V1, TrtllmServer

TOY = ROOT / "examples/toy-plugin"


def vllm():
    return Server(adapters=("sql", "sql-lora"))


@contextmanager
def engine_url(kind):
    """A new engine of this kind."""
    if kind == "vllm":
        with vllm() as server:
            yield server.url
    elif kind == "sglang":
        with ZmqEngine() as sockets:
            events = {"publisher": "zmq", "endpoint": sockets.events, "replay_endpoint": sockets.replay}
            settings = json.dumps(events).replace("127.0.0.1", "*")
            info = server_info(served_model_name=MODEL, kv_events_config=settings)
            with CannedServer({"/server_info": info}) as server:
                yield server.url
    elif kind == "trtllm":
        with TrtllmServer() as server:
            server.send(V1.created())
            yield server.url
    else:
        assert kind == "toy", f"there is no stand-in for the engine {kind}"
        port = free_ports(1)
        with subprocess.Popen([sys.executable, TOY / "toy_engine.py", "serve", str(port)]) as process:
            try:
                until(lambda: listening(port), "the toy engine")
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()
