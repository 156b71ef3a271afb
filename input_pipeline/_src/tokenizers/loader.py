"""Loads a tokenizer when a source first needs it, since data that holds ids needs none."""

import functools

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
        self.is_in_worker = False

    def __getstate__(self) -> dict[str, object]:
        """A worker loads the tokenizer from the very bytes that this process has read."""
        kept = {name: value for name, value in vars(self).items() if name not in ("storage", "reference", "fastest")}
        return kept | {"is_in_worker": True}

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

    @functools.cached_property
    def fastest(self) -> Tokenizer:
        if not self.settings.allow_fast:
            return self.reference
        return with_fast_backend(self.reference, self.files, self.is_in_worker)
