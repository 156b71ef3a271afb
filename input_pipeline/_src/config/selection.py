"""Parses the keys that choose among a source's records: filters, exclusions, holdout and slices."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from ..base import ConfigError, Json, suggest
from .weights import number_or_nan

OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
_MOST_GROUPS = 10_000
_PERCENT = r"-?\d+(?:\.\d+)?"
_SLICE = re.compile(
    rf"(?P<name>[\w.-]+)\[(?:(?P<start>{_PERCENT})%|0)?:(?:(?P<stop>{_PERCENT})%)?\]"
)


class Condition(NamedTuple):
    """A test of one column, such as `score >= 0.6`."""

    column: str
    operator: str
    value: Json  # a tuple for `in` and `not in`

    @property
    def values(self) -> tuple[Json, ...]:
        """All the values that the column is compared with."""
        if isinstance(self.value, tuple):
            return self.value
        return (self.value,)


Filters = tuple[tuple[Condition, ...], ...]
"""A record is kept if it meets all the conditions of one group, or if there is no group."""


class Exclusion(NamedTuple):
    """Leaves out the records whose `column` has one of the values in the file at `path`."""

    column: str
    path: str
    key: str  # for error messages


class Shares(NamedTuple):
    """Where a slice starts and stops, from 0 to 1."""

    start: Fraction
    stop: Fraction


class Split(NamedTuple):
    """The name of a split, and its slice if it has one."""

    name: str
    shares: Shares | None


def parse_filters(value: Json, key: str) -> Filters:
    """Parses filters in PyArrow's form: a list of conditions, or a list of such lists.

    >>> parse_filters([["score", ">=", 0.6]], "train_filters")
    ((Condition(column='score', operator='>=', value=0.6),),)
    """
    if not value:
        return ()
    is_one_group = _is_list(value) and _is_list(value[0]) and not _is_list(value[0][0])
    groups = [value] if is_one_group else value
    if not _is_list(groups) or not all(map(_is_list, groups)):
        raise _malformed_filters(key)
    return tuple(tuple(_parse_condition(each, key) for each in group) for group in groups)


def both_of(one: Filters, other: Filters, key: str) -> Filters:
    """Returns the filters that keep a record only if both of these do."""
    if not one or not other:
        return one or other
    if len(one) * len(other) > _MOST_GROUPS:
        raise ConfigError(
            f"{key} together are over the limit of {_MOST_GROUPS:,} alternatives. "
            "Use `in` for lists."
        )
    groups = (tuple(dict.fromkeys(first + second)) for first in one for second in other)
    return tuple(dict.fromkeys(groups))


def _is_list(value: Json) -> bool:
    """Tells whether a value is a list with something in it."""
    return isinstance(value, list | tuple) and len(value) > 0


def _malformed_filters(key: str) -> ConfigError:
    return ConfigError(
        f'{key} must be a list of [column, operator, value], such as [[score, ">=", 0.6]].'
    )


def _parse_condition(entry: Json, key: str) -> Condition:
    """Parses `[column, operator, value]`. A list is sorted, so that it has one spelling."""
    if not _is_list(entry) or len(entry) != 3 or not isinstance(entry[0], str):
        raise _malformed_filters(key)
    column, operator, value = entry
    if operator == "=":
        operator = "=="
    if operator not in OPERATORS:
        hint = suggest(str(operator), OPERATORS) or f" Use one of {', '.join(OPERATORS)}."
        raise ConfigError(f"{key} has the operator {operator!r}.{hint}")

    takes_list = operator in ("in", "not in")
    if takes_list != isinstance(value, list | tuple | set):
        wanted = "a list" if takes_list else "one value"
        raise ConfigError(f"{key}: {operator!r} on {column!r} takes {wanted}.")
    given = value if takes_list else [value]
    values = [_date_as_text(each) for each in given]
    if not _are_comparable(values):
        raise ConfigError(
            f"{key} compares {column!r} with {value!r}. Give numbers below 2**63, strings or "
            "booleans, of one kind. Put text such as no in quotes."
        )
    if takes_list:
        return Condition(column, operator, tuple(sorted(values)))
    return Condition(column, operator, values[0])


def _date_as_text(value: Json) -> Json:
    """Undoes YAML's reading of 2024-01-01 as a date."""
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return value


def _are_comparable(values: Sequence[Json]) -> bool:
    """Tells whether the values are all numbers, all strings or all booleans."""
    kinds: set[type] = set()
    for value in values:
        if isinstance(value, float) and math.isnan(value):
            return False
        if type(value) is int and abs(value) < 2**63:
            kinds.add(float)
        else:
            kinds.add(type(value))
    return kinds in ({float}, {str}, {bool})


def parse_exclusions(value: Json, key: str) -> tuple[Exclusion, ...]:
    """Parses `{column: NAME, values: FILE}`. An empty value gives no exclusion."""
    if not value:
        return ()
    has_both_keys = isinstance(value, Mapping) and value.keys() == {"column", "values"}
    if not has_both_keys or _is_list(value["values"]):
        raise ConfigError(
            f"{key} must be {{column: NAME, values: FILE}}, where the file has one value a line."
        )
    return (Exclusion(column=str(value["column"]), path=str(value["values"]), key=key),)


def parse_share(value: Json, key: str) -> float:
    """Parses the share of a source that is held out."""
    share = number_or_nan(value)
    if not 0 <= share < 1:
        raise ConfigError(
            f"{key}={value!r}, but it must be a share of at least 0 and below 1, such as 0.05."
        )
    return share


def parse_slice(split: str, key: str) -> Split:
    """Parses a split, which may have one slice in percent.

    >>> parse_slice("train[-10%:]", "train_split")
    Split(name='train', shares=Shares(start=Fraction(9, 10), stop=Fraction(1, 1)))
    """
    if "[" not in split and "%" not in split:
        return Split(name=split, shares=None)
    match = _SLICE.fullmatch(split)
    if match:
        start = _share_at(match["start"] or "0")
        stop = _share_at(match["stop"] or "100")
        if 0 <= start < stop <= 1:
            return Split(name=match["name"], shares=Shares(start=start, stop=stop))
    raise ConfigError(
        f"The split {split!r} of {key} is not one slice in percent, such as train[:90%] or "
        "train[90%:]. Only dataset_type=tfds reads other kinds."
    )


def _share_at(percent: str) -> Fraction:
    """Returns one bound of a slice. A negative one counts from the end, as in Python."""
    share = Fraction(percent) / 100
    if share < 0:
        return 1 + share
    return share
