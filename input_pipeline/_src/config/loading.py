"""Resolves a config as MaxText does: files, the model's file, arguments, then `M_*` variables."""

import contextlib
import enum
import functools
import operator
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from ..base import ConfigError, Json, redact, warn_once
from . import yaml_files
from .keys import Config, Keys
from .other_keys import REFUSED, TrainerValue, maxtext_folder, unwrap
from .text_keys import MIXTURES, Place, none_means_null

_REFERENCE = re.compile(r"\$\{([\w.]+|oc\.env:[^}]+)\}")
_FREE_TEXT = ("chat_template", "hf_access_token")

LISTED_DEFAULTS: Keys = {
    "use_truncation": True,
    "mmap_eod_id": 0,
    "vocab_size": 32000,
    "tokenizer_type": "sentencepiece",
    "eval_data_columns": ["text"],
    "eval_image_column": "image",
    "tokenize_eval_data": True,
}
"""Keys that mean more once the user has set them, with the values that MaxText lists for every run."""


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
        given = merge(given, overrides)
        stored = _keys_of(arguments[0], given)
        _refuse_idle_batch_size(stored, given, "the config")
        trainers = {key for key, value in stored.items() if isinstance(value, TrainerValue)}
        keys = merge({key: unwrap(value) for key, value in stored.items()}, given)
        return Config(
            **{
                key: TrainerValue(value, True) if key in trainers else value
                for key, value in keys.items()
            }
        )
    path, given = split_arguments(arguments)
    given = merge(given, overrides)
    stored = read_chain(path) if path else {}
    keys = merge(stored, _model_keys(path, merge(stored, given), given))
    _refuse_idle_batch_size(keys, given, path)
    from_files = set(keys)
    keys = merge(keys, given)
    keys |= environment_keys({*keys, *Config.model_fields, *REFUSED}, given)
    references = _References(keys)
    keys = {key: references.resolve(value, (key,)) for key, value in keys.items()}
    trainers = from_files - Config.model_fields.keys()
    return Config(
        **{key: TrainerValue(value) if key in trainers else value for key, value in keys.items()}
    )


def _refuse_idle_batch_size(stored: Keys, given: Keys, where: str) -> None:
    if (
        "per_device_batch_size" in given
        and "global_batch_size" not in given
        and stored.get("global_batch_size")
    ):
        raise ConfigError(
            f"per_device_batch_size is given, but {where} has a global_batch_size, which sets it. "
            "Give global_batch_size instead, or add global_batch_size=null."
        )


def _without_defaults(keys: Keys, *names: str) -> Keys:
    """For keys that mean more when the user has set them, in a place that lists every key."""
    return {
        key: value
        for key, value in keys.items()
        if key not in names or value != Config.model_fields[key].default
    }


def _without_maxtexts_defaults(keys: Keys) -> Keys:
    """Leaves out the values that MaxText lists for every run, so that they do not count as set."""
    return {
        key: value
        for key, value in keys.items()
        if key not in LISTED_DEFAULTS or value != LISTED_DEFAULTS[key]
    }


def _tell_of_truncation(keys: Keys) -> None:
    """In MaxText's config object, a choice of use_truncation=true looks just like its default."""
    is_settled = "long_records" in keys or keys.get("dataset_type") == "synthetic"
    if keys.get("use_truncation") is True and not is_settled:
        warn_once(
            "use_truncation=true is taken for MaxText's default, so long text is split and none is lost. "
            "To cut it, use load_config(config, long_records='truncate')."
        )


def as_config(config: object) -> Config:
    return config if isinstance(config, Config) else Config(**_keys_of(config, given={}))


