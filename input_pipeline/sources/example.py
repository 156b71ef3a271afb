"""`tf.train.Example` without TensorFlow."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from input_pipeline.sources.reader import Bad

_SEPARATOR = -(2**63) + 12345
_STAND_INS = {"text": "messages", "messages": "text"}  # as in MaxText
_NOT_AN_EXAMPLE = Bad("is not a tf.train.Example")


@functools.cache
def _messages() -> dict[str, Any]:
    """The schema, but with integer lists left as bytes: parsing many in one call is three times as fast."""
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
    parse = _messages()["Example"].FromString
    records: list[Any] = []
    slots: list[tuple[int, dict[str, Any], str]] = []
    for item in items:
        try:
            features = {entry.key: entry.value for entry in parse(item).features.feature}
        except DecodeError:
            features = {}
        if not features:
            records.append(_NOT_AN_EXAMPLE)
            continue
        try:
            chosen = [(c, features[c if c in features else _STAND_INS[c]]) for c in columns or features]
        except KeyError:
            chosen = list(features.items())
        record: dict[str, Any] = {}
        for column, feature in chosen:
            if integers := feature.integers:
                record[column] = integers
                slots.append((len(records), record, column))
            elif texts := feature.texts.value:
                record[column] = texts[0] if len(texts) == 1 else list(texts)
            else:
                record[column] = list(feature.floats.value)
        records.append(record)
    for (place, record, column), values in zip(slots, _integers([r[c] for _, r, c in slots]), strict=True):
        record[column] = values
        if values is None:
            records[place] = _NOT_AN_EXAMPLE
    return records


def _integers(payloads: list[bytes]) -> list[np.ndarray | None]:
    """Serialized lists that stand one after another parse as one list."""
    if not payloads:
        return []
    message = _messages()["Integers"]
    try:
        joined = message(value=[_SEPARATOR]).SerializeToString().join(payloads)
        values = np.asarray(message.FromString(joined).value, np.int64)
    except DecodeError:
        values = None
    if len(payloads) == 1:
        return [values]
    if values is not None and len(ends := np.flatnonzero(values == _SEPARATOR).tolist()) == len(payloads) - 1:
        return [values[start + 1 : stop] for start, stop in zip([-1, *ends], [*ends, len(values)], strict=True)]
    return [_integers([payload])[0] for payload in payloads]
