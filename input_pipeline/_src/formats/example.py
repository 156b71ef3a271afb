"""`tf.train.Example` without TensorFlow, and a short cut through its wire format that takes a whole column at once."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ..base import Ragged, offsets_of
from .data_file import MAX_RECORD_BYTES, DataFile, ReadOptions, text_or_bytes
from .records import BadRecord, Record, RecordBatch

_MOST_BYTES = 4  # of a varint; protobuf's own parser takes longer ones
_PASS_BYTES = 1 << 20  # of varints at a time, which bounds the temporaries
_STAND_INS = {"text": "messages", "messages": "text"}  # as in MaxText
_NOT_AN_EXAMPLE = BadRecord("is not a tf.train.Example")


@functools.cache
def _messages() -> dict[str, Any]:
    """The schema, and `Shallow`, which leaves each feature's entry as bytes."""
    kinds = descriptor_pb2.FieldDescriptorProto
    schema: dict[str, list[tuple[str, Any, bool]]] = {
        "Bytes": [("value", kinds.TYPE_BYTES, True)],
        "Floats": [("value", kinds.TYPE_FLOAT, True)],
        "Integers": [("value", kinds.TYPE_INT64, True)],
        "Feature": [("texts", "Bytes", False), ("floats", "Floats", False), ("integers", "Integers", False)],
        "Entry": [("key", kinds.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
        "Entries": [("feature", kinds.TYPE_BYTES, True)],
        "Shallow": [("features", "Entries", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind, repeated) in enumerate(fields, 1):
            field = message.field.add(name=field_name, number=number)
            field.label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            field.type = kinds.TYPE_MESSAGE if isinstance(kind, str) else kind
            if isinstance(kind, str):
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schema}


def serialize_example(record: Mapping[str, str | Sequence[int]]) -> bytes:
    example = _messages()["Example"]()
    for key, value in record.items():
        feature = example.features.feature.add(key=key).value
        if isinstance(value, str):
            feature.texts.value.append(value.encode())
        else:
            feature.integers.SetInParent()
            feature.integers.value.extend(value)
    return example.SerializeToString()


class ExampleFile(DataFile):
    """A format whose records are serialized examples."""

    @classmethod
    def decode(cls, batch: RecordBatch, options: ReadOptions) -> list[Record | BadRecord]:
        # One message serves for all. Protobuf trims the whole process's heap after every few thousand that it frees.
        example, wanted = _messages()["Example"](), set(options.columns or ())
        return [_decode(item, example, wanted, options.masks) for item in batch.stored]

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged | list[str] | None:
        try:
            payloads = _payloads(batch.stored, name.encode(), ids)
            if not payloads or max(map(len, payloads)) > MAX_RECORD_BYTES:
                return None
            return _varints(payloads) if ids else [payload.decode() for payload in payloads]
        except (DecodeError, UnicodeDecodeError):
            return None


def _decode(item: bytes, example: Any, wanted: set[str], masks: tuple[str, ...]) -> Record | BadRecord:
    try:
        example.ParseFromString(item)
    except DecodeError:
        return _NOT_AN_EXAMPLE
    # Iterating over a protobuf container ends with an exception, which costs more than the slice.
    features = {entry.key: entry.value for entry in example.features.feature[:]}
    if wanted and features.keys() != wanted:
        with contextlib.suppress(KeyError):
            found = {c: features[c if c in features else _STAND_INS[c]] for c in wanted}
            features = found | {c: features[c] for c in masks if c in features}
    return {column: _value(feature) for column, feature in features.items()} or _NOT_AN_EXAMPLE


def _value(feature: Any) -> object:
    if texts := feature.texts.value:  # An example has one type for text and for bytes.
        return text_or_bytes(texts[0]) if len(texts) == 1 else list(map(text_or_bytes, texts))
    if integers := feature.integers.value:
        return np.array(integers, np.int64)
    return list(feature.floats.value)


def _payloads(items: list[bytes], key: bytes, ids: bool) -> list[bytes] | None:
    """Each item's one text or its packed ids, if all have some and are written in the shortest way, as is usual."""
    shallow, key_field = _messages()["Shallow"](), _field_head(1, len(key)) + key
    payloads = []
    for item in items:
        header = _header(len(item), key_field, ids, True)
        if header is None or not item.startswith(header):  # It may have other features too.
            shallow.ParseFromString(item)
            entries = [e for e in shallow.features.feature[:] if e.startswith(key_field) or e[:1] != key_field[:1]]
            if len(entries) != 1 or (ids and b"attention_mask" in item):
                return None
            item = entries[0]
            header = _header(len(item), key_field, ids, False)
            if header is None or not item.startswith(header):
                return None
        payloads.append(item[len(header) :])
    return payloads


@functools.lru_cache(maxsize=1 << 15)
def _header(size: int, key_field: bytes, ids: bool, whole: bool) -> bytes | None:
    """What comes before the payload follows from the size: of an entry, or of a `whole` example with one entry."""
    outer = _nested_heads((1, 1) if whole else (), size)  # Example.features, Features.feature
    if outer is None:
        return None
    inner = _nested_heads(
        (2, 3 if ids else 1, 1), size - len(outer + key_field)
    )  # Entry.value, its list, the list's value
    return inner and outer + key_field + inner


def _field_head(field: int, length: int) -> bytes:
    """The tag and the length that start a field of bytes."""
    digits = [length >> shift & 127 | 128 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([field << 3 | 2, *digits[:-1], digits[-1] & 127])


def _nested_heads(fields: Sequence[int], size: int) -> bytes | None:
    """The heads of fields that each fill the one before, in `size` bytes. None if they cannot with some to spare."""
    heads = b""
    for field in fields:
        left = size - len(heads)
        fitting = [found for width in range(2, min(left, 7)) if len(found := _field_head(field, left - width)) == width]
        if not fitting:
            return None
        heads += fitting[0]
    return heads


def _varints(payloads: list[bytes]) -> Ragged | None:
    """The numbers in each payload, from a few passes that do not hold the GIL. None if any is long or cut short."""
    count = min(len(payloads), sum(map(len, payloads)) // _PASS_BYTES)
    if count < 2:
        return _varints_of_part(payloads)
    parts = [
        _varints_of_part(payloads[len(payloads) * i // count : len(payloads) * (i + 1) // count]) for i in range(count)
    ]
    return Ragged.of([ids for part in parts if part for ids in part]) if all(parts) else None


def _varints_of_part(payloads: list[bytes]) -> Ragged | None:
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
