"""Finds a run's chat templates, and learns by trying what each wants of a message and what it leaves out."""

import json
from collections.abc import Callable

from ..base import ConfigError, Json, redact, warn_once
from ..config import TemplateSettings
from ..tokenizers import TokenizerLoader
from .sandbox import compile_template

Message = dict[str, Json]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PROBE = "Probe7"  # stands for the part of a conversation that we look for
QUESTION = {"role": "user", "content": "Question1"}
ANSWER = {"role": "assistant", "content": "Answer2"}
RESULT = {"role": "tool", "name": "function3", "tool_call_id": "call00004", "content": "Result5"}


def call_of(name: str = "function3", content: str = "") -> Message:
    function = {"name": name, "arguments": {"key": "Value6"}}
    calls = [{"type": "function", "id": RESULT["tool_call_id"], "function": function}]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def tools_of(name: str = "function3") -> list[dict[str, Json]]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}, "required": ["key"]}
    return [{"type": "function", "function": {"name": name, "description": "b", "parameters": parameters}}]


def find_templates(settings: TemplateSettings, tokenizer: TokenizerLoader) -> tuple[str, dict[str, str]]:
    """What to call the template in messages, and its text under `default` and, if there is one, `tool_use`."""
    if settings.text:
        return "The given chat template", {"default": settings.text}
    if path := settings.path:
        if (data := tokenizer.read_file(path)) is None:
            raise ConfigError(f"chat_template_path={path!r} does not exist. Check the path.")
        try:
            found = json.loads(data)["chat_template"] if path.endswith(".json") else data.decode("utf-8-sig")
            return f"The chat template {redact(path)}", {"default": _by_name(found)["default"]} | _by_name(found)
        except (ValueError, KeyError, TypeError):
            raise ConfigError(
                f"chat_template_path={path!r} must be UTF-8 text, or JSON with a chat_template."
            ) from None
    files = tokenizer.files
    own = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    templates = {name: data.decode() for name, file in own.items() if (data := files.beside(file))}
    if "default" not in templates:
        templates = _by_name(files.settings().get("chat_template") or []) | templates
    if "default" not in templates:
        raise ConfigError(f"The tokenizer {files.path} has no chat template. Set chat_template or chat_template_path.")
    return f"The chat template of {redact(files.path)}", templates


def _by_name(found: str | list[dict[str, str]]) -> dict[str, str]:
    named = {"default": found} if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}
    return {name: named[name] for name in ("default", "tool_use") if name in named}


class ChatTemplate:
    """`for_tools` says that it is used only for conversations that have tools."""

    def __init__(
        self, source: str, name: str, settings: dict[str, Json], for_tools: bool = False, arguments: Json = None
    ) -> None:
        for key in arguments or ():
            if key not in source:
                warn_once(f"{name} does not use {key!r} of chat_template_kwargs.")
        self.name, self.own_tools = name, tools_of() if for_tools else None
        self._checked: set[str] = set()
        self._wants_null_content = self._wants_text_arguments = False
        self._wants_parts = self._reads_parts = True
        try:
            self.render: Callable[..., str] = compile_template(source, name, settings, arguments or {})
            answer = {"role": "assistant", "content": PROBE}
            self._reads_parts = self._shows([QUESTION, answer], but="'text'")
            self._wants_parts = False
            self._wants_parts = self._reads_parts and not self._shows([QUESTION, answer])
            plain = self.render(self.adapt([QUESTION, answer]), self.own_tools)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"{name} fails on a plain question and answer: {error}. Mend it.") from None
        if PROBE not in plain:
            raise ConfigError(f"{name} leaves out the assistant's replies. Set chat_template to another.")
        for null, text in ((False, False), (False, True), (True, False), (True, True), (False, False)):
            self._wants_null_content, self._wants_text_arguments = null, text
            if self._shows([QUESTION, call_of(PROBE)], tools_of()):
                break

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The messages, with content and arguments in the form that this template reads."""
        return [self._adapt(dict(message)) for message in messages]

    def _adapt(self, message: Message) -> Message:
        content = message["content"]
        if is_parts(content) and not self._wants_parts and (len(content) == 1 or not self._reads_parts):
            message["content"] = "".join(part["text"] for part in content)
        elif isinstance(content, str) and self._wants_parts:
            message["content"] = [{"type": "text", "text": content}]
        if "tool_calls" in message:
            if self._wants_null_content and not message["content"]:
                message["content"] = None
            if self._wants_text_arguments:
                message["tool_calls"] = [with_field(call, "arguments", _as_json) for call in message["tool_calls"]]
        return message

    def attempt(self, messages: list[Message], tools: Json = None, prompt: bool = False) -> str:
        """The text of a made-up conversation, or "" if the template refuses it."""
        try:
            return self.render(self.adapt(messages), tools or self.own_tools, prompt)
        except ConfigError:
            raise
        except Exception:
            return ""

    def _shows(self, messages: list[Message], tools: Json = None, but: str = "\0") -> bool:
        return PROBE in (text := self.attempt(messages, tools)) and but not in text

    def warn_of_dropped_parts(self, messages: list[Message], tools: Json) -> None:
        """Once for each kind of thing that a conversation has and that the template would not write."""
        if tools:
            self._check("tools", lambda: [QUESTION, ANSWER], tools_of(PROBE))
        for message in messages:
            if (role := message["role"]) == "tool":
                self._check("a tool's results", lambda: [QUESTION, call_of(), RESULT | {"content": PROBE}, ANSWER])
            elif role not in ("user", "assistant"):
                first = {"role": role, "content": PROBE}
                self._check(f"messages with the role {role!r}", lambda first=first: [first, QUESTION, ANSWER])
            if "tool_calls" in message:
                self._check("tool_calls", lambda: [QUESTION, call_of(PROBE)])
                if message["content"]:
                    self._check("the content beside tool_calls", lambda: [QUESTION, call_of(content=PROBE)])
            for key in filter(message.get, REASONING_KEYS):
                self._check(f"a reply's {key!r}", lambda key=key: [QUESTION, ANSWER | {key: PROBE}])

    def _check(self, what: str, conversation: Callable[..., list[Message]], tools: Json = None) -> None:
        if what not in self._checked:
            self._checked.add(what)
            if (text := self.attempt(conversation(), tools)) and PROBE not in text:
                warn_once(f"{self.name} leaves out {what}, which the data has. Change the data or the template.")


def is_parts(content: Json) -> bool:
    """Whether content is a list of typed parts, and not a tool's result that happens to be a list."""
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def with_field(call: Json, key: str, change: Callable[[Json], Json]) -> Json:
    """A tool call with one of its function's fields changed."""
    if isinstance(call.get("function"), dict):
        return call | {"function": with_field(call["function"], key, change)}
    return call | {key: change(call[key])} if key in call else call


def _as_json(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
