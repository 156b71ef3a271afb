"""Turns all the keys that can name data into one list of sources."""

import os
import re
from fractions import Fraction

from ..base import ConfigError, Json, redact
from .fixed_types import MEGATRON, MLPERF, fixed_source, fixed_type_of
from .keys import Config, Keys
from .long_records import long_records_of
from .mixture import mixture_of
from .selection import parse_exclusions, parse_filters, parse_slice
from .source_spec import SourceSpec, strings_of, transforms_of, with_data
from .weights import parse_weight

_HF_BUILDERS = {
    "parquet": "parquet",
    "json": "jsonl",
    "csv": "csv",
    "text": "text",
    "arrow": "arrow",
}


def sides_of(config: Config) -> tuple[bool, ...]:
    """The values of `train` that a run has: training, then evaluation if there is any."""
    return (True, False) if config.eval_interval > 0 else (True,)


def sources_of(config: Config, train: bool) -> list[SourceSpec]:
    """The sources of training or evaluation. Either all have a weight or all have repetitions."""
    held_out = [] if train else _held_out(config)
    return held_out or _named_sources(config, _base(config, train), train)


def _named_sources(config: Config, base: SourceSpec, train: bool) -> list[SourceSpec]:
    if fixed_type_of(config):
        return [
            _with_slice(fixed_source(config, base, train), config)._replace(
                weight=parse_weight(1, "", False)
            )
        ]
    mixture_keys = ("mixture", "grain_train_mixture_config_path") if train else ("eval_sets",)
    named = [key for key in mixture_keys if getattr(config, key)]
    if len(named) > 1 or (
        named and named[0] != "grain_train_mixture_config_path" and getattr(config, base.key)
    ):
        raise ConfigError(
            f"{named[0]} and {named[1] if named[1:] else base.key} both name the data. Remove one."
        )
    sources = (
        mixture_of(getattr(config, named[0]), named[0], base, config)
        if named
        else _unnamed(config, base, train)
    )
    if len({source.name for source in sources}) < len(sources):
        raise ConfigError(
            f"{sources[0].key} gives two sources the same name or files. Remove or rename one."
        )
    sources = [_with_slice(source, config) for source in sources]
    if not train and any(source.holdout for source in sources):
        raise ConfigError(
            "eval_sets has a holdout, which is for the sources of training. Remove it."
        )
    if any(source.repetitions is not None for source in sources):
        return _check_repetitions(sources, config, train)
    sources = [each._replace(weight=each.weight or parse_weight(1, "", False)) for each in sources]
    weights = [source.weight for source in sources if source.weight]
    for step in sorted({step for weight in weights for step in weight.turns or (0,)}):
        if not any([weight.at(step) for weight in weights]):  # noqa: C419  (every weight gets checked)
            raise ConfigError(
                f"Every weight of {(named or [base.key])[0]} is 0 at step {step}. Make one positive."
            )
    if not train and not all(weight.constant and weight.at(0) for weight in weights):
        raise ConfigError(
            "Evaluation sees each set whole, so its weights must be constant and above 0."
        )
    return sources


def _with_slice(source: SourceSpec, config: Config) -> SourceSpec:
    if source.kind == "tfds":
        return source
    split, part = parse_slice(source.split, source.key)
    if part and source.megatron:
        raise ConfigError(
            f"The slice {source.split!r} would change Megatron's order. Use mmap_npy_split."
        )
    if part and config.new_files != "error":
        raise ConfigError(
            f"new_files={config.new_files} would move the slice {source.split!r} of {source.key} over other records. "
            "Use holdout, which new files do not move."
        )
    return source._replace(split=split, slice=part)


