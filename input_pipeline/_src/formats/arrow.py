"""Arrow's stream and file formats."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from .data_file import Block
from .tables import BUFFER_BYTES, TableFile, columns_of

_LOCAL_BUFFER_BYTES = 64 << 10
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _StoredBatch(NamedTuple):
    """One of PyArrow's record batches, with all its columns."""

    batch: Any
    end: int  # how far the file has been read


class Arrow(TableFile):
    """An Arrow file, which is read from its start. Each record batch is cut into blocks."""

    endings = (".arrow", ".feather")

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        first_row = 0
        covered = 0
        with self._explaining_errors():
            for stored in self._batches():
                whole = stored.batch
                columns = self._choose_columns(whole.schema.names)
                batch = whole.select(columns.read)
                size = whole.select(columns.sized).nbytes
                if self.file.subset:  # Where a subset is cut must not depend on the columns.
                    size = whole.nbytes
                blocks = min(len(batch), max(1, round(size / block_bytes)))
                reached = stored.end * self.file.data_bytes // self.file.size
                if skip < blocks:
                    _validate(batch)
                for block in range(skip, blocks):
                    start = len(batch) * block // blocks
                    stop = len(batch) * (block + 1) // blocks
                    yield Block(
                        numbers=range(first_row + start, first_row + stop),
                        columns=columns_of([batch[start:stop]]),
                        span=(reached - covered) // blocks,
                        size=size // blocks,
                        held=whole.nbytes + BUFFER_BYTES,
                        behind=stored.end,
                    )
                first_row += len(batch)
                covered = reached
                skip = max(0, skip - blocks)

    def _batches(self) -> Iterator[_StoredBatch]:
        """Reads the record batches in turn.

        A mapped file would hold a descriptor, and would crash the process if it shrank.
        """
        import pyarrow as pa

        buffer_bytes = BUFFER_BYTES if self._is_slow else _LOCAL_BUFFER_BYTES
        file = io.BufferedReader(self._file_object(), buffer_bytes)
        if file.peek().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            for index in range(reader.num_record_batches):
                yield _StoredBatch(batch=reader.get_batch(index), end=file.tell())
            return
        size = self.file.size
        if self._read(max(size - len(_END_OF_STREAM), 0), size) != _END_OF_STREAM:
            raise OSError("it lacks the mark that ends one")
        for batch in pa.ipc.open_stream(file):
            yield _StoredBatch(batch=batch, end=file.tell())
        if file.tell() != size:  # PyArrow takes zeros for the end.
            raise OSError(f"its record batches stop at byte {file.tell():,} of {size:,}")


def _validate(batch: Any) -> None:
    """Checks a batch's offsets, since PyArrow would follow a damaged one out of its buffers.

    Strings are checked as bytes, so that one that is not UTF-8 spoils only its record.
    """
    import pyarrow as pa

    binary_types = {
        pa.string(): pa.binary(),
        pa.large_string(): pa.large_binary(),
        pa.string_view(): pa.binary_view(),
    }
    for column in batch.columns:
        column.validate()
        if column.type in binary_types:
            column.view(binary_types[column.type]).validate(full=True)
        else:
            column.validate(full=True)
