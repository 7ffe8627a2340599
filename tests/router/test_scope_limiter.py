from kvbus.plugin import Scope
from kvbus.router.embedded_bridge import ScopeLimiter


def test_scopes_are_passed_on_within_a_bound_and_again_later():
    told, now = [], 0
    scopes = ScopeLimiter(lambda scope, _: told.append(scope.salt), lambda: now)
    for salt in ("x" * 2000, "0", *map(str, range(1000))):
        scopes.learn(Scope(salt=salt), None)
    now = 1
    scopes.learn(Scope(salt="0"), None)
    assert told == [*map(str, range(256)), "0"]
