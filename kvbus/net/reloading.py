"""Reads keys and certificates again on SIGHUP."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence

from kvbus.base.errors import KvbusError

log = logging.getLogger("kvbus")


def reload_on_sighup(reloads: Sequence[Callable[[], None]]) -> None:
    """One that raises a KvbusError must leave its old value in force, and does not hold up the others."""

    def reload_all() -> None:
        for reload in reloads:
            try:
                reload()
            except KvbusError as error:
                log.warning("%s. What was read before stays in force", error)
        log.info("read the keys and certificates again")

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload_all)
