"""Runs the installed MaxText's trainer on this pipeline. The arguments are MaxText's, and may include our keys."""

import argparse
import importlib
import importlib.util

from ..base import ConfigError, log
from ..config import Keys, maxtext_folder, merge, read_chain, split_arguments
from . import cluster, terminal

_TRAINERS = {  # each with its module, and its config when no file is given
    "train": ("pre_train.train", "base.yml"),
    "sft_native": ("post_train.sft.train_sft_native", "post_train/sft.yml"),
    "sft": ("post_train.sft.train_sft", "post_train/sft.yml"),
    "dpo": ("post_train.dpo.train_dpo", "post_train/dpo.yml"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    cluster.add_hosts(parser)
    parser.add_argument("--trainer", choices=_TRAINERS, help="default: by use_sft and use_dpo; sft and dpo use Tunix")


def run(arguments: argparse.Namespace) -> int:
    path, given = split_arguments(arguments.config)
    trainer = arguments.trainer or _choose(merge(read_chain(path) if path else {}, given))
    if trainer in ("sft", "dpo") and not importlib.util.find_spec("tunix"):
        raise ConfigError(f"MaxText's {trainer} trainer needs Tunix. Run `pip install google-tunix==0.1.8`.")
    # On a real cluster MaxText joins it itself.
    if arguments.hosts and (status := cluster.relaunch(arguments, preemptible=True)) is not None:
        return status
    from ..maxtext import install

    install()
    from absl import app

    module, default = _TRAINERS[trainer]
    words = arguments.config if path else [f"{maxtext_folder()}/configs/{default}", *arguments.config]
    local = ["hardware=cpu", "skip_jax_distributed_system=true"] if arguments.hosts else []
    app.run(importlib.import_module(f"maxtext.trainers.{module}").main, [module, *words, *local])
    return 0


def _choose(keys: Keys) -> str:
    if keys.get("use_dpo"):
        return "dpo"
    if not keys.get("use_tunix_gradient_accumulation"):
        return "train"
    if importlib.util.find_spec("tunix"):
        return "sft"
    log.warning("Tunix is not installed, so MaxText's native SFT trainer runs.")
    return "sft_native"
