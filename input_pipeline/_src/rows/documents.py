"""Documents by field, and how they are made from the mappings that a task returns."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ..base import Blobs, ConfigError, DataError, Ragged, suggest
from ..formats import BadRecord
from .fields import LATE, LEARNT, SEGMENTS, TOKENS, Field, RowFormat
from .objects import pickled_values

# The columns of `Documents.trimmed`.
_ADDED_PADDING = 0
_CUT_TOKENS = 1


class BadRecordError(DataError):
    """A record cannot be used. `problem` goes on from the record's place, as in "has no text"."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.bad = BadRecord(problem, mismatch=isinstance(self, MismatchError))


class MismatchError(BadRecordError):
    """The record can be read, but is not what the config says."""


def trimmed_table(added_padding: np.ndarray, cut_tokens: np.ndarray) -> np.ndarray:
    """Makes a value for `Documents.trimmed`."""
    return np.column_stack([added_padding, cut_tokens])


class Documents(NamedTuple):
    """Many documents, field by field.

    Attributes:
        fields: `TOKENS` and any others, each with the same number of values for every token.
        trimmed: `[documents, 2]`, the padding that the task added and the tokens that it cut off.
            None if it did neither.
        attached: the fields with one entry for a row, encoded as int32 words. Those that hold
            objects are pickled, as is `LATE`.
        owners: for each document, the index of the value that the task made it from, in rising
            order. None if each value gave one.
        reply_ends: the position just past each reply, for `long_records=whole_turns`.
        is_spoilt: marks the documents that truncation has made useless, such as a pair whose
            replies are now the same.

    The last three describe documents as a task gives them. Taking or joining drops them.
    """

    fields: Mapping[str, Ragged]
    trimmed: np.ndarray | None = None
    attached: Mapping[str, Ragged] = {}
    owners: np.ndarray | None = None
    reply_ends: Ragged | None = None
    is_spoilt: np.ndarray | None = None

    @classmethod
    def concatenate(cls, parts: Sequence["Documents"]) -> "Documents":
        """Joins lists of documents. If one has `LEARNT`, those that lack it learn every token."""
        parts = [part for part in parts if len(part.tokens)] or parts[:1]
        if any(LEARNT in part.fields for part in parts):
            parts = [part._replace(fields={LEARNT: part.learnt, **part.fields}) for part in parts]
        return cls(
            fields=_concatenate_by_name([part.fields for part in parts]),
            trimmed=np.concatenate([part._trimmed_or_zeros() for part in parts]),
            attached=_concatenate_by_name([part.attached for part in parts]),
        )

    @property
    def tokens(self) -> Ragged:
        return self.fields[TOKENS]

    @property
    def learnt(self) -> Ragged:
        """For each token, whether it carries loss."""
        if LEARNT in self.fields:
            return self.fields[LEARNT]
        tokens = self.tokens
        return Ragged(np.ones(len(tokens.values), bool), tokens.starts, tokens.stops)

    @property
    def added_padding(self) -> np.ndarray:
        """For each document, how many of its tokens are padding that the task added."""
        return self._trimmed_or_zeros()[:, _ADDED_PADDING]

    @property
    def cut_tokens(self) -> np.ndarray:
        """For each document, how many tokens the task cut off."""
        return self._trimmed_or_zeros()[:, _CUT_TOKENS]

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in (*self.fields.values(), *self.attached.values()))

    def owner_of_each(self) -> np.ndarray:
        """For each document, the index of the value that it comes from."""
        if self.owners is None:
            return np.arange(len(self.tokens))
        return self.owners

    def narrowed(self) -> "Documents":
        """Copies the tokens into as little memory as they need."""
        tokens = Ragged.of(self.tokens)
        words = Field(TOKENS).to_narrow_words(tokens.values)
        narrow = Ragged(words, tokens.starts, tokens.stops)
        return self._replace(fields={**self.fields, TOKENS: narrow})

    def take(self, indices: np.ndarray) -> "Documents":
        """Selects whole documents."""
        fields = {name: values.take(indices) for name, values in self.fields.items()}
        return self._selection(indices, fields)

    def parts(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Documents":
        """Selects, of each of these documents, the tokens from its start up to its stop."""
        fields = {}
        for name, values in self.fields.items():
            if name == TOKENS:
                fields[name] = values.parts(indices, starts, stops)
                continue
            per_token = values.lengths[indices] // np.maximum(self.tokens.lengths[indices], 1)
            fields[name] = values.parts(indices, starts * per_token, stops * per_token)
        return self._selection(indices, fields)

    def _selection(self, indices: np.ndarray, fields: Mapping[str, Ragged]) -> "Documents":
        """Adds to fields that are selected already what else belongs to their documents."""
        trimmed = None
        if self.trimmed is not None:
            trimmed = self.trimmed[indices]
        attached = {name: values.take(indices) for name, values in self.attached.items()}
        return Documents(fields=fields, trimmed=trimmed, attached=attached)

    def _trimmed_or_zeros(self) -> np.ndarray:
        if self.trimmed is None:
            return np.zeros((len(self.tokens), 2), np.int64)
        return self.trimmed


def _concatenate_by_name(parts: Sequence[Mapping[str, Ragged]]) -> dict[str, Ragged]:
    return {name: Ragged.concatenate([part[name] for part in parts]) for name in parts[0]}


def documents_of(mappings: Sequence[Mapping[str, Any]], rows: RowFormat, task: str) -> Documents:
    """Checks and joins the documents that a task gave. A field that one lacks is padding."""
    own_fields = [field for field in rows.all_fields if field.name not in (TOKENS, SEGMENTS)]
    names = {TOKENS, LEARNT, *(field.name for field in own_fields)}
    for mapping in mappings:
        _check_keys(mapping, names, task)
    tokens = [_tokens_of(mapping) for mapping in mappings]

    fields = {TOKENS: Ragged.of(tokens)}
    for field in own_fields:
        if field.per == "token":
            fields[field.name] = _token_field(field, mappings, tokens)
    if any(LEARNT in mapping for mapping in mappings):
        learnt = _token_field(Field(LEARNT, padding=1), mappings, tokens)
        fields[LEARNT] = Ragged(learnt.values != 0, learnt.starts, learnt.stops)

    attached: dict[str, Ragged] = {}
    for field in own_fields:
        if field.holds_objects:
            values = [mapping.get(field.name, field.padding) for mapping in mappings]
            attached[field.name] = pickled_values(values)
        elif field.per == "row" and not field.late:
            attached[field.name] = _row_field(field, mappings)
    late_names = [field.name for field in own_fields if field.late]
    if late_names:
        attached[LATE] = Blobs.join([_pickled(mapping, late_names) for mapping in mappings])
    return Documents(fields=fields, attached=attached)


def _check_keys(document: object, names: set[str], task: str) -> None:
    if not isinstance(document, Mapping) or TOKENS not in document:
        raise ConfigError(
            f"The task {task} gave a value of type {type(document).__name__} with no 'tokens'. "
            "Return a dict with them."
        )
    unknown = document.keys() - names
    if unknown:
        name = unknown.pop()
        raise ConfigError(
            f"The task {task} gave {name!r}, which is not among its fields.{suggest(name, names)}"
        )


def _tokens_of(document: Mapping[str, Any]) -> np.ndarray:
    ids = array_of(document[TOKENS], Field(TOKENS), (np.size(document[TOKENS]),))
    if ids.min(initial=0) < 0:
        raise MismatchError("gives a token id below 0")
    return ids


def _token_field(
    field: Field, mappings: Sequence[Mapping[str, Any]], tokens: Sequence[np.ndarray]
) -> Ragged:
    """Gathers the values of a field that has an entry for each token."""
    arrays = []
    for mapping, ids in zip(mappings, tokens, strict=True):
        value = mapping.get(field.name, field.padding)
        arrays.append(array_of(value, field, (len(ids), *field.shape)).ravel())
    return Ragged.of(arrays)


def _row_field(field: Field, mappings: Sequence[Mapping[str, Any]]) -> Ragged:
    """Gathers the words of a field that has one entry for the row."""
    arrays = []
    for mapping in mappings:
        value = mapping.get(field.name, field.padding)
        arrays.append(field.to_words(array_of(value, field, field.shape).ravel()))
    return Ragged.of(arrays)


def _pickled(document: Mapping[str, Any], names: Sequence[str]) -> bytes:
    return cloudpickle.dumps({name: document[name] for name in names if name in document})


def late_values(stored: Any) -> dict[str, Any]:
    """Unpickles what the task gave for one row's late fields, from that row's entry in `LATE`."""
    if not len(stored):
        return {}
    return pickle.loads(stored)


def array_of(value: Any, field: Field, shape: tuple[int, ...]) -> np.ndarray:
    """Converts a task's value to the field's type, and checks its shape.

    A single number fills the shape. No integer may change its value on the way.
    """
    try:
        array = np.asarray(value)
    except ValueError:  # Lists of unequal lengths make no array.
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise MismatchError(f"has something other than numbers for {field.name!r}")
    if array.ndim == 0:
        return np.full(shape, _cast(array, field))
    if array.shape == shape:
        return _cast(array, field)
    if len(shape) == array.ndim == 1:
        raise BadRecordError(
            f"has {array.size:,} values for {field.name!r}, but needs {shape[0]:,}"
        )
    raise BadRecordError(f"has the shape {array.shape} for {field.name!r}, but needs {shape}")


def _cast(array: np.ndarray, field: Field) -> np.ndarray:
    with np.errstate(all="ignore"):
        cast = array.astype(field.dtype, copy=False)
    if cast is array or field.dtype is np.float32:
        return cast
    is_changed = cast != array
    if is_changed.any():
        raise MismatchError(
            f"has {array[is_changed].flat[0]} for {field.name!r}, which is "
            f"{np.dtype(field.dtype).name}. Declare it as float32"
        )
    return cast
