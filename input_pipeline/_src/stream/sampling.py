"""Makes a few windows of a source, to estimate its size and what its rows cost.

Prepared data has exact counts. Its windows then only show how full the rows are.
"""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..base import DataError, order
from ..config import ReaderSettings
from ..rows import LATE
from ..sources import Source, source_seed_of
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
from .margins import margin_of_ratio, margin_of_share
from .sources import ListedSources
from .stored_counts import exact_amount, has_a_row_each, stored_counts

_SAMPLED_WINDOWS = 3
_MANY_SOURCES = 32  # Each of more than so many is timed in one place only.
_WINDOWS_FOR_A_PLAN = 512  # to count the rows of all its sources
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
    # The true rows and tokens of an epoch are within these shares of the estimates, 19 times in 20.
    rows_error: float = 0
    tokens_error: float = 0


class Sample(NamedTuple):
    """A source's `Size`, and more means for one row."""

    epoch_rows: float
    tokens: float
    documents: float
    rows_error: float
    tokens_error: float
    truncated: float  # tokens
    too_long: float  # not for a row: the share of the documents that are longer than one
    too_long_error: float  # to add to that share, or take from it
    cpu_s: float
    cost_error: float  # the share by which this and the next three may be off
    gil_s: float  # with the GIL held in the trainer's process
    requests: float
    bytes: float  # that are read


class _Measure(NamedTuple):
    """Something of which a source has a known amount, and each window has a share."""

    total: int
    of: Callable[[WindowSummary], int]


def sample_source(data: ListedSources, index: int) -> Sample:
    """Reads a few windows on threads of this process, and times them."""
    on_threads = data.settings._replace(reader=ReaderSettings(processes=0, memory_bytes=None))
    maker = data.makers[index]
    with Resources(on_threads) as resources:
        before = data.metrics.totals()
        windows = []
        cpu_until = [_cpu_seconds(before)]  # each window was made
        for window in _sampled_windows(data, index, resources):
            windows.append(window)
            cpu_until.append(_cpu_seconds(data.metrics.totals()))
        rows = sum(window.summary.rows for window in windows)
        per_row = collections.defaultdict[str, float](float)
        for name, total in data.metrics.totals().items():
            per_row[name] = (total - before.get(name, 0)) / max(rows, 1)

        source = data.sources[index]
        sampled = _size_of([window.summary for window in windows], _measure_of(source))
        fair_share = _WINDOWS_FOR_A_PLAN // len(data.sources)
        most_windows = min(max(fair_share, _SAMPLED_WINDOWS), _LEAST_COUNTED_WINDOWS)
        if maker.spec.is_filtered or not rows:  # What a filter keeps may lie in a few places.
            most_windows = _MOST_COUNTED_WINDOWS
        size = estimate_size(data, index, resources, most_windows)

    summaries = [window.summary for window in windows]
    documents = sum(map(_documents_read, summaries))
    truncated = sum(int(window.rows.counts[-1, 2]) for window in windows)
    too_long = sum(each.too_long for each in summaries)
    window_rows = [each.rows for each in summaries]
    load_s = max(_seconds_to_load(maker, window) for window in windows)
    return Sample(
        *size,
        truncated=truncated / max(rows, 1),
        too_long=too_long / max(documents, 1),
        too_long_error=margin_of_share(too_long, documents),
        cpu_s=_cpu_seconds(per_row) + load_s,
        cost_error=margin_of_ratio(np.diff(cpu_until).tolist(), window_rows),
        gil_s=_gil_seconds(data, maker, per_row, sampled.tokens),
        requests=per_row["requests"],
        bytes=per_row["bytes"],
    )


def _cpu_seconds(totals: dict[str, float]) -> float:
    return sum(totals.get(f"cpu/{stage}", 0) for stage in ("read", "decode", "tokenize", "pack"))


