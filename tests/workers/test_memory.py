"""A reader's memory is bounded in bytes, and rows stay full where windows would be thin."""

import gzip
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import input_pipeline as ip
from input_pipeline._src.schedule.joining import choose_join_factor
from input_pipeline._src.tasks import pretrain
from input_pipeline._src.windows import WindowSummary
from tests.support.data import id_documents, text_documents, write, write_shards
from tests.support.loading import SMALL, digests, documents_of, take
from tests.support.threads import numpy_iterator, run_threads


def numbered(count, length=60):
    """As `id_documents`, but quick."""
    return [(1000 + i, *[10 + i % 50] * (i * 7919 % length)) for i in range(count)]


@pytest.mark.large
@pytest.mark.parametrize("ending", ["jsonl.zst", "parquet"])
@pytest.mark.slow
def test_a_small_budget_closes_files_and_changes_no_batch(tmp_path, small_windows, ending):
    files = write_shards(tmp_path, ending, id_documents(3000), 5, row_group=600)
    with numpy_iterator(files) as roomy, numpy_iterator(files, data_memory_budget_mb=1) as tight:
        tight.resources.memory.buffer_limit = 0
        assert digests(take(tight)) == digests(take(roomy))
        assert (
            tight.metrics.totals()["closed_bundles"] > 5
            and "closed_bundles" not in roomy.metrics.totals()
        )


def test_the_look_ahead_keeps_within_the_budget(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(40_000_000, np.uint16))
    held = {}
    for budget in (25, None):
        with numpy_iterator(
            tmp_path / "a.npy",
            max_target_length=2048,
            global_batch_size=64,
            data_memory_budget_mb=budget,
        ) as train:
            sizes = []
            for _ in range(60):
                next(train)
                futures = train.loop.reader.futures.values()
                sizes.append(sum(future.result().nbytes for future in futures))
            held[budget] = max(sizes)
    assert held[25] < 27e6 < held[None]


def test_a_budget_that_cannot_hold_the_open_rows_is_refused_at_the_start(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(8_000_000, np.uint16))
    with pytest.raises(
        ip.ConfigError,
        match=r"data_memory_budget_mb=2, .* about \d+ MB.*expansion_factor_real_data",
    ):
        numpy_iterator(tmp_path / "a.npy", max_target_length=2048, data_memory_budget_mb=2)


@pytest.mark.large
def test_blank_lines_are_counted_and_not_held(tmp_path):
    lines = b"".join(b'{"text": [%d]}' % (1000 + i) + b"\n" * 500_000 for i in range(10))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    tracemalloc.start()
    try:
        with numpy_iterator(tmp_path / "a.jsonl.gz") as train:
            assert sorted(documents_of(take(train))) == [(1000 + i,) for i in range(10)]
            assert train.stats()["records_empty"] == 10 * 499_999
        # A Python object for each would take five times that.
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_only_the_start_of_a_huge_document_is_tokenized(tmp_path, sentencepiece_model, monkeypatch):
    files = write(tmp_path / "a.jsonl", ["é ".join(text_documents(3000)), "short"])
    keys = {
        "tokenizer_path": sentencepiece_model,
        "data_worker_processes": 0,
        "long_records": "truncate",
    }
    with numpy_iterator(files, **keys) as whole:
        expected, truncated = digests(take(whole)), whole.stats()["tokens_truncated"]
    sizes, encode = [], pretrain.PretrainTask.encode
    monkeypatch.setattr(pretrain, "_HUGE_BYTES", 20_000)
    monkeypatch.setattr(
        pretrain.PretrainTask,
        "encode",
        lambda task, texts: sizes.extend(map(len, texts)) or encode(task, texts),
    )
    with numpy_iterator(files, **keys) as train:
        assert digests(take(train)) == expected
        assert train.stats()["tokens_truncated"] == pytest.approx(truncated, rel=0.1)
    assert max(sizes) <= 20_000 < truncated


