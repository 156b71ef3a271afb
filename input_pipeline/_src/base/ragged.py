"""Many short arrays held in one, so that a window's work takes few steps of Python for each record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_SHORT = 48  # Arrays with fewer entries on average are quicker to gather entry by entry than to copy one by one.


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def cut(cls, values: np.ndarray, offsets: np.ndarray) -> Self:
        return cls(values, offsets[:-1], offsets[1:])

    @staticmethod
    def of(arrays: "Arrays") -> "Ragged":
        """Its `values` hold these arrays and nothing else."""
        if isinstance(arrays, Ragged):
            return arrays if arrays.lengths.sum() == len(arrays.values) else arrays.compact()
        return Ragged.cut(
            _join(arrays), offsets_of(np.fromiter(map(len, arrays), np.int64, len(arrays)))
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> Self:
        bases = offsets_of(np.array([len(part.values) for part in parts]))[:-1].repeat(
            [len(part) for part in parts]
        )
        starts, stops = (
            _join([part.starts for part in parts]),
            _join([part.stops for part in parts]),
        )
        return cls(_join([part.values for part in parts]), starts + bases, stops + bases)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Any:
        return self._item(self.values[self.starts[index] : self.stops[index]])

    def __iter__(self) -> Iterator[Any]:
        extents = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return (self._item(self.values[start:stop]) for start, stop in extents)

    @staticmethod
    def _item(values: np.ndarray) -> Any:
        return values

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes + self.stops.nbytes

    def take(self, indices: np.ndarray | slice) -> Self:
        return type(self)(self.values, self.starts[indices], self.stops[indices])

    def parts(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Self:
        """Of each chosen array, the stretch from its start to its stop."""
        bases = self.starts[indices]
        return type(self)(self.values, bases + starts, bases + stops)

    def compact(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> Self:
        """A copy whose `values` are the arrays one after another, each between `before` and `after`."""
        lengths, dtype = self.lengths + (len(before) + len(after)), self.values.dtype
        offsets = offsets_of(lengths)
        if len(self.values) and offsets[-1] < _SHORT * len(self):
            places = np.arange(offsets[-1]) + (self.starts - len(before) - offsets[:-1]).repeat(
                lengths
            )
            values = self.values.take(places, mode="clip")
            values[offsets[:-1, None] + np.arange(len(before))] = before
            values[offsets[1:, None] - np.arange(len(after), 0, -1)] = after
            return self.cut(values, offsets)
        view = self.values.data
        parts: list = list(
            map(view.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist()))
        )
        head, tail = np.array(before, dtype).tobytes(), np.array(after, dtype).tobytes()
        if parts and (head or tail):
            parts[0] = head + parts[0]
            parts[-1] = bytes(parts[-1]) + tail
        return self.cut(np.frombuffer((tail + head).join(parts), dtype), offsets)

    def any(self, flags: np.ndarray) -> np.ndarray:
        """For each array, whether it has an entry among `flags`, which go with `values`."""
        places = np.flatnonzero(flags)
        return places.searchsorted(self.stops) > places.searchsorted(self.starts)


class Blobs(Ragged):
    """Strings of bytes."""

    @classmethod
    def join(cls, items: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        return cls.cut(np.frombuffer(b"".join(items), np.uint8), offsets_of(lengths))

    @staticmethod
    def _item(values: np.ndarray) -> Any:
        return values.tobytes()

    def as_texts(self) -> "Texts | None":
        """None unless each is UTF-8."""
        texts = Texts(self.values, self.starts, self.stops).compact()
        splits_a_character = (texts.values[texts.starts[texts.lengths > 0]] >> 6 == 0b10).any()
        return texts if is_utf8(texts.values) and not splits_a_character else None


class Texts(Blobs):
    """Strings, held as UTF-8 that has been checked."""

    @classmethod
    def encode(cls, texts: "Strings") -> "Texts":
        return texts if isinstance(texts, Texts) else cls.join([text.encode() for text in texts])

    def to_arrow(self) -> Any:
        import pyarrow as pa

        texts = self.compact()
        return pa.LargeStringArray.from_buffers(
            len(texts), *map(pa.py_buffer, (offsets_of(texts.lengths), texts.values))
        )

    @staticmethod
    def _item(values: np.ndarray) -> str:
        return str(values.data, "utf-8")


Strings = Sequence[str] | Texts
Arrays = Sequence[np.ndarray] | Ragged


def is_utf8(data: np.ndarray) -> bool:
    try:
        str(data.data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of these stretches starts, and then where the last one ends. Each column counts by itself."""
    offsets = np.zeros((len(lengths) + 1, *lengths.shape[1:]), np.int64)
    np.cumsum(lengths, axis=0, out=offsets[1:])
    return offsets


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate` gives up the GIL for each array and must queue for it again, which costs more than the copy."""
    dtypes = {array.dtype for array in arrays} or {np.dtype(np.int32)}
    if len(dtypes) == 1:
        try:
            return np.frombuffer(b"".join(arrays), dtypes.pop())  # type: ignore[arg-type]
        except TypeError:  # An array has gaps.
            pass
    return np.concatenate(arrays)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
