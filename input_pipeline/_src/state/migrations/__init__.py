"""Brings a state of an older format to the present one. Each released format has a module."""

from ...base import Json
from . import format_1, format_2
from .present import Present, TokenizerFacts

__all__ = ["Present", "TokenizerFacts", "migrate"]
_MIGRATIONS = {1: format_1.migrate, 2: format_2.migrate}


def migrate(content: dict[str, Json], present: Present) -> None:
    """Changes `content` in place, one format at a time."""
    while content["version"] in _MIGRATIONS:
        _MIGRATIONS[content["version"]](content, present)
        content["version"] += 1
