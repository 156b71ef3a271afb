"""Worker processes change no batch, and nothing that happens to one is silent."""

import colorsys
import concurrent.futures
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import grain
import psutil
import pytest

import input_pipeline as ip
from input_pipeline._src.base import threads
from input_pipeline._src.windows import WindowMaker
from input_pipeline._src.workers import LoadLateFields
from tests.support.data import id_documents, text_documents, write, write_shards
from tests.support.hosts import ROOT
from tests.support.loading import digests, take
from tests.support.threads import numpy_iterator
from tests.tasks.test_fine_tuning import chat

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("small_windows")]
IDS = id_documents(600)


def run(files, processes, until=lambda train: True, **keys):
    """The digests of some epochs: at least two, and as many as it takes for `until` to hold."""
    with numpy_iterator(
        files, data_worker_processes=processes, stop_criterion="cycle_forever", **keys
    ) as train:
        found, deadline = digests(take(train, 200)), time.monotonic() + 120
        while not until(train):
            assert time.monotonic() < deadline
            found += digests(take(train, 20))
        return found + digests(take(train, 200))


def check_same(found, files, **keys):
    with numpy_iterator(
        files, data_worker_processes=0, stop_criterion="cycle_forever", **keys
    ) as train:
        assert digests(take(train, len(found))) == found
        assert train.resources.workers.pids() == []


def jobs_in_workers(train):
    return train.metrics.totals().get("worker_jobs", 0)


def local_transform(function):
    """A class that cannot be imported, as in a script or a notebook."""
    return type("Local", (), {"map": lambda self, record: function(record) or record})()


def test_workers_give_the_batches_of_threads_for_every_kind_of_source(tmp_path, hf_tokenizer):
    texts = text_documents(400)
    mixture = {
        ending: {"path": write_shards(tmp_path / ending, ending, texts, 2)}
        for ending in ("array_record", "jsonl.gz", "parquet", "csv")
    }
    mixture["ids"] = {"path": write(tmp_path / "ids.tfrecord", IDS), "tokenize": False}
    mixture["csv"]["transforms"] = [
        local_transform(lambda record: {"text": record["text"].upper()})
    ]
    keys = {"mixture": mixture, "tokenizer_path": hf_tokenizer, "vocab_size": 2000}
    check_same(run("", 2, lambda train: jobs_in_workers(train) > 100, **keys), "", **keys)

    chats = write(
        tmp_path / "chats.jsonl", [{"messages": chat(text, text[::-1])} for text in texts]
    )
    keys = {
        "tokenizer_path": hf_tokenizer,
        "train_data_columns": "messages",
        "max_target_length": 256,
    }
    keys |= {"use_sft": True, "sft_train_on_completion_only": True, "global_batch_size": 1}
    check_same(run(chats, 1, lambda train: jobs_in_workers(train) > 20, **keys), chats, **keys)


def test_every_format_is_read_in_the_workers(tmp_path):
    endings = ["bin", "npy", "jsonl", "jsonl.zst", "parquet", "arrow", "array_record", "tfrecord"]
    mixture = {each: {"path": write(tmp_path / each / f"a.{each}", IDS)} for each in endings}
    mixture["dataset"] = {"path": grain.MapDataset.source([{"text": ids} for ids in IDS])}
    found = run("", 2, lambda train: jobs_in_workers(train) > 200, mixture=mixture)
    check_same(found, "", mixture=mixture)


def test_the_trainers_process_reads_nothing_once_the_workers_are_ready(tmp_path, monkeypatch):
    files = write(tmp_path / "a.bin", IDS)
    with numpy_iterator(files, data_worker_processes=1, stop_criterion="cycle_forever") as train:
        wait_until(train, lambda: jobs_in_workers(train) > 100)
        monkeypatch.setattr(WindowMaker, "encode", lambda *arguments: 1 / 0)
        bytes_before = train.metrics.totals()["bytes"]
        assert len(take(train, 500)) == 500
        assert train.metrics.totals()["bytes"] > bytes_before


def test_jobs_go_in_order_but_for_those_that_a_step_waits_for(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "CORES", 1)
    monkeypatch.setattr("input_pipeline._src.workers.pool.WAITING_THREADS", 0)
    may_go = threading.Event()
    started = []

    def load(maker, row):
        started.append(row)
        may_go.wait()

    monkeypatch.setattr("input_pipeline._src.workers.jobs.load_late_fields", load)
    with numpy_iterator(write(tmp_path / "a.jsonl", IDS), data_worker_processes=0) as train:
        pool = train.resources.workers
        futures = [pool.submit(train.data.makers[0], LoadLateFields(row)) for row in range(8)]
        pool.hurry([futures[6], futures[4]])
        futures[2].cancel()
        may_go.set()
        concurrent.futures.wait(futures, 60)
    assert started == [0, 6, 4, 1, 3, 5, 7]


