"""Supervised fine-tuning: a record is a conversation."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged, common_prefix, warn_once
from ..formats import Record
from ..tokenizers import Tokenizer
from .chats import renderer_of
from .columns import as_text
from .conversation import Conversation, ConversationParser
from .documents import Documents, MisfitError
from .fields import LEARNT, TOKENS
from .task import Task, Values

_CONTEXT_CHARACTERS = 64
_COMPARED_TOKENS = 4


class RenderedChat(NamedTuple):
    text: str
    edges: list[int]  # where each stretch of the text that is learnt starts and stops


class SftTask(Task):
    is_random = False
    parser_type = ConversationParser

    def setup(self) -> None:
        inputs = self.inputs
        self._conversations, self._tokenizer = self.parser_type(inputs), inputs.tokenizer.fastest
        self._conversations.check_columns()
        self._renderer = renderer_of(inputs.settings.template, inputs.tokenizer)
        self.template_texts = self._renderer.fingerprinted

    def read(self, record: Record, rng: Any) -> RenderedChat | None:
        conversation = self._conversations.parse(record)
        if not conversation.messages:
            return None
        learnt, (text, spans) = self._learnt_messages(conversation), self._renderer.render(conversation)
        edges = [edge for index, start, stop in spans if index in learnt for edge in (start, stop)]
        return RenderedChat(as_text(text, self._conversations.columns[0], self.inputs.spec), edges)

    def _learnt_messages(self, conversation: Conversation) -> set[int]:
        weights = {i: m.get("weight", 1) for i, m in enumerate(conversation.messages) if m["role"] == "assistant"}
        if not self._renderer.finds_replies:
            if any(weight != 1 for weight in weights.values()):
                warn_once("A reply's weight has no effect without sft_train_on_completion_only=true.")
        elif not weights:
            raise MisfitError("has no message with the role 'assistant', so nothing in it would be learnt")
        elif others := [weight for weight in weights.values() if weight not in (0, 1)]:
            raise MisfitError(f"has a reply with the weight {others[0]!r}, but only 0 and 1 are supported")
        return {i for i, weight in weights.items() if weight and i >= conversation.history}

    def encode(self, values: Values) -> Documents:
        tokens = Ragged.of(self._tokenizer.encode([chat.text for chat in values]))
        if not self._renderer.finds_replies:
            return Documents({TOKENS: tokens})
        learnt = [_learnt_tokens(self._tokenizer, ids, *chat) for ids, chat in zip(tokens, values, strict=True)]
        return Documents({TOKENS: tokens, LEARNT: Ragged.of(learnt)})


def _learnt_tokens(tokenizer: Tokenizer, ids: np.ndarray, text: str, edges: list[int]) -> np.ndarray:
    """A token that straddles the edge of a reply counts as part of it."""
    found = edges_from_nearby_text(tokenizer, ids, text, edges) or edges_from_prefixes(tokenizer, ids, text, edges)
    learnt = np.zeros(len(ids), bool)
    for (start, _), (stop, straddles) in zip(found[::2], found[1::2], strict=True):
        learnt[start : stop + straddles] = True
    return learnt


def edges_from_prefixes(tokenizer: Tokenizer, ids: np.ndarray, text: str, edges: list[int]) -> list[tuple[int, bool]]:
    """For each edge, the tokens wholly before it and whether the next straddles it. No offsets are needed."""
    prefixes = tokenizer.encode([text[:edge] for edge in edges]) if edges else []
    return [(shared := common_prefix(prefix, ids), shared < len(prefix)) for prefix in prefixes]


def edges_from_nearby_text(
    tokenizer: Tokenizer, ids: np.ndarray, text: str, edges: list[int]
) -> list[tuple[int, bool]]:
    """The same in linear time, from the tokens that each stretch adds to the text before it; [] if unsure."""
    stretches = itertools.pairwise([0, *edges, len(text)])
    texts = [text[max(start - _CONTEXT_CHARACTERS, 0) : end] for start, stop in stretches for end in (start, stop)]
    encoded, found, count = list(tokenizer.encode(texts)), [], 0
    for context, extended in zip(encoded[::2], encoded[1::2], strict=True):
        count += len(extended) - len(context)
        tail = extended[-_COMPARED_TOKENS:]
        shared = common_prefix(tail, ids[max(count - len(tail), 0) : count])
        if len(tail) and not shared:
            return []
        found.append((count - len(tail) + shared, shared < len(tail)))
    return found[:-1] if found[-1] == (len(ids), False) else []
