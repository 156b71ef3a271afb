"""Compiles the exchange for a pod that is not here, and prints its collectives and memory as JSON.

    python -m scripts.compile_exchange --devices 256 --rows 16384 --length 4096 --expansion 4

The devices are CPU ones, four to a host, and `--run` checks the program on them. With
`--topology v5e:16x16` they are TPU ones, which needs `jax[tpu]` but no TPU. Run that under
`unshare -n`, since libtpu looks for a metadata server.
"""

import argparse
import json
import math
import os
import re
import socket
import types

import jax
import numpy as np

from input_pipeline._src.devices.collectives import struct_over
from input_pipeline._src.devices.exchange import DeviceExchange
from input_pipeline._src.devices.mesh import BatchAxes
from input_pipeline._src.devices.programs import BatchProgram
from input_pipeline._src.rows import CausalRows
from input_pipeline._src.stream import (
    DESTINATION,
    BatchRows,
    SlabLayout,
    choose_readers,
    status_size,
)

WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
COLLECTIVE = re.compile(
    r"= (.*?) (all-to-all|all-reduce|all-gather|reduce-scatter|collective-permute)(?:-start)?\("
)


def devices_and_hosts(arguments):
    jax.config.update("jax_platforms", "cpu")
    if not arguments.topology:
        jax.config.update("jax_num_cpu_devices", arguments.devices)
        return jax.devices(), np.arange(arguments.devices) // 4
    from jax.experimental import topologies

    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Run --topology under `unshare -n`.")
    os.environ.update(WITHOUT_A_TPU)
    options = {
        "chip_config_name": "default",
        "chips_per_host_bounds": (2, 2, 1),
        "num_slices": arguments.slices,
    }
    devices = topologies.get_topology_desc(
        platform="tpu", topology_name=arguments.topology, **options
    ).devices
    return devices, np.unique([device.process_index for device in devices], return_inverse=True)[1]


def collectives_of(text):
    """Lists the kind of each collective in a program, and the bytes of its result on one device."""
    found = []
    for result, kind in COLLECTIVE.findall(text):
        words = 0
        for shape in re.findall(r"32\[(.*?)\]", result):
            words += math.prod(int(size) for size in shape.split(",") if size)
        found.append((kind, 4 * words))
    return found


def check(exchange, program, hosts, status_words):
    """Returns whether each row arrives, in a fair step and in one with a single reader."""
    layout = program.layout
    rows = program.rows
    slab_rows = exchange.dealers[rows].routes.slab_rows
    compiled = exchange.compiled[rows]
    rng = np.random.default_rng(0)
    results = []

    def put(parts):
        return jax.device_put(
            parts.reshape(-1, parts.shape[-1]), struct_over(program.mesh, (1,), int).sharding
        )

    for readers in (hosts.readers, hosts.readers[-1:]):
        ids = rng.integers(1, 1000, (rows, layout.row_format.length))
        step = BatchRows(rows, np.resize(readers, rows), rng.permutation(rows))
        calls = exchange.dealers[rows].deal(step.hosts, step.destinations).calls.max() + 1
        slabs = np.zeros((calls, program.mesh.size, slab_rows, layout.words), np.int32)
        for reader in readers:
            hosts.index = reader
            destinations = step.destinations[step.hosts == reader]
            slab = exchange.new_slab(step, destinations)
            slab.rows[slab.slots, : ids.shape[1]] = ids[destinations]
            slab.rows[slab.slots, -1] = DESTINATION.to_words(destinations)
            parts = slab.rows.reshape(-1, 4, slab_rows, layout.words)
            slabs[: len(parts), hosts.hosts_of_devices.ravel() == reader] = parts
        arrived = put(np.zeros((program.mesh.size, program.shard_rows, layout.words), np.int32))
        for call in slabs:
            batch, arrived, _ = compiled(
                put(call), arrived, put(np.zeros((program.mesh.size, 2, status_words), "u4"))
            )
            jax.block_until_ready(arrived)
        expected = np.pad(ids, ((0, program.height - rows), (0, 0)), constant_values=-1)
        results.append(np.array_equal(batch["inputs"], expected))
    return all(results)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in {
        "devices": 16,
        "slices": 1,
        "copies": 1,
        "rows": 1024,
        "length": 4096,
        "expansion": 4,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--loaded", action="store_true", help="with MaxText's placeholder rows")
    parser.add_argument("--topology")
    parser.add_argument("--run", action="store_true")
    arguments = parser.parse_args()
    devices, owners = devices_and_hosts(arguments)
    shape = (arguments.slices, -1, arguments.copies)
    count = owners.max() + 1
    mesh = jax.sharding.Mesh(np.reshape(devices, shape), ("data", "fsdp", "model"))
    slices = [host * arguments.slices // count for host in range(count)]
    hosts = types.SimpleNamespace(
        hosts_of_devices=owners.reshape(shape),
        slices=slices,
        readers=choose_readers(slices, arguments.expansion),
        fewest_devices=4,
    )
    rows = arguments.rows
    layout = SlabLayout(CausalRows(arguments.length))
    status_words = status_size(1, rows)
    height = rows * arguments.expansion if arguments.loaded else rows
    program = BatchProgram(mesh, layout, BatchAxes(["data", "fsdp"], []), rows, height)
    exchange = DeviceExchange(hosts, layout, {rows: program}, status_words, "auto")
    compiled = exchange.compiled[rows]
    memory = compiled.memory_analysis()
    found = collectives_of(compiled.as_text())
    report = {
        "stages": exchange.dealers[rows].routes.stages,
        "loops": compiled.as_text().count(" while("),
        "collectives": found,
        "bytes": sum(size for _, size in found),
        "own_bytes": 4 * layout.words * program.shard_rows,
        "batch_bytes": 4 * layout.words * rows,
        "held_bytes": memory.argument_size_in_bytes,
        "peak_bytes": memory.argument_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.output_size_in_bytes,
    }
    if arguments.run:
        report["right"] = check(exchange, program, hosts, status_words)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
