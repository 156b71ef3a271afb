"""`dataset_type=synthetic`: one fixed batch of random ids, to measure a trainer without input."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ..base import ConfigError, HostMetrics, Json, order, peak_memory
from ..config import Config, batching_of, storage_settings, task_settings
from ..rows import SEGMENTS, TOKENS, Array, CausalRows, encode_segments
from ..state import codec
from ..storage import Storage
from ..stream import Batch
from ..tasks import ChatTokenizer
from ..tokenizers import TokenizerLoader
from .checkpointable import CheckpointableIterator
from .stream_iterator import Iterators

Place = Callable[[np.ndarray], Array]
"""Puts a whole column where the trainer wants it."""


def synthetic_iterators(config: Config, devices: int, writer: int, place: Place) -> Iterators:
    """Makes the iterators for so many devices. `writer` is the process that saves states."""
    training = SyntheticIterator(config, devices, writer, place, train=True)
    if config.eval_interval <= 0:
        return training, None
    return training, SyntheticIterator(config, devices, writer, place, train=False)


class SyntheticIterator(CheckpointableIterator):
    """Repeats one batch: for ever in training, and `eval_steps` times, or once, in evaluation."""

    def __init__(
        self, config: Config, devices: int, writer: int, place: Place, train: bool
    ) -> None:
        super().__init__(writer, is_training=train)
        if config.use_dpo:
            raise ConfigError(
                "dataset_type=synthetic has no pairs for use_dpo=true. Give real data."
            )
        for key in (
            "extra_columns",
            "use_multimodal",
            "is_offline_distillation",
            "training_objective",
        ):
            if getattr(config, key) != Config.model_fields[key].default:
                raise ConfigError(
                    f"dataset_type=synthetic has only the six usual columns, and none for {key}. "
                    "Give real data."
                )
        self.source_names = ["synthetic"]
        self._config = config
        self._batching = batching_of(config, devices, train)
        self._batches = {
            rows: _batch(config, rows, height, place)
            for rows, height in self._batching.shapes().items()
        }
        self._step = 0
        self._rows = 0  # given so far

    def __next__(self) -> Batch:
        self._assert_not_closed()
        if not self._is_training and self._step == max(self._config.eval_steps, 1):
            raise StopIteration
        rows = self._batching.rows_at(self._step)
        self._step += 1
        self._rows += rows
        self._has_moved = True
        return dict(self._batches[rows])

    def reset(self) -> None:
        if self._is_training:
            return
        self._step = 0
        self._rows = 0
        self._has_moved = False

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        raise ConfigError("dataset_type=synthetic has no sources for set_weights. Give real data.")

    @functools.cached_property
    def tokenizer(self) -> ChatTokenizer:
        storage = Storage(storage_settings(self._config), HostMetrics())
        settings = task_settings(self._config)
        return ChatTokenizer(TokenizerLoader(settings.tokenizer, storage), settings.template)

    def stats(self, this_host: bool = False) -> dict[str, Any]:
        if this_host:
            return {"peak_memory_bytes": peak_memory()}
        return {
            "batches": self._step,
            "rows": self._rows,
            "documents": self._rows,
            "tokens": self._rows * self._config.max_target_length,
            "padding_fraction": 0.0,
            "seconds_waited": 0.0,
            "synchronous_exchanges": 0,
        }

    def get_state(self) -> dict[str, Json]:
        return codec.encode_synthetic(self._step, self._rows)

    def set_state(self, state: dict[str, Json]) -> None:
        self._step, self._rows = codec.decode_synthetic(state)
        self._has_moved = True


def _batch(config: Config, rows: int, height: int, place: Place) -> Batch:
    """Makes a batch of `height` rows, of which the first `rows` are real."""
    columns = _columns(config, rows)
    return {name: place(with_placeholders(column, height)) for name, column in columns.items()}


def _columns(config: Config, rows: int) -> dict[str, np.ndarray]:
    """Makes the columns of rows that are each one document of random ids."""
    length = config.max_target_length
    seed = order.seed_of(config.data_shuffle_seed)
    tokens = order.permute(np.arange(rows * length), 1 << 62, seed) % config.vocab_size
    edges = np.arange(rows + 1) * length
    segments = encode_segments(edges, edges, edges[1:] - 1).values
    fields = {
        TOKENS: tokens.astype(np.int32).reshape(rows, -1),
        SEGMENTS: segments.reshape(rows, -1),
    }
    columns = CausalRows(length).columns(fields)
    if config.add_source_column:
        columns["source"] = np.zeros(rows, np.int32)
    return columns


def with_placeholders(column: np.ndarray, height: int) -> np.ndarray:
    """Copies a column into an array of `height` rows, with the type that it has on a device.

    The further rows are placeholders, which hold -1 as MaxText's do.
    """
    dtype = jax.dtypes.canonicalize_dtype(column.dtype)
    padded = np.empty((height, *column.shape[1:]), dtype)
    padded[: len(column)] = column
    padded[len(column) :] = np.array(-1).astype(dtype)
    return padded
