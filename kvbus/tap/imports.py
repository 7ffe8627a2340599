"""Lets a tap change an engine's modules without importing them into processes that have no use for them."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .errors import report_off


def when_imported(name: str, change: Callable[[Any], None]) -> None:
    """Call `change` with this module now if it is loaded, or else as soon as it is. An error is only logged."""

    def change_safely(module: ModuleType) -> None:
        try:
            change(module)
        except Exception as error:
            report_off(error)

    if name in sys.modules:
        change_safely(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, change_safely))


class _ImportWatcher(MetaPathFinder, Loader):
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then
        self._loader: Any = None
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            self._loader = spec.loader
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
