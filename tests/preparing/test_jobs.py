"""However the work is divided, repeated or cut short, the output has the same bytes."""

import json
import os
import re
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from input_pipeline._src.tokenizers import loader
from tests.preparing.support import (
    ROOT,
    WITH_SMALL_PARTS,
    documents,
    files_in,
    prepare,
    records,
    write_config,
)
from tests.preparing.transforms import GATE
from tests.support.data import write, write_shards


def start(config, output, *more, **variables):
    """Starts `prepare` in a process of its own."""
    command = [*WITH_SMALL_PARTS, "prepare", str(config), f"--output={output}", *more]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | variables)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.05)


def test_shares_in_any_order_give_the_same_bytes(tmp_path, config, expected, capsys):
    output = tmp_path / "out"
    for job in (2, 0, 2):
        assert not Path(prepare(config, output, f"--part={job}/3")).exists()
    assert "This job made 0 parts" in capsys.readouterr().out
    with pytest.raises(ip.DataError, match="is missing. Run the same `input-pipeline prepare`"):
        documents(write_config(tmp_path / "early.yml", grain_train_files=output / "plain"))
    prepare(config, output, "--part=1/3")
    assert files_in(output) == expected


def test_a_job_with_no_parts_of_its_own_may_finish_the_output(tmp_path, config, expected):
    output = tmp_path / "expected"
    for path in (output / "config.yml", output / "plain" / "prepared.counts.json"):
        path.unlink()
    prepare(config, output, "--part=999/1000")
    assert files_in(output) == expected


@pytest.mark.parametrize("share", ["3/3", "1", "-1/2", "0/0", "a/b"])
def test_a_share_counts_from_zero(share, capsys):
    with pytest.raises(SystemExit):
        main(["prepare", "--output=out", f"--part={share}"])
    assert "I from 0 to N - 1" in capsys.readouterr().err


def test_two_ways_to_divide_the_work_are_refused(tmp_path, config, capsys):
    prepare(config, tmp_path / "out", "--part=0/2", "--engine=ray", status=1)
    assert "--engine ray and --part each divide the work" in capsys.readouterr().err


def test_a_job_with_other_keys_is_refused(tmp_path, config, capsys):
    prepare(config, tmp_path / "out", "--part=0/2")
    for other in ("--keep-columns=id", "add_eos=false", "train_filters=[[score, '>', 0.2]]"):
        prepare(config, tmp_path / "out", "--part=1/2", other, status=1)
        assert "already holds" in capsys.readouterr().err
    prepare(config, tmp_path / "out", "--part=1/2", "max_target_length=7", "global_batch_size=2")
    assert ip.load_config(tmp_path / "out" / "config.yml").max_target_length == 7


def test_a_part_that_was_cut_short_is_named(tmp_path, config, expected, capsys):
    output = tmp_path / "expected"
    (output / "plain" / "part-00001.bin").write_bytes(b"ab")
    prepare(config, output, status=1)
    [counts] = re.findall(r"part-00001.bin has not .* Remove (\S+),", capsys.readouterr().err)
    Path(counts).unlink()
    prepare(config, output)
    assert files_in(output) == expected


def test_bad_records_fail_every_run_until_the_limit_allows_them(tmp_path, capsys):
    lines = [json.dumps({"text": [number + 1] * 20}) for number in range(400)]
    for number in (90, 190, 290, 390):
        lines[number] = "{"
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    config = write_config(
        tmp_path / "my.yml",
        grain_train_files=tmp_path / "a.jsonl",
        tokenize_train_data=False,
        max_bad_records=1,
    )
    for _ in range(4):
        assert not Path(prepare(config, tmp_path / "out", status=1)).exists()
        assert re.search(r"a.jsonl, line \d+1, .* max_bad_records from 1", capsys.readouterr().err)

    # No one of these jobs meets more than the limit. The last of them sees the total.
    for job in range(39):
        main(["prepare", str(config), f"--output={tmp_path}/out", f"--part={job}/39"])
    assert "4 bad records are known" in capsys.readouterr().err
    with pytest.raises(ip.DataError, match="is not finished"):
        documents(config, grain_train_files=str(tmp_path / "out"))

    prepared = prepare(config, tmp_path / "out", "max_bad_records=4")
    told = capsys.readouterr().out
    assert "396 documents and 7,920 tokens" in told and "refused 4 bad records" in told
    assert "a.jsonl, line 91, is not valid JSON" in told
    assert documents(prepared)[0].total() == 396


