"""The short cut that takes a whole column of examples, held to protobuf's own parser."""

import random

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_datasets.proto import tf_example_pb2

from input_pipeline._src.formats.example import ExampleFile
from input_pipeline._src.formats.records import STORED, RecordBatch
from tests.support.data import example

OTHERS = st.dictionaries(
    st.sampled_from(["url", "tex", "text2"]), st.text(max_size=150), max_size=2
)
IDS = st.lists(
    st.sampled_from([7, 14, 21, 28]).flatmap(lambda bits: st.integers(0, 2**bits - 1)), min_size=1
)


def column(items, ids):
    """Returns each record's value, or None where it is left to protobuf."""
    batch = RecordBatch.of_file(0, range(len(items)), {STORED: items})
    found = ExampleFile.column(batch, "text", ids)
    values = [value.tolist() if ids else value for value in found.values]
    assert len(values) + found.is_irregular.sum() == len(items)
    return [None if is_irregular else values.pop(0) for is_irregular in found.is_irregular]


@given(st.lists(st.tuples(IDS, OTHERS), min_size=1, max_size=5))
def test_ids_of_up_to_28_bits_are_taken_beside_any_other_features(records):
    assert column([example(others | {"text": ids}) for ids, others in records], True) == [
        ids for ids, _ in records
    ]


def test_megabytes_of_ids_are_taken_in_parts():
    records = [list(range(start, start + 150_000)) for start in range(7)]
    assert column([example({"text": ids}) for ids in records], True) == records
    assert column([example({"text": ids}) for ids in (*records, [-1])], True) == [*records, None]


def test_a_second_entry_for_the_column_with_its_key_last_is_left_to_protobuf():
    first, second = example({"text": "a"})[2:], b"\x12\x05\x0a\x03\x0a\x01b" + b"\x0a\x04text"
    item = (
        b"\x0a"
        + bytes([len(first) + 2 + len(second)])
        + first
        + b"\x0a"
        + bytes([len(second)])
        + second
    )
    assert tf_example_pb2.Example.FromString(item).features.feature["text"].bytes_list.value == [
        b"b"
    ]
    assert column([item], False) == [None]


@pytest.mark.parametrize("others", [{}, {"url": "x"}])
def test_texts_are_taken_at_every_size_where_a_length_grows_by_a_byte(others):
    texts = [
        "x" * size for size in (*range(1, 140), *range(2**14 - 40, 2**14 + 4), 2**21 - 9, 2**21)
    ]
    assert column([example(others | {"text": text}) for text in texts], False) == texts


@pytest.mark.parametrize(
    ("record", "ids"),
    [({"text": value}, True) for value in ([2**28], [-1], [], "a")]
    + [({"text": value}, False) for value in ("", b"\xff", [1])]
    + [({"other": "a"}, False), ({}, False)],
)
def test_one_unusual_record_is_left_to_protobuf_and_its_neighbours_are_not(record, ids):
    value = [1, 70000] if ids else "a"
    usual = example({"text": value})
    assert column([usual, example(record), usual], ids) == [value, None, value]
    assert column([example(record)], ids) == [None]


@pytest.mark.parametrize("value", ["a few words", [5, 300, 70000, 1]])
def test_whatever_is_taken_from_a_damaged_example_is_what_protobuf_reads(value):
    rng, ids, taken = random.Random(0), isinstance(value, list), 0
    for _ in range(3000):
        item = bytearray(example({"text": value}))
        at = rng.randrange(len(item))
        item[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        found = column([bytes(item)], ids)
        if found != [None]:
            try:
                feature = tf_example_pb2.Example.FromString(bytes(item)).features.feature["text"]
            except DecodeError:
                pytest.fail(f"{item} is no example")
            assert found == (
                [list(feature.int64_list.value)]
                if ids
                else [v.decode() for v in feature.bytes_list.value]
            )
            taken += found != [value]
    assert taken > 20
