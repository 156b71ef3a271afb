"""Turns all the keys that can name data into one list of sources."""

import dataclasses
import os
import pkgutil
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from input_pipeline.config import documents
from input_pipeline.config.keys import Config, FileType
from input_pipeline.config.weights import Weight, amount, nest, parse_weight
from input_pipeline.errors import ConfigError, log, redact, suggest

_HF_BUILDERS = {"parquet": "parquet", "json": "jsonl", "csv": "csv", "text": "text", "arrow": "arrow"}
_DEEPEST_MIXTURE = 20
_LARGEST_GROUP = 10_000  # sources in a nested mixture, where files that name each other could multiply them
_NOT_READ = {  # the keys of a source that each kind of data has no use for
    "files": ("split", "hf_name", "hf_data_dir"),
    "a grain.MapDataset": ("split", "hf_name", "hf_data_dir", "format"),
    "tfds": ("hf_name", "hf_data_dir", "format"),
    "hf": (),
}
_CHOICES = {"format": typing.get_args(FileType), "dataset_type": ("grain", "tfds", "hf"), "tokenize": (True, False)}
_ENTRY_KEYS = (
    *_CHOICES,
    *("path", "weight", "repetitions", "mixture", "columns", "split", "transforms", "hf_name", "hf_data_dir"),
)


@dataclass(frozen=True)
class SourceSpec:
    name: str
    key: str  # the key that names its data, for messages
    columns_key: str
    tokenize_key: str
    columns: tuple[str, ...]
    tokenize: bool
    dataset_type: str
    split: str
    paths: tuple[str, ...] = ()
    dataset: Any = None  # a grain.MapDataset, or a function that makes one
    format: str | None = None  # None: by the files' names
    hf_name: str = ""
    hf_data_dir: str = ""
    hf_files: tuple[str, ...] = ()
    transforms: tuple[Any, ...] = ()
    weight: Weight | None = None
    repetitions: Fraction | None = None
    salt: str = ""  # seeds its order. It must not depend on where the files are.

    @property
    def kind(self) -> str:
        if self.dataset is not None:
            return "a grain.MapDataset"
        return "files" if self.dataset_type == "grain" else self.dataset_type


def load_object(value: Any, key: str) -> Any:
    """`value`, or what it stands for if it is a dotted name."""
    try:
        return pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{key}: cannot import {value!r} ({error}). Write package.module.name.") from None


def mixture_unit(config: Config, train: bool, token_streams: bool) -> str:
    """MaxText's keys weigh what MaxText mixes: documents, or whole rows if all the sources are `token_streams`."""
    named = config.mixture if train else config.eval_sets
    return config.mixture_unit or ("rows" if named or token_streams else "documents")


def sources_of(config: Config, train: bool) -> list[SourceSpec]:
    """The sources of training or evaluation. Either all have a weight or all have repetitions."""
    base = _base(config, train)
    named = [
        key
        for key in (("mixture", "grain_train_mixture_config_path") if train else ("eval_sets",))
        if getattr(config, key)
    ]
    if len(named) > 1 or (named and named[0] != "grain_train_mixture_config_path" and getattr(config, base.key)):
        raise ConfigError(f"{named[0]} and {named[1] if named[1:] else base.key} both name the data. Remove one.")
    sources = _mixture(getattr(config, named[0]), named[0], base, config) if named else _unnamed(config, base, train)
    if len({source.name for source in sources}) < len(sources):
        raise ConfigError(f"{sources[0].key} gives two sources the same name or files. Remove or rename one.")
    sliced = {source.split for source in sources if re.search(r"[\[%]", source.split)}
    for split in sliced - {source.split for source in sources if source.kind == "tfds"}:
        raise ConfigError(
            f"The split {split!r} of {next(source.key for source in sources if source.split == split)} is a slice, "
            "which only dataset_type=tfds reads. Name a whole split, or only the files that you want."
        )
    if any(source.repetitions is not None for source in sources):
        return _check_repetitions(sources, config, train)
    sources = [dataclasses.replace(each, weight=each.weight or parse_weight(1, "", False)) for each in sources]
    weights = [source.weight for source in sources if source.weight]
    for step in sorted({step for weight in weights for step in weight.turns or (0,)}):
        if not any([weight.at(step) for weight in weights]):  # noqa: C419  (every weight gets checked)
            raise ConfigError(f"Every weight of {(named or [base.key])[0]} is 0 at step {step}. Make one positive.")
    if not train and not all(weight.constant and weight.at(0) for weight in weights):
        raise ConfigError("Evaluation sees each set whole, so its weights must be constant and above 0.")
    return sources


