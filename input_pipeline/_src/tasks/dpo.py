"""Direct preference optimization: a record is a prompt with a chosen and a rejected reply."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base import ConfigError, Ragged, common_prefix
from ..config import TaskSettings
from ..formats import Record
from ..rows import TOKENS, Array, Documents, Field, MismatchError, RowFormat
from ..tokenizers import HuggingFace
from .chat.columns import HISTORY, SYSTEM, TOOLS, PairColumns, pair_columns
from .chat.conversations import ConversationReader, is_blank, with_json_chats
from .chat.coverage import check_ignored
from .chat.messages import Message
from .chat.renderer import renderer_of
from .chat.template_files import find_templates
from .columns import TokenColumns, as_text
from .task import Task, Values

_MASK = "mask"
_CHAT_COLUMNS = {
    SYSTEM: "system",
    HISTORY: "content",
    TOOLS: "tools",
}  # each with its name in chat_ignore


class PairRows(RowFormat):
    """The prompt padded on the left, then both replies padded on the right."""

    def __init__(self, row_length: int, prompt_length: int) -> None:
        length = 2 * row_length - prompt_length
        super().__init__(length, Field(_MASK))
        self.parts = {
            "prompt": slice(0, prompt_length),
            "chosen": slice(prompt_length, row_length),
            "rejected": slice(row_length, length),
        }

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        kinds = {"ids": fields[TOKENS], "mask": fields[_MASK]}
        return {
            f"{name}_{kind}": kinds[kind][:, part]
            for name, part in self.parts.items()
            for kind in kinds
        }

    def real_and_learnt(
        self, row: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        real = row[_MASK][0] > 0
        learnt = np.arange(self.length) >= self.parts["prompt"].stop
        return real, learnt


class _Pair(NamedTuple):
    """A record's texts or ids. The replies of a "text" or a "chat" begin with the prompt."""

    form: Literal["ids", "text", "chat"]
    prompt: Any  # None if it is whatever the two replies share
    chosen: Any
    rejected: Any


class _PairIds(NamedTuple):
    prompt: np.ndarray
    chosen: np.ndarray
    rejected: np.ndarray


