"""Many short arrays held in one, so that a window's work takes few steps of Python for each record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def cut(cls, values: np.ndarray, offsets: np.ndarray) -> "Ragged":
        return cls(values, offsets[:-1], offsets[1:])

    @classmethod
    def of(cls, arrays: "Arrays") -> "Ragged":
        """Its `values` hold these arrays and nothing else."""
        if isinstance(arrays, Ragged):
            return arrays if arrays.lengths.sum() == len(arrays.values) else cls.of(list(arrays))
        return cls.cut(_join(arrays), offsets_of(np.fromiter(map(len, arrays), np.int64, len(arrays))))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        bases = offsets_of(np.array([len(part.values) for part in parts]))[:-1].repeat([len(part) for part in parts])
        starts, stops = _join([part.starts for part in parts]), _join([part.stops for part in parts])
        return cls(_join([part.values for part in parts]), starts + bases, stops + bases)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.starts[index] : self.stops[index]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:stop] for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def take(self, indices: np.ndarray) -> "Ragged":
        return Ragged(self.values, self.starts[indices], self.stops[indices])

    def parts(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Ragged":
        """Of each chosen array, the stretch from its start to its stop."""
        bases = self.starts[indices]
        return Ragged(self.values, bases + starts, bases + stops)

    def joined(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> np.ndarray:
        """The arrays one after another, each between `before` and `after`."""
        view, dtype = self.values.data, self.values.dtype
        parts: list = [view[start:stop] for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True)]
        head, tail = np.array(before, dtype).tobytes(), np.array(after, dtype).tobytes()
        if parts and (head or tail):
            parts[0] = head + parts[0]
            parts[-1] = bytes(parts[-1]) + tail
        return np.frombuffer((tail + head).join(parts), dtype)


Arrays = Sequence[np.ndarray] | Ragged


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
