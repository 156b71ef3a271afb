"""MaxText's real trainers and pipeline. scripts/setup_maxtext.sh makes their environment."""

import importlib.util
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import yaml

import input_pipeline as ip
from tests.maxtext.running import CONFIGS, train
from tests.support.data import EOD, id_documents, text_documents, write
from tests.support.loading import documents_of, load, take
from tests.tasks.test_fine_tuning import chat

pytestmark = pytest.mark.processes


def test_two_hosts_train_a_mixture_and_one_resumes_with_the_same_losses(
    tmp_path, sentencepiece_model
):
    mixture = {
        "a": {
            "path": write(tmp_path / "a.array_record", text_documents(900)),
            "weight": {0: 3, 3: 1},
        },
        "b": {"path": write(tmp_path / "b.jsonl", text_documents(900, first=900)), "weight": 1},
    }
    keys = {
        "base_config": "base.yml",
        "dataset_type": "grain",
        "tokenizer_path": sentencepiece_model,
    }
    keys |= {
        "global_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "eval_interval": 2,
        "checkpoint_period": 3,
    }
    keys |= {
        "grain_eval_files": write(tmp_path / "e.parquet", text_documents(40, first=2000)),
        "mixture": mixture,
    }
    (config := tmp_path / "run.yml").write_text(yaml.safe_dump(keys))

    unbroken, expected, last = train(
        tmp_path, "unbroken", config, "steps=7", "enable_checkpointing=false"
    )
    assert unbroken.returncode == 0, unbroken.stderr[-3000:]
    assert unbroken.stderr.count("Unlike stock MaxText") == 1
    assert (last["data/sources/a/rows"], last["data/sources/b/rows"]) == (
        3 * 6 + 4 * 4,
        3 * 2 + 4 * 4,
    )
    by_source = [last[f"data/sources/{name}/loss"] for name in "ab"]
    assert min(by_source) < last["learning/lm_loss"] < max(by_source)
    rounds = re.findall(r"Completed eval after train step.*total_weights=([\d.]+)", unbroken.stderr)
    assert len(rounds) >= 3 and len(set(rounds)) == 1 and float(rounds[0]) > 0

    first, before, _ = train(
        tmp_path, "run", config, "steps=4", "expansion_factor_real_data=2", hosts=2, devices=1
    )
    assert first.returncode == 0, first.stderr[-3000:]
    saved = tmp_path / "run" / "checkpoints" / "3" / "iter"
    assert [path.name for path in saved.glob("*.json")] == ["input_pipeline.json"]
    shutil.copytree(tmp_path / "run", tmp_path / "stock")
    second, after, resumed_last = train(tmp_path, "run", config, "steps=7")
    assert second.returncode == 0, second.stderr[-3000:]
    assert (list(before), list(after)) == ([0, 1, 2, 3], [4, 5, 6])
    for step, figures in (before | after).items():
        assert figures == pytest.approx(expected[step], abs=0.0011)  # The log has three decimals.
    assert resumed_last["learning/loss"] == pytest.approx(last["learning/loss"], rel=1e-5)

    assert [resumed_last[f"data/sources/{name}/loss"] for name in "ab"] == pytest.approx(
        by_source, rel=1e-5
    )

    stock = tmp_path / "stock" / "checkpoints" / "3" / "iter"
    (stock / "input_pipeline.json").rename(stock / "process_0-of-1.json")
    refused, _, _ = train(tmp_path, "stock", config, "steps=5")
    assert (
        refused.returncode
        and "another Grain pipeline" in refused.stderr
        and "allow_data_restart" in refused.stderr
    )
    restarted, _, again = train(tmp_path, "stock", config, "steps=5", "allow_data_restart=true")
    assert restarted.returncode == 0 and (again["step"], again["data/batches"]) == (4, 1)


