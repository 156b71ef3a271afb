"""The options by which `inspect` and `find` are told of a run."""

import argparse

from ..base import ConfigError
from ..config import Config
from ..replay import History, find_checkpoints
from . import terminal


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        help="a run's checkpoint folder, one checkpoint, or a JSON file with a state",
    )
    parser.add_argument(
        "--devices",
        type=terminal.positive_int,
        help="of the run, if neither a checkpoint nor global_batch_size gives its batch size",
    )


def history_of(arguments: argparse.Namespace, config: Config) -> History:
    """Reads the checkpoints, and lists the data."""
    if not (arguments.checkpoint or arguments.devices or config.global_batch_size):
        raise ConfigError(
            "The batch size is unknown. Give --checkpoint, --devices or global_batch_size."
        )
    checkpoints = []
    if arguments.checkpoint:
        checkpoints = find_checkpoints(arguments.checkpoint, config)
    return History(config, checkpoints, arguments.devices)
