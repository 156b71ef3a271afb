"""All the sources of one command, and how they reach the processes that make their parts."""

import io
import math
import pickle
import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import cloudpickle

from ..base import HostMetrics
from ..config import StorageSettings
from ..sources import Counts
from ..storage import Storage
from .preparation import Preparation

_SLACK = 0.25  # A part may take so much longer than a core's fair share, and still get only one.


class PartKey(NamedTuple):
    preparation: int  # its index in the job
    part: int


class Progress(Protocol):
    """What an engine tells of its work. Any thread may call these methods."""

    def advance(self, key: PartKey, size: int) -> None:
        """Says that so many more bytes of a part's source are done. An engine need not call it."""

    def finish(self, key: PartKey, counts: Counts) -> None:
        """Says that a part is written. It raises to end the job."""


class Job(NamedTuple):
    """Its preparations share one `Storage` and one tokenizer."""

    preparations: Sequence[Preparation]
    allows_fast_tokenizer: bool  # in its unpacked copies

    def bytes_of(self, key: PartKey) -> int:
        return self.preparations[key.preparation].parts[key.part].bytes

    def share(self, index: int, count: int) -> list[PartKey]:
        """Deals all the parts to `count` jobs, and returns those of one, the largest first."""
        keys = [
            PartKey(preparation=number, part=part)
            for number, preparation in enumerate(self.preparations)
            for part in range(len(preparation.parts))
        ]
        keys.sort(key=self.bytes_of, reverse=True)
        return keys[index::count]

    def cores_for(self, keys: Sequence[PartKey], cores: int) -> dict[PartKey, int]:
        """Returns how many of the cores each part needs, so that none ends long after the rest."""
        bytes_per_core = max(sum(map(self.bytes_of, keys)) / cores, 1)
        return {
            key: max(1, math.ceil(self.bytes_of(key) / bytes_per_core - _SLACK)) for key in keys
        }

    def pack(self) -> bytes:
        """Pickles the listings, the tokenizer and the excluded values, each once."""
        first = self.preparations[0]
        tokenizer = first.encoder.maker.task.inputs.tokenizer
        # A copy chooses its backend anew, by these settings.
        tokenizer.settings = tokenizer.settings._replace(allow_fast=self.allows_fast_tokenizer)
        storage = first.storage
        surroundings = _Surroundings(
            import_path=list(map(str, sys.path)),
            storage=first.source.settings.storage,
            generations=dict(storage.generations),
            stamps=dict(storage.stamps),
        )

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return "storage" if value is storage else None

        file = io.BytesIO()
        pickle.dump(surroundings, file)
        Pickler(file).dump(self)
        return file.getvalue()

    @staticmethod
    def unpack(packed: bytes) -> "Job":
        """Restores a job with its own `Storage`, which reads the very files that were listed."""
        file = io.BytesIO(packed)
        surroundings: _Surroundings = pickle.load(file)
        sys.path += [path for path in surroundings.import_path if path not in sys.path]
        storage = Storage(surroundings.storage, HostMetrics())
        storage.generations.update(surroundings.generations)
        storage.stamps.update(surroundings.stamps)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Storage:
                return storage

        return Unpickler(file).load()


class _Surroundings(NamedTuple):
    """What a process needs before it can load a job."""

    import_path: list[str]  # at which the user's transforms are found
    storage: StorageSettings
    generations: dict[str, str]
    stamps: dict
