"""What the config says about turning records into documents."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ..base import ConfigError, Json
from .fixed_types import fixed_type_of
from .keys import Config, Keys
from .loading import read_chain
from .other_keys import maxtext_folder
from .source_spec import SourceSpec

RESERVED_ARGUMENTS = ("messages", "tools", "add_generation_prompt")
_BATCH_COLUMNS = [
    f"{side}{kind}" for side in ("inputs", "targets") for kind in ("", "_position", "_segmentation")
]
_VISION_KEYS = (
    *(
        "model_name",
        "vision_encoder_block",
        "decoder_block",
        "use_mrope",
        "position_id_per_seconds",
    ),
    *(
        "image_placeholder",
        "default_prompt",
        "max_num_images_per_example",
        "max_target_length",
        "use_audio_in_video",
    ),
    *(
        f"{name}_for_vit"
        for name in ("image_size", "patch_size", "spatial_merge_size", "temporal_patch_size")
    ),
    "num_channels_for_vit",
)


class TokenizerSettings(NamedTuple):
    path: str
    kind: str
    allow_fast: bool
    prefer_hub: (
        bool  # whether a name that is not on disk is looked for on the Hub, whatever `kind` says
    )
    default_path: str  # among MaxText's assets


class TemplateSettings(NamedTuple):
    text: str
    path: str
    completion_only: bool
    arguments: str = "{}"  # as JSON
    ignored: tuple[str, ...] = ()  # the parts of a chat that the template may leave out


class DiffusionSettings(NamedTuple):
    block_size: int
    mask_id: int
    least_noise: float
    keeps_seeds: bool  # whether a block's first token is never masked
    marks_completions: bool


class TaskSettings(NamedTuple):
    name: str
    row_length: int
    prompt_length: int  # of DPO's prompt columns
    add_bos: bool
    add_eos: bool
    tokenizer: TokenizerSettings
    template: TemplateSettings
    formatter_path: str
    formatter_arguments: Mapping[str, object]
    extra_columns: Mapping[
        str, str
    ]  # each with its dtype, which is "" until the data has been looked at
    diffusion: DiffusionSettings | None
    vision: Keys  # for MaxText's processors
    unlearnt_input: int | None  # for mmap_npy: the id after which nothing is learnt
    masks_repeats: bool  # for olmo_grain
    teacher: tuple[int, list[str]] | None = (
        None  # for distillation, once the data has been looked at
    )
    eos_and_pad: tuple[int, int] = (-1, -1)  # for c4_mlperf, once the tokenizer has been looked at

    def of(self, source: SourceSpec) -> "TaskSettings":
        """As they hold for a source, which may have a task of its own."""
        name = source.task_name or self.name
        return self._replace(
            name=name, formatter_path=self.formatter_path if name in ("sft", "dpo") else ""
        )

    def shared(self) -> Keys:
        """What shapes the batch, and may yet change at a resume."""
        return {
            "extra_columns": self.extra_columns,
            "block_diffusion_*": self.diffusion,
            "use_multimodal": self.vision,
        }


def task_settings(config: Config) -> TaskSettings:
    default_path = (
        "tokenizer.llama2" if getattr(config, "model_name", "default") == "default" else ""
    )
    allow_fast = config.tokenizer_backend == "auto"
    prefer_hub = config.dataset_type == "hf" or _may_name_the_hub(config)
    replies_only = (
        config.sft_train_on_completion_only or not config.use_sft
    )  # for a source with `task: sft`
    switches = {"vision": config.use_multimodal, "distillation": config.is_offline_distillation}
    switches |= {"sft": config.use_sft, "dpo": config.use_dpo}
    return TaskSettings(
        name=fixed_type_of(config) or next(filter(switches.get, switches), "pretrain"),
        row_length=config.max_target_length,
        prompt_length=_prompt_length(config) if config.use_dpo else 0,
        add_bos=config.add_bos,
        add_eos=config.add_eos,
        tokenizer=TokenizerSettings(
            config.tokenizer_path, config.tokenizer_type, allow_fast, prefer_hub, default_path
        ),
        template=TemplateSettings(
            text=config.chat_template,
            path=config.chat_template_path,
            completion_only=replies_only,
            arguments=_arguments(config),
            ignored=tuple(sorted(set(config.chat_ignore))),
        ),
        formatter_path=config.formatting_func_path,
        formatter_arguments=config.formatting_func_kwargs,
        extra_columns=_extra_columns(config),
        diffusion=_diffusion(config) if config.training_objective == "block_diffusion" else None,
        vision=_vision(config) if config.use_multimodal else {},
        unlearnt_input=config.mmap_eod_id if config.eod_mask_loss else None,
        masks_repeats=config.olmo_apply_ngram_filter,
    )


def _may_name_the_hub(config: Config) -> bool:
    """Whether tokenizer_type is left open, and the path is neither a URL nor like MaxText's assets."""
    path = config.tokenizer_path
    is_file_name = path.rpartition("/")[2].startswith(("tokenizer.", "tokenizer_"))
    return (
        "tokenizer_type" not in config.model_fields_set
        and bool(path)
        and "://" not in path
        and not is_file_name
    )


