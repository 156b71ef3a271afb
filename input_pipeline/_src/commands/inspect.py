"""Shows what some steps trained on. It replays from the checkpoint before them, with no devices."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
from rich.text import Text

from ..base import ConfigError, escape, write_atomically
from ..config import Config, DataSettings, load_config
from ..replay import History, ReplayedBatch, columns_of_records, without_batches
from ..stream import Batch, BatchExchange
from ..windows import WindowKey
from . import terminal
from .past_run import add_run, history_of, local_output
from .row_report import describe_documents

_LONG_REPLAY = 100  # batches, from which it shows its progress
_LONG_TEXT = 400  # characters
_UNLIMITED = 10**9


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser)
    parser.add_argument(
        "--step", required=True, help="the trainer's step, counted from 0, or a range as in 100-110"
    )
    add_run(parser)
    parser.add_argument(
        "--rows", type=int, nargs="+", metavar="ROW", help="show only these rows of each batch"
    )
    parser.add_argument(
        "--columns", nargs="+", default=[], metavar="NAME", help="show these of each record, as id"
    )
    parser.add_argument(
        "--output",
        type=local_output,
        metavar="FILE.npz",
        help="write the batches, each column as [steps, rows, ...]",
    )
    parser.add_argument("--full", action="store_true", help="do not shorten long texts")


def run(arguments: argparse.Namespace) -> None:
    config = load_config(*arguments.config)
    steps = _steps_of(arguments.step)
    history = history_of(arguments, config)
    # With --output alone, thousands of rows of text would hide the one line that matters.
    is_shown = not arguments.output or arguments.json or arguments.rows or arguments.columns
    reports: dict[int, terminal.Report] = {}
    batches: dict[int, list[Batch]] = {}  # a step's micro batches
    for batch, first_batch in _replay(history, steps, config, arguments):
        step = batch.number // history.per_step
        batches.setdefault(step, []).append(batch.columns)
        if step not in reports:
            skip_step = (batch.loop.totals.position.step - 1) // history.per_step
            replayed_from = first_batch // history.per_step
            reports[step] = {"step": step, "skip_step": skip_step, "replayed_from": replayed_from}
            reports[step]["rows"] = []
        if is_shown:
            reports[step]["rows"] += _describe_rows(batch, arguments.rows, arguments.columns)
    _check_found(list(reports.values()), steps, arguments)

    if arguments.output:
        _write_batches(arguments.output, batches)
    if arguments.json and "-" in arguments.step:
        terminal.print_json({"steps": list(reports.values())})
    elif arguments.json:
        terminal.print_json(reports[steps.start])
    elif is_shown:
        terminal.say("Lines marked + are learnt, and lines marked - carry no loss.")
        for report in reports.values():
            _show(report, arguments.full)
    if arguments.output and not arguments.json:
        terminal.say(f"Wrote steps {steps[0]} to {steps[-1]} to {arguments.output}.")


def _steps_of(text: str) -> range:
    """Parses a step, or a range with both its ends."""
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ConfigError(f"--step {text} is neither a step from 0 on nor a range such as 100-110.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _replay(
    history: History, steps: range, config: Config, arguments: argparse.Namespace
) -> Iterator[tuple[ReplayedBatch, int]]:
    """Yields the batches of these steps, each with the batch that its replay began at."""

    def with_batches(settings: DataSettings) -> BatchExchange:
        from ..devices import NumpyExchange

        return NumpyExchange(settings, config.add_source_column)

    new_exchange = with_batches if arguments.output else without_batches
    wanted = range(steps.start * history.per_step, steps.stop * history.per_step)
    intervals = [
        each for each in history.intervals if each.has(wanted.start) or each.first_batch in wanted
    ]
    last = intervals[-1]
    if last.later is None and last.earlier and last.earlier.state.overrides.calls:
        terminal.warn("No checkpoint follows, so calls of set_weights since the last are unknown.")
    total = wanted.stop - intervals[0].first_batch
    with terminal.progress_bar(total > _LONG_REPLAY and not arguments.json) as bar:
        replaying = bar.add_task("replaying", total=total)
        for interval in intervals:
            for batch in history.replay(interval, lambda b: b.number >= wanted[-1], new_exchange):
                bar.advance(replaying)
                if batch.number in wanted:
                    yield batch, interval.first_batch


def _describe_rows(
    batch: ReplayedBatch, chosen: Sequence[int] | None, columns: Sequence[str]
) -> list[terminal.Report]:
    """Describes a batch's rows. Those of a step's later micro batches are numbered on."""
    batching = batch.data.settings.schedule.batching
    first_row = batch.number % batching.per_step * batching.rows_at(batch.number)
    taken = [
        (WindowKey(*key), row)
        for key, first, stop in batch.plan.taken()
        for row in range(first, stop)
    ]
    numbers = (first_row + batch.plan.destinations).tolist()
    rows = []
    records = {}  # by window
    for number, (key, row) in sorted(zip(numbers, taken, strict=True)):
        if chosen and number not in chosen:
            continue
        if key not in records:
            records[key] = columns_of_records(batch, key, columns) if columns else {}
        maker = batch.data.maker_at(key.source, key.epoch)
        documents = describe_documents(maker, batch.loop.reader.window(key), row, records[key])
        rows.append(
            {"row": number, "source": maker.spec.name, "epoch": key.epoch, "documents": documents}
        )
    return rows


def _check_found(
    reports: list[terminal.Report], steps: range, arguments: argparse.Namespace
) -> None:
    """Raises if a step, a row or a column that was asked for is not there."""
    if len(reports) < len(steps):
        raise ConfigError(
            f"The data ends before step {steps[len(reports)]}, so there is no --step "
            f"{arguments.step}."
        )
    rows = [row for report in reports for row in report["rows"]]
    missing_rows = set(arguments.rows or ()) - {row["row"] for row in rows}
    if missing_rows:
        raise ConfigError(
            f"--rows has {min(missing_rows)}, but the batch has no such row, or that row is "
            "padding. Rows count from 0."
        )
    documents = [document for row in rows for document in row["documents"]]
    for name in arguments.columns:
        if documents and not any(name in each.get("fields", ()) for each in documents):
            raise ConfigError(f"--columns has {name!r}, but none of these records has that column.")


def _write_batches(path: str, batches: dict[int, list[Batch]]) -> None:
    """Writes each column as `[steps, rows, ...]`. One of objects is written as strings."""
    steps = {
        step: {name: np.concatenate([each[name] for each in own]) for name in own[0]}
        for step, own in batches.items()
    }
    first = next(iter(steps.values()))
    shapes = {name: column.shape for name, column in first.items()}
    for step, columns in steps.items():
        if {name: column.shape for name, column in columns.items()} != shapes:
            raise ConfigError(
                f"The batch changes its shape at step {step}, so one array cannot hold these "
                "steps. Write those before it and the others to two files."
            )
    stacked = {name: np.stack([columns[name] for columns in steps.values()]) for name in shapes}
    for name, column in stacked.items():
        if column.dtype == object:  # Loading it would need a pickle.
            stacked[name] = _as_texts(column)
    try:
        with write_atomically(path) as file:
            np.savez(file, **stacked)  # type: ignore[arg-type]
    except OSError as error:
        raise ConfigError(f"--output cannot write {path}: {error.strerror}.") from None


def _as_texts(column: np.ndarray) -> np.ndarray:
    """Keeps a column of strings as it is, and writes each value of any other as JSON."""
    values = column.ravel().tolist()
    if not all(isinstance(value, str) for value in values):
        values = [json.dumps(terminal.plain(value)) for value in values]
    return np.array(values, str).reshape(column.shape)


def _show(report: terminal.Report, full: bool) -> None:
    terminal.say()
    terminal.say(
        f"Step {report['step']:,}, replayed from step {report['replayed_from']:,}.", "bold"
    )
    terminal.say(
        f"To make a run skip it, set skip_steps=[[{report['skip_step']},{report['skip_step']}]]."
    )
    for row in report["rows"]:
        terminal.say()
        terminal.say(f"row {row['row']}: {row['source']}, epoch {row['epoch']}", "bold")
        for document in row["documents"]:
            _show_document(document, full)


def _show_document(document: terminal.Report, full: bool) -> None:
    extent = f"{document['tokens']:,} tokens from token {document['first_token']:,}"
    terminal.say(f"  {document['file']}, {document['record']}: {extent}", "cyan")
    for name, value in document.get("fields", {}).items():
        terminal.say(f"    {name}: {_shortened(str(value), full)}")
    for span in document["spans"]:
        _show_span(span, full)
    for image in document.get("images", ()):
        terminal.say("    image: {width} x {height} pixels, {bytes:,} bytes".format(**image))
    most_values = _UNLIMITED if full else 24
    for name, values in document.get("columns", {}).items():
        shown = np.array2string(np.array(values), _UNLIMITED, threshold=most_values, edgeitems=8)
        terminal.say(f"    {name}: {' '.join(shown.split())}")
    for name, value in document.get("values", {}).items():
        terminal.say(f"    {name}: {_shortened(repr(value), full)}")


def _shortened(text: str, full: bool) -> str:
    if full or len(text) <= _LONG_TEXT:
        return text
    return f"{text[:300]} ... {text[-95:]}"


def _show_span(span: terminal.Report, full: bool) -> None:
    text = _shortened(span["text"], full)
    if "part" in span:
        text = f"{span['part']}: {text}"
    line = Text(f"    + {escape(text)}")
    if not span["loss"]:
        line = Text(f"    - {escape(text)}", "dim")
    terminal.console().print(line, soft_wrap=True)
