"""The saved form of a state. Every key of the format is spelt out here and nowhere else.

Version 2 adds `tokenizer_revision`, and for each source `without_loss` and `carried`. A state's shape never changes
from step to step, as Grain and Orbax expect, so lists of varying length are written as one string.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from input_pipeline import order
from input_pipeline.errors import StateError
from input_pipeline.schedule.schedule import Position
from input_pipeline.schedule.state import Identity, SavedSource, State
from input_pipeline.schedule.stream import Cursor, Place
from input_pipeline.sources.runs import Geometry

FORMAT = "input_pipeline"
VERSION = 2
FILE = "input_pipeline.json"

# From each saved key to the field that holds it. A field may be renamed; a key may not.
_POSITION = {
    "step": "step",
    "pass_step": "pass_step",
    "skipped": "skipped",
    "padded": "padded",
    "slots": "slots",
    "dropped": "dropped",
}
_GEOMETRY = {
    "block_tokens": "block_tokens",
    "window_blocks": "window_blocks",
    "window_rows": "window_rows",
    "window_tokens": "window_tokens",
    "slices": "slices",
    "slice_bytes": "slice_bytes",
    "strata": "strata",
    "stream_lanes": "stream_lanes",
    "chapter_windows": "chapter_windows",
    "open_runs": "open_runs",
}
_IDENTITY = {
    "files": "files",
    "sample": "sample",
    "file_count": "file_count",
    "bytes": "bytes",
    "reading": "reading",
    "tokenizer": "tokenizer",
    "revision": "revision",
    "weight": "weight",
}
_PLACE = {
    "salt": "salt",
    "start": "start",
    "epoch": "epoch",
    "next_run": "next_run",
    "drained": "drained",
    "credit": "credit",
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
}
_DELIVERED = ("rows", "tokens", "documents", "truncated")


def encode(state: State) -> dict[str, Any]:
    ramp = " ".join(f"{end}:{rows}" for end, rows in state.ramp)
    return _seal(
        _write(_POSITION, state.position)
        | {"settings": state.settings, "geometry": _write(_GEOMETRY, state.geometry)}
        | {"batch": {"rows": state.batch_rows, "ramp": ramp}, "tokenizer_revision": state.tokenizer_revision}
        | {"sources": {name: _encode_source(source) for name, source in state.sources.items()}}
    )


def decode(saved: Any) -> State:
    """Refuses what is not ours, damaged, newer than this release, or of synthetic data."""
    content = _unseal(saved)
    if "sources" not in content:
        raise StateError("This state is of dataset_type=synthetic, and has no place in real data. Start the data anew.")
    if content["version"] == 1:
        content["tokenizer_revision"] = ""
        for entry in content["sources"].values():
            # Any window that was open may have rows that have since been corrected.
            opened = [cursor for cursor in _read_cursors(entry["cursors"]) if cursor[3]]
            entry |= {"without_loss": 0, "carried": _write_cursors(opened)}
    stages = (stage.split(":") for stage in content["batch"]["ramp"].split())
    return State(
        position=Position((), **_read(_POSITION, content)),
        settings=content["settings"],
        geometry=Geometry(**_read(_GEOMETRY, content["geometry"])),
        batch_rows=content["batch"]["rows"],
        ramp=tuple((int(end), int(rows)) for end, rows in stages),
        tokenizer_revision=content["tokenizer_revision"],
        sources={name: _decode_source(entry) for name, entry in content["sources"].items()},
        from_format_1=content["version"] == 1,
    )


def encode_synthetic(batches: int, rows: int) -> dict[str, Any]:
    return _seal({"step": batches, "slots": rows})


def decode_synthetic(saved: Any) -> tuple[int, int]:
    content = _unseal(saved)
    if "sources" in content:
        raise StateError("This state is of real data, but dataset_type=synthetic. Restore the data keys.")
    return content["step"], content["slots"]


def _encode_source(source: SavedSource) -> dict[str, Any]:
    return (
        _write(_IDENTITY, source.identity)
        | {key: int(value) for key, value in _write(_PLACE, source.place).items()}
        | dict(zip(_DELIVERED, source.delivered, strict=True))
        | {"cursors": _write_cursors(source.place.cursors), "carried": _write_cursors(source.carried)}
    )


def _decode_source(entry: dict[str, Any]) -> SavedSource:
    return SavedSource(
        Identity(**_read(_IDENTITY, entry)),
        Place(cursors=_read_cursors(entry["cursors"]), **_read(_PLACE, entry)),
        [entry[key] for key in _DELIVERED],
        _read_cursors(entry["carried"]),
    )


def _write(table: Mapping[str, str], holder: object) -> dict[str, Any]:
    return {key: getattr(holder, field) for key, field in table.items()}


def _read(table: Mapping[str, str], content: Mapping[str, Any]) -> dict[str, Any]:
    return {field: content[key] for key, field in table.items()}


def _write_cursors(cursors: Sequence[Cursor]) -> str:
    return " ".join("{:x}.{:x}.{:x}.{:x}".format(*cursor) for cursor in cursors)


def _read_cursors(text: str) -> list[Cursor]:
    numbers = ([int(part, 16) for part in cursor.split(".")] for cursor in text.split())
    return [(run, window, row, checksum) for run, window, row, checksum in numbers]


def _seal(content: dict[str, Any]) -> dict[str, Any]:
    state = {"format": FORMAT, "version": VERSION} | content
    return json.loads(json.dumps(state | {"checksum": order.fingerprint(state)}))


def _unseal(state: Any) -> dict[str, Any]:
    """A private copy of a state that is ours and undamaged."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"has the keys {list(state)[:6]}" if isinstance(state, Mapping) else f"is a {type(state).__name__}"
        raise StateError(f"This is not a state of input_pipeline: it {found}. Pass what get_state() returned.")
    if isinstance(version := state.get("version"), int) and version > VERSION:
        raise StateError(
            f"This state has format version {version}, but this release reads up to {VERSION}. Upgrade input_pipeline."
        )
    try:
        copy = json.loads(
            json.dumps(dict(state), default=lambda value: value.item())
        )  # Some stores return NumPy scalars.
    except (AttributeError, TypeError, ValueError):
        copy = {}
    if copy.pop("checksum", None) != order.fingerprint(copy):
        raise StateError("This state is damaged or was edited: its checksum is wrong. Restore an earlier checkpoint.")
    return copy
