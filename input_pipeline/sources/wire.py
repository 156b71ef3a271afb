"""The little of protobuf's wire format that reading a whole window at once needs."""

import numpy as np

from input_pipeline.ragged import Ragged, offsets_of

_MOST_BYTES = 4  # of a varint; protobuf's own parser takes longer ones


def head(field: int, length: int) -> bytes:
    """The tag and the length that start a field of bytes."""
    digits = [length >> shift & 127 | 128 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([field << 3 | 2, *digits[:-1], digits[-1] & 127])


def head_within(field: int, size: int) -> bytes | None:
    """The head of a field that is `size` bytes long with it, and is not empty."""
    for width in range(2, min(size, 7)):
        if len(found := head(field, size - width)) == width:
            return found
    return None


def varints(payloads: list[bytes]) -> Ragged | None:
    """The numbers in each payload, from a few passes that do not hold the GIL. None if any is long or cut short."""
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
