"""Starts JAX hosts on this machine, or joins the cluster that this process is part of."""

import argparse
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from ..base import ConfigError
from .terminal import positive_int

_LOCAL_HOST = "INPUT_PIPELINE_LOCAL_HOST"  # port, hosts, this host's number, and its devices
_GRACE_S = 10


def add_hosts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hosts", type=positive_int, help="start this many CPU hosts here, and join no cluster"
    )
    parser.add_argument(
        "--devices-per-host", type=positive_int, default=1, help="with --hosts (default: 1)"
    )


def is_local_host() -> bool:
    return _LOCAL_HOST in os.environ


def host_label() -> str:
    """What starts the log lines of a host that --hosts started, since they share one terminal."""
    _, hosts, host, _ = os.environ.get(_LOCAL_HOST, ",1,,").split(",")
    return f"[host {host}] " if hosts != "1" else ""


def relaunch(arguments: argparse.Namespace, preemptible: bool = False) -> int | None:
    """With --hosts, runs the same command on each and returns its exit status. Else joins the cluster."""
    if arguments.hosts and not is_local_host():
        return launch(
            ["-m", "input_pipeline", *arguments.argv], arguments.hosts, arguments.devices_per_host
        )
    join(preemptible)
    return None


def start(
    arguments: Sequence[str], hosts: int, devices_per_host: int = 1
) -> list[subprocess.Popen]:
    """Runs Python with `arguments` once for each host. Each must call `join`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ
            | {_LOCAL_HOST: f"{port},{hosts},{host},{devices_per_host}", "JAX_PLATFORMS": "cpu"},
            stdin=subprocess.PIPE,
        )
        for host in range(hosts)
    ]


def stop(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()


def launch(
    arguments: Sequence[str], hosts: int, devices_per_host: int = 1, timeout_s: float = float("inf")
) -> int:
    """Returns 0 if every host did. Once one has failed, the others get a few seconds to say why."""
    processes = start(arguments, hosts, devices_per_host)
    deadline = time.monotonic() + timeout_s
    try:
        while (
            None in (codes := [process.poll() for process in processes])
            and time.monotonic() < deadline
        ):
            if any(codes):
                deadline = min(deadline, time.monotonic() + _GRACE_S)
            time.sleep(0.02)
        return next((code for code in codes if code), int(None in codes))
    finally:
        stop(processes)


def join(preemptible: bool = False) -> None:
    """If `preemptible`, JAX takes SIGTERM for notice of a preemption, and the process goes on."""
    import jax

    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", preemptible)
    if not is_local_host():
        if os.environ.get("JAX_PLATFORMS") != "cpu" or "JAX_COORDINATOR_ADDRESS" in os.environ:
            try:
                jax.distributed.initialize()
            except (
                ValueError
            ) as error:  # JAX finds no cluster, so this host is alone, unless it was told of one.
                if "JAX_COORDINATOR_ADDRESS" in os.environ:
                    raise ConfigError(
                        f"JAX_COORDINATOR_ADDRESS names a coordinator, but JAX cannot join its cluster: {error} "
                        "Start the command with Slurm, Open MPI or Kubernetes, or remove the variable."
                    ) from None
        return
    port, hosts, host, devices = map(int, os.environ[_LOCAL_HOST].split(","))
    logging.setLogRecordFactory(_LabelledRecord)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The CPU collectives announce each connection on standard output, where our results go.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    jax.config.update("jax_num_cpu_devices", devices)
    if hosts > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            hosts,
            host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )


class _LabelledRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return host_label() + super().getMessage()


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent writes nothing, so this returns when it is gone.
    os._exit(1)
