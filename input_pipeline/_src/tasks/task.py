"""What a task must offer. Each task is one subclass of `Task`, and one line in `TASKS`."""

import abc
from collections.abc import Mapping, Sequence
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

    def to_narrow_words(self, values: np.ndarray) -> np.ndarray:
        """The words as uint16 if they all fit, which halves what a reader holds."""
        if (values.dtype, self.dtype, self.padding) == (np.uint16, np.int32, 0):
            return values
        words = self.to_words(values)
        return words if words.view(np.uint32).max(initial=0) >> 16 else words.astype(np.uint16)

    def from_words(self, words: Array) -> Array:
        return (words ^ self.dtype(self.padding).view(np.int32) if self.padding else words).view(self.dtype)


class RowFormat:
    """The fields of a row, and how they become the columns of a batch."""

    def __init__(self, length: int, *fields: Field) -> None:
        self.length, self.fields = length, (Field(TOKENS, (length,)), *fields)

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        """Runs on the devices, on arrays of `[rows, *field.shape]`."""
        return dict(fields)

    def real_and_learnt(self, row: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For `inspect`: which tokens of a row are not padding, and which are learnt."""
        return (np.ones(len(row[TOKENS]), bool),) * 2


class Documents(NamedTuple):
    fields: Mapping[str, Ragged]  # `TOKENS` and any others, each with an entry for every token
    trimmed: np.ndarray | None = None  # [documents, 2]: the padding that the task added, and the tokens that it cut off

    @classmethod
    def concatenate(cls, parts: Sequence["Documents"]) -> "Documents":
        parts = [part for part in parts if len(part.tokens)] or parts[:1]
        fields = {name: Ragged.concatenate([part.fields[name] for part in parts]) for name in parts[0].fields}
        trimmed = [np.zeros((len(p.tokens), 2), np.int64) if p.trimmed is None else p.trimmed for p in parts]
        return cls(fields, np.concatenate(trimmed))

    def narrowed(self) -> "Documents":
        """The same, with the tokens in as little memory as they need."""
        tokens = Ragged.of(self.tokens)
        tokens = Ragged(Field(TOKENS, ()).to_narrow_words(tokens.values), tokens.starts, tokens.stops)
        return self._replace(fields={**self.fields, TOKENS: tokens})

    @property
    def tokens(self) -> Ragged:
        return self.fields[TOKENS]

    def take(self, indices: np.ndarray) -> "Documents":
        fields = {name: values.take(indices) for name, values in self.fields.items()}
        return Documents(fields, None if self.trimmed is None else self.trimmed[indices])

    def parts(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Documents":
        """Of each chosen document, the stretch from its start to its stop."""
        fields = {name: values.parts(indices, starts, stops) for name, values in self.fields.items()}
        return Documents(fields, None if self.trimmed is None else self.trimmed[indices])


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
    holds_the_gil: ClassVar[bool] = False  # whether most of its work is in Python, so that threads cannot share it
    template_texts: Mapping[str, str] = {"default": ""}  # the texts that shape its tokens, which a state must check

    def __init__(self, inputs: TaskInputs) -> None:
        if inputs.file_class.ids_only and not self.reads_token_files:
            problem = f"{inputs.spec.key} is a token file, which the task {inputs.settings.name} cannot use."
            raise ConfigError(f"{problem} Give the records.")
        if inputs.file_class.ids_only and (inputs.spec.filters or inputs.spec.exclusion):
            key = inputs.spec.exclusion.key if inputs.spec.exclusion else inputs.spec.filters_key
            raise ConfigError(f"{key} needs columns, but {inputs.spec.key} is a token file. Give it to other sources.")
        self.inputs = inputs

    @property
    def is_random(self) -> bool:
        """Whether a record gives another document in each epoch."""
        return any(hasattr(each, "random_map") for each in self.inputs.spec.transforms)

    def __reduce__(self) -> tuple[type["Task"], tuple[TaskInputs]]:
        """A worker makes its own from the same inputs, less the user's objects that it has no use for."""
        spec = self.inputs.spec._replace(weight=None, dataset=None)
        return type(self), (self.inputs._replace(spec=spec),)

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

    def encode_starts(self, values: Values, tokens: int) -> Documents:
        """As `encode`, where only so many tokens of each document are kept. It may leave out later ones."""
        return self.encode(values)
