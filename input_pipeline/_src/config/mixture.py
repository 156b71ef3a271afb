"""Reads `mixture` and `eval_sets`: named sources, each with keys of its own.

An entry has either a `path` or a `mixture`. With the second it is a group, whose members inherit
its keys and share out its weight. A member's name is `group/member`.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal

import pydantic

from ..base import ConfigError, Json, log, suggest
from . import yaml_files
from .file_options import FileOptions
from .fim import parse_fim
from .keys import Config, Data, DataShuffle, FileType, LongRecords, Names, Text, Transform
from .lengths import LengthLimits, parse_lengths
from .selection import both_of, parse_exclusions, parse_filters, parse_share
from .source_spec import SourceSpec, dotted_names_in, task_of, transforms_of, with_data
from .weights import ONE, amount, nest, parse_weight

_DEEPEST_MIXTURE = 20
_LARGEST_GROUP = 10_000  # Files that name each other could multiply a group's sources.
# The keys of a source that each kind of data has no use for.
_NOT_READ = {
    "files": ("split", "hf_name", "hf_data_dir"),
    "a grain.MapDataset": ("split", "hf_name", "hf_data_dir", "format"),
    "tfds": ("hf_name", "hf_data_dir", "format"),
    "hf": (),
}
_PLAIN_KEYS = {"dataset_type", "format", "tokenize", "long_records", "data_shuffle"}
_USUAL_COLUMNS = {"sft": "messages", "prompts": "prompt"}  # by task
# What a key must be, for an error. Those that are not here take text, or one of a few words.
_RULES = {"columns": "a name or a list of names", "tokenize": "true or false"}


class _Entry(pydantic.BaseModel, extra="forbid"):
    """The keys of a source. One that is not given comes from its group, or from the config."""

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
    data_shuffle: DataShuffle = "block"
    columns: Names = []
    tokenize: bool = True
    transforms: Transform = ()
    split: Text = ""
    hf_name: Text = ""
    hf_data_dir: Text = ""
    task: Data = None
    fim: Json = None
    min_tokens: Json = None
    max_tokens: Json = None
    filters: Json = None
    exclude: Json = None
    holdout: Json = 0


def mixture_of(
    entries: Data, key: str, base: SourceSpec, config: Config, prefix: str = ""
) -> list[SourceSpec]:
    """Returns the sources of a mixture, with those of its groups in their place.

    `entries` is the value of `key`: a mapping, or the path of a file with one. Each source is as
    `base` unless it says otherwise. Within a group, `prefix` is the group's name and a slash.
    """
    if prefix.count("/") > _DEEPEST_MIXTURE:
        raise ConfigError(f"{key[:60]}... nests without end. Does a mixture file name itself?")
    parsed = _parse_entries(entries, key)
    specs = {
        name: _spec_of(entry, f"{key}.{name}", f"{prefix}{name}", base, config)
        for name, entry in parsed.items()
    }
    _refuse_missing_weights(list(specs.values()))
    of_entries = []  # the sources of each
    count = 0
    for name, entry in parsed.items():
        spec = specs[name]
        own = [spec]
        if "mixture" in entry.model_fields_set:
            inner_key = f"{key}.{name}.mixture"
            members = mixture_of(entry.mixture, inner_key, spec, config, prefix=f"{spec.name}/")
            own = _as_members_of(spec, members)
        of_entries.append(own)
        count += len(own)
        if prefix and count > _LARGEST_GROUP:
            raise ConfigError(
                f"{key} is over the limit of {_LARGEST_GROUP:,} sources in a nested mixture. "
                "Use fewer."
            )
    if any(source.weight for own in of_entries for source in own):
        of_entries = list(map(_sharing_one_weight, of_entries))
    return [source for own in of_entries for source in own]


def _sharing_one_weight(members: list[SourceSpec]) -> list[SourceSpec]:
    """Gives a group with no weights the share that a group beside it has with weights inside."""
    if len(members) == 1 or any(each.weight or each.repetitions is not None for each in members):
        return members
    weights = nest(ONE, [ONE] * len(members))
    return [member._replace(weight=weight) for member, weight in zip(members, weights, strict=True)]


def _parse_entries(entries: Data, key: str) -> dict[str, _Entry]:
    """Checks the keys of each entry of a mixture, after reading its file if it is one."""
    if isinstance(entries, str):
        entries = yaml_files.read(entries, key, at=("mixture",))
    if isinstance(entries, Mapping):  # Null removes a source that a base_config has.
        entries = {name: entry for name, entry in entries.items() if entry is not None}
    if not isinstance(entries, Mapping) or not entries:
        raise ConfigError(
            f"{key} must be {{name: {{path: ..., weight: ...}}}} with at least one source."
        )
    return {name: _parse_entry(entry, f"{key}.{name}") for name, entry in entries.items()}


def _parse_entry(entry: Data, key: str) -> _Entry:
    """Checks the keys of one entry. Anything but a mapping is short for `{path: ...}`."""
    if not isinstance(entry, Mapping):
        entry = {"path": entry}
    try:
        parsed = _Entry.model_validate(entry)
    except pydantic.ValidationError as error:
        raise ConfigError(_explain(error.errors()[0], entry, key)) from None
    if len({"path", "mixture"} & parsed.model_fields_set) != 1:
        raise ConfigError(
            f"{key} needs either a path or a mixture of its own. Is its name misspelt?"
        )
    return parsed


def _explain(problem: Mapping[str, Json], entry: Mapping[str, Json], key: str) -> str:
    """Puts one of pydantic's errors into a sentence that names the key and the fix."""
    name = str(problem["loc"][0])
    known = list(_Entry.model_fields)
    if name not in known:
        hint = suggest(name, known) or f" It takes {', '.join(known)}."
        return f"{key} has the unknown key {name!r}.{hint}"
    rule = _RULES.get(name, "text. Put it in quotes")
    choices = problem.get("ctx", {}).get("expected")
    if choices:
        rule = f"one of {choices}"
    return f"{key}.{name}={entry[name]!r}, but it must be {rule}."


