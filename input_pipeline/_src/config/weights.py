"""A source's weight, as a function of the step."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..base import ConfigError, Json

_LONGEST_TEXT = 80
_MOST_POINTS = 64  # in a state


def number_or_nan(value: Json) -> float:
    """Returns a value as a number, or else NaN. Text counts, since YAML reads 1e-5 as text."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def amount(value: Json, key: str) -> float:
    """Returns the value of a key that takes a finite number of 0 or more."""
    number = number_or_nan(value)
    if not 0 <= number < math.inf:
        raise ConfigError(f"{key}={value!r}, but it must be a number that is 0 or more.")
    return number


@dataclass(frozen=True)
class Weight:
    """A weight that may change with the step."""

    at: Callable[[int], float]
    text: str  # how it was given, to report a change at a resume
    turns: tuple[int, ...] | None = (0,)  # the steps that it was given for; None for a function
    is_linear: bool = False  # whether it moves evenly between those
    is_curved: bool = False  # whether it moves in another way, as within a group that moves

    def points(self) -> list[tuple[int, float]]:
        """Returns the steps and values that define it, or none if few cannot."""
        if self.turns is None or self.is_curved or len(self.turns) > _MOST_POINTS:
            return []
        return [(step, self.at(step)) for step in self.turns]

    @property
    def constant(self) -> bool:
        return self.turns == (0,)


def parse_weight(value: Json, key: str, linear: bool) -> Weight:
    """Parses a number, a mapping `{step: weight}`, or a function of the step.

    Between the steps of a mapping the weight stays as it is, or with `linear` moves evenly.

    >>> parse_weight({0: 1, 10: 3}, "weight", linear=True).at(5)
    2.0
    """
    if callable(value):
        return Weight(at=functools.partial(_call, value, key), text="a function", turns=None)
    # YAML reads {0:1} as the key "0:1" with no value.
    lacks_space = isinstance(value, Mapping) and None in value.values()
    if lacks_space or isinstance(value, list):
        raise ConfigError(
            f"{key}={value!r}. Write a number, or {{step: weight, ...}} with a space after each "
            "colon."
        )
    if isinstance(value, Mapping):
        return _parse_steps(value, key, linear)
    number = amount(value, key)
    return Weight(at=lambda step: number, text=f"{number:g}")


ONE = parse_weight(1, "weight", linear=False)
"""The weight of a source that gives none."""


def _call(function: Callable[[int], object], key: str, step: int) -> float:
    """Calls a user's function of the step, and checks what it returns."""
    try:
        value = function(step)
    except Exception as error:
        raise ConfigError(
            f"{key}({step}) raised {error!r}. It must return a number for every step."
        ) from error
    return amount(value, f"{key}({step})")


def _parse_steps(by_step: Mapping[Json, Json], key: str, linear: bool) -> Weight:
    """Parses `{step: weight, ...}`."""
    numbers = [amount(step, f"a step of {key}") for step in by_step]
    steps = [int(number) for number in numbers]
    values = [amount(value, f"{key}[{step}]") for step, value in by_step.items()]
    if not steps or steps != sorted(set(numbers)):
        raise ConfigError(
            f"{key} has the steps {list(by_step)}, but they must be whole numbers in rising order."
        )
    text = " ".join(f"{step}:{value:g}" for step, value in zip(steps, values, strict=True))
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:60]}... ({len(steps)} steps)"
    return Weight(
        at=functools.partial(_weight_at, steps, values, linear),
        text=text,
        turns=tuple(sorted({0, *steps})),
        is_linear=linear,
    )


def _weight_at(steps: Sequence[int], values: Sequence[float], linear: bool, step: int) -> float:
    """Returns the weight at `step`. The first value holds before `steps`, and the last after."""
    if step < steps[0]:
        return values[0]
    before = bisect.bisect_right(steps, step) - 1
    after = before + 1
    if not linear or after == len(steps):
        return values[before]
    rise = values[after] - values[before]
    return values[before] + rise * (step - steps[before]) / (steps[after] - steps[before])


def nest(outer: Weight, members: list[Weight]) -> list[Weight]:
    """Shares out a group's weight: each member gets `outer * member / sum(members)`."""

    @functools.lru_cache(maxsize=1)  # All the members are asked about one step in turn.
    def parts_at(step: int) -> list[float]:
        inner = [member.at(step) for member in members]
        total = math.fsum(inner)
        if not total:
            return [0.0] * len(members)
        group = outer.at(step)
        return [group * each / total for each in inner]

    def part_at(index: int, step: int) -> float:
        return parts_at(step)[index]

    turns = _all_turns([outer, *members])
    is_curved = any(
        each.is_curved or (each.is_linear and not each.constant) for each in [outer, *members]
    )
    return [
        Weight(
            at=functools.partial(part_at, index),
            text=f"{member.text} of {outer.text}",
            turns=turns,
            is_curved=is_curved,
        )
        for index, member in enumerate(members)
    ]


def _all_turns(weights: Sequence[Weight]) -> tuple[int, ...] | None:
    """Returns the steps that any of the weights was given for, or None if one is a function."""
    steps: set[int] = set()
    for weight in weights:
        if weight.turns is None:
            return None
        steps.update(weight.turns)
    return tuple(sorted(steps))
