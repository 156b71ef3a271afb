"""Arguments and output that the commands share. Nothing that is printed is taken for markup."""

import argparse
import json
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ..base import Json, escape

Report = dict[str, Json]
"""What a command prints, as tables or with --json."""


def positive_int(text: str) -> int:
    """Parses an option that must be a whole number above 0."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positive_float(text: str) -> float:
    """Parses an option that must be a finite number above 0."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def add_config(parser: argparse.ArgumentParser, with_json: bool = True) -> None:
    """Adds the arguments that make a config, and perhaps --json."""
    parser.add_argument(
        "config", nargs="*", metavar="[file.yml] key=value", help="see the manual's page of keys"
    )
    if with_json:
        parser.add_argument(
            "--json", action="store_true", help="print one JSON object, for scripts"
        )


def console(stderr: bool = False) -> Console:
    """Makes a console that prints text as it is."""
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def say(text: str = "", style: str = "") -> None:
    """Prints a line, with its control characters escaped."""
    console().print(escape(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    """Prints a line on standard error, so that it is no part of a result."""
    console(stderr=True).print(escape(text), style="yellow", soft_wrap=True)


def plain(value: object) -> Json:
    """Returns a record's value as JSON can hold it. Any other, such as a date, becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return str(value)


def print_json(value: Json) -> None:
    print(json.dumps(value, indent=2))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. Under a header, all columns but the first are set to the right."""
    has_header = any(header)
    table = Table(
        title=title or None, title_justify="left", box=box.SIMPLE_HEAD, show_header=has_header
    )
    for index, name in enumerate(header):
        is_figure = has_header and index > 0
        table.add_column(name, justify="right" if is_figure else "left", overflow="fold")
    for row in rows:
        table.add_row(*(escape(_cell_text(cell)) for cell in row))
    console().print(table)


def _cell_text(cell: object) -> str:
    if type(cell) is int:
        return f"{cell:,}"
    if type(cell) is float:
        return f"{cell:.2f}"
    return f"{cell}"


def progress_bar(shown: bool = True) -> Progress:
    """Makes a progress bar on standard error."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return Progress(*columns, console=console(stderr=True), disable=not shown, refresh_per_second=2)


def short(number: float) -> str:
    """Writes a number with three digits and a suffix, or in full if that would round up to 1000.

    >>> short(12_345_678)
    '12.3M'
    """
    suffixes = ("", "k", "M", "G", "T")
    thousands = min(int(math.log10(max(number, 1))) // 3, len(suffixes) - 1)
    unit = 1000**thousands
    if number < 999 * unit:
        return f"{number / unit:.3g}{suffixes[thousands]}"
    return f"{number:,.0f}"
