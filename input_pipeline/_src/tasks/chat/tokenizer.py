"""The tokenizer as users and their tasks see it, with the run's chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...config import TemplateSettings
from ...rows import BadRecordError
from ...tokenizers import RunTokenizer, TokenizerLoader
from .columns import ARGUMENTS
from .conversations import Conversation, variables_of
from .messages import MALFORMED, messages_of, tools_of
from .renderer import renderer_of
from .template_files import find_templates, has_template


class ChatTokenizer(RunTokenizer):
    """The run's tokenizer, which also writes chats as the run's own sources do."""

    def __init__(self, loader: TokenizerLoader, template: TemplateSettings) -> None:
        super().__init__(loader)
        self._template = template

    @property
    def chat_template(self) -> str | None:
        """The text of the config's template, or else of the tokenizer's. None if there is none."""
        if not has_template(self._template, self._loader):
            return None
        return find_templates(self._template, self._loader).texts["default"]

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Any = None,
        add_generation_prompt: bool = False,
        tokenize: bool = False,
        **variables: Any,
    ) -> Any:
        """Returns the text of a chat, or with `tokenize` its ids.

        Args:
            messages: in any shape that a record may store them in.
            tools: the tools that the assistant may call.
            add_generation_prompt: whether the text ends with the start of the assistant's reply.
            tokenize: whether to give the ids.
            **variables: for the template, on top of `chat_template_kwargs`.

        Raises:
            DataError: if the template refuses the chat, or leaves out a part of it that
                `chat_ignore` does not name.
        """
        try:
            conversation = Conversation(
                messages=messages_of(messages),
                tools=tools_of(tools),
                arguments=json.dumps(variables_of({ARGUMENTS: variables})),
            )
        except MALFORMED:
            raise BadRecordError(
                "gives apply_chat_template no list of messages, each with a role and content, or "
                "tools that are no list"
            ) from None
        chat_format = renderer_of(self._template, self._loader).format_of(conversation)
        text = chat_format.text(conversation, add_generation_prompt)
        if tokenize:
            return self.encode(text)
        return text
