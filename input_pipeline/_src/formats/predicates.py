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
from .text import TextFile

_FUNCTIONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MISSING = object()

# What a test makes of a record. In this order, "and" is the least outcome and "or" the greatest.
_FAILS = 0
_UNKNOWN = 1  # Its value cannot be compared.
_MEETS = 2

Values = Any
"""One value or null for each record: an Arrow array, or a list if they have no type in common."""


class ColumnMismatch(Exception):
    """The message says what the records have, and reads on from the name of a file."""


class Scalars(NamedTuple):
    columns: dict[str, Values]
    unread: np.ndarray  # marks the records that are blank or damaged


class Verdict(NamedTuple):
    kept: np.ndarray  # marks the records that pass
    bad: dict[int, BadRecord]  # by index: those of which it cannot be said


def stored_names(name: str) -> tuple[str, ...]:
    """The columns that may hold a value. With a dot, a name may reach into a nested one."""
    return tuple(dict.fromkeys((name, name.partition(".")[0])))


def scalars_of(
    batch: RecordBatch,
    format: type[DataFile],
    wanted: WantedColumns,
    kinds: Mapping[str, type],
    is_first: bool,
) -> Scalars:
    """Returns the values in some columns. `kinds` are the types that they likely have.

    A table must have the columns. Other records may leave them out, but not all of a source's first.
    """
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException):
        found = format.scalars(batch, kinds)
        if found is not None:
            return Scalars(
                {name: as_array(values) for name, values in found.items()},
                np.zeros(len(batch), bool),
            )
    records = format.decode(batch, wanted)
    unread = np.array([not isinstance(record, Mapping) for record in records], bool)
    columns = {}
    for name in kinds:
        values = [_value(record, name) for record in records]
        if not unread.all() and all(value is _MISSING for value in values):
            if is_first or format.adds_nulls or format.holds_only_text:
                first = batch.take(np.array([unread.argmin()]))
                names = list(map(str, format.decode(first, wanted._replace(names=None))[0] or ()))
                raise ColumnMismatch(
                    f"has no column {name!r}.{suggest(name, names) or ' Check its name.'}"
                )
            warn_once(
                f"A long run of records has no column {name!r}. Filters and exclusions take it for null."
            )
        columns[name] = as_array([None if value is _MISSING else value for value in values])
    return Scalars(columns, unread)


def as_array(values: Values) -> Values:
    """Returns an Arrow array, or the list itself if its values have no type in common."""
    import pyarrow as pa

    if isinstance(values, pa.Array):
        return values
    try:
        try:
            return pa.array(values)
        except OverflowError:  # 64-bit hashes are common as ids.
            return pa.array(values, pa.uint64())
    except (pa.ArrowException, OverflowError, TypeError):
        return values


def _value(record: object, name: str) -> object:
    value: Any = _MISSING if record is None else record
    for part in [name] if isinstance(record, Mapping) and name in record else name.split("."):
        if value is not None:
            value = value.get(part, _MISSING) if isinstance(value, Mapping) else _MISSING
    if (
        isinstance(value, list | np.ndarray) and len(value) < 2
    ):  # A tf.train.Example has only lists.
        return value[0] if len(value) else None
    return value


def passes(
    filters: Filters,
    batch: RecordBatch,
    format: type[DataFile],
    wanted: WantedColumns,
    is_first: bool,
) -> Verdict:
    """Tests each record. Null meets no condition.

    A record is bad if the result hangs on a value that cannot be compared. One that cannot be read
    at all passes, so that it is reported for what it is.
    """
    conditions = list(dict.fromkeys(condition for group in filters for condition in group))
    kinds = {condition.column: type(condition.values[0]) for condition in conditions}
    columns, unread = scalars_of(batch, format, wanted, kinds, is_first)
    outcomes = {each: _test(columns[each.column], each, format, is_first) for each in conditions}
    by_group = [np.min([outcomes[condition] for condition in group], axis=0) for group in filters]
    outcome = np.max(by_group, axis=0)
    outcome[unread] = _MEETS
    bad = {}
    for index in np.flatnonzero(outcome == _UNKNOWN).tolist():
        condition = next(each for each in conditions if outcomes[each][index] == _UNKNOWN)
        value = _as_list(columns[condition.column][index : index + 1])[0]
        bad[index] = BadRecord(
            f"has {value!r:.60} in the column {condition.column!r}, "
            f"which a filter cannot compare with {condition.values[0]!r}"
        )
    return Verdict(kept=outcome == _MEETS, bad=bad)


