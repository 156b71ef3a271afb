"""The evaluation set of `c4_mlperf`: the rows that MaxText gives on one host. Each reader makes them once."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ..base import DataError, Json
from ..config import DataSettings
from ..formats import RecordBatch
from ..sources import LayoutSizes, TaskFactory, in_reading_order, list_source
from ..storage import Storage
from ..windows import Fetched, WindowMaker
from .sources import files_of, options_of

GROUP_DOCUMENTS = 24_567
_BLOCK_BYTES = 256 << 10


def with_mlperf_rows(settings: DataSettings, tasks: TaskFactory, storage: Storage) -> DataSettings:
    """The settings of evaluation, with a source whose records are its rows."""
    rows = functools.partial(_rows, settings, tasks, storage)
    unselected: Json = {
        "transforms": (),
        "filters": (),
        "holdout": 0,
        "is_held_out": False,
        "paths": (),
    }
    return settings._replace(
        sources=[settings.sources[0]._replace(dataset=rows, tokenize=False, **unselected)]
    )


def _rows(
    settings: DataSettings, tasks: TaskFactory, storage: Storage
) -> list[dict[str, list[np.ndarray]]]:
    (spec,), length, schedule = settings.sources, settings.task.row_length, settings.schedule
    options = options_of(spec, settings, storage)
    listing = list_source(spec, options, False, "")
    maker = WindowMaker.of(
        tasks.make(spec, listing),
        files_of(spec, listing, options, settings, LayoutSizes()),
        settings,
    )
    bad_records = itertools.count(1)

    def documents_of(file: int) -> Iterator[np.ndarray]:
        """One for each record, since the order and the groups count the empty ones too."""
        opened, blocks = maker.files.open(file), listing.files[file].data_bytes // _BLOCK_BYTES + 1
        in_order = (opened.block(i, blocks) for i in range(blocks))
        for block in (
            opened.scan_subset(0, 1, _BLOCK_BYTES, None, 0)
            if opened.file.sequential_parts
            else in_order
        ):
            records = RecordBatch.of_file(file, block.numbers, block.columns)
            maker.report(made := maker.encode(Fetched(records, 0)))
            if any(next(bad_records) > schedule.max_bad_records for _ in range(made.summary.bad)):
                raise DataError(
                    f"{maker.problems(made)[0]} Mend the data, or raise max_bad_records."
                )
            found = dict(zip(made.origins[:, 1].tolist(), made.documents.tokens, strict=True))
            yield from (
                found.get(number, np.empty(0, np.int32))
                for number in records.origins[:, 1].tolist()
            )

    folder = listing.files[0].path.rpartition("/")[0]
    documents = in_reading_order(
        list(map(documents_of, range(len(listing.files)))), folder, storage
    )
    rows = _packed(_pieces(documents, length, spec.is_one_stream), length)
    wanted = itertools.islice(rows, schedule.max_steps * schedule.batching.rows or None)
    return [{"segments": row} for row in wanted]


def _pieces(
    documents: Iterable[np.ndarray], length: int, is_one_stream: bool
) -> Iterator[np.ndarray]:
    rest = np.empty(0, np.int32)
    for count, ids in enumerate(documents, 1):
        *whole, rest = np.split(rest := np.append(rest, ids), range(length, len(rest) + 1, length))
        yield from whole
        if not is_one_stream and not count % GROUP_DOCUMENTS and len(rest):
            yield rest
            rest = rest[:0]
    if not is_one_stream and len(rest):
        yield rest


def _packed(pieces: Iterable[np.ndarray], length: int) -> Iterator[list[np.ndarray]]:
    """A piece joins the row before it if it fits there whole."""
    row: list[np.ndarray] = []
    for piece in pieces:
        if sum(map(len, row)) + len(piece) > length:
            yield row
            row = []
        row.append(piece)
    if row:
        yield row
