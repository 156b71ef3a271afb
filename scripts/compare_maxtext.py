"""Runs MaxText 0.2.7's unmodified pipeline and ours on the same files, and prints the ratios.

    python -m scripts.compare_maxtext CORPUS [case ...]

Run it in an environment from scripts/setup_maxtext.sh. CORPUS comes from scripts/make_corpus.py.
Rows are 2,048 tokens, the batch is 32, and the tokenizer is Llama 2's. Each run is a new process.
MaxText gets its best grain_worker_count, and its speed leaves out the time to its first batch.
Our clock starts before the iterator exists, and runs for enough epochs to take about ten seconds.
Every epoch is read and tokenized anew.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from input_pipeline._src.config.other_keys import maxtext_folder
from tests.support.fake_gcs import FakeGcs

COMMON = ["dataset_type=grain", "per_device_batch_size=32", "max_target_length=2048"]
QUIET = [
    "enable_goodput_recording=false",
    "monitor_goodput=false",
    "enable_gcp_goodput_metrics=false",
    "enable_gcp_step_deviation_metrics=false",
    "enable_tensorboard=false",
    "enable_checkpointing=false",
    "log_config=false",
    "skip_jax_distributed_system=true",
    "hardware=cpu",
    "run_name=compare",
]
MEGATRON = ["grain_file_type=mmap_npy", "tokenize_train_data=false", "mmap_eod_id=2", "steps=1500"]
VISION = [  # One image a row, so that tokens a second are in proportion to images a second.
    "model_name=gemma3-4b",
    "use_multimodal=true",
    "use_sft=true",
    "sft_train_on_completion_only=true",
    "packing=false",
    "grain_file_type=parquet",
    "train_data_columns=[query,label]",
    "max_num_images_per_example=1",
    "per_device_batch_size=8",
    "tokenizer_path={tokenizers}/tokenizer.gemma3",
]
CASES = {  # folder, keys for both, keys for ours
    "text": ("text", [], ["num_epoch=3"]),
    "gemma": ("text", ["tokenizer_path={tokenizers}/tokenizer.gemma3"], ["num_epoch=3"]),
    "text-reference": ("text", [], ["tokenizer_backend=reference"]),
    "ids": ("ids", ["tokenize_train_data=false"], ["num_epoch=8"]),
    "parquet": ("parquet", ["grain_file_type=parquet"], ["num_epoch=3"]),
    "tfrecord": ("tfrecord", ["grain_file_type=tfrecord"], ["num_epoch=3"]),
    "mmap_npy": ("mmap", [*MEGATRON, "grain_train_files={scratch}|{corpus}/mmap"], []),
    "images": ("images", VISION, ["num_epoch=2"]),
}
MAXTEXT_BATCHES = 100


def maxtext_iterator(keys, gcs_files=()):
    """Returns a function that makes MaxText's iterator. It would list `gcs_files`."""
    import jax
    from maxtext.configs import pyconfig
    from maxtext.input_pipeline import input_pipeline_interface, multihost_dataloading
    from maxtext.utils import gcs_utils, maxtext_utils

    # Its iterators would signal every orphaned multiprocessing process on the machine,
    # whoever started it.
    multihost_dataloading._cleanup_orphaned_multiprocessing_processes = lambda *_, **__: None
    gcs_utils.gcs_glob_pattern = lambda pattern: gcs_files  # Kept off Google, it cannot list.
    config = pyconfig.initialize(
        ["", str(maxtext_folder() / "configs" / "base.yml"), *keys, *QUIET]
    )
    mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(config), config.mesh_axes)
    return lambda: input_pipeline_interface.create_data_iterator(config, mesh)[0]


def end_with_workers():
    """MaxText is slow to stop its workers. The tracker stays, to free their shared memory."""
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(worker.cmdline()):
                worker.kill()
    os._exit(0)


