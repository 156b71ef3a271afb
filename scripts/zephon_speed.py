"""Measures Zephon 0.2.0 on JSON Lines: tokenized, packed into rows of 2,048 and batched by 32.

    python scripts/zephon_speed.py FOLDER TOKENIZER RUNNER PARALLELISM

`scripts.measure` runs this, in an environment with zephon. The speed leaves out the time to the
first batch, and the batches stay in NumPy.
"""

import itertools
import json
import sys
import time

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

BATCHES = 80
ROWS = 32
LENGTH = 2048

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
    pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap")  # Rows are full.
    batches = iter(pipeline.batch(ROWS).options(runner=runner))
    next(batches)
    start = time.perf_counter()
    count = sum(1 for _ in itertools.islice(batches, BATCHES))
    seconds = time.perf_counter() - start
    print(json.dumps({"tokens_per_second": count * ROWS * LENGTH / seconds}), flush=True)
