"""A `grain.MapDataset` in the place of a file."""

import json
import sys
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from ..base import ConfigError, Json
from ..config import Data
from .data_file import FileInfo, IndexedFile, ReadOptions, WantedColumns
from .example import ExampleFile
from .records import BadRecord, Column, Record, RecordBatch

_BYTES_PER_RECORD = 1024  # sizes its windows as those of a compressed file of web text


class LazyDataset:
    """Calls a factory once, and only on a host that reads."""

    def __init__(self, dataset: Data, key: str) -> None:
        self._dataset, self._key, self._lock = dataset, key, threading.Lock()

    def __call__(self) -> Sequence[object]:
        with self._lock:
            if not hasattr(self._dataset, "__getitem__") and callable(self._dataset):
                self._dataset = self._dataset()
            if not hasattr(self._dataset, "__getitem__"):
                raise ConfigError(
                    f"{self._key} gives a {type(self._dataset).__name__}. Give a grain.MapDataset."
                )
            if len(self._dataset) == sys.maxsize:
                raise ConfigError(
                    f"{self._key} repeats for ever. Remove its repeat(), and set num_epoch instead."
                )
            return self._dataset


class MapDataset(IndexedFile):
    filters_itself = is_virtual = True

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        records = cls(file, options).count()
        return file._replace(size=records, data_bytes=records * _BYTES_PER_RECORD, records=records)

    def _open(self) -> Sequence[object]:
        return self.options.dataset()

    def head(self) -> str:
        """The first element, which tells a renamed data set from another of its length."""

        def plain(value: object) -> Json:
            return (
                value.tolist()
                if hasattr(value, "tolist")
                else value.hex()
                if isinstance(value, bytes)
                else None
            )

        return json.dumps(self.records(0, 1), default=plain, skipkeys=True)

    def count(self) -> int:
        return len(self.index)

    def records(self, start: int, stop: int) -> Column:
        dataset = self.index
        with self.options.storage.metrics.reading(self.file.path):
            return [dataset[i] for i in range(start, stop)]

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record | BadRecord | None]:
        """An element is a mapping, a serialized Example, the column's value itself, or None if it was filtered out."""
        serialized = batch.take(np.flatnonzero([isinstance(item, bytes) for item in batch.stored]))
        examples = iter(ExampleFile.decode(serialized, wanted))

        def decode(item: object) -> Record | BadRecord | None:
            if isinstance(item, bytes):
                return next(examples)
            return item if item is None or isinstance(item, Mapping) else {wanted.bare: item}

        return [decode(item) for item in batch.stored]
