"""The tokenizer as users and their tasks see it."""

from collections.abc import Iterable

import numpy as np

from ..base import ConfigError
from .fast import SHORT_TEXT_BYTES
from .loader import TokenizerLoader


class RunTokenizer:
    """The run's tokenizer, which is loaded when it is first used."""

    def __init__(self, loader: TokenizerLoader) -> None:
        self._loader = loader

    def encode(self, text: str) -> np.ndarray:
        """Gives the ids of a text, with no BOS or EOS."""
        # The fast tokenizer would have the reference check a short text anyway.
        tokenizer = self._loader.fastest if len(text) > SHORT_TEXT_BYTES else self._loader.reference
        return next(iter(tokenizer.encode([text]))).astype(np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        return self._loader.reference.decode(np.asarray(ids).tolist())

    def id_of(self, token: str) -> int:
        """Gives the id of a special token, or of any text that is one token."""
        ids = self.encode(token)
        if len(ids) == 1:
            return int(ids[0])
        # Some libraries encode the name of a special token as text, or put a space before it.
        named = self._loader.reference.id_named(token)
        if named is None:
            raise ConfigError(
                f"The tokenizer {self._loader.files.path} has no single token for {token!r}. "
                "Add one."
            )
        return named

    @property
    def bos_id(self) -> int | None:
        return self._loader.reference.bos

    @property
    def eos_id(self) -> int | None:
        return self._loader.reference.eos

    @property
    def pad_id(self) -> int | None:
        """The tokenizer's own id for padding, if it names one. Batches are padded with 0."""
        return self._loader.reference.pad

    @property
    def vocab_size(self) -> int:
        return self._loader.reference.size
