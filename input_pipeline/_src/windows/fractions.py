"""Checks that a fraction of an epoch is a fair share of a source that can be read only from the starts of its files."""

import itertools

import numpy as np

from ..base import ConfigError, log
from ..config import SourceSpec
from .budget import MemoryBudget
from .files import SourceFiles
from .sequential import open_bundle

_MOST_SCANNED_BYTES = 64 << 20
_TOLERANCE = 0.05


def check_fraction(spec: SourceSpec, source: SourceFiles, seed: int) -> None:
    """The last epoch, whose `seed` this is, stops at a share of the bytes. Sorted files make that unfair."""
    layout, fraction = source.layout, float((spec.repetitions or 0) % 1)
    advice = "Shuffle the files' records, or convert them with `input-pipeline prepare`."
    if layout.span > _MOST_SCANNED_BYTES:
        log.warning(
            "The last %g of an epoch of %r comes from the starts of its files, which is a fair sample only if they "
            "are not sorted. %s",
            *(fraction, spec.name, advice),
        )
        return
    windows, fan_in = [(0, 0)], layout.layout_sizes.open_bundles
    for first in range(0, layout.bundles, fan_in):
        bundles = [
            open_bundle(source, number, seed, MemoryBudget(None))
            for number in range(first, min(first + fan_in, layout.bundles))
        ]
        for window in itertools.takewhile(lambda _: bundles, itertools.count()):  # noqa: B023
            fetched = [bundle.fetch(window) for bundle in bundles]
            windows.append(
                (
                    sum(each.span for each in fetched),
                    sum(len(each.records) + each.blanks for each in fetched),
                )
            )
            bundles = [
                bundle for bundle, each in zip(bundles, fetched, strict=True) if not each.last
            ]
    spans, records = np.cumsum(windows, axis=0).T
    share = np.interp(fraction * spans[-1], spans, records) / max(records[-1], 1)
    if abs(share - fraction) > _TOLERANCE:
        raise ConfigError(
            f"The repetitions of {spec.name!r} end with {fraction:g} of an epoch, but that would be {share:.0%} of its "
            f"records: its files can be read only from their starts, and are sorted by length. {advice}"
        )
