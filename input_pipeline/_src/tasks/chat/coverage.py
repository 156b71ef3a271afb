"""Checks that all that a conversation holds shows in its text, and splits it where that helps.

A part shows if a mark in its place comes out of the template. Many templates show only the last
turn's reasoning. Such a chat becomes several documents, each of which starts with the first
message and ends with a reply whose parts a longer one would hide.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...base import ConfigError, suggest
from ...rows import MismatchError
from .columns import ARGUMENTS, DOCUMENTS
from .conversations import Conversation
from .messages import KNOWN_ROLES, REASONING
from .outlines import KINDS, MARK, Outline, Outliner
from .prompts import OTHER_COLUMNS
from .samples import ANSWER, PROBE, QUESTION, RESULT, sample_call
from .templates import ChatTemplate
from .variables import kind_of_variable, lost_variables

LAST_REPLY = "last_reply"  # of a chat that is read as a prompt
_UNKNOWN_ROLES = "unknown_roles"
_IGNORABLE = (*KINDS, DOCUMENTS, ARGUMENTS, OTHER_COLUMNS, _UNKNOWN_ROLES, LAST_REPLY)
_KEPT_SHAPES = 1024
_LONG_TEXT_WORDS = 20_000


class Part(NamedTuple):
    """One thing that a record holds."""

    kind: str
    message: int | None  # None for the conversation's tools


class Coverage(NamedTuple):
    """How a template covers the conversations of one shape."""

    documents: list[range]  # Each has the messages before its stop, and is the first to have these.
    missing: list[Part]  # what the template leaves out even so
    blank: frozenset[int]  # the messages of which nothing shows, although they hold something


def check_ignored(names: Sequence[str]) -> None:
    """Refuses a name in `chat_ignore` that is no kind of part."""
    for name in names:
        if name not in _IGNORABLE:
            raise ConfigError(
                f"chat_ignore has {name!r}, but knows only {', '.join(_IGNORABLE)}."
                f"{suggest(name, _IGNORABLE)}"
            )


def advice_on(ignored: Sequence[str], lost: Sequence[str]) -> str:
    """How to settle a refusal. It gives the whole new value of the key."""
    names = ", ".join(dict.fromkeys([*ignored, *lost]))
    return f"Use a template that shows it, or set chat_ignore=[{names}] to train without it"


class CoverageCheck:
    """The check for one template. `ignored` are the kinds of part that it may leave out."""

    def __init__(self, template: ChatTemplate, ignored: Sequence[str] = ()) -> None:
        self._template = template
        self._ignored = ignored
        self._outliner = Outliner(template.source, keeps_texts=_shortens_texts(template))
        self._coverage_of = functools.lru_cache(_KEPT_SHAPES)(self._cover)

    def check(
        self, conversation: Conversation, learnt: frozenset[int], may_split: bool = True
    ) -> Coverage:
        """Raises `MismatchError` if a part would be lost. `learnt` are the replies with loss."""
        coverage = self._coverage_of(self._outliner.outline(conversation), learnt, may_split)
        lost = [part for part in coverage.missing if part.kind not in self._ignored]
        if lost:
            raise self._refusal(conversation, lost)
        self._check_variables(conversation)
        return coverage

    def check_roles(self, conversation: Conversation) -> None:
        """Refuses a role that neither we nor the template know, since it may be the assistant's."""
        if _UNKNOWN_ROLES in self._ignored:
            return
        for index, message in enumerate(conversation.messages):
            role = message["role"]
            if role in KNOWN_ROLES or index in conversation.context:
                continue
            if f"'{role}'" in self._template.source or f'"{role}"' in self._template.source:
                continue
            raise MismatchError(
                f"has the unknown role {role!r} (message {index + 1}), which would carry no loss. "
                "Rename it with formatting_func_path, or set "
                f"chat_ignore=[{', '.join([*self._ignored, _UNKNOWN_ROLES])}] if it is only context"
            )

    def _check_variables(self, conversation: Conversation) -> None:
        names = lost_variables(self._template, conversation)
        lost = [name for name in names if kind_of_variable(name) not in self._ignored]
        if lost:
            advice = advice_on(self._ignored, [kind_of_variable(name) for name in lost])
            raise MismatchError(
                f"has text in the template variable {lost[0]!r} that would be lost. "
                f"{self._template.name} leaves it out. {advice}"
            )

    def _refusal(self, conversation: Conversation, lost: list[Part]) -> MismatchError:
        first = lost[0]
        what = KINDS[first.kind]
        if first.message is not None:
            role = conversation.messages[first.message]["role"]
            what += f" (message {first.message + 1}, with the role {role!r})"
        advice = advice_on(self._ignored, [part.kind for part in lost])
        return MismatchError(
            f"has {what} that would be lost. {self._template.name} leaves it out. {advice}"
        )

    def _cover(self, outline: Outline, learnt: frozenset[int], may_split: bool) -> Coverage:
        trial = _Trial(self._template, outline)
        count = len(outline.messages)
        if len(trial.shown(count)) == len(outline.kinds):
            return Coverage(documents=[range(count)], missing=[], blank=frozenset())

        documents = []
        start = 0
        if may_split:
            for index in sorted(learnt):
                if index >= start and trial.is_hidden_by_later_messages(index):
                    documents.append(range(start, trial.best_stop(start, index, learnt)))
                    start = documents[-1].stop
        if start < count:
            documents.append(range(start, count))

        missing = []
        visible = set()  # the messages of which something shows
        for number, part in enumerate(map(Part, outline.kinds, outline.owners)):
            if part.message is None:
                stops = [document.stop for document in documents]
            else:
                stops = [document.stop for document in documents if part.message in document]
                if (
                    outline.messages[part.message]["role"] == "assistant"
                    and part.message not in learnt
                ):
                    # It is only context, so the template may hide what it hides at serving.
                    stops.append(part.message + 1)
            if any(number in trial.shown(stop) for stop in stops):
                visible.add(part.message)
            else:
                missing.append(part)
        blank = frozenset(
            part.message
            for part in missing
            if part.message is not None and part.message not in visible
        )
        return Coverage(documents=documents, missing=missing, blank=blank)


