"""Tokenizes a config's data into Megatron's .bin and .idx files. Run it again after a kill."""

import argparse
import os
from urllib.parse import quote

import numpy as np

from ..base import ConfigError
from ..config import Config, Keys, SourceSpec, chosen_preset, load_config, resolve
from ..storage import is_remote, join_path, local_path
from ..stream import open_sources
from ..workers import Resources
from . import cluster, terminal
from .preparation import Preparation, Written

_KEYS_WITH_COLUMNS = ("use_dpo", "extra_columns", "use_multimodal", "is_offline_distillation")
# The parts must not depend on the keys that only shape batches.
_FIXED_KEYS: Keys = {
    "enable_data_shuffling": False,
    "max_target_length": 2048,
    "enable_rampup_batch_size": False,
    "training_objective": "causal_lm",  # Noise is drawn when the data is read.
}


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    cluster.add_hosts(parser)
    parser.add_argument("--output", required=True, help="a folder or URL that all hosts share")
    parser.add_argument("--eval", action="store_true", help="prepare the evaluation data")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(*arguments.config)
    _refuse_what_would_be_lost(config)
    status = cluster.relaunch(arguments)
    if status is not None:
        return status
    import jax

    from ..devices import DeviceTransport

    hosts = DeviceTransport(jax.sharding.Mesh(np.array(jax.devices()), ("hosts",)))
    settings = resolve(config.model_copy(update=_FIXED_KEYS), not arguments.eval, hosts.mesh.size)
    data = open_sources(settings, hosts)
    output = arguments.output
    if not is_remote(output):
        output = os.path.abspath(local_path(output))
    with Resources(data.settings) as resources:
        for source in data.sources:
            folder = output
            if len(data.sources) > 1:
                folder = join_path(output, quote(source.spec.name, safe="").replace(".", "%2E"))
            preparation = Preparation(
                source, data.storage, folder, config.data_shuffle_seed, hosts, resources
            )
            written = preparation.run()
            if hosts.index == 0:
                _tell(source.spec, written, folder, arguments.eval)
    return 0


def _refuse_what_would_be_lost(config: Config) -> None:
    for key in _KEYS_WITH_COLUMNS:
        if getattr(config, key):
            raise ConfigError(
                f"prepare stores tokens and SFT's masks, and would lose the columns of {key}."
            )
    reason = chosen_preset(config).why_not_prepared
    if reason:
        raise ConfigError(reason)


def _tell(spec: SourceSpec, written: Written, folder: str, is_evaluation: bool) -> None:
    if written.documents or written.bad:
        terminal.say(
            f"{spec.name}: wrote {written.documents:,} documents and {written.tokens:,} tokens; "
            f"skipped {written.bad} bad records."
        )
    else:
        terminal.say(f"{spec.name}: nothing was left to do.")
    if spec.key.endswith(".path"):
        key = spec.key
    elif is_evaluation:
        key = "dataset_type=grain grain_eval_files"
    else:
        key = "dataset_type=grain grain_train_files"
    terminal.say(f"Read it with {key}={folder}")
