"""The reference libraries, which define the ids.

Each adds no BOS or EOS, and runs on the calling thread.
"""

import base64
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..base import Arrays, ConfigError, Strings, describe
from .files import TokenizerFiles
from .folder import read_folder, vocabulary_of


class Tokenizer(Protocol):
    library: str
    bos: int | None
    eos: int | None
    pad: int | None
    size: int  # above every id

    @property
    def specials(self) -> list[str]:
        """The strings that name a token of their own."""

    def encode(self, texts: Strings) -> Arrays: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class SentencePiece:
    """A sentencepiece model. The names of its control tokens stay text."""

    library = "sentencepiece"

    def __init__(self, files: TokenizerFiles) -> None:
        import sentencepiece

        self._model = sentencepiece.SentencePieceProcessor()
        self._model.LoadFromSerializedProto(files.model)
        self.bos = _unless_negative(self._model.bos_id())
        self.eos = _unless_negative(self._model.eos_id())
        self.pad = _unless_negative(self._model.pad_id())
        self.size = self._model.vocab_size()

    @functools.cached_property
    def specials(self) -> list[str]:
        model = self._model
        return [
            model.id_to_piece(id)
            for id in range(self.size)
            if model.is_control(id) or model.is_unknown(id)
        ]

    def encode(self, texts: Strings) -> list[np.ndarray]:
        return self._model.encode(list(texts), return_type="numpy", num_threads=1) if texts else []

    def id_named(self, name: str) -> int | None:
        """Gives the id of the piece with just this name, if there is one."""
        id = self._model.piece_to_id(name)
        if self._model.id_to_piece(id) != name:
            return None
        return id

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


def _unless_negative(id: int) -> int | None:
    return None if id < 0 else id


