"""The saved form of a state. Every key of the format is spelt out here and nowhere else.

A state's shape never changes from step to step, as Grain and Orbax expect. Lists of varying length
are therefore written as one string.
"""

import base64
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

from ..base import Json, StateError, order
from ..config import parse_filters
from ..schedule import Cursors, Position, SourceProgress, WeightOverrides
from ..sources import LayoutSizes, SourceIdentity
from ..windows import Cursor, Place, Reading, Recipe, Remainders, Stretch, Undelivered, WindowRange
from .migrations import Present, migrate
from .state import Change, Delivered, SavedSource, State

FORMAT = "input_pipeline"
VERSION = 3
STREAM_REVISION = 2
"""It rises with each release that corrects any rows."""
FILE = "input_pipeline.json"
_NOTHING_PRESENT = Present()


def _fields(*same: str, **renamed: str) -> dict[str, str]:
    """From each saved key to the field that holds it. When a field is renamed, its key stays."""
    return {key: key for key in same} | renamed


_POSITION = _fields("step", "pass_step", "skipped", "padded", "capacity", "dropped")
_GEOMETRY = _fields(
    *("block_tokens", "window_blocks", "window_rows", "window_tokens", "slices", "slice_bytes"),
    "strata",
    chapter_windows="buffer_windows",
    stream_lanes="sequential_streams",
    open_runs="open_bundles",
)
_IDENTITY = _fields(
    "files",
    "sample",
    "checksums",
    "file_count",
    "bytes",
    "reading",
    "tokenizer",
    "revision",
    "weight",
)
_PROGRESS = _fields(
    *("start", "epoch", "drained", "taken", "seen_rows", "seen_span", "last_rows"),
    *("bad_now", "bad_most", "bad", "empty", "filtered", "without_loss", "done"),
    *("dropped", "dropped_tokens", "repeated", "seen_extra_rows"),
    salt="source_seed",
    credit="carry",
    scale="join_factor",
    next_run="next_bundle",
)
_DELIVERED = _fields(
    "rows",
    "tokens",
    "documents",
    "truncated_documents",
    truncated="truncated_tokens",
    excluded="excluded_documents",
)


def encode(state: State) -> dict[str, Json]:
    ramp = " ".join(f"{end}:{rows}" for end, rows in state.ramp)
    return _seal(
        _write(_POSITION, state.position)
        | {"stream_revision": STREAM_REVISION}
        | {"settings": state.fixed_keys, "geometry": _write(_GEOMETRY, state.layout_sizes)}
        | {
            "batch": {"rows": state.batch_rows, "ramp": ramp},
            "tokenizer_revision": state.tokenizer_revision,
        }
        | {
            "weights": {
                "calls": _compact(state.overrides.calls),
                "known_from": state.overrides.known_from,
            }
        }
        | {"sources": {name: _encode_source(source) for name, source in state.sources.items()}}
    )


def decode(saved: object, present: Present = _NOTHING_PRESENT) -> State:
    """Reads a state of any released format.

    It refuses what is not ours, damaged, newer than this release, or of synthetic data.
    """
    content = _unseal(saved)
    if "sources" not in content:
        raise StateError(
            "This state is of dataset_type=synthetic, and has no place in real data. Start the data anew."
        )
    migrate(content, present)
    sources = {name: _decode_source(entry) for name, entry in content["sources"].items()}
    if content["stream_revision"] < STREAM_REVISION:
        sources = {name: _of_an_older_revision(source) for name, source in sources.items()}
    stages = (stage.split(":") for stage in content["batch"]["ramp"].split())
    return State(
        position=Position((), **_read(_POSITION, content)),
        fixed_keys=content["settings"],
        layout_sizes=LayoutSizes(**_read(_GEOMETRY, content["geometry"])),
        batch_rows=content["batch"]["rows"],
        ramp=tuple((int(end), int(rows)) for end, rows in stages),
        tokenizer_revision=content["tokenizer_revision"],
        sources=sources,
        overrides=WeightOverrides(
            tuple(map(tuple, json.loads(content["weights"]["calls"]))),
            content["weights"]["known_from"],
        ),
    )


def _of_an_older_revision(source: SavedSource) -> SavedSource:
    """Notes that any window which it has entered may have had its rows corrected since."""

    def entered(cursors: Iterable[Cursor]) -> frozenset[Place]:
        return frozenset((bundle, window) for bundle, window, _, checksum in cursors if checksum)

    progress = dataclasses.replace(
        source.progress, older_windows=entered(source.progress.cursors.tolist())
    )
    changes = [change._replace(older_windows=entered(change.cursors)) for change in source.changes]
    return source._replace(progress=progress, changes=changes)


