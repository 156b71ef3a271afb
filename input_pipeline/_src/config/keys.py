"""Every key, with its type and default. configs/base.yml says what each means."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr

from ..base import ConfigError, Json, redact, suggest
from . import other_keys
from .selection import parse_share


def _as_text(value: object) -> object:
    """Turns paths and whole numbers into strings. A float has lost its spelling: 1.10 is 1.1."""
    if value is None:
        return ""
    if hasattr(value, "__fspath__") or type(value) is int:
        return str(value)
    return value


def _as_list(value: object) -> object:
    """Lets one name stand for a list of one."""
    if isinstance(value, str):
        return [value]
    return value


def _spoil_bool(value: object) -> object:
    """Keeps pydantic from taking true for the number 1."""
    if isinstance(value, bool):
        return str(value)
    return value


Keys = dict[str, Json]
Data = Any  # Paths, a grain.MapDataset, or a function that makes one.
Transform = Any  # One of Grain's transforms, or its dotted name.
Mixture = Annotated[Data, BeforeValidator(lambda value: _as_text(value) or None)]
Text = Annotated[str, BeforeValidator(_as_text)]
Secret = Annotated[SecretStr, BeforeValidator(lambda value: value or "")]
StringList = Annotated[list[str], BeforeValidator(_as_list)]
Names = Annotated[StringList, Field(min_length=1)]
ProcessCount = Annotated[int, Field(ge=0, le=1024), BeforeValidator(_spoil_bool)]
DatasetType = Literal["synthetic", "grain", "tfds", "hf", "olmo_grain", "c4_mlperf"]
# Each is the name of a module in the folder `formats`.
FileType = Literal[
    "arrayrecord",
    "tfrecord",
    "parquet",
    "arrow",
    "jsonl",
    "csv",
    "tsv",
    "text",
    "tar",
    "mmap",
    "npy",
]
Criterion = Literal[
    "first_dataset_exhausted",
    "all_datasets_exhausted",
    "cycle_until_all_datasets_exhausted",
    "cycle_forever",
]
DataShuffle = Literal["block", "global", "stream"]
LongRecords = Literal["auto", "split", "truncate", "whole_turns", "drop", "error"]

PARALLELISM = re.compile(r"(ici|dcn)_(\w+)_parallelism")
"""The keys that give the size of an axis of the mesh. Any axis may have them."""

DATA_AXES = [
    "data",
    "stage",
    "fsdp",
    "fsdp_transpose",
    "context",
    "context_usp_ulysses",
    "context_autoregressive",
    "tensor",
    "tensor_sequence",
    "expert",
    "autoregressive",
]
FILE_KEYS = {
    "grain_train_files": "grain",
    "grain_eval_files": "grain",
    "grain_train_mixture_config_path": "grain",
    "mixture": "grain",
    "eval_sets": "grain",
    "dataset_path": "tfds",
    "hf_path": "hf",
    "hf_train_files": "hf",
    "hf_eval_files": "hf",
    "olmo_index_path": "olmo_grain",
}
"""The keys that name data, each with the `dataset_type` that reads it."""

# An unknown key that starts so is a misspelling of ours, and never the trainer's.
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
# What an error says for the keys whose types pydantic cannot put into plain words.
_RULES = {
    "skip_steps": "a list of [first, last] steps, such as [[3, 5]]",
    "extra_columns": "a list of names, or a mapping from names to int32 or float32, or to any",
    "data_worker_processes": "auto, or a whole number from 0 to 1,024",
}


class Config(pydantic.BaseModel):
    """The pipeline's keys. Those of the trainer are kept as attributes, and otherwise left alone.

    >>> Config(dataset_type="grain", grain_train_files="data/*.array_record").max_target_length
    2048
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="allow",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        protected_namespaces=(),
    )

    # The data
    dataset_type: DatasetType = "synthetic"
    grain_train_files: Data = ""
    grain_eval_files: Data = ""
    grain_file_type: Literal[FileType, "mmap_npy"] = "arrayrecord"
    train_data_columns: Names = Field(default=["text"])
    eval_data_columns: Names = Field(default=["text"])
    tokenize_train_data: bool = True
    tokenize_eval_data: bool = True
    train_transforms: list[Transform] = Field(default=[])
    eval_transforms: list[Transform] = Field(default=[])
    train_filters: Json = Field(default=[])
    eval_filters: Json = Field(default=[])
    train_exclude: Json = None
    holdout: Annotated[float, BeforeValidator(lambda value: parse_share(value, "holdout"))] = 0.0
    new_files: Literal["error", "ignore", "next_epoch"] = "error"
    dataset_path: Text = ""
    dataset_name: Text = "c4/en:3.1.0"
    eval_dataset_name: Text = "c4/en:3.1.0"
    train_split: Text = "train"
    eval_split: Text = "validation"
    hf_path: Text = ""
    hf_name: Text = ""
    hf_data_dir: Text = ""
    hf_train_files: Data = ""
    hf_eval_files: Data = ""
    hf_eval_split: Text = ""
    hf_access_token: Secret = SecretStr("")

    # Token files
    mmap_eod_id: int = 0
    reset_attention_mask: bool = True
    eod_mask_loss: bool = False
    mmap_split_sentences: bool = False
    packing_max_segments_per_sample: int = 25
    token_dtype: Text = ""

    # The presets with rows of their own
    mmap_npy_split: Text = ""
    blend_index_dir: Text = ""
    olmo_index_path: Text = ""
    olmo_path_remap_from: Text = ""
    olmo_path_remap_to: Text = ""
    olmo_apply_ngram_filter: bool = True
    use_stream_chunking: bool | None = None

    # Limits
    vocab_size: PositiveInt = 32000
    max_bad_records: NonNegativeInt = 0
    data_stall_timeout_s: PositiveFloat = 600
    data_worker_processes: Literal["auto"] | ProcessCount = "auto"
    data_memory_budget_mb: PositiveInt | None = None
    data_scratch_dir: Text = ""
    data_exchange: Literal["auto", "staged", "all_reduce"] = "auto"

    # The tokenizer
    tokenizer_path: Text = ""
    tokenizer_type: Literal["sentencepiece", "tiktoken", "huggingface"] = "sentencepiece"
    tokenizer_backend: Literal["auto", "reference"] = "auto"
    add_bos: bool = True
    add_eos: bool = True

    # Rows
    max_target_length: Annotated[int, Field(ge=1, le=2**24)] = 2048
    long_records: LongRecords = "auto"
    use_truncation: bool | None = None
    packing: bool = True
    grain_packing_type: Literal["first_fit", "best_fit", "concat_then_split"] = "first_fit"
    max_segments_per_seq: int = -1
    mask_document_boundaries: bool = True
    add_source_column: bool = False
    extra_columns: StringList | dict[str, Literal["int32", "float32", "any"]] = Field(default=[])

    # Chats and pairs
    use_sft: bool = False
    sft_train_on_completion_only: bool = False
    chat_template: Text = ""
    chat_template_path: Text = ""
    chat_template_kwargs: Keys = Field(default={})
    chat_ignore: StringList = Field(default=[])
    formatting_func_path: Text = ""
    formatting_func_kwargs: Keys = Field(default={})
    use_dpo: bool = False
    dpo: Keys = Field(default={"max_prompt_length": None})

    # Images, distillation and diffusion
    use_multimodal: bool = False
    train_image_column: Names = Field(default=["image"])
    eval_image_column: Names = Field(default=["image"])
    is_offline_distillation: bool = False
    training_objective: Literal["causal_lm", "block_diffusion"] = "causal_lm"
    causal_block_size: PositiveInt = 32
    block_diffusion_mask_id: int = -1
    block_diffusion_min_noise: Annotated[float, Field(gt=0, le=1)] = 0.001
    block_diffusion_canvas_policy: Literal["all_masked", "seed_and_mask"] = "all_masked"

    # The size of a batch
    per_device_batch_size: PositiveFloat = 12.0
    global_batch_size: PositiveInt | None = None
    eval_per_device_batch_size: Annotated[float, Field(ge=0)] = 0.0
    gradient_accumulation_steps: PositiveInt = 1
    use_tunix_gradient_accumulation: bool = False
    expansion_factor_real_data: float = -1.0
    batch_layout: Literal["trained", "loaded"] = "trained"
    enable_rampup_batch_size: bool = False
    per_device_batch_size_start: PositiveFloat = 4.0
    per_device_batch_size_increment: PositiveFloat = 2.0
    global_rampup_samples: PositiveInt = 500

    # The order, the mixture and the end
    enable_data_shuffling: bool = True
    data_shuffle: DataShuffle = "block"
    data_shuffle_seed: int = 0
    num_epoch: PositiveInt = 1
    steps: int = 150001
    skip_steps: list[tuple[NonNegativeInt, NonNegativeInt]] | None = None
    mixture: Mixture = None
    grain_train_mixture_config_path: Text = ""
    mixture_unit: Literal["rows", "documents"] | None = None
    eval_mixture_unit: Literal["rows", "documents"] | None = None
    mixture_interpolation: Literal["step", "linear"] = "step"
    stop_criterion: Criterion = "first_dataset_exhausted"
    end_of_data: Literal["redistribute", "stop_first"] = "redistribute"
    drop_remainder: bool = False
    generate_padding_batch_train: bool = False
    generate_padding_batch_eval: bool = False
    eval_interval: int = -1
    eval_steps: int = -1
    eval_sets: Mixture = None
    allow_eval_overlap: bool = False
    allow_data_restart: bool = False

    # The mesh
    mesh_axes: Names = Field(default=["diloco", *DATA_AXES])
    data_sharding: list[StringList] = Field(default=[DATA_AXES])
    ici_fsdp_parallelism: int = -1
    dcn_data_parallelism: int = -1
    num_slices: int = -1
    shard_mode: Literal["auto", "explicit"] = "auto"
    allow_split_physical_axes: bool = False

    def __init__(self, /, **keys: Any) -> None:
        for key, value in keys.items():
            if key not in Config.model_fields and not PARALLELISM.fullmatch(key):
                is_trainers = isinstance(value, other_keys.TrainerValue)
                check_other_key(key, value, strict=not is_trainers)
        try:
            super().__init__(**{key: other_keys.unwrap(value) for key, value in keys.items()})
        except pydantic.ValidationError as error:
            messages = dict.fromkeys(_explain(problem) for problem in error.errors())
            raise ConfigError(" ".join(messages)) from None
        # These do not count as set, so a config that is made from this one works them out again.
        vars(self).update(implied_keys(dict(self), self.model_fields_set))
        _check_data_keys(self)
        _check_objective(self)
        _check_schedule(self)

    def __setattr__(self, key: str, value: object) -> None:
        raise ConfigError(
            f"A config cannot be changed. Make another with load_config(config, {key}=...)."
        )

    def __repr_args__(self) -> Any:
        # Only our own keys are shown, since the trainer's may hold its secrets.
        shown = [key for key in Config.model_fields if key in self.model_fields_set]
        return [(key, getattr(self, key)) for key in shown]

    def __repr_str__(self, join_str: str) -> str:
        return redact(super().__repr_str__(join_str))  # type: ignore[misc]

    def differs_from_default(self, key: str) -> bool:
        """Tells whether a key has another value than its default. Null counts as the default."""
        value = getattr(self, key)
        if hasattr(value, "to_iter_dataset"):  # A grain.MapDataset is not compared.
            return True
        return value not in (Config.model_fields[key].default, None)


