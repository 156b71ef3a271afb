"""Chooses a source's join factor: how many of its windows are packed together.

Windows are cut by bytes, and each ends with a row that is part empty. That matters if a window has
few rows: under a filter that keeps little, beside large unused fields, or with very long rows.
"""

from collections.abc import Callable

from ..windows import WindowSummary
from .shares import divide_up

_PROBES = (1, 8, 64)  # how many windows to look at, until they have enough documents
_ENOUGH_DOCUMENTS = 16
_FULL_PERCENT = 90
_LONG_ROW = 1 << 18  # Every window has few rows, if they are longer than this.
_LONG_FULL_PERCENT = 97
_MOST_JOIN_FACTOR = 4096
_LEAST_OPEN_BUNDLES = 4


def choose_join_factor(
    probe: Callable[[int], list[WindowSummary]],
    windows: int,
    span: int,
    row_length: int,
    least_rows: int,
    eager: bool,
    first_window_divisor: int = 1,
) -> int:
    """Returns 1, unless the source's first windows have few rows and those are badly filled.

    Then it aims at `1.5 * least_rows` full rows in a joined window. If `least_rows` is 32 and a
    window has tokens for 4 rows, that is a factor of 12.

    Args:
        probe: Gives the summaries of so many of the source's first windows.
        windows: How many windows the source has.
        span: The size of the source, in the unit of a summary's `span`.
        row_length: The tokens that a row has room for.
        least_rows: A window with fewer has few rows. With 0, windows are never joined.
        eager: Whether to join windows of few rows even if those are well filled.
        first_window_divisor: The very first window is so many times smaller than the others.
    """
    if not least_rows or windows == 1:
        return 1
    for count in _PROBES:
        seen = probe(min(count, windows))
        if any(summary.failed for summary in seen):
            return 1
        if any(summary.rows for summary in seen):
            expected_rows = least_rows if count > 1 else least_rows // first_window_divisor
            if not _have_few_rows(seen, expected_rows):
                return 1
            # A single window may be well filled by chance.
            if not eager and count > 1 and _are_well_filled(seen, row_length):
                return 1
        if count > 1 and sum(summary.documents for summary in seen) >= _ENOUGH_DOCUMENTS:
            break

    seen_tokens = sum(summary.tokens for summary in seen)
    seen_span = sum(summary.span for summary in seen)
    if not seen_tokens:
        return 1
    wanted_tokens = 3 * least_rows * row_length // 2
    # An average window has `seen_tokens / seen_span * span / windows` tokens.
    join_factor = divide_up(wanted_tokens * windows * seen_span, seen_tokens * span)
    return max(1, min(join_factor, 2 * windows, _MOST_JOIN_FACTOR))


def _have_few_rows(summaries: list[WindowSummary], least_rows: int) -> bool:
    """Says whether the windows that have any rows have fewer than `least_rows` on average."""
    rows = [summary.rows for summary in summaries if summary.rows]
    return sum(rows) < least_rows * len(rows)


def _are_well_filled(summaries: list[WindowSummary], row_length: int) -> bool:
    """Says whether so little of the windows' rows is padding that joining would not pay."""
    tokens = sum(summary.tokens for summary in summaries)
    room = sum(summary.rows for summary in summaries) * row_length
    if row_length > _LONG_ROW:
        return 100 * tokens >= _LONG_FULL_PERCENT * room
    return 100 * tokens >= _FULL_PERCENT * room


def open_after_joining(open_bundles: int, join_factor: int) -> int:
    """Lowers a source's number of open bundles by its join factor, but not below four.

    Joined windows mix more of a source and take longer to make. 16 become 8 at a factor of 2.
    """
    least = min(open_bundles, _LEAST_OPEN_BUNDLES)
    return max(least, open_bundles // max(join_factor, 1))
