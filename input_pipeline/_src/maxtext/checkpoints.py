"""Keeps the data's state with every kind of checkpoint that MaxText's trainers write.

Usually it is the item `iter` of a step's checkpoint. Emergency and multi-tier checkpoints take only
the model, so with those it is stored separately, in `data_states/<step>` beside their folder.
"""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import jax

from ..base import write_atomically
from ..devices import CheckpointableIterator, DeviceTransport, Snapshot
from ..state import codec
from ..storage import is_remote
from ..stream import on_all_hosts
from ..tunix import ITEM, remembered_by_step, resume_or_restart
from .hooks import hook

_SEPARATE_FOLDER = "data_states"


class DataCheckpoints:
    """The hooks that save and restore the iterator. `start` binds them to a run."""

    def __init__(self) -> None:
        self._manager: Any = None  # the checkpoint manager, once it has been given a step

    def start(
        self, train: CheckpointableIterator, hosts: DeviceTransport, config: Any, may_restart: bool
    ) -> None:
        """Begins a run. With `may_restart`, a checkpoint may lack a state that fits the data."""
        from etils import epath

        self._train = train
        self._hosts = hosts
        self._config = config
        self._may_restart = may_restart or train.source_names == ["synthetic"]
        self._separate_folder = epath.Path(config.checkpoint_dir or ".").parent / _SEPARATE_FOLDER
        if config.enable_emergency_checkpoint:
            module = "orbax.checkpoint._src.multihost.multislice"
            hook(module, "broadcast_one_replica_to_all", ("in_tree",), _broadcast_with_keys)()

    @property
    def _is_stored_separately(self) -> bool:
        config = self._config
        return config.enable_emergency_checkpoint or config.enable_multi_tier_checkpointing

    def save(self, original: Callable, *arguments: object, **keywords: object) -> object:
        """Saves a checkpoint that has the data's state."""
        bound = inspect.signature(original).bind(*arguments, **keywords)
        given = bound.arguments
        if isinstance(given.get("data_iterator"), CheckpointableIterator):
            given["config"] = _AsGrain(given["config"])
            self._manager = given["checkpoint_manager"]
            if self._is_stored_separately:
                self._save_separately(int(given["step"]))
        return original(*bound.args, **bound.kwargs)

    def _save_separately(self, step: int) -> None:
        """Has the first host store the state. No host goes on to save the model before that."""
        listed = []
        # A replicator may put back any old step of a multi-tier run, so none is known to be dead.
        if not self._config.enable_multi_tier_checkpointing:
            listed = list(self._manager.all_steps())
        store = functools.partial(self._store, step, self._train.get_state(), listed)
        on_all_hosts(self._hosts, store if self._hosts.index == 0 else list)

    def _store(self, step: int, state: object, listed: list[int]) -> None:
        """Writes the state of `step`, and removes those of steps that cannot be restored."""
        folder = self._separate_folder
        _write_whole(folder / str(step) / codec.FILE, json.dumps(state).encode())
        if not listed:
            return
        stored = [int(each.name) for each in folder.iterdir() if each.name.isdigit()]
        for dead in dead_steps(stored, listed, self._config.checkpoint_period):
            (folder / str(dead)).rmtree()

    def wait(self) -> None:
        """Waits until the last checkpoint is written."""
        from maxtext.common import checkpointing

        manager = self._manager
        self._manager = None
        if manager:
            checkpointing.wait_until_finished(manager)

    def load(self, original: Callable, *arguments: object, **keywords: object) -> object:
        """Restores the iterator from the checkpoint that MaxText then restores the model from."""
        from etils import epath

        bound = inspect.signature(original).bind(*arguments, **keywords)
        given = bound.arguments
        if isinstance(given["data_iterator"], CheckpointableIterator):
            manager = given["checkpoint_manager"]
            step = _step_to_restore(manager, given.get("step", -1))
            other_run = given["load_full_state_from_path"]
            if step is not None:
                given["step"] = step  # The model must come from the same one.
                saved = epath.Path(manager.directory) / str(step)
                self._resume_from_either(saved / ITEM, self._separate_folder / str(step))
            elif other_run:
                saved = epath.Path(other_run.rstrip("/").removesuffix("/items"))
                separate = saved.parent.parent / _SEPARATE_FOLDER / saved.name
                self._resume_from_either(saved / ITEM, separate)
            # MaxText then leaves the iterator alone, unless it restores a snapshot.
            given["dataset_type"] = ""
        return original(*bound.args, **bound.kwargs)

    def _resume_from_either(self, item: Any, separate: Any) -> None:
        """Resumes from the folder that exists. With neither, the error names the one expected."""
        if item.exists():
            self._resume(item)
        elif separate.exists() or self._is_stored_separately:
            self._resume(separate)
        else:
            self._resume(item)

    def _resume(self, folder: Any) -> None:
        """Restores the state in `folder`, or starts the data again if that is allowed."""
        resume_or_restart(self._train, folder, self._may_restart)

    def follow_tunix(self) -> None:
        """Resumes from Tunix's last checkpoint, and adds the data's state to its later ones."""
        from etils import epath
        from orbax.checkpoint import utils

        folder = self._config.checkpoint_dir
        steps = utils.checkpoint_steps(folder) if epath.Path(folder).exists() else []
        if steps:
            self._resume(epath.Path(folder) / str(max(steps)) / ITEM)

        state_at = remembered_by_step(self._train.get_state)

        def save(original: Callable, manager: Any, step: int, items: Any, *rest: object) -> object:
            return original(manager, step, items | {ITEM: Snapshot(state_at(step), 0)}, *rest)

        name = "CheckpointManager._save_checkpointables"
        hook("tunix.sft.checkpoint_manager", name, ("self", "step", "checkpointables"), save)()


