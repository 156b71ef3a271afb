"""Supervised fine-tuning: a record is a conversation, which gives one document or several."""

from typing import Any

import numpy as np

from ..base import Ragged
from ..formats import Record
from ..rows import LEARNT, TOKENS, Documents, MismatchError
from .chat.columns import ChatColumns, chat_columns
from .chat.conversations import ConversationReader
from .chat.coverage import check_ignored
from .chat.masks import TokenEdge, token_edges
from .chat.renderer import ChatDocument, renderer_of
from .columns import as_text
from .inputs import Values
from .task import Task


class SftTask(Task):
    """Renders chats with the template, tokenizes them, and marks the tokens that are learnt."""

    is_random = False

    def setup(self) -> None:
        inputs = self.inputs
        check_ignored(inputs.settings.template.ignored)
        self._reader = ConversationReader(inputs)
        self._columns = ChatColumns(reply="messages")
        if not self._reader.formatter:
            self._columns = chat_columns(inputs.spec)
        self._tokenizer = inputs.tokenizer.fastest
        self._renderer = renderer_of(inputs.settings.template, inputs.tokenizer)
        self._replies_only = inputs.settings.template.completion_only
        self._ends_replies = inputs.spec.long_records == "whole_turns"
        self.template_texts = self._renderer.templates.fingerprinted
        if self._replies_only or self._ends_replies:
            for chat_format in self._renderer.usual_formats:
                chat_format.finder()  # It refuses a template in which replies cannot be found.

    def read(self, record: Record, rng: Any) -> list[ChatDocument] | None:
        if self._reader.formatter:
            record = self._reader.formatted(record)
            if record.get("messages") is None:
                raise MismatchError(
                    "gets no list of messages from formatting_func_path. Return {'messages': [...]}"
                )
        conversation = self._reader.chat(record, self._columns)
        if not conversation.messages:
            return None
        chat_format = self._renderer.format_of(conversation)
        documents = chat_format.documents(conversation, self._replies_only, self._ends_replies)
        for document in documents:
            as_text(document.text, self._columns.reply, self.inputs.spec)  # It must be UTF-8.
        return documents

    def encode(self, values: Values) -> Documents:
        chats = [document for documents in values for document in documents]
        tokens = Ragged.of(self._tokenizer.encode([chat.text for chat in chats]))
        documents = Documents({TOKENS: tokens})
        if len(chats) > len(values):
            documents = documents._replace(
                owners=np.repeat(np.arange(len(values)), [len(each) for each in values])
            )
        has_masks = self._replies_only or any(chat.learnt is not None for chat in chats)
        if not has_masks and not self._ends_replies:
            return documents

        masks = []
        reply_ends = []
        for ids, chat in zip(tokens, chats, strict=True):
            edges = self._edges(ids, chat)
            masks.append(_mask(len(ids), chat, edges))
            reply_ends.append([edges[end].after for end in chat.reply_ends])
        if has_masks:
            documents = documents._replace(fields={TOKENS: tokens, LEARNT: Ragged.of(masks)})
        if self._ends_replies:
            documents = documents._replace(
                reply_ends=Ragged.of([np.array(ends, np.int64) for ends in reply_ends])
            )
        return documents

    def _edges(self, ids: np.ndarray, chat: ChatDocument) -> dict[int, TokenEdge]:
        """The place among the tokens of each place that the document names in its text."""
        places = sorted(
            {*chat.reply_ends, *(place for span in chat.learnt or () for place in span)}
        )
        return dict(zip(places, token_edges(self._tokenizer, ids, chat.text, places), strict=True))


def _mask(length: int, chat: ChatDocument, edges: dict[int, TokenEdge]) -> np.ndarray:
    """Which tokens are learnt. One that straddles the edge of a span counts as part of it."""
    if chat.learnt is None:
        return np.ones(length, bool)
    mask = np.zeros(length, bool)
    for start, stop in chat.learnt:
        mask[edges[start].before : edges[stop].after] = True
    return mask