@pytest.mark.parametrize("trainer", ["train", "sft"], ids=["native", "with_tunix"])
@pytest.mark.slow
def test_the_losses_of_the_sources_make_up_the_whole_loss(tmp_path, hf_tokenizer, trainer):
    if trainer == "sft" and not importlib.util.find_spec("tunix"):
        pytest.skip("Tunix is not installed")
    # A source's rows are all alike, so its number of targets is known: 127 a row, and 31.
    sources = {
        name: {
            "path": write(tmp_path / f"{name}.jsonl", [ids] * 64),
            "task": "pretrain",
            "tokenize": False,
        }
        | {"columns": "text", "weight": weight}
        for name, ids, weight in (("easy", [5] * 128, 1), ("hard", list(range(100, 132)), 3))
    }
    keys = [
        f"--trainer={trainer}",
        "dataset_type=grain",
        f"mixture={json.dumps(sources)}",
        "holdout=0.25",
        "steps=4",
    ]
    keys += [
        "packing=false",
        "global_batch_size=8",
        "gradient_accumulation_steps=2",
        "enable_checkpointing=false",
    ]
    keys += [
        "eval_interval=2",
        "eval_steps=8",
        "expansion_factor_real_data=2",
        f"tokenizer_path={hf_tokenizer}",
    ]
    if trainer == "sft":
        keys += ["use_sft=true", "use_tunix_gradient_accumulation=true", "model_name=qwen3-0.6b"]
        keys += ["override_model_config=true"]
    process, _, last = train(tmp_path, "run", *keys, hosts=2, devices=1)
    assert process.returncode == 0, process.stderr[-3000:]
    easy, hard = (last[f"data/sources/{name}/loss"] for name in sources)
    assert easy < hard - 0.05
    assert (2 * 127 * easy + 6 * 31 * hard) / 440 == pytest.approx(last["learning/loss"], rel=1e-3)
    lines = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    evaluated = [line for line in lines if "eval/sources/easy/loss" in line][-1]
    assert (
        evaluated["eval/sources/easy/loss"]
        < evaluated["eval/avg_loss"]
        < evaluated["eval/sources/hard/loss"]
    )


@pytest.mark.slow
def test_the_end_of_the_data_is_success_after_one_ramp_up_and_a_damaged_file_is_not(tmp_path):
    files = write(tmp_path / "a.array_record", [[5] * 128] * 30)
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        "tokenize_train_data=false",
        "per_device_batch_size=4",
    ]
    keys += ["steps=99", "checkpoint_period=4"]
    ramp = [
        "enable_rampup_batch_size=true",
        "per_device_batch_size_start=2",
        "global_rampup_samples=8",
    ]
    ended, steps, _ = train(tmp_path, "end", *keys, *ramp)
    assert ended.returncode == 0, ended.stderr[-3000:]
    assert [weights / 127 for weights, _ in steps.values()] == [4, 4, 8, 8, 6]
    assert (
        tmp_path / "end" / "checkpoints" / "4" / "iter"
    ).exists()  # It was being written when the data ended.
    content = bytearray((tmp_path / "a.array_record").read_bytes())
    content[300] ^= 1
    (tmp_path / "a.array_record").write_bytes(content)
    damaged, _, _ = train(tmp_path, "damaged", *keys)
    assert damaged.returncode and "a.array_record, record" in damaged.stderr


@pytest.mark.parametrize("trainer", ["sft_native", "sft", "dpo"])
@pytest.mark.slow
def test_fine_tuning_resumes_at_its_place_in_the_data(tmp_path, hf_tokenizer, trainer):
    if trainer != "sft_native" and not importlib.util.find_spec("tunix"):
        pytest.skip("Tunix is not installed")
    records = [
        {"messages": chat(text, text[::-1]), "chosen": f"{text} yes", "rejected": f"{text} no"}
        for text in text_documents(300, longest=4)
    ]
    files = write(tmp_path / "a.parquet", records)
    keys = [
        CONFIGS / "post_train" / f"{trainer[:3]}.yml",
        f"--trainer={trainer}",
        "model_name=qwen3-0.6b",
        "override_model_config=true",
        "hf_path=parquet",
    ]
    keys += [
        f"hf_train_files={files}",
        f"hf_eval_files={files}",
        f"tokenizer_path={hf_tokenizer}",
        "per_device_batch_size=2",
    ]
    keys += [
        "gradient_accumulation_steps=2",
        "eval_interval=2",
        "eval_steps=2",
        "checkpoint_period=100",
    ]
    rows = []
    for steps in (2, 3):
        process, metrics, _ = train(tmp_path, "run", *keys, f"steps={steps}")
        assert process.returncode == 0, process.stderr[-3000:]
        rows.append(len(metrics))
        last = max((tmp_path / "run" / "checkpoints").glob("*/iter/input_pipeline.json"))
        assert json.loads(last.read_text())["sources"]["train"]["rows"] == 8 * steps
    assert rows == [2, 1]


def test_maxtexts_files_and_config_objects_load_with_our_defaults_and_batch_sizes(stock_config):
    from input_pipeline._src.config.batch_sizes import sizes_of

    loaded = ip.load_config(CONFIGS / "base.yml")
    assert {
        key for key in ip.Config.model_fields if getattr(loaded, key) != getattr(ip.Config(), key)
    } == set()
    with mock.patch("input_pipeline._src.config.other_keys._installed_maxtext_keys", frozenset):
        for file in (
            CONFIGS / "base.yml",
            *(CONFIGS / "models").glob("*.yml"),
            CONFIGS / "post_train" / "sft.yml",
        ):
            try:
                ip.load_config(file)
            except ip.ConfigError as error:
                assert "is not supported" in str(error) or "use_dpo" in str(error), file
    theirs = stock_config(
        "per_device_batch_size=0.5", "gradient_accumulation_steps=3", "expansion_factor_real_data=2"
    )
    sizes = sizes_of(ip.load_config(theirs), 4, train=True)
    assert sizes._asdict() == {name: getattr(theirs, name) for name in sizes._fields}
    assert next(ip.create_data_iterator(theirs, ip.create_mesh(theirs))[0])["inputs"].shape == (
        6,
        2048,
    )


