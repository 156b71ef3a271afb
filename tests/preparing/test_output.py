"""The config that `prepare` writes gives what the prepared config gave."""

import collections
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import input_pipeline as ip
from input_pipeline._src.commands import main
from input_pipeline._src.config import resolve
from tests.preparing.support import (
    batches_of,
    documents,
    prepare,
    records,
    write_config,
    write_records,
)
from tests.support.data import id_documents, text_documents, write, write_shards
from tests.tasks.test_fine_tuning import chat


class Twice:
    def map(self, record):
        return record | {"text": f"{record['text']} {record['text']}"}


class Dice:
    def random_map(self, record, rng):
        return record | {"text": f"{record['text']} {rng.integers(1000)}"}


@pytest.fixture
def text_config(tmp_path, sentencepiece_model):
    def make(**keys):
        return write_config(tmp_path / "my.yml", tokenizer_path=str(sentencepiece_model), **keys)

    return make


def rows_of(config, **keys):
    """Counts the rows of training, each with all its columns."""
    rows = collections.Counter()
    for batch in batches_of(config, **keys)[0]:
        for row in zip(*(batch[name].tolist() for name in sorted(batch)), strict=True):
            rows[json.dumps(row)] += 1
    return rows


@pytest.mark.parametrize(
    "ending", ["jsonl", "jsonl.gz", "parquet", "array_record", "csv", "tfrecord", "array.json"]
)
def test_a_holdout_a_filter_and_a_transform_give_the_same_two_sets(tmp_path, text_config, ending):
    config = text_config(
        grain_train_files=write_records(tmp_path / "text", ending, 400, 3),
        holdout=0.2,
        eval_interval=1,
        train_filters=[["score", ">=", 0.3]],
        train_transforms=[f"{__name__}.Twice", f"{__name__}.Dice"],
    )
    trained, evaluated = documents(config)
    assert trained.total() > 150 and evaluated.total() > 30
    prepared = prepare(config, tmp_path / "out")
    shutil.rmtree(tmp_path / "text")
    assert documents(prepared) == [trained, evaluated]


def test_a_mixture_keeps_its_groups_weights_and_held_out_sets(tmp_path, text_config):
    def files(name, first):
        return write(tmp_path / f"{name}.jsonl", records(120, first))

    members = {
        "b": {"path": files("b", 200), "weight": 1, "filters": [["year", "<", 3]]},
        "c.d": {"path": files("c", 400), "weight": 3, "holdout": 0},
    }
    (tmp_path / "group.yml").write_text(yaml.safe_dump(members))
    config = text_config(
        mixture={
            "a": {"path": files("a", 0), "weight": {0: 1, 10: 5}, "split": "train[:50%]"},
            "group": {"mixture": tmp_path / "group.yml", "weight": 2, "long_records": "truncate"},
        },
        mixture_interpolation="linear",
        stop_criterion="all_datasets_exhausted",
        holdout=0.25,
        eval_interval=1,
        max_target_length=12,
    )
    prepared = prepare(config, tmp_path / "out")
    assert documents(prepared) == documents(config)

    def shares(path, train):
        settings = resolve(ip.load_config(path), train, devices=1)
        weights = {each.name: [each.weight.at(0), each.weight.at(5)] for each in settings.sources}
        return weights, settings.schedule.unit

    weights = {"a": [1, 3], "group/b": [0.5, 0.5], "group/c.d": [1.5, 1.5]}
    assert shares(prepared, train=True) == (weights, "rows")
    assert shares(prepared, train=False) == ({"a": [1, 1], "group/b": [1, 1]}, "rows")


def test_maxtexts_weights_go_on_counting_documents(tmp_path, text_config):
    a = write(tmp_path / "a.jsonl", records(50))
    b = write(tmp_path / "b.jsonl", records(50, 50))
    config = text_config(
        grain_train_files=f"{a},0.25;{b},0.75",
        grain_eval_files=write(tmp_path / "c.jsonl", records(20, 100)),
        eval_interval=1,
        stop_criterion="all_datasets_exhausted",
    )
    prepared = prepare(config, tmp_path / "out")
    settings = resolve(ip.load_config(prepared), train=True, devices=1)
    assert {each.name: each.weight.at(0) for each in settings.sources} == {
        "a.jsonl": 0.25,
        "b.jsonl": 0.75,
    }
    assert settings.schedule.unit == "documents"
    assert documents(prepared) == documents(config)


