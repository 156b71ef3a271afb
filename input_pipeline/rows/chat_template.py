"""Renders chat templates as `transformers` does, in a sandbox, and finds the replies in the result."""

import datetime
import json
import os
import re
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from input_pipeline.config.keys import Config
from input_pipeline.errors import ConfigError
from input_pipeline.rows.tokenizer_files import TokenizerFiles
from input_pipeline.sources.storage import Storage

Message = dict[str, Any]
_STAND_IN = "\ue000\ue001"
_TODAY = datetime.datetime(2024, 7, 26)  # The real date would change the batches from one day to the next.


def find_template(config: Config, files: TokenizerFiles, storage: Storage) -> str:
    if config.chat_template:
        return config.chat_template
    if path := config.chat_template_path:
        if (data := storage.read_if_there(path)) is None:
            raise ConfigError(f"chat_template_path={path!r} does not exist. Check the path.")
        try:
            return json.loads(data)["chat_template"] if path.endswith(".json") else data.decode("utf-8-sig")
        except (ValueError, KeyError, TypeError):
            raise ConfigError(
                f"chat_template_path={path!r} must be UTF-8 text, or JSON with a chat_template."
            ) from None
    template = (files.beside("chat_template.jinja") or b"").decode() or files.settings().get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if not template:
        raise ConfigError(f"The tokenizer {files.path} has no chat template. Set chat_template or chat_template_path.")
    return template


class _Generation(jinja2.ext.Extension):
    """Lets `{% generation %}` through. We find replies in a way that works for templates without it too."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, settings: dict[str, Any], specials: list[str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        variables = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
        variables_and_functions = variables | {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        try:
            self._template = environment.from_string(source, globals=variables_and_functions)
            probe = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}])
        except Exception as error:
            raise ConfigError(f"The chat template fails on a plain question and answer: {error}. Mend it.") from None
        if _STAND_IN not in probe:
            raise ConfigError("The chat template leaves out the assistant's replies. Set chat_template to another.")
        # A turn ends with the first special token after the reply, or else with all that the template puts there.
        ending = probe.rpartition(_STAND_IN)[2]
        special = re.search("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)", ending)
        self._ending = ending[: special.end()] if special else ending

    def render(self, messages: list[Message], tools: Any = None) -> str:
        return self._template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=False)

    def replies(self, messages: list[Message], tools: Any, text: str) -> list[tuple[int, int]]:
        """Where each reply and the end of its turn stand in `text`: what changes when the reply is replaced."""
        spans = []
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                stand_in = {"role": "assistant", "content": _STAND_IN}
                before, found, after = self.render([*messages[:i], stand_in, *messages[i + 1 :]], tools).partition(
                    _STAND_IN
                )
                if found:
                    start = len(before) if text.startswith(before) else len(os.path.commonprefix([text, before]))
                    if not text.endswith(after):
                        after = os.path.commonprefix([text[::-1], after[::-1]])
                    stop = max(start, len(text) - len(after))
                    spans.append((start, stop + (len(self._ending) if text.startswith(self._ending, stop) else 0)))
        return spans
