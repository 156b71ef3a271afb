"""The memory that a reader shares with its workers. What they make lies in it.

It is one file without a name, so the kernel frees it when the last process ends, however that
happens. The file is sparse: only what has been written takes memory. It begins with a table that
has a byte for each chunk, which is 0 while the chunk is free.

Values are pickled, and their large arrays are written to consecutive chunks. The reader's process
unpickles them as views on those chunks, so it copies nothing.
"""

import contextlib
import fcntl
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import DataError

_CHUNK_BYTES = max(16 << 10, mmap.ALLOCATIONGRANULARITY)
_ALIGNMENT = 64
_LEAST_SHARED_BYTES = 8 << 10  # A smaller array stays in the pickle.
_FREE = b"\0"
_USED = b"\1"


class Region(NamedTuple):
    """Consecutive chunks of the arena, which hold buffers of these sizes."""

    start: int  # in bytes
    sizes: Sequence[int]

    @property
    def size(self) -> int:
        return sum(map(_aligned, self.sizes))

    def split(self, data: np.ndarray) -> list[np.ndarray]:
        """Cuts the region's bytes into its buffers."""
        buffers = []
        offset = 0
        for size in self.sizes:
            buffers.append(data[offset : offset + size])
            offset += _aligned(size)
        return buffers


class Stored(NamedTuple):
    """A value in the arena. This much is small, and goes through a socket."""

    pickled: bytes
    region: Region


class Arena:
    """Any process may store a value. The process that made the arena loads and frees it."""

    def __init__(self, descriptor: int) -> None:
        """Takes over the arena's open file."""
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = mmap.mmap(descriptor, 0)
        self._chunks = len(self._memory) // _CHUNK_BYTES
        self._table_chunks = _chunks_for(self._chunks)
        self._lock = threading.Lock()
        self._process = os.getpid()

    @classmethod
    def create(cls, capacity: int) -> "Arena":
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("input_pipeline")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, capacity)
        return cls(descriptor)

    def store(self, value: object) -> Stored:
        buffers: list[memoryview] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if data.nbytes < _LEAST_SHARED_BYTES:
                return True
            buffers.append(data)
            return False

        pickled = pickle.dumps(value, protocol=5, buffer_callback=keep_in_pickle)
        return Stored(pickled, self.write(buffers))

    def load(self, stored: Stored) -> Any:
        """Returns the value. Its region is freed once nothing refers to its arrays any more."""
        region = stored.region
        data = np.frombuffer(self._memory, np.uint8, region.size, region.start)
        weakref.finalize(data, self.free, region).atexit = False
        return pickle.loads(stored.pickled, buffers=region.split(data))

    def write(self, buffers: Sequence[memoryview]) -> Region:
        """Copies buffers of bytes to free chunks.

        It writes to the file and not to the mapping, so the arena does not show in the resident
        size of every worker.
        """
        region = Region(start=0, sizes=[len(buffer) for buffer in buffers])
        if not buffers:
            return region
        region = region._replace(start=self._allocate(_chunks_for(region.size)) * _CHUNK_BYTES)
        offset = region.start
        for buffer in buffers:
            written = 0
            while written < len(buffer):
                written += os.pwrite(self.descriptor, buffer[written:], offset + written)
            offset += _aligned(len(buffer))
        return region

    def view_privately(self, region: Region) -> list[np.ndarray]:
        """Returns a region's buffers. They are shared, but a page that is written to is copied."""
        memory = mmap.mmap(
            self.descriptor, region.size, offset=region.start, access=mmap.ACCESS_COPY
        )
        return region.split(np.frombuffer(memory, np.uint8))

    def free(self, region: Region) -> None:
        """Takes no lock, since the garbage collector may call it at any point."""
        if os.getpid() != self._process:  # A forked child must not free what its parent uses.
            return
        first = region.start // _CHUNK_BYTES
        count = _chunks_for(region.size)
        self._memory[first : first + count] = _FREE * count

    def _allocate(self, count: int) -> int:
        """Takes the first run of free chunks that is long enough, so that pages are used again."""
        with self._locked():
            first = self._memory.find(_FREE * count, self._table_chunks, self._chunks)
            if first < 0:
                raise DataError(
                    f"This reader's rows need more than the {len(self._memory) // 10**6:,} MB that "
                    "its machine and `ulimit` allow. Let more hosts read by lowering "
                    "expansion_factor_real_data, or use a smaller batch or fewer sources."
                )
            self._memory[first : first + count] = _USED * count
        return first

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps out other threads and other processes. A process that dies loses its lock."""
        with self._lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _chunks_for(size: int) -> int:
    return -(-size // _CHUNK_BYTES)