class DpoTask(Task):
    """A document is a whole row."""

    is_random = False
    holds_the_gil = False

    def setup(self) -> None:
        inputs = self.inputs
        check_ignored(inputs.settings.template.ignored)
        self._reader = ConversationReader(inputs)
        self._tokens = TokenColumns(inputs)
        self._rows = self.row_format(inputs.settings)
        self._columns = None if self._reader.formatter else pair_columns(inputs.spec)
        if inputs.tokenizes and isinstance(inputs.tokenizer.reference, HuggingFace):
            # Plain texts need no template. A worker can use only the files that have been read here.
            with contextlib.suppress(ConfigError):
                self.template_texts = find_templates(
                    inputs.settings.template, inputs.tokenizer
                ).fingerprinted

    def row_format(self, settings: TaskSettings) -> PairRows:
        return PairRows(settings.row_length, settings.prompt_length)

    def read(self, record: Record, rng: Any) -> _Pair:
        columns = self._columns
        if columns is None:
            record = self._reader.formatted(record)
            columns = self._formatted_columns(record)
        if self.inputs.tokenizes:
            record = with_json_chats(record, columns.names)
            if self._is_chat(record, columns):
                return self._render(record, columns)

        prompt = self._tokens.read(record, columns.prompt) if columns.prompt else None
        chosen = self._tokens.read(record, columns.chosen)
        rejected = self._tokens.read(record, columns.rejected)
        if not self.inputs.tokenizes:
            return _Pair("ids", prompt, chosen, rejected)
        if prompt is None:
            return _Pair("text", None, chosen, rejected)
        return _Pair("text", prompt, f"{prompt}{chosen}", f"{prompt}{rejected}")

    def _formatted_columns(self, record: Record) -> PairColumns:
        """The function gives the usual names, or else those of the config."""
        if "chosen" in record and "rejected" in record:
            prompt = "prompt" if "prompt" in record else ""
            with contextlib.suppress(ConfigError):
                named = pair_columns(self.inputs.spec).prompt
                if not prompt and named in record:
                    prompt = named
            return PairColumns(prompt=prompt, chosen="chosen", rejected="rejected")
        if not all(name in record for name in self.inputs.spec.columns):
            raise MismatchError(
                "gets no 'chosen' and 'rejected' from formatting_func_path. Return a dict with them"
            )
        return pair_columns(self.inputs.spec)

    def _is_chat(self, record: Record, columns: PairColumns) -> bool:
        """Whether a pair goes through the chat template.

        Plain texts do so only if the config names a column that needs it. If that were left to each
        record, one source would mix two formats.
        """
        if any(_holds_messages(record.get(name)) for name in columns.names):
            return True
        spec = self.inputs.spec
        others = [name for name in _CHAT_COLUMNS if name not in columns.names]
        held = [name for name in others if not is_blank(record.get(name)) and record[name] != "[]"]
        is_named = any(name in spec.columns for name in others)
        if columns.prompt and is_named:
            return True
        for name in held:
            if _CHAT_COLUMNS[name] not in self.inputs.settings.template.ignored:
                raise MismatchError(
                    f"has a column {name!r}, which only a chat template can write, but its pair is plain text. "
                    f"Name it and a prompt in {spec.columns_key} to use the template, or set "
                    f"chat_ignore=[{_CHAT_COLUMNS[name]}] to train without it"
                )
        return False

    def _render(self, record: Record, columns: PairColumns) -> _Pair:
        given = self._reader.side(record, "user", columns.prompt) if columns.prompt else []
        chosen = self._reader.side(record, "assistant", columns.chosen)
        rejected = self._reader.side(record, "assistant", columns.rejected)
        shared, chosen, rejected = _split(given, chosen, rejected)
        others = {name: value for name, value in record.items() if name not in columns.names}
        prompt = self._reader.conversation(others, shared, [])
        chat_format = renderer_of(self.inputs.settings.template, self.inputs.tokenizer).format_of(
            prompt
        )
        texts = chat_format.pair_texts(prompt, chosen, rejected)
        return _Pair("chat", *(as_text(text, columns.chosen, self.inputs.spec) for text in texts))

    def _ids(self, pairs: list[_Pair]) -> list[_PairIds]:
        """Each pair's ids. Those of one form are tokenized together."""
        found = {}
        for form in ("ids", "text", "chat"):
            rows = [row for row, pair in enumerate(pairs) if pair.form == form]
            with_prompt = [row for row in rows if pairs[row].prompt is not None]
            # A template writes its own special tokens, and none stands between a prompt and its reply.
            is_text = form == "text"
            prompt_ids = self._encode(
                [pairs[row].prompt for row in with_prompt], "prompt", is_text, False
            )
            prompts = dict(zip(with_prompt, prompt_ids, strict=True))
            chosen = self._encode([pairs[row].chosen for row in rows], "chosen", is_text, is_text)
            rejected = self._encode(
                [pairs[row].rejected for row in rows], "rejected", is_text, is_text
            )
            for row, first, second in zip(rows, chosen, rejected, strict=True):
                if form == "ids" and row in prompts:
                    found[row] = _PairIds(prompts[row], first, second)
                else:
                    found[row] = _cut_after_prompt(prompts.get(row, first), first, second)
        return [found[row] for row in range(len(pairs))]

    def _encode(self, values: Values, part: str, opens: bool, closes: bool) -> list[np.ndarray]:
        column = getattr(self._columns, part, "") or part
        return list(self._tokens.encode(values, column, opens, closes)) if values else []

    def encode(self, values: Values) -> Documents:
        prompt, chosen, rejected = self._rows.parts.values()
        reply_length = chosen.stop - chosen.start
        ids = np.zeros((len(values), self._rows.length), np.int32)
        is_real = np.zeros(ids.shape, bool)
        trimmed = np.zeros((len(values), 2), np.int64)
        is_spoilt = np.zeros(len(values), bool)
        for row, whole in enumerate(self._ids(values)):
            kept = _PairIds(
                whole.prompt[-prompt.stop :],
                whole.chosen[:reply_length],
                whole.rejected[:reply_length],
            )
            starts = (prompt.stop - len(kept.prompt), chosen.start, rejected.start)
            for start, part in zip(starts, kept, strict=True):
                ids[row, start : start + len(part)] = part
                is_real[row, start : start + len(part)] = True
            kept_count = sum(map(len, kept))
            trimmed[row] = (self._rows.length - kept_count, sum(map(len, whole)) - kept_count)
            if max(len(whole.chosen), len(whole.rejected)) > reply_length:
                is_spoilt[row] = np.array_equal(kept.chosen, kept.rejected)
        offsets = np.arange(len(values) + 1) * self._rows.length
        fields = {
            TOKENS: Ragged.cut(ids.ravel(), offsets),
            _MASK: Ragged.cut(is_real.ravel(), offsets),
        }
        return Documents(fields=fields, trimmed=trimmed, is_spoilt=is_spoilt)


def _holds_messages(value: object) -> bool:
    if isinstance(value, list) and value:
        return isinstance(value[0], Mapping)
    return isinstance(value, Mapping)


def _cut_after_prompt(prompt: np.ndarray, chosen: np.ndarray, rejected: np.ndarray) -> _PairIds:
    """Splits two whole sequences where the first of them stops following the prompt."""
    shared = min(common_prefix(prompt, chosen), common_prefix(prompt, rejected))
    return _PairIds(prompt[:shared], chosen[shared:], rejected[shared:])


def _split(
    given: list[Message], chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], ...]:
    """The prompt and the two replies. Whole conversations hold the prompt as the messages they share."""
    if not chosen or not rejected:
        raise MismatchError("has a reply with no messages")
    repeats_prompt = all(
        len(reply) > len(given) and reply[: len(given)] == given for reply in (chosen, rejected)
    )
    if given and not repeats_prompt and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return given, chosen, rejected
    most = min(len(chosen), len(rejected)) - 1
    count = next((index for index in range(most) if chosen[index] != rejected[index]), most)
    said = [(message["role"], message["content"]) for message in chosen[:count]]
    if not count or any((message["role"], message["content"]) not in said for message in given):
        raise MismatchError(
            "has replies that are neither the assistant's alone, nor conversations that share its prompt"
        )
    return chosen[:count], chosen[count:], rejected[count:]
