"""Tests whole columns of records against a config's filters, and row groups by their statistics."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import Json, suggest, warn_once
from ..config import Condition, Filters
from .data_file import DataFile, WantedColumns
from .records import BadRecord, RecordBatch
from .typed_columns import Scalars, Values, as_array, as_list

_ARROW_FUNCTIONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

# What a test makes of a record. In this order, "and" is the least outcome and "or" the greatest.
_FAILS = 0
_UNKNOWN = 1  # Its value cannot be compared.
_MEETS = 2


class ColumnMismatch(Exception):
    """A column is not what the config needs. The message reads on from the name of a file."""


class Verdict(NamedTuple):
    """What the filters make of a batch."""

    kept: np.ndarray  # marks the records that pass
    bad: dict[int, BadRecord]  # by index: those of which it cannot be said


class Bounds(NamedTuple):
    """The least and the greatest value of a column in a row group."""

    low: Any
    high: Any


def scalars_of(
    batch: RecordBatch,
    format: type[DataFile],
    wanted: WantedColumns,
    kinds: Mapping[str, type],
    is_first: bool,
) -> Scalars:
    """Returns `format.scalars`, and refuses a column that seems to be misnamed.

    A file with a schema must have the columns. Other records may leave them out, but not all of a
    source's first records.
    """
    scalars = format.scalars(batch, kinds, wanted)
    for name in scalars.missing:
        if is_first or format.has_schema:
            first_readable = batch.take(np.flatnonzero(~scalars.is_unread)[:1])
            [record] = format.decode(first_readable, wanted._replace(names=None))
            assert isinstance(record, Mapping)
            advice = suggest(name, map(str, record)) or " Check its name."
            raise ColumnMismatch(f"has no column {name!r}.{advice}")
        warn_once(
            f"A long run of records has no column {name!r}. "
            "Filters and exclusions take it for null."
        )
    return scalars


def passes(
    filters: Filters,
    batch: RecordBatch,
    format: type[DataFile],
    wanted: WantedColumns,
    is_first: bool,
) -> Verdict:
    """Tests each record. It passes if it meets all the conditions of any group.

    Null meets no condition. A record is bad if the result hangs on a value that cannot be compared.
    One that cannot be read at all passes, so that it is reported for what it is.
    """
    conditions = list(dict.fromkeys(condition for group in filters for condition in group))
    kinds = {condition.column: type(condition.values[0]) for condition in conditions}
    scalars = scalars_of(batch, format, wanted, kinds, is_first)
    outcomes = {}
    for condition in conditions:
        column = scalars.columns[condition.column]
        outcomes[condition] = _outcomes(column, condition, scalars.are_text)
        if is_first:
            _refuse_if_nothing_compares(column, condition, outcomes[condition])
    by_group = [np.min([outcomes[condition] for condition in group], axis=0) for group in filters]
    outcome = np.max(by_group, axis=0)
    outcome[scalars.is_unread] = _MEETS

    bad = {}
    for index in np.flatnonzero(outcome == _UNKNOWN).tolist():
        condition = next(each for each in conditions if outcomes[each][index] == _UNKNOWN)
        [value] = as_list(scalars.columns[condition.column][index : index + 1])
        bad[index] = BadRecord(
            f"has {value!r:.60} in the column {condition.column!r}, "
            f"which a filter cannot compare with {condition.values[0]!r}"
        )
    return Verdict(kept=outcome == _MEETS, bad=bad)


def _refuse_if_nothing_compares(column: Values, condition: Condition, outcomes: np.ndarray) -> None:
    """Blames the filter, and not the records, if it fits none of their values."""
    unknown = np.count_nonzero(outcomes == _UNKNOWN)
    if not unknown:
        return
    filled = [value for value in as_list(column) if not _is_empty(value)]
    if unknown != len(filled):
        return
    kind = "values of several types"
    if not isinstance(column, list):
        kind = str(column.type).removeprefix("large_")
    raise ColumnMismatch(
        f"has {kind} in the column {condition.column!r}, which cannot be compared with "
        f"{condition.values[0]!r}. Give a value of that type, and put text in quotes."
    )


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _outcomes(column: Values, condition: Condition, is_text: bool) -> np.ndarray:
    """Tests all the values at once. If that fails, it halves them until it finds those to blame."""
    import pyarrow as pa

    if not isinstance(column, list):
        with contextlib.suppress(pa.ArrowException):
            return np.where(_meets(column, condition, is_text), _MEETS, _FAILS)
    if len(column) == 1:
        return np.array([_UNKNOWN])
    middle = len(column) // 2
    halves = (column[:middle], column[middle:])
    return np.concatenate([_outcomes(as_array(half), condition, is_text) for half in halves])


def _meets(column: Any, condition: Condition, is_text: bool) -> np.ndarray:
    """Marks the values that meet the condition. Raises Arrow's error if any cannot be compared."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.null_count == len(column):
        return np.zeros(len(column), bool)
    if pa.types.is_float32(column.type):
        condition = _in_float32(condition)
    column, values = _comparable(column, pa.array(condition.values), is_text)
    # This runs for `in` too, since is_in would convert values of another type without a word.
    met = pc.call_function(_ARROW_FUNCTIONS.get(condition.operator, "equal"), [column, values[0]])
    if condition.operator == "in":
        met = pc.is_in(column, values)
    elif condition.operator == "not in":
        met = pc.invert(pc.is_in(column, values))
    return pc.and_(met, column.is_valid()).fill_null(False).to_numpy(zero_copy_only=False)


