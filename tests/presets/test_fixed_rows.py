"""`mmap_npy`, `olmo_grain` and `c4_mlperf`.

tests/maxtext/test_data_types.py compares them with MaxText's own code.
"""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline._src.commands import main
from input_pipeline._src.presets.megatron import order as megatron_order
from tests.sources.test_catalogues import IDS as TFDS_IDS
from tests.sources.test_catalogues import write_tfds
from tests.support.data import EOD, id_documents, write
from tests.support.hosts import run_hosts, whole
from tests.support.loading import (
    check_resume_at_every_step,
    digests,
    iterator,
    iterators,
    load,
    take,
)
from tests.support.threads import numpy_iterator

pytestmark = pytest.mark.usefixtures("small_windows")


def write_blend(folder, url=None):
    """Two sources, of which the first has two shards."""
    for name, first, count in (("a/x", 0, 40), ("a/w", 100, 50), ("b", 200, 30)):
        write(folder / f"{name}.bin", id_documents(count, first, longest=60))
    root = url or folder
    blend = f"{root}/cache|{root}/a,0.7;{root}/cache|{root}/b,0.3"
    return {"files": blend, "grain_file_type": "mmap_npy", "mmap_eod_id": EOD, "steps": 20}


@given(
    st.lists(st.sampled_from([1, 1, 2, 3, 0.1, 0.004, 7.3]), min_size=1, max_size=6),
    st.integers(0, 900),
)
def test_a_blend_made_side_by_side_is_that_of_the_serial_rule(weights, start):
    weights, counts, expected = megatron_order.normalized(weights), np.zeros(len(weights), int), []
    for row in range(1000):
        expected.append(
            [source := int(np.argmax(weights * max(row, 1) - counts)), int(counts[source])]
        )
        counts[source] += 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(megatron_order, "_RUNS", 32), patch.setattr(megatron_order, "_RUN_ROWS", 8)
        blend = megatron_order.Blend(weights)
        assert (
            blend.rows(start, 1000).tolist() == expected[start:]
            and blend.rows(0, 300).tolist() == expected[:300]
        )


def test_megatrons_order_resumes_exactly_and_stays_pinned_when_the_plan_changes(tmp_path, caplog):
    keys = write_blend(tmp_path)
    batches = check_resume_at_every_step(lambda: numpy_iterator(**keys))
    assert (
        len(batches)
        == 20
        == ip.estimate_steps(
            ip.Config(
                dataset_type="grain",
                grain_train_files=keys["files"],
                grain_file_type="mmap_npy",
                steps=20,
                global_batch_size=8,
                max_target_length=32,
            )
        )
    )
    assert all(
        (b["targets"][:, :-1] == b["inputs"][:, 1:]).all() and b["targets_segmentation"].all()
        for b in batches
    )
    take(train := iterator(**keys), 5)
    state = train.get_state()
    assert len(json.dumps(state)) < 2000
    longer = iterator(**keys | {"steps": 300})
    assert digests(take(longer, 5)) != digests(batches[:5])
    longer.set_state(state)
    assert (
        digests(take(longer)) == digests(batches[5:])
        and "the 160 rows that this run first planned" in caplog.text
    )
    for changed in ({"data_shuffle_seed": 1}, {"max_target_length": 16}, {"mmap_npy_split": "9,1"}):
        with pytest.raises(ip.StateError, match=f"was read with {next(iter(changed))}="):
            iterator(**keys | changed).set_state(state)


def test_inspect_marks_the_loss_that_megatrons_samples_carry(tmp_path, capsys, caplog):
    keys = write_blend(tmp_path)
    batch = take(train := iterator(**keys, packing=False), 1)[0]
    assert "packing is set, but has no effect" in caplog.text and (batch["inputs"] == EOD).any()
    (tmp_path / "state.json").write_text(json.dumps(train.get_state()))
    words = [f"{key}={value}" for key, value in keys.items()] + [
        "dataset_type=grain",
        "max_target_length=32",
    ]
    words[0] = f"grain_train_{words[0]}"
    assert (
        main(
            [
                "inspect",
                *words,
                "packing=false",
                "--step=0",
                "--json",
                f"--checkpoint={tmp_path}/state.json",
            ]
        )
        == 0
    )
    for row in json.loads(capsys.readouterr().out)["rows"]:
        [document] = row["documents"]
        assert [(each["loss"], len(each["ids"])) for each in document["spans"]] == [
            (False, 1),
            (True, 31),
        ]
        assert "columns" not in document
    assert "first planned" not in caplog.text


def _megatron(keys):
    train = iterator(**keys, expansion_factor_real_data=2, batch_layout="loaded")
    return digests([{name: each[:8] for name, each in batch.items()} for batch in whole(train)])


