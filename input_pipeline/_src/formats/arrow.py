"""Arrow's stream and file formats."""

import io
from collections.abc import Iterator
from typing import Any

from ..storage import is_remote
from .data_file import Block
from .tables import BUFFER_BYTES, TableFile, columns_of


class Arrow(TableFile):
    endings = (".arrow", ".feather")

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        number = covered = 0
        with self._explained():
            for whole, end in self._batches():
                sized, batch = map(whole.select, self._wanted(whole.schema.names))
                sized = (
                    whole if self.file.subset else sized
                )  # Its cuts must not depend on the columns.
                blocks = min(len(batch), max(1, round(sized.nbytes / block_bytes)))
                reached = end * self.file.data_bytes // self.file.size
                span, covered = reached - covered, reached
                if skip < blocks:
                    _validate(batch)
                for block in range(skip, blocks):
                    start, stop = (len(batch) * i // blocks for i in (block, block + 1))
                    columns = columns_of([batch[start:stop]])
                    sizes = span // blocks, sized.nbytes // blocks, whole.nbytes + BUFFER_BYTES, end
                    yield Block(range(number + start, number + stop), columns, *sizes)
                number, skip = number + len(batch), max(0, skip - blocks)

    def _batches(self) -> Iterator[tuple[Any, int]]:
        """Each record batch and where it ends. A mapped file would hold a descriptor, and crash us if it shrank."""
        import pyarrow as pa

        size = self.file.size
        file = io.BufferedReader(
            self._file(), BUFFER_BYTES if is_remote(self.file.path) else 64 << 10
        )
        if file.peek().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), file.tell()
            return
        if self._read(max(size - 8, 0), size) != b"\xff\xff\xff\xff\0\0\0\0":
            raise OSError("it lacks the mark that ends one")
        for batch in pa.ipc.open_stream(file):
            yield batch, file.tell()
        if file.tell() != size:  # PyArrow takes zeros for the end.
            raise OSError(f"its record batches stop at byte {file.tell():,} of {size:,}")


def _validate(batch: Any) -> None:
    """Arrow files have no checksums, and PyArrow would follow a damaged offset out of its buffers."""
    import pyarrow as pa

    as_bytes = {
        pa.string(): pa.binary(),
        pa.large_string(): pa.large_binary(),
        pa.string_view(): pa.binary_view(),
    }
    for column in batch.columns:
        column.validate()
        (column.view(as_bytes[column.type]) if column.type in as_bytes else column).validate(
            full=True
        )
