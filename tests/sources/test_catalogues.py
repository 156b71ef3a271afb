"""TFDS and Hugging Face data sets, checked against those libraries' own readers."""

import json
import uuid

import numpy as np
import pytest

import input_pipeline as ip
from tests.support import data
from tests.support.data import id_documents, write
from tests.support.loading import (
    check_resume_at_every_step,
    digests,
    documents_of,
    iterator,
    iterators,
    load,
    take,
)

pytestmark = pytest.mark.usefixtures("small_windows")
IDS = id_documents(330)
IN_ORDER = {"enable_data_shuffling": False, "packing": False}


def write_tfds(root, stored, version="1.0.0"):
    import tensorflow_datasets as tfds

    folder, splits = root / "sample" / version, []
    for split, shards in {
        "train": [IDS[:100], IDS[100:170], IDS[170:300]],
        "validation": [IDS[300:]],
    }.items():
        for i, shard in enumerate(shards):
            write(folder / f"a.{stored}", shard)
            (folder / f"a.{stored}").rename(
                folder / f"sample-{split}.{stored}-{i:05}-of-{len(shards):05}"
            )
        splits.append({"name": split, "shardLengths": [len(shard) for shard in shards]})
    info = {"name": "sample", "version": version, "fileFormat": stored, "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    tfds.features.FeaturesDict(
        {"text": tfds.features.Tensor(shape=(None,), dtype=np.int64)}
    ).save_config(folder)
    return folder


@pytest.mark.parametrize("stored", ["tfrecord", "array_record"])
@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train", IDS[:300]),
        ("train[:10%]", IDS[:30]),
        ("train[90:250]", IDS[90:250]),
        ("train[-5:]+validation", IDS[295:]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.large
def test_tfds_splits_and_slices(bucket, stored, split, expected):
    folder, url = bucket
    write_tfds(folder, stored)
    keys = {"dataset_type": "tfds", "dataset_name": "sample:1.0.0", "train_split": split}
    assert documents_of(load(dataset_path=url, **keys, **IN_ORDER)) == expected
    assert (
        sorted(
            documents_of(check_resume_at_every_step(lambda: iterator(dataset_path=folder, **keys)))
        )
        == expected
    )


def test_tfds_slices_equal_its_own_data_source(tmp_path):
    import tensorflow_datasets as tfds

    source = tfds.builder_from_directory(write_tfds(tmp_path, "array_record")).as_data_source(
        "train[33%:67%]"
    )
    keys = {
        "dataset_type": "tfds",
        "dataset_path": tmp_path,
        "dataset_name": "sample",
        "train_split": "train[33%:67%]",
    }
    expected = [tuple(source[i]["text"]) for i in range(len(source))]
    assert documents_of(load(**keys, **IN_ORDER)) == expected
    assert sorted(documents_of(load(data_shuffle="global", **keys))) == expected


def test_tfds_evaluation_mixtures_and_mistakes(tmp_path):
    folder = write_tfds(tmp_path, "tfrecord")
    keys = {
        "dataset_type": "tfds",
        "dataset_path": tmp_path,
        "dataset_name": "sample",
        "eval_dataset_name": "sample",
    }
    assert sorted(documents_of(take(iterators(eval_interval=1, **keys)[1]))) == IDS[300:]
    entries = {
        "a": {"path": "sample", "split": "train[:7]"},
        "b": {"path": "sample", "split": "validation"},
    }
    assert (
        len(documents_of(load(mixture=entries, stop_criterion="all_datasets_exhausted", **keys)))
        == 37
    )
    with pytest.raises(ip.ConfigError, match=r"'tran'.*train, validation"):
        iterator(train_split="tran", **keys)
    with pytest.raises(ip.ConfigError, match="no prepared TFDS"):
        iterator(**keys | {"dataset_name": "other"})
    next(folder.glob("*-00001-of-00003")).unlink()
    with pytest.raises(ip.DataError, match="00001-of-00003 is missing"):
        iterator(**keys)


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: "s/a-*.parquet"}
  - {split: test, path: ["s/b.parquet"]}
- config_name: large
  default: true
  data_dir: l
