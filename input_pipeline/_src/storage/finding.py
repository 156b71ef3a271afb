"""Finds the files that a path, a folder or a glob pattern stands for.

An error of the storage is never reported as "no files". Each kind of storage has a search, which
gets a `root` that is taken as it is written, and the `parts` of a pattern below it.
"""

import fnmatch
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

_ANY_DEPTH = "**"
# A listing is taken to be as slow as a read of so many bytes.
_PAGE_BYTES = 2 << 20
WHOLE_LISTING_BYTES = 32 << 20  # for a client that gives all its pages at once


def find_files(storage: Storage, pattern: str) -> dict[str, int]:
    """Returns the size of each file.

    A name that exists as it is written, such as `run[v2]`, is not taken for a pattern.
    """
    if is_web(pattern):
        return storage.ask(pattern, lambda: _on_the_web(storage, pattern), listing=True)
    if is_gcs(pattern):
        search = _on_gcs
    elif is_remote(pattern):
        search = _with_fsspec
    else:
        search = _on_disk
        pattern = local_path(pattern)

    parts = pattern.split("/")
    for literal in _literal_part_counts(parts):
        root = "/".join(parts[:literal])
        if not root and pattern.startswith("/"):
            root = "/"
        found = search(storage, root, parts[literal:])
        if found:
            return found
    return {}


def _literal_part_counts(parts: list[str]) -> list[int]:
    """Returns how many leading parts of a pattern to take as they are written, for each try.

    Brackets are usual in names, so they are tried literally first. `*` and `?` are tried
    literally last.

    >>> _literal_part_counts(["data", "run[v2]", "*.jsonl"])
    [2, 1, 3]
    """
    wildcards = [index for index, part in enumerate(parts) if re.search(r"[*?]", part)]
    first_wildcard = min(wildcards, default=len(parts))
    brackets = [index for index in range(first_wildcard) if glob.has_magic(parts[index])]
    counts = [first_wildcard, *reversed(brackets)]
    if wildcards:
        counts.append(len(parts))
    return counts


def _on_disk(storage: Storage, root: str, parts: list[str]) -> dict[str, int]:
    """Searches a disk, and notes each file's stamp."""
    if not parts and os.path.isdir(root):
        parts = [_ANY_DEPTH]

    def attempt() -> dict[str, int]:
        found = {}
        for path, status in _walk(os.path.abspath(root), parts, ancestors=()):
            found[path] = status.st_size
            storage.stamps.setdefault(path, FileStamp.of(status))
            storage.metrics.add(listed=1)
        return found

    return storage.retry(root or ".", attempt, listing=True)


def _walk(
    path: str, parts: list[str], ancestors: tuple[str, ...]
) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files that match `parts` below `path`, each with its status.

    `glob` would hide errors, and follow links in circles. `ancestors` are the real paths of the
    folders that the present `**` has gone through.
    """
    if parts and not glob.has_magic(parts[0]):
        yield from _walk(os.path.normpath(os.path.join(path, parts[0])), parts[1:], ancestors)
        return
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise
        return
    if not stat.S_ISDIR(status.st_mode):
        is_within_last_part = parts == [_ANY_DEPTH] and ancestors
        if not parts or is_within_last_part:
            yield path, status
        return
    if not parts:
        return

    parts_below = parts[1:]
    if parts[0] == _ANY_DEPTH:
        real = os.path.join(os.path.realpath(path), "")
        if any(ancestor.startswith(real) for ancestor in ancestors):  # A link has led back up.
            return
        yield from _walk(path, parts[1:], ancestors=())  # It may stand for no folder at all.
        ancestors = (*ancestors, real)
        parts_below = parts
    for name in _matching_names(path, parts[0]):
        yield from _walk(os.path.join(path, name), parts_below, ancestors)


def _matching_names(folder: str, pattern: str) -> list[str]:
    """Lists what matches in a folder. A hidden name needs a pattern that starts with a dot."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.name != "lost+found"]
    if not pattern.startswith("."):
        names = [name for name in names if not name.startswith(".")]
    return fnmatch.filter(names, pattern)


