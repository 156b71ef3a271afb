"""What becomes of a record that is longer than a row, under each value of `long_records`."""

import json

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support.data import write
from tests.support.loading import documents_of, take, through_json
from tests.support.threads import numpy_iterator

DOCUMENTS = [list(range(100 * i, 100 * i + length)) for i, length in enumerate([5, 32, 33, 70], 1)]
LABELLED = {"use_sft": True, "train_data_columns": ["input_ids", "labels"]}
PAIRS = {"use_dpo": True, "packing": False, "train_data_columns": ["prompt", "chosen", "rejected"]}


def run(files, **keys):
    with numpy_iterator(files, **keys) as train:
        return take(train), train.stats()


def counts(stats):
    names = (
        "documents",
        "documents_truncated",
        "tokens_truncated",
        "documents_dropped",
        "tokens_dropped",
    )
    return [stats[name] for name in names]


def labelled_chat(first, turns):
    """Each turn is 5 tokens of a question, then 5 of a reply."""
    ids = list(range(first, first + 10 * turns))
    return {"input_ids": ids, "labels": [id if i % 10 >= 5 else -100 for i, id in enumerate(ids)]}


class Copy(ip.Task):
    def read(self, record, rng):
        return {"tokens": record["text"]}


@pytest.mark.parametrize("keys", [{}, {"long_records": "whole_turns"}, {"use_truncation": False}])
@pytest.mark.parametrize(
    "packing", [{}, {"packing": False}, {"grain_packing_type": "concat_then_split"}]
)
def test_text_is_split_and_loses_nothing(tmp_path, keys, packing):
    batches, stats = run(write(tmp_path / "a.jsonl", DOCUMENTS), **keys, **packing)
    assert sorted(id for piece in documents_of(batches) for id in piece) == sum(DOCUMENTS, [])  # noqa: RUF017
    assert counts(stats) == [4, 0, 0, 0, 0]


@pytest.mark.parametrize("keys", [{"long_records": "truncate"}, {"use_truncation": True}])
def test_truncating_counts_the_documents_and_the_tokens(tmp_path, keys):
    batches, stats = run(write(tmp_path / "a.jsonl", DOCUMENTS), **keys)
    assert sorted(documents_of(batches)) == [tuple(each[:32]) for each in DOCUMENTS]
    assert counts(stats) == [4, 2, 1 + 38, 0, 0]


def test_dropping_counts_the_documents_and_the_tokens(tmp_path):
    batches, stats = run(write(tmp_path / "a.jsonl", DOCUMENTS), long_records="drop")
    assert sorted(documents_of(batches)) == [tuple(each) for each in DOCUMENTS[:2]]
    assert counts(stats) == [2, 0, 0, 2, 33 + 70]


def test_a_fraction_of_an_epoch_allows_for_records_that_take_several_rows(tmp_path, small_windows):
    documents = [[i] * (70 if i % 2 else 9) for i in range(1, 1001)]
    mixture = {"a": {"path": write(tmp_path / "a.array_record", documents), "repetitions": 0.5}}
    assert run("", mixture=mixture, packing=False)[1]["rows"] == pytest.approx(1000, rel=0.02)


def test_a_source_has_its_own_rule(tmp_path):
    files = write(tmp_path / "a.jsonl", DOCUMENTS)
    mixture = {"a": files, "b": {"path": files, "long_records": "split"}}
    _, stats = run(
        "", mixture=mixture, long_records="drop", stop_criterion="all_datasets_exhausted"
    )
    assert [stats["sources/a/tokens"], stats["sources/b/tokens"]] == [37, 140]


def test_keys_that_contradict_each_other_are_refused(tmp_path):
    with pytest.raises(ip.ConfigError, match="use_truncation=true contradicts long_records=split"):
        run(write(tmp_path / "a.jsonl", DOCUMENTS), long_records="split", use_truncation=True)


@pytest.mark.parametrize("keys", [{}, {"use_truncation": False}, {"max_bad_records": 9}])
def test_a_long_chat_is_refused_with_the_share_of_such_chats(tmp_path, keys):
    files = write(
        tmp_path / "a.jsonl",
        [labelled_chat(100 * i, turns) for i, turns in enumerate([1, 4, 2, 3])],
    )
    with pytest.raises(
        ip.ConfigError,
        match=r"line 2, has 40 tokens.*Of the 4 documents read with it, 1 \(25.0%\).*long_records",
    ):
        run(files, **LABELLED, **keys)


def test_a_long_chat_that_is_excluded_is_not_refused(tmp_path):
    records = [
        labelled_chat(100 * i, turns) | {"id": f"chat-{i}"} for i, turns in enumerate([1, 4])
    ]
    (tmp_path / "banned.txt").write_text("chat-1\n")
    exclude = {"column": "id", "values": tmp_path / "banned.txt"}
    batches, _ = run(write(tmp_path / "a.jsonl", records), train_exclude=exclude, **LABELLED)
    assert documents_of(batches) == [tuple(range(10))]


def test_whole_turns_ends_a_chat_after_the_last_reply_that_fits(tmp_path):
    only_long = {"input_ids": list(range(500, 540)), "labels": [-100, *range(501, 540)]}
    files = write(tmp_path / "a.jsonl", [labelled_chat(100, 2), labelled_chat(200, 5), only_long])
    batches, stats = run(files, long_records="whole_turns", **LABELLED)
    assert sorted(documents_of(batches)) == [tuple(range(100, 120)), tuple(range(200, 230))]
    assert counts(stats) == [2, 1, 20, 1, 40]


