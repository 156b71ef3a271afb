"""Converts between text and ids from the middle of a document.

Many tokenizers put a space before every text, and take one away when they decode. That is wrong
for a text which goes on from another: "wor" and "ld" would come back as "wor ld". So such a text
is converted behind a character that merges with nothing, which is then taken off again.
"""

from collections.abc import Sequence

import numpy as np

from .loader import TokenizerLoader

_ANCHOR = "\ue000"  # It is for private use, so no vocabulary has it in a longer token.
_REPLACEMENT = "\ufffd"  # what a part of a character decodes to
_MOST_CHARACTER_BYTES = 4


class Continuations:
    """Encodes and decodes texts so that, joined, their ids decode to the joined texts."""

    def __init__(self, loader: TokenizerLoader) -> None:
        self._reference = loader.reference  # The fast one takes milliseconds for each call.
        self._anchor = ""
        letters = np.concatenate(list(self._reference.encode(["a", "b"])))
        if self._reference.decode(letters.tolist()) != "ab":
            self._anchor = _ANCHOR
        self._anchor_ids = next(iter(self._reference.encode([self._anchor]))).tolist()
        self._anchor_length = len(self._reference.decode(self._anchor_ids))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Gives the ids of each text."""
        encoded = self._reference.encode([self._anchor + text for text in texts])
        return [ids[len(self._anchor_ids) :] for ids in encoded]

    def decode(self, ids: np.ndarray) -> str:
        """Gives the text of some ids, with any space that they start with."""
        return self._reference.decode(self._anchor_ids + ids.tolist())[self._anchor_length :]

    def whole_text(self, ids: np.ndarray) -> str | None:
        """Decodes the ids, or returns None if they hold only a part of some character."""
        text = self.decode(ids)
        if _REPLACEMENT in text and not np.array_equal(self.encode([text])[0], ids):
            return None
        return text

    def ends_character(self, ids: np.ndarray) -> bool:
        """Whether the last id completes a character.

        Some decoders spoil a whole run of bytes that starts within a character. So it tries as
        many starts as a character has bytes.
        """
        widths = range(_MOST_CHARACTER_BYTES, 2 * _MOST_CHARACTER_BYTES)
        tails = (self._reference.decode(ids[-width:].tolist()) for width in widths)
        return any(not tail.endswith(_REPLACEMENT) for tail in tails)
