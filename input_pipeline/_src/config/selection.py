"""The keys that choose among a source's records: filters, exclusions, a held-out share and slices."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from ..base import ConfigError, Json, suggest

OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
_MOST_GROUPS = 10_000
_PERCENT = r"(?:(-?\d+(?:\.\d+)?)%|0)?"
_SLICE = re.compile(rf"([\w.-]+)\[{_PERCENT}:{_PERCENT}\]")


class Condition(NamedTuple):
    column: str
    operator: str
    value: Json  # a tuple for `in` and `not in`

    @property
    def values(self) -> tuple[Json, ...]:
        return self.value if isinstance(self.value, tuple) else (self.value,)


Filters = tuple[tuple[Condition, ...], ...]
"""A record is kept if it meets all the conditions of one group, or if there is no group."""


class Exclusion(NamedTuple):
    column: str
    path: str
    key: str


def parse_filters(value: Json, key: str) -> Filters:
    """From PyArrow's form.

    >>> parse_filters([["score", ">=", 0.6]], "train_filters")
    ((Condition(column='score', operator='>=', value=0.6),),)
    """
    if not value:
        return ()
    is_one_group = _is_list(value) and _is_list(value[0]) and not _is_list(value[0][0])
    groups = [value] if is_one_group else value
    if not _is_list(groups) or not all(map(_is_list, groups)):
        raise _malformed(key)
    return tuple(tuple(_condition(each, key) for each in group) for group in groups)


def both_of(one: Filters, other: Filters, key: str) -> Filters:
    """Returns the filters that keep a record only if both of these do."""
    if not one or not other:
        return one or other
    if len(one) * len(other) > _MOST_GROUPS:
        raise ConfigError(
            f"{key} together are over the limit of {_MOST_GROUPS:,} alternatives. Use `in` for lists."
        )
    groups = (tuple(dict.fromkeys(first + second)) for first in one for second in other)
    return tuple(dict.fromkeys(groups))


def _is_list(value: Json) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _malformed(key: str) -> ConfigError:
    return ConfigError(
        f'{key} must be a list of [column, operator, value], such as [[score, ">=", 0.6]].'
    )


def _condition(entry: Json, key: str) -> Condition:
    if not _is_list(entry) or len(entry) != 3 or not isinstance(entry[0], str):
        raise _malformed(key)
    column, operator, value = entry[0], "==" if entry[1] == "=" else entry[1], entry[2]
    if operator not in OPERATORS:
        hint = suggest(str(operator), OPERATORS) or f" Use one of {', '.join(OPERATORS)}."
        raise ConfigError(f"{key} has the operator {operator!r}.{hint}")
    takes_list = operator.endswith("in")
    if takes_list != isinstance(value, list | tuple | set):
        raise ConfigError(
            f"{key}: {operator!r} on {column!r} takes {'a list' if takes_list else 'one value'}."
        )
    values = [
        each.isoformat() if hasattr(each, "isoformat") else each
        for each in (value if takes_list else [value])
    ]
    kinds = {float if type(each) is int and abs(each) < 2**63 else type(each) for each in values}
    if kinds not in ({float}, {str}, {bool}) or any(
        isinstance(each, float) and math.isnan(each) for each in values
    ):
        advice = "Give numbers below 2**63, strings or booleans, of one kind. Put text such as no in quotes."
        raise ConfigError(f"{key} compares {column!r} with {value!r}. {advice}")
    return Condition(column, operator, tuple(sorted(values)) if takes_list else values[0])


def parse_exclusions(value: Json, key: str) -> tuple[Exclusion, ...]:
    if not value:
        return ()
    if (
        not isinstance(value, Mapping)
        or value.keys() != {"column", "values"}
        or _is_list(value["values"])
    ):
        raise ConfigError(
            f"{key} must be {{column: NAME, values: FILE}}, where the file has one value a line."
        )
    return (Exclusion(str(value["column"]), str(value["values"]), key),)


def parse_share(value: Json, key: str) -> float:
    try:
        share = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        share = math.nan
    if not 0 <= share < 1:
        raise ConfigError(
            f"{key}={value!r}, but it must be a share of at least 0 and below 1, such as 0.05."
        )
    return share


def parse_slice(split: str, key: str) -> tuple[str, tuple[Fraction, Fraction] | None]:
    """The name of a split, and the shares at which its slice starts and stops.

    >>> parse_slice("train[-10%:]", "train_split")
    ('train', (Fraction(9, 10), Fraction(1, 1)))
    """
    if not re.search(r"[\[%]", split):
        return split, None
    if match := _SLICE.fullmatch(split):
        start, stop = (
            Fraction(text or default) / 100 for text, default in ((match[2], 0), (match[3], 100))
        )
        start, stop = (share + (share < 0) for share in (start, stop))
        if 0 <= start < stop <= 1 and not split.endswith(":0]"):
            return match[1], (start, stop)
    raise ConfigError(
        f"The split {split!r} of {key} is not one slice in percent, such as train[:90%] or train[90%:]. "
        "Only dataset_type=tfds reads other kinds."
    )