def _check_repetitions(sources: list[SourceSpec], config: Config, train: bool) -> list[SourceSpec]:
    if not train:
        raise ConfigError("eval_sets has repetitions, but evaluation sees each set once. Remove them.")
    for key in ("stop_criterion", "end_of_data", "num_epoch"):
        if getattr(config, key) != Config.model_fields[key].default:
            raise ConfigError(
                f"{key}={getattr(config, key)} is for weights, but repetitions end this mixture. Remove it."
            )
    if any(source.weight for source in sources):
        raise ConfigError("mixture has both weights and repetitions. Use one or the other for all its sources.")
    if all(source.repetitions == 0 for source in sources):
        raise ConfigError("Every source of mixture has repetitions=0. Make one positive.")
    return [
        dataclasses.replace(each, repetitions=Fraction(1)) if each.repetitions is None else each for each in sources
    ]


def _base(config: Config, train: bool) -> SourceSpec:
    """What a source is like unless it says otherwise."""
    side = "train" if train else "eval"
    hf = config.dataset_type == "hf"
    return SourceSpec(
        name=side,
        salt=side,
        key=f"{'hf' if hf else 'grain'}_{side}_files",
        columns_key=f"{side}_data_columns",
        tokenize_key=f"tokenize_{side}_data",
        columns=tuple(getattr(config, f"{side}_data_columns")),
        tokenize=getattr(config, f"tokenize_{side}_data"),
        dataset_type=config.dataset_type,
        split=config.train_split if train else (hf and config.hf_eval_split) or config.eval_split,
        # MaxText's configs always carry the default, so it cannot overrule the files' names.
        format=None if config.grain_file_type == "arrayrecord" else config.grain_file_type,
        transforms=_transforms(getattr(config, f"{side}_transforms"), f"{side}_transforms"),
    )


def _unnamed(config: Config, base: SourceSpec, train: bool) -> list[SourceSpec]:
    """The sources that MaxText's own keys give."""
    files = getattr(config, base.key)
    if config.dataset_type == "hf" and config.hf_path in _HF_BUILDERS:
        if not files:
            if not config.hf_data_dir:
                raise ConfigError(f"hf_path={config.hf_path} reads the files in {base.key}, which is empty. Set it.")
            return [dataclasses.replace(base, key="hf_data_dir", format=None, paths=(config.hf_data_dir,))]
        paths = tuple(
            path if "://" in path else os.path.join(config.hf_data_dir, path) for path in _strings(files, base.key)
        )
        return [dataclasses.replace(base, dataset_type="grain", format=_HF_BUILDERS[config.hf_path], paths=paths)]
    if config.hf_path and (config.dataset_type == "hf" or (not files and config.grain_file_type == "parquet")):
        hub = dataclasses.replace(base, key="hf_path", dataset_type="hf", format=None, paths=(config.hf_path,))
        chosen = _strings(files, base.key) if files else ()
        return [dataclasses.replace(hub, hf_name=config.hf_name, hf_data_dir=config.hf_data_dir, hf_files=chosen)]
    if config.dataset_path and (config.dataset_type == "tfds" or (not files and config.grain_file_type == "tfrecord")):
        key = "dataset_name" if train else "eval_dataset_name"
        return [_with_data(dataclasses.replace(base, key=key, dataset_type="tfds"), getattr(config, key), config)]
    if config.dataset_type != "grain" or not files:
        key = {"grain": base.key, "tfds": "dataset_path", "hf": "hf_path"}[config.dataset_type]
        other = "mixture" if train else "eval_sets" + ", or set eval_interval=-1" * (config.eval_interval > 0)
        raise ConfigError(f"dataset_type={config.dataset_type} has no data for {base.name}. Set {key} or {other}.")
    if not isinstance(files, str) or not (";" in files or re.search(r",\s*[-+\d.eE]+$", files)):
        return [_with_data(base, files, config)]
    parts = [part.strip().rpartition(",") for part in files.split(";") if part.strip()]
    if not all(pattern for pattern, _, _ in parts):
        raise ConfigError(f"{base.key}={redact(files)!r} must be written as 'pattern,weight;pattern,weight'.")
    return [
        dataclasses.replace(
            base,
            name=name,
            salt=str(i),
            paths=(pattern.strip(),),
            weight=parse_weight(weight, f"the weight of {name!r} in {base.key}", False),
        )
        for i, (name, (pattern, _, weight)) in enumerate(
            zip(_short_names([p for p, _, _ in parts]), parts, strict=True)
        )
    ]


