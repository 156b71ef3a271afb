"""One source of data, as the config describes it."""

import os
import pkgutil
import sys
from fractions import Fraction
from typing import Any, NamedTuple

from ..base import ConfigError
from .file_options import FileOptions
from .keys import Config, Data, Transform
from .long_records import NO_TRUNCATION
from .selection import Exclusion, Filters
from .weights import Weight


class BlendPart(NamedTuple):
    folder: str  # for the cache of its order
    prefixes: tuple[str, ...]
    weight: float


class MegatronOrder(NamedTuple):
    parts: tuple[BlendPart, ...]
    seed: int
    split: tuple[
        float, ...
    ]  # Training takes the first share of the documents, and evaluation the second.
    is_training: bool
    blend_folder: str  # with a blend that was made beforehand
    epochs: int  # if no rows are planned
    rows: int = 0  # as planned


class OlmoIndex(NamedTuple):
    path: str
    old_prefix: str
    new_prefix: str


class SourceSpec(NamedTuple):
    name: str
    key: str  # These three are the config keys that set its path, columns and `tokenize`, for error messages.
    columns_key: str
    tokenize_key: str
    columns: tuple[str, ...]
    tokenize: bool
    dataset_type: str
    split: str
    paths: tuple[str, ...] = ()
    dataset: Data = None
    format: str | None = None  # None: by the files' names
    file_options: FileOptions = FileOptions()
    hf_name: str = ""
    hf_data_dir: str = ""
    hf_files: tuple[str, ...] = ()
    transforms: tuple[Transform, ...] = ()
    weight: Weight | None = None
    repetitions: Fraction | None = None
    task: Any = None  # a name or a user's `Task`; None: the config's
    long_records: str | None = None  # what the keys say; None if they say nothing
    image_columns: tuple[str, ...] = ()
    megatron: MegatronOrder | None = None
    olmo: OlmoIndex | None = None
    is_one_stream: bool = False  # for c4_mlperf
    filters: Filters = ()
    filters_key: str = ""
    exclusions: tuple[Exclusion, ...] = ()  # those of the config and its groups, then its own
    slice: tuple[Fraction, Fraction] | None = None  # of the listing
    holdout: float = 0
    is_held_out: bool = False  # whether this is the part that `holdout` keeps from training
    source_seed: str = ""  # It seeds the order, so it must not depend on where the files are.

    @property
    def kind(self) -> str:
        if self.dataset is not None:
            return "a grain.MapDataset"
        return "files" if self.dataset_type == "grain" else self.dataset_type

    @property
    def has_user_task(self) -> bool:
        return not isinstance(self.task, str | None)

    @property
    def may_count_rows_by_records(self) -> bool:
        """Whether, without packing, the count of its records is the best guide to that of its rows."""
        return self.long_records not in ("split", NO_TRUNCATION, "drop", "whole_turns")

    @property
    def task_name(self) -> str | None:
        return type(self.task).__name__ if self.has_user_task else self.task

    @property
    def selection_text(self) -> str:
        """What part of its files it reads, for a state."""
        part = " slice={:g}:{:g}".format(*map(float, self.slice)) if self.slice else ""
        return (
            part
            + f" holdout={self.holdout:g}" * (self.holdout > 0)
            + " (held out)" * self.is_held_out
        )

    @property
    def share_text(self) -> str:
        return (
            f"weight {self.weight.text}"
            if self.weight
            else f"{float(self.repetitions or 0):g} repetitions"
        )


def load_object(value: object, key: str) -> Any:
    """`value`, or what it stands for if it is a dotted name."""
    if isinstance(value, str) and not {"", os.getcwd()} & set(sys.path):
        sys.path.append(
            os.getcwd()
        )  # Python looks here for `python -m`, but not for an installed command.
    try:
        return pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}: cannot import {value!r} ({error}). Write package.module.name."
        ) from None


def with_data(spec: SourceSpec, data: Data, config: Config) -> SourceSpec:
    if not isinstance(data, str | os.PathLike | list | tuple):
        if not callable(data) and not hasattr(data, "to_iter_dataset"):
            raise ConfigError(
                f"{spec.key} is a {type(data).__name__}. Give a path, a pattern or a grain.MapDataset."
            )
        return spec._replace(dataset=data)
    paths = strings_of(data, spec.key)
    if len(paths) > 1 and spec.dataset_type != "grain":
        raise ConfigError(
            f"{spec.key} is a list, but a {spec.dataset_type} source is one data set. Make a source of each."
        )
    if (
        spec.dataset_type == "tfds"
        and config.dataset_path
        and not os.path.isabs(paths[0])
        and "://" not in paths[0]
    ):
        paths = (f"{config.dataset_path.rstrip('/')}/{paths[0].replace(':', '/')}",)
    return spec._replace(paths=paths)


def strings_of(value: Data, key: str) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(item, str | os.PathLike) for item in values):
        raise ConfigError(f"{key}={value!r}, but it must be a string or a list of strings.")
    return tuple(os.fspath(item) for item in values)


def transforms_of(values: Transform, key: str) -> tuple[Transform, ...]:
    transforms = [
        load_object(value, key)
        for value in (values if isinstance(values, list | tuple) else [values])
    ]
    transforms = [each() if isinstance(each, type) else each for each in transforms]
    for each in transforms:
        if not any(hasattr(each, method) for method in ("map", "random_map", "filter")):
            raise ConfigError(
                f"{key} holds {each!r}. Use grain.transforms.Map, RandomMap or Filter."
            )
    return tuple(transforms)


def task_of(value: object, key: str) -> Any:
    """One of our tasks by its name, or a user's. A class is made with no arguments."""
    if value in (None, "pretrain", "sft"):
        return value
    task = load_object(value, key) if "." in str(value) else value
    if not hasattr(task, "bound"):
        raise ConfigError(
            f"{key}={value!r}, but it must be pretrain, sft, or an ip.Task, its class or a dotted name."
        )
    try:
        return task() if isinstance(task, type) else task
    except TypeError as error:
        raise ConfigError(
            f"{key}: cannot make the task ({error}). Mend it, or give an instance."
        ) from None
