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
from typing import NamedTuple

from ..base import ConfigError
from .terminal import positive_int

_LOCAL_HOST = "INPUT_PIPELINE_LOCAL_HOST"  # holds the fields of `_LocalHost`, joined by commas
_GRACE_S = 10
_POLL_S = 0.02


class _LocalHost(NamedTuple):
    """What a process that `start` began is told of itself."""

    port: int  # of JAX's coordinator
    hosts: int
    number: int
    devices: int


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """Adds the options that start local hosts."""
    parser.add_argument(
        "--hosts", type=positive_int, help="start this many CPU hosts here, and join no cluster"
    )
    parser.add_argument(
        "--devices-per-host", type=positive_int, default=1, help="with --hosts (default: 1)"
    )


def check_hosts(arguments: argparse.Namespace) -> None:
    """Refuses --devices-per-host where it would have no effect."""
    if arguments.devices_per_host > 1 and not arguments.hosts:
        raise ConfigError("--devices-per-host is for --hosts. Remove it.")


def _local_host() -> _LocalHost | None:
    """Describes this process, if `start` began it."""
    if _LOCAL_HOST not in os.environ:
        return None
    return _LocalHost(*map(int, os.environ[_LOCAL_HOST].split(",")))


def is_local_host() -> bool:
    """Whether `start` began this process."""
    return _LOCAL_HOST in os.environ


def host_label() -> str:
    """What starts the log lines of a host that --hosts started, since they share one terminal."""
    host = _local_host()
    if host is None or host.hosts == 1:
        return ""
    return f"[host {host.number}] "


def relaunch(arguments: argparse.Namespace, preemptible: bool = False) -> int | None:
    """Runs the same command on each of the --hosts, and returns its exit status.

    Without that option, and on those hosts themselves, it joins the cluster and returns None.
    """
    if arguments.hosts and not is_local_host():
        command = ["-m", "input_pipeline", *arguments.argv]
        return launch(command, arguments.hosts, arguments.devices_per_host)
    join(preemptible)
    return None


def start(
    arguments: Sequence[str], hosts: int, devices_per_host: int = 1
) -> list[subprocess.Popen]:
    """Runs Python with `arguments` once for each host. Each must call `join`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    processes = []
    for number in range(hosts):
        host = _LocalHost(port=port, hosts=hosts, number=number, devices=devices_per_host)
        variables = os.environ | {_LOCAL_HOST: ",".join(map(str, host)), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, *arguments]
        processes.append(subprocess.Popen(command, env=variables, stdin=subprocess.PIPE))
    return processes


def stop(processes: list[subprocess.Popen]) -> None:
    """Kills the hosts that `start` began, and waits for them."""
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()


def launch(
    arguments: Sequence[str], hosts: int, devices_per_host: int = 1, timeout_s: float = float("inf")
) -> int:
    """Runs local hosts to their end, and returns the status of the first that failed, or 0.

    Once one has failed, the others get a few seconds to say why.
    """
    processes = start(arguments, hosts, devices_per_host)
    deadline = time.monotonic() + timeout_s
    try:
        while True:
            statuses = [process.poll() for process in processes]
            failures = [status for status in statuses if status]
            if None not in statuses:
                return failures[0] if failures else 0
            if time.monotonic() >= deadline:
                return failures[0] if failures else 1
            if failures:
                deadline = min(deadline, time.monotonic() + _GRACE_S)
            time.sleep(_POLL_S)
    finally:
        stop(processes)


def join(preemptible: bool = False) -> None:
    """Joins this process to its JAX cluster, if it has one.

    If `preemptible`, JAX takes SIGTERM for notice of a preemption, and the process goes on.
    """
    import jax

    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", preemptible)
    host = _local_host()
    if host:
        _join_local_hosts(host)
    else:
        _join_real_cluster()
        if jax.distributed.is_initialized():
            joined = f"This is host {jax.process_index()} of {jax.process_count()}."
            print(joined, file=sys.stderr)


def _join_real_cluster() -> None:
    import jax

    if "JAX_COORDINATOR_IP" in os.environ:
        _join_as_maxtext_does_on_gpus()
        return
    has_coordinator = "JAX_COORDINATOR_ADDRESS" in os.environ
    if os.environ.get("JAX_PLATFORMS") == "cpu" and not has_coordinator:
        return
    try:
        jax.distributed.initialize()
    except ValueError as error:
        # JAX finds no cluster. So this host is alone, unless it was told of one.
        if has_coordinator:
            raise ConfigError(
                "JAX_COORDINATOR_ADDRESS names a coordinator, but JAX cannot join its cluster: "
                f"{error} Start the command with Slurm, Open MPI or Kubernetes, or remove the "
                "variable."
            ) from None


def _join_as_maxtext_does_on_gpus() -> None:
    """Joins the cluster that the variables of MaxText's GPU jobs describe."""
    import jax

    numbers = {}
    for name in ("JAX_COORDINATOR_PORT", "NNODES", "NODE_RANK"):
        value = os.environ.get(name, "")
        if not value.isdigit():
            raise ConfigError(
                f"JAX_COORDINATOR_IP names a coordinator, but {name} is {value!r}. Set it to a "
                "number, or remove JAX_COORDINATOR_IP."
            )
        numbers[name] = int(value)
    if numbers["NODE_RANK"] >= numbers["NNODES"]:
        raise ConfigError("NODE_RANK must be below NNODES. Number the hosts from 0.")
    jax.distributed.initialize(
        coordinator_address=f"{os.environ['JAX_COORDINATOR_IP']}:{numbers['JAX_COORDINATOR_PORT']}",
        num_processes=numbers["NNODES"],
        process_id=numbers["NODE_RANK"],
        cluster_detection_method="deactivate",
    )


def _join_local_hosts(host: _LocalHost) -> None:
    import jax

    logging.setLogRecordFactory(_LabelledRecord)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The CPU collectives announce each connection on standard output, where our results go.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    jax.config.update("jax_num_cpu_devices", host.devices)
    if host.hosts > 1:
        address = f"127.0.0.1:{host.port}"
        jax.distributed.initialize(
            coordinator_address=address,
            num_processes=host.hosts,
            process_id=host.number,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )


class _LabelledRecord(logging.LogRecord):
    """A line of the log that says which host wrote it."""

    def getMessage(self) -> str:
        return host_label() + super().getMessage()


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent writes nothing, so this returns when it is gone.
    os._exit(1)
