"""Looks at the first records for what only the data can say about a batch's columns, and then makes the tasks."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..base import ConfigError, Json
from ..config import DataSettings, SourceSpec
from ..formats import FORMATS, BadRecord, DataFile, LazyDataset, ReadOptions, Record, first_records, list_source
from ..storage import Storage
from ..tasks import BadRecordError, TaskFactory, numbers_of, shape_of_teacher
from ..windows import transformed, wanted_columns
from .transport import Transport, on_all_hosts


def make_tasks(
    sides: Sequence[DataSettings], transport: Transport, storage: Storage
) -> tuple[TaskFactory, list[DataSettings]]:
    """A collective. It returns the settings of training and evaluation too, as the tasks have settled them."""
    task, first = sides[0].task, transport.readers[0]
    if not all(task.extra_columns.values()) or task.name == "distillation":
        found = on_all_hosts(transport, lambda: _probe(sides[0], storage) if transport.index == first else None)
        task = task._replace(**transport.gather(found)[first])
    tasks = TaskFactory(task, [source for each in sides for source in each.sources], storage)
    unpacked = {} if tasks.row_format.packs else {"method": "none"}
    return tasks, [each._replace(task=task, packing=each.packing._replace(**unpacked)) for each in sides]  # type: ignore[arg-type]


def options_of(spec: SourceSpec, settings: DataSettings, storage: Storage) -> ReadOptions:
    task = settings.task.of(spec)
    dataset = LazyDataset(spec.dataset, spec.key)
    return ReadOptions(
        storage, wanted_columns(spec, task), task.row_length, settings.token_files, dataset, spec.filters
    )


def _probe(settings: DataSettings, storage: Storage) -> Json:
    """An extra column is float32 if any of those records has a float in it."""
    task, teacher = settings.task, None
    samples = storage.pools.listers.map(lambda spec: list(_sample(spec, settings, storage)), settings.sources)
    records, dtypes = [each for sample in samples for each in sample], dict(task.extra_columns)
    for name in (name for name in dtypes if not dtypes[name]):
        kinds = set()
        for record, format in records:
            with contextlib.suppress(BadRecordError, ValueError):  # Reading it will tell what is wrong.
                values = np.asarray(numbers_of(record, name, format))
                kinds |= {values.dtype.kind} if values.size else set()
        dtypes[name] = "int32" if kinds and "f" not in kinds else "float32"
    if task.name == "distillation":
        try:
            teacher = shape_of_teacher(records[0][0] if records else {})
        except BadRecordError as error:
            raise ConfigError(f"The first record of {settings.sources[0].key} {error}.") from None
    return {"extra_columns": dtypes, "teacher": teacher}


def _sample(spec: SourceSpec, settings: DataSettings, storage: Storage) -> Iterator[tuple[Record, type[DataFile]]]:
    options = options_of(spec, settings, storage)
    listing = list_source(spec, options, False, "")
    format, batch = FORMATS[listing.format], first_records(listing, options)
    sound = (
        batch.take(np.flatnonzero([type(item) is not BadRecord for item in batch.stored])) if batch.stored else batch
    )
    for origin, record in zip(sound.origins.tolist(), format.decode(sound, options.columns), strict=True):
        if isinstance(record, Mapping):
            with contextlib.suppress(Exception):  # Reading it will tell what is wrong.
                if changed := transformed(record, spec, origin, 0):
                    yield changed, format
