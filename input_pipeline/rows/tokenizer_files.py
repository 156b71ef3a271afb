"""Finds a tokenizer's files: on disk, in a bucket, among MaxText's assets or on the Hub."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from input_pipeline.config.keys import Config
from input_pipeline.config.other_keys import maxtext_folder
from input_pipeline.errors import ConfigError, describe
from input_pipeline.sources.storage import Storage, is_remote, join, local_path


@dataclass(frozen=True)
class TokenizerFiles:
    path: str
    kind: str
    model: bytes
    beside: Callable[[str], bytes | None]  # reads another file of a Hugging Face tokenizer

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model).hexdigest()[:16]

    def settings(self) -> dict[str, Any]:
        """The special tokens and chat template of a Hugging Face tokenizer."""
        merged: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            try:
                merged |= {key: value for key, value in json.loads(self.beside(name) or "{}").items() if value}
            except (ValueError, AttributeError):
                raise ConfigError(f"tokenizer_path={self.path!r}: its {name} is not a JSON object.") from None
        return {k: v["content"] if isinstance(v, dict) and "content" in v else v for k, v in merged.items()}


def find_tokenizer(config: Config, storage: Storage) -> TokenizerFiles:
    # MaxText's default is its Llama 2 file, unless a model is named.
    default = "tokenizer.llama2" if getattr(config, "model_name", "default") == "default" else ""
    path = _among_assets(config.tokenizer_path or default) or config.tokenizer_path
    if not path:
        raise ConfigError("tokenizer_path is empty. Set it, or set tokenize_train_data=false if the data holds ids.")
    kind, on_disk = config.tokenizer_type, os.path.exists(local_path(path))
    if kind == "sentencepiece":  # the default, which gives way where the path leaves no doubt
        if path.endswith(".tiktoken"):
            kind = "tiktoken"
        elif path.endswith(".json") or os.path.isdir(path) or (config.dataset_type == "hf" and not on_disk):
            kind = "huggingface"

    folder = (path.rpartition("/")[0] or ".") if path.endswith(".json") else path

    def beside(name: str) -> bytes | None:
        if on_disk or is_remote(path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) or folder != path:
            return storage.read_if_there(join(folder, name))
        return _from_hub(path, name, storage.hf_token)

    model = beside("tokenizer.json") if kind == "huggingface" and folder == path else storage.read_if_there(path)
    if model is None:
        missing = "has no tokenizer.json" if kind == "huggingface" and folder == path else "does not exist"
        raise ConfigError(
            f"tokenizer_path={path!r} {missing}. Check the path; a name on the Hub needs tokenizer_type=huggingface."
        )
    return TokenizerFiles(path, kind, model, beside)


def _among_assets(path: str) -> str | None:
    maxtext = maxtext_folder()
    root = os.environ.get("MAXTEXT_ASSETS_ROOT") or (maxtext and maxtext / "assets")
    if not root or not path or os.path.exists(path):
        return None
    name = re.sub(r"^(src/maxtext/)?(assets/)?(tokenizers/)?", "", path)
    return next((str(file) for file in (Path(root, "tokenizers", name), Path(root, name)) if file.exists()), None)


def _from_hub(repo: str, name: str, token: str | None) -> bytes | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, token=token)).read_bytes()
    except Exception as error:
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        if unreachable and name != "tokenizer.json" and os.environ.get("HF_HUB_OFFLINE"):
            return None
        raise ConfigError(
            f"tokenizer_path={repo!r} is not on disk, and the Hub did not give its {name} ({describe(error)}). "
            "Check the name; a gated model needs HF_TOKEN."
        ) from None
