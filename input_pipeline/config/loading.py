"""Resolves a config as MaxText does: files, the model's file, arguments, then `M_*` variables."""

import enum
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from input_pipeline.config import documents
from input_pipeline.config.keys import Config
from input_pipeline.config.other_keys import REFUSED, Trainers, maxtext_folder
from input_pipeline.errors import ConfigError, redact

_REFERENCE = re.compile(r"\$\{([\w.]+|oc\.env:[^}]+)\}")
_FREE_TEXT = ("chat_template", "hf_access_token")


def load_config(*arguments: Any, **overrides: Any) -> Config:
    """Builds a config from `[file.yml] key=value ...` and keyword arguments.

    In place of the file, the first argument may be a `Config` or a MaxText config.

    >>> load_config("max_target_length=512", packing=False).max_target_length
    512
    """
    if arguments and not isinstance(arguments[0], str | os.PathLike):
        path, given = split_arguments(arguments[1:])
        if path:
            raise ConfigError(f"Give a config object or the file {path}, not both.")
        return Config(**_keys_of(arguments[0]) | given | overrides)
    path, given = split_arguments(arguments)
    given = merge(given, overrides)
    stored = read_chain(path) if path else {}
    keys = merge(stored, _model_keys(path, merge(stored, given), given))
    if "per_device_batch_size" in given and "global_batch_size" not in given and keys.get("global_batch_size"):
        raise ConfigError(
            f"per_device_batch_size is given, but {path} has a global_batch_size, which sets it. "
            "Give global_batch_size instead, or add global_batch_size=null."
        )
    from_files = set(keys)
    keys = merge(keys, given)
    keys |= environment_keys({*keys, *Config.model_fields, *REFUSED}, given)
    keys = {key: _resolve(value, keys, key) for key, value in keys.items()}
    return Config(
        **{
            key: Trainers(value) if key in from_files and key not in Config.model_fields else value
            for key, value in keys.items()
        }
    )


def as_config(config: Any) -> Config:
    return config if isinstance(config, Config) else Config(**_keys_of(config))


def _keys_of(config: Any) -> dict[str, Any]:
    """The keys of our own config, a mapping, MaxText's read-only wrapper or its pydantic model."""
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "get_keys"):
        keys = dict(config.get_keys())
    elif isinstance(config, pydantic.BaseModel):
        keys = dict(config)
    elif hasattr(config, "dataset_type"):
        keys = dict(vars(config))
    else:
        raise ConfigError(f"Expected an input_pipeline.Config or a MaxText config, but got a {type(config).__name__}.")
    if not isinstance(config, Config):
        keys = {key: _simplify(value) for key, value in keys.items() if value is not None}
    return {key: value if key in Config.model_fields else Trainers(value, checked=True) for key, value in keys.items()}


def _simplify(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    return value.model_dump() if isinstance(value, pydantic.BaseModel) else value


def split_arguments(arguments: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    """The file, or "", and the keys of `[file.yml] key=value ...`."""
    words = [os.fspath(argument) for argument in arguments]
    path = words.pop(0) if words and not re.match(r"[\w.]+=", words[0]) else ""
    keys: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise ConfigError(f"The argument {redact(word)!r} is not key=value. Only the first may be a file.")
        value = _parse_value(key, text)
        for part in reversed(key.split(".")):
            value = {part: value}
        keys = merge(keys, value)
    return path, keys


def _parse_value(key: str, text: str) -> Any:
    field = Config.model_fields.get(key)
    is_text = key in _FREE_TEXT or (field is not None and field.annotation is str) or text.startswith("*")
    return text if is_text and not text.startswith(("'", '"')) and text != "null" else documents.parse(text, key)


def merge(base: Mapping[Any, Any], top: Mapping[Any, Any]) -> dict[Any, Any]:
    """Mappings merge and all else is replaced. A weight's `{step: weight}` is one value, so it is replaced too."""
    merged = dict(base)
    for key, value in top.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping) and key != "weight"
        merged[key] = merge(base[key], value) if both else value
    return merged


def _folders(beside: str) -> list[Path]:
    maxtext = maxtext_folder()
    return [Path(beside).parent, Path(beside).parent.parent, *([maxtext / "configs"] if maxtext else [])]


def read_chain(path: str, children: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keys of a file, on top of those of its `base_config`."""
    maxtext = maxtext_folder()
    if maxtext and "src/maxtext/" in path and not Path(path).exists():
        path = str(maxtext / path.split("src/maxtext/")[1])
    if os.path.realpath(path) in children:
        raise ConfigError(f"base_config goes round in a circle through {path}. Remove it from one of the files.")
    keys = {str(key): value for key, value in documents.read(path, "base_config" if children else "config").items()}
    base = keys.pop("base_config", None)
    if not base:
        return keys
    found = [folder / str(base) for folder in _folders(path) if (folder / str(base)).is_file()]
    if base == "base.yml" and all(file.samefile(path) for file in found):
        return keys  # Our defaults are those of base.yml.
    parent = found[0] if found else Path(path).parent / str(base)
    return merge(read_chain(str(parent), (*children, os.path.realpath(path))), keys)


def _model_keys(path: str, keys: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    name = str(keys.get("model_name", "default")).replace("-Instruct", "")
    for folder in _folders(path or "."):
        if (file := folder / "models" / f"{name}.yml").is_file():
            model = documents.read(str(file), "model_name")
            clashes = [key for key in given if model.get(key, given[key]) != given[key]]
            if clashes and not keys.get("override_model_config"):
                raise ConfigError(f"{file} sets {clashes[0]} too. Set override_model_config=true to overrule it.")
            return model
    return {}


def environment_keys(keys: set[str], given: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: os.environ[f"M_{key.upper()}"] for key in keys if f"M_{key.upper()}" in os.environ}
    for key in found.keys() & given.keys():
        raise ConfigError(f"{key} is set both as an argument and by the variable M_{key.upper()}. Remove one.")
    return {key: _parse_value(key, text) for key, text in found.items()}


def _resolve(value: Any, keys: Mapping[str, Any], key: str, depth: int = 0) -> Any:
    """Replaces `${key}`, `${oc.env:NAME,default}` and the word none."""
    if isinstance(value, dict):
        return {name: _resolve(item, keys, key, depth) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve(item, keys, key, depth) for item in value]
    if not isinstance(value, str) or key in _FREE_TEXT:
        return value

    def look_up(match: re.Match[str]) -> Any:
        name = match.group(1)
        try:
            if name.startswith("oc.env:"):
                variable, comma, default = name.removeprefix("oc.env:").partition(",")
                return os.environ.get(variable, default) if comma else os.environ[variable]
            if depth < 20:
                defaults = {field: info.default for field, info in Config.model_fields.items()}
                found = functools.reduce(lambda inner, part: inner[part], name.split("."), defaults | dict(keys))
                return _resolve(found, keys, key, depth + 1)
        except (KeyError, TypeError):
            pass
        raise ConfigError(f"{key} refers to {match.group()}, which is not set or refers back to it.")

    if whole := _REFERENCE.fullmatch(value):
        return look_up(whole)
    return None if value.lower() == "none" else _REFERENCE.sub(lambda match: str(look_up(match)), value)
