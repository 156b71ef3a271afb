"""Supervised fine-tuning: a record is a conversation."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, Ragged, common_prefix, describe, warn_once
from ..config import TaskSettings, TemplateSettings
from ..formats import Record
from ..tokenizers import HuggingFace, Tokenizer, TokenizerLoader
from .causal import CausalRows
from .chat_template import ChatTemplate, find_templates
from .columns import BadRecordError, MisfitError, as_text
from .conversation import Conversation, ConversationParser
from .replies import Reply, ReplyFinder, ReplyNotFound
from .task import LEARNT, TOKENS, Documents, RowFormat, Task, TaskInputs, Values

_CONTEXT_CHARACTERS = 64
_COMPARED_TOKENS = 4


class RenderedChat(NamedTuple):
    text: str
    edges: list[int]  # where each stretch of the text that is learnt starts and stops


class _Templates(NamedTuple):
    """Each mapping has `default`, and perhaps `tool_use`."""

    texts: dict[str, str]
    compiled: dict[str, ChatTemplate]
    replies: dict[str, ReplyFinder]  # empty if every token is learnt


@functools.lru_cache(maxsize=1)  # All sources share them.
def _load_templates(settings: TemplateSettings, tokenizer: TokenizerLoader) -> _Templates:
    if not isinstance(reference := tokenizer.reference, HuggingFace):
        raise ConfigError("use_sft=true needs tokenizer_type=huggingface, which knows a template's special tokens.")
    name, texts = find_templates(settings, tokenizer)
    compiled = {key: ChatTemplate(text, name, reference.settings, key == "tool_use") for key, text in texts.items()}
    searched = compiled if settings.completion_only else {}
    replies = {key: ReplyFinder(each, reference.stops(), reference.specials) for key, each in searched.items()}
    return _Templates(texts, compiled, replies)


class SftTask(Task):
    holds_the_gil = True
    parser_type = ConversationParser

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        if not inputs.tokenizes:
            key = inputs.spec.tokenize_key
            raise ConfigError(f"use_sft=true renders conversations as text, so it needs {key}=true.")
        self._conversations, self._tokenizer = self.parser_type(inputs), inputs.tokenizer.fastest
        self.template_texts, self._templates, self._replies = _load_templates(
            inputs.settings.template, inputs.tokenizer
        )

    @staticmethod
    def row_format(settings: TaskSettings) -> RowFormat:
        return CausalRows(settings.row_length)

    def read(self, record: Record) -> RenderedChat | None:
        conversation = self._conversations.parse(record)
        if not conversation.messages:
            return None
        learnt, tools = self._learnt_messages(conversation), conversation.tools
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        template, spans = self._templates[name], list[Reply]()
        try:
            template.warn_of_dropped_parts(conversation.messages, tools)
            messages = template.adapt(conversation.messages)
            text = template.render(messages, tools)
            if self._replies:
                text, spans = self._replies[name].find(messages, tools, text)
        except ConfigError:
            raise
        except ReplyNotFound as error:
            raise MisfitError(f"cannot be masked. {template.name} {error}. Set another template") from None
        except Exception as error:
            raise BadRecordError(f"is refused by the chat template ({describe(error)})") from None
        edges = [edge for index, start, stop in spans if index in learnt for edge in (start, stop)]
        return RenderedChat(as_text(text, self._conversations.columns[0], self.inputs.spec), edges)

    def _learnt_messages(self, conversation: Conversation) -> set[int]:
        weights = {i: m.get("weight", 1) for i, m in enumerate(conversation.messages) if m["role"] == "assistant"}
        if not self._replies:
            if any(weight != 1 for weight in weights.values()):
                warn_once("A reply's weight has no effect without sft_train_on_completion_only=true.")
        elif not weights:
            raise MisfitError("has no message with the role 'assistant', so nothing in it would be learnt")
        elif others := [weight for weight in weights.values() if weight not in (0, 1)]:
            raise MisfitError(f"has a reply with the weight {others[0]!r}, but only 0 and 1 are supported")
        return {i for i, weight in weights.items() if weight and i >= conversation.history}

    def encode(self, values: Values) -> Documents:
        tokens = Ragged.of(self._tokenizer.encode([chat.text for chat in values]))
        if not self._replies:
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
