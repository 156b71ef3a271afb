"""Reads columns of a window's records that training has no use for, such as their ids."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..formats import MISSING, BadRecord, stored_names, value_of
from ..windows import BufferBudget, SourceFiles, WindowKey, WindowPlan, open_bundle
from .history import ReplayedBatch

_BUFFER_BYTES = 500 * 10**6


def columns_of_records(
    batch: ReplayedBatch, key: WindowKey, names: Sequence[str]
) -> dict[tuple[int, int], dict[str, object]]:
    """Fetches a window again, and returns the columns that each record has, by its origin."""
    maker = batch.data.maker_at(key.source, key.epoch)
    progress = batch.start.sources[maker.spec.name].progress
    seed = batch.data.epoch_seed(progress.source_seed, key.epoch)
    reading = WindowPlan(key, seed, progress.remainders).reading(maker)

    # Extra columns do not move the edges of blocks, so the window has the same records.
    usual = maker.files.options.columns
    stored = [each for name in names for each in stored_names(name)]
    wanted = usual._replace(extra=tuple(dict.fromkeys([*usual.extra, *stored])))
    files = SourceFiles(maker.layout, maker.files.options._replace(columns=wanted, filters=()))
    budget = BufferBudget(_BUFFER_BYTES, is_strict=False)

    found = {}
    for windows in reading.ranges(key.window):
        bundle = open_bundle(files, windows.bundle, seed, budget)
        for window in range(windows.start, windows.stop):
            fetched = bundle.fetch(window)
            records = fetched.records
            if isinstance(records.stored, list) and records.stored:
                is_whole = [type(item) is not BadRecord for item in records.stored]
                records = records.take(np.flatnonzero(is_whole))
            rows = files.file_class.decode(records, wanted._replace(names=None))
            for (file, number), row in zip(records.origins.tolist(), rows, strict=True):
                if isinstance(row, Mapping):
                    values = {name: value_of(row, name) for name in names}
                    found[file, number] = {n: v for n, v in values.items() if v is not MISSING}
            if fetched.last:
                break
    return found
