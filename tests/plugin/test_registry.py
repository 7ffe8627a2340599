import msgspec
import pytest

from kvbus.base.plugins import Plugins
from kvbus.plugin import Engine, KvbusError, hookimpl
from kvbus.plugin.registry import EngineCatalog


class NoOptions(msgspec.Struct):
    pass


class Needy(msgspec.Struct):
    port: int


def engine_class(**changes):
    parts = {
        "name": "toy",
        "options": NoOptions,
        "discover": print,
        "decode": print,
        "translator": print,
    } | changes
    return type("Toy", (Engine,), {key: value for key, value in parts.items() if value is not None})


class Plugin:
    def __init__(self, **hooks):
        vars(self).update(hooks)


def giving(make):
    return Plugin(kvbus_engine=hookimpl(lambda: make()))


@pytest.mark.parametrize(
    ("plugin", "words"),
    [
        (Plugin(), "define `kvbus_engine()` under `@kvbus.plugin.hookimpl`"),
        (Plugin(kvbus_engines=hookimpl(lambda: None)), "the hook is `kvbus_engine()`"),
        (Plugin(kvbus_engine=hookimpl(lambda register: None)), "register"),
        (giving(engine_class), "return an instance of a `kvbus.plugin.Engine`"),
        (giving(engine_class(decode=None)), "decode"),
        (giving(engine_class(name="Toy")), "set `Toy.name` to a word in lower case"),
        (giving(engine_class(name="good")), "good 1.0 already has the name"),
        (giving(engine_class(options=dict)), "set `Toy.options` to a subclass of `msgspec.Struct`"),
        (giving(engine_class(options=Needy)), "give the option `port` a default"),
    ],
)
def test_a_bad_plugin_is_refused_with_the_remedy_and_spoils_no_other(plugin, words):
    plugins = Plugins()
    plugins.register(giving(engine_class(name="good")), "good", "good 1.0")
    plugins.register(plugin, "toy", "toy 1.0")
    plugins.register(giving(engine_class(name="later")), "later", "later 1.0")
    registry = EngineCatalog(plugins)
    assert list(registry.added) == ["good", "later"]
    with pytest.raises(KvbusError, match=r"plugin toy 1\.0 is refused") as refusal:
        registry.engine("toy")
    assert words in str(refusal.value)
