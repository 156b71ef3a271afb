"""The real schedule and loop over made-up windows, with no files and no JAX."""

import random
from fractions import Fraction

import numpy as np

from input_pipeline._src.base import HostMetrics
from input_pipeline._src.config import Batching, ScheduleSettings
from input_pipeline._src.config.weights import parse_weight
from input_pipeline._src.rows import CausalRows
from input_pipeline._src.schedule import Position, Schedule, ScheduledSource, SourceProgress
from input_pipeline._src.state import Delivered
from input_pipeline._src.stream import NoExchange, SingleHost, SlabLayout, SourceChecks
from input_pipeline._src.stream.loop import HostLoop, Totals
from input_pipeline._src.stream.summaries import WindowSummaries
from input_pipeline._src.windows import WindowSummary


class World(dict):
    """Summaries by key. A source is a list of bundles, and a bundle lists its windows' rows."""

    def __init__(self, sources, densities=None):
        self.sources, self.densities = sources, densities or [1] * len(sources)

    def __missing__(self, key):
        source, _, _, bundle, window = key
        windows = self.sources[source][bundle]
        rows = windows[window] if window < len(windows) else 0
        return WindowSummary(
            rows, rows * self.densities[source], rows, 1 + rows, int(window >= len(windows) - 1)
        )

    def size(self, source):
        return sum(map(sum, self.sources[source]))

    def scheduled(self, weights=None, repetitions=None, linear=False):
        return [
            ScheduledSource(
                f"s{i}",
                len(bundles),
                self.size(i),
                weight=None
                if repetitions
                else parse_weight(weights[i] if weights else 1, "weight", linear),
                repetitions=Fraction(str(repetitions[i])) if repetitions else None,
                bundle_windows=len(bundles[0]),
            )
            for i, bundles in enumerate(self.sources)
        ]

    def start(self):
        return Position(
            tuple(SourceProgress(source_seed) for source_seed in range(len(self.sources)))
        )


def cut(rows, window=7, windows_per_bundle=2):
    windows = [min(window, rows - start) for start in range(0, rows, window)]
    return [
        windows[start : start + windows_per_bundle]
        for start in range(0, len(windows), windows_per_bundle)
    ]


def realistic(bundles, windows_per_bundle, seed=0):
    rng = random.Random(seed)
    return [[rng.randint(170, 260) for _ in range(windows_per_bundle)] for _ in range(bundles)]


def schedule_of(world, sources, rows, open_bundles=16, **settings):
    schedule = Schedule(sources, ScheduleSettings(Batching(rows, rows), **settings), open_bundles)
    schedule.summaries = world
    return schedule


def play(world, sources, rows, position=None, steps=10**9, **settings):
    """Returns batches of (source, epoch, bundle, window, row), and the position after them."""
    schedule, position, batches = (
        schedule_of(world, sources, rows, **settings),
        (position or world.start()).without_cached_summaries(),
        [],
    )
    while len(batches) < steps:
        position, step = schedule.advance(position)
        if step.is_end:
            break
        taken = [
            (*key[:2], *key[3:], row)
            for key, first, stop in step.taken()
            for row in range(first, stop)
        ]
        batches.append(
            [row for _, row in sorted(zip(step.destinations.tolist(), taken, strict=True))]
        )
    return batches, position


class InstantReaders(SingleHost, NoExchange):
    """Stands for a cluster's readers, whose windows are done at once. Notes the fullest slab."""

    def __init__(self, world, readers, width):
        super().__init__()
        self.layout = SlabLayout(CausalRows(width))
        self.world, self.readers, self.fullest, self.requested = (
            world,
            list(range(1, readers + 1)),
            [],
            [],
        )

    def summary(self, key):
        return self.world[key]

    def request(self, key):
        self.requested.append(key)

    def start(self, needed=()):
        pass

    def wait(self, keys, idle_since):
        return idle_since

    def fail_if_no_rows(self, key, since):
        pass

    def drop(self, key):
        pass

    def keep_bundles(self, bundles):
        pass

    def new_slab(self, rows, destinations):
        self.fullest.append(np.bincount(rows.hosts).max(initial=0))
        return np.empty(0)


def simulated_loop(world, sources, rows, readers=1, width=2048, **settings):
    cluster, metrics = InstantReaders(world, readers, width), HostMetrics()
    totals = Totals(world.start(), np.zeros((len(sources), len(Delivered._fields)), np.int64))
    loop = HostLoop(
        schedule=schedule_of({}, sources, rows, **settings),
        totals=totals,
        digest=0,
        summaries=WindowSummaries(cluster, cluster),
        exchange=cluster,
        metrics=metrics,
        checks=SourceChecks(cluster),
    )
    loop.summaries.is_mine = lambda key: True
    return loop, cluster, metrics
