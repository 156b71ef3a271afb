"""`auto` adds workers only where they would help."""

import types

import pytest

from input_pipeline._src.base import HostMetrics
from input_pipeline._src.workers import growth


@pytest.mark.parametrize(
    ("stage", "process_cores", "unfinished_jobs", "wanted"),
    [
        ("seconds/tokenize", 1, 100, [2, 4, 8, 14, 14]),
        ("seconds/read", 1, 100, [0] * 5),  # It waits for storage.
        ("seconds/tokenize", 15, 100, [0] * 5),  # The threads use all the cores.
        ("seconds/tokenize", 1, 3, [2, 4, 4, 4, 4]),  # It keeps up.
    ],
)
def test_the_workers_after_each_second(monkeypatch, stage, process_cores, unfinished_jobs, wanted):
    seconds = [0]
    clock = types.SimpleNamespace(
        monotonic=lambda: seconds[0], process_time=lambda: process_cores * seconds[0]
    )
    monkeypatch.setattr(growth, "time", clock)
    monkeypatch.setattr(growth, "usable_cores", lambda: 16)
    monkeypatch.setattr(growth, "usable_memory", lambda: 10**12)
    metrics = HostMetrics()
    auto = growth.Growth(processes=None)
    auto.note_backlog(unfinished_jobs, 0, metrics)
    found = []
    for _ in wanted:
        seconds[0] += 1
        metrics.add(**{stage: max(auto.wanted, 1)})
        auto.note_backlog(unfinished_jobs, auto.wanted, metrics)
        found.append(auto.wanted)
    assert found == wanted
