"""Runs the installed MaxText's trainer on this pipeline.

The arguments are MaxText's, and may include our keys.
"""

import argparse
import importlib
import importlib.util
import os
from typing import NamedTuple

from ..base import ConfigError, log
from ..config import Keys, maxtext_folder, merge, read_chain, split_arguments
from . import cluster, terminal


class _Trainer(NamedTuple):
    """One of MaxText's trainers."""

    module: str  # under `maxtext.trainers`
    default_config: str  # under MaxText's `configs`, for when no file is given
    needs_tunix: bool = False


_TRAINERS = {
    "train": _Trainer(module="pre_train.train", default_config="base.yml"),
    "sft_native": _Trainer(
        module="post_train.sft.train_sft_native", default_config="post_train/sft.yml"
    ),
    "sft": _Trainer(
        module="post_train.sft.train_sft", default_config="post_train/sft.yml", needs_tunix=True
    ),
    "dpo": _Trainer(
        module="post_train.dpo.train_dpo", default_config="post_train/dpo.yml", needs_tunix=True
    ),
    "distill": _Trainer(
        module="post_train.distillation.train_distill",
        default_config="post_train/distillation.yml",
        needs_tunix=True,
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    cluster.add_hosts(parser)
    parser.add_argument(
        "--trainer",
        choices=_TRAINERS,
        help="default: by the config; sft, dpo and distill use Tunix",
    )


def run(arguments: argparse.Namespace) -> int:
    cluster.check_hosts(arguments)
    path, given = split_arguments(arguments.config)
    keys = merge(read_chain(path) if path else {}, given)
    name = arguments.trainer or _choose(keys)
    trainer = _TRAINERS[name]
    if trainer.needs_tunix and not importlib.util.find_spec("tunix"):
        raise ConfigError(
            f"MaxText's {name} trainer needs Tunix. Run `pip install google-tunix==0.1.8`."
        )
    if arguments.hosts:  # A real cluster is joined by MaxText itself.
        status = cluster.relaunch(arguments, preemptible=True)
        if status is not None:
            return status
    from ..maxtext import install

    install()
    from absl import app

    argv = [trainer.module]
    if not path:
        argv.append(f"{maxtext_folder()}/configs/{trainer.default_config}")
    argv += arguments.config
    if arguments.hosts:
        argv += _as_local_host(keys)
    app.run(importlib.import_module(f"maxtext.trainers.{trainer.module}").main, argv)
    return 0


def _as_local_host(keys: Keys) -> list[str]:
    """Gives the further arguments of a local host.

    The hosts share a disk, so each gets a folder of its own for local checkpoints.
    """
    words = ["hardware=cpu", "skip_jax_distributed_system=true"]
    shared_folder = keys.get("local_checkpoint_directory")
    if shared_folder:
        import jax
        from orbax.checkpoint import multihost

        folder = os.path.join(shared_folder, str(jax.process_index()))
        os.makedirs(folder, exist_ok=True)
        if jax.process_count() > 1:  # MaxText does this only on accelerators.
            multihost.initialize_runtime_to_distributed_ids()
            multihost.initialize_distributed_to_device_ids()
        words.append(f"local_checkpoint_directory={folder}")
    return words


def _choose(keys: Keys) -> str:
    """Picks the trainer that these keys are meant for."""
    if keys.get("offline_data_dir") or keys.get("teacher_overrides"):
        return "distill"
    if keys.get("use_multimodal"):
        return "sft_native"  # Tunix's loss takes no images.
    if keys.get("use_dpo"):
        return "dpo"
    if not keys.get("use_tunix_gradient_accumulation"):
        return "train"
    if importlib.util.find_spec("tunix"):
        return "sft"
    log.warning("Tunix is not installed, so MaxText's native SFT trainer runs.")
    return "sft_native"
