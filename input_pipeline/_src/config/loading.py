"""Builds a `Config` from a file and arguments, or from a config object of ours or MaxText's."""

import enum
import os
from collections.abc import Collection, Mapping
from typing import Any

import pydantic

from ..base import ConfigError, warn_once
from .keys import Config, Keys
from .layers import (
    environment_keys,
    merge,
    model_keys,
    read_chain,
    split_arguments,
    without_listed_defaults,
)
from .other_keys import REFUSED, TrainerValue, unwrap
from .references import resolve_references


def load_config(*arguments: Any, **overrides: Any) -> Config:
    """Builds a config from `[file.yml] key=value ...` and keyword arguments.

    In place of the file, the first argument may be a `Config` or a MaxText config.

    >>> load_config("max_target_length=512", packing=False).max_target_length
    512
    """
    if not arguments or isinstance(arguments[0], str | os.PathLike):
        path, given = split_arguments(arguments)
        return _from_file(path, merge(given, overrides))
    path, given = split_arguments(arguments[1:])
    if path:
        raise ConfigError(f"Give a config object or the file {path}, not both.")
    return _from_object(arguments[0], merge(given, overrides))


def as_config(config: object) -> Config:
    """Returns our config for a mapping or a MaxText config, and ours as it is."""
    if isinstance(config, Config):
        return config
    return Config(**_keys_of(config, given={}))


def _from_file(path: str, given: Keys) -> Config:
    """Stacks the layers as MaxText does: files, the model's file, arguments, `M_*` variables."""
    stored = read_chain(path) if path else {}
    naming_the_model = merge(stored, given) | environment_keys({"model_name"}, given)
    stored = merge(stored, model_keys(path, naming_the_model, given))
    _refuse_idle_batch_size(stored, given, where=path)
    keys = merge(stored, given)
    keys = merge(keys, environment_keys({*keys, *Config.model_fields, *REFUSED}, given))
    keys = resolve_references(keys)
    trainers_keys = stored.keys() - Config.model_fields.keys()
    return Config(**_marked(keys, trainers_keys, checked=False))


def _from_object(config: object, given: Keys) -> Config:
    stored = _keys_of(config, given)
    _refuse_idle_batch_size(stored, given, where="the config")
    trainers_keys = {key for key, value in stored.items() if isinstance(value, TrainerValue)}
    keys = merge({key: unwrap(value) for key, value in stored.items()}, given)
    return Config(**_marked(keys, trainers_keys, checked=True))


def _marked(keys: Keys, trainers_keys: Collection[str], checked: bool) -> Keys:
    """Marks the values of `trainers_keys` as the trainer's, so that `Config` accepts those keys."""
    return keys | {key: TrainerValue(keys[key], checked=checked) for key in trainers_keys}


def _refuse_idle_batch_size(stored: Keys, given: Keys, where: str) -> None:
    gives_only_per_device = "per_device_batch_size" in given and "global_batch_size" not in given
    if gives_only_per_device and stored.get("global_batch_size"):
        raise ConfigError(
            f"per_device_batch_size is given, but {where} has a global_batch_size, which sets it. "
            "Give global_batch_size instead, or add global_batch_size=null."
        )


def _keys_of(config: Any, given: Keys) -> Keys:
    """Returns the keys that are set in a config object. `given` will go on top of them."""
    if isinstance(config, Mapping):
        return dict(config)
    if isinstance(config, Config):
        keys = {key: value for key, value in config if key in config.model_fields_set}
    else:
        keys = _keys_of_maxtext(config)
        if "use_truncation" not in given:
            _tell_of_truncation(keys | given)
        keys = without_listed_defaults(keys)
    return _marked(keys, keys.keys() - Config.model_fields.keys(), checked=True)


def _keys_of_maxtext(config: Any) -> Keys:
    """Returns the keys of MaxText's read-only wrapper, its pydantic model, or a plain object."""
    if hasattr(config, "get_keys"):
        keys = dict(config.get_keys())
    elif isinstance(config, pydantic.BaseModel):
        keys = dict(config)
    elif hasattr(config, "dataset_type"):
        keys = dict(vars(config))
    else:
        raise ConfigError(
            "Expected an input_pipeline.Config or a MaxText config, but got a "
            f"{type(config).__name__}."
        )
    return {key: _as_plain_value(value) for key, value in keys.items() if value is not None}


def _as_plain_value(value: object) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    return value


def _tell_of_truncation(keys: Keys) -> None:
    """Warns that in MaxText's config object, a choice of use_truncation=true looks like none."""
    is_settled = "long_records" in keys or keys.get("dataset_type") == "synthetic"
    if keys.get("use_truncation") is True and not is_settled:
        warn_once(
            "use_truncation=true is taken for MaxText's default, so long text is split and none is "
            "lost. To cut it, use load_config(config, long_records='truncate')."
        )
