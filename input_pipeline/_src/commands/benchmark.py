"""Measures the loader alone. Run it on every host of a cluster, or start hosts with --hosts."""

import argparse
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base import DataError, HostMetrics, peak_memory
from ..config import Config, load_config
from . import cluster, terminal

_STAGES = ("read", "decode", "tokenize", "pack", "schedule", "exchange", "devices", "wait")
_MOST_DEFAULT_STEPS = 1000
_WARM_UP_STEPS = 20
_READ_AHEAD_STEPS = 500  # A shorter run is mostly of rows that were made before its first batch.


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
        _show(report)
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
        worker_peaks = []
        if isinstance(train, DataIterator):
            worker_peaks = [peak_memory(process) for process in train.worker_ids()]
        children_before = _cpu_of_ended_children()
        train.close()
        workers_cpu_s = _cpu_of_ended_children() - children_before
    if not timings.ready_at:
        raise DataError(
            "The data ended before the first batch. Lower the batch size, or turn drop_remainder "
            "off."
        )

    totals = getattr(train, "metrics", HostMetrics()).totals()
    own = {
        "host": hosts.processes[hosts.index],
        "reader": hosts.index in hosts.readers,
        "requests": int(totals.get("requests", 0)),
        "bytes": int(totals.get("bytes", 0)),
        "peak_memory_bytes": peak_memory() + sum(worker_peaks),
        "workers": len(worker_peaks),
        "workers_cpu_seconds": workers_cpu_s,
        "cpu_seconds": cpu_s,
        "stage_seconds": {stage: totals.get(f"seconds/{stage}", 0.0) for stage in _STAGES},
        "stage_cpu_seconds": {stage: totals.get(f"cpu/{stage}", 0.0) for stage in _STAGES},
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


def _show(report: terminal.Report) -> None:
    hosts = report["hosts"]
    title = f"{report['steps']:,} {report['dataset_type']} batches"
    if report["data_ended"]:
        title += ", all that the data has"
    title += f"; hosts: {len(hosts)}, {report['platform']} devices: {report['devices']}"
    terminal.print_table(title, ["", ""], _summary_lines(report))
    terminal.print_table(
        "",
        ["host", "reads", "requests", "MB read", "peak MB", "CPU s", "workers", "their CPU s"],
        [_host_line(host) for host in hosts],
    )
    stages = [
        (
            stage,
            sum(host["stage_seconds"][stage] for host in hosts),
            sum(host["stage_cpu_seconds"][stage] for host in hosts),
        )
        for stage in _STAGES
    ]
    terminal.print_table(
        "Summed over hosts and threads", ["stage", "seconds", "CPU seconds"], stages
    )


def _summary_lines(report: terminal.Report) -> list[tuple[str, str]]:
    def percentiles(key: str) -> str:
        return "  ".join(f"{name} {value:.2f}" for name, value in report[key].items())

    lines = [
        ("first batch", f"{report['time_to_first_batch_s']:.2f} s"),
        ("tokens a second", f"{terminal.short(report['tokens_per_second'])}, start-up included"),
    ]
    steady = report["steady_tokens_per_second"]
    if steady:
        remark = "over the middle half"
        if report["steps"] < _READ_AHEAD_STEPS:
            remark = "but a run this short overstates it"
        lines.append(("steady tokens a second", f"{terminal.short(steady)}, {remark}"))
    lines += [
        ("until a batch is ready, ms", percentiles("step_time_ms")),
        ("in next(), ms", percentiles("next_call_ms")),
        ("rows filled", f"{report['fill']:.2%}"),
    ]
    if report["steps"] > _WARM_UP_STEPS:
        late = report["synchronous_exchanges_after_warm_up"]
        lines.append(
            ("times the data was late", f"{late}, after {_WARM_UP_STEPS} steps of warm-up")
        )
    if "waiting_s" in report:
        waited = f"{report['waiting_s']:.2f} s, {report['waiting_fraction']:.2%} of the time"
        lines.append(("trainer waited", waited))
    return lines


def _host_line(host: terminal.Report) -> tuple[object, ...]:
    return (
        host["host"],
        "yes" if host["reader"] else "no",
        host["requests"],
        host["bytes"] / 1e6,
        host["peak_memory_bytes"] // 10**6,
        host["cpu_seconds"],
        host["workers"],
        host["workers_cpu_seconds"],
    )
