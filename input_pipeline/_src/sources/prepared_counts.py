"""The exact counts that `prepare` stores for each part, and for a whole folder."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..base import Json

_ROW_LENGTHS = [2**power for power in range(25)]  # the usual values of max_target_length
_TOLD_PROBLEMS = 3
_SUMMED = ("documents", "tokens", "bytes", "filtered", "excluded", "empty", "without_loss", "bad")


@dataclass(frozen=True)
class Amount:
    documents: int
    tokens: int


@dataclass(frozen=True)
class Counts:
    """What was written, and what was not."""

    documents: int = 0
    tokens: int = 0
    bytes: int = 0  # of the .bin files
    longest: int = 0  # the tokens of the longest document
    # For each of `_ROW_LENGTHS`: the documents that are longer, and all their tokens.
    long_documents: tuple[int, ...] = (0,) * len(_ROW_LENGTHS)
    long_tokens: tuple[int, ...] = (0,) * len(_ROW_LENGTHS)

    filtered: int = 0  # records, by a filter or a transform
    excluded: int = 0  # records
    empty: int = 0  # records
    without_loss: int = 0  # documents
    bad: int = 0  # records
    problems: tuple[str, ...] = ()  # a sentence for each of the first bad records

    @classmethod
    def of_documents(cls, lengths: np.ndarray, bytes_per_token: int) -> "Counts":
        """Counts documents that have so many tokens each."""
        long_lengths = [lengths[lengths > row_length] for row_length in _ROW_LENGTHS]
        return cls(
            documents=len(lengths),
            tokens=int(lengths.sum()),
            bytes=int(lengths.sum()) * bytes_per_token,
            longest=int(lengths.max(initial=0)),
            long_documents=tuple(len(each) for each in long_lengths),
            long_tokens=tuple(int(each.sum()) for each in long_lengths),
        )

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        return sum(parts, start=cls())

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            **{name: getattr(self, name) + getattr(other, name) for name in _SUMMED},
            longest=max(self.longest, other.longest),
            long_documents=_add_each(self.long_documents, other.long_documents),
            long_tokens=_add_each(self.long_tokens, other.long_tokens),
            problems=(self.problems + other.problems)[:_TOLD_PROBLEMS],
        )

    def longer_than(self, row_length: int) -> Amount | None:
        """Returns how much lies in documents that do not fit a row, or None if that is unknown.

        >>> Counts.of_documents(np.array([3, 4, 9]), 2).longer_than(4)
        Amount(documents=1, tokens=9)
        """
        if row_length >= self.longest:
            return Amount(documents=0, tokens=0)
        if row_length not in _ROW_LENGTHS:
            return None
        index = _ROW_LENGTHS.index(row_length)
        return Amount(documents=self.long_documents[index], tokens=self.long_tokens[index])

    def to_json(self) -> Json:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, value: Json) -> "Counts":
        """Raises `KeyError`, `TypeError` or `ValueError` unless `to_json` made the value."""
        counts = cls(
            **{name: int(value[name]) for name in _SUMMED},
            longest=int(value["longest"]),
            long_documents=tuple(map(int, value["long_documents"])),
            long_tokens=tuple(map(int, value["long_tokens"])),
            problems=tuple(map(str, value["problems"])),
        )
        return cls() + counts  # That checks the lengths of the lists.


def _add_each(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(one + other for one, other in zip(first, second, strict=True))
