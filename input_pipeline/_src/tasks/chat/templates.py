"""Renders conversations with one template, in the spelling that this template reads."""

import dataclasses
import itertools
import json
from collections.abc import Mapping

from ...base import ConfigError, Json
from .messages import (
    REASONING,
    REASONING_KEYS,
    RESULT_ROLES,
    Message,
    function_of,
    is_text_parts,
    with_field,
)
from .samples import ANSWER, PROBE, QUESTION, RESULT, sample_call, sample_tools
from .sandbox import compile_template


@dataclasses.dataclass
class _Spelling:
    """How a template wants what the one form holds. The defaults change nothing."""

    wants_parts: bool = False  # Text must be a list of parts.
    reads_parts: bool = True
    wants_null_content: bool = False  # beside calls
    wants_text_arguments: bool = False
    wants_wrapped_calls: bool = False  # The name and arguments must lie under "function".
    wants_wrapped_tools: bool = False
    wants_system_for_developer: bool = False
    reasoning_keys: tuple[str, ...] = (REASONING,)
    results_as_text: tuple[type, ...] = ()  # the types of result that must be JSON text


class ChatTemplate:
    """A compiled template. With `for_tools`, it serves only conversations that have tools."""

    def __init__(
        self,
        source: str,
        name: str,
        settings: dict[str, Json],
        for_tools: bool = False,
        arguments: Mapping[str, Json] | None = None,
    ) -> None:
        self.source = source
        self.name = name
        self.own_tools = sample_tools() if for_tools else None  # for made-up conversations
        self._spelling = _Spelling()
        try:
            self._render = compile_template(source, name, settings, arguments or {})
            self._learn_content()
            plain = self.render(self.adapt([QUESTION, ANSWER]), self.own_tools)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{name} fails on a plain question and answer: {error}. Mend it."
            ) from None
        if ANSWER["content"] not in plain:
            raise ConfigError(
                f"{name} leaves out the assistant's replies. Set chat_template to another."
            )
        self._learn_calls()
        self._learn_results()
        self._learn_reasoning()
        self._learn_preamble()

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Messages of the one form, in this template's spelling."""
        return [self._adapt(dict(message)) for message in messages]

    def render(
        self,
        messages: list[Message],
        tools: Json = None,
        prompt: bool = False,
        variables: Mapping[str, Json] | None = None,
    ) -> str:
        """Renders adapted messages.

        `prompt` adds the generation prompt, and `variables` go over the template's own.
        """
        if tools and self._spelling.wants_wrapped_tools:
            tools = [_wrapped_tool(tool) for tool in tools]
        return self._render(messages, tools, prompt, variables)

    def attempt(
        self,
        messages: list[Message],
        tools: Json = None,
        prompt: bool = False,
        variables: Mapping[str, Json] | None = None,
    ) -> str:
        """Renders a made-up conversation, and gives "" if the template refuses it."""
        try:
            return self.render(self.adapt(messages), tools or self.own_tools, prompt, variables)
        except ConfigError:
            raise
        except Exception:
            return ""

    def _adapt(self, message: Message) -> Message:
        spelling = self._spelling
        message["content"] = self._adapt_content(message)
        if spelling.wants_system_for_developer and message["role"] == "developer":
            message["role"] = "system"
        if message.get(REASONING):
            message |= dict.fromkeys(spelling.reasoning_keys, message.pop(REASONING))
        if "tool_calls" in message:
            message["tool_calls"] = [self._adapt_call(call) for call in message["tool_calls"]]
            if spelling.wants_null_content and not message["content"]:
                message["content"] = None
        return message

    def _adapt_content(self, message: Message) -> Json:
        spelling = self._spelling
        content = message["content"]
        if is_text_parts(content):
            keeps_parts = spelling.wants_parts or (spelling.reads_parts and len(content) != 1)
            return content if keeps_parts else "".join(part["text"] for part in content)
        if message["role"] in RESULT_ROLES and isinstance(content, spelling.results_as_text):
            content = _as_json(content)
        if spelling.wants_parts and isinstance(content, str):
            return [{"type": "text", "text": content}]
        return content

    def _adapt_call(self, call: Json) -> Json:
        if self._spelling.wants_wrapped_calls and function_of(call) is call:
            function = {key: value for key, value in call.items() if key not in ("id", "type")}
            call = call | {"type": "function", "function": function}
        if self._spelling.wants_text_arguments:
            call = with_field(call, "arguments", _as_json)
        return call

    def _shows_probe(self, messages: list[Message], tools: Json = None) -> bool:
        return PROBE in self.attempt(messages, tools)

    def _learn_content(self) -> None:
        chat = [QUESTION, ANSWER | {"content": PROBE}]
        reads_text = self._shows_probe(chat)
        self._spelling.wants_parts = True
        text = self.attempt(chat)
        shows_repr = "'text'" in text  # Python's own spelling of the parts
        self._spelling.reads_parts = PROBE in text and not shows_repr
        self._spelling.wants_parts = self._spelling.reads_parts and not reads_text

    def _learn_calls(self) -> None:
        reply = sample_call(PROBE)
        for null_content, text_arguments in itertools.product((False, True), repeat=2):
            self._spelling.wants_null_content = null_content
            self._spelling.wants_text_arguments = text_arguments
            if self._shows_probe([QUESTION, reply], sample_tools()):
                bare = reply | {
                    "tool_calls": [
                        function_of(call) | {"id": call["id"]} for call in reply["tool_calls"]
                    ]
                }
                self._spelling.wants_wrapped_calls = not self._shows_probe(
                    [QUESTION, bare], sample_tools()
                )
                return
        self._spelling.wants_null_content = False
        self._spelling.wants_text_arguments = False

    def _learn_results(self) -> None:
        number = 70707
        hidden: list[type] = []
        for types, content in (
            ((dict,), {"key": number}),
            ((list,), [{"key": number}]),
            ((int, float), number),
        ):
            chat = [QUESTION, sample_call(), RESULT | {"content": content}, ANSWER]
            if str(number) not in self.attempt(chat, sample_tools()):
                hidden.extend(types)
        self._spelling.results_as_text = tuple(hidden)

    def _learn_reasoning(self) -> None:
        """If no key shows here, one may yet show elsewhere, so then the template gets them all."""
        for key in REASONING_KEYS:
            self._spelling.reasoning_keys = (key,)
            if self._shows_probe([QUESTION, ANSWER | {REASONING: PROBE}]):
                return
        self._spelling.reasoning_keys = REASONING_KEYS

    def _learn_preamble(self) -> None:
        bare_tools = [function_of(tool) for tool in sample_tools(PROBE)]
        self._spelling.wants_wrapped_tools = not self._shows_probe([QUESTION, ANSWER], bare_tools)
        developer = {"role": "developer", "content": PROBE}
        self._spelling.wants_system_for_developer = not self._shows_probe(
            [developer, QUESTION, ANSWER]
        )


def _wrapped_tool(tool: Json) -> Json:
    """A tool in OpenAI's form. Anthropic's has its parameters under `input_schema`."""
    if not isinstance(tool, dict) or function_of(tool) is not tool:
        return tool
    function = {key: value for key, value in tool.items() if key != "type"}
    if "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    return {"type": "function", "function": function}


def _as_json(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
