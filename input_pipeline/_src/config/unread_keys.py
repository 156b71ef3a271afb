"""Refuses keys that choose data, where the rest of the config would read other data than they say."""

from collections.abc import Sequence

from ..base import ConfigError
from .fixed_types import MEGATRON, MLPERF, OLMO, fixed_type_of
from .keys import Config
from .source_spec import SourceSpec


def refuse_unread_keys(config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
    """Checks the keys of training or of evaluation against its sources."""
    _refuse_unread_files(config, sources, train)
    _refuse_unread_split(config, sources, train)
    _refuse_unread_subset(config, sources)
    fixed_type = fixed_type_of(config)
    if config.mmap_npy_split and fixed_type != MEGATRON:
        raise ConfigError(
            "mmap_npy_split holds data out only with grain_file_type=mmap_npy, so all of it would train. "
            "Set holdout in its place."
        )
    if train and fixed_type == MLPERF and len(config.train_data_columns) > 1:
        raise ConfigError(
            f"c4_mlperf reads one column, but train_data_columns={config.train_data_columns}. Name one."
        )


def _refuse_unread_files(config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
    side = "train" if train else "eval"
    prefix = "hf" if config.dataset_type == "hf" else "grain"
    readers = {f"grain_{side}_files": "grain", f"hf_{side}_files": "hf", "olmo_index_path": OLMO}
    read = {source.key for source in sources}
    # In MaxText too, a mixture's file takes the place of grain_train_files.
    if any(source.hf_files for source in sources) or (
        train and config.grain_train_mixture_config_path
    ):
        read.add(f"{prefix}_{side}_files")
    for key, reader in readers.items():
        if getattr(config, key) and key not in read:
            raise ConfigError(
                f"{key} is set, but dataset_type={config.dataset_type} would read {sources[0].key} in its place. "
                f"Set dataset_type={reader}, or {key}=''."
            )


def _refuse_unread_split(config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
    """Plain files have no splits. A split's name is harmless if their paths choose it already."""
    # A base config may carry the split together with the data set that this run replaces.
    if config.dataset_path or config.hf_path:
        return
    whole = ("", "train") if train else ("", "train", "validation")
    for source in sources:
        if source.kind != "files" or source.split in whole or source.is_held_out:
            continue
        if not all(source.split in path for path in source.paths):
            key = "train_split" if train else "eval_split"
            raise ConfigError(
                f"{key} or a group's split is {source.split!r}, but plain files have no splits, so all of "
                f"{source.key} would be read. Remove the split, and name only the files that you want."
            )


def _refuse_unread_subset(config: Config, sources: Sequence[SourceSpec]) -> None:
    """hf_name and hf_data_dir narrow hf_path, and not the sources of a mixture."""
    if config.hf_path:
        return
    for source in sources:
        for key in ("hf_name", "hf_data_dir"):
            if (
                source.kind == "hf"
                and getattr(config, key)
                and not (source.hf_name or source.hf_data_dir)
            ):
                raise ConfigError(
                    f"{key} is for hf_path, so it would not narrow {source.key}. Move it into that source."
                )
