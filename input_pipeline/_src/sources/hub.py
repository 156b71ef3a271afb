"""Finds the files of a split of a Hugging Face data set, as `datasets` would choose them.

The data set is on the Hub, is a copy of such a repository, or was written by `save_to_disk`.
"""

import collections
import json
import os
import posixpath
import re
from typing import NamedTuple

from fsspec.utils import glob_translate

from ..base import ConfigError, DataError, Json, log
from ..config import FileOptions, SourceSpec
from ..formats import format_by_name, hub_card, is_stray, refuse_copies
from ..storage import (
    WHOLE_LISTING_BYTES,
    Storage,
    file_name,
    find_files,
    is_remote,
    join_path,
    local_path,
)

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IGNORED = re.compile(r"(^|/)(__[^/]*/|config\.json$|dummy_data\.zip$)")
# We do not read these formats. But `datasets` does, so their files decide which splits there are.
_NOT_READ = re.compile(r"\.(zip|h5|hdf5|xml|lance)\b")
_SHARD_OF_SPLIT = re.compile(r"/data/([\w.]+)-\d{5}-of-\d{5}[^/]*\.[^/]*$")
_WORD_IN_FOLDER = r"[-._ 0-9/]({})([-._ 0-9][^/]*)?/"
_WORD_IN_FILE = r"[-._ 0-9/]({})[-._ 0-9][^/]*$"
_FILES_KEYS = "hf_train_files or hf_eval_files"
# Of formats with equally many files, the first here is taken.
_PREFERRED = (
    "parquet",
    "lance",
    "arrow",
    "jsonl",
    "csv",
    "zip",
    "xml",
    "text",
    "tsv",
    "tar",
    "hdf5",
    "h5",
)


class HubFiles(NamedTuple):
    """The files of a source."""

    sizes: dict[str, int]  # by path or URL
    revision: str  # of the Hub, or "" for a folder
    file_options: FileOptions  # of the card


class _Repository(NamedTuple):
    """All the files of a data set."""

    root: str
    sizes: dict[str, int]  # by name, which is the path below the root
    revision: str


def find(spec: SourceSpec, storage: Storage, revision: str) -> HubFiles:
    """Finds the files of the source's splits, at this revision or else at the one it names."""
    if not spec.hf_files and not re.fullmatch(r"[\w.+-]+", spec.split):
        raise ConfigError(
            f"The split {spec.split!r} is not a name, a sum of names or one slice in percent."
        )
    repository = _list_repository(spec.paths[0].rstrip("/"), storage, revision)
    root = repository.root
    sizes = repository.sizes
    splits = spec.split.split("+")
    is_saved = "state.json" in sizes or "dataset_dict.json" in sizes
    if is_saved and not spec.hf_files:
        _refuse_keys_of_a_card(spec, root)
        config = {}
        names = [name for split in splits for name in _saved_to_disk(split, root, sizes, storage)]
    else:
        config = _config(spec, root, storage)
        names = [name for split in splits for name in _choose(spec, split, root, sizes, config)]
    return HubFiles(
        sizes={join_path(root, name): sizes[name] for name in names},
        revision=repository.revision,
        file_options=hub_card.file_options_of(config, spec),
    )


def _refuse_keys_of_a_card(spec: SourceSpec, root: str) -> None:
    for key in ("hf_name", "hf_data_dir"):
        if getattr(spec, key):
            raise ConfigError(
                f"{key}={getattr(spec, key)!r} has no effect on {root}, which save_to_disk wrote: "
                "all of its split is read. Remove the key, or name the folder that you want."
            )


def _list_repository(path: str, storage: Storage, revision: str) -> _Repository:
    """Lists a folder, or else the data set of that name on the Hub."""
    if is_remote(path):
        root = path
    elif os.path.isdir(local_path(path)):
        root = os.path.abspath(local_path(path))
    else:
        return _on_hub(path, storage, revision)
    sizes = {file[len(root) + 1 :]: size for file, size in find_files(storage, root).items()}
    return _Repository(root=root, sizes=sizes, revision=revision)


def _on_hub(name: str, storage: Storage, revision: str) -> _Repository:
    """Lists `owner/name` or `owner/name@branch`, pinned to one commit."""
    from huggingface_hub import HfApi

    repo, _, asked = name.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo):
        raise ConfigError(
            f"hf_path={name!r} is neither a folder nor the name of a data set on the Hub."
        )
    api = HfApi(token=storage.hf_token)
    url = f"hf://datasets/{repo}"

    def find_commit() -> str:
        return str(api.dataset_info(repo, revision=asked or None).sha)

    commit = revision or storage.ask(url, find_commit, listing=True)

    def list_files() -> dict[str, int]:
        tree = api.list_repo_tree(repo, repo_type="dataset", revision=commit, recursive=True)
        return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}

    sizes = storage.ask(url, list_files, WHOLE_LISTING_BYTES, listing=True)
    return _Repository(root=f"{url}@{commit}", sizes=sizes, revision=commit)


def _config(spec: SourceSpec, root: str, storage: Storage) -> Json:
    """Returns the card's config. A source that names its own files gets one only by `hf_name`."""
    names_files = bool(spec.hf_files or spec.hf_data_dir)
    if names_files and not spec.hf_name:
        return {}
    configs = hub_card.configs_of(storage.read_if_there(join_path(root, "README.md")) or b"")
    if names_files:
        return configs.get(spec.hf_name, {})
    return hub_card.chosen_config(spec, configs)