@pytest.mark.processes
def test_megatrons_order_is_the_same_from_gcs_with_one_of_two_hosts_reading(tmp_path, bucket, gcs):
    keys, environments = write_blend(*bucket), [gcs.environment(str(host)) for host in range(2)]
    assert (
        run_hosts(_megatron, 2, 1, environments, keys=keys)
        == [digests(load(**write_blend(tmp_path)))] * 2
    )
    assert {entry["client"] for entry in gcs.take_log()} == {"0"}


def test_a_stored_blend_is_followed_and_a_damaged_index_is_named(tmp_path):
    keys = write_blend(tmp_path)
    expected = digests(load(**keys))
    cached = list((tmp_path / "cache").iterdir())
    assert digests(load(**keys)) == expected and len(cached) == 2

    def stored(sources, samples):
        np.save(tmp_path / "x-BlendedDataset-train-dataset_index.npy", sources)
        np.save(tmp_path / "x-BlendedDataset-train-dataset_sample_index.npy", samples)
        return load(**keys, blend_index_dir=tmp_path)

    sources, samples = np.repeat([1, 0], [40, 120]), np.r_[:40, :120]
    firsts = {
        id
        for batch in stored(sources, samples)[:5]
        for id in batch["inputs"].ravel().tolist()
        if id >= 1000
    }
    assert firsts and min(firsts) >= 1200
    for arrays, message in (
        ((sources[1:], samples[1:]), "dataset_index.npy has 159 entries"),
        ((sources + 1, samples), "dataset_index.npy is of another blend"),
        ((sources, samples[::-1]), "dataset_sample_index.npy does not count"),
    ):
        with pytest.raises(ip.DataError, match=message):
            stored(*arrays)
    cached[0].write_bytes(b"\1" + cached[0].read_bytes()[1:-8] + bytes(8))
    with pytest.raises(ip.DataError, match=f"{cached[0].name} is damaged"):
        load(**keys)
    (tmp_path / "b.idx").write_bytes((tmp_path / "a" / "x.idx").read_bytes())
    with pytest.raises(ip.DataError, match="b.idx covers"):
        load(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"files": "only/a/prefix"}, "must be 'folder|prefix"),
        ({"files": "cache|absent"}, "absent is neither the prefix"),
        ({"holdout": 0.1}, "holdout would change the rows of mmap_npy"),
        ({"train_split": "train[:50%]"}, "Use mmap_npy_split"),
        ({"mmap_npy_split": "0,1"}, "leaves no part"),
        ({"mmap_npy_split": "a,b"}, "mmap_npy_split"),
    ],
)
def test_what_would_not_give_megatrons_order_is_refused(tmp_path, keys, message):
    with pytest.raises(ip.ConfigError, match=message):
        load(**write_blend(tmp_path) | keys)


def write_olmo(folder, rows, length, dtype="uint32"):
    """Three files with a tail each, which the index has under another prefix."""
    files, offset = [], 0
    for i, part in enumerate(np.array_split(rows, 3)):
        (ids := np.append(part, [9] * 5).astype(dtype)).tofile(folder / f"{i}.npy")
        files.append(
            {
                "path": f"gs://elsewhere/{i}.npy",
                "label": "a",
                "n_tokens": len(ids),
                "n_instances": len(part),
                "instance_offset": offset,
            }
        )
        offset += len(part)
    index = {
        "format_version": "1",
        "sequence_length": length,
        "dtype": dtype,
        "tokenizer": "t",
        "files": files,
    }
    index |= {
        "total_instances": offset,
        "total_tokens": sum(file["n_tokens"] for file in files),
        "fingerprint": "f",
    }
    (folder / "index.json").write_text(json.dumps(index))
    keys = {
        "dataset_type": "olmo_grain",
        "olmo_index_path": str(folder / "index.json"),
        "max_target_length": length,
    }
    return keys | {"olmo_path_remap_from": "gs://elsewhere", "olmo_path_remap_to": str(folder)}


def test_olmo_gives_each_row_once_an_epoch_without_end_and_masks_repeats(tmp_path):
    rows = np.random.default_rng(0).integers(0, 10**5, (48, 80))
    rows[:, 0], rows[3, 9:41], rows[4, 9:40], rows[5, 9:73] = np.arange(48), 7, 7, [7, 8] * 32
    keys = write_olmo(tmp_path, rows, 80)
    train, evaluation = iterators(**keys, eval_interval=1, eval_steps=2, allow_eval_overlap=True)
    batches = take(train, 12)
    for epoch in (batches[:6], batches[6:]):
        found = {name: np.concatenate([batch[name] for batch in epoch]) for name in epoch[0]}
        in_order = found["inputs"][:, 0].argsort()
        assert (found["inputs"][in_order] == rows).all() and "targets_position" not in found
        assert found["targets_segmentation"][in_order].sum(axis=1).tolist() == [
            0 if i in (3, 5) else 79 for i in range(48)
        ]
    evaluated = take(evaluation)
    assert len(evaluated) == 2 and digests(evaluated) != digests(batches[:2])
    (resumed := iterator(**keys)).set_state(train.get_state())
    assert digests(take(resumed, 9)) == digests(take(train, 9))
    assert all(
        b["targets_segmentation"][:, :-1].all()
        for b in load(**keys, olmo_apply_ngram_filter=False, num_epoch=2)
    )


