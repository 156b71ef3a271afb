import concurrent.futures
import json
import os
import shutil
import threading

import grain
import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.state import codec
from tests.support import data
from tests.support.data import id_documents, write, write_shards
from tests.support.loading import (
    check_resume_at_every_step,
    digests,
    documents_of,
    iterator,
    load,
    skip,
    take,
    through_json,
)
from tests.support.threads import numpy_iterator

pytestmark = pytest.mark.usefixtures("small_windows")
DOCUMENTS = id_documents(200)


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", DOCUMENTS, 5)


def state_after(steps, files, **keys):
    with iterator(files, **keys) as train:
        take(train, steps)
        return through_json(train.get_state())


@pytest.mark.parametrize(
    "keys",
    [
        {"num_epoch": 3},
        {"max_target_length": 8, "use_truncation": False, "global_batch_size": 20},
        {"grain_packing_type": "concat_then_split", "drop_remainder": True},
        {"enable_data_shuffling": False, "skip_steps": [[2, 3]]},
        {"end_of_data": "stop_first", "num_epoch": 2},
        {
            "enable_rampup_batch_size": True,
            "per_device_batch_size_start": 1,
            "per_device_batch_size_increment": 0.5,
        },
    ],
    ids=str,
)
def test_every_step_resumes_exactly(files, keys):
    assert (
        len(check_resume_at_every_step(lambda: iterator(files, global_rampup_samples=40, **keys)))
        > 5
    )


def test_a_resume_at_the_very_end_of_an_epoch_starts_the_next(files):
    batches = check_resume_at_every_step(
        lambda: iterator(files, packing=False, global_batch_size=40, num_epoch=2)
    )
    assert sorted(documents_of(batches[:5])) == sorted(documents_of(batches[5:])) == DOCUMENTS


def test_grains_own_checker_passes(tmp_path):
    files = write(tmp_path / "a.jsonl", id_documents(100))

    class Dataset(grain.IterDataset):
        def __iter__(self):
            return iterator(files)

    assert isinstance(iter(Dataset()), grain.DatasetIterator)
    # The checker can compare only NumPy's arrays.
    grain.experimental.assert_equal_output_after_checkpoint(Dataset().map(jax.device_get))


