"""The arrays of Megatron's order that are kept in files: our cache of a source's order, and a ready-made blend."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable

import google_crc32c
import numpy as np

from ..base import ConfigError, DataError, log
from ..storage import Storage, find_files, is_remote, join_path, local_path
from .megatron_order import SampleOrder

_CHECKED_ENTRIES = 1 << 20  # at a time
_SOURCES, _SAMPLES = "dataset_index.npy", "dataset_sample_index.npy"


def checksum_of(*arrays: np.ndarray) -> int:
    checksum = 0
    for array in arrays:
        for start in range(0, len(array), _CHECKED_ENTRIES):
            checksum = google_crc32c.extend(
                checksum, array[start : start + _CHECKED_ENTRIES].tobytes()
            )
    return checksum


def cached_order(
    folder: str, key: str, places: int, make: Callable[[], SampleOrder]
) -> SampleOrder:
    """The file is the order's three arrays and their checksum, as int64. Mapped, it takes no memory of ours."""
    if not folder or is_remote(folder):
        return make()
    path = os.path.join(folder := local_path(folder), f"input_pipeline-{key}.order")
    if not os.path.exists(path):
        made = make()
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".") as drafts:
                with open(draft := os.path.join(drafts, "draft"), "wb") as file:
                    for array in (*made, np.array([checksum_of(*made)])):
                        array.astype("<i8", copy=False).tofile(file)
                    os.fsync(file.fileno())
                os.replace(draft, path)
        except OSError as error:
            log.warning(
                "Megatron's order is made anew at each start, since %s cannot be written: %s",
                folder,
                error,
            )
            return made
    with contextlib.suppress(ValueError):
        if checksum_of((stored := np.asarray(np.memmap(path, "<i8", "r")))[:-1]) == stored[-1]:
            return SampleOrder(*np.split(stored[:-1], [places, 2 * places + 1]))
    raise DataError(f"{path} is damaged. Delete it, and it is made again.")


def stored_blend(
    storage: Storage, folder: str, is_training: bool, rows: int, sizes: list[int]
) -> np.ndarray:
    """As `Blend.rows`, for all rows. `sizes` has the samples of each source."""
    files = find_files(storage, join_path(folder, "*_index.npy"))
    prefixes = [path.removesuffix(_SOURCES) for path in files if path.endswith(_SOURCES)]
    prefixes = [prefix for prefix in prefixes if prefix + _SAMPLES in files]
    named = [
        prefix
        for prefix in prefixes
        if f"-BlendedDataset-{'train' if is_training else 'eval'}-" in prefix
    ]
    if (
        len(chosen := [prefix for prefix in prefixes if prefix.endswith("/")] or named or prefixes)
        != 1
    ):
        raise ConfigError(
            f"blend_index_dir={folder!r} has {len(chosen)} pairs of {_SOURCES} and {_SAMPLES}. Leave one."
        )

    def load(path: str) -> np.ndarray:
        try:
            array = np.load(io.BytesIO(storage.read(path, 0, files[path])))
        except (ValueError, EOFError) as error:
            raise DataError(
                f"{path} is damaged ({error}). Copy it again, or remove blend_index_dir."
            ) from None
        if array.shape != (rows,) or array.dtype.kind not in "iu":
            raise DataError(
                f"{path} has {array.size:,} entries, but the run plans {rows:,} rows. Check steps and the batch."
            )
        return array

    sources, samples = load(chosen[0] + _SOURCES), load(chosen[0] + _SAMPLES)
    if not 0 <= sources.min() <= sources.max() < len(sizes):
        raise DataError(
            f"{chosen[0]}{_SOURCES} is of another blend: this one has {len(sizes)} sources. Make it again."
        )
    for source, size in enumerate(sizes):
        if len(own := samples[sources == source]) > size or (own != np.arange(len(own))).any():
            raise DataError(
                f"{chosen[0]}{_SAMPLES} does not count through the samples of source {source}. Make it again."
            )
    return np.stack([sources, samples], axis=1)
