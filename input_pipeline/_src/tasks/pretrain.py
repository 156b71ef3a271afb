"""Pre-training: one column of a record is a document."""

from typing import Any

import numpy as np

from ..base import ConfigError, Texts
from ..base.ragged import continues_character
from ..formats import Record, RecordBatch
from ..rows import TOKENS, Documents
from .columns import TokenColumns
from .inputs import Values
from .task import Task

# If a text is truncated anyway, only so much of it is tokenized: the larger of these two.
_HUGE_BYTES = 4 << 20
_BYTES_PER_KEPT_TOKEN = 32


class PretrainTask(Task):
    """Makes a document of each record's text or ids. Every token is learnt."""

    reads_token_files = True
    is_random = False
    holds_the_gil = False

    def setup(self) -> None:
        spec = self.inputs.spec
        if len(spec.columns) != 1:
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but pre-training reads one column. "
                "Name one, or set use_sft or use_dpo."
            )
        self._name = spec.columns[0]
        self._columns = TokenColumns(self.inputs)

    def read(self, record: Record, rng: Any) -> str | np.ndarray | None:
        value = self._columns.read(record, self._name)
        if not len(value):
            return None
        return value

    def read_all(self, batch: RecordBatch) -> Values:
        return self.inputs.file_class.column(batch, self._name, ids=not self.inputs.tokenizes)

    def encode(self, values: Values) -> Documents:
        return Documents({TOKENS: self._columns.encode(values, self._name)})

    def documents(self, values: Values, kept_tokens: int | None = None) -> Documents:
        """Encodes the values. Of a huge text that will be truncated, only the start is tokenized.

        The number of its other tokens is estimated from that start.
        """
        if not kept_tokens or not self.inputs.tokenizes or not len(values):
            return self.encode(values)
        texts = Texts.encode(values)
        most_bytes = max(_HUGE_BYTES, _BYTES_PER_KEPT_TOKEN * kept_tokens)
        is_huge = texts.lengths > most_bytes
        if not is_huge.any():
            return self.encode(texts)
        heads = _heads_of(texts, most_bytes)
        documents = self.encode(heads)
        # A cut changes only the tokens near it, so those that are kept must lie well before it.
        if (documents.tokens.lengths[is_huge] < 2 * kept_tokens).any():
            return self.encode(texts)
        unread_bytes = texts.lengths - heads.lengths
        unread_tokens = documents.tokens.lengths * unread_bytes // heads.lengths
        trimmed = np.stack([np.zeros_like(unread_tokens), unread_tokens], axis=1)
        return documents._replace(trimmed=trimmed)


def _heads_of(texts: Texts, most_bytes: int) -> Texts:
    """Cuts each text after the last whole character within so many bytes.

    >>> list(_heads_of(Texts.encode(["ab", "a€b"]), 3))
    ['ab', 'a']
    """
    stops = np.minimum(texts.stops, texts.starts + most_bytes)
    is_cut = stops < texts.stops
    for _ in range(3):  # A character has up to four bytes.
        splits_character = is_cut & continues_character(texts.values.take(stops, mode="clip"))
        stops[splits_character] -= 1
    return Texts(texts.values, texts.starts, stops).compact()
