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
from .records import Column, Filtered, RecordBatch, Row

_BYTES_PER_RECORD = 1024  # sizes its windows as those of a compressed file of web text


class LazyDataset:
    """Gives a source's data set. A factory is called once, and only on a host that reads."""

    def __init__(self, dataset: Data, key: str) -> None:
        self._dataset = dataset
        self._key = key
        self._lock = threading.Lock()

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
    """A data set as one file, whose records are its elements.

    An element is a mapping, a serialized `tf.train.Example`, the column's value itself, or None if
    the data set has filtered it out.
    """

    is_virtual = True

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        records = cls(file, options).count()
        return file._replace(size=records, data_bytes=records * _BYTES_PER_RECORD, records=records)

    def _open(self) -> Sequence[object]:
        return self.options.dataset()

    def head(self) -> str:
        """Returns the first element, which tells a renamed data set from another of its length."""
        return json.dumps(self.records(0, 1), default=_as_json, skipkeys=True)

    def count(self) -> int:
        return len(self.index)

    def records(self, start: int, stop: int) -> Column:
        dataset = self.index
        with self.options.storage.metrics.reading(self.file.path):
            return [dataset[number] for number in range(start, stop)]

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Row]:
        serialized = batch.take(np.flatnonzero([isinstance(item, bytes) for item in batch.stored]))
        examples = iter(ExampleFile.decode(serialized, wanted))
        rows: list[Row] = []
        for item in batch.stored:
            if item is None:
                rows.append(Filtered())
            elif isinstance(item, bytes):
                rows.append(next(examples))
            elif isinstance(item, Mapping):
                rows.append(item)
            else:
                rows.append({wanted.bare: item})
        return rows


def _as_json(value: object) -> Json:
    """Converts a value that `json` does not know."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        return value.hex()
    return None
