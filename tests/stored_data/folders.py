"""The folder of each release, and its data files."""

import gzip
import json
from pathlib import Path

HOME = Path(__file__).with_name("releases")
FIRST = HOME / "5c3beaf"
RELEASES = sorted(path for path in HOME.iterdir() if path.is_dir())


def read(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def write(path, table):
    """Each key gets a line of its own, so that a person can read the file and search it."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    data = f"{{\n{lines}\n}}\n".encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
