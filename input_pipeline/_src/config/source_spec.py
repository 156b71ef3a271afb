"""One source of data, as the config describes it."""

import json
import os
import pkgutil
from fractions import Fraction
from typing import Any, NamedTuple

from ..base import ConfigError
from .file_options import FileOptions
from .fim import FimSettings
from .keys import Config, Data, Transform
from .lengths import LengthLimits
from .long_records import NO_TRUNCATION
from .preset import Preset
from .selection import Exclusion, Filters, Shares
from .weights import Weight

_TRANSFORM_METHODS = ("map", "random_map", "filter")


class SourceSpec(NamedTuple):
    """What the keys say about one source. No file has been looked at yet."""

    name: str
    # The keys that set its path, its columns and `tokenize`, for error messages.
    key: str
    columns_key: str
    tokenize_key: str
    columns: tuple[str, ...]
    tokenize: bool

    # Where its records are.
    dataset_type: str
    split: str
    paths: tuple[str, ...] = ()
    dataset: Data = None  # a grain.MapDataset, or a function that makes one
    format: str | None = None  # None: by the files' names
    file_options: FileOptions = FileOptions()
    hf_name: str = ""
    hf_data_dir: str = ""
    hf_files: tuple[str, ...] = ()

    # How much of it is read. It has one of the two.
    weight: Weight | None = None
    repetitions: Fraction | None = None

    # Its own `data_shuffle`, or the config's if that is `stream`. Otherwise it is "".
    data_shuffle: str = ""

    # What becomes of its records.
    transforms: tuple[Transform, ...] = ()
    transform_names: tuple[str, ...] = ()  # of those that the config gives by a dotted name
    task: Any = None  # a name or a user's `Task`; None: the config's
    long_records: str | None = None  # what the keys say; None if they say nothing
    fim: FimSettings | None = None
    image_columns: tuple[str, ...] = ()
    preset: Preset = Preset()  # the run's

    # Which of its records count.
    filters: Filters = ()
    filters_key: str = ""
    lengths: LengthLimits = LengthLimits()
    exclusions: tuple[Exclusion, ...] = ()  # those of the config and its groups, then its own
    slice: Shares | None = None  # of the listing
    slices_by_records: bool = False  # even if it has so many files that counting takes long
    holdout: float = 0
    is_held_out: bool = False  # whether this is the part that `holdout` keeps from training

    source_seed: str = ""  # It seeds the order, so it must not depend on where the files are.

    @property
    def kind(self) -> str:
        """What it reads, in the words of a message: files, tfds, hf or a grain.MapDataset."""
        if self.dataset is not None:
            return "a grain.MapDataset"
        if self.dataset_type == "grain":
            return "files"
        return self.dataset_type

    @property
    def has_user_task(self) -> bool:
        return not isinstance(self.task, str | None)

    @property
    def has_fraction(self) -> bool:
        """Whether its repetitions end within an epoch."""
        return self.repetitions is not None and self.repetitions.denominator > 1

    @property
    def is_filtered(self) -> bool:
        """Whether filters or limits on length may leave out any share of its records."""
        return bool(self.filters or self.lengths.keys)

    @property
    def may_count_rows_by_records(self) -> bool:
        """Whether, without packing, its number of records is the best guide to that of its rows."""
        return self.long_records not in ("split", NO_TRUNCATION, "drop", "whole_turns")

    @property
    def task_name(self) -> str | None:
        """The name of its own task, or None if it has the config's."""
        if self.has_user_task:
            return type(self.task).__name__
        return self.task

    @property
    def selection_text(self) -> str:
        """What part of its files it reads, as in " slice=0:0.9 holdout=0.01"."""
        text = ""
        if self.slice:
            text += f" slice={float(self.slice.start):g}:{float(self.slice.stop):g}"
        if self.holdout > 0:
            text += f" holdout={self.holdout:g}"
        if self.is_held_out:
            text += " (held out)"
        return text

    @property
    def share_text(self) -> str:
        """Its weight or its repetitions, as in "weight 0.3"."""
        if self.weight:
            return f"weight {self.weight.text}"
        return f"{float(self.repetitions or 0):g} repetitions"

    @property
    def exact_share(self) -> str:
        """Its weight or its repetitions as JSON, or "" for a weight that numbers cannot give."""
        share: dict[str, object] = {"repetitions": str(self.repetitions)}
        if self.weight:
            points = self.weight.points()
            if not points:
                return ""
            share = {"weight": points}
            if self.weight.is_linear and len(points) > 1:
                share["linear"] = True
        return json.dumps(share, separators=(",", ":"))