def test_the_summary_accounts_for_every_record(tmp_path, capsys):
    lines = [{"text": [5] * (number % 5), "id": number} for number in range(500)]
    (tmp_path / "banned.txt").write_text("1\n2\n5\n450\n")
    config = write_config(
        tmp_path / "my.yml",
        grain_train_files=write(tmp_path / "a.parquet", lines, row_group=50),
        tokenize_train_data=False,
        train_filters=[["id", "<", 400]],
        train_exclude={"column": "id", "values": tmp_path / "banned.txt"},
    )
    prepare(config, tmp_path / "out")
    told = capsys.readouterr()
    assert "train: wrote 318 documents and 797 tokens" in told.out
    assert "left out 100 filtered, 2 excluded, 80 empty; refused 0 bad records." in told.out
    assert re.search(r"1 of \d+ parts, .*B of .*B, about \d:\d\d:\d\d left", told.err)


def test_a_source_that_gives_nothing_is_refused(tmp_path, config, capsys):
    prepare(config, tmp_path / "out", "train_filters=[[score, '>', 5]]", status=1)
    assert "'plain' gave no documents: left out 3" in capsys.readouterr().err


def without_config(files):
    """The config has the key that says how many processes there are."""
    return {name: data for name, data in files.items() if name != "config.yml"}


@pytest.mark.processes
def test_several_processes_give_the_same_bytes_and_import_no_jax(tmp_path, config, expected):
    (tmp_path / "jax.py").write_text("raise SystemExit('JAX was imported.')")
    variables = {
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
        "JAX_PLATFORMS": "",
        GATE: str(tmp_path / "gate"),
    }
    (tmp_path / "gate").mkdir()
    (tmp_path / "gate" / "open").touch()
    with start(config, tmp_path / "out", "data_worker_processes=3", **variables) as process:
        assert process.wait() == 0
    assert without_config(files_in(tmp_path / "out")) == without_config(expected)
    tokenized_the_large_file = [path.name for path in (tmp_path / "gate").glob("2*")]
    assert tokenized_the_large_file and not any(
        name.endswith(f"-{process.pid}") for name in tokenized_the_large_file
    )


@pytest.mark.processes
def test_two_copies_write_whole_parts_though_one_is_killed(tmp_path, config, expected):
    output = tmp_path / "out"
    gates = [tmp_path / name for name in ("slow", "killed")]
    for gate in gates:
        gate.mkdir()
    with (
        start(config, output, **{GATE: str(gates[0])}) as slow,
        start(config, output, "data_worker_processes=2", **{GATE: str(gates[1])}) as killed,
    ):
        try:
            # Both stop in the middle of the same part.
            wait_until(lambda: any(gates[0].glob("2*")), slow)
            wait_until(lambda: any(gates[1].glob("2*")), killed)
            workers = psutil.Process(killed.pid).children()
            killed.kill()
            assert not psutil.wait_procs(workers, timeout=60)[1] or all(
                each.status() == psutil.STATUS_ZOMBIE for each in workers if each.is_running()
            )
            assert any(output.rglob(".*.tmp"))
            prepare(config, output)
            assert files_in(output) == expected

            # The slow copy finds its part done, and leaves it to any run that is reading it.
            written_at = {path: path.stat().st_mtime_ns for path in output.rglob("*.*")}
            (gates[0] / "open").touch()
            assert slow.wait() == 0
        finally:
            slow.kill()
            killed.kill()
    assert files_in(output) == expected
    files = [path for path in written_at if path.is_file()]
    assert all(path.stat().st_mtime_ns == written_at[path] for path in files)


