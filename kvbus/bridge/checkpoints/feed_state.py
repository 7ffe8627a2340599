"""Takes a checkpoint of a feed's workers, and restores them from one. It does no I/O.

A large ledger is saved and loaded in another thread, so each function passes its result to `then`, maybe later.
"""

from collections.abc import Callable

import msgspec

from kvbus.bridge.checkpoints.file_format import Checkpoint, Owner, SavedRank, digest_of
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.ranks import Rank
from kvbus.bridge.events.resets import SavedResets
from kvbus.bridge.events.worker import SAVED_BLOCK_BYTES, RestoreCallback, SavedWorker, raise_if_any


def progress_of(feed: Feed) -> object:
    """A value that changes whenever there is something new to save."""
    return (
        feed.resets,
        feed.commanded_at,
        [
            (
                worker.stream.epoch,
                worker.stream.sequence,
                worker.drained,
                sequencer.resets.save(),
                sequencer.last,
            )
            for worker, sequencer in feed.ranks.all
        ],
    )


def save(feed: Feed, then: Callable[[Checkpoint | None], None]) -> None:
    """Pass on a checkpoint of this moment, or None if there can be none."""
    ranks = dict(feed.ranks.by_number) or {None: feed.ranks.first}
    options = digest_of(feed.profile)
    commanded_at = feed.commanded_at
    saved: dict[int | None, SavedRank | None] = {}

    def save_rank(number: int | None, rank: Rank) -> None:
        last = rank.sequencer.last
        resets = rank.sequencer.resets.save()

        def collect(state: SavedWorker | None) -> None:
            saved[number] = SavedRank(number, last, *state, resets, rank.worker.drained) if state else None
            if len(saved) == len(ranks):
                usable = [part for each in ranks if (part := saved[each])]
                checkpoint = Checkpoint(_owner_of(feed), options, usable, commanded_at)
                then(checkpoint if len(usable) == len(ranks) else None)

        rank.worker.save(collect)

    for number, rank in ranks.items():
        save_rank(number, rank)


def resume(feed: Feed, checkpoint: Checkpoint, then: RestoreCallback = raise_if_any) -> None:
    """Restore the workers from a checkpoint. Call it before the feed's first message.

    `then` is given None or, if the checkpoint cannot be used and the feed is left as new, a ValueError. Its text
    says what is wrong, such as "was made for another model", and is logged after the file's name.
    """
    has_latest_drains = checkpoint.commanded_at > feed.commanded_at or not feed.commanded_at
    try:
        _take_commands(checkpoint, feed, has_latest_drains=has_latest_drains)
        ranks = _ranks_in(checkpoint, feed)
    except ValueError as error:
        then(error)
        return
    same_options = checkpoint.options == digest_of(feed.profile)
    results: list[Exception | None] = []

    def collect(result: Exception | None) -> None:
        results.append(result)
        if len(results) < len(ranks):
            return
        if error := next(filter(None, results), None):
            for rank in feed.ranks.all:
                rank.worker.restart()
                feed.resume(rank, None)
        then(error)

    for rank, saved in ranks.items():
        if has_latest_drains:
            rank.worker.drained = saved.drained
        rank.worker.restore(saved.ledger, saved.translator, same_options=same_options, then=collect)
        if not any(results):
            feed.resume(rank, saved.last if same_options else None)


def resume_from(feed: Feed, read: Callable[[], Checkpoint], size: int, then: RestoreCallback) -> None:
    """As `resume`, with a checkpoint of about `size` bytes that has yet to be read. The feed pauses meanwhile."""

    def work() -> Checkpoint | Exception:
        try:
            return read()
        except (OSError, ValueError) as error:
            return error

    def go_on(result: Checkpoint | Exception) -> None:
        if isinstance(result, Exception):
            then(result)
        else:
            resume(feed, result, then)

    queue = feed.ranks.first.worker.queue
    queue.run(lambda: queue.visit(size // SAVED_BLOCK_BYTES, work, go_on))


def _owner_of(feed: Feed) -> Owner:
    return Owner(
        worker=feed.name, engine=feed.profile.engine.name, model=feed.profile.model, secret=feed.fingerprint
    )


def _take_commands(checkpoint: Checkpoint, feed: Feed, *, has_latest_drains: bool) -> None:
    """Join the checkpoint's commands to the feed's own. They hold even if nothing else in the checkpoint does."""
    if not checkpoint.ranks:
        raise ValueError("is damaged")
    worker, sequencer = feed.ranks.first
    theirs = checkpoint.ranks[0].resets
    ours = sequencer.resets.save()
    if checkpoint.commanded_at < feed.commanded_at and (ours.unsettled or set(ours.past) - set(theirs.past)):
        past = sorted(dict.fromkeys(theirs.past + ours.past), key=lambda reset: reset.after[0])
        sequencer.resets.restore(SavedResets(tuple(past), ours.unsettled or theirs.unsettled))
        raise ValueError("is older than a reset of the worker")
    sequencer.resets.restore(theirs)
    if has_latest_drains:
        worker.drained = checkpoint.ranks[0].drained
        feed.commanded_at = checkpoint.commanded_at


def _ranks_in(checkpoint: Checkpoint, feed: Feed) -> dict[Rank, SavedRank]:
    for key, theirs in msgspec.structs.asdict(checkpoint.owner).items():
        if theirs != getattr(_owner_of(feed), key):
            raise ValueError(f"was made for another {key}")
    return {feed.ranks.numbered(saved.rank): saved for saved in checkpoint.ranks}
