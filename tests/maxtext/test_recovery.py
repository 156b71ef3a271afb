"""Emergency checkpoints, multi-tier checkpoints and elastic snapshots."""

import shutil
import types

import jax
import numpy as np
import pytest

import input_pipeline as ip
from tests.maxtext.running import train
from tests.support.data import id_documents, write
from tests.support.loading import config_for, digests, load, take

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("kind", ["enable_emergency_checkpoint", "enable_multi_tier_checkpointing"])
@pytest.mark.slow
def test_a_run_killed_after_a_local_checkpoint_resumes_with_the_losses_of_the_unbroken_run(
    tmp_path, kind
):
    files = write(tmp_path / "a.jsonl", [[id % 500 for id in each] for each in id_documents(2000)])
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        "tokenize_train_data=false",
        "global_batch_size=4",
    ]
    keys += [
        "ici_data_parallelism=2",
        "ici_fsdp_parallelism=1",
        "steps=13",
        "learning_rate_schedule_steps=13",
    ]
    unbroken, expected, _ = train(tmp_path, "unbroken", *keys, "enable_checkpointing=false")
    assert unbroken.returncode == 0, unbroken.stderr[-3000:]

    keys += [
        f"{kind}=true",
        f"local_checkpoint_directory={tmp_path}/local",
        "local_checkpoint_period=2",
        "checkpoint_period=12",
    ]
    keys += ["multi_tier_checkpointing_backup_interval_minutes=5", "mtc_data_parallelism=2"] * (
        "multi" in kind
    )
    states = tmp_path / "run" / "data_states"
    # The state of step 10 is stored, but the model of that step may not be.
    killed, _, _ = train(
        tmp_path,
        "run",
        *keys,
        hosts=2,
        devices=1,
        until=(states / "10" / "input_pipeline.json").exists,
    )
    assert killed.returncode == -9, killed.stderr[-3000:]
    assert (states / "2").exists() == ("multi" in kind)

    shutil.move(states, tmp_path / "aside")
    refused, _, _ = train(tmp_path, "run", *keys, hosts=2, devices=1)
    assert (
        refused.returncode
        and "data_states" in refused.stderr
        and "allow_data_restart" in refused.stderr
    )
    shutil.move(tmp_path / "aside", states)
    resumed, after, last = train(tmp_path, "run", *keys, hosts=2, devices=1)
    assert resumed.returncode == 0, resumed.stderr[-3000:]
    assert min(after) in (7, 9, 11) and max(after) == 12 and last["data/batches"] == 13
    for step, figures in after.items():
        assert figures == pytest.approx(expected[step], abs=0.0011)


def test_a_snapshot_takes_the_data_to_a_new_mesh(tmp_path, monkeypatch):
    from flax import nnx
    from maxtext.common import snapshotting

    from input_pipeline._src.maxtext.checkpoints import for_snapshots

    stock = snapshotting._elastic_iterator
    monkeypatch.setattr(
        snapshotting, "_elastic_iterator", lambda iterator: for_snapshots(stock, iterator)
    )
    files = write(tmp_path / "a.jsonl", id_documents(400))

    def start(devices, value):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("data",))
        weights = jax.device_put(np.full(4, value, np.float32), jax.NamedSharding(mesh, jax.P()))
        return ip.create_data_iterator(config_for(files), mesh)[0], nnx.State(
            {"model": {"w": nnx.Param(weights)}}
        )

    batches, state = start(4, 7)
    before, snapshotter = take(batches, 3), snapshotting.Snapshotter()
    snapshotting.save_snapshot(snapshotter, state, 2, batches)
    assert snapshotting.wait_for_snapshot(snapshotter, 2)
    take(batches, 2)
    batches, empty = start(2, 0)
    restored = snapshotting.load_snapshot(snapshotter, empty, types.SimpleNamespace(), batches)
    assert np.asarray(jax.tree.leaves(restored)[0]).tolist() == [7] * 4
    assert digests(before + take(batches)) == digests(load(files))
