"""gigatoken, for the texts on which it gives the reference library's ids."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import Arrays, Blobs, ConfigError, Ragged, Strings, Texts, describe
from .coverage import Coverage, UnsupportedModel, huggingface_coverage, sentencepiece_coverage
from .files import TokenizerFiles
from .reference import HuggingFace, SentencePiece, Tokenizer

_PROBES = [
    "The quick brown fox doesn't jump; IT'S 12345.678 o'clock, we'll say.",
    "  two spaces before,  between and after  ",
    "",
    " ",
    "\n",
    "tabs\tand\r\nline ends\n\n\n    indented\n\t\tcode(x) -> {y[0]} != <z>",
    "".join(" " * length + "the" + " " * length + "\n" for length in range(1, 70)),
    "b" + "=" * 70 + "a" * 300,
    "naïve cafe\u0301 Straße \ufb01 \uff21\uff22 \u2460 \u212b İ",
    "no\u00a0break\u2003em\u200bzero\u3000wide\ufeffmark\u2028line\u0085next",
    "中文没有空格。日本語のテキスト 한국어 Русский العربية हिन्दी ไทย",
    "\U0001f600 \U0001f468\u200d\U0001f469\u200d\U0001f467 \ufffd \ue000",
    "\U00020000 \U0001d465",
    "\x00\x01\x1b[0m\x7f <b>tag</b> [x] Ġ",
    "\u2581 a\u2581b \u2581\u2581",
]
NOT_INSTALLED = "gigatoken is not installed; it comes with input-pipeline[fast]"
SHORT_TEXT_BYTES = 2000  # The reference tokenizes so much in about a millisecond.
_CHECK_ONE_IN = 509  # texts of any length. A prime, so that no round length is favoured.
# After so much text the cache of its words is dropped, since that has no limit of its own.
_MOST_CACHED_BYTES = 256 << 20


def coverage_of(reference: Tokenizer, files: TokenizerFiles) -> Coverage:
    """Says which texts gigatoken may have, or raises `UnsupportedModel`."""
    if not isinstance(reference, SentencePiece | HuggingFace):
        raise UnsupportedModel("gigatoken cannot load a rank file")
    if isinstance(reference, HuggingFace) and reference.compiled:
        raise UnsupportedModel("from version 1.0 on, tokenizers is about as fast as gigatoken")
    if not importlib.util.find_spec("gigatoken"):
        raise UnsupportedModel(NOT_INSTALLED)
    if isinstance(reference, HuggingFace):
        return huggingface_coverage(reference.outline)
    return sentencepiece_coverage(files.model)


def convert_sentencepiece(files: TokenizerFiles) -> bytes:
    """Returns the model as gigatoken loads it. For Gemma's, that takes longer than the loading."""
    from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

    return sentencepiece_to_tokenizer_json(files.model).encode()


def load_fast(
    reference: Tokenizer, converted: Callable[[], bytes], coverage: Coverage, is_alone: bool
) -> "FastTokenizer":
    """Loads the model into gigatoken and tries it on fixed texts, or raises `UnsupportedModel`.

    `converted` gives what `convert_sentencepiece` does.
    """
    import gigatoken

    def load() -> Any:
        if isinstance(reference, HuggingFace):
            return gigatoken.Tokenizer.from_json(reference.definition)
        return gigatoken.Tokenizer.from_json(converted())

    probes = Texts.encode(_PROBES)
    probes = probes.take(np.flatnonzero(coverage.covers(probes))).compact()
    try:
        fast = FastTokenizer(load, reference, coverage, is_alone)
        found: Arrays = fast.unchecked(probes) if len(probes) else []
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # Its panics are not `Exception`s.
        raise UnsupportedModel(f"gigatoken cannot load the model ({describe(error)})") from None
    if not all(map(np.array_equal, found, reference.encode(probes))):
        raise UnsupportedModel("gigatoken gives other ids for this model")
    return fast