def _write_whole(path: Any, data: bytes) -> None:
    """Writes a file so that no one ever sees a part of it."""
    if is_remote(str(path)):  # A store shows an object only once it is complete.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return
    with write_atomically(path) as file:
        file.write(data)


def _step_to_restore(manager: Any, wanted: int) -> int | None:
    """Returns the step that MaxText would restore, if any. To MaxText, -1 means the latest."""
    from maxtext.common import checkpointing

    if manager is None:
        return None
    if wanted < 0:
        return checkpointing.latest_step(manager)
    return wanted


def dead_steps(stored: list[int], listed: list[int], period: int) -> list[int]:
    """Returns the stored steps that an emergency manager can no longer restore.

    It lists a step that is still being written in the place of the one before, so the last one that
    it does not list is kept. So are the multiples of `period`, which it may not list yet.

    >>> dead_steps([2, 4, 6, 8, 10, 12], listed=[10], period=4)
    [2]
    """
    older = [step for step in stored if step < max(listed)]
    unlisted = [step for step in older if step not in listed and step % period != 0]
    return sorted(unlisted)[:-1]


def _broadcast_with_keys(
    original: Callable, arrays: tuple, *rest: object, **keywords: object
) -> tuple:
    """Lets Orbax broadcast the random keys in MaxText's state, as plain integers.

    It restores one replica and sums it into the others, and a key cannot be summed.
    """
    plain = list(arrays)
    generators = {}  # the kind of each key, by its place among the arrays
    for index, array in enumerate(arrays):
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            generators[index] = jax.random.key_impl(array)
            plain[index] = jax.random.key_data(array)
    shared, count = original(tuple(plain), *rest, **keywords)
    restored = list(shared)
    for index, generator in generators.items():
        restored[index] = jax.random.wrap_key_data(shared[index], impl=generator)
    return tuple(restored), count


def for_snapshots(original: Callable, iterator: object) -> object:
    """Returns our iterator in the form that MaxText's elastic snapshots take."""
    if isinstance(iterator, CheckpointableIterator):
        return _StateAsText(iterator)
    return original(iterator)


class _StateAsText:
    """Gives the state as one string, since a snapshot needs a tree whose structure is fixed."""

    def __init__(self, iterator: CheckpointableIterator) -> None:
        self._iterator = iterator

    def get_state(self) -> str:
        return json.dumps(self._iterator.get_state())

    def set_state(self, state: str) -> None:
        self._iterator.set_state(json.loads(state))


class _AsGrain:
    """Shows a config with dataset_type=grain, since only then does MaxText save an iterator."""

    dataset_type = "grain"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)
