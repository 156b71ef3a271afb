"""Flat arrays of token ids, with NumPy's header, llm.c's or none. A record is one row's worth of tokens."""

import functools
import io
import math
import struct
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, Ragged
from ..storage import compression_of, refuse_compressed
from .data_file import TokenFile
from .subsets import Stretches, between
from .token_widths import refuse_wrong_width

_HEADER_BYTES = 4096
_LLM_C = struct.Struct(
    "<3i"
)  # llm.c's header starts with a magic number, a version and the count of ids.
_LLM_C_BYTES = 1024
_LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}


class _Array(NamedTuple):
    offset: int
    dtype: np.dtype
    size: int
    hidden_bytes: int = (
        0  # of llm.c's header. Records are cut as if it were ids, and the first ones are short.
    )


class Npy(TokenFile):
    endings = (".npy",)

    def _open(self) -> _Array:
        path, size = self.file.path, self.file.size
        head = io.BytesIO(self._read(0, _HEADER_BYTES))
        if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
            return self._without_numpy_header(head.getvalue())
        try:
            old = np.lib.format.read_magic(head) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, fortran, dtype = read(head)
        except Exception as error:  # NumPy hands the header to Python's own parser.
            raise DataError(f"{path} has a damaged header ({error}). Copy it again.") from error
        if dtype.kind not in "iu" or (fortran and len(shape) > 1):
            raise DataError(
                f"{path} holds {dtype} of shape {shape}. Save token ids as integers, in C order."
            )
        if head.tell() + math.prod(shape) * dtype.itemsize != size:
            raise DataError(
                f"{path} is truncated, or has more in it than its array of shape {shape}. Copy it again."
            )
        return _Array(head.tell(), dtype, math.prod(shape))

    def _without_numpy_header(self, head: bytes) -> _Array:
        path, size = self.file.path, self.file.size
        refuse_compressed(path, head, may_be=False)
        if compression_of(path):
            raise DataError(f"{path} is compressed, and token files are read in ranges. Unpack it.")
        magic, _, count = _LLM_C.unpack_from(head.ljust(_LLM_C.size))
        if magic in _LLM_C_DTYPES:
            dtype = np.dtype(_LLM_C_DTYPES[magic])
            if (
                self.options.token_files.token_dtype
                and self._given_dtype().itemsize != dtype.itemsize
            ):
                raise ConfigError(
                    f"{path} has llm.c's header for {dtype}. Set token_dtype to that, or remove it."
                )
            if size != _LLM_C_BYTES + count * dtype.itemsize:
                raise DataError(
                    f"{path} is truncated, or has more than the {count:,} ids in its header. Copy it again."
                )
            return _Array(0, dtype, size // dtype.itemsize, _LLM_C_BYTES)
        dtype = self._given_dtype()
        if size % dtype.itemsize:
            raise DataError(
                f"{path} has {size:,} bytes, which is no whole number of {dtype}. Check token_dtype."
            )
        refuse_wrong_width(
            self.file, dtype, head, self._read, "Set token_dtype to the type that it holds."
        )
        return _Array(0, dtype, size // dtype.itemsize)

    def _given_dtype(self) -> np.dtype:
        name = self.options.token_files.token_dtype
        if name not in [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]:
            raise ConfigError(
                f"{self.file.path} has no header, and token_dtype={name!r} is no integer type. "
                "Set it to the type of the ids, such as uint16 or uint32."
            )
        return np.dtype(name)

    @functools.cached_property
    def _tokens(self) -> Stretches:
        """Records are cut from the file's portion as if it were one array."""
        _, dtype, size, hidden = self.index
        first = hidden // dtype.itemsize if self.file.subset else 0
        return [(first + start, first + stop) for start, stop in self._stretches(size - first)]

    def count_kept(self) -> int:
        return sum(stop - start for start, stop in self._tokens)

    def count(self) -> int:
        return -(-self.count_kept() // self.options.row_length)

    def _own_stretches(self) -> Stretches:
        return [(0, self.count())]

    def records(self, start: int, stop: int) -> Ragged:
        offset, dtype, _, hidden = self.index
        length = self.options.row_length
        extents = between(self._tokens, start * length, stop * length)
        ids = np.frombuffer(
            b"".join(self._read(*(offset + i * dtype.itemsize for i in each)) for each in extents),
            dtype,
        )
        first = 0 if self.file.subset else hidden // dtype.itemsize - start * length
        return Ragged.cut(
            ids, np.minimum(np.maximum(np.arange(stop - start + 1) * length, first), len(ids))
        )
