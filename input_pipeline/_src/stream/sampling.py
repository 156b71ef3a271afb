"""Makes a few windows of a source, to estimate its size and what its rows cost."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..base import DataError, order
from ..config import ReaderSettings
from ..rows import LATE
from ..sources import source_seed_of
from ..windows import (
    LateRow,
    Place,
    Window,
    WindowKey,
    WindowMaker,
    WindowPlan,
    WindowSummary,
    joined_bundles,
    load_late_fields,
)
from ..workers import Resources
from .sources import ListedSources

_SAMPLED_WINDOWS = 3
_MANY_SOURCES = 32  # Each of more than so many is sampled in one place only.
_TIMED_LATE_ROWS = 4
# What the trainer's process spends on a token, to schedule it and pass it to a device.
_SERIAL_S_PER_TOKEN = 10e-9
# The share of tokenizing that holds the GIL.
_GIL_SHARE_IN_PYTHON = 0.5
_GIL_SHARE_IN_A_LIBRARY = 0.1

# To count a source's rows:
_LEAST_COUNTED_WINDOWS = 48
_MOST_COUNTED_WINDOWS = 1024
_STANDARD_ERROR = 0.005


class Size(NamedTuple):
    """How large a source is."""

    epoch_rows: float
    tokens: float  # in a row, on average
    documents: float  # likewise


class Sample(NamedTuple):
    """A source's `Size`, and more means for one row."""

    epoch_rows: float
    tokens: float
    documents: float
    truncated: float  # tokens
    too_long: float  # not for a row: the share of the documents that are longer than one
    cpu_s: float
    gil_s: float  # with the GIL held in the trainer's process
    requests: float
    bytes: float  # that are read


def sample_source(data: ListedSources, index: int) -> Sample:
    """Reads a few windows on threads of this process, and times them."""
    on_threads = data.settings._replace(reader=ReaderSettings(processes=0, memory_bytes=None))
    maker = data.makers[index]
    with Resources(on_threads) as resources:
        before = data.metrics.totals()
        windows = list(_sampled_windows(data, index, resources))
        rows = sum(window.summary.rows for window in windows)
        per_row = collections.defaultdict[str, float](float)
        for name, total in data.metrics.totals().items():
            per_row[name] = (total - before.get(name, 0)) / max(rows, 1)

        sampled = _size_of([window.summary for window in windows], maker.layout.span)
        size = sampled
        if maker.spec.filters or not rows:  # What a filter keeps may lie in a few places.
            size = estimate_size(data, index, resources)

    summaries = [window.summary for window in windows]
    documents = sum(each.documents + each.dropped + each.without_loss for each in summaries)
    truncated = sum(int(window.rows.counts[-1, 2]) for window in windows)
    stages = ("read", "decode", "tokenize", "pack")
    load_s = max(_seconds_to_load(maker, window) for window in windows)
    return Sample(
        *size,
        truncated=truncated / max(rows, 1),
        too_long=sum(each.too_long for each in summaries) / max(documents, 1),
        cpu_s=sum(per_row[f"cpu/{stage}"] for stage in stages) + load_s,
        gil_s=_gil_seconds(data, maker, per_row, sampled.tokens),
        requests=per_row["requests"],
        bytes=per_row["bytes"],
    )


