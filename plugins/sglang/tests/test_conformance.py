from kvbus.testing import Conformance
from support.sglang import RECORDINGS


class TestConformance(Conformance):
    engine = "sglang"
    recordings = RECORDINGS.values()
