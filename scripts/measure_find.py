"""Measures what `find` costs early and late in a run that keeps checkpoints.

    python -m scripts.measure_find

It makes a long run of 8 rows a step, with a checkpoint every 500 steps. Then it finds documents
that were read near step 1,000 and near step 100,000. The search, which reads every record's id, is
timed apart from the tracing, which goes from a match to its step.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import input_pipeline as ip
from input_pipeline._src.replay import History, Query, find_checkpoints, search, trace
from input_pipeline._src.sources import ExcludedValues

ROWS = 8
ROW_LENGTH = 256
FILES = 32
SAVE_EVERY = 500
SOUGHT = 2  # documents near each step
STEPS_APART = 41


def write_data(folder, documents):
    """Each document fills a row, and its first token is its id."""
    for number, ids in enumerate(np.array_split(np.arange(documents, dtype=np.int32), FILES)):
        tokens = np.random.default_rng(number).integers(0, 1000, (len(ids), ROW_LENGTH), np.int32)
        tokens[:, 0] = ids
        offsets = np.arange(len(ids) + 1, dtype=np.int32) * ROW_LENGTH
        table = pa.table({"id": ids, "text": pa.ListArray.from_arrays(offsets, tokens.ravel())})
        pq.write_table(table, folder / f"part-{number:02}.parquet", row_group_size=1000)


def train(config, folder, steps):
    """Keeps checkpoints, and returns the id of each step's first row."""
    first_ids = []
    with ip.create_host_iterator(config)[0] as batches:
        for step in range(1, steps + 1):
            first_ids.append(int(next(batches)["inputs"][0, 0]))
            if step % SAVE_EVERY == 0 or step == steps:
                (folder / str(step)).mkdir(parents=True)
                state = json.dumps(batches.get_state())
                (folder / str(step) / "input_pipeline.json").write_text(state)
    return first_ids


def find(config, folder, document, step, steps):
    """Returns the seconds of the search and of all else, and the steps that were replayed."""
    start = time.perf_counter()
    history = History(config, find_checkpoints(str(folder), config), devices=None)
    search_start = time.perf_counter()
    query = Query({"id": ExcludedValues.of_values([str(document)])}, phrases=[], shown_columns=[])
    matches = search(history.today, query).matches
    search_s = time.perf_counter() - search_start
    traced = trace(history, matches, steps, on_batch=lambda: None)
    if traced.deliveries != [[(step, 0, 0, ROW_LENGTH)]]:
        raise SystemExit(f"Document {document} was at step {step}, not {traced.deliveries}.")
    return search_s, time.perf_counter() - start - search_s, traced.replayed_batches


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--late-step", type=int, default=100_000)
    late_step = parser.parse_args().late_step
    steps = late_step + SOUGHT * STEPS_APART
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(folder, documents=steps * ROWS * 11 // 10)
        config = ip.Config(
            dataset_type="grain",
            grain_train_files=f"{folder}/part-*",
            tokenize_train_data=False,
            global_batch_size=ROWS,
            max_target_length=ROW_LENGTH,
        )
        first_ids = train(config, folder / "run", steps)
        for near in (1000, late_step):
            results = [
                find(config, folder / "run", first_ids[step], step, steps)
                for step in range(near, near + SOUGHT * STEPS_APART, STEPS_APART)
            ]
            search_s, rest_s, replayed = map(statistics.median, zip(*results, strict=True))
            print(
                f"near step {near:,}: search {search_s:.2f} s, all else {rest_s:.2f} s, "
                f"{replayed:,} steps replayed",
                flush=True,
            )


if __name__ == "__main__":
    main()
