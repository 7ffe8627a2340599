"""Runs each configuration in turn, prints its score, and fails if any answer breaks the worker's promise."""

import argparse
import gzip
import json
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from .comparison import Comparison
from .configurations import CONFIGURATIONS
from .events import EventLog
from .processes import BUILD, MODEL, SERVER, call_json, start_router, start_server

# The parts of /server_info that decide the plugin's options, for a recording's header.
SETTINGS = ("page_size", "enable_lora", "enable_hierarchical_cache", "hicache_write_policy")
SCHEDULER_SETTINGS = ("max_mamba_cache_size", "mamba_radix_cache_strategy")


def write_recording(path, configuration, server, lines):
    scheduler = server["internal_states"][0]
    pools = {key: size for key, size in scheduler["memory_usage"].items() if key.startswith("token_capacity")}
    config = {key: server[key] for key in SETTINGS}
    config["internal_states"] = [
        {key: scheduler[key] for key in SCHEDULER_SETTINGS} | {"memory_usage": pools}
    ]
    header = {
        "type": "header",
        "engine": "sglang",
        "version": server["version"],
        "model": MODEL,
        "block_size": server["page_size"],
        "about": f"{configuration.about}; with salts, bursts of concurrent requests and a flush.",
        "origin": f"A real server on a CPU, with the model {configuration.model} and stand-ins for some kernels. "
        "Each answer is a response's cached_tokens. `make live-sglang` records it.",
        "config": config,
    }
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *lines))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def run(name, environment, seed):
    """Return whether the configuration passed."""
    configuration = CONFIGURATIONS[name]
    with ExitStack() as stack:
        start_server(stack, name, configuration, environment)
        start_router(stack, name, configuration.ranks)
        comparison = Comparison(
            configuration, stack.enter_context(closing(EventLog(configuration.ranks))), seed
        )
        comparison.run()
        if configuration.can_be_recorded:
            path = BUILD / "recordings" / f"sglang-live-{name}.jsonl.gz"
            write_recording(path, configuration, call_json(f"{SERVER}/server_info"), comparison.lines)
    score, said = comparison.score, comparison.accuracies
    wrong = score["under"] + (score["over"] if configuration.accuracy == "exact" else 0)
    passed = not wrong and score["hit"] > 0 and said == {configuration.accuracy}
    # The multimodal model is there for its second start token, and no other may have one.
    passed = passed and bool(score["longer"]) == configuration.multimodal
    print(
        f"{name}: {score['exact']} exact, {score['over']} over, {score['under']} under; {score['hit']} had a hit; "
        f"kvbus said {' and '.join(sorted(said))}{'' if passed else '; FAILED'}"
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a virtual environment from install-sglang")
    parser.add_argument(
        "names", nargs="*", help=f"the configurations to run, of: {', '.join(CONFIGURATIONS)}"
    )
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - CONFIGURATIONS.keys():
        parser.error(f"there is no configuration {min(unknown)!r}; choose from {', '.join(CONFIGURATIONS)}")

    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped too
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    failed = []
    for name in args.names or CONFIGURATIONS:
        try:
            passed = run(name, args.environment.absolute(), args.seed)
        except (OSError, RuntimeError) as error:
            passed = False
            print(f"{name}: {error}; FAILED")
        failed += [] if passed else [name]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}; the logs are in {BUILD}")


main()
