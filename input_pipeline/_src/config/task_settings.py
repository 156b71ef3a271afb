"""What the config says about turning records into documents."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ..base import ConfigError
from .keys import Config
from .preset import chosen_preset
from .source_spec import SourceSpec

RESERVED_ARGUMENTS = ("messages", "tools", "add_generation_prompt")
"""The arguments of a chat template that each record decides."""

BATCH_COLUMNS = (
    "inputs",
    "inputs_position",
    "inputs_segmentation",
    "targets",
    "targets_position",
    "targets_segmentation",
)


class TokenizerSettings(NamedTuple):
    """Which tokenizer to load, and how."""

    path: str
    kind: str
    allow_fast: bool
    prefer_hub: bool  # whether a name that is not on disk is looked for on the Hub, for any `kind`
    default_path: str  # among MaxText's assets


class TemplateSettings(NamedTuple):
    """How chats become text, and which part of it is learnt."""

    text: str
    path: str
    completion_only: bool
    arguments: str = "{}"  # as JSON
    ignored: tuple[str, ...] = ()  # the parts of a chat that the template may leave out


class TaskSettings(NamedTuple):
    """What every task may need. What only a preset's task needs is in that preset."""

    name: str  # pretrain, sft, dpo, prompts, a preset's `task_name`, or that of a user's class
    row_length: int
    prompt_length: int  # of DPO's prompt columns
    add_bos: bool
    add_eos: bool
    tokenizer: TokenizerSettings
    template: TemplateSettings
    formatter_path: str
    formatter_arguments: Mapping[str, object]
    extra_columns: Mapping[str, str]  # each with its dtype, or "" until the data has been looked at
    is_for_devices: bool = False  # whether batches go to devices, which take only numbers

    def of(self, source: SourceSpec) -> "TaskSettings":
        """Returns the settings as they hold for a source, which may have a task of its own."""
        name = source.task_name or self.name
        if name in ("sft", "dpo", "prompts"):
            return self._replace(name=name)
        return self._replace(name=name, formatter_path="")


def task_settings(config: Config) -> TaskSettings:
    """Returns the settings of the task that a source has unless it names its own."""
    return TaskSettings(
        name=_task_name(config),
        row_length=config.max_target_length,
        prompt_length=_prompt_length(config),
        add_bos=config.add_bos,
        add_eos=config.add_eos,
        tokenizer=_tokenizer_settings(config),
        template=_template_settings(config),
        formatter_path=config.formatting_func_path,
        formatter_arguments=config.formatting_func_kwargs,
        extra_columns=_extra_columns(config),
    )


def _task_name(config: Config) -> str:
    """Returns the name of the task that the keys choose. A preset's comes first."""
    preset = chosen_preset(config)
    if preset.task_name:
        return preset.task_name
    if config.use_sft:
        return "sft"
    if config.use_dpo:
        return "dpo"
    return "pretrain"


def _tokenizer_settings(config: Config) -> TokenizerSettings:
    has_default_model = getattr(config, "model_name", "default") == "default"
    return TokenizerSettings(
        path=config.tokenizer_path,
        kind=config.tokenizer_type,
        allow_fast=config.tokenizer_backend == "auto",
        prefer_hub=config.dataset_type == "hf" or _may_name_the_hub(config),
        default_path="tokenizer.llama2" if has_default_model else "",
    )


def _may_name_the_hub(config: Config) -> bool:
    """Tells whether tokenizer_type is left open, and the path could be a name on the Hub."""
    path = config.tokenizer_path
    if "tokenizer_type" in config.model_fields_set or not path or "://" in path:
        return False
    is_like_maxtexts_assets = path.rpartition("/")[2].startswith(("tokenizer.", "tokenizer_"))
    return not is_like_maxtexts_assets


def _template_settings(config: Config) -> TemplateSettings:
    return TemplateSettings(
        text=config.chat_template,
        path=config.chat_template_path,
        # Without use_sft, only a source with `task: sft` has chats, and it learns the replies.
        completion_only=config.sft_train_on_completion_only or not config.use_sft,
        arguments=_template_arguments(config),
        ignored=tuple(sorted(set(config.chat_ignore))),
    )


def _template_arguments(config: Config) -> str:
    """Returns `chat_template_kwargs` as JSON, in one spelling."""
    for key in RESERVED_ARGUMENTS:
        if key in config.chat_template_kwargs:
            raise ConfigError(
                f"chat_template_kwargs has {key!r}, which each record decides. Remove it."
            )
    try:
        return json.dumps(config.chat_template_kwargs, sort_keys=True)
    except TypeError as error:
        raise ConfigError(
            f"chat_template_kwargs must be plain data: {error}. Put a date in quotes."
        ) from None


def _prompt_length(config: Config) -> int:
    """Returns the length of DPO's prompt columns, by default half a row. Without DPO it is 0."""
    if not config.use_dpo:
        return 0
    given = config.dpo.get("max_prompt_length")
    length = given
    if given is None:
        length = config.max_target_length // 2
    if not isinstance(length, int) or not 0 < length < config.max_target_length:
        raise ConfigError(
            f"dpo.max_prompt_length={given!r} must be above 0 and below max_target_length."
        )
    return length


def _extra_columns(config: Config) -> dict[str, str]:
    """Returns the extra columns with their dtypes. A list of names leaves those open."""
    given = config.extra_columns
    for name in given:
        if name in BATCH_COLUMNS:
            raise ConfigError(
                f"extra_columns has {name!r}, which the batch has already. "
                "Rename it with a transform."
            )
    if isinstance(given, dict):
        return {**given}
    return dict.fromkeys(given, "")
