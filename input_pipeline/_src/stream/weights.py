"""Checks the weights that `set_weights` is given, and puts them into a state."""

import dataclasses
from collections.abc import Mapping

from ..base import ConfigError, suggest
from ..config import DataSettings, amount
from ..state import State
from .sources import ListedSources

_MOST_NAMED = 20


def checked_weights(weights: Mapping[str, float], settings: DataSettings) -> dict[str, float]:
    """Returns the weights as numbers, and raises if they do not fit the mixture."""
    names = [source.name for source in settings.sources]
    if not settings.is_training or not settings.sources[0].weight:
        raise ConfigError(
            "set_weights is for training on a mixture by weights, and not by repetitions."
        )
    if not isinstance(weights, Mapping):
        raise ConfigError(
            f"set_weights takes a mapping from the names of sources, {names[:_MOST_NAMED]}, to "
            "their weights."
        )
    for name in weights:
        if name not in names:
            raise ConfigError(
                f"set_weights names {name!r}, but the sources are {names[:_MOST_NAMED]}."
                f"{suggest(str(name), names)}"
            )
    return {name: amount(weight, f"set_weights: {name}") for name, weight in weights.items()}


def with_weights(state: State, weights: Mapping[str, float] | None) -> State:
    """Adds these overrides to those that hold at the state's step. None removes them all."""
    step = state.position.step
    overridden = {}
    if weights is not None:
        overridden = {**state.overrides.at(step), **weights}
    return dataclasses.replace(state, overrides=state.overrides.with_call(step, overridden))


def check_some_weight(data: ListedSources, state: State) -> None:
    if not any(data.new_schedule(state.overrides).weights(state.position.step)):
        raise ConfigError("set_weights would make every weight 0. Make one positive.")
