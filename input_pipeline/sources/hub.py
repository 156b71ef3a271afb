"""Finds the files of a split of a Hugging Face data set: on the Hub, in a copy of it, or from `save_to_disk`."""

import json
import os
import re
from typing import Any

import yaml
from fsspec.utils import glob_translate

from input_pipeline.config.datasets import SourceSpec
from input_pipeline.errors import ConfigError, DataError, suggest
from input_pipeline.sources import formats
from input_pipeline.sources.storage import Storage, is_remote, join, local_path

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def find(spec: SourceSpec, storage: Storage, revision: str) -> tuple[dict[str, int], str]:
    """The sizes of the files, and the revision of the Hub that they belong to."""
    if not spec.hf_files and not re.fullmatch(r"[\w.+-]+", spec.split):
        raise ConfigError(
            f"The split {spec.split!r} is a slice, which only dataset_type=tfds reads. Name a whole split."
        )
    root = spec.paths[0].rstrip("/")
    if is_remote(root) or os.path.isdir(local_path(root)):
        root = root if is_remote(root) else os.path.abspath(local_path(root))
        sizes = {path[len(root) + 1 :]: size for path, size in storage.find(root).items()}
    else:
        root, sizes, revision = _on_hub(root, storage, revision)
    names = [name for split in spec.split.split("+") for name in _choose(spec, split, root, sizes, storage)]
    return {join(root, name): sizes[name] for name in names}, revision


def _on_hub(name: str, storage: Storage, revision: str) -> tuple[str, dict[str, int], str]:
    from huggingface_hub import HfApi

    repo, _, asked = name.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo):
        raise ConfigError(f"hf_path={name!r} is neither a folder nor the name of a data set on the Hub.")
    api, url = HfApi(token=storage.hf_token), f"hf://datasets/{repo}"
    commit = revision or storage.retry(url, lambda: api.dataset_info(repo, revision=asked or None).sha, listing=True)
    tree = storage.retry(
        url, lambda: list(api.list_repo_tree(repo, repo_type="dataset", revision=commit, recursive=True)), listing=True
    )
    return f"{url}@{commit}", {entry.path: entry.size for entry in tree if hasattr(entry, "size")}, str(commit)


def _choose(spec: SourceSpec, split: str, root: str, sizes: dict[str, int], storage: Storage) -> list[str]:
    if "state.json" in sizes or "dataset_dict.json" in sizes:
        return _saved_to_disk(split, root, sizes, storage)
    folder = f"{spec.hf_data_dir.strip('/')}/" if spec.hf_data_dir else ""
    data = sorted(name for name in sizes if not formats.is_stray(name) and formats.format_by_name(name))
    if spec.hf_files:
        splits = {split: _matching([folder + pattern for pattern in spec.hf_files], data)}
    else:
        card = {} if folder else _card(spec, storage.read_if_there(join(root, "README.md")) or b"")
        folder = folder or (f"{card['data_dir'].strip('/')}/" if card.get("data_dir") else "")
        splits = _declared(card["data_files"], folder, data) if card.get("data_files") else _by_names(folder, data)
    if not splits.get(split):
        known = [name for name in splits if splits[name]]
        raise ConfigError(
            f"{root} has no Parquet, JSON Lines, text or Arrow files for the split {split!r}. It has {known}. "
            "Set train_split or hf_eval_split, or name the files in hf_train_files or hf_eval_files."
        )
    return splits[split]


def _saved_to_disk(split: str, root: str, sizes: dict[str, int], storage: Storage) -> list[str]:
    folder = "" if "state.json" in sizes else f"{split}/"
    if f"{folder}state.json" not in sizes:
        known = sorted(name.partition("/")[0] for name in sizes if name.endswith("/state.json"))
        raise ConfigError(f"{root} has no split {split!r}. It has {known}. Set train_split or hf_eval_split.")
    state = json.loads(storage.read_if_there(join(root, f"{folder}state.json")) or b"")
    names = [folder + file["filename"] for file in state["_data_files"]]
    for name in set(names) - set(sizes):
        raise DataError(f"{join(root, name)} is missing, but state.json lists it. Copy it again.")
    return names


def _card(spec: SourceSpec, readme: bytes) -> dict[str, Any]:
    """The entry for `hf_name` among the `configs` in the front matter of the README."""
    front = re.match(r"\s*---\s*\n(.*?)\n---", readme.decode("utf-8-sig", errors="replace"), re.DOTALL)
    entries = (yaml.safe_load(front.group(1)) or {}).get("configs") or [] if front else []
    configs = {str(entry.get("config_name", "default")): entry for entry in entries} or {"default": {}}
    default = next((name for name, entry in configs.items() if entry.get("default")), "default")
    name = spec.hf_name or (next(iter(configs)) if len(configs) == 1 else default)
    if name not in configs:
        raise ConfigError(f"hf_name={spec.hf_name!r}, but {spec.paths[0]} has {list(configs)}.{suggest(name, configs)}")
    return configs[name]


def _matching(patterns: str | list[str], names: list[str]) -> list[str]:
    rules = [re.compile(glob_translate(pattern)) for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
    return [name for rule in rules for name in names if rule.match(name)]


def _declared(files: Any, folder: str, names: list[str]) -> dict[str, list[str]]:
    if isinstance(files, list) and isinstance(files[0], dict):
        files = {entry["split"]: entry["path"] for entry in files}
    inner = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    splits = files if isinstance(files, dict) else {"train": files}
    return {split: [folder + name for name in _matching(patterns, inner)] for split, patterns in splits.items()}


def _by_names(folder: str, names: list[str]) -> dict[str, list[str]]:
    """The Hub's rules where no config lists the files: shard names, then folder names, then file names."""
    inner = {name: "/" + name.removeprefix(folder) for name in names if name.startswith(folder)}
    splits: dict[str, list[str]] = {}
    for name, path in inner.items():
        if match := re.match(r"/data/([\w.]+)-\d{5}-of-\d{5}", path):
            splits.setdefault(match.group(1), []).append(name)
    for rule in (r"[-._ 0-9/]({})([-._ 0-9][^/]*)?/", r"[-._ 0-9/]({})[-._ 0-9][^/]*$"):
        if not any(splits.values()):
            splits = {
                split: [name for name, path in inner.items() if re.search(rule.format(words), path)]
                for split, words in _SPLIT_WORDS.items()
            }
    return splits if any(splits.values()) else {"train": list(inner)}
