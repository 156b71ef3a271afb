"""Every key, with its type and default. configs/base.yml says what each means."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr

from ..base import ConfigError, Json, redact, suggest
from . import other_keys
from .selection import parse_share

Keys = dict[str, Json]
Data = Any  # Paths, a grain.MapDataset, or a function that makes one.
Transform = Any  # One of Grain's transforms, or its dotted name.
Mixture = Annotated[Data, BeforeValidator(lambda value: _plain(value) or None)]
Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else _plain(value))]
Secret = Annotated[SecretStr, BeforeValidator(lambda value: value or "")]
Axes = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
Names = Annotated[Axes, Field(min_length=1)]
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
LongRecords = Literal["auto", "split", "truncate", "whole_turns", "drop", "error"]
PARALLELISM = re.compile(r"(ici|dcn)_(\w+)_parallelism")
DATA_AXES = [
    *(
        "data",
        "stage",
        "fsdp",
        "fsdp_transpose",
        "context",
        "context_usp_ulysses",
        "context_autoregressive",
    ),
    *("tensor", "tensor_sequence", "expert", "autoregressive"),
]
FILE_KEYS = (
    *(
        "grain_train_files",
        "grain_eval_files",
        "grain_train_mixture_config_path",
        "mixture",
        "eval_sets",
    ),
    *("dataset_path", "hf_path", "hf_train_files", "hf_eval_files", "olmo_index_path"),
)


def _plain(value: object) -> object:
    """Returns paths and whole numbers as strings. A float has lost its spelling: 1.10 is not 1.1."""
    return str(value) if hasattr(value, "__fspath__") or type(value) is int else value


def _not_bool(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


class Config(pydantic.BaseModel):
    """The settings of the pipeline. Keys of the trainer are kept as attributes and otherwise left alone.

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

    dataset_type: Literal["synthetic", "grain", "tfds", "hf", "olmo_grain", "c4_mlperf"] = (
        "synthetic"
    )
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
    mmap_eod_id: int = 0
    reset_attention_mask: bool = True
    eod_mask_loss: bool = False
    mmap_split_sentences: bool = False
    packing_max_segments_per_sample: int = 25
    token_dtype: Text = ""
    mmap_npy_split: Text = ""
    blend_index_dir: Text = ""
    olmo_index_path: Text = ""
    olmo_path_remap_from: Text = ""
    olmo_path_remap_to: Text = ""
    olmo_apply_ngram_filter: bool = True
    use_stream_chunking: bool | None = None
    vocab_size: PositiveInt = 32000
    max_bad_records: NonNegativeInt = 0
    data_stall_timeout_s: PositiveFloat = 600
    data_worker_processes: (
        Literal["auto"] | Annotated[int, Field(ge=0, le=1024), BeforeValidator(_not_bool)]
    ) = "auto"
    data_memory_budget_mb: PositiveInt | None = None

    tokenizer_path: Text = ""
    tokenizer_type: Literal["sentencepiece", "tiktoken", "huggingface"] = "sentencepiece"
    tokenizer_backend: Literal["auto", "reference"] = "auto"
    add_bos: bool = True
    add_eos: bool = True

    max_target_length: Annotated[int, Field(ge=1, le=2**24)] = 2048
    long_records: LongRecords = "auto"
    use_truncation: bool | None = None
    packing: bool = True
    grain_packing_type: Literal["first_fit", "best_fit", "concat_then_split"] = "first_fit"
    max_segments_per_seq: int = -1
    mask_document_boundaries: bool = True
    add_source_column: bool = False
    extra_columns: Axes | dict[str, Literal["int32", "float32"]] = Field(default=[])

    use_sft: bool = False
    sft_train_on_completion_only: bool = False
    chat_template: Text = ""
    chat_template_path: Text = ""
    chat_template_kwargs: Keys = Field(default={})
    chat_ignore: Axes = Field(default=[])
    formatting_func_path: Text = ""
    formatting_func_kwargs: Keys = Field(default={})
    use_dpo: bool = False
    dpo: Keys = Field(default={"max_prompt_length": None})

    use_multimodal: bool = False
    train_image_column: Names = Field(default=["image"])
    eval_image_column: Names = Field(default=["image"])
    is_offline_distillation: bool = False
    training_objective: Literal["causal_lm", "block_diffusion"] = "causal_lm"
    causal_block_size: PositiveInt = 32
    block_diffusion_mask_id: int = -1
    block_diffusion_min_noise: Annotated[float, Field(gt=0, le=1)] = 0.001
    block_diffusion_canvas_policy: Literal["all_masked", "seed_and_mask"] = "all_masked"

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

    enable_data_shuffling: bool = True
    data_shuffle: Literal["block", "global"] = "block"
    data_shuffle_seed: int = 0
    num_epoch: PositiveInt = 1
    steps: int = 150001
    skip_steps: list[tuple[NonNegativeInt, NonNegativeInt]] | None = None
    mixture: Mixture = None
    grain_train_mixture_config_path: Text = ""
    mixture_unit: Literal["rows", "documents"] | None = None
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

    mesh_axes: Names = Field(default=["diloco", *DATA_AXES])
    data_sharding: list[Axes] = Field(default=[DATA_AXES])
    ici_fsdp_parallelism: int = -1
    dcn_data_parallelism: int = -1
    num_slices: int = -1
    shard_mode: Literal["auto", "explicit"] = "auto"
    allow_split_physical_axes: bool = False

    def __init__(self, /, **keys: Any) -> None:
        for key, value in keys.items():
            if key not in Config.model_fields and not PARALLELISM.fullmatch(key):
                other_keys.check(
                    key,
                    value,
                    Config.model_fields,
                    strict=not isinstance(value, other_keys.TrainerValue),
                )
        try:
            super().__init__(**{key: other_keys.unwrap(value) for key, value in keys.items()})
        except pydantic.ValidationError as error:
            raise ConfigError(" ".join(dict.fromkeys(map(_explain, error.errors())))) from None
        # These do not count as set, so a config that is made from this one works them out again.
        vars(self).update(implied_keys(dict(self), self.model_fields_set))
        self._refuse_contradictions()

    def __setattr__(self, key: str, value: object) -> None:
        raise ConfigError(
            f"A config cannot be changed. Make another with load_config(config, {key}=...)."
        )

    def __repr_args__(self) -> Any:
        # The trainer's keys may hold its secrets.
        return [
            (key, getattr(self, key)) for key in Config.model_fields if key in self.model_fields_set
        ]

    def __repr_str__(self, join_str: str) -> str:
        return redact(super().__repr_str__(join_str))  # type: ignore[misc]

    def differs_from_default(self, key: str) -> bool:
        """Tells whether a key has another value than its default. Null counts as the default."""
        value = getattr(self, key)
        if hasattr(value, "to_iter_dataset"):  # A grain.MapDataset is not compared.
            return True
        return value not in (Config.model_fields[key].default, None)

    def is_one_stream(self, tokenizes: bool) -> bool:
        """For `c4_mlperf`."""
        return not tokenizes if self.use_stream_chunking is None else self.use_stream_chunking

    def _refuse_contradictions(self) -> None:
        files = data_keys(self)
        for key in self.dpo.keys() - {"max_prompt_length"}:
            if hint := suggest(key, ["max_prompt_length"], cutoff=0.7):
                raise ConfigError(f"dpo has the unknown key {key!r}.{hint}")
        if files and self.dataset_type == "synthetic":
            wanted = _type_that_reads(files[0])
            raise ConfigError(
                f"{files[0]} is set, but dataset_type=synthetic would not read it. Set dataset_type={wanted}."
            )
        if self.global_batch_size and self.global_batch_size % self.gradient_accumulation_steps:
            raise ConfigError(
                f"global_batch_size={self.global_batch_size} must be a multiple of "
                f"gradient_accumulation_steps={self.gradient_accumulation_steps}."
            )
        if any(first > last for first, last in self.skip_steps or ()):
            raise ConfigError(
                f"skip_steps={self.skip_steps} has a range that runs backwards. Write [first, last]."
            )
        one_segment = not self.packing or self.max_segments_per_seq == 1
        if self.dataset_type == "c4_mlperf":
            one_segment = self.is_one_stream(self.tokenize_train_data)
            one_segment &= self.eval_interval <= 0 or self.is_one_stream(self.tokenize_eval_data)
        is_diffusion = self.training_objective == "block_diffusion"
        objectives = [
            key
            for key in ("use_dpo", "use_multimodal", "is_offline_distillation")
            if getattr(self, key)
        ]
        objectives += ["training_objective=block_diffusion"] * is_diffusion
        for contradiction, message in (
            (len(objectives) > 1, f"{' and '.join(objectives)} exclude each other. Turn one off."),
            (
                self.use_dpo and self.extra_columns,
                "extra_columns follow one text, but use_dpo has three. Remove them.",
            ),
            (
                is_diffusion and self.packing,
                "training_objective=block_diffusion does not pack. Set packing=false.",
            ),
            (
                is_diffusion and self.block_diffusion_mask_id < 0,
                "training_objective=block_diffusion needs block_diffusion_mask_id. Set it to the mask token's id.",
            ),
            (
                self.use_sft and self.use_dpo,
                "use_sft and use_dpo exclude each other. Turn one off.",
            ),
            (self.use_dpo and self.packing, "use_dpo=true does not pack. Set packing=false."),
            (
                self.end_of_data == "stop_first"
                and self.stop_criterion != "first_dataset_exhausted",
                f"end_of_data=stop_first needs stop_criterion=first_dataset_exhausted, not {self.stop_criterion}.",
            ),
            (
                self.stop_criterion == "cycle_forever" and self.num_epoch != 1,
                f"stop_criterion=cycle_forever does not stop at num_epoch={self.num_epoch}. Remove one of them.",
            ),
            (
                self.generate_padding_batch_eval and self.eval_interval > 0 >= self.eval_steps,
                "generate_padding_batch_eval=true would make evaluation endless. Set eval_steps.",
            ),
            (
                getattr(self, "sa_ignore_segment_ids", False) and not one_segment,
                "sa_ignore_segment_ids=true would let packed documents attend to each other. Set packing=false.",
            ),
        ):
            if contradiction:
                raise ConfigError(message)


