"""The values of a source's `exclude`, held as sorted hashes of 8 bytes each.

A line matches the string that it spells, with or without quotes. It matches a number by its value,
so `7.0` removes the number 7 and the string "7.0", but not the string "7". To tell these apart, a
number's hash is that of its usual spelling plus `_NUMBER`.
"""

import codecs
import collections
import contextlib
import json
import re
from pathlib import PurePath
from typing import Any

import numpy as np

from ..base import Blobs, ConfigError, offsets_of, order, redact
from ..config import Exclusion
from ..formats import FORMATS, STORED, ColumnMismatch, FileInfo, ReadOptions, Values, as_array
from ..storage import find_files

_BLOCK_BYTES = 4 << 20
_SPACES = np.frombuffer(b" \t\r\n", np.uint8)
_NUMBER = np.int64(0x2545F4914F6CDD1D)
_EXACT_FLOATS = 2**53  # From here on, several whole numbers share a float64.
_QUOTED = r"""^(".*"|'.*'),?$"""
_ANY_NUMBER = r"^[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_USUAL_INTEGER = r"^(0|-?[1-9]\d*)$"
_INTEGER_AS_FLOAT = r"^(0|-?[1-9]\d{0,29})\.0$"


class ExcludedValues:
    """The lines of the files that an exclusion names."""

    def __init__(self, exclusion: Exclusion, options: ReadOptions) -> None:
        sizes = find_files(options.storage, exclusion.path)
        if not sizes:
            path = redact(exclusion.path)
            raise ConfigError(
                f"{exclusion.key}.values={path!r} does not exist. Name a file with one value a line."
            )
        others = {
            ending
            for name, format in FORMATS.items()
            if name != "text"
            for ending in format.endings
        }
        for path in sizes:
            if others.intersection(PurePath(path.lower()).suffixes[-2:]):
                raise ConfigError(
                    f"{exclusion.key}.values names {redact(path)}. Give a text file with one value a line."
                )
        files = (
            FORMATS["text"](FileInfo(path, size, size), options)
            for path, size in sizes.items()
            if size
        )
        blocks = (block for file in files for block in file.scan(0, 1, _BLOCK_BYTES, None, 0))
        self.hashes = np.concatenate(
            [np.empty(0, np.int64), *(_of_lines(block.columns[STORED]) for block in blocks)]
        )
        self.hashes.sort()

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        """Marks the results of `hashes_of` that are listed."""
        # A line that is a number in its usual spelling is held only once, as text.
        return self._holds(hashes) | self._holds(hashes - _NUMBER)

    def _holds(self, hashes: np.ndarray) -> np.ndarray:
        return self.hashes.searchsorted(hashes, "right") > self.hashes.searchsorted(hashes)


def hashes_of(column: Values, name: str, is_text: bool) -> np.ndarray:
    """Hashes the values of a column. `is_text` says that its format stores numbers as text too."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column, list):
        return _of_several_types(column, name)
    if pa.types.is_floating(column.type):
        return _of_floats(column, name)
    try:
        texts = column if pa.types.is_binary(column.type) else column.cast(pa.string())
    except pa.ArrowException:
        raise ColumnMismatch(
            f"has {column.type} in the column {name!r}. Name one of strings or numbers."
        ) from None
    hashes = _of_texts(texts)
    if pa.types.is_integer(column.type):
        return hashes + _NUMBER
    if is_text:  # This is how pandas writes the whole numbers of a column that has gaps.
        is_number = pc.match_substring_regex(texts, _INTEGER_AS_FLOAT).fill_null(False)
        numbers = texts.filter(is_number).cast(pa.binary()).to_pylist()
        hashes[is_number.to_numpy(zero_copy_only=False)] = _of_numbers(numbers)
    return hashes


def _of_several_types(values: list[object], name: str) -> np.ndarray:
    """For records in which an id is now a string and now a number."""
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
    import pyarrow as pa

    values = column.to_pylist()
    limit = 2**24 if pa.types.is_float32(column.type) else _EXACT_FLOATS
    for value in values:
        if value is not None and abs(value) >= limit:
            raise ColumnMismatch(
                f"has {value!r} in the column {name!r}, and floats so large have lost their last digits. "
                "Name a column of strings or whole numbers."
            )
    spellings = ["" if value is None else _spelling_of(value) for value in values]
    return _of_texts(pa.array(spellings, pa.string())) + _NUMBER


def _of_numbers(texts: list[bytes]) -> np.ndarray:
    """Hashes numbers that are written in any way."""
    import pyarrow as pa

    spellings = []
    for text in texts:
        whole = re.fullmatch(rb"([+-]?\d+)(\.0*)?", text)
        spellings.append(str(int(whole[1])) if whole else _spelling_of(float(text)))
    return _of_texts(pa.array(spellings, pa.string())) + _NUMBER


def _spelling_of(number: float) -> str:
    """Returns a number's usual spelling.

    >>> [_spelling_of(number) for number in (1e15, 0.7, float(np.float32(0.7)))]
    ['1000000000000000', '0.7', '0.7']
    """
    if number.is_integer():
        return str(int(number))
    is_float32 = abs(number) < 2**24 and float(np.float32(number)) == number
    return repr(float(str(np.float32(number)))) if is_float32 else repr(number)


def _of_texts(texts: Any) -> np.ndarray:
    """Hashes an Arrow array of strings, less the spaces round them. Null is as the empty string."""
    import pyarrow as pa

    texts = texts.cast(pa.large_binary()).fill_null(b"")
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int64)[texts.offset :][: len(texts) + 1]
    return order.hash_strings(_trimmed(Blobs.cut(np.frombuffer(data or b"", np.uint8), offsets)))


def _of_lines(lines: Any) -> np.ndarray:
    """Returns a hash for each way in which a line can be read."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lines = _trimmed(_without_byte_order_marks(lines))
    lines = lines.take(lines.lengths > 0)
    buffers = [None, pa.py_buffer(offsets_of(lines.lengths)), pa.py_buffer(lines.compact().values)]
    texts = pa.Array.from_buffers(pa.large_binary(), len(lines), buffers)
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
    mark = np.frombuffer(codecs.BOM_UTF8, np.uint8)
    if len(lines.values) < len(mark):
        return lines
    heads = lines.values.take(lines.starts[:, None] + np.arange(len(mark)), mode="clip")
    has_mark = (heads == mark).all(axis=1)
    return Blobs(
        lines.values, np.where(has_mark, lines.starts + len(mark), lines.starts), lines.stops
    )


def _trimmed(texts: Blobs) -> Blobs:
    starts = texts.starts.copy()
    stops = texts.stops.copy()
    for edges, inside, step in ((starts, 0, 1), (stops, -1, -1)):
        chosen = np.flatnonzero(starts < stops)
        while len(chosen):
            chosen = chosen[np.isin(texts.values[edges[chosen] + inside], _SPACES)]
            edges[chosen] += step
            chosen = chosen[starts[chosen] < stops[chosen]]
    return Blobs(texts.values, starts, stops)