def check_other_key(key: str, value: Json, strict: bool) -> None:
    """Raises unless a key that is not ours may stand beside ours. See `other_keys.check`."""
    strict = strict or key.startswith(_DATA_PREFIXES)
    other_keys.check(key, value, ours=Config.model_fields, strict=strict)


def implied_keys(keys: Mapping[str, Json], set_keys: Collection[str]) -> Keys:
    """Returns the keys that the user has not set, and that the others leave only one value for."""
    implied: Keys = {}
    if "dataset_type" not in set_keys:
        # MaxText's scripts pass dataset_path whatever the data is, so it implies nothing.
        types = {FILE_KEYS[key] for key in FILE_KEYS if keys.get(key) and key != "dataset_path"}
        if len(types) == 1:
            implied["dataset_type"] = types.pop()
    is_diffusion = keys.get("training_objective") == "block_diffusion"
    cannot_pack = keys.get("use_dpo") or keys.get("use_multimodal") or is_diffusion
    if cannot_pack and "packing" not in set_keys:
        implied["packing"] = False
    return implied


def data_keys(config: Config) -> list[str]:
    """Returns the keys that are set and name data."""
    keys = [key for key in FILE_KEYS if getattr(config, key)]
    if config.dataset_type == "synthetic" and "dataset_type" in config.model_fields_set:
        # MaxText's scripts pass dataset_path even where they ask for synthetic data.
        return [key for key in keys if key != "dataset_path"]
    return keys


