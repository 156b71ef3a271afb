"""Prints the report of `plan` for a person to read."""

from ..config import Config
from . import terminal
from .terminal import Report

_HOSTS_PER_LINE = 64


def show_plan(report: Report, config: Config, slices: int) -> None:
    _show_batch(report, config)
    _show_readers(report, slices)
    if report["sources"]:
        _show_sources(report["sources"], config.steps)
    else:
        terminal.say("The config names no data, so its batches would be synthetic.")
    if "per_reader" in report:
        _show_needs(report["per_reader"])
        factor = report["recommended_expansion_factor_real_data"]
        terminal.say(f"Recommended: expansion_factor_real_data={factor}")
    for warning in report["warnings"]:
        terminal.say(f"Warning: {warning}", "yellow")


def _show_batch(report: Report, config: Config) -> None:
    devices = report["devices"]
    per_device = report["per_device_batch_size"]
    micro = report["micro_batch_size_to_train_on"]
    steps = config.gradient_accumulation_steps
    expansion = max(config.expansion_factor_real_data, 1)
    length = config.max_target_length
    loaded = (
        f"{devices} devices x {max(per_device, 1):g} rows x {expansion:g} expansion x {steps} "
        "accumulation steps, only with batch_layout=loaded"
    )
    trained = f"{micro} x {steps} accumulation steps"
    lines = [
        ("micro batch", micro, f"{devices} devices x {per_device:g} rows"),
        ("trained rows", report["global_batch_size_to_train_on"], trained),
        ("loaded rows", report["global_batch_size_to_load"], loaded),
        ("tokens a step", micro * steps * length, f"rows of {length}"),
    ]
    terminal.print_table("Batch", ["", "", ""], lines)


def _show_readers(report: Report, slices: int) -> None:
    """Draws the hosts, with each slice on lines of its own."""
    hosts = report["hosts"]
    readers = set(report["readers"])
    terminal.say(f"{len(readers)} of {hosts} hosts read (R: reads, .: only receives)")
    marks = "".join("R" if host in readers else "." for host in range(hosts))
    per_slice = hosts // slices
    for slice_start in range(0, hosts, per_slice):
        slice_stop = slice_start + per_slice
        for first in range(slice_start, slice_stop, _HOSTS_PER_LINE):
            terminal.say(f"  {first:>5} {marks[first : min(first + _HOSTS_PER_LINE, slice_stop)]}")
    terminal.say()


def _show_sources(sources: list[Report], steps: int) -> None:
    lines = [
        [
            source["name"],
            f"{source['files']:,}, {terminal.short(source['bytes'])}B",
            _tokens_text(source),
            f"{source['share_of_rows']:.1%}",
            _with_error(source, "epochs", ",.2f"),
            _with_error(source, "runs_out_at_step", ","),
            _with_error(source, "too_long_fraction", ".1%"),
        ]
        for source in sources
    ]
    basis = "estimated from a sample"
    if all(source["tokens_are_exact"] for source in sources):
        basis = "from their stored counts"
    terminal.print_table(
        f"Sources over {steps:,} steps, {basis}",
        ["name", "files", "tokens", "of rows", "epochs", "runs out at", "too long"],
        lines,
    )


def _tokens_text(source: Report) -> str:
    if source["tokens_are_exact"]:
        return f"{source['estimated_tokens']:,}"
    tokens = terminal.short(source["estimated_tokens"])
    if not source["estimated_tokens_error"]:
        return tokens
    return f"{tokens} ± {source['estimated_tokens_error'] / source['estimated_tokens']:.1%}"


def _with_error(source: Report, key: str, format: str) -> str:
    """Words an estimate and its margin of error, if that shows. A step after the run is "later"."""
    if source[key] is None:
        return "later"
    error = f"{source[f'{key}_error']:{format}}"
    if error == f"{0:{format}}":
        return f"{source[key]:{format}}"
    return f"{source[key]:{format}} ± {error}"


def _show_needs(needs: Report) -> None:
    gil = f"holding the GIL {needs['share_of_gil']:.0%} of the time"
    rows = terminal.short(needs["rows_bytes"])
    memory = f"with that many workers. {rows}B is rows and buffers"
    traffic = f"{terminal.short(needs['bytes_per_second'])}B a second"
    lines = [
        ("cores", f"{needs['cores']:.2f}", gil),
        ("worker processes", needs["workers"], ""),
        ("memory", f"{terminal.short(needs['memory_bytes'])}B", memory),
        ("requests a second", f"{needs['requests_per_second']:.1f}", traffic),
    ]
    title = f"Each reader needs, on cores like this machine's (± {needs['error']:.0%})"
    terminal.print_table(title, ["", "", ""], lines)
