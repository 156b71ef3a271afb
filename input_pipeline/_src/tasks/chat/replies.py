"""Finds what the assistant generates in a rendered conversation, by one rule for all templates.

Marks show where the template put what each message says. A reply then starts where the generation
prompt before it ends, and ends with the first stop token after it.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...base import ConfigError, Json, warn_once
from .marks import Passage, find_passages
from .messages import REASONING, RESULT_ROLES, Message
from .outlines import TAG
from .samples import ANSWER, ARGUMENT, PROBE, QUESTION, RESULT, sample_call, sample_tools
from .templates import ChatTemplate

_EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\s*")


class ReplyNotFound(Exception):
    """The rule cannot tell where a reply is."""


class Reply(NamedTuple):
    message: int
    start: int  # in the rendered text
    stop: int


class _Header(NamedTuple):
    text: str  # what the template writes before a reply
    prompt_rest: str  # what its generation prompt adds to that


class ReplyFinder:
    """`stops` are the tokens that end generation, and `specials` all that stand for themselves."""

    def __init__(
        self, template: ChatTemplate, stops: Sequence[str], specials: Sequence[str]
    ) -> None:
        self._template = template
        self._stop = _any_of(stops)
        self._empty_thoughts: list[str] = []
        self._has_prompt = template.attempt([QUESTION], prompt=True) != template.attempt([QUESTION])
        after_user = self._learn_headers([QUESTION], None)
        after_result = self._learn_headers([QUESTION, sample_call(), RESULT], sample_tools())
        self._headers_after_user = after_user + after_result
        self._headers_after_result = after_result + after_user
        self._learn_endings(stops, _any_of(specials))
        try:
            messages = template.adapt([QUESTION, ANSWER])
            self.find(messages, template.own_tools, template.render(messages, template.own_tools))
        except ReplyNotFound as error:
            raise ConfigError(
                f"{template.name} {error}, so its replies cannot be masked. Set another."
            ) from None

    def find(self, messages: list[Message], tools: Json, text: str) -> tuple[str, list[Reply]]:
        """Finds the replies in the text of adapted messages.

        It also gives the text back, with a stop token added if it lacks its last.
        """
        passages = find_passages(self._template, messages, tools, text)
        if passages is None:
            raise ReplyNotFound("rewrites what the messages say")
        if messages[-1]["role"] == "assistant" and not self._stop.search(
            text, max(each.stop for each in passages)
        ):
            text += self._missing_call_stop if "tool_calls" in messages[-1] else self._missing_stop

        replies: list[Reply] = []
        low = 0  # where the message before stops saying something
        for at, passage in enumerate(passages):
            message = messages[passage.message]
            if message["role"] == "assistant":
                high = next(
                    (each.start for each in passages[at + 1 :] if each.is_marked), len(text)
                )
                before = passages[at - 1] if at else None
                last_stop = replies[-1].stop if replies else 0
                start = self._start(text, messages, passage, before, range(low, high), last_stop)
                if start is not None:
                    low = start
                    start = max(start, last_stop)
                    goes_on = bool(replies) and replies[-1].message == passage.message
                    has_calls = "tool_calls" in message and not goes_on
                    stop = self._end(text, max(start, passage.stop), high, has_calls)
                    replies.append(Reply(passage.message, start, stop))
            low = max(low, passage.stop)
        return text, replies

    def _start(
        self,
        text: str,
        messages: list[Message],
        passage: Passage,
        before: Passage | None,
        room: range,
        last_stop: int,
    ) -> int | None:
        """Finds where the model begins this passage. `room` lies between its neighbours' texts."""
        message = messages[passage.message]
        previous_role = messages[before.message]["role"] if before else "user"
        headers = (
            self._headers_after_result
            if previous_role in RESULT_ROLES
            else self._headers_after_user
        )
        high = passage.start if passage.is_marked else room.stop
        # A message with no marks may lie in the room too. Then the last header is the right one.
        follows_unmarked = before is None or not before.is_marked
        search = text.rfind if passage.is_marked and follows_unmarked else text.find
        for header in headers:
            at = search(header.text, room.start, high)
            if at >= 0:
                return self._past_given_text(text, at + len(header.text), high, header, message)
        if not passage.is_marked:
            return None
        if previous_role == "assistant":
            return last_stop  # The template joins two replies.
        if self._headers_after_user or "tool_calls" in message:
            raise ReplyNotFound("does not write its generation prompt before a reply")
        return passage.start  # The template has no headers.

    def _past_given_text(
        self, text: str, start: int, high: int, header: _Header, message: Message
    ) -> int:
        """Skips the rest of the generation prompt, or an empty thought that the template added."""
        given = [header.prompt_rest, ""]
        prompt_has_thought = "</think>" in header.prompt_rest and text.startswith(
            header.prompt_rest, start, high
        )
        if not prompt_has_thought and "</think>" not in str(message["content"]):
            given += self._empty_thoughts
        return start + max(len(each) for each in given if text.startswith(each, start, high))

    def _end(self, text: str, low: int, high: int, has_calls: bool) -> int:
        stop = self._stop.search(text, low, high)
        if stop:
            return stop.end()
        if has_calls:
            warn_once(
                f"{self._template.name} ends a tool call with no stop token. "
                "The model may not stop there."
            )
        closer = self._closer.search(text, low, high)
        if closer:
            return closer.end()
        if high == len(text):
            return high
        if has_calls:
            raise ReplyNotFound("writes nothing that ends a tool call")
        return low

    def _between(
        self, messages: list[Message], after: str, tools: Json = None, prompt: bool = False
    ) -> str:
        """What the template writes after this text, up to the probe or the end."""
        text = self._template.attempt(messages, tools, prompt)
        return text.partition(after)[2].partition(PROBE)[0]

    def _learn_headers(self, before: list[Message], tools: Json) -> list[_Header]:
        """What may lie between these messages and a reply, with the likeliest first."""
        said = before[-1]["content"]
        prompted = self._between(before, said, tools, prompt=True)
        answer = ANSWER | {"content": PROBE}
        replies = (
            [answer],
            [answer, QUESTION, ANSWER],
            [sample_call(PROBE)],
            [answer | {REASONING: PROBE}],
        )
        openings = [self._between([*before, *reply], said, tools) for reply in replies]
        symbols = [re.findall(rf"{TAG}|(?s:.)", text) for text in (prompted, *openings) if text]
        shared = "".join(os.path.commonprefix(symbols))
        for opening in openings[:2]:
            thought = _EMPTY_THOUGHT.match(opening, len(shared))
            if thought:
                self._empty_thoughts.append(thought[0])

        wholes = [shared]
        if not self._has_prompt:
            # All that comes before a plain answer is then the template's. A template that has a
            # generation prompt, but writes none after a tool's result, leaves what follows the
            # result to the model.
            wholes.insert(0, openings[0])
        headers = []
        for whole in wholes:
            # Its start closes the message before, and may vary with that one's role or content.
            cuts = [at for tag in re.finditer(rf"{TAG}|\n", whole) for at in tag.span()]
            for cut in dict.fromkeys([0, *cuts]):
                if whole[cut:].strip() or (whole and cut == 0):
                    headers.append(_Header(text=whole[cut:], prompt_rest=prompted[len(whole) :]))
        return headers

    def _learn_endings(self, stops: Sequence[str], special: re.Pattern[str]) -> None:
        """Finds out what follows a reply and a call, at the end of a chat and within one."""
        last = self._between([QUESTION, ANSWER], ANSWER["content"])
        earlier = self._between(
            [QUESTION, ANSWER, QUESTION | {"content": PROBE}], ANSWER["content"]
        )
        last_call = self._between([QUESTION, sample_call()], ARGUMENT, sample_tools())
        earlier_call = self._between([QUESTION, sample_call(), RESULT], ARGUMENT, sample_tools())

        # A template may end a turn with something that the tokenizer does not call a stop token.
        closers = [last]
        if special.search(last):
            closers = special.findall(last)[:1] + special.findall(earlier)[:1]
        self._closer = _any_of(closers + special.findall(last_call)[-1:])

        # Some models stop on the token that starts the next turn, which the last turn then lacks.
        self._missing_stop = self._stop_only_in(earlier, last)
        self._missing_call_stop = self._stop_only_in(earlier_call, last_call)
        if not self._stop.search(last + earlier):
            warn_once(
                f"{self._template.name} ends a reply with {last!r}, which holds none of the stop "
                f"tokens {list(stops)}. The model will not learn to stop unless you sample with "
                "that ending. Add it to eos_token_id in generation_config.json."
            )

    def _stop_only_in(self, earlier: str, last: str) -> str:
        stop = self._stop.search(earlier)
        if stop and not self._stop.search(last):
            return stop[0]
        return ""


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """A pattern for the longest of these texts that fits. With none, it never matches."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
