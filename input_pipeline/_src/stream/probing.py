"""Makes the tasks, after a look at what only the first records or the tokenizer can say about a batch's columns."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..base import ConfigError, Json, log
from ..config import MEGATRON, MLPERF, DataSettings, SourceSpec
from ..formats import FORMATS, BadRecord, DataFile, Record
from ..rows import BadRecordError
from ..sources import TaskFactory, end_of_document, first_records, list_source, row_format_of
from ..storage import Storage
from ..tasks import numbers_of, shape_of_teacher
from ..tokenizers import TokenizerLoader
from ..windows import transformed
from .mlperf import with_mlperf_rows
from .sources import options_of
from .transport import Transport, on_all_hosts


def make_tasks(
    sides: Sequence[DataSettings], transport: Transport, storage: Storage
) -> tuple[TaskFactory, list[DataSettings]]:
    """A collective. It returns the settings of training and evaluation too, as the tasks have settled them."""
    task, first = sides[0].task, transport.readers[0]
    tokenizer = TokenizerLoader(task.tokenizer, storage)
    if not all(task.extra_columns.values()) or task.name in ("distillation", MLPERF):
        probe = (
            functools.partial(_special_ids, tokenizer)
            if task.name == MLPERF
            else lambda: _probe(sides[0], storage)
        )
        task = task._replace(
            **transport.gather(
                on_all_hosts(transport, probe if transport.index == first else dict)
            )[first]
        )
    if (
        task.name == MEGATRON and task.unlearnt_input is not None
    ):  # Every host compiles this id into its program.
        find = functools.partial(end_of_document, sides[0], tokenizer)
        said = transport.gather(on_all_hosts(transport, find if transport.index == first else int))
        task = task._replace(unlearnt_input=said[first])
    tasks = TaskFactory(task, tokenizer)

    def settled(side: DataSettings) -> DataSettings:
        side = side._replace(task=task)
        if task.name == MLPERF and not side.is_training:
            side = with_mlperf_rows(side, tasks, storage)
        packs = row_format_of(task, side.sources).packs
        return side if packs else side._replace(packing=side.packing._replace(method="none"))

    own = [any(source.has_user_task for source in side.sources) for side in sides]
    if own == [True, False]:
        log.warning(
            "Training has a task of your own, but evaluation does not. To use it, give eval_sets a `task`."
        )
    return tasks, list(map(settled, sides))


def _special_ids(tokenizer: TokenizerLoader) -> Json:
    if (eos := tokenizer.reference.eos) is None:
        raise ConfigError(
            f"dataset_type=c4_mlperf needs an EOS, and {tokenizer.files.path} has none. Set tokenizer_path."
        )
    return {
        "eos_and_pad": (eos, -1 if tokenizer.reference.pad is None else tokenizer.reference.pad)
    }


def _probe(settings: DataSettings, storage: Storage) -> Json:
    """An extra column is float32 if any of those records has a float in it."""
    task, teacher = settings.task, None
    samples = storage.pools.listers.map(
        lambda spec: list(_sample(spec, settings, storage)), settings.sources
    )
    records, dtypes = [each for sample in samples for each in sample], dict(task.extra_columns)
    for name in (name for name in dtypes if not dtypes[name]):
        kinds = set()
        for record, format in records:
            with contextlib.suppress(
                BadRecordError, ValueError
            ):  # Reading it will tell what is wrong.
                values = np.asarray(numbers_of(record, name, format))
                kinds |= {values.dtype.kind} if values.size else set()
        dtypes[name] = "int32" if kinds and "f" not in kinds else "float32"
    if task.name == "distillation":
        try:
            teacher = shape_of_teacher(records[0][0] if records else {})
        except BadRecordError as error:
            raise ConfigError(f"The first record of {settings.sources[0].key} {error}.") from None
    return {"extra_columns": dtypes, "teacher": teacher}


def _sample(
    spec: SourceSpec, settings: DataSettings, storage: Storage
) -> Iterator[tuple[Record, type[DataFile]]]:
    options = options_of(spec, settings, storage)
    listing = list_source(spec, options, False, "")
    format, batch = FORMATS[listing.format], first_records(listing, options)
    sound = (
        batch.take(np.flatnonzero([type(item) is not BadRecord for item in batch.stored]))
        if batch.stored
        else batch
    )
    for origin, record in zip(
        sound.origins.tolist(), format.decode(sound, options.columns), strict=True
    ):
        if isinstance(record, Mapping):
            with contextlib.suppress(Exception):  # Reading it will tell what is wrong.
                if changed := transformed(record, spec, origin, 0):
                    yield changed, format