def test_the_folder_alone_gives_no_evaluation_data(tmp_path, text_config, caplog):
    config = text_config(grain_train_files=write(tmp_path / "a.jsonl", records(200)), holdout=0.3)
    trained, evaluated = documents(config, eval_interval=1)
    prepared = prepare(config, tmp_path / "out")
    assert documents(prepared, eval_interval=1) == [trained, evaluated]
    caplog.clear()
    for pattern in ("out", "out/*", "out/**", "out/part-*"):
        plain = write_config(tmp_path / "plain.yml", grain_train_files=tmp_path / pattern)
        assert documents(plain)[0] == trained
    assert not caplog.text


def test_only_the_evaluation_data_goes_straight_into_the_folder(tmp_path, text_config):
    files = write(tmp_path / "a.jsonl", records(200))
    config = text_config(grain_train_files=files, holdout=0.3, eval_interval=1)
    assert not Path(prepare(config, tmp_path / "out", "--eval")).exists()
    plain = write_config(tmp_path / "plain.yml", grain_train_files=tmp_path / "out")
    assert documents(plain)[0] == documents(config)[1]


@pytest.mark.parametrize(
    ("keys", "step"),
    [
        ({"holdout": 0.2}, "a holdout"),
        ({"train_transforms": [f"{__name__}.Twice"]}, "the transform Twice"),
        ({"train_split": "train[:80%]"}, r"the slice \[0%:80%\]"),
    ],
)
def test_the_old_config_is_refused_if_it_would_do_a_step_twice(tmp_path, text_config, keys, step):
    config = text_config(grain_train_files=write(tmp_path / "a.jsonl", records(50)), **keys)
    prepare(config, tmp_path / "out")
    with pytest.raises(ip.ConfigError, match=f"prepared with {step}, .* second time.*config.yml"):
        documents(config, grain_train_files=str(tmp_path / "out"))


@pytest.mark.parametrize("key", ["add_bos", "add_eos"])
def test_one_source_over_folders_with_other_special_tokens_is_refused(tmp_path, text_config, key):
    config = text_config(grain_train_files=write(tmp_path / "a.jsonl", records(20)))
    prepare(config, tmp_path / "out" / "a")
    prepare(config, tmp_path / "out" / "b")
    both = write_config(tmp_path / "both.yml", grain_train_files=tmp_path / "out")
    assert documents(both)[0].total() == 40
    prepare(config, tmp_path / "out" / "c", f"{key}=false")
    with pytest.raises(ip.ConfigError, match=f"out/a and .*out/c were not prepared with one {key}"):
        documents(both)


def test_a_leak_between_training_and_evaluation_is_refused_before_it_is_hidden(
    tmp_path, text_config, capsys
):
    files = write_shards(tmp_path / "text", "jsonl", records(40), 2)
    evaluated = f"{files}/part-001.jsonl"
    config = text_config(grain_train_files=files, grain_eval_files=evaluated, eval_interval=1)
    prepare(config, tmp_path / "out", status=1)
    assert "would train on the evaluation data" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_concatenated_ids_stay_whole_under_use_truncation(tmp_path):
    config = write_config(
        tmp_path / "my.yml",
        grain_train_files=write(tmp_path / "a.jsonl", id_documents(60)),
        tokenize_train_data=False,
        use_truncation=True,
        grain_packing_type="concat_then_split",
        max_target_length=8,
    )
    trained, _ = documents(prepare(config, tmp_path / "out"))
    assert sum(map(len, trained.elements())) == sum(map(len, id_documents(60)))


