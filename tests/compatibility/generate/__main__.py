import sys
import tempfile
from pathlib import Path

import kvbus
from compatibility import served, surface
from compatibility.client import Client
from compatibility.folders import HOME, write
from compatibility.generate import checkpoints, excerpts, stream
from compatibility.replaying import meaning_of
from harness.ports import free_endpoint
from harness.processes import Processes


def generate(release, processes, scratch):
    write(release / "surface/library.json", surface.of_library())
    write(release / "surface/options.json", surface.of_options())
    write(release / "surface/commands.json", surface.of_commands())
    write(release / "surface/served.json", served.of_servers(processes, scratch))

    traffic, folder = excerpts.all_traffic(), release / "checkpoints"
    for name, each in traffic.items():
        write(release / f"traffic/{name}.json.gz", each)
    checkpoints.write_checkpoints(processes, traffic, folder)
    write(release / "resumed.json", checkpoints.resumed_from(processes, traffic, folder, scratch))
    write(release / "stream.json", stream.capture(processes, traffic))

    with Client(sys.executable, release, free_endpoint()) as client:
        write(release / "hashes.json", client.ask("hashes"))
    for spec in release.glob("replay/*.toml"):
        write(spec.with_suffix(".json"), meaning_of(spec, scratch))


if __name__ == "__main__":
    if not Path(kvbus.__file__).is_relative_to(sys.prefix):
        sys.exit("this kvbus is a working tree, not an installed release; use `make record-release`")
    if not (HOME / sys.argv[1] / "client.py").exists():
        sys.exit(
            f"{HOME / sys.argv[1]} has no client program; start from a copy of the last release's folder"
        )
    with tempfile.TemporaryDirectory() as temporary, Processes(Path(temporary)) as started:
        generate(HOME / sys.argv[1], started, Path(temporary))
