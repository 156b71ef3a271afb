"""Writes local or remote files that appear whole or not at all."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..base import DataError, describe, redact
from ..storage import Storage, is_remote

_ATTEMPTS = 3


class DraftRemoved(DataError):
    """Another job found the folder finished, and took this job's draft for a killed one's."""


class Draft:
    """A file that appears at `path` only by `publish`. Any number may be under way for one path.

    A local draft is a hidden file in the same folder. That of a remote file has no name, and lies
    in the system's temporary folder.
    """

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage = storage
        self._path = path
        self._hidden: Path | None = None
        self.file: BinaryIO
        if is_remote(path):
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
        else:
            self._hidden = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
            self._hidden.parent.mkdir(parents=True, exist_ok=True)
            self.file = self._hidden.open("xb")

    def publish(self) -> None:
        self.file.flush()
        if self._hidden is None:
            self._upload()
            return
        os.fsync(self.file.fileno())
        try:
            self._hidden.replace(self._path)
        except FileNotFoundError:
            raise DraftRemoved(
                f"The draft of {self._path} was removed. Run the same command again."
            ) from None

    def close(self) -> None:
        """Discards the draft, unless it was published."""
        if self._hidden:
            self._hidden.unlink(missing_ok=True)
        self.file.close()

    def _upload(self) -> None:
        """An object store shows an object only once it is complete."""

        def attempt() -> None:
            self.file.seek(0)
            filesystem = self._storage.filesystem(self._path)
            filesystem.put_file(f"/dev/fd/{self.file.fileno()}", self._path)

        try:
            self._storage.retry(self._path, attempt)
        except DataError as error:  # Its words are for reading.
            reason = describe(error.__cause__ or error)
            problem = f"Cannot write {self._path} ({reason})."
            advice = "Check --output, and that this account may write there."
            raise DataError(redact(f"{problem} {advice}")) from None


@contextlib.contextmanager
def explaining_errors(path: str) -> Iterator[None]:
    """Turns a fault of the disk, while `path` is being written, into a `DataError`."""
    try:
        yield
    except OSError as error:
        advice = "Check --output, and the room on its disk."
        if is_remote(path):
            advice = "Its draft needs room in the temporary folder, which TMPDIR sets."
        raise DataError(redact(f"Cannot write {path}: {error}. {advice}")) from error


def write_small_file(storage: Storage, path: str, content: bytes) -> None:
    """Leaves a file alone if it has this content, since a run may be reading it."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        if storage.read_if_there(path) == content:
            return
        try:
            with explaining_errors(path), contextlib.closing(Draft(storage, path)) as draft:
                draft.file.write(content)
                draft.publish()
            return
        except DraftRemoved:
            if not attempts_left:
                raise


def remove_drafts(folder: str) -> None:
    """Removes what killed jobs have left. No draft is needed once all parts are done."""
    if is_remote(folder):
        return
    with explaining_errors(folder):
        for draft in Path(folder).glob(f".{'[0-9a-f]' * 32}.tmp"):
            draft.unlink(missing_ok=True)
