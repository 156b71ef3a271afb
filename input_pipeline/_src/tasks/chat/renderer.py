"""Turns conversations into texts, and says which spans of them are learnt."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ...base import ConfigError, Json, describe, warn_once
from ...config import TemplateSettings
from ...rows import BadRecordError, MismatchError
from ...tokenizers import HuggingFace, TokenizerLoader
from .columns import DOCUMENTS
from .conversations import Conversation
from .coverage import CoverageCheck, advice_on
from .messages import Message, carries_loss, is_text_parts
from .removals import REMOVALS, Removal
from .replies import Reply, ReplyFinder, ReplyNotFound
from .samples import ANSWER, QUESTION
from .template_files import find_templates
from .templates import ChatTemplate

_KEPT_VARIANTS = 256  # sets of `chat_template_kwargs`
_Written = TypeVar("_Written")


class _TemplateRefusal(Exception):
    """The template raised at a conversation."""


class Span(NamedTuple):
    """A range of characters in a text."""

    start: int
    stop: int


class ChatDocument(NamedTuple):
    """The text of a chat, or of its beginning, and what is learnt of it."""

    text: str
    learnt: list[Span] | None = None  # None if all of it is learnt
    reply_ends: Sequence[int] = ()


class ChatFormat:
    """Writes conversations with one template and one set of its variables.

    `stops` are the tokens that end generation, and `specials` all that stand for themselves.
    """

    def __init__(
        self,
        template: ChatTemplate,
        stops: Sequence[str],
        specials: Sequence[str],
        ignored: Sequence[str] = (),
    ) -> None:
        self._template = template
        self._stops = stops
        self._specials = specials
        self._ignored = ignored
        self._coverage = CoverageCheck(template, ignored)
        self._own_endings = _own_endings(template, stops, specials)
        self._finder: ReplyFinder | None = None

    def finder(self) -> ReplyFinder:
        """Makes the finder when first needed. A run that learns every token needs none."""
        if self._finder is None:
            self._finder = ReplyFinder(self._template, self._stops, self._specials)
        return self._finder

    def documents(
        self, conversation: Conversation, replies_only: bool, ends_replies: bool = False
    ) -> list[ChatDocument]:
        """The documents of a conversation for SFT. `ends_replies` asks for their `reply_ends`."""
        conversation = self._without_own_endings(conversation)
        return self._write(
            lambda remove: self._documents(remove(conversation), replies_only, ends_replies)
        )

    def pair_texts(
        self, prompt: Conversation, chosen: list[Message], rejected: list[Message]
    ) -> list[str]:
        """The text of a prompt for DPO, and of the whole conversation with each reply."""
        wholes = [prompt._replace(messages=prompt.messages + reply) for reply in (chosen, rejected)]
        conversations = [self._without_own_endings(each) for each in (prompt, *wholes)]
        return self._write(lambda remove: self._pair_texts(*map(remove, conversations)))

    def text(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        """The text of a conversation as the model sees it when it is served."""
        conversation = self._without_own_endings(conversation)
        return self._write(lambda remove: self._text(remove(conversation), add_generation_prompt))

    def _text(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        self._coverage.check(conversation, learnt=frozenset(), may_split=False)
        messages = self._template.adapt(conversation.messages)
        return self._template.render(messages, conversation.tools, add_generation_prompt)

    def _documents(
        self, conversation: Conversation, replies_only: bool, ends_replies: bool
    ) -> list[ChatDocument]:
        replies = [
            index
            for index, message in enumerate(conversation.messages)
            if message["role"] == "assistant"
        ]
        learnt = frozenset(index for index in replies if carries_loss(conversation.messages[index]))
        if replies_only:
            self._coverage.check_roles(conversation)
            _check_has_reply(replies)
            learnt = learnt.difference(conversation.context)
        else:
            _check_prompts_carry_loss(conversation.messages)
        coverage = self._coverage.check(conversation, learnt)
        learnt -= coverage.blank  # An empty reply is not what the record says.
        is_all_learnt = (
            not replies_only and len(learnt) == len(replies) and len(coverage.documents) == 1
        )

        messages = self._template.adapt(conversation.messages)
        if is_all_learnt and not ends_replies:
            return [ChatDocument(self._template.render(messages, conversation.tools))]
        documents: list[ChatDocument] = []
        for new in coverage.documents:
            if replies_only and documents and learnt.isdisjoint(new):
                continue
            text = self._template.render(messages[: new.stop], conversation.tools)
            text_with_stop, found = self.finder().find(
                messages[: new.stop], conversation.tools, text
            )
            if replies_only or new.stop < len(messages):
                text = text_with_stop
            if replies_only:
                own = learnt.intersection(new)
                spans = [Span(reply.start, reply.stop) for reply in found if reply.message in own]
            else:
                spans = _all_but_context(len(text), found, new.start, learnt)
            ends = _reply_ends(len(text), found) if ends_replies else []
            documents.append(
                ChatDocument(text=text, learnt=None if is_all_learnt else spans, reply_ends=ends)
            )
        return documents

    def _pair_texts(self, prompt: Conversation, *wholes: Conversation) -> list[str]:
        template = self._template
        asks = prompt.messages[-1]["role"] != "assistant"
        texts = [template.render(template.adapt(prompt.messages), prompt.tools, asks)]
        for whole in wholes:
            replies = frozenset(range(len(prompt.messages), len(whole.messages)))
            self._coverage.check(whole, replies, may_split=False)
            texts.append(template.render(template.adapt(whole.messages), whole.tools))
        return texts

    def _write(self, write: Callable[[Removal], _Written]) -> _Written:
        """Runs `write`, which is given what to remove from its conversations.

        Some templates raise at a part where others leave it out, and `chat_ignore` settles both.
        """
        try:
            return self._attempt(write, lambda conversation: conversation)
        except _TemplateRefusal as refusal:
            problem = f"is refused by the chat template ({refusal})"
        for kinds, removal in REMOVALS:
            is_ignored = all(kind in self._ignored for kind in kinds)
            try:
                written = self._attempt(write, removal)
                if is_ignored:
                    return written
            except _TemplateRefusal:
                continue
            except MismatchError:
                if is_ignored:
                    raise
            raise MismatchError(f"{problem}. {advice_on(self._ignored, kinds)}")
        raise BadRecordError(problem)

    def _attempt(self, write: Callable[[Removal], _Written], removal: Removal) -> _Written:
        try:
            return write(removal)
        except (ConfigError, BadRecordError):
            raise
        except ReplyNotFound as error:
            raise MismatchError(
                f"cannot be masked. {self._template.name} {error}. Set another template"
            ) from None
        except Exception as error:
            raise _TemplateRefusal(describe(error)) from None

    def _without_own_endings(self, conversation: Conversation) -> Conversation:
        """Takes from each reply the stop tokens at its end, if the template writes one itself."""
        messages = [
            self._without_own_ending(m) if m["role"] == "assistant" else m
            for m in conversation.messages
        ]
        return conversation._replace(messages=messages)

    def _without_own_ending(self, reply: Message) -> Message:
        content = reply["content"]
        if isinstance(content, str):
            text = _without_endings(content, self._own_endings)
            return reply if text is content else reply | {"content": text}
        if content and is_text_parts(content):
            last = content[-1] | {"text": _without_endings(content[-1]["text"], self._own_endings)}
            return reply | {"content": [*content[:-1], last]}
        return reply


class ChatRenderer:
    """Holds a run's templates, and gives each conversation the format that is meant for it."""

    def __init__(self, settings: TemplateSettings, tokenizer: TokenizerLoader) -> None:
        if not isinstance(tokenizer.reference, HuggingFace):
            raise ConfigError(
                "Conversations need tokenizer_type=huggingface, which knows a template's special "
                "tokens."
            )
        self._reference = tokenizer.reference
        self._ignored = settings.ignored
        self.templates = find_templates(settings, tokenizer)
        self._format = functools.lru_cache(_KEPT_VARIANTS)(self._make_format)
        self.usual_formats = [self._format(key, "{}") for key in self.templates.texts]

    def format_of(self, conversation: Conversation) -> ChatFormat:
        has_own_template = conversation.tools is not None and "tool_use" in self.templates.texts
        key = "tool_use" if has_own_template else "default"
        if conversation.arguments == "{}":
            return self._format(key, "{}")
        # A variable that no template reads needs no format of its own.
        return self._format(key, json.dumps(self._used(json.loads(conversation.arguments))))

    def _make_format(self, key: str, own_arguments: str) -> ChatFormat:
        """Compiles the template "default" or "tool_use" with the JSON of a record's variables."""
        arguments = self._used(json.loads(self.templates.arguments)) | json.loads(own_arguments)
        template = ChatTemplate(
            source=self.templates.texts[key],
            name=self.templates.name,
            settings=self._reference.settings,
            for_tools=key == "tool_use",
            arguments=arguments,
        )
        return ChatFormat(
            template, self._reference.stops(), self._reference.specials, self._ignored
        )

    def _used(self, arguments: Mapping[str, Json]) -> dict[str, Json]:
        """Keeps the variables that a template names, and warns of the others."""
        used = {}
        for name, value in arguments.items():
            if any(name in text for text in self.templates.texts.values()):
                used[name] = value
            elif name != DOCUMENTS:
                warn_once(f"{self.templates.name} does not use {name!r} of chat_template_kwargs.")
        return used


