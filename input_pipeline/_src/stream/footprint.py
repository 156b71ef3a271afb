"""Predicts a reader's peak of memory from a sample of its sources."""

from collections.abc import Sequence

from ..base import peak_memory
from ..windows import MemoryBudget
from ..workers import WORKER_BYTES, most_workers
from .forecast import Sample
from .loop import steps_ahead
from .memory import STEPS_HELD, open_bundles, slab_bytes
from .sources import ListedSources

_JAX_BYTES = 190 * 10**6  # its libraries and our compiled programs, on the CPU backend
_WORKER_SHARE = 0.75  # of what this process took to sample: a worker reads no files
_SLACK = 1.25  # freed memory that the allocator keeps, over what is held
_DERIVED_COLUMNS = 5  # of a batch, which the CPU backend holds in the host's memory


def predict_peak(
    data: ListedSources,
    samples: Sequence[Sample],
    shares: Sequence[float],
    readers: int,
    cores: int,
) -> dict[str, int]:
    """Call it after sampling, whose peak stands for the libraries, the tokenizer and a window in the making."""
    settings, own = data.settings, peak_memory()
    has_work = any(maker.task.inputs.tokenizes or maker.spec.transforms for maker in data.makers)
    workers = (
        most_workers(settings.reader.processes, cores)
        if has_work or settings.reader.processes
        else 0
    )
    budget, rows = (
        MemoryBudget(settings.reader.memory_bytes, workers),
        settings.schedule.batching.rows,
    )
    ahead = steps_ahead(rows, settings.task.row_length, readers) * rows
    in_use = coming = buffers = 0.0
    for source, sample, share, bundles in zip(
        data.scheduled, samples, shares, open_bundles(data), strict=True
    ):
        window_rows = sample.epoch_rows / (source.bundles * source.bundle_windows)
        in_use += bundles * window_rows * sample.held_bytes / readers
        coming += max(share * ahead, bundles * window_rows / 2) * sample.held_bytes / readers
        buffers += bundles * sample.bundle_bytes / readers
    held = max(in_use, min(in_use + coming + min(buffers, budget.buffer_limit), budget.limit))
    slabs = slab_bytes(data, readers)
    batch = slabs / STEPS_HELD + _DERIVED_COLUMNS * 4 * settings.task.row_length * rows / readers
    trainer = own + _JAX_BYTES + _SLACK * held + slabs + batch
    return {
        "memory_bytes": round(trainer + workers * min(_WORKER_SHARE * own, WORKER_BYTES)),
        "rows_bytes": round(held + slabs),
        "workers": workers,
    }
