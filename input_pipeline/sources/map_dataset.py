"""A `grain.MapDataset` in the place of a file."""

import json
import sys
import threading
from collections.abc import Mapping
from typing import Any

from input_pipeline.errors import ConfigError
from input_pipeline.sources.example import Examples
from input_pipeline.sources.reader import File, Indexed, Options

_BYTES_PER_RECORD = 1024  # sizes its windows as those of a compressed file of web text


class LazyDataset:
    """Calls a factory once, and only on a host that reads."""

    def __init__(self, dataset: Any, key: str) -> None:
        self._dataset, self._key, self._lock = dataset, key, threading.Lock()

    def get(self) -> Any:
        with self._lock:
            if not hasattr(self._dataset, "__getitem__") and callable(self._dataset):
                self._dataset = self._dataset()
            if not hasattr(self._dataset, "__getitem__"):
                raise ConfigError(f"{self._key} gives a {type(self._dataset).__name__}. Give a grain.MapDataset.")
            if len(self._dataset) == sys.maxsize:
                raise ConfigError(f"{self._key} repeats for ever. Remove its repeat(), and set num_epoch instead.")
            return self._dataset


class MapDataset(Indexed):
    @classmethod
    def describe(cls, file: File, options: Options, few: bool) -> File:
        records = cls(file, options).count()
        return file._replace(size=records, load=records * _BYTES_PER_RECORD, records=records)

    def _open(self) -> Any:
        return self.options.dataset.get()

    def head(self) -> str:
        """The first element, which tells a renamed data set from another of its length."""

        def plain(value: Any) -> Any:
            return value.tolist() if hasattr(value, "tolist") else value.hex() if isinstance(value, bytes) else None

        return json.dumps(self.records(0, 1), default=plain, skipkeys=True)

    def count(self) -> int:
        return len(self.index)

    def records(self, start: int, stop: int) -> list[Any]:
        dataset = self.index
        with self.options.storage.meter.reading(self.file.path):
            return [dataset[i] for i in range(start, stop)]

    @classmethod
    def decode(cls, items: list[Any], options: Options) -> list[Any]:
        """An element is a mapping, a serialized Example, the column's value itself, or None if it was filtered out."""
        examples = iter(Examples.decode([item for item in items if isinstance(item, bytes)], options))

        def decode(item: Any) -> Any:
            if isinstance(item, bytes):
                return next(examples)
            return item if item is None or isinstance(item, Mapping) else {options.bare_column: item}

        return [decode(item) for item in items]
