"""gigatoken, held to the reference library's ids."""

import functools
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import Arrays, Blobs, Ragged, Strings, Texts, describe, log
from .files import TokenizerFiles
from .reference import SentencePiece, Tokenizer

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
SPOT_CHECK_BYTES = 2000
_MOST_CACHED_BYTES = 256 << 20  # of text. Then the cache of its words is dropped, since it has no limit of its own.


def with_fast_backend(reference: Tokenizer, files: TokenizerFiles, is_alone: bool = False) -> Tokenizer:
    """The fast tokenizer if it is installed, supports the model and passes the probes; else `reference`."""
    # gigatoken panics on Llama 3's rank file, and gains nothing over `tokenizers` 1.0.
    if files.kind == "tiktoken" or getattr(reference, "compiled", False) or not importlib.util.find_spec("gigatoken"):
        return reference
    try:
        import gigatoken

        load = (
            gigatoken.Tokenizer.from_sentencepiece if files.kind == "sentencepiece" else gigatoken.Tokenizer.from_json
        )
        fast = CheckedTokenizer(functools.partial(load, files.model), reference, is_alone)
        if all(map(np.array_equal, fast.unchecked(Texts.encode(_PROBES)), reference.encode(_PROBES))):
            return fast
        reason = "it gives other ids"
    except BaseException as error:  # Its panics are not `Exception`s.
        reason = describe(error)
    log.info("Not using the fast tokenizer for %s: %s", files.path, reason)
    return reference


class CheckedTokenizer:
    """With `is_alone`, no other thread of the process needs the GIL."""

    def __init__(self, load: Callable[[], Any], reference: Tokenizer, is_alone: bool = False) -> None:
        self.bos, self.eos, self.pad = reference.bos, reference.eos, reference.pad
        self.size, self.specials = reference.size, reference.specials
        self.reference, self._load, self._fast, self._trusted = reference, load, load(), True
        # For SentencePiece, only the call for one text keeps its cache of words, and that call holds the GIL.
        self.is_faster_alone = isinstance(reference, SentencePiece)
        self._takes_each, self._cached_bytes = is_alone and self.is_faster_alone, 0
        # A search for one byte is far quicker than a search for any of several strings.
        self._first_bytes = {special.encode()[0] for special in self.specials if special}
        self._special = re.compile("|".join(map(re.escape, filter(None, self.specials))) or "(?!)")

    def unchecked(self, texts: Texts) -> Ragged:
        """Bytes that are not UTF-8 would crash the process, and `Texts` has none."""
        import awkward

        if self._takes_each:
            if self._cached_bytes > _MOST_CACHED_BYTES:
                self._fast, self._cached_bytes = self._load(), 0
            self._cached_bytes += len(texts.values)
            return Ragged.of([self._fast.encode(text) for text in Blobs(texts.values, texts.starts, texts.stops)])
        if not np.array_equal(texts.starts[1:], texts.stops[:-1]):
            texts = texts.compact()
        offsets = awkward.index.Index64(np.append(texts.starts, texts.stops[-1]))
        array = awkward.Array(awkward.contents.ListOffsetArray(offsets, awkward.contents.NumpyArray(texts.values)))
        layout = self._fast.encode_batch(array, parallel=False).layout
        return Ragged.cut(layout.content.data, layout.offsets.data)

    def encode(self, texts: Strings) -> Arrays:
        if not len(texts) or not self._trusted:
            return self.reference.encode(texts)
        texts = Texts.encode(texts)
        ids = self.unchecked(texts)
        may_start_one = np.zeros(len(texts.values), bool)
        for byte in self._first_bytes:
            may_start_one |= texts.values == byte
        suspects = texts.any(may_start_one)
        special = [i for i in np.flatnonzero(suspects).tolist() if self._special.search(texts[i])]
        # Each call is checked on one text of its own, and on one that is not ASCII, where the libraries differ most.
        is_plain = texts.lengths <= SPOT_CHECK_BYTES
        is_plain[special] = False
        plain = np.flatnonzero(is_plain)
        spots = [*plain[:1].tolist(), *plain[1:][texts.take(plain[1:]).any(texts.values > 127)][:1].tolist()]
        expected = dict(zip(special + spots, self.reference.encode([texts[i] for i in special + spots]), strict=True))
        for i in spots:
            if not np.array_equal(ids[i], expected[i]):
                self._trusted = False
                log.warning(
                    "The fast tokenizer disagrees with the reference on %r, so this process has stopped using it. "
                    "Earlier texts of that kind may have got other ids. Set tokenizer_backend=reference.",
                    texts[i][:80],
                )
                return self.reference.encode(texts)
        if not special:
            return ids
        chosen = np.arange(len(ids))
        chosen[special] = len(ids) + np.arange(len(special))
        corrected = Ragged.of([expected[i].astype(ids.values.dtype) for i in special])
        return Ragged.concatenate([ids, corrected]).take(chosen)

    def decode(self, ids: Sequence[int]) -> str:
        return self.reference.decode(ids)
