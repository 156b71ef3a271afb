"""Finds the keys that are set, but that the rest of the config leaves without effect.

They get a warning and not an error, since a base config often carries keys for data that a run
replaces. Those that would change which data is read are refused in unread_keys.py.
"""

from collections.abc import Collection, Iterator, Sequence

from ..base import log
from .keys import Config
from .preset import IdleKeys, all_presets
from .settings import DOCUMENT_MARK_KEYS
from .source_spec import SourceSpec

_TRAINING_FILES = ("grain_train_files", "hf_train_files")
_EVALUATION_FILES = ("grain_eval_files", "hf_eval_files")
_RAMP_KEYS = (
    "per_device_batch_size_start",
    "per_device_batch_size_increment",
    "global_rampup_samples",
)


def warn_of_idle_keys(
    config: Config, sources: Sequence[SourceSpec], token_formats: Collection[str]
) -> None:
    """Logs a warning for each key that is set and has no effect.

    `sources` are those of training and evaluation. `token_formats` are the formats of the token
    files among them.
    """
    groups = [
        *_idle_data_keys(config, sources),
        *_idle_token_file_keys(token_formats),
        *_idle_chat_keys(config, sources),
        *_idle_batch_keys(config, sources),
    ]
    for preset in all_presets():
        groups += preset.idle_keys(config, sources)
    for group in groups:
        for key in group.keys:
            if config.differs_from_default(key):
                log.warning("%s is set, but has no effect: %s.", key, group.reason)
    has_global_shuffle = any(source.data_shuffle == "global" for source in sources)
    if has_global_shuffle and not config.enable_data_shuffling:
        log.warning("A source's data_shuffle has no effect: enable_data_shuffling=false.")


def _idle_data_keys(config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
    """Gives the keys that name or narrow data which no source reads."""
    unread = f"no source reads it, with dataset_type={config.dataset_type}"
    read_keys = _keys_that_are_read(config, sources)
    kinds = {source.kind for source in sources}

    naming_keys = [*_TRAINING_FILES, "dataset_name", "hf_path", "hf_data_dir"]
    if config.eval_interval > 0:
        naming_keys += _EVALUATION_FILES
    else:
        evaluation_keys = ["eval_sets", "eval_filters", "eval_mixture_unit", *_EVALUATION_FILES]
        yield IdleKeys(evaluation_keys, "evaluation needs an eval_interval above 0")
    yield IdleKeys([key for key in naming_keys if key not in read_keys], unread)
    if "tfds" not in kinds:
        yield IdleKeys(["dataset_path"], unread)
    if not any(each.hf_name and not each.hf_files and not each.hf_data_dir for each in sources):
        yield IdleKeys(["hf_name"], unread)
    if not kinds & {"tfds", "hf"} and not any(source.slice for source in sources):
        split_keys = ["train_split", "eval_split", "hf_eval_split"]
        yield IdleKeys(split_keys, "plain files have slices, but no splits")
    if not kinds & {"files", "hf"}:
        yield IdleKeys(["new_files"], "no source is a set of files")


def _keys_that_are_read(config: Config, sources: Sequence[SourceSpec]) -> set[str]:
    """Returns the keys that have a part in naming the sources."""
    keys = {source.key for source in sources}
    is_hf = config.dataset_type == "hf"
    # Then hf_path is a format, such as json.
    reads_files = is_hf and keys & {"hf_train_files", "hf_eval_files", "hf_data_dir"}
    if "hf_path" in keys or reads_files:
        keys |= {"hf_path", "hf_data_dir"}
    if any(source.hf_files for source in sources):
        prefix = "hf" if is_hf else "grain"
        keys |= {f"{prefix}_train_files", f"{prefix}_eval_files"}
    return keys


def _idle_token_file_keys(token_formats: Collection[str]) -> Iterator[IdleKeys]:
    """Gives the keys for kinds of token files that no source has."""
    if not token_formats:
        yield IdleKeys(DOCUMENT_MARK_KEYS, "no source is a token file")
    if "npy" not in token_formats:
        yield IdleKeys(["token_dtype"], "no source has the format npy")


def _idle_chat_keys(config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
    """Gives the keys for chats and pairs that no task reads."""
    has_chats = config.use_sft or any(source.task for source in sources)
    if not has_chats:
        yield IdleKeys(["sft_train_on_completion_only"], "use_sft=false")
    if not has_chats and not config.use_dpo:
        yield IdleKeys(
            ["chat_template", "chat_template_path", "chat_template_kwargs"], "use_sft=false"
        )
        yield IdleKeys(["chat_ignore", "formatting_func_path"], "use_sft=false and use_dpo=false")
    elif not any(_may_format(source, config) for source in sources):
        yield IdleKeys(["formatting_func_path"], "no source has chats, pairs or prompts")
    if has_chats and not any(source.tokenize for source in sources):
        yield IdleKeys(["formatting_func_path"], "the chats are ids already")
    if config.chat_template:
        yield IdleKeys(["chat_template_path"], "chat_template overrules it")
    if not config.formatting_func_path:
        yield IdleKeys(["formatting_func_kwargs"], "formatting_func_path is empty")
    if not config.use_dpo and config.dpo.get("max_prompt_length"):
        yield IdleKeys(["dpo"], "use_dpo=false")


def _may_format(source: SourceSpec, config: Config) -> bool:
    """Tells whether the source's task is one that calls the formatting function."""
    if source.task:
        return source.task_name in ("sft", "dpo", "prompts")
    return config.use_sft or config.use_dpo


def _idle_batch_keys(config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
    """Gives the keys that refine something which is switched off."""
    if not config.packing:
        yield IdleKeys(["grain_packing_type", "max_segments_per_seq"], "packing=false")
    if not config.enable_data_shuffling and config.data_shuffle != "stream":
        yield IdleKeys(["data_shuffle"], "enable_data_shuffling=false")
    if not any(source.weight and not source.weight.constant for source in sources):
        yield IdleKeys(["mixture_interpolation"], "no weight moves")
    if not config.enable_rampup_batch_size:
        yield IdleKeys(_RAMP_KEYS, "enable_rampup_batch_size=false")
