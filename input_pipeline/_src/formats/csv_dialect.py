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


class Dialect(NamedTuple):
    delimiter: str
    skips_spaces: bool = False  # after each delimiter

    def split(self, line: str) -> list[str]:
        return next(
            csv.reader([line], delimiter=self.delimiter, skipinitialspace=self.skips_spaces), []
        )


def first_lines(head: bytes) -> list[str]:
    """The first few lines of a file that hold anything but spaces and delimiters."""
    lines = io.StringIO(head.decode("utf-8-sig", "replace"), newline="")
    filled = (line for line in lines if line.strip(f"{_DELIMITERS} \r\n"))
    return list(itertools.islice(filled, _LINES_SEARCHED_FOR_HEADER))


def hinted_delimiter(line: str) -> str | None:
    hint = _EXCEL_HINT.fullmatch(line)
    return hint.group(1) if hint else None


def dialect_of(header: str, usual: str, wanted: tuple[str, ...]) -> Dialect:
    """The usual delimiter of the file's ending, unless another one splits the header better.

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
    """For each wanted name that a header lacks, the one column that differs from it only in case.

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
                f"{path} has a title above its header: it starts with {titles[0][:60]!r}, and the header "
                f"{line.strip()[:60]!r} comes later. Delete the lines above the header."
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
        """`lines` were read as one record, of a file whose header has so many `fields`."""
        if not any('"' in line for line in lines):
            return
        rows = [line.split("\t") for line in lines if line.strip()]
        is_sound_unquoted = all(len(row) == fields for row in rows)
        if not is_sound_unquoted:
            self._has_enclosing_marks = True
        elif len(lines) == 1:
            marked = [cell for cell in rows[0] if '"' in cell]
            self._has_enclosing_marks |= any(cell.startswith('"') for cell in marked)
            self._has_bare_marks |= any(not cell.startswith('"') for cell in marked)
        elif not any(
            '""' in line for line in lines
        ):  # Only a program that quotes doubles its marks.
            raise DataError(
                f"{self._path}: the {len(lines)} lines from line {line_number} on may be one record with a quoted "
                f"field, or a record each. {SET_QUOTING}"
            )
        if self._has_enclosing_marks and self._has_bare_marks:
            raise DataError(
                f"{self._path} has quotation marks both around fields and within bare ones, by line {line_number}. "
                f"{SET_QUOTING}"
            )
