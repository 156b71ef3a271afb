"""What a run reports about its data."""

import time
from collections.abc import Sequence

from ..base import HostMetrics, log, threads
from ..schedule import EPOCH, Delivered, ScheduledSource
from .loop import Totals

_MORE_READERS = "Lower expansion_factor_real_data, so that more hosts read"
_MORE_CORES = f"{_MORE_READERS}; or leave data_worker_processes at auto, or raise it"
_REMEDIES = {
    "read": f"{_MORE_READERS}, and keep the bucket in the cluster's region",
    "decode": f"{_MORE_CORES}; or convert the data once with `input-pipeline prepare`",
    "tokenize": f"{_MORE_CORES}; or install the `fast` extra with tokenizer_backend=auto; or tokenize the data once "
    "with `input-pipeline prepare`",
    "pack": _MORE_CORES,
}


def stats_of(sources: Sequence[ScheduledSource], totals: Totals, row_length: int) -> dict[str, float]:
    position, slots = totals.position, totals.position.slots * row_length
    rows, tokens, documents, truncated, excluded = totals.delivered.sum(axis=0).tolist()
    stats: dict[str, float] = {
        "batches": position.step - position.skipped + position.padded,
        "rows": rows,
        "tokens": tokens,
        "documents": documents,
        "tokens_truncated": truncated,
        "documents_excluded": excluded,
        "padding_fraction": 1 - tokens / slots if slots else 0.0,
        "rows_dropped": position.dropped,
        "batches_skipped": position.skipped,
        "records_skipped": sum(each.bad for each in position.sources),
        "records_empty": sum(each.empty for each in position.sources),
        "records_filtered": sum(each.filtered for each in position.sources),
        "records_without_loss": sum(each.without_loss for each in position.sources),
        "seconds_waited": totals.waited_s,
        "synchronous_exchanges": totals.synchronous_exchanges,
    }
    for source, progress, counts in zip(sources, position.sources, totals.delivered.tolist(), strict=True):
        own = Delivered(*counts)
        figures = dict(
            zip(("rows", "tokens", "documents", "tokens_truncated", "documents_excluded"), own, strict=True)
        ) | {
            "epochs": progress.epoch
            + min(1.0, progress.done / EPOCH + progress.taken / max(source.epoch_rows(progress), 1)),
            "token_share": own.tokens / max(tokens, 1),
            "document_share": own.documents / max(documents, 1),
            "records_skipped": progress.bad,
        }
        stats |= {f"sources/{source.name}/{name}": value for name, value in figures.items()}
    return stats


class StarvationWarning:
    """Says once, on a reader, that the run spends over a tenth of its time waiting for data, and why."""

    _BATCHES = 50  # between looks. The first ones are not counted, since every run waits at its start.
    _SECONDS = 10.0

    def __init__(self, metrics: HostMetrics) -> None:
        self._metrics, self._batches, self._said = metrics, 0, False
        self._since: tuple[float, dict[str, float]] | None = None

    def tick(self) -> None:
        self._batches += 1
        if self._said or self._batches % self._BATCHES:
            return
        now, totals = time.monotonic(), self._metrics.totals()
        if self._since is not None:
            elapsed = now - self._since[0]
            if elapsed < self._SECONDS:
                return
            spent = {key: value - self._since[1].get(key, 0) for key, value in totals.items()}
            if message := diagnose(spent, elapsed):
                self._said = True
                log.warning("%s", message)
        self._since = now, totals


def diagnose(spent: dict[str, float], elapsed: float) -> str:
    """From a host's totals over `elapsed` seconds."""
    waited = spent.get("seconds/wait", 0) / elapsed
    if waited < 0.1:
        return ""
    work = {stage: spent.get(f"seconds/{stage}", 0) for stage in ("decode", "tokenize", "pack")}
    # Requests overlap, so their seconds say little. They are to blame when they leave the workers idle.
    idle = sum(work.values()) < 0.5 * threads.CORES * elapsed and spent.get("seconds/read", 0) > sum(work.values())
    stage = "read" if idle else max(work, key=work.__getitem__)
    return f"This run waits for data {waited:.0%} of the time. The slowest stage is {stage}. {_REMEDIES[stage]}."
