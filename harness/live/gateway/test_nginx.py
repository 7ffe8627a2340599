"""Real nginx before the router, over both versions of HTTP that it speaks to an upstream."""

import http.client
from contextlib import closing
from copy import copy

import pytest

from harness import BUILD
from harness.ports import free_ports
from harness.processes import Process
from harness.waiting import until
from support.rig import MODEL
from support.router import Router
from support.serving import Server

CONFIG = """
daemon off;
master_process off;
user root;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {router}; proxy_http_version {version}; proxy_buffering {buffering}; }}
    }}
}}
"""
STREAM = {"model": MODEL, "prompt": "hi", "stream": True}


@pytest.mark.parametrize("buffering", ["on", "off"])
@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_whole_stream_looks_whole_and_a_cut_one_looks_cut(processes, tmp_path, version, buffering):
    with Server() as engine:
        router = Router(processes, f"vllm={engine.url}").wait_for(1)
        client = copy(router)
        client.port = free_ports(1)
        config = tmp_path / "nginx.conf"
        config.write_text(
            CONFIG.format(port=client.port, router=router.url, version=version, buffering=buffering)
        )
        command = [BUILD / "nginx/usr/sbin/nginx", "-p", tmp_path, "-c", config, "-e", "stderr"]
        nginx = Process(command, tmp_path / "nginx.log")
        try:
            nginx.wait_for_port(client.port)
            assert client.complete().status == 200
            assert client.post("/v1/completions", **STREAM).raw.endswith(b"data: [DONE]\n\n")

            engine.fault = "hang_up_midway"
            with pytest.raises((http.client.IncompleteRead, http.client.RemoteDisconnected)):
                client.post("/v1/completions", **STREAM)

            for cancelled, fault in enumerate(("hold", "hold_midway"), engine.cancelled + 1):
                engine.fault = fault
                seen = len(engine.seen)
                with closing(client.send("POST", "/v1/completions", STREAM)):
                    until(lambda seen=seen: len(engine.seen) > seen)
                until(lambda cancelled=cancelled: engine.cancelled >= cancelled and router.booked() == 0)
        finally:
            engine.fault = None
            nginx.stop()
