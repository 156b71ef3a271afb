"""Finds the keys that are set but that the rest of the config leaves without effect.

They get a warning and not an error, since a base config often carries keys for data that a run replaces.
Those that would change which data is read are refused in unread_keys.py.
"""

from collections.abc import Collection, Sequence

from ..base import log
from .fixed_types import MLPERF, OLMO, fixed_type_of
from .keys import Config
from .settings import TokenFileSettings
from .source_spec import SourceSpec


def warn_of_idle_keys(
    config: Config, sources: Sequence[SourceSpec], token_formats: Collection[str]
) -> None:
    """`sources` are those of training and evaluation. `token_formats` are the kinds of token files among them."""
    named, kinds = {source.key for source in sources}, {source.kind for source in sources}
    builder = config.dataset_type == "hf" and bool(
        named & {"hf_train_files", "hf_eval_files", "hf_data_dir"}
    )
    if any(source.hf_files for source in sources):
        named |= {
            f"{'hf' if config.dataset_type == 'hf' else 'grain'}_{side}_files"
            for side in ("train", "eval")
        }
    files = ("grain_train_files", "grain_eval_files", "hf_train_files", "hf_eval_files")
    unread = f"no source reads it, with dataset_type={config.dataset_type}"
    has_chats = config.use_sft or any(source.task for source in sources)
    orders, fixed_type = (
        [source.megatron for source in sources if source.megatron],
        fixed_type_of(config),
    )
    rules = [  # some keys, whether they are used, and why they would not be
        *(
            ((key,), key in named or ("eval" in key and config.eval_interval <= 0), unread)
            for key in (*files, "dataset_name")
        ),
        (
            ("eval_sets", "eval_filters", *files[1::2]),
            config.eval_interval > 0,
            "evaluation needs an eval_interval above 0",
        ),
        (("dataset_path",), "tfds" in kinds, unread),
        (("hf_path", "hf_data_dir"), "hf_path" in named or builder, unread),
        (
            ("hf_name",),
            any(s.hf_name and not s.hf_files and not s.hf_data_dir for s in sources),
            unread,
        ),
        (
            ("train_split", "eval_split", "hf_eval_split"),
            bool(kinds & {"tfds", "hf"}) or any(source.slice for source in sources),
            "plain files have slices, but no splits",
        ),
        (("new_files",), bool(kinds & {"files", "hf"}), "no source is a set of files"),
        (
            TokenFileSettings._fields[:-1],
            bool(set(token_formats) - {"olmo"}),
            "no source is a token file",
        ),
        (("mmap_npy_split", "blend_index_dir"), bool(orders), "grain_file_type is not mmap_npy"),
        (
            ("blend_index_dir",),
            not orders or any(each.parts[1:] for each in orders),
            "there is only one source",
        ),
        (("enable_data_shuffling",), not orders, "Megatron's order is always shuffled"),
        (("num_epoch",), not orders or config.steps <= 0, "Megatron's order is made for `steps`"),
        (("olmo_path_remap_from", "olmo_apply_ngram_filter"), fixed_type == OLMO, unread),
        (
            ("use_stream_chunking",),
            fixed_type == MLPERF or not config.use_stream_chunking,
            "dataset_type is not c4_mlperf",
        ),
        (
            ("grain_packing_type", "use_truncation", "long_records", "mask_document_boundaries"),
            not fixed_type,
            f"{fixed_type} has its own rows",
        ),
        (("packing",), not orders, "Megatron's samples are always whole rows"),
        (("token_dtype",), "npy" in token_formats, "no source has the format npy"),
        (
            ("chat_template", "chat_template_path", "chat_template_kwargs"),
            (has_chats or config.use_dpo) and not config.use_multimodal,
            "use_multimodal uses no template" if config.use_multimodal else "use_sft=false",
        ),
        (("chat_ignore",), has_chats or config.use_dpo, "use_sft=false and use_dpo=false"),
        (("sft_train_on_completion_only",), has_chats, "use_sft=false"),
        (("formatting_func_path",), has_chats or config.use_dpo, "use_sft=false and use_dpo=false"),
        (
            ("formatting_func_path",),
            not has_chats or any(each.tokenize for each in sources),
            "the chats are ids already",
        ),
        (
            ("train_image_column", "eval_image_column"),
            config.use_multimodal,
            "use_multimodal=false",
        ),
        (
            (
                "block_diffusion_mask_id",
                "block_diffusion_min_noise",
                "block_diffusion_canvas_policy",
            ),
            config.training_objective == "block_diffusion",
            "training_objective=causal_lm",
        ),
        (("chat_template_path",), not config.chat_template, "chat_template overrules it"),
        (
            ("formatting_func_kwargs",),
            bool(config.formatting_func_path),
            "formatting_func_path is empty",
        ),
        (("dpo",), config.use_dpo or not config.dpo.get("max_prompt_length"), "use_dpo=false"),
        (("grain_packing_type", "max_segments_per_seq"), config.packing, "packing=false"),
        (("data_shuffle",), config.enable_data_shuffling, "enable_data_shuffling=false"),
        (
            ("mixture_interpolation",),
            any(source.weight and not source.weight.constant for source in sources),
            "no weight moves",
        ),
        (
            (
                "per_device_batch_size_start",
                "per_device_batch_size_increment",
                "global_rampup_samples",
            ),
            config.enable_rampup_batch_size,
            "enable_rampup_batch_size=false",
        ),
    ]
    for keys, used, reason in rules:
        for key in () if used else keys:
            value = getattr(config, key)
            if hasattr(value, "to_iter_dataset") or value not in (
                Config.model_fields[key].default,
                None,
            ):
                log.warning("%s is set, but has no effect: %s.", key, reason)
