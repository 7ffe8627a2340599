from kvbus.testing import Conformance
from support.trtllm import RECORDINGS


class TestConformance(Conformance):
    engine = "trtllm"
    recordings = RECORDINGS.values()