def encode_synthetic(batches: int, rows: int) -> dict[str, Json]:
    return _seal({"step": batches, "slots": rows})


def decode_synthetic(saved: object) -> tuple[int, int]:
    content = _unseal(saved)
    if "sources" in content:
        raise StateError(
            "This state is of real data, but dataset_type=synthetic. Restore the data keys."
        )
    return content["step"], content["slots"]


def _encode_source(source: SavedSource) -> dict[str, Json]:
    progress = source.progress
    return {
        **_write(_IDENTITY, source.identity),
        **{key: int(value) for key, value in _write(_PROGRESS, progress).items()},
        **_write(_DELIVERED, source.delivered),
        "cursors": _write_cursors(progress.cursors.tolist()),
        "older_windows": _compact(sorted(progress.older_windows)),
        "remainders": _compact(progress.remainders and _write_remainders(progress.remainders)),
        "recipe": _compact(_write_recipe(source.recipe)),
        "layout_length": source.layout_length,
        "changes": _compact([_write_change(change) for change in source.changes]),
        "default_long_records": source.default_long_records,
    }


def _decode_source(entry: dict[str, Json]) -> SavedSource:
    remainders = json.loads(entry["remainders"])
    progress = SourceProgress(
        cursors=Cursors.of(_read_cursors(entry["cursors"])),
        older_windows=_read_places(json.loads(entry["older_windows"])),
        remainders=remainders and _read_remainders(remainders),
        **_read(_PROGRESS, entry),
    )
    return SavedSource(
        identity=SourceIdentity(**_read(_IDENTITY, entry)),
        progress=progress,
        recipe=_read_recipe(*json.loads(entry["recipe"])),
        layout_length=entry["layout_length"],
        delivered=Delivered(**_read(_DELIVERED, entry)),
        changes=[_read_change(change) for change in json.loads(entry["changes"])],
        default_long_records=entry["default_long_records"],
    )


def _write_recipe(recipe: Recipe) -> Json:
    filters = [
        [[each.column, each.operator, each.value] for each in group] for group in recipe.filters
    ]
    return [recipe.row_length, recipe.prompt_length, filters, recipe.long_records]


def _read_recipe(row_length: int, prompt_length: int, filters: Json, long_records: str) -> Recipe:
    return Recipe(
        row_length, prompt_length, parse_filters(filters, "the state's filters"), long_records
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
        recipe=_read_recipe(*entry["recipe"]),
        join_factor=entry["scale"],
        cursors=_read_cursors(entry["cursors"]),
        older_windows=_read_places(entry["older_windows"]),
        keeps_joins=entry["keeps_joins"],
    )


def _read_places(places: Json) -> frozenset[Place]:
    return frozenset((bundle, window) for bundle, window in places)


def _write_remainders(remainders: Remainders) -> Json:
    return {
        "readings": remainders.readings,
        "scale": remainders.join_factor,
        "bundle_windows": remainders.bundle_windows,
        "undelivered": write_undelivered(remainders.undelivered),
    }


def _read_remainders(entry: Json) -> Remainders:
    readings = [
        Reading([WindowRange(*each) for each in first], [WindowRange(*each) for each in second])
        for first, second in entry["readings"]
    ]
    return Remainders(
        readings, entry["scale"], entry["bundle_windows"], read_undelivered(entry["undelivered"])
    )


def write_undelivered(undelivered: Mapping[Place, Undelivered]) -> Json:
    return [
        [bundle, window, left.span, base64.b64encode(left.records).decode(), left.stretches]
        for (bundle, window), left in undelivered.items()
    ]


def read_undelivered(entries: Json) -> dict[Place, Undelivered]:
    return {
        (bundle, window): Undelivered(
            span, base64.b64decode(records), [Stretch(*each) for each in stretches]
        )
        for bundle, window, span, records, stretches in entries
    }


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
        found = (
            f"has the keys {list(state)[:6]}"
            if isinstance(state, Mapping)
            else f"is a {type(state).__name__}"
        )
        raise StateError(
            f"This is not a state of input_pipeline: it {found}. Pass what get_state() returned."
        )
    if isinstance(version := state.get("version"), int) and version > VERSION:
        raise StateError(
            f"This state has format version {version}, but this release reads up to {VERSION}. Upgrade input_pipeline."
        )
    try:  # Some stores return NumPy scalars.
        copy = json.loads(json.dumps(dict(state), default=lambda value: value.item()))
    except (AttributeError, TypeError, ValueError):
        copy = {}
    if copy.pop("checksum", None) != order.fingerprint(copy):
        raise StateError(
            "This state is damaged or was edited: its checksum is wrong. Restore an earlier checkpoint."
        )
    return copy
