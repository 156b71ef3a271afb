"""What happens to the keys that are not ours: accepted, refused, or taken for a misspelling."""

import functools
import importlib.util
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..base import ConfigError, Json, log, suggest

TUNING = frozenset(
    """grain_worker_count grain_worker_count_eval grain_per_worker_buffer_size grain_per_worker_buffer_size_eval
    grain_num_threads grain_num_threads_eval grain_prefetch_buffer_size grain_prefetch_buffer_size_eval
    grain_ram_budget_mb grain_data_source_max_workers grain_index_storage_option grain_shuffle_buffer_size
    grain_use_elastic_iterator train_shard_in_read train_interleave_cycle_length eval_cache_prefill_in_background
    blend_cache_dir""".split()  # noqa: SIM905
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
    **{
        ("dataset_type", name): "Files of any format are dataset_type=grain."
        for name in ("jsonl", "json", "csv", "parquet")
    },
    **{
        ("data_shuffle", flag): "The switch is enable_data_shuffling." for flag in ("True", "False")
    },
}

# Keys of the trainer that people pass along with data keys, or that look like ours.
_TRAINERS = re.compile(
    r"""run_name|model_name|override_model_config|hardware|d_?type|attention|learning_rate\w*|base_\w+|\w*checkpoint\w*
    |init_weights_seed|load_\w+_path|skip_jax_distributed_system|logical_axis_rules\w*|input_data_sharding_logical_axes|eval_start_step
    |reuse_example_batch|max_checkify|max_corpus_chars|use_chat_template|data_template_path|default_prompt
    |(train|eval)_audio_column|image_placeholder|max_num_images_per_example|block_diffusion_logit_alignment
    |sa_ignore_segment_ids|video_max_grid_[hw]|hf_lora_adapter_path
    |mtc_data_parallelism""",
    re.VERBOSE,
)
# If one of these were left to the trainer, the records that it bans would train.
_CHOOSING_RECORDS = {
    "filter": "train_filters",
    "filters": "train_filters",
    "exclude": "train_exclude",
}
_ELSEWHERE = {  # what other pipelines call our keys
    **dict.fromkeys(("batch_size", "train_batch_size"), "global_batch_size"),
    **dict.fromkeys(
        ("max_seq_length", "max_seq_len", "max_length", "seq_len", "sequence_length"),
        "max_target_length",
    ),
    **dict.fromkeys(("epochs", "num_train_epochs"), "num_epoch"),
    "seed": "data_shuffle_seed",
    "shuffle": "enable_data_shuffling",
    **_CHOOSING_RECORDS,
}
_DATA_PREFIXES = (
    "grain_",
    "hf_",
    "mmap_",
    "mixture",
    "tokenizer_",
    "tokenize_",
    "dataset_",
    "olmo_",
)


class TrainerValue(NamedTuple):
    """Marks a value that comes from a trainer's own config, where keys that we do not know are expected."""

    value: Json
    checked: bool = False  # the trainer has refused misspellings already


def unwrap(value: Json) -> Json:
    return value.value if isinstance(value, TrainerValue) else value


def maxtext_folder() -> Path | None:
    """Where MaxText is installed, found without importing it."""
    spec = importlib.util.find_spec("maxtext")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def _installed_maxtext_keys() -> frozenset[str]:
    folder = maxtext_folder()
    text = (folder / "configs" / "base.yml").read_text() if folder else ""
    return frozenset(re.findall(r"^(\w+):", text, re.MULTILINE))


def check(key: str, value: Json, ours: Collection[str], strict: bool) -> None:
    """Raises unless `key` may stand beside ours. With `strict` it must be known to be a trainer's."""
    if key in REFUSED:
        if unwrap(value) not in (REFUSED[key], None):
            raise ConfigError(f"{key}={unwrap(value)!r} is not supported. Remove the key.")
        return
    if (
        key in TUNING
        or _TRAINERS.fullmatch(key)
        or (isinstance(value, TrainerValue) and value.checked)
    ):
        return
    if key in _installed_maxtext_keys():
        return
    choices = [*ours, *TUNING, *REFUSED]
    hint = f" Did you mean {_ELSEWHERE[key]!r}?" if key in _ELSEWHERE else suggest(key, choices)
    message = f"{key!r} is not a key of input_pipeline.{hint or ' The manual lists all keys.'}"
    if (
        strict
        or key in _CHOOSING_RECORDS
        or key.startswith(_DATA_PREFIXES)
        or suggest(key, choices, cutoff=0.86)
    ):
        raise ConfigError(message)
    if key in _ELSEWHERE:
        log.warning("%s It is left to the trainer.", message)
