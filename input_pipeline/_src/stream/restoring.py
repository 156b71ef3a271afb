"""Fits a saved state to the data as it is listed now, and tells the user what will differ."""

import dataclasses
import operator
from collections.abc import Mapping

from ..base import log
from ..config import Batching
from ..formats import KnownFiles, files_known
from ..sources import Listing, SourceIdentity, choose_rule, with_files
from ..state import SavedSource, State, other_files, resume, under_recipe
from ..windows import Recipe
from .sources import ListedSource, ListedSources


def needs_listing(data: ListedSources, state: State) -> bool:
    """Whether the readers must look for the state's files: at another revision of the Hub, or among new ones."""
    if _differ(state.tokenizer_revision, data.tokenizer.revision):
        return True
    unclaimed = _unclaimed(data, state)
    for source in data.sources:
        if source.spec.name in state.sources:
            saved = state.sources[source.spec.name].identity
            if _differ(saved.revision, source.listing.revision):
                return True
            if data.settings.new_files != "error" and _may_have_grown(source, saved):
                return True
            continue
        is_renamed = any(each.files == source.identity.files for each in unclaimed)
        if not is_renamed and any(_has_grown_from(source, each) for each in unclaimed):
            return True
    return False


def _differ(saved_revision: str, revision: str) -> bool:
    return bool(saved_revision and revision) and saved_revision != revision


def _unclaimed(data: ListedSources, state: State) -> list[SourceIdentity]:
    """The saved sources whose names the config does not have."""
    names = {source.spec.name for source in data.sources}
    return [saved.identity for name, saved in state.sources.items() if name not in names]


def _may_have_grown(source: ListedSource, saved: SourceIdentity) -> bool:
    """Whether the saved files may be among the source's, and have not been found there yet."""
    earlier = source.listing.earlier
    if earlier and earlier.fingerprint() == saved.files:
        return False
    return saved.file_count < len(source.listing.files) and saved.reading == source.identity.reading


def _has_grown_from(source: ListedSource, saved: SourceIdentity) -> bool:
    """Whether a source with a new name has the files of this saved one, and more."""
    known = KnownFiles(saved.files, saved.file_count, saved.bytes, is_own=False)
    return _may_have_grown(source, saved) and files_known(source.listing.files, known) is not None


def restore(listed: ListedSources, saved: State) -> tuple[ListedSources, State]:
    """Returns the data as the state needs it laid out, and the state to go on from."""

    def laid_out(sources: list[ListedSource]) -> ListedSources:
        if saved.layout_sizes == listed.layout_sizes and all(
            map(operator.is_, sources, listed.sources)
        ):
            return listed
        return ListedSources(listed.settings, sources, saved.layout_sizes, listed.tokenizer)

    unclaimed = _unclaimed(listed, saved)
    sources = [
        _with_saved_files(source, saved, unclaimed, listed.settings.new_files)
        for source in listed.sources
    ]
    state = resume(laid_out(sources).beginning(), saved)
    entries = {}
    for i, source in enumerate(sources):
        sources[i], entries[source.spec.name] = _with_rules(
            source, state.sources[source.spec.name], listed
        )
    _tell_of_kept_rules(sources, entries)

    data = laid_out(sources)
    recipes = {name: source.recipe for name, source in data.beginning().sources.items()}
    _tell_of_other_recipes(
        {name: entry.recipe for name, entry in entries.items()}, recipes, state.position.step
    )
    if any(entry.recipe != recipes[name] for name, entry in entries.items()):
        state = dataclasses.replace(
            state, overrides=state.overrides._replace(known_from=state.position.step)
        )
    for i, (name, scheduled) in enumerate(zip(recipes, data.scheduled, strict=True)):
        entry = under_recipe(entries[name], recipes[name], scheduled)
        later = _in_later_epochs(sources[i], listed.sources[i], listed.settings.new_files)
        sources[i], entries[name] = _by_epoch(sources[i], later, entry)
    _tell_of_other_batches(saved, listed.settings.schedule.batching)
    return laid_out(sources), state.with_sources(entries)


