"""A few large sequential files mix, hold out and end as indexed ones do."""

import collections
import errno
import os
import random

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.formats import unpacked
from input_pipeline._src.sources import access, layout
from input_pipeline._src.storage import read_ahead
from tests.support.data import EOD, id_documents, text_documents, write, write_shards
from tests.support.loading import digests, documents_of, iterator, iterators, load, take
from tests.support.threads import numpy_iterator, run_threads

TOPICS = 10
RNG = random.Random(0)
SORTED = [
    (10 + number // 300, 1000 + number, *RNG.choices(range(100, 999), k=5), EOD)
    for number in range(300 * TOPICS)
]
SEQUENTIAL = ["jsonl.gz", "jsonl.zst", "array.json", "parquet", "arrow", "tfrecord.gz"]
pytestmark = pytest.mark.usefixtures("small_windows")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Makes every source count as large, and returns a function that lists the copies."""
    monkeypatch.setattr(access, "_BUFFERED_BYTES", 0)
    monkeypatch.setattr(unpacked, "_PART_BYTES", 2000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    return lambda: list(tmp_path.glob("scratch/*/*.records"))


def write_sorted(folder, ending):
    return write(folder / f"a.{ending}", SORTED, row_group=len(SORTED))


def run(files, count=None, **keys):
    with numpy_iterator(files, global_batch_size=32, **keys) as train:
        return take(train, count)


def distance_from_uniform(documents):
    counts = np.bincount([each[0] - 10 for each in documents], minlength=TOPICS)
    return np.abs(counts / counts.sum() - 1 / TOPICS).sum() / 2


@pytest.mark.parametrize("ending", SEQUENTIAL)
def test_one_sorted_file_gives_every_document_once_in_mixed_batches(tmp_path, ending):
    path = write_sorted(tmp_path, ending)
    mixed = run(path)
    assert sorted(documents_of(mixed)) == SORTED
    assert distance_from_uniform(documents_of(mixed[:4])) < 0.25
    assert distance_from_uniform(documents_of(run(path, 4, data_shuffle="stream"))) > 0.6


@pytest.mark.parametrize("ending", ["csv", "txt.gz"])
def test_texts_that_are_unpacked_are_those_that_are_streamed(
    tmp_path, sentencepiece_model, scratch, ending
):
    path = write(tmp_path / f"a.{ending}", text_documents(300))
    keys = {"tokenizer_path": sentencepiece_model, "max_target_length": 128}
    streamed = documents_of(run(path, data_shuffle="stream", **keys))
    assert not scratch()
    assert sorted(documents_of(run(path, **keys))) == sorted(streamed)
    assert len(scratch()) == 1


@pytest.mark.parametrize("ending", ["jsonl.gz", "parquet"])
def test_a_fraction_and_a_hold_out_have_all_parts_of_the_file(tmp_path, scratch, ending):
    path = write_sorted(tmp_path, ending)
    half = documents_of(run("", mixture={"a": {"path": path, "repetitions": 0.5}}))
    assert abs(len(half) - 1500) < 75 and distance_from_uniform(half) < 0.1

    train, evaluation = iterators(path, holdout=0.1, eval_interval=1, global_batch_size=64)
    held_out = documents_of(take(evaluation))
    assert sorted(documents_of(take(train)) + held_out) == SORTED
    assert len(held_out) == 300 and len({each[0] for each in held_out}) >= 8
    assert len(scratch()) == 1


@pytest.mark.parametrize("ending", ["jsonl.gz", "parquet"])
def test_a_slice_has_the_same_records_unpacked_or_not(tmp_path, ending):
    source = {"path": write_sorted(tmp_path, ending), "split": "train[20%:70%]"}
    unpacked_slice = documents_of(run("", mixture={"a": source}))
    streamed = documents_of(run("", mixture={"a": source | {"data_shuffle": "stream"}}))
    assert sorted(unpacked_slice) == sorted(streamed) and 1300 < len(streamed) < 1700
    assert unpacked_slice != streamed


def test_many_files_and_unshuffled_data_are_not_unpacked(tmp_path, scratch):
    run(write_shards(tmp_path / "many", "jsonl.gz", SORTED, 8), 1)
    run(write(tmp_path / "groups.parquet", SORTED, row_group=375), 1)
    run(write_sorted(tmp_path, "jsonl.gz"), 1, enable_data_shuffling=False)
    assert not scratch()


def test_a_bad_record_in_a_copy_is_named_by_its_line(tmp_path):
    path = write(tmp_path / "a.jsonl.gz", [*SORTED[:500], {"text": {}}, *SORTED[500:]])
    with pytest.raises(ip.DataError, match=r"a\.jsonl\.gz, line 501"):
        run(path)


@pytest.mark.parametrize("harm", ["none", "removed", "damaged", "cut"])
def test_a_resume_uses_the_copy_or_makes_it_again(bucket, gcs, scratch, monkeypatch, harm):
    monkeypatch.setattr(read_ahead, "_PAGE_BYTES", 5000)
    folder, url = bucket
    size = os.path.getsize(write_sorted(folder, "jsonl.gz"))
    with numpy_iterator(url, global_batch_size=32) as first:
        take(first, 5)
        state = first.get_state()
        expected = digests(take(first))
    [copy] = scratch()
    content = copy.read_bytes()
    if harm == "removed":
        copy.unlink()
    elif harm == "damaged":
        copy.write_bytes(bytes(len(content) // 2) + content[len(content) // 2 :])
    elif harm == "cut":
        copy.write_bytes(content[:-100])
    gcs.take_log()
    with numpy_iterator(url, global_batch_size=32) as second:
        second.set_state(state)
        assert digests(take(second)) == expected
    has_read_again = sum(entry["bytes"] for entry in gcs.take_log()) >= size
    assert has_read_again == (harm != "none")


def test_a_file_that_is_written_again_with_its_size_and_time_gets_a_new_copy(tmp_path):
    path = write(tmp_path / "a.array.json", SORTED)
    before = os.stat(path)
    run(path, 1)
    changed = [(*each[:2], 999, *each[3:]) for each in SORTED]
    write(tmp_path / "a.array.json", changed)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.path.getsize(path) == before.st_size
    assert sorted(documents_of(run(path))) == changed


def test_hosts_with_scratch_folders_of_their_own_give_the_same_batches(bucket, tmp_path):
    write_sorted(bucket[0], "parquet")

    def on_host(host):
        scratch_dir = str(tmp_path / f"host-{host.index}")
        with host.iterator(bucket[1], global_batch_size=32, data_scratch_dir=scratch_dir) as train:
            return digests(take(train))

    assert run_threads(on_host, 3) == [digests(run(str(bucket[0])))] * 3
    assert len(list(tmp_path.glob("host-*/*/*.records"))) == 3


@pytest.mark.parametrize(("saved", "now"), [("stream", "block"), ("block", "stream")])
@pytest.mark.parametrize("name", ["a", "renamed"])
def test_a_state_keeps_its_order_and_its_hold_out(tmp_path, saved, now, name):
    source = {"path": write_sorted(tmp_path, "jsonl.gz"), "holdout": 0.1}
    keys = {"eval_interval": 1, "global_batch_size": 64}
    train, evaluation = iterators(mixture={"a": source}, data_shuffle=saved, **keys)
    take(train, 3)
    resumed, its_evaluation = iterators(mixture={name: source}, data_shuffle=now, **keys)
    resumed.set_state(train.get_state())
    held_out = collections.Counter(documents_of(take(evaluation)))
    assert collections.Counter(documents_of(take(its_evaluation))) == held_out
    assert digests(take(resumed)) == digests(take(train))


def test_too_much_to_unpack_is_refused_with_both_ways_on(tmp_path, monkeypatch):
    path = write_sorted(tmp_path, "jsonl.gz")
    monkeypatch.setattr(access, "MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(ip.ConfigError, match="too few places.*prepare.*data_shuffle=stream"):
        iterator(path)
    assert sorted(documents_of(run(path, data_shuffle="stream"))) == SORTED


def test_a_full_disk_is_told_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacked, "_CHECK_ROOM_EVERY_BYTES", 10_000)
    monkeypatch.setattr("input_pipeline._src.storage.scratch._LEAST_FREE_BYTES", 1 << 60)
    with pytest.raises(ip.DataError, match=f"{os.strerror(errno.ENOSPC)}.*data_scratch_dir"):
        iterator(write_sorted(tmp_path, "jsonl.gz"))
    assert [path.suffix for path in tmp_path.glob("scratch/*/*")] == [".lock"]


def test_a_scratch_folder_that_others_may_write_to_is_refused(tmp_path):
    folder = tmp_path / "scratch" / f"input_pipeline-{os.getuid()}"
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    with pytest.raises(ip.ConfigError, match="Other users may write"):
        iterator(write_sorted(tmp_path, "jsonl.gz"))


def test_a_large_mixture_reads_few_footers_and_resumes_as_a_small_one(bucket, gcs, monkeypatch):
    folder, url = bucket
    mixture = {}
    for index, name in enumerate("abc"):
        write_shards(folder / name, "parquet", id_documents(400, 400 * index), 20)
        mixture[name] = {"path": f"{url}/{name}"}
    keys = {"mixture": mixture, "stop_criterion": "all_datasets_exhausted"}
    with monkeypatch.context() as patch:
        patch.setattr(access, "_MOST_FOOTERS", 50)
        first = iterator(**keys)
        assert sum(entry["kind"] == "media" for entry in gcs.take_log()) < 15  # of 60 files
    start = take(first, 3)
    second = iterator(**keys)
    second.set_state(first.get_state())
    rest = take(second)
    assert digests(rest) == digests(take(first))
    assert len(set(documents_of(start + rest))) == 1200


def test_one_source_may_have_a_global_shuffle_and_a_state_knows(tmp_path):
    path = write(tmp_path / "a.array_record", SORTED[:300])
    train = iterator(mixture={"train": {"path": path, "data_shuffle": "global"}})
    state = train.get_state()
    assert digests(take(train)) == digests(
        load(mixture={"train": {"path": path}}, data_shuffle="global")
    )
    with pytest.raises(ip.StateError, match="data_shuffle=global"):
        iterator(mixture={"train": {"path": path}}).set_state(state)


@pytest.mark.parametrize(
    "ending", ["jsonl", pytest.param("array_record", marks=pytest.mark.slow), "parquet"]
)
def test_the_small_first_windows_of_a_large_mixture_lose_nothing(
    tmp_path, monkeypatch, small_windows, ending
):
    documents = id_documents(600)
    files = write_shards(tmp_path / "a", ending, documents, 30)
    usual = load(files, num_epoch=2)
    monkeypatch.setattr(layout, "_MANY_SOURCES", 0)
    with iterator(files, num_epoch=2) as train:
        first = take(train, 2)
        state = train.get_state()
        rest = take(train)
    assert digests(first + rest) != digests(usual)
    assert sorted(documents_of(first + rest)) == sorted(documents * 2)

    monkeypatch.setattr(layout, "_MANY_SOURCES", 100)  # as if most sources had been removed
    with iterator(files, num_epoch=2) as train:
        train.set_state(state)
        assert digests(take(train)) == digests(rest)


def test_a_file_with_no_version_is_unpacked_anew_over_its_last_copy(bucket, gcs, scratch):
    url = f"{gcs.url}/web/{bucket[0].name}/a.jsonl.gz"
    for documents in (SORTED, [(*each[:-1], 7, EOD) for each in SORTED], SORTED):
        write(bucket[0] / "a.jsonl.gz", documents)
        assert sorted(documents_of(run(url))) == sorted(documents)
    assert len(scratch()) == 2  # one for each size


def test_small_files_beside_a_large_one_do_not_make_its_hold_out_unfair(tmp_path):
    write(tmp_path / "data" / "a.jsonl.gz", SORTED[:-9])
    for number, document in enumerate(SORTED[-9:]):
        write(tmp_path / "data" / f"b{number}.jsonl.gz", [document])
    _, evaluation = iterators(tmp_path / "data", holdout=0.2, eval_interval=1)
    assert distance_from_uniform(documents_of(take(evaluation))) < 0.2
