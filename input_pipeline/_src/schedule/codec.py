"""The saved form of a state. Every key of the format is spelt out here and nowhere else.

Version 2 adds what `_add_version_2` fills in. A state's shape never changes from step to step, as Grain and Orbax
expect, so lists of varying length are written as one string.
"""

import json
from collections.abc import Mapping, Sequence

from ..base import Json, StateError, order
from ..config import parse_filters
from ..windows import Change, Cursor, Geometry, Recipe
from .cursors import Cursors
from .schedule import Position
from .source import SourceProgress
from .state import Delivered, SavedSource, SourceIdentity, State
from .steering import Steering

FORMAT = "input_pipeline"
VERSION = 2
FILE = "input_pipeline.json"


def _fields(*same: str, **renamed: str) -> dict[str, str]:
    """From each saved key to the field that holds it. When a field is renamed, its key stays."""
    return {key: key for key in same} | renamed


_POSITION = _fields("step", "pass_step", "skipped", "padded", "slots", "dropped")
_GEOMETRY = _fields(
    *("block_tokens", "window_blocks", "window_rows", "window_tokens", "slices", "slice_bytes"),
    *("strata", "chapter_windows"),
    stream_lanes="sequential_lanes",
    open_runs="open_bundles",
)
_IDENTITY = _fields("files", "sample", "file_count", "bytes", "reading", "tokenizer", "revision", "weight")
_PROGRESS = _fields(
    *("salt", "start", "epoch", "drained", "credit", "taken", "seen_rows", "seen_span", "last_rows"),
    *("bad_now", "bad_most", "bad", "empty", "filtered", "without_loss", "scale", "done", "left_over"),
    next_run="next_bundle",
)
_DELIVERED = _fields("rows", "tokens", "documents", "truncated", "excluded")


def encode(state: State) -> dict[str, Json]:
    ramp = " ".join(f"{end}:{rows}" for end, rows in state.ramp)
    return _seal(
        _write(_POSITION, state.position)
        | {"settings": state.fixed_keys, "geometry": _write(_GEOMETRY, state.geometry)}
        | {"batch": {"rows": state.batch_rows, "ramp": ramp}, "tokenizer_revision": state.tokenizer_revision}
        | {"weights": {"calls": _compact(state.steering.calls), "known_from": state.steering.known_from}}
        | {"sources": {name: _encode_source(source) for name, source in state.sources.items()}}
    )


def decode(saved: object) -> State:
    """Refuses what is not ours, damaged, newer than this release, or of synthetic data."""
    content = _unseal(saved)
    if "sources" not in content:
        raise StateError("This state is of dataset_type=synthetic, and has no place in real data. Start the data anew.")
    if content["version"] == 1:
        _add_version_2(content)
    stages = (stage.split(":") for stage in content["batch"]["ramp"].split())
    return State(
        position=Position((), **_read(_POSITION, content)),
        fixed_keys=content["settings"],
        geometry=Geometry(**_read(_GEOMETRY, content["geometry"])),
        batch_rows=content["batch"]["rows"],
        ramp=tuple((int(end), int(rows)) for end, rows in stages),
        tokenizer_revision=content["tokenizer_revision"],
        sources={name: _decode_source(entry) for name, entry in content["sources"].items()},
        steering=Steering(tuple(map(tuple, json.loads(content["weights"]["calls"]))), content["weights"]["known_from"]),
        from_format_1=content["version"] == 1,
    )


def _add_version_2(content: dict[str, Json]) -> None:
    content |= {"tokenizer_revision": "", "weights": {"calls": "[]", "known_from": 0}}
    length, prompt_length = (content["settings"][key] for key in ("max_target_length", "dpo.max_prompt_length"))
    for entry in content["sources"].values():
        # Any window that was open may have rows that have since been corrected.
        opened = [cursor for cursor in _read_cursors(entry["cursors"]) if cursor[3]]
        entry |= {"without_loss": 0, "excluded": 0, "scale": 1, "carried": _write_cursors(opened)}
        entry |= {"recipe": _compact([length, prompt_length, []]), "layout_length": length}
        entry |= {"changes": "[]", "done": 0, "left_over": 0}


