"""Finds the iterator states in a run's checkpoints, and prepares a replay from one of them."""

import dataclasses
import json
from typing import NamedTuple

from ..base import ConfigError, HostMetrics, Json, StateError, log
from ..config import USE_TRUNCATION, Config, resolve, storage_settings
from ..state import State, check_keys, codec
from ..storage import Storage, find_files, join_path
from ..stream import ListedSources, SingleHost, open_sources, restore

_STATE_FILES = (codec.FILE, "metadata")  # The second is what Orbax's JsonSave writes.
_MANY_DEVICES = 1 << 20  # enough that any per_device_batch_size gives a whole number of rows


class Checkpoint(NamedTuple):
    batches: int  # that the run had been given
    saved: Json


class Replay(NamedTuple):
    """Where to start in order to reach a batch."""

    data: ListedSources
    start: State
    batches_before: int


def find_checkpoints(path: str, config: Config) -> list[Checkpoint]:
    """Returns the states in Orbax's folders or in a file, the earliest first."""
    storage = Storage(storage_settings(config), HostMetrics())
    patterns = [
        join_path(path, depth + name) for depth in ("", "*/", "*/*/") for name in _STATE_FILES
    ]
    if path.endswith((".json", "/metadata")):
        patterns.insert(0, path)
    files = [file for pattern in patterns for file in find_files(storage, pattern)]
    found = []
    for file in files:
        if "orbax-checkpoint-tmp" in file:
            continue
        content = storage.read_if_there(file) or b""
        if f'"{codec.FORMAT}"'.encode() in content:
            found.append(_read_checkpoint(file, content))
    if not found:
        raise StateError(
            f"--checkpoint {path} is missing or holds no state. Give the folder with the step "
            "numbers."
        )
    return sorted(found, key=lambda each: each.batches)


def replay_to(
    batch: int, step: int, config: Config, checkpoints: list[Checkpoint], devices: int
) -> Replay:
    """Starts from the last checkpoint before a batch, or from the beginning.

    The first checkpoint after the batch was saved by the run that took it. So that one knows the
    batch size best, and the calls of `set_weights`. `step` names the batch in messages.
    """
    earlier = next((each for each in reversed(checkpoints) if each.batches <= batch), None)
    later = next((each for each in checkpoints if each.batches > batch), None)
    listed = _open(config, devices, sized_by=later or earlier, listed_by=earlier or later)
    if earlier:
        data, start = restore(listed, listed.decode_state(earlier.saved))
        replay = Replay(data, start, earlier.batches)
    elif later:
        # This checks the files and the tokenizer, although the replay is from the beginning.
        restored, _ = restore(listed, listed.decode_state(later.saved))
        data = restored.as_new()
        replay = Replay(data, data.beginning(), batches_before=0)
    else:
        replay = Replay(listed, listed.beginning(), batches_before=0)

    if later:
        start = _with_later_weights(replay.start, listed.decode_state(later.saved), step)
        return replay._replace(start=start)
    if replay.start.overrides.calls:
        log.warning(
            "No checkpoint follows step %d, so calls of set_weights since the last one are "
            "unknown.",
            step,
        )
    return replay


def _read_checkpoint(file: str, content: bytes) -> Checkpoint:
    try:
        saved = json.loads(content)
        position = codec.decode(saved).position
    except ValueError as error:
        raise StateError(f"{file}: {error}") from None
    return Checkpoint(position.step - position.skipped + position.padded, saved)


def _open(
    config: Config, devices: int, sized_by: Checkpoint | None, listed_by: Checkpoint | None
) -> ListedSources:
    """Lists the data, with the batch size of one checkpoint and the files of another."""
    if sized_by is None or listed_by is None:
        return open_sources(resolve(config, True, devices), SingleHost())
    unsized = config.model_copy(
        update={"global_batch_size": None, "enable_rampup_batch_size": False}
    )
    settings = resolve(unsized, True, devices=_MANY_DEVICES)
    sized = codec.decode(sized_by.saved)
    batching = settings.schedule.batching._replace(rows=sized.batch_rows, ramp=sized.ramp)
    settings = settings._replace(schedule=settings.schedule._replace(batching=batching))
    data = open_sources(settings, SingleHost(), codec.decode(listed_by.saved))
    check_keys(data.decode_state(sized_by.saved), settings.fixed_keys)
    return data


def _with_later_weights(start: State, later: State, step: int) -> State:
    """Takes the calls of `set_weights` from a later state, if the config fits that one."""
    for name in start.sources.keys() & later.sources.keys():
        present = start.sources[name].recipe
        recipe = later.sources[name].recipe
        if recipe.long_records == USE_TRUNCATION:  # Its meaning is settled only by a restore.
            recipe = recipe._replace(long_records=present.long_records)
        if recipe != present:
            raise ConfigError(
                f"Step {step} had max_target_length={recipe.row_length}, "
                f"long_records={recipe.long_records} and {sum(map(len, recipe.filters))} filters "
                f"for {name!r}, which this config does not give. Use the config of that part of "
                "the run."
            )
    if later.overrides.known_from > start.position.step:
        raise StateError(
            f"Step {step} cannot be replayed from batch {start.position.step}: the run's config "
            f"changed at batch {later.overrides.known_from}, or its calls of set_weights until "
            "then are forgotten. Give a nearer checkpoint."
        )
    return dataclasses.replace(start, overrides=later.overrides)
