"""Passes a source to the workers: it is pickled into the arena once, and each loads it from there.

What several sources have in common is pickled by itself, so that a worker loads it only once.
That is the tokenizer, the storage, the lists of excluded values and the user's modules.
"""

import io
import itertools
import pickle
import weakref
from typing import Any, NamedTuple

import cloudpickle

from ..base import HostMetrics
from ..config import StorageSettings
from ..sources import ExcludedValues
from ..storage import Storage
from ..tokenizers import TokenizerLoader
from ..windows import WindowMaker
from .arena import Arena, Region
from .user_modules import ModuleSnapshot, module_of, modules_to_send

_COMMON_TYPES = (TokenizerLoader, Storage, ExcludedValues)
_PLAIN_TYPES = frozenset([str, int, bool, float, tuple, list, dict, type(None)])
_MOST_COPIED_BYTES = 256 << 20  # Each worker gets a copy of all but the large arrays.
_LEAST_SHARED_BYTES = 1 << 20


class Shared(NamedTuple):
    """Where an object lies. The region has two pickles and then its large arrays.

    The first pickle lists the `ModuleSnapshot`s that it needs, and the second is the object.
    """

    number: int  # It is never used again, as the region may be.
    region: Region


class _StorageFacts(NamedTuple):
    """What a worker's storage needs in order to read the very files that were listed."""

    settings: StorageSettings
    generations: dict[str, str]
    stamps: dict[str, Any]
    slow_places: set[str]


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MOST_COPIED_BYTES:
            raise ValueError(f"it has over {_MOST_COPIED_BYTES >> 20} MiB")
        return super().write(data)


class Sharer:
    """The reader's end. An object stays in the arena for as long as it lives."""

    def __init__(self, arena: Arena, storage_settings: StorageSettings) -> None:
        self._arena = arena
        self._storage_settings = storage_settings
        self._numbers = itertools.count()
        self._makers = weakref.WeakKeyDictionary[WindowMaker, Shared]()
        self._common = weakref.WeakKeyDictionary[object, Shared]()
        self._snapshots: dict[str, Shared | None] = {}  # by module; None if it has nothing to send

    def share(self, maker: WindowMaker) -> Shared:
        """Raises if it cannot be pickled."""
        if maker not in self._makers:
            self._makers[maker] = self._write(maker, owner=maker)
        return self._makers[maker]

    def _share_common(self, value: object) -> Shared:
        if value not in self._common:
            content = value
            if isinstance(value, Storage):
                content = _StorageFacts(
                    settings=self._storage_settings,
                    generations=dict(value.generations),
                    stamps=dict(value.stamps),
                    slow_places=set(value.mounts.slow_places),
                )
            self._common[value] = self._write(content, owner=value)
        return self._common[value]

    def _share_snapshot(self, module: str) -> Shared | None:
        if module not in self._snapshots:
            snapshot = ModuleSnapshot.of(module)
            has_content = snapshot.variables or snapshot.code
            self._snapshots[module] = self._write(snapshot, owner=self) if has_content else None
        return self._snapshots[module]

    def _write(self, content: object, owner: object) -> Shared:
        """Pickles `content` into a region that is freed with `owner`."""
        arrays: list[memoryview] = []
        modules: set[str] = set()  # whose code it refers to
        share_common = self._share_common

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if data.nbytes < _LEAST_SHARED_BYTES:
                return True
            arrays.append(data)
            return False

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> Shared | None:
                if type(value) in _PLAIN_TYPES:  # This is called for every value of every file.
                    return None
                if isinstance(value, _COMMON_TYPES) and value is not content:
                    return share_common(value)
                module = module_of(value)
                if module:
                    modules.add(module)
                return None

        file = _LimitedFile()
        Pickler(file, protocol=5, buffer_callback=keep_in_pickle).dump(content)
        snapshots = map(self._share_snapshot, modules_to_send(modules))
        needed = pickle.dumps([each for each in snapshots if each])
        region = self._arena.write([memoryview(needed), file.getbuffer(), *arrays])
        weakref.finalize(owner, self._arena.free, region).atexit = False
        return Shared(next(self._numbers), region)


class SharedObjects:
    """A worker's end. It loads each object once."""

    def __init__(self, arena: Arena, metrics: HostMetrics) -> None:
        self._arena = arena
        self._metrics = metrics
        self._loaded: dict[int, Any] = {}
        self._checked_modules: set[str] = set()

    def get(self, shared: Shared) -> Any:
        if shared.number not in self._loaded:
            self._loaded[shared.number] = self._load(shared)
        return self._loaded[shared.number]

    def _load(self, shared: Shared) -> Any:
        get = self.get

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, common: Shared) -> object:
                return get(common)

        needed, pickled, *arrays = self._arena.view_privately(shared.region)
        snapshots = list(map(self.get, pickle.loads(needed.data)))
        # One module may patch another when it is imported, so all are imported before any check.
        for snapshot in snapshots:
            if snapshot.module not in self._checked_modules:
                snapshot.check_code()
                self._checked_modules.add(snapshot.module)
        value = Unpickler(io.BytesIO(pickled.data), buffers=arrays).load()
        if isinstance(value, ModuleSnapshot):
            value.set_variables()
        if not isinstance(value, _StorageFacts):
            return value
        storage = Storage(value.settings, self._metrics)
        storage.generations.update(value.generations)
        storage.stamps.update(value.stamps)
        storage.mounts.slow_places.update(value.slow_places)
        return storage
