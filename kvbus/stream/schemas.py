"""Writes the JSON Schema of each message: python -m kvbus.stream.schemas FOLDER"""

import json
import sys
from pathlib import Path
from typing import get_args

import msgspec

from kvbus.stream.messages import Message


def generate() -> dict[str, str]:
    """Return the text of each schema by its file name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{kind.__name__.lower()}.schema.json": json.dumps(dialect | msgspec.json.schema(kind), indent=2)
        + "\n"
        for kind in get_args(Message)
    }


if __name__ == "__main__":
    for name, content in generate().items():
        Path(sys.argv[1], name).write_text(content)
