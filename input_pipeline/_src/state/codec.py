"""The saved form of a state. Every key of the format is spelt out here and nowhere else.

A state's shape never changes from step to step, as Grain and Orbax expect. Lists of varying length
are therefore written as one string.
"""

import base64
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

from ..base import Json, StateError, order
from ..config import LengthLimits, parse_filters
from ..schedule import Cursors, Position, SourceProgress, WeightCall, WeightOverrides
from ..sources import LayoutSizes, SourceIdentity
from ..windows import (
    Cursor,
    Place,
    Reading,
    Recipe,
    Remainders,
    TokenRange,
    Undelivered,
    WindowRange,
)
from .migrations import Present, migrate
from .state import Change, Delivered, SavedSource, State

FORMAT = "input_pipeline"
VERSION = 3
STREAM_REVISION = 2
"""It rises with each release that corrects any rows."""
FILE = "input_pipeline.json"
_NOTHING_PRESENT = Present()


# Each table goes from a saved key to the field that holds it. A renamed field keeps its key.
_POSITION = {
    "step": "step",
    "pass_step": "pass_step",
    "skipped": "skipped",
    "padded": "padded",
    "capacity": "capacity",
    "dropped": "dropped",
}
_LAYOUT_SIZES = {
    "block_tokens": "block_tokens",
    "window_blocks": "window_blocks",
    "window_rows": "window_rows",
    "window_tokens": "window_tokens",
    "slices": "slices",
    "slice_bytes": "slice_bytes",
    "strata": "strata",
    "chapter_windows": "buffer_windows",
    "stream_lanes": "sequential_streams",
    "open_runs": "open_bundles",
    "first_window_divisor": "first_window_divisor",
    "least_buffer_windows": "least_buffer_windows",
}
_IDENTITY = {
    "files": "files",
    "sample": "sample",
    "checksums": "checksums",
    "file_count": "file_count",
    "bytes": "bytes",
    "reading": "reading",
    "tokenizer": "tokenizer",
    "revision": "revision",
    "access": "access",
    "weight": "weight",
    "exact_share": "exact_share",
    "exclusions": "excluded",
}
_PROGRESS = {
    "start": "start",
    "epoch": "epoch",
    "drained": "drained",
    "taken": "taken",
    "seen_rows": "seen_rows",
    "seen_span": "seen_span",
    "last_rows": "last_rows",
    "bad_now": "bad_now",
    "bad_most": "bad_most",
    "bad": "bad",
    "empty": "empty",
    "filtered": "filtered",
    "without_loss": "without_loss",
    "done": "done",
    "dropped": "dropped",
    "dropped_tokens": "dropped_tokens",
    "repeated": "repeated",
    "seen_extra_rows": "seen_extra_rows",
    "salt": "source_seed",
    "credit": "carry",
    "scale": "join_factor",
    "next_run": "next_bundle",
}
_DELIVERED = {
    "rows": "rows",
    "tokens": "tokens",
    "documents": "documents",
    "truncated_documents": "truncated_documents",
    "truncated": "truncated_tokens",
    "excluded": "excluded_documents",
}


def encode(state: State) -> dict[str, Json]:
    """Writes a state as plain JSON values, with its format's version and a checksum."""
    content = {
        **_write(_POSITION, state.position),
        "stream_revision": STREAM_REVISION,
        "settings": state.fixed_keys,
        "geometry": _write(_LAYOUT_SIZES, state.layout_sizes),
        "batch": {"rows": state.batch_rows, "ramp": _write_ramp(state.ramp)},
        "schedule": state.schedule_keys,
        "tokenizer_revision": state.tokenizer_revision,
        "weights": _write_overrides(state.overrides),
        "sources": {name: _encode_source(source) for name, source in state.sources.items()},
    }
    return _seal(content)


def decode(saved: object, present: Present = _NOTHING_PRESENT) -> State:
    """Reads a state of any released format.

    It refuses what is not ours, damaged, newer than this release, or of synthetic data.
    """
    content = _unseal(saved)
    if "sources" not in content:
        raise StateError(
            "This state is of dataset_type=synthetic, and has no place in real data. "
            "Start the data anew."
        )
    migrate(content, present)
    sources = {name: _decode_source(entry) for name, entry in content["sources"].items()}
    if content["stream_revision"] < STREAM_REVISION:
        sources = {name: _of_an_older_revision(source) for name, source in sources.items()}
    return State(
        position=Position(sources=(), **_read(_POSITION, content)),
        fixed_keys=content["settings"],
        layout_sizes=LayoutSizes(**_read(_LAYOUT_SIZES, content["geometry"])),
        batch_rows=content["batch"]["rows"],
        ramp=_read_ramp(content["batch"]["ramp"]),
        tokenizer_revision=content["tokenizer_revision"],
        schedule_keys=content["schedule"],
        sources=sources,
        overrides=_read_overrides(content["weights"]),
    )


