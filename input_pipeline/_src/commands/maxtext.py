"""Runs the installed MaxText's trainer on this pipeline. The arguments are MaxText's, and may include our keys."""

import argparse
import importlib
import importlib.util
import os

from ..base import ConfigError, log
from ..config import Keys, maxtext_folder, merge, read_chain, split_arguments
from . import cluster, terminal

_TRAINERS = {  # each with its module, and its config when no file is given
    "train": ("pre_train.train", "base.yml"),
    "sft_native": ("post_train.sft.train_sft_native", "post_train/sft.yml"),
    "sft": ("post_train.sft.train_sft", "post_train/sft.yml"),
    "dpo": ("post_train.dpo.train_dpo", "post_train/dpo.yml"),
    "distill": ("post_train.distillation.train_distill", "post_train/distillation.yml"),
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
    path, given = split_arguments(arguments.config)
    keys = merge(read_chain(path) if path else {}, given)
    trainer = arguments.trainer or _choose(keys)
    if trainer in ("sft", "dpo", "distill") and not importlib.util.find_spec("tunix"):
        raise ConfigError(
            f"MaxText's {trainer} trainer needs Tunix. Run `pip install google-tunix==0.1.8`."
        )
    # On a real cluster MaxText joins it itself.
    if arguments.hosts and (status := cluster.relaunch(arguments, preemptible=True)) is not None:
        return status
    from ..maxtext import install

    install()
    from absl import app

    module, default = _TRAINERS[trainer]
    words = (
        arguments.config if path else [f"{maxtext_folder()}/configs/{default}", *arguments.config]
    )
    local = _as_local_host(keys) if arguments.hosts else []
    app.run(importlib.import_module(f"maxtext.trainers.{module}").main, [module, *words, *local])
    return 0


def _as_local_host(keys: Keys) -> list[str]:
    """The hosts share a disk, so each gets a folder of its own for local checkpoints."""
    words = ["hardware=cpu", "skip_jax_distributed_system=true"]
    if folder := keys.get("local_checkpoint_directory"):
        import jax
        from orbax.checkpoint import multihost

        os.makedirs(folder := os.path.join(folder, str(jax.process_index())), exist_ok=True)
        if jax.process_count() > 1:  # MaxText does this only on accelerators.
            multihost.initialize_runtime_to_distributed_ids()
            multihost.initialize_distributed_to_device_ids()
        words.append(f"local_checkpoint_directory={folder}")
    return words


def _choose(keys: Keys) -> str:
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
