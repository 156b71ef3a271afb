"""Parses a source's `fim`, which turns fill-in-the-middle on."""

from collections.abc import Mapping
from typing import NamedTuple

from ..base import ConfigError, Json, suggest
from .weights import number_or_nan

_PARTS = ("prefix", "suffix", "middle")
_LARGEST_ID = 2**31 - 1


class FimSettings(NamedTuple):
    """How often a piece has its middle moved to its end, and how the parts are marked."""

    rate: float
    spm_rate: float  # the share of moved pieces in which the suffix comes before the prefix
    tokens: tuple[int | str, ...]  # the markers of the prefix, the suffix and the middle
    key: str  # for error messages

    @property
    def text(self) -> str:
        """Its one spelling, which a state holds."""
        return f"{{rate: {self.rate}, spm_rate: {self.spm_rate}, tokens: {list(self.tokens)}}}"


def parse_fim(value: Json, key: str) -> FimSettings | None:
    """Parses `{rate, spm_rate, tokens}`. Null, or a rate of 0, leaves the text as it is.

    >>> parse_fim({"tokens": [3, 4, "<mid>"]}, "mixture.code.fim").text
    "{rate: 0.5, spm_rate: 0.5, tokens: [3, 4, '<mid>']}"
    """
    if value is None:
        return None
    known = ("rate", "spm_rate", "tokens")
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be {{rate: ..., spm_rate: ..., tokens: [...]}}.")
    for name in value:
        if name not in known:
            hint = suggest(str(name), known) or f" It takes {', '.join(known)}."
            raise ConfigError(f"{key} has the unknown key {name!r}.{hint}")
    rate = _probability(value.get("rate", 0.5), f"{key}.rate")
    spm_rate = _probability(value.get("spm_rate", 0.5), f"{key}.spm_rate")
    if rate == 0:
        return None
    tokens = _markers(value.get("tokens"), f"{key}.tokens")
    return FimSettings(rate=rate, spm_rate=spm_rate, tokens=tokens, key=key)


def _probability(value: Json, key: str) -> float:
    number = number_or_nan(value)
    if not 0 <= number <= 1:
        raise ConfigError(f"{key}={value!r}, but it must be a number from 0 to 1.")
    return float(number)


def _markers(value: Json, key: str) -> tuple[int | str, ...]:
    """Parses three markers, given in a list or by the names of their parts."""
    markers = value
    if isinstance(value, Mapping) and value.keys() == set(_PARTS):
        markers = [value[part] for part in _PARTS]
    has_three = isinstance(markers, list | tuple) and len(markers) == len(_PARTS)
    if not has_three or not all(map(_is_marker, markers)):
        raise ConfigError(
            f"{key}={value!r}, but it must be the markers of the prefix, the suffix and the "
            "middle, in that order. Give each as an id, or as a string in quotes."
        )
    return tuple(markers)


def _is_marker(value: Json) -> bool:
    if isinstance(value, str):
        return bool(value)
    return type(value) is int and 0 <= value <= _LARGEST_ID
