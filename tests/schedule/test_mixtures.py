"""Mixtures, endings and evaluation on real files."""

import collections
import json

import grain
import numpy as np
import pytest

import input_pipeline as ip
from tests.support.data import id_documents, text_documents, write, write_shards
from tests.support.loading import (
    check_resume_at_every_step,
    digests,
    documents_of,
    iterator,
    iterators,
    load,
    take,
)
from tests.support.threads import numpy_iterator

A, B, C = id_documents(150), id_documents(150, first=1000), id_documents(60, first=2000)


@pytest.fixture
def paths(tmp_path):
    kinds = {"a": ("jsonl", A), "b": ("parquet", B), "c": ("array_record", C)}
    return {
        name: write_shards(tmp_path / name, ending, documents, 2)
        for name, (ending, documents) in kinds.items()
    }


def mixture(paths, key="weight", **amounts):
    return {name: {"path": paths[name], key: amount} for name, amount in amounts.items()}


@pytest.mark.parametrize(
    ("unit", "token_share", "document_share"), [("rows", 0.5, 10 / 11), ("documents", 1 / 11, 0.5)]
)
def test_weights_count_rows_or_documents(tmp_path, unit, token_share, document_share):
    paths = {
        "short": write(tmp_path / "a.jsonl", [[5] * 400] * 500),
        "long": write(tmp_path / "b.jsonl", [[6] * 4000] * 99),
    }
    keys = {
        "mixture_unit": unit,
        "max_target_length": 4000,
        "stop_criterion": "cycle_forever",
        "global_batch_size": 20,
    }
    train = iterator(mixture=mixture(paths, short=1, long=1), **keys)
    tokens = np.array([batch["inputs"] for batch in take(train, 11)])
    assert (tokens == 5).mean() == pytest.approx(token_share)
    assert train.stats()["sources/short/token_share"] == pytest.approx(token_share)
    assert train.stats()["sources/short/document_share"] == pytest.approx(document_share)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.large