def test_the_config_keeps_the_trainers_keys_but_no_secret(
    tmp_path, text_config, monkeypatch, capsys
):
    monkeypatch.setenv("TRACKER", "hunter-1")
    config = text_config(
        grain_train_files=write(tmp_path / "a.jsonl", records(20)),
        learning_rate=0.25,
        hf_access_token="hunter-2",
        wandb_api_key="hunter-3",
        uploads={"url": "https://me:hunter-4@127.0.0.1/runs"},
        tracker="${oc.env:TRACKER}",
        tracker_flags="--as ${tracker}",
        wandb_flags="--key ${wandb_api_key}",
    )
    prepared = prepare(config, tmp_path / "out")
    assert (
        "It lacks hf_access_token, wandb_api_key, uploads, wandb_flags," in capsys.readouterr().out
    )
    assert not any(b"hunter" in path.read_bytes() for path in (tmp_path / "out").iterdir())
    loaded = ip.load_config(prepared)
    assert (loaded.learning_rate, loaded.tracker) == (0.25, "hunter-1")
    assert loaded.tracker_flags == "--as hunter-1"


@pytest.mark.parametrize("evaluation", ["holdout", "eval_sets", "grain_eval_files"])
def test_each_side_keeps_what_its_weights_count(tmp_path, text_config, evaluation):
    a, b, c, d = (write(tmp_path / f"{n}.jsonl", records(40, 100 * n)) for n in range(4))
    keys = {
        "holdout": {"grain_train_files": f"{a},1;{b},1", "holdout": 0.2},
        "eval_sets": {"grain_train_files": f"{a},1;{b},1", "eval_sets": {"c": c, "d": d}},
        "grain_eval_files": {"mixture": {"a": a, "b": b}, "grain_eval_files": f"{c},1;{d},1"},
    }[evaluation]
    expected = ["documents", "rows"]
    if evaluation == "grain_eval_files":
        expected.reverse()
    config = text_config(eval_interval=1, **keys)
    for path in (config, prepare(config, tmp_path / "out")):
        loaded = ip.load_config(path)
        assert [resolve(loaded, train, 1).schedule.unit for train in (True, False)] == expected


def test_a_config_of_the_users_is_not_replaced(tmp_path, text_config, capsys):
    files = write(tmp_path / "a.jsonl", records(20))
    config = text_config(mixture={"a": files, "b": files})
    (tmp_path / "out").mkdir()
    mine = Path(shutil.copy(config, tmp_path / "out" / "config.yml"))
    prepare(config, tmp_path / "out", status=1)
    assert "config.yml that `prepare` did not write" in capsys.readouterr().err
    assert mine.read_text() == config.read_text()


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv", "array_record"])
def test_filters_and_exclusions_work_on_the_kept_columns(tmp_path, text_config, ending):
    (tmp_path / "early.txt").write_text("doc-3\ndoc-77\n")
    (tmp_path / "late.txt").write_text("doc-3\ndoc-77\ndoc-5\ndoc-6\ndoc-299\n")
    config = text_config(
        grain_train_files=write_records(tmp_path / "text", ending, 300, 2),
        train_exclude={"column": "id", "values": tmp_path / "early.txt"},
    )
    prepared = prepare(config, tmp_path / "out", "--keep-columns=score,year")
    assert documents(prepared) == documents(config)
    keys = {
        "train_exclude": {"column": "id", "values": str(tmp_path / "late.txt")},
        "train_filters": [[["score", "==", 0.7]], [["year", "in", [5, 6]]]],
    }
    wanted = [each for each in records(300) if each["score"] == 0.7 or each["year"] in (5, 6)]
    banned = (tmp_path / "late.txt").read_text().split()
    trained, _ = documents(prepared, **keys)
    assert trained.total() == len([each for each in wanted if each["id"] not in banned])
    assert trained == documents(config, **keys)[0]
    assert trained == documents(prepared, data_shuffle="global", **keys)[0]


