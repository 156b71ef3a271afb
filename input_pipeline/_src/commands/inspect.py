"""Shows what a step trained on. It replays from the nearest checkpoint before it, and needs no devices."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from rich.text import Text

from ..base import ConfigError, HostMetrics, Json, StateError, escape, log, redact
from ..config import USE_TRUNCATION, Config, load_config, resolve, storage_settings
from ..rows import LATE, TOKENS, Rows, late_values
from ..state import State, check_keys, codec
from ..storage import Storage, find_files, join_path
from ..stream import (
    HostLoop,
    ListedSources,
    NoExchange,
    SingleHost,
    SlabLayout,
    SourceChecks,
    open_sources,
    restore,
    settle,
)
from ..tasks import StoredImage
from ..tokenizers import Tokenizer
from ..windows import Window, WindowKey, WindowMaker
from ..workers import Resources
from . import terminal


class _Checkpoint(NamedTuple):
    batches: int  # that the run had been given
    saved: Json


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
    if arguments.step < 0:
        raise ConfigError(f"--step {arguments.step} is below 0.")
    if not (arguments.checkpoint or arguments.devices or config.global_batch_size):
        raise ConfigError(
            "The batch size is unknown. Give --checkpoint, --devices or global_batch_size."
        )
    target = arguments.step * (
        config.gradient_accumulation_steps if config.use_tunix_gradient_accumulation else 1
    )
    storage = Storage(storage_settings(config), HostMetrics())
    found = _find_states(arguments.checkpoint, storage) if arguments.checkpoint else []
    earlier = next((each for each in reversed(found) if each.batches <= target), None)
    # The first checkpoint after the step was saved by the run that took it, so it knows the batch size best.
    later = next((each for each in found if each.batches > target), None)
    listed = _open(config, arguments.devices or 1, later or earlier, earlier or later)
    data, start = _start_of_replay(listed, earlier, later)
    start = _with_later_weights(
        start, listed.decode_state(later.saved) if later else None, arguments.step
    )
    resources = Resources.of(data.settings)
    start = settle(data, start, SingleHost(), resources)
    exchange = NoExchange(SlabLayout(data.makers[0].encoder.rules.row_format))
    loop = data.new_loop(start, SingleHost(), exchange, resources, SourceChecks(SingleHost()))
    begin = earlier.batches if earlier else 0
    with terminal.progress_bar(not arguments.json and target - begin > 100) as bar:
        for number in bar.track(range(begin, target + 1), description="replaying"):
            if loop.next() is None:
                raise ConfigError(
                    f"The data ends before step {number}, so there is no --step {arguments.step}."
                )
    report = {
        "step": arguments.step,
        "skip_step": (loop.totals.position.step - 1) // data.settings.schedule.batching.per_step,
        "replayed_from": begin,
        "rows": _rows(loop, arguments.rows),
    }
    loop.reader.close()
    if arguments.json:
        terminal.print_json(report)
    else:
        _show(report, arguments.full)


def _open(
    config: Config, devices: int, sized_by: _Checkpoint | None, listed_by: _Checkpoint | None
) -> ListedSources:
    """Lists the data, with the batch size of one checkpoint and the files of another."""
    if sized_by is None or listed_by is None:
        return open_sources(resolve(config, True, devices), SingleHost())
    witness = codec.decode(sized_by.saved)
    unsized = config.model_copy(
        update={"global_batch_size": None, "enable_rampup_batch_size": False}
    )
    settings = resolve(unsized, True, devices=1 << 20)
    batching = settings.schedule.batching._replace(rows=witness.batch_rows, ramp=witness.ramp)
    settings = settings._replace(schedule=settings.schedule._replace(batching=batching))
    if plan := settings.sources[0].megatron:
        plan = plan._replace(rows=max(config.steps, 0) * batching.rows * batching.per_step)
        settings = settings._replace(sources=[settings.sources[0]._replace(megatron=plan)])
    data = open_sources(settings, SingleHost(), codec.decode(listed_by.saved))
    check_keys(data.decode_state(sized_by.saved), settings.fixed_keys)
    return data


def _start_of_replay(
    listed: ListedSources, earlier: _Checkpoint | None, later: _Checkpoint | None
) -> tuple[ListedSources, State]:
    if earlier:
        return restore(listed, listed.decode_state(earlier.saved))
    if later:  # This checks the files and the tokenizer, even for a replay from the beginning.
        listed = restore(listed, listed.decode_state(later.saved))[0].as_new()
    return listed, listed.beginning()


def _with_later_weights(start: State, later: State | None, step: int) -> State:
    """The checkpoint after the step knows how the run got there."""
    if later is None:
        if start.overrides.calls:
            log.warning(
                "No checkpoint follows step %d, so calls of set_weights since the last one are unknown.",
                step,
            )
        return start
    for name in start.sources.keys() & later.sources.keys():
        recipe = later.sources[name].recipe
        if (
            recipe.long_records == USE_TRUNCATION
        ):  # What that means for the source is settled when it is restored.
            recipe = recipe._replace(long_records=start.sources[name].recipe.long_records)
        if start.sources[name].recipe != recipe:
            raise ConfigError(
                f"Step {step} had max_target_length={recipe.row_length}, long_records={recipe.long_records} "
                f"and {sum(map(len, recipe.filters))} filters "
                f"for {name!r}, which this config does not give. Use the config of that part of the run."
            )
    if later.overrides.known_from > start.position.step:
        raise StateError(
            f"Step {step} cannot be replayed from batch {start.position.step}: the run's config changed at batch "
            f"{later.overrides.known_from}, or its calls of set_weights until then are forgotten. "
            "Give a nearer checkpoint."
        )
    return dataclasses.replace(start, overrides=later.overrides)


def _given(state: State) -> int:
    return state.position.step - state.position.skipped + state.position.padded


def _find_states(path: str, storage: Storage) -> list[_Checkpoint]:
    """In Orbax's folders (`metadata` is what v0's JsonSave writes), or in a file."""
    patterns = [path] if path.endswith((".json", "/metadata")) else []
    patterns += [
        join_path(path, f"{depth}{name}")
        for depth in ("", "*/", "*/*/")
        for name in (codec.FILE, "metadata")
    ]
    found = []
    for file in (
        file
        for pattern in patterns
        for file in find_files(storage, pattern)
        if "orbax-checkpoint-tmp" not in file
    ):
        data = storage.read_if_there(file) or b""
        if f'"{codec.FORMAT}"'.encode() in data:
            try:
                saved = json.loads(data)
                found.append(_Checkpoint(_given(codec.decode(saved)), saved))
            except ValueError as error:
                raise StateError(f"{file}: {error}") from None
    if not found:
        raise StateError(
            f"--checkpoint {path} is missing or holds no state. Give the folder with the step numbers."
        )
    return sorted(found, key=lambda each: each.batches)


def _rows(loop: HostLoop, chosen: list[int] | None) -> list[terminal.Report]:
    assert loop.last_plan
    taken = [
        (WindowKey(*key), row)
        for key, first, stop in loop.last_plan.taken()
        for row in range(first, stop)
    ]
    if chosen and not set(chosen) <= set(range(len(taken))):
        raise ConfigError(
            f"--rows {chosen}, but this batch has data in the rows 0 to {len(taken) - 1}."
        )
    rows = []
    for number, (key, row) in sorted(zip(loop.last_plan.destinations.tolist(), taken, strict=True)):
        if not chosen or number in chosen:
            maker = loop.reader.executor.maker_of(key)
            documents = list(_documents(maker, loop.reader.window(key), row))
            rows.append(
                {
                    "row": number,
                    "source": maker.spec.name,
                    "epoch": key.epoch,
                    "documents": documents,
                }
            )
    return rows


def _documents(maker: WindowMaker, window: Window, row: int) -> Iterator[terminal.Report]:
    rows, inputs, at = window.rows, maker.task.inputs, 0
    tokenizer = (
        inputs.tokenizer.reference if inputs.settings.tokenizer.path or inputs.tokenizes else None
    )
    row_format, fields = maker.task.rows, {}
    for field in (field for field in row_format.fields if not field.late):
        words = rows.fields[field.name][row].astype(np.int32)
        fields[field.name] = row_format.read(
            field, np.pad(words, (0, row_format.words_of(field) - len(words)))[None]
        )
    # A user's `columns` may need JAX, which would take the devices.
    batch = row_format.derived(fields) if inputs.spec.has_user_task else row_format.columns(fields)
    real, learnt = row_format.real_and_learnt(fields, batch)
    extra = [field for field in row_format.fields[2:] if field.name in batch]
    parts = {
        place: name
        for name, part in row_format.parts.items()
        for place in range(part.start, part.stop)
    }
    images = [
        {"width": each.size[0], "height": each.size[1], "bytes": len(each.data)}
        for each in _images(rows, row)
    ]
    for document, start, stop in rows.pieces[slice(*rows.first_pieces[row : row + 2])].tolist():
        (file, number), kept = (
            window.origins[document, :2].tolist(),
            at + np.flatnonzero(real[at : at + stop - start]),
        )
        at += stop - start
        spans = []
        for (loss, part), group in itertools.groupby(
            kept.tolist(), key=lambda place: (learnt[place], parts.get(place))
        ):
            ids = fields[TOKENS][0, list(group)].tolist()
            text = _text(tokenizer, ids) if tokenizer else " ".join(map(str, ids))
            spans.append(
                {"loss": bool(loss), "ids": ids, "text": text} | ({"part": part} if part else {})
            )
        origin = {
            "file": redact(maker.files.listing.files[file].path),
            "record": maker.files.open(file).where(number),
        }
        columns = {
            each.name: fields[each.name][0, kept if each.per == "token" else ...].tolist()
            for each in extra
        }
        more = {key: value for key, value in (("columns", columns), ("images", images)) if value}
        yield origin | {"first_token": start, "tokens": len(kept), "spans": spans} | more


def _images(rows: Rows, row: int) -> list[StoredImage]:
    stored = late_values(rows.fields[LATE][row]).values() if LATE in rows.fields else ()
    found = (
        each for value in stored for each in (value if type(value) in (list, tuple) else [value])
    )
    return [each for each in found if isinstance(each, StoredImage)]


def _text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Also shows the ids that decode to nothing, and those that the tokenizer does not have."""

    def name(id: int) -> str:
        if id >= tokenizer.size:
            return f"<unknown id {id}>"
        if id not in (tokenizer.bos, tokenizer.eos) or tokenizer.decode([id]):
            return ""
        return "<bos>" if id == tokenizer.bos else "<eos>"

    groups = ((label, list(group)) for label, group in itertools.groupby(ids, key=name))
    return "".join(label * len(group) or tokenizer.decode(group) for label, group in groups)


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
            extent = f"{document['tokens']:,} tokens from token {document['first_token']:,}"
            terminal.say(f"  {document['file']}, {document['record']}: {extent}", "cyan")
            for span in document["spans"]:
                text = span["text"]
                text = text if full or len(text) <= 400 else f"{text[:300]} ... {text[-95:]}"
                mark = ("+" if span["loss"] else "-") + (
                    f" {span['part']}:" if "part" in span else ""
                )
                line = Text(f"    {mark} {escape(text)}", "" if span["loss"] else "dim")
                terminal.console().print(line, soft_wrap=True)
            for image in document.get("images", ()):
                terminal.say(
                    "    image: {width} x {height} pixels, {bytes:,} bytes".format(**image)
                )
            for name, values in document.get("columns", {}).items():
                shown = np.array2string(
                    np.array(values), 10**9, threshold=10**9 if full else 24, edgeitems=8
                )
                terminal.say(f"    {name}: {' '.join(shown.split())}")
