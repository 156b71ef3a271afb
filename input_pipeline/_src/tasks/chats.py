"""Renders conversations with the run's chat templates, for SFT and DPO alike."""

import contextlib
import functools
import json
from collections.abc import Iterator

from ..base import ConfigError, Json, describe
from ..config import TemplateSettings
from ..tokenizers import HuggingFace, TokenizerLoader
from .chat_template import ChatTemplate, find_templates
from .conversation import Conversation
from .documents import BadRecordError, MisfitError
from .replies import Reply, ReplyFinder, ReplyNotFound

_KEPT_VARIANTS = 256  # sets of `chat_template_kwargs`


class ChatRenderer:
    def __init__(self, settings: TemplateSettings, tokenizer: TokenizerLoader) -> None:
        if not isinstance(reference := tokenizer.reference, HuggingFace):
            raise ConfigError("Conversations need tokenizer_type=huggingface, which knows a template's special tokens.")
        self._reference, self._arguments, self.finds_replies = reference, settings.arguments, settings.completion_only
        self._name, self.texts = find_templates(settings, tokenizer)
        self.variant = functools.lru_cache(_KEPT_VARIANTS)(self._variant)
        for key in self.texts:
            self.variant(key, "{}")

    def _variant(self, key: str, arguments: str) -> tuple[ChatTemplate, ReplyFinder | None]:
        """`key` is `default` or `tool_use`, and `arguments` is the JSON of a record's own."""
        reference, variables = self._reference, json.loads(self._arguments) | json.loads(arguments)
        template = ChatTemplate(self.texts[key], self._name, reference.settings, key == "tool_use", variables)
        return template, ReplyFinder(template, reference.stops(), reference.specials) if self.finds_replies else None

    def render(self, conversation: Conversation, prompt: bool = False) -> tuple[str, list[Reply]]:
        """The text, and its replies if only those are learnt."""
        tools = conversation.tools
        key = "tool_use" if tools is not None and "tool_use" in self.texts else "default"
        template, replies = self.variant(key, conversation.arguments)
        with _blaming_the_record(template):
            template.warn_of_dropped_parts(conversation.messages, tools)
            messages = template.adapt(conversation.messages)
            text = template.render(messages, tools, prompt)
            return replies.find(messages, tools, text) if replies else (text, [])

    @property
    def fingerprinted(self) -> dict[str, Json]:
        return self.texts | ({"arguments": self._arguments} if self._arguments != "{}" else {})


renderer_of = functools.lru_cache(maxsize=1)(ChatRenderer)  # All sources share one.


@contextlib.contextmanager
def _blaming_the_record(template: ChatTemplate) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except ReplyNotFound as error:
        raise MisfitError(f"cannot be masked. {template.name} {error}. Set another template") from None
    except Exception as error:
        raise BadRecordError(f"is refused by the chat template ({describe(error)})") from None
