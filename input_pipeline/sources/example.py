"""`tf.train.Example` without TensorFlow."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from input_pipeline.sources.reader import Bad

_PASS_BYTES = 1 << 20  # of varints at a time, which bounds the temporaries
_STAND_INS = {"text": "messages", "messages": "text"}  # as in MaxText
_NOT_AN_EXAMPLE = Bad("is not a tf.train.Example")


@functools.cache
def _messages() -> dict[str, Any]:
    """The schema, but with integer lists left as bytes: `_integers` decodes many at once."""
    kinds = descriptor_pb2.FieldDescriptorProto
    schema: dict[str, list[tuple[str, Any, bool]]] = {
        "Bytes": [("value", kinds.TYPE_BYTES, True)],
        "Floats": [("value", kinds.TYPE_FLOAT, True)],
        "Integers": [("value", kinds.TYPE_INT64, True)],
        "Feature": [("texts", "Bytes", False), ("floats", "Floats", False), ("integers", kinds.TYPE_BYTES, False)],
        "Entry": [("key", kinds.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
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
            feature.integers = _messages()["Integers"](value=value).SerializeToString()
    return example.SerializeToString()


def decode_examples(items: list[Any], columns: tuple[str, ...] | None) -> list[Any]:
    # One message serves for all. Protobuf trims the whole process's heap after every few thousand that it frees.
    example = _messages()["Example"]()
    wanted = set(columns or ())
    records: list[Any] = []
    slots: list[tuple[int, dict[str, Any], str]] = []
    for item in items:
        try:
            example.ParseFromString(item)
            # Iterating over a protobuf container ends with an exception, which costs more than the slice.
            features = {entry.key: entry.value for entry in example.features.feature[:]}
        except DecodeError:
            features = {}
        if not features:
            records.append(_NOT_AN_EXAMPLE)
            continue
        if wanted and features.keys() != wanted:
            with contextlib.suppress(KeyError):
                features = {c: features[c if c in features else _STAND_INS[c]] for c in wanted}
        record: dict[str, Any] = {}
        for column, feature in features.items():
            if integers := feature.integers:
                record[column] = integers
                slots.append((len(records), record, column))
            elif texts := feature.texts.value:
                record[column] = texts[0] if len(texts) == 1 else list(texts)
            else:
                record[column] = list(feature.floats.value)
        records.append(record)
    payloads = [record[column] for _, record, column in slots]
    parts = max(1, sum(map(len, payloads)) // _PASS_BYTES)
    lists = (_integers(payloads[len(slots) * i // parts : len(slots) * (i + 1) // parts]) for i in range(parts))
    for (place, record, column), values in zip(slots, itertools.chain.from_iterable(lists), strict=True):
        record[column] = values
        if values is None:
            records[place] = _NOT_AN_EXAMPLE
    return records


def _integers(payloads: list[bytes]) -> list[np.ndarray | None]:
    """Decodes the varints of all the lists in a few passes that do not hold the GIL.

    It knows the usual form: the tag 10, a length, and values below 2**28. Protobuf's parser takes the rest.
    """
    if not payloads:
        return []
    sizes = np.fromiter(map(len, payloads), np.int64)
    data = np.frombuffer(b"".join([*payloads, bytes(4)]), np.uint8)
    begins = np.empty(len(data) - 3, bool)  # of a varint; the last is the end of the data
    begins[0] = True
    np.less(data[:-4], 128, out=begins[1:])
    starts = np.flatnonzero(begins)
    words = np.ndarray(len(data) - 3, "<u4", data, strides=(1,)).take(starts, mode="wrap")
    stops = ~words & np.uint32(0x80808080)
    edges = np.concatenate([[0], np.cumsum(sizes)])
    if stops.all() and begins[edges].all() and np.diff(firsts := np.searchsorted(starts, edges)).min() >= 2:
        stops ^= stops - np.uint32(1)
        words &= stops
        words = (words & np.uint32(0x007F007F)) | ((words & np.uint32(0x7F007F00)) >> np.uint32(1))
        values = ((words & np.uint32(0x3FFF)) | ((words >> np.uint32(16)) << np.uint32(14))).view(np.int32)
        heads = firsts[:-1]
        if (values[heads] == 10).all() and (values[heads + 1] == edges[1:] - starts[heads + 2]).all():
            return [values[start + 2 : stop] for start, stop in itertools.pairwise(firsts.tolist())]
    return [_parse_integers(payload) for payload in payloads]


def _parse_integers(payload: bytes) -> np.ndarray | None:
    try:
        return np.asarray(_messages()["Integers"].FromString(payload).value, np.int64)
    except DecodeError:
        return None
