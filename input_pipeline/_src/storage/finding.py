"""Finds the files that a path, a folder or a glob pattern stands for. No fault is taken for an empty folder."""

import fnmatch
import functools
import glob
import os
import re
import stat
from collections.abc import Iterator
from urllib.parse import urlsplit

import fsspec
from fsspec.utils import glob_translate

from ..base import DataError, Json, redact
from .paths import is_gcs, is_remote, is_web, local_path
from .storage import WHOLE_FILE_BYTES, FileStamp, Storage


def find_files(storage: Storage, pattern: str) -> dict[str, int]:
    """The size of each file. A name that exists as it is written, such as `run[v2]`, is not taken for a pattern."""
    if is_web(pattern):
        return storage.retry(pattern, lambda: _on_the_web(storage, pattern), listing=True)
    search = _on_gcs if is_gcs(pattern) else _with_fsspec if is_remote(pattern) else _on_disk
    start = pattern if is_remote(pattern) else local_path(pattern)
    parts = start.split("/")
    magic = [i for i, part in enumerate(parts) if glob.has_magic(part)]
    # Only brackets are usual in names, so a part with a wildcard is always a pattern.
    first_wildcard = next((i for i in magic if re.search(r"[*?]", parts[i])), len(parts))
    for fixed in [first_wildcard, *(i for i in reversed(magic) if i < first_wildcard)]:
        root = "/".join(parts[:fixed]) or "/" * start.startswith("/")
        if found := search(storage, root, parts[fixed:]):
            return found
    return search(storage, start, []) if first_wildcard < len(parts) else {}


def _on_disk(storage: Storage, root: str, parts: list[str]) -> dict[str, int]:
    def search() -> dict[str, int]:
        found = {}
        for path, status in _walk(
            os.path.abspath(root), parts or (["**"] if os.path.isdir(root) else []), ()
        ):
            found[path] = status.st_size
            storage.stamps.setdefault(path, FileStamp.of(status))
            storage.metrics.add(listed=1)
        return found

    return storage.retry(root or ".", search, listing=True)


def _walk(
    path: str, parts: list[str], folders: tuple[str, ...]
) -> Iterator[tuple[str, os.stat_result]]:
    """As `glob`, which hides errors and follows links in circles. `folders` are the real paths that `**` is in."""
    if parts and not glob.has_magic(parts[0]):
        yield from _walk(os.path.normpath(os.path.join(path, parts[0])), parts[1:], folders)
        return
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise
        return
    if not stat.S_ISDIR(status.st_mode):
        if not parts or (parts == ["**"] and folders):
            yield path, status
    elif parts:
        deep = parts[0] == "**"
        if deep:
            real = os.path.join(os.path.realpath(path), "")
            if any(folder.startswith(real) for folder in folders):
                return
            folders = (*folders, real)
            yield from _walk(path, parts[1:], ())
        with os.scandir(path) as entries:
            names = fnmatch.filter([entry.name for entry in entries], parts[0])
        for name in names:
            if name != "lost+found" and (parts[0].startswith(".") or not name.startswith(".")):
                yield from _walk(os.path.join(path, name), parts if deep else parts[1:], folders)


def _on_gcs(storage: Storage, root: str, parts: list[str]) -> dict[str, int]:
    """gcsfs would start a listing again after a fault on any page, so we ask for each page ourselves."""
    fs, (scheme, _, bucket, *folders) = storage.filesystem(root), root.rstrip("/").split("/")
    folder = "".join(f"{name}/" for name in folders)

    def get(*request: str, **query: str) -> Json:
        try:
            return fs.call("GET", *request, json_out=True, **query)
        except FileNotFoundError:
            return {}

    def ask(*request: str, **query: str) -> Json:
        storage.metrics.add(listed=1)
        return storage.retry(root, functools.partial(get, *request, **query), listing=True)

    if (
        not parts
        and folder
        and not root.endswith("/")
        and (one := ask("b/{}/o/{}", bucket, folder[:-1]))
    ):
        objects = [one]
    else:
        pattern = "/".join(parts) or "**"
        query = {"prefix": folder + re.split(r"[*?[]", pattern)[0]}
        query |= {} if "/" in pattern or "**" in pattern else {"delimiter": "/"}
        pages = [ask("b/{}/o", bucket, **query)]
        while token := pages[-1].get("nextPageToken"):
            pages.append(ask("b/{}/o", bucket, pageToken=token, **query))
        matches = re.compile(re.escape(folder) + glob_translate(pattern)).match
        objects = [
            each for page in pages for each in page.get("items", ()) if matches(each["name"])
        ]
    found = {}
    for each in objects:
        path = f"{scheme}//{bucket}/{each['name']}"
        if each.get("contentEncoding") == "gzip":
            raise DataError(
                f"{path} is stored with Content-Encoding: gzip, so GCS ignores ranges in it. "
                "Upload it again without that header."
            )
        if not path.endswith("/"):
            found[path] = int(each["size"])
            storage.generations.setdefault(path, each.get("generation", ""))
            storage.checksums.setdefault(path, each.get("crc32c", ""))
    return found


def _with_fsspec(storage: Storage, root: str, parts: list[str]) -> dict[str, int]:
    fs, pattern = storage.filesystem(root), "/".join([root.rstrip("/"), *parts]) if parts else root

    def fail(error: Exception) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    def search() -> Json:
        walks = (
            type(fs).find is fsspec.AbstractFileSystem.find
        )  # It leaves out what it cannot list, unless told.
        options = {"detail": True} | ({"on_error": fail} if walks else {})
        try:
            if not parts:
                return fs.find(root, **options)
            return fs.glob("/".join([glob.escape(fs._strip_protocol(root)), *parts]), **options)
        except FileNotFoundError:
            return {}

    found = storage.retry(pattern, search, listing=True)
    # The names come back without the protocol, and for some without the server.
    start = pattern.rstrip("/").removesuffix(fs._strip_protocol(pattern))
    restore = (lambda name: start + name) if start != pattern.rstrip("/") else fs.unstrip_protocol
    return {
        restore(name): int(info["size"])
        for name, info in found.items()
        if info["type"] == "file" and not name.endswith("/")
    }


def _on_the_web(storage: Storage, url: str) -> dict[str, int]:
    """A web server has no listings, so a URL names one file."""
    if "*" in urlsplit(url).path:
        raise DataError(
            redact(
                f"{url} is a pattern, but a web server cannot be listed. Write {{0..9}} or a list."
            )
        )
    fs = storage.filesystem(url)
    size = fs.info(url)["size"]
    if size is None:
        raise DataError(redact(f"The server of {url} does not say how large it is. Download it."))
    if size > WHOLE_FILE_BYTES:
        try:
            with fs.open(url, size=size, cache_type="none") as file:
                file.seek(1)
                file.read(1)
        except ValueError:
            raise DataError(
                redact(
                    f"The server of {url} ignores ranges, and it is over {WHOLE_FILE_BYTES >> 20} MiB. Download it."
                )
            ) from None
    return {url: size}
