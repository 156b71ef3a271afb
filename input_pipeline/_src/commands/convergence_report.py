"""Judges and plots the runs of `input-pipeline converge`."""

import json
import math

from etils import epath

from ..base import DataError, Json
from . import terminal

PHASES = {
    "all": "All hosts read",
    "quarter": "A quarter of them read",
    "killed": "Killed midway",
    "resumed": "Resumed",
}
_LINES: dict[str, dict[str, Json]] = {
    "all": {"linewidth": 6, "color": "0.8"},
    "quarter": {"linewidth": 3, "color": "skyblue"},
    "killed": {"linewidth": 1, "color": "C3"},
    "resumed": {"linewidth": 1, "color": "C2"},
}


def judge(
    runs: terminal.Report, tolerance: float, threshold: float | None
) -> list[terminal.Report]:
    """Makes each check, and says what it found and whether it passed.

    `runs` has the metrics of each phase. The phase "all" is the one that the others must match.
    """
    loss = runs["all"]["steps"][-1].get("eval_loss", math.nan)
    entropy = runs["all"]["unigram_entropy"]
    checks = [
        _check_steps(runs),
        *_compare_steps(runs, tolerance),
        _check(
            "the evaluation loss beats the unigram entropy",
            found=f"{loss:.3f} against {entropy:.3f}",
            passed=loss < entropy,
        ),
    ]
    if threshold is not None:
        checks.append(
            _check(
                "the evaluation loss beats the threshold",
                found=f"{loss:.3f} against {threshold:g}",
                passed=loss < threshold,
            )
        )
    return checks


def _check(claim: str, found: str, passed: bool) -> terminal.Report:
    return {"check": claim, "found": found, "passed": passed}


def _check_steps(runs: terminal.Report) -> terminal.Report:
    """Checks that the unbroken runs made every step, and the resumed one went on to the end."""
    planned = runs["all"]["planned_steps"]
    numbers = {name: [step["step"] for step in run["steps"]] for name, run in runs.items()}
    killed_at = len(numbers["killed"])
    resumed_at = planned - len(numbers["resumed"])
    are_whole = numbers["all"] == numbers["quarter"] == list(range(planned))
    leaves_no_gap = 0 < resumed_at <= killed_at < planned
    goes_to_the_end = numbers["resumed"] == list(range(resumed_at, planned))
    made = len(set(numbers["all"]))
    return _check(
        "every step was run",
        found=f"{made} of {planned}; killed at {killed_at}, resumed at {resumed_at}",
        passed=are_whole and leaves_no_gap and goes_to_the_end,
    )


def _compare_steps(runs: terminal.Report, tolerance: float) -> list[terminal.Report]:
    """Compares the batch and the losses of each step with those of the phase "all"."""
    expected_steps = {step["step"]: step for step in runs["all"]["steps"]}
    steps = [step for name in PHASES if name != "all" for step in runs[name]["steps"]]
    different = 0
    gaps = []
    for step in steps:
        expected = expected_steps.get(step["step"], {})
        if step["batch"] != expected.get("batch"):
            different += 1
        for key in ("loss", "eval_loss"):
            if key in step:
                gaps.append(abs(step[key] - expected.get(key, math.nan)))
    largest_gap = max(gaps)
    if any(map(math.isnan, gaps)):  # `max` may pass over a NaN.
        largest_gap = math.nan
    return [
        _check(
            "the batches are identical",
            found=f"{different} of {len(steps)} differ",
            passed=different == 0,
        ),
        _check(
            f"the losses agree to {tolerance:g}",
            found=f"the largest gap is {largest_gap:.2g}",
            passed=largest_gap <= tolerance,
        ),
    ]


def report(folder: epath.Path, tolerance: float, threshold: float | None) -> int:
    """Prints and saves the verdict, and returns the exit status."""
    missing = [name for name in PHASES if not (folder / f"{name}.json").exists()]
    if missing:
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
    lines = []
    for check in checks:
        verdict = "ok" if check["passed"] else "FAILED"
        lines.append((verdict, check["check"], check["found"]))
    terminal.print_table(title="", header=["", "", ""], rows=lines)
    terminal.say(f"The metrics and the plot are in {folder}")
    return 0 if passed else 1


def _plot(runs: terminal.Report, path: epath.Path) -> None:
    """Draws the loss of each phase, each in a thinner line on top of the one before."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, title in PHASES.items():
        run = runs[name]
        axes.plot(
            [step["step"] for step in run["steps"]],
            [step["loss"] for step in run["steps"]],
            label=f"{title} ({run['readers']} of {run['hosts']} hosts read)",
            **_LINES[name],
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
