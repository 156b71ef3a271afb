"""Lists an iterator's sources on the readers, and gives every host the same listed sources."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ..base import ConfigError, HostMetrics, Json, StateError, order
from ..config import DataSettings, SourceSpec
from ..formats import FORMATS, IndexedFile, KnownFiles
from ..sources import (
    UNPACKED,
    ExcludedValues,
    LayoutSizes,
    Listing,
    Source,
    SourceIdentity,
    TaskFactory,
    list_with_access,
    options_of,
    shuffle_of,
    unpack_here,
)
from ..state import State, TokenizerFacts
from ..storage import Storage, is_remote, local_path
from ..tasks import Task
from ..windows import WindowMaker
from .access import SavedAccess
from .agreement import agreed_identities, describe_source
from .probing import make_tasks
from .reader import wait_for
from .slow_start import SlowStart, some_of
from .sources import ListedSources, UsedTokenizer
from .tokenizer_facts import tokenizer_facts
from .transport import Transport, on_all_hosts, reader_for


class _SharedListing(NamedTuple):
    listing: Listing
    paths: tuple[str, ...]  # as the reader that listed it names them


class SourceOpener:
    """Starts listing in the background. With a `state`, it lists the Hub at that state's revisions.

    The readers share out the sources. Each also lists those on its own disk, which may differ from
    the others' disks. `access` overrules the state's, for the sources that it names.
    """

    def __init__(
        self,
        settings: DataSettings,
        transport: Transport,
        storage: Storage,
        tasks: TaskFactory,
        state: State | None,
        access: Mapping[str, str] | None = None,
    ) -> None:
        self._settings = settings
        self._transport = transport
        self._storage = storage
        self._tasks = tasks
        self._specs = settings.sources
        self._is_reader = transport.index in transport.readers
        self._layout_sizes = LayoutSizes().for_mixture(len(self._specs))
        self._options = [options_of(spec, settings, storage) for spec in self._specs]
        self._excluded: dict[str, ExcludedValues] = {}  # by path, since sources often share them
        self._names = {spec.name for spec in self._specs}
        self._given_access = access or {}
        self._saved_access = SavedAccess(state, self._names)
        self._saved: dict[str, SourceIdentity] = {}
        if state:
            self._saved = {name: source.identity for name, source in state.sources.items()}
            tasks.pin(state.tokenizer_revision)
        self._slow_start = SlowStart(storage.metrics)
        self._slow_start.begin()
        self._listing: dict[int, Future[Listing]] = {}  # by the index of the source
        for index, spec in enumerate(self._specs):
            if self._is_mine(index) or (self._is_reader and _is_local(spec)):
                self._start_listing(index, self._saved_revision(spec))

    def finish(self) -> ListedSources:
        """Returns the sources, once the readers have seen that they agree. It is a collective."""
        transport = self._transport
        shared = self._share_listings()
        opened = on_all_hosts(transport, lambda: self._open_here(shared))
        descriptions = transport.gather(opened.description)
        identities = agreed_identities(transport, self._specs, descriptions)
        facts = descriptions[transport.readers[0]]["tokenizer"]
        tokenizer = UsedTokenizer(self._tasks.revision, facts and TokenizerFacts(*facts))

        def lay_out() -> ListedSources:
            sources = []
            for index, identity in enumerate(identities):
                if self._is_reader:
                    sources.append(dataclasses.replace(opened.sources[index], identity=identity))
                else:
                    sources.append(self._source(index, shared[index].listing, None, identity))
            return ListedSources(self._settings, sources, tokenizer, self._storage)

        # A reader may find only now that its tokenizer does not fit the data.
        return on_all_hosts(transport, lay_out, quick=True)

    def _share_listings(self) -> list[_SharedListing]:
        """Gives every host every listing, and the revision of a tokenizer on the Hub."""

        def await_own() -> dict[int, Json]:
            return {
                index: {"paths": self._specs[index].paths, "listing": self._await(index)}
                for index in self._listing
                if self._is_mine(index)
            }

        own = on_all_hosts(self._transport, await_own)
        message = None
        if own:
            message = {"listed": own, "revision": self._tasks.tokenizer.revision}
        messages = [each for each in self._transport.gather(message) if each]
        self._tasks.pin(next((each["revision"] for each in messages if each["revision"]), ""))
        listed = {int(i): entry for each in messages for i, entry in each["listed"].items()}
        return [
            _SharedListing(Listing.from_json(listed[i]["listing"]), tuple(listed[i]["paths"]))
            for i in range(len(self._specs))
        ]

    def _open_here(self, shared: list[_SharedListing]) -> "_Opened":
        """On a reader, makes each source's task and tries its filters."""
        if not self._is_reader:
            return _Opened(sources=[], description=None)
        listings = [self._own_listing(index, each) for index, each in enumerate(shared)]
        self._unpack_here(listings)
        tasks = list(map(self._tasks.make, self._specs, listings))
        sources = [self._source(i, listings[i], task) for i, task in enumerate(tasks)]
        self._storage.pools.listers.map(self._check_columns, sources)
        sources = [self._with_excluded_values(i, source) for i, source in enumerate(sources)]
        description: Json = {
            "sources": [describe_source(each, self._storage, self._transport) for each in sources],
            "tokenizer": None,
        }
        if self._transport.index == self._transport.readers[0]:
            description["tokenizer"] = tokenizer_facts(tasks)
        return _Opened(sources, description)

    def _own_listing(self, index: int, shared: _SharedListing) -> Listing:
        """Returns the shared listing, unless this host has its own copy of the files."""
        if index not in self._listing and shared.paths != self._specs[index].paths:
            self._start_listing(index, shared.listing.revision)
        if index in self._listing:
            return self._await(index)
        return shared.listing

    def _unpack_here(self, listings: list[Listing]) -> None:
        """Makes the copies that this reader lacks, so that no window has to wait for one."""
        pool = self._storage.pools.listers
        copying = {
            index: pool.submit(unpack_here, listing, self._options[index])
            for index, listing in enumerate(listings)
            if index not in self._listing and listing.access == UNPACKED
        }
        for index, future in copying.items():
            wait_for(future, self._storage.metrics, self._settings, self._specs[index].key)

    def _source(
        self,
        index: int,
        listing: Listing,
        task: Task | None,
        identity: SourceIdentity | None = None,
    ) -> Source:
        return Source.of(
            self._specs[index],
            self._settings,
            listing,
            task,
            sizes=self._layout_sizes,
            identity=identity,
            dataset=self._options[index].dataset,
        )

    def _check_columns(self, source: Source) -> None:
        if source.spec.filters or source.spec.exclusions:
            WindowMaker(source, source.layout, self._storage).check_columns()

    def _with_excluded_values(self, index: int, source: Source) -> Source:
        excluded = []
        for exclusion in source.spec.exclusions:
            if exclusion.path not in self._excluded:
                self._excluded[exclusion.path] = ExcludedValues(exclusion, self._options[index])
            excluded.append(self._excluded[exclusion.path])
        if not excluded:
            return source
        columns = [exclusion.column for exclusion in source.spec.exclusions]
        fingerprint = order.fingerprint(columns, [int(each.hashes.sum()) for each in excluded])
        identity = source.identity._replace(excluded=fingerprint[:8])
        return dataclasses.replace(source, excluded=excluded, identity=identity)

    def _is_mine(self, index: int) -> bool:
        return reader_for(self._transport, index) == self._transport.index

    def _saved_revision(self, spec: SourceSpec) -> str:
        if spec.name in self._saved:
            return self._saved[spec.name].revision
        return ""

    def _start_listing(self, index: int, revision: str) -> None:
        self._listing[index] = self._storage.pools.listers.submit(self._list, index, revision)

    def _await(self, index: int) -> Listing:
        key = self._specs[index].key
        tell = functools.partial(self._slow_start.tell, self._describe_listing)
        return wait_for(self._listing[index], self._storage.metrics, self._settings, key, tell)

    def _describe_listing(self) -> str:
        names = [self._specs[i].name for i, future in self._listing.items() if not future.done()]
        return f"listing and opening {some_of(names)}"

    def _list(self, index: int, revision: str) -> Listing:
        spec = self._specs[index]
        access = self._given_access.get(spec.name) or self._saved_access.of(spec.name)
        listing = self._list_with(index, revision, access)
        access = access or self._saved_access.of(spec.name, listing)
        if access and access != listing.access:  # It turns out to be a saved source, renamed.
            listing = self._list_with(index, revision, access)
        self._check_saved_files_are_found(spec, listing)
        _check_format(spec, listing, self._settings)
        # This loads the tokenizer while other sources are listed. `finish` reports any fault.
        with contextlib.suppress(Exception):
            self._tasks.make(spec, listing)
        return listing

    def _list_with(self, index: int, revision: str, access: str | None) -> Listing:
        spec = self._specs[index]
        settings = self._settings
        may_give_a_row_each = settings.packing.method == "none" and spec.may_count_rows_by_records
        is_global = shuffle_of(spec, settings) == "global"
        return list_with_access(
            spec,
            settings,
            self._options[index],
            access,
            count=is_global
            or spec.slices_by_records
            or (spec.has_fraction and may_give_a_row_each),
            revision=revision,
            known=self._known_files(spec),
        )

    def _known_files(self, spec: SourceSpec) -> list[KnownFiles]:
        """Returns the saved sources that this one may have grown from.

        That is its own, or for a new name any whose name the config no longer has.
        """
        is_own = spec.name in self._saved
        if not is_own:
            names = self._names
            candidates = [identity for name, identity in self._saved.items() if name not in names]
        elif self._settings.new_files == "error":
            candidates = []
        else:
            candidates = [self._saved[spec.name]]
        return [KnownFiles(each.files, each.file_count, each.bytes, is_own) for each in candidates]

    def _check_saved_files_are_found(self, spec: SourceSpec, listing: Listing) -> None:
        saved = self._saved.get(spec.name)
        if saved is None or self._settings.new_files == "error":
            return
        if len(listing.files) > saved.file_count and not listing.earlier:
            raise StateError(
                f"The source {spec.name!r} has more files than when this state was saved, but the "
                f"{saved.file_count} that it had are not found among them. One was removed or "
                "rewritten; or the new ones are neither the youngest nor neighbours by name. "
                "Restore the files, or make the new ones a source of their own."
            )


