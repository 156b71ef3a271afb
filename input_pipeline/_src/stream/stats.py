"""What a run reports about its data."""

from collections.abc import Sequence

from ..schedule import EPOCH, ScheduledSource, SourceProgress
from ..state import Delivered
from .loop import Totals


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