def by_document(batches):
    """Each document's columns, after checking those that depend on its place in its row."""
    found = {}
    for batch in batches:
        for row, segments in enumerate(batch["inputs_segmentation"]):
            for segment in range(1, segments.max() + 1):
                at = np.flatnonzero(segments == segment)
                if len(at) and batch["inputs"][row, at].any():
                    part = {name: column[row, at] for name, column in batch.items()}
                    if segment < segments.max():
                        assert (part["targets"][-1], part["targets_segmentation"][-1]) == (
                            1,
                            segment + 1,
                        )
                    else:  # The target is padding, whose id differs.
                        assert part["targets_segmentation"][-1] == 0
                    assert (part["targets_segmentation"][:-1] == segment).all()
                    found[part["inputs"].tobytes()] = [
                        part[n].tolist() for n in ("inputs_position", "targets_position")
                    ] + [part["targets"][:-1].tolist()]
    return found


def compare_columns(stock_config, files, tokenizer, length):
    from maxtext.input_pipeline import grain_data_processing

    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        f"tokenizer_path={tokenizer}",
        "grain_worker_count=0",
    ]
    config = stock_config(
        *keys,
        f"max_target_length={length}",
        "per_device_batch_size=2",
        "max_prefill_predict_length=8",
    )
    mesh = ip.create_mesh(config)
    theirs = by_document(take(grain_data_processing.make_grain_train_iterator(config, mesh, [0])))
    assert (
        by_document(
            take(
                ip.create_data_iterator(
                    ip.load_config(config, mask_document_boundaries=False, long_records="truncate"),
                    mesh,
                )[0]
            )
        )
        == theirs
    )
    return len(theirs)


def test_with_boundaries_unmasked_the_columns_follow_maxtexts_rules(
    tmp_path, stock_config, sentencepiece_model
):
    files = write(tmp_path / "a.array_record", text_documents(200, longest=40))
    assert compare_columns(stock_config, files, sentencepiece_model, 64) == 200


def test_maxtext_reads_our_prepared_files_and_the_megatron_files_of_the_tests(tmp_path):
    from maxtext.input_pipeline._mmap_datasource import MMapIndexedDataset

    from input_pipeline._src.commands import main

    documents = id_documents(50)
    keys = [
        "dataset_type=grain",
        f"grain_train_files={write(tmp_path / 'a.jsonl', documents)}",
        "tokenize_train_data=no",
    ]
    assert main(["prepare", *keys, "--output", str(tmp_path / "out")]) == 0
    write(tmp_path / "b.bin", documents)
    for prefix in (tmp_path / "out" / "part-00000", tmp_path / "b"):
        theirs = MMapIndexedDataset(str(prefix))
        assert [tuple(theirs[i].tolist()) for i in range(len(theirs))] == documents
        assert sorted(documents_of(load(prefix, packing=False, mmap_eod_id=EOD))) == documents


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("use_audio=true", "use_audio=True is not supported"),
        ("elastic_enabled=true", "elastic_enabled=True is not supported"),
        ("colocated_python_data_input=true", "colocated_python_data_input"),
        ("batch_layout=trained", "batch_layout is chosen"),
        ("stop_criterio=cycle_forever", "Did you mean 'stop_criterion'"),
    ],
)
def test_what_we_do_not_do_is_refused_by_name(stock_config, monkeypatch, key, message):
    from maxtext.configs import pyconfig

    from input_pipeline._src.maxtext import keys

    original = pyconfig._prepare_for_pydantic
    monkeypatch.setattr(
        pyconfig, "_prepare_for_pydantic", lambda *a, **k: keys.KeyKeeper().take(original, *a, **k)
    )
    monkeypatch.setattr(pyconfig, "_handle_config_exception", lambda error: None)
    with pytest.raises(ip.ConfigError, match=message):
        stock_config(key)


def test_a_maxtext_whose_hooks_have_moved_is_refused_and_left_untouched(monkeypatch):
    from maxtext.common import grain_utility
    from maxtext.configs import pyconfig

    from input_pipeline import maxtext

    monkeypatch.delattr(grain_utility, "for_save")
    with pytest.raises(ip.ConfigError, match=r"grain_utility\.for_save.*maxtext==0\.2\.7"):
        maxtext.install()
    assert not hasattr(pyconfig._prepare_for_pydantic, "stock")