@pytest.mark.processes
def test_a_bucket_gets_the_same_bytes_through_failing_requests_and_a_kill(
    tmp_path, config, expected, bucket, gcs
):
    folder, url = bucket
    faults = [
        {"match": "upload", "status": 503, "rate": 0.15},
        {"match": f"b/{folder.name}/o", "status": 429, "rate": 0.05},
    ]
    gcs.set_faults({"match": r"upload.*plain/part-00002\.idx", "delay": 600}, *faults)
    with start(config, f"{url}/out") as process:
        try:
            wait_until((folder / "out" / "plain" / "part-00002.columns").exists, process)
        finally:
            process.kill()
    assert not (folder / "out" / "plain" / "part-00002.counts.json").exists()
    gcs.set_faults({"match": "upload", "status": 503, "times": 2}, *faults)
    prepared = prepare(config, f"{url}/out")
    assert any(entry["status"] == 503 for entry in gcs.take_log())
    gcs.set_faults()

    written = files_in(folder / "out")
    assert {name: data.replace(f"{url}/out".encode(), b"") for name, data in written.items()} == (
        expected
    )
    later = {"train_filters": [["score", ">", 0.5]]}
    assert documents(prepared, **later)[0] == documents(config, **later)[0]


def test_a_bucket_that_refuses_writes_is_named(config, bucket, gcs, capsys):
    gcs.set_faults({"match": "upload", "status": 403})
    prepare(config, f"{bucket[1]}/out", status=1)
    assert re.search("Cannot write gs://.* may write there", capsys.readouterr().err)


@pytest.mark.large
def test_a_large_part_goes_from_one_bucket_to_another_in_a_resumable_upload(tmp_path, bucket, gcs):
    folder, url = bucket
    write(folder / "a.jsonl.gz", [[number % 9 + 1] * 1400 for number in range(1000)])
    config = write_config(
        tmp_path / "my.yml", grain_train_files=f"{url}/a.jsonl.gz", tokenize_train_data=False
    )
    prepare(config, tmp_path / "out")
    gcs.set_faults({"match": "upload/session", "status": 503, "times": 1})
    prepare(config, f"{url}/out")
    assert [entry["status"] for entry in gcs.take_log()].count(503) == 1
    tokens = (folder / "out" / "part-00000.bin").read_bytes()
    assert len(tokens) == 1000 * 1400 * 4
    assert tokens == (tmp_path / "out" / "part-00000.bin").read_bytes()


@pytest.mark.parametrize(("backend", "loads"), [("auto", 1), ("reference", 0)])
def test_the_fast_tokenizer_is_loaded_only_for_the_parts(tmp_path, config, backend, loads):
    with (
        mock.patch.object(loader, "coverage_of"),
        mock.patch.object(loader, "load_fast", side_effect=lambda reference, *_: reference) as load,
    ):
        prepare(config, tmp_path / "out", f"tokenizer_backend={backend}")
    assert load.call_count == loads


class Locked:
    def __init__(self):
        self.lock = threading.Lock()

    def map(self, record):
        return record


def test_a_transform_that_cannot_be_pickled_runs_in_this_process(tmp_path, config, expected):
    keys = [f"train_transforms=[{__name__}.Locked]", "data_worker_processes=2"]
    prepare(config, tmp_path / "out", *keys)
    tokens = {name: data for name, data in expected.items() if name.endswith(".bin")}
    assert tokens.items() <= files_in(tmp_path / "out").items()


@pytest.mark.processes
def test_a_bad_record_in_a_worker_ends_the_job_at_once(tmp_path, config, capsys, monkeypatch):
    lines = records(400, 1800)  # One worker waits at the gate for ever.
    lines[399]["text"] = None
    write_shards(tmp_path / "text", "jsonl", lines, 2)
    (tmp_path / "gate").mkdir()
    monkeypatch.setenv(GATE, str(tmp_path / "gate"))
    keys = ["mixture.packed=null", "mixture.plain.holdout=0", "eval_interval=-1"]
    prepare(
        config, tmp_path / "out", *keys, "train_filters=[]", "data_worker_processes=2", status=1
    )
    assert "part-001.jsonl, line 200, has null" in capsys.readouterr().err
