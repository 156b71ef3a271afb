"""Typed columns, held to the rows that the same records decode to."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from input_pipeline._src.base import Blobs
from input_pipeline._src.config import Condition
from input_pipeline._src.formats import FORMATS, STORED, RecordBatch, WantedColumns, passes
from input_pipeline._src.formats.tables import columns_of
from tests.support.loading import documents_of
from tests.support.threads import numpy_iterator

WANTED = WantedColumns(names=("text",), bare="text")
ODD_LINES = [
    b"",
    b" \t ",
    b"{",
    b'{"text": }',
    b'{"text": 7}',
    b'{"text": null}',
    b'{"text": ""}',
    b'{"text": "\xff"}',
    b'{"other": "a"}',
    b'{"text": "a"} {"text": "b"}',
    b'\xef\xbb\xbf{"text": "marked"}',
    b' {"text": "spaced"} ',
    b'{"text": "a"}\r\r',
]


def batch_of(lines):
    return RecordBatch.of_file(0, range(len(lines)), {STORED: Blobs.join(lines)})


def table_batch(*tables):
    """Makes one batch, as from a file for each dict of Arrow arrays."""
    batches = [pa.record_batch(table) for table in tables]
    return RecordBatch.concatenate(
        [
            RecordBatch.of_file(file, range(len(batch)), columns_of([batch]))
            for file, batch in enumerate(batches)
        ]
    )


def kept(batch, format, condition):
    return passes(((condition,),), batch, FORMATS[format], WANTED, False).kept.tolist()


@pytest.mark.parametrize("format", ["jsonl", "text"])
def test_a_regular_record_has_the_text_of_its_row(format):
    rng = random.Random(0)
    for _ in range(100):
        lines = [json.dumps({"text": f"é{number}"}).encode() for number in range(rng.randrange(40))]
        lines += rng.choices(ODD_LINES, k=rng.randint(1, 3))
        rng.shuffle(lines)
        batch = batch_of(lines)
        column = FORMATS[format].column(batch, "text", ids=False)
        rows = FORMATS[format].decode(batch, WANTED)
        regular = np.flatnonzero(~column.is_irregular)
        assert list(column.values) == [rows[index]["text"] for index in regular]
        assert all(column.values)


@pytest.mark.parametrize("odd", ODD_LINES)
def test_one_odd_line_leaves_most_of_its_window_in_the_column(odd):
    lines = [b'{"text": "a"}'] * 319
    lines.insert(100, odd)
    is_irregular = FORMATS["jsonl"].column(batch_of(lines), "text", ids=False).is_irregular
    assert is_irregular[100] and is_irregular.sum() <= 20


def test_a_null_in_a_table_is_the_only_irregular_text():
    batch = table_batch({"text": ["a", "b"]}, {"text": ["c", None, ""]})
    column = FORMATS["parquet"].column(batch, "text", ids=False)
    assert list(column.values) == ["a", "b", "c"]
    assert column.is_irregular.tolist() == [False, False, False, True, True]


def test_an_irregular_record_that_is_sound_keeps_its_place(tmp_path):
    lines = [json.dumps({"text": [number, number]}) for number in range(1, 41)]
    lines[5] = f" {lines[5]} "
    lines[20] = '{"text": [21, }'
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(lines))
    keys = {"enable_data_shuffling": False, "packing": False, "max_bad_records": 1}
    with numpy_iterator(path, **keys) as train:
        firsts = [document[0] for document in documents_of(train)]
    assert firsts == [number for number in range(1, 41) if number != 21]


def test_filters_see_the_lines_that_pyarrow_leaves():
    lines = [b'{"score": 1}', b' {"score": 5}', b"{", b'{"score": 5}', b' {"score": 1}']
    # The line that cannot be read passes, so that it is reported.
    expected = [False, True, True, True, False]
    assert kept(batch_of(lines), "jsonl", Condition("score", ">", 2)) == expected


@pytest.mark.parametrize(("stored", "expected"), [(pa.float32(), True), (pa.float64(), False)])
def test_the_stored_type_decides_how_a_fraction_is_compared(stored, expected):
    just_below = pa.array([float(np.float32(0.7))], stored)
    batch = table_batch({"score": just_below}, {"score": pa.nulls(1)}).take(np.array([0, 1]))
    assert kept(batch, "parquet", Condition("score", ">=", 0.7)) == [expected, False]
