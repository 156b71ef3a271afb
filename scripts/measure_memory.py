"""A reader's peak of memory with its workers, and how full its rows are, on data that strains it.

    python -m scripts.measure_memory CORPUS --tokenizer tokenizer.llama2 [name ...]

CORPUS comes from scripts/make_corpus.py. A large source is many hard links to one file. Rows are
2,048 tokens.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import input_pipeline as ip
from input_pipeline._src.formats import make_index

IDS = "tokenize_train_data=false"


class KeepOneIn100:
    many = 100

    def filter(self, record):
        return sum(record["text"][:40]) % self.many == 0


class KeepOneIn1000(KeepOneIn100):
    many = 1000


class Captions(ip.Task):
    fields = (ip.Field("image", (448, 448, 3), np.uint8, late=True),)

    def read(self, record, rng):
        return {
            "tokens": self.tokenizer.encode(record["query"]),
            "image": self.images(record["image"])[0],
        }

    def load(self, stored):
        return {"image": stored["image"].pixels((448, 448))}


def copies(first, count):
    for i in range(1, count):
        os.link(first, first.with_name(f"{i}{first.name}"))


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def documents(ids, count, **other_columns):
    edges = np.cumsum([0, *(20 + i * 7919 % 900 for i in range(count))], dtype=np.int32)
    column = pa.ListArray.from_arrays(edges, ids[: edges[-1]].astype("i4"))
    return pa.table(
        {"text": column} | {name: [value] * count for name, value in other_columns.items()}
    )


def cases(folder, texts, ids, corpus=None):
    """Each writes its files, and gives the steps to run and its keys."""

    def zstd(rows):
        (folder / "a.jsonl.zst").write_bytes(
            pa.compress(lines({"text": t} for t in texts), "zstd", asbytes=True)
        )
        copies(folder / "a.jsonl.zst", 1000)
        return 60_000 // rows + 10, f"global_batch_size={rows}"

    def parquet(rows):
        pq.write_table(
            pa.table({"text": texts[:38_000]}), folder / "a.parquet", row_group_size=19_000
        )
        copies(folder / "a.parquet", 500)
        return 60_000 // rows + 10, f"global_batch_size={rows}"

    def sources():
        (folder / "a.jsonl").write_bytes(lines({"text": text} for text in texts[:4000]))
        copies(folder / "a.jsonl", 1000)
        mixture = {path.stem: {"path": str(path), "weight": 1} for path in folder.iterdir()}
        (folder / "mixture.json").write_text(json.dumps(mixture))
        return 20, "grain_train_files=", f"mixture={folder}/mixture.json", "global_batch_size=256"

    def megatron():
        (folder / "a.bin").write_bytes(np.resize(ids, 100_000_000).tobytes())
        (folder / "a.idx").write_bytes(make_index(np.full(1_000_000, 100), ids.dtype))
        copies(folder / "a.bin", 200), copies(folder / "a.idx", 200)
        return 5, "data_shuffle=global", "global_batch_size=8"

    def blanks():
        data = b"".join(lines([{"text": text}]) + b"\n" * 300_000 for text in texts[:100])
        (folder / "a.jsonl.gz").write_bytes(gzip.compress(data, 1))
        return (100,)

    def huge():
        (folder / "a.jsonl").write_bytes(lines([{"text": " ".join(texts)[:30_000_000]}]))
        return (100,)

    def filtered(name):
        pq.write_table(documents(ids, 50_000), folder / "a.parquet", 5000)
        copies(folder / "a.parquet", 8)
        return 1000, IDS, f"train_transforms=[scripts.measure_memory.{name}]", "global_batch_size=1"

    def wide():
        (folder / "a.jsonl").write_bytes(lines(documents(ids, 600, html="x" * 500_000).to_pylist()))
        copies(folder / "a.jsonl", 4)
        return 1000, IDS, "global_batch_size=1"

    def long_rows():
        pq.write_table(documents(ids, 50_000), folder / "a.parquet", 5000)
        copies(folder / "a.parquet", 16)
        return 1000, IDS, "max_target_length=1000000", "global_batch_size=1"

    def long_text_rows():
        (folder / "a.jsonl.gz").write_bytes(
            gzip.compress(lines({"text": text} for text in texts[:500]), 1)
        )
        copies(folder / "a.jsonl.gz", 1000)
        return 1000, "max_target_length=1000000", "global_batch_size=1"

    def excluded():
        table = documents(ids, 50_000).append_column(
            "id", pa.array(f"doc-{i * 20_000}" for i in range(50_000))
        )
        pq.write_table(table, folder / "a.parquet", 5000)
        with (folder / "banned").open("w") as banned:
            banned.writelines(f"doc-{i}\n" for i in range(10_000_000))
        return (
            1000,
            IDS,
            f"grain_train_files={folder}/a.*",
            f"train_exclude={{column: id, values: {folder}/banned}}",
        )

    def images():
        copies(Path(shutil.copy(corpus / "images" / "part-00000.parquet", folder)), 200)
        mixture = f"mixture={{a: {{path: {folder}, task: scripts.measure_memory.Captions}}}}"
        return (
            12,
            "grain_train_files=",
            mixture,
            "global_batch_size=256",
            "data_memory_budget_mb=1000",
        )

    return {
        "images-256": images,
        "zstd-768": lambda: zstd(768),
        "zstd-4096": lambda: zstd(4096),
        "parquet-512": lambda: parquet(512),
        "parquet-4096": lambda: parquet(4096),
        "1000-sources": sources,
        "global-shuffle": megatron,
        "blank-lines": blanks,
        "huge-document": huge,
        "filter-1%": lambda: filtered("KeepOneIn100"),
        "filter-0.1%": lambda: filtered("KeepOneIn1000"),
        "unused-field": wide,
        "million-token-rows": long_rows,
        "million-token-text": long_text_rows,
        "exclusions": excluded,
    }


def report_of(*arguments):
    command = [sys.executable, "-m", "input_pipeline", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(cases(None, None, None)))
    parser.add_argument("--tokenizer", required=True)
    arguments = parser.parse_intermixed_args()
    paths = sorted((arguments.corpus / "jsonl").iterdir())
    texts = [json.loads(line)["text"] for path in paths for line in path.open()]
    ids = np.concatenate([np.load(path) for path in sorted((arguments.corpus / "npy").iterdir())])
    for name in arguments.names or cases(None, None, None):
        with tempfile.TemporaryDirectory() as folder:
            steps, *own = cases(Path(folder), texts, ids, arguments.corpus)[name]()
            keys = [
                "dataset_type=grain",
                f"grain_train_files={folder}",
                f"tokenizer_path={arguments.tokenizer}",
            ]
            keys += ["global_batch_size=32", *own]
            run = report_of("benchmark", *keys, f"--steps={steps}")
            workers = f"data_worker_processes={run['hosts'][0]['workers']}"
            plan = report_of("plan", *keys, workers, "--step-time=1")
        peak = run["hosts"][0]["peak_memory_bytes"]
        allowed = plan["per_reader"]["memory_bytes"]
        print(
            f"{name:20}{peak / 1e6:6.0f} MB, plan allows {allowed / 1e6:6.0f}; "
            f"fill {run['fill']:.1%}; {run['tokens_per_second'] / 1e6:.1f}M tokens/s, "
            f"first batch {run['time_to_first_batch_s']:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
