"""Reads the small YAML and JSON files that people write by hand.

OmegaConf would read them too, but it takes every `${` for a reference, also in a chat template, and its errors quote
the line, which may hold a token.
"""

import contextlib
import json
from collections.abc import Iterable, ValuesView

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


def _unique(pairs: Iterable[tuple[Json, Json]]) -> dict[Json, Json]:
    mapping: dict[Json, Json] = {}
    for key, value in pairs:
        if key in mapping:
            raise ConfigError(f"{key!r} is given twice. Remove or rename one")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """Counts an alias as all the values that it stands for, since a few lines of anchors can make billions."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        before, alias = self._values, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self._values += (
            self._sizes.get(node, MOST_VALUES) if alias else 1
        )  # An unfinished node contains itself.
        self._sizes.setdefault(node, self._values - before)
        if self._values > MOST_VALUES:
            raise ConfigError(
                f"with its anchors written out, it is over the limit of {MOST_VALUES:,} values. Cut it"
            )
        return node


class _UniqueLoader(_Loader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Json, Json]:
        _unique(
            (key.value, None)
            for key, _ in node.value
            if isinstance(key.value, str) and key.value != "<<"
        )
        return super().construct_mapping(node, deep)


def _shallow(content: Json) -> Json:
    level = [content]
    for _ in range(DEEPEST + 1):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        if not (
            level := [
                value
                for each in containers
                if isinstance(each, list | ValuesView)
                for value in each
            ]
        ):
            return content
    raise ConfigError(_TOO_DEEP)


def _as_written(node: yaml.Node, place: Place) -> yaml.Node:
    """Returns a copy in which the words at places for text are strings. Null still unsets a key."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(
            node.tag, [_as_written(item, place) for item in node.value], node.start_mark
        )
    if isinstance(node, yaml.MappingNode):
        pairs = []
        for key, value in node.value:
            if key.tag == _MERGE or not isinstance(key, yaml.ScalarNode):
                pairs.append((key, _as_written(value, place)))
                continue
            name = _as_string(key) if has_names_as_keys(place) else key
            pairs.append((name, _as_written(value, (*place, key.value))))
        return yaml.MappingNode(node.tag, pairs, node.start_mark)
    return _as_string(node) if is_text(place) and node.tag != _NULL else node


def _as_string(node: yaml.Node) -> yaml.Node:
    return yaml.ScalarNode(_STRING, node.value, node.start_mark)


def _load(text: str, unique: bool, at: Place | None) -> Json:
    is_word = at is not None and is_text(at) and not text.lstrip().startswith(("{", '"'))
    if not is_word:  # JSON comes first, since YAML refuses JSON that is indented with tabs.
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads(text, object_pairs_hook=_unique)
    loader = _UniqueLoader(text) if unique else _Loader(text)
    node = loader.get_single_node()
    if node is None:
        return None
    return loader.construct_document(node if at is None else _as_written(node, at))


def parse(text: str, where: str, unique: bool = True, at: Place | None = None) -> Json:
    """Parses YAML or JSON. With `unique`, a key that is given twice is refused.

    `at` is the place that the text has in a config, if it is part of one.
    """
    try:
        return _shallow(_load(text, unique, at))
    except RecursionError:
        raise ConfigError(f"{where}: {_TOO_DEEP}.") from None
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}.") from None
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(
            f"{where}{line} is not valid YAML: {getattr(error, 'problem', 'bad value')}."
        ) from None


def read(path: str, key: str, at: Place = ()) -> dict[Json, Json]:
    """The mapping in the file that `key` names. `at` is the place that it has in a config."""
    import fsspec

    where = redact(path)
    try:
        with fsspec.open(path, "rb", expand=False) as file:
            data = file.read(LARGEST_FILE + 1)
        text = data.decode(json.detect_encoding(data)) if len(data) <= LARGEST_FILE else None
    except UnicodeDecodeError:
        raise ConfigError(f"{key}: {where} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{key}: cannot read {where} ({type(error).__name__}). Check the path."
        ) from None
    if text is None:
        raise ConfigError(
            f"{key}: {where} is larger than the limit of {LARGEST_FILE >> 20} MiB. Is it a config?"
        )
    content = parse(text, where, at=at)
    if not isinstance(content, dict | None):
        raise ConfigError(
            f"{key}: {where} must hold `key: value` lines, but it holds a {type(content).__name__}."
        )
    return content or {}
