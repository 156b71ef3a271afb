"""Documents by field, and how they are made from the mappings that a task returns."""

import contextlib
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ..base import Blobs, ConfigError, DataError, Ragged, suggest
from ..formats import BadRecord
from .fields import LATE, LEARNT, SEGMENTS, TOKENS, Field, RowFormat


class BadRecordError(DataError):
    """The problem goes on from the record's place, as in "has no text"."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.bad = BadRecord(problem, mismatch=isinstance(self, MismatchError))


class MismatchError(BadRecordError):
    """The record can be read, but is not what the config says."""


class Documents(NamedTuple):
    """Many documents, field by field.

    The last three entries describe them as a task gives them. Taking or joining drops those.
    """

    fields: Mapping[
        str, Ragged
    ]  # `TOKENS` and any others, each with as many entries for every token
    trimmed: np.ndarray | None = (
        None  # [documents, 2]: the padding that the task added, and the tokens that it cut off
    )
    attached: Mapping[str, Ragged] = {}  # the words of the fields for a row, and `LATE`
    owners: np.ndarray | None = (
        None  # the value that each comes from, in rising order; None: one each
    )
    reply_ends: Ragged | None = (
        None  # the position just past each reply, for long_records=whole_turns
    )
    is_spoilt: np.ndarray | None = None  # marks those that the task's cut has made useless

    @classmethod
    def concatenate(cls, parts: Sequence["Documents"]) -> "Documents":
        parts = [part for part in parts if len(part.tokens)] or parts[:1]
        if any(LEARNT in part.fields for part in parts):
            parts = [part._replace(fields={LEARNT: part.learnt, **part.fields}) for part in parts]
        fields = {
            name: Ragged.concatenate([part.fields[name] for part in parts])
            for name in parts[0].fields
        }
        attached = {
            name: Ragged.concatenate([part.attached[name] for part in parts])
            for name in parts[0].attached
        }
        trimmed = [
            np.zeros((len(p.tokens), 2), np.int64) if p.trimmed is None else p.trimmed
            for p in parts
        ]
        return cls(fields, np.concatenate(trimmed), attached)

    def narrowed(self) -> "Documents":
        """The same, with the tokens in as little memory as they need."""
        tokens = Ragged.of(self.tokens)
        tokens = Ragged(Field(TOKENS).to_narrow_words(tokens.values), tokens.starts, tokens.stops)
        return self._replace(fields={**self.fields, TOKENS: tokens})

    @property
    def tokens(self) -> Ragged:
        return self.fields[TOKENS]

    @property
    def learnt(self) -> Ragged:
        if LEARNT in self.fields:
            return self.fields[LEARNT]
        return Ragged(np.ones(len(self.tokens.values), bool), self.tokens.starts, self.tokens.stops)

    def owner_of_each(self) -> np.ndarray:
        """For each document, the index of the value that it comes from."""
        return np.arange(len(self.tokens)) if self.owners is None else self.owners

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in (*self.fields.values(), *self.attached.values()))

    def take(self, indices: np.ndarray) -> "Documents":
        return self._with(
            {name: values.take(indices) for name, values in self.fields.items()}, indices
        )

    def parts(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Documents":
        """Of each chosen document, the stretch from its start to its stop."""
        fields = {}
        for name, values in self.fields.items():
            width = (
                1
                if name == TOKENS
                else values.lengths[indices] // np.maximum(self.tokens.lengths[indices], 1)
            )
            fields[name] = values.parts(indices, starts * width, stops * width)
        return self._with(fields, indices)

    def _with(self, fields: Mapping[str, Ragged], indices: np.ndarray) -> "Documents":
        attached = {name: values.take(indices) for name, values in self.attached.items()}
        return Documents(fields, None if self.trimmed is None else self.trimmed[indices], attached)


def documents_of(mappings: Sequence[Mapping[str, Any]], rows: RowFormat, task: str) -> Documents:
    """A field that a mapping lacks is padding."""
    own = [field for field in rows.fields if field.name not in (TOKENS, SEGMENTS)]
    names = {TOKENS, LEARNT, *(field.name for field in own)}
    for each in mappings:
        if not isinstance(each, Mapping) or TOKENS not in each:
            raise ConfigError(
                f"The task {task} gave a value of type {type(each).__name__} with no 'tokens'. Return a dict with them."
            )
        for name in each.keys() - names:
            raise ConfigError(
                f"The task {task} gave {name!r}, which is not among its fields.{suggest(name, names)}"
            )
    tokens = [array_of(each[TOKENS], Field(TOKENS), (np.size(each[TOKENS]),)) for each in mappings]
    if any(ids.min(initial=0) < 0 for ids in tokens):
        raise MismatchError("gives a token id below 0")

    def along_tokens(field: Field) -> Ragged:
        values = zip(
            (each.get(field.name, field.padding) for each in mappings), tokens, strict=True
        )
        return Ragged.of(
            [array_of(value, field, (len(ids), *field.shape)).ravel() for value, ids in values]
        )

    def words(field: Field) -> Ragged:
        values = (
            array_of(each.get(field.name, field.padding), field, field.shape) for each in mappings
        )
        return Ragged.of([field.to_words(value.ravel()) for value in values])

    fields = {TOKENS: Ragged.of(tokens)} | {
        field.name: along_tokens(field) for field in own if field.per == "token"
    }
    if any(LEARNT in each for each in mappings):
        learnt = along_tokens(Field(LEARNT, padding=1))
        fields[LEARNT] = Ragged(learnt.values != 0, learnt.starts, learnt.stops)
    attached = {field.name: words(field) for field in own if field.per == "row" and not field.late}
    if late := [field.name for field in own if field.late]:
        stored = ({name: each[name] for name in late if name in each} for each in mappings)
        attached[LATE] = Blobs.join(list(map(cloudpickle.dumps, stored)))
    return Documents(fields, None, attached)


def late_values(stored: Any) -> dict[str, Any]:
    """What the task gave for one row's late fields, from that row's entry in `LATE`."""
    return pickle.loads(stored) if len(stored) else {}


def array_of(value: Any, field: Field, shape: tuple[int, ...]) -> np.ndarray:
    """A single number fills the shape. No integer may change its value on the way."""
    array = np.empty(0, object)
    with contextlib.suppress(ValueError):  # Lists of unequal lengths make no array.
        array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise MismatchError(f"has something other than numbers for {field.name!r}")
    if array.ndim and array.shape != shape:
        if len(shape) == array.ndim == 1:
            raise BadRecordError(
                f"has {array.size:,} values for {field.name!r}, but needs {shape[0]:,}"
            )
        raise BadRecordError(f"has the shape {array.shape} for {field.name!r}, but needs {shape}")
    with np.errstate(all="ignore"):
        cast = array.astype(field.dtype, copy=False)
    if cast is not array and field.dtype is not np.float32 and (changed := cast != array).any():
        kind = np.dtype(field.dtype).name
        raise MismatchError(
            f"has {array[changed].flat[0]} for {field.name!r}, which is {kind}. Declare it as float32"
        )
    return cast if array.ndim else np.full(shape, cast)
