"""The options that `inspect` and `find` share."""

import argparse

from ..base import ConfigError, redact
from ..config import Config
from ..replay import History, find_checkpoints
from ..storage import is_remote, local_path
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


def local_output(text: str) -> str:
    """Parses the path of a file to write, which must not be a URL."""
    if is_remote(text):
        raise argparse.ArgumentTypeError(
            f"{redact(text)} is a URL. Give a local path, and copy the file from there"
        )
    return local_path(text)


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
