"""The `input-pipeline` command.

Each subcommand is a module with `configure(parser)` and `run(arguments)`.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from ..base import PipelineError, redact
from . import cluster

COMMANDS = {
    "demo": "run four local hosts, resume on two, and check the batches",
    "plan": "show what a config will do on a pod, without devices",
    "benchmark": "measure the loader alone",
    "inspect": "show what some steps trained on",
    "find": "find documents, and the steps that trained on them",
    "prepare": "tokenize the data once, on this machine or a cluster, and write its config",
    "maxtext": "run MaxText's trainer on this pipeline",
    "converge": "check that training converges alike however many hosts read",
}

_INTERRUPTED = 130  # the shell's exit status after Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and returns the exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or argv[0] not in COMMANDS:
        _exit_with_overview(argv)
    command = importlib.import_module(f"{__name__}.{argv[0]}")
    arguments = _parse(command, argv)

    # A config may name a module in the current folder. Python looks there for `python -m`, but
    # not for an installed command.
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The data may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command.run(arguments) or 0
    except PipelineError as error:
        message = f"{type(error).__name__}: {redact(str(error))}"
        print(cluster.host_label() + message, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _exit_with_overview(argv: list[str]) -> None:
    """Has argparse list the subcommands, or say that this is none of them."""
    parser = argparse.ArgumentParser(
        prog="input-pipeline", description="Commands take [file.yml] key=value ..."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(argv or ["--help"])


def _parse(command: ModuleType, argv: list[str]) -> argparse.Namespace:
    """Parses a subcommand's arguments. They keep `argv`, with which it can start itself again."""
    parser = argparse.ArgumentParser(
        prog=f"input-pipeline {argv[0]}", description=command.__doc__, allow_abbrev=False
    )
    command.configure(parser)
    arguments, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        parser.error(
            f"unrecognized arguments: {redact(' '.join(unknown))}. "
            "Config keys are key=value, with no dashes."
        )
    arguments.argv = argv
    return arguments
