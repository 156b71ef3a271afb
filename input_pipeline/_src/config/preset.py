"""The one seam between the core and its special cases.

A preset is a set of rules that a few keys switch on, such as another project's order of rows. The
core calls the hooks of `Preset` and never asks which preset it has. To add one, declare its keys in
`config/keys.py`. Then write a subclass in the folder `presets`, override the hooks that it needs,
and put it in the list `PRESETS` there.

This is the only module that looks ahead in the order of the folders: for the types in the hooks'
signatures, and for that list.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from .keys import Config, Keys

if TYPE_CHECKING:
    from ..formats import FileInfo, ReadOptions, Record
    from ..rows import RowRules
    from ..sources import Listing
    from ..tasks import Task
    from ..tokenizers import TokenizerLoader
    from ..windows import WindowMaker
    from .settings import DataSettings
    from .source_spec import SourceSpec


class Shuffling(NamedTuple):
    """Whether an iterator shuffles its records, and the seed of all its random choices."""

    is_enabled: bool
    seed: int


class IdleKeys(NamedTuple):
    """Keys that have no effect in a run, and why."""

    keys: Sequence[str]
    reason: str


@dataclasses.dataclass(frozen=True)
class Preset:
    """The hooks of a preset, in the order in which a run calls them. The defaults change nothing.

    A run has one preset, or else this base class. Each of its sources holds an instance, as
    `SourceSpec.preset`. A subclass is a frozen dataclass of plain values, since it is pickled for
    the worker processes.
    """

    task_name: ClassVar[str] = ""
    """The name of the task that `make_task` gives, which a state records. "" if it has none."""
    has_own_rows: ClassVar[bool] = False
    """Whether it names the run's one source itself, and cuts rows from one long run of tokens."""
    describes_own_files: ClassVar[bool] = False
    """Whether `list_files` gives a finished listing, and not only the files' names and sizes."""
    reads_all_columns: ClassVar[bool] = False
    """Whether its task needs more of a record than the data columns."""
    evaluation_inherits: ClassVar[bool] = True
    """Whether `eval_data_columns` and the like follow the keys of training unless they are set."""
    why_not_prepared: ClassVar[str] = ""
    """The error with which `prepare` refuses it, or "" if it does not."""

    # ---- The config. These are class methods, since no instance exists yet. ----

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        """Tells whether the keys switch this preset on."""
        return False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Checks the preset's keys, and keeps what the later hooks need of them."""
        return cls()

    @classmethod
    def never_ends(cls, config: Config) -> bool:
        """Tells whether training goes on for ever, whatever `stop_criterion` says."""
        return False

    @classmethod
    def check_keys(cls, config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
        """Refuses keys that would choose other data than is read. Called even if not chosen."""

    @classmethod
    def idle_keys(cls, config: Config, sources: Sequence[SourceSpec]) -> Iterable[IdleKeys]:
        """Gives the keys that have no effect in this run. Called even if not chosen."""
        return ()

    @classmethod
    def shown_to_maxtext(cls, keys: Keys) -> Keys:
        """Returns values that pass MaxText's own checks of `keys`. Called even if not chosen."""
        return {}

    # ---- The settings ----

    def name_source(self, config: Config, base: SourceSpec, train: bool) -> SourceSpec:
        """Returns the one source of training or evaluation. Called only with `has_own_rows`."""
        raise NotImplementedError

    def shuffling(self, config: Config, train: bool) -> Shuffling:
        """Returns how the records are shuffled. Evaluation's usually are not."""
        if train:
            return Shuffling(config.enable_data_shuffling, config.data_shuffle_seed)
        return Shuffling(is_enabled=False, seed=0)

    def shared(self) -> Keys:
        """Returns what all hosts must have in common, by the keys that set it."""
        return {}

    # ---- Start-up ----

    @property
    def needs_probe(self) -> bool:
        """Whether `probe` is called."""
        return False

    def probe(
        self,
        settings: DataSettings,
        tokenizer: TokenizerLoader,
        first_records: Callable[[], list[Record]],
    ) -> Keys:
        """Looks at the tokenizer or the data, and returns new values for the preset's fields.

        It runs on one reader. The values reach all hosts as JSON.
        """
        return {}

    def adjust(
        self, settings: DataSettings, open_source: Callable[[], WindowMaker]
    ) -> DataSettings:
        """Has the last word on an iterator's settings, before its sources are listed.

        `open_source` opens the first source as it is now, for a preset that derives another.
        """
        return settings

    def paths_of(self, spec: SourceSpec) -> Sequence[str]:
        """Returns the paths or patterns at which a source's data lies."""
        return spec.paths

    def list_files(self, spec: SourceSpec, options: ReadOptions, revision: str) -> Listing | None:
        """Finds a source's files, or returns None to have them found as usual."""
        return None

    def files_to_compare(self, listing: Listing) -> Sequence[FileInfo]:
        """Returns the files that training and evaluation must not share."""
        return listing.files

    def make_task(self, spec: SourceSpec) -> Task:
        """Returns the task that is called `task_name`."""
        raise NotImplementedError

    def wrap_task(self, task: Task) -> Task:
        """Returns what runs in the place of any source's task."""
        return task

    def row_rules(self, usual: RowRules, settings: DataSettings, task: Task) -> RowRules:
        """Returns the rules by which a source's documents become rows."""
        return usual

    def keys_fixed_at_resume(self, task: Task) -> Keys:
        """Returns the keys that a state records. A resume is refused if one of them differs.

        Stored states have these names, so never rename one.
        """
        return {}


def all_presets() -> Sequence[type[Preset]]:
    """Returns the list of presets. It is imported only now, since they use most other folders."""
    from ..presets import PRESETS

    return PRESETS


def chosen_preset(config: Config) -> type[Preset]:
    """Returns the first preset that the keys switch on, or else the base class."""
    for preset in all_presets():
        if preset.is_chosen(config):
            return preset
    return Preset
