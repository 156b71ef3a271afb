"""Measures the loader alone. Run it on every host of a cluster, or start local hosts with --hosts."""

import argparse
import os
import time

import numpy as np

from ..base import DataError, HostMetrics, peak_memory
from ..config import Config, load_config
from . import cluster, terminal

_STAGES = ("read", "decode", "tokenize", "pack", "schedule", "exchange", "devices", "wait")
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
    if (status := cluster.relaunch(arguments)) is not None:
        return status
    steps = arguments.steps or (min(config.steps, 1000) if config.steps > 0 else 1000)
    if report := measure(config, steps, arguments.step_time or 0, show_progress=not arguments.json):
        (terminal.print_json if arguments.json else _show)(report)
    return 0


def measure(
    config: Config, steps: int, step_time: float, show_progress: bool
) -> terminal.Report | None:
    """The report, on the first host. The clock starts before the iterator exists."""
    import jax

    from ..devices import DataIterator, DeviceTransport, create_data_iterator, create_mesh

    mesh = create_mesh(config)
    hosts = DeviceTransport(mesh)
    hosts.choose_readers(config.expansion_factor_real_data)
    calls, readies, ends, warm = [], [], [], None
    with terminal.progress_bar(show_progress and hosts.index == 0) as bar:
        task = bar.add_task("batches", total=steps)
        start, cpu = time.perf_counter(), time.process_time()
        train, _ = create_data_iterator(config, mesh)
        for step in range(steps):
            before = time.perf_counter()
            if (batch := next(train, None)) is None:
                break
            calls.append(time.perf_counter() - before)
            jax.block_until_ready(batch)
            ends.append(time.perf_counter())
            readies.append(ends[-1] - before)
            warm = train.stats() if step == _WARM_UP_STEPS else warm
            bar.advance(task)
            if step_time:
                time.sleep(step_time)
        cpu, stats = time.process_time() - cpu, train.stats()
        workers = (
            [peak_memory(process) for process in train.worker_ids()]
            if isinstance(train, DataIterator)
            else []
        )
        workers_cpu = -sum(os.times()[2:4])
        train.close()
        workers_cpu += sum(os.times()[2:4])  # A child's time counts once it has ended.

    if not readies:
        raise DataError(
            "The data ended before the first batch. Lower the batch size, or turn drop_remainder off."
        )
    first, end, middle = ends[0], ends[-1], ends[len(ends) // 4 : len(ends) - len(ends) // 4]
    totals = getattr(train, "metrics", HostMetrics()).totals()
    per_host = hosts.gather(
        {
            "host": hosts.processes[hosts.index],
            "reader": hosts.index in hosts.readers,
            "requests": int(totals.get("requests", 0)),
            "bytes": int(totals.get("bytes", 0)),
            "peak_memory_bytes": peak_memory() + sum(workers),
            "workers": len(workers),
            "workers_cpu_seconds": workers_cpu,
            "cpu_seconds": cpu,
            "stage_seconds": {stage: totals.get(f"seconds/{stage}", 0.0) for stage in _STAGES},
            "stage_cpu_seconds": {stage: totals.get(f"cpu/{stage}", 0.0) for stage in _STAGES},
        }
    )
    report = {
        "platform": mesh.devices.flat[0].platform,
        "dataset_type": config.dataset_type,
        "devices": mesh.size,
        "steps": len(readies),
        "data_ended": len(readies) < steps,
        "tokens": stats["tokens"],
        "seconds": end - start,
        "time_to_first_batch_s": first - start,
        "tokens_per_second": stats["tokens"] / (end - start),
        # The first and the last batches come from windows that were made ahead, so only the middle half counts.
        "steady_tokens_per_second": stats["tokens"] / len(ends) / np.diff(middle).mean()
        if middle[1:]
        else None,
        "step_time_ms": _percentiles(readies[1:]),
        "next_call_ms": _percentiles(calls[1:]),
        "fill": stats["tokens"] and 1 - stats["padding_fraction"],
        "synchronous_exchanges": stats["synchronous_exchanges"],
        "synchronous_exchanges_after_warm_up": stats["synchronous_exchanges"]
        - (warm or stats)["synchronous_exchanges"],
        "hosts": per_host,
    }
    if step_time:
        waited = sum(readies[1:])
        report |= {"waiting_s": waited, "waiting_fraction": waited / max(end - first, 1e-9)}
    return report if hosts.index == 0 else None


def _percentiles(seconds: list[float]) -> dict[str, float]:
    values = np.percentile(seconds or [0], [50, 90, 99, 100]) * 1e3
    return dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))


def _show(report: terminal.Report) -> None:
    def spread(key: str) -> str:
        return "  ".join(f"{name} {value:.2f}" for name, value in report[key].items())

    hosts = report["hosts"]
    lines = [
        ("first batch", f"{report['time_to_first_batch_s']:.2f} s"),
        ("tokens a second", f"{terminal.short(report['tokens_per_second'])}, start-up included"),
        ("until a batch is ready, ms", spread("step_time_ms")),
        ("in next(), ms", spread("next_call_ms")),
        ("rows filled", f"{report['fill']:.2%}"),
    ]
    if steady := report["steady_tokens_per_second"]:
        remark = (
            "over the middle half"
            if report["steps"] >= _READ_AHEAD_STEPS
            else "but a run this short overstates it"
        )
        lines.insert(2, ("steady tokens a second", f"{terminal.short(steady)}, {remark}"))
    if report["steps"] > _WARM_UP_STEPS:
        late = report["synchronous_exchanges_after_warm_up"]
        lines.append(
            ("times the data was late", f"{late}, after {_WARM_UP_STEPS} steps of warm-up")
        )
    if "waiting_s" in report:
        lines.append(
            (
                "trainer waited",
                f"{report['waiting_s']:.2f} s, {report['waiting_fraction']:.2%} of the time",
            )
        )
    title = f"{report['steps']:,} {report['dataset_type']} batches{', all that the data has' * report['data_ended']}; "
    title += f"hosts: {len(hosts)}, {report['platform']} devices: {report['devices']}"
    terminal.print_table(title, ["", ""], lines)
    rows = [
        (
            h["host"],
            "yes" if h["reader"] else "no",
            h["requests"],
            h["bytes"] / 1e6,
            h["peak_memory_bytes"] // 10**6,
            h["cpu_seconds"],
            h["workers"],
            h["workers_cpu_seconds"],
        )
        for h in hosts
    ]
    terminal.print_table(
        "",
        ["host", "reads", "requests", "MB read", "peak MB", "CPU s", "workers", "their CPU s"],
        rows,
    )
    sums = [
        [sum(host[key][stage] for host in hosts) for stage in _STAGES]
        for key in ("stage_seconds", "stage_cpu_seconds")
    ]
    terminal.print_table(
        "Summed over hosts and threads",
        ["stage", "seconds", "CPU seconds"],
        zip(_STAGES, *sums, strict=True),
    )
