"""`inspect` gives the very batches of a run, whatever has changed since."""

import random

import numpy as np
import pytest

from tests.replay.support import Run, marked_records
from tests.support.data import write

pytestmark = pytest.mark.usefixtures("small_windows")


@pytest.fixture
def mixture(tmp_path):
    rng = random.Random(0)
    return {
        "a": {"path": write(tmp_path / "a.jsonl", marked_records(400, 0, rng)), "weight": 1 / 3},
        "b": {"path": write(tmp_path / "b.parquet", marked_records(400, 400, rng)), "weight": 1},
    }


def check_output(run, capsys, first, last):
    path = run.folder / "steps.npz"
    run.ask(capsys, "inspect", f"--step={first}-{last}", f"--output={path}")
    written = np.load(path)
    assert set(written) == set(run.batches[first])
    for name, column in written.items():
        assert np.array_equal(column, [batch[name] for batch in run.batches[first : last + 1]])


@pytest.mark.parametrize("keeps_the_resume", [True, False])
def test_todays_config_gives_the_batches_from_before_each_change(
    tmp_path, capsys, caplog, mixture, keeps_the_resume
):
    run = Run(tmp_path)
    filtered = {"a": mixture["a"] | {"filters": [["score", "<", 7]]}, "b": mixture["b"]}
    first = {"max_target_length": 16, "global_batch_size": 4, "long_records": "truncate"}
    run.leg(first | {"mixture": filtered, "skip_steps": [[2, 3]]}, 10, keeps_last=keeps_the_resume)
    renamed = {"new": mixture["a"] | {"weight": {0: 1, 15: 2.5}}, "b": mixture["b"]}
    run.leg({"mixture": renamed}, 10)
    run.leg({"mixture": renamed | {"new": mixture["a"]}, "max_target_length": 64}, 5)
    caplog.clear()
    for steps in ((0, 9), (8, 8), (10, 19), (20, 24)):
        check_output(run, capsys, *steps)
    assert not caplog.text
    refusal = run.ask(capsys, "inspect", "--step=8-11", f"--output={tmp_path}/x.npz", status=1)
    assert "changes its shape at step 10" in refusal


@pytest.mark.parametrize("change", ["source", "exclusions", "seed"])
def test_any_other_change_asks_for_the_config_of_that_time(tmp_path, capsys, mixture, change):
    def excluding(name, value):
        (tmp_path / name).write_text(value)
        return {
            "mixture": mixture,
            "train_exclude": {"column": "id", "values": f"{tmp_path}/{name}"},
        }

    run = Run(tmp_path)
    run.leg(excluding("old.txt", "doc-1"), 5)
    if change == "source":
        run.leg(excluding("old.txt", "doc-1") | {"mixture": {"a": mixture["a"]}}, 5)
    elif change == "exclusions":
        run.leg(excluding("new.txt", "doc-2"), 5)
    else:
        run.keys["data_shuffle_seed"] = 1
    assert "Give the config of that time" in run.ask(capsys, "inspect", "--step=2", status=1)
    if change != "seed":
        check_output(run, capsys, 5, 9)


def test_it_shows_each_records_own_columns(tmp_path, capsys, mixture):
    run = Run(tmp_path)
    run.leg({"mixture": mixture}, 4)
    run.leg({"mixture": mixture, "max_target_length": 64}, 4)
    report = run.ask(capsys, "inspect", "--step=2-6", "--json", "--columns", "id", "score")
    assert [step["step"] for step in report["steps"]] == [2, 3, 4, 5, 6]
    for step in report["steps"]:
        for document in (each for row in step["rows"] for each in row["documents"]):
            number = document["spans"][0]["ids"][0] - 1000
            assert document["fields"] == {"id": f"doc-{number}", "score": number % 10}
    assert "'url'" in run.ask(capsys, "inspect", "--step=2", "--columns", "url", status=1)
    assert "neither a step" in run.ask(capsys, "inspect", "--step=5-2", status=1)
