"""Shows what a config will do on a pod. It needs no devices, and reads a sample of each source."""

import argparse
import math

import numpy as np

from ..base import ConfigError
from ..config import (
    Config,
    Keys,
    batching_of,
    data_keys,
    load_config,
    per_device_size,
    resolve,
    sides_of,
    sizes_of,
)
from ..stream import (
    ListedSources,
    Sample,
    SingleHost,
    check_overlap,
    choose_readers,
    forecast,
    open_sides,
    predict_peak,
    sample_source,
)
from . import terminal

_HEADROOM = 2  # A reader should need half of what it has.
_MANY_EPOCHS, _MUCH_TRUNCATED = 4, 0.05
_BUCKET_REQUESTS = 5000  # a second, until GCS has scaled a bucket up
_HUB_REQUESTS = 10  # a second: the Hub's smallest quota is 3,000 in five minutes


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser)
    count: Keys = {"type": terminal.positive_int, "default": 1}
    parser.add_argument("--hosts", help="in all (default: 1)", **count)
    parser.add_argument("--devices-per-host", help="as JAX counts them (default: 1)", **count)
    parser.add_argument("--slices", help="of the pod (default: 1)", **count)
    parser.add_argument(
        "--step-time",
        type=terminal.positive_float,
        help="seconds; adds what a reader needs, and an expansion factor",
    )
    parser.add_argument(
        "--cores-per-host", type=terminal.positive_int, default=100, help="default: 100"
    )


