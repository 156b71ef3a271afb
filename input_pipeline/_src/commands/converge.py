"""Trains a small transformer with all hosts reading, with a quarter reading, and killed midway and resumed on other
hosts. It passes if the batches are identical, the losses agree, and the evaluation loss beats the unigram entropy.

With no --phase it does all of that on local hosts, on the demo's data unless other data is named. With --phase it joins
the real cluster and does one part; scripts/test_convergence.sh runs them in turn.
"""

import argparse
import importlib.util
import json
import os
import signal
from pathlib import Path

import numpy as np
from etils import epath

from ..base import ConfigError
from ..config import Config, data_keys, load_config
from ..stream import choose_readers
from . import cluster, convergence_report, sample_data, terminal

_DEFAULTS = {"steps": 300, "max_target_length": 128, "global_batch_size": 16}
_DEFAULT_FOLDER = "convergence"


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    cluster.add_hosts(parser)
    parser.add_argument("--phase", choices=(*convergence_report.PHASES, "report"))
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
    if missing := [
        name for name in ("optax", "orbax", "matplotlib") if not importlib.util.find_spec(name)
    ]:
        raise ConfigError(
            f'converge needs {", ".join(missing)}. In the project\'s folder, run: pip install ".[converge]"'
        )
    config = load_config(*arguments.config)
    root = epath.Path(getattr(config, "base_output_directory", "") or _DEFAULT_FOLDER).resolve()
    folder = root / (getattr(config, "run_name", "") or "run")
    if arguments.phase is None:
        if status := _run_locally(arguments, config, folder):
            return status
    elif arguments.phase != "report":
        cluster.join()
        _run_phase(config, arguments.phase, folder)
        return 0
    return convergence_report.report(folder, arguments.tolerance, arguments.loss_threshold)


def _run_locally(arguments: argparse.Namespace, config: Config, folder: epath.Path) -> int:
    if folder.exists():
        if not (folder / convergence_report.MARKER).exists():
            raise ConfigError(
                f"{folder} holds something else. Set another run_name or base_output_directory."
            )
        folder.rmtree()
    folder.mkdir(parents=True)
    (folder / convergence_report.MARKER).write_text(
        "`input-pipeline converge` replaces this folder when it runs again.\n"
    )
    data = [] if data_keys(config) else sample_data.make(Path(folder) / "data")
    hosts, devices = arguments.hosts or 4, arguments.devices_per_host
    fewer = max(
        count for count in range(1, hosts // 2 + 2) if hosts % count == 0 and count < max(hosts, 2)
    )
    for phase, title in convergence_report.PHASES.items():
        count = fewer if phase == "resumed" else hosts
        terminal.say(f"{title}, on {count} hosts ...")
        command = ["-m", "input_pipeline", "converge", "--phase", phase, *arguments.config, *data]
        if (
            cluster.launch(command, count, hosts * devices // count)
            and not (folder / f"{phase}.json").exists()
        ):
            return 1
    return 0


def _run_phase(config: Config, phase: str, folder: epath.Path) -> None:
    import jax
    import jax.numpy as jnp
    from jax.experimental import multihost_utils

    from input_pipeline.example_trainer import train

    if not data_keys(config):
        raise ConfigError(
            "--phase needs data for training and evaluation. Set dataset_type and name the files."
        )
    given = config.model_fields_set | (
        {"global_batch_size"} if "per_device_batch_size" in config.model_fields_set else set()
    )
    config = load_config(
        config, **{key: value for key, value in _DEFAULTS.items() if key not in given}
    )
    if config.steps < 8:
        raise ConfigError(
            f"steps={config.steps} leaves no room to checkpoint, kill and resume. Set 8 or more."
        )
    interrupted = phase in ("killed", "resumed")
    config = load_config(
        config,
        expansion_factor_real_data=4 if phase == "quarter" else 2 if interrupted else 1,
        eval_interval=config.eval_interval
        if config.eval_interval > 0
        else max(1, config.steps // 3),
        batch_layout="trained",
    ).model_copy(
        update={
            "base_output_directory": str(folder),
            "run_name": "interrupted" if interrupted else phase,
            "checkpoint_period": config.steps * 2 // 5 if phase == "killed" else config.steps + 1,
        }
    )
    if phase == "killed" and (folder / "killed.json").exists():
        raise ConfigError(f"{folder} holds an earlier run. Set another run_name.")

    @jax.jit
    def digest(batch: dict[str, jax.Array]) -> jax.Array:
        """Changes with any value, and with its place."""
        values = jnp.stack([batch[name] for name in sorted(batch) if batch[name].ndim == 2]).astype(
            jnp.uint32
        )
        places = sum(
            jax.lax.broadcasted_iota(jnp.uint32, values.shape, axis) * k
            for axis, k in enumerate((7919, 1299709, 1))
        )
        mixed = (values + 1) * (2 * places * jnp.uint32(2654435761) + 1)
        return ((mixed ^ mixed >> 15) * jnp.uint32(2246822519)).sum()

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


def _unigram_entropy(config: Config) -> float:
    """Of the evaluation targets: the lowest loss that a model which ignores its input can reach on them."""
    import jax
    import jax.numpy as jnp

    import input_pipeline as ip

    mesh = ip.create_mesh(config)

    @jax.jit(out_shardings=jax.NamedSharding(mesh, jax.P()))
    def histogram(batch: dict[str, jax.Array]) -> jax.Array:
        return (
            jnp.zeros(config.vocab_size, jnp.int32)
            .at[batch["targets"]]
            .add(batch["targets_segmentation"] > 0)
        )

    _, evaluation = ip.create_data_iterator(config, mesh)
    assert evaluation is not None
    counts = np.sum([np.asarray(histogram(batch), np.int64) for batch in evaluation], axis=0)
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