def _refuse_missing_weights(specs: Sequence[SourceSpec]) -> None:
    """Refuses entries of which only some have a weight. Repetitions are checked later."""
    if any(spec.repetitions is not None for spec in specs):
        return
    unweighted = [spec for spec in specs if not spec.weight]
    if 0 < len(unweighted) < len(specs):
        key = unweighted[0].key.removesuffix(".path")
        raise ConfigError(f"{key} has no weight, but others beside it do. Add one.")


def _as_members_of(group: SourceSpec, members: list[SourceSpec]) -> list[SourceSpec]:
    """Shares out a group's weight among its members, or multiplies their repetitions by its own."""
    everyone = (group, *members)
    if any(each.repetitions is not None for each in everyone):
        return [
            member._replace(
                repetitions=_repetitions_of(group) * _repetitions_of(member),
                weight=member.weight or group.weight,  # kept only so that it is refused
            )
            for member in members
        ]
    if not any(each.weight for each in everyone):
        return members
    weights = nest(group.weight or ONE, [member.weight or ONE for member in members])
    return [member._replace(weight=weight) for member, weight in zip(members, weights, strict=True)]


def _repetitions_of(spec: SourceSpec) -> Fraction:
    if spec.repetitions is None:
        return Fraction(1)
    return spec.repetitions


def _spec_of(entry: _Entry, key: str, name: str, base: SourceSpec, config: Config) -> SourceSpec:
    """Puts the keys of one entry, which may be a group, on top of those that it inherits."""
    spec = base._replace(name=name, source_seed=name, key=f"{key}.path")
    spec = _with_share(spec, entry, key, linear=config.mixture_interpolation == "linear")
    spec = _with_reading_keys(spec, entry, key)
    spec = _with_task_keys(spec, entry, key)
    spec = _with_selection(spec, entry, key)
    if "mixture" in entry.model_fields_set:
        return spec
    spec = with_data(spec, entry.path, config)
    _refuse_unread_keys(spec, entry, key)
    return spec


def _with_share(spec: SourceSpec, entry: _Entry, key: str, linear: bool) -> SourceSpec:
    """Sets the weight and the repetitions. A member does not inherit those of its group."""
    weight = None
    if "weight" in entry.model_fields_set:
        weight = parse_weight(entry.weight, f"{key}.weight", linear)
    repetitions = None
    if "repetitions" in entry.model_fields_set:
        # By way of its text, so that 0.1 is exactly a tenth.
        repetitions = Fraction(str(amount(entry.repetitions, f"{key}.repetitions")))
    return spec._replace(weight=weight, repetitions=repetitions)


