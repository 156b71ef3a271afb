"""Ranged reads, from disk or any fsspec URL, with retries."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import cachetools
import fsspec
from fsspec import AbstractFileSystem

from ..base import ConfigError, DataError, HostMetrics, cause_of, describe, log, redact, threads
from ..config import StorageSettings
from . import connections, retries
from .paths import is_remote, is_web, local_path

T = TypeVar("T")
CACHE_BYTES = 256 << 20
WHOLE_FILE_BYTES = 32 << 20
"""The largest file that is taken from a web server that ignores ranges."""
_ATTEMPT_THAT_WARNS = 5
_LEAVE_THEM_ALONE = "Leave the files alone while a run reads them."
_REPLACED = f"It was deleted (404) or replaced after it was listed. {_LEAVE_THEM_ALONE}"


class FileStamp(NamedTuple):
    """What shows that a local file was written again."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(size=status.st_size, modified_ns=status.st_mtime_ns)


class Storage:
    """One process's way to its files: connections, threads, a cache, and what each file was like.

    Every read is of the version of the file that was first seen, or else raises.
    """

    def __init__(self, settings: StorageSettings, metrics: HostMetrics) -> None:
        self.metrics = metrics
        self.hf_token = settings.hf_token.get_secret_value() or None
        self.pools = threads.Pools()
        self.closed = threading.Event()
        self.generations: dict[str, str] = {}
        """Of objects on GCS, as first listed. Reads ask for these."""
        self.checksums: dict[str, str] = {}
        """The CRC32C of those generations."""
        self.stamps: dict[str, FileStamp] = {}
        """Of local files, as first listed or read. Each worker is given a copy."""
        self._patience_s = settings.stall_timeout_s
        self._filesystems: dict[str, AbstractFileSystem] = {}  # by server
        self._without_ranges: set[str] = set()  # URLs whose server ignores ranges
        self._lock = threading.Lock()
        self._cached = _new_cache()

    def close(self) -> None:
        """Stops all retries, and gives up the threads, the sessions and the cache."""
        self.closed.set()
        self.pools.close()
        self._cached.cache_clear()  # type: ignore[attr-defined]
        filesystems = self._filesystems
        self._filesystems = {}
        for server, filesystem in list(filesystems.items()):
            connections.disconnect(server, filesystem)

    def cached(self, key: Hashable, load: Callable[[], list]) -> list:
        """Returns `load()`, a list of bytes, unless it was fetched lately under this key.

        It is for what can only be fetched whole, but is used in parts.
        """
        return self._cached(key, load)

    def filesystem(self, path: str) -> AbstractFileSystem:
        """Returns the file system of a URL's server, and connects to it the first time."""
        server = "/".join(path.split("/")[:3])
        with self._lock:
            filesystem = self._filesystems.get(server)
            if filesystem is None:
                filesystem = connections.connect(path, self.hf_token)
                self._filesystems[server] = filesystem
            return filesystem

    def retry(
        self, path: str, request: Callable[[], T], listing: bool = False, counts: bool = True
    ) -> T:
        """Repeats `request` through transient faults. The patience counts from the first fault.

        A `listing` gets less patience. `counts` says whether attempts count in the metrics.
        """
        deadline = None
        attempt = 0
        while True:
            if counts:
                self.metrics.add(requests=1)
            try:
                return request()
            except (ConfigError, DataError):
                raise
            except Exception as error:
                deadline = deadline or time.monotonic() + self._patience_for(path, listing)
                if not self._wait_to_retry(path, error, attempt, deadline):
                    raise self._lasting_fault(path, error) from cause_of(error)
            attempt += 1

    def _patience_for(self, path: str, listing: bool) -> float:
        if not is_remote(path):
            return min(self._patience_s, retries.DISK_PATIENCE_S)
        if listing:
            return min(self._patience_s, retries.LISTING_PATIENCE_S)
        return self._patience_s

    def _wait_to_retry(self, path: str, error: Exception, attempt: int, deadline: float) -> bool:
        """Sleeps until the next attempt is due. Returns False if there is to be none."""
        pause = retries.pause_after(error, attempt, is_remote(path))
        if pause is None or time.monotonic() + pause >= deadline:
            return False
        if attempt == _ATTEMPT_THAT_WARNS:
            log.warning("Still retrying %s", redact(f"{path}: {describe(error)}"))
        return not threads.exiting.done() and not self.closed.wait(pause)

    def _lasting_fault(self, path: str, error: Exception) -> DataError:
        advice = retries.advice_for(error, is_remote(path))
        if path in self.generations and retries.status_of(error) == 404:
            advice = _REPLACED
        return DataError(redact(f"Cannot read {path}. {advice}"))

    def read(self, path: str, start: int, stop: int) -> bytes:
        """Returns exactly the bytes from `start` to `stop`, which lie within the listed size."""
        if start >= stop:
            return b""
        if not is_remote(path):
            return self.read_local(path, [(start, stop)])[0]
        with self.metrics.reading(path):
            data = self.retry(path, lambda: self._read_remote(path, start, stop))
        self._check_and_count(path, given=len(data), asked=stop - start)
        return data

    def read_local(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Reads many ranges of a file on disk, which is opened once."""
        asked = sum(stop - start for start, stop in ranges)

        def attempt() -> list[bytes]:
            with open(path, "rb", buffering=0) as file:
                parts = [_read_range(file.fileno(), start, stop) for start, stop in ranges]
                # The check comes last, so that it covers these bytes. `_count` tells of too few.
                if sum(map(len, parts)) == asked:
                    self._check_stamp(path, os.fstat(file.fileno()))
            return parts

        with self.metrics.reading(path):
            parts = self.retry(path, attempt)
        self._check_and_count(path, given=sum(map(len, parts)), asked=asked)
        return parts

    def _read_remote(self, path: str, start: int, stop: int) -> bytes:
        """Makes one request. A file whose server ignores ranges is fetched whole, and cached."""
        filesystem = self.filesystem(path)
        options = self._request_options(path, stop)
        if path not in self._without_ranges:
            data = filesystem.cat_file(path, start=start, end=stop, **options)
            if not is_web(path) or len(data) <= stop - start:
                return data
            self._without_ranges.add(path)
        [whole] = self.cached(path, lambda: [filesystem.cat_file(path, **options)])
        return whole[start:stop]

    def _request_options(self, path: str, stop: int) -> dict[str, object]:
        if self.generations.get(path):
            return {"generation": self.generations[path]}
        if path.startswith("hf://"):  # It would ask for the size, and fetch 5 MiB past the range.
            return {"cache_type": "none", "size": stop}
        if is_web(path):
            return {"headers": {"Accept-Encoding": "identity"}}
        return {}

    def _check_and_count(self, path: str, given: int, asked: int) -> None:
        """Adds the bytes of a read to the metrics, and refuses it if some are missing."""
        if given != asked:
            raise DataError(
                f"{redact(path)} gave {given:,} bytes for a range of {asked:,}. "
                "It was truncated or has changed since it was listed, or its server ignores ranges."
            )
        self.metrics.add(bytes=given)

    def read_if_there(self, path: str) -> bytes | None:
        """Returns the whole of a small file, or None if there is none."""

        def attempt() -> bytes | None:
            try:
                if is_remote(path):
                    return self.filesystem(path).cat_file(path)
                with open(local_path(path), "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

        with self.metrics.reading(path):
            return self.retry(path, attempt, listing=True)

    def check_unchanged(self, path: str) -> None:
        """Refuses a file that is no longer the listed one, for a library that opens it itself."""
        if not is_remote(path):
            self.retry(path, lambda: self._check_stamp(path, os.stat(path)), counts=False)
        elif (
            self.generations.get(path) and self._present_generation(path) != self.generations[path]
        ):
            raise DataError(f"Cannot read {path}. {_REPLACED}")

    def _present_generation(self, path: str) -> str:
        """Asks GCS for an object's generation. gcsfs's `info` would also ask for a listing."""
        filesystem = self.filesystem(path)
        bucket, name, _ = filesystem.split_path(path)
        with self.metrics.reading(path):
            reply = self.retry(
                path, lambda: filesystem.call("GET", "b/{}/o/{}", bucket, name, json_out=True)
            )
        return reply["generation"]

    def _check_stamp(self, path: str, status: os.stat_result) -> None:
        """Refuses a local file that has changed since it was first seen."""
        now = FileStamp.of(status)
        first = self.stamps.setdefault(path, now)
        if now == first:
            return
        change = "was truncated" if now.size < first.size else "was written to"
        raise DataError(
            f"{path} {change} after it was listed: its size or time of modification has changed. "
            f"{_LEAVE_THEM_ALONE}"
        )


def _new_cache() -> Callable[[Hashable, Callable[[], list]], list]:
    """Makes the function behind `Storage.cached`. Threads that want one key share one load."""
    cache = cachetools.LRUCache[Hashable, list[bytes]](
        CACHE_BYTES, getsizeof=lambda parts: sum(map(len, parts))
    )

    @cachetools.cached(cache, key=lambda key, load: key, condition=threading.Condition())
    def cached(key: Hashable, load: Callable[[], list]) -> list:
        return load()

    return cached


def _read_range(descriptor: int, start: int, stop: int) -> bytes:
    """Reads a range, or up to the end of the file. A mount may give the bytes in pieces."""
    data = os.pread(descriptor, stop - start, start)
    while 0 < len(data) < stop - start:
        more = os.pread(descriptor, stop - start - len(data), start + len(data))
        if not more:
            break
        data += more
    return data


def refuse_lfs_pointer(path: str, head: bytes) -> None:
    """Refuses the small text that Git leaves in the place of a file that was not pulled."""
    if head.startswith(b"version https://git-lfs"):
        raise DataError(
            f"{redact(path)} is a Git LFS pointer, and not the file that it stands for. "
            "Run `git lfs pull`."
        )


class RangedFile(fsspec.spec.AbstractBufferedFile):
    """A file object for libraries that want one. Each read is one call of `fetch(start, stop)`."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch_range = fetch
        super().__init__(None, "", size=size, cache_type="none")