def test_a_kept_column_may_be_nested_missing_or_of_several_types(tmp_path, text_config):
    ids = [7, "7x", 2**70, None, 2.5, True]
    lines = [
        {"text": text, "id": ids[number % 6], "meta": {"lang": ["en", "de"][number % 2]}}
        for number, text in enumerate(text_documents(200))
    ]
    for line in lines[150:]:
        del line["meta"]
    config = text_config(grain_train_files=write(tmp_path / "a.jsonl", lines))
    prepared = prepare(config, tmp_path / "out", "--keep-columns=id", "--keep-columns=meta")
    (tmp_path / "banned.txt").write_text(f"7\n{2**70}\n")
    keys = {
        "train_exclude": {"column": "id", "values": str(tmp_path / "banned.txt")},
        "train_filters": [["meta.lang", "==", "en"]],
    }
    assert documents(prepared, **keys) == documents(config, **keys)
    assert documents(prepared, **keys)[0].total() == 25


def test_a_column_that_is_not_there_is_refused(tmp_path, text_config, capsys):
    config = text_config(grain_train_files=write(tmp_path / "a.jsonl", records(20)))
    prepare(config, tmp_path / "out", "--keep-columns=scor", status=1)
    assert "that column in its first records. Did you mean 'score'?" in capsys.readouterr().err
    prepared = prepare(config, tmp_path / "out")
    with pytest.raises(ip.ConfigError, match="train_filters needs .* --keep-columns score"):
        documents(prepared, train_filters=[["score", ">", 0]])
    with pytest.raises(ip.ConfigError, match="extra_columns has 'year'"):
        documents(prepared, extra_columns=["year"])


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: bytes(40) + data[40:]])
def test_a_damaged_columns_file_is_named(tmp_path, text_config, damage):
    config = text_config(grain_train_files=write(tmp_path / "a.jsonl", records(20)))
    prepared = prepare(config, tmp_path / "out", "--keep-columns=score")
    path = tmp_path / "out" / "part-00000.columns"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ip.DataError, match=r"part-00000.columns is (truncated|damaged)"):
        documents(prepared, train_filters=[["score", ">", 0]])


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet"])
def test_inspect_names_the_records_of_the_text(tmp_path, text_config, capsys, ending):
    config = text_config(
        grain_train_files=write_shards(tmp_path / "text", ending, records(200), 2),
        train_filters=[["year", ">", 1]],
        holdout=0.2,
        packing=False,
        global_batch_size=200,
    )

    def origins(path):
        capsys.readouterr()
        assert main(["inspect", str(path), "--step=0", "--json"]) == 0
        rows = json.loads(capsys.readouterr().out)["rows"]
        return sorted(json.dumps(each) for row in rows for each in row["documents"])

    expected = origins(config)
    prepared = prepare(config, tmp_path / "out")
    shutil.rmtree(tmp_path / "text")
    assert len(expected) > 100 and origins(prepared) == expected


def test_extra_columns_follow_their_tokens(tmp_path):
    lines = [
        {"text": ids, "weight": number / 8, "kind": [token % 3 for token in ids]}
        for number, ids in enumerate(id_documents(200))
    ]
    config = write_config(
        tmp_path / "my.yml",
        grain_train_files=write(tmp_path / "a.jsonl", lines),
        tokenize_train_data=False,
        extra_columns=["weight", "kind"],
        packing=False,
        max_target_length=12,
    )
    prepared = prepare(config, tmp_path / "out")
    assert rows_of(prepared) == rows_of(config)
    batch = batches_of(prepared)[0][0]
    assert (batch["weight"].dtype, batch["kind"].dtype) == (np.float32, np.int32)


@pytest.mark.parametrize("as_chats", [False, True])
def test_pairs_are_stored_whole_and_fit_any_lengths(tmp_path, hf_tokenizer, as_chats):
    pairs = [
        {"prompt": text, "chosen": f" yes {text}", "rejected": " no" * (number % 9 + 1)}
        for number, text in enumerate(text_documents(96))
    ]
    if as_chats:
        pairs = [each | {"prompt": [{"role": "user", "content": each["prompt"]}]} for each in pairs]
    config = write_config(
        tmp_path / "my.yml",
        grain_train_files=write(tmp_path / "a.jsonl", pairs),
        train_data_columns=["prompt", "chosen", "rejected"],
        tokenizer_path=str(hf_tokenizer),
        use_dpo=True,
        long_records="truncate",
        max_target_length=24,
    )
    prepared = prepare(config, tmp_path / "out")
    longer = {"max_target_length": 300, "dpo": {"max_prompt_length": 120}, "long_records": "error"}
    for keys in ({}, longer):
        assert rows_of(prepared, **keys) == rows_of(config, **keys)
    assert rows_of(prepared, **longer).total() == 96
    with pytest.raises(ip.ConfigError, match="holds prepared pairs. Set use_dpo=true"):
        documents(prepared, use_dpo=False)


