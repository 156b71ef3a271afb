"""The saved form of a state. Every key of the format is spelt out here and nowhere else.

Version 2 adds `tokenizer_revision`, and for each source `without_loss`, `scale` and `carried`. A state's shape never
changes from step to step, as Grain and Orbax expect, so lists of varying length are written as one string.
"""

import json
from collections.abc import Mapping, Sequence

from ..base import Json, StateError, order
from ..windows import Geometry
from .cursors import Cursor, Cursors
from .schedule import Position
from .source import SourceProgress
from .state import Delivered, SavedSource, SourceIdentity, State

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
    *("bad_now", "bad_most", "bad", "empty", "filtered", "without_loss", "scale"),
    next_run="next_bundle",
)
_DELIVERED = _fields("rows", "tokens", "documents", "truncated")


def encode(state: State) -> dict[str, Json]:
    ramp = " ".join(f"{end}:{rows}" for end, rows in state.ramp)
    return _seal(
        _write(_POSITION, state.position)
        | {"settings": state.fixed_keys, "geometry": _write(_GEOMETRY, state.geometry)}
        | {"batch": {"rows": state.batch_rows, "ramp": ramp}, "tokenizer_revision": state.tokenizer_revision}
        | {"sources": {name: _encode_source(source) for name, source in state.sources.items()}}
    )


def decode(saved: object) -> State:
    """Refuses what is not ours, damaged, newer than this release, or of synthetic data."""
    content = _unseal(saved)
    if "sources" not in content:
        raise StateError("This state is of dataset_type=synthetic, and has no place in real data. Start the data anew.")
    if content["version"] == 1:
        content["tokenizer_revision"] = ""
        for entry in content["sources"].values():
            # Any window that was open may have rows that have since been corrected.
            opened = [cursor for cursor in _read_cursors(entry["cursors"]) if cursor[3]]
            entry |= {"without_loss": 0, "scale": 1, "carried": _write_cursors(opened)}
    stages = (stage.split(":") for stage in content["batch"]["ramp"].split())
    return State(
        position=Position((), **_read(_POSITION, content)),
        fixed_keys=content["settings"],
        geometry=Geometry(**_read(_GEOMETRY, content["geometry"])),
        batch_rows=content["batch"]["rows"],
        ramp=tuple((int(end), int(rows)) for end, rows in stages),
        tokenizer_revision=content["tokenizer_revision"],
        sources={name: _decode_source(entry) for name, entry in content["sources"].items()},
        from_format_1=content["version"] == 1,
    )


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
    )


def _decode_source(entry: dict[str, Json]) -> SavedSource:
    return SavedSource(
        SourceIdentity(**_read(_IDENTITY, entry)),
        SourceProgress(cursors=Cursors.of(_read_cursors(entry["cursors"])), **_read(_PROGRESS, entry)),
        Delivered(**_read(_DELIVERED, entry)),
        _read_cursors(entry["carried"]),
    )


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
