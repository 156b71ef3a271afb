"""`dataset_type=olmo_grain`: token files with no header, and a JSON index that lists them.

Each file is cut into whole rows, and a record is one row. A row that repeats itself has no loss.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, Json, Ragged, describe
from ..config import (
    DOCUMENT_MARK_KEYS,
    Config,
    DataSettings,
    IdleKeys,
    Keys,
    Shuffling,
    SourceSpec,
)
from ..formats import FileInfo, ReadOptions, register_format
from ..formats.data_file import TokenFile
from ..formats.token_widths import SAMPLE_BYTES, refuse_wrong_width
from ..rows import Array, Documents, Field, RowRules
from ..sources import Listing
from ..storage import Storage, find_files
from ..tasks import Task
from ..tasks.task import Values
from .fixed_rows import RECORD_KEYS, FixedRowsPreset, StoredRowsTask

_FORMAT = "olmo"
_IS_CLEAN = "is_clean"
_LONGEST_PERIOD = 13
_MOST_REPEATS = 32


@dataclasses.dataclass(frozen=True)
class OlmoPreset(FixedRowsPreset):
    """Reads the rows that an index lists. Training and evaluation have the same index."""

    task_name = "olmo_grain"
    refused_keys = RECORD_KEYS
    why_not_prepared = (
        "dataset_type=olmo_grain names token files, which need no preparing. Train on them."
    )

    index_path: str = ""
    old_prefix: str = ""  # A path in the index that starts so gets `new_prefix` in its place.
    new_prefix: str = ""
    masks_repeats: bool = True

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return config.dataset_type == cls.task_name

    @classmethod
    def never_ends(cls, config: Config) -> bool:
        """Tells whether it cycles, as MaxText does unless more epochs than one are asked for."""
        return config.num_epoch == 1

    @classmethod
    def check_keys(cls, config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
        if config.olmo_index_path and not cls.is_chosen(config):
            raise ConfigError(
                f"olmo_index_path is set, but dataset_type={config.dataset_type} would read "
                f"{sources[0].key} in its place. "
                "Set dataset_type=olmo_grain, or olmo_index_path=''."
            )

    @classmethod
    def idle_keys(cls, config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
        yield from super().idle_keys(config, sources)
        if cls.is_chosen(config):
            yield IdleKeys(DOCUMENT_MARK_KEYS, "no source is a token file")
        else:
            reason = f"no source reads it, with dataset_type={config.dataset_type}"
            yield IdleKeys(["olmo_path_remap_from", "olmo_apply_ngram_filter"], reason)

    def name_source(self, config: Config, base: SourceSpec, train: bool) -> SourceSpec:
        """Returns a source that reads the index, whether for training or for evaluation."""
        if not config.olmo_index_path:
            raise ConfigError("dataset_type=olmo_grain has no data. Set olmo_index_path.")
        if bool(config.olmo_path_remap_from) != bool(config.olmo_path_remap_to):
            raise ConfigError(
                "olmo_path_remap_from and olmo_path_remap_to go together. Set both or neither."
            )
        has_slice = "[" in base.split
        if not train and not has_slice:
            _check_evaluation_on_training_data(config)
        preset = OlmoPreset(
            index_path=config.olmo_index_path,
            old_prefix=config.olmo_path_remap_from,
            new_prefix=config.olmo_path_remap_to,
            masks_repeats=config.olmo_apply_ngram_filter,
        )
        return base._replace(
            key="olmo_index_path", dataset_type="grain", tokenize=False, preset=preset
        )

    def shuffling(self, config: Config, train: bool) -> Shuffling:
        if train:
            return super().shuffling(config, train)
        # Evaluation has a source seed of its own, so its order is not that of training.
        return Shuffling(is_enabled=True, seed=config.data_shuffle_seed)

    def list_files(self, spec: SourceSpec, options: ReadOptions, revision: str) -> Listing:
        """Returns the files of the index that hold at least one row, in the index's order."""
        storage = options.storage
        index = _read_index(self.index_path, storage)
        if index.row_length != options.row_length:
            raise ConfigError(
                f"{self.index_path} is for rows of {index.row_length}, but "
                f"max_target_length={options.row_length}. Change one."
            )
        files = storage.pools.requests.map(
            lambda entry: self._find_file(entry, index, storage), index.entries
        )
        files = [file for file in files if file.records]
        if files:  # All the files have one type, so the first shows whether it is right.
            read = OlmoFile(files[0], options)._read
            fix = f"Build {self.index_path} again for that type."
            refuse_wrong_width(files[0], index.dtype, read(0, SAMPLE_BYTES), read, fix)
        return Listing(_FORMAT, files)

    def _find_file(self, entry: "_Entry", index: "_Index", storage: Storage) -> FileInfo:
        """Looks up one file of the index, and checks that it has the size that the index says."""
        pattern = entry.path
        if self.old_prefix and pattern.startswith(self.old_prefix):
            pattern = self.new_prefix + pattern.removeprefix(self.old_prefix)
        found = find_files(storage, pattern)
        if len(found) != 1:
            raise DataError(
                f"{pattern} is missing, but {self.index_path} lists it. "
                "Copy it, or set olmo_path_remap_from and _to."
            )
        [(path, size)] = found.items()
        if size // index.dtype.itemsize != entry.tokens:
            raise DataError(
                f"{path} has {size:,} bytes, but {self.index_path} gives it {entry.tokens:,} ids "
                f"of {index.dtype}. If it has NumPy's header, which OLMo's reader would take for "
                "ids, use grain_file_type=npy. Otherwise build the index again."
            )
        rows = entry.tokens // index.row_length
        return FileInfo(path, size, records=rows, details=index.dtype.str)

    def make_task(self, spec: SourceSpec) -> Task:
        return OlmoRows(self.masks_repeats)

    def row_rules(self, usual: RowRules, settings: DataSettings, task: Task) -> RowRules:
        return RowRules(row_format=task.rows, packing=settings.packing)

    def keys_fixed_at_resume(self, task: Task) -> Keys:
        # A record is a row, so another length would make other records.
        return {"max_target_length": task.row_length}


