"""Runs a function of a test module on real `jax.distributed` processes."""

import importlib
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from input_pipeline._src.commands import cluster

ROOT = str(Path(__file__).parents[2])


def run_hosts(function, hosts, devices=1, environments=None, small=True, **arguments):
    """Returns each host's JSON result. `environments` has variables for each host."""
    # Each iterator compiles several programs, which is quicker without optimizations.
    variables = {"PYTHONPATH": ROOT, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, variables):
        job = {
            "module": function.__module__,
            "name": function.__name__,
            "arguments": arguments,
            "small": small,
            "environments": environments or [{}] * hosts,
        }
        Path(folder, "job.json").write_text(json.dumps(job))
        assert cluster.launch(["-m", __name__, folder], hosts, devices, timeout_s=300) == 0
        return [json.loads(Path(folder, f"{host}.json").read_text()) for host in range(hosts)]


def whole(batches, count=None):
    """As `take`, for arrays that span hosts."""
    from jax.experimental.multihost_utils import process_allgather

    return [process_allgather(batch, tiled=True) for batch in itertools.islice(batches, count)]


def outcome(call):
    """Returns the type and the message of what `call` raises, in a form that JSON can hold."""
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error)]
    return ["no error", ""]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1], "job.json").read_text())
    cluster.join()
    import jax

    os.environ.update(job["environments"][jax.process_index()])
    if job["small"]:
        from input_pipeline._src.stream import opening
        from tests.support.loading import SMALL

        opening.LayoutSizes = SMALL
    result = getattr(importlib.import_module(job["module"]), job["name"])(**job["arguments"])
    Path(sys.argv[1], f"{jax.process_index()}.json").write_text(json.dumps(result))
