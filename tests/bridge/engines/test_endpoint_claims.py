import itertools

import pytest

from kvbus.bridge.engines.endpoint_claims import Claim, EndpointClaims
from kvbus.bridge.sources.evidence import Evidence


@pytest.mark.parametrize("evidence", list(itertools.product(Evidence, repeat=3)))
def test_who_reads_an_endpoint_that_three_engines_claim(evidence):
    claims, hosts = EndpointClaims(), ["localhost", "127.0.0.1", "LOCALHOST"]
    for host, each in zip(hosts, evidence, strict=True):
        claims.claim(host, [Claim(f"tcp://{host}:5557", each)])
    readers = [n for n, host in enumerate(hosts) if not claims.yields_to(host, f"tcp://{host}:5557")]
    best = [n for n, each in enumerate(evidence) if each == max(evidence)]
    if max(evidence) == Evidence.CONFIGURED:
        assert readers == best
    else:
        assert readers == best[: len(best) == 1 or max(evidence) == Evidence.REPORTED]


def test_a_rival_is_told_at_once_and_a_released_claim_frees_the_endpoint():
    claims, told, claim = EndpointClaims(), [], Claim("tcp://gpu:5557", Evidence.DOUBTFUL)
    claims.claim("a", [claim], lambda: told.append(claims.yields_to("a", claim.endpoint)))
    claims.claim("b", [claim])
    claims.release("b")
    assert (told, claims.yields_to("a", claim.endpoint)) == (["b"], None)
