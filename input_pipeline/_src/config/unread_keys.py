"""Refuses keys that choose data, where the rest of the config would read other data."""

from collections.abc import Sequence

from ..base import ConfigError
from .keys import Config
from .preset import all_presets
from .source_spec import SourceSpec


def refuse_unread_keys(config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
    """Checks the keys of training or of evaluation against its sources."""
    _refuse_unread_files(config, sources, train)
    _refuse_unread_split(config, sources, train)
    _refuse_unread_subset(config, sources)
    for preset in all_presets():
        preset.check_keys(config, sources, train)


def _refuse_unread_files(config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
    """Refuses `grain_train_files` and the like if no source reads them."""
    ending = "train_files" if train else "eval_files"
    read_keys = {source.key for source in sources}
    narrows_the_hub = any(source.hf_files for source in sources)
    # In MaxText too, a mixture's file takes the place of grain_train_files.
    is_replaced = train and config.grain_train_mixture_config_path
    if narrows_the_hub or is_replaced:
        prefix = "hf" if config.dataset_type == "hf" else "grain"
        read_keys.add(f"{prefix}_{ending}")
    for dataset_type in ("grain", "hf"):
        key = f"{dataset_type}_{ending}"
        if getattr(config, key) and key not in read_keys:
            raise ConfigError(
                f"{key} is set, but dataset_type={config.dataset_type} would read "
                f"{sources[0].key} in its place. Set dataset_type={dataset_type}, or {key}=''."
            )


def _refuse_unread_split(config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
    """Refuses the name of a split for plain files, unless their paths choose it already."""
    # A base config may carry the split together with the data set that this run replaces.
    if config.dataset_path or config.hf_path:
        return
    key = "train_split" if train else "eval_split"
    harmless = {"", "train", Config.model_fields[key].default}
    for source in sources:
        if source.kind != "files" or source.split in harmless or source.is_held_out:
            continue
        if not all(source.split in path for path in source.paths):
            raise ConfigError(
                f"{key} or a group's split is {source.split!r}, but plain files have no splits, so "
                f"all of {source.key} would be read. Remove the split, and name only the files "
                "that you want."
            )


def _refuse_unread_subset(config: Config, sources: Sequence[SourceSpec]) -> None:
    """Refuses `hf_name` and `hf_data_dir` beside a mixture, since they narrow only `hf_path`."""
    if config.hf_path:
        return
    for source in sources:
        if source.kind != "hf" or source.hf_name or source.hf_data_dir:
            continue
        for key in ("hf_name", "hf_data_dir"):
            if getattr(config, key):
                raise ConfigError(
                    f"{key} is for hf_path, so it would not narrow {source.key}. "
                    "Move it into that source."
                )