def _short_names(patterns: list[str]) -> list[str]:
    """The fewest trailing parts of each path that tell the paths apart."""
    paths = [redact(pattern).strip().rstrip("/").split("/") for pattern in patterns]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _mixture(entries: Any, key: str, base: SourceSpec, config: Config, prefix: str = "") -> list[SourceSpec]:
    if prefix.count("/") > _DEEPEST_MIXTURE:
        raise ConfigError(f"{key[:60]}... nests without end. Does a mixture file name itself?")
    if isinstance(entries, str):
        entries = documents.read(entries, key)
    if isinstance(entries, Mapping):  # null removes a source that a base_config has
        entries = {name: entry for name, entry in entries.items() if entry is not None}
    if not isinstance(entries, Mapping) or not entries:
        raise ConfigError(f"{key} must be {{name: {{path: ..., weight: ...}}}} with at least one source.")
    heads = [_entry(entry, f"{key}.{name}", f"{prefix}{name}", base, config) for name, entry in entries.items()]
    if any(head.weight for head in heads) and not any(head.repetitions is not None for head in heads):
        for head in heads:
            if not head.weight:
                raise ConfigError(f"{head.key.removesuffix('.path')} has no weight, but others beside it do. Add one.")
    sources = []
    for head, (name, entry) in zip(heads, entries.items(), strict=True):
        if isinstance(entry, Mapping) and "mixture" in entry:
            sources += _group(head, _mixture(entry["mixture"], f"{key}.{name}.mixture", head, config, f"{head.name}/"))
        else:
            sources.append(head)
        if prefix and len(sources) > _LARGEST_GROUP:
            raise ConfigError(f"{key} is over the limit of {_LARGEST_GROUP:,} sources in a nested mixture. Use fewer.")
    return sources


def _group(head: SourceSpec, members: list[SourceSpec]) -> list[SourceSpec]:
    """Multiplies the weights or repetitions of a nested mixture by those of its entry."""
    if any(each.repetitions is not None for each in (head, *members)):
        outer = Fraction(1) if head.repetitions is None else head.repetitions
        return [
            dataclasses.replace(
                each,
                repetitions=outer * (1 if each.repetitions is None else each.repetitions),
                weight=each.weight or head.weight,
            )
            for each in members
        ]
    if not any(each.weight for each in (head, *members)):
        return members
    one = parse_weight(1, "", False)
    weights = [each.weight or one for each in members]
    return [dataclasses.replace(each, weight=nest(head.weight or one, each.weight or one, weights)) for each in members]