@pytest.mark.parametrize("completion_only", [False, True])
def test_chats_end_after_the_same_whole_turns(tmp_path, hf_tokenizer, completion_only):
    chats = [{"messages": chat(text, "yes", text, text[::-1])} for text in text_documents(60)]
    config = write_config(
        tmp_path / "my.yml",
        grain_train_files=write(tmp_path / "a.jsonl", chats),
        train_data_columns=["messages"],
        tokenizer_path=str(hf_tokenizer),
        use_sft=True,
        sft_train_on_completion_only=completion_only,
        long_records="whole_turns",
        packing=False,
        max_target_length=80,
    )
    assert rows_of(config) != rows_of(config, long_records="drop")
    assert rows_of(prepare(config, tmp_path / "out")) == rows_of(config)


def test_the_config_builds_on_maxtexts_base_but_not_on_one_that_names_the_text(
    tmp_path, text_config
):
    files = write(tmp_path / "a.jsonl", records(40))
    config = text_config(base_config="base.yml", grain_train_files=files)
    prepared = prepare(config, tmp_path / "out")
    assert yaml.safe_load(Path(prepared).read_text())["base_config"] == "base.yml"

    write_config(tmp_path / "base.yml", holdout=0.5, learning_rate=0.25)
    prepared = prepare(config, tmp_path / "halved")
    assert documents(prepared) == documents(config)
    assert ip.load_config(prepared).learning_rate == 0.25


def test_a_column_is_kept_by_the_sources_that_have_it(tmp_path, text_config, capsys):
    mixture = {
        "with": write(tmp_path / "a.parquet", records(20)),
        "without": write(tmp_path / "b.parquet", text_documents(20)),
    }
    prepared = prepare(text_config(mixture=mixture), tmp_path / "out", "--keep-columns=year")
    assert re.search(
        r"with: .*\n  kept the columns year\nwithout: .*\nTrain", capsys.readouterr().out
    )
    with pytest.raises(ip.ConfigError, match="mixture.without.path was prepared without it"):
        documents(prepared, train_filters=[["year", ">", 0]])


def test_a_mixture_is_not_prepared_within_another_source(tmp_path, text_config, capsys):
    files = write(tmp_path / "a.jsonl", records(20))
    prepare(text_config(grain_train_files=files), tmp_path / "out")
    prepare(text_config(mixture={"a": files, "b": files}), tmp_path / "out", status=1)
    assert "already holds a source" in capsys.readouterr().err


def test_a_file_too_large_to_unpack_may_be_held_out_before_or_after(
    tmp_path, text_config, monkeypatch
):
    files = write(tmp_path / "a.jsonl.gz", records(400))
    config = text_config(grain_train_files=files, holdout=0.25, eval_interval=1)
    trained, evaluated = documents(config)
    monkeypatch.setattr("input_pipeline._src.sources.access.MOST_UNPACKED_BYTES", 1000)
    assert documents(prepare(config, tmp_path / "before")) == [trained, evaluated]

    whole = prepare(config, tmp_path / "after", "holdout=0", "eval_interval=-1")
    later = documents(whole, holdout=0.25, eval_interval=1)
    assert later[0] + later[1] == trained + evaluated
    assert later[1].total() == 100