def _keys_of(config: Any, given: Keys) -> Keys:
    """Returns the keys of our config, a mapping, MaxText's read-only wrapper or its pydantic model.

    `given` are the keys that will go on top of them.
    """
    if isinstance(config, Mapping):
        return dict(config)
    if isinstance(config, Config):
        keys = {key: value for key, value in config if key in config.model_fields_set}
    elif hasattr(config, "get_keys"):
        keys = dict(config.get_keys())
    elif isinstance(config, pydantic.BaseModel):
        keys = dict(config)
    elif hasattr(config, "dataset_type"):
        keys = dict(vars(config))
    else:
        raise ConfigError(
            f"Expected an input_pipeline.Config or a MaxText config, but got a {type(config).__name__}."
        )
    if not isinstance(config, Config):
        keys = {key: _simplify(value) for key, value in keys.items() if value is not None}
        if "use_truncation" not in given:
            _tell_of_truncation(keys | given)
        keys = _without_maxtexts_defaults(keys)
    return {
        key: value if key in Config.model_fields else TrainerValue(value, checked=True)
        for key, value in keys.items()
    }


def _simplify(value: object) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    return value.model_dump() if isinstance(value, pydantic.BaseModel) else value


def split_arguments(arguments: Sequence[str | os.PathLike]) -> tuple[str, Keys]:
    """The file, or "", and the keys of `[file.yml] key=value ...`."""
    words = [os.fspath(argument) for argument in arguments]
    path = words.pop(0) if words and not re.match(r"\w[\w.-]*=", words[0]) else ""
    keys: Keys = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"The argument {redact(word)!r} is not key=value. Only the first may be a file."
            )
        if key.count(".") > yaml_files.DEEPEST:
            raise ConfigError(
                f"{key[:60]}... nests deeper than the limit of {yaml_files.DEEPEST} levels. Flatten it."
            )
        value = _parse_value(key, text)
        for part in reversed(key.split(".")):
            value = {part: value}
        keys = merge(keys, value)
    return path, keys


def _parse_value(key: str, text: str) -> Json:
    field = Config.model_fields.get(key)
    is_string = (
        key in _FREE_TEXT or (field is not None and field.annotation is str) or text.startswith("*")
    )
    if is_string and not text.startswith(("'", '"')) and text != "null":
        return text
    return yaml_files.parse(text, key, at=tuple(key.split(".")))


def merge(
    base: Mapping[Json, Json], top: Mapping[Json, Json], parent: object = None
) -> dict[Json, Json]:
    """Mappings merge and all else is replaced. A weight's `{step: weight}` is one value, so it is replaced too.

    `OmegaConf.merge` would join two such weights, and copy a user's data sets.
    """
    merged = dict(base)
    for key, value in top.items():
        old = base.get(key)
        if isinstance(value, Mapping) and old is not None and not isinstance(old, Mapping):
            # A source that is a bare path, and a mixture that is a file, are mappings written another way.
            if parent in MIXTURES and _is_partial(value):
                old = {"path": old}
            elif (
                key in MIXTURES
                and isinstance(old, str | os.PathLike)
                and any(map(_is_partial, value.values()))
            ):
                old = yaml_files.read(os.fspath(old), key, at=("mixture",))
        both = isinstance(value, Mapping) and isinstance(old, Mapping) and key != "weight"
        merged[key] = merge(old, value, key) if both and old else value
    return merged


def _is_partial(source: object) -> bool:
    """Whether an entry of a mixture only changes or removes a source."""
    if isinstance(source, Mapping) and isinstance(source.get("mixture"), Mapping):
        return any(map(_is_partial, source["mixture"].values()))
    return source is None or (
        isinstance(source, Mapping) and not {"path", "mixture"} & source.keys()
    )


def _folders(beside: str) -> list[Path]:
    maxtext = maxtext_folder()
    return [
        Path(beside).parent,
        Path(beside).parent.parent,
        *([maxtext / "configs"] if maxtext else []),
    ]


