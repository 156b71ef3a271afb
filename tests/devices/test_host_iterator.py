"""`create_host_iterator` gives the batches and states of `create_data_iterator`, as NumPy."""

import concurrent.futures
import subprocess
import sys

import numpy as np
import pytest

import input_pipeline as ip
from tests.support import data
from tests.support.loading import config_for, digests, take, through_json


class DoublesWithJax(ip.Task):
    fields = (ip.Field("first", per="row", dtype=np.float32, padding=-2),)

    def read(self, record, rng):
        return {"tokens": record["text"], "first": record["text"][0] / 2}

    def columns(self, batch):
        return batch | {"inputs": batch["inputs"].at[:, 0].multiply(2)}


@pytest.fixture
def files(tmp_path):
    documents = [list(range(100 + i, 102 + i + i % 20)) for i in range(90)]
    return data.write(tmp_path / "a.jsonl", [{"text": ids, "w": 0.5} for ids in documents])


def assert_same(on_host, on_devices):
    assert list(on_host) == list(on_devices)
    for name, column in on_host.items():
        assert type(column) is np.ndarray
        np.testing.assert_array_equal(column, np.asarray(on_devices[name]), name, strict=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"holdout": 0.2, "eval_interval": 1, "add_source_column": True, "extra_columns": "w"},
        {"global_batch_size": None, "per_device_batch_size": 0.5, "batch_layout": "loaded"},
        {
            "global_batch_size": 12,
            "enable_rampup_batch_size": True,
            "per_device_batch_size_start": 1,
            "per_device_batch_size_increment": 1,
            "global_rampup_samples": 16,
        },
        {"training_objective": "block_diffusion", "block_diffusion_mask_id": 7},
        {"task": DoublesWithJax},
    ],
    ids=["evaluation", "placeholders", "ramp-up", "a preset's columns", "a user's columns"],
)
def test_every_batch_and_state_is_that_of_the_devices(files, keys):
    keys = dict(keys)
    config = config_for(mixture={"a": {"path": files, "task": keys.pop("task", None)}}, **keys)
    pairs = zip(ip.create_host_iterator(config), ip.create_data_iterator(config), strict=True)
    for on_host, on_devices in pairs:
        if on_devices is None:
            assert on_host is None
            continue
        for batch, expected in zip(on_host, on_devices, strict=True):
            assert_same(batch, expected)
            assert on_host.get_state() == on_devices.get_state()
        assert on_host.stats()["tokens"] == on_devices.stats()["tokens"] > 0


def test_synthetic_data_is_that_of_the_devices():
    config = ip.Config(per_device_batch_size=1, max_target_length=16, add_source_column=True)
    on_host = next(ip.create_host_iterator(config)[0])
    on_devices = next(ip.create_data_iterator(config)[0])
    assert_same(on_host, on_devices)


def test_a_state_moves_between_the_host_and_the_devices(files):
    config = config_for(files, global_batch_size=4)
    expected = digests(take(ip.create_data_iterator(config)[0]))
    on_host, _ = ip.create_host_iterator(config)
    on_devices, _ = ip.create_data_iterator(config)
    batches = take(on_host, 2)
    on_devices.set_state(through_json(on_host.get_state()))
    batches += take(on_devices, 2)
    on_host.set_state(through_json(on_devices.get_state()))
    assert digests(batches + take(on_host)) == expected


def test_threads_that_share_an_iterator_get_each_batch_once(files):
    config = config_for(files, global_batch_size=2)
    expected = digests(take(ip.create_host_iterator(config)[0]))
    train, _ = ip.create_host_iterator(config)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda _: next(train), expected))
    assert sorted(digests(batches)) == sorted(expected)


def test_changing_one_column_changes_no_other(files):
    batch = next(ip.create_host_iterator(config_for(files))[0])
    batch["inputs_position"][:] = -5
    assert batch["targets_position"].min() == 0


@pytest.mark.processes
def test_it_starts_no_backend_of_jax(files):
    program = f"""
import jax
import input_pipeline as ip
jax.config.update("jax_platforms", "none_such")  # Any use of a device would raise.
config = ip.Config(grain_train_files={str(files)!r}, tokenize_train_data=False, global_batch_size=4)
train, _ = ip.create_host_iterator(config)
print(next(train)["inputs"].shape)
train.set_state(train.get_state())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "(4, 2048)\n", result.stderr
