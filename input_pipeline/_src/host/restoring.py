"""Fits a saved state to the data as it is listed now, and warns of what will differ."""

import dataclasses
import operator

from ..base import log
from ..config import Batching
from ..schedule import State, resume
from .sources import Identities, ListedSources


def has_other_revisions(data: ListedSources, state: State) -> bool:
    """Whether a state is pinned to another revision of the Hub than the one that was listed."""
    known = (source for source in data.sources if source.spec.name in state.sources)
    pairs = [(state.sources[source.spec.name].identity.revision, source.listing.revision) for source in known]
    pairs.append((state.tokenizer_revision, data.tokenizer_revision))
    return any(saved and listed and saved != listed for saved, listed in pairs)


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
    data = listed
    if saved.geometry != listed.geometry or any(map(operator.is_not, sources, listed.sources)):
        data = ListedSources(listed.settings, sources, saved.geometry, listed.tokenizer_revision)
    state = resume(data.beginning(), dataclasses.replace(saved, sources=entries))
    _warn_of_other_batches(saved, data.settings.schedule.batching)
    if saved.from_format_1:
        _warn_of_corrections(listed)
    return data, state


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
