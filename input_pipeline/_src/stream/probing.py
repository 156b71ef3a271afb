"""Makes the tasks, after a look at what only the data or the tokenizer can say about a batch.

Every host must know the batch's columns, also one that reads nothing. So the first reader looks,
and tells the others.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ..base import Json, log
from ..config import DataSettings, SourceSpec
from ..formats import FORMATS, BadRecord
from ..sources import Source, TaskFactory, first_records, list_source, options_of, row_format_of
from ..storage import Storage
from ..tasks import SampledRecord, dtype_of
from ..tokenizers import TokenizerLoader
from ..windows import WindowMaker, transformed
from .transport import Transport, on_all_hosts


def make_tasks(
    iterators: Sequence[DataSettings], transport: Transport, storage: Storage
) -> tuple[TaskFactory, list[DataSettings]]:
    """Returns the factory of tasks, and the settings with all that was found. It is a collective.

    `iterators` has the settings of training, and then those of evaluation if there is any.
    """
    first = iterators[0]
    tokenizer = TokenizerLoader(first.task.tokenizer, storage)
    knows_dtypes = all(first.task.extra_columns.values())
    if first.preset.needs_probe or not knows_dtypes:
        reader = transport.readers[0]
        probe = functools.partial(_probe, first, tokenizer, storage)
        found: Json = on_all_hosts(transport, probe if transport.index == reader else dict)
        found = transport.gather(found)[reader]
        iterators = [_with_findings(settings, found) for settings in iterators]
    _warn_if_only_training_has_a_task(iterators)
    tasks = TaskFactory(iterators[0].task, tokenizer)
    return tasks, [_fitted_to_tasks(settings, tasks, storage) for settings in iterators]


def _probe(settings: DataSettings, tokenizer: TokenizerLoader, storage: Storage) -> Json:
    """Finds the dtypes of the extra columns, and whatever the preset asks for."""

    @functools.cache
    def samples() -> list[SampledRecord]:
        by_source = storage.pools.listers.map(
            lambda spec: _samples_of(spec, settings, storage), settings.sources
        )
        return [sample for own in by_source for sample in own]

    def dtype_for(column: str) -> str:
        rows = row_format_of(settings.task._replace(extra_columns={}), settings.sources)
        packs = rows.packs and settings.packing.method != "none"
        return dtype_of(column, samples(), rows, packs, settings.task.is_for_devices)

    dtypes = {name: dtype or dtype_for(name) for name, dtype in settings.task.extra_columns.items()}
    fields = {}
    if settings.preset.needs_probe:
        fields = settings.preset.probe(
            settings, tokenizer, lambda: [sample.record for sample in samples()]
        )
    return {"extra_columns": dtypes, "preset": fields}


def _with_findings(settings: DataSettings, found: Json) -> DataSettings:
    settings = settings.with_preset(dataclasses.replace(settings.preset, **found["preset"]))
    return settings._replace(task=settings.task._replace(extra_columns=found["extra_columns"]))


def _samples_of(spec: SourceSpec, settings: DataSettings, storage: Storage) -> list[SampledRecord]:
    """Reads the good records of a source's first block."""
    options = options_of(spec, settings, storage)
    listing = list_source(spec, options, count=False, revision="")
    file_class = FORMATS[listing.format]
    batch = first_records(listing, options)
    if batch.stored:
        batch = batch.take(np.flatnonzero([type(item) is not BadRecord for item in batch.stored]))
    records = file_class.decode(batch, options.columns)
    samples = []
    for origin, record in zip(batch.origins.tolist(), records, strict=True):
        if not isinstance(record, Mapping):
            continue
        with contextlib.suppress(Exception):  # Reading it will tell what is wrong.
            changed = transformed(record, spec, origin, 0)
            if changed:
                samples.append(SampledRecord(record=changed, file_class=file_class))
    return samples


def _fitted_to_tasks(settings: DataSettings, tasks: TaskFactory, storage: Storage) -> DataSettings:
    """Lets the preset adjust the settings, and turns packing off if the tasks do not pack."""
    open_source = functools.partial(_open_first_source, settings, tasks, storage)
    settings = settings.preset.adjust(settings, open_source)
    if row_format_of(settings.task, settings.sources).packs:
        return settings
    return settings._replace(packing=settings.packing._replace(method="none"))


def _open_first_source(settings: DataSettings, tasks: TaskFactory, storage: Storage) -> WindowMaker:
    spec = settings.sources[0]
    options = options_of(spec, settings, storage)
    listing = list_source(spec, options, count=False, revision="")
    source = Source.of(spec, settings, listing, tasks.make(spec, listing))
    return WindowMaker(source, source.layout, storage)


def _warn_if_only_training_has_a_task(iterators: Sequence[DataSettings]) -> None:
    has_task = [any(source.has_user_task for source in each.sources) for each in iterators]
    if has_task == [True, False]:
        log.warning(
            "Training has a task of your own, but evaluation does not. "
            "To use it, give eval_sets a `task`."
        )
