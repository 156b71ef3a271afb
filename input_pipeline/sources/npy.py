"""Flat arrays of token ids, with NumPy's header or without. A record is one row's worth of tokens."""

import io
import math
from typing import Any

import numpy as np

from input_pipeline.errors import ConfigError, DataError
from input_pipeline.sources.reader import TokenFile

_HEADER_BYTES = 4096


class Npy(TokenFile):
    endings = (".npy",)

    def _open(self) -> tuple[int, np.dtype, int]:
        """Where the ids start, their type and their number."""
        path, size = self.file.path, self.file.size
        head = io.BytesIO(self._read(0, _HEADER_BYTES))
        if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
            dtype = self._given_dtype()
            if size % dtype.itemsize:
                raise DataError(f"{path} has {size:,} bytes, which is no whole number of {dtype}. Check token_dtype.")
            return 0, dtype, size // dtype.itemsize
        try:
            old = np.lib.format.read_magic(head) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read(head)
        except Exception as error:  # NumPy hands the header to Python's own parser.
            raise DataError(f"{path} has a damaged header ({error}). Copy it again.") from error
        if dtype.kind not in "iu" or (fortran and len(shape) > 1):
            raise DataError(f"{path} holds {dtype} of shape {shape}. Save token ids as integers, in C order.")
        if head.tell() + math.prod(shape) * dtype.itemsize != size:
            raise DataError(f"{path} is truncated, or has more in it than its array of shape {shape}. Copy it again.")
        return head.tell(), dtype, math.prod(shape)

    def _given_dtype(self) -> np.dtype:
        name = self.options.token_dtype
        if name not in [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]:
            raise ConfigError(
                f"{self.file.path} has no header, and token_dtype={name!r} is no integer type. "
                "Set it to the type of the ids, such as uint16 or uint32."
            )
        return np.dtype(name)

    def count(self) -> int:
        return -(-self.index[2] // self.options.row_length)

    def records(self, start: int, stop: int) -> list[Any]:
        offset, dtype, _ = self.index
        length = self.options.row_length
        ids = np.frombuffer(self._read(*(offset + i * length * dtype.itemsize for i in (start, stop))), dtype)
        return [ids[at : at + length] for at in range(0, len(ids), length)]