def test_a_long_pair_is_refused_or_cut_and_never_made_equal(tmp_path):
    differ_late = {"prompt": [1], "chosen": [2] * 20, "rejected": [2] * 19 + [3]}
    long_prompt = {"prompt": [4] * 17, "chosen": [5], "rejected": [6]}
    short = {"prompt": [7], "chosen": [8], "rejected": [9]}
    for record in (differ_late, long_prompt):
        with pytest.raises(
            ip.ConfigError, match="dpo.max_prompt_length.*long_records to truncate or drop"
        ):
            run(write(tmp_path / "a.jsonl", [short, record]), **PAIRS)
    files = write(tmp_path / "a.jsonl", [differ_late, long_prompt, short])
    batches, stats = run(files, long_records="truncate", **PAIRS)
    assert sorted(batches[0]["chosen_ids"][:2, 0].tolist()) == [5, 8] and counts(stats) == [
        2,
        1,
        1,
        1,
        41,
    ]
    assert counts(run(files, long_records="drop", **PAIRS)[1]) == [1, 0, 0, 2, 41 + 19]
    with pytest.raises(ip.ConfigError, match="cannot split a pair"):
        run(files, long_records="split", **PAIRS)


def test_the_long_documents_of_a_users_task_are_refused_unless_a_key_splits_them(tmp_path):
    mixture = {"a": {"path": write(tmp_path / "a.jsonl", DOCUMENTS), "task": Copy}}
    with pytest.raises(ip.ConfigError, match="long_records"):
        run("", mixture=mixture)
    for keys in ({"use_truncation": False}, {"long_records": "split"}):
        assert run("", mixture=mixture, **keys)[1]["tokens"] == 140


def test_a_run_goes_on_from_a_refusal_once_the_key_is_set(tmp_path, small_windows):
    records = [labelled_chat(100 * i, 5 if i == 250 else 1 + i % 3) for i in range(300)]
    keys = {
        "files": write(tmp_path / "a.jsonl", records),
        "enable_data_shuffling": False,
        **LABELLED,
    }
    batches = []
    with (
        numpy_iterator(**keys) as train,
        pytest.raises(ip.ConfigError, match="line 251.*long_records"),
    ):
        while True:
            state = train.get_state()
            batches.append(next(train))
    assert len(batches) > 10
    with numpy_iterator(**keys, long_records="whole_turns") as train:
        train.set_state(through_json(state))
        batches += take(train)
    assert sorted(documents_of(batches)) == [tuple(record["input_ids"][:30]) for record in records]


def test_the_rule_may_change_at_a_resume_and_no_token_comes_twice(tmp_path, small_windows):
    documents = [list(range(100 * i, 100 * i + 1 + i * i % 90)) for i in range(300)]
    files = write(tmp_path / "a.jsonl", documents)
    state = None
    given = []
    for rule, steps in (("split", 4), ("truncate", 4), ("split", None)):
        with numpy_iterator(files, long_records=rule) as train:
            if state:
                train.set_state(through_json(state))
            given += [id for piece in documents_of(take(train, steps)) for id in piece]
            state, stats = train.get_state(), train.stats()
    assert len(given) == len(set(given)) and stats["tokens_truncated"] > 0
    assert len(given) + stats["tokens_truncated"] == sum(map(len, documents))


def test_plan_gives_the_share_of_long_chats(tmp_path, capsys):
    files = write(
        tmp_path / "a.jsonl", [labelled_chat(100 * i, 4 if i % 5 == 0 else 2) for i in range(100)]
    )
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        "use_sft=true",
        "tokenize_train_data=false",
    ]
    assert (
        main(
            [
                "plan",
                *keys,
                "train_data_columns=[input_ids,labels]",
                "max_target_length=32",
                "--json",
            ]
        )
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["sources"][0]["too_long_fraction"] == 0.2
    assert any("20.0%" in warning and "long_records" in warning for warning in report["warnings"])


def test_a_task_may_give_several_documents_and_a_change_between_them_loses_none(
    tmp_path, small_windows
):
    class Thirds(ip.Task):
        def read(self, record, rng):
            return [{"tokens": part} for part in np.array_split(record["text"], 3)]

    records = [
        {"text": list(range(100 * i, 100 * i + 3 + i * i % 60)), "gain": i} for i in range(200)
    ]
    keys = {
        "mixture": {"a": {"path": write(tmp_path / "a.jsonl", records), "task": Thirds}},
        "extra_columns": ["gain"],
    }
    state = None
    batches = []
    for length, steps in ((32, 3), (48, 1), (24, 1), (32, None)):
        with numpy_iterator(**keys, max_target_length=length) as train:
            if state:
                train.set_state(through_json(state))
            batches += take(train, steps)
            state = train.get_state()
    thirds = [
        tuple(part.tolist()) for record in records for part in np.array_split(record["text"], 3)
    ]
    assert sorted(documents_of(batches)) == thirds
    assert all((batch["gain"] == batch["inputs"] // 100).all() for batch in batches)
