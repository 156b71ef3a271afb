"""Finds a tokenizer's files: on disk, in a bucket, among MaxText's assets or on the Hub."""

import functools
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
_CHECK_THE_PATH = "Check the path; a name on the Hub needs tokenizer_type=huggingface."
_OLDER_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)


class Remembered:
    """Reads each small file once.

    A copy in a worker knows only those files, so it can never see other contents.
    """

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read
        self._files: dict[str, bytes | None] = {}

    def __call__(self, name: str) -> bytes | None:
        if name not in self._files:
            self._files[name] = self._read(name)
        return self._files[name]

    def __getstate__(self) -> dict[str, object]:
        return {"_files": dict(self._files)}


@dataclass(frozen=True)
class TokenizerFiles:
    """The bytes of a tokenizer's model, and a way to read the files beside it."""

    path: str
    kind: str
    model: bytes
    beside: Callable[[str], bytes | None]  # reads another file of a Hugging Face tokenizer
    revision: str = ""  # the commit that they come from, if they are on the Hub

    @functools.cached_property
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
    """Reads the tokenizer that `tokenizer_path` names: a file, a folder or a name on the Hub.

    `revision` overrules the one in a name on the Hub.
    """
    path = _among_assets(settings.path or settings.default_path) or settings.path
    if not path:
        raise ConfigError(
            "tokenizer_path is empty. Set it, or set tokenize_train_data=false if the data holds "
            "ids."
        )
    hub_name = None
    if not os.path.exists(local_path(path)) and not path.endswith(".json"):
        hub_name = _HUB_NAME.fullmatch(path)
    kind = _kind_of(path, settings, storage, may_be_on_hub=hub_name is not None)

    folder = path
    if path.endswith(".json"):
        folder = path.rpartition("/")[0] or "."
    is_folder = kind == "huggingface" and folder == path
    hub = None
    if hub_name and is_folder:
        hub = _Hub(hub_name[1], revision or hub_name[2] or "", storage.hf_token)

    @Remembered
    def beside(name: str) -> bytes | None:
        if hub:
            return hub.read(name)
        return storage.read_if_there(join_path(folder, name))

    model = beside("tokenizer.json") if is_folder else storage.read_if_there(path)
    if model is None and is_folder:
        raise _lacks_model(path, older_files=[name for name in _OLDER_FILES if beside(name)])
    if model is None:
        raise ConfigError(f"tokenizer_path={path!r} does not exist. {_CHECK_THE_PATH}")
    refuse_lfs_pointer(path, model)
    return TokenizerFiles(
        path=path, kind=kind, model=model, beside=beside, revision=hub.revision if hub else ""
    )


def _kind_of(path: str, settings: TokenizerSettings, storage: Storage, may_be_on_hub: bool) -> str:
    """Gives `tokenizer_type`, whose default gives way where the path leaves no doubt."""
    if settings.kind != "sentencepiece":
        return settings.kind
    if path.endswith(".tiktoken"):
        return "tiktoken"
    if path.endswith(".json") or os.path.isdir(path):
        return "huggingface"
    if path.endswith(".model"):
        return settings.kind
    if is_remote(path) and storage.read_if_there(join_path(path, "tokenizer.json")) is not None:
        return "huggingface"
    if may_be_on_hub and settings.prefer_hub:
        return "huggingface"
    return settings.kind


def _lacks_model(folder: str, older_files: list[str]) -> ConfigError:
    if not older_files:
        return ConfigError(f"tokenizer_path={folder!r} has no tokenizer.json. {_CHECK_THE_PATH}")
    return ConfigError(
        f"tokenizer_path={folder!r} has {' and '.join(older_files)}, but no tokenizer.json. Write "
        "one with transformers' AutoTokenizer.from_pretrained(path).save_pretrained(folder), or "
        "name a .model file itself with tokenizer_type=sentencepiece."
    )


def _among_assets(path: str) -> str | None:
    """Looks among MaxText's own tokenizers for a path that does not exist."""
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
    """Reads from the Hub. All files come from the commit of the first, since a branch may move."""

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