def measure_maxtext(keys):
    import jax
    import numpy as np

    make_iterator = maxtext_iterator(keys)
    start = time.perf_counter()
    train = make_iterator()
    jax.block_until_ready(next(train))
    first = time.perf_counter()
    segments = [
        jax.block_until_ready(next(train))["inputs_segmentation"] for _ in range(MAXTEXT_BATCHES)
    ]
    seconds = time.perf_counter() - first
    filled = np.array(segments) > 0
    return {
        "tokens_per_second": filled.sum() / seconds,
        "time_to_first_batch_s": first - start,
        "fill": filled.mean(),
    }


def run(command):
    """Returns the JSON that a process prints last, with the peak memory of it and its children."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen([sys.executable, *command], stdout=output, stderr=errors)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.25)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(f"{command} failed:\n{errors.read()[-3000:]}")
        output.seek(0)
        text = "\n" + output.read()
    result, _ = json.JSONDecoder().raw_decode(text[text.rindex("\n{") + 1 :])
    reported = [host["peak_memory_bytes"] for host in result.get("hosts", [])]
    return result | {"memory": max([peak, *reported])}


def compare(corpus, scratch, name, repeats, best_workers, candidates):
    folder, both, own = CASES[name]
    tokenizers = maxtext_folder() / "assets" / "tokenizers"
    keys = [
        *COMMON,
        f"grain_train_files={corpus / folder}/part-*",
        f"tokenizer_path={tokenizers}/tokenizer.llama2",
    ]
    keys += [key.format(corpus=corpus, scratch=scratch, tokenizers=tokenizers) for key in both]

    def theirs(workers):
        return run(
            ["-m", "scripts.compare_maxtext", "--maxtext", *keys, f"grain_worker_count={workers}"]
        )

    if len(candidates) == 1:
        best_workers[folder] = candidates[0]
    elif folder not in best_workers:
        speeds = {workers: theirs(workers)["tokens_per_second"] for workers in candidates}
        print(
            f"{folder}: MaxText by worker count:",
            {n: f"{speed / 1e6:.3f}M" for n, speed in speeds.items()},
        )
        best_workers[folder] = max(speeds, key=speeds.get)
    ours = [
        "-m",
        "input_pipeline",
        "benchmark",
        "--json",
        "--steps=100000",
        *sorted([*keys, *own], key=lambda word: word[0] != "-"),
    ]
    their_runs = []
    our_runs = []
    for _ in range(repeats):
        their_runs.append(theirs(best_workers[folder]))
        our_runs.append(run(ours))
    print_medians(name, f"MaxText, {best_workers[folder]} workers", their_runs)
    print_medians(name, "ours", our_runs)
    ratios = [
        our_run["tokens_per_second"] / their_run["tokens_per_second"]
        for their_run, our_run in zip(their_runs, our_runs, strict=True)
    ]
    spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{name:15}{'ratio':20}{statistics.median(ratios):6.2f} ({spread})", flush=True)


def print_medians(case, who, runs):
    def median(key):
        return statistics.median(each[key] for each in runs)

    print(
        f"{case:15}{who:20}{median('tokens_per_second') / 1e6:8.4f}M tokens/s, "
        f"first batch {median('time_to_first_batch_s'):.2f} s, "
        f"fill {median('fill'):.2%}, {median('memory') / 1e6:.0f} MB"
    )


def main():
    if sys.argv[1:2] == ["--maxtext"]:
        print("\n" + json.dumps(measure_maxtext(sys.argv[2:])), flush=True)
        end_with_workers()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--workers", type=int, nargs="+", default=range(os.cpu_count() + 2), help="counts to try"
    )
    arguments = parser.parse_intermixed_args()
    if not maxtext_folder():
        raise SystemExit("MaxText is not installed here. scripts/setup_maxtext.sh installs it.")
    with (
        contextlib.closing(FakeGcs(arguments.corpus)) as server,
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.environ.update(server.environment())  # so that no client can reach for Google
        best_workers = {}
        for name in arguments.cases or CASES:
            compare(
                arguments.corpus.resolve(),
                scratch,
                name,
                arguments.repeats,
                best_workers,
                arguments.workers,
            )


if __name__ == "__main__":
    main()
