"""Chooses how many of a source's windows are packed together.

Windows are cut by bytes, and each ends with a row that is part empty. That matters if a window has few rows: under a
filter that keeps little, beside large unused fields, or with very long rows.
"""

from collections.abc import Callable

from ..windows import WindowSummary

_PROBES = (1, 8, 64)  # windows to look at, until they tell enough
_TELLING_DOCUMENTS = 16
_FULL_PERCENT = 90
_LONG_ROW, _LONG_FULL_PERCENT = 1 << 18, 97  # Any window has few rows that are longer than this.
_MOST_SCALE = 4096


def choose_join_factor(
    probe: Callable[[int], list[WindowSummary]],
    windows: int,
    span: int,
    row_length: int,
    least_rows: int,
    eager: bool,
) -> int:
    """1, unless the windows that `probe` gives have fewer than `least_rows` each and are badly filled.

    With `eager` they need not be badly filled. That is for configs that the first release did not have.
    """
    if not least_rows or windows == 1:
        return 1
    full = _LONG_FULL_PERCENT if row_length > _LONG_ROW else _FULL_PERCENT
    for count in _PROBES:
        seen = probe(min(count, windows))
        rows, tokens = sum(each.rows for each in seen), sum(each.tokens for each in seen)
        is_thin = rows < least_rows * sum(each.rows > 0 for each in seen)
        is_loose = (
            eager or count == 1 or 100 * tokens < full * rows * row_length
        )  # One may be full by chance.
        if any(each.failed for each in seen) or (rows and not (is_thin and is_loose)):
            return 1
        if count > 1 and sum(each.documents for each in seen) >= _TELLING_DOCUMENTS:
            break
    if not tokens:
        return 1
    wanted = 3 * least_rows * row_length // 2  # tokens in a window
    join_factor = -(-wanted * windows * sum(each.span for each in seen) // (tokens * span))
    return max(1, min(join_factor, 2 * windows, _MOST_SCALE))


def lanes_at(join_factor: int, fan_in: int) -> int:
    """Joined windows mix more of a source and take longer to make, so fewer are open."""
    return max(min(fan_in, 4), fan_in // max(join_factor, 1))
