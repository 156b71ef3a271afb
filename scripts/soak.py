"""Kills and resumes a run again and again, and checks every batch against an unbroken run.

    python -m scripts.soak [--minutes 20] [--kills 20]

It reads from a fake GCS whose requests may fail, be slow or stay silent, and starts on 4 hosts.
Each kill is a SIGKILL to one host at a random moment, and each resume is from the last saved state
on 1 to 4 hosts. Readers have a worker
process, and in each leg one of those is killed too. Every other resume changes the row length, a
weight or the exclusions, and the unbroken run makes the same change at the same step. The last leg
is on 4 hosts and takes a quarter of the time, to show whether memory is flat.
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

from input_pipeline._src.commands import cluster
from tests.support.fake_gcs import FakeGcs

SAVE_EVERY = 7
STEP_S = 0.02


def write_data(folder):
    from tests.support import data

    for i, ending in enumerate(("array_record", "jsonl.gz", "parquet", "tfrecord")):
        data.write_shards(
            folder / ending, ending, data.id_documents(4000, 4000 * i, 20, 600), 4, row_group=200
        )
    data.write(
        folder / "tiny" / "a.jsonl",
        [{"text": text, "id": i} for i, text in enumerate(data.text_documents(50))],
    )
    (folder / "banned.txt").write_text("3\n14\n15\n")
    weights = {
        "array_record": {0: 4, 500: 1},
        "jsonl.gz": 1,
        "parquet": {0: 0, 100: 2},
        "tfrecord": 1,
        "tiny": 0.05,
    }
    mixture = {
        name: {"weight": weight, "tokenize": name == "tiny"} for name, weight in weights.items()
    }
    tokenizer = data.train_sentencepiece(folder / "tokenizer.model")
    # The stored ids number the documents, so they are far above the tokenizer's.
    keys = {"tokenizer_path": tokenizer, "vocab_size": 1 << 20, "max_target_length": 512}
    return {"mixture": mixture} | keys


def changed(keys, rng, folder):
    keys = json.loads(json.dumps(keys))
    match rng.choice(["length", "weight", "exclusions"]):
        case "length":
            keys["max_target_length"] = rng.choice(
                [n for n in (256, 512, 1024) if n != keys["max_target_length"]]
            )
        case "weight":
            keys["mixture"]["tfrecord"]["weight"] = rng.uniform(0.2, 3)
        case "exclusions":
            tiny = keys["mixture"]["tiny"]
            if tiny.get("exclude"):
                tiny["exclude"] = None
            else:
                tiny["exclude"] = {"column": "id", "values": str(folder / "banned.txt")}
    return keys


def open_sources(keys, root):
    from tests.support.loading import iterator

    mixture = {name: entry | {"path": f"{root}/{name}"} for name, entry in keys["mixture"].items()}
    fixed = {"stop_criterion": "cycle_forever", "global_batch_size": 12, "mixture": mixture}
    return iterator(**keys | fixed)


def host(folder, expansion):
    cluster.join()
    import jax

    from tests.support.hosts import whole
    from tests.support.loading import digests

    keys = json.loads((folder / "keys.json").read_text())
    keys |= {"expansion_factor_real_data": expansion, "data_worker_processes": 1}
    train = open_sources(keys, "gs://data")
    first = 0
    if (folder / "state.json").exists():
        state = json.loads((folder / "state.json").read_text())
        train.set_state(state)
        first = state["step"]
    with (folder / f"log-{jax.process_index()}").open("a", buffering=1) as log:
        for step in itertools.count(first):
            log.write(
                f"{step} {digests(whole(train, 1))[0]} {psutil.Process().memory_info().rss}\n"
            )
            if step % SAVE_EVERY == 0 and jax.process_index() == 0:
                (folder / "draft.json").write_text(json.dumps(train.get_state()))
                (folder / "draft.json").replace(folder / "state.json")
            time.sleep(STEP_S)


def lines_of(path):
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def leg(folder, hosts, rng, deadline):
    """Runs some hosts until a deadline that counts from their first batch, and kills one.

    Returns each host's lines, and how many workers it killed.
    """
    processes = cluster.start(
        ["-m", "scripts.soak", "--host", str(folder), str(rng.choice([1, 2]))], hosts
    )
    try:
        start = time.monotonic()
        while not lines_of(folder / "log-0"):
            has_died = any(process.poll() is not None for process in processes)
            if has_died or time.monotonic() > start + 300:
                raise SystemExit("A leg gave no batch.")
            time.sleep(0.1)
        seconds = deadline(time.monotonic() - start)
        time.sleep(seconds / 2)
        workers = [
            worker for process in processes for worker in psutil.Process(process.pid).children()
        ]
        if workers:
            rng.choice(workers).kill()
        time.sleep(seconds / 2)
        if any(process.poll() is not None for process in processes):
            raise SystemExit("A host died before it was killed.")
        rng.choice(processes).kill()
        time.sleep(rng.random() / 10)
    finally:
        cluster.stop(processes)
    logs = sorted(folder.glob("log-*"))
    lines = list(map(lines_of, logs))
    for log in logs:
        log.unlink()
    return lines, min(len(workers), 1)


def count_wrong(phases, root):
    """Counts the logged batches that differ from those of an unbroken run.

    Each phase has its keys and the lines logged under them, and goes on from the one before.
    """
    from tests.support.loading import digests, take

    firsts = [min(int(line[0]) for line in lines) for _, lines in phases]
    wrong = 0
    state = None
    for (keys, lines), first, handover in zip(phases, firsts, [*firsts[1:], None], strict=True):
        with open_sources(keys, root) as unbroken:
            if state:
                unbroken.set_state(state)
            expected = {}
            for step in range(first, max(int(line[0]) for line in lines) + 2):
                # A handover at the first step means that no state was saved under these keys.
                if step == handover and step > first:
                    state = unbroken.get_state()
                [expected[step]] = digests(take(unbroken, 1))
        wrong += sum(digest != expected[int(step)] for step, digest, _ in lines)
    return wrong


def soak(minutes, kills, seed=0):
    rng = random.Random(seed)
    seconds = 60 * minutes
    with tempfile.TemporaryDirectory() as name, contextlib.closing(FakeGcs(name)) as server:
        folder = Path(name)
        os.environ.update(server.environment())
        phases = [(write_data(folder / "data"), [])]
        killed_workers = 0
        server.set_faults(
            {"status": 429, "rate": 0.025},
            {"status": 503, "rate": 0.025},
            {"cut": True, "rate": 0.005},
            {"delay": 10, "rate": 0.01},
            {"delay": 3600, "rate": 0.002},
        )
        end = time.monotonic() + 0.75 * seconds
        for kill in range(kills + 1):
            if kill % 2:
                phases.append((changed(phases[-1][0], rng, folder / "data"), []))
            (folder / "keys.json").write_text(json.dumps(phases[-1][0]))
            if kill < kills:
                hosts = rng.randint(1, 4) if kill else 4
                share = (end - time.monotonic()) / (kills - kill)
                lines, killed = leg(
                    folder,
                    hosts,
                    rng,
                    lambda spent, share=share: rng.uniform(0.2, 1.8) * max(1, share - spent),
                )
            else:
                lines, killed = leg(folder, 4, rng, lambda spent: max(3, seconds / 4))
            logged = [step for step, _, _ in lines[0]]
            span = f"{logged[0]} to {logged[-1]}"
            print(f"leg {kill + 1}: {len(lines)} hosts gave steps {span}", flush=True)
            phases[-1][1].extend(line for each in lines for line in each)
            killed_workers += killed
        wrong = count_wrong(phases, folder / "data")
    steps = [int(line[0]) for _, each in phases for line in each]
    quarters = np.array_split([int(memory) for _, _, memory in lines[0]], 4)
    early = float(np.median(quarters[1]))
    late = float(np.median(quarters[3]))
    return {
        "steps": max(steps) + 1,
        "changes": len(phases) - 1,
        "workers_killed": killed_workers,
        "batches_checked": len(steps),
        "batches_wrong": wrong,
        "steps_missed": max(steps) + 1 - len(set(steps)),
        "memory_mb": [round(early / 1e6), round(late / 1e6)],
    }


def main():
    if sys.argv[1:2] == ["--host"]:
        return host(Path(sys.argv[2]), int(sys.argv[3]))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    result = soak(**vars(parser.parse_args()))
    print(json.dumps(result))
    early, late = result["memory_mb"]
    has_failed = result["batches_wrong"] or result["steps_missed"] or late > 1.1 * early
    return 1 if has_failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
