"""Lays a saved state over the one that the present config would start from."""

import dataclasses
from collections.abc import Mapping

from ..base import StateError, log
from ..config import Keys
from ..sources import SourceIdentity
from .state import REMOVED, SavedSource, State

_IN_RECIPES = ("max_target_length", "dpo.max_prompt_length")
_START_ANEW = "or start the data anew."


def check_keys(saved: State, keys: Keys) -> None:
    """Raises if a key that may not change at a resume has another value in `keys`."""
    free = set(_IN_RECIPES)
    if not saved.fixed_keys.get("use_sft"):
        free.add("sft_train_on_completion_only")
    for key, value in saved.fixed_keys.items():
        if key not in free and keys.get(key, value) != value:
            raise StateError(
                f"This state was saved with {key}={value!r}, but it is {keys[key]!r} now, which gives "
                f"other rows. Set {key}={value!r}, {_START_ANEW}"
            )


def resume(fresh: State, saved: State) -> State:
    """Gives each of the config's sources its saved place. Their recipes are still the saved ones."""
    matches = _match(fresh.sources, saved.sources)
    if not matches:
        raise StateError(
            f"This state is of the sources {list(saved.sources)}, and the config has none of them: it has "
            f"{list(fresh.sources)}. To go on with other data only, keep one of them in the mixture with weight 0."
        )
    sources = dict(fresh.sources)
    for name, saved_name in matches.items():
        sources[name] = _resumed_source(
            name, fresh.sources[name].identity, saved.sources[saved_name]
        )
    for name, source in saved.sources.items():
        if name not in matches.values():
            sources[name] = source._replace(identity=source.identity._replace(weight=REMOVED))

    step = saved.position.step
    overrides = saved.overrides.renamed({old: name for name, old in matches.items()})
    weights = {matches.get(name, name): source.identity.weight for name, source in sources.items()}
    is_reweighted = weights != {
        name: source.identity.weight for name, source in saved.sources.items()
    }
    if is_reweighted or saved.batch_rows != fresh.batch_rows:
        overrides = overrides._replace(known_from=step)
    changes = _describe_changes(sources, saved.sources, matches)
    if is_reweighted and overrides.at(step):
        overrides = overrides.with_call(step, {})
        changes.append("the config's weights take the place of those from set_weights")
    if changes:
        log.warning("The mixture has changed at step %d: %s.", step, "; ".join(changes))
    state = dataclasses.replace(
        fresh, position=saved.position, layout_sizes=saved.layout_sizes, overrides=overrides
    )
    return state.with_sources(sources)


def _match(present: Mapping[str, SavedSource], saved: Mapping[str, SavedSource]) -> dict[str, str]:
    """The name of each source's saved entry: its own, or else that of an unclaimed one with its data."""
    unclaimed = {name: source.identity for name, source in saved.items() if name not in present}
    matches = {}
    for name, source in present.items():
        if name in saved:
            matches[name] = name
            continue
        for old_name, identity in unclaimed.items():
            if _is_same_data(identity, source.identity):
                matches[name] = old_name
                del unclaimed[old_name]
                break
    return matches


def _is_same_data(one: SourceIdentity, other: SourceIdentity) -> bool:
    return (
        one.files == other.files
        and one.reading == other.reading
        and _may_agree(one.sample, other.sample)
    )


def _may_agree(one: str, other: str) -> bool:
    """For fingerprints that are "" where they are not known."""
    return not one or not other or one == other


def _resumed_source(name: str, now: SourceIdentity, saved: SavedSource) -> SavedSource:
    _check_same(name, now, saved.identity)
    sample = now.sample or saved.identity.sample
    checksums = now.checksums or saved.identity.checksums
    return saved._replace(identity=now._replace(sample=sample, checksums=checksums))


def _check_same(name: str, now: SourceIdentity, saved: SourceIdentity) -> None:
    if saved.reading != now.reading:
        keys = [
            key
            for key in {**saved.reading, **now.reading}
            if saved.reading.get(key) != now.reading.get(key)
        ]
        raise StateError(
            f"The source {name!r} was read with {_values(saved.reading, keys)}, but is now read with "
            f"{_values(now.reading, keys)}. Restore those keys, {_START_ANEW}"
        )
    # The elements of a grain.MapDataset are the user's code, which may change between epochs.
    begins_alike = _may_agree(saved.sample, now.sample) or now.reading["format"] == "dataset"
    if (
        saved.files != now.files
        or not begins_alike
        or not _may_agree(saved.checksums, now.checksums)
    ):
        raise other_files(name, saved, now.file_count, now.bytes)
    if not _may_agree(saved.tokenizer, now.tokenizer):
        raise StateError(
            f"The source {name!r} was saved with another tokenizer, chat template or chat_template_kwargs. "
            f"Restore tokenizer_path and those keys, {_START_ANEW}"
        )


def _values(reading: Keys, keys: list[str]) -> str:
    return ", ".join(f"{key}={reading[key]}" if key in reading else f"no {key}" for key in keys)


def other_files(name: str, saved: SourceIdentity, file_count: int, size: int) -> StateError:
    """The error for a source that has other files than a state knows."""
    ways_on = "Restore the files"
    if file_count > saved.file_count:
        what = "added"
        ways_on = "Set new_files=ignore or new_files=next_epoch. Or restore the files"
    elif file_count < saved.file_count:
        what = "removed"
    else:
        what = "rewritten or renamed"
    return StateError(
        f"A file of the source {name!r} was {what} since this state was saved: it had {saved.file_count} "
        f"files of {saved.bytes:,} bytes, and has {file_count} of {size:,}. {ways_on}, {_START_ANEW}"
    )


def _describe_changes(
    sources: Mapping[str, SavedSource], saved: Mapping[str, SavedSource], matches: Mapping[str, str]
) -> list[str]:
    changes = []
    for name, source in sources.items():
        weight = source.identity.weight
        if name in matches:
            old_weight = saved[matches[name]].identity.weight
            if matches[name] != name:
                changes.append(f"{matches[name]!r} is now called {name!r}")
            if old_weight != weight:
                changes.append(f"{name!r} goes from {old_weight} to {weight}")
        elif weight != REMOVED:
            changes.append(f"{name!r} is new and starts from its beginning")
        elif saved[name].identity.weight != REMOVED:
            changes.append(f"{name!r} is removed and keeps its place")
    return changes
