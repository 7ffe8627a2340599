from pathlib import Path

from kvbus.testing import Conformance


class TestToy(Conformance):
    engine = "toy"
    recordings = Path(__file__).parent.glob("*.jsonl.gz")
