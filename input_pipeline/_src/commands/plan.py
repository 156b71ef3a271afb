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
    open_all_sources,
    reader_memory,
    sample_source,
)
from ..stream.stored_counts import exact_amount
from ..workers import most_workers
from . import terminal
from .plan_tables import show_plan

_HEADROOM = 2  # A reader should need half of what it has.
_CORES_FOR_THREADS = 0.25  # So little work does not hold up the trainer, even under its GIL.
_CORES_PER_HOST = 100
_MANY_EPOCHS = 4
_MUCH_TRUNCATED = 0.05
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
        "--cores-per-host",
        type=terminal.positive_int,
        help=f"with --step-time (default: {_CORES_PER_HOST})",
    )


def run(arguments: argparse.Namespace) -> None:
    config = load_config(*arguments.config)
    if arguments.hosts % arguments.slices:
        raise ConfigError(f"--slices {arguments.slices} does not divide --hosts {arguments.hosts}.")
    if arguments.cores_per_host and not arguments.step_time:
        raise ConfigError("--cores-per-host is for --step-time. Give that too, or remove it.")
    report = _describe_pod(config, arguments.hosts, arguments.devices_per_host, arguments.slices)
    if data_keys(config):
        data, samples = _sample(config, report["devices"])
        report |= _describe_sources(data, samples, config.steps)
        report["warnings"] += _warnings_of_sources(report, config.steps)
        if arguments.step_time:
            cores = arguments.cores_per_host or _CORES_PER_HOST
            _add_needs(report, data, samples, arguments.step_time, cores)
    if arguments.json:
        terminal.print_json(report)
    else:
        show_plan(report, config, arguments.slices)


