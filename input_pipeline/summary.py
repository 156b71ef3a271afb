"""What readers tell the schedule about a window."""

from typing import NamedTuple

Key = tuple[int, int, int, int]
"""Names a window: source, epoch, run, and its number in the run."""


class Summary(NamedTuple):
    rows: int = 0
    documents: int = 0
    span: int = 0  # how much of the source it covers, in the units of the source's own span
    checksum: int = 1  # never 0, which a cursor uses for "not entered yet"
    last: int = 0  # 1 if it ends its run
    bad: int = 0
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0
    failed: int = 0  # 1 if it could not be computed; its reader knows why
