"""`tf.train.Example` without TensorFlow."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ..base import Blobs, Ragged
from . import example_wire
from .data_file import DataFile, WantedColumns, text_or_bytes
from .records import BadRecord, Record, RecordBatch

_STAND_INS = {"text": "messages", "messages": "text"}  # as in MaxText
_NOT_AN_EXAMPLE = BadRecord("is not a tf.train.Example")


@functools.cache
def _messages() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    schema: dict[str, list[tuple[str, Any, bool]]] = {
        "Bytes": [("value", kinds.TYPE_BYTES, True)],
        "Floats": [("value", kinds.TYPE_FLOAT, True)],
        "Integers": [("value", kinds.TYPE_INT64, True)],
        "Feature": [
            ("texts", "Bytes", False),
            ("floats", "Floats", False),
            ("integers", "Integers", False),
        ],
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
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schema
    }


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

    holds_only_lists = True

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record | BadRecord]:
        # One message serves for all. Protobuf trims the whole process's heap after every few thousand that it frees.
        example, names = _messages()["Example"](), set(wanted.names or ())
        return [_decode(item, example, names, wanted.extra) for item in batch.stored]

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged | None:
        return example_wire.column(Blobs.join(batch.stored), name, ids)


def _decode(
    item: bytes, example: Any, wanted: set[str], extra: tuple[str, ...]
) -> Record | BadRecord:
    try:
        example.ParseFromString(item)
    except DecodeError:
        return _NOT_AN_EXAMPLE
    # Iterating over a protobuf container ends with an exception, which costs more than the slice.
    features = {entry.key: entry.value for entry in example.features.feature[:]}
    if wanted and features.keys() != wanted:
        with contextlib.suppress(KeyError):
            found = {c: features[c if c in features else _STAND_INS[c]] for c in wanted}
            features = found | {c: features[c] for c in extra if c in features}
    return {column: _value(feature) for column, feature in features.items()} or _NOT_AN_EXAMPLE


def _value(feature: Any) -> object:
    if texts := feature.texts.value:  # An example has one type for text and for bytes.
        return text_or_bytes(texts[0]) if len(texts) == 1 else list(map(text_or_bytes, texts))
    if integers := feature.integers.value:
        return np.array(integers, np.int64)
    return list(feature.floats.value)
