"""Tries a source's first block, so that a fault shows long before the source is due."""

from ..base import ConfigError, DataError, threads
from ..formats import Block, RecordBatch
from .bundles import Fetched
from .files import SourceFiles
from .maker import WindowMaker

_TELLING_RECORDS = 16  # If so many records all fail to fit the config, the config is wrong.


def check_first_block(maker: WindowMaker, cores: threads.Pool) -> bool:
    """Makes rows of the block, and raises what a run would. Returns whether there is a record."""
    records = _first_records(maker.files.unfiltered)
    if records is None:
        return False
    cores.submit(_make_rows, maker, records).result()
    return True


def _make_rows(maker: WindowMaker, records: RecordBatch) -> None:
    encoded = maker.encode(Fetched(records, span=0))
    bad = encoded.summary.bad
    limit = maker.source.settings.schedule.max_bad_records
    if encoded.bad.are_mismatches and bad > min(limit, _TELLING_RECORDS):
        raise ConfigError(maker.problems(encoded)[0])
    if bad > limit:
        problem = maker.problems(encoded)[0]
        raise DataError(f"{problem} Mend the data, or raise max_bad_records from {limit}.")
    maker.pack(encoded, seed=None)


def _first_records(files: SourceFiles) -> RecordBatch | None:
    for index, file in enumerate(files.listing.files):
        if file.left_out:
            continue
        block = _first_block_with_records(files, index)
        if block:
            return RecordBatch.of_file(index, block.numbers, block.columns)
    return None


def _first_block_with_records(files: SourceFiles, index: int) -> Block | None:
    opened = files.open(index)
    if opened.file.sequential_parts:
        blocks = opened.scan_subset(0, 1, files.layout.inflated_block_bytes, None, 0)
    else:
        count = int(files.layout.blocks[index])
        blocks = (opened.block(number, count) for number in range(count))
    return next((block for block in blocks if len(block.numbers)), None)
