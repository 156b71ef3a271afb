"""Checks that training converges alike, however many hosts read.

It trains a small transformer with all hosts reading, with a quarter reading, and killed midway and
resumed on other hosts. It passes if the batches are identical, the losses agree, and the
evaluation loss beats the unigram entropy.

With no --phase it does all of that on local hosts, on the demo's data unless other data is named.
With --phase it joins the real cluster and does one part. scripts/test_convergence.sh runs the
parts in turn.
"""

import argparse
import importlib.util
import json
import os
import signal
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from ..base import ConfigError
from ..config import Config, data_keys, load_config
from ..stream import choose_readers
from . import cluster, convergence_report, sample_data, terminal

_DEFAULTS = {"steps": 300, "max_target_length": 128, "global_batch_size": 16}
_DEFAULT_FOLDER = "convergence"
_DEFAULT_HOSTS = 4
_FEWEST_STEPS = 8
_PACKAGES = ("optax", "orbax", "matplotlib")
# The command knows a folder as its own by this file with this text.
_MARKER = "README.txt"
_MARKER_TEXT = b"`input-pipeline converge` replaces this folder when it runs again.\n"
_HOSTS_PER_READER = {"all": 1, "quarter": 4, "killed": 2, "resumed": 2}  # in each phase


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    cluster.add_hosts(parser)
    parser.add_argument(
        "--phase",
        choices=(*convergence_report.PHASES, "report"),
        help="do only this part, on the cluster",
    )
    parser.add_argument(
        "--loss-threshold", type=float, help="the final evaluation loss must also be below this"
    )
    parser.add_argument(
        "--tolerance",
        type=terminal.positive_float,
        default=1e-3,
        help="between the runs' losses (default: 0.001)",
    )


def run(arguments: argparse.Namespace) -> int:
    missing = [name for name in _PACKAGES if not importlib.util.find_spec(name)]
    if missing:
        raise ConfigError(
            f"converge needs {', '.join(missing)}. "
            'In the project\'s folder, run: pip install ".[converge]"'
        )
    config = load_config(*arguments.config)
    root = epath.Path(getattr(config, "base_output_directory", "") or _DEFAULT_FOLDER).resolve()
    folder = root / (getattr(config, "run_name", "") or "run")
    if arguments.phase is None:
        status = _run_locally(arguments, config, folder)
        if status:
            return status
    elif arguments.phase != "report":
        cluster.check_hosts(arguments)
        hosts_status = cluster.relaunch(arguments)
        if hosts_status is not None:
            return hosts_status
        _run_phase(config, arguments.phase, folder)
        return 0
    return convergence_report.report(folder, arguments.tolerance, arguments.loss_threshold)


