"""Passes over evaluation, its sets and keys, and the guard against training on it."""

from pathlib import Path

import grain
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.config import resolve
from input_pipeline._src.stream import SingleHost, open_all_sources
from input_pipeline._src.stream.overlap import check_overlap
from tests.presets.test_fixed_rows import write_olmo
from tests.support.data import write
from tests.support.loading import config_for, digests, documents_of, iterators, take
from tests.support.threads import run_threads

BASE = Path(__file__).parents[2] / "configs" / "base.yml"


def documents(count, first=1, length=2):
    return [[number] * length for number in range(first, first + count)]


def ten_batches(tmp_path, **keys):
    trained = write(tmp_path / "a.jsonl", documents(80))
    evaluated = write(tmp_path / "e.jsonl", documents(80, first=100))
    return iterators(trained, grain_eval_files=evaluated, eval_interval=1, packing=False, **keys)[1]


@pytest.mark.parametrize("kind", ["files", "synthetic"])
def test_every_loop_over_evaluation_starts_from_the_first_batch(tmp_path, kind):
    keys = {"dataset_type": "synthetic", "eval_interval": 1, "eval_steps": 2}
    evaluation = ten_batches(tmp_path, eval_steps=2) if kind == "files" else iterators(**keys)[1]
    first = digests(take([next(iter(evaluation))]))
    loops = [digests(take(evaluation)) for _ in range(3)]
    assert [len(loop) for loop in loops] == [2, 2, 2]
    assert loops[0] == loops[1] == loops[2] and loops[0][:1] == first


def test_slices_of_one_pass_follow_on_and_slices_of_the_iterator_do_not(tmp_path):
    evaluation = ten_batches(tmp_path)
    whole = digests(take(evaluation))
    batches = iter(evaluation)
    assert [digests(take(batches, 4)) for _ in range(4)] == [whole[:4], whole[4:8], whole[8:], []]
    assert [digests(take(evaluation, 4)) for _ in range(3)] == [whole[:4]] * 3


def test_passes_that_are_read_in_turn_each_keep_their_place(tmp_path):
    evaluation = ten_batches(tmp_path)
    whole = digests(take(evaluation))
    passes = [iter(evaluation) for _ in range(3)]
    found = [[], [], []]
    for index in np.random.default_rng(0).integers(0, 3, 60):
        found[index] += digests(take(passes[index], 1))
    assert found == [whole] * 3


def test_next_on_the_iterator_follows_iter_reset_and_set_state(tmp_path):
    evaluation = ten_batches(tmp_path)
    whole = digests(take(evaluation))

    def following():
        return digests(take([next(evaluation)]))[0]

    iter(evaluation)  # as Tunix does, before it calls next on the iterator itself
    assert [following(), following()] == whole[:2]
    state = evaluation.get_state()
    evaluation.reset()
    assert following() == whole[0]
    evaluation.set_state(state)
    assert following() == whole[2]
    evaluation.set_state(state)
    assert digests(take(evaluation)) == whole
    batches = iter(evaluation)
    batches.set_state(state)
    assert digests(take(batches)) == whole[2:]


def test_a_pass_over_evaluation_that_is_at_its_start_keeps_what_was_read_ahead(tmp_path):
    evaluation = ten_batches(tmp_path)
    for _ in range(2):
        evaluation.start_prefetch()
        reader = evaluation._stream.loop.reader
        assert len(take(evaluation, 1)) == 1 and evaluation._stream.loop.reader is reader
        evaluation.reset()


@pytest.mark.parametrize("unit", [None, "documents"])
def test_held_out_sets_of_short_and_long_documents_share_the_first_batch(tmp_path, unit):
    short = write(tmp_path / "a.jsonl", documents(9000, length=2))
    long = write(tmp_path / "b.jsonl", documents(200, length=256))
    keys = {
        "holdout": 0.2,
        "eval_interval": 1,
        "eval_steps": 4,
        "max_target_length": 256,
        "add_source_column": True,
    }
    _, evaluation = iterators(mixture={"short": short, "long": long}, mixture_unit=unit, **keys)
    assert np.bincount(next(evaluation)["source"]).tolist() == [4, 4]


def test_eval_steps_must_have_a_row_for_every_set(tmp_path):
    mixture = {f"s{i}": write(tmp_path / f"{i}.jsonl", documents(60, length=32)) for i in range(9)}
    keys = {
        "mixture": mixture,
        "holdout": 0.2,
        "eval_interval": 1,
        "global_batch_size": 4,
        "add_source_column": True,
    }
    with pytest.raises(ip.ConfigError, match="Set eval_steps to at least 3"):
        iterators(eval_steps=2, **keys)
    batches = take(iterators(eval_steps=3, **keys)[1])
    assert set(np.concatenate([batch["source"] for batch in batches])) == set(range(9))


