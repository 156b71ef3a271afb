"""Many short arrays held in one, so that work on a window takes few steps of Python."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

# Arrays with fewer entries on average are quicker to gather by index than to copy one by one.
_SHORT = 48


@dataclass(frozen=True)
class Ragged:
    """A list of arrays, of which number `i` is `values[starts[i] : stops[i]]`.

    The arrays may overlap, leave gaps or come in any order. So choosing or trimming them copies no
    values, which Arrow's list and string arrays would.

    >>> arrays = Ragged.cut(np.array([7, 8, 9]), np.array([0, 1, 3]))
    >>> [array.tolist() for array in arrays.take(np.array([1, 0]))]
    [[8, 9], [7]]
    """

    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def cut(cls, values: np.ndarray, offsets: np.ndarray) -> Self:
        """Cuts `values` into the arrays between each offset and the next."""
        return cls(values, offsets[:-1], offsets[1:])

    @staticmethod
    def of(arrays: "Arrays") -> "Ragged":
        """Returns a `Ragged` whose `values` hold these arrays and nothing else."""
        if not isinstance(arrays, Ragged):
            return Ragged.cut(_join(arrays), offsets_of(_lengths_of(arrays)))
        if arrays.lengths.sum() == len(arrays.values):
            return arrays
        return arrays.compact()

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> Self:
        """Returns the arrays of all the parts, in order."""
        part_offsets = offsets_of(np.array([len(part.values) for part in parts]))
        shifts = part_offsets[:-1].repeat([len(part) for part in parts])
        return cls(
            values=_join([part.values for part in parts]),
            starts=_join([part.starts for part in parts]) + shifts,
            stops=_join([part.stops for part in parts]) + shifts,
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Any:
        return self._item(self.values[self.starts[index] : self.stops[index]])

    def __iter__(self) -> Iterator[Any]:
        ranges = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return (self._item(self.values[start:stop]) for start, stop in ranges)

    @staticmethod
    def _item(values: np.ndarray) -> Any:
        """Converts one array to what indexing and iterating give."""
        return values

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes + self.stops.nbytes

    def take(self, indices: np.ndarray | slice) -> Self:
        """Chooses arrays by their indices, a mask or a slice. The result shares `values`."""
        return type(self)(self.values, self.starts[indices], self.stops[indices])

    def parts(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Self:
        """Returns `self[index][start:stop]` for each index, start and stop."""
        bases = self.starts[indices]
        return type(self)(self.values, bases + starts, bases + stops)

    def compact(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> Self:
        """Copies the arrays one after another, each between the values `before` and `after`.

        >>> Ragged.cut(np.array([7, 8, 9]), np.array([0, 1, 3])).compact([1], [2]).values.tolist()
        [1, 7, 2, 1, 8, 9, 2]
        """
        offsets = offsets_of(self.lengths + (len(before) + len(after)))
        if len(self.values) and offsets[-1] < _SHORT * len(self):
            return self.cut(self._gathered(offsets, before, after), offsets)
        return self.cut(self._copied(before, after), offsets)

    def _gathered(
        self, offsets: np.ndarray, before: Sequence[int], after: Sequence[int]
    ) -> np.ndarray:
        """Makes the values of `compact` with an index for each entry."""
        shifts = self.starts - len(before) - offsets[:-1]
        sources = np.arange(offsets[-1]) + shifts.repeat(np.diff(offsets))
        values = self.values.take(sources, mode="clip")
        values[offsets[:-1, None] + np.arange(len(before))] = before
        values[offsets[1:, None] - np.arange(len(after), 0, -1)] = after
        return values

    def _copied(self, before: Sequence[int], after: Sequence[int]) -> np.ndarray:
        """Makes the values of `compact` with one `bytes.join`."""
        dtype = self.values.dtype
        slices = map(slice, self.starts.tolist(), self.stops.tolist())
        parts: list = list(map(self.values.data.__getitem__, slices))
        head = np.array(before, dtype).tobytes()
        tail = np.array(after, dtype).tobytes()
        if parts and (head or tail):
            parts[0] = head + parts[0]
            parts[-1] = bytes(parts[-1]) + tail
        return np.frombuffer((tail + head).join(parts), dtype)

    def any(self, flags: np.ndarray) -> np.ndarray:
        """Marks the arrays that have a flagged entry. There is a flag for each of `values`."""
        flagged = np.flatnonzero(flags)
        return flagged.searchsorted(self.stops) > flagged.searchsorted(self.starts)


class Blobs(Ragged):
    """A list of `bytes`."""

    @classmethod
    def join(cls, items: Sequence[bytes]) -> Self:
        """Copies the items into one array."""
        values = np.frombuffer(b"".join(items), np.uint8)
        return cls.cut(values, offsets_of(_lengths_of(items)))

    @classmethod
    def from_arrow(cls, array: Any) -> Self:
        """Views an Arrow array of strings or of bytes, with offsets of either width."""
        import pyarrow as pa

        offset_type = "i4"
        if array.type in (pa.large_string(), pa.large_binary()):
            offset_type = "i8"
        _, offset_buffer, data = array.buffers()
        offsets = np.frombuffer(offset_buffer, offset_type)[array.offset :][: len(array) + 1]
        return cls.cut(np.frombuffer(data or b"", np.uint8), offsets.astype(np.int64))

    def to_arrow(self) -> Any:
        """Copies the items into an Arrow array of large binaries."""
        import pyarrow as pa

        validity = None
        offsets = pa.py_buffer(offsets_of(self.lengths))
        data = pa.py_buffer(self.compact().values)
        return pa.Array.from_buffers(pa.large_binary(), len(self), [validity, offsets, data])

    @staticmethod
    def _item(values: np.ndarray) -> Any:
        return values.tobytes()

    def as_texts(self) -> "Texts | None":
        """Returns a compact copy as `Texts`, or None unless each item is UTF-8."""
        texts = Texts(self.values, self.starts, self.stops).compact()
        first_bytes = texts.values[texts.starts[texts.lengths > 0]]
        if continues_character(first_bytes).any() or not is_utf8(texts.values):
            return None
        return texts


class Texts(Blobs):
    """A list of `str`, held as UTF-8 that has been checked."""

    @classmethod
    def encode(cls, texts: "Strings") -> "Texts":
        """Converts a list of `str`. `Texts` are returned as they are."""
        if isinstance(texts, Texts):
            return texts
        return cls.join([text.encode() for text in texts])

    def to_arrow(self) -> Any:
        """Copies the items into an Arrow array of large strings."""
        import pyarrow as pa

        return super().to_arrow().view(pa.large_string())

    @staticmethod
    def _item(values: np.ndarray) -> str:
        return str(values.data, "utf-8")


Strings = Sequence[str] | Texts
Arrays = Sequence[np.ndarray] | Ragged


def is_utf8(data: np.ndarray) -> bool:
    """Checks that an array of bytes is UTF-8 as a whole."""
    try:
        str(data.data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True


def continues_character(data: np.ndarray) -> np.ndarray:
    """Marks the bytes of UTF-8 that are not the first of their character."""
    return data >> 6 == 0b10


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Returns where each of some consecutive runs starts, and then where the last one ends.

    With two dimensions, each column is summed by itself.

    >>> offsets_of(np.array([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    offsets = np.zeros((len(lengths) + 1, *lengths.shape[1:]), np.int64)
    np.cumsum(lengths, axis=0, out=offsets[1:])
    return offsets


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the entries that two arrays have in common at their start."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    if len(differences):
        return int(differences[0])
    return size


def _lengths_of(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates arrays, if possible without giving up the GIL.

    `np.concatenate` gives it up for each array and must queue for it again, which costs more than
    the copy.
    """
    dtypes = {array.dtype for array in arrays} or {np.dtype(np.int32)}
    if len(dtypes) == 1:
        with contextlib.suppress(TypeError):  # An array is not contiguous.
            return np.frombuffer(b"".join(arrays), dtypes.pop())  # type: ignore[arg-type]
    return np.concatenate(arrays)
