"""Worker processes change no batch, and nothing that happens to one is silent."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import input_pipeline as ip
from input_pipeline._src.base import threads
from input_pipeline._src.windows.encoder import Job
from input_pipeline._src.windows.sequential import open_bundle
from input_pipeline._src.workers.worker_pool import WorkerPool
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
    keys = {"mixture": mixture, "tokenizer_path": hf_tokenizer}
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


def test_jobs_that_wait_for_a_core_go_in_the_order_that_they_came(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "CORES", 1)
    with numpy_iterator(write(tmp_path / "a.jsonl", IDS), data_worker_processes=0) as train:
        maker, pool, may_go, started = (
            train.data.makers[0],
            WorkerPool(None, 60),
            threading.Event(),
            [],
        )
        pool.limit = 1
        monkeypatch.setattr(pool._trial, "note", lambda seconds: None)
        monkeypatch.setattr(
            type(maker), "run", lambda _, job: (started.append(job.epoch_seed), may_go.wait())
        )
        fetched, is_wanted = (
            open_bundle(maker.files, 0, 0, train.resources.memory).fetch(0),
            threading.Event(),
        )
        is_wanted.set()
        with concurrent.futures.ThreadPoolExecutor(30) as callers:
            for number in range(30):
                callers.submit(pool.run, maker, Job(fetched, number), is_wanted)
                while len(started) + len(pool._waiting) <= number:
                    time.sleep(0.001)
            may_go.set()
    assert started == list(range(30))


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
for batch in iterator(sys.argv[1], train_transforms=[Hang()], **keys):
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
        [sys.executable, tmp_path / "script.py", files], env=variables, stdout=subprocess.PIPE
    ) as job:
        try:
            assert job.stdout.readline() == b"imported\n"
            assert job.stdout.readline().startswith(b"False")
            assert len(psutil.Process(job.pid).children()) == 2
        finally:
            job.kill()
        assert (
            b"imported" not in job.stdout.read()
        )  # It returns once the workers, which share the pipe, are gone.
    assert list(scratch.iterdir()) == [] and set(os.listdir("/dev/shm")) <= shared


def test_closing_the_iterator_ends_the_workers(tmp_path):
    with numpy_iterator(write(tmp_path / "a.jsonl", IDS), data_worker_processes=2) as train:
        next(train)
        pids = train.resources.workers.pids()
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
