"""The real schedule and feed over made-up windows, with no files and no JAX."""

import random
from fractions import Fraction

import numpy as np

from input_pipeline.batch_sizes import Batching
from input_pipeline.config.weights import parse_weight
from input_pipeline.feed.feed import Course, Feed, Progress
from input_pipeline.feed.links import Alone
from input_pipeline.meter import Meter
from input_pipeline.schedule.schedule import Position, Rules, Schedule
from input_pipeline.schedule.stream import Place, Stream
from input_pipeline.summary import Summary


class World(dict):
    """Summaries by key. A source is a list of runs, and a run is a list of its windows' row counts."""

    def __init__(self, sources, densities=None):
        self.sources, self.densities = sources, densities or [1] * len(sources)

    def __missing__(self, key):
        source, _, run, window = key
        windows = self.sources[source][run]
        rows = windows[window] if window < len(windows) else 0
        return Summary(rows, rows * self.densities[source], rows, 1 + rows, int(window >= len(windows) - 1))

    def size(self, source):
        return sum(map(sum, self.sources[source]))

    def streams(self, weights=None, repetitions=None, linear=False):
        return [
            Stream(
                f"s{i}",
                len(runs),
                self.size(i),
                weight=None if repetitions else parse_weight(weights[i] if weights else 1, "weight", linear),
                repetitions=Fraction(str(repetitions[i])) if repetitions else None,
                run_windows=len(runs[0]),
            )
            for i, runs in enumerate(self.sources)
        ]

    def start(self):
        return Position(tuple(Place(salt) for salt in range(len(self.sources))))


def cut(rows, window=7, windows_per_run=2):
    windows = [min(window, rows - start) for start in range(0, rows, window)]
    return [windows[start : start + windows_per_run] for start in range(0, len(windows), windows_per_run)]


def realistic(runs, windows_per_run, seed=0):
    rng = random.Random(seed)
    return [[rng.randint(170, 260) for _ in range(windows_per_run)] for _ in range(runs)]


def play(world, streams, rows, position=None, steps=10**9, **rules):
    """Batches of (source, epoch, run, window, row), in their order in the batch, and the position after them."""
    schedule, position, batches = (
        Schedule(streams, Rules(Batching(rows, rows), **rules), world),
        position or world.start(),
        [],
    )
    while len(batches) < steps:
        position, step = schedule.advance(position)
        if not step.takes:
            break
        taken = [(*key, first + i) for key, first, count in step.takes for i in range(count)]
        batches.append([row for _, row in sorted(zip(step.places.tolist(), taken, strict=True))])
    return batches, position


class InstantReaders(Alone):
    """Stands for the readers of a whole cluster, whose windows are done at once, and notes the fullest slab."""

    def __init__(self, world, readers, width):
        super().__init__(width)
        self.world, self.readers, self.fullest, self.requested = world, list(range(1, readers + 1)), [], []

    def summary(self, key):
        return self.world[key]

    def request(self, key):
        self.requested.append(key)

    def wait(self, keys, seconds):
        return []

    def drop(self, key):
        pass

    def keep_runs(self, runs):
        pass

    def slab(self, rows, most, mine):
        self.fullest.append(most)
        return np.empty(0)


def simulated_feed(world, streams, rows, readers=1, width=2048, **rules):
    cluster, meter = InstantReaders(world, readers, width), Meter()
    progress = Progress(world.start(), np.zeros((len(streams), 4), np.int64))
    feed = Feed(streams, Rules(Batching(rows, rows), **rules), Course(), progress, 0, cluster, cluster, cluster, meter)
    feed.ledger.is_mine = lambda key: True
    return feed, cluster, meter
