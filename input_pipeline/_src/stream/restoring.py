"""Fits a saved state to the data as it is listed now, and tells the user what will differ."""

import dataclasses
from collections.abc import Mapping, Sequence

from ..base import log
from ..config import Batching, DataSettings
from ..formats import KnownFiles, files_known
from ..sources import Listing, Source, SourceIdentity, choose_rule, with_files
from ..state import SavedSource, State, other_files, resume, under_recipe
from ..windows import Recipe
from .access import SavedAccess
from .sources import ListedSources


def needs_listing(data: ListedSources, state: State) -> bool:
    """Whether the readers must list again to find the state's files.

    They may be at another revision of the Hub, among files that have appeared since, or have
    been entered in another way.
    """
    if _revisions_differ(state.tokenizer_revision, data.tokenizer.revision):
        return True
    present = {source.spec.name: source.listing.access for source in data.sources}
    if present != access_in(state, data):
        return True
    unclaimed = _unclaimed(data, state)
    for source in data.sources:
        if source.spec.name in state.sources:
            saved = state.sources[source.spec.name].identity
            if _revisions_differ(saved.revision, source.listing.revision):
                return True
            if data.settings.new_files != "error" and _may_have_grown(source, saved):
                return True
            continue
        is_renamed = any(each.files == source.identity.files for each in unclaimed)
        if not is_renamed and any(_has_grown_from(source, each) for each in unclaimed):
            return True
    return False


def access_in(state: State, data: ListedSources) -> dict[str, str]:
    """Returns the access that each source has once this state is restored."""
    saved = SavedAccess(state, {source.spec.name for source in data.sources})
    return {
        source.spec.name: saved.of(source.spec.name, source.listing) or source.listing.access
        for source in data.sources
    }


def restore(listed: ListedSources, saved: State) -> tuple[ListedSources, State]:
    """Returns the data as the state needs it laid out, and the state to go on from."""
    settings = listed.settings
    if saved.layout_sizes != listed.layout_sizes:
        listed = listed.with_sources([s.laid_out(sizes=saved.layout_sizes) for s in listed.sources])

    # First each source gets the files and the rule for long records that its saved epoch has.
    unclaimed = _unclaimed(listed, saved)
    sources = [_with_saved_files(each, saved, unclaimed, settings) for each in listed.sources]
    data = listed.with_sources(sources)
    state = resume(data.beginning(), saved)
    entries = {}
    for index, source in enumerate(sources):
        name = source.spec.name
        sources[index], entries[name] = _with_rules(source, state.sources[name], settings)
    _tell_of_kept_rules(entries)
    data = data.with_sources(sources)

    # Then the state moves to the config's recipes, and later epochs get their layouts.
    recipes = {name: source.recipe for name, source in data.beginning().sources.items()}
    saved_recipes = {name: entry.recipe for name, entry in entries.items()}
    if saved_recipes != recipes:
        _tell_of_other_recipes(saved_recipes, recipes, state.position.step)
        overrides = state.overrides._replace(known_from=state.position.step)
        state = dataclasses.replace(state, overrides=overrides)
    for index, name in enumerate(recipes):
        entry = under_recipe(entries[name], recipes[name], data.scheduled[index])
        later = _in_later_epochs(sources[index], listed.sources[index], settings.new_files)
        sources[index], entries[name] = _by_epoch(sources[index], later, entry)
    _tell_of_other_batches(saved, settings.schedule.batching)
    return data.with_sources(sources), state.with_sources(entries)


def _revisions_differ(saved_revision: str, revision: str) -> bool:
    return bool(saved_revision and revision) and saved_revision != revision


def _unclaimed(data: ListedSources, state: State) -> list[SourceIdentity]:
    """Returns the saved sources whose names the config does not have."""
    names = {source.spec.name for source in data.sources}
    return [saved.identity for name, saved in state.sources.items() if name not in names]


def _may_have_grown(source: Source, saved: SourceIdentity) -> bool:
    """Whether the saved files may be among the source's, and have not been found there yet."""
    earlier = source.listing.earlier
    if earlier and earlier.fingerprint() == saved.files:
        return False
    return saved.file_count < len(source.listing.files) and saved.reading == source.identity.reading


def _has_grown_from(source: Source, saved: SourceIdentity) -> bool:
    """Whether a source with a new name has the files of this saved one, and more."""
    known = KnownFiles(saved.files, saved.file_count, saved.bytes, is_own=False)
    return _may_have_grown(source, saved) and files_known(source.listing.files, known) is not None


def _with_saved_files(
    source: Source, saved: State, unclaimed: list[SourceIdentity], settings: DataSettings
) -> Source:
    """Returns the source with the files that its saved epoch is laid out over.

    Those may include files that no longer count as data, or lack files that have appeared since.
    """
    name = source.spec.name
    candidates = unclaimed
    if name in saved.sources:
        candidates = [saved.sources[name].identity]
    if any(each.files == source.identity.files for each in candidates):
        return source
    for listing in source.listing.with_left_out:
        if _saved_with(listing, source, candidates):
            return _with_listing(source, listing)
    earlier = source.listing.earlier
    known = earlier and _saved_with(earlier, source, candidates)
    if not earlier or not known:
        return source
    if settings.new_files == "error":
        raise other_files(name, known, source.identity.file_count, source.identity.bytes)
    return _with_listing(source, earlier)