def load_object(value: object, key: str) -> Any:
    """Imports what a dotted name stands for. Any value but a string is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}: cannot import {value!r} ({error}). Write package.module.name."
        ) from None


def with_data(spec: SourceSpec, data: Data, config: Config) -> SourceSpec:
    """Gives a source the paths, or the grain.MapDataset, that its key holds."""
    if not isinstance(data, str | os.PathLike | list | tuple):
        if not callable(data) and not hasattr(data, "to_iter_dataset"):
            raise ConfigError(
                f"{spec.key} is a {type(data).__name__}. "
                "Give a path, a pattern or a grain.MapDataset."
            )
        return spec._replace(dataset=data)
    paths = strings_of(data, spec.key)
    if len(paths) > 1 and spec.dataset_type != "grain":
        raise ConfigError(
            f"{spec.key} is a list, but a {spec.dataset_type} source is one data set. "
            "Make a source of each."
        )
    if spec.dataset_type == "tfds":
        paths = (_tfds_folder(paths[0], config.dataset_path),)
    return spec._replace(paths=paths)


def _tfds_folder(name: str, dataset_path: str) -> str:
    """Returns where a TFDS data set lies.

    >>> _tfds_folder("c4/en:3.1.0", "gs://data/")
    'gs://data/c4/en/3.1.0'
    """
    if not dataset_path or os.path.isabs(name) or "://" in name:
        return name
    return f"{dataset_path.rstrip('/')}/{name.replace(':', '/')}"


def strings_of(value: Data, key: str) -> tuple[str, ...]:
    """Returns one path, or a list of them, as a tuple of strings."""
    values = _as_list(value)
    if not values or not all(isinstance(item, str | os.PathLike) for item in values):
        raise ConfigError(f"{key}={value!r}, but it must be a string or a list of strings.")
    return tuple(os.fspath(item) for item in values)


def transforms_of(values: Transform, key: str) -> tuple[Transform, ...]:
    """Returns Grain's transforms from instances, classes or their dotted names."""
    transforms = []
    for value in _as_list(values):
        transform = load_object(value, key)
        if isinstance(transform, type):
            transform = transform()
        if not any(hasattr(transform, method) for method in _TRANSFORM_METHODS):
            raise ConfigError(
                f"{key} holds {transform!r}. Use grain.transforms.Map, RandomMap or Filter."
            )
        transforms.append(transform)
    return tuple(transforms)


def dotted_names_in(values: Transform) -> tuple[str, ...]:
    return tuple(value for value in _as_list(values) if isinstance(value, str))


def task_of(value: object, key: str) -> Any:
    """Returns the name of one of our tasks, or a user's task. A class is made with no arguments."""
    if value in (None, "pretrain", "sft", "prompts"):
        return value
    task: Any = value
    if "." in str(value):
        task = load_object(value, key)
    if not hasattr(task, "bound"):
        raise ConfigError(
            f"{key}={value!r}, but it must be pretrain, sft, prompts, or an ip.Task, its class "
            "or a dotted name."
        )
    if not isinstance(task, type):
        return task
    try:
        return task()
    except TypeError as error:
        raise ConfigError(
            f"{key}: cannot make the task ({error}). Mend it, or give an instance."
        ) from None


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value]
