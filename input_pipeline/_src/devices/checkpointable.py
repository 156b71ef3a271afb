"""What all our iterators share: Grain's interface, and one checkpoint file for any number of hosts."""

import abc
import asyncio
import itertools
import json
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import grain
import jax

from ..base import Json, StateError
from ..state import codec
from ..tokenizers import RunTokenizer


def read_state(directory: Any) -> Json:
    """The state that `save` wrote in a folder, given as a `pathlib` or `epath` path."""
    file = directory / codec.FILE
    if not file.exists():
        stock = any(directory.glob("process_*.json"))
        found = "only the state of another Grain pipeline" if stock else f"no {codec.FILE}"
        raise StateError(f"{directory} holds {found}, so the data cannot resume from it.")
    try:
        return json.loads(file.read_text())
    except ValueError:
        raise StateError(f"{file} is damaged: it is not JSON. Restore an earlier checkpoint.") from None


@dataclass(frozen=True)
class Snapshot:
    """A state that Orbax v1 can save."""

    state: dict[str, Json]
    writer: int  # the one process that writes it

    async def save(self, directory: Any) -> Awaitable[None]:
        async def write() -> None:
            path = await directory.await_creation()
            if jax.process_index() == self.writer:
                await asyncio.to_thread((path / codec.FILE).write_text, json.dumps(self.state))

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        raise TypeError("A snapshot is only saved. Load into an iterator.")


class CheckpointableIterator(grain.DatasetIterator):
    source_names: list[str]
    """The names that the `source` column counts through."""

    def __init__(self, writer: int, training: "CheckpointableIterator | None") -> None:
        """An iterator for evaluation is given that for `training`."""
        super().__init__()
        self._writer, self._training = writer, training
        self._ended, self._given = False, 0
        self._loops: list[tuple[int, int]] = []  # at each iter() of this pass: the batches given here and in training

    def __iter__(self) -> Self:
        """Rewinds evaluation that has ended, so that a second loop over it does not silently see nothing."""
        if self._training is not None:
            if self._ended:
                in_slices, self._loops = self._was_read_in_slices(self._training._given), []
                if not in_slices:
                    self.reset()
            self._loops.append((self._given, self._training._given))
        return self

    def _was_read_in_slices(self, trained: int) -> bool:
        """`islice` calls iter() too. A loop that takes slices until one is empty must get an empty one."""
        starts = [given for given, then in self._loops if then == trained]
        sizes = [stop - start for start, stop in itertools.pairwise([*starts, self._given])]
        return sum(map(bool, sizes)) > 1 and 0 < sizes[-1] <= next(filter(None, sizes))

    @abc.abstractmethod
    def reset(self) -> None:
        """Rewinds evaluation; starts the next pass of training data. Every host must call it at the same step."""

    @abc.abstractmethod
    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        """From the next batch on, for the sources that it names; None returns to the config's. Every host calls it."""

    @property
    @abc.abstractmethod
    def tokenizer(self) -> RunTokenizer:
        """That of the config."""

    @abc.abstractmethod
    def stats(self) -> dict[str, float]:
        """Flat numbers that are equal on all hosts."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax v1. Takes the state now, and returns the task that writes it."""
        return await Snapshot(self.get_state(), self._writer).save(directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax v1."""

        async def read() -> None:
            self.set_state(await asyncio.to_thread(read_state, directory))

        return read()
