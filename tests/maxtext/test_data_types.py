"""The presets with fixed rows beside MaxText's code on the same files, and its own configs."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.config import resolve
from input_pipeline._src.presets.olmo import have_repeats
from input_pipeline._src.sources import row_format_of
from tests.maxtext.running import CONFIGS, train
from tests.presets.test_fixed_rows import write_blend, write_olmo
from tests.support.data import EOD, id_documents, text_documents, write, write_megatron
from tests.support.loading import digests, iterator, iterators, take


@pytest.mark.parametrize("seed", range(12))
def test_mmap_npy_gives_the_batches_of_maxtexts_pipeline_on_one_host(tmp_path, stock_config, seed):
    from maxtext.input_pipeline import grain_data_processing

    rng, blend = random.Random(seed), write_blend(tmp_path)["files"]
    write_megatron(
        tmp_path / "c", [*id_documents(90), (), ()], "int32", [0, *range(1, 90, 3), 91, 92]
    )
    one = f"{tmp_path}/cache|{tmp_path}/a/x:{tmp_path}/b:{tmp_path}/a/w"
    files = [blend, one, f"{blend};{one},0;{one},0.05", f"{tmp_path}/cache|{tmp_path}/c"][seed % 4]
    steps = rng.choice([3, 11, 26, 47])
    keys = {
        "grain_train_files": files,
        "grain_eval_files": files,
        "steps": steps,
        "data_shuffle_seed": rng.randrange(999),
    }
    keys |= {
        "mmap_npy_split": rng.choice(["", "80,20", "7,2,1"]),
        "mmap_split_sentences": seed % 4 == 3,
    }
    keys |= {key: rng.random() < 0.6 for key in ("reset_attention_mask", "eod_mask_loss")}
    keys |= {
        "packing_max_segments_per_sample": rng.choice([0, 4, 25]),
        "eval_steps": rng.choice([-1, 2]),
        "eval_interval": 5,
    }
    keys |= {
        "dataset_type": "grain",
        "grain_file_type": "mmap_npy",
        "mmap_eod_id": EOD,
        "per_device_batch_size": 1,
    }
    keys |= {
        "max_target_length": 32,
        "max_prefill_predict_length": 8,
        "grain_worker_count": 0,
        "grain_worker_count_eval": 0,
    }
    config = stock_config(*(f"{key}={json.dumps(value)}" for key, value in keys.items()))
    mesh = ip.create_mesh(config)
    ours, our_evaluation = ip.create_data_iterator(config, mesh)
    theirs = take(grain_data_processing.make_grain_train_iterator(config, mesh, [0]), steps)
    assert len(theirs) == steps and digests(take(ours, steps)) == digests(theirs)
    evaluated = take(grain_data_processing.make_grain_eval_iterator(config, mesh, [0]), 2)
    for ours, theirs in zip(take(our_evaluation, 2), evaluated, strict=True):
        is_real = (
            ours["inputs_segmentation"][:, 0] > 0
        )  # MaxText fills up a last batch with its EOD.
        assert is_real.any() and (theirs["inputs"][~is_real] == EOD).all()
        assert digests([{name: each[is_real] for name, each in ours.items()}]) == digests(
            [{name: each[is_real] for name, each in theirs.items()}]
        )


def test_olmo_gives_the_rows_and_masks_of_maxtexts_pipeline(tmp_path):
    from maxtext.input_pipeline import olmo_data, olmo_data_grain

    rng = np.random.default_rng(0)
    rows = rng.integers(0, 10**5, (600, 512))
    for i, row in enumerate(
        rows
    ):  # Repeats about as long as the limit, away from the ends that MaxText joins.
        period = 1 + i % 14
        size = 32 * period + rng.integers(-2, 2)
        row[0], row[20 + i % 7 :][:size] = i, np.resize(rng.integers(0, 10**5, period), size)
    assert 200 < have_repeats(rows).sum() < 400
    keys = write_olmo(tmp_path, rows, 512)
    source = olmo_data_grain.OlmoNpyDataSource(
        olmo_data.load_index(keys["olmo_index_path"]), path_remap={"gs://elsewhere": str(tmp_path)}
    )
    theirs = [
        olmo_data_grain.ShiftToInputsTargets().map(
            olmo_data_grain.NgramFilterTransform().map(source[i])
        )
        for i in range(len(source))
    ]
    [ours] = take(iterator(**keys, global_batch_size=600), 1)
    assert ours.keys() == theirs[0].keys()
    for name, column in ours.items():
        assert np.array_equal(
            column[ours["inputs"][:, 0].argsort()], [row[name] for row in theirs]
        ), name


@pytest.mark.parametrize("holds_ids", [True, False], ids=["ids", "text"])
@pytest.mark.parametrize("is_one_stream", [True, False], ids=["stream", "groups"])
def test_c4_mlperf_gives_the_rows_of_maxtexts_pipeline_with_tensorflow(
    tmp_path, sentencepiece_model, holds_ids, is_one_stream
):
    pytest.importorskip("tensorflow")
    import tensorflow_datasets as tfds
    from maxtext.input_pipeline import tfds_data_processing_c4_mlperf as stock

    count = (
        24_569 if holds_ids else 900
    )  # The second group of evaluation shares a row with the first.
    documents = (
        [(i % 5, i % 3, 7)[: i % 4] for i in range(count)]
        if holds_ids
        else ["", *text_documents(count - 1, longest=4)]
    )
    folder, splits = tmp_path / "sample" / "1.0.0", []
    for split, own, shards in (("train", documents[:400], 1), ("validation", documents, 19)):
        edges = [len(own) * i * i // shards**2 for i in range(shards + 1)]
        for i in range(shards):
            write(folder / "a.tfrecord", own[edges[i] : edges[i + 1]])
            (folder / "a.tfrecord").rename(
                folder / f"sample-{split}.tfrecord-{i:05}-of-{shards:05}"
            )
        splits.append({"name": split, "shardLengths": np.diff(edges).tolist()})
    (folder / "dataset_info.json").write_text(
        json.dumps(
            {"name": "sample", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
        )
    )
    feature = (
        tfds.features.Tensor(shape=(None,), dtype=np.int32) if holds_ids else tfds.features.Text()
    )
    tfds.features.FeaturesDict({"text": feature}).save_config(folder)
    tokenizer = stock.get_tokenizer(sentencepiece_model, "sentencepiece", True, True, None)
    mode = {"is_tokenized_dataset": holds_ids, "use_stream_chunking": is_one_stream}

    def records(split):
        return stock.rekey(
            stock.get_dataset("sample:1.0.0", split, 0, 1, str(tmp_path)),
            {"inputs": None, "targets": "text"},
        )

    def same(ours, theirs):
        ours, theirs = (
            {name: np.concatenate([b[name] for b in each]) for name in ours[0]}
            for each in (ours, list(theirs.as_numpy_iterator()))
        )
        rows = int(ours["inputs"].any(axis=1).sum())
        assert (
            rows > 3
            and not theirs["targets_segmentation"][rows:].any()
            and len(ours["inputs"]) == len(theirs["inputs"])
        )
        for name in ours:  # MaxText fills a short row with its pad id.
            used = ours["inputs" if name != "targets" else "targets_segmentation"][:rows] > 0
            used |= is_one_stream or name.endswith("segmentation")
            assert np.array_equal(ours[name][:rows][used], theirs[name][:rows][used]), name

    keys = {
        "dataset_type": "c4_mlperf",
        "dataset_path": tmp_path,
        "dataset_name": "sample:1.0.0",
        "eval_dataset_name": "sample:1.0.0",
    }
    keys |= {
        "tokenizer_path": sentencepiece_model,
        "tokenize_train_data": not holds_ids,
        "tokenize_eval_data": not holds_ids,
    }
    keys |= {
        "use_stream_chunking": is_one_stream,
        "eval_interval": 1,
        "enable_data_shuffling": False,
        "global_batch_size": 1,
    }
    trained, evaluated = iterators(**keys, max_target_length=61)
    same(
        take(evaluated),
        stock.preprocess_eval_dataset(records("validation"), tokenizer, 1, 61, **mode),
    )
    same(
        take(trained),
        stock.preprocess_train_dataset(records("train"), tokenizer, 1, 61, 1, 0, **mode),
    )


@pytest.mark.processes
@pytest.mark.slow
def test_maxtexts_trainer_takes_megatrons_order_and_olmos_rows(tmp_path):
    write(tmp_path / "a.bin", [[5] * 99] * 200)
    megatron = [
        "dataset_type=grain",
        "grain_file_type=mmap_npy",
        f"grain_train_files={tmp_path}/cache|{tmp_path}/a",
    ]
    olmo = [
        f"{key}={value}"
        for key, value in write_olmo(
            tmp_path, np.arange(128 * 30).reshape(30, 128) % 500, 128
        ).items()
    ]
    for name, keys, targets in (("megatron", megatron, 128), ("olmo", olmo, 127)):
        process, steps, _ = train(
            tmp_path, name, *keys, "global_batch_size=4", "steps=2", "enable_checkpointing=false"
        )
        assert process.returncode == 0, process.stderr[-3000:]
        assert [weights for weights, _ in steps.values()] == [4 * targets] * 2


@pytest.mark.slow
def test_every_data_config_that_maxtext_ships_loads_or_is_listed_as_refused():
    table = (
        (Path(__file__).parents[2] / "docs" / "maxtext.md")
        .read_text()
        .partition("## Shipped configs")[2]
    )
    loaded, refused = [], []
    for file in CONFIGS.parent.rglob("*.yml"):
        if re.search(
            r"^(dataset_type: .?(grain|hf|tfds|c4|olmo)|(hf_path|dataset_name): .?\w)",
            file.read_text(),
            re.MULTILINE,
        ):
            model = ["model_name=gemma3-4b"] * file.name.startswith("sft-vision")
            try:
                if (config := ip.load_config(file, *model)).dataset_type != "synthetic":
                    settings = resolve(config, True, 8)
                    row_format_of(settings.task, settings.sources)
                    loaded.append(file.name)
            except ip.ConfigError:
                refused.append(file.name)
    assert len(loaded) >= 12 and [name for name in refused if f"`{name}`" not in table] == []
