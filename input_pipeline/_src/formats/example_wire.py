"""Takes one column of many `tf.train.Example`s at once, straight from their wire format.

It knows only how examples are usually written, which is as these nested fields:

    Example 1: Features 1: Entry (1: key, 2: Feature (1: BytesList or 3: Int64List) 1: payload)

Each step works on one message of every record. It gives no bytes for a message that is written in
any other way. That record ends up irregular, and is left to protobuf's own parser.
"""

import numpy as np

from ..base import Blobs, Ragged
from .typed_columns import TypedColumn

# The tags of fields that have a length are `number << 3 | 2`.
_FIELD_1 = 0x0A
_FIELD_2 = 0x12
_FIELD_3 = 0x1A
_MOST_FEATURES = 64
_PASS_BYTES = 128 << 10  # of varints at a time, so that temporaries stay in the processor's cache
_TOO_WIDE = 2**32 - 1  # stands for a number of more than 28 bits


def column(examples: Blobs, name: str, ids: bool) -> TypedColumn:
    """Returns each example's packed ids, or else its one text."""
    if not len(examples.values):
        return TypedColumn.all_irregular(len(examples))
    features = _only_field(examples, _FIELD_1)
    feature = _only_field(_after_key(features, name.encode(), ids), _FIELD_2)
    value_list = _only_field(feature, _FIELD_3 if ids else _FIELD_1)
    payloads = _only_field(value_list, _FIELD_1)
    if ids:
        return _ids_of(payloads)
    return TypedColumn.of_texts(payloads)


def _emptied_unless(is_usual: np.ndarray, messages: Blobs) -> Blobs:
    stops = np.where(is_usual, messages.stops, messages.starts)
    return Blobs(messages.values, messages.starts, stops)


def _first_field(messages: Blobs, tag: int) -> Blobs:
    """Returns the contents of the field that each message starts with, which must have this tag."""
    data = messages.values
    position = messages.starts + 1
    length = np.zeros(len(messages), np.int64)
    bytes_to_read = np.ones(len(messages), np.int64)  # 1 until a length's last byte, and then 0
    for shift in (0, 7, 14, 21):  # A longer length is past the limit for a record.
        byte = data.take(position, mode="clip") * bytes_to_read
        length |= (byte & 127) << shift
        position += bytes_to_read
        bytes_to_read = byte >> 7
        if not bytes_to_read.any():
            break
    contents = Blobs(data, position, position + length)
    has_tag = data.take(messages.starts, mode="clip") == tag
    is_whole = (bytes_to_read == 0) & (contents.stops <= messages.stops)
    return _emptied_unless(has_tag & is_whole, contents)


def _only_field(messages: Blobs, tag: int) -> Blobs:
    """Returns the contents of each message's field, which must be the only one."""
    contents = _first_field(messages, tag)
    return _emptied_unless(contents.stops == messages.stops, contents)


def _after_key(features: Blobs, key: bytes, ids: bool) -> Blobs:
    """Returns what follows the key in each example's entry for it, which must be the only one."""
    data = features.values
    starts = np.zeros(len(features), np.int64)
    stops = np.zeros(len(features), np.int64)
    matches = np.zeros(len(features), np.int64)
    is_read_to_end = np.zeros(len(features), bool)
    owners = np.arange(len(features))  # the examples that have entries left
    rest = features
    for turn in range(_MOST_FEATURES):  # Each turn reads one entry of every example.
        if ids and turn == 1 and b"attention_mask" in data.tobytes():  # The ids may have padding.
            break
        entries = _first_field(rest, _FIELD_1)
        keys = _first_field(entries, _FIELD_1)
        is_match = _equal(keys, key)
        matched = owners[is_match]
        matches[matched] += 1
        starts[matched] = keys.stops[is_match]
        stops[matched] = entries.stops[is_match]

        is_usual = keys.lengths > 0
        is_read_to_end[owners] = is_usual & (entries.stops == rest.stops)
        has_more = is_usual & (entries.stops < rest.stops)
        owners = owners[has_more]
        if not len(owners):
            break
        rest = Blobs(data, entries.stops[has_more], rest.stops[has_more])
    return _emptied_unless(is_read_to_end & (matches == 1), Blobs(data, starts, stops))


def _equal(items: Blobs, wanted: bytes) -> np.ndarray:
    """Marks the items that are these bytes."""
    heads = items.values.take(items.starts[:, None] + np.arange(len(wanted)), mode="clip")
    starts_alike = (heads == np.frombuffer(wanted, np.uint8)).all(axis=1)
    return starts_alike & (items.lengths == len(wanted))


def _ids_of(payloads: Blobs) -> TypedColumn:
    """Decodes packed varints. A record with a number of more than 28 bits is irregular."""
    ends_a_number = payloads.values.take(payloads.stops - 1, mode="clip") < 128
    is_usual = (payloads.lengths > 0) & ends_a_number
    if not is_usual.any():
        return TypedColumn.all_irregular(len(payloads))
    ids = _varints(payloads.take(is_usual).compact())
    found = TypedColumn.all_regular(ids)
    if ids.values.dtype != np.uint16 and ids.values.max() == _TOO_WIDE:
        found = found.without(ids.any(ids.values == _TOO_WIDE))
    return found.among(is_usual)


def _varints(payloads: Blobs) -> Ragged:
    """Decodes compact payloads. A varint ends with the first byte whose top bit is clear."""
    size = len(payloads.values)
    # A zero goes first, so that every number follows a byte that ends one. Four more go last.
    data = np.concatenate([np.zeros(1, np.uint8), payloads.values, np.zeros(4, np.uint8)])
    # The four bytes from each offset on, as one integer.
    words = np.ndarray(size, "<u4", buffer=data, offset=1, strides=(1,))
    byte_offsets = np.append(payloads.starts, size)
    offsets = np.zeros(len(payloads) + 1, np.int64)
    parts = []
    for first in range(0, size, _PASS_BYTES):
        chunk = words[first : first + _PASS_BYTES].copy()
        number_starts = np.flatnonzero(data[first : first + len(chunk)] < 128)
        offsets += number_starts.searchsorted(byte_offsets - first)
        parts.append(_numbers(chunk.take(number_starts, mode="wrap")))
    return Ragged.cut(np.concatenate(parts), offsets)


def _numbers(words: np.ndarray) -> np.ndarray:
    """Decodes, in place, the varint that each word starts with.

    >>> _numbers(np.frombuffer(b"\\xac\\x02\\x07\\x07", "<u4").copy()).tolist()
    [300]
    """
    end_bits = np.invert(words)
    end_bits &= 0x80808080  # the top bit of each byte that would end a number
    words &= end_bits ^ (end_bits - 1)  # This drops the bytes after the first of those.
    words &= 0x7F7F7F7F
    words -= (words & 0x7F007F00) >> 1  # Now each half holds 14 bits.
    words -= (words >> 16) * ((1 << 16) - (1 << 14))  # This closes the gap between the halves.
    if end_bits.min(initial=1) == 0:
        words[end_bits == 0] = _TOO_WIDE
    if words.max(initial=0) < 2**16:
        return words.astype(np.uint16)
    return words
