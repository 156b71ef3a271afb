"""Loads a tokenizer when a source first needs it, since data that holds ids needs none."""

import functools

from ..config import TokenizerSettings
from ..storage import Storage
from .fast import with_fast_backend
from .files import TokenizerFiles, find_tokenizer
from .reference import Tokenizer, load_reference


class TokenizerLoader:
    """`revision` is that of a tokenizer on the Hub, or "" for the one that its name stands for."""

    def __init__(self, settings: TokenizerSettings, storage: Storage, revision: str = "") -> None:
        self.settings, self.storage, self._revision = settings, storage, revision

    @property
    def revision(self) -> str:
        return self.files.revision if "files" in vars(self) else self._revision

    @functools.cached_property
    def files(self) -> TokenizerFiles:
        return find_tokenizer(self.settings, self.storage, self._revision)

    @functools.cached_property
    def reference(self) -> Tokenizer:
        return load_reference(self.files)

    @functools.cached_property
    def fastest(self) -> Tokenizer:
        return with_fast_backend(self.reference, self.files) if self.settings.allow_fast else self.reference
