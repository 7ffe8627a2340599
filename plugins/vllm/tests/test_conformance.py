from kvbus.testing import Conformance
from support.vllm import RECORDINGS


class TestConformance(Conformance):
    engine = "vllm"
    recordings = RECORDINGS.values()