class KeepOneIn:
    def __init__(self, many):
        self.many = many

    def filter(self, record):
        return record["text"][0] % self.many == 0


def fill_and_documents(files, **keys):
    with numpy_iterator(files, global_batch_size=1, **keys) as train:
        documents = documents_of(take(train))
        return 1 - train.stats()["padding_fraction"], sorted(documents)


@pytest.mark.large
@pytest.mark.parametrize(("ending", "many"), [("parquet", 100), ("jsonl.gz", 100), ("arrow", 1000)])
def test_rows_are_full_under_a_filter_that_keeps_little(tmp_path, ending, many):
    documents = numbered(90_000, length=61)
    files = write_shards(tmp_path, ending, documents, 3, row_group=5000)
    fill, found = fill_and_documents(
        files,
        max_target_length=6400 // many,
        train_transforms=[KeepOneIn(many)],
        use_truncation=False,
        grain_packing_type="concat_then_split",
    )
    assert fill > 0.97 and sum(map(len, found)) == sum(map(len, documents[::many]))
    assert [ids[0] for ids in found if ids[0] >= 1000] == list(range(1000, 91_000, many))


@pytest.mark.large
def test_rows_are_full_beside_a_large_unused_field(tmp_path):
    documents = numbered(300, length=200)
    files = write_shards(
        tmp_path, "jsonl", [{"text": ids, "html": "x" * 200_000} for ids in documents], 3
    )
    fill, found = fill_and_documents(files, max_target_length=512)
    assert fill > 0.97 and found == documents


@pytest.mark.large
@pytest.mark.slow
def test_very_long_rows_are_full(tmp_path):
    tokens = np.arange(36_000_000, dtype=np.int32)
    column = pa.ListArray.from_arrays(np.arange(0, len(tokens) + 1, 6000, dtype=np.int32), tokens)
    pq.write_table(
        pa.table({"text": column}),
        tmp_path / "a.parquet",
        200,
        use_dictionary=False,
        compression=None,
    )
    with numpy_iterator(
        tmp_path / "a.parquet", global_batch_size=1, max_target_length=10**6
    ) as train:
        counts = np.zeros(len(tokens), np.int8)
        for batch in train:
            counts[batch["inputs"][batch["inputs_segmentation"] > 0]] += 1
        assert (counts == 1).all() and train.stats()["padding_fraction"] < 0.03


@pytest.mark.parametrize(
    ("row_length", "tokens", "scale"),
    [(2048, 9.4, 1), (2048, 8.4, 6), (10**6, 9.4, 6), (10**6, 9.8, 1)],
)
def test_windows_of_ten_rows_are_joined_by_how_full_they_are(row_length, tokens, scale):
    summary = WindowSummary(
        rows=10, documents=99, span=1, checksum=0, last=1, tokens=int(tokens * row_length)
    )
    assert (
        choose_join_factor(lambda count: [summary] * count, 100, 100, row_length, 32, eager=False)
        == scale
    )


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
def test_joined_windows_resume_and_are_the_same_on_other_hosts(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(
        "input_pipeline._src.stream.opening.LayoutSizes", lambda: SMALL(window_rows=24)
    )
    files, states, batches = write_shards(tmp_path, ending, id_documents(2000), 4), [], []
    keys = {"train_transforms": [KeepOneIn(20)], "num_epoch": 2}
    with numpy_iterator(files, **keys) as train:
        for batch in train:
            batches, states = [*batches, batch], [*states, train.get_state()]
        assert sorted(documents_of(batches)) == sorted(id_documents(2000)[::20] * 2)
        assert states[0]["sources"]["train"]["scale"] > 1
        for step in (0, 3, 6):
            train.set_state(states[step])
            assert digests(take(train)) == digests(batches[step + 1 :])
    assert (
        run_threads(lambda host: digests(host.iterator(files, **keys)), 3) == [digests(batches)] * 3
    )
