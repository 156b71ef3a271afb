"""A source's files with their encoder, which together can say what is wrong with a record and where it is."""

from dataclasses import dataclass

from ..base import ConfigError, HostMetrics, log, order, redact
from ..config import SourceSpec
from ..tasks import Task
from .encoder import EncodedWindow, Job, RecordFault, Window, WindowEncoder
from .files import SourceFiles
from .plan import WindowPlan


@dataclass(frozen=True)
class WindowMaker:
    files: SourceFiles
    encoder: WindowEncoder
    skips_bad_records: bool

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
        try:
            return self.encoder.run(job, self.metrics)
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
