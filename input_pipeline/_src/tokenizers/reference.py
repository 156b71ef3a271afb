"""The reference libraries, which define the ids. Each adds no BOS or EOS, and runs on the calling thread."""

import base64
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..base import Arrays, ConfigError, Strings, describe
from .files import TokenizerFiles


class Tokenizer(Protocol):
    bos: int | None
    eos: int | None
    pad: int | None
    size: int  # above every id
    specials: list[str]  # strings that name a token of their own

    def encode(self, texts: Strings) -> Arrays: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class SentencePiece:
    def __init__(self, files: TokenizerFiles) -> None:
        import sentencepiece

        self._model = model = sentencepiece.SentencePieceProcessor()
        model.LoadFromSerializedProto(files.model)
        self.bos, self.eos, self.pad = (
            None if id < 0 else id for id in (model.bos_id(), model.eos_id(), model.pad_id())
        )
        self.size = model.vocab_size()
        ids = range(self.size)
        self.specials = [model.id_to_piece(id) for id in ids if model.is_control(id) or model.is_unknown(id)]

    def encode(self, texts: Strings) -> list[np.ndarray]:
        return self._model.encode(list(texts), return_type="numpy", num_threads=1) if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


class Tiktoken:
    """A Llama 3 vocabulary. Special strings in text stay text."""

    _PATTERN = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    # Llama 3 defines its ids with texts cut at these lengths, beyond which the library can overflow its stack.
    _LONGEST_TEXT, _LONGEST_WORD = 400_000, 25_000

    def __init__(self, files: TokenizerFiles) -> None:
        import tiktoken

        pairs = (line.split() for line in files.model.splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        self.specials = ["<|begin_of_text|>", "<|end_of_text|>"]
        self.pad: int | None = None
        self.bos: int | None = len(ranks)
        self.eos: int | None = len(ranks) + 1
        self.size = len(ranks) + 2
        special_ids = {name: len(ranks) + i for i, name in enumerate(self.specials)}
        self._model = tiktoken.Encoding("", pat_str=self._PATTERN, mergeable_ranks=ranks, special_tokens=special_ids)

    def encode(self, texts: Strings) -> list[np.ndarray]:
        def encode(text: str) -> np.ndarray:
            return self._model.encode_to_numpy(text, disallowed_special=())

        return [
            encode(text) if len(text) <= self._LONGEST_WORD else np.concatenate([*map(encode, self._cut(text))])
            for text in texts
        ]

    def _cut(self, text: str) -> Iterator[str]:
        longest = self._LONGEST_WORD
        for at in range(0, len(text), self._LONGEST_TEXT):
            part, start = text[at : at + self._LONGEST_TEXT], 0
            for word in re.finditer(rf"(?<!\s)\s{{{longest + 1},}}|(?<!\S)\S{{{longest + 1},}}", part):
                for stop in range(word.start() + longest, word.end(), longest):
                    yield part[start:stop]
                    start = stop
            yield part[start:]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


class HuggingFace:
    # For a tokenizer.json that comes without the config that names its special tokens.
    _BOS = ("<s>", "<|begin_of_text|>", "<bos>", "[CLS]", "[BOS]")
    _EOS = ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>", "[SEP]", "[EOS]")

    def __init__(self, files: TokenizerFiles) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Our own threads already fill the cores.
        import tokenizers

        model: Any = tokenizers.Tokenizer.from_str(files.model.decode())
        self.compiled = hasattr(model, "compile")  # from version 1.0 on
        if self.compiled:
            model.padding = model.truncation = None
            model = model.compile()
        else:
            model.no_padding()
            model.no_truncation()
        self._model = model
        added = model.added_tokens if self.compiled else model.get_added_tokens_decoder()
        self.specials = [token.content for token in added.values()]
        self.size = max(model.get_vocab().values()) + 1
        self._files, self.settings = files, files.settings()
        self.own_specials = self._special("bos_token", self._BOS), self._special("eos_token", self._EOS)
        (self.bos, self.eos), self.pad = self.own_specials, self._special("pad_token", ())
        if not self.settings.keys() & {"bos_token", "eos_token"} and None in self.own_specials:  # as with GPT-2
            self.bos, self.eos = (
                next(iter(self._ids("config.json", key)), None) if own is None else own
                for own, key in zip(self.own_specials, ("bos_token_id", "eos_token_id"), strict=True)
            )

    def stops(self) -> list[str]:
        """The tokens that end generation."""
        ids = dict.fromkeys([self.eos, *self._ids("generation_config.json", "eos_token_id")])
        return [self.decode([id]) for id in ids if id is not None]

    def _ids(self, file: str, key: str) -> list[int]:
        found = self._files.json(file).get(key, [])
        return [id for id in (found if isinstance(found, list) else [found]) if id in range(self.size)]

    def _special(self, key: str, usual: tuple[str, ...]) -> int | None:
        named = "bos_token" in self.settings or "eos_token" in self.settings
        name = self.settings.get(key) if named else next((name for name in usual if name in self.specials), None)
        return None if name is None else self._model.token_to_id(name)

    def encode(self, texts: Strings) -> list[np.ndarray]:
        texts = list(texts)
        if self.compiled:
            return [np.from_dlpack(one.ids_dlpack) for one in self._model.encode_batch(texts, add_special_tokens=False)]
        return [np.array(one.ids, np.uint32) for one in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids), skip_special_tokens=False)


def load_reference(files: TokenizerFiles) -> Tokenizer:
    kinds: dict[str, Callable[[TokenizerFiles], Tokenizer]] = {
        "sentencepiece": SentencePiece,
        "tiktoken": Tiktoken,
        "huggingface": HuggingFace,
    }
    try:
        return kinds[files.kind](files)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"tokenizer_path={files.path!r} is not a {files.kind} tokenizer ({describe(error)[:200]}). "
            f"Set tokenizer_type to one of {', '.join(kinds)}."
        ) from None
