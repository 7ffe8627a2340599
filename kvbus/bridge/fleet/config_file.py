"""Fleet discovery from the bridge's config, whose file may be edited while the bridge runs."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_text
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.config import BridgeConfig, InstanceConfig
from kvbus.bridge.fleet.interfaces import OnChange
from kvbus.stream.messages import Pool

log = logging.getLogger("kvbus")

_READ_INTERVAL = 0.25  # seconds


class ConfigFileDiscovery:
    """Wants the config's entries. After a bad edit, it keeps those from before."""

    complete = True

    def __init__(self, config: BridgeConfig) -> None:
        self._first_config = config
        self._entries = config.instances

    def wanted(self) -> Sequence[InstanceConfig]:
        return self._entries

    def pools(self) -> Sequence[Pool]:
        return ()

    def problems(self) -> Mapping[str, str]:
        return {}

    async def refresh(self) -> bool:
        return False  # the config has just been read

    async def watch(self, on_change: OnChange) -> None:
        if not (file := self._first_config.file):
            return
        content: str | None = file.content
        last_loaded = content
        while True:
            await asyncio.sleep(_READ_INTERVAL)
            previous, content = content, _read(file.path)
            # An editor may be half way through saving, so the file must read the same twice.
            if content == previous and content != last_loaded:
                last_loaded = content
                try:
                    self._adopt(file.reload())
                    on_change()
                except Exception as error:  # no edit may stop the bridge
                    problem = (
                        error if isinstance(error, KvbusError) else f"{file.path}: {type_and_place(error)}"
                    )
                    log.warning("%s. The config from before this edit stays in force", problem)

    def _adopt(self, config: BridgeConfig) -> None:
        log.info("the config has changed")
        if replace(config, instances=self._first_config.instances) != self._first_config:
            log.warning("only [[worker]] tables are reloaded; restart the bridge to apply the other changes")
        self._entries = config.instances


def _read(path: Path) -> str | None:
    try:
        return read_text(path)
    except KvbusError:
        return None
