"""Keeps the data's state in Tunix's checkpoints, as one more item beside the model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ..base import Json, StateError, log
from ..devices import CheckpointableIterator, Snapshot, read_state

T = TypeVar("T")
ITEM = "iter"
"""The name of the data's folder in a step's checkpoint. MaxText uses the same."""


class SavedPlace(NamedTuple):
    """What a checkpoint holds of the data."""

    state: dict[str, Json]  # the iterator's
    metadata: Mapping[str, Json] = {}  # It joins the trainer's own.


def resume_or_restart(iterator: CheckpointableIterator, folder: Any, may_restart: bool) -> bool:
    """Restores the state in `folder`, and tells whether it has.

    With `may_restart`, a state that is missing or does not fit leaves the data at its start.
    """
    try:
        iterator.set_state(read_state(folder))
    except StateError as error:
        if not may_restart:
            raise StateError(
                f"{error} To go on from the start of the data, set allow_data_restart=true."
            ) from None
        log.warning("%s The data starts again from its beginning.", error)
        return False
    return True


def remembered_by_step(take: Callable[[], T]) -> Callable[[int], T]:
    """Returns a function that calls `take` once for each step, and then repeats that answer.

    Tunix offers to save after every step, and again when it closes. By then it may have read
    batches that it never trained on.
    """
    return functools.lru_cache(maxsize=1)(lambda step: take())


def resume(trainer: Any, iterator: CheckpointableIterator, may_restart: bool) -> bool:
    """Takes the iterator to the checkpoint that a new trainer has restored, if there is one."""
    checkpointer = trainer.checkpoint_manager._checkpointer
    if checkpointer is None or checkpointer.latest is None:
        return False
    return resume_or_restart(iterator, checkpointer.latest.path / ITEM, may_restart)


def save_with(trainer: Any, place: Callable[[], SavedPlace]) -> None:
    """Has each later checkpoint of this trainer hold the data's place."""
    manager = trainer.checkpoint_manager
    save_items = manager._save_checkpointables
    place_at = remembered_by_step(place)
    place_at(trainer.train_steps)  # It saves this step too, if it fails before its next one.

    def save(step: int, items: dict[str, Any], force: bool, metadata: Any) -> bool:
        saved = place_at(step)
        items = items | {ITEM: Snapshot(saved.state, writer=0)}
        return save_items(step, items, force, {**(metadata or {}), **saved.metadata})

    manager._save_checkpointables = save