def wait_until(train, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        take(train, 20)


def test_idle_workers_that_are_all_killed_are_replaced(tmp_path):
    files = write(tmp_path / "a.jsonl", IDS)
    killed = []

    def kill_once(train):
        if not killed and jobs_in_workers(train) > 50:
            concurrent.futures.wait(train.loop.reader.futures.values(), 60)
            killed.extend(train.resources.workers.pids())
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
            killed.append(jobs_in_workers(train))
        return killed and jobs_in_workers(train) > killed[-1] + 50

    check_same(run(files, 2, kill_once), files)
    assert len(killed) == 3


def in_workers(action, once_by=None):
    parent = os.getpid()

    def act(record):
        if (
            os.getpid() != parent
            and record["text"][0] == 1300
            and not (once_by and os.path.exists(once_by))
        ):
            once_by and Path(once_by).touch()
            action()

    return [local_transform(act)]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"),
        (lambda: time.sleep(1e4), "no answer"),
    ],
)
def test_a_lost_worker_is_replaced_and_its_window_is_made_again(tmp_path, caplog, action, words):
    files, flag = write(tmp_path / "a.jsonl", IDS), tmp_path / "flag"
    keys = {"train_transforms": in_workers(action, str(flag)), "data_stall_timeout_s": 8}
    check_same(
        run(files, 2, lambda train: train.metrics.totals().get("replaced_workers"), **keys), files
    )
    assert flag.exists() and words in caplog.text


def test_a_second_death_names_the_file(tmp_path):
    files = write(tmp_path / "a.jsonl", IDS)
    with pytest.raises(
        ip.DataError, match=r"Two worker processes .*a\.jsonl.*exited with status 3"
    ):
        run(files, 1, lambda train: False, train_transforms=in_workers(lambda: os._exit(3)))


def test_what_cannot_be_pickled_stays_on_threads_and_says_so_once(tmp_path, caplog):
    files, lock = write(tmp_path / "a.jsonl", IDS), threading.Lock()
    check_same(
        run(files, 2, train_transforms=[local_transform(lambda record: lock and None)]), files
    )
    assert caplog.text.count("stays on threads") == 1 and "cannot be pickled" in caplog.text


BLOCKED = set()


class DropBlocked:
    def filter(self, record):
        return record["text"][0] not in BLOCKED


class Weighted(ip.Task):
    fields = (ip.Field("early", per="row"), ip.Field("later", late=True))

    def __init__(self, method):
        self.odd_process = {"early": 0, "later": 0, method: os.getpid()}

    def read(self, record, rng):
        return {"tokens": record["text"], "early": self.early(), "later": 0}

    def load(self, stored):
        return {"later": self.later()}

    def early(self):
        return 1 + (os.getpid() == self.odd_process["early"])

    def later(self):
        return 1 + (os.getpid() == self.odd_process["later"])


def test_a_worker_sees_the_globals_that_the_program_has_changed(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(globals(), "BLOCKED", {1300})
    files = write(tmp_path / "a.jsonl", IDS)
    keys = {"train_transforms": [DropBlocked()]}
    check_same(run(files, 1, lambda train: jobs_in_workers(train) > 300, **keys), files, **keys)
    assert "stays on threads" not in caplog.text


@pytest.mark.parametrize("method", ["early", "later"])
def test_a_field_that_differs_in_a_worker_keeps_its_source_on_threads(tmp_path, caplog, method):
    source = {"path": write(tmp_path / "a.jsonl", IDS), "task": Weighted(method)}
    keys = {"mixture": {method: source}}
    check_same(run("", 1, lambda train: "other results" in caplog.text, **keys), "", **keys)


def is_banned(first_id):
    return False


class DropLate:
    """Only one record is at stake, so the first rows show no difference."""

    banned = 0

    def filter(self, record):
        first = int(record["text"][0])
        is_dropped = self.drops(first) or is_banned(first) or colorsys.rgb_to_hls(first, 0, 0) == 0
        return not is_dropped and first != self.banned

    def drops(self, first_id):
        return False


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (DropLate, "drops", lambda self, first: first == 1300),
        (sys.modules[__name__], "is_banned", lambda first: first == 1300),
        (colorsys, "rgb_to_hls", lambda first, *rest: first - 1300),
    ],
    ids=["method", "function", "library"],
)
def test_patched_code_keeps_its_source_on_threads(
    tmp_path, monkeypatch, caplog, owner, name, patch
):
    monkeypatch.setattr(owner, name, patch)
    files = write(tmp_path / "a.jsonl", IDS)
    keys = {"train_transforms": [DropLate()]}
    check_same(
        run(files, 1, lambda train: "stays on threads" in caplog.text, **keys), files, **keys
    )
    assert f"{name} was patched" in caplog.text


