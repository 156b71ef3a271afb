"""Fits a saved state to the data as it is listed now, and warns of what will differ."""

import dataclasses
import operator

from ..base import log
from ..config import Batching
from ..schedule import SavedSource, SourceIdentity, State, resume
from .sources import Identities, ListedSource, ListedSources, with_files


def needs_listing(data: ListedSources, state: State) -> bool:
    """Whether the readers must look for the state's files: at another revision of the Hub, or among new ones."""
    known = [
        (source, state.sources[source.spec.name].identity)
        for source in data.sources
        if source.spec.name in state.sources
    ]
    revisions = [(saved.revision, source.listing.revision) for source, saved in known]
    revisions.append((state.tokenizer_revision, data.tokenizer_revision))
    return any(saved and listed and saved != listed for saved, listed in revisions) or (
        data.settings.new_files != "error"
        and any(
            saved.file_count < len(source.listing.files) and not _has_earlier(source, saved) for source, saved in known
        )
    )


def _has_earlier(source: ListedSource, saved: SourceIdentity) -> bool:
    return source.listing.earlier is not None and source.listing.earlier.fingerprint() == saved.files


def restore(listed: ListedSources, saved: State) -> tuple[ListedSources, State]:
    """The data as the state needs it laid out, and the state to go on from."""
    entries, sources = dict(saved.sources), list(listed.sources)
    for i, source in enumerate(listed.sources):
        now, format_1 = source.identities
        entries = {
            name: old._replace(identity=source.identities.updated(old.identity)) for name, old in entries.items()
        }
        # A state that began with files that are now left out keeps them in its layout, where they give nothing.
        if source.listing.with_excluded and format_1.files in {entry.identity.files for entry in entries.values()}:
            identities = Identities(format_1._replace(tokenizer=now.tokenizer), format_1)
            sources[i] = source._replace(listing=source.listing.with_excluded, identities=identities)
        elif (own := entries.get(source.spec.name)) and source.listing.earlier and _has_earlier(source, own.identity):
            identities = Identities(with_files(now, source.listing.earlier), format_1)
            sources[i] = source._replace(listing=source.listing.earlier, identities=identities)

    def laid_out(sources: list[ListedSource]) -> ListedSources:
        if saved.geometry == listed.geometry and all(map(operator.is_, sources, listed.sources)):
            return listed
        return ListedSources(listed.settings, sources, saved.geometry, listed.tokenizer_revision)

    data = laid_out(sources)
    fresh = data.beginning()
    state = resume(fresh, dataclasses.replace(saved, sources=entries))
    entries = dict(state.sources)
    _warn_of_other_recipes(fresh, state)
    for i, (name, scheduled) in enumerate(zip(fresh.sources, data.scheduled, strict=True)):
        entry = entries[name].under(fresh.sources[name].recipe, scheduled)
        is_grown = sources[i].listing is listed.sources[i].listing.earlier
        if is_grown:
            _warn_of_new_files(listed.sources[i], listed.settings.new_files)
        later = listed.sources[i] if is_grown and listed.settings.new_files == "next_epoch" else sources[i]
        sources[i], entries[name] = _by_epoch(sources[i], later, entry)
    position = dataclasses.replace(state.position, sources=tuple(entries[name].progress for name in fresh.sources))
    data, state = laid_out(sources), dataclasses.replace(state, position=position, sources=entries)
    _warn_of_other_batches(saved, data.settings.schedule.batching)
    if saved.from_format_1:
        _warn_of_corrections(listed)
    return data, state


def _by_epoch(now: ListedSource, later: ListedSource, entry: SavedSource) -> tuple[ListedSource, SavedSource]:
    """An epoch keeps the files and the layout that it began with. From the next one on, the source is `later`."""
    change = entry.changes[-1] if entry.changes else None
    if now is later and entry.layout_length == entry.recipe.row_length:
        return now._replace(change=change) if change else now, entry
    identity, epoch = entry.identity if now is later else later.identities.now, entry.progress.epoch + 1
    if not entry.progress.has_begun_epoch:
        progress = dataclasses.replace(entry.progress, scale=0, last_rows=0)
        return later, entry._replace(identity=identity, layout_length=entry.recipe.row_length, progress=progress)
    options = now.options._replace(row_length=entry.layout_length)
    now = now._replace(options=options, change=change, successor=(epoch, later))
    return now, entry._replace(successor=(epoch, identity))


def _warn_of_other_recipes(fresh: State, state: State) -> None:
    pairs = {name: (state.sources[name].recipe, source.recipe) for name, source in fresh.sources.items()}
    lengths = {(old.row_length, new.row_length) for old, new in pairs.values() if old[:2] != new[:2]}
    changes = [f"max_target_length goes from {old} to {new}" for old, new in sorted(lengths)]
    if filtered := [name for name, (old, new) in pairs.items() if old.filters != new.filters]:
        changes.append(f"the filters of {filtered} change")
    if changes:
        log.warning(
            "At step %d, %s. What is left of the epoch is packed anew, and nothing is repeated.",
            *(state.position.step, " and ".join(changes)),
        )


def _warn_of_new_files(source: ListedSource, rule: str) -> None:
    assert source.listing.earlier
    count = len(source.listing.files) - len(source.listing.earlier.files)
    fate = "are left out" if rule == "ignore" else "join it with its next epoch"
    log.warning("The source %r has %d new files. By new_files=%s, they %s.", source.spec.name, count, rule, fate)


def _warn_of_other_batches(state: State, now: Batching) -> None:
    rows, ramp = state.batch_rows, state.ramp
    if rows != now.rows:
        log.warning(
            "This state was saved with batches of %d rows, and they have %d now. No document is repeated or skipped, "
            "but the batches differ. global_batch_size=%d would keep them on any cluster.",
            *(rows, now.rows, rows * now.per_step),
        )
    if ramp != now.ramp and state.position.step < max(ramp + now.ramp)[0]:
        log.warning(
            "The stages of ramp-up (end step, rows) were %s and are %s now. To keep them, scale "
            "per_device_batch_size_start and per_device_batch_size_increment against the number of devices.",
            *(ramp, now.ramp),
        )


def _warn_of_corrections(data: ListedSources) -> None:
    """The corrections that the config shows, whether or not a window's checksum does."""
    settings, task = data.settings, data.settings.task
    other_specials = any(s.identities.now.tokenizer != s.identities.format_1.tokenizer for s in data.sources)
    other_specials |= task.name == "dpo" and any(spec.tokenize and spec.columns[2:] for spec in settings.sources)
    other_unit = len(data.sources) > 1 and settings.format_1_unit != settings.schedule.unit
    for affected, what in (
        (task.name == "sft" and task.template.completion_only, "the loss of some chats and templates"),
        (other_specials, "which special tokens these texts get"),
        (other_unit, "what these weights count: rows, unless you set mixture_unit=documents"),
    ):
        if affected:
            log.warning(
                "This state is from the first release. Since then we have corrected %s. No document is repeated or "
                "skipped, but the batches may differ: see the upgrade notes.",
                what,
            )
