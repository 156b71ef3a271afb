"""A source whose files have been listed."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..base import order
from ..config import DataSettings, Shuffle, SourceSpec, TaskSettings
from ..formats import LazyDataset, ReadOptions, WantedColumns, stored_names
from ..storage import Storage
from ..tasks import OPTIONAL_COLUMNS, Task, mask_of
from .exclusions import ExcludedValues
from .identity import SourceIdentity, identity_of
from .layout import Layout, LayoutSizes
from .listing import Listing
from .row_rules import choose_rule


@dataclass(frozen=True, eq=False)
class Source:
    """One entry of the mixture, with all that decides its rows.

    An epoch keeps the layout that it began with. If a run resumes with more files or another row
    length, `next_layout` therefore takes over only at `next_layout_epoch`.
    """

    spec: SourceSpec  # what the keys say about it
    settings: DataSettings  # of the iterator that it belongs to
    layout: Layout
    identity: SourceIdentity  # by which a state knows it again
    long_records: str  # the rule that holds for it
    dataset: Callable[[], Sequence[object]]  # gives its `grain.MapDataset`, if it is one
    task: Task | None  # None on a host that does not read
    excluded: Sequence[ExcludedValues] = ()  # for each of its exclusions; only on a reader
    next_layout: Layout | None = None
    next_layout_epoch: int = 0

    @classmethod
    def of(
        cls,
        spec: SourceSpec,
        settings: DataSettings,
        listing: Listing,
        task: Task | None,
        *,
        sizes: LayoutSizes | None = None,
        identity: SourceIdentity | None = None,
        dataset: Callable[[], Sequence[object]] | None = None,
    ) -> "Source":
        """Lays a listing out for a new run. Without a task, it must be given the identity."""
        if identity is None:
            assert task is not None
            identity = identity_of(task, listing, settings.token_files, settings.task.name)
            shuffle = shuffle_of(spec, settings)
            if shuffle != settings.shuffle and spec.dataset is None:
                identity = identity._replace(reading=identity.reading | {"data_shuffle": shuffle})
        return cls(
            spec=spec,
            settings=settings,
            layout=first_layout(spec, settings, listing, sizes or LayoutSizes()),
            identity=identity,
            long_records=choose_rule(spec.long_records, spec, listing, settings),
            dataset=dataset or LazyDataset(spec.dataset, spec.key),
            task=task,
        )

    @property
    def listing(self) -> Listing:
        return self.layout.listing

    def layout_at(self, epoch: int) -> Layout:
        if self.next_layout and epoch >= self.next_layout_epoch:
            return self.next_layout
        return self.layout

    def laid_out(
        self,
        *,
        listing: Listing | None = None,
        row_length: int | None = None,
        sizes: LayoutSizes | None = None,
    ) -> "Source":
        """Returns the source with one layout for all epochs, in which the given things differ."""
        layout = Layout(
            listing=listing or self.layout.listing,
            row_length=row_length or self.layout.row_length,
            shuffle=self.layout.shuffle,
            sizes=sizes or self.layout.sizes,
        )
        return dataclasses.replace(self, layout=layout, next_layout=None)

    @property
    def runs_user_code(self) -> bool:
        spec = self.spec
        is_dataset = spec.dataset is not None
        has_formatter = bool(self.settings.task.formatter_path)
        return bool(spec.transforms) or spec.has_user_task or is_dataset or has_formatter

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what a worker has no use for: the weight and the other sources."""
        state = dict(vars(self))
        dataset = state.pop("dataset")
        spec = self.spec._replace(weight=None)
        if spec.dataset is not None:
            spec = spec._replace(dataset=dataset())  # so that a factory is called only once
        return state | {"spec": spec, "settings": self.settings._replace(sources=[])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec = state["spec"]
        vars(self).update(state, dataset=LazyDataset(spec.dataset, spec.key))


def first_layout(
    spec: SourceSpec, settings: DataSettings, listing: Listing, sizes: LayoutSizes
) -> Layout:
    """Returns the layout that a new run gives to these files."""
    return Layout(listing, settings.task.of(spec).row_length, shuffle_of(spec, settings), sizes)


def shuffle_of(spec: SourceSpec, settings: DataSettings) -> Shuffle:
    """Returns how a source is shuffled: as the config says, unless it says otherwise itself."""
    if not settings.shuffle:
        return None
    if spec.dataset is not None or spec.data_shuffle == "global":
        return "global"
    if spec.data_shuffle:
        return "block"
    return settings.shuffle


def source_seed_of(spec: SourceSpec) -> int:
    """Returns the number that makes one source's order unlike another's."""
    return order.seed_of(spec.source_seed) >> 32


def options_of(spec: SourceSpec, settings: DataSettings, storage: Storage) -> ReadOptions:
    """Returns what a format needs to know to read a source's files."""
    task = settings.task.of(spec)
    return ReadOptions(
        storage=storage,
        columns=wanted_columns(spec, task),
        row_length=task.row_length,
        token_files=settings.token_files,
        dataset=LazyDataset(spec.dataset, spec.key),
        filters=spec.filters,
        file_options=spec.file_options,
    )


def wanted_columns(spec: SourceSpec, settings: TaskSettings) -> WantedColumns:
    """Returns the columns to read. Blocks are sized by the `names`, which have the large ones."""
    names: tuple[str, ...] | None = (*spec.columns, *spec.image_columns)
    runs_user_code = spec.transforms or settings.formatter_path or spec.has_user_task
    has_preset_task = settings.name == spec.preset.task_name
    if runs_user_code or (has_preset_task and spec.preset.reads_all_columns):
        names = None  # all that a record has

    extra: list[str] = []
    if not spec.tokenize:
        extra += map(mask_of, spec.columns)
    if settings.name == "dpo" or (settings.name in ("sft", "prompts") and spec.tokenize):
        extra += OPTIONAL_COLUMNS
    extra += settings.extra_columns
    for group in spec.filters:
        for condition in group:
            extra += stored_names(condition.column)
    for exclusion in spec.exclusions:
        extra += stored_names(exclusion.column)
    return WantedColumns(names, spec.columns[0], tuple(dict.fromkeys(extra)))