def _with_reading_keys(spec: SourceSpec, entry: _Entry, key: str) -> SourceSpec:
    """Sets the keys that say where the records are, and how they are stored."""
    given = entry.model_fields_set
    own_options = entry.model_dump(include=given & set(FileOptions._fields))
    return spec._replace(
        columns=tuple(entry.columns or spec.columns),
        columns_key=_key_to_change(entry, key, "columns", inherited=spec.columns_key),
        tokenize_key=_key_to_change(entry, key, "tokenize", inherited=spec.tokenize_key),
        file_options=spec.file_options._replace(**own_options),
        split=entry.split or spec.split,
        hf_name=entry.hf_name or spec.hf_name,
        hf_data_dir=entry.hf_data_dir or spec.hf_data_dir,
        **entry.model_dump(include=given & _PLAIN_KEYS),
    )


def _key_to_change(entry: _Entry, key: str, field: str, inherited: str) -> str:
    """Names the source's own key for an error, and the config's too if it comes from there."""
    if field in entry.model_fields_set:
        return f"{key}.{field}"
    return f"{key}.{field} or {inherited.split()[-1]}"


def _with_task_keys(spec: SourceSpec, entry: _Entry, key: str) -> SourceSpec:
    """Sets the transforms, the task and `fim`. A task may have a usual column of its own."""
    given = entry.model_fields_set
    if "transforms" in given:
        spec = spec._replace(
            transforms=transforms_of(entry.transforms, f"{key}.transforms"),
            transform_names=dotted_names_in(entry.transforms),
        )
    if "task" in given:
        spec = spec._replace(task=task_of(entry.task, f"{key}.task"))
        has_default_column = "columns" not in given and spec.columns == ("text",)
        if not spec.has_user_task and spec.task in _USUAL_COLUMNS and has_default_column:
            spec = spec._replace(columns=(_USUAL_COLUMNS[spec.task],))
    if "fim" in given:
        spec = spec._replace(fim=parse_fim(entry.fim, f"{key}.fim"))
    return spec


def _with_selection(spec: SourceSpec, entry: _Entry, key: str) -> SourceSpec:
    """Sets the keys that choose among the records."""
    given = entry.model_fields_set
    if "filters" in given:
        spec = _with_filters(spec, entry.filters, f"{key}.filters")
    if "exclude" in given:
        spec = _with_exclusions(spec, entry.exclude, f"{key}.exclude")
    if "holdout" in given:
        spec = spec._replace(holdout=parse_share(entry.holdout, f"{key}.holdout"))
    limits = entry.model_dump(include=given & set(LengthLimits._fields))
    return spec._replace(lengths=parse_lengths(limits, spec.lengths, key))


def _with_filters(spec: SourceSpec, value: Json, key: str) -> SourceSpec:
    """Adds a source's filters to those that it inherits. An empty value removes them all."""
    own = parse_filters(value, key)
    if not own or not spec.filters:
        return spec._replace(filters=own, filters_key=key)
    keys = f"{spec.filters_key} and {key}"
    return spec._replace(filters=both_of(spec.filters, own, keys), filters_key=keys)


def _with_exclusions(spec: SourceSpec, value: Json, key: str) -> SourceSpec:
    """Adds a source's exclusion to those that it inherits. An empty value removes them all."""
    own = parse_exclusions(value, key)
    if not own:
        return spec._replace(exclusions=())
    return spec._replace(exclusions=spec.exclusions + own)


def _refuse_unread_keys(spec: SourceSpec, entry: _Entry, key: str) -> None:
    """Refuses keys that seem to narrow a source, where its kind of data would be read whole."""
    for field in _NOT_READ[spec.kind]:
        value = getattr(entry, field)
        if field not in entry.model_fields_set or not value:
            continue
        if field == "split" and value.startswith("train["):  # Any kind of data has slices.
            continue
        problem = (
            f"{key}.{field}={value!r} has no effect on {spec.kind}: all of {key}.path is read."
        )
        if field == "split" and value == "train":  # Hugging Face calls all of a plain file that.
            log.warning("%s", problem)
            continue
        raise ConfigError(
            f"{problem} Remove the key and name only the data that you want, or set dataset_type."
        )
