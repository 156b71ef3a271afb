"""Finds a tokenizer's files: on disk, in a bucket, among MaxText's assets or on the Hub."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..base import ConfigError, Json, describe
from ..config import TokenizerSettings, maxtext_folder
from ..storage import Storage, is_remote, join_path, local_path, refuse_lfs_pointer, retries

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([\w./-]+))?")
_OLDER_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)


class Remembered:
    """Reads each small file once. A copy in a worker knows only those, so it cannot see other contents."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read, self._files = read, dict[str, bytes | None]()

    def __call__(self, name: str) -> bytes | None:
        if name not in self._files:
            self._files[name] = self._read(name)
        return self._files[name]

    def __getstate__(self) -> dict[str, object]:
        return {"_files": dict(self._files)}


@dataclass(frozen=True)
class TokenizerFiles:
    path: str
    kind: str
    model: bytes
    beside: Callable[[str], bytes | None]  # reads another file of a Hugging Face tokenizer
    revision: str = ""  # the commit that they come from, if they are on the Hub

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model).hexdigest()[:16]

    def json(self, name: str) -> dict[str, Json]:
        """Reads the keys of a file beside the model. A file that is not there has none."""
        data = self.beside(name) or b"{}"
        try:
            keys = json.loads(data)
        except ValueError:
            keys = None
        if not isinstance(keys, dict):
            raise ConfigError(
                f"tokenizer_path={self.path!r}: its {name} is not a JSON object. Mend or remove it."
            )
        return keys

    def settings(self) -> dict[str, Json]:
        """Gives the keys that are set in tokenizer_config.json, such as the chat template."""
        return {key: value for key, value in self.json("tokenizer_config.json").items() if value}


def find_tokenizer(settings: TokenizerSettings, storage: Storage, revision: str) -> TokenizerFiles:
    """`revision` overrules the one in the name of a tokenizer on the Hub."""
    path = _among_assets(settings.path or settings.default_path) or settings.path
    if not path:
        raise ConfigError(
            "tokenizer_path is empty. Set it, or set tokenize_train_data=false if the data holds ids."
        )
    kind = settings.kind
    on_hub = (
        not os.path.exists(local_path(path))
        and not path.endswith(".json")
        and _HUB_NAME.fullmatch(path)
    )
    if (
        kind == "sentencepiece"
    ):  # This is the default, so it gives way where the path leaves no doubt.
        if path.endswith(".tiktoken"):
            kind = "tiktoken"
        elif path.endswith(".json") or os.path.isdir(path):
            kind = "huggingface"
        elif settings.prefer_hub and not path.endswith(".model"):
            is_folder = (
                is_remote(path)
                and storage.read_if_there(join_path(path, "tokenizer.json")) is not None
            )
            kind = "huggingface" if on_hub or is_folder else kind
    folder = (path.rpartition("/")[0] or ".") if path.endswith(".json") else path
    whole_folder = kind == "huggingface" and folder == path
    hub = (
        _Hub(on_hub[1], revision or on_hub[2] or "", storage.hf_token)
        if on_hub and whole_folder
        else None
    )

    @Remembered
    def beside(name: str) -> bytes | None:
        return hub.read(name) if hub else storage.read_if_there(join_path(folder, name))

    model = beside("tokenizer.json") if whole_folder else storage.read_if_there(path)
    if (
        model is None
        and whole_folder
        and (older := [name for name in _OLDER_FILES if beside(name)])
    ):
        raise ConfigError(
            f"tokenizer_path={path!r} has {' and '.join(older)}, but no tokenizer.json. Write one with transformers' "
            "AutoTokenizer.from_pretrained(path).save_pretrained(folder), or name a .model file itself with "
            "tokenizer_type=sentencepiece."
        )
    if model is None:
        raise ConfigError(
            f"tokenizer_path={path!r} {'has no tokenizer.json' if whole_folder else 'does not exist'}. "
            "Check the path; a name on the Hub needs tokenizer_type=huggingface."
        )
    refuse_lfs_pointer(path, model)
    return TokenizerFiles(path, kind, model, beside, hub.revision if hub else "")


def _among_assets(path: str) -> str | None:
    maxtext = maxtext_folder()
    root = os.environ.get("MAXTEXT_ASSETS_ROOT") or (maxtext and maxtext / "assets")
    if not root or not path or os.path.exists(path):
        return None
    name = re.sub(r"^(src/maxtext/)?(assets/)?(tokenizers/)?", "", path)
    return next(
        (str(file) for file in (Path(root, "tokenizers", name), Path(root, name)) if file.exists()),
        None,
    )


@dataclass
class _Hub:
    """Takes all the files from the commit that gave the first, since a branch may move in between."""

    repo: str
    revision: str
    token: str | None

    def read(self, name: str) -> bytes | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(
                hf_hub_download(self.repo, name, revision=self.revision or None, token=self.token)
            )
        except Exception as error:
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not unreachable:
                return None
            # A mirror of the Hub may not say what it is that was not found.
            if name != "tokenizer.json" and (
                retries.status_of(error) == 404 or (unreachable and os.getenv("HF_HUB_OFFLINE"))
            ):
                return None
            raise ConfigError(
                f"tokenizer_path={self.repo!r} is not on disk, and the Hub did not give its {name} "
                f"({describe(error)}). Check the name; a gated model needs HF_TOKEN."
            ) from None
        self.revision = path.parents[
            name.count("/")
        ].name  # The cache has a folder for each commit.
        return path.read_bytes()