class Tiktoken:
    """A Llama 3 vocabulary. Special strings in text stay text."""

    library = "tiktoken"
    # Llama 3 has 256 special ids after those of its file. These are the names that 3.1 gives them.
    _SPECIALS = (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag"),
        *(f"reserved_special_token_{number}" for number in range(3, 248)),
    )
    _PATTERN = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    # Llama 3 defines its ids with texts cut at these lengths. Beyond them the library can overflow
    # its stack.
    _LONGEST_TEXT = 400_000
    _LONGEST_WORD = 25_000

    def __init__(self, files: TokenizerFiles) -> None:
        import tiktoken

        pairs = (line.split() for line in files.model.splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        self.specials = [f"<|{name}|>" for name in self._SPECIALS]
        self.pad: int | None = None
        self.bos: int | None = len(ranks)
        self.eos: int | None = len(ranks) + 1
        self.size = len(ranks) + len(self.specials)
        special_ids = {name: len(ranks) + i for i, name in enumerate(self.specials)}
        self._model = tiktoken.Encoding(
            "", pat_str=self._PATTERN, mergeable_ranks=ranks, special_tokens=special_ids
        )

    def encode(self, texts: Strings) -> list[np.ndarray]:
        return [self._encode(text) for text in texts]

    def id_named(self, name: str) -> int | None:
        """Gives the id of the special token with this name, if there is one."""
        if name not in self.specials:
            return None
        return self._model.encode_single_token(name)

    def _encode(self, text: str) -> np.ndarray:
        encode = self._model.encode_to_numpy
        if len(text) <= self._LONGEST_WORD:
            return encode(text, disallowed_special=())
        return np.concatenate([encode(part, disallowed_special=()) for part in self._cut(text)])

    def _cut(self, text: str) -> Iterator[str]:
        """Cuts a long text, and then within each long run of spaces or of other characters."""
        longest = self._LONGEST_WORD
        long_word = re.compile(rf"(?<!\s)\s{{{longest + 1},}}|(?<!\S)\S{{{longest + 1},}}")
        for at in range(0, len(text), self._LONGEST_TEXT):
            part = text[at : at + self._LONGEST_TEXT]
            start = 0
            for word in long_word.finditer(part):
                for stop in range(word.start() + longest, word.end(), longest):
                    yield part[start:stop]
                    start = stop
            yield part[start:]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


class HuggingFace:
    """A `tokenizer.json` and the files beside it. Special strings in text get their ids."""

    library = "tokenizers"
    # For a tokenizer.json that comes without the config that names its special tokens.
    _USUAL_BOS = ("<s>", "<|begin_of_text|>", "<bos>", "[CLS]", "[BOS]")
    _USUAL_EOS = ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>", "[SEP]", "[EOS]")

    def __init__(self, files: TokenizerFiles) -> None:
        os.environ.setdefault(
            "TOKENIZERS_PARALLELISM", "false"
        )  # Our own threads already fill the cores.
        import tokenizers

        folder = read_folder(files)
        self._files = files
        self.settings = folder.settings
        self.definition = json.dumps(
            folder.tokenizer, ensure_ascii=False, separators=(",", ":")
        ).encode()
        # The definition without its bulk, for those who need only its rules.
        self.outline = folder.tokenizer | {
            "model": folder.tokenizer["model"] | {"vocab": None, "merges": None}
        }

        self._model: Any = tokenizers.Tokenizer.from_str(self.definition.decode())
        self.compiled = hasattr(self._model, "compile")  # from version 1.0 on
        self._spells_specials = bool(self.settings.get("split_special_tokens"))
        if self.compiled:
            self._compile()
            added = self._model.added_tokens
        else:
            self._model.encode_special_tokens = self._spells_specials
            added = self._model.get_added_tokens_decoder()
        # `token_to_id` of version 1.0 does not find an added token that the normalizer changes.
        self._added_ids = {token.content: id for id, token in added.items()}
        self.specials = list(self._added_ids)
        self.size = max([*vocabulary_of(folder.tokenizer).values(), *added]) + 1

        self.pad = self._named("pad_token")
        self.bos = self._named("bos_token")
        self.eos = self._named("eos_token")
        if "bos_token" not in self.settings and "eos_token" not in self.settings:
            self.bos = self._unnamed(self._USUAL_BOS, "bos_token_id")
            self.eos = self._unnamed(self._USUAL_EOS, "eos_token_id")

    def _compile(self) -> None:
        try:
            self._model = self._model.compile()
        except ValueError as error:
            raise ConfigError(
                f"tokenizer_path={self._files.path!r} needs an older library ({error}). "
                "Install 'tokenizers<1'."
            ) from None

    def stops(self) -> list[str]:
        """The tokens that end generation."""
        ids = dict.fromkeys([self.eos, *self._ids("generation_config.json", "eos_token_id")])
        names = {id: name for name, id in self._added_ids.items()}
        return [names.get(id) or self.decode([id]) for id in ids if id is not None]

    def id_named(self, name: str) -> int | None:
        """Gives the id of the added token with this name, if there is one."""
        return self._added_ids.get(name)

    def _named(self, key: str) -> int | None:
        return self._added_ids.get(self.settings.get(key, ""))

    def _unnamed(self, usual_names: tuple[str, ...], key: str) -> int | None:
        """Finds a special token by its usual names, or else under `key` in the model's config."""
        for name in usual_names:
            if name in self._added_ids:
                return self._added_ids[name]
        return next(iter(self._ids("config.json", key)), None)

    def _ids(self, file: str, key: str) -> list[int]:
        found = self._files.json(file).get(key)
        if not isinstance(found, list):
            found = [found]
        return [id for id in found if isinstance(id, int) and 0 <= id < self.size]

    def encode(self, texts: Strings) -> list[np.ndarray]:
        texts = list(texts)
        if self.compiled:
            encoded = self._model.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=self._spells_specials
            )
            return [np.from_dlpack(one.ids_dlpack) for one in encoded]
        return [
            np.array(one.ids, np.uint32)
            for one in self._model.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids), skip_special_tokens=False)


Reference = SentencePiece | Tiktoken | HuggingFace


def load_reference(files: TokenizerFiles) -> Reference:
    kinds: dict[str, Callable[[TokenizerFiles], Reference]] = {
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
            f"tokenizer_path={files.path!r} is not a {files.kind} tokenizer "
            f"({describe(error)[:200]}). "
            f"Set tokenizer_type to one of {', '.join(kinds)}."
        ) from None
