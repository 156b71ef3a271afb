"""What happens to the keys that are not ours: accepted, refused, or taken for a misspelling."""

import functools
import importlib.util
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..base import ConfigError, Json, log, suggest

TUNING = frozenset(
    {
        "grain_worker_count",
        "grain_worker_count_eval",
        "grain_per_worker_buffer_size",
        "grain_per_worker_buffer_size_eval",
        "grain_num_threads",
        "grain_num_threads_eval",
        "grain_prefetch_buffer_size",
        "grain_prefetch_buffer_size_eval",
        "grain_ram_budget_mb",
        "grain_data_source_max_workers",
        "grain_index_storage_option",
        "grain_shuffle_buffer_size",
        "grain_use_elastic_iterator",
        "train_shard_in_read",
        "train_interleave_cycle_length",
        "eval_cache_prefill_in_background",
        "blend_cache_dir",
    }
)
"""Keys that tune MaxText's own workers. They never change our batches."""

REFUSED: dict[str, object] = {
    "colocated_python_data_input": False,
    "data_replica_index": 0,
    "elastic_enabled": False,
    "elastic_simulate_job_devices": 0,
    "num_data_replicas_per_process": 1,
    "tokenizer_trust_remote_code": False,
    "use_audio": False,
    "video_max_grid_t": None,
}
"""Data keys of MaxText that we do not honour, each with the one value that we accept."""

REFUSED_VALUES = {
    "dataset_type": dict.fromkeys(
        ("jsonl", "json", "csv", "parquet"), "Files of any format are dataset_type=grain."
    ),
    "data_shuffle": dict.fromkeys(("True", "False"), "The switch is enable_data_shuffling."),
}
"""For some keys of ours, the wrong values that people often give, each with advice."""

# Keys of the trainer that people pass along with data keys, or that look like ours.
_TRAINERS = re.compile(
    r"""
    run_name|model_name|override_model_config|hardware|d_?type|attention|learning_rate\w*|base_\w+
    |\w*checkpoint\w*|init_weights_seed|load_\w+_path|skip_jax_distributed_system
    |logical_axis_rules\w*|input_data_sharding_logical_axes|eval_start_step|reuse_example_batch
    |max_checkify|max_corpus_chars|use_chat_template|data_template_path|default_prompt
    |(train|eval)_audio_column|image_placeholder|max_num_images_per_example
    |block_diffusion_logit_alignment|sa_ignore_segment_ids|video_max_grid_[hw]
    |hf_lora_adapter_path|mtc_data_parallelism
    """,
    re.VERBOSE,
)
# If one of these were left to the trainer, the run would train on other data than it says.
_NEVER_THE_TRAINERS = {
    "filter": "train_filters",
    "filters": "train_filters",
    "exclude": "train_exclude",
    "fim": "mixture.NAME.fim",
}
# What other pipelines call our keys.
_ELSEWHERE = {
    "batch_size": "global_batch_size",
    "train_batch_size": "global_batch_size",
    "max_seq_length": "max_target_length",
    "max_seq_len": "max_target_length",
    "max_length": "max_target_length",
    "seq_len": "max_target_length",
    "sequence_length": "max_target_length",
    "epochs": "num_epoch",
    "num_train_epochs": "num_epoch",
    "seed": "data_shuffle_seed",
    "shuffle": "enable_data_shuffling",
    **_NEVER_THE_TRAINERS,
}
_MISSPELLING_CUTOFF = 0.86  # A key that is so similar to one of ours is taken for it.


class TrainerValue(NamedTuple):
    """Marks a value from a trainer's own config, where keys that we do not know are expected."""

    value: Json
    checked: bool = False  # whether the trainer has refused misspellings already


def unwrap(value: Json) -> Json:
    """Returns a value without its mark, if it is a `TrainerValue`."""
    if isinstance(value, TrainerValue):
        return value.value
    return value


def maxtext_folder() -> Path | None:
    """Finds where MaxText is installed, without importing it."""
    spec = importlib.util.find_spec("maxtext")
    if spec is None or not spec.origin:
        return None
    return Path(spec.origin).parent


@functools.cache
def _installed_maxtext_keys() -> frozenset[str]:
    folder = maxtext_folder()
    if folder is None:
        return frozenset()
    text = (folder / "configs" / "base.yml").read_text()
    return frozenset(re.findall(r"^(\w+):", text, re.MULTILINE))


def check(key: str, value: Json, ours: Collection[str], strict: bool) -> None:
    """Raises unless `key` may stand beside the keys `ours`.

    With `strict`, it must be known to be a trainer's. Without, it only must not look like ours.
    """
    if key in REFUSED:
        if unwrap(value) not in (REFUSED[key], None):
            raise ConfigError(f"{key}={unwrap(value)!r} is not supported. Remove the key.")
        return
    if _is_known_to_be_trainers(key, value):
        return
    choices = [*ours, *TUNING, *REFUSED]
    if key in _ELSEWHERE:
        hint = f" Did you mean {_ELSEWHERE[key]!r}?"
    else:
        hint = suggest(key, choices) or " The manual lists all keys."
    message = f"{key!r} is not a key of input_pipeline.{hint}"
    if strict or key in _NEVER_THE_TRAINERS or suggest(key, choices, cutoff=_MISSPELLING_CUTOFF):
        raise ConfigError(message)
    if key in _ELSEWHERE:
        log.warning("%s It is left to the trainer.", message)


def _is_known_to_be_trainers(key: str, value: Json) -> bool:
    if isinstance(value, TrainerValue) and value.checked:
        return True
    return key in TUNING or bool(_TRAINERS.fullmatch(key)) or key in _installed_maxtext_keys()