def test_limits_on_the_length_are_applied_once(tmp_path, capsys):
    files = write(tmp_path / "a.jsonl", [[5] * length for length in range(1, 21)])
    source = {"path": files, "min_tokens": 4, "max_tokens": 6}
    config = write_config(tmp_path / "my.yml", mixture={"a": source}, tokenize_train_data=False)
    prepared = prepare(config, tmp_path / "out")
    assert sorted(map(len, documents(prepared)[0])) == [4, 5, 6]
    prepare(config, tmp_path / "out", "mixture.a.max_tokens=7", status=1)
    assert "already holds" in capsys.readouterr().err

    for keys, tokens in [([], (15, True)), (["mixture.a.min_tokens=5"], (11, False))]:
        assert main(["plan", prepared, *keys, "--json"]) == 0
        [planned] = json.loads(capsys.readouterr().out)["sources"]
        assert (planned["estimated_tokens"], planned["tokens_are_exact"]) == tokens


def test_an_extra_column_that_is_not_numbers_for_tokens_is_refused(tmp_path, text_config, capsys):
    files = write(tmp_path / "a.jsonl", records(20))
    config = text_config(grain_train_files=files, extra_columns={"id": "any"}, packing=False)
    prepare(config, tmp_path / "out", status=1)
    assert "which 'id' is not" in capsys.readouterr().err


def test_a_later_filter_holds_for_the_held_out_part_too(tmp_path, text_config):
    config = text_config(
        grain_train_files=write_records(tmp_path / "text", "jsonl", 200, 2),
        holdout=0.2,
        eval_interval=5,
    )
    prepared = prepare(config, tmp_path / "out", "--keep-columns=score")
    later = {"train_filters": [["score", ">=", 0.5]]}
    assert documents(prepared, **later) == documents(config, **later) != documents(config)


@pytest.mark.parametrize("name", ["a[1]", "a${x}"])
def test_a_folder_that_a_config_cannot_name_is_refused(tmp_path, text_config, capsys, name):
    config = text_config(grain_train_files=write_records(tmp_path / "text", "jsonl", 20, 1))
    prepare(config, tmp_path / name, status=1)
    assert "Choose another folder" in capsys.readouterr().err and not (tmp_path / name).exists()


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_edit_in_the_middle_of_a_file_is_not_taken_for_done(tmp_path, bucket, capsys, is_remote):
    ids = id_documents(20_000)
    config = write_config(
        tmp_path / "a.yml",
        grain_train_files=write(tmp_path / "a.jsonl", ids),
        tokenize_train_data=False,
    )
    output = f"{bucket[1]}/out" if is_remote else tmp_path / "out"
    prepare(config, output)
    prepare(config, output)
    ids[5000] = ids[5000][::-1]
    write(tmp_path / "a.jsonl", ids)
    prepare(config, output, status=1)
    assert "a.jsonl was written to after it was prepared" in capsys.readouterr().err


def test_an_edited_transform_is_not_taken_for_done(tmp_path, text_config, capsys, monkeypatch):
    code = "class Keep:\n    def filter(self, record):\n        return record['id'] != 'doc-{}'\n"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_transform.py").write_text(code.format(10**6))
    config = text_config(
        grain_train_files=write_records(tmp_path / "text", "jsonl", 20, 1),
        train_transforms=["edited_transform.Keep"],
    )
    prepare(config, tmp_path / "out")
    (tmp_path / "edited_transform.py").write_text(code.format(10**7))
    prepare(config, tmp_path / "out", status=1)
    assert "tokenizer, code or columns" in capsys.readouterr().err


