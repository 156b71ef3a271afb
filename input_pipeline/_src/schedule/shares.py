"""Shares of a batch, in whole rows."""

from collections.abc import Sequence

_ROW = 1 << 40
"""Credit counts this many parts of a row."""


def whole(weight: float) -> int:
    """A weight as an integer, so that all that follows is exact."""
    numerator, denominator = weight.as_integer_ratio()
    return -(-(numerator << 96) // denominator)


def apportion(
    rows: int, weights: Sequence[int], carries: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Rounds each share up or down, up for those who are owed most, and returns the rows and the new credits.

    >>> apportion(3, [1, 1], [0, 0])[0]
    [2, 1]
    """
    total, parts = sum(weights), rows * _ROW
    shares = [divmod(weight * parts // total, _ROW) for weight in weights]
    counts = [count for count, _ in shares]
    owed = [carry + rest for carry, (_, rest) in zip(carries, shares, strict=True)]
    candidates = sorted((i for i, (_, rest) in enumerate(shares) if rest), key=lambda i: -owed[i])
    for i in candidates[: rows - sum(counts)]:
        counts[i] += 1
        owed[i] -= _ROW
    return counts, owed
