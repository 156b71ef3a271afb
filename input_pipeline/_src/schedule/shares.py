"""Divides a batch among sources by weight, in whole rows and exact arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

_ROW = 1 << 40
"""One row, in the unit of a carry."""


class Apportionment(NamedTuple):
    """The outcome of one batch, with an entry for each source."""

    rows: list[int]
    carries: list[int]  # what rounding owes it, or below 0 what it has had too much


def rows_until_next(carry: int) -> float:
    """Estimates how much of a row a source must yet be owed before rounding gives it one."""
    return max(0.0, 0.5 - carry / _ROW)


def divide_up(dividend: int, divisor: int) -> int:
    """Divides and rounds up, exactly even for numbers that a float cannot hold."""
    return (dividend + divisor - 1) // divisor


def integer_weight(weight: float) -> int:
    """Turns a weight into `ceil(weight * 2**96)`, so that all that follows is exact."""
    numerator, denominator = weight.as_integer_ratio()
    return divide_up(numerator << 96, denominator)


def apportion(rows: int, weights: Sequence[int], carries: Sequence[int]) -> Apportionment:
    """Rounds each source's share of `rows` down, and gives the spare rows to those owed most.

    What rounding takes from a source is carried to the next batch, so it evens out:

    >>> first = apportion(3, weights=[1, 1], carries=[0, 0])
    >>> first.rows
    [2, 1]
    >>> apportion(3, weights=[1, 1], carries=first.carries).rows
    [1, 2]
    """
    total = sum(weights)
    counts = []
    owed = []
    rounded_down = []
    for index, (weight, carry) in enumerate(zip(weights, carries, strict=True)):
        count, fraction = divmod(weight * rows * _ROW // total, _ROW)
        counts.append(count)
        owed.append(carry + fraction)
        if fraction:
            rounded_down.append(index)

    spare_rows = rows - sum(counts)
    rounded_down.sort(key=owed.__getitem__, reverse=True)
    for index in rounded_down[:spare_rows]:
        counts[index] += 1
        owed[index] -= _ROW
    return Apportionment(rows=counts, carries=owed)
