"""Writing a local file so that no one ever sees a part of it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a binary file that appears at `path`, whole and synced, when the block ends.

    The bytes go to a hidden draft in the same folder, which is made if it is missing. If the block
    raises, the draft is removed and `path` stays as it was. Each writer has a draft of its own, so
    of two that write one path at once, the last to finish wins.

    `path` must be local. For a remote one, write a temporary local file and upload it in one call,
    such as fsspec's `put_file`: an object store shows an object only once it is complete.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner may read.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
