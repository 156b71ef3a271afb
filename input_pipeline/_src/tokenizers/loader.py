"""Loads a tokenizer when a source first needs it, since data that holds ids needs none."""

import functools
import threading

from ..config import TokenizerSettings
from ..storage import Storage
from .fast import with_fast_backend
from .files import Remembered, TokenizerFiles, find_tokenizer
from .reference import Tokenizer, load_reference


class TokenizerLoader:
    """`revision` is that of a tokenizer on the Hub, or "" for the one that its name stands for."""

    def __init__(self, settings: TokenizerSettings, storage: Storage, revision: str = "") -> None:
        self.settings, self.storage, self._revision = settings, storage, revision
        self.read_file = Remembered(storage.read_if_there)  # for a template
        self.is_in_worker, self._lock = False, threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        """A worker loads the tokenizer from the very bytes that this process has read."""
        left_out = "storage", "reference", "_fastest", "_lock"
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, is_in_worker=True, _lock=threading.Lock())

    @property
    def is_faster_in_a_worker(self) -> bool:
        return getattr(self.fastest, "is_faster_alone", False)

    @property
    def revision(self) -> str:
        return self.files.revision if "files" in vars(self) else self._revision

    @functools.cached_property
    def files(self) -> TokenizerFiles:
        return find_tokenizer(self.settings, self.storage, self._revision)

    @functools.cached_property
    def reference(self) -> Tokenizer:
        return load_reference(self.files)

    @property
    def fastest(self) -> Tokenizer:
        with self._lock:  # Many threads may be the first to ask, and a large one takes seconds and hundreds of MB.
            return self._fastest

    @functools.cached_property
    def _fastest(self) -> Tokenizer:
        if not self.settings.allow_fast:
            return self.reference
        return with_fast_backend(self.reference, self.files, self.is_in_worker)
