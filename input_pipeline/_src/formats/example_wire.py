"""A short cut through the wire format of `tf.train.Example`, which takes one column of all the records at once.

It knows only how examples are usually written. Anything else gives None, and is left to protobuf's own parser.
"""

import numpy as np

from ..base import Blobs, Ragged

_FIRST, _SECOND, _THIRD = (
    number << 3 | 2 for number in (1, 2, 3)
)  # the tags of fields that have a length
_MOST_FEATURES = 64
_PASS_BYTES = (
    128 << 10
)  # of varints at a time, so that the temporaries stay in the processor's cache


class _Unusual(Exception):
    pass


def column(examples: Blobs, name: str, ids: bool) -> Ragged | None:
    """Each example's packed ids, or its one text."""
    try:
        feature = _filling(_feature(_filling(examples, _FIRST), name.encode(), ids), _SECOND)
        payloads = _filling(_filling(feature, _THIRD if ids else _FIRST), _FIRST)
        _require(payloads.lengths > 0)
        return _varints(payloads) if ids else payloads.as_texts()
    except _Unusual:
        return None


def _require(condition: np.ndarray | bool) -> None:
    if not np.all(condition):
        raise _Unusual


def _first_field(messages: Blobs, tag: int) -> Blobs:
    """The contents of the field that each message starts with."""
    data, at = messages.values, messages.starts + 1
    _require(at < messages.stops)
    _require(data[messages.starts] == tag)
    length, goes_on = np.zeros(len(at), np.int64), np.ones(len(at), np.int64)
    for shift in (0, 7, 14, 21):  # A longer one is past the limit for a record.
        digit = data.take(at, mode="clip") * goes_on
        length, at, goes_on = length | (digit & 127) << shift, at + goes_on, digit >> 7
        if not goes_on.any():
            _require(at + length <= messages.stops)
            return Blobs(data, at, at + length)
    raise _Unusual


def _filling(messages: Blobs, tag: int) -> Blobs:
    """The contents of each message's only field."""
    contents = _first_field(messages, tag)
    _require(contents.stops == messages.stops)
    return contents


def _feature(features: Blobs, key: bytes, ids: bool) -> Blobs:
    """What follows the key in each example's one entry for it. Each turn reads one entry of every example."""
    data, owners, wanted = features.values, np.arange(len(features)), np.frombuffer(key, np.uint8)
    starts, stops, found = np.zeros((3, len(features)), np.int64)
    for turn in range(_MOST_FEATURES):
        entries = _first_field(features, _FIRST)
        keys = _first_field(entries, _FIRST)
        begins_alike = (
            data.take(keys.starts[:, None] + np.arange(len(key)), mode="clip") == wanted
        ).all(axis=1)
        matches = begins_alike & (keys.lengths == len(key))
        found[owners] += matches
        starts[owners[matches]], stops[owners[matches]] = (
            keys.stops[matches],
            entries.stops[matches],
        )
        more = entries.stops < features.stops
        features, owners = Blobs(data, entries.stops[more], features.stops[more]), owners[more]
        if not len(owners):
            _require(found == 1)
            _require(not (ids and turn and b"attention_mask" in data.tobytes()))
            return Blobs(data, starts, stops)
    raise _Unusual


def _varints(payloads: Blobs) -> Ragged:
    """The numbers in each payload, if none has more than 28 bits."""
    _require(payloads.values[payloads.stops - 1] < 128)
    payloads = payloads.compact()
    # A zero goes before the first number, so that each follows a byte that ends one. Four more follow the last.
    data = np.concatenate([np.zeros(1, np.uint8), payloads.values, np.zeros(4, np.uint8)])
    words = np.ndarray(
        len(payloads.values), "<u4", data, 1, (1,)
    )  # the four bytes from each offset on
    parts, offsets = [], np.zeros(len(payloads) + 1, np.int64)
    edges = np.append(payloads.starts, len(words))
    for first in range(0, len(words), _PASS_BYTES):
        chunk = words[first : first + _PASS_BYTES].copy()
        starts = np.flatnonzero(data[first : first + len(chunk)] < 128)
        offsets += starts.searchsorted(edges - first)
        parts.append(_numbers(chunk.take(starts, mode="wrap")))
    return Ragged.cut(np.concatenate(parts), offsets)


def _numbers(words: np.ndarray) -> np.ndarray:
    """The varint that each word starts with. A varint ends with the first byte whose top bit is clear."""
    ends = ~words
    ends &= 0x80808080
    _require(ends.min(initial=1) > 0)
    words &= ends ^ (ends - 1)
    words &= 0x7F7F7F7F
    words -= (words & 0x7F007F00) >> 1  # Now each half holds 14 bits.
    words -= (words >> 16) * ((1 << 16) - (1 << 14))
    return words if words.max(initial=0) >> 16 else words.astype(np.uint16)
