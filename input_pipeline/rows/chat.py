"""Supervised fine-tuning: a record is a conversation."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from input_pipeline.errors import ConfigError, describe, warn_once
from input_pipeline.ragged import Ragged
from input_pipeline.rows.chat_template import ChatTemplate
from input_pipeline.rows.conversation import Conversation, Conversations
from input_pipeline.rows.record_checks import BadRecord, as_text
from input_pipeline.rows.replies import Replies, Unsure
from input_pipeline.rows.tasks import Documents, common_prefix
from input_pipeline.rows.tokenizers import Tokenizer

_CONTEXT_CHARACTERS = 64
_COMPARED_TOKENS = 4


class Chat:
    """`templates` has `default`, and perhaps `tool_use`. `replies` has the same keys, or is empty to learn all."""

    def __init__(
        self,
        conversations: Conversations,
        tokenizer: Tokenizer,
        templates: Mapping[str, ChatTemplate],
        replies: Mapping[str, Replies],
    ) -> None:
        self._conversations, self._tokenizer = conversations, tokenizer
        self._templates, self._replies = templates, replies

    def take(self, record: Mapping[str, Any]) -> Any:
        conversation = self._conversations.take(record)
        if not conversation.messages:
            return None
        learnt, tools = self._learnt_messages(conversation), conversation.tools
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        template, spans = self._templates[name], list[tuple[int, int, int]]()
        try:
            template.warn_of_dropped_parts(conversation.messages, tools)
            messages = template.adapt(conversation.messages)
            text = template.render(messages, tools)
            if self._replies:
                text, spans = self._replies[name].find(messages, tools, text)
        except ConfigError:
            raise
        except Unsure as error:
            raise BadRecord(f"cannot be masked. {template.name} {error}. Set another template", misfit=True) from None
        except Exception as error:
            raise BadRecord(f"is refused by the chat template ({describe(error)})") from None
        edges = [edge for index, start, stop in spans if index in learnt for edge in (start, stop)]
        return as_text(text, self._conversations.columns[0], self._conversations.spec), edges

    def _learnt_messages(self, conversation: Conversation) -> set[int]:
        weights = {i: m.get("weight", 1) for i, m in enumerate(conversation.messages) if m["role"] == "assistant"}
        if not self._replies:
            if any(weight != 1 for weight in weights.values()):
                warn_once("A reply's weight has no effect without sft_train_on_completion_only=true.")
        elif not weights:
            raise BadRecord("has no message with the role 'assistant', so nothing in it would be learnt", misfit=True)
        elif others := [weight for weight in weights.values() if weight not in (0, 1)]:
            raise BadRecord(f"has a reply with the weight {others[0]!r}, but only 0 and 1 are supported", misfit=True)
        return {i for i, weight in weights.items() if weight and i >= conversation.history}

    def encode(self, taken: list[Any]) -> Documents:
        documents = Ragged.of(self._tokenizer.encode([text for text, _ in taken]))
        if not self._replies:
            return Documents(documents)
        learnt = [self._learnt_tokens(ids, *one) for ids, one in zip(documents, taken, strict=True)]
        return Documents(documents, Ragged.of(learnt), only_flagged=True)

    def _learnt_tokens(self, ids: np.ndarray, text: str, edges: list[int]) -> np.ndarray:
        """A token that straddles the edge of a reply counts as part of it."""
        places = self._places_from_nearby_text(ids, text, edges) or self._places_from_prefixes(ids, text, edges)
        learnt = np.zeros(len(ids), bool)
        for (start, _), (stop, straddles) in zip(places[::2], places[1::2], strict=True):
            learnt[start : stop + straddles] = True
        return learnt

    def _places_from_prefixes(self, ids: np.ndarray, text: str, edges: list[int]) -> list[tuple[int, bool]]:
        """For each edge, the tokens wholly before it and whether the next straddles it. No offsets are needed."""
        prefixes = self._tokenizer.encode([text[:edge] for edge in edges]) if edges else []
        return [(shared := common_prefix(prefix, ids), shared < len(prefix)) for prefix in prefixes]

    def _places_from_nearby_text(self, ids: np.ndarray, text: str, edges: list[int]) -> list[tuple[int, bool]]:
        """The same in linear time, from the tokens that each stretch adds to the text before it; [] if unsure."""
        stretches = itertools.pairwise([0, *edges, len(text)])
        texts = [text[max(start - _CONTEXT_CHARACTERS, 0) : end] for start, stop in stretches for end in (start, stop)]
        encoded, places, count = list(self._tokenizer.encode(texts)), [], 0
        for context, extended in zip(encoded[::2], encoded[1::2], strict=True):
            count += len(extended) - len(context)
            tail = extended[-_COMPARED_TOKENS:]
            shared = common_prefix(tail, ids[max(count - len(tail), 0) : count])
            if len(tail) and not shared:
                return []
            places.append((count - len(tail) + shared, shared < len(tail)))
        return places[:-1] if places[-1] == (len(ids), False) else []
