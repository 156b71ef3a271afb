"""Finds what the assistant generates in a rendered conversation, by one rule for all templates.

The conversation is rendered a second time with marks in what each message says, which shows where the template put
it. A reply then starts where the generation prompt before it ends, and ends with the first stop token after it.
"""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..base import ConfigError, Json, warn_once
from .chat_template import (
    ANSWER,
    PROBE,
    QUESTION,
    REASONING_KEYS,
    RESULT,
    ChatTemplate,
    Message,
    call_of,
    is_parts,
    tools_of,
    with_field,
)

_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
_EDGE = re.compile(rf"(?:\s|{_TAG})*")  # Templates trim spaces and look for tags, so marks go inside both.
_REVERSED_EDGE = re.compile(r"(?:\s|>[^<>\s]{1,40}<|\][A-Z_]{1,40}/?\[)*")
_MARK = re.compile(r"@~(\d+)~@")  # in ASCII, which no filter escapes
_EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\s*")


class ReplyNotFound(Exception):
    """The rule cannot tell where a reply is."""


class Reply(NamedTuple):
    message: int
    start: int  # in the rendered text
    stop: int


class _Stretch(NamedTuple):
    """From the first to the last of a message's marks that follow one another. Both are -1 if it has none."""

    message: int
    first: int
    last: int


class ReplyFinder:
    """`stops` are the tokens that end generation, and `specials` all the tokens that stand for themselves."""

    def __init__(self, template: ChatTemplate, stops: Sequence[str], specials: Sequence[str]) -> None:
        self._template, self._stop = template, _any_of(stops)
        self._empty_thoughts: list[str] = []
        after_user, after_tool = self._prompt_after([QUESTION]), self._prompt_after([QUESTION, call_of(), RESULT])
        self._prompts = {"user": after_user + after_tool, "tool": after_tool + after_user}

        # For a template that ends a turn with something that the tokenizer does not call a stop token.
        special, last = _any_of(specials), self._between([QUESTION, ANSWER], ANSWER)
        earlier = self._between([QUESTION, ANSWER, {"role": "user", "content": PROBE}], ANSWER)
        closers = [found[0] for text in (last, earlier) if (found := special.search(text)) and special.search(last)]
        call = template.attempt([QUESTION, call_of()], tools_of()).partition("Value6")[2]
        self._closer = _any_of((closers or [last]) + special.findall(call)[-1:])

        # Some models stop on the token that starts the next turn, which the last turn then lacks.
        before_result = template.attempt([QUESTION, call_of(), RESULT], tools_of()).partition("Value6")[2]
        self._missing_stop = {
            has_calls: found[0] if (found := self._stop.search(inner)) and not self._stop.search(outer) else ""
            for has_calls, inner, outer in ((False, earlier, last), (True, before_result, call))
        }
        if not self._stop.search(last + earlier):
            warn_once(
                f"{template.name} ends a reply with {last!r}, which holds none of the stop tokens {list(stops)}. The "
                "model will not learn to stop unless you sample with that ending. Add it to eos_token_id in "
                "generation_config.json."
            )
        try:
            messages = template.adapt([QUESTION, ANSWER])
            self.find(messages, template.own_tools, template.render(messages, template.own_tools))
        except ReplyNotFound as error:
            raise ConfigError(
                f"{template.name} {error}, so sft_train_on_completion_only cannot use it. Set another."
            ) from None

    def _between(self, messages: list[Message], after: Message, tools: Json = None, prompt: bool = False) -> str:
        """What the template writes after one message's content, up to the probe or the end."""
        text = self._template.attempt(messages, tools, prompt)
        return text.partition(after["content"])[2].partition(PROBE)[0]

    def _prompt_after(self, before: list[Message]) -> list[tuple[str, str]]:
        """What may lie between these messages and a reply, likeliest first; each with what a prompt adds to it."""
        tools, answer = tools_of() if before[1:] else None, ANSWER | {"content": PROBE}
        prompted, bare = (self._between(before, before[-1], tools, prompt) for prompt in (True, False))
        replies = (
            [answer],
            [answer, QUESTION, ANSWER],
            [call_of(PROBE)],
            [answer | dict.fromkeys(REASONING_KEYS, PROBE)],
        )
        openings = [self._between([*before, *reply], before[-1], tools) for reply in replies]
        shared = os.path.commonprefix([re.findall(rf"{_TAG}|(?s:.)", text) for text in (prompted, *openings) if text])
        heads = ["".join(shared)]
        thoughts = (_EMPTY_THOUGHT.match(text, len(heads[0])) for text in openings[:2])
        self._empty_thoughts += [thought[0] for thought in thoughts if thought]
        if prompted == bare:  # With no generation prompt, all that comes before a plain answer is the template's.
            heads.insert(0, openings[0])
        # The start of a head closes the message before, and may differ with that message's role or content.
        return [
            (head[start:], prompted[len(head) :])
            for head in heads
            for start in dict.fromkeys([0, *(at for tag in re.finditer(rf"{_TAG}|\n", head) for at in tag.span())])
            if head[start:].strip() or (head and not start)
        ]

    def find(self, messages: list[Message], tools: Json, text: str) -> tuple[str, list[Reply]]:
        """The text, with a stop token added if it lacks its last; and its replies."""
        stretches = self._stretches(messages, tools, text)
        last = messages[-1]
        if last["role"] == "assistant" and not self._stop.search(text, max(each.last for each in stretches)):
            text += self._missing_stop["tool_calls" in last]
        spans: list[Reply] = []
        low = end = 0  # where the message before stops saying something, and where the reply before ends
        for at, (index, first, final) in enumerate(stretches):
            message, before = messages[index], stretches[at - 1] if at else _Stretch(0, -1, -1)
            if message["role"] == "assistant":
                high = next((each.first for each in stretches[at + 1 :] if each.first >= 0), len(text))
                previous = messages[before.message]["role"] if at else "user"
                # A message with no marks may lie after `low` too, so then the last head is the right one.
                search = text.rfind if first >= 0 > before.first else text.find
                start = self._start(text, search, low, first if first >= 0 else high, previous, message)
                if start is None and first >= 0:
                    if previous != "assistant" and (self._prompts["user"] or "tool_calls" in message):
                        raise ReplyNotFound("does not write its generation prompt before a reply")
                    start = end if previous == "assistant" else first  # It joins two replies, or has no headers.
                if start is not None:
                    has_calls = "tool_calls" in message and (not spans or spans[-1].message != index)
                    low, start = max(start, final), max(start, end)
                    end = self._end(text, max(start, final), high, has_calls)
                    spans.append(Reply(index, start, end))
            low = max(low, final)
        return text, spans

    def _start(
        self, text: str, search: Callable[[str, int, int], int], low: int, high: int, previous: str, message: Message
    ) -> int | None:
        for head, rest in self._prompts["tool" if previous in ("tool", "ipython") else "user"]:
            if (at := search(head, low, high)) >= 0:
                start = at + len(head)
                prompted = "</think>" in rest and text.startswith(rest, start, high)
                thoughts = [] if prompted or "</think>" in str(message["content"]) else self._empty_thoughts
                return start + max(len(each) for each in (*thoughts, rest, "") if text.startswith(each, start, high))
        return None

    def _end(self, text: str, after: int, high: int, has_calls: bool) -> int:
        if found := self._stop.search(text, after, high):
            return found.end()
        if has_calls:
            warn_once(f"{self._template.name} ends a tool call with no stop token. The model may not stop there.")
        if found := self._closer.search(text, after, high):
            return found.end()
        if high == len(text):
            return high
        if has_calls:
            raise ReplyNotFound("writes nothing that ends a tool call")
        return after

    def _stretches(self, messages: list[Message], tools: Json, text: str) -> list[_Stretch]:
        """In the order of the text."""
        owners: list[int] = []
        marked = [_Marker(owners, index).message(message) for index, message in enumerate(messages)]
        pieces = _MARK.split(self._template.render(marked, tools))
        if "".join(pieces[::2]) != text:
            raise ReplyNotFound("rewrites what the messages say")
        offsets: dict[int, int] = {}  # A call's name may come again with its result, so only its first place counts.
        for mark, offset in zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False):
            offsets.setdefault(int(mark), offset)
        stretches = []
        for index, marks in itertools.groupby(offsets, key=owners.__getitem__):
            own = [offsets[mark] for mark in marks]
            stretches.append(_Stretch(index, own[0], own[-1]))
        for index in sorted(set(range(len(messages))) - {each.message for each in stretches}):
            at = next((at for at, each in enumerate(stretches) if each.message > index), len(stretches))
            stretches.insert(at, _Stretch(index, -1, -1))
        return stretches


