"""Kills and resumes a run over the faulty fake GCS again and again, and checks every batch against an unbroken run.

    python -m scripts.soak [--minutes 20] [--kills 20]

It starts on 4 hosts. Each kill is a SIGKILL to one host at a random moment, and each resume is from the last saved
state on 1 to 4 hosts. Readers have a worker process, and in each leg one of those is killed too. Every other resume
changes the row length, a weight or the exclusions, and the unbroken run makes the same change at the same step. The
last leg is on 4 hosts and takes a quarter of the time, to show whether memory is flat.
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
    return {"mixture": mixture, "tokenizer_path": tokenizer, "max_target_length": 512}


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
            tiny["exclude"] = (
                None
                if tiny.get("exclude")
                else {"column": "id", "values": str(folder / "banned.txt")}
            )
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
    train, first = (
        open_sources(
            keys | {"expansion_factor_real_data": expansion, "data_worker_processes": 1},
            "gs://data",
        ),
        0,
    )
    if (folder / "state.json").exists():
        train.set_state(state := json.loads((folder / "state.json").read_text()))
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
    """Runs until a deadline that counts from its first batch. Returns each host's lines, and the workers it killed."""
    processes = cluster.start(
        ["-m", "scripts.soak", "--host", str(folder), str(rng.choice([1, 2]))], hosts
    )
    try:
        start = time.monotonic()
        while not lines_of(folder / "log-0"):
            if time.monotonic() > start + 300 or any(
                process.poll() is not None for process in processes
            ):
                raise SystemExit("A leg gave no batch.")
            time.sleep(0.1)
        time.sleep((seconds := deadline(time.monotonic() - start)) / 2)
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
    return lines, bool(workers)


def count_wrong(phases, root):
    """Each phase has its keys and the lines that were logged under them. It goes on from the one before it."""
    from tests.support.loading import digests, take

    firsts = [min(int(line[0]) for line in lines) for _, lines in phases]
    wrong, state = 0, None
    for (keys, lines), first, handover in zip(phases, firsts, [*firsts[1:], None], strict=True):
        with open_sources(keys, root) as unbroken:
            if state:
                unbroken.set_state(state)
            expected = {}
            for step in range(first, max(int(line[0]) for line in lines) + 2):
                if (
                    step == handover and step > first
                ):  # Otherwise no state was saved under these keys.
                    state = unbroken.get_state()
                [expected[step]] = digests(take(unbroken, 1))
        wrong += sum(digest != expected[int(step)] for step, digest, _ in lines)
    return wrong


def soak(minutes, kills, seed=0):
    rng, seconds = random.Random(seed), 60 * minutes
    with tempfile.TemporaryDirectory() as name, contextlib.closing(FakeGcs(name)) as server:
        folder = Path(name)
        os.environ.update(server.environment())
        phases, killed_workers = [(write_data(folder / "data"), [])], 0
        server.set_faults(
            {"status": 429, "rate": 0.025},
            {"status": 503, "rate": 0.025},
            {"cut": True, "rate": 0.005},
        )
        end = time.monotonic() + 0.75 * seconds
        for kill in range(kills + 1):
            if kill % 2:
                phases.append((changed(phases[-1][0], rng, folder / "data"), []))
            (folder / "keys.json").write_text(json.dumps(phases[-1][0]))
            if kill < kills:
                hosts, share = (
                    rng.randint(1, 4) if kill else 4,
                    (end - time.monotonic()) / (kills - kill),
                )
                lines, killed = leg(
                    folder,
                    hosts,
                    rng,
                    lambda spent, share=share: rng.uniform(0.2, 1.8) * max(1, share - spent),
                )
            else:
                lines, killed = leg(folder, 4, rng, lambda spent: max(3, seconds / 4))
            print(
                f"leg {kill + 1}: {len(lines)} hosts gave steps {lines[0][0][0]} to {lines[0][-1][0]}",
                flush=True,
            )
            phases[-1][1].extend(line for each in lines for line in each)
            killed_workers += killed
        wrong = count_wrong(phases, folder / "data")
    steps = [int(line[0]) for _, each in phases for line in each]
    _, early, _, late = (
        float(np.median(part)) for part in np.array_split([int(line[2]) for line in lines[0]], 4)
    )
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
    return int(bool(result["batches_wrong"] or result["steps_missed"] or late > 1.1 * early))


if __name__ == "__main__":
    raise SystemExit(main())
