"""Takes our keys out of MaxText's config as it is loaded, and gives them back when the iterator is made."""

import os
import re
from collections.abc import Callable
from typing import Any

import jax
import yaml

from ..base import ConfigError, Json
from ..config import (
    LISTED_DEFAULTS,
    Config,
    Keys,
    Place,
    all_presets,
    environment_keys,
    has_names_as_keys,
    implied_keys,
    is_text,
    load_config,
    merge,
    other_keys,
    per_device_size,
    read_chain,
    split_arguments,
)

_STAND_IN = "(read by input_pipeline)"
_CHECKED_EARLY = ("gradient_accumulation_steps", "dataset_type", *other_keys.REFUSED)


class KeyKeeper:
    """`given` are the keys of `install`."""

    def __init__(self) -> None:
        self.given: Keys = {}
        self._taken: dict[
            str, Keys
        ] = {}  # by the stand-in for grain_eval_files, since a trainer may load several
        self._written: Keys = {}  # what the user's files and arguments say, for the config that is being loaded

    def note_arguments(
        self, original: Callable, argv: list[str] | None = None, **keywords: Json
    ) -> object:
        """Reads the user's own keys, before MaxText merges them with its defaults."""
        path, words = original(argv, **keywords)
        ours = [
            word
            for word in words
            if "=" in word and re.split("[.=]", word)[0] in Config.model_fields
        ]
        _, arguments = split_arguments(ours)
        self._written = merge(merge(read_chain(path), arguments), keywords)
        return path, words

    def take(self, original: Callable, raw_keys: Keys, config_class: Any = None) -> object:
        from maxtext.configs.types import MaxTextConfig
        from maxtext.utils import max_utils

        config_class = config_class or MaxTextConfig
        new = set(Config.model_fields) - set(config_class.model_fields)
        in_environment = {key for key in Config.model_fields if f"M_{key.upper()}" in os.environ}
        chosen = {*self._written, *in_environment, *self.given}
        for_text = (
            self._written.keys() & raw_keys.keys() & Config.model_fields.keys()
        ) - in_environment
        raw_keys = raw_keys | {
            key: _as_written(raw_keys[key], self._written[key], (key,)) for key in for_text
        }
        raw_keys = raw_keys | environment_keys(new, {}) | self.given
        for key in raw_keys.keys() - new - set(config_class.model_fields):
            other_keys.check(key, raw_keys[key], Config.model_fields, strict=False)
        raw_keys = {key: None if _is_none(value) else value for key, value in raw_keys.items()}
        raw_keys |= implied_keys(raw_keys, chosen)
        disguise = _disguise(raw_keys) | {
            "grain_eval_files": f"(read by input_pipeline: {len(self._taken) + 1})"
        }
        taken = {key: raw_keys[key] for key in (*new, *disguise) if key in raw_keys}
        early = Config(**{key: raw_keys[key] for key in _CHECKED_EARLY if key in raw_keys} | taken)
        if early.add_source_column:
            raise ConfigError(
                "add_source_column=true adds a column that MaxText's step does not take. Remove the key."
            )
        if "batch_layout" in raw_keys:
            raise ConfigError(
                "batch_layout is chosen to fit MaxText's compiled step. Remove the key."
            )
        keys = original(
            {key: raw_keys[key] for key in raw_keys if key not in new} | disguise, config_class
        )
        # MaxText's config could not tell these choices from its defaults.
        kept = {
            key: value
            for key, value in LISTED_DEFAULTS.items()
            if key in chosen and keys.get(key) == value
        }
        if "use_truncation" not in chosen and keys.get("use_truncation"):
            kept["use_truncation"] = None
        self._taken[disguise["grain_eval_files"]] = kept | taken
        if 0 < float(keys["expansion_factor_real_data"]) < 1:
            keys[
                "expansion_factor_real_data"
            ] = -1  # MaxText needs it to resume on fewer hosts. We do not.
        if early.global_batch_size:
            max_utils.maybe_initialize_jax_distributed_system(keys)
            keys["per_device_batch_size"] = per_device_size(early, jax.device_count())
        return keys

    def config_of(self, theirs: Any, **fitted: object) -> Config:
        taken = self._taken.get(theirs.grain_eval_files, {})
        if getattr(
            theirs, "is_offline_distillation", False
        ):  # Its trainer names the data after the config is loaded.
            taken = taken | {
                "dataset_type": "grain",
                "grain_train_files": theirs.grain_train_files,
                "hf_path": "",
            }
            taken |= {
                "train_data_columns": ["inputs"],
                "tokenize_train_data": False,
                "hf_train_files": "",
            }
            if not taken.get(
                "holdout"
            ):  # The teacher's rows say nothing about other data for evaluation.
                taken |= {
                    key: getattr(theirs, key) for key in ("eval_data_columns", "tokenize_eval_data")
                }
        return load_config(theirs, **taken | fitted)


def _is_none(value: object) -> bool:
    """MaxText takes the word none for null, but only as the whole value of a key."""
    return isinstance(value, str) and value.lower() == "none"


def _as_written(parsed: Json, written: Json, place: Place) -> Json:
    """Puts back the text that MaxText's parser took for a boolean or a number."""
    if isinstance(parsed, dict) and isinstance(written, dict):
        if has_names_as_keys(place):
            parsed = {_name_as_written(name, written): value for name, value in parsed.items()}
        return {
            name: _as_written(value, written.get(name), (*place, name))
            for name, value in parsed.items()
        }
    if isinstance(parsed, list) and isinstance(written, list) and len(parsed) == len(written):
        return [_as_written(one, other, place) for one, other in zip(parsed, written, strict=True)]
    was_converted = (
        isinstance(parsed, bool | int | float) and isinstance(written, str) and "${" not in written
    )
    return written if was_converted and is_text(place) else parsed


def _name_as_written(name: Json, written: Keys) -> Json:
    if isinstance(name, str):
        return name
    return next((each for each in written if yaml.safe_load(str(each)) == name), name)


def _disguise(keys: Keys) -> Keys:
    """MaxText checks these keys for its own pipelines, so it is shown values that pass, and we keep the real ones."""
    if keys.get("dataset_type") == "synthetic":
        return {}
    disguise: Keys = {
        "dataset_type": "grain",
        "grain_file_type": "arrayrecord",
        "grain_train_files": _STAND_IN,
    }
    disguise |= {"grain_train_mixture_config_path": "", "grain_use_elastic_iterator": False}
    for preset in all_presets():
        disguise |= preset.shown_to_maxtext(keys)
    return disguise
