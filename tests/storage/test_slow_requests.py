"""No single request matters: one that is slow is sent again, and many go out at once.

A request that must not be waited for stays silent for longer than any test runs.
"""

import builtins
import concurrent.futures
import itertools
import os
import resource
import threading
import time

import pytest

from input_pipeline._src.base import HostMetrics
from input_pipeline._src.storage import hedging, mounts
from tests.support.data import id_documents, write, write_shards
from tests.support.hosts import run_hosts
from tests.support.loading import digests, documents_of, iterator, load, take
from tests.support.threads import numpy_iterator

IDS = id_documents(400)
SILENT = {"delay": 3600}


@pytest.fixture(autouse=True)
def impatient(monkeypatch, patient_reads):
    monkeypatch.setattr(hedging, "_FIRST_DELAY_S", 0.25)
    monkeypatch.setattr(hedging, "_LEAST_DELAY_S", 0.25)


@pytest.mark.parametrize("ending", ["array_record", "jsonl", "jsonl.zst", "parquet", "npy", "bin"])
@pytest.mark.large
def test_silent_listings_footers_and_reads_change_nothing(bucket, gcs, small_windows, ending):
    folder, url = bucket
    write_shards(folder, ending, IDS, 4)
    gcs.set_faults(SILENT | {"match": "/o/?$", "times": 1}, SILENT | {"match": "001", "times": 1})
    with iterator(f"{url}/*", data_stall_timeout_s=10) as train:
        gcs.set_faults(SILENT | {"match": "003", "times": 2})
        assert digests(take(train)) == digests(load(folder))
        assert train.metrics.totals()["hedged_reads"] >= 3


def test_hedges_are_a_few_percent_of_the_reads_when_all_are_slow(monkeypatch):
    monkeypatch.setattr(hedging.Hedger, "_delay", lambda self: 0.001)
    hedger = hedging.Hedger(HostMetrics())
    calls = []

    def read():
        calls.append(None)
        time.sleep(0.02)

    with concurrent.futures.ThreadPoolExecutor(50) as pool:
        list(pool.map(lambda _: hedger.first_answer(read, 0), range(1000)))
    assert 1020 < len(calls) <= 1060


def test_a_burst_of_slow_reads_leaves_a_hedge_for_one_that_stays_slow(monkeypatch):
    monkeypatch.setattr(hedging.Hedger, "_delay", lambda self: 0.001)
    monkeypatch.setattr(hedging, "_HEDGES_PER_READ", 0)
    monkeypatch.setattr(hedging, "_OVERDUE_S", 3600)
    monkeypatch.setattr(hedging, "SILENCE_S", 3600)
    hedger = hedging.Hedger(HostMetrics())
    for _ in range(30):
        hedger.first_answer(lambda: time.sleep(0.02), 0)

    monkeypatch.setattr(hedging, "_OVERDUE_S", 0.1)
    is_over = threading.Event()
    calls = iter([lambda: is_over.wait(30), lambda: "second"])
    assert hedger.first_answer(lambda: next(calls)(), 0) == "second"
    is_over.set()


def test_a_lost_request_is_sent_again_though_no_hedge_is_left(monkeypatch):
    monkeypatch.setattr(hedging, "_MOST_SAVED_HEDGES", 0)
    monkeypatch.setattr(hedging, "SILENCE_S", 0.1)
    is_over = threading.Event()
    numbers = itertools.count()

    def read():
        number = next(numbers)
        if number == 0:
            is_over.wait()
        return number

    assert hedging.Hedger(HostMetrics()).first_answer(read, 0) == 1
    is_over.set()


def test_the_chunks_of_small_row_groups_come_in_one_request(bucket, gcs):
    write(bucket[0] / "a.parquet", IDS, row_group=5)
    with iterator(bucket[1]) as train:
        gcs.take_log()
        assert sorted(documents_of(take(train))) == IDS
    assert len(gcs.take_log()) <= 4  # of 80 row groups


@pytest.mark.parametrize("status", [403, 404])
def test_a_window_that_failed_in_the_look_ahead_is_made_again_at_its_step(
    bucket, gcs, small_windows, status
):
    folder, url = bucket
    write_shards(folder, "jsonl", IDS, 4)
    with numpy_iterator(url) as train:
        gcs.set_faults({"status": status})
        train.start_prefetch()
        ahead = list(train.loop.reader.futures.values())
        concurrent.futures.wait(ahead)
        assert len(ahead) > 4 and all(future.exception() for future in ahead)
        gcs.set_faults()
        assert digests(take(train)) == digests(load(folder))


def test_a_mount_is_read_with_many_opens_at_once(tmp_path, monkeypatch, small_windows):
    path = write(tmp_path / "a.jsonl", IDS)
    expected = digests(load(path))
    open_quickly = builtins.open
    threads = set()

    def open_slowly(file, *arguments, **options):
        if file == path:
            threads.add(threading.current_thread().name)
            time.sleep(0.03)
        return open_quickly(file, *arguments, **options)

    monkeypatch.setattr(builtins, "open", open_slowly)
    with numpy_iterator(path) as train:
        assert digests(take(train)) == expected
        assert train.data.makers[0].files.is_slow
    assert "input_pipeline-hedged" in threads


def test_a_disk_that_is_slow_now_and_then_is_no_mount():
    places = mounts.Mounts()
    for seconds in [0, 0.1, 0, 0, 0.1, 0, 0, 0.1, 0.1, 0]:
        places.note_open("/data/c4/a", seconds)
        places.note_open("/gcs/bucket/c4/a", 0.03)
        assert not places.is_slow("/data/c4/b")
    assert places.is_slow("/gcs/bucket/other/b")


def _with_few_descriptors(url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
    most = 0
    with numpy_iterator(url, data_shuffle="global", data_worker_processes=0) as train:
        documents = []
        for batch in train:
            documents += documents_of([batch])
            most = max(most, len(os.listdir("/dev/fd")))
        return {"documents": sorted(documents), "most": most, "totals": train.metrics.totals()}


@pytest.mark.processes
def test_many_array_record_objects_stay_within_the_limit_of_descriptors(bucket):
    write_shards(bucket[0], "array_record", IDS, 200)
    [found] = run_hosts(_with_few_descriptors, 1, url=bucket[1])
    assert list(map(tuple, found["documents"])) == IDS
    assert found["most"] < 380 and "retries" not in found["totals"]
