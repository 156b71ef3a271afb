"""Runs the real schedule, choice of readers and routes for clusters that are too large to start.

    python -m scripts.simulate_cluster

The windows are simulated. Hosts have 4 devices, in slices of 64 hosts, and rows have 2,048 tokens.
Scheduling is the CPU time that every host spends on a step's look-ahead and decisions. Balance is
the fullest reader's rows in a step over a fair share.
"""

import dataclasses
import json

import numpy as np

from input_pipeline._src.commands.terminal import print_table
from input_pipeline._src.config.weights import nest, parse_weight
from input_pipeline._src.devices.routes import Cluster, plan_routes
from input_pipeline._src.sources import LayoutSizes, SourceIdentity
from input_pipeline._src.state import Delivered, SavedSource, State, codec
from input_pipeline._src.stream import choose_readers
from input_pipeline._src.windows import Recipe
from tests.support.simulation import World, realistic, simulated_loop

STEPS = 300
DEVICES = 4
LENGTH = 2048
CLUSTERS = [  # hosts, expansion, batch, sources, whether the weights are nested and move
    (64, 4, 1024, 1, False),
    (1024, 16, 4096, 100, False),
    (4096, 16, 16384, 20, False),
    (4096, 16, 16384, 20, True),
    (4096, 1, 16384, 20, True),
]


def moving_weights(sources):
    """Groups of five, in which every weight changes at every step."""

    def ramp(i):
        return parse_weight({0: 1 / (1 + i), 10 * STEPS: 1 + i % 3}, "weight", linear=True)

    return [
        weight
        for first in range(0, sources, 5)
        for weight in nest(ramp(first), [ramp(i) for i in range(5)])
    ]


def simulate(hosts, expansion, rows, sources, moving):
    slices = [host // 64 for host in range(hosts)]
    readers = choose_readers(slices, expansion)
    world = World([realistic(20000 // sources + 200, 8, seed) for seed in range(sources)])
    scheduled = world.scheduled([1 / (1 + i) for i in range(sources)])
    if moving:
        scheduled = [
            dataclasses.replace(s, weight=w)
            for s, w in zip(scheduled, moving_weights(sources), strict=True)
        ]
    loop, cluster, metrics = simulated_loop(
        world, scheduled, rows, len(readers), LENGTH, criterion="cycle_forever"
    )
    loop.next()
    at_first = loop.totals.synchronous_exchanges
    start_s = metrics.totals()["cpu/schedule"]
    for _ in range(STEPS):
        loop.next()

    row_bytes = 4 * cluster.layout.words
    devices = np.arange(hosts).repeat(DEVICES)[:, None]
    routes = plan_routes(Cluster(devices, slices, readers), rows, rows // len(devices), row_bytes)
    exchanged = sum(stage.peers * stage.capacity for stage in routes.stages) or rows
    identity = SourceIdentity(
        access="direct",
        exact_share='{"weight":[[0,0.0123]]}',
        files="f" * 16,
        sample="f" * 8,
        checksums="f" * 16,
        file_count=1024,
        bytes=10**12,
        reading={"format": "arrayrecord", "tokenize": True, "columns": "text"},
        tokenizer="f" * 16,
        revision="",
        weight="weight 0.0123",
    )
    position = loop.totals.position
    delivered = Delivered(10**9, 10**12, 10**10, 10**10)
    saved = {
        f"source_number_{i}": SavedSource(
            identity, progress, Recipe(LENGTH, 0, (), "split"), LENGTH, delivered
        )
        for i, progress in enumerate(position.sources)
    }
    state = codec.encode(State(position, {}, LayoutSizes(), rows, (), "", "{}", saved))
    balance = np.array(cluster.fullest) * len(readers) / rows
    return [
        hosts,
        len(readers),
        rows,
        f"{sources}, moving" if moving else str(sources),
        f"{balance.mean():.2f} / {balance.max():.2f}",
        f"{exchanged * row_bytes / 1e6:.1f}",
        f"{(metrics.totals()['cpu/schedule'] - start_s) / STEPS * 1e3:.1f}",
        loop.totals.synchronous_exchanges - at_first,
        f"{len(json.dumps(state)) / 1e3:.0f}",
    ]


if __name__ == "__main__":
    header = [
        "hosts",
        "readers",
        "batch",
        "sources",
        "balance, mean / worst",
        "MB of rows through a device",
        "scheduling, ms",
        "synchronous",
        "state, KB",
    ]
    print_table("", header, [simulate(*cluster) for cluster in CLUSTERS])
