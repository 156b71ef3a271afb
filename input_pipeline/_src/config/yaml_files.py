"""Reads the small YAML and JSON files that people write by hand.

It differs from `yaml.safe_load` in three ways. A word stays text where a config holds text, a key
that is given twice is refused, and there are limits on what a file may grow to.
"""

import contextlib
import json
from collections.abc import Iterable

import yaml

from ..base import ConfigError, Json, redact
from .text_keys import Place, has_names_as_keys, is_text

LARGEST_FILE = 16 << 20
MOST_VALUES = 1_000_000
DEEPEST = 64
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_STRING = "tag:yaml.org,2002:str"
_TOO_DEEP = f"it nests deeper than the limit of {DEEPEST} levels. Flatten it"


def read(path: str, key: str, at: Place = ()) -> dict[Json, Json]:
    """Returns the mapping in the file that `key` names. `at` is its place in a config."""
    where = redact(path)
    content = parse(_read_text(path, key), where, at=at)
    if not isinstance(content, dict | None):
        raise ConfigError(
            f"{key}: {where} must hold `key: value` lines, but it holds a {type(content).__name__}."
        )
    return content or {}


def _read_text(path: str, key: str) -> str:
    """Reads a local or remote file of at most `LARGEST_FILE` bytes."""
    import fsspec

    where = redact(path)
    try:
        with fsspec.open(path, "rb", expand=False) as file:
            data = file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{key}: cannot read {where} ({type(error).__name__}). Check the path."
        ) from None
    if len(data) > LARGEST_FILE:
        raise ConfigError(
            f"{key}: {where} is larger than the limit of {LARGEST_FILE >> 20} MiB. Is it a config?"
        )
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ConfigError(f"{key}: {where} is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, where: str, unique: bool = True, at: Place | None = None) -> Json:
    """Parses YAML or JSON. With `unique`, a key that is given twice is refused.

    `at` is the place that the text has in a config, if it is part of one.
    """
    try:
        content = _load(text, unique, at)
        _check_depth(content)
    except RecursionError:
        raise ConfigError(f"{where}: {_TOO_DEEP}.") from None
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}.") from None
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        if mark:
            where = f"{where}, line {mark.line + 1}"
        problem = getattr(error, "problem", "bad value")
        raise ConfigError(f"{where} is not valid YAML: {problem}.") from None
    return content


def _load(text: str, unique: bool, at: Place | None) -> Json:
    """Parses text as JSON if it is that, and otherwise as YAML."""
    is_word = at is not None and is_text(at) and not text.lstrip().startswith(("{", '"'))
    if not is_word:  # JSON comes first, since YAML refuses JSON that is indented with tabs.
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads(text, object_pairs_hook=_unique_mapping)
    loader = _UniqueLoader(text) if unique else _LimitedLoader(text)
    node = loader.get_single_node()
    if node is None:
        return None
    if at is not None:
        node = _as_written(node, at)
    return loader.construct_document(node)


def _unique_mapping(pairs: Iterable[tuple[Json, Json]]) -> dict[Json, Json]:
    """Makes a dict of pairs, and refuses a key that comes twice."""
    mapping: dict[Json, Json] = {}
    for key, value in pairs:
        if key in mapping:
            raise ConfigError(f"{key!r} is given twice. Remove or rename one")
        mapping[key] = value
    return mapping


class _LimitedLoader(yaml.SafeLoader):
    """Counts an alias as all the values that it stands for: a few anchors can make billions."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._sizes: dict[yaml.Node | None, int] = {}  # the values in each finished node

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        values_before = self._values
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:  # If its node is not finished, that contains itself and has no end.
            self._values += self._sizes.get(node, MOST_VALUES)
        else:
            self._values += 1
        self._sizes.setdefault(node, self._values - values_before)
        if self._values > MOST_VALUES:
            raise ConfigError(
                f"with its anchors written out, it is over the limit of {MOST_VALUES:,} values. "
                "Cut it"
            )
        return node


class _UniqueLoader(_LimitedLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Json, Json]:
        names = [key.value for key, _ in node.value if isinstance(key.value, str)]
        _unique_mapping((name, None) for name in names if name != "<<")
        return super().construct_mapping(node, deep)


def _check_depth(content: Json) -> None:
    """Refuses lists and mappings that nest deeper than `DEEPEST`."""
    level = [content]
    for _ in range(DEEPEST + 1):
        level = [child for value in level for child in _children_of(value)]
        if not level:
            return
    raise ConfigError(_TOO_DEEP)


def _children_of(value: Json) -> Iterable[Json]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def _as_written(node: yaml.Node, place: Place) -> yaml.Node:
    """Returns a copy in which the words at places for text are strings. Null still unsets a key."""
    if isinstance(node, yaml.SequenceNode):
        items = [_as_written(item, place) for item in node.value]
        return yaml.SequenceNode(node.tag, items, node.start_mark)
    if isinstance(node, yaml.MappingNode):
        pairs = []
        for key, value in node.value:
            if key.tag == _MERGE or not isinstance(key, yaml.ScalarNode):
                pairs.append((key, _as_written(value, place)))
                continue
            name = _as_string(key) if has_names_as_keys(place) else key
            pairs.append((name, _as_written(value, (*place, key.value))))
        return yaml.MappingNode(node.tag, pairs, node.start_mark)
    if is_text(place) and node.tag != _NULL:
        return _as_string(node)
    return node


def _as_string(node: yaml.Node) -> yaml.Node:
    return yaml.ScalarNode(_STRING, node.value, node.start_mark)
