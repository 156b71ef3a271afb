"""The documents and the batch's columns of `c4_mlperf`."""

from typing import Any

import numpy as np

from ...base import Ragged, offsets_of
from ...formats import Record
from ...rows import TOKENS, Array, Documents, Field
from ...tasks import PretrainTask, Task
from ...tasks.task import Values

_END = 1  # MaxText takes this for the id that ends a text, whatever the tokenizer's is.
_PADDING = 0


class _MlperfColumns(Task):
    """Shifts the targets over a whole row, across the ends of its documents."""

    def __init__(self, is_one_stream: bool, eos: int, pad: int) -> None:
        self._is_one_stream = is_one_stream
        self._eos = eos
        self._pad = pad

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        """Makes the targets. Unless it is one stream, ends and padding are in no segment."""
        inputs = batch["inputs"]
        segments = batch["inputs_segmentation"]
        xp = inputs.__array_namespace__()
        end = self._eos if self._is_one_stream else _END
        is_full = segments[:, -1:] > 0
        last_targets = xp.where(is_full, end, _PADDING).astype(xp.int32)
        targets = xp.concat([inputs[:, 1:], last_targets], axis=1)
        if not self._is_one_stream:
            is_learnt = (targets != _END) & (targets != self._pad) & (targets != _PADDING)
            segments = xp.where(is_learnt, segments, 0)
        return batch | {
            "inputs_segmentation": segments,
            "targets_segmentation": segments,
            "targets": targets,
            "targets_position": batch["inputs_position"],
        }


class MlperfDocuments(_MlperfColumns, PretrainTask):
    """Gives documents that are then joined, and cut into rows of one segment."""

    def read(self, record: Record, rng: Any) -> str | np.ndarray:
        return self._columns.read(record, self._name)  # An empty one still has its special tokens.

    def documents(self, values: Values, kept_tokens: int | None = None) -> Documents:
        ids = self.encode(values).tokens
        ids = Ragged(ids.values.astype(np.int32), ids.starts, ids.stops)
        if self._is_one_stream:
            return Documents({TOKENS: ids.compact(after=[self._eos])})
        return Documents({TOKENS: _without_padding(ids.compact(after=[]))})


def _without_padding(ids: Ragged) -> Ragged:
    """Removes the id 0 from every document, as MaxText does, so that it only ever means padding."""
    is_kept = ids.values != _PADDING
    if is_kept.all():
        return ids
    kept_before = offsets_of(is_kept)
    return Ragged(ids.values[is_kept], kept_before[ids.starts], kept_before[ids.stops])


class MlperfEvaluation(_MlperfColumns):
    """Reads records that are rows, each as the list of its segments."""

    fields = (Field("inputs_position"), Field("inputs_segmentation"))
    packs = False
    is_random = False
    holds_the_gil = False

    def read(self, record: Record, rng: Any) -> dict[str, np.ndarray]:
        """Joins the segments, and numbers them and the tokens in each."""
        segments = record["segments"]
        lengths = [len(segment) for segment in segments]
        return {
            TOKENS: np.concatenate(segments),
            "inputs_position": np.concatenate([np.arange(length) for length in lengths]),
            "inputs_segmentation": np.arange(1, len(lengths) + 1).repeat(lengths),
        }