def run(arguments: argparse.Namespace) -> None:
    config, hosts = load_config(*arguments.config), arguments.hosts
    if hosts % arguments.slices:
        raise ConfigError(f"--slices {arguments.slices} does not divide --hosts {hosts}.")
    devices = hosts * arguments.devices_per_host
    batching_of(config, devices, train=True)  # refuses a ramp-up that cannot be
    report: terminal.Report = {
        "hosts": hosts,
        "devices": devices,
        "readers": choose_readers(
            [h * arguments.slices // hosts for h in range(hosts)], config.expansion_factor_real_data
        ),
        "per_device_batch_size": per_device_size(config, devices),
        **sizes_of(config, devices, train=True)._asdict(),
        "global_batch_size_to_eval_on": sizes_of(
            config, devices, train=False
        ).global_batch_size_to_train_on,
        "sources": [],
        "warnings": [],
    }
    if report["global_batch_size_to_train_on"] % devices:
        report["warnings"].append(
            f"The batch does not divide by {devices} devices, so some will hold the same rows."
        )
    if data_keys(config):
        if config.steps < 1:
            raise ConfigError(
                f"steps={config.steps}, but plan needs to know how long the run is. Set it."
            )
        data, *evaluated = open_sides(
            [resolve(config, train, devices) for train in sides_of(config)], SingleHost()
        )
        check_overlap([data, *evaluated], SingleHost())
        samples = _samples(data.without_refusing_long_records())
        for side in evaluated:
            _samples(side)  # only to refuse here what would stop the pod
        report |= _sources(data, samples, config.steps)
        report["warnings"] += _warnings(report, config.steps)
        if arguments.step_time:
            report |= _needs(data, samples, report, arguments.step_time, arguments.cores_per_host)
    if arguments.json:
        terminal.print_json(report)
    else:
        _show(report, config, arguments.slices)


def _samples(data: ListedSources) -> list[Sample]:
    return [sample_source(data, index) for index in range(len(data.sources))]


def _sources(data: ListedSources, samples: list[Sample], steps: int) -> terminal.Report:
    schedule = data.settings.schedule
    outlook = forecast(data.scheduled, schedule, samples, steps)
    sources = [
        {
            "name": source.spec.name,
            "format": source.listing.format,
            "files": len(source.listing.files),
            "bytes": sum(file.size for file in source.listing.files),
            "estimated_tokens": round(sample.tokens * sample.epoch_rows),
            "share_of_rows": rows / max(sum(outlook.rows), 1),
            "epochs": rows / sample.epoch_rows,
            "runs_out_at_step": None if schedule.criterion == "cycle_forever" else runs_out,
            "truncated_fraction": sample.truncated / max(sample.tokens + sample.truncated, 1),
            "too_long_fraction": sample.too_long,
            "long_records": source.long_records,
        }
        for source, sample, rows, runs_out in zip(
            data.sources, samples, outlook.rows, outlook.runs_out, strict=True
        )
    ]
    return {"sources": sources, "data_ends_at_step": outlook.end and math.ceil(outlook.end - 1e-6)}


def _warnings(report: terminal.Report, steps: int) -> list[str]:
    warnings = []
    if report["data_ends_at_step"] is not None:
        warnings.append(
            f"The data ends near step {report['data_ends_at_step']:,}, before steps={steps}. "
            "Raise num_epoch or the repetitions, or change stop_criterion."
        )
    for source in report["sources"]:
        if source["epochs"] > _MANY_EPOCHS:
            warnings.append(
                f"{source['name']} is repeated {source['epochs']:,.1f} times. Lower its weight, or add data."
            )
        if source["long_records"] == "error" and source["too_long_fraction"]:
            warnings.append(
                f"{source['too_long_fraction']:.1%} of the records of {source['name']} are longer than a row, and "
                "the run will refuse them. Make the rows longer, or set long_records."
            )
        elif source["truncated_fraction"] > _MUCH_TRUNCATED:
            warnings.append(
                f"{source['name']} loses {source['truncated_fraction']:.0%} of its tokens to truncation. "
                "Longer rows, or long_records=split, keep them."
            )
    return warnings


def _needs(
    data: ListedSources, samples: list[Sample], report: terminal.Report, step_s: float, cores: int
) -> terminal.Report:
    rows, readers, hosts = (
        report["global_batch_size_to_train_on"],
        len(report["readers"]),
        report["hosts"],
    )
    shares = [source["share_of_rows"] for source in report["sources"]]
    row = Sample(*np.dot(shares, np.array(samples)).tolist())
    rate = rows / step_s
    needed = math.ceil(_HEADROOM * rate * max(row.cpu_s / cores, row.gil_s))
    factor = max(
        (e for e in range(1, hosts + 1) if hosts % e == 0 and hosts // e >= needed), default=1
    )
    if needed > readers:
        remedy = (
            f"Set expansion_factor_real_data={factor}"
            if needed <= hosts
            else "Run `input-pipeline prepare` first"
        )
        report["warnings"].append(
            f"This needs {needed} readers to be safe from waiting, and has {readers}. {remedy}."
        )
    if rate * row.requests > _BUCKET_REQUESTS:
        report["warnings"].append(
            f"{rate * row.requests:,.0f} requests a second is more than a new bucket serves."
        )
    on_hub = sum(
        share * sample.requests * rate
        for share, sample, source in zip(shares, samples, data.sources, strict=True)
        if source.listing.files[0].path.startswith("hf://")
    )
    if on_hub > _HUB_REQUESTS:
        report["warnings"].append(
            f"{on_hub:,.0f} requests a second may pass the Hub's quota, and the run would then wait for minutes at a "
            "time. Copy the data to a bucket, or run `input-pipeline prepare`."
        )
    per_reader = {
        "cores": rate * row.cpu_s / readers,
        "share_of_gil": rate * row.gil_s / readers,
        **predict_peak(data, samples, shares, readers, cores),
        "requests_per_second": rate * row.requests / readers,
        "bytes_per_second": rate * row.bytes / readers,
    }
    return {"per_reader": per_reader, "recommended_expansion_factor_real_data": factor}


def _show(report: terminal.Report, config: Config, slices: int) -> None:
    size, devices, hosts = report["per_device_batch_size"], report["devices"], report["hosts"]
    steps, expansion = config.gradient_accumulation_steps, max(config.expansion_factor_real_data, 1)
    micro = report["micro_batch_size_to_train_on"]
    loaded = f"{devices} devices x {max(size, 1):g} rows x {expansion:g} expansion x {steps} accumulation steps"
    lines = [
        ("micro batch", micro, f"{devices} devices x {size:g} rows"),
        (
            "trained rows",
            report["global_batch_size_to_train_on"],
            f"{micro} x {steps} accumulation steps",
        ),
        (
            "loaded rows",
            report["global_batch_size_to_load"],
            f"{loaded}, only with batch_layout=loaded",
        ),
        (
            "tokens a step",
            micro * steps * config.max_target_length,
            f"rows of {config.max_target_length}",
        ),
    ]
    terminal.print_table("Batch", ["", "", ""], lines)
    terminal.say(f"{len(report['readers'])} of {hosts} hosts read (R: reads, .: only receives)")
    readers, per_slice = set(report["readers"]), hosts // slices
    for first in (
        start + at for start in range(0, hosts, per_slice) for at in range(0, per_slice, 64)
    ):
        last = min(first + 64, (first // per_slice + 1) * per_slice)
        terminal.say(
            f"  {first:>5} "
            + "".join("R" if host in readers else "." for host in range(first, last))
        )
    terminal.say()
    if not report["sources"]:
        terminal.say("The config names no data, so its batches would be synthetic.")
    else:
        terminal.print_table(
            f"Sources over {config.steps:,} steps, estimated from a sample",
            ["name", "files", "bytes", "tokens", "of rows", "epochs", "runs out at", "too long"],
            [
                [
                    *(
                        s["name"],
                        s["files"],
                        terminal.short(s["bytes"]),
                        terminal.short(s["estimated_tokens"]),
                    ),
                    *(
                        f"{s['share_of_rows']:.1%}",
                        f"{s['epochs']:,.2f}",
                        s["runs_out_at_step"] or "-",
                    ),
                    f"{s['too_long_fraction']:.1%}",
                ]
                for s in report["sources"]
            ],
        )
    if needs := report.get("per_reader"):
        lines = [
            (
                "cores",
                f"{needs['cores']:.2f}",
                f"holding the GIL {needs['share_of_gil']:.0%} of the time",
            ),
            (
                "peak memory",
                f"{terminal.short(needs['memory_bytes'])}B",
                f"with {needs['workers']} workers; {terminal.short(needs['rows_bytes'])}B is rows and buffers",
            ),
            (
                "requests a second",
                f"{needs['requests_per_second']:.1f}",
                f"{terminal.short(needs['bytes_per_second'])}B a second",
            ),
        ]
        terminal.print_table("Each reader needs, on cores like this machine's", ["", "", ""], lines)
        terminal.say(
            f"Recommended: expansion_factor_real_data={report['recommended_expansion_factor_real_data']}"
        )
    for warning in report["warnings"]:
        terminal.say(f"Warning: {warning}", "yellow")
