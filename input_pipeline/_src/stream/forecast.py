"""Samples a few windows of each source, and estimates from them how far a run gets through it."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import DataError, order
from ..config import ReaderSettings, ScheduleSettings
from ..schedule import ScheduledSource
from ..windows import WindowKey, WindowSummary, joined_bundles
from ..workers import Resources, WindowExecutor, WindowPlan
from .late import seconds_to_load
from .sources import ListedSources, source_seed_of

_STRIDES = 2000
_SAMPLE_WINDOWS, _MANY_SOURCES = 3, 32
_LEAST_COUNTED, _MOST_COUNTED, _STANDARD_ERROR = (
    48,
    1024,
    0.005,
)  # windows, to count a source's rows
_LONGEST_RUN = 10**12
_SERIAL_S = 10e-9  # for each token, to schedule it and pass it to a device; measured as 7 ns at a batch of 256


class Sample(NamedTuple):
    """A source's rows in an epoch, then its means for one row."""

    epoch_rows: float
    tokens: float
    documents: float
    truncated: float
    too_long: float  # not for a row: the share of the documents that are longer than one
    cpu_s: float
    gil_s: float  # with the GIL held in the trainer's process
    requests: float
    bytes: float
    held_bytes: float  # in its window
    bundle_bytes: float  # not for a row: the buffers of an open bundle


class Size(NamedTuple):
    epoch_rows: float
    tokens: float  # in a row
    documents: float


class Outlook(NamedTuple):
    rows: list[float]
    runs_out: list[int | None]  # the steps after which each source has given all its passes
    end: float | None  # the steps after which the data has ended