def _choose(
    spec: SourceSpec, split: str, root: str, sizes: dict[str, int], config: Json
) -> list[str]:
    """Returns the names of the files of one split."""
    data = sorted(
        name for name in sizes if not is_stray(name) and not _IGNORED.search(name) and _kind(name)
    )
    if spec.hf_files:
        return _named_files(spec, root, data)
    folder = _as_folder(spec.hf_data_dir or config.get("data_dir"))
    if config.get("data_files") and not spec.hf_data_dir:
        splits = _declared(config["data_files"], folder, data)
    else:
        splits = _by_names(folder, data)
    if not splits.get(split):
        known = [name for name in splits if splits[name]]
        raise ConfigError(
            f"{root} has no Parquet, JSON, CSV, text or Arrow files for the split {split!r}. "
            f"It has {known}. Set train_split or hf_eval_split, or name the files in {_FILES_KEYS}."
        )
    names = _of_one_format(splits[split], spec, root)
    refuse_copies(names, _FILES_KEYS)
    return names


def _named_files(spec: SourceSpec, root: str, data: list[str]) -> list[str]:
    """Returns the files that the source's own patterns match. Each pattern must give some."""
    patterns = [_as_folder(spec.hf_data_dir) + pattern for pattern in spec.hf_files]
    for pattern in patterns:
        if not _matching(pattern, data):
            raise ConfigError(
                f"{root} has no data file that matches {pattern!r}. Check the pattern."
            )
    names = _of_one_format(_matching(patterns, data), spec, root)
    for pattern in patterns:
        own = _matching(pattern, names)
        if not own:
            raise ConfigError(
                f"The files that {pattern!r} matches in {root} are of another format than "
                f"{names[0]}. Make them a source of their own in `mixture`."
            )
        refuse_copies(own, _FILES_KEYS)
    return names


def _as_folder(name: str | None) -> str:
    """Returns what the names in a folder start with."""
    if not name:
        return ""
    return f"{name.strip('/')}/"


def _kind(name: str) -> str | None:
    """Returns the format of a file that `datasets` takes for data, and None for any other."""
    known = format_by_name(name)
    if known:
        return known
    unread = _NOT_READ.search(file_name(name))
    if unread:
        return unread.group(1)
    return None


def _of_one_format(names: list[str], spec: SourceSpec, root: str) -> list[str]:
    """Keeps the files of the source's format, or else of the commonest. Metadata do not count."""
    counts = collections.Counter(
        _kind(name) for name in names if not file_name(name).startswith("metadata.")
    )
    kinds = set(map(_kind, names))
    candidates: list[str | None] = [kind for kind in _PREFERRED if kind in kinds]
    chosen = max(candidates or sorted(kinds, key=str), key=lambda kind: counts[kind])
    if spec.format in kinds:
        chosen = spec.format
    left_out = [name for name in names if _kind(name) != chosen]
    if left_out:
        message = "%s: leaving out %d files that are not %s, such as %s"
        log.warning(message, root, len(left_out), chosen, left_out[0])
    return [name for name in names if _kind(name) == chosen]


def _saved_to_disk(split: str, root: str, sizes: dict[str, int], storage: Storage) -> list[str]:
    """Returns the files that `save_to_disk` lists for a split, or for its only data set."""
    folder = "" if "state.json" in sizes else f"{split}/"
    if f"{folder}state.json" not in sizes:
        known = sorted(name.partition("/")[0] for name in sizes if name.endswith("/state.json"))
        raise ConfigError(
            f"{root} has no split {split!r}. It has {known}. Set train_split or hf_eval_split."
        )
    state = json.loads(storage.read_if_there(join_path(root, f"{folder}state.json")) or b"")
    names = [folder + file["filename"] for file in state["_data_files"]]
    missing = [name for name in names if name not in sizes]
    if missing:
        raise DataError(
            f"{join_path(root, missing[0])} is missing, but state.json lists it. Copy it again."
        )
    return names


def _matching(patterns: str | list[str], names: list[str]) -> list[str]:
    """Returns the names that each glob pattern matches, one pattern after another."""
    if isinstance(patterns, str):
        patterns = [patterns]
    rules = [re.compile(glob_translate(posixpath.normpath(pattern))) for pattern in patterns]
    return [name for rule in rules for name in names if rule.match(name)]


def _declared(data_files: Json, folder: str, names: list[str]) -> dict[str, list[str]]:
    """Returns the files of each split, by the `data_files` of a card's config."""
    if isinstance(data_files, dict):
        patterns_by_split = data_files
    elif isinstance(data_files, list) and isinstance(data_files[0], dict):
        patterns_by_split = {entry["split"]: entry["path"] for entry in data_files}
    else:
        patterns_by_split = {"train": data_files}
    inner = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    return {
        split: [folder + name for name in _matching(patterns, inner)]
        for split, patterns in patterns_by_split.items()
    }


def _by_names(folder: str, names: list[str]) -> dict[str, list[str]]:
    """Returns the files of each split, where no config lists them.

    The first of these rules that finds any holds: shards named for a split, a split's word in a
    folder's name, that word in a file's name, and all files as `train`.
    """
    paths = {name: "/" + name.removeprefix(folder) for name in names if name.startswith(folder)}
    splits: dict[str, list[str]] = {}
    for name, path in paths.items():
        shard = _SHARD_OF_SPLIT.match(path)
        if shard:
            splits.setdefault(shard.group(1), []).append(name)
    if splits:
        return splits
    for template in (_WORD_IN_FOLDER, _WORD_IN_FILE):
        for split, words in _SPLIT_WORDS.items():
            rule = re.compile(template.format(words))
            splits[split] = [name for name, path in paths.items() if rule.search(path)]
        if any(splits.values()):
            return splits
    return {"train": list(paths)}
