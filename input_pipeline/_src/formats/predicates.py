"""Tests whole columns of records against a config's filters, and row groups by their statistics."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import suggest, warn_once
from ..config import Condition, Filters
from .data_file import DataFile, WantedColumns
from .records import RecordBatch

_FUNCTIONS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MISSING = object()


class ColumnMisfit(Exception):
    """The message says what the records have, and reads on from the name of a file."""


class Scalars(NamedTuple):
    columns: dict[str, Any]  # Arrow arrays
    unread: np.ndarray  # marks the records that are blank or damaged


def stored_names(name: str) -> tuple[str, ...]:
    """The columns that may hold a value. With a dot, a name may reach into a nested one."""
    return tuple(dict.fromkeys((name, name.partition(".")[0])))


def scalars_of(
    batch: RecordBatch, format: type[DataFile], wanted: WantedColumns, kinds: Mapping[str, type], is_first: bool
) -> Scalars:
    """One value for each record, or null, in each of these columns. `kinds` are the types that they likely have.

    A table must have the columns. Other records may leave them out, but not all of a source's first ones.
    """
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException):
        if (columns := format.scalars(batch, kinds)) is not None:
            return Scalars({name: _array(values) for name, values in columns.items()}, np.zeros(len(batch), bool))
    records, columns = format.decode(batch, wanted), {}
    unread = np.array([not isinstance(record, Mapping) for record in records], bool)
    for name in kinds:
        values = [_value(record, name) for record in records]
        if not unread.all() and all(value is _MISSING for value in values):
            if is_first or format.adds_nulls or format.holds_only_text:
                first = batch.take(np.array([unread.argmin()]))
                names = list(map(str, format.decode(first, wanted._replace(names=None))[0] or ()))
                raise ColumnMisfit(f"has no column {name!r}.{suggest(name, names) or ' Check its name.'}")
            warn_once(f"A long run of records has no column {name!r}. Filters and exclusions take it for null.")
        try:
            columns[name] = _array([None if value is _MISSING else value for value in values])
        except (pa.ArrowException, OverflowError) as error:
            raise ColumnMisfit(f"has values of several types in the column {name!r} ({error}). Mend them.") from None
    return Scalars(columns, unread)


def _array(values: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.array(values)
    except OverflowError:  # 64-bit hashes are common as ids.
        return pa.array(values, pa.uint64())


def _value(record: object, name: str) -> object:
    value: Any = _MISSING if record is None else record
    for part in [name] if isinstance(record, Mapping) and name in record else name.split("."):
        if value is not None:
            value = value.get(part, _MISSING) if isinstance(value, Mapping) else _MISSING
    if isinstance(value, list | np.ndarray) and len(value) < 2:  # A tf.train.Example has only lists.
        return value[0] if len(value) else None
    return value


def passes(
    filters: Filters, batch: RecordBatch, format: type[DataFile], wanted: WantedColumns, is_first: bool
) -> np.ndarray:
    """Null meets no condition. A record that cannot be read passes, so that it is reported for what it is."""
    kinds = {condition.column: type(condition.values[0]) for group in filters for condition in group}
    columns, unread = scalars_of(batch, format, wanted, kinds, is_first)
    met = [[_meets(columns[each.column], each, format.holds_only_text) for each in group] for group in filters]
    return np.any([np.all(group, axis=0) for group in met], axis=0) | unread


def _meets(column: Any, condition: Condition, is_text: bool) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.null_count == len(column):
        return np.zeros(len(column), bool)
    values, types = pa.array(condition.values), pa.types
    try:
        if is_text and not types.is_string(values.type):
            column = pc.if_else(pc.equal(column, ""), None, pc.utf8_trim_whitespace(column))
            column = column.cast(pa.bool_() if types.is_boolean(values.type) else pa.float64())
        elif (types.is_temporal(column.type) and types.is_string(values.type)) or (
            types.is_integer(column.type) and types.is_boolean(values.type)
        ):
            values = values.cast(column.type)
        elif types.is_uint64(column.type) and types.is_integer(values.type):
            column, values = (each.cast(pa.decimal128(20)) for each in (column, values))
        equal_or_ordered = pc.call_function(_FUNCTIONS.get(condition.operator, "equal"), [column, values[0]])
        met = equal_or_ordered if condition.operator in _FUNCTIONS else pc.is_in(column, values)
    except pa.ArrowException:
        raise ColumnMisfit(
            f"has {str(column.type).removeprefix('large_')} in the column {condition.column!r}, which cannot be "
            f"compared with {condition.values[0]!r}. Give a value of that type."
        ) from None
    met = pc.and_(pc.invert(met) if condition.operator == "not in" else met, column.is_valid())
    return met.fill_null(False).to_numpy(zero_copy_only=False)


def may_pass(filters: Filters, bounds: Mapping[str, tuple[Any, Any]]) -> bool:
    """`bounds` has the least and the greatest value of some columns."""

    def may_meet(condition: Condition) -> bool:
        low, high = bounds.get(condition.column, (None, None))
        if len({float if type(each) is int else type(each) for each in (low, high, *condition.values)}) > 1:
            return True
        if condition.operator in ("==", "in"):
            return any(not (value < low or value > high) for value in condition.values)
        if compare := _ORDERS.get(condition.operator):
            return compare(low, condition.value) or compare(high, condition.value) or low != low or high != high
        return isinstance(low, float) or low != high or low not in condition.values  # Statistics leave NaN out.

    return any(all(map(may_meet, group)) for group in filters)
