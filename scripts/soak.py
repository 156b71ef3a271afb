"""Kills and resumes a run over the faulty fake GCS again and again, and checks every batch against an unbroken run.

    python -m scripts.soak [--minutes 20] [--kills 20]

It starts on 4 hosts. Each kill is a SIGKILL to one host at a random moment, and each resume is from the last saved
state on 1 to 4 hosts. The last leg is on 4 hosts and takes a quarter of the time, to show whether memory is flat.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from input_pipeline._src.cli import cluster
from tests.support.fake_gcs import FakeGcs

SAVE_EVERY = 7
STEP_S = 0.02


def write_data(folder):
    from tests.support import data

    for i, ending in enumerate(("array_record", "jsonl.gz", "parquet", "tfrecord")):
        data.write_shards(folder / ending, ending, data.id_documents(4000, 4000 * i, 20, 600), 4, row_group=200)
    data.write(folder / "tiny" / "a.txt", data.text_documents(50))
    weights = {"array_record": {0: 4, 500: 1}, "jsonl.gz": 1, "parquet": {0: 0, 100: 2}, "tfrecord": 1, "tiny": 0.05}
    mixture = {name: {"weight": weight, "tokenize": name == "tiny"} for name, weight in weights.items()}
    return {"mixture": mixture, "tokenizer_path": data.train_sentencepiece(folder / "tokenizer.model")}


def open_sources(keys, root):
    from tests.support.loading import iterator

    mixture = {name: entry | {"path": f"{root}/{name}"} for name, entry in keys["mixture"].items()}
    fixed = {"stop_criterion": "cycle_forever", "global_batch_size": 12, "max_target_length": 512, "mixture": mixture}
    return iterator(**keys | fixed)


def host(folder, expansion):
    cluster.join()
    import jax

    from tests.support.hosts import whole
    from tests.support.loading import digests

    keys = json.loads((folder / "keys.json").read_text())
    train, first = open_sources(keys | {"expansion_factor_real_data": expansion}, "gs://data"), 0
    if (folder / "state.json").exists():
        train.set_state(state := json.loads((folder / "state.json").read_text()))
        first = state["step"]
    with (folder / f"log-{jax.process_index()}").open("a", buffering=1) as log:
        for step in itertools.count(first):
            log.write(f"{step} {digests(whole(train, 1))[0]} {psutil.Process().memory_info().rss}\n")
            if step % SAVE_EVERY == 0 and jax.process_index() == 0:
                (folder / "draft.json").write_text(json.dumps(train.get_state()))
                (folder / "draft.json").replace(folder / "state.json")
            time.sleep(STEP_S)


def lines_of(path):
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def leg(folder, hosts, rng, deadline):
    """Runs until a deadline that counts from its first batch, and returns host 0's lines."""
    before = len(lines_of(folder / "log-0"))
    processes = cluster.start(["-m", "scripts.soak", "--host", str(folder), str(rng.choice([1, 2]))], hosts)
    try:
        start = time.monotonic()
        while len(lines_of(folder / "log-0")) == before:
            if time.monotonic() > start + 300 or any(process.poll() is not None for process in processes):
                raise SystemExit("A leg gave no batch.")
            time.sleep(0.1)
        time.sleep(deadline(time.monotonic() - start))
        if any(process.poll() is not None for process in processes):
            raise SystemExit("A host died before it was killed.")
        rng.choice(processes).kill()
        time.sleep(rng.random() / 10)
    finally:
        cluster.stop(processes)
    return lines_of(folder / "log-0")[before:]


def soak(minutes, kills, seed=0):
    rng, seconds = random.Random(seed), 60 * minutes
    with tempfile.TemporaryDirectory() as name, contextlib.closing(FakeGcs(name)) as server:
        folder = Path(name)
        os.environ.update(server.environment())
        keys = write_data(folder / "data")
        (folder / "keys.json").write_text(json.dumps(keys))
        server.set_faults({"status": 429, "rate": 0.025}, {"status": 503, "rate": 0.025}, {"cut": True, "rate": 0.005})
        end = time.monotonic() + 0.75 * seconds
        for kill in range(kills):
            hosts, share = rng.randint(1, 4) if kill else 4, (end - time.monotonic()) / (kills - kill)
            lines = leg(folder, hosts, rng, lambda spent, share=share: rng.uniform(0.2, 1.8) * max(1, share - spent))
            print(f"kill {kill + 1}: {hosts} hosts gave steps {lines[0][0]} to {lines[-1][0]}", flush=True)
        memory = np.array([int(line[2]) for line in leg(folder, 4, rng, lambda spent: max(3, seconds / 4))])

        from tests.support.loading import digests, take

        logged = [line for path in folder.glob("log-*") for line in lines_of(path)]
        unbroken = open_sources(json.loads((folder / "keys.json").read_text()), folder / "data")
        expected = [digests(take(unbroken, 1))[0] for _ in range(max(int(line[0]) for line in logged) + 1)]
    _, early, _, late = (float(np.median(part)) for part in np.array_split(memory, 4))
    return {
        "steps": len(expected),
        "batches_checked": len(logged),
        "batches_wrong": sum(digest != expected[int(step)] for step, digest, _ in logged),
        "steps_missed": len(expected) - len({line[0] for line in logged}),
        "memory_mb": [round(early / 1e6), round(late / 1e6)],
    }


def main():
    if sys.argv[1:2] == ["--host"]:
        return host(Path(sys.argv[2]), int(sys.argv[3]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    result = soak(**vars(parser.parse_args()))
    print(json.dumps(result))
    early, late = result["memory_mb"]
    return int(bool(result["batches_wrong"] or result["steps_missed"] or late > 1.1 * early))


if __name__ == "__main__":
    raise SystemExit(main())