def test_weights_by_documents_hold_within_a_point_over_2000_rows_of_varied_documents(
    tmp_path, seed
):
    rng = np.random.default_rng(seed)
    # A document is counted by its first id, since a long one is split into several segments.
    for name, first_id, mean, count in (("a", 5, 4.0, 12000), ("b", 6, 5.5, 8000)):
        lengths = rng.lognormal(mean, 1.1, count)
        write(tmp_path / f"{name}.jsonl", [[first_id] + [7] * int(n) for n in lengths])
    files = f"{tmp_path}/a.jsonl,0.6;{tmp_path}/b.jsonl,0.4"
    batches = take(
        numpy_iterator(files, max_target_length=1024, global_batch_size=40, data_shuffle_seed=seed),
        50,
    )
    firsts = collections.Counter(document[0] for document in documents_of(batches))
    assert firsts[5] / (firsts[5] + firsts[6]) == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize(
    ("criterion", "expected"),
    [
        ("first_dataset_exhausted", (10, 10)),
        ("all_datasets_exhausted", (10, 300)),
        ("cycle_until_all_datasets_exhausted", (300, 300)),
    ],
)
def test_sources_of_10_and_300_documents_are_exact(tmp_path, small_windows, criterion, expected):
    small, large = id_documents(10), id_documents(300, first=10)
    paths = {"a": write(tmp_path / "a.jsonl", small), "b": write(tmp_path / "b.jsonl", large)}
    keys = {
        "mixture": mixture(paths, a=1, b=1),
        "packing": False,
        "stop_criterion": criterion,
        "global_batch_size": 16,
    }
    seen = collections.Counter(documents_of(check_resume_at_every_step(lambda: iterator(**keys))))
    assert {seen[document] for document in small} == {expected[0] // 10}
    assert (
        sorted(seen[document] for document in large)
        == [0] * (300 - expected[1]) + [1] * expected[1]
    )


def test_a_source_that_starts_again_is_shuffled_anew(tmp_path):
    train = iterator(
        write(tmp_path / "a.jsonl", A[:8]), packing=False, stop_criterion="cycle_forever"
    )
    epochs = [documents_of([batch]) for batch in take(train, 10)]
    assert all(sorted(epoch) == A[:8] for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 10


@pytest.mark.parametrize("ending", ["array_record", "parquet", "bin", "jsonl"])
def test_fractional_repetitions_of_unpacked_documents_are_exact(tmp_path, ending):
    paths = {
        "a": write_shards(tmp_path / "a", ending, A[:55], 3),
        "b": write_shards(tmp_path / "b", ending, B[:55], 2),
    }
    seen = collections.Counter(
        documents_of(load(mixture=mixture(paths, "repetitions", a=0.7, b=1.5), packing=False))
    )
    assert sorted(seen[document] for document in A[:55]) == [0] * 17 + [1] * 38
    assert sorted(seen[document] for document in B[:55]) == [1] * 28 + [2] * 27


@pytest.fixture(scope="module")
def long_documents():
    return id_documents(24000, shortest=50, longest=150)


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"])
@pytest.mark.large
def test_fractional_repetitions_of_packed_documents_are_within_two_percent(
    tmp_path, long_documents, ending
):
    paths = {"a": write_shards(tmp_path, ending, long_documents, 2, row_group=500)}
    for repetitions in (0.3, 1.5):
        blend = mixture(paths, "repetitions", a=repetitions)
        train = numpy_iterator(mixture=blend, max_target_length=512, global_batch_size=64)
        collections.deque(train, 0)
        assert train.stats()["tokens"] == pytest.approx(
            repetitions * sum(map(len, long_documents)), rel=0.02
        )


def test_a_changed_mixture_repeats_and_skips_nothing(paths, small_windows, caplog):
    batches, state = [], None
    for weights in (
        {"a": 1, "b": 1},
        {"a": 2, "b": 1},
        {"c": 1, "a": 1},
        {"b": 1, "c": 0, "a": 1},
        {"c": 1, "b": 1, "a": 1},
    ):
        train = iterator(
            mixture=mixture(paths, **weights),
            stop_criterion="all_datasets_exhausted",
            add_source_column=True,
        )
        if state:
            train.set_state(state)
        part = take(train, None if len(batches) == 8 else 2)
        shares = collections.Counter(train.source_names[source] for source in part[0]["source"])
        assert all(
            abs(shares[name] - 8 * weights[name] / sum(weights.values())) < 1 for name in weights
        )  # no flood
        batches, state = batches + part, train.get_state()
    assert sorted(documents_of(batches)) == A + B + C
    for change in (
        "'a' goes from weight 1 to weight 2",
        "'c' is new",
        "'b' is removed and keeps its place",
    ):
        assert change in caplog.text


def test_reordering_or_renaming_sources_keeps_the_batches(paths, small_windows):
    train = iterator(f"{paths['a']},1;{paths['b']},2")
    take(train, 2)
    state, expected = train.get_state(), digests(take(train))
    renamed = {"x": {"path": paths["b"], "weight": 2}, "y": {"path": paths["a"], "weight": 1}}
    for other in (
        iterator(f"{paths['b']},2;{paths['a']},1"),
        iterator(mixture=renamed, mixture_unit="documents"),
    ):
        other.set_state(state)
        assert digests(take(other)) == expected


def test_a_new_source_with_the_names_and_sizes_of_a_removed_one_starts_anew(paths, tmp_path):
    paths |= {
        name: write(tmp_path / name / "part.npy", [[id] * 64])
        for name, id in (("old", 5), ("new", 6))
    }
    keys = {"stop_criterion": "all_datasets_exhausted"}
    before, after = (
        iterator(mixture=mixture(paths, c=1, **{name: 1}), **keys) for name in ("old", "new")
    )
    take(before)
    after.set_state(before.get_state())
    assert documents_of(take(after)) == [(6,) * 32] * 2


def test_an_end_that_leaves_rows_of_weight_zero_says_so(paths, caplog):
    for criterion in ("all_datasets_exhausted", "cycle_until_all_datasets_exhausted"):
        load(mixture=mixture(paths, c=1, a=lambda step: int(step > 99)), stop_criterion=criterion)
    assert (
        caplog.text.count("100% of 'a' left, since the sources with rows left have weight 0") == 2
    )


def test_an_end_by_a_small_source_names_it_and_what_is_left(tmp_path, small_windows, caplog):
    small = write(tmp_path / "small.jsonl", [[5] * 32] * 50)
    large = write(tmp_path / "large.jsonl", [[6] * 32] * 1000)
    train = iterator(mixture={"small": small, "large": large})
    take(train)
    reason = (
        "about 95% of 'large' left, since 'small' has run out "
        "and stop_criterion=first_dataset_exhausted"
    )
    assert caplog.text.count(reason) == 1
    with pytest.raises(StopIteration, match=reason):
        next(train)
    caplog.clear()
    load(small)
    assert "The data ends" not in caplog.text


def test_a_single_source_can_become_part_of_a_mixture(paths, small_windows):
    train, mixed = (
        iterator(paths["a"]),
        iterator(mixture=mixture(paths, c=1, a=1), stop_criterion="all_datasets_exhausted"),
    )
    batches = take(train, 3)
    mixed.set_state(train.get_state())
    assert sorted(documents_of(batches + take(mixed))) == A + C


def test_each_source_has_its_own_format_columns_and_tokenizing(tmp_path, sentencepiece_model):
    text = write(tmp_path / "a.parquet", [{"body": text} for text in text_documents(5, longest=2)])
    ids = write(tmp_path / "b.jsonl", A[:5])
    (tmp_path / "b.jsonl").rename(ids := tmp_path / "b.data")
    entries = {
        "t": {"path": text, "columns": "body"},
        "i": {"path": ids, "format": "jsonl", "tokenize": False},
    }
    found = documents_of(
        load(
            mixture=entries,
            tokenizer_path=sentencepiece_model,
            vocab_size=2000,
            stop_criterion="all_datasets_exhausted",
        )
    )
    assert sorted(document[0] for document in found) == [1] * 5 + [1000, 1001, 1002, 1003, 1004]


def test_a_wrong_column_names_the_key_of_its_source(paths):
    with pytest.raises(
        ip.ConfigError, match=r"mixture\.a\.columns or train_data_columns=\['body'\]"
    ):
        load(mixture=mixture(paths, a=1), train_data_columns="body")


def test_weights_count_optimizer_steps_also_when_micro_batches_are_fetched(paths):
    keys = {
        "gradient_accumulation_steps": 2,
        "add_source_column": True,
        "mixture": mixture(paths, a={0: 1, 2: 0}, b={0: 0, 2: 1}),
    }
    assert [set(batch["source"]) for batch in take(iterator(**keys), 3)] == [{0}, {0}, {1}]
    micro = take(iterator(use_tunix_gradient_accumulation=True, **keys), 5)
    assert [batch["source"].tolist() for batch in micro] == [[0] * 4] * 4 + [[1] * 4]


@pytest.mark.parametrize(
    "criterion",
    [
        "first_dataset_exhausted",
        "all_datasets_exhausted",
        "cycle_until_all_datasets_exhausted",
        "cycle_forever",
    ],
)
def test_an_empty_source_is_an_error_at_the_start(paths, tmp_path, criterion):
    (tmp_path / "blank.jsonl").write_text("\n\n")
    for empty in (
        *(
            write(tmp_path / f"e.{ending}", [])
            for ending in ("array_record", "jsonl", "jsonl.gz", "parquet")
        ),
        tmp_path / "blank.jsonl",
    ):
        with pytest.raises(ip.DataError, match="'hollow' has no records"):
            iterator(
                mixture=mixture(paths | {"hollow": empty}, a=1, hollow=1), stop_criterion=criterion
            )


def test_the_last_batch_is_filled_dropped_or_followed_by_empty_ones(paths):
    def rows(count=None, **keys):
        train = iterator(paths["c"], packing=False, global_batch_size=16, **keys)
        return [
            int(batch["inputs_segmentation"].max(axis=1).sum()) for batch in take(train, count)
        ], train.stats()

    assert rows()[0] == [16, 16, 16, 12]
    sizes, stats = rows(drop_remainder=True)
    assert (sizes, stats["rows_dropped"], stats["rows"]) == ([16, 16, 16], 12, 48)
    assert rows(6, generate_padding_batch_train=True)[0] == [16, 16, 16, 12, 0, 0]
    assert rows(5, generate_padding_batch_train=True, drop_remainder=True)[0] == [16, 16, 16, 0, 0]


def test_reset_starts_the_next_pass_and_the_end_stays_the_end(paths, small_windows):
    train = iterator(paths["a"])
    train.reset()
    first = documents_of(take(train))
    assert take(train) == []
    train.reset()
    resumed = iterator(paths["a"])
    resumed.set_state(train.get_state())
    second = documents_of(take(train))
    assert sorted(first) == sorted(second) == A and first != second
    assert documents_of(take(resumed)) == second


def test_evaluation_sees_each_set_whole_and_the_same_each_time(paths, small_windows):
    keys = {
        "eval_interval": 1,
        "eval_sets": {"b": paths["b"], "c": paths["c"]},
        "drop_remainder": True,
        "num_epoch": 3,
    }
    _, evaluation = iterators(paths["a"], add_source_column=True, **keys)
    first = take(evaluation)
    assert sorted(documents_of(first)) == B + C
    sources = np.concatenate([batch["source"] for batch in first])
    leading = np.concatenate([batch["inputs"][:, 0] for batch in first])
    assert (sources == leading // 1000 - 2 + (leading == 0)).all()
    assert digests(take(evaluation, 2)) == digests(first[:2])  # A new loop rewinds it.
    evaluation.reset()
    assert digests(take(evaluation)) == digests(first)
    _, limited = iterators(paths["a"], eval_steps=3, **keys)
    assert digests(take(limited, 3)) == digests(take(limited))
    assert iterators(paths["a"])[1] is None


def test_stats_are_flat_exact_and_survive_a_resume(paths, small_windows):
    keys = {
        "mixture": mixture(paths, a=1, c=3),
        "max_target_length": 16,
        "long_records": "truncate",
    }
    train, resumed = iterator(**keys), iterator(**keys)
    batches = take(train, 2)
    resumed.set_state(train.get_state())
    found = documents_of(batches + take(resumed, 1))
    stats, lengths = resumed.stats(), {document[0]: len(document) for document in A + C}
    assert all(isinstance(value, int | float) for value in json.loads(json.dumps(stats)).values())
    own = [document for document in found if document[0] >= 3000]
    assert [stats[f"sources/c/{name}"] for name in ("rows", "documents", "tokens")] == [
        18,
        len(own),
        sum(map(len, own)),
    ]
    assert (
        stats["tokens_truncated"]
        == sum(lengths[document[0]] - len(document) for document in found)
        > 0
    )
    assert stats["padding_fraction"] == pytest.approx(1 - sum(map(len, found)) / (24 * 16))
    assert 0.2 < stats["sources/c/epochs"] < 0.7


@pytest.mark.parametrize("ending", ["array_record", "jsonl"])
@pytest.mark.large
@pytest.mark.slow
def test_sorted_topics_mix_nearly_as_well_as_with_a_global_shuffle(tmp_path, ending):
    rng = np.random.default_rng(0)
    documents = [
        [topic, *rng.integers(20, 16000, int(n) + 5).tolist()]
        for topic in range(20)
        for n in rng.lognormal(5.6, 0.9, 900)
    ]
    write_shards(tmp_path / "indexed", "array_record", documents, 4)
    write_shards(tmp_path / "blocks", ending, documents, 4)

    def distance(folder, shuffle):
        batches = take(
            numpy_iterator(
                tmp_path / folder,
                max_target_length=2048,
                global_batch_size=32,
                data_shuffle=shuffle,
            )
        )[:-1]
        topics = [
            np.bincount([d[0] for d in documents_of([batch])], minlength=20) for batch in batches
        ]
        return np.mean([np.abs(count / count.sum() - 1 / 20).sum() / 2 for count in topics])

    assert distance("blocks", "block") < 1.5 * distance("indexed", "global")


@pytest.mark.parametrize("ending", ["bin", "npy"])
def test_maxtexts_weights_over_token_files_count_rows(tmp_path, ending):
    short = write(tmp_path / f"a.{ending}", [[5] * 19 + [0]] * 2000)
    long = write(tmp_path / f"b.{ending}", [[6] * 1999 + [0]] * 20)
    batches = take(
        iterator(f"{short},0.5;{long},0.5", max_target_length=256, add_source_column=True), 10
    )
    assert {batch["source"].sum() for batch in batches} == {4}


def test_a_source_that_is_renamed_at_weight_0_repeats_nothing(paths, small_windows):
    for data in (paths["a"], grain.MapDataset.source(A)):
        batches, state = [], None
        for name, weight, steps in (
            ("old", 1, 3),
            ("new", 0, 1),
            ("new", 1, 1),
            ("newer", 1, None),
        ):
            entries = {name: {"path": data, "weight": weight}} | mixture(paths, b=1)
            train = iterator(mixture=entries, stop_criterion="all_datasets_exhausted")
            if state:
                train.set_state(state)
            batches += take(train, steps)
            state = train.get_state()
        assert sorted(documents_of(batches)) == A + B


def test_evaluation_does_not_depend_on_how_training_names_its_data(paths, tmp_path):
    keys = {
        "eval_interval": 1,
        "eval_sets": {"b": paths["b"], "short": write(tmp_path / "s.jsonl", [[1, 2]] * 900)},
    }
    found = [
        digests(take(iterators(**keys, **named)[1]))
        for named in ({"files": paths["a"]}, {"mixture": {"a": paths["a"]}})
    ]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "criterion", ["all_datasets_exhausted", "cycle_until_all_datasets_exhausted"]
)
def test_only_the_last_batch_is_short(paths, criterion):
    weights = mixture(
        paths, c=1, a=lambda step: int(step > 7)
    )  # c's 60 rows end in the middle of batch 7.
    batches = load(mixture=weights, stop_criterion=criterion, packing=False)
    assert {len(documents_of([batch])) for batch in batches[:-1]} == {8}
    assert sorted(set(documents_of(batches))) == A + C


def by_language(tmp_path, **languages):
    """Sources over one file, whose records alternate between two languages."""
    records = [{"text": ids, "lang": ["en", "de"][n % 2]} for n, ids in enumerate(A)]
    path = tmp_path / "both.jsonl"
    if not path.exists():
        write(path, records)
    return {
        name: {"path": str(path), "filters": [["lang", "==", lang]], "weight": 1 + (lang == "en")}
        for name, lang in languages.items()
    }


def test_sources_over_the_same_files_are_told_apart_by_their_filters(tmp_path, small_windows):
    keys = {"stop_criterion": "all_datasets_exhausted"}
    before = iterator(mixture=by_language(tmp_path, en="en", de="de"), **keys)
    batches = take(before, 3)
    after = iterator(mixture=by_language(tmp_path, german="de", english="en"), **keys)
    after.set_state(before.get_state())
    assert sorted(documents_of(batches + take(after))) == A


def test_a_new_name_with_other_filters_does_not_take_a_removed_sources_place(tmp_path):
    before = iterator(mixture=by_language(tmp_path, en="en"))
    take(before, 1)
    with pytest.raises(ip.StateError, match="keep 'en' in the mixture with weight 0"):
        iterator(mixture=by_language(tmp_path, de="de")).set_state(before.get_state())


def test_a_late_change_in_a_long_schedule_overrules_set_weights(paths, caplog):
    schedule = {1000 * step: 0.125 for step in range(12)}
    before = iterator(mixture=mixture(paths, a=schedule, b=1))
    before.set_weights({"a": 5})
    take(before, 1)
    iterator(mixture=mixture(paths, a=schedule | {11000: 9}, b=1)).set_state(before.get_state())
    assert "the config's weights take the place of those from set_weights" in caplog.text
