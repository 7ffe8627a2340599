"""Findings that follow from workers' statuses. No I/O."""

from collections.abc import Iterable, Iterator, Mapping

from kvbus.base import settings
from kvbus.base.terms import LIVE
from kvbus.consumer.answers import WorkerStatus
from kvbus.tools.doctor.findings import Finding, Level

_ASK_THE_ENGINE = "give `kvbus doctor` the bridge's --config or ENGINE=URL, on the bridge's machine"
# For each state, the level, code, text and fix of its finding.
_NOT_LIVE: dict[str, tuple[Level, str, str, str]] = {
    "connecting": ("fault", "unreachable", "the bridge has never connected to its events", _ASK_THE_ENGINE),
    "down": ("fault", "down", "the bridge has lost touch with the engine", "check that the engine runs"),
    "wrong_secret": (
        "fault",
        "wrong_secret",
        "its bridge hashes with another secret, so nothing can match",
        "set KVBUS_SECRET or KVBUS_SECRET_FILE as on the bridge",
    ),
}


def about_worker(name: str, status: WorkerStatus, *, probed: bool) -> Iterator[Finding]:
    """`probed` says that the engine has just served a prompt, so a lack of events is a fault."""
    if status.state != LIVE:
        level, *details = _NOT_LIVE.get(status.state) or _catching_up(status.state)
        yield Finding(level, name, *details)
        return
    page = f"docs/engines/{status.engine}.md"
    batches, bad = status.counters.get("batches", 0), status.counters.get("undecodable", 0)
    if bad:
        text = f"{bad} messages could not be decoded or applied as {status.engine} events"
        fix = (
            'set `engine = "..."` to what runs there, or upgrade its plugin; '
            "the log says where the plugin failed, and `kvbus record` saves a sample"
        )
        yield Finding("fault" if 2 * bad >= batches else "warning", name, "cannot_decode", text, fix)
    elif batches:
        blocks = f"{status.counters.get('held', 0)} blocks of {status.block_size} tokens"
        yield Finding(
            "ok", name, "events", f"{batches} batches decoded; it holds {blocks} for {status.model}"
        )
    elif probed:
        fix = f"turn on its prefix cache and its events, as {page} shows"
        yield Finding("fault", name, "silent", "connected, but even the probe brought no event", fix)
    else:
        fix = "an idle engine sends none, so add --probe to give it a prompt"
        yield Finding("warning", name, "silent", "connected, but no event has come", fix)
    yield from _about_accuracy(name, status, page)


def _catching_up(state: str) -> tuple[Level, str, str, str]:
    return "warning", "not_live", f"it is {state}, and matches nothing for now", "watch it in `kvbus top`"


def _about_accuracy(name: str, status: WorkerStatus, page: str) -> Iterator[Finding]:
    counters = status.counters
    if unscoped := counters.get("unscoped"):
        text = f"{unscoped} blocks are of an unknown adapter or salt, and cannot match"
        fix = f"name the adapters and salts in [worker.options], as {page} shows"
        yield Finding("warning", name, "unknown_scopes", text, fix)
    if (losses := counters.get("losses", 0) - counters.get("undecodable", 0)) > 0:
        fix = (
            'if the engine can replay, set `replay = "tcp://HOST:PORT"`; if it is polled, let one bridge poll'
        )
        yield Finding("warning", name, "lost_events", f"events were lost {losses} times", fix)
    for reason in status.reasons:
        fix = f"see {page} and docs/concepts.md"
        yield Finding.from_message("warning", name, "inexact", reason, fix)


def models_of(statuses: Iterable[WorkerStatus]) -> set[str]:
    return {name for status in statuses for name in (status.model, *status.aliases)}


def about_model(subject: str, model: str, statuses: Mapping[str, WorkerStatus]) -> Iterator[Finding]:
    """`model` is the name that a router asks for."""
    known = models_of(statuses.values())
    if known and model not in known:
        fix = f'{settings.suggest(model, known)} Or set `model = "{model}"` in its [[worker]]'
        if any(model in status.adapters for status in statuses.values()):
            fix = "it is an adapter, so give it as --adapter, with its base model"
        yield Finding("fault", subject, "wrong_model", f"no worker serves the model {model!r}", fix)