def _entry(entry: Any, key: str, name: str, base: SourceSpec, config: Config) -> SourceSpec:
    entry = entry if isinstance(entry, Mapping) else {"path": entry}
    for field, value in entry.items():
        if field not in _ENTRY_KEYS:
            hint = suggest(str(field), _ENTRY_KEYS) or f" It takes {', '.join(_ENTRY_KEYS)}."
            raise ConfigError(f"{key} has the unknown key {field!r}.{hint}")
        if field in _CHOICES and value not in _CHOICES[field]:
            raise ConfigError(f"{key}.{field}={value!r}, but it must be one of {_CHOICES[field]}.")
    if ("path" in entry) == ("mixture" in entry):
        raise ConfigError(f"{key} needs either a path or a mixture of its own. Is its name misspelt?")
    changes = {field: entry[field] for field in _CHOICES if field in entry}
    changes |= {field: str(entry[field]) for field in ("split", "hf_name", "hf_data_dir") if entry.get(field)}
    for field, inherited in (("columns", base.columns_key), ("tokenize", base.tokenize_key)):
        changes[f"{field}_key"] = f"{key}.{field}" if field in entry else f"{key}.{field} or {inherited.split()[-1]}"
    changes |= {"name": name, "salt": name, "key": f"{key}.path", "weight": None, "repetitions": None}
    if "columns" in entry:
        changes["columns"] = _strings(entry["columns"], f"{key}.columns")
    if "transforms" in entry:
        changes["transforms"] = _transforms(entry["transforms"], f"{key}.transforms")
    if "weight" in entry:
        changes["weight"] = parse_weight(entry["weight"], f"{key}.weight", config.mixture_interpolation == "linear")
    if "repetitions" in entry:
        changes["repetitions"] = Fraction(str(amount(entry["repetitions"], f"{key}.repetitions")))
    spec = dataclasses.replace(base, **changes)
    if "path" not in entry:
        return spec
    spec = _with_data(spec, entry["path"], config)
    for field in filter(entry.get, _NOT_READ[spec.kind]):
        problem = f"{key}.{field}={entry[field]!r} has no effect on {spec.kind}: all of {key}.path is read."
        if (field, entry[field]) != ("split", "train"):  # Hugging Face calls all of a plain file its split `train`.
            raise ConfigError(f"{problem} Remove the key and name only the data that you want, or set dataset_type.")
        log.warning("%s", problem)
    return spec


def _with_data(spec: SourceSpec, data: Any, config: Config) -> SourceSpec:
    if not isinstance(data, str | os.PathLike | list | tuple):
        if not callable(data) and not hasattr(data, "to_iter_dataset"):
            raise ConfigError(f"{spec.key} is a {type(data).__name__}. Give a path, a pattern or a grain.MapDataset.")
        return dataclasses.replace(spec, dataset=data)
    paths = _strings(data, spec.key)
    if len(paths) > 1 and spec.dataset_type != "grain":
        raise ConfigError(
            f"{spec.key} is a list, but a {spec.dataset_type} source is one data set. Make a source of each."
        )
    if spec.dataset_type == "tfds" and config.dataset_path and not os.path.isabs(paths[0]) and "://" not in paths[0]:
        paths = (f"{config.dataset_path.rstrip('/')}/{paths[0].replace(':', '/')}",)
    return dataclasses.replace(spec, paths=paths)


def _strings(value: Any, key: str) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(item, str | os.PathLike) for item in values):
        raise ConfigError(f"{key}={value!r}, but it must be a string or a list of strings.")
    return tuple(os.fspath(item) for item in values)


def _transforms(values: Any, key: str) -> tuple[Any, ...]:
    transforms = [load_object(value, key) for value in (values if isinstance(values, list | tuple) else [values])]
    transforms = [each() if isinstance(each, type) else each for each in transforms]
    for each in transforms:
        if not any(hasattr(each, method) for method in ("map", "random_map", "filter")):
            raise ConfigError(f"{key} holds {each!r}. Use grain.transforms.Map, RandomMap or Filter.")
    return tuple(transforms)