def _check_data_keys(config: Config) -> None:
    """Refuses data that would not be read."""
    keys = data_keys(config)
    if keys and config.dataset_type == "synthetic":
        raise ConfigError(
            f"{keys[0]} is set, but dataset_type=synthetic would not read it. "
            f"Set dataset_type={FILE_KEYS[keys[0]]}."
        )


def _check_objective(config: Config) -> None:
    """Refuses keys for what is learnt that contradict each other, or the packing."""
    for key in config.dpo.keys() - {"max_prompt_length"}:  # The rest is the trainer's.
        hint = suggest(key, ["max_prompt_length"], cutoff=0.7)
        if hint:
            raise ConfigError(f"dpo has the unknown key {key!r}.{hint}")

    switches = ("use_dpo", "use_multimodal", "is_offline_distillation")
    objectives = [key for key in switches if getattr(config, key)]
    is_diffusion = config.training_objective == "block_diffusion"
    if is_diffusion:
        objectives.append("training_objective=block_diffusion")
    if len(objectives) > 1:
        raise ConfigError(f"{' and '.join(objectives)} exclude each other. Turn one off.")

    if is_diffusion and config.packing:
        raise ConfigError("training_objective=block_diffusion does not pack. Set packing=false.")
    if is_diffusion and config.block_diffusion_mask_id < 0:
        raise ConfigError(
            "training_objective=block_diffusion needs block_diffusion_mask_id. "
            "Set it to the mask token's id."
        )
    if config.use_dpo and config.use_sft:
        raise ConfigError("use_sft and use_dpo exclude each other. Turn one off.")
    if config.use_dpo and config.packing:
        raise ConfigError("use_dpo=true does not pack. Set packing=false.")
    if getattr(config, "sa_ignore_segment_ids", False) and not _has_one_segment_a_row(config):
        raise ConfigError(
            "sa_ignore_segment_ids=true would let packed documents attend to each other. "
            "Set packing=false."
        )