def _check_evaluation_on_training_data(config: Config) -> None:
    """Refuses to evaluate on the one index, unless that is meant and has an end."""
    if not config.allow_eval_overlap:
        raise ConfigError(
            "dataset_type=olmo_grain has one index, so eval_interval would evaluate on training's "
            "data. Set holdout, such as 0.001. If that is meant, set allow_eval_overlap=true."
        )
    if config.eval_steps <= 0:
        raise ConfigError(
            "dataset_type=olmo_grain would evaluate on all its training data. "
            "Set eval_steps or holdout."
        )


class _Entry(NamedTuple):
    path: str
    tokens: int


class _Index(NamedTuple):
    row_length: int
    dtype: np.dtype
    entries: list[_Entry]


def _read_index(path: str, storage: Storage) -> _Index:
    """Reads and checks the JSON file at `olmo_index_path`."""
    data = storage.read_if_there(path)
    if data is None:
        raise ConfigError(f"olmo_index_path={path!r} does not exist. Check the path.")
    try:
        return _parse_index(json.loads(data))
    except (ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged, or not OLMo's index ({describe(error)}). Build it again."
        ) from None


def _parse_index(index: Json) -> _Index:
    """Takes what we need from the index, and raises `ValueError` if its counts do not add up."""
    if str(index["format_version"]) != "1":
        raise ValueError(f"format_version is {index['format_version']!r}, and not 1")
    row_length = index["sequence_length"]
    dtype = np.dtype(index["dtype"])
    entries = []
    rows_before = 0
    for file in index["files"]:
        rows = file["n_tokens"] // row_length
        if file["n_instances"] != rows or file["instance_offset"] != rows_before:
            raise ValueError(f"the counts of {file['path']} do not add up")
        entries.append(_Entry(path=str(file["path"]), tokens=file["n_tokens"]))
        rows_before += rows
    if rows_before != index["total_instances"] or dtype.kind not in "iu":
        raise ValueError("total_instances or dtype is wrong")
    return _Index(row_length=row_length, dtype=dtype, entries=entries)


class OlmoFile(TokenFile):
    """A file of bare ids, whose type is in `FileInfo.details`. A record is a row."""

    def count(self) -> int:
        return self.file.records

    def records(self, start: int, stop: int) -> Ragged:
        dtype = np.dtype(self.file.details)
        row_length = self.options.row_length
        row_bytes = row_length * dtype.itemsize
        ids = np.frombuffer(self._read(start * row_bytes, stop * row_bytes), dtype)
        return Ragged.cut(ids, np.arange(stop - start + 1) * row_length)


register_format(_FORMAT, OlmoFile)


class OlmoRows(StoredRowsTask):
    """Passes rows on as they are. With `masks_repeats`, one that repeats itself has no loss."""

    fields = (Field(_IS_CLEAN, per="row"),)

    def __init__(self, masks_repeats: bool) -> None:
        self._masks_repeats = masks_repeats

    def encode(self, values: Values) -> Documents:
        rows = self._as_rows(values, self.row_length)
        is_clean = np.ones(len(rows), bool)
        if self._masks_repeats:
            is_clean = np.logical_not(have_repeats(rows))
        return self._as_documents(rows, is_clean)

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        del batch["targets_position"]
        batch["targets_segmentation"] *= batch.pop(_IS_CLEAN)[:, None]
        return batch


def have_repeats(rows: np.ndarray) -> np.ndarray:
    """Tells for each row whether some run of up to 13 tokens comes 32 times in succession.

    With a period of p, that is so if 31 * p successive tokens each equal the token p places before.

    >>> have_repeats(np.array([[1, 2] * 32, [1, 2] * 31 + [1, 3]]))
    array([ True, False])
    """
    found = np.zeros(len(rows), bool)
    longest_period = min(_LONGEST_PERIOD, rows.shape[1] // _MOST_REPEATS)
    for period in range(1, longest_period + 1):
        is_same = rows[:, period:] == rows[:, :-period]
        # A long run of matches fills a whole byte, which rules most rows out quickly.
        is_suspect = (np.packbits(is_same, axis=1) == 0xFF).any(axis=1)
        for row in np.flatnonzero(is_suspect & ~found):
            breaks = np.flatnonzero(np.concatenate([[True], ~is_same[row], [True]]))
            found[row] = np.diff(breaks).max() > (_MOST_REPEATS - 1) * period
    return found
