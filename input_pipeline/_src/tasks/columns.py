"""Takes text or ids from a record, and says what is wrong when it cannot."""

from typing import Any

import numpy as np

from ..base import ConfigError, Ragged, suggest
from ..config import SourceSpec
from ..formats import MAX_RECORD_BYTES, TOO_LARGE, Record
from ..rows import BadRecordError, MismatchError
from ..tokenizers import Tokenizer
from .inputs import TaskInputs, Values

_LARGEST_ID = 2**31 - 1
_ID_TYPES = {int, np.int32, np.int64}


class TokenColumns:
    """Gives the ids of a source's columns: by tokenizing their text, or as they are stored."""

    def __init__(self, inputs: TaskInputs, uses_eos: bool = True) -> None:
        self._spec = inputs.spec
        self.tokenizer: Tokenizer | None = None
        self._bos: int | None = None
        self._eos: int | None = None
        if not inputs.tokenizes:
            return
        self.tokenizer = inputs.tokenizer.fastest
        if inputs.settings.add_bos:
            # A model that has none, such as Qwen, expects nothing there.
            self._bos = self.tokenizer.bos
        if uses_eos and inputs.settings.add_eos:
            self._eos = self.tokenizer.eos
            if self._eos is None:
                raise ConfigError(
                    f"add_eos=true, but the tokenizer {inputs.tokenizer.files.path} has no EOS "
                    "token, so documents would have no end. Set add_eos=false, or use a tokenizer "
                    "that names one."
                )

    def read(self, record: Record, column: str) -> str | np.ndarray:
        """Takes a column's text, or its ids without those that its mask marks as padding."""
        value = column_of(record, column, self._spec)
        if self.tokenizer:
            return as_text(value, column, self._spec)
        ids = _as_ids(value, column, self._spec)
        mask = record.get(mask_of(column))
        if mask is None:
            return ids
        if np.shape(mask) == np.shape(ids):
            return ids[np.asarray(mask) != 0]
        # Under another name, or after a transform, the mask may be that of other ids.
        if "input_ids" in column and not self._spec.transforms:
            raise BadRecordError(
                f"has {len(ids)} ids in {column!r}, but {mask_of(column)!r} has another length"
            )
        return ids

    def encode(
        self, values: Values, column: str, opens: bool = True, closes: bool = True
    ) -> Ragged:
        """Gives the ids of each value.

        A text gets a BOS if it `opens` a sequence, and an EOS if it `closes` one, unless it has
        that token there already. Stored ids stay as they are.
        """
        if not self.tokenizer:
            ids = Ragged.of(values)
            _check_range(ids.values, column, self._spec)
            return ids
        encoded = self.tokenizer.encode(values) if values else []
        ids = encoded if isinstance(encoded, Ragged) else Ragged.of(encoded)
        before: list[int] = []
        after: list[int] = []
        if opens and self._bos is not None:
            before = [self._bos]
            ids = _without_first(ids, self._bos)
        if closes and self._eos is not None:
            after = [self._eos]
            ids = _without_last(ids, self._eos)
        return ids.compact(before, after)


def _check_range(ids: np.ndarray, column: str, spec: SourceSpec) -> None:
    """Refuses ids that do not fit int32, or are negative."""
    if ids.dtype == np.uint16 or not len(ids):
        return
    if int(ids.min()) < 0:
        raise _out_of_range(int(ids.min()), column, spec)
    if int(ids.max()) > _LARGEST_ID:
        raise _out_of_range(int(ids.max()), column, spec)


def _without_first(ids: Ragged, token: int) -> Ragged:
    """Drops the first id of each array that begins with `token`."""
    filled = np.flatnonzero(ids.lengths)
    starts = ids.starts.copy()
    first_ids = ids.values.take(starts.take(filled))
    starts[filled.compress(first_ids == token)] += 1
    return Ragged(ids.values, starts, ids.stops)


def _without_last(ids: Ragged, token: int) -> Ragged:
    """Drops the last id of each array that ends with `token`."""
    filled = np.flatnonzero(ids.lengths)
    stops = ids.stops.copy()
    last_ids = ids.values.take(stops.take(filled) - 1)
    stops[filled.compress(last_ids == token)] -= 1
    return Ragged(ids.values, ids.starts, stops)


def mask_of(column: str) -> str:
    """The column that says which of these ids are padding, as `transformers` names it."""
    if "input_ids" in column:
        return column.replace("input_ids", "attention_mask")
    return "attention_mask"


def column_of(record: Record, column: str, spec: SourceSpec) -> Any:
    """Takes a column's value, which must be there and not be null."""
    if column not in record:
        names = [str(name) for name in record]
        found = f"has the columns {', '.join(names[:20])}" if names else "has no columns"
        advice = suggest(column, names) or " Set that key to the column to train on."
        problem = f"{found}, but {spec.columns_key}={list(spec.columns)}.{advice}"
        raise MismatchError(problem.removesuffix("."))
    if record[column] is None:
        raise BadRecordError(f"has null in the column {column!r}")
    return record[column]


def as_text(value: object, column: str, spec: SourceSpec) -> str:
    """Checks that a column's value is UTF-8 text, and decodes it if it is bytes."""
    if isinstance(value, bytes | str):
        if len(value) > MAX_RECORD_BYTES:
            raise BadRecordError(TOO_LARGE)
        try:
            if isinstance(value, bytes):
                return value.decode()
            if not value.isascii():
                value.encode()  # JSON can spell half of a surrogate pair.
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            raise BadRecordError(
                f"has text in the column {column!r} that is not UTF-8 ({error.reason})"
            ) from None
        return value
    if holds_ids(value):
        raise MismatchError(
            f"has token ids in the column {column!r}. Set {spec.tokenize_key}=false"
        )
    raise MismatchError(
        f"has {_kind(value)} in the column {column!r}. Set {spec.columns_key} to a column of text"
    )


def holds_ids(value: object) -> bool:
    """Whether a value looks like a list of token ids, by its first item."""
    if not isinstance(value, list | np.ndarray) or not len(value):
        return False
    return isinstance(value[0], int | np.integer)


def _as_ids(value: object, column: str, spec: SourceSpec) -> np.ndarray:
    """Checks that a column's value is a list of integers, and gives it as an array."""
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        return value
    if isinstance(value, bytes | str):
        raise MismatchError(f"has text in the column {column!r}. Set {spec.tokenize_key}=true")
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple) or not set(map(type, items)) <= _ID_TYPES:
        raise MismatchError(
            f"has {_kind(value)} in the column {column!r}. "
            f"Set {spec.columns_key} to a column of ids"
        )
    try:
        return np.array(items, np.int64)
    except OverflowError:
        raise _out_of_range(max(items, key=abs), column, spec) from None


def _out_of_range(id: int, column: str, spec: SourceSpec) -> BadRecordError:
    return MismatchError(
        f"has the id {id} in the column {column!r}, but ids must be from 0 to 2**31 - 1 to fit "
        f"int32. Check {spec.columns_key}, and how the ids were saved"
    )


def _kind(value: object) -> str:
    """Describes the type of a value, for an error."""
    if isinstance(value, list | np.ndarray) and len(value):
        return f"a list of {', '.join(sorted({type(item).__name__ for item in value}))}"
    return f"a value of type {type(value).__name__}"