def _of_an_older_revision(source: SavedSource) -> SavedSource:
    """Notes that any window which it has entered may have had its rows corrected since."""

    def entered(cursors: Iterable[Cursor]) -> frozenset[Place]:
        return frozenset((bundle, window) for bundle, window, _, checksum in cursors if checksum)

    older_windows = entered(source.progress.cursors.tolist())
    progress = dataclasses.replace(source.progress, older_windows=older_windows)
    changes = [change._replace(older_windows=entered(change.cursors)) for change in source.changes]
    return source._replace(progress=progress, changes=changes)


def encode_synthetic(batches: int, rows: int) -> dict[str, Json]:
    """Writes the state of synthetic data: how many batches and rows it has given."""
    return _seal({"step": batches, "slots": rows})


def decode_synthetic(saved: object) -> tuple[int, int]:
    """Returns the arguments of `encode_synthetic`."""
    content = _unseal(saved)
    if "sources" in content:
        raise StateError(
            "This state is of real data, but dataset_type=synthetic. Restore the data keys."
        )
    return content["step"], content["slots"]


# The parts of a state, each with its writer and its reader.


def _encode_source(source: SavedSource) -> dict[str, Json]:
    progress = source.progress
    return {
        **_write(_IDENTITY, source.identity),
        **{key: int(value) for key, value in _write(_PROGRESS, progress).items()},
        **_write(_DELIVERED, source.delivered),
        "cursors": _write_cursors(progress.cursors.tolist()),
        "older_windows": _compact(sorted(progress.older_windows)),
        "remainders": _compact(_write_remainders(progress.remainders)),
        "recipe": _compact(_write_recipe(source.recipe)),
        "layout_length": source.layout_length,
        "changes": _compact([_write_change(change) for change in source.changes]),
        "default_long_records": source.default_long_records,
    }


def _decode_source(entry: dict[str, Json]) -> SavedSource:
    progress = SourceProgress(
        cursors=Cursors.of(_read_cursors(entry["cursors"])),
        older_windows=_read_places(json.loads(entry["older_windows"])),
        remainders=_read_remainders(json.loads(entry["remainders"])),
        **_read(_PROGRESS, entry),
    )
    return SavedSource(
        identity=SourceIdentity(**_read(_IDENTITY, entry)),
        progress=progress,
        recipe=_read_recipe(json.loads(entry["recipe"])),
        layout_length=entry["layout_length"],
        delivered=Delivered(**_read(_DELIVERED, entry)),
        changes=[_read_change(change) for change in json.loads(entry["changes"])],
        default_long_records=entry["default_long_records"],
    )


def _write_ramp(ramp: Iterable[tuple[int, int]]) -> str:
    """Writes each stage of a growing batch as its end and its rows, as in "100:8 200:16"."""
    return " ".join(f"{end}:{rows}" for end, rows in ramp)


def _read_ramp(text: str) -> tuple[tuple[int, int], ...]:
    stages = [stage.split(":") for stage in text.split()]
    return tuple((int(end), int(rows)) for end, rows in stages)


def _write_overrides(overrides: WeightOverrides) -> Json:
    calls = [[call.first_batch, call.weights] for call in overrides.calls]
    return {"calls": _compact(calls), "known_from": overrides.known_from}


def _read_overrides(entry: Json) -> WeightOverrides:
    calls = [
        WeightCall(first_batch=first_batch, weights=weights)
        for first_batch, weights in json.loads(entry["calls"])
    ]
    return WeightOverrides(calls=tuple(calls), known_from=entry["known_from"])


def _write_recipe(recipe: Recipe) -> Json:
    filters = []
    for group in recipe.filters:
        filters.append([[each.column, each.operator, each.value] for each in group])
    entry = [recipe.row_length, recipe.prompt_length, filters, recipe.long_records]
    if recipe.lengths.keys:
        entry += recipe.lengths
    return entry


def _read_recipe(entry: Json) -> Recipe:
    row_length, prompt_length, filters, long_records, *limits = entry
    return Recipe(
        row_length=row_length,
        prompt_length=prompt_length,
        filters=parse_filters(filters, "the state's filters"),
        long_records=long_records,
        lengths=LengthLimits(*limits),
    )