class FastTokenizer:
    """Gives the covered texts to gigatoken, and all others to the reference.

    With `is_alone`, no other thread of the process needs the GIL.
    """

    library = "gigatoken"

    def __init__(
        self, load: Callable[[], Any], reference: Tokenizer, coverage: Coverage, is_alone: bool
    ) -> None:
        self.reference = reference
        self.bos = reference.bos
        self.eos = reference.eos
        self.pad = reference.pad
        self.size = reference.size
        self.coverage = coverage
        self._load = load
        self._model = load()
        # For sentencepiece, only the call for one text keeps its cache of words, and that call
        # holds the GIL.
        self._takes_each = is_alone and isinstance(reference, SentencePiece)
        self._cached_bytes = 0

    @property
    def specials(self) -> list[str]:
        return self.reference.specials

    def encode(self, texts: Strings) -> Arrays:
        if not len(texts):
            return []
        texts = _without_gaps(Texts.encode(texts))
        covered = self.coverage.covers(texts)
        if covered.all():
            return self._checked(texts)
        if not covered.any():
            return self.reference.encode(texts)

        ours = np.flatnonzero(covered)
        others = np.flatnonzero(~covered)
        our_ids = self._checked(texts.take(ours).compact())
        other_ids = [
            ids.astype(our_ids.values.dtype) for ids in self.reference.encode(texts.take(others))
        ]
        joined = Ragged.concatenate([our_ids, Ragged.of(other_ids)])
        return joined.take(np.argsort(np.concatenate([ours, others])))

    def decode(self, ids: Sequence[int]) -> str:
        return self.reference.decode(ids)

    def _checked(self, texts: Texts) -> Ragged:
        """Tokenizes with gigatoken, and raises if the reference disagrees on a sample."""
        ids = self.unchecked(texts)
        sample = spot_checks(texts)
        for index, expected in zip(
            sample.tolist(), self.reference.encode(texts.take(sample)), strict=True
        ):
            if not np.array_equal(ids[index], expected):
                raise ConfigError(
                    f"tokenizer_backend=auto: gigatoken gives other ids than "
                    f"{self.reference.library} for the text of {texts.lengths[index]:,} bytes that "
                    f"begins {texts[index][:80]!r}. Earlier texts of that kind may have got other "
                    "ids too. Set tokenizer_backend=reference, and resume."
                )
        return ids

    def unchecked(self, texts: Texts) -> Ragged:
        """Tokenizes texts that lie one after another, with gigatoken alone.

        Bytes that are not UTF-8 would crash the process, and `Texts` has none.
        """
        if self._takes_each:
            return self._encode_each(texts)
        import awkward

        offsets = awkward.index.Index64(np.append(texts.starts, texts.stops[-1]))
        array = awkward.Array(
            awkward.contents.ListOffsetArray(offsets, awkward.contents.NumpyArray(texts.values))
        )
        layout = self._model.encode_batch(array, parallel=False).layout
        return Ragged.cut(layout.content.data, layout.offsets.data)

    def _encode_each(self, texts: Texts) -> Ragged:
        if self._cached_bytes > _MOST_CACHED_BYTES:
            self._model = self._load()
            self._cached_bytes = 0
        self._cached_bytes += len(texts.values)
        return Ragged.of(
            [self._model.encode(text) for text in Blobs(texts.values, texts.starts, texts.stops)]
        )


def spot_checks(texts: Texts) -> np.ndarray:
    """Chooses the texts that the reference tokenizes too, by nothing but their lengths.

    They are the first short one, and about one in 500 of all, however long.
    """
    chosen = texts.lengths % _CHECK_ONE_IN == _CHECK_ONE_IN - 1
    first_short = np.flatnonzero(texts.lengths <= SHORT_TEXT_BYTES)[:1]
    chosen[first_short] = True
    return np.flatnonzero(chosen)


def _without_gaps(texts: Texts) -> Texts:
    """Gives texts whose `values` hold them in their order, and nothing else."""
    if not np.array_equal(texts.starts[1:], texts.stops[:-1]):
        return texts.compact()
    first = texts.starts[0]
    return Texts(texts.values[first : texts.stops[-1]], texts.starts - first, texts.stops - first)
