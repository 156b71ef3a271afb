"""How a batch lies on the devices of one host."""

import collections
import logging

import jax
import pytest

import input_pipeline as ip
from tests.support.data import id_documents, write
from tests.support.loading import config_for, digests, iterator, iterators, load, take


def test_loaded_rows_follow_the_real_ones_as_minus_one(tmp_path):
    files = write(tmp_path / "a.jsonl", id_documents(50))
    trained, loaded = (
        load(files, batch_layout=layout, expansion_factor_real_data=2)
        for layout in ("trained", "loaded")
    )
    assert digests(
        {name: column[:8] for name, column in batch.items()} for batch in loaded
    ) == digests(trained)
    assert all(
        column.shape == (16, 32) and (column[8:] == -1).all()
        for batch in loaded
        for column in batch.values()
    )


@pytest.mark.parametrize(("rows", "shard"), [(8, (2, 32)), (6, (3, 32)), (3, (3, 32))])
def test_trailing_axes_are_left_out_until_the_batch_divides(tmp_path, rows, shard):
    keys = {"ici_data_parallelism": 2, "global_batch_size": rows}
    batch = next(iterator(write(tmp_path / "a.jsonl", id_documents(50)), **keys))
    assert {column.sharding.shard_shape(column.shape) for column in batch.values()} == {shard}


def test_create_mesh_follows_maxtexts_keys():
    def shape(**keys):
        return {
            axis: size for axis, size in ip.create_mesh(ip.Config(**keys)).shape.items() if size > 1
        }

    assert shape() == {"fsdp": 4}
    assert shape(ici_pipeline_parallelism=2) == {"stage": 2, "fsdp": 2}
    assert shape(mesh_axes=["batch", "model"], ici_model_parallelism=2) == {"batch": 2, "model": 2}
    for keys in (
        {"ici_tensor_parallelism": 3},
        {"ici_data_parallelism": -1},
        {"ici_tensr_parallelism": 2},
        {"num_slices": 2},
    ):
        with pytest.raises(ip.ConfigError, match=r"parallelism|num_slices"):
            shape(**keys)


def test_synthetic_data_is_one_fixed_batch_that_resumes():
    keys = {"dataset_type": "synthetic", "vocab_size": 50, "eval_interval": 1, "eval_steps": 2}
    train, evaluation = iterators(**keys)
    first, second = take(train, 2)
    assert digests([first]) == digests([second])
    assert set(first["inputs"].ravel()) <= set(range(50)) and len(set(first["inputs"].ravel())) > 40
    assert (first["targets"][:, :-1] == first["inputs"][:, 1:]).all()
    assert len(list(evaluation)) == len(list(evaluation)) == 2
    other = iterator(**keys)
    other.set_state(train.get_state())
    assert other.stats()["batches"] == 2


def test_next_compiles_nothing_also_in_another_mesh_context(tmp_path, small_windows, caplog):
    keys = {
        "enable_rampup_batch_size": True,
        "per_device_batch_size_start": 1,
        "per_device_batch_size_increment": 1,
    }
    config = config_for(
        write(tmp_path / "a.jsonl", id_documents(300)), global_rampup_samples=20, **keys
    )
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        train, _ = ip.create_data_iterator(config, jax.make_mesh((4,), ("x",)))
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            sizes = collections.Counter(len(batch["inputs"]) for batch in train)
    assert sizes[4] == 5 and sizes[8] > 5
    assert "ompil" not in caplog.text