def encode_synthetic(batches: int, rows: int) -> dict[str, Json]:
    return _seal({"step": batches, "slots": rows})


def decode_synthetic(saved: object) -> tuple[int, int]:
    content = _unseal(saved)
    if "sources" in content:
        raise StateError("This state is of real data, but dataset_type=synthetic. Restore the data keys.")
    return content["step"], content["slots"]


def _encode_source(source: SavedSource) -> dict[str, Json]:
    return (
        _write(_IDENTITY, source.identity)
        | {key: int(value) for key, value in _write(_PROGRESS, source.progress).items()}
        | _write(_DELIVERED, source.delivered)
        | {"cursors": _write_cursors(source.progress.cursors.tolist()), "carried": _write_cursors(source.carried)}
        | {"recipe": _compact(_write_recipe(source.recipe)), "layout_length": source.layout_length}
        | {"changes": _compact(list(map(_write_change, source.changes)))}
    )


def _decode_source(entry: dict[str, Json]) -> SavedSource:
    return SavedSource(
        SourceIdentity(**_read(_IDENTITY, entry)),
        SourceProgress(cursors=Cursors.of(_read_cursors(entry["cursors"])), **_read(_PROGRESS, entry)),
        _read_recipe(*json.loads(entry["recipe"])),
        entry["layout_length"],
        Delivered(**_read(_DELIVERED, entry)),
        _read_cursors(entry["carried"]),
        [_read_change(*change) for change in json.loads(entry["changes"])],
    )


def _write_recipe(recipe: Recipe) -> Json:
    filters = [[[each.column, each.operator, each.value] for each in group] for group in recipe.filters]
    return [recipe.row_length, recipe.prompt_length, filters]


def _read_recipe(row_length: int, prompt_length: int, filters: Json) -> Recipe:
    return Recipe(row_length, prompt_length, parse_filters(filters, "the state's filters"))


def _write_change(change: Change) -> Json:
    return [_write_recipe(change.recipe), change.scale, _write_cursors(change.cursors), _write_cursors(change.carried)]


def _read_change(recipe: Json, scale: int, cursors: str, carried: str) -> Change:
    return Change(_read_recipe(*recipe), scale, _read_cursors(cursors), _read_cursors(carried))


def _compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def _write(table: Mapping[str, str], holder: object) -> dict[str, Json]:
    return {key: getattr(holder, field) for key, field in table.items()}


def _read(table: Mapping[str, str], content: Mapping[str, Json]) -> dict[str, Json]:
    return {field: content[key] for key, field in table.items()}


def _write_cursors(cursors: Sequence[Cursor]) -> str:
    return " ".join("{:x}.{:x}.{:x}.{:x}".format(*cursor) for cursor in cursors)


def _read_cursors(text: str) -> list[Cursor]:
    numbers = ([int(part, 16) for part in cursor.split(".")] for cursor in text.split())
    return [(bundle, window, row, checksum) for bundle, window, row, checksum in numbers]


def _seal(content: dict[str, Json]) -> dict[str, Json]:
    state = {"format": FORMAT, "version": VERSION} | content
    return json.loads(json.dumps(state | {"checksum": order.fingerprint(state)}))


def _unseal(state: object) -> dict[str, Json]:
    """A private copy of a state that is ours and undamaged."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"has the keys {list(state)[:6]}" if isinstance(state, Mapping) else f"is a {type(state).__name__}"
        raise StateError(f"This is not a state of input_pipeline: it {found}. Pass what get_state() returned.")
    if isinstance(version := state.get("version"), int) and version > VERSION:
        raise StateError(
            f"This state has format version {version}, but this release reads up to {VERSION}. Upgrade input_pipeline."
        )
    try:  # Some stores return NumPy scalars.
        copy = json.loads(json.dumps(dict(state), default=lambda value: value.item()))
    except (AttributeError, TypeError, ValueError):
        copy = {}
    if copy.pop("checksum", None) != order.fingerprint(copy):
        raise StateError("This state is damaged or was edited: its checksum is wrong. Restore an earlier checkpoint.")
    return copy