def read_chain(path: str, children: tuple[str, ...] = ()) -> Keys:
    """The keys of a file, on top of those of its `base_config`."""
    maxtext = maxtext_folder()
    if maxtext and "src/maxtext/" in path and not Path(path).exists():
        path = str(maxtext / path.split("src/maxtext/")[1])
    if os.path.realpath(path) in children:
        raise ConfigError(
            f"base_config goes round in a circle through {path}. Remove it from one of the files."
        )
    keys = {
        str(key): value
        for key, value in yaml_files.read(path, "base_config" if children else "config").items()
    }
    if Path(path).name == "base.yml" and not keys.get("base_config"):
        keys = _without_maxtexts_defaults(keys)
        keys = _without_defaults(
            keys, "dataset_type", "long_records", "packing", "eval_image_column"
        )
    base = keys.pop("base_config", None)
    if not base:
        return keys
    found = [folder / str(base) for folder in _folders(path) if (folder / str(base)).is_file()]
    if base == "base.yml" and all(file.samefile(path) for file in found):
        return keys  # Our defaults are those of base.yml.
    parent = found[0] if found else Path(path).parent / str(base)
    return merge(read_chain(str(parent), (*children, os.path.realpath(path))), keys)


def _model_keys(path: str, keys: Keys, given: Keys) -> Keys:
    name = str(keys.get("model_name", "default")).replace("-Instruct", "")
    for folder in _folders(path or "."):
        if (file := folder / "models" / f"{name}.yml").is_file():
            model = yaml_files.read(str(file), "model_name")
            clashes = [key for key in given if model.get(key, given[key]) != given[key]]
            if clashes and not keys.get("override_model_config"):
                raise ConfigError(
                    f"{file} sets {clashes[0]} too. Set override_model_config=true to overrule it."
                )
            return model
    return {}


def environment_keys(keys: set[str], given: Keys) -> Keys:
    found = {
        key: os.environ[f"M_{key.upper()}"] for key in keys if f"M_{key.upper()}" in os.environ
    }
    for key in found.keys() & given.keys():
        raise ConfigError(
            f"{key} is set both as an argument and by the variable M_{key.upper()}. Remove one."
        )
    return {key: _parse_value(key, text) for key, text in found.items()}


class _References:
    """Replaces `${key}`, `${oc.env:NAME,default}` and the word none.

    OmegaConf would refuse a default such as `part-[0-3]`, read `1.10` as 1.1, and turn a transform that is a dataclass
    into a dict. It also has no limit on references that multiply.
    """

    def __init__(self, keys: Keys) -> None:
        self._keys = {field: info.default for field, info in Config.model_fields.items()} | keys
        self._room = yaml_files.LARGEST_FILE  # References can multiply as YAML's anchors do.

    def resolve(self, value: Json, place: Place, depth: int = 0) -> Json:
        key = place[0]
        if depth:
            self._room -= 100 + (len(value) if isinstance(value, str) else 0)
            if self._room < 0:
                raise ConfigError(
                    f"The ${{...}} references of {key} grow past the limit for a config. Use fewer."
                )
        if isinstance(value, dict):
            return {
                name: self.resolve(item, (*place, str(name)), depth) for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.resolve(item, (*place, "[]"), depth) for item in value]
        if not isinstance(value, str) or key in _FREE_TEXT:
            return value
        whole = _REFERENCE.fullmatch(value)
        if whole:
            return self._look_up(whole, place, depth)
        if value.lower() == "none" and none_means_null(place):
            return None
        return _REFERENCE.sub(lambda match: self._spell(match, place, depth), value)

    def _spell(self, match: re.Match[str], place: Place, depth: int) -> str:
        """Returns the text for a reference inside a longer string."""
        value = self._look_up(match, (*place, "[]"), depth)
        if isinstance(value, bool) and place[0] in Config.model_fields:
            raise ConfigError(
                f"{place[0]} has {match.group()}, which YAML reads as {value}. Put its value in quotes."
            )
        return str(value)

    def _look_up(self, match: re.Match[str], place: Place, depth: int) -> Json:
        name = match.group(1)
        with contextlib.suppress(KeyError, TypeError, RecursionError):
            if name.startswith("oc.env:"):
                variable, comma, default = name.removeprefix("oc.env:").partition(",")
                return os.environ.get(variable, default) if comma else os.environ[variable]
            if depth < 20:
                return self.resolve(
                    functools.reduce(operator.getitem, name.split("."), self._keys),
                    place,
                    depth + 1,
                )
        raise ConfigError(
            f"{place[0]} refers to {match.group()}, which is not set or refers back to it."
        )
