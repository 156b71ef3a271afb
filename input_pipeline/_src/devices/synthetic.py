"""`dataset_type=synthetic`: one fixed batch of random ids, for measuring a trainer without its input."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ..base import ConfigError, HostMetrics, Json, order
from ..config import Config, batching_of, storage_settings, task_settings
from ..rows import SEGMENTS, TOKENS, CausalRows, encode_segments
from ..state import codec
from ..storage import Storage
from ..stream import Batch
from ..tokenizers import RunTokenizer, TokenizerLoader
from .checkpointable import CheckpointableIterator
from .collectives import DeviceTransport
from .mesh import dividing, sharded_axes, spec_of


class SyntheticIterator(CheckpointableIterator):
    """Training never ends. Evaluation has `eval_steps` batches, or one."""

    def __init__(self, config: Config, hosts: DeviceTransport, train: bool) -> None:
        super().__init__(hosts.processes[0], is_training=train)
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
                    f"dataset_type=synthetic has only the six usual columns, and none for {key}. Give real data."
                )
        self.source_names, self._config = ["synthetic"], config
        self._batching = batching_of(config, hosts.mesh.size, train)
        self._batches = {
            rows: _batch(config, hosts.mesh, rows, height)
            for rows, height in self._batching.shapes().items()
        }
        self._length, self._limit = (
            config.max_target_length,
            None if train else max(config.eval_steps, 1),
        )
        self._step = self._rows = 0

    def __next__(self) -> Batch:
        self._assert_not_closed()
        if self._step == self._limit:
            raise StopIteration
        rows = self._batching.rows_at(self._step)
        self._step, self._rows = self._step + 1, self._rows + rows
        self._has_moved = True
        return dict(self._batches[rows])

    def reset(self) -> None:
        if self._limit is not None:
            self._step = self._rows = 0
            self._has_moved = False

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        raise ConfigError("dataset_type=synthetic has no sources for set_weights. Give real data.")

    @functools.cached_property
    def tokenizer(self) -> RunTokenizer:
        storage = Storage(storage_settings(self._config), HostMetrics())
        return RunTokenizer(TokenizerLoader(task_settings(self._config).tokenizer, storage))

    def stats(self) -> dict[str, float]:
        counts = {
            "batches": self._step,
            "rows": self._rows,
            "documents": self._rows,
            "tokens": self._rows * self._length,
        }
        return counts | {"padding_fraction": 0.0, "seconds_waited": 0.0, "synchronous_exchanges": 0}

    def get_state(self) -> dict[str, Json]:
        return codec.encode_synthetic(self._step, self._rows)

    def set_state(self, state: dict[str, Json]) -> None:
        self._step, self._rows = codec.decode_synthetic(state)
        self._has_moved = True


def _batch(config: Config, mesh: Mesh, rows: int, height: int) -> Batch:
    length = config.max_target_length
    drawn = order.permute(
        np.arange(rows * length), 1 << 62, order.seed_of(config.data_shuffle_seed)
    )
    edges = np.arange(rows + 1) * length
    fields = {
        TOKENS: drawn % config.vocab_size,
        SEGMENTS: encode_segments(edges, edges, edges[1:] - 1).values,
    }
    columns = CausalRows(length).columns(
        {name: values.reshape(rows, -1) for name, values in fields.items()}
    )
    columns |= {"source": np.zeros(rows)} if config.add_source_column else {}
    axes = sharded_axes(config, mesh.shape)

    def place(column: np.ndarray) -> jax.Array:
        whole = np.full((height, *column.shape[1:]), -1, np.int32)
        whole[:rows] = column
        spec = spec_of(
            *(
                dividing(entry, mesh.shape, size)
                for entry, size in zip(axes, whole.shape, strict=False)
            )
        )
        return jax.make_array_from_callback(
            whole.shape, NamedSharding(mesh, spec), whole.__getitem__
        )

    return {name: place(column) for name, column in columns.items()}
