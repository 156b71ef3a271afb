"""A source's files with their encoder, which together can say what is wrong with a record and where it is."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from ..base import ConfigError, HostMetrics, log, order, redact
from ..config import DataSettings, SourceSpec, TaskSettings
from ..formats import WantedColumns, first_records, stored_names
from ..tasks import Task, mask_of
from .assembly import row_rules
from .bundles import Fetched
from .encoder import EncodedWindow, Job, RecordFault, Window, WindowEncoder
from .exclusions import ExcludedValues
from .files import SourceFiles
from .plan import Recipe, WindowPlan


def wanted_columns(spec: SourceSpec, settings: TaskSettings) -> WantedColumns:
    """Blocks are sized by the `names`, so those include whatever is large."""
    needs_all = spec.transforms or settings.formatter_path or spec.has_user_task or settings.name == "distillation"
    names = None if needs_all else (*spec.columns, *spec.image_columns)
    masks = [] if spec.tokenize else list(map(mask_of, spec.columns))
    tested = [each.column for each in (*(c for group in spec.filters for c in group), spec.exclusion) if each]
    extra = [*masks, *settings.extra_columns, *(stored for name in tested for stored in stored_names(name))]
    return WantedColumns(names, spec.columns[0], tuple(dict.fromkeys(extra)))


@dataclass(frozen=True, eq=False)
class WindowMaker:
    files: SourceFiles
    encoder: WindowEncoder
    settings: DataSettings
    excluded: ExcludedValues | None = None
    successor: "tuple[int, WindowMaker] | None" = None  # with its first epoch, if the source is then laid out anew
    _earlier: "dict[Recipe, WindowMaker]" = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, task: Task, files: SourceFiles, settings: DataSettings, excluded: ExcludedValues | None
    ) -> "WindowMaker":
        rules, shuffles = row_rules(settings, task, files.listing, files.options.row_length), bool(files.layout.shuffle)
        encoder = WindowEncoder(task, rules, files.options.columns, shuffles, files.excluded, settings.vocabulary_limit)
        return cls(files, encoder, settings, excluded)

    def at(self, epoch: int) -> "WindowMaker":
        return self.successor[1] if self.successor and epoch >= self.successor[0] else self

    def under(self, recipe: Recipe) -> "WindowMaker":
        """As it was before a change, to learn what it had delivered."""
        if recipe not in self._earlier:
            inputs, files = self.task.inputs, self.files
            spec = inputs.spec._replace(filters=recipe.filters, filters_key="the state's filters", exclusion=None)
            settings = inputs.settings._replace(row_length=recipe.row_length, prompt_length=recipe.prompt_length)
            options = files.options._replace(columns=wanted_columns(spec, settings), filters=spec.filters)
            task = self.task.prototype.bound(inputs._replace(spec=spec, settings=settings))
            self._earlier[recipe] = self.of(
                task, SourceFiles(files.listing, files.layout, options), self.settings, None
            )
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
        vocabulary = inputs.tokenizer.reference.size if inputs.tokenizes else self.encoder.vocabulary_limit or 0
        usual = layout.load / (layout.bundles * layout.bundle_windows * layout.window_bytes)
        tokens = layout.window_blocks * layout.geometry.block_tokens * usual
        return round(tokens * (4.5 if vocabulary > 1 << 16 else 2.5))

    def seed_of(self, plan: WindowPlan) -> int | None:
        """The seed that shuffles a window's documents and rows, or None if they keep their order."""
        return order.seed_of(plan.epoch_seed, plan.key.bundle, plan.key.window) if self.files.layout.shuffle else None

    def run(self, job: Job) -> EncodedWindow | Window:
        """On this thread."""
        with self._placing_faults():
            return self.encoder.run(job, self.metrics)

    def encode(self, fetched: Fetched) -> EncodedWindow:
        with self._placing_faults():
            return self.encoder.encode(fetched, 0, self.metrics)

    def pack(self, encoded: EncodedWindow, seed: int | None) -> Window:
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
                log.warning("Skipping a bad record (one of %d read together): %s", made.summary.bad, problem)
        elif made.bad.first and made.bad.are_misfits:
            raise ConfigError(self.problems(made)[0])

    def problems(self, made: EncodedWindow | Window) -> list[str]:
        problems = [f"{self.files.where(*origin)}, {bad.problem}" for origin, bad in made.bad.first]
        return [redact(problem if problem.endswith("?") else f"{problem}.") for problem in problems]
