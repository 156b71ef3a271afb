"""What all our iterators share: Grain's interface, and one checkpoint file for any number of hosts."""

import abc
import asyncio
import json
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Self

import grain
import jax

from input_pipeline.errors import StateError
from input_pipeline.schedule.state import FILE as STATE_FILE


def read_state(directory: Any) -> Any:
    """The state that `save` wrote in a folder, given as a `pathlib` or `epath` path."""
    file = directory / STATE_FILE
    if not file.exists():
        stock = any(directory.glob("process_*.json"))
        found = "only the state of another Grain pipeline" if stock else f"no {STATE_FILE}"
        raise StateError(f"{directory} holds {found}, so the data cannot resume from it.")
    try:
        return json.loads(file.read_text())
    except ValueError:
        raise StateError(f"{file} is damaged: it is not JSON. Restore an earlier checkpoint.") from None


@dataclass(frozen=True)
class Snapshot:
    """A state that Orbax v1 can save."""

    state: dict[str, Any]
    writer: int  # the one process that writes it

    async def save(self, directory: Any) -> Awaitable[None]:
        async def write() -> None:
            path = await directory.await_creation()
            if jax.process_index() == self.writer:
                await asyncio.to_thread((path / STATE_FILE).write_text, json.dumps(self.state))

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        raise TypeError("A snapshot is only saved. Load into an iterator.")


class Iterator(grain.DatasetIterator):
    source_names: list[str]
    """The names that the `source` column counts through."""

    def __init__(self, writer: int) -> None:
        super().__init__()
        self._writer = writer

    @abc.abstractmethod
    def reset(self) -> None:
        """Rewinds evaluation; starts the next pass of training data. Every host must call it at the same step."""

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
