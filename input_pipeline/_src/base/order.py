"""Seeded orders and hashes, which are the same on every version of Python and NumPy.

They use no library's random numbers. To shuffle, each index gets a hash, and the hashes are sorted.
"""

import functools
import hashlib
import json
from collections.abc import Callable

import numpy as np

from .ragged import Ragged

_JSON = json.JSONEncoder(sort_keys=True)
_HASHED_AT_ONCE = 1 << 16  # It bounds the temporary arrays.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def seed_of(*parts: object) -> int:
    """Hashes JSON values to 64 bits."""
    text = _JSON.encode(parts)
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def fingerprint(*parts: object) -> str:
    """Hashes JSON values to 16 hexadecimal digits."""
    return f"{seed_of(*parts):016x}"


def _scramble(values: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    """Hashes integers with the output function of SplitMix64. Distinct values never tie."""
    x = values.astype(np.uint64) * _GOLDEN + np.asarray(seed, np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def hash_strings(strings: Ragged) -> np.ndarray:
    """Hashes each string of bytes to 64 bits.

    Each turn takes in the next eight bytes of all the strings that have any left.
    """
    padded = np.concatenate([strings.values, np.zeros(8, np.uint8)])
    # `word_at[i]` is the eight bytes from byte `i` on.
    word_at = np.ndarray(shape=len(padded) - 7, dtype="<u8", buffer=padded, strides=(1,))
    lengths = strings.lengths
    hashes = _scramble(lengths, 1)
    unfinished = np.flatnonzero(lengths)
    done = 0
    while len(unfinished):
        words = word_at[strings.starts[unfinished] + done]
        done += 8
        bytes_past_end = np.maximum(done - lengths[unfinished], 0).astype(np.uint64)
        hashes[unfinished] = _scramble(words << (8 * bytes_past_end), hashes[unfinished])
        unfinished = unfinished[lengths[unfinished] > done]
    return hashes.view(np.int64)


def permutation(size: int, seed: int) -> np.ndarray:
    """Shuffles `range(size)`."""
    return _scramble(np.arange(size), seed).argsort()


def parts_of(items: np.ndarray, edges: np.ndarray, seed: int) -> np.ndarray:
    """Returns the part that each item is in, if `permutation(edges[-1], seed)` is cut at `edges`.

    If that is `[3, 0, 4, 1, 2]` and the edges are `[0, 2, 5]`, items 3 and 0 are in part 0, and the
    others in part 1. The permutation is not made, which saves memory.
    """
    size = int(edges[-1])
    hashes = np.empty(size, np.uint64)
    for start in range(0, size, _HASHED_AT_ONCE):
        stop = min(size, start + _HASHED_AT_ONCE)
        hashes[start:stop] = _scramble(np.arange(start, stop), seed)
    hashes.sort()
    first_of_each_part = hashes[edges[edges < size]]
    return first_of_each_part.searchsorted(_scramble(items, seed), "right") - 1


def permutation_at(step: int, size: int, seed: int) -> np.ndarray:
    """Returns `permutation(size, seed_of(seed, step))`.

    Small ones are made for many steps at a time, which costs little more than making one.
    """
    steps = max(1, min(64, 8192 // size))
    offset = step % steps
    return _permutations(step - offset, steps, size, seed)[offset]


@functools.lru_cache(maxsize=8)
def _permutations(first: int, steps: int, size: int, seed: int) -> np.ndarray:
    """Returns `[steps, size]`: the permutations of the steps from `first` on."""
    seeds = np.array([[seed_of(seed, step)] for step in range(first, first + steps)], np.uint64)
    return _scramble(np.arange(size), seeds).argsort()


def stratified(size: int, strata: int, seed: int) -> np.ndarray:
    """Shuffles `range(size)` in rounds, each with one element from each of `strata` equal ranges.

    For 6 in 3 strata, the ranges are `0 1`, `2 3` and `4 5`, and one result is `3 0 5, 4 2 1`.
    """
    shuffled = permutation(size, seed)
    stratum = shuffled * min(strata, size) // size
    # An element's round is its rank among those of its stratum.
    by_stratum = stratum.argsort(kind="stable")
    sorted_strata = stratum[by_stratum]
    rounds = np.empty(size, np.int64)
    rounds[by_stratum] = np.arange(size) - np.searchsorted(sorted_strata, sorted_strata)
    order_in_round = _scramble(shuffled, seed ^ 1)
    return shuffled[np.lexsort((order_in_round, rounds))]


def balanced(values: np.ndarray, seed: int) -> np.ndarray:
    """Shuffles the indices of `values` so that every run of them is a fair sample of the values.

    The value of rank `r` goes to the place `r / golden ratio` on a circle. That puts neighbours in
    rank far apart, and spreads any range of ranks evenly.
    """
    shuffled = permutation(len(values), seed)  # It breaks the ties.
    by_rank = shuffled[values[shuffled].argsort(kind="stable")]
    places = np.arange(len(values), dtype=np.uint64) * _GOLDEN + np.uint64(seed)
    return by_rank[places.argsort()]


def part_of(index: int, size: int, parts: int) -> int:
    """Returns which part has an index, if part `p` of `range(size)` starts at `size * p // parts`.

    >>> [part_of(index, size=5, parts=2) for index in range(5)]
    [0, 0, 1, 1, 1]
    """
    return ((index + 1) * parts - 1) // size


def permute(indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns some entries of a permutation of `range(size)` that is too long to list.

    A Feistel network permutes the numbers below a power of four. An entry that lands at `size` or
    beyond goes through it again.
    """
    return _walk_cycles(indices, size, seed, _feistel)


def unpermute(entries: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns the indices at which `permute` gives these entries."""
    return _walk_cycles(entries, size, seed, _feistel_backwards)


def _walk_cycles(indices: np.ndarray, size: int, seed: int, network: Callable) -> np.ndarray:
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    keys = [seed_of(seed, turn) for turn in range(6)]
    result = indices.astype(np.uint64)
    pending = np.arange(len(indices))
    while len(pending):
        result[pending] = network(result[pending], half_bits, keys)
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)


def _feistel(values: np.ndarray, half_bits: np.uint64, keys: list[int]) -> np.ndarray:
    """Maps numbers of twice `half_bits` bits to others, one to one, with a round for each key."""
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & mask
    for key in keys:
        mixed = left ^ (_scramble(right, key) & mask)
        left = right
        right = mixed
    return (left << half_bits) | right


def _feistel_backwards(values: np.ndarray, half_bits: np.uint64, keys: list[int]) -> np.ndarray:
    """Undoes `_feistel`: that is the same network with its halves swapped and its keys reversed."""
    mask = (np.uint64(1) << half_bits) - np.uint64(1)

    def swapped(numbers: np.ndarray) -> np.ndarray:
        return ((numbers & mask) << half_bits) | (numbers >> half_bits)

    return swapped(_feistel(swapped(values), half_bits, keys[::-1]))
