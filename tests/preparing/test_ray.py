"""`--engine ray`, on real Ray nodes in a network namespace that has only loopback."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests.preparing.support import ROOT, WITH_SMALL_PARTS, files_in, prepare, records, write_config
from tests.support.data import write

# Its own process namespace ends whatever Ray leaves behind.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture
def run_isolated():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray comes with the extra `ray`")
    command = [*ISOLATED, *WITH_LOOPBACK]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("Ray may run only under `unshare -n`, with `ip` to bring loopback up")

    def run(*arguments):
        with tempfile.TemporaryDirectory() as folder:  # The paths of Ray's sockets must be short.
            variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
            variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder}
            variables |= {"RAY_health_check_period_ms": "1000", "PYTHONPATH": str(ROOT)}
            return subprocess.run(
                [*command, *map(str, arguments)],
                cwd=ROOT,
                env=variables,
                capture_output=True,
                text=True,
                timeout=600,
            )

    return run


@pytest.mark.processes
def test_three_nodes_give_the_same_bytes_though_one_is_killed(
    tmp_path, config, expected, run_isolated
):
    gate = tmp_path / "gate"
    gate.mkdir()
    script = "tests.preparing.ray_cluster"
    process = run_isolated(sys.executable, "-m", script, config, tmp_path / "out", gate)
    assert process.returncode == 0, process.stdout + process.stderr
    assert files_in(tmp_path / "out") == expected
    began_the_part = {path.name.partition("-")[2] for path in gate.glob("2*")}
    assert len(began_the_part) == 2


@pytest.mark.processes
@pytest.mark.slow
def test_a_cluster_of_its_own_gives_the_same_bytes_and_tells_of_a_bad_record(
    tmp_path, sentencepiece_model, run_isolated
):
    files = write(tmp_path / "a.jsonl.gz", records(9000))  # Its one task takes several cores.
    config = write_config(
        tmp_path / "my.yml", grain_train_files=files, tokenizer_path=str(sentencepiece_model)
    )
    command = [*WITH_SMALL_PARTS, "prepare", config, "--engine=ray"]
    process = run_isolated(*command, f"--output={tmp_path}/out")
    assert process.returncode == 0, process.stderr
    prepare(config, tmp_path / "expected")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "expected")

    write(tmp_path / "a.jsonl.gz", [*records(900), {"text": None}])
    process = run_isolated(*command, f"--output={tmp_path}/bad")
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "a.jsonl.gz, line 901, has null in the column 'text'" in process.stderr


def test_without_ray_the_error_names_the_extra(tmp_path, config, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    prepare(config, tmp_path / "out", "--engine=ray", status=1)
    assert "input-pipeline[ray]" in capsys.readouterr().err
