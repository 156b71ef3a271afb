"""What a task must offer. Each task is one subclass of `Task`, and one line in `TASKS`."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..base import ConfigError, Ragged
from ..config import SourceSpec, TaskSettings
from ..formats import Column, DataFile, Record, RecordBatch
from ..tokenizers import TokenizerLoader

Array = Any
"""A NumPy or a JAX array. Code that takes either calls `__array_namespace__`, and so need not import JAX."""

Values = Any
"""What a task took from each record: a list of values of its own choice, or a `Ragged` of ids."""

TOKENS = "tokens"
SEGMENTS = "segments"  # A row format that has this field gets it from packing: see causal.py.
LEARNT = "learnt"  # Documents that have this field carry loss only where it is true.


class Field(NamedTuple):
    """One thing that a row carries. It travels as int32 words that are 0 for padding, so that slabs can be summed."""

    name: str
    shape: tuple[int, ...]  # in one row
    dtype: type[np.int32 | np.float32] = np.int32
    padding: float = 0

    def to_words(self, values: np.ndarray) -> np.ndarray:
        if (values.dtype, self.dtype) != (np.uint32, np.int32):  # Tokenizers give uint32, which needs no copy.
            values = values.astype(self.dtype, copy=False)
        words = values.view(np.int32)
        return words ^ self.dtype(self.padding).view(np.int32) if self.padding else words

    def from_words(self, words: Array) -> Array:
        return (words ^ self.dtype(self.padding).view(np.int32) if self.padding else words).view(self.dtype)


class RowFormat:
    """The fields of a row, each with an entry for every token, and how they become the columns of a batch."""

    def __init__(self, length: int, *fields: Field) -> None:
        self.length, self.fields = length, (Field(TOKENS, (length,)), *fields)

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        """Runs on the devices, on `[rows, length]` arrays."""
        return dict(fields)

    def real_and_learnt(self, row: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For `inspect`: which tokens of a row are not padding, and which are learnt."""
        return (np.ones(len(row[TOKENS]), bool),) * 2


class Documents(NamedTuple):
    fields: Mapping[str, Ragged]  # `TOKENS` and any others, each with an entry for every token
    padded: np.ndarray | None = None  # [documents, 2]: padding and truncated tokens, if the task pads its own rows

    @property
    def tokens(self) -> Ragged:
        return self.fields[TOKENS]

    def take(self, indices: np.ndarray) -> "Documents":
        fields = {name: values.take(indices) for name, values in self.fields.items()}
        return Documents(fields, None if self.padded is None else self.padded[indices])

    def parts(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Documents":
        """Of each chosen document, the stretch from its start to its stop."""
        fields = {name: values.parts(indices, starts, stops) for name, values in self.fields.items()}
        return Documents(fields, None if self.padded is None else self.padded[indices])


class TaskInputs(NamedTuple):
    spec: SourceSpec
    file_class: type[DataFile]
    settings: TaskSettings
    tokenizer: TokenizerLoader

    @property
    def tokenizes(self) -> bool:
        return self.spec.tokenize and not self.file_class.ids_only


class Task(abc.ABC):
    """Turns the records of one source into documents. Several threads may use it at once."""

    reads_token_files: ClassVar[bool] = False  # whether bare ids are enough for it
    template_texts: Mapping[str, str] = {"default": ""}  # the texts that shape its tokens, which a state must check

    def __init__(self, inputs: TaskInputs) -> None:
        if inputs.file_class.ids_only and not self.reads_token_files:
            problem = f"{inputs.spec.key} is a token file, which use_{inputs.settings.name} cannot use."
            raise ConfigError(f"{problem} Give the records.")
        self.inputs = inputs

    @staticmethod
    @abc.abstractmethod
    def row_format(settings: TaskSettings) -> RowFormat:
        """Every host calls this, also one that reads nothing and has no tokenizer."""

    @abc.abstractmethod
    def read(self, record: Record) -> object:
        """What `encode` needs from a record, or None if it is empty. Raises `BadRecordError`."""

    def read_all(self, batch: RecordBatch) -> Column | None:
        """A short cut: what `read` would give for every record. None if any needs a closer look."""
        return None

    @abc.abstractmethod
    def encode(self, values: Values) -> Documents:
        """One document for each value. Raises `BadRecordError` if any is bad."""
