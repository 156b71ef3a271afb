"""The documents and columns of `c4_mlperf`."""

from typing import Any

import numpy as np

from ..base import Ragged, offsets_of
from ..formats import Record
from ..rows import TOKENS, Array, Documents, Field
from .pretrain import PretrainTask
from .task import Task, Values

_END = 1  # MaxText takes this for the id that ends a text, whatever the tokenizer's is.


class _MlperfColumns(Task):
    def __init__(self, is_one_stream: bool, eos: int, pad: int) -> None:
        self._is_one_stream, self._eos, self._pad = is_one_stream, eos, pad

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        inputs, segments, xp = (
            batch["inputs"],
            batch["inputs_segmentation"],
            batch["inputs"].__array_namespace__(),
        )
        last = xp.where(segments[:, -1:] > 0, self._eos if self._is_one_stream else _END, 0).astype(
            xp.int32
        )
        targets = xp.concat([inputs[:, 1:], last], axis=1)
        if not self._is_one_stream:  # No text has the id 0 any more, so that is padding.
            segments = segments * ((targets != _END) & (targets != self._pad) & (targets != 0))
        masks = {"inputs_segmentation": segments, "targets_segmentation": segments}
        return batch | masks | {"targets": targets, "targets_position": batch["inputs_position"]}


class MlperfDocuments(_MlperfColumns, PretrainTask):
    """They are joined and cut into rows of one segment."""

    def read(self, record: Record, rng: Any) -> str | np.ndarray:
        return self._columns.read(record, self._name)  # An empty one still has its special tokens.

    def documents(self, values: Values, kept_tokens: int | None = None) -> Documents:
        ids = self.encode(values).tokens
        ids = Ragged(ids.values.astype(np.int32), ids.starts, ids.stops).compact(
            after=[self._eos] * self._is_one_stream
        )
        if not self._is_one_stream and not (kept := ids.values != 0).all():
            before = offsets_of(kept)
            ids = Ragged(ids.values[kept], before[ids.starts], before[ids.stops])
        return Documents({TOKENS: ids})


class MlperfEvaluation(_MlperfColumns):
    """A record is a row, as a list of its segments."""

    fields = (Field("inputs_position"), Field("inputs_segmentation"))
    packs = is_random = holds_the_gil = False

    def read(self, record: Record, rng: Any) -> dict[str, np.ndarray]:
        lengths = list(map(len, segments := record["segments"]))
        return {
            TOKENS: np.concatenate(segments),
            "inputs_position": np.concatenate(list(map(np.arange, lengths))),
            "inputs_segmentation": np.arange(1, len(lengths) + 1).repeat(lengths),
        }
