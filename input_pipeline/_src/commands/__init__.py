"""The `input-pipeline` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from ..base import PipelineError, redact
from . import cluster

COMMANDS = {
    "demo": "run four local hosts, resume on two, and check the batches",
    "plan": "show what a config will do on a pod, without devices",
    "benchmark": "measure the loader alone",
    "inspect": "show what a step trained on",
    "prepare": "tokenize a source once, into the format that is read fastest",
    "maxtext": "run MaxText's trainer on this pipeline",
    "converge": "check that training converges alike however many hosts read",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or argv[0] not in COMMANDS:
        overview = argparse.ArgumentParser(
            prog="input-pipeline", description="Commands take [file.yml] key=value ..."
        )
        commands = overview.add_subparsers(required=True, metavar="command")
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        overview.parse_args(argv or ["--help"])
    command = importlib.import_module(f"{__name__}.{argv[0]}")
    parser = argparse.ArgumentParser(
        prog=f"input-pipeline {argv[0]}", description=command.__doc__, allow_abbrev=False
    )
    command.configure(parser)
    arguments, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        parser.error(
            f"unrecognized arguments: {redact(' '.join(unknown))}. Config keys are key=value, with no dashes."
        )
    arguments.argv = argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # The data may hold what the terminal cannot show.
    try:
        return command.run(arguments) or 0
    except PipelineError as error:
        print(
            f"{cluster.host_label()}{type(error).__name__}: {redact(str(error))}", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        return 130
