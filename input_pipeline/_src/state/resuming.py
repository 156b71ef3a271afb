"""Lays a saved state over the one that the present config would start from.

Sources may have been added, removed, renamed or given other weights. A source's files, and the way
in which they are read, must be the same.
"""

import dataclasses
from collections.abc import Mapping

from ..base import StateError, log
from ..config import Keys
from ..sources import NOT_KNOWN, SourceIdentity
from .state import REMOVED, SavedSource, State

_IN_RECIPES = ("max_target_length", "dpo.max_prompt_length")
_START_ANEW = "or start the data anew."

_Sources = Mapping[str, SavedSource]


def check_keys(saved: State, keys: Keys) -> None:
    """Raises if a key that may not change at a resume has another value in `keys`."""
    free = set(_IN_RECIPES)
    if not saved.fixed_keys.get("use_sft"):
        free.add("sft_train_on_completion_only")
    for key, value in saved.fixed_keys.items():
        if key not in free and keys.get(key, value) != value:
            raise StateError(
                f"This state was saved with {key}={value!r}, but it is {keys[key]!r} now, "
                f"which gives other rows. Set {key}={value!r}, {_START_ANEW}"
            )


def resume(fresh: State, saved: State) -> State:
    """Gives each of the config's sources its saved place. Their recipes stay the saved ones."""
    names = saved_names(fresh.sources, saved.sources)
    if not names:
        raise StateError(
            f"This state is of the sources {list(saved.sources)}, and the config has none of them: "
            f"it has {list(fresh.sources)}. To go on with other data only, keep one of them in the "
            "mixture with weight 0."
        )
    sources = _resumed_sources(fresh.sources, saved.sources, names)
    changes = _describe_changes(sources, saved.sources, names)

    step = saved.position.step
    overrides = saved.overrides.renamed({old: new for new, old in names.items()})
    is_reweighted = _is_reweighted(sources, saved.sources, names)
    if is_reweighted or _gives_other_batches(fresh, saved, names):
        overrides = overrides._replace(known_from=step)
    if is_reweighted and overrides.at(step):
        overrides = overrides.with_call(step, {})
        changes.append("the config's weights take the place of those from set_weights")
    if changes:
        log.warning("The mixture has changed at step %d: %s.", step, "; ".join(changes))
    state = dataclasses.replace(
        fresh, position=saved.position, layout_sizes=saved.layout_sizes, overrides=overrides
    )
    return state.with_sources(sources)


def _gives_other_batches(fresh: State, saved: State, names: Mapping[str, str]) -> bool:
    """Says whether a key has changed that a replay must know of, and that is in no recipe."""
    if (saved.batch_rows, saved.ramp) != (fresh.batch_rows, fresh.ramp):
        return True
    if not _may_agree(saved.schedule_keys, fresh.schedule_keys):
        return True
    for name, saved_name in names.items():
        now = fresh.sources[name].identity
        then = saved.sources[saved_name].identity
        has_same_exclusions = then.excluded in (now.excluded, NOT_KNOWN)
        if not has_same_exclusions or not _may_agree(then.exact_share, now.exact_share):
            return True
    return False


def saved_names(present: _Sources, saved: _Sources) -> dict[str, str]:
    """Finds each source's name in the state: its own, or an unclaimed one that has its data.

    Several sources may have the same files. So those that select the same records are paired first.
    """
    names = {name: name for name in present if name in saved}
    unclaimed = {name: source for name, source in saved.items() if name not in present}
    for must_select_alike in (True, False):
        for name, source in present.items():
            if name in names:
                continue
            for old_name, old in unclaimed.items():
                may_pair = _selects_alike(old, source) or not must_select_alike
                if may_pair and _is_same_data(old.identity, source.identity):
                    names[name] = old_name
                    del unclaimed[old_name]
                    break
    return names


def _selects_alike(one: SavedSource, other: SavedSource) -> bool:
    return (one.recipe.filters, one.recipe.lengths) == (other.recipe.filters, other.recipe.lengths)


def refuse_doubtful_renaming(present: _Sources, saved: _Sources) -> None:
    """Refuses a new name with other filters, which may well be another source over the same files.

    If it took the old one's position, it would skip its own records in the part already read.
    """
    for name, old_name in saved_names(present, saved).items():
        filters = present[name].recipe.filters
        old_filters = saved[old_name].recipe.filters
        if name != old_name and filters and old_filters and filters != old_filters:
            raise StateError(
                f"The source {name!r} has the files of {old_name!r} in this state, but other "
                f"filters. If it is a new source, keep {old_name!r} in the mixture with weight 0. "
                "If it is the same, change its name and its filters at different resumes."
            )


def _is_same_data(one: SourceIdentity, other: SourceIdentity) -> bool:
    """Says whether two sources have the same files, and read them in the same way."""
    return (
        one.files == other.files
        and one.reading == other.reading
        and _may_agree(one.sample, other.sample)
        and (bool(one.sample and other.sample) or _may_agree(one.checksums, other.checksums))
    )


