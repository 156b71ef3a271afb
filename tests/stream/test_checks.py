"""What would fail hours into a run fails near its start, on every host at the same step."""

import itertools

import pytest

import input_pipeline as ip
from tests.support.data import id_documents, text_documents, write
from tests.support.loading import iterators, skip
from tests.support.threads import numpy_iterator, run_threads

LATER = {0: 0, 10**9: 1}
MOST_STEPS = 10_000  # The check runs beside these, and ends them as soon as it has found the fault.


def keys_with(tmp_path, **late):
    mixture = {
        "now": {"path": write(tmp_path / "now.jsonl", id_documents(50)), "weight": 1},
        "late": late,
    }
    return {"mixture": mixture, "stop_criterion": "cycle_forever"}


def step_of_fault(host, **keys):
    with host.iterator(**keys) as train:
        for step in range(MOST_STEPS):
            try:
                next(train)
            except (ip.ConfigError, ip.DataError) as error:
                return step, type(error), str(error)
    return None


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet"])
def test_a_wrong_column_in_a_source_whose_weight_rises_later(tmp_path, ending):
    late = write(tmp_path / f"late.{ending}", [{"body": [1, 2]}] * 30)
    keys = keys_with(tmp_path, path=late, weight=LATER)
    first, *others = run_threads(step_of_fault, 3, max_bad_records=100, **keys)
    assert others == [first, first]
    assert first[1] is ip.ConfigError and "mixture.late.columns" in first[2]


def test_a_bad_record_and_a_long_chat_in_a_source_whose_weight_rises_later(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": [1]}\n{"text\n')
    [(_, kind, message)] = run_threads(
        step_of_fault, 1, **keys_with(tmp_path, path=tmp_path / "bad.jsonl", weight=LATER)
    )
    assert kind is ip.DataError and "line 2" in message
    chats = write(tmp_path / "chats.jsonl", [{"input_ids": [1] * 40, "labels": [1] * 40}])
    keys = keys_with(
        tmp_path, path=chats, weight=LATER, task="sft", columns=["input_ids", "labels"]
    )
    [(_, kind, message)] = run_threads(step_of_fault, 1, **keys)
    assert kind is ip.ConfigError and "long_records" in message


def test_a_source_that_is_never_weighed_is_not_read(tmp_path):
    keys = keys_with(tmp_path, path=write(tmp_path / "late.jsonl", [{"body": [1]}]), weight=0)
    with numpy_iterator(**keys) as train:
        assert len(list(itertools.islice(train, 200))) == 200


def test_a_fault_in_evaluation_is_raised_by_training(tmp_path):
    files = write(tmp_path / "train.jsonl", id_documents(50))
    wrong = write(tmp_path / "eval.jsonl", text_documents(5))
    train, _ = iterators(
        files, grain_eval_files=wrong, eval_interval=10**6, stop_criterion="cycle_forever"
    )
    with pytest.raises(ip.ConfigError, match="eval.jsonl.*tokenize_eval_data"):
        skip(train, MOST_STEPS)


def test_a_holdout_that_holds_nothing_is_refused(tmp_path):
    files = write(tmp_path / "train.array_record", id_documents(3))
    train, evaluation = iterators(
        files, holdout=1e-6, eval_interval=10**6, stop_criterion="cycle_forever"
    )
    with pytest.raises(ip.ConfigError, match="Raise holdout"):
        skip(train, MOST_STEPS)
    with pytest.raises(ip.ConfigError, match="Raise holdout"):
        next(evaluation)
