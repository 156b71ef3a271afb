"""What one process needs to make a source's windows: its open files and its encoder."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from ..base import ConfigError, HostMetrics, log, redact
from ..config import SourceSpec
from ..rows import RowRules
from ..sources import Layout, Source, first_records, options_of, row_rules, wanted_columns
from ..storage import Storage
from ..tasks import Task
from .bundles import Fetched
from .encoded import EncodedWindow, RecordFault, Window
from .encoder import WindowEncoder
from .files import SourceFiles
from .plan import Recipe


class WindowMaker:
    """Encodes and packs the records of a source under one of its layouts.

    Its errors name the file and the record. A pickled copy opens the files anew.
    """

    def __init__(
        self, source: Source, layout: Layout, storage: Storage, rules: RowRules | None = None
    ) -> None:
        """`rules` take the place of the row rules that the keys give."""
        self._start(source, layout, storage, _encoder_of(source, layout, rules))

    def _start(
        self, source: Source, layout: Layout, storage: Storage, encoder: WindowEncoder
    ) -> None:
        self.source = source
        self.layout = layout
        self.storage = storage
        self.encoder = encoder
        options = options_of(source.spec, source.settings, storage)
        options = options._replace(row_length=layout.row_length, dataset=source.dataset)
        self.files = SourceFiles(layout, options)
        self.whole_source: EncodedWindow | None = None  # kept, if the source has only one window
        self.whole_source_lock = threading.Lock()
        self._under_recipe: dict[Recipe, WindowMaker] = {}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.source, self.layout, self.storage, self.encoder

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._start(*state)

    @property
    def task(self) -> Task:
        return self.encoder.task

    @property
    def spec(self) -> SourceSpec:
        return self.source.spec

    @property
    def metrics(self) -> HostMetrics:
        return self.storage.metrics

    def load_tokenizer(self) -> None:
        """Does now what would otherwise hold up the first window."""
        if self.task.inputs.tokenizes:
            _ = self.task.inputs.tokenizer.fastest

    def encode(self, fetched: Fetched, epoch_seed: int = 0) -> EncodedWindow:
        """Turns records into documents."""
        with self._naming_the_record():
            return self.encoder.encode(fetched, epoch_seed, self.metrics)

    def pack(self, encoded: EncodedWindow, seed: int | None) -> Window:
        """Turns documents into rows. Without a seed, both keep their order."""
        with self._naming_the_record():
            return self.encoder.pack(encoded, seed, self.metrics, self.source.excluded)

    def check_columns(self) -> None:
        """Raises if the filters or the exclusions do not fit the first block."""
        with self._naming_the_record():
            self.encoder.check_columns(first_records(self.files.listing, self.files.options))

    def report_bad_records(self, encoded: EncodedWindow) -> None:
        """Logs the first bad records if they are being skipped. Raises if the keys are to blame."""
        if self.source.settings.schedule.max_bad_records > 0:
            count = encoded.summary.bad
            among = f" (one of {count:,} read together)" if count > 1 else ""
            for problem in self.problems(encoded):
                log.warning("Skipping a bad record%s: %s", among, problem)
        elif encoded.bad.first and encoded.bad.are_mismatches:
            raise ConfigError(self.problems(encoded)[0])

    def problems(self, made: EncodedWindow | Window) -> list[str]:
        """Returns a sentence for each of the first bad records."""
        sentences = []
        for origin, bad in made.bad.first:
            sentence = f"{self.files.where(*origin)}, {bad.problem}"
            if not sentence.endswith("?"):
                sentence += "."
            sentences.append(redact(sentence))
        return sentences

    def under(self, recipe: Recipe) -> "WindowMaker":
        """Returns the maker as it was under an earlier recipe, without exclusions."""
        if recipe not in self._under_recipe:
            maker = WindowMaker(_source_under(self.source, recipe), self.layout, self.storage)
            maker.files = maker.files.unfiltered
            self._under_recipe[recipe] = maker
        return self._under_recipe[recipe]

    def close(self) -> None:
        """Lets go of the files and the documents that it keeps."""
        self.files.kept_open.clear()
        self.whole_source = None

    @contextlib.contextmanager
    def _naming_the_record(self) -> Iterator[None]:
        try:
            yield
        except RecordFault as fault:
            raise fault.kind(self.files.where(*fault.origin) + fault.rest) from fault.__cause__


def _encoder_of(source: Source, layout: Layout, rules: RowRules | None) -> WindowEncoder:
    task = source.task
    settings = source.settings
    assert task is not None, "Only a reader makes windows."
    vocabulary_limit = settings.vocabulary_limit
    vocabulary_name = "vocab_size="
    if vocabulary_limit is None and not task.inputs.tokenizes and settings.task.tokenizer.path:
        vocabulary_limit = task.inputs.tokenizer.reference.size
        vocabulary_name = "vocab_size is not set, and the tokenizer's size is "
    if rules is None:
        rules = row_rules(settings, task, layout.listing, layout.row_length, source.long_records)
    return WindowEncoder(
        task=task,
        rules=rules,
        columns=wanted_columns(source.spec, task.inputs.settings),
        shuffles=bool(layout.shuffle),
        left_out_files=[i for i, file in enumerate(layout.listing.files) if file.left_out],
        vocabulary_limit=vocabulary_limit,
        vocabulary_name=vocabulary_name,
    )


def _source_under(source: Source, recipe: Recipe) -> Source:
    assert source.task is not None
    long_records = recipe.long_records
    if long_records == "error":
        long_records = "split"  # Where `error` gave rows at all, it gave the same ones.
    spec = source.spec._replace(
        filters=recipe.filters,
        lengths=recipe.lengths,
        filters_key="the state's filters",
        exclusions=(),
        long_records=long_records,
    )
    inputs = source.task.inputs
    task_settings = inputs.settings._replace(
        row_length=recipe.row_length, prompt_length=recipe.prompt_length
    )
    task = source.task.prototype.bound(inputs._replace(spec=spec, settings=task_settings))
    return dataclasses.replace(source, spec=spec, task=task, long_records=long_records, excluded=())