---
"""
LAYOUTS = {
    "shard names": (
        [
            "data/train-00000-of-00002.parquet",
            "data/train-00001-of-00002.parquet",
            "data/test-00000-of-00001.parquet",
        ],
        {},
    ),
    "folder names": (["train/a.arrow", "train/b.arrow", "test/a.arrow"], {}),
    "file names": (["my_training_1.jsonl.gz", "my_training_2.jsonl.gz", "eval.jsonl.gz"], {}),
    "a named config": (["s/a-1.parquet", "s/a-2.parquet", "s/b.parquet"], {"hf_name": "small"}),
    "the default config": (["l/train.0.parquet", "l/train.1.parquet", "l/test.parquet"], {}),
    "a data folder": (
        ["en/c4-train.0.json.gz", "en/c4-train.1.json.gz", "en/c4-test.json.gz"],
        {"hf_data_dir": "en"},
    ),
}


def publish(gcs, names, repo=None, commit="a", documents=IDS):
    repo = repo or f"maker/d{uuid.uuid4().hex}"
    folder = gcs.root / "hub" / repo / (commit * 40)
    for i, name in enumerate(names):
        write(folder / name, documents[110 * i : 110 * (i + 1)])
    if names[0][:2] in ("s/", "l/"):
        (folder / "README.md").write_text(CARD)
        for other in ("s/a-1.parquet", "s/b.parquet", "l/train.parquet"):
            if other[0] != names[0][0]:
                write(folder / other, id_documents(3, first=900))
    return repo, folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.large
def test_a_hub_data_set_has_the_rows_that_datasets_finds(gcs, layout):
    datasets = pytest.importorskip("datasets")
    names, keys = LAYOUTS[layout]
    repo, folder = publish(gcs, names)
    theirs = datasets.load_dataset(
        str(folder), keys.get("hf_name"), data_dir=keys.get("hf_data_dir"), streaming=True
    )
    expected = {split: [tuple(row["text"]) for row in theirs[split]] for split in ("train", "test")}
    assert expected == {"train": IDS[:220], "test": IDS[220:]}
    for path in (repo, folder):
        train, evaluation = iterators(
            dataset_type="hf",
            hf_path=path,
            hf_eval_split="test",
            eval_interval=1,
            **keys,
            **IN_ORDER,
        )
        assert {
            "train": documents_of(take(train)),
            "test": documents_of(take(evaluation)),
        } == expected


def test_a_resume_reads_the_revision_in_the_state(gcs):
    names = LAYOUTS["shard names"][0]
    repo, _ = publish(gcs, names)
    train = iterator(dataset_type="hf", hf_path=repo)
    take(train, 2)
    state, expected = train.get_state(), digests(take(train))
    publish(gcs, names, repo, "b", id_documents(330, first=5000))
    resumed = iterator(dataset_type="hf", hf_path=repo)
    assert min(documents_of(take(resumed, 1)))[0] >= 6000
    resumed.set_state(state)
    assert resumed.get_state() == state
    assert digests(take(resumed)) == expected
    assert sorted(documents_of(load(dataset_type="hf", hf_path=f"{repo}@{'a' * 40}"))) == IDS[:220]


def test_a_token_opens_a_gated_data_set_and_stays_out_of_the_state(gcs):
    repo, folder = publish(gcs, ["train.jsonl"])
    (folder / ".gated").write_text("sesame")
    train = iterator(dataset_type="hf", hf_path=repo, hf_access_token="sesame")
    assert sorted(documents_of(take(train))) == IDS[:110]
    assert "sesame" not in json.dumps(train.get_state())
    for keys, message in (
        ({"hf_path": repo}, r"\(403\)"),
        ({"hf_path": "maker/absent"}, r"maker/absent.*\(404\)"),
        ({"hf_path": folder, "train_split": "dev"}, r"'dev'. It has \['train'\]"),
        ({"hf_path": folder, "hf_name": "en"}, "hf_name='en'"),
        ({"hf_path": folder, "train_split": "train[:5]"}, "not one slice in percent"),
    ):
        with pytest.raises((ip.ConfigError, ip.DataError), match=message):
            iterator(dataset_type="hf", **keys)


def test_builders_with_files_and_saved_folders(tmp_path):
    datasets = pytest.importorskip("datasets")
    saved = datasets.Dataset.from_dict({"text": IDS})
    saved.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.DatasetDict(train=saved, test=saved.select(range(5))).save_to_disk(tmp_path / "both")
    write(tmp_path / "splits" / "train.jsonl", IDS)
    write(tmp_path / "splits" / "test.jsonl", IDS[:5])
    for keys in (
        {"hf_path": tmp_path / "one"},
        {"hf_path": tmp_path / "both"},
        {"hf_path": "json", "hf_data_dir": tmp_path / "splits"},
        {
            "hf_path": "parquet",
            "hf_train_files": data.write_shards(tmp_path / "p", "parquet", IDS, 2) + "/*.parquet",
        },
        {
            "hf_path": "json",
            "hf_data_dir": tmp_path,
            "hf_train_files": [write(tmp_path / "a.jsonl", IDS)],
        },
    ):
        assert documents_of(load(dataset_type="hf", **keys, **IN_ORDER)) == IDS
    with pytest.raises(ip.ConfigError, match=r"hf_name='en' has no effect .* save_to_disk"):
        iterator(dataset_type="hf", hf_path=tmp_path / "one", hf_name="en")


ODD_LAYOUTS = [
    ["a.jsonl", "b.jsonl", "config.json", "__pycache__/c.jsonl"],
    ["a.parquet", "b.parquet", "c.jsonl"],
    ["a.jsonl", "b.jsonl", "c.parquet"],
    ["a.jsonl", "b.parquet"],
    ["data/train-00000-of-00001-abc.parquet", "train/a.parquet", "extra.parquet"],
    [
        "data/train-00000-of-00001/a.parquet",
        "data/train-00000-of-00001/b.parquet",
        "train/c.parquet",
    ],
    ["pretrain.jsonl", "train2.jsonl", "latest.jsonl"],
    ["x_train/a.jsonl", "x_test/train.jsonl", "train.jsonl"],
    ["train.csv", "test.csv", "other.csv"],
]


@pytest.mark.parametrize("names", ODD_LAYOUTS, ids=" ".join)
def test_a_split_has_the_files_that_datasets_chooses(tmp_path, sentencepiece_model, names):
    datasets = pytest.importorskip("datasets")
    for i, name in enumerate(names):
        write(tmp_path / "repo" / name, [f"river {i}"])
    texts = [
        row["text"]
        for row in datasets.load_dataset(str(tmp_path / "repo"), streaming=True)["train"]
    ]
    keys = {"tokenizer_path": sentencepiece_model}
    assert sorted(
        documents_of(load(dataset_type="hf", hf_path=tmp_path / "repo", **keys))
    ) == sorted(documents_of(load(write(tmp_path / "a.txt", texts), **keys)))


def test_the_hub_is_asked_for_no_more_than_each_range(gcs, monkeypatch):
    monkeypatch.undo()
    repo, folder = publish(gcs, ["train.jsonl"])
    write(folder / "train.jsonl", [{"text": ids, "unused": "x" * 9000} for ids in IDS])
    assert sorted(documents_of(load(dataset_type="hf", hf_path=repo))) == IDS
    assert (
        sum(entry["bytes"] for entry in gcs.take_log())
        < 1.3 * (folder / "train.jsonl").stat().st_size
    )


def test_a_tfrecord_shard_that_is_cut_between_records_is_refused(tmp_path):
    folder = write_tfds(tmp_path, "tfrecord")
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["numBytes"] = sum(len(data.example({"text": ids})) for ids in IDS[:300])
    (folder / "dataset_info.json").write_text(json.dumps(info))
    keys = {"dataset_type": "tfds", "dataset_path": tmp_path, "dataset_name": "sample"}
    iterator(**keys)
    next(folder.glob("*-00002-of-00003")).write_bytes(
        data.tfrecord_bytes([data.example({"text": IDS[170]})])
    )
    with pytest.raises(ip.DataError, match="truncated, by dataset_info.json"):
        iterator(**keys)
