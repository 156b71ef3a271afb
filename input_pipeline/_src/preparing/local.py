"""Makes parts on the cores of this machine."""

import concurrent.futures
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from ..base import describe, log, threads
from ..sources import Counts
from .encoding import EncodedChunk
from .job import Job, PartKey, Progress
from .making import EncodeAll, make_part
from .processes import Processes
from .reading import Chunk

_BLOCKS_PER_PROCESS = 2  # Less work takes no longer than starting a process does.
# This process can read for about so many cores. A larger machine does better to leave some idle.
_MOST_FED_BY_THREADS = 12


def run_here(job: Job, keys: Sequence[PartKey], cores: int, progress: Progress) -> None:
    """Makes these parts, each in a process of its own or, if it is large, on several."""
    try:
        packed = job.pack()
    except Exception as error:
        log.warning("Using one core, since a transform cannot be pickled: %s", describe(error))
        _run_in_this_process(job, keys, progress)
        return

    blocks = sum(map(job.bytes_of, keys)) / job.preparations[0].block_bytes
    count = min(cores, math.ceil(blocks / _BLOCKS_PER_PROCESS))
    if count > 1:
        with Processes(packed, count) as processes:
            _run_on(processes, count, job, keys, progress)
        return
    copy = Job.unpack(packed)  # A copy's tokenizer need not share the GIL, which makes it faster.
    with contextlib.closing(copy.preparations[0].storage):
        _run_in_this_process(copy, keys, progress)


def _run_in_this_process(job: Job, keys: Sequence[PartKey], progress: Progress) -> None:
    for key in keys:
        encode_all = functools.partial(map, job.preparations[key.preparation].encoder.encode)
        progress.finish(key, _make_with_progress(job, key, encode_all, progress))


def _run_on(
    processes: Processes, count: int, job: Job, keys: Sequence[PartKey], progress: Progress
) -> None:
    """Makes the large parts first: a thread here reads and writes each, and all processes encode.

    The others follow, since a chunk would otherwise wait behind whole parts.
    """
    cores = job.cores_for(keys, count)
    is_nearly_balanced = max(cores.values()) <= 2 and count >= 2 * _MOST_FED_BY_THREADS
    if is_nearly_balanced:
        cores = dict.fromkeys(keys, 1)
    with contextlib.closing(threads.Pool("prepare", count, awaited_at_exit=False)) as pool:
        large = {}
        for key in keys:
            if cores[key] > 1:
                own_cores = min(cores[key], count)
                encode_all = functools.partial(processes.encode_all, key.preparation, own_cores)
                large[pool.submit(_make_with_progress, job, key, encode_all, progress)] = key
        _await_all(large, progress)
    _await_all({processes.make_part(key): key for key in keys if cores[key] == 1}, progress)


def _await_all(futures: dict[Future[Counts], PartKey], progress: Progress) -> None:
    for future in concurrent.futures.as_completed(futures):
        progress.finish(futures[future], future.result())


def _make_with_progress(
    job: Job, key: PartKey, encode_all: EncodeAll, progress: Progress
) -> Counts:
    def encode_and_tell(chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
        for encoded in encode_all(chunks):
            progress.advance(key, encoded.span)
            yield encoded

    return make_part(job.preparations[key.preparation], key.part, encode_and_tell)
