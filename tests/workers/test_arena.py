"""The arena gives back what was stored, and never hands out memory that is in use."""

import gc
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.workers.arena import _CHUNK_BYTES, Arena
from tests.support.hosts import ROOT


def used_bytes(arena):
    """Counts the chunks that the table at the start of the file marks."""
    chunks = os.fstat(arena.descriptor).st_size // _CHUNK_BYTES
    return sum(os.pread(arena.descriptor, chunks, 0)) * _CHUNK_BYTES


def test_values_stay_intact_while_others_come_and_go():
    rng = random.Random(0)
    arena = Arena.create(64 << 20)
    held = {}
    for number in range(2000):
        sizes = [rng.choice([0, 5, 3000, 40_000]) for _ in range(3)]
        held[number] = arena.load(arena.store([np.full(size, number, np.int32) for size in sizes]))
        assert [len(array) for array in held[number]] == sizes
        if len(held) > 50:
            gone = rng.choice(list(held))
            assert all((array == gone).all() for array in held.pop(gone))
    held.clear()
    assert used_bytes(arena) == 0


def test_a_view_keeps_its_memory_until_it_is_gone():
    arena = Arena.create(8 << 20)
    view = arena.load(arena.store(np.arange(100_000)))[10:20]
    gc.collect()
    other = arena.load(arena.store(np.zeros(100_000, np.int64)))
    assert view.tolist() == list(range(10, 20)) and not other.any()
    del view, other
    assert used_bytes(arena) == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_frees_nothing():
    arena = Arena.create(8 << 20)
    array = arena.load(arena.store(np.arange(100_000)))
    child = os.fork()
    if child == 0:
        del array
        os._exit(0)
    os.waitpid(child, 0)
    assert used_bytes(arena) >= array.nbytes


UNDER_LIMITS = """
import numpy, resource
from input_pipeline._src.workers import resources
resource.setrlimit(resource.RLIMIT_{}, ({bytes}, {bytes}))
arena = resources.Arena.create(resources._arena_capacity())
print(len(arena.load(arena.store(numpy.ones(100_000)))))
"""


@pytest.mark.processes
@pytest.mark.parametrize(("limit", "size"), [("FSIZE", 10**8), ("AS", 6 * 10**9)])
def test_the_arena_keeps_within_ulimit(limit, size):
    code = UNDER_LIMITS.format(limit, bytes=size)
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"100000\n"


def test_a_full_arena_names_the_remedy():
    with pytest.raises(ip.DataError, match="expansion_factor_real_data"):
        Arena.create(1 << 20).store(np.zeros(2 << 20, np.uint8))
