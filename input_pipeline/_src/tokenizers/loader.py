"""Loads a tokenizer when a source first needs it, since data that holds ids needs none."""

import functools
import threading
from dataclasses import dataclass

from ..base import log
from ..config import TokenizerSettings
from ..storage import Storage
from .coverage import Coverage, UnsupportedModel
from .fast import NOT_INSTALLED, FastTokenizer, convert_sentencepiece, coverage_of, load_fast
from .files import Remembered, TokenizerFiles, find_tokenizer
from .reference import Reference, SentencePiece, Tokenizer, load_reference


@dataclass(frozen=True)
class Backend:
    """The library that tokenizes a run's text, and why it is that one."""

    name: str
    reason: str

    @property
    def lacks_extra(self) -> bool:
        """Whether only the `fast` extra keeps the faster library from being tried."""
        return self.reason == NOT_INSTALLED

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


class TokenizerLoader:
    """`revision` is that of a tokenizer on the Hub, or "" for the one that its name stands for."""

    def __init__(self, settings: TokenizerSettings, storage: Storage, revision: str = "") -> None:
        self.settings = settings
        self.storage = storage
        self.read_file = Remembered(storage.read_if_there)  # for a template
        self.is_in_worker = False
        self._revision = revision
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        """A worker loads the tokenizer from the very bytes that this process has read."""
        left_out = "storage", "reference", "_choice", "_lock"
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, is_in_worker=True, _lock=threading.Lock())

    @property
    def revision(self) -> str:
        return self.files.revision if "files" in vars(self) else self._revision

    @functools.cached_property
    def files(self) -> TokenizerFiles:
        return find_tokenizer(self.settings, self.storage, self._revision)

    @functools.cached_property
    def reference(self) -> Reference:
        return load_reference(self.files)

    @property
    def fastest(self) -> Tokenizer:
        """The tokenizer for a source's text. It gives the same ids as `reference`."""
        # Many threads may be the first to ask, and a large one takes seconds and hundreds of MB.
        with self._lock:
            tokenizer, _reason = self._choice
        return tokenizer

    @property
    def backend(self) -> Backend:
        """Says which library is behind `fastest`, and why."""
        with self._lock:
            tokenizer, reason = self._choice
        return Backend(name=tokenizer.library, reason=reason)

    @property
    def is_faster_in_workers(self) -> bool:
        """Whether a worker would tokenize faster than a thread does. It loads nothing to tell."""
        if "_choice" not in vars(self):
            return False
        tokenizer, _reason = self._choice
        return isinstance(tokenizer, FastTokenizer) and isinstance(self.reference, SentencePiece)

    @functools.cached_property
    def _choice(self) -> tuple[Tokenizer, str]:
        if not self.settings.allow_fast:
            return self.reference, "tokenizer_backend=reference"
        try:
            fast = load_fast(
                self.reference, lambda: self._converted, self._coverage, self.is_in_worker
            )
        except UnsupportedModel as error:
            log.info("Tokenizing with %s: %s.", self.reference.library, error)
            return self.reference, str(error)
        return (
            fast,
            f"it supports this model; texts with special strings go to {self.reference.library}",
        )

    @functools.cached_property
    def _coverage(self) -> Coverage:
        """It goes to the workers with the loader, so that they need not study the model again."""
        return coverage_of(self.reference, self.files)

    @functools.cached_property
    def _converted(self) -> bytes:
        """It goes to the workers too."""
        return convert_sentencepiece(self.files)
