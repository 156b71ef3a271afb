"""A source's files with their encoder, which together can say what is wrong with a record and where it is."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..base import ConfigError, HostMetrics, log, order, redact
from ..config import DataSettings, SourceSpec, TaskSettings
from ..formats import WantedColumns, stored_names
from ..sources import ExcludedValues, first_records, row_rules
from ..tasks import OPTIONAL_COLUMNS, Task, mask_of
from .bundles import Fetched
from .encoder import EncodedWindow, Job, RecordFault, Window, WindowEncoder
from .files import SourceFiles
from .plan import Recipe, WindowKey


def wanted_columns(spec: SourceSpec, settings: TaskSettings) -> WantedColumns:
    """Blocks are sized by the `names`, so those include whatever is large."""
    needs_all = (
        spec.transforms
        or settings.formatter_path
        or spec.has_user_task
        or settings.name == "distillation"
    )
    names = None if needs_all else (*spec.columns, *spec.image_columns)
    masks = [] if spec.tokenize else list(map(mask_of, spec.columns))
    tested = [condition.column for group in spec.filters for condition in group]
    tested += [exclusion.column for exclusion in spec.exclusions]
    optional = OPTIONAL_COLUMNS if settings.name in ("sft", "dpo") and spec.tokenize else ()
    extra = [
        *masks,
        *optional,
        *settings.extra_columns,
        *(stored for name in tested for stored in stored_names(name)),
    ]
    return WantedColumns(names, spec.columns[0], tuple(dict.fromkeys(extra)))


@dataclass(frozen=True, eq=False)
class WindowMaker:
    files: SourceFiles
    encoder: WindowEncoder
    settings: DataSettings
    excluded: Sequence[ExcludedValues] = ()  # for each of the source's exclusions
    successor: "tuple[int, WindowMaker] | None" = (
        None  # with its first epoch, if the source is then laid out anew
    )
    _earlier: "dict[Recipe, WindowMaker]" = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        task: Task,
        files: SourceFiles,
        settings: DataSettings,
        long_records: str = "split",
        excluded: Sequence[ExcludedValues] = (),
    ) -> "WindowMaker":
        limit = settings.vocabulary_limit
        name = "vocab_size="
        if limit is None and not task.inputs.tokenizes and settings.task.tokenizer.path:
            limit = task.inputs.tokenizer.reference.size
            name = "vocab_size is not set, and the tokenizer's size is "
        encoder = WindowEncoder(
            task=task,
            rules=row_rules(settings, task, files.listing, files.options.row_length, long_records),
            columns=files.options.columns,
            shuffles=bool(files.layout.shuffle),
            left_out_files=files.left_out,
            vocabulary_limit=limit,
            vocabulary_name=name,
        )
        return cls(files, encoder, settings, excluded)

    def at(self, epoch: int) -> "WindowMaker":
        return self.successor[1] if self.successor and epoch >= self.successor[0] else self

    def under(self, recipe: Recipe) -> "WindowMaker":
        """The maker as it was before a change, to learn what it had delivered."""
        if recipe not in self._earlier:
            # Where `error` gave rows at all, it gave those of `split`.
            rule = "split" if recipe.long_records == "error" else recipe.long_records
            inputs = self.task.inputs
            spec = inputs.spec._replace(
                filters=recipe.filters,
                filters_key="the state's filters",
                exclusions=(),
                long_records=rule,
            )
            settings = inputs.settings._replace(
                row_length=recipe.row_length, prompt_length=recipe.prompt_length
            )
            task = self.task.prototype.bound(inputs._replace(spec=spec, settings=settings))
            options = self.files.options._replace(
                columns=wanted_columns(spec, settings), filters=()
            )
            files = SourceFiles(self.files.listing, self.files.layout, options)
            self._earlier[recipe] = self.of(task, files, self.settings, rule)
        return self._earlier[recipe]

    @property
    def skips_bad_records(self) -> bool:
        return self.settings.schedule.max_bad_records > 0

    @property
    def task(self) -> Task:
        return self.encoder.task

    @property
    def spec(self) -> SourceSpec:
        return self.task.inputs.spec

    @property
    def metrics(self) -> HostMetrics:
        return self.files.options.storage.metrics

    @property
    def window_bytes(self) -> int:
        """A guess at the size of a window, from its files' sizes and the vocabulary."""
        inputs, layout = self.task.inputs, self.files.layout
        vocabulary = (
            inputs.tokenizer.reference.size
            if inputs.tokenizes
            else self.encoder.vocabulary_limit or 0
        )
        usual = layout.data_bytes / (layout.bundles * layout.bundle_windows * layout.window_bytes)
        tokens = layout.window_blocks * layout.layout_sizes.block_tokens * usual
        return round(tokens * (4.5 if vocabulary > 1 << 16 else 2.5))

    def seed_of(self, key: WindowKey, epoch_seed: int) -> int | None:
        """The seed that shuffles a window's documents and rows, or None if they keep their order."""
        return (
            order.seed_of(epoch_seed, key.bundle, key.window) if self.files.layout.shuffle else None
        )

    def run(self, job: Job) -> EncodedWindow | Window:
        """On this thread."""
        with self._placing_faults():
            return self.encoder.run(job, self.metrics)

    def encode(self, fetched: Fetched) -> EncodedWindow:
        with self._placing_faults():
            return self.encoder.encode(fetched, 0, self.metrics)

    def pack(self, encoded: EncodedWindow, seed: int | None) -> Window:
        with self._placing_faults():
            return self.encoder.pack(encoded, seed, self.metrics, self.excluded)

    def check_columns(self) -> None:
        """Tries the filters and the exclusions on the first block."""
        with self._placing_faults():
            self.encoder.check_columns(first_records(self.files.listing, self.files.options))

    @contextlib.contextmanager
    def _placing_faults(self) -> Iterator[None]:
        try:
            yield
        except RecordFault as fault:
            raise fault.kind(self.files.where(*fault.origin) + fault.rest) from fault.__cause__

    def report(self, made: EncodedWindow | Window) -> None:
        """Logs the first bad records if they are being skipped, and raises if the config is to blame for them."""
        if self.skips_bad_records:
            for problem in self.problems(made):
                log.warning(
                    "Skipping a bad record (one of %d read together): %s", made.summary.bad, problem
                )
        elif made.bad.first and made.bad.are_mismatches:
            raise ConfigError(self.problems(made)[0])

    def problems(self, made: EncodedWindow | Window) -> list[str]:
        problems = [f"{self.files.where(*origin)}, {bad.problem}" for origin, bad in made.bad.first]
        return [redact(problem if problem.endswith("?") else f"{problem}.") for problem in problems]
