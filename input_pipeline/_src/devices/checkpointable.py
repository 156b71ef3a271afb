"""What all our iterators share: Grain's interface, and one checkpoint file for all hosts."""

import abc
import asyncio
import json
import weakref
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import grain
import jax

from ..base import Json, StateError
from ..state import codec
from ..stream import Batch
from ..tasks import ChatTokenizer


def read_state(directory: Any) -> Json:
    """Reads the state that `save` wrote in a folder, given as a `pathlib` or `epath` path."""
    file = directory / codec.FILE
    if not file.exists():
        found = f"no {codec.FILE}"
        if any(directory.glob("process_*.json")):
            found = "only the state of another Grain pipeline"
        raise StateError(f"{directory} holds {found}, so the data cannot resume from it.")
    try:
        return json.loads(file.read_text())
    except ValueError:
        raise StateError(
            f"{file} is damaged: it is not JSON. Restore an earlier checkpoint."
        ) from None


@dataclass(frozen=True)
class Snapshot:
    """A state that Orbax v1 can save."""

    state: dict[str, Json]
    writer: int  # the one process that writes it

    async def save(self, directory: Any) -> Awaitable[None]:
        """Returns the task that writes the state, once Orbax has made the folder."""

        async def write() -> None:
            path = await directory.await_creation()
            if jax.process_index() == self.writer:
                await asyncio.to_thread((path / codec.FILE).write_text, json.dumps(self.state))

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        raise TypeError("A snapshot is only saved. Load into an iterator.")


class EvaluationPass:
    """What `iter(evaluation)` returns. `iter` leaves a pass where it is, so slices of it follow on.

    The latest pass shares the iterator's position. An earlier one remembers where it stood, and
    takes the iterator back there if it is read again.
    """

    def __init__(self, iterator: "CheckpointableIterator") -> None:
        self._iterator = iterator
        self._paused_at: dict[str, Json] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._paused_at is not None:
            self.set_state(self._paused_at)
        return next(self._iterator)

    def get_state(self) -> dict[str, Json]:
        """Returns where this pass stands."""
        return self._paused_at or self._iterator.get_state()

    def set_state(self, state: dict[str, Json]) -> None:
        """Makes this the latest pass, and takes the iterator to `state`."""
        self._iterator._switch_to(self)
        self._iterator.set_state(state)
        self._paused_at = None

    def _pause(self) -> None:
        self._paused_at = self.get_state()


class CheckpointableIterator(grain.DatasetIterator):
    """An iterator of global batches, whose state is the same on all hosts.

    `writer` is the JAX process that writes the state into a checkpoint.
    """

    source_names: list[str]
    """The names that the `source` column counts through."""

    def __init__(self, writer: int, is_training: bool) -> None:
        super().__init__()
        self._writer = writer
        self._is_training = is_training
        self._has_moved = False  # whether `next` or `set_state` was called since the last `reset`
        self._latest_pass: weakref.ref[EvaluationPass] | None = None

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        """Starts a new pass of evaluation, as a list does. Training goes on from where it is."""
        if self._is_training:
            return self
        self._assert_not_closed()
        new_pass = EvaluationPass(self)
        self._switch_to(new_pass)
        # It rewinds now, since Tunix calls iter() and then reads from the iterator itself.
        # One that is at its start keeps what it has read ahead.
        if self._has_moved:
            self.reset()
        return new_pass

    def _switch_to(self, new_pass: EvaluationPass) -> None:
        """Makes `new_pass` the latest pass, and pauses the one before if anyone still holds it."""
        if self._latest_pass:
            latest = self._latest_pass()
            if latest and latest is not new_pass:
                latest._pause()
        self._latest_pass = weakref.ref(new_pass)

    @abc.abstractmethod
    def reset(self) -> None:
        """Rewinds evaluation, or starts the next pass of training data.

        Every host must call it at the same step.
        """

    @abc.abstractmethod
    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        """Sets the weights of the sources that it names, from the next batch on.

        None returns to the config's weights. Every host must call it at the same step.
        """

    @property
    @abc.abstractmethod
    def tokenizer(self) -> ChatTokenizer:
        """The tokenizer that the config names."""

    @abc.abstractmethod
    def stats(self, this_host: bool = False) -> dict[str, Any]:
        """Returns counts of what has been delivered, as a flat dict that is equal on all hosts.

        With `this_host` it returns this host's own figures instead, such as its time by stage.
        """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def save(self, directory: Any) -> Awaitable[None]:
        """Takes the state now, and returns the task that writes it. Orbax v1 calls this."""
        return await Snapshot(self.get_state(), self._writer).save(directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """Returns the task that reads a state and goes to it. Orbax v1 calls this."""

        async def read() -> None:
            self.set_state(await asyncio.to_thread(read_state, directory))

        return read()
