"""Decides from a model's file alone for which texts gigatoken gives the reference library's ids."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from ..base import Texts
from .families import SPACE, Keys, steps_of

_CODE_POINTS = 0x110000
# Currencies, symbols and emoji. A library that does not know one splits text as if it did.
_SYMBOL_RANGES = ((0x20A0, 0x20CF), (0x2190, 0x2BFF), (0x1F000, 0x1FAFF))
_NFC_MAKES_ASCII = (
    "\u037e\u1fef\u212a"  # These become ";", "`" and "K", and so can spell an added token.
)


class UnsupportedModel(Exception):
    """gigatoken is of no use for this model. The message says why."""


@dataclass(frozen=True)
class Coverage:
    """The texts that gigatoken may tokenize: those that hold nothing of what is listed here."""

    strings: frozenset[str]
    characters: str = ""
    recent_characters: bool = (
        False  # those that the libraries' tables of Unicode may class differently
    )

    def covers(self, texts: Texts) -> np.ndarray:
        """Gives a flag for each text. `texts.values` must hold nothing but these texts."""
        covered = np.ones(len(texts), bool)
        if self.characters or self.recent_characters:
            covered &= ~texts.any(self._starts_of_barred_characters(texts.values))

        # A search for one byte is far quicker than a search for any of several strings.
        may_start_one = np.zeros(len(texts.values), bool)
        for byte in self._first_bytes:
            may_start_one |= texts.values == byte
        for index in np.flatnonzero(covered & texts.any(may_start_one)).tolist():
            if self._pattern.search(texts[index]):
                covered[index] = False
        return covered

    def _starts_of_barred_characters(self, utf8: np.ndarray) -> np.ndarray:
        """Flags their first bytes. None is ASCII, so only the other bytes are decoded."""
        places = np.flatnonzero(utf8 >= 0x80)
        high_bytes = utf8[places]
        code_points = np.frombuffer(high_bytes.tobytes().decode().encode("utf-32-le"), "<u4")
        first_places = places[high_bytes >= 0xC0]
        flags = np.zeros(len(utf8), bool)
        flags[first_places[self._is_barred[code_points]]] = True
        return flags

    @functools.cached_property
    def _is_barred(self) -> np.ndarray:
        is_barred = np.zeros(_CODE_POINTS, bool)
        if self.recent_characters:
            is_barred = ~_settled_code_points()
        for character in self.characters:
            is_barred[ord(character)] = True
        return is_barred

    @functools.cached_property
    def _first_bytes(self) -> set[int]:
        return {string.encode()[0] for string in self.strings}

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.strings))))


@functools.cache
def _settled_code_points() -> np.ndarray:
    """Flags those that every library knows. Each Python has the same table of Unicode 3.2."""
    is_settled = np.zeros(_CODE_POINTS, bool)
    category = unicodedata.ucd_3_2_0.category
    is_settled[:0x10000] = [category(chr(point)) != "Cn" for point in range(0x10000)]
    for first, last in _SYMBOL_RANGES:
        is_settled[first : last + 1] = True
    return is_settled


def sentencepiece_coverage(stored: bytes) -> Coverage:
    """Reads a sentencepiece model, and raises `UnsupportedModel` if no text is covered."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    model = schema.ModelProto.FromString(stored)  # type: ignore[attr-defined]
    trainer = model.trainer_spec
    normalizer = model.normalizer_spec
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback:
        raise UnsupportedModel("the model is not BPE with byte fallback")
    if normalizer.precompiled_charsmap:
        raise UnsupportedModel(f"the model has the normalizer {normalizer.name}")
    if (
        normalizer.remove_extra_whitespaces
        or not normalizer.escape_whitespaces
        or trainer.treat_whitespace_as_suffix
    ):
        raise UnsupportedModel("the model removes spaces, or does not join them to the next word")

    by_type: dict[int, dict[str, float]] = defaultdict(dict)
    for piece in model.pieces:
        by_type[piece.type][piece.piece] = piece.score
    types = model.SentencePiece
    if by_type[types.UNUSED]:
        raise UnsupportedModel("the model has unused pieces")
    ordinary = by_type[types.NORMAL]
    user_defined = by_type[types.USER_DEFINED]
    _check_merges(ordinary)

    # sentencepiece spells these out, and gigatoken may give their ids. "<0x" starts a byte's piece.
    barred = {*by_type[types.CONTROL], *by_type[types.UNKNOWN], "<0x"}
    # sentencepiece looks for user-defined pieces after it has marked the spaces and added its dummy
    # prefix. gigatoken looks first, so it misses those with a space and repeats the prefix.
    spaced = {
        piece: score for piece, score in user_defined.items() if SPACE in piece or " " in piece
    }
    leading = {
        piece.piece for piece in takewhile(lambda piece: piece.type != types.NORMAL, model.pieces)
    }
    if normalizer.add_dummy_prefix:
        barred = {piece.removeprefix(SPACE) for piece in [*barred, *user_defined]}
    elif not (spaced.keys() <= leading and _merges_rebuild(spaced, ordinary)):
        barred |= spaced.keys()

    strings = frozenset(piece.replace(SPACE, " ") for piece in barred)
    if "" in strings or " " in strings:
        raise UnsupportedModel(
            "the model has special or user-defined pieces that match almost any text"
        )
    names_spaces = any(SPACE in piece for piece in [*barred, *spaced])
    return Coverage(strings=strings, characters=SPACE if names_spaces else "")


