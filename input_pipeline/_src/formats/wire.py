"""The little of protobuf's wire format that reading a whole window at once needs."""

from collections.abc import Sequence

import numpy as np

from ..base import Ragged, offsets_of

_MOST_BYTES = 4  # of a varint; protobuf's own parser takes longer ones
_PASS_BYTES = 1 << 20  # of varints at a time, which bounds the temporaries


def head(field: int, length: int) -> bytes:
    """The tag and the length that start a field of bytes."""
    digits = [length >> shift & 127 | 128 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([field << 3 | 2, *digits[:-1], digits[-1] & 127])


def nested_heads(fields: Sequence[int], size: int) -> bytes | None:
    """The heads of fields that each fill the one before, in `size` bytes. None if they cannot with some to spare."""
    heads = b""
    for field in fields:
        left = size - len(heads)
        fitting = [found for width in range(2, min(left, 7)) if len(found := head(field, left - width)) == width]
        if not fitting:
            return None
        heads += fitting[0]
    return heads


def varints(payloads: list[bytes]) -> Ragged | None:
    """The numbers in each payload, from a few passes that do not hold the GIL. None if any is long or cut short."""
    count = min(len(payloads), sum(map(len, payloads)) // _PASS_BYTES)
    if count < 2:
        return _varints(payloads)
    parts = [_varints(payloads[len(payloads) * i // count : len(payloads) * (i + 1) // count]) for i in range(count)]
    return Ragged.of([ids for part in parts if part for ids in part]) if all(parts) else None


def _varints(payloads: list[bytes]) -> Ragged | None:
    padded = np.frombuffer(b"".join([bytes(_MOST_BYTES), *payloads]), np.uint8)
    data = padded[_MOST_BYTES:]
    edges = offsets_of(np.fromiter(map(len, payloads), np.int64, len(payloads)))
    if (padded[edges + _MOST_BYTES - 1] > 127).any():
        return None
    # A varint's last byte holds its highest digits. The bytes before it are its own while their top bit is set.
    ends = np.flatnonzero(data < 128)
    values = data.take(ends, mode="clip").astype(np.int32)
    own: np.ndarray | np.uint8 = np.uint8(1)
    for back in range(1, _MOST_BYTES + 1):
        digits = padded[_MOST_BYTES - back :].take(ends, mode="clip")
        if not (own := own & (digits >> 7)).any():
            return Ragged.cut(values, np.searchsorted(ends, edges))
        digits &= own * np.uint8(127)
        values <<= own * np.uint8(7)
        values |= digits
    return None
