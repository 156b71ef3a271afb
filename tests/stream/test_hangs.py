"""What could wait for ever ends with an error that says why."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import grain
import jax
import pytest

import input_pipeline as ip
from input_pipeline._src.base import threads
from tests.frozen import generated
from tests.support.data import id_documents, write, write_shards
from tests.support.hosts import ROOT, outcome, run_hosts, whole
from tests.support.loading import digests, documents_of, iterator, load, take

IDS = id_documents(300)


class KeepNothing(grain.transforms.Filter):
    def filter(self, record):
        return False


def test_a_filter_that_drops_all_of_a_huge_source_is_named():
    files = f"{generated.Counted.protocol}://100x64000"
    with pytest.raises(
        ip.DataError, match="data_stall_timeout_s=1.*the filter KeepNothing drops them"
    ):
        load(
            files,
            token_dtype="uint16",
            max_target_length=2048,
            train_transforms=[KeepNothing()],
            data_stall_timeout_s=1,
        )


def test_a_transform_that_is_stuck_in_one_iterator_holds_up_no_other(tmp_path, small_windows):
    entered, release = threading.Semaphore(0), threading.Event()

    class Stuck(grain.transforms.Map):
        def map(self, record):
            entered.release()
            release.wait()
            return record

    files = write(tmp_path / "a.jsonl", id_documents(3000))
    try:
        with iterator(files, train_transforms=[Stuck()]) as stuck:
            stuck.start_prefetch()
            assert all(entered.acquire(timeout=60) for _ in range(min(threads.CORES, 4)))
            assert len(documents_of(load(files, data_stall_timeout_s=20))) == 3000
    finally:
        release.set()


def python(code, *arguments, **environment):
    command = [sys.executable, "-W", "ignore", "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )


FORK_THEN_EXIT_DURING_A_READ = """
import os, sys, time
import input_pipeline as ip
from tests.support.loading import iterator
from tests.support.hosts import outcome
from tests.support.fake_gcs import FakeGcs
train = iterator(sys.argv[1], data_shuffle="stream")
if not os.fork():
    print(outcome(lambda: iterator(sys.argv[1])), outcome(lambda: next(train)), flush=True)
    os._exit(0)
os.wait()
server = FakeGcs.__new__(FakeGcs)
server.url = os.environ["STORAGE_EMULATOR_HOST"]
server.set_faults({"match": "a.parquet", "delay": 100})
train.start_prefetch()
while not train.metrics.oldest_read():
    time.sleep(0.01)

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(1.5)

slow = SlowExit()
"""


@pytest.mark.processes
def test_a_fork_is_refused_and_a_process_exits_cleanly_during_a_read_of_parquet(bucket):
    write(bucket[0] / "a.parquet", id_documents(9000, longest=60), row_group=3000)
    process = python(FORK_THEN_EXIT_DURING_A_READ, bucket[1])
    assert process.stdout.count("'ConfigError', \"This process is a fork") == 2
    assert process.returncode == 0, process.stderr


@pytest.mark.processes
def test_a_coordinator_that_cannot_be_joined_is_named():
    code = "import sys; from input_pipeline._src.commands import main; "
    code += "sys.exit(main(['benchmark', '--steps=1']))"
    process = python(code, JAX_COORDINATOR_ADDRESS="127.0.0.1:1")
    assert (
        process.returncode == 1
        and "ConfigError: JAX_COORDINATOR_ADDRESS names a coordinator" in process.stderr
    )


@pytest.mark.large
def test_a_resume_that_makes_steady_progress_is_no_stall(bucket, gcs, monkeypatch, small_windows):
    write(bucket[0] / "a.jsonl.gz", id_documents(1500))
    train = iterator(bucket[0], global_batch_size=64)
    take(train, 7)
    iterator(bucket[1])  # imports the client, which may take longer than the timeout below
    resumed = iterator(bucket[1], global_batch_size=64, data_stall_timeout_s=1)
    resumed.set_state(train.get_state())
    monkeypatch.setattr("input_pipeline._src.storage.inflate._REQUEST_BYTES", 1000)
    gcs.set_faults({"match": "a.jsonl", "delay": 0.1, "times": 25})
    assert digests(take(resumed)) == digests(take(train))


def _alone(files):
    me, results = jax.process_index(), {}
    for name, steps, late in (
        ("at the start", 0, 99),
        ("midway", 3, 99),
        ("at the end", None, 99),
        ("late", 3, 1),
    ):
        train = iterator(files)
        start, batches = train.get_state(), whole(train, steps)

        def go_on(train=train, start=start, batches=batches, late=late):
            for step in range(9):
                if step == me * late:
                    train.set_state(start)
                batches += whole(train, 1)

        results[name] = [*outcome(go_on), digests(batches)]
        train.set_state(start)
        with jax.transfer_guard("disallow"):
            recovered = list(itertools.islice(train, 2))
        results[name].append(digests(whole(recovered)))
    return results


@pytest.mark.processes
def test_set_state_on_one_host_alone_is_an_error_on_both(tmp_path, small_windows):
    expected = digests(load(files := write(tmp_path / "a.jsonl", IDS)))
    first, second = run_hosts(_alone, 2, files=files)
    assert first == second
    for kind, message, batches, recovered in first.values():
        assert kind == "StateError" and "call set_state and reset at the same step" in message
        assert batches == expected[: len(batches)] and recovered == expected[:2]


def _die(folder, url):
    os.chdir(f"{folder}/{jax.process_index()}")
    results = [outcome(lambda: iterator("data"))]
    train = iterator(
        url, stop_criterion="cycle_forever", expansion_factor_real_data=2, data_stall_timeout_s=60
    )
    whole(train, 2)
    if jax.process_index():
        os.kill(os.getpid(), signal.SIGKILL)
    results += [outcome(lambda: [next(train) for _ in range(99)]), outcome(lambda: next(train))]
    with open(f"{folder}/results", "w") as file:
        print(*results, sep="\n", file=file)
    os._exit(0)


@pytest.mark.processes
def test_readers_with_other_files_at_one_path_and_a_dead_host_are_named(tmp_path, bucket, gcs):
    for host in range(2):
        write_shards(
            tmp_path / str(host) / "data", "bin", [*IDS[:299], (1299 + host, *IDS[299][1:])], 4
        )
    write(bucket[0] / "a.jsonl", IDS)
    gcs.set_faults({"match": "/o/?$", "delay": 2.5, "times": 1})  # The other host polls meanwhile.
    with pytest.raises(AssertionError):  # One was killed.
        run_hosts(_die, 2, folder=str(tmp_path), url=bucket[1])
    files, dead, again = (tmp_path / "results").read_text().splitlines()
    assert "ConfigError" in files and "Hosts 0 and 1 see different files" in files
    assert dead == again and "DataError" in dead and "Another host has died" in dead
