"""Takes our keys out of MaxText's config as it is loaded, and gives them back when the iterator is made."""

from collections.abc import Callable
from typing import Any

import jax

from ..base import ConfigError
from ..config import Config, Keys, environment_keys, load_config, other_keys, per_device_size

_STAND_IN = "(read by input_pipeline)"
_CHECKED_EARLY = ("gradient_accumulation_steps", "dataset_type", *other_keys.REFUSED)


class KeyKeeper:
    """`given` are the keys of `install`."""

    def __init__(self) -> None:
        self.given: Keys = {}
        self._taken: dict[str, Keys] = {}  # by the stand-in for grain_eval_files, since a trainer may load several

    def take(self, original: Callable, raw_keys: Keys, config_class: Any = None) -> object:
        from maxtext.configs.types import MaxTextConfig
        from maxtext.utils import max_utils

        config_class = config_class or MaxTextConfig
        new = set(Config.model_fields) - set(config_class.model_fields)
        raw_keys = raw_keys | environment_keys(new, {}) | self.given
        for key in raw_keys.keys() - new - set(config_class.model_fields):
            other_keys.check(key, raw_keys[key], Config.model_fields, strict=False)
        raw_keys = {key: None if str(value).lower() == "none" else value for key, value in raw_keys.items()}
        disguise = _disguise(raw_keys) | {"grain_eval_files": f"(read by input_pipeline: {len(self._taken) + 1})"}
        taken = {key: raw_keys[key] for key in (*new, *disguise) if key in raw_keys}
        self._taken[disguise["grain_eval_files"]] = taken
        early = Config(**{key: raw_keys[key] for key in _CHECKED_EARLY if key in raw_keys} | taken)
        if early.add_source_column:
            raise ConfigError("add_source_column=true adds a column that MaxText's step does not take. Remove the key.")
        if "batch_layout" in raw_keys:
            raise ConfigError("batch_layout is chosen to fit MaxText's compiled step. Remove the key.")
        keys = original({key: raw_keys[key] for key in raw_keys if key not in new} | disguise, config_class)
        if 0 < float(keys["expansion_factor_real_data"]) < 1:
            keys["expansion_factor_real_data"] = -1  # MaxText needs it to resume on fewer hosts. We do not.
        if early.global_batch_size:
            max_utils.maybe_initialize_jax_distributed_system(keys)
            keys["per_device_batch_size"] = per_device_size(early, jax.device_count())
        return keys

    def config_of(self, theirs: Any, **fitted: object) -> Config:
        taken = self._taken.get(theirs.grain_eval_files, {})
        if getattr(theirs, "is_offline_distillation", False):  # Its trainer names the data after the config is loaded.
            taken = taken | {"dataset_type": "grain", "grain_train_files": theirs.grain_train_files, "hf_path": ""}
            taken |= {"train_data_columns": ["inputs"], "tokenize_train_data": False}
        return load_config(theirs, **taken | fitted)


def _disguise(keys: Keys) -> Keys:
    """MaxText checks these keys for its own pipelines, so it is shown values that pass, and we keep the real ones."""
    if keys.get("dataset_type") == "synthetic":
        return {}
    disguise: Keys = {"dataset_type": "grain", "grain_file_type": "arrayrecord", "grain_train_files": _STAND_IN}
    disguise |= {"grain_train_mixture_config_path": "", "grain_use_elastic_iterator": False}
    if keys.get("training_objective") == "block_diffusion":
        disguise |= {"dataset_type": "hf", "hf_path": _STAND_IN, "hf_eval_split": _STAND_IN, "grain_worker_count": 1}
    if keys.get("dataset_type") == "c4_mlperf":  # Only under this name may attention ignore the segments.
        disguise["dataset_type"] = "c4_mlperf"
    return disguise
