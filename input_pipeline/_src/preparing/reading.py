"""Fetches the records of a part, in chunks that are the same wherever it runs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..base import threads
from ..formats import Block, DataFile, RecordBatch
from ..windows import SourceFiles
from .ordering import in_order
from .parts import Part, Piece

_REQUESTS_AHEAD = 8
_CHUNKS_AHEAD = 2
_MOST_CHUNK_BLOCKS = 256


class Chunk(NamedTuple):
    """Consecutive records, which are tokenized together."""

    records: RecordBatch
    places: list[str]  # where each is in its file, as in "line 12"
    blanks: int  # records that were left out as soon as they were fetched
    span: int  # how many of the part's bytes they stand for


class _SizedChunk(NamedTuple):
    chunk: Chunk
    size: int  # its bytes once inflated


_Read = Callable[[], Iterator[_SizedChunk]]
"""Fetches one block of a file, or scans one piece. It gives a chunk for each block."""


def read_part(part: Part, files: SourceFiles, block_bytes: int) -> Generator[Chunk, None, None]:
    """Yields all the records of a part in order. From slow files, it reads ahead."""
    reads = itertools.chain.from_iterable(
        _reads_of(piece, files, block_bytes) for piece in part.pieces
    )
    if not files.is_slow:
        yield from _joined((block for read in reads for block in read()), block_bytes)
        return

    with contextlib.closing(threads.Pool("prepare-read", _REQUESTS_AHEAD + 1)) as pool:
        begun = in_order(functools.partial(pool.submit, _begin), reads, _REQUESTS_AHEAD)
        yield from _read_ahead(_joined(itertools.chain.from_iterable(begun), block_bytes))


def _reads_of(piece: Piece, files: SourceFiles, block_bytes: int) -> Iterator[_Read]:
    opened = files.open(piece.file)

    def scan() -> Iterator[_SizedChunk]:
        for block in opened.scan_subset(piece.start, piece.shares, block_bytes, None, 0):
            yield _SizedChunk(_chunk_of(block, opened, piece.file), block.size)

    def fetch(share: int) -> Iterator[_SizedChunk]:
        size = opened.file.data_bytes // piece.shares
        block = opened.block(share, piece.shares)._replace(span=size)
        yield _SizedChunk(_chunk_of(block, opened, piece.file), size)

    if opened.file.sequential_parts:
        if piece.shares == 1 and piece.bytes > _REQUESTS_AHEAD * block_bytes:
            opened.read_ahead()
        yield scan
        return
    for share in range(piece.start, piece.stop):
        yield functools.partial(fetch, share)


def _chunk_of(block: Block, opened: DataFile, file: int) -> Chunk:
    records = RecordBatch.of_file(file, block.numbers, block.columns)
    is_blank = opened.blanks(block)
    if is_blank is not None:
        records = records.take(np.flatnonzero(~is_blank))
    return Chunk(
        records=records,
        places=[opened.where(number) for number in records.origins[:, 1].tolist()],
        blanks=len(block.numbers) - len(records),
        span=block.span,
    )


def _joined(blocks: Iterable[_SizedChunk], block_bytes: int) -> Iterator[Chunk]:
    """Joins small blocks, such as those of small files."""
    chunks: list[Chunk] = []
    size = 0
    for block in blocks:
        chunks.append(block.chunk)
        size += block.size
        if size >= block_bytes // 2 or len(chunks) == _MOST_CHUNK_BLOCKS:
            yield _concatenate(chunks)
            chunks = []
            size = 0
    if chunks:
        yield _concatenate(chunks)


def _concatenate(chunks: list[Chunk]) -> Chunk:
    return Chunk(
        records=RecordBatch.concatenate([chunk.records for chunk in chunks]),
        places=[place for chunk in chunks for place in chunk.places],
        blanks=sum(chunk.blanks for chunk in chunks),
        span=sum(chunk.span for chunk in chunks),
    )


def _begin(read: _Read) -> Iterator[_SizedChunk]:
    """Makes the first requests of a read. A small file needs no others."""
    blocks = read()
    first_blocks = list(itertools.islice(blocks, 2))
    return itertools.chain(first_blocks, blocks)


def _read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Fetches the next chunks on another thread, while the caller tokenizes."""
    with contextlib.closing(threads.Pool("prepare-ahead", 1)) as thread:
        results = in_order(
            lambda _: thread.submit(next, chunks, None), itertools.count(), _CHUNKS_AHEAD
        )
        for chunk in results:
            if chunk is None:
                return
            yield chunk
