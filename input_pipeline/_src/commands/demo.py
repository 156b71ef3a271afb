"""Runs four local hosts of which two read, and resumes on two hosts.

It then compares the batches with those of an unbroken run.
"""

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
        job = Path(scratch, "job.json")

        title = f"Steps 0 to {_STEPS - 1} on 4 hosts, with expansion_factor_real_data=2"
        first = _run_hosts(title, job, keys, hosts=4, steps=_STEPS)
        state_bytes = len(json.dumps(first["state"]))
        title = f"The next {_STEPS} on 2 hosts, from one state of {state_bytes:,} bytes"
        resumed = _run_hosts(title, job, keys, hosts=2, steps=_STEPS, state=first["state"])
        terminal.say(f"All {2 * _STEPS} in this process, unbroken and with no devices", "bold")
        unbroken = _digests_here(keys, steps=2 * _STEPS)

    pairs = zip(first["digests"] + resumed["digests"], unbroken, strict=True)
    equal = sum(1 for digest, expected in pairs if digest == expected)
    passed = equal == 2 * _STEPS
    terminal.say(
        f"{equal} of {2 * _STEPS} batches are identical to the unbroken run's.",
        style="green" if passed else "red",
    )
    if arguments.keep:
        terminal.say(f"The keys for this data: {' '.join(data)} eval_interval=100")
    return 0 if passed else 1


def _digests_here(keys: list[str], steps: int) -> list[str]:
    import input_pipeline as ip

    with ip.create_host_iterator(ip.load_config(*keys))[0] as train:
        return [_digest_of(next(train)) for _ in range(steps)]


def _digest_of(batch: dict[str, Any]) -> str:
    content = b"".join(batch[name].tobytes() for name in sorted(batch))
    return hashlib.sha256(content).hexdigest()


def _run_hosts(
    title: str, job: Path, keys: list[str], hosts: int, steps: int, state: Json = None
) -> terminal.Report:
    """Runs `_host` on local hosts, and prints what each did.

    The file `job` takes the orders to them, and brings their result back.
    """
    terminal.say(title, "bold")
    job.write_text(json.dumps({"keys": keys, "steps": steps, "state": state}))
    if cluster.launch(["-m", __name__, str(job)], hosts):
        raise SystemExit("A host failed; its error is above.")
    result = json.loads(job.read_text())
    header = ["host", "role", "requests", "MB read", "rows received"]
    terminal.print_table(title="", header=header, rows=result["hosts"])
    return result


def _host(job: Path) -> None:
    """Takes the batches that the job asks for, as one of its hosts."""
    cluster.join()
    from jax.experimental.multihost_utils import process_allgather

    import input_pipeline as ip

    from ..devices import DeviceTransport

    orders = json.loads(job.read_text())
    config = ip.load_config(*orders["keys"])
    mesh = ip.create_mesh(config)
    train: Any = ip.create_data_iterator(config, mesh)[0]
    if orders["state"]:
        train.set_state(orders["state"])
    digests = []
    received = 0
    for _ in range(orders["steps"]):
        batch = next(train)
        received += sum(len(shard.data) for shard in batch["inputs"].addressable_shards)
        digests.append(_digest_of(process_allgather(batch, tiled=True)))

    totals = train.metrics.totals()
    hosts = DeviceTransport(mesh)
    hosts.choose_readers(config.expansion_factor_real_data)
    role = "reads" if hosts.index in hosts.readers else "receives"
    requests = int(totals.get("requests", 0))
    megabytes = totals.get("bytes", 0) / 1e6
    rows = hosts.gather([hosts.index, role, requests, f"{megabytes:.1f}", received])
    if hosts.index == 0:
        job.write_text(json.dumps({"digests": digests, "state": train.get_state(), "hosts": rows}))


if __name__ == "__main__":
    _host(Path(sys.argv[1]))
