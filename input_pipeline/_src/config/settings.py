"""The config, resolved once into the few values that each stage needs. No stage reads a `Config`."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import SecretStr

from ..base import ConfigError
from .batch_sizes import Batching, batching_of
from .fixed_types import MEGATRON, MLPERF, OLMO, fixed_type_of, planned_rows
from .keys import Config, Keys
from .source_spec import SourceSpec
from .sources import sources_of
from .task_settings import TaskSettings, task_settings
from .unread_keys import refuse_unread_keys

Shuffle = Literal["block", "global"] | None
Packing = Literal["whole", "concatenate", "none"]
_ROW_KEYS = (
    *("max_target_length", "packing", "max_segments_per_seq", "mask_document_boundaries"),
    *("add_bos", "add_eos", "use_sft", "sft_train_on_completion_only", "use_dpo"),
)


class StorageSettings(NamedTuple):
    stall_timeout_s: float
    hf_token: SecretStr


class ReaderSettings(NamedTuple):
    """What a reader may use. These never change a batch."""

    processes: int | None  # None: as many as turn out to help
    memory_bytes: int | None


class PackingSettings(NamedTuple):
    method: Packing
    max_segments: int  # 0 or less: no limit
    mask_boundaries: bool


class TokenFileSettings(NamedTuple):
    """The keys that only files of bare ids read. The fields have the keys' names, which a state records."""

    mmap_eod_id: int
    reset_attention_mask: bool
    eod_mask_loss: bool
    mmap_split_sentences: bool
    packing_max_segments_per_sample: int
    token_dtype: str

    def changed(self) -> dict[str, object]:
        return {
            key: value
            for key, value in self._asdict().items()
            if value != Config.model_fields[key].default
        }


class ScheduleSettings(NamedTuple):
    batching: Batching
    seed: int | None = 0  # None: unshuffled
    unit: str = "rows"  # what weights count
    criterion: str = "first_dataset_exhausted"
    max_bad_records: int = 0
    pad_after_end: bool = False
    max_steps: int = 0  # 0: no limit
    passes: int = 1
    stop_first: bool = False
    drop_remainder: bool = False
    skip_steps: Sequence[tuple[int, int]] = ()


class DataSettings(NamedTuple):
    """All that one iterator needs, for training or for evaluation."""

    is_training: bool
    sources: list[SourceSpec]
    storage: StorageSettings
    reader: ReaderSettings
    task: TaskSettings
    packing: PackingSettings
    token_files: TokenFileSettings
    schedule: ScheduleSettings
    shuffle: Shuffle
    seed: int
    new_files: str
    vocabulary_limit: int | None  # above every id; None if vocab_size is not set
    knows_eod_id: bool  # whether mmap_eod_id is set
    allows_eval_overlap: bool
    token_file_unit: str  # what weights count if every source turns out to be a token file
    fixed_keys: Keys  # those that may not change at a resume

    def shared(self) -> Keys:
        """What all hosts must have in common. Paths are not in it, since a host may have its own copy of the data."""
        mixture = [
            (
                s.name,
                s.share_text,
                s.columns,
                s.tokenize,
                s.filters,
                s.selection_text,
                s.task_name,
                s.long_records,
                s.megatron and s.megatron.rows,
            )
            for s in self.sources
        ]
        schedule = self.schedule._asdict() | {"batching": self.schedule.batching._asdict()}
        return (
            self.fixed_keys
            | schedule
            | self.task.shared()
            | {"mixture": mixture, "new_files": self.new_files}
        )