@pytest.mark.parametrize(
    "ending", ["jsonl", "jsonl.gz", "parquet", "array_record", "tfrecord", "bin", "dataset"]
)
def test_a_source_too_small_for_its_holdout_lets_the_others_evaluate(tmp_path, ending):
    few = documents(2, first=5000)
    small = (
        grain.MapDataset.source(few)
        if ending == "dataset"
        else write(tmp_path / f"small.{ending}", few)
    )
    large = write(tmp_path / "large.jsonl", documents(3000))
    keys = {
        "holdout": 0.01,
        "eval_interval": 1,
        "packing": False,
        "stop_criterion": "all_datasets_exhausted",
    }
    train, evaluation = iterators(
        mixture={"large": large, "small": small}, global_batch_size=512, **keys
    )
    trained, held = (
        [document[0] for document in documents_of(take(each))] for each in (train, evaluation)
    )
    assert sorted(trained + held) == [*range(1, 3001), 5000, 5001]
    assert len(held) == pytest.approx(30, rel=0.3)


@pytest.mark.parametrize("first", [(), (BASE,)])
def test_evaluation_follows_the_columns_of_training_unless_it_has_its_own(tmp_path, first):
    keys = {"train_data_columns": ["content"], "tokenize_train_data": False, "eval_interval": 1}
    keys |= {"global_batch_size": 8, "max_target_length": 8}
    keys["grain_train_files"] = write(tmp_path / "a.jsonl", [{"content": [1, 2]}])
    keys["grain_eval_files"] = write(tmp_path / "e.jsonl", [{"content": [3, 4], "text": [5, 6]}])
    for own, expected in (({}, (3, 4)), ({"eval_data_columns": ["text"]}, (5, 6))):
        _, evaluation = ip.create_data_iterator(ip.load_config(*first, **keys, **own))
        assert documents_of(take(evaluation)) == [expected]


def test_a_held_out_part_is_read_by_evaluations_own_columns_if_it_has_them(tmp_path):
    files = write(tmp_path / "a.jsonl", [{"content": [3, 4], "text": [5, 6]}] * 99)
    keys = {"train_data_columns": ["content"], "holdout": 0.2, "eval_interval": 1}
    for own, expected in (({}, (3, 4)), ({"eval_data_columns": ["text"]}, (5, 6))):
        assert set(documents_of(take(iterators(files, **keys, **own)[1]))) == {expected}


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(("train-0", "train-1", "eval-0")):
        write(tmp_path / "data" / f"{name}.jsonl", documents(40, first=100 * number + 100))
    (tmp_path / "link").symlink_to(tmp_path / "data")
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("trained", "evaluated"),
    [("*", "eval-*"), ("train-*", "*"), ("*", "../link/eval-0.jsonl"), ("*-0*", "train-*")],
)
def test_training_on_some_of_evaluations_files_is_refused_unless_it_is_allowed(
    folder, trained, evaluated, caplog
):
    keys = {"grain_eval_files": f"{folder}/{evaluated}", "eval_interval": 1}
    with pytest.raises(
        ip.ConfigError,
        match=r"grain_train_files would train .* grain_eval_files.*allow_eval_overlap",
    ):
        iterators(f"{folder}/{trained}", **keys)
    assert take(iterators(f"{folder}/{trained}", allow_eval_overlap=True, **keys)[1])
    assert "same data" not in caplog.text


def test_evaluation_on_exactly_the_data_of_a_source_is_only_warned_of(folder, caplog):
    mixture = {name: f"{folder}/{name}-*" for name in ("train", "eval")}
    iterators(
        mixture=mixture,
        eval_sets={"seen": f"{folder}/train-*", "all": f"{folder}/*"},
        eval_interval=1,
    )
    assert caplog.text.count("the same data as training has") == 2


def test_a_set_may_pick_files_of_training_only_if_its_name_says_so(tmp_path, caplog):
    for name in ("train-0", "train-1", "valid"):
        write(tmp_path / f"{name}.jsonl", [[1, 2]])
    for name in ("seen", "web_train"):
        iterators(f"{tmp_path}/*", eval_interval=1, eval_sets={name: f"{tmp_path}/train-0*"})
        assert f"eval_sets.{name}.path gives evaluation the same data" in caplog.text
    for name in ("unseen", "val", "pretrain", "train_holdout", "not_seen"):
        with pytest.raises(ip.ConfigError, match="allow_eval_overlap"):
            iterators(f"{tmp_path}/*", eval_interval=1, eval_sets={name: f"{tmp_path}/train-1*"})


def test_data_sets_overlap_only_if_they_are_one_object(caplog):
    one, other = (grain.MapDataset.source(documents(9)) for _ in range(2))
    iterators(mixture={"a": one}, eval_sets={"a": other}, eval_interval=1)
    assert "same data" not in caplog.text
    with pytest.raises(ip.ConfigError, match="allow_eval_overlap"):
        iterators(mixture={"a": {"path": one, "holdout": 0.2}, "b": one})


