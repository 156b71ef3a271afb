"""Tells from the names of a source's columns what each of them holds."""

import re
from typing import NamedTuple

from ...base import ConfigError
from ...config import SourceSpec

SYSTEM_COLUMNS = ("system", "system_prompt")
TOOL_COLUMNS = ("tools", "functions")
HISTORY = "history"
DOCUMENTS = "documents"
ARGUMENTS = "chat_template_kwargs"
INSTRUCTION = "instruction"
PROMPTS = ("prompt", "question", INSTRUCTION, "query", "problem", "input")
PROMPT_IDS = (*PROMPTS, "prompt_ids", "prompt_input_ids")  # of a pair that is tokenized already
INPUTS = ("input", "context")  # what the user says after the prompt, as in Alpaca and Dolly

_REPLIES = ("completion", "answer", "output", "response", "solution")
FOR_THE_TEMPLATE = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, HISTORY, DOCUMENTS, ARGUMENTS)
_CHOSEN = re.compile(r"chosen|accept|winner|(?<![a-z])(preferred|positive|good|better)", re.I)
_REJECTED = re.compile(
    r"reject|dispreferred|loser"
    r"|(?<![a-z])(negative|bad|worse|(non|not|un|less)[-_ ]?(preferred|chosen))",
    re.I,
)

OPTIONAL_COLUMNS = tuple(dict.fromkeys([*FOR_THE_TEMPLATE, *PROMPT_IDS, *INPUTS]))
"""A chat or a pair looks at these if its record has them, even if the config does not name them."""


class ChatColumns(NamedTuple):
    """The columns of a chat for SFT."""

    reply: str  # With no prompt, it holds the whole conversation.
    prompt: str = ""
    inputs: tuple[str, ...] = ()


class PairColumns(NamedTuple):
    """The columns of a pair for DPO."""

    prompt: str  # "" if none is named
    chosen: str
    rejected: str
    inputs: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The columns of the prompt and the replies."""
        return tuple(name for name in (self.prompt, self.chosen, self.rejected) if name)


class PromptColumns(NamedTuple):
    """The columns of a prompt."""

    prompt: str
    inputs: tuple[str, ...] = ()


def prompt_columns(spec: SourceSpec) -> PromptColumns:
    """Sorts out the columns of a prompt, which may be named in any order."""
    names = [name for name in spec.columns if name not in FOR_THE_TEMPLATE]
    if len(names) == 1:
        return PromptColumns(prompt=names[0])
    prompt = _first_of(PROMPTS, names)
    inputs = tuple(name for name in INPUTS if name in names and name != prompt)
    if prompt and spec.tokenize and set(names) == {prompt, *inputs}:
        return PromptColumns(prompt=prompt, inputs=inputs)
    raise ConfigError(
        f"{spec.columns_key}={list(spec.columns)}, but a prompt is one column of text, messages "
        "or ids. Name that one. An answer belongs in extra_columns."
    )


def chat_columns(spec: SourceSpec) -> ChatColumns:
    """Sorts out the columns of a chat for SFT, which may be named in any order."""
    names = [name for name in spec.columns if name not in FOR_THE_TEMPLATE]
    if not names and HISTORY in spec.columns:
        return ChatColumns(reply=HISTORY)
    if len(names) == 1:
        return ChatColumns(reply=names[0])
    prompt = _first_of(PROMPTS, names)
    reply = _first_of(_REPLIES, names)
    others = {name for name in names if name not in (prompt, reply)}
    if prompt and reply and others.issubset(INPUTS):
        inputs = tuple(name for name in INPUTS if name in others)
        return ChatColumns(reply=reply, prompt=prompt, inputs=inputs)
    raise ConfigError(
        f"{spec.columns_key}={list(spec.columns)}, but use_sft needs one column of messages, or a "
        f"prompt ({', '.join(PROMPTS)}) and a reply ({', '.join(_REPLIES)}). "
        "Set such columns, or a formatting_func_path."
    )


def pair_columns(spec: SourceSpec) -> PairColumns:
    """Sorts out the columns of a pair for DPO: by their names if those tell, else by position."""
    names = [name for name in spec.columns if name not in FOR_THE_TEMPLATE]
    inputs: tuple[str, ...] = ()
    if len(names) > 3:
        prompt = _first_of(PROMPTS, names)
        inputs = tuple(name for name in INPUTS if name in names and name != prompt)
        names = [name for name in names if name not in inputs]
    if len(names) not in (2, 3):
        raise ConfigError(
            f"{spec.columns_key}={list(spec.columns)}, but use_dpo needs "
            "[prompt, chosen, rejected] or [chosen, rejected]."
        )

    prompt = ""
    if len(names) == 3:
        prompt = _prompt_among(names)
        names.remove(prompt)
    elif HISTORY in spec.columns:
        prompt = HISTORY
    if _preference(names[0]) < _preference(names[1]):
        names.reverse()
    return PairColumns(prompt=prompt, chosen=names[0], rejected=names[1], inputs=inputs)


def _prompt_among(names: list[str]) -> str:
    """Picks the prompt from the three columns of a pair."""
    worst, middle, best = sorted(names, key=_preference)
    if _preference(worst) < _preference(middle) < _preference(best):
        return middle
    return _first_of(PROMPTS, names) or names[0]


def _preference(name: str) -> int:
    """Ranks a column by its name: 0 for a rejected reply, 2 for a chosen one, and else 1."""
    if _REJECTED.search(name):
        return 0
    if _CHOSEN.search(name):
        return 2
    return 1


def _first_of(wanted: tuple[str, ...], names: list[str]) -> str:
    return next((name for name in wanted if name in names), "")
