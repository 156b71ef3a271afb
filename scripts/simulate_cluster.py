"""Runs the real schedule and choice of readers over simulated windows, for clusters that are too large to start.

    python -m scripts.simulate_cluster

Hosts have 4 devices, and rows have 2,048 tokens. Scheduling is the CPU time that every host spends on a step's
look-ahead and decisions. Balance is the fullest reader's rows in a step over a fair share.
"""

import json

import numpy as np

from input_pipeline._src.cli.terminal import print_table
from input_pipeline._src.host import choose_readers, slab_sizes, status_size
from input_pipeline._src.schedule import codec
from input_pipeline._src.schedule.state import Delivered, SavedSource, SourceIdentity, State
from input_pipeline._src.windows.layout import Geometry
from tests.support.simulation import World, realistic, simulated_loop

STEPS, DEVICES, LENGTH = 300, 4, 2048
CLUSTERS = [  # hosts, expansion, batch, sources
    (64, 4, 1024, 1),
    (1024, 16, 4096, 1),
    (1024, 16, 4096, 100),
    (4096, 16, 16384, 20),
    (4096, 1, 16384, 20),
]


def simulate(hosts, expansion, rows, sources):
    readers = len(choose_readers([host // 64 for host in range(hosts)], expansion))
    world = World([realistic(20000 // sources + 200, 8, seed) for seed in range(sources)])
    scheduled = world.scheduled([1 / (1 + i) for i in range(sources)])
    loop, cluster, metrics = simulated_loop(world, scheduled, rows, readers, LENGTH, criterion="cycle_forever")
    loop.next()
    at_first = loop.totals.synchronous_exchanges
    for _ in range(STEPS - 1):
        loop.next()
    sizes = slab_sizes(rows, readers, DEVICES)
    used = [next(size for size in sizes if size * DEVICES >= most) for most in cluster.fullest]
    identity = SourceIdentity(
        "f" * 16, "f" * 8, 1024, 10**12, "arrayrecord text from text", "f" * 16, "", "weight 0.0123"
    )
    position, delivered = loop.totals.position, Delivered(10**9, 10**12, 10**10, 10**10)
    saved = {
        f"source_number_{i}": SavedSource(identity, progress, delivered) for i, progress in enumerate(position.sources)
    }
    state = codec.encode(State(position, {}, Geometry(), rows, (), "", saved))
    balance = np.array(cluster.fullest) * readers / rows
    return [
        *(hosts, readers, rows, sources, f"{balance.mean():.2f} / {balance.max():.2f}"),
        " ".join(f"{size}:{used.count(size) / STEPS:.0%}" for size in sorted(set(used))),
        f"{rows * (2 * LENGTH + 2) * 4 / 1e6:.0f} + {status_size(sources, rows) * 8 / 1e6:.2f}",
        f"{metrics.totals()['cpu/schedule'] / STEPS * 1e3:.1f}",
        loop.totals.synchronous_exchanges - at_first,
        f"{len(json.dumps(state)) / 1e3:.0f}",
    ]


if __name__ == "__main__":
    header = ["hosts", "readers", "batch", "sources", "balance, mean / worst", "slab rows a device: steps"]
    header += ["MB exchanged, rows + table", "scheduling, ms", "synchronous", "state, KB"]
    print_table("", header, [simulate(*cluster) for cluster in CLUSTERS])
