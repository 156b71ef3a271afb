"""The values of a source's `exclude`, held as sorted hashes of 8 bytes each.

A line matches the string that it spells, with or without quotes. It matches a number by its value,
so `7.0` removes the number 7 and the string "7.0", but not the string "7". To tell these apart, a
number's hash is that of its usual spelling plus `_NUMBER`.
"""

import codecs
import collections
import contextlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from ..base import Blobs, ConfigError, order, redact
from ..config import Exclusion
from ..formats import FORMATS, STORED, ColumnMismatch, FileInfo, ReadOptions, Values, as_array
from ..storage import find_files

_BLOCK_BYTES = 4 << 20
_SPACES = np.frombuffer(b" \t\r\n", np.uint8)
_NUMBER = np.int64(0x2545F4914F6CDD1D)
# From these on, several whole numbers share one float.
_EXACT_FLOAT32 = 2**24
_EXACT_FLOAT64 = 2**53
_QUOTED = r"""^(".*"|'.*'),?$"""
_ANY_NUMBER = r"^[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_USUAL_INTEGER = r"^(0|-?[1-9]\d*)$"
_INTEGER_AS_FLOAT = r"^(0|-?[1-9]\d{0,29})\.0$"


class ExcludedValues:
    """The lines of the files that an exclusion names."""

    def __init__(self, exclusion: Exclusion, options: ReadOptions) -> None:
        hashes = [np.empty(0, np.int64)]
        for file in _files_of(exclusion, options):
            blocks = FORMATS["text"](file, options).scan(0, 1, _BLOCK_BYTES, None, 0)
            hashes += [_of_lines(block.columns[STORED]) for block in blocks]
        self.hashes = np.concatenate(hashes)
        self.hashes.sort()

    @classmethod
    def of_values(cls, values: Sequence[str]) -> "ExcludedValues":
        """Takes each value as a line of a file."""
        return cls._of_hashes(_of_lines(Blobs.join([os.fsencode(value) for value in values])))

    @classmethod
    def union(cls, lists: Sequence["ExcludedValues"]) -> "ExcludedValues":
        return cls._of_hashes(np.concatenate([each.hashes for each in lists]))

    @classmethod
    def _of_hashes(cls, hashes: np.ndarray) -> "ExcludedValues":
        values = cls.__new__(cls)
        values.hashes = np.sort(hashes)
        return values

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        """Marks the results of `hashes_of` that are listed."""
        # A line that is a number in its usual spelling is held only once, as text.
        return self._holds(hashes) | self._holds(hashes - _NUMBER)

    def _holds(self, hashes: np.ndarray) -> np.ndarray:
        return self.hashes.searchsorted(hashes, "right") > self.hashes.searchsorted(hashes)


def _files_of(exclusion: Exclusion, options: ReadOptions) -> list[FileInfo]:
    """Finds an exclusion's files, and refuses any whose name says that it is not plain text."""
    sizes = find_files(options.storage, exclusion.path)
    if not sizes:
        raise ConfigError(
            f"{exclusion.key}.values={redact(exclusion.path)!r} does not exist. "
            "Name a file with one value a line."
        )
    all_endings = {ending for format in FORMATS.values() for ending in format.endings}
    other_endings = all_endings.difference(FORMATS["text"].endings)
    for path in sizes:
        if other_endings.intersection(PurePath(path.lower()).suffixes[-2:]):
            raise ConfigError(
                f"{exclusion.key}.values names {redact(path)}. "
                "Give a text file with one value a line."
            )
    return [FileInfo(path=path, size=size, data_bytes=size) for path, size in sizes.items() if size]


