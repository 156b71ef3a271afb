"""Works out how a CSV or TSV file is written, and which column a config's name stands for."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..base import DataError

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r"sep=(.)[\r\n]*")  # a first line by which Excel is told the delimiter
_SNIFFED_CHARACTERS = 4096
_LINES_SEARCHED_FOR_HEADER = 20
SET_QUOTING = (
    "Set the source's `quoting` to `none` if quotation marks are part of the text, "
    "or to `minimal` if they enclose fields."
)
BACKSLASH_ESCAPES = (
    "escapes with backslashes, which is not supported. Write the file again with such fields "
    'in quotation marks and each mark in them as "", or convert it to JSON Lines'
)


class Dialect(NamedTuple):
    """How the fields of a line are parted."""

    delimiter: str
    skips_spaces: bool = False  # after each delimiter

    def split(self, line: str) -> list[str]:
        rows = csv.reader([line], delimiter=self.delimiter, skipinitialspace=self.skips_spaces)
        return next(rows, [])


def first_lines(head: bytes) -> list[str]:
    """Returns the first few lines of a file that hold anything but spaces and delimiters."""
    lines = io.StringIO(head.decode("utf-8-sig", "replace"), newline="")
    filled = (line for line in lines if line.strip(f"{_DELIMITERS} \r\n"))
    return list(itertools.islice(filled, _LINES_SEARCHED_FOR_HEADER))


def hinted_delimiter(line: str) -> str | None:
    """Returns the delimiter that a line such as `sep=;` names, or None for any other line."""
    hint = _EXCEL_HINT.fullmatch(line)
    if hint is None:
        return None
    return hint.group(1)


def dialect_of(header: str, usual: str, wanted: tuple[str, ...]) -> Dialect:
    """Chooses the usual delimiter of the file's ending, unless another splits the header better.

    >>> dialect_of("id;text", ",", ("text",)).delimiter
    ';'
    """
    default = Dialect(usual)
    try:
        guess = csv.Sniffer().sniff(header[:_SNIFFED_CHARACTERS].rstrip("\r\n"), _DELIMITERS)
    except csv.Error:
        return default
    sniffed = Dialect(guess.delimiter, bool(guess.skipinitialspace))
    names = default.split(header)
    sniffed_names = sniffed.split(header)
    found = _count_found(names, wanted)
    if _count_found(sniffed_names, wanted) > found:
        return sniffed
    if not found and len(names) == 1 and len(sniffed_names) > 1:
        return sniffed
    return default


@functools.lru_cache(maxsize=256)
def aliases_of(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    """Finds, for each wanted name that a header lacks, the one column that differs only in case.

    >>> aliases_of(("Score", "ID", "Id"), ("score", "id"))
    {'score': 'Score'}
    """
    aliases = {}
    for name in wanted:
        alike = [each for each in names if each.rstrip().casefold() == name.casefold()]
        if name not in names and len(alike) == 1:
            aliases[name] = alike[0]
    return aliases


def _count_found(names: Sequence[str], wanted: tuple[str, ...]) -> int:
    """Counts the wanted columns that a header has."""
    return len(set(wanted).intersection(names)) + len(aliases_of(tuple(names), wanted))


def refuse_title(path: str, names: list[str], lines: list[str], wanted: tuple[str, ...]) -> None:
    """Refuses a file whose first row has no wanted column, if one of the `lines` below it has."""
    if _count_found(names, wanted):
        return
    titles = [name for name in names if name.strip()]
    for line in lines:
        cells = [cell.strip().strip('"') for cell in re.split(f"[{_DELIMITERS}]", line)]
        is_like_title = len(titles) == 1 or len(titles) != len(cells)
        if is_like_title and _count_found(cells, wanted):
            raise DataError(
                f"{path} has a title above its header: it starts with {titles[0][:60]!r}, "
                f"and the header {line.strip()[:60]!r} comes later. "
                "Delete the lines above the header."
            )


class QuotingGuard:
    """Refuses a TSV file whose quotation marks may as well be text as enclose fields.

    Excel and pandas quote the fields of a TSV file, and most other programs do not. Read as
    quoted, a file of the second kind loses its marks, and rows merge from one mark to the next.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._has_enclosing_marks = False
        self._has_bare_marks = False  # A program that quotes would have enclosed their field.

    def check(self, lines: list[str], fields: int, line_number: int) -> None:
        """Checks the lines of one record, in a file whose header has so many `fields`."""
        if not any('"' in line for line in lines):
            return
        rows = [line.split("\t") for line in lines if line.strip()]
        has_doubled_marks = any('""' in line for line in lines)  # Only a program that quotes does.
        splits_correctly_on_tabs = all(len(row) == fields for row in rows)
        if not splits_correctly_on_tabs:
            self._has_enclosing_marks = True
        elif len(lines) == 1:
            marked = [cell for cell in rows[0] if '"' in cell]
            self._has_enclosing_marks |= any(cell.startswith('"') for cell in marked)
            self._has_bare_marks |= any(not cell.startswith('"') for cell in marked)
        elif not has_doubled_marks:
            raise DataError(
                f"{self._path}: the {len(lines)} lines from line {line_number} on may be one "
                f"record with a quoted field, or a record each. {SET_QUOTING}"
            )
        if self._has_enclosing_marks and self._has_bare_marks:
            raise DataError(
                f"{self._path} has quotation marks both around fields and within bare ones, "
                f"by line {line_number}. {SET_QUOTING}"
            )
