"""Runs MaxText's real trainers. Importing this skips a test module if MaxText is missing."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from input_pipeline._src.config.other_keys import maxtext_folder

if not maxtext_folder():
    pytest.skip(
        "MaxText is not installed; scripts/setup_maxtext.sh installs it", allow_module_level=True
    )

CONFIGS = maxtext_folder() / "configs"
OFF = "enable_goodput_recording monitor_goodput enable_gcp_goodput_metrics"
OFF += " enable_gcp_step_deviation_metrics"
QUIET = [f"{key}=false" for key in f"{OFF} enable_tensorboard log_config enable_dropout".split()]
MODEL = """base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=1 base_num_query_heads=2
    base_num_kv_heads=2 head_dim=16 attention=dot_product dtype=float32 max_target_length=128
    vocab_size=512 learning_rate=0.01 learning_rate_schedule_steps=8
    sharding_tolerance=1 jax_cache_dir=none""".split()  # noqa: SIM905


def train(folder, name, *arguments, hosts=1, devices=2, until=None):
    """Returns the process, each step's count of targets and loss, and the last step's metrics.

    It is killed once `until()` holds.
    """
    metrics = folder / f"{name}.jsonl"
    metrics.unlink(missing_ok=True)
    command = [
        sys.executable,
        "-m",
        "input_pipeline",
        "maxtext",
        f"--hosts={hosts}",
        f"--devices-per-host={devices}",
    ]
    keys = [
        *QUIET,
        *MODEL,
        f"base_output_directory={folder}",
        f"run_name={name}",
        f"metrics_file={metrics}",
    ]
    quick = os.environ | {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"
    }  # The model takes longer to compile than to run.
    words = list(map(str, arguments))
    cut = sum(
        word.startswith("--") or word.endswith(".yml") for word in words
    )  # A test's own keys go last, and win.
    command += [*words[:cut], *keys, *words[cut:]]
    with (folder / f"{name}.log").open("w+") as log:
        running, deadline = (
            subprocess.Popen(command, stdout=log, stderr=log, env=quick, start_new_session=True),
            time.monotonic() + 600,
        )
        while running.poll() is None:
            if (until and until()) or time.monotonic() > deadline:
                os.killpg(running.pid, signal.SIGKILL)
                running.wait()
            time.sleep(0.005)
    process = subprocess.CompletedProcess(
        command, running.returncode, stderr=Path(log.name).read_text()
    )
    # MaxText empties that file at each evaluation, so only the log has all the steps.
    logged = re.findall(
        r"completed step: (\d+),.*total_weights: (\d+), loss: ([\d.]+)", process.stderr
    )
    lines = (
        [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    )
    last = next((line for line in reversed(lines) if "learning/loss" in line), None)
    return process, {int(step): (int(weights), float(loss)) for step, weights, loss in logged}, last
