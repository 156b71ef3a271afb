"""Parses a source's `min_tokens` and `max_tokens`."""

from collections.abc import Mapping
from typing import NamedTuple

from ..base import ConfigError, Json


class LengthLimits(NamedTuple):
    """A document is kept if its number of tokens lies within these. None is no limit."""

    min_tokens: int | None = None
    max_tokens: int | None = None

    @property
    def keys(self) -> list[str]:
        """The names of the limits that are set."""
        return [name for name, limit in self._asdict().items() if limit is not None]


def parse_lengths(given: Mapping[str, Json], inherited: LengthLimits, key: str) -> LengthLimits:
    """Puts the limits that the source `key` gives in the place of those of its group."""
    for name, limit in given.items():
        least = 1 if name == "max_tokens" else 0
        is_valid = limit is None or (type(limit) is int and limit >= least)
        if not is_valid:
            raise ConfigError(
                f"{key}.{name}={limit!r}, but it must be a whole number of at least {least}."
            )
    shortest, longest = inherited._replace(**given)
    if shortest and longest and shortest > longest:
        raise ConfigError(
            f"{key} has min_tokens={shortest} and max_tokens={longest}, which keep no document. "
            "Change one of them."
        )
    return LengthLimits(min_tokens=shortest or None, max_tokens=longest)
