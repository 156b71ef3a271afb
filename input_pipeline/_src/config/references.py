"""Replaces `${key}`, `${oc.env:NAME,default}` and the word none in the values of a config.

The syntax is OmegaConf's, but that library would not do. It refuses a default such as `part-[0-3]`,
reads a default of `1.10` as 1.1, takes every `${` in a chat template for a reference, turns a
transform that is a dataclass into a dict, and has no limit on references that multiply.
"""

import contextlib
import os
import re

from ..base import ConfigError, Json
from . import yaml_files
from .keys import Config, Keys
from .text_keys import FREE_TEXT_KEYS, Place, none_means_null

_REFERENCE = re.compile(r"\$\{([\w.]+|oc\.env:[^}]+)\}")
_ENVIRONMENT = "oc.env:"
_LONGEST_CHAIN = 20  # of references that lead to references
_BYTES_PER_VALUE = 100
_PART = "[]"  # in a place: an item of a list, or a part of a string


def resolve_references(keys: Keys) -> Keys:
    """Returns the keys with all references replaced. One may also name a key that has its default.

    >>> resolve_references({"root": "gs://data", "hf_path": "${root}/c4"})["hf_path"]
    'gs://data/c4'
    """
    resolver = _Resolver(keys)
    return {key: resolver.resolve(value, (key,), depth=0) for key, value in keys.items()}


def keys_behind(key: str, keys: Keys) -> set[str]:
    """Returns a key, and all that it refers to, however indirectly.

    >>> sorted(keys_behind("a", {"a": "--x ${b.y}", "b": {"y": "${c}"}, "c": 1, "d": 2}))
    ['a', 'b', 'c']
    """
    found = {key}
    to_visit = [key]
    while to_visit:
        references = _REFERENCE.findall(str(keys.get(to_visit.pop())))
        names = {each.partition(".")[0] for each in references if not each.startswith(_ENVIRONMENT)}
        to_visit += names - found
        found |= names
    return found


class _Resolver:
    """Follows references, up to a limit on the size of all that they stand for."""

    def __init__(self, keys: Keys) -> None:
        defaults = {key: field.default for key, field in Config.model_fields.items()}
        self._keys = defaults | keys
        self._bytes_left = yaml_files.LARGEST_FILE

    def resolve(self, value: Json, place: Place, depth: int) -> Json:
        """Resolves a value that ends up at `place`. `depth` counts the references that led here."""
        if depth:
            self._count(value, place)
        if isinstance(value, dict):
            return {
                name: self.resolve(item, (*place, str(name)), depth) for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.resolve(item, (*place, _PART), depth) for item in value]
        if not isinstance(value, str) or place[0] in FREE_TEXT_KEYS:
            return value
        whole = _REFERENCE.fullmatch(value)
        if whole:  # It keeps the type of what it refers to.
            return self._look_up(whole, place, depth)
        if value.lower() == "none" and none_means_null(place):
            return None
        return _REFERENCE.sub(lambda match: self._spell(match, place, depth), value)

    def _count(self, value: Json, place: Place) -> None:
        """Takes the size of a value that a reference stands for from what is left."""
        self._bytes_left -= _BYTES_PER_VALUE
        if isinstance(value, str):
            self._bytes_left -= len(value)
        if self._bytes_left < 0:
            raise ConfigError(
                f"The ${{...}} references of {place[0]} grow past the limit for a config. "
                "Use fewer."
            )

    def _spell(self, match: re.Match[str], place: Place, depth: int) -> str:
        """Returns the text for a reference inside a longer string."""
        value = self._look_up(match, (*place, _PART), depth)
        if isinstance(value, bool) and place[0] in Config.model_fields:
            raise ConfigError(
                f"{place[0]} has {match.group()}, which YAML reads as {value}. "
                "Put its value in quotes."
            )
        return str(value)

    def _look_up(self, match: re.Match[str], place: Place, depth: int) -> Json:
        """Returns what one reference stands for, with its own references resolved."""
        name = match.group(1)
        with contextlib.suppress(KeyError, TypeError, RecursionError):
            if name.startswith(_ENVIRONMENT):
                return _variable(name.removeprefix(_ENVIRONMENT))
            if depth < _LONGEST_CHAIN:
                value = self._keys
                for part in name.split("."):
                    value = value[part]
                return self.resolve(value, place, depth + 1)
        raise ConfigError(
            f"{place[0]} refers to {match.group()}, which is not set or refers back to it."
        )


def _variable(text: str) -> str:
    """Returns the value for `NAME` or `NAME,default`, and raises `KeyError` if there is none."""
    name, comma, default = text.partition(",")
    if comma:
        return os.environ.get(name, default)
    return os.environ[name]