def _prompt_length(config: Config) -> int:
    given = config.dpo.get("max_prompt_length")
    length = config.max_target_length // 2 if given is None else given
    if not isinstance(length, int) or not 0 < length < config.max_target_length:
        raise ConfigError(
            f"dpo.max_prompt_length={given!r} must be above 0 and below max_target_length."
        )
    return length


def _arguments(config: Config) -> str:
    for key in config.chat_template_kwargs.keys() & RESERVED_ARGUMENTS:
        raise ConfigError(
            f"chat_template_kwargs has {key!r}, which each record decides. Remove it."
        )
    try:
        return json.dumps(config.chat_template_kwargs, sort_keys=True)
    except TypeError as error:
        raise ConfigError(
            f"chat_template_kwargs must be plain data: {error}. Put a date in quotes."
        ) from None


def _extra_columns(config: Config) -> dict[str, str]:
    given = config.extra_columns
    for name in set(given) & set(_BATCH_COLUMNS):
        raise ConfigError(
            f"extra_columns has {name!r}, which the batch has already. Rename it with a transform."
        )
    return {**given} if isinstance(given, dict) else dict.fromkeys(given, "")


def _diffusion(config: Config) -> DiffusionSettings:
    keeps_seeds = config.block_diffusion_canvas_policy == "seed_and_mask"
    if keeps_seeds and config.causal_block_size < 2:
        raise ConfigError(
            "block_diffusion_canvas_policy=seed_and_mask needs a causal_block_size of at least 2."
        )
    noise = (
        config.causal_block_size,
        config.block_diffusion_mask_id,
        config.block_diffusion_min_noise,
    )
    return DiffusionSettings(*noise, keeps_seeds, config.use_sft)


def _vision(config: Config) -> dict[str, Json]:
    if not (config.use_sft and config.sft_train_on_completion_only and not config.packing):
        raise ConfigError(
            "use_multimodal=true needs use_sft=true, sft_train_on_completion_only=true and packing=false. "
            "For text alone, set use_multimodal=false."
        )
    if not (folder := maxtext_folder()):
        raise ConfigError(
            "use_multimodal=true calls MaxText's processors. Install maxtext==0.2.7, or write an ip.Task."
        )
    model = folder / "configs" / "models" / f"{getattr(config, 'model_name', '')}.yml"
    if not model.is_file():
        raise ConfigError(
            "use_multimodal=true needs the model_name of one of MaxText's vision models."
        )
    defaults = read_chain(str(folder / "configs" / "base.yml")) | read_chain(str(model))
    return {key: getattr(config, key, defaults.get(key)) for key in _VISION_KEYS}
