"""Tells from the names of a source's columns what each of them holds."""

from typing import NamedTuple

from ...base import ConfigError
from ...config import SourceSpec

TOOLS = "tools"
SYSTEM = "system"
HISTORY = "history"
ARGUMENTS = "chat_template_kwargs"
OPTIONAL_COLUMNS = (TOOLS, SYSTEM, HISTORY, ARGUMENTS)
"""A chat or a pair uses these if its record has them, whether or not the config names them."""

_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
_INPUTS = ("input", "context")
_REPLIES = ("completion", "answer", "output", "response", "solution")


class ChatColumns(NamedTuple):
    reply: str  # With no prompt, it holds the whole conversation.
    prompt: str = ""
    input: str = ""  # Alpaca's, which the user says after the prompt


class PairColumns(NamedTuple):
    prompt: str  # "" if both replies begin with the prompt
    chosen: str
    rejected: str

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self if name)


def chat_columns(spec: SourceSpec) -> ChatColumns:
    """The columns of a chat for SFT, which may be named in any order."""
    names = [name for name in spec.columns if name not in OPTIONAL_COLUMNS]
    if not names and HISTORY in spec.columns:
        return ChatColumns(reply=HISTORY)
    if len(names) == 1:
        return ChatColumns(reply=names[0])
    prompt = next((name for name in _PROMPTS if name in names), "")
    reply = next((name for name in _REPLIES if name in names), "")
    others = [name for name in names if name not in (prompt, reply)]
    if prompt and reply and not others:
        return ChatColumns(reply=reply, prompt=prompt)
    if prompt and reply and len(others) == 1 and others[0] in _INPUTS:
        return ChatColumns(reply=reply, prompt=prompt, input=others[0])
    raise ConfigError(
        f"{spec.columns_key}={list(spec.columns)}, but use_sft needs one column of messages, or a prompt "
        f"({', '.join(_PROMPTS)}) and a reply ({', '.join(_REPLIES)}). Set such columns, or a formatting_func_path."
    )


def pair_columns(spec: SourceSpec) -> PairColumns:
    """The columns of a pair for DPO: by name if there are `chosen` and `rejected`, else by position."""
    names = [name for name in spec.columns if name not in OPTIONAL_COLUMNS]
    if len(names) not in (2, 3):
        raise ConfigError(
            f"{spec.columns_key}={list(spec.columns)}, but use_dpo needs "
            "[prompt, chosen, rejected] or [chosen, rejected]."
        )
    if "chosen" in names and "rejected" in names:
        names = [name for name in names if name not in ("chosen", "rejected")] + [
            "chosen",
            "rejected",
        ]
    if len(names) == 3:
        prompt = names[0]
    elif HISTORY in spec.columns:
        prompt = HISTORY
    else:
        prompt = ""
    return PairColumns(prompt=prompt, chosen=names[-2], rejected=names[-1])
