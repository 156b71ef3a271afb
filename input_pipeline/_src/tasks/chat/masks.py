"""Turns places in a text into places in its tokens, with any tokenizer: no offsets are needed."""

import itertools
from typing import NamedTuple

import numpy as np

from ...base import common_prefix
from ...tokenizers import Tokenizer

_CONTEXT_CHARACTERS = 64
_COMPARED_TOKENS = 4


class TokenEdge(NamedTuple):
    """Where a place in the text lies among its tokens. The two differ if a token straddles it."""

    before: int  # the number of tokens that lie wholly before it
    after: int  # the first token that lies wholly after it


def token_edges(
    tokenizer: Tokenizer, ids: np.ndarray, text: str, places: list[int]
) -> list[TokenEdge]:
    """The edge for each of these places, which must be in rising order."""
    if not places:
        return []
    return edges_from_nearby_text(tokenizer, ids, text, places) or edges_from_prefixes(
        tokenizer, ids, text, places
    )


def edges_from_prefixes(
    tokenizer: Tokenizer, ids: np.ndarray, text: str, places: list[int]
) -> list[TokenEdge]:
    """Tokenizes all the text before each place."""
    edges = []
    for prefix in tokenizer.encode([text[:place] for place in places]):
        shared = common_prefix(prefix, ids)
        edges.append(_edge(shared, is_straddled=shared < len(prefix)))
    return edges


def edges_from_nearby_text(
    tokenizer: Tokenizer, ids: np.ndarray, text: str, places: list[int]
) -> list[TokenEdge]:
    """The same in linear time, from the tokens that each span adds to the text just before it.

    Returns [] if the counts do not add up to the ids.
    """
    texts = []
    for start, stop in itertools.pairwise([0, *places, len(text)]):
        context_start = max(start - _CONTEXT_CHARACTERS, 0)
        texts.append(text[context_start:start])
        texts.append(text[context_start:stop])
    encoded = list(tokenizer.encode(texts))
    edges = []
    count = 0
    for context, extended in zip(encoded[::2], encoded[1::2], strict=True):
        count += len(extended) - len(context)
        tail = extended[-_COMPARED_TOKENS:]
        shared = common_prefix(tail, ids[max(count - len(tail), 0) : count])
        if len(tail) and not shared:
            return []
        edges.append(_edge(count - len(tail) + shared, is_straddled=shared < len(tail)))
    if edges[-1] != (len(ids), len(ids)):
        return []
    return edges[:-1]


def _edge(before: int, is_straddled: bool) -> TokenEdge:
    return TokenEdge(before, before + 1 if is_straddled else before)
