"""Finds the text of a run's chat templates."""

import json
from typing import NamedTuple

from ...base import ConfigError, Json, redact
from ...config import TemplateSettings
from ...tokenizers import HuggingFace, TokenizerLoader

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class TemplateTexts(NamedTuple):
    name: str  # what errors call it
    texts: dict[str, str]  # under "default" and, if chats with tools have their own, "tool_use"
    arguments: str  # the config's variables for it, as JSON

    @property
    def fingerprinted(self) -> dict[str, str]:
        """All that shapes the tokens, which a state must check."""
        if self.arguments == "{}":
            return self.texts
        return self.texts | {"arguments": self.arguments}


def find_templates(settings: TemplateSettings, tokenizer: TokenizerLoader) -> TemplateTexts:
    """The templates in `chat_template`, else in `chat_template_path`, else the tokenizer's own."""
    if settings.text:
        name = "The given chat template"
        texts = {"default": settings.text}
    elif settings.path:
        name = f"The chat template {redact(settings.path)}"
        texts = _in_file(settings.path, tokenizer)
    else:
        name = f"The chat template of {redact(tokenizer.files.path)}"
        texts = _of_tokenizer(tokenizer)
    return TemplateTexts(name=name, texts=texts, arguments=settings.arguments)


def has_template(settings: TemplateSettings, tokenizer: TokenizerLoader) -> bool:
    """Whether the keys name a template, or the tokenizer comes with one."""
    if settings.text or settings.path:
        return True
    return isinstance(tokenizer.reference, HuggingFace) and "default" in _beside(tokenizer)


def _in_file(path: str, tokenizer: TokenizerLoader) -> dict[str, str]:
    data = tokenizer.read_file(path)
    if data is None:
        raise ConfigError(f"chat_template_path={redact(path)!r} does not exist. Check the path.")
    try:
        if not path.endswith(".json"):
            return {"default": data.decode("utf-8-sig")}
        texts = _by_name(json.loads(data)["chat_template"])
        return {"default": texts["default"]} | texts
    except (ValueError, KeyError, TypeError):
        raise ConfigError(
            f"chat_template_path={redact(path)!r} must be UTF-8 text, or JSON with a chat_template."
        ) from None


def _beside(tokenizer: TokenizerLoader) -> dict[str, str]:
    """Returns the templates in a tokenizer's files, of which there may be none."""
    files = tokenizer.files
    texts = {}
    for key, file in _FILES.items():
        data = files.beside(file)
        if data:
            texts[key] = data.decode()
    if "default" not in texts:
        texts = _by_name(files.settings().get("chat_template") or []) | texts
    return texts


def _of_tokenizer(tokenizer: TokenizerLoader) -> dict[str, str]:
    texts = _beside(tokenizer)
    if "default" not in texts:
        raise ConfigError(
            f"The tokenizer {redact(tokenizer.files.path)} has no chat template. "
            "Set chat_template or chat_template_path."
        )
    return texts


def _by_name(stored: Json) -> dict[str, str]:
    """`transformers` stores one template as text, and several as a list with their names."""
    if isinstance(stored, str):
        return {"default": stored}
    named = {entry["name"]: entry["template"] for entry in stored}
    return {key: named[key] for key in _FILES if key in named}
