"""Hands each router's report to the worker that it is about."""

from weakref import WeakKeyDictionary

from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.worker import BridgeWorker
from kvbus.bridge.evidence.tally import Tally
from kvbus.plugin.ledger import BridgeLedger
from kvbus.stream.messages import Notice, Verdicts


class RouterReports:
    """The caller has checked that the sender may make them."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        # A restarted engine may have other settings. It gets a new ledger, and so a new tally.
        self._tallies: WeakKeyDictionary[BridgeLedger, Tally] = WeakKeyDictionary()

    def take(self, report: Verdicts | Notice) -> None:
        if not (worker := self._publisher.workers.get(report.worker)):
            return
        if isinstance(report, Notice):
            worker.notice(report.notices)
        else:
            self._weigh(report, worker)
        self._publisher.changed(worker)

    def _weigh(self, report: Verdicts, worker: BridgeWorker) -> None:
        ledger = worker.idle_ledger
        # While the worker has `doubts`, its events may be those of another engine or rank.
        if not ledger or worker.doubts or report.epoch != worker.stream.epoch:
            return
        if ledger not in self._tallies:
            self._tallies[ledger] = Tally(ledger)
        try:
            self._tallies[ledger].weigh(report.verdicts, ledger)
        except Exception as error:  # a doubt's test is the plugin's code
            worker.log_plugin_error("test a doubt against a reported hit", error)