def _on_gcs(storage: Storage, root: str, parts: list[str]) -> dict[str, int]:
    """Searches a bucket, and notes each object's generation and checksum."""
    scheme, _, bucket, *names = root.rstrip("/").split("/")
    objects = []
    if names and not parts and not root.endswith("/"):
        one = _ask_gcs(storage, root, "b/{}/o/{}", bucket, "/".join(names))
        if one:
            objects = [one]
    if not objects:
        folder = "".join(f"{name}/" for name in names)
        objects = _list_gcs(storage, root, bucket, folder, "/".join(parts) or _ANY_DEPTH)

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


def _list_gcs(storage: Storage, root: str, bucket: str, folder: str, pattern: str) -> list[Json]:
    """Lists the objects in a folder that match a pattern.

    It asks for each page itself, since gcsfs would start again after a fault on any of them.
    """
    query = {"prefix": folder + re.split(r"[*?[]", pattern)[0]}
    if "/" not in pattern and _ANY_DEPTH not in pattern:
        query["delimiter"] = "/"
    rule = re.compile(re.escape(folder) + glob_translate(pattern))
    objects = []
    while True:
        page = _ask_gcs(storage, root, "b/{}/o", bucket, **query)
        objects += [each for each in page.get("items", ()) if rule.match(each["name"])]
        if not page.get("nextPageToken"):
            return objects
        query["pageToken"] = page["nextPageToken"]


def _ask_gcs(storage: Storage, root: str, *request: str, **query: str) -> Json:
    """Makes one request of the JSON API, with retries. The reply is empty if nothing is there."""
    filesystem = storage.filesystem(root)

    def attempt() -> Json:
        try:
            return filesystem.call("GET", *request, json_out=True, **query)
        except FileNotFoundError:
            return {}

    storage.metrics.add(listed=1)
    return storage.ask(root, attempt, _PAGE_BYTES, listing=True)


def _with_fsspec(storage: Storage, root: str, parts: list[str]) -> dict[str, int]:
    """Searches any other remote storage."""
    filesystem = storage.filesystem(root)
    pattern = root
    if parts:
        pattern = "/".join([root.rstrip("/"), *parts])
    options: dict[str, object] = {"detail": True}
    if type(filesystem).find is fsspec.AbstractFileSystem.find:
        options["on_error"] = _raise_unless_missing  # It would leave out what it cannot list.

    def attempt() -> Json:
        try:
            if not parts:
                return filesystem.find(root, **options)
            escaped_root = glob.escape(filesystem._strip_protocol(root))
            return filesystem.glob("/".join([escaped_root, *parts]), **options)
        except FileNotFoundError:
            return {}

    entries = storage.ask(pattern, attempt, WHOLE_LISTING_BYTES, listing=True)
    # The names come back without the protocol, and for some without the server.
    start = pattern.rstrip("/").removesuffix(filesystem._strip_protocol(pattern))
    is_start_known = start != pattern.rstrip("/")
    found = {}
    for name, entry in entries.items():
        if entry["type"] == "file" and not name.endswith("/"):
            url = start + name if is_start_known else filesystem.unstrip_protocol(name)
            found[url] = int(entry["size"])
    return found


def _raise_unless_missing(error: Exception) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _on_the_web(storage: Storage, url: str) -> dict[str, int]:
    """Asks for the size of one file, since a web server has no listings."""
    if "*" in urlsplit(url).path:
        problem = f"{url} is a pattern, but a web server cannot be listed."
        raise DataError(redact(f"{problem} Write {{0..9}} or a list."))
    filesystem = storage.filesystem(url)
    size = filesystem.info(url)["size"]
    if size is None:
        raise DataError(redact(f"The server of {url} does not say how large it is. Download it."))
    if size > WHOLE_FILE_BYTES and not _serves_ranges(filesystem, url, size):
        problem = (
            f"The server of {url} ignores ranges, and it is over {WHOLE_FILE_BYTES >> 20} MiB."
        )
        raise DataError(redact(f"{problem} Download it."))
    return {url: size}


def _serves_ranges(filesystem: fsspec.AbstractFileSystem, url: str, size: int) -> bool:
    """Asks for a file's second byte."""
    try:
        with filesystem.open(url, size=size, cache_type="none") as file:
            file.seek(1)
            file.read(1)
    except ValueError:
        return False
    return True
