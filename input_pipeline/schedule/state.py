"""The saved form of a position, and how it is laid over a config that may have changed."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from input_pipeline import order
from input_pipeline.errors import StateError, log
from input_pipeline.schedule.schedule import Position
from input_pipeline.schedule.stream import Place

FORMAT = "input_pipeline"
VERSION = 1
FILE = "input_pipeline.json"
DELIVERED = ("rows", "tokens", "documents", "truncated")
_POSITION = [each.name for each in dataclasses.fields(Position) if each.name != "places"]
_PLACE = [each.name for each in dataclasses.fields(Place) if each.name != "cursors"]


class Identity(NamedTuple):
    """What tells one source from another, and must be the same at a resume; but for `weight`."""

    files: str  # a fingerprint of their relative names and sizes
    sample: str  # and of how some begin, or ""
    file_count: int
    bytes: int
    reading: str  # format, columns and the keys that only this format reads
    tokenizer: str
    revision: str
    weight: str


@dataclass(frozen=True)
class Frame:
    """The parts of a state that no step changes."""

    settings: dict[str, Any]  # the keys that shape the stream
    geometry: dict[str, int]
    batch: dict[str, Any]
    names: list[str]
    identities: list[Identity]
    salts: list[int]  # of sources that start anew
    retired: dict[str, Any] = field(default_factory=dict)  # the entries of removed sources, in case they return


def to_state(frame: Frame, position: Position, delivered: Sequence[Sequence[int]]) -> dict[str, Any]:
    sources = dict(frame.retired)
    for name, identity, place, counts in zip(frame.names, frame.identities, position.places, delivered, strict=True):
        sources[name] = {
            **identity._asdict(),
            **{key: int(getattr(place, key)) for key in _PLACE},
            **dict(zip(DELIVERED, counts, strict=True)),
            # One string, since Grain and Orbax expect a state's shape never to change.
            "cursors": " ".join("{:x}.{:x}.{:x}.{:x}".format(*cursor) for cursor in place.cursors),
        }
    state = {key: getattr(position, key) for key in _POSITION}
    return seal(
        state | {"settings": frame.settings, "geometry": frame.geometry, "batch": frame.batch, "sources": sources}
    )


def write_ramp(ramp: Sequence[tuple[int, int]]) -> str:
    return " ".join(f"{end}:{rows}" for end, rows in ramp)


def read_ramp(text: str) -> tuple[tuple[int, int], ...]:
    return tuple((int(stage.split(":")[0]), int(stage.split(":")[1])) for stage in text.split())


def seal(content: dict[str, Any]) -> dict[str, Any]:
    state = {"format": FORMAT, "version": VERSION} | content
    return json.loads(json.dumps(state | {"checksum": order.fingerprint(state)}))


def verify(state: Any) -> dict[str, Any]:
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


def check_settings(settings: Mapping[str, Any], state: dict[str, Any]) -> None:
    if "sources" not in state:
        raise StateError("This state is of dataset_type=synthetic, and has no place in real data. Start the data anew.")
    for key, saved in state["settings"].items():
        if settings.get(key, saved) != saved:
            raise StateError(
                f"This state was saved with {key}={saved!r}, but it is {settings[key]!r} now, which gives "
                f"other rows. Set {key}={saved!r}, or start the data anew."
            )


def from_state(frame: Frame, state: dict[str, Any]) -> tuple[Frame, Position, list[list[int]]]:
    """Lays a verified state over the present sources."""
    retired = dict(state["sources"])
    matches = _match(frame, retired)
    if not any(matches):
        raise StateError(
            f"This state is of the sources {list(retired)}, and the config has none of them: it has {frame.names}. "
            "To go on with other data only, keep one of them in the mixture with weight 0."
        )
    entries = [None if match is None else retired.pop(match) for match in matches]
    places, delivered, changes = [], [], []
    for name, identity, salt, match, entry in zip(
        frame.names, frame.identities, frame.salts, matches, entries, strict=True
    ):
        if entry is None:
            changes.append(f"{name!r} is new and starts from its beginning")
            places.append(Place(salt))
            delivered.append([0] * len(DELIVERED))
            continue
        _check_same(name, identity, entry)
        if match != name:
            changes.append(f"{match!r} is now called {name!r}")
        if entry["weight"] != identity.weight:
            changes.append(f"{name!r} goes from {entry['weight']} to {identity.weight}")
        cursors: list[Any] = [tuple(int(part, 16) for part in text.split(".")) for text in entry["cursors"].split()]
        places.append(Place(cursors=cursors, **{key: entry[key] for key in _PLACE}))
        delivered.append([entry[key] for key in DELIVERED])
    changes += [f"{name!r} is removed and keeps its place" for name in retired if retired[name]["weight"] != "removed"]
    if changes:
        log.warning("The mixture has changed at step %d: %s.", state["step"], "; ".join(changes))
    retired = {name: entry | {"weight": "removed"} for name, entry in retired.items()}
    position = Position(tuple(places), **{key: state[key] for key in _POSITION})
    return dataclasses.replace(frame, retired=retired), position, delivered


def _match(frame: Frame, saved: Mapping[str, Any]) -> list[str | None]:
    """Each source's saved entry: that with its name, or else an unclaimed one with its data."""

    matches: list[str | None] = []
    for name, identity in zip(frame.names, frame.identities, strict=True):
        renamed = (
            other
            for other, entry in saved.items()
            if other not in frame.names and other not in matches and identity.sample
            if all(entry[key] == getattr(identity, key) for key in ("files", "sample", "reading"))
        )
        matches.append(name if name in saved else next(renamed, None))
    return matches


def _check_same(name: str, identity: Identity, entry: Mapping[str, Any]) -> None:
    advice = "or start the data anew."
    if entry["files"] != identity.files or len({entry["sample"], identity.sample} - {""}) > 1:
        more = identity.file_count - entry["file_count"]
        what = "added" if more > 0 else "removed" if more < 0 else "rewritten or renamed"
        raise StateError(
            f"A file of the source {name!r} was {what} since this state was saved: it had {entry['file_count']} "
            f"files of {entry['bytes']:,} bytes, and has {identity.file_count} of {identity.bytes:,}. "
            f"Restore the files, {advice} New files can join as a source of their own."
        )
    if entry["reading"] != identity.reading:
        raise StateError(
            f"The source {name!r} was read as {entry['reading']}, but is now read as {identity.reading}. "
            f"Restore those keys, {advice}"
        )
    if entry["tokenizer"] != identity.tokenizer:
        raise StateError(
            f"The source {name!r} was saved with another tokenizer or chat template. Restore tokenizer_path, {advice}"
        )
