"""The kinds of work that a reader hands out, and what runs them in any one process.

A job is a few hundred bytes that say what to do with a source. Its result depends on nothing else,
so it may run on a thread or in any worker, and may run again if a worker is lost.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..base import threads
from ..windows import (
    BufferBudget,
    LateRow,
    OpenBundle,
    Recipe,
    WindowMaker,
    WindowPlan,
    check_first_block,
    find_undelivered,
    load_late_fields,
    make_window,
)

WAITING_THREADS = 16  # A reader runs so many jobs beyond its cores, since some wait for storage.


class MakeWindow(NamedTuple):
    """Gives the `Window` of a plan."""

    plan: WindowPlan
    bundle_id: int  # Jobs with the same id may share open files.


class FindUndelivered(NamedTuple):
    """Makes a window under an earlier recipe, and gives what it has left from `row` on."""

    plan: WindowPlan
    recipe: Recipe
    row: int
    checksum: int


class LoadLateFields(NamedTuple):
    """Gives the words of one row's late fields, by their names."""

    row: LateRow


class CheckSource(NamedTuple):
    """Raises what a run would raise at the first block. Gives whether the source has a record."""


class CallFunction(NamedTuple):
    """Gives `function(maker, *arguments)`, for a command's own work on a source."""

    function: Callable[..., object]  # A worker imports it by its name.
    arguments: tuple[object, ...]


Job = MakeWindow | FindUndelivered | LoadLateFields | CheckSource | CallFunction


class JobRunner:
    """Keeps what the jobs of one process share. The reader's process has one, as each worker has.

    All jobs compute on the same few threads, one for each of the `cores`. That keeps them in order,
    and keeps the caches of the allocator and the tokenizer warm.
    """

    def __init__(self, cores: int, buffers: BufferBudget) -> None:
        self.buffers = buffers
        self._cores = threads.Pool("compute", cores)
        self._bundles: dict[int, OpenBundle] = {}

    def prepare(self, maker: WindowMaker, job: Job) -> Callable[[], Any]:
        """Returns the job's work, for any thread to do. Prepare a bundle's windows in order."""
        match job:
            case MakeWindow(plan, bundle_id):
                if bundle_id not in self._bundles:
                    self._bundles[bundle_id] = OpenBundle(maker, plan, self.buffers, self._cores)
                bundle = self._bundles[bundle_id]
                bundle.expect(plan.key)
                return functools.partial(make_window, bundle, plan)
            case FindUndelivered():
                return functools.partial(self._find_undelivered, maker, job)
            case LoadLateFields():
                return functools.partial(self._load_late_fields, maker, job)
            case CheckSource():
                return functools.partial(check_first_block, maker, self._cores)
            case CallFunction(function, arguments):
                return functools.partial(function, maker, *arguments)

    def close_bundles(self, bundle_ids: Iterable[int]) -> None:
        """Closes their files, and stops the work on their windows."""
        for bundle_id in bundle_ids:
            bundle = self._bundles.pop(bundle_id, None)
            if bundle:
                bundle.is_wanted = False

    def release_bundle(self, bundle_id: int) -> None:
        """Closes a bundle's files once the windows that are under way are done."""
        self._bundles.pop(bundle_id, None)

    def close(self) -> None:
        self.close_bundles(list(self._bundles))
        self._cores.close(wait_s=0.1)

    def _find_undelivered(self, maker: WindowMaker, job: FindUndelivered) -> object:
        bundle = OpenBundle(maker.under(job.recipe), job.plan, self.buffers, self._cores)
        return find_undelivered(bundle, job.plan, job.row, job.checksum)

    def _load_late_fields(self, maker: WindowMaker, job: LoadLateFields) -> object:
        return self._cores.submit(load_late_fields, maker, job.row).result()
