"""What the schedule knows of a source, and how far the source has come."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from ..config import Weight
from ..windows import Place, Remainders, WindowSummary
from .cursors import Cursors
from .joining import choose_join_factor
from .shares import divide_up

EPOCH = 10**9
"""Places in a source count billionths of an epoch, so that repetitions can be fractions.

A source with `repetitions: 2.5` starts at 0 and has its `end` at `2.5 * EPOCH`.
"""
FOREVER = 10**30
"""An end that is never reached."""


@dataclass
class SourceProgress:
    """Where a source stands. A committed progress is never changed: a step works on a copy."""

    source_seed: int
    start: int = 0  # where the present pass began, in units of `EPOCH`
    epoch: int = 0
    next_bundle: int = 0  # the first of this epoch that has not been opened
    join_factor: int = 0  # 0 until the source is first read
    cursors: Cursors = field(default_factory=Cursors.of)  # Those beyond its share wait.
    drained: int = 0  # 1 once a bundle of this epoch has ended with none to take its place
    carry: int = 0  # what rounding owes it: see `apportion`
    taken: int = 0  # rows of this epoch

    # What tells the rows of an epoch. `seen` are sums over the windows entered in this one.
    seen_rows: int = 0
    seen_span: int = 0
    seen_extra_rows: int = 0
    last_rows: int = 0  # of the epoch before, or 0 if they say nothing of this one

    # `max_bad_records` limits the worst epoch, so that meeting a record again does not count.
    bad_now: int = 0  # in this epoch
    bad_most: int = 0  # in the worst epoch

    # Totals for `stats()`.
    bad: int = 0
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0
    dropped: int = 0  # documents, for their length
    dropped_tokens: int = 0
    repeated: int = 0  # rows of windows that were started again after a correction

    # How much of this epoch was given under earlier recipes, in units of `EPOCH`. `taken` and
    # `seen` count from the last change of recipe.
    done: int = 0
    # What that change left. They are opened when the join factor is chosen.
    remainders: Remainders | None = None
    # The windows that an older revision of the stream entered, and that were not seen since.
    older_windows: frozenset[Place] = frozenset()

    @property
    def has_begun_epoch(self) -> bool:
        """Whether a bundle of this epoch has been opened."""
        return self.next_bundle > 0


@dataclass(frozen=True)
class ScheduledSource:
    """What every host knows about a source from the config and its listing."""

    name: str
    bundles: int
    span: int  # its size, to which the spans of its windows add up
    weight: Weight | None = None
    repetitions: Fraction | None = None  # in the place of a weight
    exact_rows: int = 0  # of an epoch, if each record gives one row and the listing counts them
    window_rows: int = 200  # a guess from the files' sizes
    bundle_windows: int = 1  # likewise
    row_length: int = 1
    least_rows: int = 0  # Badly filled windows with fewer are joined.
    joins_eagerly: bool = False  # whether well filled ones are joined too
    first_window_divisor: int = 1  # as in `LayoutSizes`
    may_be_empty: bool = False  # whether an epoch with no row is no fault
    # If the source gets a new layout: the first epoch of that, and the source from then on.
    successor: "tuple[int, ScheduledSource] | None" = None

    def at(self, epoch: int) -> "ScheduledSource":
        """Returns the source as it is laid out in an epoch."""
        if self.successor:
            first_epoch, successor = self.successor
            if epoch >= first_epoch:
                return successor
        return self

    def choose_join_factor(self, summaries_of: Callable[[list[Place]], list[WindowSummary]]) -> int:
        """Returns an epoch's join factor. `summaries_of` gives those of its unjoined windows."""

        def probe(count: int) -> list[WindowSummary]:
            """It looks at each bundle's first window, and then at each one's second."""
            places = [(number % self.bundles, number // self.bundles) for number in range(count)]
            return summaries_of(places)

        return choose_join_factor(
            probe=probe,
            windows=self.bundles * self.bundle_windows,
            span=self.span,
            row_length=self.row_length,
            least_rows=self.least_rows,
            eager=self.joins_eagerly,
            first_window_divisor=self.first_window_divisor,
        )

    def is_weighted_after(self, step: int) -> bool:
        """Says whether the config gives the source a positive weight at a later turn."""
        weight = self.weight
        if weight is None or not weight.turns:
            return False
        return any(weight.at(turn) for turn in weight.turns if turn > step)

    def epoch_rows(self, progress: SourceProgress) -> int:
        """Returns the rows of an epoch, as well as they are known, or 0 if nothing is known."""
        source = self.at(progress.epoch)
        has_seen_all = progress.seen_span >= source.span and not progress.done
        if has_seen_all:
            return progress.seen_rows
        if source.exact_rows and not progress.seen_extra_rows:
            return source.exact_rows
        if progress.last_rows:
            return progress.last_rows
        if source.exact_rows:  # It counts the records, and some have given several rows.
            seen_records = progress.seen_rows - progress.seen_extra_rows
            return source.exact_rows * progress.seen_rows // max(seen_records, 1)
        return source.span * progress.seen_rows // max(progress.seen_span, 1)

    def epoch_share(self, progress: SourceProgress) -> int:
        """Returns how much of its epoch the source has given, in units of `EPOCH`."""
        rows = max(self.epoch_rows(progress), 1)
        return min(EPOCH, progress.done + divide_up(progress.taken * EPOCH, rows))

    def is_epoch_share_estimated(self, progress: SourceProgress) -> bool:
        """Says whether the source is in an epoch whose rows are known only from those seen."""
        if progress.done:
            return True
        source = self.at(progress.epoch)
        is_counted = source.exact_rows > 0 and not progress.seen_extra_rows
        is_known = progress.seen_span >= source.span or is_counted or progress.last_rows > 0
        return progress.taken > 0 and not is_known

    def rows_left(self, progress: SourceProgress, end: int) -> int:
        """Returns the rows before `end`, as well as they are known.

        With 100 rows an epoch, 30 taken of epoch 1 and the end at 2.5 epochs, 120 are left.
        """
        rows = self.epoch_rows(progress)
        from_epoch_start = (end - progress.epoch * EPOCH) * rows // EPOCH
        under_earlier_recipes = progress.done * rows // EPOCH
        return from_epoch_start - under_earlier_recipes - progress.taken

    def is_exhausted(self, progress: SourceProgress, end: int) -> bool:
        """Says whether the source has reached `end`."""
        ahead = end - progress.epoch * EPOCH
        if ahead <= 0:
            return True
        if ahead >= EPOCH:  # A whole epoch ends with its last window, whatever was estimated.
            return False
        return self.epoch_rows(progress) > 0 and self.rows_left(progress, end) <= 0
