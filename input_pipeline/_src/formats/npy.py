"""Flat arrays of token ids, with NumPy's header, llm.c's or none."""

import functools
import io
import math
import struct
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, Ragged
from ..storage import compression_of, refuse_compressed
from .data_file import HEAD_BYTES, TokenFile
from .subsets import Ranges, between, total_size
from .token_widths import refuse_wrong_width

_LLM_C_START = struct.Struct("<3i")  # a magic number, a version and the count of ids
_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}  # by the magic number
_INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


class _Array(NamedTuple):
    """Where the ids are in a file."""

    offset: int  # in bytes
    dtype: np.dtype
    size: int  # in ids
    # How many of those are really llm.c's header. Records are cut as if they were ids, so the
    # first records are short or empty.
    header_ids: int = 0


class Npy(TokenFile):
    """One array of ids. A record is a row's worth of them."""

    endings = (".npy",)

    def _open(self) -> _Array:
        path = self.file.path
        head = self._read(0, HEAD_BYTES)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return self._with_numpy_header(head)
        refuse_compressed(path, head, may_be=False)
        if compression_of(path):
            raise DataError(f"{path} is compressed, and token files are read in ranges. Unpack it.")
        magic, _, count = _LLM_C_START.unpack_from(head.ljust(_LLM_C_START.size))
        if magic in _LLM_C_DTYPES:
            return self._with_llm_c_header(np.dtype(_LLM_C_DTYPES[magic]), count)
        return self._without_header(head)

    def _with_numpy_header(self, head: bytes) -> _Array:
        path = self.file.path
        header = io.BytesIO(head)
        try:
            if np.lib.format.read_magic(header) == (1, 0):
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
            else:
                shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(header)
        except Exception as error:  # NumPy hands the header to Python's own parser.
            raise DataError(f"{path} has a damaged header ({error}). Copy it again.") from error
        if dtype.kind not in "iu" or (is_fortran and len(shape) > 1):
            raise DataError(
                f"{path} holds {dtype} of shape {shape}. Save token ids as integers, in C order."
            )
        array = _Array(offset=header.tell(), dtype=dtype, size=math.prod(shape))
        if array.offset + array.size * dtype.itemsize != self.file.size:
            raise DataError(
                f"{path} is truncated, or has more in it than its array of shape {shape}. "
                "Copy it again."
            )
        return array

    def _with_llm_c_header(self, dtype: np.dtype, count: int) -> _Array:
        path = self.file.path
        if self.options.token_files.token_dtype and self._given_dtype().itemsize != dtype.itemsize:
            raise ConfigError(
                f"{path} has llm.c's header for {dtype}. Set token_dtype to that, or remove it."
            )
        if self.file.size != _LLM_C_HEADER_BYTES + count * dtype.itemsize:
            raise DataError(
                f"{path} is truncated, or has more than the {count:,} ids in its header. "
                "Copy it again."
            )
        header_ids = _LLM_C_HEADER_BYTES // dtype.itemsize
        return _Array(offset=0, dtype=dtype, size=header_ids + count, header_ids=header_ids)

    def _without_header(self, head: bytes) -> _Array:
        dtype = self._given_dtype()
        if self.file.size % dtype.itemsize:
            raise DataError(
                f"{self.file.path} has {self.file.size:,} bytes, which is no whole number of "
                f"{dtype}. Check token_dtype."
            )
        fix = "Set token_dtype to the type that it holds."
        refuse_wrong_width(self.file, dtype, head, self._read, fix)
        return _Array(offset=0, dtype=dtype, size=self.file.size // dtype.itemsize)

    def _given_dtype(self) -> np.dtype:
        name = self.options.token_files.token_dtype
        if name not in _INTEGER_TYPES:
            raise ConfigError(
                f"{self.file.path} has no header, and token_dtype={name!r} is no integer type. "
                "Set it to the type of the ids, such as uint16 or uint32."
            )
        return np.dtype(name)

    @functools.cached_property
    def _own_ids(self) -> Ranges:
        """The ids that the source reads here. Records are cut from them as from one array."""
        array: _Array = self.index
        if self.file.subset is None:
            return [(0, array.size)]
        ranges = self._subset_ranges(array.size - array.header_ids)
        return [(array.header_ids + start, array.header_ids + stop) for start, stop in ranges]

    def count_kept(self) -> int:
        return total_size(self._own_ids)

    def count(self) -> int:
        length = self.options.row_length
        return (self.count_kept() + length - 1) // length

    def _own_ranges(self) -> Ranges:
        return [(0, self.count())]

    def records(self, start: int, stop: int) -> Ragged:
        array: _Array = self.index
        length = self.options.row_length
        width = array.dtype.itemsize
        parts = [
            self._read(array.offset + low * width, array.offset + high * width)
            for low, high in between(self._own_ids, start * length, stop * length)
        ]
        ids = np.frombuffer(b"".join(parts), array.dtype)
        offsets = np.arange(stop - start + 1) * length
        if self.file.subset is None:  # A subset leaves the header out by itself.
            offsets = np.maximum(offsets, array.header_ids - start * length)
        return Ragged.cut(ids, np.minimum(offsets, len(ids)))
