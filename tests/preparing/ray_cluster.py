"""Runs `prepare` on three Ray nodes, and kills the one that is in the middle of a part.

Ray connects to a public address to learn its own. So this must run under `unshare -n`, where there
is nothing but loopback. The arguments are the config, the output and the folder of the `Gate`.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from tests.preparing.transforms import GATE

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}


def run(config, output, gate):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    os.environ[GATE] = gate
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False, **NODE)
        nodes = [cluster.add_node(num_cpus=1, **NODE) for _ in range(2)]
        command = [sys.executable, "-m", "tests.preparing.transforms", "prepare", config]
        command += [f"--output={output}", "--engine=ray"]
        variables = os.environ | {"RAY_ADDRESS": cluster.address}
        with subprocess.Popen(command, env=variables) as driver:
            try:
                kill_the_waiting_node(cluster, nodes, Path(gate), driver)
                return driver.wait()
            finally:
                driver.kill()
    finally:
        cluster.shutdown()


def kill_the_waiting_node(cluster, nodes, gate, driver):
    while not any(gate.glob("2*")):
        assert driver.poll() is None
        time.sleep(0.1)
    worker = psutil.Process(int(next(gate.glob("2*")).name.partition("-")[2]))
    ancestors = {each.pid for each in worker.parents()}
    [node] = [each for each in nodes if each.all_processes["raylet"][0].process.pid in ancestors]
    cluster.remove_node(node, allow_graceful=False)
    if worker.is_running():
        worker.kill()
    (gate / "open").touch()


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
