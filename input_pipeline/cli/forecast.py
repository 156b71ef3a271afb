"""Estimates how far a run gets through each source, in strides of many steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.schedule.schedule import Rules
from input_pipeline.schedule.stream import Stream

_STRIDES = 2000


class Sample(NamedTuple):
    """A source's rows in an epoch, then its means for one row."""

    epoch_rows: float
    tokens: float
    documents: float
    truncated: float
    cpu_s: float
    locked_s: float  # with the GIL held
    requests: float
    bytes: float


class Outlook(NamedTuple):
    rows: list[float]
    runs_out: list[int | None]  # the steps after which each source has given all its passes
    end: int | None  # the steps after which the data has ended


def forecast(streams: Sequence[Stream], rules: Rules, samples: Sequence[Sample], steps: int) -> Outlook:
    by_repetitions, batching = streams[0].repetitions is not None, rules.batching
    passes = [float(rules.passes if stream.repetitions is None else stream.repetitions) for stream in streams]
    limits = np.array([sample.epoch_rows for sample in samples]) * passes
    per_row = np.array([sample.documents if rules.unit == "documents" else 1 for sample in samples])
    survivors_go_on = by_repetitions or rules.criterion == "all_datasets_exhausted"
    turns = {turn for stream in streams if stream.weight for turn in stream.weight.turns or ()}
    turns |= {end // batching.per_step for end, _ in batching.ramp} | {
        steps * i // _STRIDES for i in range(_STRIDES + 1)
    }
    rows, step = np.zeros(len(streams)), 0.0
    runs_out: list[int | None] = [None] * len(streams)
    for turn in sorted(turn for turn in turns if turn <= steps):
        while step < turn:
            spent = np.array([when is not None for when in runs_out])
            middle = int(step + turn) // 2
            weights = (
                limits if by_repetitions else np.array([s.weight.at(middle) for s in streams if s.weight]) / per_row
            )
            weighted = weights > 0
            if rules.criterion != "cycle_forever":
                first = rules.criterion == "first_dataset_exhausted" and not by_repetitions
                if spent[weighted].any() if first else spent[weighted].all():
                    return Outlook(rows.tolist(), runs_out, int(np.ceil(step)))
            weights = weights * ~spent if survivors_go_on else weights
            rates = weights / (weights.sum() or 1) * batching.rows_at(int(step) * batching.per_step) * batching.per_step
            left = np.where(weighted & ~spent, (limits - rows) / np.maximum(rates, 1e-300), np.inf)
            stride = min(turn - step, left.min())
            rows, step = rows + rates * stride, min(turn, step + stride)
            for index in np.flatnonzero(left <= stride * (1 + 1e-9)).tolist():
                runs_out[index] = int(np.ceil(step))
    return Outlook(rows.tolist(), runs_out, None)
