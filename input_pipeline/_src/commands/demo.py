"""Runs four local hosts of which two read, resumes on two hosts, and compares the batches with an unbroken run's."""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..base import Json
from . import cluster, sample_data, terminal

_STEPS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="write the data and tokenizer here, to try them"
    )


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="input_pipeline_demo_") as scratch:
        terminal.say("Making a data set and a tokenizer from Python's standard library ...")
        data = sample_data.make(arguments.keep or Path(scratch))
        keys = [key for key in data if not key.startswith("grain_eval_files")]
        keys += ["global_batch_size=16", "max_target_length=512", "expansion_factor_real_data=2"]

        def stage(title: str, hosts: int, steps: int, state: Json = None) -> terminal.Report:
            terminal.say(title, "bold")
            job = Path(scratch, "job.json")
            job.write_text(json.dumps({"keys": keys, "steps": steps, "state": state}))
            if cluster.launch(["-m", __name__, str(job)], hosts):
                raise SystemExit("A host failed; its error is above.")
            result = json.loads(job.read_text())
            terminal.print_table(
                "", ["host", "role", "requests", "MB read", "rows received"], result["hosts"]
            )
            return result

        first = stage(
            f"Steps 0 to {_STEPS - 1} on 4 hosts, with expansion_factor_real_data=2", 4, _STEPS
        )
        size = len(json.dumps(first["state"]))
        rest = stage(
            f"The next {_STEPS} on 2 hosts, from one state of {size:,} bytes",
            2,
            _STEPS,
            first["state"],
        )
        unbroken = stage(f"All {2 * _STEPS} on 1 host, unbroken", 1, 2 * _STEPS)
    equal = sum(
        a == b for a, b in zip(first["digests"] + rest["digests"], unbroken["digests"], strict=True)
    )
    passed = equal == 2 * _STEPS
    terminal.say(
        f"{equal} of {2 * _STEPS} batches are identical to the unbroken run's.",
        "green" if passed else "red",
    )
    if arguments.keep:
        terminal.say(f"The keys for this data: {' '.join(data)} eval_interval=100")
    return 0 if passed else 1


def _host(job: Path) -> None:
    cluster.join()
    from jax.experimental.multihost_utils import process_allgather

    import input_pipeline as ip

    from ..devices import DeviceTransport

    task = json.loads(job.read_text())
    config = ip.load_config(*task["keys"])
    mesh = ip.create_mesh(config)
    train: Any = ip.create_data_iterator(config, mesh)[0]
    if task["state"]:
        train.set_state(task["state"])
    digests, received = [], 0
    for _ in range(task["steps"]):
        batch = next(train)
        received += sum(len(shard.data) for shard in batch["inputs"].addressable_shards)
        whole = process_allgather(batch, tiled=True)
        digests.append(
            hashlib.sha256(b"".join(whole[name].tobytes() for name in sorted(whole))).hexdigest()
        )
    hosts, totals = DeviceTransport(mesh), train.metrics.totals()
    hosts.choose_readers(config.expansion_factor_real_data)
    role = "reads" if hosts.index in hosts.readers else "receives"
    rows = hosts.gather(
        [
            hosts.index,
            role,
            int(totals.get("requests", 0)),
            f"{totals.get('bytes', 0) / 1e6:.1f}",
            received,
        ]
    )
    if hosts.index == 0:
        job.write_text(json.dumps({"digests": digests, "state": train.get_state(), "hosts": rows}))


if __name__ == "__main__":
    _host(Path(sys.argv[1]))
