"""Lists an iterator's sources on the readers, and shares the listings with every host."""

import concurrent.futures
import contextlib
import itertools
import os

from ..base import ConfigError, DataError, HostMetrics, Json, StateError, order
from ..config import DataSettings, SourceSpec
from ..formats import FORMATS, IndexedFile, KnownFiles, Listing, ReadOptions, list_source
from ..schedule import SourceIdentity, State
from ..storage import Storage, is_remote, local_path
from ..tasks import Task, TaskFactory
from ..windows import ExcludedValues, Geometry, WindowMaker, check_fraction
from .probing import make_tasks
from .sources import Identities, ListedSource, ListedSources, files_of, identities_of, options_of, salt_of
from .transport import Transport, on_all_hosts


class SourceOpener:
    """Starts listing in the background, at the revisions of the Hub that `state` has.

    The readers share out the sources. Each also lists those on its own disk, which may differ from the others'.
    """

    def __init__(
        self, settings: DataSettings, transport: Transport, storage: Storage, tasks: TaskFactory, state: State | None
    ) -> None:
        self._settings, self._transport, self._storage, self._tasks = settings, transport, storage, tasks
        self._specs, self._reads, self._geometry = settings.sources, transport.index in transport.readers, Geometry()
        self._options = [options_of(spec, settings, storage) for spec in self._specs]
        self._saved = {name: source.identity for name, source in state.sources.items()} if state else {}
        self._excluded: dict[str, ExcludedValues] = {}  # by path, since sources often share them
        tasks.pin(state.tokenizer_revision if state else "")
        self._futures = {
            i: storage.pools.listers.submit(
                self._list, i, saved.revision if (saved := self._saved.get(spec.name)) else ""
            )
            for i, spec in enumerate(self._specs)
            if self._is_mine(i) or (self._reads and _is_local(spec))
        }

    def finish(self) -> ListedSources:
        """A collective. Every reader makes its tasks, and they check that they all see the same data."""
        transport, specs, storage = self._transport, self._specs, self._storage
        mine = on_all_hosts(transport, lambda: {i: self._await(i) for i in self._futures if self._is_mine(i)})
        listed = {i: {"paths": specs[i].paths, "listing": listing} for i, listing in mine.items()}
        message = {"listed": listed, "revision": self._tasks.tokenizer.revision}
        said = list(filter(None, transport.gather(message if mine else None)))
        self._tasks.pin(next((each["revision"] for each in said if each["revision"]), ""))
        shared = {int(i): entry for each in said for i, entry in each["listed"].items()}
        listings = [Listing.from_json(shared[i]["listing"]) for i in range(len(specs))]

        def open_here() -> tuple[list[Task], Json]:
            for i, spec in enumerate(specs):
                if i not in self._futures and tuple(shared[i]["paths"]) != spec.paths:
                    self._futures[i] = self._storage.pools.listers.submit(self._list, i, listings[i].revision)
                listings[i] = self._await(i) if i in self._futures else listings[i]
            tasks = list(map(self._tasks.make, specs, listings))
            storage.pools.listers.map(self._check_columns, zip(tasks, listings, self._options, strict=True))
            for spec, options in zip(specs, self._options, strict=True):
                if spec.exclusion and spec.exclusion.path not in self._excluded:
                    self._excluded[spec.exclusion.path] = ExcludedValues(spec.exclusion, options)
            return tasks, list(map(self._describe, tasks, listings))

        tasks, described = on_all_hosts(transport, open_here if self._reads else lambda: ([], None))
        identities = self._compare(transport.gather(described))
        own = tasks or itertools.repeat(None), map(self._excluded_of, specs)
        sources = map(ListedSource, specs, self._options, listings, identities, *own)
        return ListedSources(self._settings, list(sources), self._geometry, self._tasks.revision)

    def _excluded_of(self, spec: SourceSpec) -> ExcludedValues | None:
        return self._excluded.get(spec.exclusion.path) if spec.exclusion else None

    def _check_columns(self, source: tuple[Task, Listing, ReadOptions]) -> None:
        task, listing, options = source
        if (spec := task.inputs.spec).filters or spec.exclusion:
            files = files_of(spec, listing, options, self._settings, self._geometry)
            WindowMaker.of(task, files, self._settings, None).check_columns()

    def _is_mine(self, index: int) -> bool:
        return self._transport.readers[index % len(self._transport.readers)] == self._transport.index

    def _list(self, index: int, revision: str) -> Listing:
        spec, options, settings = self._specs[index], self._options[index], self._settings
        fraction = spec.repetitions is not None and spec.repetitions.denominator > 1
        count = (fraction and settings.packing.one_row_each) or settings.shuffle == "global"
        saved = self._saved.get(spec.name) if settings.new_files != "error" else None
        listing = list_source(
            spec, options, count, revision, saved and KnownFiles(saved.files, saved.file_count, saved.bytes)
        )
        if saved and len(listing.files) > saved.file_count and not listing.earlier and not listing.with_excluded:
            raise StateError(
                f"The source {spec.name!r} has more files than when this state was saved, but the {saved.file_count} "
                "that it had are not found among them. One was removed or rewritten; or the new ones are neither the "
                "youngest nor neighbours by name. Restore the files, or make the new ones a source of their own."
            )
        if settings.shuffle == "global" and not issubclass(FORMATS[listing.format], IndexedFile):
            raise ConfigError(
                f"data_shuffle=global needs an index of records, and the {listing.format} files of {spec.key} have "
                "none. Set data_shuffle=block, or convert them with `input-pipeline prepare`."
            )
        if listing.format == "npy" and settings.packing.method == "none":
            raise ConfigError(
                f"packing=false needs documents, but {spec.key} is a token file that has none. Remove it."
            )
        from_starts = listing.format != "parquet" and any(file.sequential_parts for file in listing.files)
        if fraction and from_starts and settings.shuffle and self._is_mine(index):
            files = files_of(spec, listing, options, settings, self._geometry)
            check_fraction(spec, files, order.seed_of(settings.seed, salt_of(spec), int(spec.repetitions or 0)))
        with contextlib.suppress(Exception):  # This loads the tokenizer early. `finish` reports what goes wrong.
            self._tasks.make(spec, listing)
        return listing

    def _await(self, index: int) -> Listing:
        metrics, timeout_s = self._storage.metrics, self._settings.storage.stall_timeout_s
        work = metrics.work_done()
        while concurrent.futures.wait([self._futures[index]], timeout_s).not_done:
            if work == (work := metrics.work_done()):
                raise DataError(
                    f"Opening {metrics.oldest_read() or self._specs[index].key} has made no progress for "
                    f"data_stall_timeout_s={timeout_s:g}. Check the storage, or raise the timeout."
                )
        return self._futures[index].result()

    def _describe(self, task: Task, listing: Listing) -> Json:
        probe = listing.probe(self._storage) if len(self._transport.readers) > 1 else ""
        identities = identities_of(task, listing, self._settings.token_files, self._settings.task.name)
        excluded = self._excluded_of(task.inputs.spec)
        return identities._asdict() | {"probe": probe, "excluded": excluded and int(excluded.hashes.sum())}

    def _compare(self, described: list[Json]) -> list[Identities]:
        processes, (first, *others) = self._transport.processes, self._transport.readers
        for reader in others:
            for spec, one, other in zip(self._specs, described[first], described[reader], strict=True):
                if one["excluded"] != other["excluded"] and spec.exclusion:
                    raise ConfigError(
                        f"Hosts {processes[first]} and {processes[reader]} see different values in "
                        f"{spec.exclusion.key}.values. Give every reader the same file."
                    )
                if one["now"] != other["now"] or len({one["probe"], other["probe"]} - {""}) > 1:
                    raise ConfigError(
                        f"Hosts {processes[first]} and {processes[reader]} see different files or tokenizers for "
                        f"{spec.key}. Give every reader the same ones."
                    )
        return [Identities(SourceIdentity(*one["now"]), SourceIdentity(*one["format_1"])) for one in described[first]]


def open_sources(settings: DataSettings, transport: Transport, state: State | None = None) -> ListedSources:
    """For commands, which need no mesh."""
    return open_sides([settings], transport, state)[0]


def open_sides(sides: list[DataSettings], transport: Transport, state: State | None = None) -> list[ListedSources]:
    """The sources of training, and then those of evaluation, whose batches have the same columns."""
    storage = Storage(sides[0].storage, HostMetrics())
    tasks, sides = make_tasks(sides, transport, storage)
    return [SourceOpener(settings, transport, storage, tasks, state).finish() for settings in sides]


def _is_local(spec: SourceSpec) -> bool:
    if spec.dataset_type == "hf" and spec.paths:
        return os.path.isdir(local_path(spec.paths[0]))
    paths = [prefix for part in spec.megatron.parts for prefix in part.prefixes] if spec.megatron else spec.paths
    return not paths or not all(map(is_remote, paths))
