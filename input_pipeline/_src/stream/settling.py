"""After a change of recipe, has the readers find what each open window had left, and tells all hosts."""

from concurrent.futures import Future
from typing import NamedTuple

from ..base import Json
from ..state import SavedSource, State, codec, settle_first_change
from ..windows import Cursor, WindowKey
from ..workers import Resources, WindowExecutor, WindowPlan
from .reader import tell_of_repeats, wait_for
from .sources import ListedSources
from .transport import Transport, on_all_hosts


class _OpenWindow(NamedTuple):
    source: int
    saved: SavedSource
    cursor: Cursor


def has_changes(state: State) -> bool:
    return any(source.changes for source in state.present_sources.values())


def settle(data: ListedSources, state: State, transport: Transport, resources: Resources) -> State:
    """Returns the state with no change left to work out. It is a collective."""
    while has_changes(state):
        state = _settle_first_changes(data, state, transport, resources)
    return state


def _settle_first_changes(
    data: ListedSources, state: State, transport: Transport, resources: Resources
) -> State:
    changed = {
        index: (name, saved)
        for index, (name, saved) in enumerate(state.present_sources.items())
        if saved.changes
    }
    windows = [
        _OpenWindow(index, saved, cursor)
        for index, (_, saved) in changed.items()
        for cursor in saved.changes[0].cursors
    ]
    readers = transport.readers
    mine = []
    if transport.index in readers:
        mine = windows[readers.index(transport.index) :: len(readers)]
    said = transport.gather(
        on_all_hosts(transport, lambda: _find_undelivered(data, mine, resources))
    )
    answers = (said[readers[i % len(readers)]][i // len(readers)] for i in range(len(windows)))

    settled = {}
    for index, (name, saved) in changed.items():
        own_answers = [next(answers) for _ in saved.changes[0].cursors]
        found = [None if each is None else codec.read_undelivered(each) for each in own_answers]
        settled[name] = settle_first_change(
            name, saved, data.scheduled[index].at(saved.progress.epoch), found
        )
        tell_of_repeats(settled[name].progress.repeated - saved.progress.repeated)
    return state.with_sources(settled)


def _find_undelivered(
    data: ListedSources, windows: list[_OpenWindow], resources: Resources
) -> list[Json]:
    executor = WindowExecutor(data.makers, resources)
    try:
        futures = [_submit(executor, data, window) for window in windows]
        found = [
            wait_for(future, data.metrics, data.settings, "the windows of the last step")
            for future in futures
        ]
    finally:
        executor.close()
    return [None if each is None else codec.write_undelivered(each) for each in found]


def _submit(executor: WindowExecutor, data: ListedSources, window: _OpenWindow) -> Future:
    bundle, number, row, checksum = window.cursor
    if not checksum:  # It has not been entered.
        nothing: Future = Future()
        nothing.set_result({})
        return nothing
    progress = window.saved.progress
    change = window.saved.changes[0]
    key = WindowKey(window.source, progress.epoch, change.join_factor, bundle, number)
    plan = WindowPlan(
        key, data.epoch_seed(progress.source_seed, progress.epoch), progress.remainders
    )
    return executor.find_undelivered(plan, change.recipe, row, checksum)
