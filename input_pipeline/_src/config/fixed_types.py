"""MaxText's data types whose rows follow rules of their own: `mmap_npy`, `olmo_grain` and `c4_mlperf`."""

import math
import re

from ..base import ConfigError, redact
from .batch_sizes import sizes_of
from .keys import Config
from .source_spec import BlendPart, MegatronOrder, OlmoIndex, SourceSpec, with_data
from .weights import amount

MEGATRON, OLMO, MLPERF = "mmap_npy", "olmo_grain", "c4_mlperf"
_OTHER_ROWS = (
    "use_sft",
    "use_dpo",
    "use_multimodal",
    "is_offline_distillation",
    "training_objective",
    "extra_columns",
)
_OTHER_SOURCES = ("mixture", "eval_sets", "grain_train_mixture_config_path")
_RECORD_KEYS = (
    "train_transforms",
    "eval_transforms",
    "train_filters",
    "eval_filters",
    "train_exclude",
    "new_files",
)
_REFUSED = {
    MEGATRON: (
        *_OTHER_ROWS,
        *_OTHER_SOURCES,
        *_RECORD_KEYS,
        "holdout",
        "data_shuffle",
        "max_segments_per_seq",
    ),
    OLMO: (*_OTHER_ROWS, *_OTHER_SOURCES, *_RECORD_KEYS[:-1]),
    MLPERF: (*_OTHER_ROWS, *_OTHER_SOURCES, "packing", "max_segments_per_seq", "train_exclude"),
}


def fixed_type_of(config: Config) -> str | None:
    if config.dataset_type in (OLMO, MLPERF):
        return config.dataset_type
    return (
        MEGATRON if (config.dataset_type, config.grain_file_type) == ("grain", MEGATRON) else None
    )


def fixed_source(config: Config, base: SourceSpec, train: bool) -> SourceSpec:
    kind = fixed_type_of(config) or ""
    for key in _REFUSED[kind]:
        if getattr(config, key) not in (Config.model_fields[key].default, None):
            raise ConfigError(
                f"{key} would change the rows of {kind}, which are MaxText's own. Remove the key."
            )
    if kind == MEGATRON:
        return base._replace(megatron=_megatron_order(config, base.key, train), tokenize=False)
    return _olmo(config, base, train) if kind == OLMO else _mlperf(config, base, train)


def _megatron_order(config: Config, key: str, train: bool) -> MegatronOrder:
    text = getattr(config, key)
    form = ConfigError(
        f"{key}={redact(str(text))!r} must be 'folder|prefix:prefix', or several as 'a|b,0.3;a|c,0.7'."
    )
    if not isinstance(text, str):
        raise form
    entries = (
        [entry.rpartition(",")[::2] for entry in text.split(";")] if ";" in text else [(text, "1")]
    )
    parts = []
    for source, weight in entries:
        if source.count("|") != 1:
            raise form
        folder, prefixes = source.split("|")
        named = tuple(prefix.strip() for prefix in re.split(r":(?!//)", prefixes))
        parts.append(BlendPart(folder.strip(), named, amount(weight.strip(), f"a weight in {key}")))
    if not all(prefix for part in parts for prefix in part.prefixes):
        raise form
    if not any(part.weight for part in parts):
        raise ConfigError(f"Every weight of {key} is 0. Make one positive.")
    ratios = tuple(
        amount(each.strip(), "mmap_npy_split") for each in config.mmap_npy_split.split(",") if each
    )
    if ratios and (len(ratios) < 2 - train or not ratios[not train]):
        raise ConfigError(
            f"mmap_npy_split={config.mmap_npy_split!r} leaves no part for {key}. Write it as 99,1."
        )
    if not 0 <= config.data_shuffle_seed < 2**32:
        raise ConfigError(
            f"data_shuffle_seed={config.data_shuffle_seed}, but Megatron's order needs 0 to 2**32 - 1."
        )
    epochs = config.num_epoch if train else 1
    return MegatronOrder(
        tuple(parts), config.data_shuffle_seed, ratios, train, config.blend_index_dir, epochs
    )


def planned_rows(config: Config, devices: int, train: bool) -> int:
    """Megatron's order is made for so many rows. With 0, it is made for whole epochs."""
    rounds = (
        math.ceil(config.steps / config.eval_interval)
        if min(config.steps, config.eval_interval) > 0
        else 1
    )
    steps = config.steps if train else rounds * config.eval_steps
    return max(steps, 0) * sizes_of(config, devices, train).global_batch_size_to_train_on


def _olmo(config: Config, base: SourceSpec, train: bool) -> SourceSpec:
    if not config.olmo_index_path:
        raise ConfigError("dataset_type=olmo_grain has no data. Set olmo_index_path.")
    if bool(config.olmo_path_remap_from) != bool(config.olmo_path_remap_to):
        raise ConfigError(
            "olmo_path_remap_from and olmo_path_remap_to go together. Set both or neither."
        )
    if not train and "[" not in base.split:
        if not config.allow_eval_overlap:
            raise ConfigError(
                "dataset_type=olmo_grain has one index, so eval_interval would evaluate on training's data. "
                "Set holdout, such as 0.001. If that is meant, set allow_eval_overlap=true."
            )
        if config.eval_steps <= 0:
            raise ConfigError(
                "dataset_type=olmo_grain would evaluate on all its training data. Set eval_steps or holdout."
            )
    index = OlmoIndex(
        config.olmo_index_path, config.olmo_path_remap_from, config.olmo_path_remap_to
    )
    return base._replace(key="olmo_index_path", dataset_type="grain", olmo=index, tokenize=False)


def _mlperf(config: Config, base: SourceSpec, train: bool) -> SourceSpec:
    if not config.dataset_path:
        raise ConfigError("dataset_type=c4_mlperf has no data. Set dataset_path.")
    key = "dataset_name" if train else "eval_dataset_name"
    spec = base._replace(key=key, dataset_type="tfds", columns=base.columns[:1])
    return with_data(
        spec._replace(is_one_stream=config.is_one_stream(spec.tokenize)),
        getattr(config, key),
        config,
    )
