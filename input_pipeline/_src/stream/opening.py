"""Lists an iterator's sources on the readers, and shares the listings with every host."""

import contextlib
import functools
import os

from ..base import ConfigError, HostMetrics, Json, StateError, order
from ..config import DataSettings, SourceSpec
from ..formats import FORMATS, IndexedFile, KnownFiles, ReadOptions
from ..sources import (
    ExcludedValues,
    LayoutSizes,
    Listing,
    SourceIdentity,
    TaskFactory,
    choose_rule,
    identity_of,
    list_source,
)
from ..state import State, TokenizerFacts
from ..storage import Storage, is_remote, local_path
from ..tasks import Task
from ..windows import WindowMaker, check_fraction
from .probing import make_tasks
from .reader import wait_for
from .sources import (
    ListedSource,
    ListedSources,
    UsedTokenizer,
    files_of,
    options_of,
    source_seed_of,
)
from .tokenizer_facts import tokenizer_facts
from .transport import Transport, on_all_hosts


class SourceOpener:
    """Starts listing in the background, at the revisions of the Hub that `state` has.

    The readers share out the sources. Each also lists those on its own disk, which may differ from the others'.
    """

    def __init__(
        self,
        settings: DataSettings,
        transport: Transport,
        storage: Storage,
        tasks: TaskFactory,
        state: State | None,
    ) -> None:
        self._settings, self._transport, self._storage, self._tasks = (
            settings,
            transport,
            storage,
            tasks,
        )
        self._specs, self._reads, self._layout_sizes = (
            settings.sources,
            transport.index in transport.readers,
            LayoutSizes(),
        )
        self._options = [options_of(spec, settings, storage) for spec in self._specs]
        self._saved = (
            {name: source.identity for name, source in state.sources.items()} if state else {}
        )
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
        mine = on_all_hosts(
            transport, lambda: {i: self._await(i) for i in self._futures if self._is_mine(i)}
        )
        listed = {i: {"paths": specs[i].paths, "listing": listing} for i, listing in mine.items()}
        message = {"listed": listed, "revision": self._tasks.tokenizer.revision}
        said = list(filter(None, transport.gather(message if mine else None)))
        self._tasks.pin(next((each["revision"] for each in said if each["revision"]), ""))
        shared = {int(i): entry for each in said for i, entry in each["listed"].items()}
        listings = [Listing.from_json(shared[i]["listing"]) for i in range(len(specs))]

        def open_here() -> tuple[list[Task], Json]:
            for i, spec in enumerate(specs):
                if i not in self._futures and tuple(shared[i]["paths"]) != spec.paths:
                    self._futures[i] = self._storage.pools.listers.submit(
                        self._list, i, listings[i].revision
                    )
                listings[i] = self._await(i) if i in self._futures else listings[i]
            tasks = list(map(self._tasks.make, specs, listings))
            storage.pools.listers.map(
                self._check_columns, zip(tasks, listings, self._options, strict=True)
            )
            for spec, options in zip(specs, self._options, strict=True):
                for exclusion in spec.exclusions:
                    if exclusion.path not in self._excluded:
                        self._excluded[exclusion.path] = ExcludedValues(exclusion, options)
            described = list(map(self._describe, tasks, listings))
            is_first = transport.index == transport.readers[0]
            return tasks, {
                "sources": described,
                "tokenizer": tokenizer_facts(tasks) if is_first else None,
            }

        tasks, described = on_all_hosts(transport, open_here if self._reads else lambda: ([], None))
        said = transport.gather(described)
        identities = self._compare([each and each["sources"] for each in said])
        facts = said[transport.readers[0]]["tokenizer"]
        sources = [
            ListedSource(
                spec=spec,
                options=self._options[i],
                listing=listings[i],
                identity=identities[i],
                long_records=choose_rule(spec.long_records, spec, listings[i], self._settings),
                task=tasks[i] if self._reads else None,
                excluded=self._excluded_of(spec),
            )
            for i, spec in enumerate(specs)
        ]
        tokenizer = UsedTokenizer(self._tasks.revision, facts and TokenizerFacts(*facts))
        # A reader may find only now that its tokenizer does not fit the data.
        lay_out = functools.partial(
            ListedSources, self._settings, sources, self._layout_sizes, tokenizer
        )
        return on_all_hosts(transport, lay_out, quick=True)

    def _excluded_of(self, spec: SourceSpec) -> list[ExcludedValues]:
        return [self._excluded[exclusion.path] for exclusion in spec.exclusions if self._reads]

    def _check_columns(self, source: tuple[Task, Listing, ReadOptions]) -> None:
        task, listing, options = source
        if (spec := task.inputs.spec).filters or spec.exclusions:
            files = files_of(spec, listing, options, self._settings, self._layout_sizes)
            WindowMaker.of(task, files, self._settings).check_columns()

    def _is_mine(self, index: int) -> bool:
        return (
            self._transport.readers[index % len(self._transport.readers)] == self._transport.index
        )

    def _list(self, index: int, revision: str) -> Listing:
        spec, options, settings = self._specs[index], self._options[index], self._settings
        fraction = spec.repetitions is not None and spec.repetitions.denominator > 1
        may_give_one_row_each = settings.packing.method == "none" and spec.may_count_rows_by_records
        count = (fraction and may_give_one_row_each) or settings.shuffle == "global"
        listing = list_source(spec, options, count, revision, self._known_files(spec))
        saved = self._saved.get(spec.name) if settings.new_files != "error" else None
        if saved and len(listing.files) > saved.file_count and not listing.earlier:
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
        from_starts = listing.format != "parquet" and any(
            file.sequential_parts for file in listing.files
        )
        if fraction and from_starts and settings.shuffle and self._is_mine(index):
            files = files_of(spec, listing, options, settings, self._layout_sizes)
            check_fraction(
                spec,
                files,
                order.seed_of(settings.seed, source_seed_of(spec), int(spec.repetitions or 0)),
            )
        with contextlib.suppress(
            Exception
        ):  # This loads the tokenizer early. `finish` reports what goes wrong.
            self._tasks.make(spec, listing)
        return listing

    def _known_files(self, spec: SourceSpec) -> list[KnownFiles]:
        """The saved sources that this one may have grown from: its own, or else those with no successor."""
        if spec.name in self._saved:
            candidates = [self._saved[spec.name]] if self._settings.new_files != "error" else []
        else:
            names = {each.name for each in self._specs}
            candidates = [identity for name, identity in self._saved.items() if name not in names]
        return [
            KnownFiles(each.files, each.file_count, each.bytes, spec.name in self._saved)
            for each in candidates
        ]

    def _await(self, index: int) -> Listing:
        return wait_for(
            self._futures[index], self._storage.metrics, self._settings, self._specs[index].key
        )

    def _describe(self, task: Task, listing: Listing) -> Json:
        probe = listing.probe(self._storage) if len(self._transport.readers) > 1 else ""
        identity = identity_of(task, listing, self._settings.token_files, self._settings.task.name)
        excluded = [int(values.hashes.sum()) for values in self._excluded_of(task.inputs.spec)]
        return {"identity": identity, "probe": probe, "excluded": excluded}

    def _compare(self, described: list[Json]) -> list[SourceIdentity]:
        """Checks that all the readers see the same data. `described` has an entry for each host."""
        first, *others = self._transport.readers
        for reader in others:
            hosts = (
                f"Hosts {self._transport.processes[first]} and {self._transport.processes[reader]}"
            )
            for spec, one, other in zip(
                self._specs, described[first], described[reader], strict=True
            ):
                for exclusion, ours, theirs in zip(
                    spec.exclusions, one["excluded"], other["excluded"], strict=True
                ):
                    if ours != theirs:
                        raise ConfigError(
                            f"{hosts} see different values in {exclusion.key}.values. Give every reader the same file."
                        )
                identities = [SourceIdentity(*each["identity"]) for each in (one, other)]
                if (
                    _differ(identities[0], identities[1])
                    or len({one["probe"], other["probe"]} - {""}) > 1
                ):
                    raise ConfigError(
                        f"{hosts} see different files or tokenizers for {spec.key}. Give every reader the same ones."
                    )
        return [SourceIdentity(*each["identity"]) for each in described[first]]


def _differ(one: SourceIdentity, other: SourceIdentity) -> bool:
    """One host may read from a store that gives checksums, and another from a copy on its disk."""
    if not one.checksums or not other.checksums:
        return one._replace(checksums="") != other._replace(checksums="")
    return one != other


def open_sources(
    settings: DataSettings, transport: Transport, state: State | None = None
) -> ListedSources:
    """For commands, which need no mesh."""
    return open_sides([settings], transport, state)[0]


def open_sides(
    sides: list[DataSettings], transport: Transport, state: State | None = None
) -> list[ListedSources]:
    """The sources of training, and then those of evaluation, whose batches have the same columns."""
    storage = Storage(sides[0].storage, HostMetrics())
    tasks, sides = make_tasks(sides, transport, storage)
    return [SourceOpener(settings, transport, storage, tasks, state).finish() for settings in sides]


def _is_local(spec: SourceSpec) -> bool:
    if spec.dataset_type == "hf" and spec.paths:
        return os.path.isdir(local_path(spec.paths[0]))
    paths = (
        [prefix for part in spec.megatron.parts for prefix in part.prefixes]
        if spec.megatron
        else spec.paths
    )
    return not paths or not all(map(is_remote, paths))
