"""Stores and reads what the ids of prepared data do not say by themselves.

That is a document's *marks*: where a pair's prompt and chosen reply end, or where a chat's replies
do. One task of each kind attaches them for `prepare`, and one reads them back.
"""

from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged
from ..formats import MARKS, MARKS_KEY, Record, RecordBatch
from ..rows import TOKENS, Documents
from .chat.columns import PairColumns
from .columns import TokenColumns
from .dpo import DpoTask, _Pair
from .extra_columns import WithExtraColumns
from .inputs import Values
from .labels import PreparedChats
from .task import WrappingTask


class WholePairs(DpoTask):
    """Makes one document of a pair's prompt and both replies, with no padding and no cut."""

    def encode(self, values: Values) -> Documents:
        pairs = self._ids(values)
        tokens = [np.concatenate(pair).astype(np.int32) for pair in pairs]
        marks = [np.cumsum([len(pair.prompt), len(pair.chosen)]) for pair in pairs]
        return Documents({TOKENS: Ragged.of(tokens)}, attached={MARKS: Ragged.of(marks)})


class PreparedPairs(DpoTask):
    """Reads what `WholePairs` made, and lays it out for this run's lengths."""

    reads_token_files = True

    def setup(self) -> None:
        self._tokens = TokenColumns(self.inputs)
        self._rows = self.row_format(self.inputs.settings)
        self._columns = PairColumns(prompt="prompt", chosen="chosen", rejected="rejected")

    def read(self, record: Record, rng: Any) -> _Pair:
        prompt, chosen, rejected = np.split(record[self.data_columns[0]], record[MARKS_KEY])
        return _Pair(form="ids", prompt=prompt, chosen=chosen, rejected=rejected)


class MarkedReplies(WrappingTask):
    """Attaches the ends of the replies, which `long_records=whole_turns` needs, to each chat."""

    is_random = False

    def read(self, record: Record, rng: Any) -> Any:
        return self.inner.read(record, rng)

    def encode(self, values: Values) -> Documents:
        documents = self.inner.documents(values)
        assert documents.reply_ends is not None
        return documents._replace(attached={MARKS: documents.reply_ends})


class _MarkedChat(NamedTuple):
    stored: np.ndarray
    reply_ends: np.ndarray


class PreparedTurns(PreparedChats):
    """Reads the chats that `MarkedReplies` made."""

    def read(self, record: Record, rng: Any) -> Any:
        return _MarkedChat(stored=super().read(record, rng), reply_ends=record[MARKS_KEY])

    def read_all(self, batch: RecordBatch) -> None:
        return None

    def encode(self, values: Values) -> Documents:
        documents = super().encode([chat.stored for chat in values])
        return documents._replace(reply_ends=Ragged.of([chat.reply_ends for chat in values]))


class WithPreparedColumns(WithExtraColumns):
    """Takes the extra columns from beside prepared tokens."""

    reads_token_files = True
