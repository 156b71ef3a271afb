"""gigatoken, held to the reference library's ids."""

import importlib.util
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import Arrays, Ragged, describe, log
from .files import TokenizerFiles
from .reference import Tokenizer

_PROBES = [
    "The quick brown fox doesn't jump; IT'S 12345.678 o'clock, we'll say.",
    "  two spaces before,  between and after  ",
    " ",
    "\n",
    "tabs\tand\r\nline ends\n\n\n    indented\n\t\tcode(x) -> {y[0]} != <z>",
    "a" + " " * 40 + "b" + "=" * 70 + "a" * 300,
    "naïve cafe\u0301 Straße \ufb01 \uff21\uff22 \u2460 \u212b İ",
    "no\u00a0break\u2003em\u200bzero\u3000wide\ufeffmark\u2028line\u0085next",
    "中文没有空格。日本語のテキスト 한국어 Русский العربية हिन्दी ไทย",
    "\U0001f600 \U0001f468\u200d\U0001f469\u200d\U0001f467 \U00020000 \ufffd \ue000",
    "\x00\x01\x1b[0m\x7f \u2581 a\u2581b \u2581\u2581 <0x41> <b>tag</b> [x] Ġ",
]
_SPOT_CHECK_CHARACTERS = 2000


def with_fast_backend(reference: Tokenizer, files: TokenizerFiles) -> Tokenizer:
    """The fast tokenizer if it is installed, supports the model and passes the probes; else `reference`."""
    # gigatoken panics on Llama 3's rank file, and gains nothing over `tokenizers` 1.0.
    if files.kind == "tiktoken" or getattr(reference, "compiled", False) or not importlib.util.find_spec("gigatoken"):
        return reference
    try:
        import gigatoken

        load = (
            gigatoken.Tokenizer.from_sentencepiece if files.kind == "sentencepiece" else gigatoken.Tokenizer.from_json
        )
        fast = CheckedTokenizer(load(files.model), reference)
        if all(map(np.array_equal, fast.unchecked(_PROBES), reference.encode(_PROBES))):
            return fast
        reason = "it gives other ids"
    except BaseException as error:  # Its panics are not `Exception`s.
        reason = describe(error)
    log.info("Not using the fast tokenizer for %s: %s", files.path, reason)
    return reference


class CheckedTokenizer:
    def __init__(self, fast: Any, reference: Tokenizer) -> None:
        self.bos, self.eos, self.size, self.specials = reference.bos, reference.eos, reference.size, reference.specials
        self.reference, self._fast, self._trusted = reference, fast, True
        # A search for one character is far quicker than a search for any of several strings.
        self._first_characters = {special[0] for special in self.specials if special}
        self._special = re.compile("|".join(map(re.escape, filter(None, self.specials))) or "(?!)")

    def unchecked(self, texts: list[str]) -> Ragged:
        # Only `str` may be passed: bytes that are not UTF-8 crash the process.
        layout = self._fast.encode_batch(texts, parallel=False).layout
        return Ragged.cut(layout.content.data, layout.offsets.data)

    def encode(self, texts: list[str]) -> Arrays:
        if not texts or not self._trusted:
            return self.reference.encode(texts)
        ids = self.unchecked(texts)
        suspects = {i for first in self._first_characters for i, text in enumerate(texts) if first in text}
        special = [i for i in sorted(suspects) if self._special.search(texts[i])]
        # Each call is checked on one text of its own, and on one that is not ASCII, where the libraries differ most.
        plain = (i for i, text in enumerate(texts) if len(text) <= _SPOT_CHECK_CHARACTERS and i not in special)
        spots = [*itertools.islice(plain, 1), *itertools.islice((i for i in plain if not texts[i].isascii()), 1)]
        expected = dict(zip(special + spots, self.reference.encode([texts[i] for i in special + spots]), strict=True))
        for i in spots:
            if not np.array_equal(ids[i], expected[i]):
                self._trusted = False
                log.warning(
                    "The fast tokenizer disagrees with the reference on %r, so this host has stopped using it. "
                    "Earlier texts of that kind may have got other ids. Set tokenizer_backend=reference.",
                    texts[i][:80],
                )
                return self.reference.encode(texts)
        if not special:
            return ids
        return [expected[i].astype(own.dtype) if i in expected else own for i, own in enumerate(ids)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.reference.decode(ids)