def test_a_file_that_is_edited_during_the_run_changes_no_batch(tmp_path, monkeypatch, caplog):
    module = tmp_path / "edited_transforms.py"
    code = "class Keep:\n    def filter(self, record):\n        return record['text'][0] != {}\n"
    module.write_text(code.format(0))
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"train_transforms": [importlib.import_module(module.stem).Keep()]}
    module.write_text(code.format(1300))
    files = write(tmp_path / "a.jsonl", IDS)
    check_same(run(files, 1, lambda train: "was written to" in caplog.text, **keys), files, **keys)


def test_a_worker_sees_a_class_variable_that_the_program_has_changed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(DropLate, "banned", 1300)
    files = write(tmp_path / "a.jsonl", IDS)
    keys = {"train_transforms": [DropLate()]}
    check_same(run(files, 1, lambda train: jobs_in_workers(train) > 300, **keys), files, **keys)
    assert "stays on threads" not in caplog.text


UNGUARDED = """
import os, sys, time
from tests.support.loading import iterator

print("imported", flush=True)
parent = os.getpid()


class Hang:
    def map(self, record):
        if os.getpid() != parent:
            print("jax" in sys.modules, flush=True)
            time.sleep(1e4)
        return record


keys = {"data_worker_processes": 2, "stop_criterion": "cycle_forever", "max_target_length": 2048}
train = iterator(sys.argv[1], train_transforms=[Hang()], **keys)
while len(train.worker_ids()) < 2:
    next(train)
if not os.fork():  # This child outlives the trainer, and holds its ends of the workers' sockets.
    os.close(1)
    sys.stdin.read()
    os._exit(0)
for batch in train:
    pass
"""


def test_a_script_needs_no_guard_and_sigkill_ends_even_a_worker_that_hangs(tmp_path):
    files = write(
        tmp_path / "data" / "a.parquet",
        id_documents(3000, shortest=500, longest=900),
        row_group=100,
    )
    (tmp_path / "script.py").write_text(UNGUARDED)
    (scratch := tmp_path / "scratch").mkdir()
    variables, shared = (
        os.environ | {"PYTHONPATH": ROOT, "TMPDIR": str(scratch)},
        set(os.listdir("/dev/shm")),
    )
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", tmp_path / "script.py", files],
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        try:
            assert job.stdout.readline() == b"imported\n"
            assert job.stdout.readline().startswith(b"False")
            assert len(psutil.Process(job.pid).children()) == 3
        finally:
            job.kill()
        # This returns once the workers, which share the pipe, are gone.
        assert b"imported" not in job.stdout.read()
    assert list(scratch.iterdir()) == [] and set(os.listdir("/dev/shm")) <= shared


def test_closing_the_iterator_ends_the_workers(tmp_path):
    with numpy_iterator(write(tmp_path / "a.jsonl", IDS), data_worker_processes=2) as train:
        next(train)
        while len(pids := train.resources.workers.pids()) < 2:
            time.sleep(0.01)
    assert not any(map(psutil.pid_exists, pids))


CLOSE_OFTEN = """
import gc, os, sys, threading
path = list(sys.path)
from tests.support.loading import iterator

def count():
    gc.collect()
    ours = [each for each in threading.enumerate() if each.name.startswith("input_pipeline")]
    return len(ours), len(os.listdir("/proc/self/fd"))

for number in range(40):
    with iterator(sys.argv[1], data_worker_processes=2 * (number % 10 == 0)) as train:
        next(train)
    del train
    if number == 0:
        first = count()
print(first[0], count()[0], count()[1] - first[1], sys.path == path)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It counts descriptors in /proc.")
def test_closing_leaves_no_thread_and_no_descriptor_and_says_nothing(tmp_path):
    files = write_shards(tmp_path, "jsonl.gz", IDS, 3)
    command = [sys.executable, "-W", "ignore", "-c", CLOSE_OFTEN, files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["0", "0", "0", "True"]
    assert done.stderr == ""
