"""Turns a config into the settings of one iterator."""

import math
from collections.abc import Sequence

from ..base import ConfigError
from .batch_sizes import batching_of
from .keys import Config, Keys
from .preset import Shuffling, chosen_preset
from .settings import (
    DataSettings,
    Packing,
    PackingSettings,
    ReaderSettings,
    ScheduleSettings,
    Shuffle,
    StorageSettings,
    TokenFileSettings,
)
from .source_spec import SourceSpec
from .sources import sources_of
from .task_settings import TaskSettings, task_settings
from .unread_keys import refuse_unread_keys

_ROW_KEYS = (
    "max_target_length",
    "packing",
    "max_segments_per_seq",
    "mask_document_boundaries",
    "add_bos",
    "add_eos",
    "use_sft",
    "sft_train_on_completion_only",
    "use_dpo",
)


def resolve(config: Config, train: bool, devices: int) -> DataSettings:
    """Returns the settings of training or of evaluation, for a mesh of so many devices."""
    if config.dataset_type == "synthetic":
        raise ConfigError(
            "dataset_type=synthetic has no data to look at. Set dataset_type and name the data."
        )
    task = task_settings(config)
    sources = sources_of(config, train)
    refuse_unread_keys(config, sources, train)
    shuffling = sources[0].preset.shuffling(config, train)
    unit = _mixture_unit(config, sources, train)
    schedule = _schedule_settings(config, train, devices, shuffling, unit)
    _refuse_short_evaluation(schedule, sets=len(sources))
    token_file_keys = {key: getattr(config, key) for key in TokenFileSettings._fields}
    return DataSettings(
        is_training=train,
        sources=sources,
        storage=storage_settings(config),
        reader=_reader_settings(config),
        task=task,
        packing=_packing_settings(config),
        token_files=TokenFileSettings(**token_file_keys),
        schedule=schedule,
        shuffle=_shuffle(config, shuffling),
        seed=shuffling.seed,
        new_files=config.new_files,
        vocabulary_limit=_vocabulary_limit(config),
        knows_eod_id="mmap_eod_id" in config.model_fields_set,
        allows_eval_overlap=config.allow_eval_overlap,
        token_file_unit=_token_file_unit(config, unit, train),
        exchange=config.data_exchange,
        fixed_keys=_fixed_keys(config, task, shuffling),
    )


def never_ends(config: Config) -> bool:
    """Tells whether the data of training goes on for ever."""
    if config.dataset_type == "synthetic" or config.stop_criterion == "cycle_forever":
        return True
    return chosen_preset(config).never_ends(config)


def storage_settings(config: Config) -> StorageSettings:
    """Returns what requests need. Commands that read no source use it too."""
    return StorageSettings(
        stall_timeout_s=config.data_stall_timeout_s,
        hf_token=config.hf_access_token,
        scratch_dir=config.data_scratch_dir,
    )


def _shuffle(config: Config, shuffling: Shuffling) -> Shuffle:
    """`stream` shuffles blocks too. It only says that no source is to be unpacked."""
    if not shuffling.is_enabled:
        return None
    if config.data_shuffle == "global":
        return "global"
    return "block"


def _reader_settings(config: Config) -> ReaderSettings:
    processes = None
    if config.data_worker_processes != "auto":
        processes = config.data_worker_processes
    memory_bytes = None
    if config.data_memory_budget_mb:
        memory_bytes = config.data_memory_budget_mb * 10**6
    return ReaderSettings(processes=processes, memory_bytes=memory_bytes)


def _packing_settings(config: Config) -> PackingSettings:
    method: Packing = "whole"
    if not config.packing:
        method = "none"
    elif config.grain_packing_type == "concat_then_split":
        method = "concatenate"
    return PackingSettings(
        method=method,
        max_segments=config.max_segments_per_seq,
        mask_boundaries=config.mask_document_boundaries,
    )


def _mixture_unit(config: Config, sources: Sequence[SourceSpec], train: bool) -> str:
    """Returns what weights count: rows with our own keys, and documents with MaxText's."""
    if sources[0].is_held_out:  # By documents, a set of short ones would get hardly any rows.
        return "rows"
    given = _given_unit(config, train)
    if given:
        return given
    named_sources = config.mixture if train else config.eval_sets
    return "rows" if named_sources else "documents"


def _given_unit(config: Config, train: bool) -> str | None:
    if train:
        return config.mixture_unit
    return config.eval_mixture_unit or config.mixture_unit


def _token_file_unit(config: Config, unit: str, train: bool) -> str:
    """Returns what weights count among token files, of which MaxText mixes whole packed rows."""
    if config.packing and not _given_unit(config, train):
        return "rows"
    return unit


def _vocabulary_limit(config: Config) -> int | None:
    if "vocab_size" not in config.model_fields_set:  # The default says nothing about the model.
        return None
    if config.use_multimodal:  # The placeholder for an image may be the next id, as in Gemma 3.
        return config.vocab_size + 1
    return config.vocab_size


def _fixed_keys(config: Config, task: TaskSettings, shuffling: Shuffling) -> Keys:
    """Returns the keys that a state records. Values that give the same batches are spelt alike."""
    keys = {key: getattr(config, key) for key in _ROW_KEYS}
    return keys | {
        "grain_packing_type": config.grain_packing_type.replace("best_fit", "first_fit"),
        "dpo.max_prompt_length": task.prompt_length,
        "enable_data_shuffling": shuffling.is_enabled,
        "data_shuffle": _shuffle(config, shuffling) or "block",
        "data_shuffle_seed": shuffling.seed,
    }


def _schedule_settings(
    config: Config, train: bool, devices: int, shuffling: Shuffling, unit: str
) -> ScheduleSettings:
    """Returns the settings of the schedule. Evaluation sees each set once, to its end."""
    settings = ScheduleSettings(
        batching=batching_of(config, devices, train),
        seed=shuffling.seed if shuffling.is_enabled else None,
        unit=unit,
        max_bad_records=config.max_bad_records,
    )
    if not train:
        return settings._replace(
            criterion="all_datasets_exhausted",
            pad_after_end=config.generate_padding_batch_eval,
            max_steps=max(config.eval_steps, 0),
        )
    return settings._replace(
        criterion="cycle_forever" if never_ends(config) else config.stop_criterion,
        pad_after_end=config.generate_padding_batch_train,
        passes=config.num_epoch,
        stop_first=config.end_of_data == "stop_first",
        drop_remainder=config.drop_remainder,
        skip_steps=config.skip_steps or (),
    )


def _refuse_short_evaluation(schedule: ScheduleSettings, sets: int) -> None:
    """Refuses an `eval_steps` that gives fewer rows than there are sets."""
    rows = schedule.max_steps * schedule.batching.rows
    if 0 < rows < sets:
        least = math.ceil(sets / schedule.batching.rows)
        raise ConfigError(
            f"eval_steps={schedule.max_steps} gives {rows} rows, so some of the {sets} evaluation "
            f"sets would get none. Set eval_steps to at least {least}."
        )
