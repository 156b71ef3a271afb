"""Finds the files and record ranges of a split of a prepared TFDS data set."""

import collections
import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..base import ConfigError, DataError, describe
from ..config import SourceSpec
from ..formats import FileInfo
from ..storage import Storage, find_files, join_path

T = TypeVar("T")
_INFO = "dataset_info.json"
_FORMATS = {"tfrecord": "tfrecord", "array_record": "arrayrecord"}  # TFDS's names, and ours
# Unshuffled, TFDS takes so many records in turn from each of so many open files.
_RECORDS_PER_TURN = 16
_OPEN_FILES = 16


class _DatasetInfo(NamedTuple):
    """What we use of a `dataset_info.json`."""

    file_format: str  # as TFDS names it
    splits: Any  # TFDS's `SplitDict`


def find(spec: SourceSpec, storage: Storage) -> tuple[str, list[FileInfo]]:
    """Returns the name of the format, and the files of the source's split."""
    folder = _version_folder(spec, storage)
    files_by_name = {
        _last_part(path): FileInfo(path=path, size=size)
        for path, size in find_files(storage, folder).items()
    }
    info = _read_info(folder, storage)
    try:
        instructions = info.splits[spec.split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise ConfigError(
            f"The split {spec.split!r} of {spec.name!r} is not in {folder}, which has "
            f"{', '.join(map(str, info.splits))} ({error}). Set train_split or eval_split."
        ) from None
    if info.file_format == "tfrecord":
        for split in info.splits.values():
            if split.name in re.findall(r"\w+", spec.split):
                _refuse_truncated(split, files_by_name, folder)

    files = []
    for instruction in instructions:
        name = _last_part(instruction.filename)
        if name not in files_by_name:
            raise DataError(
                f"{join_path(folder, name)} is missing, but {_INFO} lists it. Copy it again."
            )
        files.append(_with_slice(files_by_name[name], instruction))
    return _FORMATS[info.file_format], [file for file in files if file.records]


def _version_folder(spec: SourceSpec, storage: Storage) -> str:
    """Returns the source's folder, or its newest version if the name gives none."""
    folder = spec.paths[0]
    found = find_files(storage, join_path(folder, _INFO))
    if not found:
        found = find_files(storage, join_path(folder, f"*.*.*/{_INFO}"))
    if not found:
        raise ConfigError(
            f"{spec.key}: {folder} holds no prepared TFDS data set (it has no {_INFO}). "
            "Check dataset_path and dataset_name, which is written name/config:version."
        )
    folders = [path.rpartition("/")[0] for path in found]
    return max(folders, key=lambda path: [part.zfill(9) for part in _last_part(path).split(".")])


def _read_info(folder: str, storage: Storage) -> _DatasetInfo:
    """Has TFDS parse a local copy, so that every request is ours and gets our retries."""
    import tensorflow_datasets as tfds

    path = join_path(folder, _INFO)
    data = storage.read_if_there(path) or b""
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, _INFO).write_bytes(data)
        try:
            file_format = json.loads(data).get("fileFormat", "tfrecord")
            proto = tfds.core.dataset_info.read_proto_from_builder_dir(copy)
        except Exception as error:
            raise DataError(f"{path} is damaged ({describe(error)}).") from error
    if file_format not in _FORMATS:
        raise ConfigError(
            f"{folder} is stored as {file_format}. Prepare it as tfrecord or array_record."
        )
    template = tfds.core.ShardedFileTemplate(
        data_dir="/", dataset_name=proto.name, filetype_suffix=file_format
    )
    splits = tfds.core.SplitDict.from_proto(proto.splits, template)
    return _DatasetInfo(file_format=file_format, splits=splits)


def _refuse_truncated(split: Any, files_by_name: dict[str, FileInfo], folder: str) -> None:
    """Checks a split's bytes, since a TFRecord file that is cut between records looks whole."""
    names = [Path(name).name for name in split.filenames]
    if not all(name in files_by_name for name in names):  # A missing file has an error of its own.
        return
    if sum(files_by_name[name].size for name in names) < split.num_bytes:
        raise DataError(
            f"A file of {split.name!r} in {folder} is truncated, by {_INFO}. Copy it again."
        )


def _with_slice(file: FileInfo, instruction: Any) -> FileInfo:
    """Adds the records that one of TFDS's file instructions takes."""
    in_file = instruction.examples_in_shard
    records = instruction.take
    if records < 0:  # That is TFDS's way to say "the rest".
        records = in_file - instruction.skip
    return file._replace(
        data_bytes=file.size * records // max(in_file, 1),
        records=records,
        first=instruction.skip,
        sliced=records < in_file,
    )


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]


def in_reading_order(files: list[Iterator[T]], folder: str, storage: Storage) -> Iterator[T]:
    """Interleaves the records of a split's files, as TFDS does when it does not shuffle.

    When a file ends, the next one takes its place, from that place's next turn on.
    """
    info = json.loads(storage.read_if_there(join_path(folder, _INFO)) or b"{}")
    open_files = 1 if info.get("disableShuffling") else _OPEN_FILES
    turns = collections.deque(files[:open_files])
    waiting = collections.deque(files[open_files:])
    while turns:
        file = turns.popleft()
        records = list(itertools.islice(file, _RECORDS_PER_TURN))
        yield from records
        if len(records) == _RECORDS_PER_TURN:
            turns.append(file)
        elif waiting:
            turns.append(waiting.popleft())