def sample_source(data: ListedSources, index: int) -> Sample:
    resources = Resources.of(
        data.settings._replace(reader=ReaderSettings(processes=0, memory_bytes=None))
    )
    layout, metrics = data.makers[index].files.layout, data.sources[index].options.storage.metrics
    before, counts, rows, span, held, buffers = metrics.totals(), np.zeros(3), 0, 0, 0, 0
    load_s = 0.0
    too_long = 0
    all_documents = 0
    places = _SAMPLE_WINDOWS if len(data.sources) <= _MANY_SOURCES else 1
    for bundle in sorted({layout.bundles * i // places for i in range(places)}):
        # A sequential file is read several windows at a time, and a small source is read whole.
        windows = WindowExecutor(data.makers, resources).read(index, [bundle], order.seed_of(index))
        for window in itertools.islice(
            windows, _SAMPLE_WINDOWS if layout.sequential or layout.bundles == 1 else 1
        ):
            counts, rows, span = (
                counts + window.rows.counts[-1, :3],
                rows + window.summary.rows,
                span + window.summary.span,
            )
            too_long += window.summary.too_long
            all_documents += (
                window.summary.documents + window.summary.dropped + window.summary.without_loss
            )
            load_s = max(load_s, seconds_to_load(data.makers[index], window))
            held, buffers = held + window.nbytes, max(buffers, resources.memory.buffered())
    tokens, documents, truncated = (np.maximum(counts, [0, 1, 0]) / max(rows, 1)).tolist()
    spent = collections.defaultdict(
        float, {k: (v - before.get(k, 0)) / max(rows, 1) for k, v in metrics.totals().items()}
    )
    python_s = spent["cpu/decode"] + spent["cpu/pack"]
    if data.settings.reader.processes == 0 or data.makers[index].files.file_class.ids_only:
        gil_s = python_s + spent["cpu/tokenize"] * (
            0.5 if data.makers[index].task.holds_the_gil else 0.1
        )
    else:
        gil_s = spent["cpu/read"] + _SERIAL_S * tokens
    cpu_s = python_s + spent["cpu/tokenize"] + spent["cpu/read"] + load_s
    epoch_rows = max(1, rows * layout.span / max(span, 1))
    traffic = spent["requests"], spent["bytes"]
    size = Size(epoch_rows, tokens, documents)
    if data.sources[index].spec.filters or not rows:  # What a filter keeps may lie in a few places.
        size = estimate_size(data, index, resources)
    return Sample(
        *size,
        truncated,
        too_long / max(all_documents, 1),
        cpu_s,
        gil_s,
        *traffic,
        held / max(rows, 1),
        buffers,
    )


def estimate_size(data: ListedSources, index: int, resources: Resources) -> Size:
    """From windows of the first epoch, until they are all made or the error is likely under half a percent."""
    source, executor = data.scheduled[index], WindowExecutor(data.makers, resources)
    seed = data.epoch_seed(source_seed_of(data.sources[index].spec), 0)

    def look_up(places: list[tuple[int, int]], join_factor: int = 1) -> list[WindowSummary]:
        futures = [
            executor.submit(WindowPlan(WindowKey(index, 0, join_factor, *place), seed))
            for place in places
        ]
        return [future.result().summary for future in futures]

    join_factor = source.choose_join_factor(look_up)
    bundles = range(0, source.bundles, joined_bundles(join_factor, source.bundle_windows))
    places = collections.deque(
        (bundles[i], 0) for i in order.stratified(len(bundles), _LEAST_COUNTED, seed).tolist()
    )
    seen, is_sequential = np.empty((0, 4)), data.makers[index].files.layout.sequential
    while places and len(seen) < _MOST_COUNTED:
        batch = [places.popleft() for _ in range(min(len(places), _LEAST_COUNTED // 3))]
        summaries = look_up(batch, join_factor)
        places += [
            (bundle, window + 1)
            for (bundle, window), s in zip(batch, summaries, strict=True)
            if not s.last
        ]
        executor.keep_bundles(
            {(index, 0, join_factor, bundle) for bundle, window in places if window}
        )
        seen = np.vstack(
            [seen, [(each.rows, each.tokens, each.documents, each.span) for each in summaries]]
        )
        counts, _, _, spans = seen.T
        error = np.std(counts - spans * counts.sum() / max(spans.sum(), 1)) * len(seen) ** 0.5
        # The starts of sequential files may be unlike their rest, which the error cannot show.
        enough = min(
            source.bundles * source.bundle_windows, _LEAST_COUNTED * (4 if is_sequential else 1)
        )
        if (
            len(seen) >= enough
            and spans.sum() < source.span / 2
            and error < _STANDARD_ERROR * counts.sum()
        ):
            break
    rows, tokens, documents, span = seen.sum(axis=0).tolist()
    if not rows:
        raise DataError(
            f"The source {source.name!r} gave no rows in {len(seen)} samples. Check its data and filters."
        )
    return Size(
        max(1, rows * source.span / max(span, 1) if places else rows),
        tokens / rows,
        max(documents, 1) / rows,
    )


def steps_until_the_end(data: ListedSources) -> int | None:
    settings, resources = data.settings.schedule, Resources.of(data.settings)
    resources.workers.hold()
    try:
        sizes = [estimate_size(data, index, resources) for index in range(len(data.sources))]
    finally:
        resources.workers.release()
    horizon = 1000  # The forecast takes strides in proportion to it.
    while (outlook := forecast(data.scheduled, settings, sizes, horizon)).end is None:
        if (horizon := 4 * horizon) > _LONGEST_RUN:
            return None
    end = int(outlook.end + 1e-6) if settings.drop_remainder else math.ceil(outlook.end - 1e-6)
    return end - len(
        {step for first, last in settings.skip_steps for step in range(first, min(last + 1, end))}
    )


def forecast(
    sources: Sequence[ScheduledSource],
    settings: ScheduleSettings,
    samples: Sequence[Sample | Size],
    steps: int,
) -> Outlook:
    by_repetitions, batching = sources[0].repetitions is not None, settings.batching
    passes = [
        float(settings.passes if source.repetitions is None else source.repetitions)
        for source in sources
    ]
    limits = np.array([sample.epoch_rows for sample in samples]) * passes
    per_row = np.array(
        [sample.documents if settings.unit == "documents" else 1 for sample in samples]
    )
    survivors_go_on = by_repetitions or settings.criterion == "all_datasets_exhausted"
    turns = {turn for source in sources if source.weight for turn in source.weight.turns or ()}
    turns |= {end // batching.per_step for end, _ in batching.ramp} | {
        steps * i // _STRIDES for i in range(_STRIDES + 1)
    }
    rows, step = np.zeros(len(sources)), 0.0
    runs_out: list[int | None] = [None] * len(sources)
    for turn in sorted(turn for turn in turns if turn <= steps):
        while step < turn:
            spent = np.array([when is not None for when in runs_out])
            middle = int(step + turn) // 2
            weights = (
                limits
                if by_repetitions
                else np.array([s.weight.at(middle) for s in sources if s.weight]) / per_row
            )
            awaited = weighted = weights > 0
            if settings.criterion != "cycle_forever":
                first = settings.criterion == "first_dataset_exhausted" and not by_repetitions
                if (
                    not first and not survivors_go_on
                ):  # It cycles until the sources that join later are spent too.
                    awaited = weighted | [source.is_weighted_after(middle) for source in sources]
                if spent[weighted].any() if first else spent[awaited].all():
                    return Outlook(rows.tolist(), runs_out, step)
            weights = weights * ~spent if survivors_go_on else weights
            rates = (
                weights
                / (weights.sum() or 1)
                * batching.rows_at(int(step) * batching.per_step)
                * batching.per_step
            )
            left = np.where(weighted & ~spent, (limits - rows) / np.maximum(rates, 1e-300), np.inf)
            stride = min(turn - step, left.min())
            rows, step = rows + rates * stride, min(turn, step + stride)
            for index in np.flatnonzero(left <= stride * (1 + 1e-9)).tolist():
                runs_out[index] = math.ceil(step - 1e-6)
    return Outlook(rows.tolist(), runs_out, None)