def test_an_olmo_index_that_does_not_fit_is_named(tmp_path):
    keys = write_olmo(tmp_path, np.ones((9, 32)), 32)
    with pytest.raises(ip.ConfigError, match="index.json is for rows of 32"):
        iterator(**keys | {"max_target_length": 16})
    with pytest.raises(ip.ConfigError, match="Set eval_steps"):
        iterator(**keys, eval_interval=1, allow_eval_overlap=True)
    np.save(tmp_path / "1.npy", np.fromfile(tmp_path / "1.npy", "uint32"))
    with pytest.raises(
        ip.DataError, match="1.npy has 532 bytes, but .*index.json gives it 101 ids"
    ):
        iterator(**keys)
    (tmp_path / "0.npy").unlink()
    with pytest.raises(ip.DataError, match="0.npy is missing"):
        iterator(**keys)
    (tmp_path / "index.json").write_text(
        (tmp_path / "index.json")
        .read_text()
        .replace('"instance_offset": 3', '"instance_offset": 4')
    )
    with pytest.raises(ip.DataError, match="index.json is damaged.*do not add up"):
        iterator(**keys)


def mlperf_keys(folder, tokenizer):
    write_tfds(folder, "tfrecord")
    keys = {
        "dataset_type": "c4_mlperf",
        "dataset_path": str(folder),
        "dataset_name": "sample:1.0.0",
        "tokenizer_path": tokenizer,
        "vocab_size": 2000,  # The ids are not the tokenizer's.
    }
    return keys | {
        "eval_dataset_name": "sample:1.0.0",
        "tokenize_train_data": False,
        "tokenize_eval_data": False,
    }


def test_mlperf_cuts_a_stream_into_full_rows_and_counts_what_it_drops(
    tmp_path, sentencepiece_model
):
    keys = mlperf_keys(tmp_path, sentencepiece_model) | {"global_batch_size": 1}
    batches = check_resume_at_every_step(lambda: numpy_iterator(**keys))
    take(train := iterator(**keys))
    assert (
        train.stats()["tokens"]
        == 32 * len(batches)
        == sum(len(ids) + 1 for ids in TFDS_IDS[:300]) - train.stats()["tokens_truncated"]
    )
    for batch in batches:
        assert batch["targets_segmentation"].all() and batch["inputs_segmentation"].max() == 1
        assert batch["targets"][0].tolist() == [*batch["inputs"][0, 1:], train.tokenizer.eos_id]
    firsts = [id for batch in batches for id in batch["inputs"][0].tolist() if id >= 1000]
    assert len(firsts) == len(set(firsts))


@pytest.mark.parametrize("kind", ["mmap_npy", "olmo_grain", "c4_mlperf"])
def test_plan_samples_each_type_with_its_evaluation(tmp_path, sentencepiece_model, capsys, kind):
    if kind == "mmap_npy":
        keys = write_blend(tmp_path) | {"dataset_type": "grain"}
        keys["grain_train_files"] = keys["grain_eval_files"] = keys.pop("files")
    elif kind == "olmo_grain":
        keys = write_olmo(tmp_path, np.arange(9 * 32).reshape(9, 32), 32) | {
            "allow_eval_overlap": True
        }
    else:
        keys = mlperf_keys(tmp_path, sentencepiece_model) | {"eval_split": "train"}
    keys |= {"max_target_length": 32, "global_batch_size": 2, "eval_interval": 5, "eval_steps": 2}
    assert main(["plan", *(f"{key}={value}" for key, value in keys.items()), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sources"][0]["estimated_tokens"] > 0


def _mlperf(keys):
    _, evaluation = iterators(**keys, expansion_factor_real_data=2)
    return [[batch["inputs"].tolist() for batch in whole(evaluation)] for _ in range(2)]


@pytest.mark.processes
def test_mlperfs_evaluation_set_is_the_streams_first_rows_on_any_cluster(
    tmp_path, sentencepiece_model
):
    keys = mlperf_keys(tmp_path, sentencepiece_model) | {
        "eval_interval": 1,
        "eval_steps": 4,
        "eval_split": "train",
    }
    in_turn = [
        ids for at in (0, 16) for first in (0, 100, 170) for ids in TFDS_IDS[first + at :][:16]
    ]
    expected = (
        np.array([id for ids in in_turn for id in (*ids, 2)][:1024]).reshape(4, 8, 32).tolist()
    )
    assert run_hosts(_mlperf, 2, keys=keys) == [[expected] * 2] * 2
