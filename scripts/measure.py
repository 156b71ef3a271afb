"""The measurements of docs/benchmarks.md that do not need MaxText. Each compares runs that it makes in turn.

    python -m scripts.measure CORPUS --tokenizer tokenizer.llama2 [name ...]

CORPUS comes from scripts/make_corpus.py. Rows are 2,048 tokens and the batch is 32, unless a line says otherwise.
"""

import argparse
import contextlib
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from tests.support.fake_gcs import FakeGcs

IDS = "tokenize_train_data=false"


class CloseUpSpaces:
    """A transform of the usual kind."""

    def map(self, record):
        return {"text": " ".join(record["text"].split())}


class Measurements:
    def __init__(self, corpus, tokenizer, server, repeats):
        self.corpus, self.tokenizer, self.server, self.repeats = corpus, tokenizer, server, repeats
        self.keys = ["dataset_type=grain", "global_batch_size=32", f"tokenizer_path={tokenizer}"]

    def command(self, *arguments):
        return [sys.executable, "-m", "input_pipeline", "benchmark", "--json", "--steps=100000", *self.keys, *arguments]

    def benchmark(self, *arguments):
        return json.loads(subprocess.run(self.command(*arguments), stdout=subprocess.PIPE, check=True).stdout)

    def files(self, folder):
        return f"grain_train_files={self.corpus / folder}"

    def speed(self, *arguments):
        return self.benchmark(*arguments)["tokens_per_second"]

    def ratio(self, title, ours, other):
        pairs = [(ours(), other()) for _ in range(self.repeats)]
        first, second = (statistics.median(values) / 1e6 for values in zip(*pairs, strict=True))
        print(
            f"{title}: {first:.1f}M against {second:.1f}M tokens/s, "
            f"ratio {statistics.median(a / b for a, b in pairs):.2f}"
        )

    def limits(self):
        """Our speed beside that of its slowest library alone, on all the cores."""
        import gigatoken
        from array_record.python.array_record_module import ArrayRecordReader

        texts = [json.loads(line)["text"] for path in (self.corpus / "jsonl").iterdir() for line in path.open()]
        fast = gigatoken.Tokenizer.from_sentencepiece(self.tokenizer)
        fast.encode_batch(texts[:9])
        tokens = sum(path.stat().st_size // 2 for path in (self.corpus / "npy").iterdir())

        def tokenize(start):
            return len(fast.encode_batch(texts[start : start + 750], parallel=False).layout.content)

        def read(path):
            reader = ArrayRecordReader(str(path), "readahead_buffer_size:16M,max_parallelism:0")
            count = reader.num_records()
            for start in range(0, count, 128):
                reader.read(start, min(count, start + 128))
            return tokens / 16

        def alone(function, items):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                start = time.perf_counter()
                return sum(pool.map(function, items)) / (time.perf_counter() - start)

        self.ratio(
            "text, against the tokenizer alone",
            lambda: self.speed(self.files("text"), "num_epoch=6", "use_truncation=false"),
            lambda: alone(tokenize, [*range(0, len(texts), 750)] * 3),
        )
        self.ratio(
            "ids, against ArrayRecord's read alone",
            lambda: self.speed(self.files("ids"), IDS, "num_epoch=12"),
            lambda: alone(read, [*(self.corpus / "ids").iterdir()] * 6),
        )

    def flat(self):
        """Token files beside a plain read and device_put of the same bytes."""
        import jax

        def plain(rows):
            start, tokens = time.perf_counter(), 0
            for path in [*(self.corpus / "npy").iterdir()] * 10:
                with path.open("rb") as file:
                    while len(data := file.read(rows * 4096)) == rows * 4096:
                        tokens += jax.device_put(np.frombuffer(data, "u2").reshape(rows, -1)).block_until_ready().size
            return tokens / (time.perf_counter() - start)

        for rows in (32, 256):
            keys = self.files("npy"), "mmap_eod_id=2", "num_epoch=15", f"global_batch_size={rows}"
            self.ratio(f"npy, batch {rows}", lambda keys=keys: self.speed(*keys), lambda rows=rows: plain(rows))

    def gil(self):
        """The share of CPU time with the GIL held, from py-spy's samples, and so the ceiling of one reader."""
        with tempfile.TemporaryDirectory() as folder:
            chats = [
                json.loads(line)["text"]
                for i in range(4)
                for line in (self.corpus / "jsonl" / f"part-{i:05}.jsonl").open()
            ]
            turns = (
                [{"role": role, "content": text[i::4]} for i, role in enumerate(["user", "assistant"] * 2)]
                for text in chats
            )
            Path(folder, "chat.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
            qwen = Path(self.tokenizer).parent / "qwen3-tokenizer"
            sft = [f"grain_train_files={folder}/chat.jsonl", f"tokenizer_path={qwen}", "train_data_columns=messages"]
            cases = {
                "text": [self.files("text"), "num_epoch=2"],
                "text with a transform": [self.files("text"), "train_transforms=[scripts.measure.CloseUpSpaces]"],
                "ids": [self.files("ids"), IDS, "num_epoch=5"],
                "npy": [self.files("npy"), "mmap_eod_id=2", "num_epoch=10"],
                "chat": [*sft, "use_sft=true", "sft_train_on_completion_only=true"],
            }
            for name, keys in cases.items():
                spy = [
                    "py-spy",
                    "record",
                    "--gil",
                    "--nonblocking",
                    "-r",
                    "200",
                    "-f",
                    "raw",
                    "-o",
                    f"{folder}/gil",
                    "--",
                ]
                output = subprocess.run([*spy, *self.command(*keys)], capture_output=True, text=True).stdout
                report = json.JSONDecoder().raw_decode(output[output.index("{") :])[0]
                stacks = [line.rsplit(" ", 1) for line in Path(folder, "gil").read_text().splitlines()]
                held = (
                    sum(
                        int(n)
                        for stack, n in stacks
                        if ("__next__" in stack or "_work (" in stack) and "_list (" not in stack
                    )
                    / 200
                )
                cpu = report["hosts"][0]["cpu_seconds"]
                print(
                    f"{name}: GIL held for {held / cpu:.0%} of the CPU time; "
                    f"ceiling {report['tokens'] / held / 1e6:.1f}M tokens/s"
                )

    def sources(self):
        """Twenty sources beside one, on the same documents."""
        mixture = {path.stem: {"path": str(path), "weight": 1} for path in (self.corpus / "sources").iterdir()}
        common = "stop_criterion=cycle_forever", "--steps=800"
        runs = [
            (self.benchmark(f"mixture={json.dumps(mixture)}", *common), self.benchmark(self.files("sources"), *common))
            for _ in range(self.repeats)
        ]
        for key in ("tokens_per_second", "time_to_first_batch_s"):
            print(f"20 sources over 1, {key}: {statistics.median(many[key] / one[key] for many, one in runs):.2f}")
        print(f"20 sources, peak memory: {max(many['hosts'][0]['peak_memory_bytes'] for many, _ in runs) / 1e6:.0f} MB")

    def hosts(self):
        """Two and four hosts beside a simulated trainer, across epochs, a jump in weight and a tiny cycling source."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tiny.txt").write_text("One short document.\nAnd another.\n")
            first, second = sorted((self.corpus / "sources").iterdir())[:2]
            mixture = {"a": {"path": str(first), "weight": 1}, "b": {"path": str(second), "weight": {0: 0, 200: 9}}}
            mixture["tiny"] = {"path": f"{folder}/tiny.txt", "weight": 0.1}
            for hosts in (1, 2, 4):
                keys = f"mixture={json.dumps(mixture)}", "stop_criterion=cycle_forever", "expansion_factor_real_data=2"
                report = self.benchmark(*keys, f"--hosts={hosts}", "--step-time=0.1", "--steps=300")
                times = {
                    key: {k: round(v, 1) for k, v in report[key].items()} for key in ("next_call_ms", "step_time_ms")
                }
                print(
                    f"{hosts} hosts: {times}, {report['synchronous_exchanges_after_warm_up']} synchronous after step 20"
                )

    def gcs(self):
        """Requests and bytes as the fake server counts them, and the speed with 50 ms added to each request."""
        for folder in ("text", "tfrecord", "parquet", "jsonl"):
            remote = f"grain_train_files=gs://{self.corpus.name}/{folder}"
            self.server.set_faults()
            self.benchmark(remote)
            log, size = self.server.take_log(), sum(path.stat().st_size for path in (self.corpus / folder).iterdir())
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
                    results.append(f"{time.perf_counter() - start:.2f} s, {len(json.dumps(state)):,} bytes")
            print(f"{folder}: at 1% {results[0]}; at 95% {results[1]}")

    def scale(self):
        """Ten times the data: one gzip file, one row group, and many files. Ids, so that reading sets the pace."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        ids = np.concatenate([np.load(path) for path in sorted((self.corpus / "npy").iterdir())])[:25_000_000]
        rows = ids.astype("i4").reshape(-1, 500)
        lines = [json.dumps({"text": row}, separators=(",", ":")).encode() + b"\n" for row in rows[:42000].tolist()]
        member = gzip.compress(b"".join(lines), 1)
        column = pa.FixedSizeListArray.from_arrays(rows.ravel(), 500).cast(pa.list_(pa.int32()))

        def write(name, folder, times):
            if name == "gzip":
                (folder / "a.jsonl.gz").write_bytes(member * times)
            elif name == "row group":
                table = pa.table({"text": pa.chunked_array([column] * times)})
                pq.write_table(table, folder / "a.parquet", row_group_size=len(table), use_dictionary=False)
            else:
                for i in range(1000 * times):
                    (folder / f"{i}.jsonl").write_bytes(b"".join(lines[i % 1000 * 40 :][:40]))

        for name in ("gzip", "row group", "files"):
            for times in (1, 10):
                folder = Path(tempfile.mkdtemp())
                write(name, folder, times)
                process, opened = (
                    psutil.Popen(self.command(f"grain_train_files={folder}", IDS), stdout=subprocess.PIPE),
                    0,
                )
                memory = 0
                while process.poll() is None:
                    with contextlib.suppress(psutil.Error):
                        opened, memory = max(opened, process.num_fds()), max(memory, process.memory_info().rss)
                    time.sleep(0.1)
                report = json.load(process.stdout)
                print(
                    f"{name} x{times}: {report['tokens'] / 1e6:.0f}M tokens, {report['seconds']:.1f} s, "
                    f"{memory / 1e6:.0f} MB, {opened} descriptors"
                )
                shutil.rmtree(folder)


def main():
    names = ["limits", "flat", "gil", "sources", "hosts", "gcs", "resume", "scale"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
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
