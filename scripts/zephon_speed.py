"""Zephon 0.2.0 on JSON Lines: tokenized, packed into rows of 2,048 and batched by 32. `scripts.measure` runs this.

    python scripts/zephon_speed.py FOLDER TOKENIZER RUNNER PARALLELISM      # in an environment with zephon

Its speed leaves out the time to its first batch, and its batches stay in NumPy.
"""

import itertools
import json
import sys
import time

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

BATCHES, ROWS, LENGTH = 80, 32, 2048

if __name__ == "__main__":
    folder, tokenizer, runner, parallelism = sys.argv[1:]
    work = StaticMixtureWorkSource(
        datasets=[Dataset.from_path("a", folder)], mixture=MixtureSpec({"a": 1.0}), seed=0
    )
    pipeline = Pipeline(work).decode_text()
    pipeline = pipeline.tokenize(
        tokenizer_id=tokenizer,
        field="text",
        add_attention_mask=False,
        special_tokens="eos",
        parallelism=int(parallelism),
    )
    batches = iter(
        pipeline.pack_flat(LENGTH, algorithm="wrap").batch(ROWS).options(runner=runner)
    )  # Rows are full.
    next(batches)
    start = time.perf_counter()
    count = sum(1 for _ in itertools.islice(batches, BATCHES))
    print(
        json.dumps({"tokens_per_second": count * ROWS * LENGTH / (time.perf_counter() - start)}),
        flush=True,
    )