def _as_list(values: Values) -> list[Any]:
    return values if isinstance(values, list) else values.to_pylist()


def _is_filled(value: object) -> bool:
    return value != "" if isinstance(value, str) else value is not None


def _test(
    column: Values, condition: Condition, format: type[DataFile], is_first: bool
) -> np.ndarray:
    """Returns each record's outcome. The filter is to blame if it fits none of the first values."""
    if not issubclass(format, TextFile) and _holds_float32(column):
        condition = _in_float32(condition)
    outcomes = _outcomes(column, condition, format.holds_only_text)
    unknown = np.count_nonzero(outcomes == _UNKNOWN)
    if is_first and unknown and unknown == sum(map(_is_filled, _as_list(column))):
        kind = (
            "values of several types"
            if isinstance(column, list)
            else str(column.type).removeprefix("large_")
        )
        raise ColumnMismatch(
            f"has {kind} in the column {condition.column!r}, which cannot be compared with "
            f"{condition.values[0]!r}. Give a value of that type, and put text in quotes."
        )
    return outcomes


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


def _holds_float32(column: Values) -> bool:
    """Goes by the values, since a table's numbers have all become Python's floats by now."""
    import pyarrow as pa

    if isinstance(column, list) or not pa.types.is_floating(column.type):
        return False
    values = column.to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values, equal_nan=True)


def _in_float32(condition: Condition) -> Condition:
    """Returns the condition with its fractions as a float32 column stores them.

    >>> _in_float32(Condition("score", "in", (0.7, 0.50000001, 16777217))).value
    (0.699999988079071, 0.50000001, 16777217)
    """

    def stored(value: Json) -> Json:
        if not isinstance(value, float) or not abs(value) < 2**24:
            return value
        rounded = np.float32(value)
        # A float64 column may hold a short number such as 0.5 too, and that is not 0.50000001.
        is_short = float(str(rounded)) == float(rounded)
        return value if is_short else float(rounded)

    if isinstance(condition.value, tuple):
        return condition._replace(value=tuple(map(stored, condition.value)))
    return condition._replace(value=stored(condition.value))


def _meets(column: Any, condition: Condition, is_text: bool) -> np.ndarray:
    """Marks the values that meet the condition. Raises Arrow's error if any cannot be compared."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.null_count == len(column):
        return np.zeros(len(column), bool)
    column, values = _comparable(column, pa.array(condition.values), is_text)
    # This runs for `in` too, since is_in would convert values of another type without a word.
    met = pc.call_function(_FUNCTIONS.get(condition.operator, "equal"), [column, values[0]])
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
        column = pc.if_else(pc.equal(column, ""), None, pc.utf8_trim_whitespace(column))
        return column.cast(pa.bool_() if types.is_boolean(values.type) else pa.float64()), values
    is_date = types.is_temporal(column.type) and types.is_string(values.type)
    is_flag = types.is_integer(column.type) and types.is_boolean(values.type)
    if is_date or is_flag:
        return column, values.cast(column.type)
    if types.is_uint64(column.type) and types.is_integer(values.type):
        return column.cast(pa.decimal128(20)), values.cast(pa.decimal128(20))
    if types.is_floating(column.type) and types.is_floating(values.type):
        return column.cast(pa.float64()), values
    return column, values


def may_pass(filters: Filters, bounds: Mapping[str, tuple[Any, Any]]) -> bool:
    """Whether any record within `bounds`, the least and greatest value of some columns, can pass."""

    def may_meet(condition: Condition) -> bool:
        low, high = bounds.get(condition.column, (None, None))
        return _may_meet(condition, low, high) or _may_meet(_in_float32(condition), low, high)

    return any(all(map(may_meet, group)) for group in filters)


def _may_meet(condition: Condition, low: Any, high: Any) -> bool:
    kinds = {float if type(each) is int else type(each) for each in (low, high, *condition.values)}
    has_nan = low != low or high != high
    if len(kinds) > 1 or has_nan:
        return True
    if condition.operator in ("==", "in"):
        return any(low <= value <= high for value in condition.values)
    if condition.operator in _ORDERS:
        compare = _ORDERS[condition.operator]
        return compare(low, condition.value) or compare(high, condition.value)
    # Statistics leave NaN out, and it differs from every value.
    return isinstance(low, float) or low != high or low not in condition.values