def _may_agree(one: str, other: str) -> bool:
    """Compares two fingerprints. One that is "" is not known, and agrees with any."""
    return not one or not other or one == other


def _resumed_sources(
    present: _Sources, saved: _Sources, names: Mapping[str, str]
) -> dict[str, SavedSource]:
    """Returns the config's sources at their saved places, and then those that it has removed."""
    sources = dict(present)
    for name, saved_name in names.items():
        sources[name] = _resumed_source(name, present[name].identity, saved[saved_name])
    claimed = set(names.values())
    for name, source in saved.items():
        if name not in claimed:
            sources[name] = source._replace(identity=source.identity._replace(weight=REMOVED))
    return sources


def _resumed_source(name: str, now: SourceIdentity, saved: SavedSource) -> SavedSource:
    """Gives a saved source its present identity, and keeps the fingerprints that this lacks."""
    _check_same(name, now, saved.identity)
    sample = now.sample or saved.identity.sample
    checksums = now.checksums or saved.identity.checksums
    return saved._replace(identity=now._replace(sample=sample, checksums=checksums))


def _check_same(name: str, now: SourceIdentity, saved: SourceIdentity) -> None:
    """Raises if a source has other keys, other files or another tokenizer than it had."""
    if saved.reading != now.reading:
        all_keys = {**saved.reading, **now.reading}
        keys = [key for key in all_keys if saved.reading.get(key) != now.reading.get(key)]
        raise StateError(
            f"The source {name!r} was read with {_values(saved.reading, keys)}, but is now read "
            f"with {_values(now.reading, keys)}. Restore those keys, {_START_ANEW}"
        )
    if saved.access != now.access:  # Only evaluation, which follows training, can differ here.
        raise StateError(
            f"The held-out records of {name!r} were chosen in another way when this state was "
            "saved. Restore the states of training and evaluation from the same run."
        )
    # The elements of a grain.MapDataset are the user's code, which may change between epochs.
    begins_alike = _may_agree(saved.sample, now.sample) or now.reading["format"] == "dataset"
    has_same_bytes = begins_alike and _may_agree(saved.checksums, now.checksums)
    if saved.files != now.files or not has_same_bytes:
        raise other_files(name, saved, now.file_count, now.bytes)
    if not _may_agree(saved.tokenizer, now.tokenizer):
        raise StateError(
            f"The source {name!r} was saved with another tokenizer, chat template or "
            f"chat_template_kwargs. Restore tokenizer_path and those keys, {_START_ANEW}"
        )


def _values(reading: Keys, keys: list[str]) -> str:
    """Words some keys of a source, as in "slice=0:10, no holdout"."""
    return ", ".join(f"{key}={reading[key]}" if key in reading else f"no {key}" for key in keys)


def other_files(name: str, saved: SourceIdentity, file_count: int, size: int) -> StateError:
    """Makes the error for a source that has other files than a state knows."""
    ways_on = "Restore the files"
    if file_count > saved.file_count:
        what = "added"
        ways_on = "Set new_files=ignore or new_files=next_epoch. Or restore the files"
    elif file_count < saved.file_count:
        what = "removed"
    else:
        what = "rewritten or renamed"
    return StateError(
        f"A file of the source {name!r} was {what} since this state was saved: it had "
        f"{saved.file_count} files of {saved.bytes:,} bytes, and has {file_count} of {size:,}. "
        f"{ways_on}, {_START_ANEW}"
    )


def _is_reweighted(sources: _Sources, saved: _Sources, names: Mapping[str, str]) -> bool:
    """Says whether a source was added, removed or given another weight. Renaming does not count."""
    old_weights = {name: source.identity.weight for name, source in saved.items()}
    new_weights = {
        names.get(name, name): source.identity.weight for name, source in sources.items()
    }
    if new_weights != old_weights:
        return True
    # The words for a weight are rounded and shortened.
    return not all(
        _may_agree(sources[name].identity.exact_share, saved[old_name].identity.exact_share)
        for name, old_name in names.items()
    )


def _describe_changes(sources: _Sources, saved: _Sources, names: Mapping[str, str]) -> list[str]:
    """Words each difference between the saved mixture and the present one."""
    changes = []
    for name, source in sources.items():
        weight = source.identity.weight
        if name in names:
            old_weight = saved[names[name]].identity.weight
            if names[name] != name:
                changes.append(f"{names[name]!r} is now called {name!r}")
            if old_weight != weight:
                changes.append(f"{name!r} goes from {old_weight} to {weight}")
        elif weight != REMOVED:
            changes.append(f"{name!r} is new and starts from its beginning")
        elif saved[name].identity.weight != REMOVED:
            changes.append(f"{name!r} is removed and keeps its place")
    return changes