def _write_change(change: Change) -> Json:
    return {
        "recipe": _write_recipe(change.recipe),
        "scale": change.join_factor,
        "cursors": _write_cursors(change.cursors),
        "older_windows": sorted(change.older_windows),
        "keeps_joins": change.keeps_joins,
    }


def _read_change(entry: Json) -> Change:
    return Change(
        recipe=_read_recipe(entry["recipe"]),
        join_factor=entry["scale"],
        cursors=_read_cursors(entry["cursors"]),
        older_windows=_read_places(entry["older_windows"]),
        keeps_joins=entry["keeps_joins"],
    )


def _read_places(places: Json) -> frozenset[Place]:
    return frozenset((bundle, window) for bundle, window in places)


def _write_remainders(remainders: Remainders | None) -> Json:
    if remainders is None:
        return None
    return {
        "readings": remainders.readings,
        "scale": remainders.join_factor,
        "bundle_windows": remainders.bundle_windows,
        "undelivered": write_undelivered(remainders.undelivered),
    }


def _read_remainders(entry: Json) -> Remainders | None:
    if entry is None:
        return None
    readings = [
        Reading([WindowRange(*each) for each in first], [WindowRange(*each) for each in second])
        for first, second in entry["readings"]
    ]
    return Remainders(
        readings=readings,
        join_factor=entry["scale"],
        bundle_windows=entry["bundle_windows"],
        undelivered=read_undelivered(entry["undelivered"]),
    )


def write_undelivered(undelivered: Mapping[Place, Undelivered]) -> Json:
    """Writes what some windows have left. The hosts also send it to each other in this form."""
    return [
        [bundle, window, left.span, base64.b64encode(left.records).decode(), left.ranges]
        for (bundle, window), left in undelivered.items()
    ]


def read_undelivered(entries: Json) -> dict[Place, Undelivered]:
    """Reads what `write_undelivered` wrote."""
    return {
        (bundle, window): Undelivered(
            span, base64.b64decode(records), [TokenRange(*each) for each in ranges]
        )
        for bundle, window, span, records, ranges in entries
    }


def _compact(value: Json) -> str:
    """Writes a value as one short string."""
    return json.dumps(value, separators=(",", ":"))


def _write(table: Mapping[str, str], holder: object) -> dict[str, Json]:
    """Takes the table's fields from `holder`, and returns them under their saved keys."""
    return {key: getattr(holder, field) for key, field in table.items()}


def _read(table: Mapping[str, str], content: Mapping[str, Json]) -> dict[str, Json]:
    """Takes the table's saved keys from `content`, and returns them under their fields' names."""
    return {field: content[key] for key, field in table.items()}


def _write_cursors(cursors: Sequence[Cursor]) -> str:
    """Writes each cursor in hexadecimal, as in "1f.0.a2.9c41 20.1.0.0"."""
    return " ".join("{:x}.{:x}.{:x}.{:x}".format(*cursor) for cursor in cursors)


def _read_cursors(text: str) -> list[Cursor]:
    cursors = []
    for word in text.split():
        bundle, window, row, checksum = (int(part, 16) for part in word.split("."))
        cursors.append((bundle, window, row, checksum))
    return cursors


def _seal(content: dict[str, Json]) -> dict[str, Json]:
    """Adds the format and a checksum, and returns a copy that has only JSON's own types."""
    state = {"format": FORMAT, "version": VERSION, **content}
    state["checksum"] = order.fingerprint(state)
    return json.loads(json.dumps(state))


def _unseal(state: object) -> dict[str, Json]:
    """Checks that a state is ours, not too new and undamaged, and returns a private copy."""
    if not isinstance(state, Mapping):
        raise _not_a_state(f"is a {type(state).__name__}")
    if state.get("format") != FORMAT:
        raise _not_a_state(f"has the keys {list(state)[:6]}")
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise StateError(
            f"This state has format version {version}, but this release reads up to {VERSION}. "
            "Upgrade input_pipeline."
        )
    try:  # Some stores return NumPy scalars.
        content = json.loads(json.dumps(dict(state), default=lambda value: value.item()))
    except (AttributeError, TypeError, ValueError):
        content = {}
    checksum = content.pop("checksum", None)
    if checksum != order.fingerprint(content):
        raise StateError(
            "This state is damaged or was edited: its checksum is wrong. "
            "Restore an earlier checkpoint."
        )
    return content


def _not_a_state(found: str) -> StateError:
    return StateError(
        f"This is not a state of input_pipeline: it {found}. Pass what get_state() returned."
    )
