"""Reads and writes `tf.train.Example` without TensorFlow."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ..base import Blobs
from . import example_wire
from .data_file import DataFile, WantedColumns
from .records import BadRecord, RecordBatch, Row, text_or_bytes
from .typed_columns import Scalars, TypedColumn

_STAND_INS = {"text": "messages", "messages": "text"}  # Either serves for the other, as in MaxText.
_NOT_AN_EXAMPLE = BadRecord("is not a tf.train.Example")
_Proto = descriptor_pb2.FieldDescriptorProto


class _Field(NamedTuple):
    """A field of a protobuf message. The fields of a message are numbered from 1."""

    name: str
    type: Any  # one of protobuf's own, or the name of a message
    is_repeated: bool = False


_SCHEMA = {
    "Bytes": [_Field("value", _Proto.TYPE_BYTES, is_repeated=True)],
    "Floats": [_Field("value", _Proto.TYPE_FLOAT, is_repeated=True)],
    "Integers": [_Field("value", _Proto.TYPE_INT64, is_repeated=True)],
    "Feature": [
        _Field("texts", "Bytes"),
        _Field("floats", "Floats"),
        _Field("integers", "Integers"),
    ],
    "Entry": [_Field("key", _Proto.TYPE_STRING), _Field("value", "Feature")],
    "Features": [_Field("feature", "Entry", is_repeated=True)],
    "Example": [_Field("features", "Features")],
}


@functools.cache
def _example_class() -> Any:
    """Builds the message class from `_SCHEMA`."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, field in enumerate(fields, 1):
            label = _Proto.LABEL_REPEATED if field.is_repeated else _Proto.LABEL_OPTIONAL
            added = message.field.add(name=field.name, number=number, label=label)
            if isinstance(field.type, str):
                added.type = _Proto.TYPE_MESSAGE
                added.type_name = f".{field.type}"
            else:
                added.type = field.type
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def serialize_example(record: Mapping[str, str | Sequence[int]]) -> bytes:
    """Writes a record of texts and lists of ids as an example."""
    example = _example_class()()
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
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Row]:
        # One message serves for all: protobuf trims the heap after every few thousand it frees.
        example = _example_class()()
        names = set(wanted.names or ())
        return [_decode(item, example, names, wanted.extra) for item in batch.stored]

    @classmethod
    def as_numbers(cls, value: Any) -> Any:
        """Takes a list of one for a single number, since an example has only lists."""
        if np.shape(value) == (1,):
            return value[0]
        return value

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> TypedColumn:
        return example_wire.column(Blobs.join(batch.stored), name, ids)

    @classmethod
    def scalars(
        cls, batch: RecordBatch, kinds: Mapping[str, type], wanted: WantedColumns
    ) -> Scalars:
        return super().scalars(batch, kinds, wanted).in_float32(kinds)


def _decode(item: bytes, example: Any, wanted: set[str], extra: tuple[str, ...]) -> Row:
    """Parses one record into the message `example`, and converts the features that are used."""
    try:
        example.ParseFromString(item)
    except DecodeError:
        return _NOT_AN_EXAMPLE
    # Iterating over a protobuf container ends with an exception, which costs more than the slice.
    features = {entry.key: entry.value for entry in example.features.feature[:]}
    if not features:
        return _NOT_AN_EXAMPLE
    if wanted and features.keys() != wanted:
        features = _used_features(features, wanted, extra)
    return {name: _value(feature) for name, feature in features.items()}


def _used_features(
    features: dict[str, Any], wanted: set[str], extra: tuple[str, ...]
) -> dict[str, Any]:
    """Chooses the wanted and the extra features, or all of them if a wanted one is missing."""
    used = {}
    for name in wanted:
        if name in features:
            used[name] = features[name]
        elif _STAND_INS.get(name) in features:
            used[name] = features[_STAND_INS[name]]
        else:
            return features
    return used | {name: features[name] for name in extra if name in features}


def _value(feature: Any) -> object:
    """Converts a feature. An example has one type for text and for bytes."""
    texts = feature.texts.value
    if len(texts) == 1:
        return text_or_bytes(texts[0])
    if texts:
        return list(map(text_or_bytes, texts))
    integers = feature.integers.value
    if integers:
        return np.array(integers, np.int64)
    return list(feature.floats.value)
