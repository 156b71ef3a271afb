"""Images as a late field of a user's task."""

import concurrent.futures
import io
import json
import struct
import tarfile
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support.data import image, write
from tests.support.hosts import outcome, run_hosts, whole
from tests.support.loading import check_resume_at_every_step, digests, iterator, load, take
from tests.support.threads import numpy_iterator, run_threads

pytestmark = pytest.mark.usefixtures("small_windows")


class Pictures(ip.Task):
    fields = (ip.Field("images", (2, 16, 24, 3), np.uint8, late=True), ip.Field("count", per="row"))

    def read(self, record, rng):
        images = self.images(record.get("image"))
        return {"tokens": record["ids"], "images": images, "count": len(images)}

    def load(self, stored):
        pixels = [each.pixels((24, 16)) for each in stored["images"]]
        if pixels and pixels[0][0, 0].tolist() == [231, 3, 0]:
            raise OSError("the disk is on fire")
        return {"images": pixels + [np.zeros((16, 24, 3), np.uint8)] * (2 - len(pixels))}


def keys_for(files, task=f"{__name__}.Pictures", **keys):
    return {"mixture": {"a": {"path": files, "task": task, "tokenize": False}}} | keys


def write_pictures(path, pictures):
    """Record i has the ids i + 1 and 5."""
    shape = {
        "tar": lambda ids, images: (
            {"json": {"ids": ids}} | {f"{i}.png": each for i, each in enumerate(images)}
        ),
        "parquet": lambda ids, images: {
            "ids": ids,
            "image": [{"bytes": each, "path": None} for each in images],
        },
        "arrow": lambda ids, images: {"ids": ids, "image": images},
        "tfrecord": lambda ids, images: {"ids": ids} | ({"image": images[0]} if images else {}),
    }[path.name.split(".")[1]]
    return write(path, [shape([i + 1, 5], images) for i, images in enumerate(pictures)])


@pytest.mark.parametrize("ending", ["parquet", "arrow", "tfrecord", "tar", "tar.gz"])
def test_each_row_gets_its_own_images_also_after_a_resume(tmp_path, ending):
    counts = [i % (2 if ending == "tfrecord" else 3) for i in range(30)]
    files = write_pictures(
        tmp_path / f"a.{ending}",
        [[image(2 * i + j) for j in range(n)] for i, n in enumerate(counts)],
    )
    seen = []
    for batch in check_resume_at_every_step(lambda: numpy_iterator(**keys_for(files))):
        for i, images, count in zip(
            batch["inputs"][:, 0] - 1, batch["images"], batch["count"], strict=True
        ):
            assert count == (counts[i] if i >= 0 else 0) and not images[count:].any()
            for j in range(count):
                assert (
                    images[j, 1:]
                    == np.random.default_rng(2 * i + j).integers(0, 256, (16, 24, 3), np.uint8)[1:]
                ).all()
            seen.append(i)
    assert sorted(seen) == [-1, -1, *range(30)]