def _check_merges(ordinary: dict[str, float]) -> None:
    """Checks that the list of merges that gigatoken makes can stand for the scores."""
    for character in set("".join(ordinary)):
        if character not in ordinary:
            raise UnsupportedModel(
                "the model has pieces with a character that is no ordinary piece"
            )

    # The libraries break ties differently. Llama's runs of spaces tie only with one another, and
    # the probes in `fast.py` try each length of those.
    scores = [score for piece, score in ordinary.items() if len(piece) > 1 and piece.strip(SPACE)]
    scores += {
        score for piece, score in ordinary.items() if len(piece) > 1 and not piece.strip(SPACE)
    }
    if len(set(scores)) < len(scores):
        raise UnsupportedModel("the model has pieces with equal scores")


def _merges_rebuild(spaced: dict[str, float], ordinary: dict[str, float]) -> bool:
    """Whether gigatoken's merges give the user-defined pieces that it misses, as they do for Gemma.

    They must be runs of spaces of every length from 2 up, so that the longest always wins. They
    must be merged before all else, and be no part of another piece.
    """
    runs = {SPACE * length for length in range(2, len(spaced) + 2)}
    if spaced.keys() != runs or len(set(spaced.values())) != 1:
        return False
    best_ordinary = max((score for piece, score in ordinary.items() if len(piece) > 1), default=0)
    return min(spaced.values()) >= best_ordinary and not any(
        2 * SPACE in piece for piece in ordinary
    )


def huggingface_coverage(tokenizer: Keys) -> Coverage:
    """Reads a `tokenizer.json`, and raises `UnsupportedModel` if no text is covered."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or model.get("dropout"):
        raise UnsupportedModel("the model is not plain BPE")
    normalizers = steps_of(tokenizer.get("normalizer"))
    splitters = steps_of(tokenizer.get("pre_tokenizer"))
    for step in normalizers:
        if step["type"] != "NFC" and not _only_marks_spaces(step):
            raise UnsupportedModel(f"the model has the normalizer {step['type']}")
    for step in splitters:
        if step["type"] not in ("ByteLevel", "Split", "Metaspace") or step.get("add_prefix_space"):
            raise UnsupportedModel(
                f"the model has a pre-tokenizer {step['type']} that gigatoken may not follow"
            )

    added = tokenizer["added_tokens"]
    if normalizers:
        for token in added:
            if token["normalized"] and (" " in token["content"] or not token["content"].isascii()):
                raise UnsupportedModel(
                    f"the added token {token['content']!r} is matched in normalized text"
                )
    return Coverage(
        strings=frozenset(token["content"] for token in added if token["content"]),
        characters=_NFC_MAKES_ASCII if _has_type(normalizers, "NFC") else "",
        recent_characters=_has_type([*normalizers, *splitters], "NFC", "ByteLevel", "Split"),
    )


def _only_marks_spaces(step: Keys) -> bool:
    prepends = step == {"type": "Prepend", "prepend": SPACE}
    replaces = step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    return prepends or replaces


def _has_type(steps: Iterable[Keys], *types: str) -> bool:
    return any(step["type"] in types for step in steps)