def _run_locally(arguments: argparse.Namespace, config: Config, folder: epath.Path) -> int:
    """Runs each phase on local hosts, and returns an exit status."""
    _make_empty_folder(folder)
    data_arguments = []
    if not data_keys(config):
        data_arguments = sample_data.make(Path(folder) / "data")
    all_hosts = arguments.hosts or _DEFAULT_HOSTS
    devices = all_hosts * arguments.devices_per_host
    for phase, title in convergence_report.PHASES.items():
        hosts = _fewer_hosts(all_hosts) if phase == "resumed" else all_hosts
        terminal.say(f"{title}, on {hosts} hosts ...")
        command = ["-m", "input_pipeline", "converge", "--phase", phase]
        command += [*arguments.config, *data_arguments]
        status = cluster.launch(command, hosts, devices // hosts)
        # The phase "killed" fails on purpose, after it has written its metrics.
        if status and not (folder / f"{phase}.json").exists():
            return 1
    return 0


def _make_empty_folder(folder: epath.Path) -> None:
    """Makes the folder for the results. It removes only one that this command made."""
    marker = folder / _MARKER
    if folder.exists():
        if not marker.exists() or marker.read_bytes() != _MARKER_TEXT:
            raise ConfigError(
                f"{folder} holds something else. Set another run_name or base_output_directory."
            )
        folder.rmtree()
    folder.mkdir(parents=True)
    marker.write_bytes(_MARKER_TEXT)


def _fewer_hosts(hosts: int) -> int:
    """The largest smaller number of hosts that can share the same devices evenly, or 1."""
    return max((count for count in range(1, hosts) if hosts % count == 0), default=1)


def _run_phase(config: Config, phase: str, folder: epath.Path) -> None:
    """Trains on this host, and writes the phase's metrics."""
    import jax
    from jax.experimental import multihost_utils

    from input_pipeline.example_trainer import train

    config = _config_of_phase(config, phase, folder)
    if phase == "killed" and (folder / "killed.json").exists():
        raise ConfigError(f"{folder} holds an earlier run. Set another run_name.")

    digest = jax.jit(_digest)
    steps = []
    for step, batch, metrics in train(config):
        steps.append({"step": step, "batch": int(digest(batch)), **metrics})
        if phase == "killed" and step == config.steps // 2:
            break
    hosts = jax.process_count()
    result = {
        "hosts": hosts,
        "readers": len(choose_readers([0] * hosts, config.expansion_factor_real_data)),
        "planned_steps": config.steps,
        "unigram_entropy": _unigram_entropy(config) if phase == "all" else None,
        "steps": steps,
    }
    if jax.process_index() == 0:
        (folder / f"{phase}.json").write_text(json.dumps(result))
    multihost_utils.sync_global_devices("the metrics are written")
    if phase == "killed":
        os.kill(os.getpid(), signal.SIGKILL)


def _config_of_phase(config: Config, phase: str, folder: epath.Path) -> Config:
    """Adds this command's defaults, and the keys by which the phases differ."""
    if not data_keys(config):
        raise ConfigError(
            "--phase needs data for training and evaluation. Set dataset_type and name the files."
        )
    given = set(config.model_fields_set)
    if "per_device_batch_size" in given:
        given.add("global_batch_size")
    defaults = {key: value for key, value in _DEFAULTS.items() if key not in given}
    config = load_config(config, **defaults)
    if config.steps < _FEWEST_STEPS:
        raise ConfigError(
            f"steps={config.steps} leaves no room to checkpoint, kill and resume. "
            f"Set {_FEWEST_STEPS} or more."
        )

    eval_interval = config.eval_interval
    if eval_interval <= 0:
        eval_interval = config.steps // 3
    config = load_config(
        config,
        expansion_factor_real_data=_HOSTS_PER_READER[phase],
        eval_interval=eval_interval,
        batch_layout="trained",
    )
    trainer_keys = {
        "base_output_directory": str(folder),
        "run_name": phase,
        "checkpoint_period": config.steps + 1,  # never
    }
    if phase in ("killed", "resumed"):
        trainer_keys["run_name"] = "interrupted"  # They share their checkpoints.
    if phase == "killed":
        trainer_keys["checkpoint_period"] = config.steps * 2 // 5  # shortly before the kill
    return config.model_copy(update=trainer_keys)


def _digest(batch: dict[str, Any]) -> Any:
    """Hashes a batch on the devices. The hash changes with any value, and with its place."""
    import jax
    import jax.numpy as jnp

    columns = [batch[name] for name in sorted(batch) if batch[name].ndim == 2]
    values = jnp.stack(columns).astype(jnp.uint32)
    places = sum(
        jax.lax.broadcasted_iota(jnp.uint32, values.shape, axis) * stride
        for axis, stride in enumerate((7919, 1299709, 1))
    )
    odd_factors = 2 * places * jnp.uint32(2654435761) + 1
    mixed = (values + 1) * odd_factors
    return ((mixed ^ (mixed >> 15)) * jnp.uint32(2246822519)).sum()


def _unigram_entropy(config: Config) -> float:
    """Computes the lowest evaluation loss that a model which ignores its input can reach."""
    import jax
    import jax.numpy as jnp

    import input_pipeline as ip

    mesh = ip.create_mesh(config)

    @jax.jit(out_shardings=jax.NamedSharding(mesh, jax.P()))
    def histogram(batch: dict[str, jax.Array]) -> jax.Array:
        has_loss = batch["targets_segmentation"] > 0
        return jnp.zeros(config.vocab_size, jnp.int32).at[batch["targets"]].add(has_loss)

    _, evaluation = ip.create_data_iterator(config, mesh)
    assert evaluation is not None
    counts = np.sum([np.asarray(histogram(batch), np.int64) for batch in evaluation], axis=0)
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