def implied_keys(keys: Mapping[str, Json], set_keys: Collection[str]) -> Keys:
    """Returns the keys that the user has not set, and that the others leave only one value for."""
    implied: Keys = {}
    if "dataset_type" not in set_keys:
        # MaxText's scripts pass dataset_path whatever the data is, so it implies nothing.
        types = {
            _type_that_reads(key) for key in FILE_KEYS if keys.get(key) and key != "dataset_path"
        }
        if len(types) == 1:
            implied["dataset_type"] = types.pop()
    is_diffusion = keys.get("training_objective") == "block_diffusion"
    cannot_pack = keys.get("use_dpo") or keys.get("use_multimodal") or is_diffusion
    if cannot_pack and "packing" not in set_keys:
        implied["packing"] = False
    return implied


def _type_that_reads(key: str) -> str:
    return {"hf": "hf", "dataset": "tfds", "olmo": "olmo_grain"}.get(key.split("_")[0], "grain")


def data_keys(config: Config) -> list[str]:
    """The keys that are set and name data."""
    # MaxText's scripts pass dataset_path whatever the dataset_type, also where they ask for synthetic data.
    on_purpose = config.dataset_type == "synthetic" and "dataset_type" in config.model_fields_set
    return [
        key
        for key in FILE_KEYS
        if getattr(config, key) and not (on_purpose and key == "dataset_path")
    ]


def _explain(problem: Mapping[str, Json]) -> str:
    key = problem["loc"][0]
    if isinstance(error := problem.get("ctx", {}).get("error"), ConfigError):
        return str(error)
    value = "***" if key == "hf_access_token" else problem["input"]
    if (key, str(value)) in other_keys.REFUSED_VALUES:
        return f"{key}={value} is not supported. {other_keys.REFUSED_VALUES[key, value]}"
    if key == "skip_steps":
        return "skip_steps must be a list of [first, last] steps, such as [[3, 5]]."
    if key == "extra_columns":
        return "extra_columns must be a list of names, or a mapping from names to int32 or float32."
    if key == "data_worker_processes":
        return "data_worker_processes must be auto, or a whole number from 0 to 1,024."
    if problem["type"] == "string_type" and not isinstance(value, list | dict):
        return f"{key} has {value!r}, but it must be text. Put it in quotes."
    choices = re.findall(r"'(\w+)'", problem.get("ctx", {}).get("expected", ""))
    return f"{key}={value!r}: {problem['msg'].replace('Input', 'it', 1)}.{suggest(str(value), choices)}"
