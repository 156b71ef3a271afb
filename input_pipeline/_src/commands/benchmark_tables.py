"""Prints the report of `benchmark` for a person to read."""

import collections

from . import terminal
from .terminal import Report

_READ_AHEAD_STEPS = 500  # A shorter run is mostly of rows that were made before its first batch.
_SOURCE_STAGES = ("fetch", "decode", "tokenize", "pack")
_MOST_SHOWN_SOURCES = 10
_KEEPING_UP = 0.02  # A simulated trainer that waits less than this share of its time is served.


def show_benchmark(report: Report, warm_up_steps: int) -> None:
    hosts = report["hosts"]
    title = f"{report['steps']:,} {report['dataset_type']} batches"
    if report["data_ended"]:
        title += ", all that the data has"
    title += f"; hosts: {len(hosts)}, {report['platform']} devices: {report['devices']}"
    terminal.print_table(title, ["", ""], _summary_lines(report, warm_up_steps))
    _show_hosts(hosts)
    stages = [
        (
            stage,
            sum(host["stage_seconds"][stage] for host in hosts),
            sum(host["stage_cpu_seconds"][stage] for host in hosts),
        )
        for stage in hosts[0]["stage_seconds"]
    ]
    terminal.print_table(
        "Summed over hosts and threads", ["stage", "seconds", "CPU seconds"], stages
    )
    _show_sources(hosts)
    _show_advice(report, warm_up_steps)


def _summary_lines(report: Report, warm_up_steps: int) -> list[tuple[str, str]]:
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
    if report["steps"] > warm_up_steps:
        late = report["synchronous_exchanges_after_warm_up"]
        lines.append(("times the data was late", f"{late}, after {warm_up_steps} steps of warm-up"))
    if "waiting_s" in report:
        waited = f"{report['waiting_s']:.2f} s, {report['waiting_fraction']:.2%} of the time"
        lines.append(("trainer waited", waited))
    reader = next((host for host in report["hosts"] if host["tokenizer_backend"]), None)
    if reader:
        backend = f"{reader['tokenizer_backend']}: {reader['tokenizer_backend_reason']}"
        lines.append(("tokenizer", backend))
    return lines


def _show_hosts(hosts: list[Report]) -> None:
    work = [
        (
            host["host"],
            "yes" if host["reader"] else "no",
            host["peak_memory_bytes"] // 10**6,
            host["cpu_seconds"],
            host["workers"],
            host["workers_cpu_seconds"],
        )
        for host in hosts
    ]
    terminal.print_table("", ["host", "reads", "peak MB", "CPU s", "workers", "their CPU s"], work)
    reading = [
        (
            host["host"],
            host["requests"],
            host["bytes"] / 1e6,
            host["retries"],
            host["hedged_reads"],
            round(host["steps_ahead"]),
        )
        for host in hosts
        if host["steps_ahead"] is not None
    ]
    if reading:
        header = ["reader", "requests", "MB read", "retries", "hedged", "steps ahead"]
        terminal.print_table("", header, reading)


def _show_sources(hosts: list[Report]) -> None:
    """Shows the sources that took longest to compute, each with its transforms below it."""
    stages = collections.defaultdict[str, collections.Counter](collections.Counter)
    transforms = collections.defaultdict[str, collections.Counter](collections.Counter)
    for host in hosts:
        for name, seconds in host["source_seconds"].items():
            stages[name].update({stage: seconds.get(stage, 0.0) for stage in _SOURCE_STAGES})
            transforms[name].update(seconds["transforms"])
    names = sorted(stages, key=lambda name: stages[name]["fetch"] - stages[name].total())
    lines: list[list[object]] = []
    for name in names[:_MOST_SHOWN_SOURCES]:
        lines.append([name, *(float(stages[name][stage]) for stage in _SOURCE_STAGES)])
        for transform, seconds in transforms[name].items():
            _, _, class_name = transform.partition(":")
            lines.append([f"  {class_name}", "", seconds, "", ""])
    title = "Seconds by source"
    if len(names) > _MOST_SHOWN_SOURCES:
        title += f", the slowest {_MOST_SHOWN_SOURCES} of {len(names):,}"
    if lines:
        terminal.print_table(title, ["source", *_SOURCE_STAGES], lines)


def _show_advice(report: Report, warm_up_steps: int) -> None:
    diagnoses = [host["slowest"] for host in report["hosts"] if host["slowest"]]
    if not diagnoses:
        return
    if report.get("waiting_fraction", 1) < _KEEPING_UP:
        terminal.say("The loader keeps up with this trainer.", "bold")
        return
    if report["steps"] > warm_up_steps and not report["synchronous_exchanges_after_warm_up"]:
        terminal.say(
            "The data was ready for every step after the warm-up. What follows would shorten only "
            "the start, or matter only to a longer run."
        )
    slowest = max(diagnoses, key=lambda diagnosis: diagnosis["waited"])
    terminal.say(slowest["text"], "bold")
