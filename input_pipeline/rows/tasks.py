"""Ways to turn records into documents: pre-training here, preference pairs here, and conversations in chat.py."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from input_pipeline.config.datasets import SourceSpec
from input_pipeline.errors import ConfigError
from input_pipeline.ragged import Ragged, offsets_of
from input_pipeline.rows.record_checks import BadRecord, as_ids, as_text, column_of, out_of_range
from input_pipeline.rows.tokenizers import Tokenizer

_LARGEST_ID = 2**31 - 1


class Documents(NamedTuple):
    ids: Ragged
    flags: Ragged | None = None  # for each token: whether it is learnt (SFT), or is not padding (DPO)
    truncated: np.ndarray | None = None  # tokens that the task itself dropped
    only_flagged: bool = False  # whether a document with no flagged target is of no use

    def select(self, chosen: np.ndarray) -> "Documents":
        ids, flags, truncated, only_flagged = self
        return Documents(
            ids.select(chosen),
            None if flags is None else flags.select(chosen),
            None if truncated is None else truncated[chosen],
            only_flagged,
        )


class Task(Protocol):
    def take(self, record: Mapping[str, Any]) -> Any:
        """What `encode` needs from a record, or None if it is empty. Raises `BadRecord`."""

    def encode(self, taken: Any) -> Documents:
        """One document for each. Raises `BadRecord` if any is bad."""


def mask_of(column: str) -> str:
    """The column that says which of these ids are padding, as `transformers` names it."""
    return column.replace("input_ids", "attention_mask") if "input_ids" in column else "attention_mask"


class Column:
    """Ids of a column, from text by way of the tokenizer or as they are stored."""

    def __init__(self, spec: SourceSpec, tokenizer: Tokenizer | None, bos: int | None, eos: int | None) -> None:
        self._spec, self._tokenizer = spec, tokenizer
        self._convert = as_text if tokenizer else as_ids
        self.holds_ids = tokenizer is None
        self._before, self._after = ([] if id is None else [id] for id in (bos, eos))

    def take(self, record: Mapping[str, Any], column: str) -> Any:
        value = self._convert(column_of(record, column, self._spec), column, self._spec)
        if not self.holds_ids or (mask := record.get(mask_of(column))) is None:
            return value
        if np.shape(mask) == np.shape(value):
            return value[np.asarray(mask) != 0]  # type: ignore[index]
        if "input_ids" in column and not self._spec.transforms:  # Else the mask may be that of other ids.
            raise BadRecord(f"has {len(value)} ids in {column!r}, but {mask_of(column)!r} has another length")
        return value

    def encode(self, values: Any, column: str, opens: bool = True, closes: bool = True) -> Ragged:
        """Text gets a BOS only if it `opens` a sequence, and an EOS only if it `closes` one."""
        if not self._tokenizer:
            ids = Ragged.of(values)
            if ids.values.dtype != np.uint16 and len(ids.values):
                for id in (int(ids.values.min()), int(ids.values.max())):
                    if not 0 <= id <= _LARGEST_ID:
                        raise out_of_range(id, column, self._spec)
            return ids
        ids = Ragged.of(self._tokenizer.encode(values) if values else [])
        before, after = self._before * opens, self._after * closes
        return Ragged.cut(ids.joined(before, after), offsets_of(ids.lengths + len(before) + len(after)))


class Pretraining:
    def __init__(self, spec: SourceSpec, column: Column) -> None:
        if len(spec.columns) != 1:
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but pre-training reads one column. "
                "Name one, or set use_sft or use_dpo."
            )
        self.name, self.column = spec.columns[0], column

    def take(self, record: Mapping[str, Any]) -> Any:
        value = self.column.take(record, self.name)
        return value if len(value) else None

    def encode(self, taken: Any) -> Documents:
        return Documents(self.column.encode(taken, self.name))


class Preferences:
    """A document is a whole row: the prompt padded on the left, then both responses padded on the right."""

    def __init__(self, spec: SourceSpec, column: Column, row_length: int, prompt_length: int) -> None:
        if len(spec.columns) not in (2, 3):
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but use_dpo needs [prompt, chosen, rejected] "
                "or [chosen, rejected]."
            )
        self._names, self._column = spec.columns, column
        self._prompt, self._response = prompt_length, row_length - prompt_length

    def take(self, record: Mapping[str, Any]) -> Any:
        return [self._column.take(record, name) for name in self._names]

    def encode(self, taken: list[Any]) -> Documents:
        # A reply goes on from its prompt, so neither an EOS nor a BOS stands between the two.
        edges = [(True, False), (False, True), (False, True)] if len(self._names) == 3 else [(True, True)] * 2
        columns = [
            self._column.encode([values[i] for values in taken], name, *edges[i]) for i, name in enumerate(self._names)
        ]
        ids = np.zeros((len(taken), self._prompt + 2 * self._response), np.int32)
        real, truncated = np.zeros(ids.shape, bool), []
        for row, parts in enumerate(zip(*columns, strict=True)):
            if len(parts) == 2:
                shared = common_prefix(*parts)
                parts = (parts[0][:shared], parts[0][shared:], parts[1][shared:])
            kept = (parts[0][-self._prompt :], parts[1][: self._response], parts[2][: self._response])
            for at, part in zip((self._prompt - len(kept[0]), self._prompt, -self._response), kept, strict=True):
                ids[row, at:][: len(part)], real[row, at:][: len(part)] = part, True
            truncated.append(sum(map(len, parts)) - sum(map(len, kept)))
        offsets = np.arange(len(ids) + 1) * ids.shape[1]
        return Documents(Ragged.cut(ids.ravel(), offsets), Ragged.cut(real.ravel(), offsets), np.array(truncated, int))


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
