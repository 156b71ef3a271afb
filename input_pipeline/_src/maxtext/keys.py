"""Takes our keys out of MaxText's config as it is loaded, and gives them back for the iterator.

MaxText refuses keys that it does not know, and checks its data keys for its own pipelines. So it is
shown stand-ins that pass, and the real values are kept here.
"""

import os
import re
from collections.abc import Callable, Collection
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
    check_other_key,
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
    """Keeps the keys of each config that a trainer loads. Distillation loads several."""

    def __init__(self) -> None:
        self.given: Keys = {}  # to `install`
        self._written: Keys = {}  # in the user's files and arguments, for the config being loaded
        # By the stand-in for grain_eval_files, which is different in each config.
        self._taken: dict[str, Keys] = {}

    def note_arguments(
        self, original: Callable, argv: list[str] | None = None, **keywords: Json
    ) -> object:
        """Reads the user's own keys, before MaxText merges them with its defaults."""
        path, words = original(argv, **keywords)
        _, arguments = split_arguments([word for word in words if _sets_our_key(word)])
        self._written = merge(merge(read_chain(path), arguments), keywords)
        return path, words

    def take(self, original: Callable, raw_keys: Keys, config_class: Any = None) -> object:
        """Takes our keys from MaxText's merged ones, and lets it check the rest."""
        from maxtext.configs.types import MaxTextConfig

        config_class = config_class or MaxTextConfig
        theirs = set(config_class.model_fields)
        only_ours = set(Config.model_fields) - theirs
        in_environment = {key for key in Config.model_fields if f"M_{key.upper()}" in os.environ}
        chosen = {*self._written, *in_environment, *self.given}

        keys = self._with_text_restored(raw_keys, in_environment)
        keys = merge(keys, environment_keys(only_ours, {})) | self.given
        for key in keys.keys() - only_ours - theirs:
            check_other_key(key, keys[key], strict=False)
        keys = {key: _with_null_for_none(value) for key, value in keys.items()}
        keys |= implied_keys(keys, chosen)

        label = f"(read by input_pipeline: {len(self._taken) + 1})"
        stand_ins = _stand_ins(keys) | {"grain_eval_files": label}
        taken = {key: keys[key] for key in (*only_ours, *stand_ins) if key in keys}
        early = _check_early(keys, taken)
        shown = {key: value for key, value in keys.items() if key not in only_ours} | stand_ins
        prepared = original(shown, config_class)
        self._taken[label] = _choices_like_defaults(prepared, chosen) | taken
        _fit_batch_keys(prepared, early)
        return prepared

    def _with_text_restored(self, raw_keys: Keys, in_environment: Collection[str]) -> Keys:
        """Puts back the user's words, where MaxText's parser took them for something else."""
        keys = dict(raw_keys)
        for key, written in self._written.items():
            if key in keys and key in Config.model_fields and key not in in_environment:
                keys[key] = _as_written(keys[key], written, (key,))
        return keys

    def config_of(self, theirs: Any, **fitted: object) -> Config:
        """Returns our config for one that MaxText has loaded, with the keys `fitted` on top."""
        taken = self._taken.get(theirs.grain_eval_files, {})
        if getattr(theirs, "is_offline_distillation", False):
            taken = taken | _teachers_data(theirs, has_holdout=bool(taken.get("holdout")))
        return load_config(theirs, **taken | fitted)


def _sets_our_key(word: str) -> bool:
    return "=" in word and re.split("[.=]", word)[0] in Config.model_fields


def _with_null_for_none(value: Json) -> Json:
    """Takes the word none for null, as MaxText does, but only as the whole value of a key."""
    if isinstance(value, str) and value.lower() == "none":
        return None
    return value


def _stand_ins(keys: Keys) -> Keys:
    """Returns values for the data keys that pass MaxText's checks."""
    if keys.get("dataset_type") == "synthetic":
        return {}
    stand_ins: Keys = {
        "dataset_type": "grain",
        "grain_file_type": "arrayrecord",
        "grain_train_files": _STAND_IN,
        "grain_train_mixture_config_path": "",
        "grain_use_elastic_iterator": False,
    }
    for preset in all_presets():
        stand_ins |= preset.shown_to_maxtext(keys)
    return stand_ins


def _check_early(keys: Keys, taken: Keys) -> Config:
    """Refuses what it can before the model is built, and returns a config of the keys checked."""
    early = Config(**{key: keys[key] for key in _CHECKED_EARLY if key in keys} | taken)
    if early.add_source_column:
        raise ConfigError(
            "add_source_column=true adds a column that MaxText's step does not take. "
            "Remove the key."
        )
    if "batch_layout" in keys:
        raise ConfigError("batch_layout is chosen to fit MaxText's compiled step. Remove the key.")
    return early


def _choices_like_defaults(prepared: Keys, chosen: Collection[str]) -> Keys:
    """Returns the keys for which MaxText's config cannot tell a user's choice from its default."""
    choices = {
        key: default
        for key, default in LISTED_DEFAULTS.items()
        if key in chosen and prepared.get(key) == default
    }
    if "use_truncation" not in chosen and prepared.get("use_truncation"):
        choices["use_truncation"] = None  # It is known not to be a choice, so no warning is due.
    return choices


def _fit_batch_keys(prepared: Keys, early: Config) -> None:
    """Changes MaxText's keys for the size of a batch, so that it expects the batches we give."""
    from maxtext.utils import max_utils

    if 0 < float(prepared["expansion_factor_real_data"]) < 1:
        # MaxText needs such a factor to resume on fewer hosts. We do not.
        prepared["expansion_factor_real_data"] = -1
    if early.global_batch_size:
        max_utils.maybe_initialize_jax_distributed_system(prepared)
        prepared["per_device_batch_size"] = per_device_size(early, jax.device_count())


def _teachers_data(theirs: Any, has_holdout: bool) -> Keys:
    """Returns the data of offline distillation, which its trainer names after loading a config."""
    keys = {
        "dataset_type": "grain",
        "grain_train_files": theirs.grain_train_files,
        "hf_path": "",
        "hf_train_files": "",
        "train_data_columns": ["inputs"],
        "tokenize_train_data": False,
    }
    if not has_holdout:  # The teacher's rows say nothing about other data for evaluation.
        keys["eval_data_columns"] = theirs.eval_data_columns
        keys["tokenize_eval_data"] = theirs.tokenize_eval_data
    return keys


def _as_written(parsed: Json, written: Json, place: Place) -> Json:
    """Returns a value of MaxText's, with the text that it took for booleans or numbers put back.

    >>> _as_written({"web": {"hf_name": 1.1}}, {"web": {"hf_name": "1.10"}}, ("mixture",))
    {'web': {'hf_name': '1.10'}}
    """
    if isinstance(parsed, dict) and isinstance(written, dict):
        if has_names_as_keys(place):
            parsed = {_name_as_written(name, written): value for name, value in parsed.items()}
        return {
            name: _as_written(value, written.get(name), (*place, name))
            for name, value in parsed.items()
        }
    if isinstance(parsed, list) and isinstance(written, list) and len(parsed) == len(written):
        return [_as_written(one, other, place) for one, other in zip(parsed, written, strict=True)]
    is_plain_text = isinstance(written, str) and "${" not in written
    if is_plain_text and isinstance(parsed, bool | int | float) and is_text(place):
        return written
    return parsed


def _name_as_written(name: Json, written: Keys) -> Json:
    """Returns the key of `written` that YAML reads as `name`, such as "no" for False."""
    if isinstance(name, str):
        return name
    return next((each for each in written if yaml.safe_load(str(each)) == name), name)
