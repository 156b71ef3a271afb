"""The exchange at the size of a pod: its routes as data, and its program on simulated devices."""

import collections
import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from input_pipeline._src.devices.dealing import Dealer
from input_pipeline._src.devices.routes import Cluster, Routes, Stage, plan_routes
from input_pipeline._src.stream import choose_readers
from tests.support.hosts import ROOT

ROW_BYTES = 4 * (4096 + 512 + 2)


def cluster_of(devices, expansion, slices=1, seed=None):
    """With a seed, a host's devices are not neighbours, as on a torus."""
    hosts = np.arange(devices) // 4
    if seed is not None:
        hosts = np.random.default_rng(seed).permuted(hosts.reshape(slices, -1), axis=1).ravel()
    of_hosts = [host * slices // (devices // 4) for host in range(devices // 4)]
    return Cluster(hosts[:, None], of_hosts, choose_readers(of_hosts, expansion))


@pytest.mark.parametrize(
    ("devices", "expansion", "slices", "rows", "seed"),
    [
        (256, 4, 1, 16384, None),
        (256, 4, 1, 16384, 1),
        (512, 8, 2, 8192, 2),
        (96, 1, 3, 1920, 3),
        (4096, 16, 16, 4096, 4),
    ],
)
def test_the_stages_bring_every_row_home_and_are_seldom_repeated(
    devices, expansion, slices, rows, seed
):
    cluster, rng, repeats = (
        cluster_of(devices, expansion, slices, seed),
        np.random.default_rng(0),
        0,
    )
    stages = plan_routes(cluster, rows, rows // devices, ROW_BYTES).stages
    own_devices = np.argsort(cluster.hosts.ravel(), kind="stable").reshape(-1, 4)[cluster.readers]
    for _ in range(20):
        homes = rng.permutation(rows).reshape(len(own_devices), -1) // (rows // devices)
        homes = np.take_along_axis(homes, stages[0].peer_of(homes).argsort(axis=1), axis=1)
        at, homes = own_devices[:, np.arange(homes.shape[1]) % 4].ravel(), homes.ravel()
        for stage in stages:
            groups = np.array(stage.groups(devices))
            group_of = np.argsort(groups.ravel()) // stage.peers
            repeats += np.bincount(at * stage.peers + stage.peer_of(homes)).max() > stage.capacity
            at = groups[group_of[at], stage.peer_of(homes)]
        assert (at == homes).all()
    assert repeats <= 3


@pytest.mark.parametrize("seed", range(30))
def test_no_call_gives_a_device_or_a_pair_of_them_more_rows_than_it_has_room_for(seed):
    rng = np.random.default_rng(seed)
    copies = rng.choice([1, 2])
    stages = tuple(
        Stage(stride=stride, peers=peers, capacity=rng.integers(1, 6))
        for stride, peers in rng.permutation([(1, 2), (2, 3), (6, 4)])
    )
    routes = Routes(slab_rows=rng.integers(1, 20), stages=stages)
    numbers = rng.permutation(24 * copies).reshape(-1, 4)
    readers = rng.choice(rng.integers(1, len(numbers) + 1), 240)
    destinations = rng.permutation(240)
    deal = Dealer(routes, 10, copies, numbers).deal(readers, destinations)
    loads = collections.Counter()
    for row, destination in enumerate(destinations):
        call = deal.calls[row]
        shard, copy = divmod(numbers[readers[row], deal.devices[row]], copies)
        loads[call, "slab", shard, copy, routes.slab_rows] += 1
        for stage in stages:
            [group] = [each for each in stage.groups(24) if shard in each]
            peer = group[stage.peer_of(destination // 10)]
            loads[call, stage, (shard, peer), copy, stage.capacity] += 1
            shard = peer
        assert shard == destination // 10
    assert all(rows <= room for (*_, room), rows in loads.items())
    assert set(deal.calls) == set(range(deal.calls.max() + 1))


def test_only_one_stage_leaves_a_slice():
    cluster = cluster_of(512, 4, slices=2, seed=0)
    stages = plan_routes(cluster, 16384, 32, ROW_BYTES).stages
    assert [
        any(len({device // 256 for device in group}) > 1 for group in each.groups(512))
        for each in stages
    ].count(True) == 1


def test_a_small_batch_keeps_the_all_reduce():
    assert plan_routes(cluster_of(16, 2), 64, 4, ROW_BYTES).stages == ()
    assert plan_routes(cluster_of(16, 2), 1024, 64, ROW_BYTES).stages != ()


def compiled(*arguments, before=()):
    command = [*before, sys.executable, "-m", "scripts.compile_exchange", *map(str, arguments)]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def check_pod(report):
    """Checks 16,384 rows of 4,096 on 256 devices, each of which has 2.1 MB of them as its own."""
    sizes = {
        kind: max(size for each, size in report["collectives"] if each == kind)
        for kind, _ in report["collectives"]
    }
    assert sizes.keys() == {"all-to-all", "all-reduce"} and sizes["all-reduce"] < 300_000
    assert report["bytes"] < 8 * 64 * 4096 * 8 and report["loops"] == 0
    assert report["held_bytes"] < 10e6 and report["peak_bytes"] < 50e6


@pytest.mark.processes
def test_a_pod_moves_a_few_times_its_own_rows():
    check_pod(compiled("--devices=256", "--rows=16384"))


@pytest.mark.processes
def test_two_slices_with_placeholders_get_every_row_and_send_only_the_real_ones():
    report = compiled(
        "--devices=32", "--slices=2", "--rows=1024", "--length=2048", "--loaded", "--run"
    )
    assert report["right"] and len(report["stages"]) > 1
    assert (
        report["bytes"] < report["batch_bytes"]
    )  # With the placeholders, the batch is four times that.


@pytest.mark.processes
@pytest.mark.skipif(
    not importlib.util.find_spec("libtpu") or not shutil.which("unshare"),
    reason="it needs libtpu, and unshare for it",
)
@pytest.mark.parametrize(("topology", "slices"), [("v5e:4x4", 1), ("v5e:4x4", 2), ("v5e:16x16", 1)])
def test_the_tpu_compiler_keeps_the_all_to_alls(topology, slices):
    rows = 16384 if topology == "v5e:16x16" else 1024 * slices
    report = compiled(
        f"--topology={topology}", f"--slices={slices}", f"--rows={rows}", before=("unshare", "-n")
    )
    assert report["bytes"] < 8 * 64 * 4096 * 8 and "all-to-all" in dict(report["collectives"])
    if rows == 16384:
        check_pod(report)
