"""Measures the loader alone. Run it on every host of a cluster, or start hosts with --hosts."""

import argparse
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base import DataError
from ..config import Config, load_config
from . import cluster, terminal
from .benchmark_tables import show_benchmark

_STAGES = ("read", "decode", "tokenize", "pack", "schedule", "exchange", "devices", "wait")
_STAGE_OF_SOURCE = re.compile(r"sources/(?P<source>.*)/seconds/(?P<name>\w+)", re.DOTALL)
_TRANSFORM_OF_SOURCE = re.compile(
    r"sources/(?P<source>.*)/transforms/(?P<name>\d+:[^/]*)/seconds", re.DOTALL
)
_MOST_DEFAULT_STEPS = 1000
_WARM_UP_STEPS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser)
    cluster.add_hosts(parser)
    parser.add_argument(
        "--steps", type=terminal.positive_int, help="at most; default: the key steps, up to 1,000"
    )
    parser.add_argument(
        "--step-time",
        type=terminal.positive_float,
        help="simulate a trainer with steps this long (s)",
    )


def run(arguments: argparse.Namespace) -> int:
    config = load_config(*arguments.config)
    cluster.check_hosts(arguments)
    status = cluster.relaunch(arguments)
    if status is not None:
        return status
    steps = _MOST_DEFAULT_STEPS
    if arguments.steps:
        steps = arguments.steps
    elif config.steps > 0:
        steps = min(config.steps, _MOST_DEFAULT_STEPS)
    report = measure(config, steps, arguments.step_time or 0, show_progress=not arguments.json)
    if report and arguments.json:
        terminal.print_json(report)
    elif report:
        show_benchmark(report, _WARM_UP_STEPS)
    return 0


@dataclass
class _Timings:
    """Each list has an entry for each batch."""

    in_next_s: list[float] = field(default_factory=list)
    until_ready_s: list[float] = field(default_factory=list)  # from the call of `next`
    ready_at: list[float] = field(default_factory=list)
    stats_after_warm_up: dict[str, float] | None = None


def measure(
    config: Config, steps: int, step_time: float, show_progress: bool
) -> terminal.Report | None:
    """Returns the report, on the first host. The clock starts before the iterator exists."""
    from ..devices import DataIterator, DeviceTransport, create_data_iterator, create_mesh

    mesh = create_mesh(config)
    hosts = DeviceTransport(mesh)
    hosts.choose_readers(config.expansion_factor_real_data)
    with terminal.progress_bar(show_progress and hosts.index == 0) as bar:
        start = time.perf_counter()
        cpu_before = time.process_time()
        train, _ = create_data_iterator(config, mesh)
        timings = _time_batches(
            train, iter(bar.track(range(steps), description="batches")), step_time
        )
        cpu_s = time.process_time() - cpu_before
        stats = train.stats()
        own_stats = train.stats(this_host=True)
        diagnosis = None
        if isinstance(train, DataIterator):
            diagnosis = train.diagnose(elapsed_s=time.perf_counter() - start)
        children_before = _cpu_of_ended_children()
        train.close()
        workers_cpu_s = _cpu_of_ended_children() - children_before
    if not timings.ready_at:
        raise DataError(
            "The data ended before the first batch. Lower the batch size, or turn drop_remainder "
            "off."
        )

    own = {
        "host": hosts.processes[hosts.index],
        "reader": hosts.index in hosts.readers,
        "workers_cpu_seconds": workers_cpu_s,
        "cpu_seconds": cpu_s,
        **_figures_of_host(own_stats),
        "slowest": diagnosis and diagnosis._asdict() | {"text": str(diagnosis)},
    }
    report = {
        "platform": mesh.devices.flat[0].platform,
        "dataset_type": config.dataset_type,
        "devices": mesh.size,
        "steps": len(timings.ready_at),
        "data_ended": len(timings.ready_at) < steps,
        **_rates(timings, stats, start),
        "hosts": hosts.gather(own),
    }
    if step_time:
        waited_s = sum(timings.until_ready_s[1:])
        after_first_s = timings.ready_at[-1] - timings.ready_at[0]
        report |= {"waiting_s": waited_s, "waiting_fraction": waited_s / max(after_first_s, 1e-9)}
    if hosts.index != 0:
        return None
    return report


def _figures_of_host(stats: terminal.Report) -> terminal.Report:
    """Arranges a host's flat `stats(this_host=True)` for the report."""
    counts = ("requests", "bytes", "retries", "hedged_reads", "workers", "peak_memory_bytes")
    sources: dict[str, terminal.Report] = {}
    for key, seconds in stats.items():
        stage = _STAGE_OF_SOURCE.fullmatch(key)
        transform = _TRANSFORM_OF_SOURCE.fullmatch(key)
        if stage:
            sources.setdefault(stage["source"], {"transforms": {}})[stage["name"]] = seconds
        elif transform:
            own = sources.setdefault(transform["source"], {"transforms": {}})
            own["transforms"][transform["name"]] = seconds
    return {
        **{name: int(stats.get(name, 0)) for name in counts},
        "steps_ahead": stats.get("steps_ahead"),
        "tokenizer_backend": stats.get("tokenizer_backend"),
        "tokenizer_backend_reason": stats.get("tokenizer_backend_reason"),
        "stage_seconds": {stage: stats.get(f"seconds/{stage}", 0.0) for stage in _STAGES},
        "stage_cpu_seconds": {stage: stats.get(f"cpu/{stage}", 0.0) for stage in _STAGES},
        "source_seconds": sources,
    }


def _time_batches(train: Any, steps: Iterator[int], step_time: float) -> _Timings:
    import jax

    timings = _Timings()
    for step in steps:
        called_at = time.perf_counter()
        batch = next(train, None)
        if batch is None:
            break
        timings.in_next_s.append(time.perf_counter() - called_at)
        jax.block_until_ready(batch)
        ready_at = time.perf_counter()
        timings.ready_at.append(ready_at)
        timings.until_ready_s.append(ready_at - called_at)
        if step == _WARM_UP_STEPS:
            timings.stats_after_warm_up = train.stats()
        if step_time:
            time.sleep(step_time)
    return timings


def _cpu_of_ended_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _rates(timings: _Timings, stats: dict[str, float], start: float) -> terminal.Report:
    ready_at = timings.ready_at
    tokens = stats["tokens"]
    seconds = ready_at[-1] - start
    # The first and the last batches come from windows that were made ahead.
    quarter = len(ready_at) // 4
    middle_half = ready_at[quarter : len(ready_at) - quarter]
    steady_rate = None
    if len(middle_half) > 1:
        steady_rate = tokens / len(ready_at) / np.diff(middle_half).mean()
    exchanges = stats["synchronous_exchanges"]
    exchanges_in_warm_up = (timings.stats_after_warm_up or stats)["synchronous_exchanges"]
    return {
        "tokens": tokens,
        "seconds": seconds,
        "time_to_first_batch_s": ready_at[0] - start,
        "tokens_per_second": tokens / seconds,
        "steady_tokens_per_second": steady_rate,
        "step_time_ms": _percentiles_ms(timings.until_ready_s[1:]),
        "next_call_ms": _percentiles_ms(timings.in_next_s[1:]),
        "fill": tokens and 1 - stats["padding_fraction"],
        "synchronous_exchanges": exchanges,
        "synchronous_exchanges_after_warm_up": exchanges - exchanges_in_warm_up,
    }


def _percentiles_ms(seconds: list[float]) -> dict[str, float]:
    values = np.percentile(seconds or [0], [50, 90, 99, 100]) * 1e3
    return dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))
