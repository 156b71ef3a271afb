"""Shows what a step trained on. It replays from the nearest checkpoint before it, and needs no devices."""

import argparse
import dataclasses
import itertools
import json
from typing import Any

import numpy as np
from rich.text import Text

from input_pipeline import marks
from input_pipeline.batch_sizes import Batching
from input_pipeline.cli import terminal
from input_pipeline.config.loading import load_config
from input_pipeline.errors import ConfigError, StateError, escape
from input_pipeline.feed.feed import Feed
from input_pipeline.feed.links import Alone
from input_pipeline.feed.pipeline import Pipeline, open_pipeline, storage_for
from input_pipeline.meter import Meter
from input_pipeline.rows.recipe import prompt_length, row_width
from input_pipeline.rows.tokenizers import Tokenizer
from input_pipeline.schedule import codec
from input_pipeline.schedule.state import State
from input_pipeline.sources.finding import find
from input_pipeline.sources.storage import Storage, join


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser)
    parser.add_argument("--step", type=int, required=True, help="the trainer's step, counted from 0")
    parser.add_argument("--checkpoint", help="a run's checkpoint folder, one checkpoint, or a JSON file with a state")
    parser.add_argument(
        "--devices", type=terminal.positive_int, help="of the run, if no checkpoint gives its batch size"
    )
    parser.add_argument("--rows", type=int, nargs="+", metavar="ROW", help="show only these rows of the batch")
    parser.add_argument("--full", action="store_true", help="do not shorten long texts")


def run(arguments: argparse.Namespace) -> None:
    config = load_config(*arguments.config)
    if arguments.step < 0:
        raise ConfigError(f"--step {arguments.step} is below 0.")
    if not (arguments.checkpoint or arguments.devices or config.global_batch_size):
        raise ConfigError("The batch size is unknown. Give --checkpoint, --devices or global_batch_size.")
    target = arguments.step * (config.gradient_accumulation_steps if config.use_tunix_gradient_accumulation else 1)
    found = _find_states(arguments.checkpoint, storage_for(config, Meter())) if arguments.checkpoint else []
    state = next((state for state in reversed(found) if _given(state) <= target), None)
    # The first checkpoint after the step was saved by the run that took it, so it knows the batch size best.
    witness = next((state for state in found if _given(state) > target), state)
    sized = (
        config.model_copy(update={"global_batch_size": None, "enable_rampup_batch_size": False}) if witness else config
    )
    pipeline = open_pipeline(sized, True, 1 << 20 if witness else arguments.devices or 1, Alone(), witness)
    if witness:
        witness.check_settings(pipeline.settings)
        batching = Batching(witness.batch_rows, witness.batch_rows, pipeline.rules.batching.per_step, witness.ramp)
        pipeline.rules = dataclasses.replace(pipeline.rules, batching=batching)
        pipeline.restore(witness)  # checks the files and the tokenizer even if the replay starts from the beginning
    feed = pipeline.feed(pipeline.restore(state) if state else pipeline.beginning(), Alone(row_width(config)))
    begin = _given(state) if state else 0
    with terminal.progress_bar(not arguments.json and target - begin > 100) as bar:
        for number in bar.track(range(begin, target + 1), description="replaying"):
            if feed.next() is None:
                raise ConfigError(f"The data ends before step {number}, so there is no --step {arguments.step}.")
    report = {
        "step": arguments.step,
        "skip_step": (feed.progress.position.step - 1) // pipeline.rules.batching.per_step,
        "replayed_from": begin,
        "rows": _rows(pipeline, feed, arguments.rows),
    }
    feed.close()
    if arguments.json:
        terminal.print_json(report)
    else:
        _show(report, arguments.full)


def _given(state: State) -> int:
    return state.position.step - state.position.skipped + state.position.padded


def _find_states(path: str, storage: Storage) -> list[State]:
    """In Orbax's folders (`metadata` is what v0's JsonSave writes), or in a file."""
    patterns = [path] if path.endswith((".json", "/metadata")) else []
    patterns += [join(path, f"{depth}{name}") for depth in ("", "*/", "*/*/") for name in (codec.FILE, "metadata")]
    found = []
    for file in (file for pattern in patterns for file in find(storage, pattern) if "orbax-checkpoint-tmp" not in file):
        data = storage.read_if_there(file) or b""
        if f'"{codec.FORMAT}"'.encode() in data:
            try:
                found.append(codec.decode(json.loads(data)))
            except ValueError as error:
                raise StateError(f"{file}: {error}") from None
    if not found:
        raise StateError(f"--checkpoint {path} is missing or holds no state. Give the folder with the step numbers.")
    return sorted(found, key=_given)


