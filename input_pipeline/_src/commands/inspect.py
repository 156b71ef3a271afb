"""Shows what a step trained on. It replays from the checkpoint before it, and needs no devices."""

import argparse

import numpy as np
from rich.text import Text

from ..base import ConfigError, escape
from ..config import load_config
from ..stream import HostLoop, NoExchange, SingleHost, SlabLayout, SourceChecks, settle
from ..windows import WindowKey
from ..workers import Resources
from . import terminal
from .checkpoints import find_checkpoints, replay_to
from .row_report import describe_documents

_LONG_REPLAY = 100  # batches, from which it shows its progress
_LONG_TEXT = 400  # characters
_UNLIMITED = 10**9


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser)
    parser.add_argument(
        "--step", type=int, required=True, help="the trainer's step, counted from 0"
    )
    parser.add_argument(
        "--checkpoint",
        help="a run's checkpoint folder, one checkpoint, or a JSON file with a state",
    )
    parser.add_argument(
        "--devices",
        type=terminal.positive_int,
        help="of the run, if no checkpoint gives its batch size",
    )
    parser.add_argument(
        "--rows", type=int, nargs="+", metavar="ROW", help="show only these rows of the batch"
    )
    parser.add_argument("--full", action="store_true", help="do not shorten long texts")


def run(arguments: argparse.Namespace) -> None:
    config = load_config(*arguments.config)
    step = arguments.step
    if step < 0:
        raise ConfigError(f"--step {step} is below 0.")
    if not (arguments.checkpoint or arguments.devices or config.global_batch_size):
        raise ConfigError(
            "The batch size is unknown. Give --checkpoint, --devices or global_batch_size."
        )
    batch = step
    if config.use_tunix_gradient_accumulation:  # Each of its micro batches is one batch.
        batch *= config.gradient_accumulation_steps
    checkpoints = []
    if arguments.checkpoint:
        checkpoints = find_checkpoints(arguments.checkpoint, config)
    data, start, batches_before = replay_to(
        batch, step, config, checkpoints, arguments.devices or 1
    )

    host = SingleHost()
    with Resources(data.settings) as resources:
        start = settle(data, start, host, resources)
        exchange = NoExchange(SlabLayout(data.makers[0].encoder.rules.row_format))
        loop = data.new_loop(start, host, exchange, resources, SourceChecks(host))
        is_long = batch - batches_before > _LONG_REPLAY
        with terminal.progress_bar(is_long and not arguments.json) as bar:
            for number in bar.track(range(batches_before, batch + 1), description="replaying"):
                if loop.next() is None:
                    raise ConfigError(
                        f"The data ends before step {number}, so there is no --step {step}."
                    )
        per_step = data.settings.schedule.batching.per_step
        report = {
            "step": step,
            "skip_step": (loop.totals.position.step - 1) // per_step,
            "replayed_from": batches_before,
            "rows": _describe_last_batch(loop, arguments.rows),
        }
    if arguments.json:
        terminal.print_json(report)
    else:
        _show(report, arguments.full)


def _describe_last_batch(loop: HostLoop, chosen: list[int] | None) -> list[terminal.Report]:
    plan = loop.last_plan
    assert plan
    taken = [
        (WindowKey(*key), row) for key, first, stop in plan.taken() for row in range(first, stop)
    ]
    by_number = dict(zip(plan.destinations.tolist(), taken, strict=True))
    if chosen and not set(chosen) <= set(range(len(taken))):
        raise ConfigError(
            f"--rows {chosen}, but this batch has data in the rows 0 to {len(taken) - 1}."
        )
    rows = []
    for number, (key, row) in sorted(by_number.items()):
        if chosen and number not in chosen:
            continue
        maker = loop.reader.executor.maker_of(key)
        rows.append(
            {
                "row": number,
                "source": maker.spec.name,
                "epoch": key.epoch,
                "documents": describe_documents(maker, loop.reader.window(key), row),
            }
        )
    return rows


def _show(report: terminal.Report, full: bool) -> None:
    terminal.say(
        f"Step {report['step']:,}, replayed from step {report['replayed_from']:,}.", "bold"
    )
    terminal.say(f"skip_steps=[[{report['skip_step']},{report['skip_step']}]] would pass over it.")
    terminal.say("Lines marked + are learnt, and lines marked - carry no loss.")
    for row in report["rows"]:
        terminal.say()
        terminal.say(f"row {row['row']}: {row['source']}, epoch {row['epoch']}", "bold")
        for document in row["documents"]:
            _show_document(document, full)


def _show_document(document: terminal.Report, full: bool) -> None:
    extent = f"{document['tokens']:,} tokens from token {document['first_token']:,}"
    terminal.say(f"  {document['file']}, {document['record']}: {extent}", "cyan")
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
