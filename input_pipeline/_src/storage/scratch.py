"""The folder in which a reader keeps the copies that it has unpacked, from run to run."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ..base import ConfigError
from .paths import is_remote, local_path

_KEPT_FOR_S = 7 * 24 * 3600  # since a copy was last opened
_LEAST_FREE_BYTES = 1 << 30  # The trainer needs some of the disk too.


def scratch_folder(scratch_dir: str) -> Path:
    """Returns this user's own folder in `data_scratch_dir`, and makes it if it is missing.

    Copies are pickles, so no one else may write to it.
    """
    if is_remote(scratch_dir):
        raise ConfigError(f"data_scratch_dir={scratch_dir!r} is a URL. Name a local folder.")
    folder = Path(local_path(scratch_dir) or tempfile.gettempdir(), f"input_pipeline-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise ConfigError(
            f"Cannot make {folder}: {error.strerror}. Set data_scratch_dir to a folder that this "
            "user may write to."
        ) from None
    may_others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if status.st_uid != os.getuid() or may_others_write:
        raise ConfigError(
            f"Other users may write to {folder}. Remove it, or set data_scratch_dir to a folder "
            "on a disk of this machine."
        )
    return folder


@contextlib.contextmanager
def writing_alone(path: Path) -> Iterator[None]:
    """Waits until no other thread or process is writing `path`. One that dies loses its turn."""
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def remove_unused_copies(folder: Path) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may do the same.
            if path.stat().st_mtime < time.time() - _KEPT_FOR_S:
                path.unlink()


def is_nearly_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _LEAST_FREE_BYTES
