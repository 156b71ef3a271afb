"""Checks that a fraction of an epoch is a fair share of a source of sequential files.

The last epoch stops at a share of the bytes, all from the files' starts. If the files are sorted
by length, that is another share of the records.
"""

from collections.abc import Iterator

import numpy as np

from ..base import ConfigError, log
from ..config import SourceSpec
from .buffers import BufferBudget
from .bundles import Fetched
from .files import SourceFiles
from .making import open_bundle

_MOST_SCANNED_BYTES = 64 << 20
_BUFFER_BYTES = 500 * 10**6
_TOLERANCE = 0.05
_ADVICE = "Shuffle the files' records, or convert them with `input-pipeline prepare`."


def check_fraction(spec: SourceSpec, files: SourceFiles, last_epoch_seed: int) -> None:
    """Raises if the fraction is unfair. Of a source too large to scan, it only warns."""
    fraction = float((spec.repetitions or 0) % 1)
    if files.layout.span > _MOST_SCANNED_BYTES:
        log.warning(
            "The last %g of an epoch of %r comes from the starts of its files, which is a fair "
            "sample only if they are not sorted. %s",
            fraction,
            spec.name,
            _ADVICE,
        )
        return
    spans = [0]  # Both count up through the epoch.
    records = [0]
    for windows in _windows_in_order(files, last_epoch_seed):
        spans.append(spans[-1] + sum(each.span for each in windows))
        records.append(records[-1] + sum(len(each.records) + each.blanks for each in windows))
    share = np.interp(fraction * spans[-1], spans, records) / max(records[-1], 1)
    if abs(share - fraction) > _TOLERANCE:
        raise ConfigError(
            f"The repetitions of {spec.name!r} end with {fraction:g} of an epoch, but that would "
            f"be {share:.0%} of its records: its files can be read only from their starts, and "
            f"are sorted by length. {_ADVICE}"
        )


def _windows_in_order(files: SourceFiles, epoch_seed: int) -> Iterator[list[Fetched]]:
    """Yields an epoch's windows about as a run takes them: one of each open bundle at a time."""
    layout = files.layout
    budget = BufferBudget(_BUFFER_BYTES, is_strict=False)
    for first in range(0, layout.bundles, layout.sizes.open_bundles):
        numbers = range(first, min(first + layout.sizes.open_bundles, layout.bundles))
        bundles = [open_bundle(files, number, epoch_seed, budget) for number in numbers]
        window = 0
        while bundles:
            fetched = [bundle.fetch(window) for bundle in bundles]
            yield fetched
            bundles = [bundle for i, bundle in enumerate(bundles) if not fetched[i].last]
            window += 1
