"""Measures how long a trainer waits: at the start, at a resume, and under slow requests.

    python -m scripts.measure_waiting CORPUS --tokenizer tokenizer.llama2 [name ...]

CORPUS comes from scripts/make_corpus.py. The fake GCS runs in a process of its own, and takes 60 to
85 ms a request. The trainer takes 256 rows of 2,048 ids every 0.2 s. Each run is a new process, and
its clock starts before the iterator exists. `maxtext` needs an environment with MaxText.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from scripts.compare_maxtext import end_with_workers, maxtext_iterator, run
from tests.support.data import write
from tests.support.fake_gcs import FakeGcs

LATENCY = {"delay": [0.06, 0.085]}
SLOW_REQUESTS = {"delay": 10, "rate": 0.01}
FORMATS = ("parquet", "array_record", "jsonl", "jsonl.zst", "npy")
DISTINCT_FILES = 4  # The others are links to these, which the server cannot tell.
FILE_TOKENS = 1_000_000
KEYS = [
    "dataset_type=grain",
    "global_batch_size=256",
    "tokenize_train_data=false",
    "stop_criterion=cycle_forever",
]


def timed_steps(make_iterator, steps, step_s):
    """Returns the iterator, the seconds to its first batch, and the shares of waiting after it.

    `next()` also copies the rows, and on the CPU backend it does the devices' work. Our iterator
    tells the time for which it had no data apart from that.
    """
    import jax

    start = time.perf_counter()
    train = make_iterator()
    jax.block_until_ready(next(train))
    first_at = time.perf_counter()
    is_ours = hasattr(train, "stats")
    waited_at_first = seconds_without_data(train) if is_ours else 0
    waits = []
    for _ in range(steps):
        time.sleep(step_s)
        called_at = time.perf_counter()
        jax.block_until_ready(next(train))
        waits.append(time.perf_counter() - called_at)
    seconds = time.perf_counter() - first_at
    report = {
        "first_batch_s": first_at - start,
        "in_next": sum(waits) / seconds,
        "longest_s": max(waits, default=0),
    }
    if is_ours:
        own = train.stats(this_host=True)
        report["without_data"] = (seconds_without_data(train) - waited_at_first) / seconds
        report["hedged"] = own["hedged_reads"] / max(own["requests"] - own["hedged_reads"], 1)
    return train, report


def seconds_without_data(train):
    return train.stats(this_host=True).get("seconds/wait", 0)


def train_here(job):
    """Runs in a process of its own, and prints what it has measured."""
    if job["is_maxtext"]:
        make_iterator = maxtext_iterator(job["keys"], job["files"])
        _, report = timed_steps(make_iterator, job["steps"], job["step_s"])
        return report

    import input_pipeline as ip

    config = ip.load_config(*job["keys"])
    mesh = ip.create_mesh(config)
    state_file = Path(job["state"])

    def make_iterator():
        train, _ = ip.create_data_iterator(config, mesh)
        if job["resumes"]:
            train.set_state(json.loads(state_file.read_text()))
        return train

    train, report = timed_steps(make_iterator, job["steps"], job["step_s"])
    state_file.write_text(json.dumps(train.get_state()))
    train.close()
    return report


class Measurements:
    def __init__(self, arguments, folder, server):
        self.corpus = arguments.corpus
        self.tokenizer = arguments.tokenizer
        self.formats = arguments.formats
        self.steps = arguments.steps
        self.folder = folder
        self.server = server

    def originals(self, ending):
        """Writes a few files of ids, once."""
        paths = [self.folder / "originals" / f"{i}.{ending}" for i in range(DISTINCT_FILES)]
        for path, source in zip(paths, sorted((self.corpus / "npy").iterdir()), strict=False):
            if not path.exists():
                ids = np.load(source)[:FILE_TOKENS]
                documents = np.split(ids, np.flatnonzero(ids == 2) + 1)
                write(path, [each.tolist() for each in documents if len(each)], row_group=1000)
        return paths

    def linked(self, name, ending, count):
        """Makes a folder of the bucket with so many files, and returns its URL."""
        folder = self.folder / "bucket" / name
        if not folder.exists():
            folder.mkdir(parents=True)
            originals = self.originals(ending)
            for number in range(count):
                os.link(originals[number % len(originals)], folder / f"part-{number:03}.{ending}")
        return f"gs://bucket/{name}"

    def train(self, keys, steps, step_s=0.2, resumes=False, maxtext_files=None):
        job = {
            "keys": keys,
            "steps": steps,
            "step_s": step_s,
            "resumes": resumes,
            "state": str(self.folder / "state.json"),
            "is_maxtext": maxtext_files is not None,
            "files": maxtext_files,
        }
        self.server.take_log()  # It would grow without end.
        return run(["-m", "scripts.measure_waiting", "--job", json.dumps(job)])

    def slow(self):
        """200 files, and one request in a hundred takes 10 s."""
        for ending in self.formats:
            keys = [*KEYS, f"grain_train_files={self.linked(ending, ending, 200)}"]
            if ending == "npy":
                keys.append("mmap_eod_id=2")
            self.server.set_faults(LATENCY, SLOW_REQUESTS)
            print(f"{ending}: {describe(self.train(keys, self.steps))}", flush=True)

    def floor(self):
        """What `next()` costs with no request and next to no reading: token files on disk."""
        self.linked("npy", "npy", 200)
        keys = [*KEYS, f"grain_train_files={self.folder / 'bucket' / 'npy'}", "mmap_eod_id=2"]
        print(f"npy on disk: {describe(self.train(keys, self.steps))}", flush=True)

    def maxtext(self):
        """MaxText beside ours on the same ArrayRecord objects, at 8 rows every 0.4 s.

        It reads Parquet with PyArrow's own client, which opens no file of the fake GCS.
        """
        # It fails on ids that are longer than a row, and these files have none.
        originals = sorted((self.corpus / "ids").iterdir())
        folder = self.folder / "bucket" / "short"
        folder.mkdir(parents=True)
        for path in originals:
            shutil.copy(path, folder)
        url = "gs://bucket/short"
        files = [f"{url}/{path.name}" for path in originals]
        both = [
            "dataset_type=grain",
            "per_device_batch_size=8",
            "max_target_length=2048",
            "tokenize_train_data=false",
            f"tokenizer_path={self.tokenizer}",
            f"grain_train_files={url}/part-*",
        ]
        self.server.set_faults(LATENCY, SLOW_REQUESTS)
        steps = self.steps // 10
        ours = self.train(both, steps, 0.4)
        print(f"ours: {describe(ours)}", flush=True)
        theirs = self.train([*both, "grain_worker_count=1"], steps, 0.4, maxtext_files=files)
        print(f"MaxText: {describe(theirs)}", flush=True)

    def sources(self):
        """300 sources of 40 files, with weights from 1 to 1,000 in equal ratios."""
        self.server.set_faults(LATENCY)
        for ending in self.formats:
            mixture = {
                f"s{index}": {
                    "path": self.linked(f"{ending}-{index}", ending, 40),
                    "weight": weight,
                }
                for index, weight in enumerate(np.geomspace(1, 1000, 300).tolist())
            }
            self.start_and_resume(f"300 sources, {ending}", mixture, KEYS)

    def disk(self):
        """1,000 sources of text on disk, with equal weights."""
        text = sorted((self.corpus / "jsonl").iterdir())[0].read_bytes()
        folder = self.folder / "disk"
        folder.mkdir()
        (folder / "text").write_bytes(text)
        for index in range(1000):
            os.link(folder / "text", folder / f"{index}.jsonl")
        mixture = {path.stem: {"path": str(path), "weight": 1} for path in folder.glob("*.jsonl")}
        keys = ["dataset_type=grain", "global_batch_size=256", f"tokenizer_path={self.tokenizer}"]
        self.start_and_resume("1,000 sources on disk", mixture, keys)

    def start_and_resume(self, title, mixture, keys):
        (self.folder / "mixture.json").write_text(json.dumps(mixture))
        keys = [*keys, f"mixture={self.folder / 'mixture.json'}"]
        start = self.train(keys, steps=50)
        resume = self.train(keys, steps=50, resumes=True)
        print(f"{title}: {describe(start)}; resumed: {describe(resume)}", flush=True)

    def mixing(self):
        """One file of 40,000 documents in 20 topics: a batch's distance from uniform."""
        import input_pipeline as ip

        ids = np.load(sorted((self.corpus / "npy").iterdir())[0])
        starts = np.random.default_rng(0).integers(0, len(ids) - 200, 40_000)
        # A document's first word is its topic, as an id and as a text alike.
        texts = [
            f"{'abcdefghijklmnopqrst'[number // 2000]} " + " ".join(map(str, ids[at : at + 100]))
            for number, at in enumerate(starts)
        ]
        endings = ("array_record", "jsonl.gz", "jsonl.zst", "csv", "array.json", "parquet", "arrow")
        for ending in endings:
            path = write(self.folder / "sorted" / f"a.{ending}", texts, row_group=len(texts))
            distances = []
            for seed in range(3):
                config = ip.Config(
                    dataset_type="grain",
                    grain_train_files=path,
                    tokenizer_path=self.tokenizer,
                    global_batch_size=32,
                    data_shuffle_seed=seed,
                    data_scratch_dir=str(self.folder),
                )
                with ip.create_host_iterator(config)[0] as train:
                    distances += map(distance_from_uniform, train)
            print(f"{ending}: {np.mean(distances):.3f}", flush=True)


