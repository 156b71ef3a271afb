"""What a run reports about its data."""

import time
from collections.abc import Sequence

from ..base import HostMetrics, log, threads
from ..schedule import EPOCH, ScheduledSource, SourceProgress
from ..state import Delivered
from .loop import Totals

_MORE_READERS = "Lower expansion_factor_real_data, so that more hosts read"
_MORE_CORES = f"{_MORE_READERS}; or leave data_worker_processes at auto, or raise it"
_REMEDIES = {
    "read": f"{_MORE_READERS}, and keep the bucket in the cluster's region",
    "decode": f"{_MORE_CORES}; or convert the data once with `input-pipeline prepare`",
    "tokenize": (
        f"{_MORE_CORES}; or install the `fast` extra with tokenizer_backend=auto; or tokenize the "
        "data once with `input-pipeline prepare`"
    ),
    "pack": _MORE_CORES,
}
_STARVING_SHARE = 0.1  # of the time


def stats_of(sources: Sequence[ScheduledSource], totals: Totals) -> dict[str, float]:
    """Returns the figures of `stats()`, for all sources together and for each."""
    position = totals.position
    delivered = [Delivered(*counts) for counts in totals.delivered.tolist()]
    each_source = [_counts_of(*both) for both in zip(delivered, position.sources, strict=True)]
    counts = {name: sum(own[name] for own in each_source) for name in each_source[0]}
    padding_fraction = 0.0
    if position.capacity:
        padding_fraction = max(0.0, 1 - counts["tokens"] / position.capacity)
    stats: dict[str, float] = {
        "batches": position.step - position.skipped + position.padded,
        **counts,
        "padding_fraction": padding_fraction,
        "rows_dropped": position.dropped,
        "batches_skipped": position.skipped,
        "records_empty": sum(each.empty for each in position.sources),
        "records_filtered": sum(each.filtered for each in position.sources),
        "records_without_loss": sum(each.without_loss for each in position.sources),
        "rows_repeated": sum(each.repeated for each in position.sources),
        "seconds_waited": totals.waited_s,
        "synchronous_exchanges": totals.synchronous_exchanges,
    }
    for source, progress, own in zip(sources, position.sources, each_source, strict=True):
        figures = own | {
            "epochs": progress.epoch + _share_of_epoch(source, progress),
            "epochs_is_estimate": int(source.is_epoch_share_estimated(progress)),
            "token_share": own["tokens"] / max(counts["tokens"], 1),
            "document_share": own["documents"] / max(counts["documents"], 1),
        }
        stats |= {f"sources/{source.name}/{name}": value for name, value in figures.items()}
    return stats


def _counts_of(delivered: Delivered, progress: SourceProgress) -> dict[str, float]:
    """The figures that are given for each source, and summed over all."""
    return {
        "rows": delivered.rows,
        "tokens": delivered.tokens,
        "documents": delivered.documents,
        "tokens_truncated": delivered.truncated_tokens,
        "documents_truncated": delivered.truncated_documents,
        "tokens_dropped": progress.dropped_tokens,
        "documents_dropped": progress.dropped,
        "documents_excluded": delivered.excluded_documents,
        "records_skipped": progress.bad,
    }


def _share_of_epoch(source: ScheduledSource, progress: SourceProgress) -> float:
    return min(1.0, progress.done / EPOCH + progress.taken / max(source.epoch_rows(progress), 1))


class StarvationWarning:
    """Says once that a reader's run spends over a tenth of its time waiting for data, and why."""

    _BATCHES = 50  # between looks. The first ones do not count, since every run waits at its start.
    _SECONDS = 10.0  # between looks, at least

    def __init__(self, metrics: HostMetrics) -> None:
        self._metrics = metrics
        self._batches = 0
        self._has_warned = False
        self._looked_at: float | None = None
        self._totals_then: dict[str, float] = {}

    def tick(self) -> None:
        """Counts a batch."""
        self._batches += 1
        if self._has_warned or self._batches % self._BATCHES:
            return
        now = time.monotonic()
        totals = self._metrics.totals()
        if self._looked_at is not None:
            elapsed = now - self._looked_at
            if elapsed < self._SECONDS:
                return
            spent = {name: total - self._totals_then.get(name, 0) for name, total in totals.items()}
            message = diagnose(spent, elapsed)
            if message:
                self._has_warned = True
                log.warning("%s", message)
        self._looked_at = now
        self._totals_then = totals


def diagnose(spent: dict[str, float], elapsed: float) -> str:
    """Names the slowest stage from a host's totals over `elapsed` seconds, or returns ""."""
    waited = spent.get("seconds/wait", 0) / elapsed
    if waited < _STARVING_SHARE:
        return ""
    seconds = {stage: spent.get(f"seconds/{stage}", 0) for stage in ("decode", "tokenize", "pack")}
    slowest = max(seconds, key=lambda stage: seconds[stage])
    # Requests overlap, so their seconds say little. They are to blame if they leave the cores idle.
    computing_s = sum(seconds.values())
    are_cores_idle = computing_s < 0.5 * threads.CORES * elapsed
    if are_cores_idle and spent.get("seconds/read", 0) > computing_s:
        slowest = "read"
    return (
        f"This run waits for data {waited:.0%} of the time. The slowest stage is {slowest}. "
        f"{_REMEDIES[slowest]}."
    )