@pytest.mark.parametrize("holdout", [0, 0.1])
@pytest.mark.parametrize("eval_interval", [1, -1])
def test_a_second_source_may_not_read_what_the_first_holds_out(folder, holdout, eval_interval):
    mixture = {
        "a": {"path": f"{folder}/train-*", "holdout": 0.2},
        "b": {"path": f"{folder}/*", "holdout": holdout},
    }
    with pytest.raises(
        ip.ConfigError, match=r"'b' would train on what holdout=0\.2 of 'a'.*allow_eval_overlap"
    ):
        iterators(mixture=mixture, eval_interval=eval_interval)


def test_two_sources_with_the_same_holdout_may_share_files(folder):
    keys = {"holdout": 0.2, "eval_interval": 1, "stop_criterion": "all_datasets_exhausted"}
    train, evaluation = iterators(mixture={"a": f"{folder}/train-*", "b": f"{folder}/*"}, **keys)
    held = set(documents_of(take(evaluation)))
    assert held and not held & set(documents_of(take(train)))


def test_every_host_refuses_an_overlap_whether_or_not_it_reads(folder):
    def refusal(host):
        host.readers = [0]
        config = config_for(f"{folder}/*", grain_eval_files=f"{folder}/eval-*", eval_interval=1)
        sides = open_all_sources(
            [resolve(config, train, host.count) for train in (True, False)], host
        )
        with pytest.raises(ip.ConfigError, match="allow_eval_overlap") as error:
            check_overlap(sides, host)
        return str(error.value)

    assert len(set(run_threads(refusal, 2))) == 1


@pytest.mark.parametrize(
    "apart", [{"holdout": 0.25}, {"train_split": "train[:75%]", "eval_split": "train[75%:]"}]
)
def test_olmo_evaluates_on_held_out_rows_or_is_refused(tmp_path, apart):
    keys = write_olmo(tmp_path, np.arange(48 * 16).reshape(48, 16), 16) | {"eval_interval": 1}
    with pytest.raises(ip.ConfigError, match=r"holdout.*allow_eval_overlap"):
        iterators(eval_steps=2, **keys)
    train, evaluation = iterators(**apart, **keys)

    def rows(batches):
        return {int(row[1]) for batch in batches for row in batch["inputs"] if row[1] > 0}

    trained = rows(take(train, 12))
    held = rows(take(evaluation))
    assert held and not held & trained and len(held | trained) == 48


def test_two_sources_may_not_share_files_if_only_one_is_unpacked(tmp_path):
    for number in range(10):
        write(tmp_path / f"{number}.jsonl.gz", documents(40))
    mixture = {"all": f"{tmp_path}/*.gz", "some": f"{tmp_path}/[01].jsonl.gz"}
    with pytest.raises(ip.ConfigError, match="give both data_shuffle=stream"):
        iterators(mixture=mixture, holdout=0.2)
    iterators(mixture=mixture, holdout=0.2, data_shuffle="stream")


@pytest.mark.parametrize("keys", [{"holdout": 0.3}, {"eval_split": "train[50%:]"}])
def test_evaluation_cuts_a_slice_of_many_files_where_training_does(tmp_path, keys):
    """The later files have more records, so half of the bytes are not half of the records."""
    for file in range(130):
        write(tmp_path / f"a{file:03}.array_record", documents(3, first=1 + 3 * file))
        write(tmp_path / f"b{file:03}.array_record", documents(17, first=391 + 17 * file))
    keys = keys | {"train_split": "train[:50%]", "data_shuffle": "global", "eval_interval": 1}
    sides = iterators(f"{tmp_path}/*", max_target_length=256, global_batch_size=64, **keys)
    numbers = sorted(document[0] for side in sides for document in documents_of(take(side)))
    assert numbers == list(range(1, 1301 if "holdout" in keys else 2601))


def test_a_held_out_part_is_cut_as_in_training_however_many_sources_that_has(tmp_path, monkeypatch):
    """Training has too many files to read their footers. Evaluation alone would unpack its own."""
    monkeypatch.setattr("input_pipeline._src.sources.access._MOST_FOOTERS", 16)
    records = [(number,) * 3 for number in range(1, 701)]
    write(tmp_path / "a" / "large.parquet", records[:400], row_group=400)
    for file in range(15):
        write(tmp_path / "a" / f"{file}.parquet", records[400 + 20 * file :][:20])
    other = write(tmp_path / "b.jsonl", [(999,) * 3])
    mixture = {"a": {"path": f"{tmp_path}/a/*", "holdout": 0.2}, "b": other}
    keys = {"mixture": mixture, "eval_interval": 1, "stop_criterion": "all_datasets_exhausted"}
    found = [document for side in iterators(**keys) for document in documents_of(take(side))]
    assert sorted(found) == [*records, (999,) * 3]
    config = config_for(**keys)
    sides = open_all_sources([resolve(config, train, 1) for train in (True, False)], SingleHost())
    assert [side.sources[0].listing.access for side in sides] == ["whole_files"] * 2