class _Marker:
    """Puts marks in one message. A mark's number is its place in `owners`, which says whose it is."""

    def __init__(self, owners: list[int], index: int) -> None:
        self._owners, self._index = owners, index

    def message(self, message: Message) -> Message:
        if self._index == 0 and message["role"] in ("system", "developer"):
            return message  # Templates move it, and look for switches in it.
        marked = message | {key: self._value(message[key]) for key in ("content", *REASONING_KEYS) if key in message}
        if is_parts(message["content"]):
            marked["content"] = [part | {"text": self._text(part["text"])} for part in message["content"]]
        if "tool_calls" in message:
            named = (with_field(call, "name", self._value) for call in message["tool_calls"])
            marked["tool_calls"] = [with_field(call, "arguments", self._leaves) for call in named]
        return marked

    def _value(self, value: Json) -> Json:
        if isinstance(value, dict) and value:  # A tool's result may hold only numbers, so a key is marked too.
            last = max(value)
            return {key + self._mark() if key == last else key: self._leaves(item) for key, item in value.items()}
        return self._leaves(value)

    def _leaves(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {key: self._leaves(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._leaves(item) for item in value]
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        start = _EDGE.match(text).end()  # type: ignore[union-attr]
        stop = len(text) - _REVERSED_EDGE.match(text[::-1]).end()  # type: ignore[union-attr]
        return text if start >= stop else text[:start] + self._mark() + text[start:stop] + self._mark() + text[stop:]

    def _mark(self) -> str:
        self._owners.append(self._index)
        return f"@~{len(self._owners) - 1}~@"


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