def test_more_epochs_leave_the_first_as_it_was_and_shuffle_anew(files):
    one, ten = load(files, packing=False), load(files, packing=False, num_epoch=10)
    assert digests(one) == digests(ten[:25])
    epochs = [documents_of(ten[start : start + 25]) for start in range(0, 250, 25)]
    assert all(sorted(epoch) == DOCUMENTS for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 10
    assert documents_of(load(files, packing=False, data_shuffle_seed=1)) not in epochs


def test_another_batch_size_repeats_and_skips_nothing(files, caplog):
    with iterator(files) as before, iterator(files, global_batch_size=3) as after:
        batches = take(before, 4)
        after.set_state(before.get_state())
        assert sorted(documents_of(batches + take(after))) == DOCUMENTS
    assert "global_batch_size=8 would keep them" in caplog.text


@pytest.mark.large
def test_a_resume_reads_as_little_at_95_percent_as_at_1(tmp_path):
    files, costs = write_shards(tmp_path, "jsonl", id_documents(20000), 100), []
    with numpy_iterator(files, packing=False, global_batch_size=4) as train:
        for steps in (50, 4700):
            skip(train, steps)
            with iterator(files, packing=False, global_batch_size=4) as resumed:
                resumed.set_state(state := train.get_state())
                next(resumed)
                concurrent.futures.wait(resumed._stream.loop.reader.futures.values(), 60)
                costs.append((resumed.metrics.totals()["requests"], len(json.dumps(state))))
    assert costs[1] == pytest.approx(costs[0], rel=0.15)
    assert costs[1][0] < 500 and costs[1][1] < 2000  # An epoch takes 5,000 requests.


def test_a_state_resumes_on_a_copy_in_another_folder_or_bucket(files, bucket):
    shutil.copytree(files, bucket[0] / "deep" / "er")
    for copy in (bucket[0] / "deep" / "er", f"{bucket[1]}/deep/er/*.jsonl"):
        with iterator(copy) as resumed:
            resumed.set_state(state_after(3, files))
            assert digests(take(resumed)) == digests(load(files))[3:]


@pytest.mark.parametrize("change", ["added", "removed", "rewritten"])
def test_changed_files_are_refused(files, tmp_path, change):
    state = state_after(3, files)
    if change == "removed":
        os.remove(tmp_path / "data" / "part-001.jsonl")
    else:
        write(
            tmp_path / "data" / f"part-00{1 if change == 'rewritten' else 9}.jsonl", id_documents(9)
        )
    with pytest.raises(ip.StateError, match=f"was {change}"):
        iterator(files).set_state(state)


def test_a_file_rewritten_at_the_same_size_is_refused(tmp_path, monkeypatch):
    # At the usual sizes the source is one window, which is still open after a row.
    monkeypatch.undo()
    files = write_shards(tmp_path, "array_record", DOCUMENTS[:40], 4)
    within, at_the_end = (state_after(steps, files, global_batch_size=1) for steps in (1, None))
    size = os.path.getsize(tmp_path / "part-001.array_record")
    assert os.path.getsize(write(tmp_path / "part-001.array_record", DOCUMENTS[40:50])) == size
    train = iterator(files, global_batch_size=1)
    train.set_state(within)
    with pytest.raises(ip.StateError, match="rewritten"):
        next(train)
    write(tmp_path / "part-000.array_record", DOCUMENTS[50:60])
    with pytest.raises(ip.StateError, match="rewritten"):
        iterator(files).set_state(at_the_end)


def test_a_foreign_or_damaged_state_is_refused_and_changes_nothing(
    files, tmp_path, sentencepiece_model
):
    good, train = state_after(3, files), iterator(files)
    train.set_state(good)
    edited = through_json(good)
    edited["sources"]["train"]["next_run"] += 1
    for state, message in (
        (None, "not a state of input_pipeline"),
        ({"next_index": 3}, "next_index"),
        (edited, "damaged"),
        ({key: good[key] for key in good if key != "step"}, "damaged"),
        (good | {"version": codec.VERSION + 1}, "Upgrade input_pipeline"),
        (state_after(1, files, data_shuffle_seed=5), "data_shuffle_seed=5"),
        (state_after(1, files, packing=False), "packing=[Ff]alse"),
        (state_after(1, "", dataset_type="synthetic"), "synthetic"),
        (
            state_after(1, "", mixture={"other": write(tmp_path / "b.jsonl", DOCUMENTS)}),
            "has none of them",
        ),
    ):
        with pytest.raises(ip.StateError, match=message):
            train.set_state(state)
    assert digests(take(train)) == digests(load(files))[3:]
    texts = write(tmp_path / "a.txt", data.text_documents(9))
    other = data.train_sentencepiece(tmp_path / "other.model", vocab_size=340)
    with pytest.raises(ip.StateError, match="another tokenizer"):
        iterator(texts, tokenizer_path=other).set_state(
            state_after(0, texts, tokenizer_path=sentencepiece_model)
        )


def test_an_object_that_is_rewritten_at_the_same_size_is_refused_and_a_move_to_disk_is_not(bucket):
    folder, url = bucket
    data.write_shards(folder, "jsonl", [[10 + i % 80] * 9 for i in range(3000)], 5)
    state = state_after(1, url)
    assert state["sources"]["train"]["checksums"]
    on_disk = iterator(str(folder))
    on_disk.set_state(state)
    last = folder / "part-004.jsonl"
    last.write_text(last.read_text()[:-5] + "99]}\n")
    for saved in (state, on_disk.get_state()):
        with pytest.raises(ip.StateError, match="rewritten"):
            iterator(url).set_state(saved)


def test_arguments_for_the_template_may_not_be_added_at_a_resume(tmp_path, hf_tokenizer):
    files = write(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    keys = {
        "use_sft": True,
        "tokenizer_path": hf_tokenizer,
        "train_data_columns": ["prompt", "completion"],
    }
    with pytest.raises(ip.StateError, match="chat_template_kwargs"):
        iterator(files, chat_template_kwargs={"bos_token": ""}, **keys).set_state(
            state_after(0, files, **keys)
        )


def test_the_figures_are_right_after_the_rows_have_grown(tmp_path):
    documents = [[7] * (1 + i * i % 31) for i in range(3000)]
    files = write(tmp_path / "a.jsonl", documents)
    before = take(train := iterator(files), 30)
    (longer := iterator(files, max_target_length=64)).set_state(train.get_state())
    batches = before + take(longer, 15)
    stats = longer.stats()
    tokens = sum(np.count_nonzero(batch["inputs"]) for batch in batches)
    assert stats["padding_fraction"] == pytest.approx(
        1 - tokens / sum(batch["inputs"].size for batch in batches)
    )
    assert stats["sources/train/epochs"] == pytest.approx(
        tokens / sum(map(len, documents)), rel=0.1
    )
    assert stats["sources/train/epochs_is_estimate"] == 1
    take(longer)
    assert [longer.stats()[f"sources/train/epochs{ending}"] for ending in ("", "_is_estimate")] == [
        1,
        0,
    ]


def test_saved_sizes_of_blocks_and_windows_win_over_the_defaults(files, monkeypatch):
    expected, state = digests(load(files)), state_after(3, files)
    monkeypatch.undo()
    assert digests(load(files)) != expected
    train = iterator(files)
    train.set_state(state)
    assert train.get_state() == state
    assert digests(take(train)) == expected[3:]


def test_state_calls_work_from_other_threads_and_a_closed_iterator_refuses(files):
    train, state = iterator(files), state_after(3, files)
    thread = threading.Thread(
        target=lambda: (train.set_state(state), train.start_prefetch(), train.start_prefetch())
    )
    thread.start()
    thread.join()
    assert digests(take(train, 2)) == digests(load(files))[3:5]
    train.close()
    assert train.get_state()["step"] == 5
    with pytest.raises(ValueError, match="closed"):
        next(train)


def test_skipped_steps_leave_the_others_as_they_were(files):
    expected = digests(load(files))
    train = iterator(files, skip_steps=[[0, 0], [3, 5]])
    assert digests(take(train)) == expected[1:3] + expected[6:]
    assert train.stats()["batches_skipped"] == 4
    train = iterator(files, skip_steps=[[3, 5]])
    train.set_state(state_after(2, files))
    assert digests(take(train)) == expected[2:3] + expected[6:]
