"""The values of a source's `exclude`, held as sorted hashes of 8 bytes each."""

import codecs
from pathlib import PurePath
from typing import Any

import numpy as np

from ..base import Blobs, ConfigError, order, redact
from ..config import Exclusion
from ..formats import FORMATS, STORED, ColumnMisfit, FileInfo, ReadOptions
from ..storage import find_files

_BLOCK_BYTES = 4 << 20
_SPACES = np.frombuffer(b" \t\r\n", np.uint8)


class ExcludedValues:
    def __init__(self, exclusion: Exclusion, options: ReadOptions) -> None:
        sizes = find_files(options.storage, exclusion.path)
        if not sizes:
            path = redact(exclusion.path)
            raise ConfigError(f"{exclusion.key}.values={path!r} does not exist. Name a file with one value a line.")
        others = {ending for name, format in FORMATS.items() if name != "text" for ending in format.endings}
        for path in (path for path in sizes if others.intersection(PurePath(path.lower()).suffixes[-2:])):
            raise ConfigError(f"{exclusion.key}.values names {redact(path)}. Give a text file with one value a line.")
        files = (FORMATS["text"](FileInfo(path, size, size), options) for path, size in sizes.items() if size)
        blocks = (block for file in files for block in file.scan(0, 1, _BLOCK_BYTES, None, 0))
        self.hashes = np.concatenate([np.empty(0, np.int64), *(_of_lines(block.columns[STORED]) for block in blocks)])
        self.hashes.sort()

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        return self.hashes.searchsorted(hashes, "right") > self.hashes.searchsorted(hashes)


def hashes_of(column: Any, name: str) -> np.ndarray:
    """Of the values in an Arrow array, as a line of the file would write them. Null is as the empty line."""
    import pyarrow as pa

    try:
        texts = (column if pa.types.is_binary(column.type) else column.cast(pa.string())).cast(pa.large_binary())
    except pa.ArrowException:
        raise ColumnMisfit(f"has {column.type} in the column {name!r}. Name one of strings or numbers.") from None
    _, offsets, data = (texts := texts.fill_null(b"")).buffers()
    offsets = np.frombuffer(offsets, np.int64)[texts.offset :][: len(texts) + 1]
    return order.hash_strings(_trimmed(Blobs.cut(np.frombuffer(data or b"", np.uint8), offsets)))


def _of_lines(lines: Any) -> np.ndarray:
    mark = np.frombuffer(codecs.BOM_UTF8, np.uint8)
    if len(lines.values) >= len(mark):
        heads = lines.values.take(lines.starts[:, None] + np.arange(len(mark)), mode="clip")
        lines = Blobs(lines.values, lines.starts + len(mark) * (heads == mark).all(axis=1), lines.stops)
    lines = _trimmed(lines)
    return order.hash_strings(lines.take(lines.lengths > 0))


def _trimmed(texts: Blobs) -> Blobs:
    starts, stops = texts.starts.copy(), texts.stops.copy()
    for edges, inside, step in ((starts, 0, 1), (stops, -1, -1)):
        chosen = np.flatnonzero(starts < stops)
        while len(chosen := chosen[np.isin(texts.values[edges[chosen] + inside], _SPACES)]):
            edges[chosen] += step
            chosen = chosen[starts[chosen] < stops[chosen]]
    return Blobs(texts.values, starts, stops)
