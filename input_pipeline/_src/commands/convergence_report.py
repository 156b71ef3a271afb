"""Judges and plots the runs of `input-pipeline converge`."""

import json
import math

from etils import epath

from ..base import DataError
from . import terminal

MARKER = "README.txt"
PHASES = {
    "all": "All hosts read",
    "quarter": "A quarter of them read",
    "killed": "Killed midway",
    "resumed": "Resumed",
}


def judge(
    runs: terminal.Report, tolerance: float, threshold: float | None
) -> list[terminal.Report]:
    """Each check, with what was found and whether it passed."""
    base, planned = (
        {step["step"]: step for step in runs["all"]["steps"]},
        runs["all"]["planned_steps"],
    )
    numbers = {name: [step["step"] for step in run["steps"]] for name, run in runs.items()}
    killed_at, resumed_at = len(numbers["killed"]), planned - len(numbers["resumed"])
    whole = numbers["all"] == numbers["quarter"] == list(range(planned))
    joined = 0 < resumed_at <= killed_at < planned and numbers["resumed"] == list(
        range(resumed_at, planned)
    )
    pairs = [
        (step, base.get(step["step"], {}))
        for name in list(PHASES)[1:]
        for step in runs[name]["steps"]
    ]
    different = sum(step["batch"] != other.get("batch") for step, other in pairs)
    gaps = [
        abs(step[key] - other.get(key, math.nan))
        for step, other in pairs
        for key in ("loss", "eval_loss")
        if key in step
    ]
    gap = math.nan if any(map(math.isnan, gaps)) else max(gaps)
    loss, entropy = (
        runs["all"]["steps"][-1].get("eval_loss", math.nan),
        runs["all"]["unigram_entropy"],
    )
    checks = [
        (
            "every step was run",
            f"{len(base)} of {planned}; killed at {killed_at}, resumed at {resumed_at}",
            whole and joined,
        ),
        ("the batches are identical", f"{different} of {len(pairs)} differ", not different),
        (f"the losses agree to {tolerance:g}", f"the largest gap is {gap:.2g}", gap <= tolerance),
        (
            "the evaluation loss beats the unigram entropy",
            f"{loss:.3f} against {entropy:.3f}",
            loss < entropy,
        ),
    ]
    if threshold is not None:
        checks.append(
            (
                "the evaluation loss beats the threshold",
                f"{loss:.3f} against {threshold:g}",
                loss < threshold,
            )
        )
    return [{"check": check, "found": found, "passed": passed} for check, found, passed in checks]


def report(folder: epath.Path, tolerance: float, threshold: float | None) -> int:
    """Prints and saves the verdict, and returns the exit status."""
    if missing := [name for name in PHASES if not (folder / f"{name}.json").exists()]:
        raise DataError(
            f"{folder} has no metrics of the phase {missing[0]!r}. Run that phase first."
        )
    runs = {name: json.loads((folder / f"{name}.json").read_text()) for name in PHASES}
    checks = judge(runs, tolerance, threshold)
    passed = all(check["passed"] for check in checks)
    (folder / "metrics.json").write_text(
        json.dumps({"passed": passed, "checks": checks, "runs": runs})
    )
    _plot(runs, folder / "convergence.png")
    terminal.print_table(
        "",
        ["", "", ""],
        [("ok" if c["passed"] else "FAILED", c["check"], c["found"]) for c in checks],
    )
    terminal.say(f"The metrics and the plot are in {folder}")
    return 0 if passed else 1


def _plot(runs: terminal.Report, path: epath.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, title), width, colour in zip(
        PHASES.items(), (6, 3, 1, 1), ("0.8", "skyblue", "C3", "C2"), strict=True
    ):
        steps, label = (
            runs[name]["steps"],
            f"{title} ({runs[name]['readers']} of {runs[name]['hosts']} hosts read)",
        )
        axes.plot(
            [step["step"] for step in steps],
            [step["loss"] for step in steps],
            lw=width,
            color=colour,
            label=label,
        )
    evaluated = [step for step in runs["all"]["steps"] if "eval_loss" in step]
    axes.plot(
        [step["step"] for step in evaluated],
        [step["eval_loss"] for step in evaluated],
        "ko",
        label="Evaluation",
    )
    axes.axhline(runs["all"]["unigram_entropy"], color="k", linestyle=":", label="Unigram entropy")
    axes.set(xlabel="step", ylabel="loss, nats a token")
    axes.legend(frameon=False)
    with path.open("wb") as file:
        figure.savefig(file, format="png", dpi=110)