def hashes_of(column: Values, name: str, is_text: bool) -> np.ndarray:
    """Hashes the values of a column. `is_text` says that its format stores numbers as text too."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column, list):
        return _of_several_types(column, name)
    if pa.types.is_floating(column.type):
        return _of_floats(column, name)
    texts = column
    try:
        if not pa.types.is_binary(column.type):
            texts = column.cast(pa.string())
    except pa.ArrowException:
        raise ColumnMismatch(
            f"has {column.type} in the column {name!r}. Name one of strings or numbers."
        ) from None
    hashes = _of_texts(texts)
    if pa.types.is_integer(column.type):
        return hashes + _NUMBER
    if is_text:
        is_integer = pc.match_substring_regex(texts, _USUAL_INTEGER).fill_null(False)
        hashes[is_integer.to_numpy(zero_copy_only=False)] += _NUMBER
        # This is how pandas writes the whole numbers of a column that has gaps.
        is_number = pc.match_substring_regex(texts, _INTEGER_AS_FLOAT).fill_null(False)
        numbers = texts.filter(is_number).cast(pa.binary()).to_pylist()
        hashes[is_number.to_numpy(zero_copy_only=False)] = _of_numbers(numbers)
    return hashes


def _of_several_types(values: list[object], name: str) -> np.ndarray:
    """Hashes a column in which an id is now a string and now a number."""
    indices_by_type = collections.defaultdict(list)
    for index, value in enumerate(values):
        indices_by_type[type(value)].append(index)
    hashes = np.zeros(len(values), np.int64)
    for kind, indices in indices_by_type.items():
        alike = [values[index] for index in indices]
        if kind is int:  # They may be too large for Arrow.
            hashes[indices] = _of_texts(as_array(list(map(str, alike)))) + _NUMBER
            continue
        array = as_array(alike)
        if isinstance(array, list):
            raise ColumnMismatch(
                f"has a {kind.__name__} in the column {name!r}. Name one of strings or numbers."
            )
        hashes[indices] = hashes_of(array, name, is_text=False)
    return hashes


def _of_floats(column: Any, name: str) -> np.ndarray:
    """Hashes floats, and refuses any that is too large to tell one whole number from the next."""
    import pyarrow as pa

    values = column.to_pylist()
    limit = _EXACT_FLOAT32 if pa.types.is_float32(column.type) else _EXACT_FLOAT64
    inexact = [value for value in values if value is not None and abs(value) >= limit]
    if inexact:
        raise ColumnMismatch(
            f"has {inexact[0]!r} in the column {name!r}, and floats so large have lost their last "
            "digits. Name a column of strings or whole numbers."
        )
    spellings = ["" if value is None else _spelling_of(value) for value in values]
    return _of_texts(pa.array(spellings, pa.string())) + _NUMBER


def _of_numbers(texts: list[bytes]) -> np.ndarray:
    """Hashes numbers that are written in any way."""
    import pyarrow as pa

    spellings = []
    for text in texts:
        whole = re.fullmatch(rb"([+-]?\d+)(\.0*)?", text)
        if whole:
            spellings.append(str(int(whole[1])))
        else:
            spellings.append(_spelling_of(float(text)))
    return _of_texts(pa.array(spellings, pa.string())) + _NUMBER


def _spelling_of(number: float) -> str:
    """Returns a number's usual spelling.

    A list's lines have no type, so a float32's value is spelt alike in all its forms.

    >>> [_spelling_of(number) for number in (1e15, 0.7, float(np.float32(0.7)))]
    ['1000000000000000', '0.7', '0.7']
    """
    if number.is_integer():
        return str(int(number))
    if abs(number) < _EXACT_FLOAT32 and float(np.float32(number)) == number:
        return repr(float(str(np.float32(number))))
    return repr(number)


def _of_texts(texts: Any) -> np.ndarray:
    """Hashes an Arrow array of strings, less the spaces round them. Null is as the empty string."""
    import pyarrow as pa

    items = Blobs.from_arrow(texts.cast(pa.large_binary()).fill_null(b""))
    return order.hash_strings(_trimmed(items))


def _of_lines(lines: Any) -> np.ndarray:
    """Returns a hash for each way in which a line can be read."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lines = _trimmed(_without_byte_order_marks(lines))
    texts = lines.take(lines.lengths > 0).to_arrow()
    quoted = texts.filter(pc.match_substring_regex(texts, _QUOTED)).to_pylist()
    unquoted = [text for text in map(_unquoted, quoted) if text.strip()]
    texts = pa.concat_arrays([texts, pa.array(unquoted, pa.large_binary())])
    numbers = texts.filter(pc.match_substring_regex(texts, _ANY_NUMBER))
    unusual = numbers.filter(pc.invert(pc.match_substring_regex(numbers, _USUAL_INTEGER)))
    return np.concatenate([_of_texts(texts), _of_numbers(unusual.to_pylist())])


def _unquoted(line: bytes) -> bytes:
    """Reads a string as JSON writes it, or else as CSV and SQL do."""
    line = line.removesuffix(b",")
    if b"\\" in line:
        with contextlib.suppress(ValueError):
            return json.loads(line).encode()
    quote = line[:1]
    return line[1:-1].replace(2 * quote, quote)


def _without_byte_order_marks(lines: Blobs) -> Blobs:
    """Drops the mark from each line that starts with one, as where files were joined."""
    mark = np.frombuffer(codecs.BOM_UTF8, np.uint8)
    if len(lines.values) < len(mark):
        return lines
    heads = lines.values.take(lines.starts[:, None] + np.arange(len(mark)), mode="clip")
    has_mark = (heads == mark).all(axis=1)
    starts = np.where(has_mark, lines.starts + len(mark), lines.starts)
    return Blobs(lines.values, starts, lines.stops)


def _trimmed(texts: Blobs) -> Blobs:
    """Drops the spaces at both ends of each text. Arrow can do that only for valid UTF-8."""
    starts = texts.starts.copy()
    stops = texts.stops.copy()
    spaced = np.flatnonzero(starts < stops)  # those that may still start with a space
    while len(spaced):
        first_bytes = texts.values.take(starts[spaced])
        spaced = spaced[np.isin(first_bytes, _SPACES)]
        starts[spaced] += 1
        spaced = spaced[starts[spaced] < stops[spaced]]
    spaced = np.flatnonzero(starts < stops)  # Each of these has something else than spaces.
    while len(spaced):
        last_bytes = texts.values.take(stops[spaced] - 1)
        spaced = spaced[np.isin(last_bytes, _SPACES)]
        stops[spaced] -= 1
    return Blobs(texts.values, starts, stops)
