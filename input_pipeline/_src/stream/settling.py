"""After a change of recipe, has the readers find what each open window had left."""

from concurrent.futures import Future
from typing import NamedTuple

from ..base import Json
from ..state import SavedSource, State, codec, settle_first_change
from ..windows import Cursor, Place, Undelivered, WindowKey, WindowPlan
from ..workers import Resources, WindowExecutor
from .reader import tell_of_repeats, wait_for
from .sources import ListedSources
from .transport import Transport, on_all_hosts, reader_for

_Found = dict[Place, Undelivered] | None
"""What a window has left, or None if its rows are not what they were."""


class _OpenWindow(NamedTuple):
    source: int
    saved: SavedSource
    cursor: Cursor


def has_changes(state: State) -> bool:
    """Whether the state has a change of recipe whose remainders are not known yet."""
    return any(source.changes for source in state.present_sources.values())


def settle(data: ListedSources, state: State, transport: Transport, resources: Resources) -> State:
    """Returns the state with no change left to work out. It is a collective."""
    while has_changes(state):
        state = _settle_first_changes(data, state, transport, resources)
    return state


def _settle_first_changes(
    data: ListedSources, state: State, transport: Transport, resources: Resources
) -> State:
    sources = list(state.present_sources.items())
    windows = [
        _OpenWindow(index, saved, cursor)
        for index, (_, saved) in enumerate(sources)
        if saved.changes
        for cursor in saved.changes[0].cursors
    ]
    found = iter(_find_on_all_readers(data, windows, transport, resources))
    settled = {}
    for index, (name, saved) in enumerate(sources):
        if saved.changes:
            own = [next(found) for _ in saved.changes[0].cursors]
            scheduled = data.scheduled[index].at(saved.progress.epoch)
            settled[name] = settle_first_change(name, saved, scheduled, own)
            tell_of_repeats(settled[name].progress.repeated - saved.progress.repeated)
    return state.with_sources(settled)


def _find_on_all_readers(
    data: ListedSources, windows: list[_OpenWindow], transport: Transport, resources: Resources
) -> list[_Found]:
    """Shares the windows among the readers, and gives every host all the answers."""
    readers = [reader_for(transport, index) for index in range(len(windows))]
    own = [window for i, window in enumerate(windows) if readers[i] == transport.index]
    own_answers = on_all_hosts(transport, lambda: _find_here(data, own, resources))
    answers_by_host = [iter(answers) for answers in transport.gather(own_answers)]
    answers = [next(answers_by_host[reader]) for reader in readers]
    return [None if each is None else codec.read_undelivered(each) for each in answers]


def _find_here(data: ListedSources, windows: list[_OpenWindow], resources: Resources) -> list[Json]:
    executor = data.new_executor(resources)
    futures = [_submit(executor, data, window) for window in windows]
    try:
        what = "the windows of the last step"
        found = [wait_for(future, data.metrics, data.settings, what) for future in futures]
    finally:
        for future in futures:
            future.cancel()
    return [None if each is None else codec.write_undelivered(each) for each in found]


def _submit(executor: WindowExecutor, data: ListedSources, window: _OpenWindow) -> Future[_Found]:
    bundle, number, row, checksum = window.cursor
    if not checksum:  # It has not been entered, so all of it is left.
        nothing: Future[_Found] = Future()
        nothing.set_result({})
        return nothing
    progress = window.saved.progress
    change = window.saved.changes[0]
    plan = WindowPlan(
        key=WindowKey(window.source, progress.epoch, change.join_factor, bundle, number),
        epoch_seed=data.epoch_seed(progress.source_seed, progress.epoch),
        remainders=progress.remainders,
    )
    return executor.find_undelivered(plan, change.recipe, row, checksum)