def _held_out(config: Config) -> list[SourceSpec]:
    """The parts that training leaves alone, unless other data is named for evaluation."""
    naming: tuple[str, ...] = (
        "eval_sets",
        "grain_eval_files",
        "hf_eval_files",
        "eval_split",
        "eval_dataset_name",
    )
    naming += ("hf_eval_split",) * _reads_the_hub(config)
    if any(_is_set(config, key) for key in naming) or not (config.holdout or config.mixture):
        return []
    evaluation = _base(config, train=False)
    base = _base(config, train=True)
    if _differs_from_training(
        config, "eval_filters"
    ):  # They replace train_filters, but not a source's own.
        base = base._replace(filters=evaluation.filters, filters_key=evaluation.filters_key)
    changes: Keys = {
        "is_held_out": True,
        "exclusions": (),
        "repetitions": None,
        "weight": parse_weight(1, "", False),
    }
    if _differs_from_training(config, "eval_data_columns"):
        changes |= {"columns": evaluation.columns, "columns_key": evaluation.columns_key}
    if _differs_from_training(config, "tokenize_eval_data"):
        changes |= {"tokenize": evaluation.tokenize, "tokenize_key": evaluation.tokenize_key}
    if _differs_from_training(config, "eval_transforms"):
        changes["transforms"] = evaluation.transforms
    if fixed_type_of(config) == MLPERF:
        changes["is_one_stream"] = config.is_one_stream(
            changes.get("tokenize", config.tokenize_train_data)
        )
    return [
        source._replace(**changes)
        for source in _named_sources(config, base, train=True)
        if source.holdout
    ]


def _differs_from_training(config: Config, key: str) -> bool:
    """A key that only repeats training's must not overrule what a source says for itself."""
    is_empty = getattr(config, key) in ([], None)  # as base.yml lists the filters and transforms
    return (
        key in config.model_fields_set
        and not is_empty
        and getattr(config, key) != getattr(config, key.replace("eval", "train"))
    )


def _own_or_trainings(config: Config, key: str) -> Json:
    """Returns a key's value. One of evaluation that is not set has that of training."""
    # MLPerf's usual sets hold ids for training and text for evaluation.
    if key in config.model_fields_set or fixed_type_of(config) == MLPERF:
        return getattr(config, key)
    return getattr(config, key.replace("eval", "train"))


def _reads_the_hub(config: Config) -> bool:
    is_parquet = (
        config.grain_file_type == "parquet" and bool(config.hf_path) and not config.grain_eval_files
    )
    return config.dataset_type == "hf" or is_parquet


def _is_set(config: Config, key: str) -> bool:
    value = getattr(config, key)
    return hasattr(value, "to_iter_dataset") or value not in (
        Config.model_fields[key].default,
        None,
    )


def _check_repetitions(sources: list[SourceSpec], config: Config, train: bool) -> list[SourceSpec]:
    if not train:
        raise ConfigError(
            "eval_sets has repetitions, but evaluation sees each set once. Remove them."
        )
    for key in ("stop_criterion", "end_of_data", "num_epoch"):
        if getattr(config, key) != Config.model_fields[key].default:
            raise ConfigError(
                f"{key}={getattr(config, key)} is for weights, but repetitions end this mixture. Remove it."
            )
    if any(source.weight for source in sources):
        raise ConfigError(
            "mixture has both weights and repetitions. Use one or the other for all its sources."
        )
    if all(source.repetitions == 0 for source in sources):
        raise ConfigError("Every source of mixture has repetitions=0. Make one positive.")
    return [
        each._replace(repetitions=Fraction(1)) if each.repetitions is None else each
        for each in sources
    ]


