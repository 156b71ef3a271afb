"""The measurements of docs/benchmarks.md that need no MaxText. Each compares runs made in turn.

    python -m scripts.measure CORPUS --tokenizer tokenizer.llama2 [name ...]

CORPUS comes from scripts/make_corpus.py. Rows are 2,048 tokens and the batch is 32, unless a line
says otherwise.
"""

import argparse
import collections
import contextlib
import gzip
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from tests.support.fake_gcs import FakeGcs

IDS = "tokenize_train_data=false"
EPOCHS = 4


def tokenize(tokenizer, paths):
    import gigatoken

    fast = gigatoken.Tokenizer.from_sentencepiece(tokenizer)
    texts, start = (
        [json.loads(line)["text"].encode() for path in paths for line in path.open()],
        time.perf_counter(),
    )
    return sum(len(fast.encode(text)) for text in texts * EPOCHS), time.perf_counter() - start


class Measurements:
    def __init__(self, corpus, tokenizer, server, repeats):
        self.corpus, self.tokenizer, self.server, self.repeats = corpus, tokenizer, server, repeats
        self.keys = ["dataset_type=grain", "global_batch_size=32", f"tokenizer_path={tokenizer}"]
        self.qwen = Path(tokenizer).parent / "qwen3-tokenizer"
        self.chat_keys = [
            self.files("chat"),
            f"tokenizer_path={self.qwen}",
            "train_data_columns=messages",
        ]
        self.chat_keys += ["use_sft=true", "sft_train_on_completion_only=true"]
        self.chat_keys += ["long_records=truncate"]

    def command(self, *arguments):
        return [
            sys.executable,
            "-m",
            "input_pipeline",
            "benchmark",
            "--json",
            "--steps=100000",
            *self.keys,
            *arguments,
        ]

    def benchmark(self, *arguments):
        return json.loads(
            subprocess.run(self.command(*arguments), stdout=subprocess.PIPE, check=True).stdout
        )

    def files(self, folder):
        return f"grain_train_files={self.corpus / folder}"

    def speed(self, *arguments):
        return self.benchmark(*arguments)["tokens_per_second"]

    def ratio(self, title, ours, other):
        pairs = [(ours(), other()) for _ in range(self.repeats)]
        first, second = (statistics.median(values) / 1e6 for values in zip(*pairs, strict=True))
        ratios = sorted(a / b for a, b in pairs)
        print(
            f"{title}: {first:.2f}M against {second:.2f}M tokens/s, "
            f"ratio {statistics.median(ratios):.2f} (from {ratios[0]:.2f} to {ratios[-1]:.2f})",
            flush=True,
        )

    def limits(self):
        """Text beside the tokenizer alone, in a process for each core and text by text."""
        paths = sorted((self.corpus / "jsonl").iterdir())

        def alone():
            shares = [paths[i :: os.cpu_count()] for i in range(os.cpu_count())]
            with ProcessPoolExecutor(len(shares)) as pool:
                tokens, seconds = zip(
                    *pool.map(tokenize, [self.tokenizer] * len(shares), shares), strict=True
                )
            return sum(tokens) / max(seconds)

        keys = self.files("text"), f"num_epoch={EPOCHS}"
        self.ratio("text, against the tokenizer alone", lambda: self.speed(*keys), alone)

    def flat(self):
        """Token files beside shuffled rows from a memory map, whose columns the device makes."""
        import jax
        import jax.numpy as jnp

        @jax.jit
        def columns(ids):
            ids, places = ids.astype(jnp.int32), jnp.arange(ids.shape[1])
            starts = jnp.pad(ids[:, :-1] == 2, ((0, 0), (1, 0)), constant_values=True)
            segments, positions = (
                starts.cumsum(axis=1),
                places - jax.lax.cummax(places * starts, axis=1),
            )
            targets, learnt = (
                jnp.pad(each[:, 1:], ((0, 0), (0, 1))) for each in (ids, segments * ~starts)
            )
            return ids, positions, segments, targets, positions, learnt

        def gathered(rows):
            start, tokens = time.perf_counter(), 0
            for path in [*(self.corpus / "npy").iterdir()] * 8:
                ids = np.load(path, mmap_mode="r")
                ids = ids[: len(ids) // 2048 * 2048].reshape(-1, 2048)
                for chosen in np.random.permutation(len(ids))[: len(ids) // rows * rows].reshape(
                    -1, rows
                ):
                    tokens += jax.block_until_ready(columns(ids[chosen]))[0].size
            return tokens / (time.perf_counter() - start)

        for rows in (32, 256):
            keys = self.files("npy"), "mmap_eod_id=2", "num_epoch=8", f"global_batch_size={rows}"
            self.ratio(
                f"npy, batch {rows}",
                lambda keys=keys: self.speed(*keys),
                lambda rows=rows: gathered(rows),
            )

    def zephon(self):
        """A Hugging Face tokenizer, beside Zephon at its best, in the Python at ZEPHON_PYTHON."""

        def theirs(runner, parallelism):
            command = [os.environ["ZEPHON_PYTHON"], Path(__file__).with_name("zephon_speed.py")]
            command += [self.corpus / "jsonl", self.qwen, runner, str(parallelism)]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            return json.loads(output.splitlines()[-1])["tokens_per_second"]

        speeds = {
            way: theirs(*way)
            for way in itertools.product(("threads", "process"), (1, os.cpu_count()))
        }
        print("Zephon:", {way: f"{speed / 1e6:.2f}M" for way, speed in speeds.items()})
        keys = self.files("jsonl"), f"tokenizer_path={self.qwen}", "num_epoch=2"
        self.ratio(
            "Qwen 3, against Zephon",
            lambda: self.speed(*keys),
            lambda: theirs(*max(speeds, key=speeds.get)),
        )

    def chats(self):
        """On two cores beside one."""

        def on(cores):
            every = os.sched_getaffinity(0)
            os.sched_setaffinity(0, sorted(every)[:cores])
            try:
                return self.speed(*self.chat_keys)
            finally:
                os.sched_setaffinity(0, every)

        self.ratio("chats, two cores against one", lambda: on(2), lambda: on(1))

    def steady(self, measure, steps, *keys):
        """Calls `measure` with a function that takes so many steps, once the run is steady."""
        import input_pipeline as ip

        config = ip.load_config(*self.keys, *keys, "stop_criterion=cycle_forever")
        with ip.create_data_iterator(config, ip.create_mesh(config))[0] as train:

            def take_steps():
                before = train.stats()["tokens"]
                collections.deque(itertools.islice(train, steps), 0)
                return train.stats()["tokens"] - before

            take_steps()
            return measure(take_steps)

    def serial(self):
        """The CPU time of the trainer's process for a token at batch 256, without XLA's threads."""

        def python_seconds():
            ours = [each for each in threading.enumerate() if each.ident]
            return {
                each: time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in ours
            }

        def nanoseconds(take_steps):
            before = python_seconds()
            tokens = take_steps()
            seconds = sum(now - before.get(each, 0) for each, now in python_seconds().items())
            return seconds / tokens * 1e9

        cases = {
            "text": (80, self.files("text")),
            "chats": (80, *self.chat_keys),
            "ids": (200, self.files("ids"), IDS),
            "npy": (300, self.files("npy"), "mmap_eod_id=2"),
        }
        for name, keys in cases.items():
            workers, threads = (
                self.steady(
                    nanoseconds, *keys, "global_batch_size=256", f"data_worker_processes={n}"
                )
                for n in (os.cpu_count(), 0)
            )
            print(f"{name}: {workers:.1f} ns a token with workers, {threads:.1f} with threads")

    def gil(self):
        """Ids beside a thread of the trainer that holds the GIL, over the speed without it."""

        def speed(take_steps):
            start = time.perf_counter()
            return take_steps() / (time.perf_counter() - start)

        def speed_beside_a_busy_thread(take_steps):
            is_done = threading.Event()

            def spin():
                while not is_done.is_set():
                    sum(range(1000))

            threading.Thread(target=spin).start()
            try:
                return speed(take_steps)
            finally:
                is_done.set()

        keys = 100, self.files("ids"), IDS, "global_batch_size=256", "data_worker_processes=2"
        self.ratio(
            "ids, beside a thread that holds the GIL",
            lambda: self.steady(speed_beside_a_busy_thread, *keys),
            lambda: self.steady(speed, *keys),
        )

    def inflating(self):
        """A resume near the end of one large compressed file, which is not unpacked."""
        import pyarrow as pa

        import input_pipeline as ip

        text = b"".join(path.read_bytes() for path in (self.corpus / "jsonl").iterdir())
        for ending, member in (
            ("gz", gzip.compress(text, 1)),
            ("zst", pa.compress(text, "zstd", asbytes=True)),
        ):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, f"a.jsonl.{ending}").write_bytes(member * 3)
                config = ip.load_config(
                    *self.keys, f"grain_train_files={folder}", "data_shuffle=stream"
                )
                with ip.create_data_iterator(config, ip.create_mesh(config))[0] as train:
                    state = [train.get_state() for _ in train][-20]
                    start = time.perf_counter()
                    train.set_state(state)
                    next(train)
                    seconds = time.perf_counter() - start
                    print(f"{ending}: {seconds:.1f} s at {3 * len(text) / 1e6:.0f} MB inflated")

    def sources(self):
        """Twenty sources beside one, on the same documents."""
        mixture = {
            path.stem: {"path": str(path), "weight": 1}
            for path in (self.corpus / "sources").iterdir()
        }
        common = "stop_criterion=cycle_forever", "--steps=800"
        runs = [
            (
                self.benchmark(f"mixture={json.dumps(mixture)}", *common),
                self.benchmark(self.files("sources"), *common),
            )
            for _ in range(self.repeats)
        ]
        for key in ("tokens_per_second", "time_to_first_batch_s"):
            ratio = statistics.median(many[key] / one[key] for many, one in runs)
            print(f"20 sources over 1, {key}: {ratio:.2f}")
        peak = max(many["hosts"][0]["peak_memory_bytes"] for many, _ in runs)
        print(f"20 sources, peak memory: {peak / 1e6:.0f} MB")

    def hosts(self):
        """Hosts beside a simulated trainer, across epochs, a jump in weight and a tiny source."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tiny.txt").write_text("One short document.\nAnd another.\n")
            first, second = sorted((self.corpus / "sources").iterdir())[:2]
            mixture = {
                "a": {"path": str(first), "weight": 1},
                "b": {"path": str(second), "weight": {0: 0, 200: 9}},
            }
            mixture["tiny"] = {"path": f"{folder}/tiny.txt", "weight": 0.1}
            for hosts in (1, 2, 4):
                keys = (
                    f"mixture={json.dumps(mixture)}",
                    "stop_criterion=cycle_forever",
                    "expansion_factor_real_data=2",
                )
                report = self.benchmark(*keys, f"--hosts={hosts}", "--step-time=0.1", "--steps=300")
                times = {
                    key: {k: round(v, 1) for k, v in report[key].items()}
                    for key in ("next_call_ms", "step_time_ms")
                }
                late = report["synchronous_exchanges_after_warm_up"]
                print(f"{hosts} hosts: {times}, {late} synchronous after step 20")

    def gcs(self):
        """Requests and bytes as the fake server counts them, and the speed at 50 ms a request."""
        for folder in ("text", "tfrecord", "parquet", "jsonl"):
            remote = f"grain_train_files=gs://{self.corpus.name}/{folder}"
            self.server.set_faults()
            self.benchmark(remote)
            log, size = (
                self.server.take_log(),
                sum(path.stat().st_size for path in (self.corpus / folder).iterdir()),
            )
            records = sum(1 for path in (self.corpus / "jsonl").iterdir() for _ in path.open())
            print(
                f"{folder}: {records / len(log):.0f} records a request, "
                f"{sum(e['bytes'] for e in log) / size:.2f} times its bytes"
            )
            self.server.set_faults({"delay": 0.05})
            self.ratio(
                f"{folder}, 50 ms a request against disk",
                lambda remote=remote: self.speed(remote, "num_epoch=4"),
                lambda folder=folder: self.speed(self.files(folder), "num_epoch=4"),
            )

    def resume(self):
        """From set_state to the first batch, at 1% and at 95% of the data."""
        import input_pipeline as ip

        for folder in ("text", "tfrecord", "parquet", "jsonl", "npy"):
            config = ip.load_config(*self.keys, self.files(folder), "mmap_eod_id=2")
            with ip.create_data_iterator(config, ip.create_mesh(config))[0] as train:
                states = [train.get_state() for _ in train]
                results = []
                for state in (states[len(states) // 100], states[len(states) * 95 // 100]):
                    time.sleep(1.5)  # Windows of the last position finish.
                    start = time.perf_counter()
                    train.set_state(state)
                    next(train)
                    results.append(
                        f"{time.perf_counter() - start:.2f} s, {len(json.dumps(state)):,} bytes"
                    )
            print(f"{folder}: at 1% {results[0]}; at 95% {results[1]}")

    def scale(self):
        """Ten times the ids: in one gzip file, in one row group, and in many files."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        ids = np.concatenate([np.load(path) for path in sorted((self.corpus / "npy").iterdir())])[
            :25_000_000
        ]
        rows = ids.astype("i4").reshape(-1, 500)
        lines = [
            json.dumps({"text": row}, separators=(",", ":")).encode() + b"\n"
            for row in rows[:42000].tolist()
        ]
        member = gzip.compress(b"".join(lines), 1)
        column = pa.FixedSizeListArray.from_arrays(rows.ravel(), 500).cast(pa.list_(pa.int32()))

        def write(name, folder, times):
            if name == "gzip":
                (folder / "a.jsonl.gz").write_bytes(member * times)
            elif name == "row group":
                table = pa.table({"text": pa.chunked_array([column] * times)})
                pq.write_table(
                    table, folder / "a.parquet", row_group_size=len(table), use_dictionary=False
                )
            else:
                for i in range(1000 * times):
                    (folder / f"{i}.jsonl").write_bytes(b"".join(lines[i % 1000 * 40 :][:40]))

        for name in ("gzip", "row group", "files"):
            for times in (1, 10):
                folder = Path(tempfile.mkdtemp())
                write(name, folder, times)
                process, opened = (
                    psutil.Popen(
                        self.command(f"grain_train_files={folder}", IDS), stdout=subprocess.PIPE
                    ),
                    0,
                )
                memory = 0
                while process.poll() is None:
                    with contextlib.suppress(psutil.Error):
                        opened, memory = (
                            max(opened, process.num_fds()),
                            max(memory, process.memory_info().rss),
                        )
                    time.sleep(0.1)
                report = json.load(process.stdout)
                print(
                    f"{name} x{times}: {report['tokens'] / 1e6:.0f}M tokens, "
                    f"{report['seconds']:.1f} s, {memory / 1e6:.0f} MB, {opened} descriptors"
                )
                shutil.rmtree(folder)


def main():
    names = [
        "limits",
        "flat",
        "zephon",
        "chats",
        "serial",
        "gil",
        "sources",
        "hosts",
        "gcs",
        "resume",
        "inflating",
        "scale",
    ]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(names))
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    corpus = arguments.corpus.resolve()
    with contextlib.closing(FakeGcs(corpus.parent)) as server:
        os.environ.update(server.environment())
        for name in arguments.names or names:
            getattr(Measurements(corpus, arguments.tokenizer, server, arguments.repeats), name)()


if __name__ == "__main__":
    main()
