"""Ranged reads, from disk or any fsspec URL, through faults and slow requests."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import cachetools
import fsspec
from fsspec import AbstractFileSystem

from ..base import (
    ConfigError,
    DataError,
    HostMetrics,
    cause_of,
    describe,
    log,
    redact,
    threads,
    warn_once,
)
from ..config import StorageSettings
from . import advice, connections, gcs, retries
from .hedging import Hedger
from .hub_files import HubFile
from .mounts import Mounts
from .paths import is_gcs, is_remote, is_web, local_path

T = TypeVar("T")
CACHE_BYTES = 256 << 20
WHOLE_FILE_BYTES = 32 << 20
"""The largest file that is taken from a web server that ignores ranges."""
_SMALL_FILE_BYTES = 8 << 20  # about the largest that is read whole: a tokenizer
_FAULTS_THAT_WARN = 6
_PAUSE_THAT_WARNS_S = 30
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
        self.scratch_dir = settings.scratch_dir
        self.pools = threads.Pools()
        self.closed = threading.Event()
        self.generations: dict[str, str] = {}
        """Of objects on GCS, as first listed. Reads ask for these."""
        self.checksums: dict[str, str] = {}
        """The CRC32C of those generations."""
        self.stamps: dict[str, FileStamp] = {}
        """Of local files, as first listed or read. Each worker is given a copy."""
        self.mounts = Mounts()
        self.hedger = Hedger(metrics)
        self._patience_s = settings.stall_timeout_s
        self._filesystems: dict[str, AbstractFileSystem] = {}  # by server
        self._without_ranges: set[str] = set()  # URLs whose server ignores ranges
        self._lock = threading.Lock()
        self._cached = _new_cache()

    def close(self) -> None:
        """Stops all retries, and gives up the threads, the sessions and the cache."""
        self.closed.set()
        self.pools.close()
        self.hedger.close()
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
        server = _server_of(path)
        if is_gcs(path):  # One session, and one look for credentials, serves all buckets.
            server = "gs://"
        with self._lock:
            filesystem = self._filesystems.get(server)
            if filesystem is None:
                filesystem = connections.connect(path, self.hf_token)
                self._filesystems[server] = filesystem
            return filesystem

    def is_slow(self, path: str) -> bool:
        """Whether each read of a file has to wait: it is remote, or on a mount such as gcsfuse."""
        return is_remote(path) or self.mounts.is_slow(path)

    def ask(self, path: str, read: Callable[[], T], size: int = 0, listing: bool = False) -> T:
        """Calls `read` through transient faults, and a second time at once if it is slow.

        It must change nothing, and give about `size` bytes.
        """
        if not self.is_slow(path):
            return self.retry(path, read, listing)
        return self.retry(path, lambda: self.hedger.first_answer(read, size), listing)

    def retry(
        self, path: str, request: Callable[[], T], listing: bool = False, counts: bool = True
    ) -> T:
        """Repeats `request` through transient faults.

        A `listing` gets less patience. `counts` says whether attempts count in the metrics.
        """
        backoff = retries.Backoff(is_remote(path), listing, self._patience_s)
        while True:
            if counts:
                self.metrics.add(requests=1)
            try:
                return request()
            except (ConfigError, DataError):
                raise
            except Exception as error:
                if not self._wait_to_retry(path, error, backoff):
                    raise self._lasting_fault(path, error) from cause_of(error)
                if self._lacks_credentials(path, error):
                    gcs.look_for_credentials_again(self.filesystem(path))
            self.metrics.add(retries=1)

    def _wait_to_retry(self, path: str, error: Exception, backoff: retries.Backoff) -> bool:
        """Sleeps until the next attempt is due. Returns False if there is to be none."""
        pause = backoff.pause_after(error)
        if pause is None:
            return False
        if pause > _PAUSE_THAT_WARNS_S:
            warn_once(f"The server of {_server_of(path)} asks for a pause, so reading waits.")
        elif backoff.faults == _FAULTS_THAT_WARN:
            log.warning("Still retrying %s", redact(f"{path}: {describe(error)}"))
        return not threads.exiting.done() and not self.closed.wait(pause)

    def _lacks_credentials(self, path: str, error: Exception) -> bool:
        is_refused = is_gcs(path) and retries.status_of(error) == 401
        return is_refused and gcs.lacks_credentials(self.filesystem(path))

    def _lasting_fault(self, path: str, error: Exception) -> DataError:
        if not is_remote(path):
            explanation = advice.advice_for_disk(error)
        elif path in self.generations and retries.status_of(error) == 404:
            explanation = _REPLACED
        elif self._lacks_credentials(path, error):
            explanation = advice.NO_CREDENTIALS
        else:
            explanation = advice.advice_for_remote(error)
        return DataError(redact(f"Cannot read {path}. {explanation}"))

    def read(self, path: str, start: int, stop: int) -> bytes:
        """Returns exactly the bytes from `start` to `stop`, which lie within the listed size."""
        if start >= stop:
            return b""
        if not is_remote(path):
            return self.read_local(path, [(start, stop)])[0]
        self.filesystem(path)  # The time to connect is no reason for a hedge.
        with self.metrics.reading(path):
            data = self.ask(path, lambda: self._read_remote(path, start, stop), stop - start)
        self._check_and_count(path, given=len(data), asked=stop - start)
        return data

    def read_ranges(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Reads several ranges of a file: all at once if it is slow, or else with one `open`."""
        if not self.is_slow(path):
            return self.read_local(path, ranges)
        if len(ranges) == 1:
            return [self.read(path, *ranges[0])]
        return self.pools.ranges.map(lambda each: self.read(path, *each), ranges)

    def read_local(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Reads many ranges of a file on disk, which is opened once."""
        asked = sum(stop - start for start, stop in ranges)

        def attempt() -> list[bytes]:
            began_at = time.monotonic()
            with open(path, "rb", buffering=0) as file:
                self.mounts.note_open(path, time.monotonic() - began_at)
                parts = [_read_range(file.fileno(), start, stop) for start, stop in ranges]
                # The check comes last, so that it covers these bytes. Too few are told of below.
                if sum(map(len, parts)) == asked:
                    self._check_stamp(path, os.fstat(file.fileno()))
            return parts

        with self.metrics.reading(path):
            parts = self.ask(path, attempt, asked)
        self._check_and_count(path, given=sum(map(len, parts)), asked=asked)
        return parts

    def _read_remote(self, path: str, start: int, stop: int) -> bytes:
        """Makes one request. A file whose server ignores ranges is fetched whole, and cached."""
        on_the_hub = HubFile.at(path)
        if on_the_hub:
            return on_the_hub.read(self.hf_token, (start, stop))
        filesystem = self.filesystem(path)
        options = self._request_options(path)
        if path not in self._without_ranges:
            data = filesystem.cat_file(path, start=start, end=stop, **options)
            if not is_web(path) or len(data) <= stop - start:
                return data
            self._without_ranges.add(path)
        [whole] = self.cached(path, lambda: [filesystem.cat_file(path, **options)])
        return whole[start:stop]

    def _request_options(self, path: str) -> dict[str, object]:
        if self.generations.get(path):
            return {"generation": self.generations[path]}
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
            on_the_hub = HubFile.at(path)
            try:
                if on_the_hub:
                    return on_the_hub.read(self.hf_token)
                if is_remote(path):
                    return self.filesystem(path).cat_file(path)
                with open(local_path(path), "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

        with self.metrics.reading(path):
            return self.ask(path, attempt, _SMALL_FILE_BYTES, listing=True)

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
            reply = self.ask(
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


def _server_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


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
