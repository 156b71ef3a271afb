"""Parses the keys of Megatron's order."""

import math
import re
from typing import NamedTuple

from ...base import ConfigError, redact
from ...config import Config, amount


class BlendPart(NamedTuple):
    """One data set of a blend, written as `folder|prefix:prefix,weight`."""

    folder: str  # for the cache of its order
    prefixes: tuple[str, ...]
    weight: float


class OrderPlan(NamedTuple):
    """All that decides the order, apart from the files."""

    parts: tuple[BlendPart, ...]
    seed: int
    split: tuple[float, ...]  # the shares of the documents for training, then for evaluation
    is_training: bool
    blend_folder: str  # with a blend that was made beforehand, or ""
    steps: int  # that the order is made for. With 0, it is made for `epochs`.
    epochs: int
    rows: int = 0  # in those steps, once the size of a batch is known


def plan_of(config: Config, key: str, train: bool) -> OrderPlan:
    """Reads the plan of training or of evaluation. `key` is the one that names its files."""
    parts = _parse_blend(getattr(config, key), key)
    split = _parse_split(config.mmap_npy_split, key, train)
    if not 0 <= config.data_shuffle_seed < 2**32:
        raise ConfigError(
            f"data_shuffle_seed={config.data_shuffle_seed}, but Megatron's order needs "
            "0 to 2**32 - 1."
        )
    return OrderPlan(
        parts=parts,
        seed=config.data_shuffle_seed,
        split=split,
        is_training=train,
        blend_folder=config.blend_index_dir,
        steps=max(_planned_steps(config, train), 0),
        epochs=config.num_epoch if train else 1,
    )


def _planned_steps(config: Config, train: bool) -> int:
    """Returns the steps of training, or those of all its evaluations together."""
    if train:
        return config.steps
    evaluations = 1
    if config.steps > 0 and config.eval_interval > 0:
        evaluations = math.ceil(config.steps / config.eval_interval)
    return evaluations * config.eval_steps


def _parse_blend(text: object, key: str) -> tuple[BlendPart, ...]:
    """Parses `folder|prefix:prefix`, or several with weights, as `a|b,0.3;a|c,0.7`."""
    malformed = ConfigError(
        f"{key}={redact(str(text))!r} must be 'folder|prefix:prefix', "
        "or several as 'a|b,0.3;a|c,0.7'."
    )
    if not isinstance(text, str):
        raise malformed
    entries = text.split(";")
    if len(entries) == 1:  # A single data set is written with no weight.
        entries = [f"{text},1"]
    parts = []
    for entry in entries:
        data_set, _, weight = entry.rpartition(",")
        if data_set.count("|") != 1:
            raise malformed
        folder, _, joined = data_set.partition("|")
        prefixes = re.split(r":(?!//)", joined)  # The colon of gs:// separates nothing.
        part = BlendPart(
            folder=folder.strip(),
            prefixes=tuple(prefix.strip() for prefix in prefixes),
            weight=amount(weight.strip(), f"a weight in {key}"),
        )
        if not all(part.prefixes):
            raise malformed
        parts.append(part)
    if not any(part.weight for part in parts):
        raise ConfigError(f"Every weight of {key} is 0. Make one positive.")
    return tuple(parts)


def _parse_split(text: str, key: str, train: bool) -> tuple[float, ...]:
    """Parses `mmap_npy_split`, which must leave something for this iterator."""
    ratios = tuple(amount(each.strip(), "mmap_npy_split") for each in text.split(",") if each)
    part = 0 if train else 1  # mmap_npy_split is "train,eval"
    is_missing = part >= len(ratios) or ratios[part] == 0
    if ratios and is_missing:
        raise ConfigError(f"mmap_npy_split={text!r} leaves no part for {key}. Write it as 99,1.")
    return ratios