def _comparable(column: Any, values: Any, is_text: bool) -> tuple[Any, Any]:
    """Brings a column and a filter's values to types that Arrow compares."""
    import pyarrow as pa
    import pyarrow.compute as pc

    types = pa.types
    if is_text and not types.is_string(values.type):
        trimmed = pc.if_else(pc.equal(column, ""), None, pc.utf8_trim_whitespace(column))
        if types.is_boolean(values.type):
            return trimmed.cast(pa.bool_()), values
        return trimmed.cast(pa.float64()), values
    is_date = types.is_temporal(column.type) and types.is_string(values.type)
    is_flag = types.is_integer(column.type) and types.is_boolean(values.type)
    if is_date or is_flag:
        return column, values.cast(column.type)
    if types.is_uint64(column.type) and types.is_integer(values.type):
        return column.cast(pa.decimal128(20)), values.cast(pa.decimal128(20))
    if types.is_floating(column.type):
        return column.cast(pa.float64()), values
    return column, values


def _in_float32(condition: Condition) -> Condition:
    """Rounds a condition's fractions as a float32 column rounds what is stored in it.

    >>> _in_float32(Condition("score", "in", (0.7, 16777217))).value
    (0.699999988079071, 16777217)
    """

    def as_stored(value: Json) -> Json:
        if isinstance(value, float) and abs(value) < 2**24:
            return float(np.float32(value))
        return value

    if isinstance(condition.value, tuple):
        return condition._replace(value=tuple(map(as_stored, condition.value)))
    return condition._replace(value=as_stored(condition.value))


def may_pass(filters: Filters, bounds: Mapping[str, Bounds]) -> bool:
    """Tells whether any record can pass, if some of its columns lie within these bounds."""

    def may_meet(condition: Condition) -> bool:
        known = bounds.get(condition.column)
        if known is None:
            return True
        return _may_meet(condition, known) or _may_meet(_in_float32(condition), known)

    return any(all(map(may_meet, group)) for group in filters)


def _may_meet(condition: Condition, bounds: Bounds) -> bool:
    """Returns False only if no value within the bounds meets the condition."""
    low = bounds.low
    high = bounds.high
    kinds = {type(value) for value in (low, high, *condition.values)}
    are_comparable = len(kinds) == 1 or kinds == {int, float}
    has_nan = low != low or high != high
    if has_nan or not are_comparable:
        return True
    if condition.operator in ("==", "in"):
        return any(low <= value <= high for value in condition.values)
    if condition.operator in _ORDERS:
        compare = _ORDERS[condition.operator]
        return compare(low, condition.value) or compare(high, condition.value)
    # Statistics leave NaN out, and it differs from every value.
    return isinstance(low, float) or low != high or low not in condition.values
