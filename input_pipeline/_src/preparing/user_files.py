"""Notes the local files that the user's code reads, such as a transform's list of blocked ids.

They decide the output as the code does, so a job must not go on from parts that were made with
other contents. Only files that are opened through Python are seen.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ..workers import is_users_module

_OWN_PACKAGE = __name__.partition(".")[0]
_KERNELS_FOLDERS = ("/proc/", "/sys/")  # Their files differ at every read.

_watches: list[set[str]] = []


@contextlib.contextmanager
def watching_user_files() -> Iterator[set[str]]:
    """Gives a set that collects the paths which the user's code opens to read, on any thread."""
    _add_hook()
    paths: set[str] = set()
    _watches.append(paths)
    try:
        yield paths
    finally:
        _watches.pop()


def hashes_of(paths: Iterable[str]) -> dict[str, str]:
    """Hashes the contents of those paths that are ordinary files."""
    hashes = {}
    for path in sorted(paths):
        if os.path.isfile(path) and not path.startswith(_KERNELS_FOLDERS):
            with open(path, "rb") as file:
                hashes[path] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return hashes


@functools.cache
def _add_hook() -> None:
    """Adds it only once, since Python cannot remove a hook."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watches:
        return
    path, _, flags = arguments
    is_descriptor = isinstance(path, int)
    is_for_reading = flags & os.O_ACCMODE == os.O_RDONLY
    if not is_descriptor and is_for_reading and _is_called_by_user():
        _watches[-1].add(os.path.abspath(os.fsdecode(path)))


def _is_called_by_user() -> bool:
    """Looks through the libraries on the stack, for who asked them to open the file.

    What an import opens does not count: that is code, or a library's own data.
    """
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        is_ours = module.partition(".")[0] == _OWN_PACKAGE and module != __name__
        if is_ours or module.startswith("importlib._bootstrap"):
            return False
        if is_users_module(module):
            return True
        frame = frame.f_back
    return False