def estimate_size(data: ListedSources, index: int, resources: Resources) -> Size:
    """Makes windows of the first epoch, until the error is likely under half a percent."""
    source = data.scheduled[index]
    executor = data.new_executor(resources)
    seed = data.epoch_seed(source_seed_of(data.sources[index].spec), 0)

    def summaries_of(places: list[Place], join_factor: int = 1) -> list[WindowSummary]:
        keys = [WindowKey(index, 0, join_factor, *place) for place in places]
        futures = [executor.submit(WindowPlan(key, seed)) for key in keys]
        return [future.result().summary for future in futures]

    join_factor = source.choose_join_factor(summaries_of)
    bundles = range(0, source.bundles, joined_bundles(join_factor, source.bundle_windows))
    visits = order.stratified(len(bundles), _LEAST_COUNTED_WINDOWS, seed).tolist()
    to_make = collections.deque((bundles[i], 0) for i in visits)
    least = _LEAST_COUNTED_WINDOWS
    if data.sources[index].layout.sequential:
        least *= 4  # The files' starts may be unlike their rest, which the error cannot show.
    least = min(least, source.bundles * source.bundle_windows)

    seen: list[WindowSummary] = []
    while to_make and len(seen) < _MOST_COUNTED_WINDOWS:
        count = min(len(to_make), _LEAST_COUNTED_WINDOWS // 3)
        places = [to_make.popleft() for _ in range(count)]
        summaries = summaries_of(places, join_factor)
        for (bundle, window), summary in zip(places, summaries, strict=True):
            if not summary.last:
                to_make.append((bundle, window + 1))
        begun = {(index, 0, join_factor, bundle) for bundle, window in to_make if window > 0}
        executor.keep_bundles(begun)
        seen += summaries
        if len(seen) >= least and _is_close_enough(seen, source.span):
            break
    executor.close()

    if not any(each.rows for each in seen):
        raise DataError(
            f"The source {source.name!r} gave no rows in {len(seen)} samples. Check its data and "
            "filters."
        )
    if to_make:
        return _size_of(seen, source.span)
    return _size_of(seen, span=None)


def _is_close_enough(seen: list[WindowSummary], source_span: int) -> bool:
    """Whether the rows for each unit of span are well known. Past half, it is best to count all."""
    rows = np.array([each.rows for each in seen], float)
    spans = np.array([each.span for each in seen], float)
    residuals = rows - spans * rows.sum() / max(spans.sum(), 1)
    error = np.std(residuals) * len(seen) ** 0.5
    return bool(spans.sum() < source_span / 2 and error < _STANDARD_ERROR * rows.sum())


def _size_of(summaries: list[WindowSummary], span: int | None) -> Size:
    """Scales these windows up to a source of `span`. With None, they are the whole source."""
    rows = sum(each.rows for each in summaries)
    epoch_rows = float(rows)
    if span is not None:
        epoch_rows = rows * span / max(sum(each.span for each in summaries), 1)
    return Size(
        epoch_rows=max(1, epoch_rows),
        tokens=sum(each.tokens for each in summaries) / max(rows, 1),
        documents=max(sum(each.documents for each in summaries), 1) / max(rows, 1),
    )


def _sampled_windows(data: ListedSources, index: int, resources: Resources) -> Iterator[Window]:
    layout = data.sources[index].layout
    places = _SAMPLED_WINDOWS
    if len(data.sources) > _MANY_SOURCES:
        places = 1
    windows_each = 1
    # A sequential file is read several windows at a time, and a small source is read whole.
    if layout.sequential or layout.bundles == 1:
        windows_each = _SAMPLED_WINDOWS
    for bundle in sorted({layout.bundles * i // places for i in range(places)}):
        executor = data.new_executor(resources)
        yield from itertools.islice(
            executor.read(index, [bundle], order.seed_of(index)), windows_each
        )
        executor.close()


def _gil_seconds(
    data: ListedSources, maker: WindowMaker, per_row: dict[str, float], tokens: float
) -> float:
    if data.settings.reader.processes != 0:
        return _SERIAL_S_PER_TOKEN * tokens
    share = _GIL_SHARE_IN_A_LIBRARY
    if maker.task.holds_the_gil:
        share = _GIL_SHARE_IN_PYTHON
    return per_row["cpu/decode"] + per_row["cpu/pack"] + share * per_row["cpu/tokenize"]


def _seconds_to_load(maker: WindowMaker, window: Window) -> float:
    """Returns the CPU time for the late fields of one row, from a few."""
    rows = min(window.summary.rows, _TIMED_LATE_ROWS)
    if LATE not in window.rows.fields or not rows:
        return 0
    before = maker.metrics.totals().get("cpu/decode", 0)
    for row in range(rows):
        load_late_fields(maker, LateRow.of(window, row))
    return (maker.metrics.totals().get("cpu/decode", 0) - before) / rows
