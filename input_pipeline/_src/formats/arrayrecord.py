"""ArrayRecord files of `tf.train.Example`, read by the format's own library, which checks their hashes."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ..base import ConfigError, DataError, warn_once
from ..storage import CACHE_BYTES, file_name, is_remote
from .data_file import FileInfo, IndexedFile, ReadOptions
from .example import ExampleFile
from .records import BadRecord

T = TypeVar("T")
# Read-ahead makes a range of records one request. The default prefetch of the footer would read 1 MiB at each opening.
_OPTIONS = "readahead_buffer_size:16M,max_parallelism:0,footer_prefetch_bytes:128K"
_PADDING = 96 << 10  # on average: a file's data and its index are each padded to 64 KiB
_LARGE_GROUP_BYTES = (
    256 << 10
)  # The library reads a whole group for any of its records, so these are kept.
_DAMAGE = re.compile("Corrupted|Truncated Riegeli|Invalid Riegeli")


class ArrayRecord(ExampleFile, IndexedFile):
    endings = (".array_record", ".arrayrecord", ".array-record", ".ar")

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        if is_remote(file.path) and not file.path.startswith("gs://"):
            raise ConfigError(
                f"ArrayRecord can be read only from disk or gs://, not from {file.path}. Copy it there."
            )
        return file._replace(data_bytes=max(file.size - _PADDING, 1))

    def _open(self) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        def attempt() -> Any:
            file = ArrayRecordReader(self.file.path, _OPTIONS)
            if not file.ok():  # The library reports a failure to open only on closing.
                file.close()
                raise RuntimeError("it is not an ArrayRecord file")
            return file

        try:
            file = self._request(attempt)
        except RuntimeError as error:
            if isinstance(error, DataError):
                raise
            if not any(ending in file_name(self.file.path) for ending in self.endings):
                raise ConfigError(
                    f"{self.file.path} has no ending that names a format, and it is not ArrayRecord, the default. "
                    "Set grain_file_type, or a source's format."
                ) from None
            raise DataError(
                f"{self.file.path} is truncated, damaged or not ArrayRecord ({error}). "
                "Copy it again, or set grain_file_type to its real format."
            ) from error
        self.options.storage.check_unchanged(self.file.path)
        if self.file.first + self.file.records > file.num_records():
            raise DataError(
                f"{self.file.path} has fewer records than dataset_info.json says. Copy it again."
            )
        return file

    def _request(self, call: Callable[[], T]) -> T:
        """Tells faults of the storage from faults of the file, which the library raises alike."""
        metrics = self.options.storage.metrics
        for _ in range(2):
            try:
                with metrics.reading(self.file.path):
                    metrics.add(requests=1)
                    return call()
            except RuntimeError as error:
                if _DAMAGE.search(str(error)):
                    raise
                self._read(
                    self.file.size - 1, self.file.size
                )  # waits out a passing fault, and names a lasting one
        return call()

    def count(self) -> int:
        return self.index.num_records()

    @functools.cached_property
    def _large_group(self) -> int:
        """The records in a group, or 0 if groups are small."""
        match = re.search(r"group_size:(\d+)", self.index.writer_options_string() or "")
        group = min(int(match.group(1)) if match else 1, self.count())
        size = self.file.size * group // max(self.count(), 1)
        if group == 1 or size <= _LARGE_GROUP_BYTES:
            return 0
        if size > CACHE_BYTES // 8:
            raise DataError(
                f"{self.file.path} was written with a group_size of {group:,}, so {size >> 20:,} MiB must be read for "
                "any record. Write it again with group_size:1."
            )
        warn_once(
            f"Some ArrayRecord files have a large group_size. Past {CACHE_BYTES >> 20} MiB of them, shuffling reads "
            "each group many times. Write them with group_size:1, or run `input-pipeline prepare`."
        )
        return group

    def records(self, start: int, stop: int) -> list[bytes | BadRecord]:
        if not (group := self._large_group):
            return self._records(start, stop)
        items: list[bytes | BadRecord] = []
        for first in range(start - start % group, stop, group):
            load = functools.partial(self._records, first, min(first + group, self.count()))
            items += self.options.storage.cached((self.file.path, first), load)[
                max(start - first, 0) : stop - first
            ]
        return items

    def _records(self, start: int, stop: int) -> list[bytes | BadRecord]:
        file = self.index
        try:
            items = self._request(lambda: file.read(start, stop))
        except RuntimeError as error:
            self._check_local_file()
            if not _DAMAGE.search(str(error)):
                raise DataError(
                    f"Cannot read records {start} to {stop} of {self.file.path}: {error}"
                ) from error
            if stop - start == 1 or self._large_group:  # A group is damaged as a whole.
                self._read(
                    self.file.size - 1, self.file.size
                )  # names a file that has been cut short
                return [BadRecord(f"is damaged ({error})")] * (stop - start)
            return self._records(start, (start + stop) // 2) + self._records(
                (start + stop) // 2, stop
            )
        self._check_local_file()
        if not all(
            items
        ):  # Past the end of a file that was cut after it was opened, the library gives empty records.
            self._read(self.file.size - 1, self.file.size)
        self.options.storage.metrics.add(
            bytes=(self.file.size - _PADDING) * (stop - start) // file.num_records()
        )
        return items

    def _check_local_file(self) -> None:
        """Refuses a local file that was written to. The library does not lend its descriptor."""
        if not is_remote(self.file.path):
            self.options.storage.check_unchanged(self.file.path)
