"""Makes one part. Every engine runs this function, and nothing else writes a part."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from ..formats import COLUMNS_ENDING, ColumnsWriter, write_index
from ..sources import COUNTS_ENDING, Counts, part_prefix
from .encoding import EncodedChunk
from .folder import check_manifest, is_done, receipt_of
from .preparation import Preparation, refuse_bad_records
from .reading import Chunk
from .writing import Draft, DraftRemoved, explaining_errors, write_small_file

EncodeAll = Callable[[Iterable[Chunk]], Iterator[EncodedChunk]]
"""Encodes chunks on any cores, and gives the results in order."""


def make_part(preparation: Preparation, part: int, encode_all: EncodeAll | None = None) -> Counts:
    """Reads, tokenizes and writes one part, and returns its counts.

    Its bytes depend on nothing but the arguments, and each file appears whole. So it may be killed
    at any point, and may run twice at once. The counts are written last, and mark it as done.
    """
    check_manifest(preparation)
    prefix = part_prefix(preparation.folder, part)
    with explaining_errors(f"{prefix}.bin"), contextlib.ExitStack() as stack:
        drafts = {}
        for ending in (".bin", COLUMNS_ENDING, ".idx"):
            draft = Draft(preparation.storage, prefix + ending)
            drafts[ending] = stack.enter_context(contextlib.closing(draft))
        chunks = stack.enter_context(contextlib.closing(preparation.read(part)))
        encoded: Iterator[EncodedChunk] = map(preparation.encoder.encode, chunks)
        if encode_all:
            encoded = encode_all(chunks)
        files = {ending: draft.file for ending, draft in drafts.items()}
        counts = _fill(files, encoded, preparation)
        if not counts.documents:
            del drafts[".bin"]  # Megatron cannot map an empty file.
        _publish(drafts, counts, preparation, part)
    return counts


def _fill(
    files: dict[str, BinaryIO], chunks: Iterator[EncodedChunk], preparation: Preparation
) -> Counts:
    """Writes a part's files, which are given by their endings."""
    counts = Counts()
    columns = ColumnsWriter(files[COLUMNS_ENDING])
    with tempfile.TemporaryFile() as lengths:  # One file may have billions of documents.
        for chunk in chunks:
            counts += chunk.counts
            blames_the_keys = chunk.blames_the_keys and not counts.documents
            refuse_bad_records(counts, preparation.max_bad_records, blames_the_keys)
            if chunk.counts.documents:
                files[".bin"].write(chunk.tokens)
                lengths.write(chunk.lengths)
                columns.add(chunk.table, chunk.counts.documents)
        write_index(files[".idx"], lengths, preparation.encoder.dtype)
    columns.finish()
    return counts


def _publish(drafts: dict[str, Draft], counts: Counts, preparation: Preparation, part: int) -> None:
    """Makes the part appear, unless another job has done so. A run may be reading that one."""
    check_manifest(preparation)
    if is_done(preparation, part):
        return
    sizes = {ending: draft.file.tell() for ending, draft in drafts.items()}
    try:
        for draft in drafts.values():
            draft.publish()
    except DraftRemoved:
        if is_done(preparation, part):
            return
        raise
    receipt = json.dumps(receipt_of(preparation, counts, sizes)).encode()
    path = part_prefix(preparation.folder, part) + COUNTS_ENDING
    write_small_file(preparation.storage, path, receipt)
