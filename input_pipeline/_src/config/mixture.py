"""Reads `mixture` and `eval_sets`: named sources, each with keys of its own, which may be nested in groups."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Literal

import pydantic

from ..base import ConfigError, Json, log, suggest
from . import yaml_files
from .file_options import FileOptions
from .keys import Config, Data, FileType, LongRecords, Names, Text, Transform
from .selection import both_of, parse_exclusions, parse_filters, parse_share
from .source_spec import SourceSpec, task_of, transforms_of, with_data
from .weights import amount, nest, parse_weight

_DEEPEST_MIXTURE = 20
_LARGEST_GROUP = (
    10_000  # sources in a nested mixture, where files that name each other could multiply them
)
_NOT_READ = {  # the keys of a source that each kind of data has no use for
    "files": ("split", "hf_name", "hf_data_dir"),
    "a grain.MapDataset": ("split", "hf_name", "hf_data_dir", "format"),
    "tfds": ("hf_name", "hf_data_dir", "format"),
    "hf": (),
}

_RULES = {"columns": "a name or a list of names", "tokenize": "true or false"}


class _Entry(pydantic.BaseModel, extra="forbid"):
    """The keys of a source. One that is not given is inherited from its group or from the config."""

    path: Data = None
    mixture: Data = None
    weight: Json = None
    repetitions: Json = None
    dataset_type: Literal["grain", "tfds", "hf"] = "grain"
    format: FileType = "arrayrecord"
    compression: Json = None
    delimiter: Json = None
    quoting: Json = None
    field: Json = None
    long_records: LongRecords = "auto"
    columns: Names = []
    tokenize: bool = True
    transforms: Transform = ()
    split: Text = ""
    hf_name: Text = ""
    hf_data_dir: Text = ""
    task: Data = None
    filters: Json = None
    exclude: Json = None
    holdout: Json = 0


def mixture_of(
    entries: Data, key: str, base: SourceSpec, config: Config, prefix: str = ""
) -> list[SourceSpec]:
    if prefix.count("/") > _DEEPEST_MIXTURE:
        raise ConfigError(f"{key[:60]}... nests without end. Does a mixture file name itself?")
    if isinstance(entries, str):
        entries = yaml_files.read(entries, key, at=("mixture",))
    if isinstance(entries, Mapping):  # null removes a source that a base_config has
        entries = {name: entry for name, entry in entries.items() if entry is not None}
    if not isinstance(entries, Mapping) or not entries:
        raise ConfigError(
            f"{key} must be {{name: {{path: ..., weight: ...}}}} with at least one source."
        )
    entries = {name: _parse(entry, f"{key}.{name}") for name, entry in entries.items()}
    heads = [
        _source(entry, f"{key}.{name}", f"{prefix}{name}", base, config)
        for name, entry in entries.items()
    ]
    if any(head.weight for head in heads) and not any(
        head.repetitions is not None for head in heads
    ):
        for head in heads:
            if not head.weight:
                raise ConfigError(
                    f"{head.key.removesuffix('.path')} has no weight, but others beside it do. Add one."
                )
    sources = []
    for head, (name, entry) in zip(heads, entries.items(), strict=True):
        if "mixture" in entry.model_fields_set:
            sources += _group(
                head,
                mixture_of(entry.mixture, f"{key}.{name}.mixture", head, config, f"{head.name}/"),
            )
        else:
            sources.append(head)
        if prefix and len(sources) > _LARGEST_GROUP:
            raise ConfigError(
                f"{key} is over the limit of {_LARGEST_GROUP:,} sources in a nested mixture. Use fewer."
            )
    return sources


def _group(head: SourceSpec, members: list[SourceSpec]) -> list[SourceSpec]:
    """Multiplies the weights or repetitions of a nested mixture by those of its entry."""
    if any(each.repetitions is not None for each in (head, *members)):
        outer = Fraction(1) if head.repetitions is None else head.repetitions
        counts = [outer * (1 if each.repetitions is None else each.repetitions) for each in members]
        return [
            m._replace(repetitions=n, weight=m.weight or head.weight)
            for m, n in zip(members, counts, strict=True)
        ]
    if not any(each.weight for each in (head, *members)):
        return members
    one = parse_weight(1, "", False)
    weights = nest(head.weight or one, [each.weight or one for each in members])
    return [each._replace(weight=weight) for each, weight in zip(members, weights, strict=True)]


def _parse(entry: Data, key: str) -> _Entry:
    try:
        parsed = _Entry.model_validate(entry if isinstance(entry, Mapping) else {"path": entry})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        name, known = str(problem["loc"][0]), list(_Entry.model_fields)
        if name not in known:
            hint = suggest(name, known) or f" It takes {', '.join(known)}."
            raise ConfigError(f"{key} has the unknown key {name!r}.{hint}") from None
        rule = problem.get("ctx", {}).get("expected")
        rule = f"one of {rule}" if rule else _RULES.get(name, "text. Put it in quotes")
        raise ConfigError(f"{key}.{name}={entry[name]!r}, but it must be {rule}.") from None
    if len({"path", "mixture"} & parsed.model_fields_set) != 1:
        raise ConfigError(
            f"{key} needs either a path or a mixture of its own. Is its name misspelt?"
        )
    return parsed


def _source(entry: _Entry, key: str, name: str, base: SourceSpec, config: Config) -> SourceSpec:
    given, linear = entry.model_fields_set, config.mixture_interpolation == "linear"

    def key_of(field: str, inherited: str) -> str:
        return f"{key}.{field}" if field in given else f"{key}.{field} or {inherited.split()[-1]}"

    spec = base._replace(
        name=name,
        source_seed=name,
        key=f"{key}.path",
        columns_key=key_of("columns", base.columns_key),
        tokenize_key=key_of("tokenize", base.tokenize_key),
        columns=tuple(entry.columns or base.columns),
        transforms=transforms_of(entry.transforms, f"{key}.transforms")
        if "transforms" in given
        else base.transforms,
        weight=parse_weight(entry.weight, f"{key}.weight", linear) if "weight" in given else None,
        repetitions=Fraction(str(amount(entry.repetitions, f"{key}.repetitions")))
        if "repetitions" in given
        else None,
        **entry.model_dump(include=given & {"dataset_type", "format", "tokenize", "long_records"}),
        **entry.model_dump(include={"split", "hf_name", "hf_data_dir"}, exclude_defaults=True),
    )
    own_options = entry.model_dump(include=given & set(FileOptions._fields))
    spec = spec._replace(file_options=spec.file_options._replace(**own_options))
    if "task" in given:
        spec = spec._replace(task=task_of(entry.task, f"{key}.task"))
        if spec.task == "sft" and "columns" not in given and spec.columns == ("text",):
            spec = spec._replace(columns=("messages",))
    if "filters" in given:
        spec = _with_filters(spec, entry.filters, f"{key}.filters")
    if "exclude" in given:
        spec = _with_exclusions(spec, entry.exclude, f"{key}.exclude")
    if "holdout" in given:
        spec = spec._replace(holdout=parse_share(entry.holdout, f"{key}.holdout"))
    if "mixture" in given:
        return spec
    spec = with_data(spec, entry.path, config)
    for field in _NOT_READ[spec.kind]:
        if (
            field in given
            and (value := getattr(entry, field))
            and not (field == "split" and value[:6] == "train[")
        ):
            problem = (
                f"{key}.{field}={value!r} has no effect on {spec.kind}: all of {key}.path is read."
            )
            if (field, value) != (
                "split",
                "train",
            ):  # Hugging Face calls all of a plain file its split `train`.
                raise ConfigError(
                    f"{problem} Remove the key and name only the data that you want, or set dataset_type."
                )
            log.warning("%s", problem)
    return spec


def _with_filters(spec: SourceSpec, value: Json, key: str) -> SourceSpec:
    """Adds a source's filters to those that it inherits. An empty value says that it has none at all."""
    own = parse_filters(value, key)
    if not own or not spec.filters:
        return spec._replace(filters=own, filters_key=key)
    keys = f"{spec.filters_key} and {key}"
    return spec._replace(filters=both_of(spec.filters, own, keys), filters_key=keys)


def _with_exclusions(spec: SourceSpec, value: Json, key: str) -> SourceSpec:
    """Adds a source's exclusion to those that it inherits. An empty value says that it has none at all."""
    own = parse_exclusions(value, key)
    return spec._replace(exclusions=spec.exclusions + own if own else ())
