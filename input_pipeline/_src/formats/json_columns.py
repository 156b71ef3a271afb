"""Parses some columns of many JSON lines at once, with PyArrow."""

import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import Blobs, is_utf8, offsets_of
from .text import first_bytes, last_bytes

_MOST_BRACKETS = 200  # in a line that is taken unchecked: PyArrow recurses without a limit
_MOST_PARSED_BYTES = 64 << 20
_RUNS = 16  # If PyArrow refuses some lines, it gets them again in so many runs.


class ParsedLines(NamedTuple):
    """The columns of those lines that PyArrow could read."""

    columns: dict[str, Any]  # Arrow arrays; none at all if no line was read
    is_parsed: np.ndarray  # for each line


def parse_lines(lines: Blobs, types: Mapping[str, Any]) -> ParsedLines:
    """Reads the columns that `types` names, as those Arrow types.

    A line that is not JSON, or has another type in a column, is left unparsed. So are the other
    lines of its run, since PyArrow refuses its input as a whole.
    """
    import pyarrow as pa

    looks_whole = (first_bytes(lines) == ord("{")) & (last_bytes(lines) == ord("}"))
    candidates = np.flatnonzero(looks_whole)
    table = _read_table(lines.take(candidates), types)
    if table is not None:
        return ParsedLines({name: table[name].chunk(0) for name in types}, looks_whole)

    is_parsed = np.zeros(len(lines), bool)
    tables = []
    edges = [len(candidates) * run // _RUNS for run in range(_RUNS + 1)]
    for start, stop in itertools.pairwise(edges):
        table = _read_table(lines.take(candidates[start:stop]), types)
        if table is not None:
            is_parsed[candidates[start:stop]] = True
            tables.append(table)
    if not tables:
        return ParsedLines({}, is_parsed)
    columns = {name: pa.concat_arrays([each[name].chunk(0) for each in tables]) for name in types}
    return ParsedLines(columns, is_parsed)


def _read_table(lines: Blobs, types: Mapping[str, Any]) -> Any:
    """Returns a table with a row for each line, or None if any of them stands in the way.

    PyArrow takes no notice of line ends. But lines that each start with { and end with } give
    either one row each, or an error, or too many rows.
    """
    import pyarrow as pa
    import pyarrow.json

    if not len(lines) or lines.lengths.sum() > _MOST_PARSED_BYTES:
        return None
    data = lines.compact(after=[ord("\n")]).values
    # PyArrow does not check UTF-8 in the columns that it passes over.
    if not is_utf8(data) or _has_too_deep_line(lines, data):
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(types), unexpected_field_behavior="ignore"
            ),
        )
    except pa.ArrowException:
        return None
    if len(table) != len(lines):
        return None
    return table


def _has_too_deep_line(lines: Blobs, data: np.ndarray) -> bool:
    """Tries Python's parser on the lines with many brackets. `data` is all the lines, joined."""
    brackets = np.flatnonzero(data | 0x20 == ord("{"))  # That bit is all that tells [ from {.
    brackets_per_line = np.diff(brackets.searchsorted(offsets_of(lines.lengths + 1)))
    try:
        for line in lines.take(brackets_per_line > _MOST_BRACKETS):
            json.loads(line.decode())
    except (ValueError, RecursionError):
        return True
    return False
