"""Ranged reads, from disk or any fsspec URL, with retries."""

import itertools
import os
import threading
import time
import types
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import cachetools
import fsspec
from fsspec import AbstractFileSystem

from ..base import ConfigError, DataError, HostMetrics, cause_of, describe, log, redact, threads
from ..config import StorageSettings
from . import retries
from .paths import is_gcs, is_remote, is_web, local_path

T = TypeVar("T")
CACHE_BYTES = 256 << 20
WHOLE_FILE_BYTES = 32 << 20  # the largest file that is taken from a web server that ignores ranges
_REQUEST_TIMEOUT_S = 120
_REPLACED = "It was deleted (404) or replaced after it was listed. Leave the files alone while a run reads them."


def refuse_lfs_pointer(path: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise DataError(
            f"{redact(path)} is a Git LFS pointer, and not the file that it stands for. Run `git lfs pull`."
        )


class FileStamp(NamedTuple):
    """What shows that a local file was written again."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, status.st_mtime_ns)


class Storage:
    def __init__(self, settings: StorageSettings, metrics: HostMetrics) -> None:
        self.metrics, self.hf_token, self.pools = (
            metrics,
            settings.hf_token.get_secret_value() or None,
            threads.Pools(),
        )
        self.closed = threading.Event()
        self.generations: dict[
            str, str
        ] = {}  # of objects on GCS, as first listed. Reads ask for these.
        self.checksums: dict[str, str] = {}  # the crc32c of those generations
        self.stamps: dict[
            str, FileStamp
        ] = {}  # of local files, as first listed or read on this host
        self._patience_s = settings.stall_timeout_s
        self._filesystems: dict[str, AbstractFileSystem] = {}
        self._without_ranges: set[str] = set()
        self._lock = threading.Lock()
        cache = cachetools.LRUCache[Hashable, list[bytes]](
            CACHE_BYTES, getsizeof=lambda parts: sum(map(len, parts))
        )
        self.cached: Callable[[Hashable, Callable[[], list]], list] = cachetools.cached(
            cache, key=lambda key, load: key, condition=threading.Condition()
        )(lambda key, load: load())
        """For what can only be fetched whole and is used in parts: calls `load` unless `key` was fetched lately."""

    def close(self) -> None:
        self.closed.set()
        self.cached.cache_clear()  # type: ignore[attr-defined]

    def filesystem(self, path: str) -> AbstractFileSystem:
        server = "/".join(path.split("/")[:3])
        with self._lock:
            if server not in self._filesystems:
                self._filesystems[server] = self._connect(path)
            return self._filesystems[server]

    def _connect(self, path: str) -> AbstractFileSystem:
        if "::" in path:
            raise ConfigError(
                redact(f"{path} is a chained URL, which cannot be read in ranges. Name the files.")
            )
        if is_gcs(path):
            # gcsfs's default class is an experimental one, which would also talk gRPC to find the kind of bucket.
            from gcsfs.core import GCSFileSystem

            fs = GCSFileSystem(
                skip_instance_cache=True,
                use_listings_cache=False,
                requests_timeout=_REQUEST_TIMEOUT_S,
            )
            # gcsfs retries six times over half a minute, also after a 401, and has no setting for it. `retry` decides.
            if once := getattr(fs._request, "__wrapped__", None):
                fs._request = types.MethodType(once, fs)
            return fs
        options = {"token": self.hf_token} if path.startswith("hf://") else {}
        try:
            return fsspec.url_to_fs(path, **options)[0]
        except Exception as error:
            raise ConfigError(redact(f"Cannot connect to {path}: {describe(error)}")) from None

    def retry(
        self, path: str, request: Callable[[], T], listing: bool = False, counts: bool = True
    ) -> T:
        """Repeats `request` through passing faults. The patience counts from the first fault.

        `counts` says whether an attempt is one of the `requests` in the metrics.
        """
        remote, deadline = is_remote(path), 0.0
        limit = (
            retries.DISK_PATIENCE_S
            if not remote
            else retries.LISTING_PATIENCE_S
            if listing
            else self._patience_s
        )
        for attempt in itertools.count():
            try:
                if counts:
                    self.metrics.add(requests=1)
                return request()
            except (ConfigError, DataError):
                raise
            except Exception as error:
                deadline = deadline or time.monotonic() + min(limit, self._patience_s)
                pause = retries.pause_after(error, attempt, remote)
                again = pause is not None and time.monotonic() + pause < deadline
                if again and attempt == 5:
                    log.warning("Still retrying %s", redact(f"{path}: {describe(error)}"))
                if not again or threads.exiting.done() or self.closed.wait(pause):
                    gone = path in self.generations and retries.status_of(error) == 404
                    advice = _REPLACED if gone else retries.advice_for(error, remote)
                    raise DataError(redact(f"Cannot read {path}. {advice}")) from cause_of(error)
        raise AssertionError

    def read(self, path: str, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` to `stop`, which the caller keeps within the listed size."""
        if start >= stop:
            return b""
        with self.metrics.reading(path):
            data = self.retry(path, lambda: self._read(path, start, stop))
        self._count(path, len(data), stop - start)
        return data

    def read_local(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """As `read`, for many small ranges of a file on disk, which is opened once."""

        with self.metrics.reading(path):
            parts = self.retry(path, lambda: self._read_from_disk(path, ranges))
        self._count(path, sum(map(len, parts)), sum(stop - start for start, stop in ranges))
        return parts

    def _read_from_disk(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        with open(path, "rb", buffering=0) as file:
            parts = [_read_range(file.fileno(), start, stop) for start, stop in ranges]
            # This comes afterwards, so that it covers these bytes. A short read has an error of its own.
            if sum(map(len, parts)) == sum(stop - start for start, stop in ranges):
                self._check_stamp(path, os.fstat(file.fileno()))
        return parts

    def _check_stamp(self, path: str, status: os.stat_result) -> None:
        now = FileStamp.of(status)
        first = self.stamps.setdefault(path, now)
        if now == first:
            return
        change = "was truncated" if now.size < first.size else "was written to"
        raise DataError(
            f"{path} {change} after it was listed: its size or time of modification has changed. "
            "Leave the files alone while a run reads them."
        )

    def _count(self, path: str, given: int, asked: int) -> None:
        if given != asked:
            raise DataError(
                f"{redact(path)} gave {given:,} bytes for a range of {asked:,}. "
                "It was truncated or has changed since it was listed, or its server ignores ranges."
            )
        self.metrics.add(bytes=given)

    def _read(self, path: str, start: int, stop: int) -> bytes:
        if not is_remote(path):
            return self._read_from_disk(path, [(start, stop)])[0]
        fs, options = self.filesystem(path), dict[str, object]()
        if generation := self.generations.get(path):
            options = {"generation": generation}
        elif path.startswith("hf://"):  # It would ask for the size, and fetch 5 MiB past the range.
            options = {"cache_type": "none", "size": stop}
        elif is_web(path):
            options = {"headers": {"Accept-Encoding": "identity"}}
        if path not in self._without_ranges:
            data = fs.cat_file(path, start=start, end=stop, **options)
            if not is_web(path) or len(data) <= stop - start:
                return data
            self._without_ranges.add(path)
        return self.cached(path, lambda: [fs.cat_file(path, **options)])[0][start:stop]

    def check_unchanged(self, path: str) -> None:
        """Refuses a file that is no longer the listed one, for a library that opens it by itself."""
        listed = self.generations.get(path)
        if not is_remote(path):
            self.retry(path, lambda: self._check_stamp(path, os.stat(path)), counts=False)
        elif listed:
            fs = self.filesystem(path)
            with self.metrics.reading(path):  # `fs.info` would also ask for a listing.
                now = self.retry(
                    path,
                    lambda: fs.call("GET", "b/{}/o/{}", *fs.split_path(path)[:2], json_out=True),
                )
            if now["generation"] != listed:
                raise DataError(f"Cannot read {path}. {_REPLACED}")

    def read_if_there(self, path: str) -> bytes | None:
        """The whole of a small file."""

        def fetch() -> bytes | None:
            try:
                if is_remote(path):
                    return self.filesystem(path).cat_file(path)
                with open(local_path(path), "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

        with self.metrics.reading(path):
            return self.retry(path, fetch, listing=True)


def _read_range(descriptor: int, start: int, stop: int) -> bytes:
    """The bytes of a range, or those up to the end of the file. A mount may give them in pieces."""
    data = os.pread(descriptor, stop - start, start)
    while 0 < len(data) < stop - start:
        more = os.pread(descriptor, stop - start - len(data), start + len(data))
        if not more:
            break
        data += more
    return data


class RangedFile(fsspec.spec.AbstractBufferedFile):
    """A file object for libraries that want one. Each read is one call of `fetch` with a start and a stop."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch_range = fetch
        super().__init__(None, "", size=size, cache_type="none")