def _rows(pipeline: Pipeline, feed: Feed, chosen: list[int] | None) -> list[dict[str, Any]]:
    assert feed.last_step and feed.windows
    taken = [(key, first + i) for key, first, count in feed.last_step.takes for i in range(count)]
    if chosen and not set(chosen) <= set(range(len(taken))):
        raise ConfigError(f"--rows {chosen}, but this batch has data in the rows 0 to {len(taken) - 1}.")
    rows = []
    for place, (key, row) in sorted(zip(feed.last_step.places.tolist(), taken, strict=True)):
        if chosen and place not in chosen:
            continue
        window, source = feed.windows[key], pipeline.makers[key[0]].source
        span = slice(*window.rows.offsets[row : row + 2])
        tokens, marked = window.rows.tokens[span], window.rows.marks[span]
        if pipeline.config.use_dpo:
            real, learnt = marked > 0, np.arange(len(tokens)) >= prompt_length(pipeline.config)
        else:
            real, learnt = np.ones(len(tokens), bool), np.append(False, marked[:-1] & marks.LOSS > 0)
        documents, at = [], 0
        for document, start, stop in window.rows.pieces[slice(*window.rows.first_pieces[row : row + 2])].tolist():
            (file, number), kept = window.origins[document].tolist(), at + np.flatnonzero(real[at : at + stop - start])
            at += stop - start
            documents.append(
                {
                    "file": source.files[file].path,
                    "record": source.reader(file).where(number),
                    "first_token": start,
                    "tokens": len(kept),
                    "spans": _spans(pipeline, tokens[kept].tolist(), learnt[kept].tolist()),
                }
            )
        rows.append({"row": place, "source": pipeline.specs[key[0]].name, "epoch": key[1], "documents": documents})
    return rows


def _spans(pipeline: Pipeline, ids: list[int], learnt: list[bool]) -> list[dict[str, Any]]:
    tokenizer = (
        pipeline.recipe.reference if pipeline.config.tokenizer_path or pipeline.identities[0].tokenizer else None
    )
    spans = []
    for loss, group in itertools.groupby(zip(ids, learnt, strict=True), key=lambda pair: pair[1]):
        part = [id for id, _ in group]
        spans.append(
            {"loss": loss, "ids": part, "text": _text(tokenizer, part) if tokenizer else " ".join(map(str, part))}
        )
    return spans


def _text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Also shows the ids that decode to nothing, and those that the tokenizer does not have."""

    def name(id: int) -> str:
        if id >= tokenizer.size:
            return f"<unknown id {id}>"
        return (
            ""
            if id not in (tokenizer.bos, tokenizer.eos) or tokenizer.decode([id])
            else "<bos>"
            if id == tokenizer.bos
            else "<eos>"
        )

    groups = ((label, list(group)) for label, group in itertools.groupby(ids, key=name))
    return "".join(label * len(group) or tokenizer.decode(group) for label, group in groups)


def _show(report: dict[str, Any], full: bool) -> None:
    terminal.say(f"Step {report['step']:,}, replayed from step {report['replayed_from']:,}.", "bold")
    terminal.say(f"skip_steps=[[{report['skip_step']},{report['skip_step']}]] would pass over it.")
    terminal.say("Lines marked + are learnt, and lines marked - carry no loss.")
    for row in report["rows"]:
        terminal.say()
        terminal.say(f"row {row['row']}: {row['source']}, epoch {row['epoch']}", "bold")
        for document in row["documents"]:
            extent = f"{document['tokens']:,} tokens from token {document['first_token']:,}"
            terminal.say(f"  {document['file']}, {document['record']}: {extent}", "cyan")
            for span in document["spans"]:
                text = (
                    span["text"]
                    if full or len(span["text"]) <= 400
                    else f"{span['text'][:300]} ... {span['text'][-95:]}"
                )
                line = Text(f"    {'+' if span['loss'] else '-'} {escape(text)}", "" if span["loss"] else "dim")
                terminal.console().print(line, soft_wrap=True)
