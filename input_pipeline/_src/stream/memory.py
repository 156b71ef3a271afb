"""What a config's open bundles need of a reader's memory, and how well they mix, from the listing alone."""

from ..base import ConfigError, log
from ..windows import MemoryBudget
from .sources import ListedSources

_FEW_LANES, _LONG_LANE = 8, 16 << 20  # bytes
STEPS_HELD = 3  # slabs: one being filled, and two on their way


def open_bundles(data: ListedSources, step: int = 0) -> list[int]:
    """How many bundles each source has open on all the readers together."""
    schedule, start = data.new_schedule(), data.beginning().position
    weights = schedule.weights(step)
    return [
        min(schedule.fan_in(i, progress, weight, sum(weights)), source.bundles) if weight else 0
        for i, (source, progress, weight) in enumerate(
            zip(data.scheduled, start.sources, weights, strict=True)
        )
    ]


def warn_of_poor_mixing(data: ListedSources) -> None:
    """A part of a file that is read from its start comes nearly in order, and only open ones mix with it."""
    for source, maker, bundles in zip(data.sources, data.makers, open_bundles(data), strict=True):
        layout = maker.files.layout
        lanes = layout.slices * bundles // layout.bundles
        if (
            layout.shuffle
            and layout.sequential
            and 0 < lanes < _FEW_LANES
            and layout.data_bytes > layout.slices * _LONG_LANE
        ):
            log.warning(
                "The source %r mixes poorly: it is read in order, from %d places at a time. Unless its records are "
                "shuffled already, convert it with `input-pipeline prepare`, whose files can be entered anywhere.",
                *(source.spec.name, lanes),
            )


def slab_bytes(data: ListedSources, readers: int) -> int:
    row_format = data.makers[0].task.rows
    words = sum(map(row_format.words_of, row_format.fields))
    return STEPS_HELD * 4 * words * data.settings.schedule.batching.rows // readers


def least_bytes(data: ListedSources, readers: int) -> int:
    """For the windows that one reader has in use at the first step, its slabs and the excluded values."""
    windows = sum(
        count * maker.window_bytes
        for count, maker in zip(open_bundles(data), data.makers, strict=True)
    )
    excluded = sum(
        values.hashes.nbytes
        for values in {each for maker in data.makers for each in maker.excluded}
    )
    return windows // readers + slab_bytes(data, readers) + excluded


def reserve(budget: MemoryBudget, least: int) -> None:
    """Leaves buffers only what these bytes do not need."""
    if budget.is_strict and least > budget.limit:
        raise ConfigError(
            f"data_memory_budget_mb={budget.limit // 10**6}, but each reader needs about {-(-least // 10**6):,} MB for "
            "the rows that it has open. Raise the budget, let more hosts read by lowering expansion_factor_real_data, "
            "or use a smaller batch or fewer sources."
        )
    budget.buffer_limit = min(
        budget.buffer_limit, max(budget.limit - least, 0 if budget.is_strict else budget.limit // 8)
    )
