"""What becomes of a document that is longer than a row."""

from typing import NamedTuple

import numpy as np

from ..config import LengthLimits
from .documents import Documents, trimmed_table


def whole_lengths(documents: Documents) -> np.ndarray:
    """Each document's tokens, without a task's padding and with what a task has cut off."""
    return documents.tokens.lengths - documents.added_padding + documents.cut_tokens


def too_long(documents: Documents, row_length: int) -> np.ndarray:
    """Marks the documents that do not fit a row, and those that their task has cut to fit."""
    return (documents.tokens.lengths > row_length) | (documents.cut_tokens > 0)


def outside(documents: Documents, limits: LengthLimits) -> np.ndarray:
    """Marks the documents that `min_tokens` or `max_tokens` leaves out."""
    lengths = whole_lengths(documents)
    is_outside = lengths < (limits.min_tokens or 0)
    if limits.max_tokens:
        is_outside |= lengths > limits.max_tokens
    return is_outside


class Fitted(NamedTuple):
    """Documents after a rule for long ones, and which of them it leaves out."""

    documents: Documents
    is_dropped: np.ndarray


def fit(documents: Documents, rule: str, row_length: int) -> Fitted:
    """Applies `whole_turns` or `drop` to the documents as a task gave them.

    Packing applies the other rules.
    """
    if rule == "whole_turns":
        return _end_after_whole_turns(documents, row_length)
    if rule == "drop":
        return Fitted(documents, too_long(documents, row_length))
    if rule == "truncate" and documents.is_spoilt is not None:
        return Fitted(documents, documents.is_spoilt)
    return Fitted(documents, np.zeros(len(documents.tokens), bool))


def _end_after_whole_turns(documents: Documents, row_length: int) -> Fitted:
    """Ends each long document after its last reply that fits. If none does, it is dropped."""
    lengths = documents.tokens.lengths
    stops = lengths.copy()
    is_dropped = too_long(documents, row_length)
    for index in np.flatnonzero(lengths > row_length).tolist():
        ends = _reply_ends(documents, index)
        fitting = ends[ends <= row_length]
        if len(fitting):
            stops[index] = fitting.max()
            is_dropped[index] = False
    shortened = documents.parts(np.arange(len(stops)), np.zeros_like(stops), stops)
    trimmed = trimmed_table(
        added_padding=documents.added_padding, cut_tokens=documents.cut_tokens + lengths - stops
    )
    return Fitted(shortened._replace(trimmed=trimmed), is_dropped)


def _reply_ends(documents: Documents, index: int) -> np.ndarray:
    """Where the task does not say, a reply ends with each run of learnt tokens."""
    if documents.reply_ends is not None:
        return documents.reply_ends[index]
    learnt = documents.learnt[index]
    is_next_learnt = np.append(learnt[1:], False)
    return np.flatnonzero(learnt & ~is_next_learnt) + 1


def refusal(tokens: int, long_documents: int, documents: int, row_length: int, task: str) -> str:
    """Explains the rule `error`, in words that go on from the place of a record."""
    problem = f"has {tokens:,} tokens, but max_target_length={row_length}"
    choices = "split, truncate or drop"
    if task == "sft":
        choices = "whole_turns, truncate, drop or split"
    if task == "prompts":
        choices = "drop or truncate"
    if task == "dpo":
        problem = (
            "has a prompt longer than dpo.max_prompt_length, or a reply longer than the rest of "
            f"max_target_length={row_length}"
        )
        choices = "truncate or drop"
    share = (
        f"Of the {documents:,} documents read with it, {long_documents:,} "
        f"({long_documents / documents:.1%}) do not fit"
    )
    advice = f"Make the rows longer, or set long_records to {choices}"
    return f", {problem}. {share}. {advice}."