def huge_png():
    header = b"IHDR" + struct.pack(">II5B", 9000, 9000, 8, 2, 0, 0, 0)
    return image(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + image(0)[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (image(1)[:-200], "damaged image"),
        (image(1, (200, 200), "JPEG")[:-2000], "damaged image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "none of JPEG"),
        (huge_png(), "limit of 67,108,864 pixels"),
        (b"", "0 bytes"),
    ],
    ids=["png", "jpeg", "postscript", "huge", "empty"],
)
def test_an_image_that_cannot_be_used_is_a_bad_record(tmp_path, content, message):
    files = write_pictures(tmp_path / "a.parquet", [[image(0)], [content], [image(2)]])
    with pytest.raises(ip.DataError, match=f"a.parquet, r.* 1, has .*{message}"):
        load(**keys_for(files))
    assert sorted(load(**keys_for(files, max_bad_records=1))[0]["inputs"][:, 0]) == [0] * 6 + [1, 3]


def _pictures(good, damaged, failing):
    keys = {"expansion_factor_real_data": 2}
    train = iterator(**keys_for(good, **keys))
    found = digests(whole(train))
    errors = [
        outcome(lambda files=files: whole(iterator(**keys_for(files, **keys))))
        for files in (damaged, failing)
    ]
    return found, errors, "requests" in train.metrics.totals()


@pytest.mark.processes
def test_one_host_reads_the_images_of_two_and_both_fail_together(tmp_path):
    files = {
        name: write_pictures(
            tmp_path / f"{name}.parquet", [[image(i)] for i in range(20)] + [[last]]
        )
        for name, last in (
            ("good", image(20)),
            ("damaged", image(20)[:99]),
            ("failing", image(999)),
        )
    }
    reader, other = run_hosts(_pictures, 2, 2, **files)
    assert reader[:2] == other[:2] and (reader[2], other[2]) == (True, False)
    assert reader[0] == digests(load(**keys_for(files["good"])))
    (first, damaged), (second, failing) = reader[1]
    assert (
        first == second == "DataError"
        and "damaged image" in damaged
        and "20: the task's `load` failed" in failing
    )


def test_hosts_that_have_loaded_in_time_need_no_collective_but_the_batch(tmp_path):
    files = write_pictures(tmp_path / "a.parquet", [[image(i)] for i in range(400)])

    def collectives_of_20_steps(host):
        with host.iterator(**keys_for(files)) as train:
            batches = []
            gathers = []
            gather = host.gather
            for step in range(30):
                if step == 10:
                    host.gather = lambda value: gathers.append(value) or gather(value)
                batches.append(next(train))
                concurrent.futures.wait(train.loop.reader.futures.values(), 60)
                concurrent.futures.wait(train.loop._late._loading.values(), 60)
            return gathers, digests(batches)

    expected = digests(load(**keys_for(files))[:30])
    assert run_threads(collectives_of_20_steps, 2) == [([], expected)] * 2


@pytest.mark.processes
def test_workers_load_the_images(tmp_path, monkeypatch):
    files = write_pictures(tmp_path / "a.parquet", [[image(i)] for i in range(40)])
    keys = keys_for(files, stop_criterion="cycle_forever")
    with numpy_iterator(**keys, data_worker_processes=1) as train:
        found = []
        while train.metrics.totals().get("worker_jobs", 0) < 200:
            found += digests(take(train, 5))
        with monkeypatch.context() as patch:  # A worker has its own copy of the class.
            patch.setattr(Pictures, "load", lambda self, stored: 1 / 0)
            found += digests(take(train, 20))
    with numpy_iterator(**keys, data_worker_processes=0) as train:
        assert digests(take(train, len(found))) == found


def test_images_are_loaded_only_a_step_ahead_and_a_load_that_hangs_is_an_error(tmp_path):
    loaded, gate = [], threading.Event()

    class Counted(Pictures):
        def load(self, stored):
            loaded.append(gate.wait(30))
            return super().load(stored)

    files = write_pictures(tmp_path / "a.parquet", [[image(i)] for i in range(100)])
    with pytest.raises(ip.DataError, match="`load` has not returned"):
        load(**keys_for(files, Counted, data_stall_timeout_s=0.5, data_worker_processes=0))
    gate.set()
    with numpy_iterator(**keys_for(files, Counted, data_worker_processes=0)) as train:
        take(train, 2)
    assert 16 <= len(loaded) <= 8 + 24


def test_plan_runs_load_to_count_its_cost(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(time, "thread_time", lambda: 100.0 * len(loaded))
    monkeypatch.setattr(Pictures, "load", lambda self, stored: loaded.append(stored) or {})
    loaded, files = [], write_pictures(tmp_path / "a.parquet", [[image(i)] for i in range(9)])
    keys = [
        "dataset_type=grain",
        f"mixture={json.dumps(keys_for(str(files))['mixture'])}",
        "global_batch_size=2",
    ]
    assert main(["plan", *keys, "--step-time=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["per_reader"]["cores"] == pytest.approx(200)


def test_inspect_shows_an_images_size_and_origin(tmp_path, capsys):
    files = write_pictures(tmp_path / "a.tar", [[image(0, (31, 17))]])
    mixture = f"mixture={{a: {{path: {files}, task: {__name__}.Pictures, tokenize: false}}}}"
    assert main(["inspect", "dataset_type=grain", mixture, "--devices=1", "--step=0"]) == 0
    shown = capsys.readouterr().out.replace("\n", "")
    assert "a.tar, record 0" in shown and "image: 31 x 17 pixels" in shown and "count: 1" in shown


def test_a_tar_file_gives_its_texts_whatever_else_it_holds(tmp_path, sentencepiece_model):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path, "./x", recursive=False)
        for name, content in (
            ("./x/._0.txt", b"\0"),
            ("./x/0.TXT", b"\xef\xbb\xbfthe river"),
            ("./x/0.cls", b"3"),
            ("./x/1.txt", b"a stone"),
        ):
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    keys = {"tokenizer_path": sentencepiece_model, "enable_data_shuffling": False}
    assert digests(load(tmp_path / "a.tar", **keys)) == digests(
        load(write(tmp_path / "b.txt", ["the river", "a stone"]), **keys)
    )


@pytest.mark.parametrize(
    "damage", ["cut at a header", "cut in a file", "garbled header", "zeroed header", "joined"]
)
def test_a_damaged_tar_file_loses_nothing_silently(tmp_path, damage):
    path = Path(write(tmp_path / "a.tar", [{"json": {"text": [i, 2]}} for i in range(9)]))
    data = path.read_bytes()
    changed = {"cut at a header": data[:4096], "cut in a file": data[:4615], "joined": data + data}
    changed |= {
        f"{kind} header": data[:4096] + byte * 512 + data[4608:]
        for kind, byte in (("garbled", b"x"), ("zeroed", b"\0"))
    }
    path.write_bytes(changed[damage])
    with pytest.raises(ip.DataError, match="a.tar is truncated, damaged or not a tar file"):
        load(path)