def distance_from_uniform(batch):
    """The total variation of a batch's topics. A document's topic is the token after its BOS."""
    is_topic = (batch["inputs_position"] == 1) & (batch["inputs_segmentation"] > 0)
    _, counts = np.unique(batch["inputs"][is_topic], return_counts=True)
    shares = np.pad(counts / counts.sum(), (0, 20 - len(counts)))
    return np.abs(shares - 1 / 20).sum() / 2


def describe(report):
    text = (
        f"first batch {report['first_batch_s']:.1f} s, then {report['in_next']:.1%} of the time in "
        f"next() (longest {report['longest_s']:.2f} s)"
    )
    if "without_data" in report:
        text += f", {report['without_data']:.1%} without data, {report['hedged']:.1%} more requests"
    return text


def main():
    if sys.argv[1:2] == ["--job"]:
        print("\n" + json.dumps(train_here(json.loads(sys.argv[2]))), flush=True)
        end_with_workers()
    names = ["slow", "floor", "sources", "disk", "mixing", "maxtext"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(names))
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(FakeGcs(folder)) as server:
        os.environ.update(server.environment())
        measurements = Measurements(arguments, Path(folder), server)
        for name in arguments.names or names:
            getattr(measurements, name)()


if __name__ == "__main__":
    main()
