"""Seeded orders in integer arithmetic, so that they are the same on every version of Python and NumPy."""

import functools
import hashlib
import json

import numpy as np

from .ragged import Ragged

_JSON = json.JSONEncoder(sort_keys=True)
_AT_ONCE = 1 << 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def seed_of(*parts: object) -> int:
    """A 64-bit hash of JSON values."""
    text = _JSON.encode(parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def fingerprint(*parts: object) -> str:
    return f"{seed_of(*parts):016x}"


def _scramble(values: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    """The output function of SplitMix64. It is one to one, so distinct values never tie."""
    x = values.astype(np.uint64) * _GOLDEN + np.asarray(seed, np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def hash_strings(strings: Ragged) -> np.ndarray:
    """A 64-bit hash of each string of bytes. Each turn takes eight bytes of all that have so many left."""
    data = np.concatenate([strings.values, np.zeros(8, np.uint8)])
    words, lengths = np.ndarray(len(data) - 7, "<u8", data, 0, (1,)), strings.lengths
    hashes, chosen, done = _scramble(lengths, 1), np.arange(len(lengths)), 0
    while len(chosen := chosen[lengths[chosen] > done]):
        spare_bits = 8 * np.maximum(done + 8 - lengths[chosen], 0).astype(np.uint64)
        hashes[chosen] = _scramble(
            words[strings.starts[chosen] + done] << spare_bits, hashes[chosen]
        )
        done += 8
    return hashes.view(np.int64)


def permutation(size: int, seed: int) -> np.ndarray:
    return _scramble(np.arange(size), seed).argsort()


def hands(items: np.ndarray, edges: np.ndarray, seed: int) -> np.ndarray:
    """Between which two `edges` each item stands in `permutation(edges[-1], seed)`, which is not made."""
    size = int(edges[-1])
    keys = np.empty(size, np.uint64)
    for start in range(0, size, _AT_ONCE):
        keys[start : start + _AT_ONCE] = _scramble(
            np.arange(start, min(size, start + _AT_ONCE)), seed
        )
    inner = edges[edges < size]
    keys.sort()
    return keys[inner].searchsorted(_scramble(items, seed), "right") - 1


def permutation_at(step: int, size: int, seed: int) -> np.ndarray:
    """One for each step. Small ones are made many at a time, which costs little more than one."""
    steps = max(1, min(64, 8192 // size))
    return _permutations(step // steps * steps, steps, size, seed)[step % steps]


@functools.lru_cache(maxsize=8)
def _permutations(first: int, steps: int, size: int, seed: int) -> np.ndarray:
    seeds = np.array([[seed_of(seed, step)] for step in range(first, first + steps)], np.uint64)
    return _scramble(np.arange(size), seeds).argsort()


def stratified(size: int, strata: int, seed: int) -> np.ndarray:
    """A permutation that goes in rounds. Each round draws one element from each of `strata` equal stretches."""
    shuffled = permutation(size, seed)
    strata = min(strata, size)
    stratum = shuffled * strata // size
    grouped = stratum.argsort(kind="stable")
    rounds = np.empty(size, np.int64)
    rounds[grouped] = np.arange(size) - np.searchsorted(stratum[grouped], stratum[grouped])
    return shuffled[np.lexsort((_scramble(shuffled, seed ^ 1), rounds))]


def balanced(values: np.ndarray, seed: int) -> np.ndarray:
    """A permutation in which every stretch holds a fair sample of `values`."""
    shuffled = permutation(len(values), seed)
    ranked = shuffled[values[shuffled].argsort(kind="stable")]
    return ranked[(np.arange(len(values), dtype=np.uint64) * _GOLDEN + np.uint64(seed)).argsort()]


def permute(indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Some entries of a permutation that is too long to list: a Feistel network, repeated until it lands in range."""
    bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    keys = [seed_of(seed, turn) for turn in range(6)]
    result, outside = indices.astype(np.uint64), np.arange(len(indices))
    while len(outside):
        left, right = result[outside] >> bits, result[outside] & mask
        for key in keys:
            left, right = right, left ^ (_scramble(right, key) & mask)
        result[outside] = left << bits | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)
