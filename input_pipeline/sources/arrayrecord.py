"""ArrayRecord files of `tf.train.Example`, read by the format's own library, which checks their hashes."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from input_pipeline.errors import ConfigError, DataError
from input_pipeline.sources.example import Examples
from input_pipeline.sources.reader import Bad, File, Indexed, Options
from input_pipeline.sources.storage import is_remote

T = TypeVar("T")
# Read-ahead makes a range of records one request. The default prefetch of the footer would read 1 MiB at each opening.
_OPTIONS = "readahead_buffer_size:16M,max_parallelism:0,footer_prefetch_bytes:128K"
_PADDING = 96 << 10  # on average: a file's data and its index are each padded to 64 KiB
_DAMAGE = re.compile("Corrupted|Truncated Riegeli|Invalid Riegeli")


class ArrayRecord(Examples, Indexed):
    endings = (".array_record", ".arrayrecord", ".array-record", ".ar")

    @classmethod
    def describe(cls, file: File, options: Options, few: bool) -> File:
        if is_remote(file.path) and not file.path.startswith("gs://"):
            raise ConfigError(f"ArrayRecord can be read only from disk or gs://, not from {file.path}. Copy it there.")
        return file._replace(load=max(file.size - _PADDING, 1))

    def _open(self) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        def attempt() -> Any:
            reader = ArrayRecordReader(self.file.path, _OPTIONS)
            if not reader.ok():  # The library reports a failure to open only on closing.
                reader.close()
                raise RuntimeError("it is not an ArrayRecord file")
            return reader

        try:
            reader = self._request(attempt)
        except RuntimeError as error:
            if isinstance(error, DataError):
                raise
            raise DataError(
                f"{self.file.path} is truncated, damaged or not ArrayRecord ({error}). "
                "Copy it again, or set grain_file_type to its real format."
            ) from error
        self.options.storage.check_unchanged(self.file.path)
        if self.file.first + self.file.records > reader.num_records():
            raise DataError(f"{self.file.path} has fewer records than dataset_info.json says. Copy it again.")
        return reader

    def _request(self, call: Callable[[], T]) -> T:
        """Tells faults of the storage from faults of the file, which the library raises alike."""
        meter = self.options.storage.meter
        for _ in range(2):
            try:
                with meter.reading(self.file.path):
                    meter.add(requests=1)
                    return call()
            except RuntimeError as error:
                if _DAMAGE.search(str(error)):
                    raise
                self._read(self.file.size - 1, self.file.size)  # waits out a passing fault, and names a lasting one
        return call()

    def count(self) -> int:
        return self.index.num_records()

    def records(self, start: int, stop: int) -> list[Any]:
        reader = self.index
        try:
            items = self._request(lambda: reader.read(start, stop))
        except RuntimeError as error:
            if not _DAMAGE.search(str(error)):
                raise DataError(f"Cannot read records {start} to {stop} of {self.file.path}: {error}") from error
            if stop - start == 1:
                return [Bad(f"is damaged ({error})")]
            return self.records(start, (start + stop) // 2) + self.records((start + stop) // 2, stop)
        self.options.storage.meter.add(bytes=(self.file.size - _PADDING) * (stop - start) // reader.num_records())
        return items
