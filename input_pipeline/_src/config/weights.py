"""A source's weight as a function of the step."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..base import ConfigError, Json


def amount(value: Json, key: str) -> float:
    """A finite number that is not negative. YAML reads 1e-5 as a string, so strings count."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ConfigError(f"{key}={value!r}, but it must be a number that is 0 or more.")
    return number


@dataclass(frozen=True)
class Weight:
    at: Callable[[int], float]
    text: str  # how it was given, to report a change at a resume
    turns: tuple[int, ...] | None = (0,)  # the steps that it was given for; None for a function

    @property
    def constant(self) -> bool:
        return self.turns == (0,)


def parse_weight(value: Json, key: str, linear: bool) -> Weight:
    if callable(value):
        return Weight(
            lambda step: amount(_call(value, step, key), f"{key}({step})"), "a function", None
        )
    if isinstance(value, list) or (isinstance(value, Mapping) and None in value.values()):
        raise ConfigError(
            f"{key}={value!r}. Write a number, or {{step: weight, ...}} with a space after each colon."
        )
    if not isinstance(value, Mapping):
        number = amount(value, key)
        return Weight(lambda step: number, f"{number:g}")
    counts = [amount(step, f"a step of {key}") for step in value]
    steps, values = (
        [int(count) for count in counts],
        [amount(value[step], f"{key}[{step}]") for step in value],
    )
    if not steps or steps != sorted(set(counts)):
        raise ConfigError(
            f"{key} has the steps {list(value)}, but they must be whole numbers in rising order."
        )

    def at(step: int) -> float:
        i = bisect.bisect_right(steps, step) - 1
        if i < 0 or i == len(steps) - 1 or not linear:
            return values[max(i, 0)]
        return values[i] + (values[i + 1] - values[i]) * (step - steps[i]) / (
            steps[i + 1] - steps[i]
        )

    text = " ".join(f"{step}:{number:g}" for step, number in zip(steps, values, strict=True))
    return Weight(
        at,
        text if len(text) <= 80 else f"{text[:60]}... ({len(steps)} steps)",
        tuple(sorted({0, *steps})),
    )


def _call(function: Callable[[int], object], step: int, key: str) -> object:
    try:
        return function(step)
    except Exception as error:
        raise ConfigError(
            f"{key}({step}) raised {error!r}. It must return a number for every step."
        ) from error


def nest(outer: Weight, members: list[Weight]) -> list[Weight]:
    """The part of a group's weight that goes to each member."""

    @functools.lru_cache(maxsize=1)  # All the members are asked about one step in turn.
    def parts(step: int) -> list[float]:
        inner = [member.at(step) for member in members]
        total = math.fsum(inner)
        group = outer.at(step) if total else 0.0
        return [group * each / total if total else 0.0 for each in inner]

    def part(index: int, step: int) -> float:
        return parts(step)[index]

    turns = [weight.turns for weight in (outer, *members)]
    merged = (
        None if None in turns else tuple(sorted({step for steps in turns for step in steps or ()}))
    )
    return [
        Weight(functools.partial(part, i), f"{each.text} of {outer.text}", merged)
        for i, each in enumerate(members)
    ]