READS_A_LIST = {
    "at import": """
BLOCKED = set(open(PATH).read().split())
class Keep:
    def filter(self, record):
        return record["id"] not in BLOCKED
""",
    "through a library": """
import numpy
class Keep:
    def __init__(self):
        self.blocked = set(numpy.loadtxt(PATH, str, ndmin=1))
    def filter(self, record):
        return record["id"] not in self.blocked
""",
    "at the first record": """
import functools, pathlib
@functools.cache
def blocked():
    return set(pathlib.Path(PATH).read_text().split())
class Keep:
    def filter(self, record):
        return record["id"] not in blocked()
""",
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("when", READS_A_LIST)
def test_an_edited_file_of_a_transform_is_not_taken_for_done(
    tmp_path, text_config, capsys, monkeypatch, when
):
    blocked = tmp_path / "blocked.txt"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "reads_a_list.py").write_text(f"PATH = {str(blocked)!r}{READS_A_LIST[when]}")
    config = text_config(
        grain_train_files=write_records(tmp_path / "text", "jsonl", 300, 1),
        train_transforms=["reads_a_list.Keep"],
    )

    def prepare_with(ids, status):
        blocked.write_text(ids)
        prepare(config, tmp_path / "out", status=status)
        del sys.modules["reads_a_list"]  # Each command is a new process.

    prepare_with("doc-298", status=0)
    prepare_with("doc-298", status=0)
    prepare_with("doc-299", status=1)
    assert "blocked.txt, which your code reads, was changed" in capsys.readouterr().err
    manifest = json.loads((tmp_path / "out" / "prepared.json").read_text())
    assert list(manifest["user_files"]) == [str(blocked)]


@pytest.mark.parametrize(("before", "after"), [("a", "ab"), ("ab", "a"), ("", "b")])
def test_a_list_that_is_added_or_removed_is_noticed(
    tmp_path, text_config, capsys, monkeypatch, before, after
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "reads_lists.py").write_text(
        "import pathlib\n"
        "BLOCKED = {path.read_text() for path in pathlib.Path(__file__).parent.glob('*.ids')}\n"
        "class Keep:\n    def filter(self, record): return record['id'] not in BLOCKED"
    )
    files = write_records(tmp_path / "text", "jsonl", 20, 1)
    config = text_config(grain_train_files=files, train_transforms=["reads_lists.Keep"])
    for names, status in ((before, 0), (after, 1)):
        for path in tmp_path.glob("*.ids"):
            path.unlink()
        for name in names:
            (tmp_path / f"{name}.ids").write_text(f"doc-{name}")
        prepare(config, tmp_path / "out", status=status)
        del sys.modules["reads_lists"]
    assert "b.ids, which your code reads" in capsys.readouterr().err


@pytest.mark.parametrize("edit", ["a value's module", "an instance's module", "another instance"])
def test_all_the_code_behind_a_transform_counts(tmp_path, text_config, capsys, monkeypatch, edit):
    monkeypatch.syspath_prepend(tmp_path)
    modules = {
        "my_ids": "BLOCKED = {'doc-900'}",
        "my_class": "from my_ids import BLOCKED\nclass Keep:\n"
        "    def __init__(self, id): self.ids = BLOCKED | {id}\n"
        "    def filter(self, record): return record['id'] not in self.ids",
        "my_setup": "import my_class\none = my_class.Keep('doc-901')\nother = my_class.Keep('x')",
    }
    for name, code in modules.items():
        (tmp_path / f"{name}.py").write_text(code)
        monkeypatch.delitem(sys.modules, name, raising=False)
    files = write_records(tmp_path / "text", "jsonl", 20, 1)
    config = text_config(grain_train_files=files, train_transforms=["my_setup.one"])
    prepare(config, tmp_path / "out")
    prepare(config, tmp_path / "out")
    more = []
    if edit == "another instance":
        more = ["train_transforms=[my_setup.other]"]
    else:
        name = "my_ids" if edit == "a value's module" else "my_setup"
        (tmp_path / f"{name}.py").write_text(modules[name].replace("doc-9", "doc-8"))
    prepare(config, tmp_path / "out", *more, status=1)
    assert "tokenizer, code or columns" in capsys.readouterr().err


def test_a_float32_in_a_kept_struct_keeps_its_type(tmp_path, text_config):
    meta = pa.array([{"score": 0.7}, {"score": 0.6}], pa.struct({"score": pa.float32()}))
    pq.write_table(pa.table({"text": text_documents(2), "meta": meta}), tmp_path / "a.parquet")
    config = text_config(grain_train_files=tmp_path / "a.parquet")
    prepared = prepare(config, tmp_path / "out", "--keep-columns=meta")
    keys = {"train_filters": [["meta.score", ">=", 0.7]]}
    assert documents(prepared, **keys) == documents(config, **keys) != documents(config)
