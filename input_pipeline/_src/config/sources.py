"""Turns all the keys that can name data into one list of sources.

Data is named by a preset, by `mixture` or `eval_sets` (mixture.py), or by MaxText's own keys
(maxtext_sources.py). Evaluation may instead take what `holdout` keeps from training.
"""

import typing
from collections.abc import Sequence
from fractions import Fraction

from ..base import ConfigError, Json
from .keys import Config, FileType, Keys
from .long_records import long_records_of
from .maxtext_sources import maxtext_sources
from .mixture import mixture_of
from .preset import chosen_preset
from .selection import parse_exclusions, parse_filters, parse_slice
from .source_spec import SourceSpec, dotted_names_in, transforms_of
from .weights import ONE

_MIXTURE_FILE = "grain_train_mixture_config_path"
_EVALUATION_DATA_KEYS = (
    "eval_sets",
    "grain_eval_files",
    "hf_eval_files",
    "eval_split",
    "eval_dataset_name",
)


def sides_of(config: Config) -> tuple[bool, ...]:
    """Returns the values of `train` that a run has: training, then evaluation if there is any."""
    if config.eval_interval > 0:
        return (True, False)
    return (True,)


def sources_of(config: Config, train: bool) -> list[SourceSpec]:
    """Returns the sources of training or evaluation. All have a weight, or all have repetitions."""
    if not train:
        held_out = _held_out_sources(config)
        if held_out:
            return held_out
    return _named_sources(config, _base_source(config, train), train)


def _base_source(config: Config, train: bool) -> SourceSpec:
    """Returns what a source is like unless it says otherwise."""
    name = "train" if train else "eval"
    prefix = "hf" if config.dataset_type == "hf" else "grain"
    base = SourceSpec(
        name=name,
        source_seed=name,
        preset=chosen_preset(config).from_config(config),
        key=f"{prefix}_{name}_files",
        columns_key=f"{name}_data_columns",
        tokenize_key=f"tokenize_{name}_data",
        columns=tuple(_own_or_trainings(config, f"{name}_data_columns")),
        tokenize=_own_or_trainings(config, f"tokenize_{name}_data"),
        dataset_type=config.dataset_type,
        split=_split_of(config, train),
        format=_format_of(config),
        transforms=transforms_of(getattr(config, f"{name}_transforms"), f"{name}_transforms"),
        transform_names=dotted_names_in(getattr(config, f"{name}_transforms")),
        filters=parse_filters(getattr(config, f"{name}_filters"), f"{name}_filters"),
        filters_key=f"{name}_filters",
        long_records=long_records_of(config),
    )
    if config.data_shuffle == "stream":
        base = base._replace(data_shuffle="stream")
    if config.use_multimodal:
        base = base._replace(image_columns=tuple(_own_or_trainings(config, f"{name}_image_column")))
    if train:
        exclusions = parse_exclusions(config.train_exclude, "train_exclude")
        base = base._replace(exclusions=exclusions, holdout=config.holdout)
    return base


def _own_or_trainings(config: Config, key: str) -> Json:
    """Returns a key's value. One of evaluation that is not set has that of training."""
    if key in config.model_fields_set or not chosen_preset(config).evaluation_inherits:
        return getattr(config, key)
    return getattr(config, key.replace("eval", "train"))


def _split_of(config: Config, train: bool) -> str:
    if train:
        return config.train_split
    if _reads_the_hub(config) and config.hf_eval_split:
        return config.hf_eval_split
    return config.eval_split


def _format_of(config: Config) -> str | None:
    """Returns the format that `grain_file_type` names, or None to go by the files' names."""
    # MaxText's configs always carry the default, so that cannot overrule the names.
    is_chosen = config.differs_from_default("grain_file_type")
    if is_chosen and config.grain_file_type in typing.get_args(FileType):
        return config.grain_file_type
    return None


def _reads_the_hub(config: Config) -> bool:
    """Tells whether evaluation reads `hf_path`, as MaxText also does for Parquet with no files."""
    if config.dataset_type == "hf":
        return True
    is_parquet = config.grain_file_type == "parquet"
    return is_parquet and bool(config.hf_path) and not config.grain_eval_files


def _refuse_unread_hub_split(config: Config, sources: list[SourceSpec]) -> None:
    """Refuses `hf_eval_split` if an entry of `eval_sets` on the Hub would read `eval_split`."""
    if _reads_the_hub(config) or config.hf_eval_split in ("", config.eval_split):
        return
    for source in sources:
        if source.dataset_type == "hf" and source.split == config.eval_split:
            raise ConfigError(
                f"hf_eval_split={config.hf_eval_split!r} holds only with dataset_type=hf, so "
                f"{source.key} would read {source.split!r}. Set eval_split in its place."
            )


def _named_sources(config: Config, base: SourceSpec, train: bool) -> list[SourceSpec]:
    """Returns the sources that the keys of training or of evaluation name, checked."""
    if base.preset.has_own_rows:
        source = base.preset.name_source(config, base, train)
        return [_with_slice(source, config)._replace(weight=ONE)]

    mixture_key = _mixture_key(config, base, train)
    if mixture_key:
        sources = mixture_of(getattr(config, mixture_key), mixture_key, base, config)
    else:
        sources = maxtext_sources(config, base, train)
    if not train:
        _refuse_unread_hub_split(config, sources)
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
        _check_repetitions(sources, config, train)
        return [_with_repetitions(source) for source in sources]
    sources = [source._replace(weight=source.weight or ONE) for source in sources]
    _check_weights(sources, mixture_key or base.key, train)
    return sources


