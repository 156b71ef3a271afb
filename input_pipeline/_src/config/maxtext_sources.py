"""Reads the sources that MaxText's own keys name: `grain_train_files`, `hf_path` and the like."""

import os
import re

from ..base import ConfigError, redact
from .keys import Config, Data
from .source_spec import SourceSpec, strings_of, with_data
from .weights import parse_weight

_HF_BUILDERS = {
    "parquet": "parquet",
    "json": "jsonl",
    "csv": "csv",
    "text": "text",
    "arrow": "arrow",
}
"""The values of `hf_path` that name a format and no data set, with our name for that format."""

_ENDS_WITH_WEIGHT = re.compile(r",\s*[-+\d.eE]+$")


def maxtext_sources(config: Config, base: SourceSpec, train: bool) -> list[SourceSpec]:
    """Returns the sources of training or evaluation, for a config with no mixture."""
    files = getattr(config, base.key)
    if not files and base.split.startswith("train["):
        # Evaluation may take another slice of training's files.
        files = getattr(config, base.key.replace("eval", "train"))
    # With no files, MaxText takes Parquet from the Hub and TFRecord from TFDS.
    format_without_files = None if files else config.grain_file_type

    if config.dataset_type == "hf" and config.hf_path in _HF_BUILDERS:
        return [_builder_source(config, base, files)]
    if config.hf_path and (config.dataset_type == "hf" or format_without_files == "parquet"):
        return [_hub_source(config, base, files)]
    if config.dataset_path and (
        config.dataset_type == "tfds" or format_without_files == "tfrecord"
    ):
        key = "dataset_name" if train else "eval_dataset_name"
        spec = base._replace(key=key, dataset_type="tfds")
        return [with_data(spec, getattr(config, key), config)]
    if config.dataset_type != "grain" or not files:
        raise _no_data_error(config, base, train)
    if isinstance(files, str) and (";" in files or _ENDS_WITH_WEIGHT.search(files)):
        return _weighted_sources(base, files)
    return [with_data(base, files, config)]


def _builder_source(config: Config, base: SourceSpec, files: Data) -> SourceSpec:
    """Returns the source for a `hf_path` such as `json`, which reads files or a folder."""
    folder = config.hf_data_dir
    if not files and not folder:
        raise ConfigError(
            f"hf_path={config.hf_path} reads the files in {base.key}, which is empty. Set it."
        )
    if not files:
        return base._replace(key="hf_data_dir", format=None, paths=(folder,))
    paths = tuple(
        path if "://" in path else os.path.join(folder, path)
        for path in strings_of(files, base.key)
    )
    return base._replace(dataset_type="grain", format=_HF_BUILDERS[config.hf_path], paths=paths)


def _hub_source(config: Config, base: SourceSpec, files: Data) -> SourceSpec:
    """Returns the source for a data set on the Hub, which `files` may narrow."""
    return base._replace(
        key="hf_path",
        dataset_type="hf",
        format=None,
        paths=(config.hf_path,),
        hf_name=config.hf_name,
        hf_data_dir=config.hf_data_dir,
        hf_files=strings_of(files, base.key) if files else (),
    )


def _no_data_error(config: Config, base: SourceSpec, train: bool) -> ConfigError:
    """Returns the error for a config that names no data, with the keys that would."""
    key = {"grain": base.key, "tfds": "dataset_path", "hf": "hf_path"}[config.dataset_type]
    if train:
        others = "mixture"
    elif config.eval_interval > 0:
        others = "eval_sets or holdout, or set eval_interval=-1"
    else:
        others = "eval_sets or holdout"
    return ConfigError(
        f"dataset_type={config.dataset_type} has no data for {base.name}. Set {key} or {others}."
    )


def _weighted_sources(base: SourceSpec, text: str) -> list[SourceSpec]:
    """Parses `pattern,weight;pattern,weight`. Each source is seeded by its place in the list."""
    patterns = []
    weights = []
    for entry in text.split(";"):
        if not entry.strip():
            continue
        pattern, _, weight = entry.strip().rpartition(",")
        if not pattern:
            raise ConfigError(
                f"{base.key}={redact(text)!r} must be written as 'pattern,weight;pattern,weight'."
            )
        patterns.append(pattern.strip())
        weights.append(weight)
    return [
        base._replace(
            name=name,
            source_seed=str(index),
            paths=(patterns[index],),
            weight=parse_weight(weights[index], f"the weight of {name!r} in {base.key}", False),
        )
        for index, name in enumerate(_short_names(patterns))
    ]


def _short_names(patterns: list[str]) -> list[str]:
    """Names each path by the fewest trailing parts that tell all the paths apart.

    >>> _short_names(["gs://data/web/*.jsonl", "gs://data/code/*.jsonl"])
    ['web/*.jsonl', 'code/*.jsonl']
    """
    paths = [redact(pattern).rstrip("/").split("/") for pattern in patterns]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names
