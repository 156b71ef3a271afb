import concurrent.futures
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import jax
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import convergence_report, main
from tests.support import data
from tests.support.data import id_documents, text_documents, write, write_shards
from tests.support.loading import digests, documents_of, iterator, load, rows_of, take

IDS = id_documents(400)
KEYS = ["dataset_type=grain", "max_target_length=32", "tokenize_train_data=false"]


def run(*arguments, status=0, **options):
    command = [sys.executable, "-m", "input_pipeline", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert process.returncode == status, process.stdout + process.stderr
    return process


@pytest.fixture
def call(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in arguments else captured.out + captured.err

    return call


@pytest.mark.processes
def test_the_benchmark_reports_each_host(tmp_path):
    files = write(tmp_path / "a.jsonl", IDS)
    keys = [f"grain_train_files={files}", "global_batch_size=8", "expansion_factor_real_data=2"]
    report = json.loads(
        run("benchmark", *KEYS, *keys, "--hosts=2", "--step-time=0.001", "--json").stdout
    )
    assert report["tokens"] == sum(map(len, IDS))
    assert report["fill"] == pytest.approx(report["tokens"] / (report["steps"] * 8 * 32))
    assert [(host["reader"], host["bytes"]) for host in report["hosts"]] == [
        (True, Path(files).stat().st_size + 4096),
        (False, 0),
    ]
    assert 0 < report["waiting_fraction"] < 1 and report["steady_tokens_per_second"] > 0


@pytest.mark.processes
@pytest.mark.slow
def test_the_installed_command_finds_a_transform_in_its_folder_and_log_lines_name_their_host(
    tmp_path,
):
    (tmp_path / "mine.py").write_text(
        "class Halve:\n    def map(self, record):\n        return record['text'][::2]\n"
    )
    files = write(tmp_path / "a.jsonl", IDS)
    keys = [
        f"grain_train_files={files}",
        "global_batch_size=7",
        "train_transforms=[mine.Halve]",
        "drop_remainder=true",
    ]
    command = [
        Path(sys.executable).with_name("input-pipeline"),
        "benchmark",
        *KEYS,
        *keys,
        "packing=false",
        "--hosts=2",
    ]
    process = subprocess.run(
        [*command, "--json"], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert json.loads(process.stdout)["steps"] == len(IDS) // 7, process.stderr
    assert all(
        f"[host {host}] drop_remainder: dropping the last 1 rows" in process.stderr
        for host in (0, 1)
    )
    plan = [command[0], "plan", *KEYS, *keys, "--json"]
    report = json.loads(subprocess.run(plan, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert report["sources"][0]["estimated_tokens"] == sum(len(ids[::2]) for ids in IDS)


def test_the_benchmark_prints_tables_and_errors_are_one_line(call):
    assert "steady tokens a second" in call("benchmark", "--steps=8", "max_target_length=8")
    assert call("benchmark", "num_epochs=3", status=1).splitlines() == [
        "ConfigError: 'num_epochs' is not a key of input_pipeline. Did you mean 'num_epoch'?"
    ]


@pytest.mark.processes
def test_plan_gives_the_batch_part_without_a_source_or_jax():
    keys = [
        "per_device_batch_size=2",
        "expansion_factor_real_data=16",
        "gradient_accumulation_steps=3",
    ]
    code = "import sys; from input_pipeline._src.commands import main; main(sys.argv[1:]); "
    code += "assert 'jax' not in sys.modules"
    command = [
        sys.executable,
        "-c",
        code,
        "plan",
        *keys,
        "--hosts=64",
        "--devices-per-host=4",
        "--json",
    ]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["readers"] == [0, 16, 32, 48]
    assert (report["global_batch_size_to_train_on"], report["global_batch_size_to_load"]) == (
        1536,
        1536 * 16,
    )


@pytest.mark.parametrize(
    "criterion",
    ["first_dataset_exhausted", "all_datasets_exhausted", "cycle_until_all_datasets_exhausted"],
)
def test_plan_foresees_tokens_epochs_and_the_end(tmp_path, call, criterion):
    small = id_documents(40, longest=90)
    mixture = {
        "[b]ig": {"path": write(tmp_path / "a.jsonl", IDS), "weight": {0: 1, 3: 3}},
        "small": {
            "path": write(tmp_path / "b.parquet", small),
            "weight": 1,
            "long_records": "truncate",
        },
    }
    keys = [
        *KEYS,
        f"mixture={json.dumps(mixture)}",
        "global_batch_size=8",
        f"stop_criterion={criterion}",
        "steps=1000",
    ]
    report, train = (
        call("plan", *keys, "--hosts=4", "--step-time=0.5", "--json"),
        iterator(mixture=mixture, stop_criterion=criterion),
    )
    assert report["data_ends_at_step"] == pytest.approx(len(take(train)), abs=1)
    assert report["sources"][0]["estimated_tokens"] == sum(map(len, IDS))
    for source in report["sources"]:
        assert source["epochs"] == pytest.approx(
            train.stats()[f"sources/{source['name']}/epochs"], abs=0.05
        )
    assert (
        report["recommended_expansion_factor_real_data"] == 4 and report["per_reader"]["cores"] > 0
    )
    shown = call("plan", *keys, "--hosts=4", "expansion_factor_real_data=2", "--step-time=0.5")
    assert all(words in shown for words in ("R.R.", "[b]ig", "small loses", "The data ends near"))
    assert "small is repeated" in call("plan", *keys, "stop_criterion=cycle_forever")


@pytest.mark.parametrize("criterion", ["first_dataset_exhausted", "cycle_forever"])
def test_plan_says_when_each_source_first_runs_out(tmp_path, call, criterion):
    rows = [[number] * 32 for number in range(400)]
    mixture = {
        "a": {"path": write(tmp_path / "a.jsonl", rows), "weight": 1},
        "b": {"path": write(tmp_path / "b.jsonl", rows[:120]), "weight": 3},
    }
    keys = [f"mixture={json.dumps(mixture)}", f"stop_criterion={criterion}", "global_batch_size=8"]
    report = call("plan", *KEYS, *keys, "steps=1000", "--json")
    steps = [source["runs_out_at_step"] for source in report["sources"]]
    assert steps == pytest.approx([400 / 2, 120 / 6], abs=1)


def test_the_truth_lies_within_plans_errors(tmp_path, call, small_windows):
    documents = id_documents(6000)
    files = write_shards(tmp_path / "a", "jsonl", documents, 4)
    keys = [f"grain_train_files={files}", "global_batch_size=8", "steps=10000"]
    report = call("plan", *KEYS, *keys, "--json")
    [source] = report["sources"]
    tokens = sum(map(len, documents))
    assert 0 < source["estimated_tokens_error"] < tokens / 10
    assert source["estimated_tokens"] == pytest.approx(tokens, abs=source["estimated_tokens_error"])
    steps = len(load(files))
    assert report["data_ends_at_step"] == pytest.approx(
        steps, abs=report["data_ends_at_step_error"] + 1
    )


def test_plan_recommends_only_the_workers_that_are_needed(tmp_path, call):
    keys = [*KEYS, f"grain_train_files={write(tmp_path / 'a.jsonl', IDS)}", "steps=5", "--json"]
    keys += ["global_batch_size=8", "--cores-per-host=64"]
    assert call("plan", *keys, "--step-time=1000")["per_reader"]["workers"] == 0
    assert 1 < call("plan", *keys, "--step-time=1e-7")["per_reader"]["workers"] <= 64


@pytest.mark.processes
@pytest.mark.slow
def test_a_command_joins_the_cluster_of_maxtexts_variables_for_gpus(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {"JAX_COORDINATOR_IP": "127.0.0.1", "JAX_COORDINATOR_PORT": str(port), "NNODES": "2"}
    keys = [*KEYS, f"grain_train_files={write(tmp_path / 'a.jsonl', IDS)}", "global_batch_size=8"]

    def run_host(rank):
        return run("benchmark", *keys, env=os.environ | cluster | {"NODE_RANK": rank})

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_host, "01")
    assert "hosts: 2" in first.stdout
    assert "This is host 1 of 2." in second.stderr


def test_inspect_replays_from_the_nearest_checkpoint_and_its_advice_skips_that_batch(
    tmp_path, call, small_windows
):
    from orbax.checkpoint import v1

    files, batches = write_shards(tmp_path / "data", "jsonl", IDS, 2), []
    train = iterator(files, skip_steps=[[1, 2]])
    for step in range(12):
        batches += take(train, 1)
        if step % 5 == 4:
            v1.save_checkpointables(tmp_path / "run" / str(step), {"iter": train})
    keys = [
        *KEYS,
        f"grain_train_files={files}",
        "skip_steps=[[1,2]]",
        "--checkpoint",
        tmp_path / "run",
        "--json",
    ]
    for step, nearest in ((3, 0), (7, 5), (10, 10)):
        report = call("inspect", *keys, "--step", step)
        assert (report["replayed_from"], report["skip_step"]) == (nearest, step + 2)
        rows = [
            [tuple(id for s in d["spans"] for id in s["ids"]) for d in row["documents"]]
            for row in report["rows"]
        ]
        assert rows == rows_of([batches[step]])
    document = report["rows"][0]["documents"][0]
    line = (
        Path(document["file"])
        .read_text()
        .splitlines()[int(document["record"].removeprefix("line ")) - 1]
    )
    assert tuple(json.loads(line)["text"]) == rows[0][0]
    assert digests(take(iterator(files, skip_steps=[[1, 2], [12, 12]]), 11)) == digests(
        batches[:10] + batches[11:]
    )
    assert "The data ends before" in call("inspect", *keys[:-1], "--step=999", status=1)


def test_inspect_shows_the_loss_mask_and_keeps_text_as_text(tmp_path, call, hf_tokenizer):
    files = write(
        tmp_path / "a.jsonl",
        [{"prompt": "[red]x[/red] \x1b[2J :smile:", "completion": "done\u202e"}],
    )
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        f"tokenizer_path={hf_tokenizer}",
        "use_sft=true",
    ]
    keys += ["sft_train_on_completion_only=true", "train_data_columns=[prompt,completion]"]
    lines = [
        line.strip() for line in call("inspect", *keys, "--step=0", "--devices=1").splitlines()
    ]
    assert (
        r"- <s><|im_start|>user\n[red]x[/red] \x1b[2J :smile:<|im_end|>\n<|im_start|>assistant\n"
        in lines
    )
    assert r"+ done\u202e<|im_end|>" in lines


def test_inspect_shows_ids_that_decode_to_nothing(tmp_path, call, sentencepiece_model):
    keys = [
        f"grain_train_files={write(tmp_path / 'a.jsonl', [[1, 99999, 2]])}",
        "vocab_size=100000",
        f"tokenizer_path={sentencepiece_model}",
    ]
    shown = call("inspect", *KEYS, *keys, "--step=0", "--devices=1")
    assert "- <bos>" in shown and "+ <unknown id 99999><eos>" in shown


class Shout:
    def map(self, record):
        return {"text": record["text"].upper()}


def test_prepared_data_gives_the_same_documents_and_catches_another_tokenizer(
    tmp_path, call, sentencepiece_model, small_windows
):
    files, output = (
        write_shards(tmp_path / "text", "jsonl.gz", text_documents(900), 20),
        tmp_path / "out",
    )
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        f"tokenizer_path={sentencepiece_model}",
    ]
    assert "wrote 900 documents" in call("prepare", *keys, "--output", output)
    for more in ({}, {"use_truncation": False, "max_target_length": 8}):
        expected = sorted(documents_of(load(files, tokenizer_path=sentencepiece_model, **more)))
        assert sorted(documents_of(load(output, **more))) == expected
        assert (
            sorted(documents_of(load(output, tokenizer_path=sentencepiece_model, **more)))
            == expected
        )
    other = data.train_sentencepiece(tmp_path / "other.model", vocab_size=340)
    with pytest.raises(ip.ConfigError, match="prepared with the tokenizer 'tokenizer.model'"):
        iterator(output, tokenizer_path=other)
    with pytest.raises(ip.ConfigError, match="prepared with add_bos=True"):
        iterator(output, add_bos=False)
    assert "already holds" in call(
        "prepare", *keys, f"tokenizer_path={other}", "--output", output, status=1
    )
    assert "already holds" in call("prepare", *keys, "--output", files, status=1)
    shouting = f"train_transforms=[{__name__}.Shout]"
    assert "already holds" in call("prepare", *keys, shouting, "--output", output, status=1)
    call("prepare", *keys, "--output", f"memory://{output}")
    assert (
        fsspec.filesystem("memory").cat(f"{output}/part-00000.bin")
        == (output / "part-00000.bin").read_bytes()
    )
    manifest = json.loads((output / "prepared.json").read_text())
    assert "nothing was left" in call("prepare", *keys, "--output", output)
    (output / "prepared.json").write_text(json.dumps(manifest | {"version": 4}))
    with pytest.raises(ip.DataError, match="Upgrade input_pipeline"):
        iterator(output)


@pytest.mark.processes
def test_prepare_goes_on_after_a_kill_on_two_hosts(bucket, gcs, tmp_path, call):
    folder, url = bucket
    documents = id_documents(2400, shortest=600, longest=700)
    write_shards(folder, "jsonl", documents, 4)
    keys, output = (
        ["prepare", *KEYS, f"grain_train_files={url}", "--output", tmp_path / "out"],
        tmp_path / "out",
    )
    gcs.set_faults({"match": "part-001", "delay": 300})
    with subprocess.Popen([sys.executable, "-m", "input_pipeline", *keys]) as process:
        while process.poll() is None and not list(output.glob("*.idx")):
            time.sleep(0.05)
        process.kill()
    gcs.set_faults()
    done = {path: path.stat().st_mtime_ns for path in output.glob("*.idx")}
    with pytest.raises(ip.DataError, match="Run the same `input-pipeline prepare`"):
        iterator(output)
    run(*keys, "--hosts=2")
    assert done and done == {path: path.stat().st_mtime_ns for path in done}
    assert not list(output.glob(".*"))
    (output / "part-00001.bin").unlink()
    for pattern in (output, f"{output}/*.bin"):
        with pytest.raises(ip.DataError, match=r"part-00001\.bin is missing. Run the same"):
            iterator(pattern)
    call(*keys)
    assert (
        documents_of(
            load(output, max_target_length=700, packing=False, enable_data_shuffling=False)
        )
        == documents
    )


@pytest.mark.processes
@pytest.mark.slow
def test_converge_passes_and_each_of_its_checks_can_fail(tmp_path, call, sentencepiece_model):
    keys = [
        "dataset_type=grain",
        f"tokenizer_path={sentencepiece_model}",
        "vocab_size=360",
        "max_target_length=32",
    ]
    keys += [
        f"grain_train_files={write(tmp_path / 'a.txt', text_documents(3000))}",
        "steps=60",
        "base_emb_dim=32",
    ]
    keys += [
        f"grain_eval_files={write(tmp_path / 'e.txt', text_documents(50, 3000))}",
        f"base_output_directory={tmp_path}",
    ]
    run("converge", *keys, "learning_rate=0.02", "--hosts=2")
    runs = json.loads((tmp_path / "run" / "metrics.json").read_text())["runs"]
    assert [(run["hosts"], run["readers"]) for run in runs.values()] == [
        (2, 2),
        (2, 1),
        (2, 1),
        (1, 1),
    ]
    assert (tmp_path / "run" / "convergence.png").read_bytes().startswith(b"\x89PNG")
    assert "FAILED" in call("converge", *keys, "--phase=report", "--loss-threshold=0.01", status=1)
    for check, spoil in enumerate(
        (
            lambda runs: runs["resumed"]["steps"].pop(3),
            lambda runs: runs["quarter"]["steps"][9].update(batch=1),
            lambda runs: runs["resumed"]["steps"][2].update(loss=float("nan")),
            lambda runs: runs["all"].update(unigram_entropy=0.1),
        )
    ):
        spoil(spoilt := json.loads(json.dumps(runs)))
        assert [each["passed"] for each in convergence_report.judge(spoilt, 1e-3, None)] == [
            i != check for i in range(4)
        ]


def test_our_stages_are_named_in_a_profiler_trace(tmp_path, sentencepiece_model):
    train = iterator(
        write(tmp_path / "a.txt", text_documents(99)), tokenizer_path=sentencepiece_model
    )
    with jax.profiler.trace(tmp_path / "trace"):
        take(train)
    trace = next((tmp_path / "trace").rglob("*.xplane.pb")).read_bytes()
    for stage in ("read", "decode", "tokenize", "pack", "schedule", "exchange", "wait"):
        assert f"input_pipeline/{stage}".encode() in trace


def test_inspect_replays_the_weights_that_the_running_job_set(tmp_path, call):
    mixture = {name: write(tmp_path / f"{name}.jsonl", IDS[i::2]) for i, name in enumerate("ab")}
    train = iterator(mixture=mixture)
    take(train, 2)
    train.set_weights({"a": 1, "b": 7})
    batches = take(train, 3)
    (tmp_path / "state.json").write_text(json.dumps(train.get_state()))
    keys = [*KEYS, f"mixture={json.dumps(mixture)}", f"--checkpoint={tmp_path}/state.json"]
    rows = call("inspect", *keys, "--step=3", "--json")["rows"]
    assert [row["source"] for row in rows].count("b") == 7
    shown = [
        [tuple(id for span in each["spans"] for id in span["ids"]) for each in row["documents"]]
        for row in rows
    ]
    assert shown == rows_of(batches[1:2])


def test_inspect_refuses_to_replay_across_a_change(tmp_path, call):
    take(first := iterator(files := write(tmp_path / "a.jsonl", IDS), max_target_length=16), 2)
    (train := iterator(files)).set_state(first.get_state())
    batches = take(train, 2)
    for step, state in ((2, first.get_state()), (4, train.get_state())):
        (tmp_path / f"run/{step}").mkdir(parents=True)
        (tmp_path / f"run/{step}/input_pipeline.json").write_text(json.dumps(state))
    keys = ["inspect", *KEYS, f"grain_train_files={files}", "--step=3"]
    refusal = call(*keys, f"--checkpoint={tmp_path}/run/4", status=1)
    assert "config changed at batch 2" in refusal and "Give the config of that time" in refusal
    rows = call(*keys, f"--checkpoint={tmp_path}/run", "--json")["rows"]
    shown = [
        [tuple(id for span in each["spans"] for id in span["ids"]) for each in row["documents"]]
        for row in rows
    ]
    assert shown == rows_of(batches[1:])


def test_converge_does_not_replace_a_folder_for_having_a_readme(tmp_path, call):
    (tmp_path / "first").mkdir()
    (tmp_path / "first" / "README.txt").write_text("The checkpoints of our first run.")
    shown = call("converge", f"base_output_directory={tmp_path}", "run_name=first", status=1)
    assert "holds something else" in shown and (tmp_path / "first" / "README.txt").exists()


@pytest.mark.parametrize(
    "words",
    [
        ["benchmark", "--devices-per-host=2"],
        ["maxtext", "--devices-per-host=2"],
        ["converge", "--phase=all", "--devices-per-host=2"],
        ["plan", "--cores-per-host=2"],
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(call, words):
    flag = words[-1].partition("=")[0]
    assert f"{flag} is for --" in call(*words, status=1)


@pytest.mark.parametrize(
    "words",
    [["inspect", "--step=0", "--output=gs://b/x.npz"], ["find", "--write-exclusions=id=gs://b/x"]],
)
def test_a_url_is_not_taken_for_a_local_output(capsys, words):
    with pytest.raises(SystemExit):
        main(words)
    assert "is a URL" in capsys.readouterr().err


def test_plan_allows_some_empty_held_out_parts_but_not_all(tmp_path, call):
    large = write(tmp_path / "a.jsonl", IDS)
    small = write(tmp_path / "b.jsonl", id_documents(3))
    keys = [*KEYS, "global_batch_size=4", "steps=5", "holdout=0.01", "eval_interval=1"]
    assert call("plan", *keys, f"grain_train_files={large},1;{small},1", "--json")["sources"]
    assert "holdout is too small" in call("plan", *keys, f"grain_train_files={small}", status=1)
