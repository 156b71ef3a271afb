"""Keeps the data's state with every kind of checkpoint that MaxText's trainers write."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import jax

from ..base import StateError, log
from ..devices import CheckpointableIterator, DeviceTransport, Snapshot, read_state
from ..state import codec
from ..stream import on_all_hosts
from .hooks import hook

SIDE_FOLDER = "data_states"


class DataCheckpoints:
    """`start` binds it to a run."""

    def __init__(self) -> None:
        self._saving: Any = None  # the checkpoint manager, once it has been given a step

    def start(
        self, train: CheckpointableIterator, hosts: DeviceTransport, config: Any, may_restart: bool
    ) -> None:
        from etils import epath

        self._train, self._hosts, self._config = train, hosts, config
        self._may_restart = may_restart or train.source_names == ["synthetic"]
        self._side = epath.Path(config.checkpoint_dir or ".").parent / SIDE_FOLDER
        if config.enable_emergency_checkpoint:
            name = "orbax.checkpoint._src.multihost.multislice"
            hook(name, "broadcast_one_replica_to_all", ("in_tree",), _broadcast_with_keys)()

    def save(self, original: Callable, *arguments: object, **keywords: object) -> object:
        bound = inspect.signature(original).bind(*arguments, **keywords)
        given = bound.arguments
        if isinstance(given.get("data_iterator"), CheckpointableIterator):
            given["config"], self._saving = _AsGrain(given["config"]), given["checkpoint_manager"]
            if self._is_beside:
                self._save_beside(given["checkpoint_manager"], int(given["step"]))
        return original(*bound.args, **bound.kwargs)

    def _save_beside(self, manager: Any, step: int) -> None:
        """These managers take only the model. No host goes on to save that before the data's state is stored."""
        # A replicator may put back any old step of a multi-tier run, so no listing proves one of those dead.
        listed = [] if self._config.enable_multi_tier_checkpointing else list(manager.all_steps())
        write = functools.partial(self._write, step, self._train.get_state(), listed)
        on_all_hosts(self._hosts, write if self._hosts.index == 0 else list)

    def _write(self, step: int, state: object, listed: list[int]) -> None:
        (folder := self._side / str(step)).mkdir(parents=True, exist_ok=True)
        (draft := folder / f".{codec.FILE}.tmp").write_text(json.dumps(state))
        draft.replace(folder / codec.FILE)
        stored = (
            [int(each.name) for each in self._side.iterdir() if each.name.isdigit()]
            if listed
            else []
        )
        for dead in dead_steps(stored, listed, self._config.checkpoint_period):
            (self._side / str(dead)).rmtree()

    def wait(self) -> None:
        from maxtext.common import checkpointing

        if manager := self._saving:
            self._saving = None
            checkpointing.wait_until_finished(manager)

    def load(self, original: Callable, *arguments: object, **keywords: object) -> object:
        from etils import epath
        from maxtext.common import checkpointing

        bound = inspect.signature(original).bind(*arguments, **keywords)
        given = bound.arguments
        if isinstance(given["data_iterator"], CheckpointableIterator):
            manager, step = given["checkpoint_manager"], given.get("step", -1)
            step = (
                None
                if manager is None
                else checkpointing.latest_step(manager)
                if step < 0
                else step
            )
            if step is not None:
                given["step"] = step  # The model must come from the same one.
                self._resume(
                    epath.Path(manager.directory) / str(step) / "iter", self._side / str(step)
                )
            elif path := given["load_full_state_from_path"]:
                saved = epath.Path(path.rstrip("/").removesuffix("/items"))
                self._resume(saved / "iter", saved.parent.parent / SIDE_FOLDER / saved.name)
            given["dataset_type"] = (
                ""  # MaxText then leaves the iterator alone, unless it restores a snapshot.
            )
        return original(*bound.args, **bound.kwargs)

    def _resume(self, *folders: Any) -> None:
        folder = next(
            (each for each in folders if each.exists()), folders[-1 if self._is_beside else 0]
        )
        try:
            self._train.set_state(read_state(folder))
        except StateError as error:
            if not self._may_restart:
                raise StateError(
                    f"{error} To go on from the start of the data, set allow_data_restart=true."
                ) from None
            log.warning("%s The data starts again from its beginning.", error)

    @property
    def _is_beside(self) -> bool:
        return (
            self._config.enable_emergency_checkpoint or self._config.enable_multi_tier_checkpointing
        )

    def follow_tunix(self) -> None:
        """Tunix's checkpoints have no place in the data, so we add ours to them."""
        from etils import epath
        from orbax.checkpoint import utils

        folder = self._config.checkpoint_dir
        if steps := utils.checkpoint_steps(folder) if epath.Path(folder).exists() else None:
            self._resume(epath.Path(folder) / str(max(steps)) / "iter")
        snapshots: dict[int, Snapshot] = {}

        def save(original: Callable, manager: Any, step: int, items: Any, *rest: object) -> object:
            # It asks after every step, and again at the end, when it has fetched one batch too many.
            snapshot = snapshots.get(step) or Snapshot(self._train.get_state(), 0)
            snapshots.clear()
            snapshots[step] = snapshot
            return original(manager, step, items | {"iter": snapshot}, *rest)

        parameters = ("self", "step", "checkpointables")
        hook(
            "tunix.sft.checkpoint_manager",
            "CheckpointManager._save_checkpointables",
            parameters,
            save,
        )()


def dead_steps(stored: list[int], listed: list[int], period: int) -> list[int]:
    """The steps that an emergency manager can no longer restore.

    It lists a step that is still being written in the place of the one before, and may not list a regular one yet.

    >>> dead_steps([2, 4, 6, 8, 10, 12], listed=[10], period=4)
    [2]
    """
    return sorted(
        step for step in stored if step < max(listed) and step not in listed and step % period
    )[:-1]


def _broadcast_with_keys(
    original: Callable, arrays: tuple, *rest: object, **keywords: object
) -> tuple:
    """Orbax restores one replica and sums it into the others, which fails on the random keys in MaxText's state."""
    kinds = [
        jax.random.key_impl(each)
        if jax.dtypes.issubdtype(each.dtype, jax.dtypes.prng_key)
        else None
        for each in arrays
    ]
    plain = tuple(
        jax.random.key_data(each) if kind else each
        for each, kind in zip(arrays, kinds, strict=True)
    )
    shared, count = original(plain, *rest, **keywords)
    pairs = zip(shared, kinds, strict=True)
    return tuple(
        jax.random.wrap_key_data(each, impl=kind) if kind else each for each, kind in pairs
    ), count


def for_snapshots(original: Callable, iterator: object) -> object:
    return (
        _StateAsText(iterator)
        if isinstance(iterator, CheckpointableIterator)
        else original(iterator)
    )


class _StateAsText:
    """An elastic snapshot needs a state whose tree never changes its structure."""

    def __init__(self, iterator: CheckpointableIterator) -> None:
        self._iterator = iterator

    def get_state(self) -> str:
        return json.dumps(self._iterator.get_state())

    def set_state(self, state: str) -> None:
        self._iterator.set_state(json.loads(state))


class _AsGrain:
    """MaxText saves an iterator only if dataset_type is grain."""

    dataset_type = "grain"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)