def estimate_size(
    data: ListedSources, index: int, resources: Resources, most_windows: int = _MOST_COUNTED_WINDOWS
) -> Size:
    """Makes windows of the first epoch, until the error is likely under half a percent."""
    source = data.scheduled[index]
    measure = _measure_of(data.sources[index])
    executor = data.new_executor(resources)
    seed = data.epoch_seed(source_seed_of(data.sources[index].spec), 0)

    def summaries_of(places: list[Place], join_factor: int = 1) -> list[WindowSummary]:
        keys = [WindowKey(index, 0, join_factor, *place) for place in places]
        futures = [executor.submit(WindowPlan(key, seed)) for key in keys]
        return [future.result().summary for future in futures]

    join_factor = source.choose_join_factor(summaries_of)
    bundles = range(0, source.bundles, joined_bundles(join_factor, source.bundle_windows))
    visits = order.stratified(
        len(bundles), min(most_windows, _LEAST_COUNTED_WINDOWS), seed
    ).tolist()
    to_make = collections.deque((bundles[i], 0) for i in visits)
    least = _LEAST_COUNTED_WINDOWS
    if data.sources[index].layout.sequential:
        least *= 4  # The files' starts may be unlike their rest, which the error cannot show.
    least = min(least, source.bundles * source.bundle_windows)

    seen: list[WindowSummary] = []
    while to_make and len(seen) < most_windows:
        count = min(len(to_make), _LEAST_COUNTED_WINDOWS // 3, most_windows - len(seen))
        places = [to_make.popleft() for _ in range(count)]
        summaries = summaries_of(places, join_factor)
        for (bundle, window), summary in zip(places, summaries, strict=True):
            if not summary.last:
                to_make.append((bundle, window + 1))
        begun = {(index, 0, join_factor, bundle) for bundle, window in to_make if window > 0}
        executor.keep_bundles(begun)
        seen += summaries
        if len(seen) >= least and _is_close_enough(seen, measure):
            break
    executor.close()

    if not any(each.rows for each in seen) and not source.may_be_empty:
        raise DataError(
            f"The source {source.name!r} gave no rows in {len(seen)} samples. Check its data and "
            "filters."
        )
    if to_make:
        return _with_exact_amount(_size_of(seen, measure), data.sources[index])
    return _size_of(seen, measure=None)


def _measure_of(source: Source) -> _Measure:
    """Returns what goes most closely with the source's rows, of all that is known in advance."""
    exact = exact_amount(source)
    if exact:
        return _Measure(total=exact.tokens, of=lambda summary: summary.tokens)
    counts = stored_counts(source)
    if counts:
        return _Measure(total=counts.documents, of=_documents_read)
    return _Measure(total=source.layout.span, of=lambda summary: summary.span)


def _documents_read(summary: WindowSummary) -> int:
    return summary.documents + summary.dropped + summary.without_loss


def _with_exact_amount(size: Size, source: Source) -> Size:
    """Makes an estimate agree with the stored counts, if there are any."""
    exact = exact_amount(source)
    if not exact or not exact.documents:
        return size
    if has_a_row_each(source):
        size = size._replace(epoch_rows=exact.documents, rows_error=0)
    rows = size.epoch_rows
    return size._replace(
        tokens=exact.tokens / rows, documents=exact.documents / rows, tokens_error=0
    )


def _is_close_enough(seen: list[WindowSummary], measure: _Measure) -> bool:
    """Whether the rows for each unit are well known. Past half, it is best to count all."""
    rows = np.array([each.rows for each in seen], float)
    units = np.array([measure.of(each) for each in seen], float)
    residuals = rows - units * rows.sum() / max(units.sum(), 1)
    error = np.std(residuals) * len(seen) ** 0.5
    return bool(units.sum() < measure.total / 2 and error < _STANDARD_ERROR * rows.sum())


def _size_of(summaries: list[WindowSummary], measure: _Measure | None) -> Size:
    """Scales these windows up to their source. With no measure, they are the whole source."""
    rows = sum(each.rows for each in summaries)
    size = Size(
        epoch_rows=max(1, rows),
        tokens=sum(each.tokens for each in summaries) / max(rows, 1),
        documents=max(sum(each.documents for each in summaries), 1) / max(rows, 1),
    )
    if measure is None:
        return size
    units = list(map(measure.of, summaries))
    seen_share = max(sum(units), 1) / max(measure.total, 1)
    # The finite population correction: only the part that was not read is uncertain.
    unseen_factor = max(0.0, 1 - seen_share) ** 0.5
    return size._replace(
        epoch_rows=max(1, rows / seen_share),
        rows_error=unseen_factor * margin_of_ratio([each.rows for each in summaries], units),
        tokens_error=unseen_factor * margin_of_ratio([each.tokens for each in summaries], units),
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
