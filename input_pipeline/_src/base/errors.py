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
    """Base of the three public errors. It hides any secret in its message."""

    def __init__(self, message: str) -> None:
        super().__init__(_SECRETS.sub("***", message))


class ConfigError(PipelineError, ValueError):
    """A key is unknown, has a bad value, or disagrees with another key or with the data."""


class DataError(PipelineError, RuntimeError):
    """A file or record cannot be read."""


class StateError(PipelineError, ValueError):
    """A saved state is damaged, or belongs to other data or settings."""


_SECRETS = re.compile(
    r"""
      (?<=://) (?:[^/@\s]*:[^@\s]* | [^/@\s]+) (?=@)  # a URL's user and password
    | (?<=\w\?) [\w-]+=[^\s'"]+                       # a URL's query, which may be a signature
    | \bhf_[A-Za-z0-9]{20,}                           # a Hugging Face token
    | (?<=Bearer\ ) \S+                               # the token in a header
    """,
    re.VERBOSE,
)
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str) -> str:
    """Writes out the characters that a terminal would act on."""
    return _CONTROLS.sub(lambda match: ascii(match.group()).strip("'"), text)


def redact(text: str) -> str:
    """Makes a message safe to log: it hides secrets, and escapes control characters."""
    return escape(_SECRETS.sub("***", text))


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning, unless this process has logged the same one before."""
    log.warning("%s", redact(message), extra={"once": True})


def suggest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns " Did you mean 'x'?", or "" if no choice is near."""
    near = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=cutoff)
    if not near:
        return ""
    return f" Did you mean {near[0]!r}?"


def describe(error: BaseException) -> str:
    """Returns an error's message, after the name of its type if it is not one of ours."""
    if isinstance(error, PipelineError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def cause_of(error: BaseException | None) -> BaseException | None:
    """Returns what to put after `from` when an error of ours retells `error`.

    That is the foreign error behind it, or None if the traceback of that would show a secret.
    """
    cause = error
    if isinstance(error, PipelineError):
        cause = error.__cause__
    if cause is None:
        return None
    shown = "".join(traceback.format_exception(cause))
    if _SECRETS.search(shown):
        return None
    return cause
