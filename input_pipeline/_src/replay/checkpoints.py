"""Finds the iterator states in a run's checkpoints."""

import collections
import json
import posixpath
from typing import NamedTuple

from ..base import HostMetrics, Json, StateError
from ..config import Config, storage_settings
from ..state import State, codec
from ..storage import Storage, find_files, join_path

_STATE_FILES = (codec.FILE, "metadata")  # The second is what Orbax's JsonSave writes.


class Checkpoint(NamedTuple):
    """A saved state. Its migration may need the tokenizer, so a replay decodes it again."""

    saved: Json
    state: State

    @classmethod
    def of(cls, saved: Json) -> "Checkpoint":
        return cls(saved, codec.decode(saved))

    @property
    def batches(self) -> int:
        """How many the run had been given."""
        position = self.state.position
        return position.step - position.skipped + position.padded


def find_checkpoints(path: str, config: Config) -> list[Checkpoint]:
    """Returns the states in Orbax's folders or in a file, the earliest first."""
    storage = Storage(storage_settings(config), HostMetrics())
    patterns = [
        join_path(path, depth + name) for depth in ("", "*/", "*/*/") for name in _STATE_FILES
    ]
    if path.endswith((".json", "/metadata")):
        patterns.insert(0, path)
    files = [
        file
        for pattern in patterns
        for file in find_files(storage, pattern)
        if "orbax-checkpoint-tmp" not in file
    ]
    contents = storage.pools.requests.map(storage.read_if_there, files)
    storage.close()
    by_batches = {}
    state_files = []
    for file, content in zip(files, contents, strict=True):
        if content and f'"{codec.FORMAT}"'.encode() in content:
            checkpoint = _read_checkpoint(file, content)
            by_batches[checkpoint.batches] = checkpoint
            state_files.append(file)
    _refuse_several_iterators(state_files)
    if not by_batches:
        raise StateError(
            f"--checkpoint {path} is missing or holds no state. Give the folder with the step "
            "numbers."
        )
    return [by_batches[batches] for batches in sorted(by_batches)]


def _refuse_several_iterators(state_files: list[str]) -> None:
    """Refuses checkpoints that have more than one state, since one may be of evaluation."""
    items = collections.defaultdict[str, set[str]](set)  # of each checkpoint
    for file in state_files:
        checkpoint, item = posixpath.split(posixpath.dirname(file))
        is_step = any(character.isdigit() for character in item)
        if not is_step:
            items[checkpoint].add(item)
    for checkpoint, names in items.items():
        if len(names) > 1:
            raise StateError(
                f"{checkpoint} holds the states of several iterators: {', '.join(sorted(names))}. "
                "Name that of training in --checkpoint, with a * for the step, as in 'run/*/data'."
            )


def _read_checkpoint(file: str, content: bytes) -> Checkpoint:
    try:
        return Checkpoint.of(json.loads(content))
    except ValueError as error:
        raise StateError(f"{file}: {error}") from None