def _with_listing(source: Source, listing: Listing) -> Source:
    identity = with_files(source.identity, listing)
    return dataclasses.replace(source.laid_out(listing=listing), identity=identity)


def _saved_with(
    listing: Listing, source: Source, candidates: Sequence[SourceIdentity]
) -> SourceIdentity | None:
    """Returns the candidate that read just these files as the source does, if there is one."""
    files = listing.fingerprint()
    for candidate in candidates:
        if candidate.files == files and candidate.reading == source.identity.reading:
            return candidate
    return None


def _with_rules(
    source: Source, entry: SavedSource, settings: DataSettings
) -> tuple[Source, SavedSource]:
    """Settles the rule for long records, both of the source and of its saved recipes."""

    def rule_of(said: str) -> str:
        return choose_rule(said, source.spec, source.listing, settings)

    def settled(recipe: Recipe) -> Recipe:
        return recipe._replace(long_records=rule_of(recipe.long_records))

    changes = [change._replace(recipe=settled(change.recipe)) for change in entry.changes]
    entry = entry._replace(recipe=settled(entry.recipe), changes=changes)
    saved_default = entry.default_long_records
    if saved_default and source.spec.long_records is None:
        rule = rule_of(saved_default)
        if rule != source.long_records:
            return dataclasses.replace(source, long_records=rule), entry
    return source, entry._replace(default_long_records="")


def _in_later_epochs(now: Source, listed: Source, new_files: str) -> Source:
    """`now` has the files of the saved epoch, and `listed` all that there are."""
    if now.listing is not listed.listing.earlier:
        return now
    count = len(listed.listing.files) - len(now.listing.files)
    message = "The source %r has %d new files. By new_files=%s, they %s."
    if new_files == "ignore":
        log.warning(message, now.spec.name, count, new_files, "are left out")
        return now
    log.warning(message, now.spec.name, count, new_files, "join it with its next epoch")
    return dataclasses.replace(listed, long_records=now.long_records)


def _by_epoch(now: Source, later: Source, entry: SavedSource) -> tuple[Source, SavedSource]:
    """Keeps an epoch's files and layout to its end. From the next one on, the source is `later`."""
    has_same_files = now is later
    if has_same_files and entry.layout_length == entry.recipe.row_length:
        return now, entry
    later_identity = later.identity
    if has_same_files:
        later_identity = entry.identity
    if not entry.progress.has_begun_epoch:
        progress = dataclasses.replace(entry.progress, join_factor=0, last_rows=0)
        return later, entry._replace(
            identity=later_identity, layout_length=entry.recipe.row_length, progress=progress
        )
    next_epoch = entry.progress.epoch + 1
    source = dataclasses.replace(
        now.laid_out(row_length=entry.layout_length),
        next_layout=later.layout,
        next_layout_epoch=next_epoch,
    )
    return source, entry._replace(successor=(next_epoch, later_identity))


def _tell_of_kept_rules(entries: Mapping[str, SavedSource]) -> None:
    names = [name for name, entry in entries.items() if entry.default_long_records]
    if names:
        log.warning(
            "This run began when long records were truncated by default, and goes on truncating "
            "those of %s. Set long_records=auto to lose none from here on, or "
            "long_records=truncate to keep it so.",
            names,
        )


def _tell_of_other_recipes(old: Mapping[str, Recipe], new: Mapping[str, Recipe], step: int) -> None:
    changes = set()
    for name, recipe in new.items():
        before = old[name]
        if before.row_length != recipe.row_length:
            changes.add(f"max_target_length goes from {before.row_length} to {recipe.row_length}")
        elif before.prompt_length != recipe.prompt_length:
            changes.add(
                f"dpo.max_prompt_length goes from {before.prompt_length} to {recipe.prompt_length}"
            )
        if before.long_records != recipe.long_records:
            changes.add(f"long_records goes from {before.long_records} to {recipe.long_records}")
        if before.lengths != recipe.lengths:
            changes.add(f"min_tokens or max_tokens of {name!r} changes")
    filtered = [name for name, recipe in new.items() if old[name].filters != recipe.filters]
    if filtered:
        changes.add(f"the filters of {filtered} change")
    log.warning(
        "At step %d, %s. That holds for what is left of the epoch, and nothing is repeated.",
        step,
        " and ".join(sorted(changes)),
    )


def _tell_of_other_batches(state: State, now: Batching) -> None:
    if state.batch_rows != now.rows:
        log.warning(
            "This state was saved with batches of %d rows, and they have %d now. No document is "
            "repeated or skipped, but the batches differ. global_batch_size=%d would keep them on "
            "any cluster.",
            state.batch_rows,
            now.rows,
            state.batch_rows * now.per_step,
        )
    ramp_ends_at = max((end for end, _ in state.ramp + now.ramp), default=0)
    if state.ramp != now.ramp and state.position.step < ramp_ends_at:
        log.warning(
            "The stages of ramp-up (end step, rows) were %s and are %s now. To keep them, scale "
            "per_device_batch_size_start and per_device_batch_size_increment against the number "
            "of devices.",
            state.ramp,
            now.ramp,
        )