renderer_of = functools.lru_cache(maxsize=1)(ChatRenderer)  # All sources share one.


def _check_has_reply(replies: list[int]) -> None:
    if not replies:
        raise MismatchError(
            "has no message with the role 'assistant', so nothing in it would be learnt"
        )


def _check_prompts_carry_loss(messages: list[Message]) -> None:
    """Refuses a prompt that asks for no loss in a run that learns the prompts."""
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and not carries_loss(message):
            raise MismatchError(
                f"asks for no loss on message {index + 1}, which has the role {message['role']!r}, "
                "but prompts are learnt too. Set sft_train_on_completion_only=true"
            )


def _own_endings(
    template: ChatTemplate, stops: Sequence[str], specials: Sequence[str]
) -> tuple[str, ...]:
    """The tokens that a reply need not end with, because the template ends it."""
    ending = template.attempt([QUESTION, ANSWER]).partition(ANSWER["content"])[2].lstrip()
    written = [token for token in (*stops, *specials) if token and ending.startswith(token)]
    if written or any(stop in ending for stop in stops):
        return tuple(filter(None, (*written, *stops)))
    return ()


def _without_endings(text: str, endings: tuple[str, ...]) -> str:
    while text.rstrip().endswith(endings):
        text = text.rstrip()
        text = text.removesuffix(next(ending for ending in endings if text.endswith(ending)))
    return text


def _all_but_context(
    length: int, replies: list[Reply], first_new: int, learnt: frozenset[int]
) -> list[Span]:
    """All of a text but what an earlier document has, and the replies that carry no loss."""
    start = max((reply.stop for reply in replies if reply.message < first_new), default=0)
    spans = []
    for reply in replies:
        if reply.message >= first_new and reply.message not in learnt:
            spans.append(Span(start, reply.start))
            start = reply.stop
    spans.append(Span(start, length))
    return [span for span in spans if span.start < span.stop]


def _reply_ends(length: int, replies: list[Reply]) -> list[int]:
    """A reply may be written in several spans, of which the last one ends it."""
    ends = {reply.message: min(reply.stop, length) for reply in replies}
    return sorted(ends.values())
