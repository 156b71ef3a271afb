"""OLMo's token files, which have no header, and the JSON index that lists them. A record is a row."""

import json

import numpy as np

from ..base import ConfigError, DataError, Ragged, describe
from ..config import SourceSpec
from ..storage import find_files
from .data_file import FileInfo, ReadOptions, TokenFile
from .token_widths import SAMPLE_BYTES, refuse_wrong_width


def find(spec: SourceSpec, options: ReadOptions) -> list[FileInfo]:
    assert spec.olmo
    (path, old, new), storage = spec.olmo, options.storage
    if (data := storage.read_if_there(path)) is None:
        raise ConfigError(f"olmo_index_path={path!r} does not exist. Check the path.")
    try:
        index = json.loads(data)
        if str(index["format_version"]) != "1":
            raise ValueError(f"format_version is {index['format_version']!r}, and not 1")
        length, dtype, rows = index["sequence_length"], np.dtype(index["dtype"]), 0
        entries = [(str(each["path"]), each["n_tokens"]) for each in index["files"]]
        for each in index["files"]:
            if (each["n_instances"], each["instance_offset"]) != (each["n_tokens"] // length, rows):
                raise ValueError(f"the counts of {each['path']} do not add up")
            rows += each["n_instances"]
        if rows != index["total_instances"] or dtype.kind not in "iu":
            raise ValueError("total_instances or dtype is wrong")
    except (ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged, or not OLMo's index ({describe(error)}). Build it again."
        ) from None
    if length != options.row_length:
        raise ConfigError(
            f"{path} is for rows of {length}, but max_target_length={options.row_length}. Change one."
        )

    def described(entry: tuple[str, int]) -> FileInfo:
        name, tokens = entry
        name = new + name.removeprefix(old) if old and name.startswith(old) else name
        if len(found := find_files(storage, name)) != 1:
            raise DataError(
                f"{name} is missing, but {path} lists it. Copy it, or set olmo_path_remap_from and _to."
            )
        [(name, size)] = found.items()
        if size // dtype.itemsize != tokens:
            raise DataError(
                f"{name} has {size:,} bytes, but {path} gives it {tokens:,} ids of {dtype}. If it has NumPy's header, "
                "which OLMo's reader would take for ids, use grain_file_type=npy. Otherwise build the index again."
            )
        return FileInfo(name, size, records=tokens // length, details=dtype.str)

    files = [file for file in storage.pools.requests.map(described, entries) if file.records]
    if files:  # One type holds for all of them.
        read = Olmo(files[0], options)._read
        fix = f"Build {path} again for that type."
        refuse_wrong_width(files[0], dtype, read(0, SAMPLE_BYTES), read, fix)
    return files


class Olmo(TokenFile):
    def count(self) -> int:
        return self.file.records

    def records(self, start: int, stop: int) -> Ragged:
        dtype, length = np.dtype(self.file.details), self.options.row_length
        data = self._read(start * length * dtype.itemsize, stop * length * dtype.itemsize)
        return Ragged.cut(np.frombuffer(data, dtype), np.arange(stop - start + 1) * length)