def resolve(config: Config, train: bool, devices: int) -> DataSettings:
    if config.dataset_type == "synthetic":
        raise ConfigError(
            "dataset_type=synthetic has no data to look at. Set dataset_type and name the data."
        )
    shuffled, seed = (
        train and config.enable_data_shuffling,
        config.data_shuffle_seed if train else 0,
    )
    task, sources, fixed_type = (
        task_settings(config),
        sources_of(config, train),
        fixed_type_of(config),
    )
    refuse_unread_keys(config, sources, train)
    if plan := sources[
        0
    ].megatron:  # Its order is in the source, which is read from its start to its end.
        sources = [
            sources[0]._replace(megatron=plan._replace(rows=planned_rows(config, devices, train)))
        ]
        shuffled, seed = False, 0
    if fixed_type == OLMO and not train:
        shuffled, seed = (
            True,
            config.data_shuffle_seed,
        )  # The salt of the source makes it another order.
    method: Packing = "concatenate" if config.grain_packing_type == "concat_then_split" else "whole"
    unit = config.mixture_unit or (
        "rows" if (config.mixture if train else config.eval_sets) else "documents"
    )
    # MaxText's keys weigh what MaxText mixes, which for packed token files is whole rows.
    token_file_unit = config.mixture_unit or ("rows" if config.packing else unit)
    if sources[0].is_held_out:  # By documents, a set of short ones would get hardly any rows.
        unit = token_file_unit = "rows"
    schedule = _schedule_settings(config, train, devices)._replace(
        seed=seed if shuffled else None, unit=unit
    )
    _refuse_short_evaluation(schedule, sets=len(sources))
    return DataSettings(
        is_training=train,
        sources=sources,
        storage=storage_settings(config),
        reader=ReaderSettings(
            None if config.data_worker_processes == "auto" else config.data_worker_processes,
            config.data_memory_budget_mb and config.data_memory_budget_mb * 10**6,
        ),
        task=task,
        packing=PackingSettings(
            method if config.packing else "none",
            config.max_segments_per_seq,
            config.mask_document_boundaries,
        ),
        token_files=TokenFileSettings(*(getattr(config, key) for key in TokenFileSettings._fields)),
        schedule=schedule,
        shuffle=config.data_shuffle if shuffled else None,
        seed=seed,
        new_files=config.new_files,
        # The default vocab_size says nothing about the user's model.
        # Gemma 3's placeholder for an image is the first id past its vocabulary.
        vocabulary_limit=config.vocab_size + config.use_multimodal
        if "vocab_size" in config.model_fields_set
        else None,
        knows_eod_id="mmap_eod_id" in config.model_fields_set,
        allows_eval_overlap=config.allow_eval_overlap,
        token_file_unit=token_file_unit,
        fixed_keys={key: getattr(config, key) for key in _ROW_KEYS}
        | {
            "grain_packing_type": config.grain_packing_type.replace("best_fit", "first_fit"),
            "dpo.max_prompt_length": task.prompt_length,
            "enable_data_shuffling": shuffled,
            "data_shuffle": config.data_shuffle if shuffled else "block",
            "data_shuffle_seed": seed,
        },
    )


def _refuse_short_evaluation(schedule: ScheduleSettings, sets: int) -> None:
    rows = schedule.max_steps * schedule.batching.rows
    if 0 < rows < sets:
        least = math.ceil(sets / schedule.batching.rows)
        raise ConfigError(
            f"eval_steps={schedule.max_steps} gives {rows} rows, so some of the {sets} evaluation sets would get none. "
            f"Set eval_steps to at least {least}."
        )


def never_ends(config: Config) -> bool:
    is_endless_type = config.dataset_type == "synthetic" or (
        config.dataset_type == OLMO and config.num_epoch == 1
    )
    return is_endless_type or config.stop_criterion == "cycle_forever"


def storage_settings(config: Config) -> StorageSettings:
    return StorageSettings(config.data_stall_timeout_s, config.hf_access_token)


def _schedule_settings(config: Config, train: bool, devices: int) -> ScheduleSettings:
    settings = ScheduleSettings(
        batching_of(config, devices, train), max_bad_records=config.max_bad_records
    )
    if not train:
        return settings._replace(
            criterion="all_datasets_exhausted",
            pad_after_end=config.generate_padding_batch_eval,
            max_steps=max(config.eval_steps, 0),
        )
    fixed_type = fixed_type_of(config)
    return settings._replace(
        criterion="cycle_forever" if never_ends(config) else config.stop_criterion,
        pad_after_end=config.generate_padding_batch_train,
        passes=1 if fixed_type == MEGATRON else config.num_epoch,
        stop_first=config.end_of_data == "stop_first",
        drop_remainder=config.drop_remainder or fixed_type == MLPERF,
        skip_steps=config.skip_steps or (),
    )
