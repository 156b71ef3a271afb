"""Finds the files of a split of a Hugging Face data set: on the Hub, in a copy of it, or from `save_to_disk`."""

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
from ..storage import Storage, file_name, find_files, is_remote, join_path, local_path

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IGNORED = re.compile(r"(^|/)(__[^/]*/|config\.json$|dummy_data\.zip$)")
_NOT_READ = re.compile(
    r"\.(zip|h5|hdf5|xml|lance)\b"
)  # data to `datasets`, so it decides which splits there are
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
    sizes: dict[str, int]
    revision: str  # of the Hub, or "" for a folder
    file_options: FileOptions  # of the card


def find(spec: SourceSpec, storage: Storage, revision: str) -> HubFiles:
    """The files of the source's splits, at this revision of the Hub or else at the one it names."""
    if not spec.hf_files and not re.fullmatch(r"[\w.+-]+", spec.split):
        raise ConfigError(
            f"The split {spec.split!r} is not a name, a sum of names or one slice in percent."
        )
    root = spec.paths[0].rstrip("/")
    if is_remote(root) or os.path.isdir(local_path(root)):
        root = root if is_remote(root) else os.path.abspath(local_path(root))
        sizes = {path[len(root) + 1 :]: size for path, size in find_files(storage, root).items()}
    else:
        root, sizes, revision = _on_hub(root, storage, revision)

    splits = spec.split.split("+")
    is_saved = "state.json" in sizes or "dataset_dict.json" in sizes
    if is_saved and not spec.hf_files:
        config = {}
        names = [name for split in splits for name in _saved_to_disk(split, root, sizes, storage)]
    else:
        config = _config(spec, root, storage)
        names = [name for split in splits for name in _choose(spec, split, root, sizes, config)]
    chosen = {join_path(root, name): sizes[name] for name in names}
    return HubFiles(chosen, revision, hub_card.file_options_of(config, spec))


def _on_hub(name: str, storage: Storage, revision: str) -> tuple[str, dict[str, int], str]:
    from huggingface_hub import HfApi

    repo, _, asked = name.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo):
        raise ConfigError(
            f"hf_path={name!r} is neither a folder nor the name of a data set on the Hub."
        )
    api, url = HfApi(token=storage.hf_token), f"hf://datasets/{repo}"
    commit = revision or storage.retry(
        url, lambda: api.dataset_info(repo, revision=asked or None).sha, listing=True
    )
    tree = storage.retry(
        url,
        lambda: list(
            api.list_repo_tree(repo, repo_type="dataset", revision=commit, recursive=True)
        ),
        listing=True,
    )
    return (
        f"{url}@{commit}",
        {entry.path: entry.size for entry in tree if hasattr(entry, "size")},
        str(commit),
    )


def _config(spec: SourceSpec, root: str, storage: Storage) -> Json:
    """The card's config for the source. One that names its own files gets it only by `hf_name`."""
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
    """The names of the files of one split."""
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
            f"{root} has no Parquet, JSON, CSV, text or Arrow files for the split {split!r}. It has {known}. "
            "Set train_split or hf_eval_split, or name the files in hf_train_files or hf_eval_files."
        )
    names = _of_one_format(splits[split], spec, root)
    refuse_copies(names, "hf_train_files or hf_eval_files")
    return names


def _named_files(spec: SourceSpec, root: str, data: list[str]) -> list[str]:
    """The files that the source's own patterns match. Each pattern must give some."""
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
                f"The files that {pattern!r} matches in {root} are of another format than {names[0]}. "
                "Make them a source of their own in `mixture`."
            )
        refuse_copies(own, "hf_train_files or hf_eval_files")
    return names


def _as_folder(name: str | None) -> str:
    return f"{name.strip('/')}/" if name else ""


def _kind(name: str) -> str | None:
    return format_by_name(name) or ((match := _NOT_READ.search(file_name(name))) and match.group(1))


def _of_one_format(names: list[str], spec: SourceSpec, root: str) -> list[str]:
    """As `datasets` does, takes the commonest of its formats, and counts files of metadata last."""
    counts = collections.Counter(
        _kind(name) for name in names if not file_name(name).startswith("metadata.")
    )

    def rank(kind: str | None) -> tuple[bool, bool, int, int]:
        known = kind in _PREFERRED
        return (
            kind == spec.format,
            known,
            counts[kind],
            -_PREFERRED.index(str(kind)) if known else 0,
        )

    chosen = max(sorted(set(map(_kind, names)), key=str), key=rank)
    if left_out := [name for name in names if _kind(name) != chosen]:
        log.warning(
            "%s: leaving out %d files that are not %s, such as %s",
            root,
            len(left_out),
            chosen,
            left_out[0],
        )
    return [name for name in names if _kind(name) == chosen]


def _saved_to_disk(split: str, root: str, sizes: dict[str, int], storage: Storage) -> list[str]:
    folder = "" if "state.json" in sizes else f"{split}/"
    if f"{folder}state.json" not in sizes:
        known = sorted(name.partition("/")[0] for name in sizes if name.endswith("/state.json"))
        raise ConfigError(
            f"{root} has no split {split!r}. It has {known}. Set train_split or hf_eval_split."
        )
    state = json.loads(storage.read_if_there(join_path(root, f"{folder}state.json")) or b"")
    names = [folder + file["filename"] for file in state["_data_files"]]
    for name in set(names) - set(sizes):
        raise DataError(
            f"{join_path(root, name)} is missing, but state.json lists it. Copy it again."
        )
    return names


def _matching(patterns: str | list[str], names: list[str]) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    rules = [re.compile(glob_translate(posixpath.normpath(pattern))) for pattern in patterns]
    return [name for rule in rules for name in names if rule.match(name)]


def _declared(files: Json, folder: str, names: list[str]) -> dict[str, list[str]]:
    if isinstance(files, list) and isinstance(files[0], dict):
        files = {entry["split"]: entry["path"] for entry in files}
    inner = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    splits = files if isinstance(files, dict) else {"train": files}
    return {
        split: [folder + name for name in _matching(patterns, inner)]
        for split, patterns in splits.items()
    }


def _by_names(folder: str, names: list[str]) -> dict[str, list[str]]:
    """The Hub's rules where no config lists the files: shard names, then folder names, then file names."""
    inner = {name: "/" + name.removeprefix(folder) for name in names if name.startswith(folder)}
    splits: dict[str, list[str]] = {}
    for name, path in inner.items():
        if match := re.match(r"/data/([\w.]+)-\d{5}-of-\d{5}[^/]*\.[^/]*$", path):
            splits.setdefault(match.group(1), []).append(name)
    for rule in (r"[-._ 0-9/]({})([-._ 0-9][^/]*)?/", r"[-._ 0-9/]({})[-._ 0-9][^/]*$"):
        if not any(splits.values()):
            splits = {
                split: [name for name, path in inner.items() if re.search(rule.format(words), path)]
                for split, words in _SPLIT_WORDS.items()
            }
    return splits if any(splits.values()) else {"train": list(inner)}
