"""Reads the small YAML and JSON files that people write by hand."""

import json
from collections.abc import Iterable
from typing import Any

import yaml

from input_pipeline.errors import ConfigError, redact


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ConfigError(f"{key!r} is given twice. Remove or rename one")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key.value, str) and key.value != "<<")
        return super().construct_mapping(node, deep)


def parse(text: str, where: str) -> Any:
    try:
        try:
            return json.loads(text, object_pairs_hook=_unique)  # YAML refuses JSON that is indented with tabs.
        except json.JSONDecodeError:
            return yaml.load(text, _Loader)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}.") from None
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{where}{line} is not valid YAML: {getattr(error, 'problem', 'bad value')}.") from None


def read(path: str, key: str) -> dict[Any, Any]:
    """The mapping in the file that `key` names."""
    import fsspec

    where = redact(path)
    try:
        with fsspec.open(path, "rb", expand=False) as file:
            data = file.read()
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ConfigError(f"{key}: {where} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{key}: cannot read {where} ({type(error).__name__}). Check the path.") from None
    content = parse(text, where)
    if not isinstance(content, dict | None):
        raise ConfigError(f"{key}: {where} must hold `key: value` lines, but it holds a {type(content).__name__}.")
    return content or {}