def _base(config: Config, train: bool) -> SourceSpec:
    """What a source is like unless it says otherwise."""
    side = "train" if train else "eval"
    hf = config.dataset_type == "hf"
    eval_split = (_reads_the_hub(config) and config.hf_eval_split) or config.eval_split
    return SourceSpec(
        name=side,
        source_seed=side,
        key=f"{'hf' if hf else 'grain'}_{side}_files",
        columns_key=f"{side}_data_columns",
        tokenize_key=f"tokenize_{side}_data",
        columns=tuple(_own_or_trainings(config, f"{side}_data_columns")),
        tokenize=_own_or_trainings(config, f"tokenize_{side}_data"),
        dataset_type=config.dataset_type,
        split=config.train_split if train else eval_split,
        # MaxText's configs always carry the default, so it cannot overrule the files' names.
        format=None
        if config.grain_file_type in ("arrayrecord", MEGATRON)
        else config.grain_file_type,
        transforms=transforms_of(getattr(config, f"{side}_transforms"), f"{side}_transforms"),
        filters=parse_filters(getattr(config, f"{side}_filters"), f"{side}_filters"),
        filters_key=f"{side}_filters",
        exclusions=parse_exclusions(config.train_exclude, "train_exclude") if train else (),
        long_records=long_records_of(config),
        holdout=config.holdout if train else 0,
        image_columns=tuple(_own_or_trainings(config, f"{side}_image_column"))
        if config.use_multimodal
        else (),
    )


def _unnamed(config: Config, base: SourceSpec, train: bool) -> list[SourceSpec]:
    """The sources that MaxText's own keys give."""
    files = getattr(config, base.key)
    if not files and base.split.startswith(
        "train["
    ):  # Evaluation may take another slice of training's files.
        files = getattr(config, base.key.replace("eval", "train"))
    if config.dataset_type == "hf" and config.hf_path in _HF_BUILDERS:
        if not files:
            if not config.hf_data_dir:
                raise ConfigError(
                    f"hf_path={config.hf_path} reads the files in {base.key}, which is empty. Set it."
                )
            return [base._replace(key="hf_data_dir", format=None, paths=(config.hf_data_dir,))]
        paths = tuple(
            path if "://" in path else os.path.join(config.hf_data_dir, path)
            for path in strings_of(files, base.key)
        )
        return [
            base._replace(dataset_type="grain", format=_HF_BUILDERS[config.hf_path], paths=paths)
        ]
    if config.hf_path and (
        config.dataset_type == "hf" or (not files and config.grain_file_type == "parquet")
    ):
        hub = base._replace(key="hf_path", dataset_type="hf", format=None, paths=(config.hf_path,))
        chosen = strings_of(files, base.key) if files else ()
        return [
            hub._replace(hf_name=config.hf_name, hf_data_dir=config.hf_data_dir, hf_files=chosen)
        ]
    if config.dataset_path and (
        config.dataset_type == "tfds" or (not files and config.grain_file_type == "tfrecord")
    ):
        key = "dataset_name" if train else "eval_dataset_name"
        return [
            with_data(base._replace(key=key, dataset_type="tfds"), getattr(config, key), config)
        ]
    if config.dataset_type != "grain" or not files:
        key = {"grain": base.key, "tfds": "dataset_path", "hf": "hf_path"}[config.dataset_type]
        other = (
            "mixture"
            if train
            else "eval_sets or holdout" + ", or set eval_interval=-1" * (config.eval_interval > 0)
        )
        raise ConfigError(
            f"dataset_type={config.dataset_type} has no data for {base.name}. Set {key} or {other}."
        )
    if not isinstance(files, str) or not (";" in files or re.search(r",\s*[-+\d.eE]+$", files)):
        return [with_data(base, files, config)]
    parts = [part.strip().rpartition(",") for part in files.split(";") if part.strip()]
    if not all(pattern for pattern, _, _ in parts):
        raise ConfigError(
            f"{base.key}={redact(files)!r} must be written as 'pattern,weight;pattern,weight'."
        )
    sources = []
    for i, name in enumerate(_short_names([pattern for pattern, _, _ in parts])):
        pattern, _, text = parts[i]
        weight = parse_weight(text, f"the weight of {name!r} in {base.key}", False)
        sources.append(
            base._replace(name=name, source_seed=str(i), paths=(pattern.strip(),), weight=weight)
        )
    return sources


def _short_names(patterns: list[str]) -> list[str]:
    """The fewest trailing parts of each path that tell the paths apart."""
    paths = [redact(pattern).strip().rstrip("/").split("/") for pattern in patterns]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names