def _describe_pod(
    config: Config, hosts: int, devices_per_host: int, slices: int
) -> terminal.Report:
    devices = hosts * devices_per_host
    batching_of(config, devices, train=True)  # refuses a ramp-up that cannot be
    training = sizes_of(config, devices, train=True)
    evaluation = sizes_of(config, devices, train=False)
    slice_of_host = [host * slices // hosts for host in range(hosts)]
    warnings = []
    if training.global_batch_size_to_train_on % devices:
        warnings.append(
            f"The batch does not divide by {devices} devices, so some will hold the same rows."
        )
    return {
        "hosts": hosts,
        "devices": devices,
        "readers": choose_readers(slice_of_host, config.expansion_factor_real_data),
        "per_device_batch_size": per_device_size(config, devices),
        **training._asdict(),
        "global_batch_size_to_eval_on": evaluation.global_batch_size_to_train_on,
        "sources": [],
        "warnings": warnings,
    }


def _sample(config: Config, devices: int) -> tuple[ListedSources, list[Sample]]:
    """Returns the training data and a sample of each source. It raises what would stop the pod."""
    if config.steps < 1:
        raise ConfigError(
            f"steps={config.steps}, but plan needs to know how long the run is. Set it."
        )
    settings = [resolve(config, train, devices) for train in sides_of(config)]
    data, *evaluated = open_all_sources(settings, SingleHost())
    check_overlap([data, *evaluated], SingleHost())
    samples = _sample_each(data.without_refusing_long_records())
    for evaluation in evaluated:
        if not any(sample.tokens for sample in _sample_each(evaluation)):
            raise ConfigError(
                "The holdout is too small to hold a record, so evaluation has no data. "
                "Raise holdout."
            )
    return data, samples


def _sample_each(data: ListedSources) -> list[Sample]:
    return [sample_source(data, index) for index in range(len(data.sources))]


def _describe_sources(data: ListedSources, samples: list[Sample], steps: int) -> terminal.Report:
    schedule = data.settings.schedule
    outlook = forecast(data.scheduled, schedule, samples, steps)
    all_rows = max(sum(outlook.rows), 1)
    runs_out = _steps_to_run_out(data, samples, steps)
    # The same run, if every source is as small or as large as its sample allows.
    smallest = [_scaled(each, 1 / (1 + each.rows_error)) for each in samples]
    largest = [_scaled(each, 1 + each.rows_error) for each in samples]
    earliest = _steps_to_run_out(data, smallest, steps)
    latest = _steps_to_run_out(data, largest, steps)
    sources = []
    for index, source in enumerate(data.sources):
        sample = samples[index]
        rows = outlook.rows[index]
        tokens = sample.tokens * sample.epoch_rows
        sources.append(
            {
                "name": source.spec.name,
                "format": source.listing.format,
                "files": len(source.listing.files),
                "bytes": sum(file.size for file in source.listing.files),
                "estimated_tokens": round(tokens),
                "estimated_tokens_error": round(tokens * sample.tokens_error),
                "tokens_are_exact": exact_amount(source) is not None and not source.spec.exclusions,
                "share_of_rows": rows / all_rows,
                "epochs": rows / sample.epoch_rows,
                "epochs_error": rows / sample.epoch_rows * sample.rows_error,
                "runs_out_at_step": runs_out[index],
                "runs_out_at_step_error": _margin(runs_out[index], earliest[index], latest[index]),
                "truncated_fraction": sample.truncated / max(sample.tokens + sample.truncated, 1),
                "too_long_fraction": sample.too_long,
                "too_long_fraction_error": sample.too_long_error,
                "long_records": source.long_records,
            }
        )
    ends = [_end_of(data, each, steps) for each in (samples, smallest, largest)]
    return {
        "sources": sources,
        "data_ends_at_step": ends[0],
        "data_ends_at_step_error": _margin(*ends),
    }


def _scaled(sample: Sample, factor: float) -> Sample:
    return sample._replace(epoch_rows=sample.epoch_rows * factor)


def _steps_to_run_out(data: ListedSources, samples: list[Sample], steps: int) -> list[int | None]:
    """Returns when each source first runs out, also if another would end the data before that."""
    schedule = data.settings.schedule
    if schedule.criterion == "first_dataset_exhausted":
        schedule = schedule._replace(criterion="cycle_forever")
    return forecast(data.scheduled, schedule, samples, steps).runs_out


def _end_of(data: ListedSources, samples: list[Sample], steps: int) -> int | None:
    end = forecast(data.scheduled, data.settings.schedule, samples, steps).end
    if end is None:
        return None
    return math.ceil(end - 1e-6)


def _margin(step: int | None, *bounds: int | None) -> int | None:
    """Returns how far a step is from its bounds. One that is None lies after the run."""
    if step is None:
        return None
    return max((abs(bound - step) for bound in bounds if bound is not None), default=0)


def _warnings_of_sources(report: terminal.Report, steps: int) -> list[str]:
    warnings = []
    if report["data_ends_at_step"] is not None:
        warnings.append(
            f"The data ends near step {report['data_ends_at_step']:,} "
            f"(± {report['data_ends_at_step_error']:,}), before steps={steps}. "
            "Raise num_epoch or the repetitions, or change stop_criterion."
        )
    for source in report["sources"]:
        name = source["name"]
        if source["epochs"] > _MANY_EPOCHS:
            warnings.append(
                f"{name} is repeated {source['epochs']:,.1f} times. Lower its weight, or add data."
            )
        if source["long_records"] == "error" and source["too_long_fraction"]:
            warnings.append(
                f"{source['too_long_fraction']:.1%} of the records of {name} are longer than a "
                "row, and the run will refuse them. Make the rows longer, or set long_records."
            )
        elif source["truncated_fraction"] > _MUCH_TRUNCATED:
            warnings.append(
                f"{name} loses {source['truncated_fraction']:.0%} of its tokens to truncation. "
                "Longer rows, or long_records=split, keep them."
            )
    return warnings


def _add_needs(
    report: terminal.Report, data: ListedSources, samples: list[Sample], step_s: float, cores: int
) -> None:
    """Adds what each reader needs to keep up with steps of `step_s`, and how many readers."""
    hosts = report["hosts"]
    readers = len(report["readers"])
    rows_per_s = report["global_batch_size_to_train_on"] / step_s
    shares = [source["share_of_rows"] for source in report["sources"]]
    mean_row = Sample(*np.dot(shares, np.array(samples)).tolist())

    seconds_per_row = max(mean_row.cpu_s / cores, mean_row.gil_s)
    needed = math.ceil(_HEADROOM * rows_per_s * seconds_per_row)
    factors = [each for each in range(1, hosts + 1) if hosts % each == 0]
    factor = max((each for each in factors if hosts // each >= needed), default=1)
    if needed > readers:
        remedy = f"Set expansion_factor_real_data={factor}"
        if needed > hosts:
            remedy = "Run `input-pipeline prepare` first"
        report["warnings"].append(
            f"This needs {needed} readers to be safe from waiting, and has {readers}. {remedy}."
        )

    requests = [rows_per_s * shares[i] * sample.requests for i, sample in enumerate(samples)]
    report["warnings"] += _warnings_of_requests(data, requests)
    busy_cores = rows_per_s * mean_row.cpu_s / readers
    workers = _needed_workers(data, busy_cores, cores)
    memory = reader_memory(data, readers, workers)
    report["per_reader"] = {
        "error": mean_row.cost_error,
        "cores": busy_cores,
        "share_of_gil": rows_per_s * mean_row.gil_s / readers,
        "memory_bytes": memory.total_bytes,
        "rows_bytes": memory.rows_bytes,
        "workers": memory.workers,
        "requests_per_second": sum(requests) / readers,
        "bytes_per_second": rows_per_s * mean_row.bytes / readers,
    }
    report["recommended_expansion_factor_real_data"] = factor


def _needed_workers(data: ListedSources, busy_cores: float, cores: int) -> int:
    """Returns the workers that the config sets, or else the fewest that are half idle."""
    processes = data.settings.reader.processes
    if processes is not None:
        return processes
    if busy_cores < _CORES_FOR_THREADS:
        return 0
    return min(math.ceil(_HEADROOM * busy_cores), most_workers(None, cores))


def _warnings_of_requests(data: ListedSources, requests: list[float]) -> list[str]:
    """`requests` has each source's for a second."""
    warnings = []
    if sum(requests) > _BUCKET_REQUESTS:
        warnings.append(f"{sum(requests):,.0f} requests a second is more than a new bucket serves.")
    to_hub = sum(
        requests[index]
        for index, source in enumerate(data.sources)
        if source.listing.files[0].path.startswith("hf://")
    )
    if to_hub > _HUB_REQUESTS:
        warnings.append(
            f"{to_hub:,.0f} requests a second may pass the Hub's quota, and the run would then "
            "wait for minutes at a time. Copy the data to a bucket, or run "
            "`input-pipeline prepare`."
        )
    return warnings
