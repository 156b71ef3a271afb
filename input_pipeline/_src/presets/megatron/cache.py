"""The arrays of Megatron's order that are kept in files: our cache, and a ready-made blend."""

import contextlib
import io
import os
from collections.abc import Callable, Collection, Sequence

import google_crc32c
import numpy as np

from ...base import ConfigError, DataError, log, write_atomically
from ...storage import Storage, find_files, is_remote, join_path, local_path
from .order import SampleOrder

_CHECKED_ENTRIES = 1 << 20  # at a time
_SOURCES = "dataset_index.npy"
_SAMPLES = "dataset_sample_index.npy"


def checksum_of(*arrays: np.ndarray) -> int:
    """Returns the CRC32C of the arrays' bytes, without copying a whole array."""
    checksum = 0
    for array in arrays:
        for start in range(0, len(array), _CHECKED_ENTRIES):
            data = array[start : start + _CHECKED_ENTRIES].tobytes()
            checksum = google_crc32c.extend(checksum, data)
    return checksum


def cached_order(
    folder: str, key: str, documents: int, make: Callable[[], SampleOrder]
) -> SampleOrder:
    """Maps an order from its file in `folder`, which it writes first if that is missing.

    The file has the order's three arrays and then their checksum, all as int64. Once it is mapped,
    it takes no memory of ours. `documents` is the length of the first array.
    """
    if not folder or is_remote(folder):
        return make()
    folder = local_path(folder)
    path = os.path.join(folder, f"input_pipeline-{key}.order")
    if not os.path.exists(path):
        made = make()
        try:
            _write_order(made, path)
        except OSError as error:
            log.warning(
                "Megatron's order is made anew at each start, since %s cannot be written: %s",
                folder,
                error,
            )
            return made
    return _map_order(path, documents)


def _write_order(order: SampleOrder, path: str) -> None:
    with write_atomically(path) as file:
        for array in (*order, np.array([checksum_of(*order)])):
            array.astype("<i8", copy=False).tofile(file)


def _map_order(path: str, documents: int) -> SampleOrder:
    """Maps the file that `_write_order` wrote, after checking its checksum."""
    with contextlib.suppress(ValueError):  # NumPy maps no file that is empty or ends in mid-entry.
        stored = np.asarray(np.memmap(path, "<i8", "r"))
        if checksum_of(stored[:-1]) == stored[-1]:
            samples_start = 2 * documents + 1
            return SampleOrder(
                documents=stored[:documents],
                starts=stored[documents:samples_start],
                samples=stored[samples_start:-1],
            )
    raise DataError(f"{path} is damaged. Delete it, and it is made again.")


def stored_blend(
    storage: Storage, folder: str, is_training: bool, rows: int, sizes: Sequence[int]
) -> np.ndarray:
    """Reads the blend in `blend_index_dir`, and returns it as `Blend.rows` would for all `rows`.

    `sizes` has the number of samples of each data set.
    """
    files = find_files(storage, join_path(folder, "*_index.npy"))
    prefix = _choose_pair(files, folder, is_training)
    sources_path = prefix + _SOURCES
    samples_path = prefix + _SAMPLES
    sources = _load_indices(storage, sources_path, files[sources_path], rows)
    samples = _load_indices(storage, samples_path, files[samples_path], rows)
    if sources.min() < 0 or sources.max() >= len(sizes):
        raise DataError(
            f"{sources_path} is of another blend: this one has {len(sizes)} sources. Make it again."
        )
    for source, size in enumerate(sizes):
        own = samples[sources == source]
        if len(own) > size or (own != np.arange(len(own))).any():
            raise DataError(
                f"{samples_path} does not count through the samples of source {source}. "
                "Make it again."
            )
    return np.stack([sources, samples], axis=1)


def _choose_pair(paths: Collection[str], folder: str, is_training: bool) -> str:
    """Returns the prefix of the two files to read.

    A pair with no prefix comes first, then one that is named for training or evaluation, then any.
    """
    prefixes = [path.removesuffix(_SOURCES) for path in paths if path.endswith(_SOURCES)]
    pairs = [prefix for prefix in prefixes if prefix + _SAMPLES in paths]
    label = "-BlendedDataset-train-" if is_training else "-BlendedDataset-eval-"
    bare = [prefix for prefix in pairs if prefix.endswith("/")]
    labelled = [prefix for prefix in pairs if label in prefix]
    chosen = bare or labelled or pairs
    if len(chosen) != 1:
        raise ConfigError(
            f"blend_index_dir={folder!r} has {len(chosen)} pairs of {_SOURCES} and {_SAMPLES}. "
            "Leave one."
        )
    return chosen[0]


def _load_indices(storage: Storage, path: str, size: int, rows: int) -> np.ndarray:
    """Reads a .npy file that must have one integer for each row."""
    try:
        array = np.load(io.BytesIO(storage.read(path, 0, size)))
    except (ValueError, EOFError) as error:
        raise DataError(
            f"{path} is damaged ({error}). Copy it again, or remove blend_index_dir."
        ) from None
    if array.shape != (rows,) or array.dtype.kind not in "iu":
        raise DataError(
            f"{path} has {array.size:,} entries, but the run plans {rows:,} rows. "
            "Check steps and the batch."
        )
    return array