def _mixture_key(config: Config, base: SourceSpec, train: bool) -> str | None:
    """Returns the key that holds a mixture, if one does. No other key may name data beside it."""
    candidates = ["mixture", _MIXTURE_FILE] if train else ["eval_sets"]
    named = [key for key in candidates if getattr(config, key)]
    if not named:
        return None
    # As in MaxText, a mixture's file takes the place of grain_train_files.
    if named[0] != _MIXTURE_FILE and getattr(config, base.key):
        named.append(base.key)
    if len(named) > 1:
        raise ConfigError(f"{named[0]} and {named[1]} both name the data. Remove one.")
    return named[0]


def _with_slice(source: SourceSpec, config: Config) -> SourceSpec:
    """Moves the slice of a split such as `train[:90%]` into its own field. TFDS keeps its own."""
    if source.kind == "tfds":
        return source
    split = parse_slice(source.split, source.key)
    if split.shares and config.new_files != "error":
        raise ConfigError(
            f"new_files={config.new_files} would move the slice {source.split!r} of {source.key} "
            "over other records. Use holdout, which new files do not move."
        )
    return source._replace(
        split=split.name,
        slice=split.shares,
        slices_by_records=bool(split.shares) and _is_counted_for_training(source, config),
    )


def _is_counted_for_training(source: SourceSpec, config: Config) -> bool:
    """Tells whether training counts such a source's records. Evaluation must then cut it alike."""
    shuffle = source.data_shuffle or config.data_shuffle
    if config.enable_data_shuffling and shuffle == "global":
        return True
    return source.has_fraction and source.may_count_rows_by_records and not config.packing


def _check_weights(sources: Sequence[SourceSpec], key: str, train: bool) -> None:
    """Refuses weights that are all 0 at some step, or that move in evaluation."""
    weights = [source.weight for source in sources if source.weight]
    steps = {step for weight in weights for step in weight.turns or (0,)}
    for step in sorted(steps):
        values = [weight.at(step) for weight in weights]  # This checks each that is a function.
        if not any(values):
            raise ConfigError(f"Every weight of {key} is 0 at step {step}. Make one positive.")
    if not train and not all(weight.constant and weight.at(0) for weight in weights):
        raise ConfigError(
            "Evaluation sees each set whole, so its weights must be constant and above 0."
        )


def _check_repetitions(sources: Sequence[SourceSpec], config: Config, train: bool) -> None:
    """Refuses what cannot go with repetitions, which decide by themselves when data ends."""
    if not train:
        raise ConfigError(
            "eval_sets has repetitions, but evaluation sees each set once. Remove them."
        )
    for key in ("stop_criterion", "end_of_data", "num_epoch"):
        if config.differs_from_default(key):
            raise ConfigError(
                f"{key}={getattr(config, key)} is for weights, but repetitions end this mixture. "
                "Remove it."
            )
    if any(source.weight for source in sources):
        raise ConfigError(
            "mixture has both weights and repetitions. Use one or the other for all its sources."
        )
    if all(source.repetitions == 0 for source in sources):
        raise ConfigError("Every source of mixture has repetitions=0. Make one positive.")


def _with_repetitions(source: SourceSpec) -> SourceSpec:
    """Gives one repetition to a source that names none."""
    if source.repetitions is None:
        return source._replace(repetitions=Fraction(1))
    return source


def _held_out_sources(config: Config) -> list[SourceSpec]:
    """Returns the parts that training leaves alone, unless other data is named for evaluation."""
    may_hold_out = config.holdout or config.mixture
    if not may_hold_out or _names_evaluation_data(config):
        return []
    evaluation = _base_source(config, train=False)
    base = _base_source(config, train=True)
    if _differs_from_training(config, "eval_filters"):
        # They replace train_filters, but not a source's own.
        base = base._replace(filters=evaluation.filters, filters_key=evaluation.filters_key)

    changes: Keys = {"is_held_out": True, "exclusions": (), "repetitions": None, "weight": ONE}
    if _differs_from_training(config, "eval_data_columns"):
        changes |= {"columns": evaluation.columns, "columns_key": evaluation.columns_key}
    if _differs_from_training(config, "tokenize_eval_data"):
        changes |= {"tokenize": evaluation.tokenize, "tokenize_key": evaluation.tokenize_key}
    if _differs_from_training(config, "eval_transforms"):
        changes["transforms"] = evaluation.transforms
        changes["transform_names"] = evaluation.transform_names
    trained = _named_sources(config, base, train=True)
    return [source._replace(**changes) for source in trained if source.holdout]


def _names_evaluation_data(config: Config) -> bool:
    if _reads_the_hub(config) and config.hf_eval_split:
        return True
    return any(config.differs_from_default(key) for key in _EVALUATION_DATA_KEYS)


def _differs_from_training(config: Config, key: str) -> bool:
    """Tells whether a key of evaluation is set to something else than that of training.

    One that only repeats training's must not overrule what a source says for itself.
    """
    value = getattr(config, key)
    is_empty = value in ([], None)  # as base.yml lists the filters and transforms
    if key not in config.model_fields_set or is_empty:
        return False
    return value != getattr(config, key.replace("eval", "train"))
