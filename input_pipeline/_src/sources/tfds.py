"""Finds the files and record ranges of a split of a prepared TFDS data set."""

import itertools
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from ..base import ConfigError, DataError, describe
from ..config import SourceSpec
from ..formats import FileInfo
from ..storage import Storage, find_files, join_path

T = TypeVar("T")
_CYCLE = _BLOCK = 16
_FORMATS = {"tfrecord": "tfrecord", "array_record": "arrayrecord"}


def find(spec: SourceSpec, storage: Storage) -> tuple[str, list[FileInfo]]:
    import tensorflow_datasets as tfds

    folder = _version_folder(spec, storage)
    sizes = {
        path.rpartition("/")[2]: (path, size) for path, size in find_files(storage, folder).items()
    }
    # TFDS reads a copy of the metadata, so that every request to the bucket is ours and gets our retries.
    with tempfile.TemporaryDirectory() as copy:
        info = storage.read_if_there(join_path(folder, "dataset_info.json")) or b""
        Path(copy, "dataset_info.json").write_bytes(info)
        try:
            stored = json.loads(info).get("fileFormat", "tfrecord")
            proto = tfds.core.dataset_info.read_proto_from_builder_dir(copy)
        except Exception as error:
            raise DataError(
                f"{join_path(folder, 'dataset_info.json')} is damaged ({describe(error)})."
            ) from error
    if stored not in _FORMATS:
        raise ConfigError(
            f"{folder} is stored as {stored}. Prepare it as tfrecord or array_record."
        )
    template = tfds.core.ShardedFileTemplate(
        data_dir="/", dataset_name=proto.name, filetype_suffix=stored
    )
    splits = tfds.core.SplitDict.from_proto(proto.splits, template)
    try:
        instructions = splits[spec.split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise ConfigError(
            f"The split {spec.split!r} of {spec.name!r} is not in {folder}, which has {', '.join(map(str, splits))} "
            f"({error}). Set train_split or eval_split."
        ) from None
    for split in (
        splits.values() if stored == "tfrecord" else ()
    ):  # A TFRecord file cut between records looks whole.
        shards = [sizes.get(Path(name).name, ("", math.inf))[1] for name in split.filenames]
        if split.name in re.findall(r"\w+", spec.split) and sum(shards) < split.num_bytes:
            raise DataError(
                f"A file of {split.name!r} in {folder} is truncated, by dataset_info.json. Copy it again."
            )
    files = []
    for part in instructions:
        name = part.filename.rpartition("/")[2]
        if name not in sizes:
            raise DataError(
                f"{join_path(folder, name)} is missing, but dataset_info.json lists it. Copy it again."
            )
        path, size = sizes[name]
        take = part.examples_in_shard - part.skip if part.take < 0 else part.take
        load = size * take // max(part.examples_in_shard, 1)
        if take:
            files.append(
                FileInfo(
                    path,
                    size,
                    load,
                    records=take,
                    first=part.skip,
                    sliced=take < part.examples_in_shard,
                )
            )
    return _FORMATS[stored], files


def _version_folder(spec: SourceSpec, storage: Storage) -> str:
    """The folder itself, or its newest version if the name gives none."""
    folder = spec.paths[0]
    found = find_files(storage, join_path(folder, "dataset_info.json"))
    found = found or find_files(storage, join_path(folder, "*.*.*/dataset_info.json"))
    if not found:
        raise ConfigError(
            f"{spec.key}: {folder} holds no prepared TFDS data set (it has no dataset_info.json). "
            "Check dataset_path and dataset_name, which is written name/config:version."
        )
    folders = [path.rpartition("/")[0] for path in found]
    return max(
        folders, key=lambda path: [part.zfill(9) for part in path.rpartition("/")[2].split(".")]
    )


def in_reading_order(files: list[Iterator[T]], folder: str, storage: Storage) -> Iterator[T]:
    """The records of a split's files as TFDS gives them unshuffled: so many from each of so many files in turn."""
    info = json.loads(storage.read_if_there(join_path(folder, "dataset_info.json")) or b"{}")
    waiting, places = (
        files[::-1],
        list[Iterator[T] | None]([None] * (1 if info.get("disableShuffling") else _CYCLE)),
    )
    while waiting or any(places):
        for i, file in enumerate(places):
            if file := file or (waiting.pop() if waiting else None):
                yield from (block := list(itertools.islice(file, _BLOCK)))
                places[i] = file if len(block) == _BLOCK else None
