"""What is in a batch, through the public iterator on one host."""

import numpy as np
import pytest

import input_pipeline as ip
from tests.support.data import id_documents, write
from tests.support.loading import digests, documents_of, iterator, load, rows_of, take


@pytest.mark.parametrize(("masked", "crossing"), [(True, 0), (False, 2)])
def test_the_six_columns(tmp_path, masked, crossing):
    files = write(tmp_path / "a.array_record", [(5, 0, 7), (0, 9)])
    [batch] = load(files, max_target_length=7, global_batch_size=2, mask_document_boundaries=masked)
    expected = {
        "inputs": [5, 0, 7, 0, 9, 0, 0],
        "inputs_position": [0, 1, 2, 0, 1, 0, 0],
        "inputs_segmentation": [1, 1, 1, 2, 2, 0, 0],
        "targets": [0, 7, 0, 9, 0, 0, 0],
        "targets_position": [0, 1, 2, 0, 1, 0, 0],
        "targets_segmentation": [1, 1, crossing, 2, 0, 0, 0],
    }
    assert {name: column.tolist() for name, column in batch.items()} == {
        k: [v, [0] * 7] for k, v in expected.items()
    }
    assert {column.dtype for column in batch.values()} == {np.dtype("int32")}


@pytest.mark.parametrize("length", [32767, 32768, 70000])
@pytest.mark.large
def test_very_long_rows_count_positions_and_segments(tmp_path, length):
    files = write(tmp_path / "a.jsonl", [[3] * length, *[[4]] * length])
    [batch] = load(
        files, max_target_length=length, global_batch_size=8, enable_data_shuffling=False
    )
    assert batch["inputs_position"][0].tolist() == list(range(length))
    ones = batch["inputs_segmentation"][1:][batch["inputs_segmentation"][1:] > 0]
    assert ones.tolist() == [
        n for row in batch["inputs_segmentation"][1:] for n in range(1, row.max() + 1)
    ]
    assert len(ones) == length


def test_a_long_document_is_cut_into_pieces_or_counted_as_truncated(tmp_path):
    files = write(tmp_path / "a.array_record", [range(100, 125)])
    pieces = documents_of(load(files, max_target_length=8))
    assert sorted(pieces) == [
        tuple(range(start, min(start + 8, 125))) for start in (100, 108, 116, 124)
    ]
    train = iterator(files, max_target_length=8, long_records="truncate")
    assert documents_of(take(train)) == [tuple(range(100, 108))]
    assert train.stats()["tokens_truncated"] == 17


def test_concatenating_leaves_no_gaps(tmp_path):
    documents = [range(100 * size, 101 * size) for size in range(10, 20)]
    rows = rows_of(
        load(
            write(tmp_path / "a.jsonl", map(list, documents)),
            max_target_length=7,
            grain_packing_type="concat_then_split",
        )
    )
    assert sorted(sum(map(len, row)) for row in rows) == [5] + [7] * 20
    assert sorted(id for row in rows for piece in row for id in piece) == [
        id for ids in documents for id in ids
    ]


@pytest.mark.parametrize("packing", ["first_fit", "best_fit", "concat_then_split"])
def test_a_row_has_at_most_max_segments(tmp_path, packing):
    files = write(tmp_path / "a.jsonl", [(i, i) for i in range(20)])
    assert [
        len(row) for row in rows_of(load(files, max_segments_per_seq=4, grain_packing_type=packing))
    ] == [4] * 5


def test_rows_of_web_like_lengths_are_over_99_percent_full(tmp_path):
    lengths = np.random.default_rng(0).lognormal(5.6, 1.14, 4000).astype(int) + 5
    rng = np.random.default_rng(1)
    files = write(
        tmp_path / "a.array_record", [rng.integers(0, 3000, length).tolist() for length in lengths]
    )
    batches = load(files, max_target_length=2048)[:-1]
    assert np.mean([batch["inputs_segmentation"] > 0 for batch in batches]) > 0.99


def test_tuning_keys_never_change_the_batches(tmp_path):
    files = write(tmp_path / "a.array_record", id_documents(34))
    runs = [
        digests(load(files, global_batch_size=16, packing=False, grain_worker_count=n))
        for n in (0, 1, 4)
    ]
    assert runs[0] == runs[1] == runs[2]
    assert len(runs[0]) == 3


@pytest.mark.parametrize("ending", ["array_record", "parquet", "jsonl"])
@pytest.mark.parametrize(
    ("documents", "keys", "message"),
    [
        (
            [(1, 2)],
            {"tokenize_train_data": True},
            "token ids in the column 'text'. Set tokenize_train_data=false",
        ),
        (["a b"], {}, "text in the column 'text'. Set tokenize_train_data=true"),
        (
            ["a b"],
            {"train_data_columns": "txt"},
            r"columns text, but train_data_columns=\['txt'\]. Did you mean 'text'",
        ),
        ([(1, 2**31)], {}, "id 2147483648 in the column 'text'.*int32.*train_data_columns"),
        ([(1, -100)], {}, "id -100"),
    ],
)
def test_a_flag_that_disagrees_with_the_data_is_named(
    tmp_path, sentencepiece_model, ending, documents, keys, message
):
    files = write(tmp_path / f"a.{ending}", documents * 3)
    with pytest.raises(ip.ConfigError, match=message):
        load(files, **{"tokenizer_path": sentencepiece_model, "tokenize_train_data": False} | keys)
