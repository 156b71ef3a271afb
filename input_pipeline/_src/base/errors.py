"""The errors that users see, and how they are worded."""

import difflib
import functools
import logging
import re
import traceback
from collections.abc import Iterable
from typing import Any

Json = Any
"""A value that JSON or YAML can hold."""

log = logging.getLogger("input_pipeline")


class PipelineError(Exception):
    """Base of the three public errors."""


class ConfigError(PipelineError, ValueError):
    """A key is unknown, has a bad value, or disagrees with another key or with the data."""


class DataError(PipelineError, RuntimeError):
    """A file or record cannot be read."""


class StateError(PipelineError, ValueError):
    """A saved state is damaged, or belongs to other data or settings."""


_SECRETS = re.compile(
    r"(?<=://)(?:[^/@\s]*:[^@\s]*|[^/@\s]+)(?=@)|(?<=\w\?)[\w-]+=[^\s'\"]+|\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+"
)
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str) -> str:
    """Writes out the characters that a terminal would act on."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def redact(text: str) -> str:
    """Makes a message safe to log: no passwords or signatures of URLs, no tokens and no control characters."""
    return escape(_SECRETS.sub("***", text))


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", redact(message), extra={"once": True})


def suggest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns " Did you mean 'x'?", or "" if no choice is near."""
    near = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {near[0]!r}?" if near else ""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"


def cause_of(error: BaseException | None) -> BaseException | None:
    """What an error of ours that retells `error` may be chained to: nothing, if its traceback would show a secret."""
    cause = error.__cause__ if isinstance(error, PipelineError) else error
    return (
        None
        if cause is None or _SECRETS.search("".join(traceback.format_exception(cause)))
        else cause
    )
