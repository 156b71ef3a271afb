"""Arguments and output that the commands share. Nothing that is printed is ever taken for markup."""

import argparse
import json
import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ..base import Json, escape

Report = dict[str, Json]
"""What a command prints, as tables or with --json."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def add_config(parser: argparse.ArgumentParser, with_json: bool = True) -> None:
    parser.add_argument(
        "config", nargs="*", metavar="[file.yml] key=value", help="see the manual's page of keys"
    )
    if with_json:
        parser.add_argument(
            "--json", action="store_true", help="print one JSON object, for scripts"
        )


def console(stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def say(text: str = "", style: str = "") -> None:
    console().print(escape(text), style=style, soft_wrap=True)


def print_json(value: Json) -> None:
    print(json.dumps(value, indent=2))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(
        title=title or None, title_justify="left", box=box.SIMPLE_HEAD, show_header=any(header)
    )
    for i, name in enumerate(header):
        table.add_column(name, justify="right" if i and any(header) else "left", overflow="fold")
    for row in rows:
        table.add_row(
            *(escape(format(cell, {int: ",", float: ".2f"}.get(type(cell), ""))) for cell in row)
        )
    console().print(table)


def progress_bar(shown: bool = True) -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return Progress(*columns, console=console(stderr=True), disable=not shown, refresh_per_second=2)


def short(number: float) -> str:
    """
    >>> short(12_345_678)
    '12.3M'
    """
    power = min(4, int(math.log10(max(number, 1))) // 3)
    return (
        f"{number / 1000**power:.3g}{' kMGT'[power].strip()}"
        if number < 999 * 1000**power
        else f"{number:,.0f}"
    )