def _with_saved_files(
    source: ListedSource, saved: State, unclaimed: list[SourceIdentity], new_files: str
) -> ListedSource:
    """The source with the files that its saved epoch is laid out over.

    Those may include files that no longer count as data, or lack files that have appeared since.
    """
    name = source.spec.name
    candidates = [saved.sources[name].identity] if name in saved.sources else unclaimed
    if any(each.files == source.identity.files for each in candidates):
        return source
    for listing in (*source.listing.with_left_out, source.listing.earlier):
        known = listing and _find(listing, source, candidates)
        if not listing or not known:
            continue
        if listing is source.listing.earlier and new_files == "error":
            raise other_files(name, known, source.identity.file_count, source.identity.bytes)
        return source._replace(listing=listing, identity=with_files(source.identity, listing))
    return source


def _find(
    listing: Listing, source: ListedSource, candidates: list[SourceIdentity]
) -> SourceIdentity | None:
    files = listing.fingerprint()
    return next(
        (
            each
            for each in candidates
            if each.files == files and each.reading == source.identity.reading
        ),
        None,
    )


def _with_rules(
    source: ListedSource, entry: SavedSource, listed: ListedSources
) -> tuple[ListedSource, SavedSource]:
    """Settles the rule for long records, both of the source and of its saved recipes."""

    def rule_of(said: str) -> str:
        return choose_rule(said, source.spec, source.listing, listed.settings)

    def settled(recipe: Recipe) -> Recipe:
        return recipe._replace(long_records=rule_of(recipe.long_records))

    changes = [change._replace(recipe=settled(change.recipe)) for change in entry.changes]
    entry = entry._replace(recipe=settled(entry.recipe), changes=changes)
    default = entry.default_long_records
    if (
        not default
        or source.spec.long_records is not None
        or rule_of(default) == source.long_records
    ):
        return source, entry._replace(default_long_records="")
    return source._replace(long_records=rule_of(default)), entry


def _in_later_epochs(now: ListedSource, listed: ListedSource, new_files: str) -> ListedSource:
    """`now` has the files of the saved epoch, and `listed` all that there are."""
    earlier = listed.listing.earlier
    if now.listing is not earlier:
        return now
    count = len(listed.listing.files) - len(now.listing.files)
    fate = "are left out" if new_files == "ignore" else "join it with its next epoch"
    log.warning(
        "The source %r has %d new files. By new_files=%s, they %s.",
        now.spec.name,
        count,
        new_files,
        fate,
    )
    if new_files == "ignore":
        return now
    return listed._replace(long_records=now.long_records)


def _by_epoch(
    now: ListedSource, later: ListedSource, entry: SavedSource
) -> tuple[ListedSource, SavedSource]:
    """An epoch keeps the files and the layout that it began with. From the next one on, the source is `later`."""
    if now is later and entry.layout_length == entry.recipe.row_length:
        return now, entry
    identity = entry.identity if now is later else later.identity
    if not entry.progress.has_begun_epoch:
        progress = dataclasses.replace(entry.progress, join_factor=0, last_rows=0)
        return later, entry._replace(
            identity=identity, layout_length=entry.recipe.row_length, progress=progress
        )
    next_epoch = entry.progress.epoch + 1
    options = now.options._replace(row_length=entry.layout_length)
    now = now._replace(options=options, successor=(next_epoch, later))
    return now, entry._replace(successor=(next_epoch, identity))


def _tell_of_kept_rules(sources: list[ListedSource], entries: Mapping[str, SavedSource]) -> None:
    names = [
        source.spec.name for source in sources if entries[source.spec.name].default_long_records
    ]
    if names:
        log.warning(
            "This run began when long records were truncated by default, and goes on truncating those of %s. "
            "Set long_records=auto to lose none from here on, or long_records=truncate to keep it so.",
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
    filtered = [name for name, recipe in new.items() if old[name].filters != recipe.filters]
    if filtered:
        changes.add(f"the filters of {filtered} change")
    if changes:
        log.warning(
            "At step %d, %s. That holds for what is left of the epoch, and nothing is repeated.",
            step,
            " and ".join(sorted(changes)),
        )


def _tell_of_other_batches(state: State, now: Batching) -> None:
    if state.batch_rows != now.rows:
        log.warning(
            "This state was saved with batches of %d rows, and they have %d now. No document is repeated or skipped, "
            "but the batches differ. global_batch_size=%d would keep them on any cluster.",
            state.batch_rows,
            now.rows,
            state.batch_rows * now.per_step,
        )
    if state.ramp != now.ramp and state.position.step < max(state.ramp + now.ramp)[0]:
        log.warning(
            "The stages of ramp-up (end step, rows) were %s and are %s now. To keep them, scale "
            "per_device_batch_size_start and per_device_batch_size_increment against the number of devices.",
            state.ramp,
            now.ramp,
        )
