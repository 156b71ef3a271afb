"""Listings and ranged reads, from disk or any fsspec URL, with retries."""

import glob
import io
import os
import random
import threading
import time
import types
from collections.abc import Callable
from typing import Any, TypeVar

from input_pipeline import threads
from input_pipeline.errors import ConfigError, DataError, cause_of, describe, log, redact
from input_pipeline.meter import Meter

T = TypeVar("T")
_LISTING_PATIENCE_S = 60
_REQUEST_TIMEOUT_S = 120
_ADVICE = {
    401: "The credentials were refused (401). Sign in again.",
    403: "Access is forbidden (403). Give this account the right to read it.",
    404: "It does not exist (404). Check the path.",
}
_REPLACED = "It was deleted (404) or replaced after it was listed. Leave the files alone while a run reads them."


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def local_path(path: str) -> str:
    return os.path.expanduser(path.removeprefix("file://"))


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind a client's error, if it has one."""
    if error is None:
        return None
    if type(error).__module__ == "aiohttp.http_exceptions":  # They say 400 of any broken reply, such as a cut body.
        return None
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            if str(value := getattr(holder, name, "")).isdigit() and int(value) >= 400:
                return int(value)
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # gcsfs raises a bare OSError.
        return 403
    return status_of(error.__cause__) or (404 if isinstance(error, FileNotFoundError) else None)


def _may_pass(error: Exception, attempt: int) -> bool:
    status = status_of(error)
    if status is not None:
        return (
            status in (408, 429) or status >= 500 or (status == 401 and attempt == 0)
        )  # A token may just have expired.
    client = type(error).__module__.split(".")[0]
    return isinstance(error, OSError | TimeoutError) or client.startswith(("aiohttp", "http", "fsspec", "google"))


class Storage:
    def __init__(self, meter: Meter, patience_s: float, hf_token: str = "") -> None:
        self.meter, self.hf_token = meter, hf_token or None
        self.closed = threading.Event()
        self.generations: dict[str, str] = {}  # of objects on GCS, as first listed. Reads ask for these.
        self._patience_s = patience_s
        self._filesystems: dict[str, Any] = {}
        self._lock = threading.Lock()

    def filesystem(self, path: str) -> Any:
        server = "/".join(path.split("/")[:3])
        with self._lock:
            if server not in self._filesystems:
                self._filesystems[server] = self._connect(path)
            return self._filesystems[server]

    def _connect(self, path: str) -> Any:
        import fsspec

        if "::" in path:
            raise ConfigError(redact(f"{path} is a chained URL, which cannot be read in ranges. Name the files."))
        if path.startswith(("gs://", "gcs://")):
            fs = fsspec.filesystem(
                "gs", skip_instance_cache=True, use_listings_cache=False, requests_timeout=_REQUEST_TIMEOUT_S
            )
            # gcsfs retries six times over half a minute, also after a 401, and has no setting for it. `retry` decides.
            if once := getattr(fs._request, "__wrapped__", None):
                fs._request = types.MethodType(once, fs)
            return fs
        try:
            return fsspec.url_to_fs(path, **({"token": self.hf_token} if path.startswith("hf://") else {}))[0]
        except Exception as error:
            raise ConfigError(redact(f"Cannot connect to {path}: {describe(error)}")) from None

    def retry(self, path: str, request: Callable[[], T], listing: bool = False) -> T:
        """Repeats `request` through passing faults, with exponential backoff and jitter."""
        deadline = time.monotonic() + min(self._patience_s, _LISTING_PATIENCE_S if listing else self._patience_s)
        attempt = 0
        while True:
            try:
                self.meter.add(requests=1)
                return request()
            except (ConfigError, DataError):
                raise
            except Exception as error:
                pause = random.uniform(0.5, 1) * min(0.1 * 2 ** min(attempt, 10), 30)
                again = is_remote(path) and _may_pass(error, attempt) and time.monotonic() + pause < deadline
                if again and attempt == 5:
                    log.warning("Still retrying %s", redact(f"{path}: {describe(error)}"))
                if not again or threads.exiting.is_set() or self.closed.wait(pause):
                    status = status_of(error) or 0
                    gone = status == 404 and path in self.generations
                    advice = _REPLACED if gone else _ADVICE.get(status, describe(error))
                    raise DataError(redact(f"Cannot read {path}. {advice}")) from cause_of(error)
            attempt += 1

    def find(self, pattern: str) -> dict[str, int]:
        """The sizes of the files that a path, a folder or a glob pattern stands for."""
        search = self._find_remote if is_remote(pattern) else _find_local
        return self.retry(pattern, lambda: search(pattern), listing=True)

    def _find_remote(self, pattern: str) -> dict[str, int]:
        fs = self.filesystem(pattern)
        try:
            found = fs.glob(pattern, detail=True) if glob.has_magic(pattern) else {}
            found = found or fs.find(pattern, detail=True)
        except FileNotFoundError:
            return {}
        files = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
        for name, info in files.items():
            if info.get("contentEncoding") == "gzip":
                raise DataError(
                    f"{name} is stored with Content-Encoding: gzip, so GCS ignores ranges in it. "
                    "Upload it again without that header."
                )
        # The names come back without the protocol, and for some without the server.
        start = pattern.rstrip("/").removesuffix(fs._strip_protocol(pattern))
        restore = (lambda name: start + name) if start != pattern.rstrip("/") else fs.unstrip_protocol
        for name, info in files.items():
            if "generation" in info:
                self.generations.setdefault(restore(name), info["generation"])
        return {restore(name): int(info["size"]) for name, info in files.items()}

    def read(self, path: str, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` to `stop`, which the caller keeps within the listed size."""
        if start >= stop:
            return b""
        with self.meter.reading(path):
            data = self.retry(path, lambda: self._read(path, start, stop))
        self.meter.add(bytes=len(data))
        return data

    def _read(self, path: str, start: int, stop: int) -> bytes:
        if is_remote(path):
            pin = {"generation": self.generations[path]} if path in self.generations else {}
            data = self.filesystem(path).cat_file(path, start=start, end=stop, **pin)
        else:
            with open(path, "rb") as file:
                file.seek(start)
                data = file.read(stop - start)
        if len(data) != stop - start:
            raise DataError(
                f"{path} gave {len(data):,} bytes for a range of {stop - start:,}. "
                "It has changed since it was listed, or its server ignores ranges."
            )
        return data

    def check_unchanged(self, path: str) -> None:
        """For a library that opens an object by itself, and so gets its latest generation."""
        if listed := self.generations.get(path):
            fs = self.filesystem(path)
            with self.meter.reading(path):  # `fs.info` would also ask for a listing.
                now = self.retry(path, lambda: fs.call("GET", "b/{}/o/{}", *fs.split_path(path)[:2], json_out=True))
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

        with self.meter.reading(path):
            return self.retry(path, fetch, listing=True)


def _find_local(pattern: str) -> dict[str, int]:
    pattern = local_path(pattern)
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "**")
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    return {os.path.abspath(path): os.path.getsize(path) for path in paths if not os.path.isdir(path)}


class RangedFile(io.RawIOBase):
    """A file object for libraries that want one. Each read is one request."""

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self._path, self._size, self._position = storage, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._size, self._position + size)
        data = self._storage.read(self._path, self._position, stop)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