class _Trial:
    """Renders the beginnings of one outline, each at most once."""

    def __init__(self, template: ChatTemplate, outline: Outline) -> None:
        self._template = template
        self._outline = outline
        self._count = len(outline.messages)
        # If the template refuses the whole conversation, its error is the record's.
        whole = template.render(template.adapt(outline.messages), outline.tools)
        self._shown = {self._count: _marks_in(whole)}

    @functools.cached_property
    def _numbers(self) -> dict[int | None, set[int]]:
        """The numbers of each message's parts."""
        numbers = collections.defaultdict(set)
        for number, owner in enumerate(self._outline.owners):
            numbers[owner].add(number)
        return numbers

    def shown(self, stop: int) -> set[int]:
        """The numbers of the parts that show if the conversation ends before this message."""
        if stop not in self._shown:
            text = self._template.attempt(self._outline.messages[:stop], self._outline.tools)
            self._shown[stop] = _marks_in(text)
        return self._shown[stop]

    def is_hidden_by_later_messages(self, index: int, stop: int | None = None) -> bool:
        """Whether a reply shows more as the last message than in the messages before `stop`."""
        hidden = self._numbers[index] - self.shown(stop or self._count)
        return bool(hidden) and bool(hidden & self.shown(index + 1))

    def best_stop(self, start: int, index: int, learnt: frozenset[int]) -> int:
        """Where the document for this reply ends: as late in its turn as hides nothing."""
        turn_stop = index + 1
        while turn_stop < self._count and self._outline.messages[turn_stop]["role"] != "user":
            turn_stop += 1
        for stop in range(turn_stop, index + 1, -1):
            replies = [each for each in range(start, stop) if each in learnt]
            if replies[-1] == stop - 1 and not any(
                self.is_hidden_by_later_messages(each, stop) for each in replies
            ):
                return stop
        return index + 1


def _shortens_texts(template: ChatTemplate) -> bool:
    """Whether a template cuts long texts, so that a mark in the place of one proves nothing."""

    def probes_shown(text: str) -> int:
        question = QUESTION | {"content": text}
        answer = ANSWER | {"content": text, REASONING: text}
        chats = (
            [question, answer],
            [{"role": "system", "content": text}, QUESTION, ANSWER],
            [QUESTION, sample_call(), RESULT | {"content": text}, ANSWER],
        )
        return sum(template.attempt(chat).count(PROBE) for chat in chats)

    return probes_shown(f"{PROBE} {'word ' * _LONG_TEXT_WORDS}{PROBE}") < probes_shown(
        f"{PROBE} {PROBE}"
    )


def _marks_in(text: str) -> set[int]:
    return set(map(int, MARK.findall(text)))
