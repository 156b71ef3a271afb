import json
import os

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support.data import id_documents, write, write_shards
from tests.support.loading import SMALL, config_for
from tests.support.threads import numpy_iterator


def steps_of(**keys):
    with numpy_iterator(**keys) as train:
        return sum(1 for _ in train)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"num_epoch": 3, "drop_remainder": True, "holdout": 0.2},
        {"packing": False, "skip_steps": [[2, 4]]},
        {
            "stop_criterion": "all_datasets_exhausted",
            "max_target_length": 8,
            "use_truncation": False,
        },
        {"stop_criterion": "cycle_until_all_datasets_exhausted", "mixture_unit": "documents"},
    ],
    ids=str,
)
def test_the_estimate_of_the_steps_follows_the_config(tmp_path, small_windows, keys):
    a, b = (
        write_shards(tmp_path / "a", "jsonl", id_documents(1500), 3),
        write(tmp_path / "b.bin", id_documents(900)),
    )
    keys = {
        "mixture": {"a": {"path": a, "weight": 1}, "b": {"path": b, "weight": {0: 1, 30: 2}}}
    } | keys
    assert ip.estimate_steps(config_for(**keys)) == pytest.approx(steps_of(**keys), rel=0.02, abs=1)


def test_cycling_waits_for_a_source_that_joins_later(tmp_path):
    a, b = (write(tmp_path / f"{name}.jsonl", id_documents(100)) for name in "ab")
    keys = {"mixture": {"a": {"path": a, "weight": 1}, "b": {"path": b, "weight": {0: 0, 60: 1}}}}
    keys["stop_criterion"] = "cycle_until_all_datasets_exhausted"
    assert 60 < ip.estimate_steps(config_for(**keys)) == pytest.approx(steps_of(**keys), abs=1)


def test_plan_counts_what_a_filter_keeps_in_one_place_and_says_if_that_is_nothing(
    tmp_path, small_windows, capsys
):
    files = write(tmp_path / "a.jsonl", [{"text": [5] * 32, "part": i // 80} for i in range(4000)])
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        "tokenize_train_data=false",
        "max_target_length=32",
    ]
    assert (
        main(["plan", *keys, "global_batch_size=8", "train_filters=[[part,'==',7]]", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["data_ends_at_step"] == 10
    with pytest.raises(ip.DataError, match="gave no rows"):
        ip.estimate_steps(config_for(files, train_filters=[["part", "==", 99]]))


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("eval_filters=[[prat,'==',7]]", "prat"),
        ("grain_eval_files=absent", "absent"),
        ("eval_data_columns=txt", "txt"),
    ],
)
def test_plan_refuses_evaluation_data_that_the_run_would(tmp_path, capsys, key, named):
    files = write(tmp_path / "a.jsonl", [{"text": [5] * 32, "part": 7}] * 80)
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        f"grain_eval_files={files}",
        "eval_interval=5",
    ]
    keys += ["tokenize_train_data=false", "tokenize_eval_data=false", "max_target_length=32"]
    assert main(["plan", *keys]) == 0
    assert main(["plan", *keys, key]) != 0
    assert named in capsys.readouterr().err


def test_data_without_end_has_no_estimate(tmp_path):
    assert ip.estimate_steps(ip.Config()) is None
    assert ip.estimate_steps(config_for(tmp_path, stop_criterion="cycle_forever")) is None


@pytest.mark.large
@pytest.mark.slow
def test_a_sample_of_sorted_data_gives_the_steps_within_2_percent(tmp_path, monkeypatch):
    from input_pipeline._src.windows import WindowMaker

    monkeypatch.setattr(
        "input_pipeline._src.stream.opening.LayoutSizes", lambda: SMALL(block_tokens=4096)
    )
    for i in range(8):  # Truncation takes more of each file than of the one before.
        write(tmp_path / f"{i}-0.jsonl", [[100 + j] * (40 + 5 * i + j % 30) for j in range(500)])
        for copy in range(1, 25):
            os.link(tmp_path / f"{i}-0.jsonl", tmp_path / f"{i}-{copy}.jsonl")
    keys = {
        "files": str(tmp_path),
        "max_target_length": 64,
        "global_batch_size": 256,
        "data_worker_processes": 0,
    }
    made, pack = [], WindowMaker.pack
    monkeypatch.setattr(WindowMaker, "pack", lambda *arguments: made.append(1) or pack(*arguments))
    estimate, sampled = ip.estimate_steps(config_for(**keys)), len(made)
    assert estimate == pytest.approx(steps_of(**keys), rel=0.02) and sampled < len(made) / 3


def test_the_mesh_is_optional_and_the_iterator_has_the_tokenizer(tmp_path, sentencepiece_model):
    train, _ = ip.create_data_iterator(
        config_for(write(tmp_path / "a.txt", ["the river"]), tokenizer_path=sentencepiece_model)
    )
    tokenizer, batch = train.tokenizer, next(train)
    ids = np.asarray(batch["inputs"])[np.asarray(batch["inputs_segmentation"]) > 0].tolist()
    assert ids == [tokenizer.bos_id, *tokenizer.encode("the river"), tokenizer.eos_id]
    assert (tokenizer.decode(ids), tokenizer.vocab_size, len(batch["inputs"].devices())) == (
        "the river",
        360,
        4,
    )
