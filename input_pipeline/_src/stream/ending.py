"""Says why the data has ended while some sources have rows left."""

from ..schedule import EPOCH, Position, Schedule

_MOST_NAMED = 10


def explain_end(schedule: Schedule, position: Position) -> str:
    """Returns a sentence or two, or "" if every source has given all that it was to give."""
    spent = []
    left = []
    for index, (source, progress) in enumerate(
        zip(schedule.sources, position.sources, strict=True)
    ):
        end = schedule.end_of(index, progress)
        if source.is_exhausted(progress, end):
            spent.append(repr(source.name))
        else:
            reached = progress.epoch * EPOCH + source.epoch_share(progress)
            left.append(
                f"about {(end - reached) / max(end - progress.start, 1):.0%} of {source.name!r}"
            )
    if not left or schedule.by_repetitions:
        return ""
    step = position.step // schedule.settings.batching.per_step
    start = f"The data ends at step {step:,}, with {_listed(left)} left"
    criterion = schedule.settings.criterion
    if criterion != "first_dataset_exhausted":
        return f"{start}, since the sources with rows left have weight 0."
    if not spent:
        if schedule.settings.stop_first:
            return f"{start}, by end_of_data=stop_first."
        return ""
    return (
        f"{start}, since {_listed(spent)} has run out and stop_criterion={criterion}. "
        "With stop_criterion=all_datasets_exhausted, the other sources go on."
    )


def _listed(words: list[str]) -> str:
    if len(words) > _MOST_NAMED:
        words = [*words[:_MOST_NAMED], f"{len(words) - _MOST_NAMED} more"]
    return ", ".join(words)
