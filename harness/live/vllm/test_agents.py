"""The real `claude` and `codex`, set up as in docs/guides/agents.md, before two servers with default flags."""

import json
import os
import subprocess
from itertools import pairwise

import pytest

from harness import BUILD
from harness.engines.vllm import BLOCK_SIZE, Vllm
from harness.router import PATIENT, ROUTER, start_router
from harness.traffic import MODEL
from harness.waiting import until

PROGRAMS = BUILD / "agents/node_modules/.bin"
FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
KEY = "an-agents-key"
TASK = "Count to 400, three times."
CODEX_CONFIG = f"""
model = "{MODEL}"
model_provider = "kvbus"

[model_providers.kvbus]
name = "kvbus"
base_url = "{ROUTER}/v1"
env_key = "ROUTER_KEY"
"""


@pytest.fixture(scope="module")
def servers(shared_processes):
    started = [Vllm(shared_processes, "agent", blocks=8192, number=number, flags=FLAGS) for number in (1, 2)]
    return [server.wait() for server in started]


def run_claude(home):
    variables = {
        "ANTHROPIC_BASE_URL": ROUTER,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
    }
    return run(home, variables, "claude", "--print", TASK, "--allowedTools", "Bash(seq *)")


def run_codex(home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG)
    return run(home, {"ROUTER_KEY": KEY}, "codex", "exec", "--skip-git-repo-check", TASK)


def run(home, variables, program, *arguments):
    """With an empty home, and nothing of this process's environment but the path."""
    variables = variables | {"HOME": str(home), "PATH": os.defpath}
    command = [PROGRAMS / program, *arguments]
    return subprocess.run(
        command,
        cwd=home,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )


@pytest.mark.parametrize("run_agent", [run_claude, run_codex])
def test_every_later_turn_of_a_conversation_with_tools_reaches_its_cache(
    processes, servers, tmp_path, run_agent
):
    (home := tmp_path / "home").mkdir()
    (keys := tmp_path / "keys").write_text(KEY)
    log = tmp_path / "access.jsonl"
    flags = "--alias", "claude-*", "--api-keys", keys, "--access-log", log
    engines = [server.argument for server in servers]
    start_router(processes, *engines, *PATIENT, *flags, serving=2)

    done = run_agent(home)
    assert "The numbers are all there." in done.stdout, done.stdout + done.stderr

    def turns():
        lines = map(json.loads, log.read_text().splitlines())
        return [line for line in lines if (line["prompt_tokens"] or 0) > 2000]  # an aside is far shorter

    until(lambda: len(turns()) == 4, log.read_text)
    for turn in turns():
        print({key: turn[key] for key in ("worker", "prompt_tokens", "predicted_tokens", "reported_tokens")})
    for earlier, later in pairwise(turns()):
        assert later["prompt_tokens"] > earlier["prompt_tokens"] + 800, (
            "the command's output is in the prompt"
        )
        assert later["reported_tokens"] >= earlier["prompt_tokens"] - 2 * BLOCK_SIZE
        assert later["predicted_tokens"] == later["reported_tokens"]
