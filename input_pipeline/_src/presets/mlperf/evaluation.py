"""Makes the evaluation set of `c4_mlperf`: the rows that MaxText gives on one host.

Those depend on the order in which TFDS reads all the files, so no window can be made by itself.
Each reader makes all the rows once.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...base import DataError
from ...config import DataSettings
from ...formats import Block, RecordBatch
from ...sources import in_reading_order
from ...windows import Fetched, WindowMaker

GROUP_DOCUMENTS = 24_567
"""Unless they are one stream, MaxText joins the documents in groups of so many."""

_BLOCK_BYTES = 256 << 10
_NO_IDS = np.empty(0, np.int32)


def evaluation_rows(
    settings: DataSettings, open_source: Callable[[], WindowMaker], is_one_stream: bool
) -> list[dict[str, list[np.ndarray]]]:
    """Returns the rows that `eval_steps` needs, or all, as records for `MlperfEvaluation`."""
    row_length = settings.task.row_length
    schedule = settings.schedule
    documents = _DocumentReader(open_source(), schedule.max_bad_records).all_documents()
    rows = _packed(_pieces(documents, row_length, is_one_stream), row_length)
    if schedule.max_steps:
        rows = itertools.islice(rows, schedule.max_steps * schedule.batching.rows)
    return [{"segments": row} for row in rows]


class _DocumentReader:
    """Reads one document for each record, since the order and the groups count empty ones too."""

    def __init__(self, maker: WindowMaker, max_bad_records: int) -> None:
        self._maker = maker
        self._files = maker.files
        self._bad_records_left = max_bad_records

    def all_documents(self) -> Iterable[np.ndarray]:
        """Gives the documents of all files, in the order in which TFDS interleaves them."""
        files = self._files.listing.files
        folder = files[0].path.rpartition("/")[0]
        by_file = [self._documents_of(file) for file in range(len(files))]
        return in_reading_order(by_file, folder, self._files.options.storage)

    def _documents_of(self, file: int) -> Iterator[np.ndarray]:
        """Gives the ids of each record of a file. One that is left out gives none."""
        for block in self._blocks_of(file):
            records = RecordBatch.of_file(file, block.numbers, block.columns)
            encoded = self._maker.encode(Fetched(records, 0))
            self._maker.report_bad_records(encoded)
            self._bad_records_left -= encoded.summary.bad
            if self._bad_records_left < 0:
                problem = self._maker.problems(encoded)[0]
                raise DataError(f"{problem} Mend the data, or raise max_bad_records.")
            numbers = encoded.origins[:, 1].tolist()
            by_number = dict(zip(numbers, encoded.documents.tokens, strict=True))
            for number in records.origins[:, 1].tolist():
                yield by_number.get(number, _NO_IDS)

    def _blocks_of(self, file: int) -> Iterator[Block]:
        """Gives a file's blocks from its start to its end."""
        opened = self._files.open(file)
        if opened.file.sequential_parts:
            return opened.scan_subset(0, 1, _BLOCK_BYTES, None, 0)
        blocks = opened.file.data_bytes // _BLOCK_BYTES + 1
        return (opened.block(index, blocks) for index in range(blocks))


def _pieces(
    documents: Iterable[np.ndarray], row_length: int, is_one_stream: bool
) -> Iterator[np.ndarray]:
    """Joins the documents and cuts them into pieces of `row_length`.

    A group ends with a shorter piece. One stream has no groups, and loses its last few tokens.
    """
    rest = _NO_IDS
    for count, ids in enumerate(documents, start=1):
        rest = np.append(rest, ids)
        while len(rest) >= row_length:
            yield rest[:row_length]
            rest = rest[row_length:]
        ends_group = not is_one_stream and count % GROUP_DOCUMENTS == 0
        if ends_group and len(rest):
            yield rest
            rest = _NO_IDS
    if not is_one_stream and len(rest):
        yield rest


def _packed(pieces: Iterable[np.ndarray], row_length: int) -> Iterator[list[np.ndarray]]:
    """Makes rows of the pieces. A piece joins the row before it if it fits there whole."""
    row: list[np.ndarray] = []
    for piece in pieces:
        if sum(map(len, row)) + len(piece) > row_length:
            yield row
            row = []
        row.append(piece)
    if row:
        yield row