def _has_one_segment_a_row(config: Config) -> bool:
    """Tells whether no row of the run has two documents that must not see each other."""
    if config.dataset_type != "c4_mlperf":
        return not config.packing or config.max_segments_per_seq == 1
    if config.use_stream_chunking is not None:
        return config.use_stream_chunking
    # Unless that key is set, only stored ids are one stream.
    evaluates_text = config.eval_interval > 0 and config.tokenize_eval_data
    return not config.tokenize_train_data and not evaluates_text


def _check_schedule(config: Config) -> None:
    """Refuses keys for the steps and the end of the data that contradict each other."""
    if config.global_batch_size and config.global_batch_size % config.gradient_accumulation_steps:
        raise ConfigError(
            f"global_batch_size={config.global_batch_size} must be a multiple of "
            f"gradient_accumulation_steps={config.gradient_accumulation_steps}."
        )
    if any(first > last for first, last in config.skip_steps or ()):
        raise ConfigError(
            f"skip_steps={config.skip_steps} has a range that runs backwards. Write [first, last]."
        )
    if config.end_of_data == "stop_first" and config.stop_criterion != "first_dataset_exhausted":
        raise ConfigError(
            "end_of_data=stop_first needs stop_criterion=first_dataset_exhausted, "
            f"not {config.stop_criterion}."
        )
    if config.stop_criterion == "cycle_forever" and config.num_epoch != 1:
        raise ConfigError(
            f"stop_criterion=cycle_forever does not stop at num_epoch={config.num_epoch}. "
            "Remove one of them."
        )
    if config.generate_padding_batch_eval and config.eval_interval > 0 and config.eval_steps <= 0:
        raise ConfigError(
            "generate_padding_batch_eval=true would make evaluation endless. Set eval_steps."
        )


def _explain(problem: Mapping[str, Json]) -> str:
    """Puts one of pydantic's errors into a sentence that names the key and the fix."""
    key = problem["loc"][0]
    context = problem.get("ctx", {})
    if isinstance(context.get("error"), ConfigError):
        return str(context["error"])
    value = "***" if key == "hf_access_token" else problem["input"]
    advice = other_keys.REFUSED_VALUES.get(key, {}).get(str(value))
    if advice:
        return f"{key}={value} is not supported. {advice}"
    if key in _RULES:
        return f"{key} must be {_RULES[key]}."
    if problem["type"] == "string_type" and not isinstance(value, list | dict):
        return f"{key} has {value!r}, but it must be text. Put it in quotes."
    message = problem["msg"].replace("Input", "it", 1)
    choices = re.findall(r"'(\w+)'", context.get("expected", ""))
    return f"{key}={value!r}: {message}.{suggest(str(value), choices)}"
