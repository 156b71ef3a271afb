"""Measures `prepare` beside `datasets.map(num_proc=2)`, and at ten times the data.

    python -m scripts.measure_prepare CORPUS --tokenizer FILE_OR_FOLDER

CORPUS is from `scripts/make_corpus.py`. Larger inputs are copies of its JSON Lines files. Each run
is a process of its own with an empty cache, and is timed from its start to its end. `datasets`
tokenizes with `sentencepiece`, or with `transformers` if the tokenizer is a folder.
"""

import argparse
import functools
import gzip
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PROCESSES = 2
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
WITH_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # as an installed package has


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # the most that all its processes had resident at once
    tokens: int = 0
    map_seconds: float = 0  # of `datasets`, without its start and its loading of the files


@functools.cache
def load_encoder(tokenizer):
    """Returns a function from texts to their ids, with no special tokens."""
    if os.path.isdir(tokenizer):
        import transformers

        model = transformers.AutoTokenizer.from_pretrained(tokenizer)
        options = {"add_special_tokens": False, "return_attention_mask": False}
        return lambda texts: model(texts, **options)["input_ids"]
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=tokenizer)
    return functools.partial(model.encode, num_threads=1)


def tokenize(batch, tokenizer):
    return {"input_ids": load_encoder(tokenizer)(list(batch["text"]))}


def map_with_datasets(folder, tokenizer, cache):
    import datasets
    import pyarrow.compute as pc

    datasets.disable_progress_bars()
    files = sorted(map(str, Path(folder).iterdir()))
    loaded = datasets.load_dataset(
        "json", data_files=files, split="train", cache_dir=cache, num_proc=PROCESSES
    )
    start = time.perf_counter()
    mapped = loaded.map(
        tokenize,
        fn_kwargs={"tokenizer": tokenizer},
        batched=True,
        num_proc=PROCESSES,
        remove_columns=loaded.column_names,
    )
    seconds = time.perf_counter() - start
    tokens = pc.sum(pc.list_value_length(mapped.data["input_ids"])).as_py()
    print(json.dumps({"tokens": tokens, "map_seconds": seconds}))


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(arguments):
    """Runs Python with these arguments. Returns the run, and what it printed."""
    cpu_before = children_cpu_seconds()
    start = time.perf_counter()
    peak = 0
    command = [sys.executable, *map(str, arguments)]
    variables = os.environ | OFFLINE | WITH_BYTECODE
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - start
        printed = process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    cpu_seconds = children_cpu_seconds() - cpu_before
    return Run(seconds=seconds, cpu_seconds=cpu_seconds, megabytes=peak / 1e6), printed


def run_prepare(folder, tokenizer, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as output:
        keys = [f"grain_train_files={folder}", f"tokenizer_path={tokenizer}"]
        keys += ["add_bos=false", "add_eos=false", f"data_worker_processes={PROCESSES}"]
        run, _ = measure(["-m", "input_pipeline", "prepare", *keys, "--output", output])
        counts = json.loads(Path(output, "prepared.counts.json").read_text())
    return run._replace(tokens=counts["tokens"])


def run_datasets(folder, tokenizer, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        script = ["-m", "scripts.measure_prepare", folder, "--tokenizer", tokenizer]
        run, printed = measure([*script, "--datasets-cache", cache])
    return run._replace(**json.loads(printed.splitlines()[-1]))


def copies_of(files, count, folder):
    folder.mkdir()
    for number in range(count):
        for file in files:
            shutil.copyfile(file, folder / f"{number}-{file.name}")
    return folder


def one_compressed_file(member, count, folder):
    folder.mkdir()
    with open(folder / "all.jsonl.gz", "wb") as file:
        for _ in range(count):
            file.write(member)
    return folder


def show(name, run):
    print(
        f"{name:34} {run.tokens / 1e6:7.1f} M tokens {run.seconds:6.1f} s "
        f"{run.tokens / run.seconds / 1e6:5.1f} M/s {run.cpu_seconds:6.1f} CPU-s "
        f"{run.megabytes:6.0f} MB",
        flush=True,
    )


def median_and_range(ratios):
    return f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"


def compare(folder, tokenizer, pairs, scratch):
    whole = []
    only_map = []
    for _ in range(pairs):
        ours = run_prepare(folder, tokenizer, scratch)
        show("prepare", ours)
        theirs = run_datasets(folder, tokenizer, scratch)
        show("datasets: load_dataset and map", theirs)
        if ours.tokens != theirs.tokens:
            raise SystemExit("The two gave different numbers of tokens.")
        whole.append(theirs.seconds / ours.seconds)
        only_map.append(theirs.map_seconds / ours.seconds)
    print(f"prepare is {median_and_range(whole)} times as fast as load_dataset and map,")
    print(f"and {median_and_range(only_map)} times as fast as map alone.\n")


def scale(name, make_input, tokenizer, scratch):
    runs = []
    for count in (1, 10):
        folder = make_input(count, scratch / "scaled")
        runs.append(run_prepare(folder, tokenizer, scratch))
        show(f"{name}, {count} x the corpus", runs[-1])
        shutil.rmtree(folder)
    small, large = runs
    print(
        f"Ten times the data took {large.seconds / small.seconds:.1f} times the time, and "
        f"{large.megabytes / small.megabytes:.2f} times the memory.\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--files", type=int, help="take only so many of the corpus's files")
    parser.add_argument("--copies", type=int, default=4, help="of the corpus, beside datasets")
    parser.add_argument("--pairs", type=int, default=3, help="of runs beside datasets")
    parser.add_argument("--datasets-cache", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    tokenizer = arguments.tokenizer
    if arguments.datasets_cache:
        map_with_datasets(arguments.corpus, tokenizer, arguments.datasets_cache)
        return

    files = sorted((arguments.corpus / "jsonl").iterdir())[: arguments.files]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run_prepare(copies_of(files[:1], 1, scratch / "warm-up"), tokenizer, scratch)
        folder = copies_of(files, arguments.copies, scratch / "compared")
        compare(folder, tokenizer, arguments.pairs, scratch)
        scale("many files", functools.partial(copies_of, files), tokenizer, scratch)
        member = gzip.compress(b"".join(file.read_bytes() for file in files), compresslevel=1)
        scale("one .gz file", functools.partial(one_compressed_file, member), tokenizer, scratch)


if __name__ == "__main__":
    main()
