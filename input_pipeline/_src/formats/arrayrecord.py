"""ArrayRecord files of `tf.train.Example`, read by the format's library, which checks hashes."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..base import ConfigError, DataError, redact, warn_once
from ..storage import CACHE_BYTES, Storage, file_name, is_remote
from .arrayrecord_readers import SharedReader
from .data_file import FileInfo, IndexedFile, ReadOptions
from .example import ExampleFile
from .records import BadRecord

T = TypeVar("T")
# Read-ahead makes a range of records one request. By default, each opening would prefetch 1 MiB.
_OPTIONS = "readahead_buffer_size:16M,max_parallelism:0,footer_prefetch_bytes:128K"
_PADDING = 96 << 10  # on average: a file's data and its index are each padded to 64 KiB
# The library reads a whole group for any of its records, so larger groups than this are cached.
_LARGE_GROUP_BYTES = 256 << 10
_DAMAGE = re.compile("Corrupted|Truncated Riegeli|Invalid Riegeli")
_CLIENT_FAULT = re.compile("Permanent error|Retry policy|[Cc]redentials|gcloud-cpp|CURL")
_FOOTER_BYTES = 4 << 20  # An opening takes a few requests, so it counts as a large read.


class _Footer(NamedTuple):
    records: int
    writer_options: str


class ArrayRecord(ExampleFile, IndexedFile):
    """An ArrayRecord file. The library makes its requests itself, and not through `Storage`."""

    endings = (".array_record", ".arrayrecord", ".array-record", ".ar")

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        if is_remote(file.path) and not file.path.startswith("gs://"):
            raise ConfigError(
                f"ArrayRecord can be read only from disk or gs://, not from {file.path}. "
                "Copy it there."
            )
        return file._replace(data_bytes=max(file.size - _PADDING, 1))

    def __init__(self, file: FileInfo, options: ReadOptions) -> None:
        super().__init__(file, options)
        open_reader = functools.partial(_open_listed_file, file.path, options.storage)
        self._reader = SharedReader(open_reader, is_remote(file.path))

    def _open(self) -> _Footer:
        path = self.file.path
        try:
            footer = self._request(_footer_of, _FOOTER_BYTES)
        except DataError:
            raise
        except RuntimeError as error:
            if _CLIENT_FAULT.search(str(error)):
                raise self._client_fault(error) from error
            if not any(ending in file_name(path) for ending in self.endings):
                raise ConfigError(
                    f"{path} has no ending that names a format, and it is not ArrayRecord, the "
                    "default. Set grain_file_type, or a source's format."
                ) from None
            raise DataError(
                f"{path} is truncated, damaged or not ArrayRecord ({error}). "
                "Copy it again, or set grain_file_type to its real format."
            ) from error
        if self.file.first + self.file.records > footer.records:
            raise DataError(f"{path} has fewer records than dataset_info.json says. Copy it again.")
        return footer

    def _request(self, call: Callable[[Any], T], size: int) -> T:
        """Calls the library's reader, up to three times if the storage is at fault."""
        for _ in range(2):
            try:
                return self._request_once(call, size)
            except DataError:
                raise
            except RuntimeError as error:
                if _DAMAGE.search(str(error)):
                    raise
                self._read_last_byte()
                self.options.storage.metrics.add(retries=1)
        return self._request_once(call, size)

    def _request_once(self, call: Callable[[Any], T], size: int) -> T:
        """Makes a call that reads about `size` bytes, and hedges it if the storage is slow."""
        storage = self.options.storage

        def attempt() -> T:
            with self._reader.borrowed() as reader:
                return call(reader)

        with storage.metrics.reading(self.file.path):
            storage.metrics.add(requests=1)
            if self._is_slow:
                return storage.hedger.first_answer(attempt, size)
            return attempt()

    def _client_fault(self, error: Exception) -> DataError:
        return DataError(
            redact(
                f"{self.file.path} can be read, but not by ArrayRecord's own client for GCS, which "
                f"says: {error} That client uses only Google's default credentials, and cannot "
                "read a bucket that charges its readers. Give it such credentials, or read the "
                "files through gcsfuse."
            )
        )

    def _read_last_byte(self) -> None:
        """Waits out a passing fault of the storage. Raises for a lasting one, or a cut file."""
        self._read(self.file.size - 1, self.file.size)

    def count(self) -> int:
        return self.index.records

    @functools.cached_property
    def _large_group_size(self) -> int | None:
        """The records in a group, or None if groups are small."""
        option = re.search(r"group_size:(\d+)", self.index.writer_options)
        if option is None:
            return None
        records = min(int(option.group(1)), self.count())
        size = self.file.size * records // max(self.count(), 1)
        if records == 1 or size <= _LARGE_GROUP_BYTES:
            return None
        if size > CACHE_BYTES // 8:
            raise DataError(
                f"{self.file.path} was written with a group_size of {records:,}, so "
                f"{size >> 20:,} MiB must be read for any record. Write it again with group_size:1."
            )
        warn_once(
            f"Some ArrayRecord files have a large group_size. Past {CACHE_BYTES >> 20} MiB of "
            "them, shuffling reads each group many times. Write them with group_size:1, or run "
            "`input-pipeline prepare`."
        )
        return records

    def records(self, start: int, stop: int) -> list[bytes | BadRecord]:
        group_size = self._large_group_size
        if group_size is None:
            return self._fetch(start, stop)
        items: list[bytes | BadRecord] = []
        for first in range(start - start % group_size, stop, group_size):
            fetch = functools.partial(self._fetch, first, min(first + group_size, self.count()))
            group = self.options.storage.cached((self.file.path, first), fetch)
            items += group[max(start - first, 0) : stop - first]
        return items

    def _fetch(self, start: int, stop: int) -> list[bytes | BadRecord]:
        """Reads a range of records, with a `BadRecord` for each that is damaged."""
        read_bytes = max(self.file.size - _PADDING, 0) * (stop - start) // max(self.count(), 1)
        try:
            items = self._request(lambda reader: reader.read(start, stop), read_bytes)
        except DataError:
            raise
        except RuntimeError as error:
            self._check_local_file()
            if _CLIENT_FAULT.search(str(error)):
                raise self._client_fault(error) from error
            if not _DAMAGE.search(str(error)):
                raise DataError(
                    f"Cannot read records {start} to {stop} of {self.file.path}: {error}"
                ) from error
            return self._around_damage(start, stop, error)
        self._check_local_file()
        if not all(items):  # The library gives empty records past the end of a file that was cut.
            self._read_last_byte()
        self.options.storage.metrics.add(bytes=read_bytes)
        return items

    def _around_damage(self, start: int, stop: int, error: Exception) -> list[bytes | BadRecord]:
        """Halves a range until it finds the damaged records. A group is damaged as a whole."""
        if stop - start == 1 or self._large_group_size:
            self._read_last_byte()
            return [BadRecord(f"is damaged ({error})")] * (stop - start)
        middle = (start + stop) // 2
        return self._fetch(start, middle) + self._fetch(middle, stop)

    def _check_local_file(self) -> None:
        """Refuses a local file that was written to. The library does not lend its descriptor."""
        if not is_remote(self.file.path):
            self.options.storage.check_unchanged(self.file.path)


def _footer_of(reader: Any) -> _Footer:
    return _Footer(reader.num_records(), reader.writer_options_string() or "")


def _open_listed_file(path: str, storage: Storage) -> Any:
    """Opens the library's reader, which stays with the generation that it finds."""
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(path, _OPTIONS)
    if not reader.ok():
        reader.close()  # The library reports why it could not open a file only on closing.
        raise RuntimeError("it is not an ArrayRecord file")
    storage.check_unchanged(path)
    return reader