class _Opened(NamedTuple):
    """What one host has opened. One that does not read has nothing."""

    sources: list[Source]
    description: Json  # for the other hosts


def open_sources(
    settings: DataSettings, transport: Transport, state: State | None = None
) -> ListedSources:
    """Lists the sources of one iterator, for a command that needs no mesh."""
    return open_all_sources([settings], transport, state)[0]


def open_all_sources(
    iterators: Sequence[DataSettings], transport: Transport, state: State | None = None
) -> list[ListedSources]:
    """Lists the sources of training, and then those of evaluation, which has the same columns."""
    storage = Storage(iterators[0].storage, HostMetrics())
    tasks, fitted = make_tasks(iterators, transport, storage)
    opened = []
    access: dict[str, str] = {}  # of training's sources, whose held-out parts must be cut alike
    for settings in fitted:
        held_out = {spec.name for spec in settings.sources if spec.is_held_out}
        given = {name: access[name] for name in held_out & access.keys()}
        data = SourceOpener(settings, transport, storage, tasks, state, given).finish()
        access = {source.spec.name: source.listing.access for source in data.sources}
        opened.append(data)
    return opened


def _check_format(spec: SourceSpec, listing: Listing, settings: DataSettings) -> None:
    if shuffle_of(spec, settings) == "global" and not issubclass(
        FORMATS[listing.format], IndexedFile
    ):
        raise ConfigError(
            f"data_shuffle=global needs an index of records, and the {listing.format} files of "
            f"{spec.key} have none. Set data_shuffle=block, or convert them with "
            "`input-pipeline prepare`."
        )
    if listing.format == "npy" and settings.packing.method == "none":
        raise ConfigError(
            f"packing=false needs documents, but {spec.key} is a token file that has none. "
            "Remove it."
        )


def _is_local(spec: SourceSpec) -> bool:
    """Whether any of a source's data is on this host's disk or in its memory."""
    if spec.dataset_type == "hf" and spec.paths:
        return os.path.isdir(local_path(spec.paths[0]))
    paths = spec.preset.paths_of(spec)
    return not paths or not all(map(is_remote, paths))
