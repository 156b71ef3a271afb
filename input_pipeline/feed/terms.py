"""Reads the config once, for what the schedule, the feed and the state need of it."""

import dataclasses
from typing import Any

from input_pipeline.batch_sizes import Batching, batching_of
from input_pipeline.config.datasets import mixture_unit
from input_pipeline.config.keys import Config
from input_pipeline.errors import log
from input_pipeline.feed.feed import Course
from input_pipeline.rows.recipe import prompt_length
from input_pipeline.schedule.schedule import Rules
from input_pipeline.schedule.state import State

_ROW_KEYS = (
    *("max_target_length", "packing", "use_truncation", "max_segments_per_seq", "mask_document_boundaries"),
    *("add_bos", "add_eos", "use_sft", "sft_train_on_completion_only", "use_dpo"),
)


def terms_of(config: Config, train: bool, devices: int) -> tuple[dict[str, Any], Rules, Course]:
    """The first holds the keys that may not change at a resume."""
    shuffled = train and config.enable_data_shuffling
    settings = {key: getattr(config, key) for key in _ROW_KEYS} | {
        "grain_packing_type": config.grain_packing_type.replace("best_fit", "first_fit"),
        "dpo.max_prompt_length": prompt_length(config),
        "enable_data_shuffling": shuffled,
        "data_shuffle": config.data_shuffle if shuffled else "block",
        "data_shuffle_seed": config.data_shuffle_seed if train else 0,
    }
    rules = Rules(
        batching_of(config, devices, train),
        seed=config.data_shuffle_seed if shuffled else None,
        unit=mixture_unit(config, train, False),
        criterion="all_datasets_exhausted",
        max_bad_records=config.max_bad_records,
    )
    timeout = config.data_stall_timeout_s
    if not train:
        return settings, rules, Course((), config.generate_padding_batch_eval, max(config.eval_steps, 0), timeout)
    rules = dataclasses.replace(
        rules,
        passes=config.num_epoch,
        criterion=config.stop_criterion,
        stop_first=config.end_of_data == "stop_first",
        drop_remainder=config.drop_remainder,
    )
    return settings, rules, Course(config.skip_steps or (), config.generate_padding_batch_train, 0, timeout)


def warn_of_other_batches(state: State, now: Batching) -> None:
    rows, ramp = state.batch_rows, state.ramp
    if rows != now.rows:
        log.warning(
            "This state was saved with batches of %d rows, and they have %d now. No document is repeated or skipped, "
            "but the batches differ. global_batch_size=%d would keep them on any cluster.",
            *(rows, now.rows, rows * now.per_step),
        )
    if ramp != now.ramp and state.position.step < max(ramp + now.ramp)[0]:
        log.warning(
            "The stages of ramp-up (end step, rows) were %s and are %s now. To keep them, scale "
            "per_device_batch_size_start and per_device_batch_size_increment against the number of devices.",
            *(ramp, now.ramp),
        )


def warn_of_corrections(config: Config, other_unit: bool, other_specials: bool) -> None:
    """For a format 1 state: the corrections that the config shows, whether or not a window's checksum does."""
    for affected, what in (
        (config.use_sft and config.sft_train_on_completion_only, "the loss of some chats and templates"),
        (other_specials, "which special tokens these texts get"),
        (other_unit, "what these weights count: rows, unless you set mixture_unit=documents"),
    ):
        if affected:
            log.warning(
                "This state is from the first release. Since then we have corrected %s. No document is repeated or "
                "skipped, but the batches may differ: see the upgrade notes.",
                what,
            )
