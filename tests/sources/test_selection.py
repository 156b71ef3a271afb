"""Held-out parts, slices, filters and exclusions, in every format."""

import operator
import random
from pathlib import Path

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import input_pipeline as ip
from tests import frozen
from tests.stream.test_changes import WITH_COLUMNS, numbered, tokens_of, write_records
from tests.support.data import text_documents, write, write_shards
from tests.support.loading import documents_of, iterator, iterators, take
from tests.support.threads import numpy_iterator
from tests.tasks.test_fine_tuning import chat

TABLES = f"{Path(frozen.__file__).parent}/v1/**/*.parquet"
RECORDS = numbered(1000, longest=30)
TOKENS = sorted(id for record in RECORDS for id in record["text"])


def both(files, **keys):
    train, evaluation = iterators(files, eval_interval=1, global_batch_size=64, **keys)
    with train, evaluation:
        return take(train), take(evaluation)


def numbers_of(files, **keys):
    with numpy_iterator(files, global_batch_size=64, **keys) as train:
        return sorted(document[0] // 64 for document in documents_of(take(train))), train.stats()


@pytest.mark.parametrize("ending", [*WITH_COLUMNS, "array.json", "bin", "npy"])
def test_a_held_out_share_comes_from_all_over_the_source_and_never_moves(tmp_path, ending, caplog):
    files = write_records(tmp_path, ending, RECORDS, 4)
    trained, held = map(tokens_of, both(files, holdout=0.1))
    assert sorted(trained + held) == TOKENS and len(held) == pytest.approx(
        len(TOKENS) / 10, rel=0.2
    )
    assert {id // 64 // 250 for id in held} == {0, 1, 2, 3} and "same data" not in caplog.text
    write_records(tmp_path / "later", ending, numbered(20, first=1000), 1)
    others = {"data_shuffle": "global"} if ending in ("array_record", "bin", "npy") else {}
    again = map(
        tokens_of, both(files, holdout=0.1, data_shuffle_seed=5, max_target_length=48, **others)
    )
    assert [sorted(id for id in ids if id < 64_000) for ids in again] == [
        sorted(trained),
        sorted(held),
    ]


@pytest.mark.parametrize("ending", ["txt", "csv", "csv.gz", "dataset"])
def test_text_is_held_out_too(tmp_path, sentencepiece_model, ending):
    texts = text_documents(1000, longest=4)
    files = (
        grain.MapDataset.source(texts)
        if ending == "dataset"
        else write_shards(tmp_path, ending, texts, 40)
    )
    trained, held = map(documents_of, both(files, holdout=0.1, tokenizer_path=sentencepiece_model))
    assert len(set(trained + held)) == len(trained + held) == 1000 and 80 <= len(held) <= 120


@pytest.mark.parametrize("ending", [*WITH_COLUMNS, "bin", "npy"])
def test_slices_of_plain_files_are_complements_in_the_files_order(tmp_path, ending, caplog):
    files = write_records(tmp_path, ending, RECORDS, 3)
    head, tail = map(tokens_of, both(files, train_split="train[:90%]", eval_split="train[90%:]"))
    assert sorted(head) + sorted(tail) == TOKENS
    if ending in ("array_record", "parquet", "bin"):
        assert min(tail) // 64 == 900
    else:  # A tenth of the bytes, all in the last file.
        sizes = [path.stat().st_size for path in sorted(tmp_path.iterdir())]
        in_last = sum(len(record["text"]) for record in RECORDS[666:])
        assert len(tail) == pytest.approx(in_last * sum(sizes) / 10 / sizes[-1], rel=0.15)
    assert "same data" not in caplog.text
    with pytest.raises(ip.ConfigError, match=r"records of \S+part-002\S+ Name.*allow_eval_overlap"):
        iterators(files, eval_interval=1, train_split="train[:90%]", eval_split="train[80%:]")


@pytest.mark.large
@pytest.mark.parametrize("ending", ["jsonl", "parquet", "jsonl.zst"])
def test_reading_the_held_out_part_costs_in_proportion_to_it(tmp_path, ending):
    write(
        tmp_path / f"a.{ending}",
        np.random.default_rng(0).integers(1, 2**31, (6000, 500)).tolist(),
        50,
    )
    keys = {"max_target_length": 500, "data_shuffle": "stream"}  # Unpacking reads all of a file.
    train, evaluation = iterators(tmp_path, holdout=0.02, eval_interval=1, **keys)
    assert len(documents_of(take(evaluation))) == pytest.approx(120, rel=0.2)
    assert train.metrics.totals()["bytes"] < 0.15 * (tmp_path / f"a.{ending}").stat().st_size


FILTERS = [
    ([["score", ">=", 6]], lambda r: r["score"] >= 6),
    (
        [["score", "<", 2.5], ["id", "!=", "doc-0"]],
        lambda r: r["score"] < 2.5 and r["id"] != "doc-0",
    ),
    (
        [[["score", "==", 3]], [["id", "in", ["doc-1", "doc-2"]]]],
        lambda r: r["score"] == 3 or r["id"][4:] in ["1", "2"],
    ),
    ([["score", "not in", [0, 1, 2]]], lambda r: r["score"] > 2),
]


@pytest.mark.parametrize("ending", WITH_COLUMNS)
def test_filters_keep_exactly_the_records_that_pass(tmp_path, ending):
    records = RECORDS[:120]
    files = write_records(tmp_path, ending, records, 2)
    for filters, passes in FILTERS:
        numbers, stats = numbers_of(files, train_filters=filters)
        assert numbers == [i for i, record in enumerate(records) if passes(record)]
        assert (stats["records_filtered"], stats["records_empty"]) == (120 - len(numbers), 0)


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_filter_reaches_into_nested_columns_and_null_never_passes(tmp_path, ending):
    records = [r | {"meta": {"score": None if i % 3 else i}} for i, r in enumerate(RECORDS[:30])]
    files = write(tmp_path / f"a.{ending}", records)
    assert numbers_of(files, train_filters=[["meta.score", "!=", 3]])[0] == [0, *range(6, 30, 3)]


def test_numbers_in_csv_are_compared_as_numbers(tmp_path, sentencepiece_model):
    files = write(tmp_path / "a.csv", [{"text": f"n{i}", "score": i or ""} for i in range(30)])
    keys = {"tokenizer_path": sentencepiece_model, "train_filters": [["score", "<", 9]]}
    assert numbers_of(files, **keys)[1]["documents"] == 8


def test_row_groups_that_cannot_pass_are_not_read(tmp_path):
    ids = np.random.default_rng(0).integers(1, 60_000, 4_000_000, np.int32)
    table = pa.table(
        {"text": pa.FixedSizeListArray.from_arrays(ids, 200), "year": np.arange(20_000) // 1000}
    )
    pq.write_table(table, tmp_path / "a.parquet", 1000, use_dictionary=False)
    with numpy_iterator(
        tmp_path, train_filters=[["year", ">", 17]], global_batch_size=500, max_target_length=200
    ) as train:
        assert (
            len(documents_of(take(train))) == 2000 and train.stats()["records_filtered"] == 18_000
        )
        assert (
            train.metrics.totals()["bytes"] < ids.nbytes / 6
        )  # Nor does each part fetch the footer again.


@pytest.mark.parametrize("ending", WITH_COLUMNS)
def test_exclusions_go_by_strings_or_whole_numbers(tmp_path, ending):
    stored = [r | {"number": [i] if "record" in ending else i} for i, r in enumerate(RECORDS[:50])]
    files = write_shards(
        tmp_path / "data", ending, [{k: r[k] for k in ("text", "id", "number")} for r in stored], 2
    )
    (tmp_path / "banned.txt").write_text("doc-3\n7\ndoc-30\n70")
    for column, banned in (("id", {3, 30}), ("number", {7})):
        numbers, stats = numbers_of(
            files, train_exclude={"column": column, "values": tmp_path / "banned.txt"}
        )
        assert set(range(50)) - set(numbers) == banned and stats["documents_excluded"] == len(
            banned
        )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"train_filters": [["scor", ">", 1]]},
            "train_filters: it has no column 'scor'. Did you mean 'score'",
        ),
        (
            {"train_filters": [["score", ">", "1"]]},
            "train_filters: it has int64 in the column 'score'",
        ),
        ({"train_filters": [["id", "in", [1]]]}, "train_filters: it has string in the column 'id'"),
        ({"train_filters": [["score", "=>", 1]]}, "train_filters has the operator '=>'"),
        ({"train_filters": ["score", ">", 1]}, "train_filters must be a list of"),
        ({"train_filters": [["score", "in", 1]]}, "takes a list"),
        ({"train_filters": [["score", "==", None]]}, "train_filters compares 'score' with None"),
        (
            {"train_exclude": {"column": "id", "values": "nowhere.txt"}},
            "train_exclude.values='nowhere.txt' does not",
        ),
        (
            {"train_exclude": {"column": "url", "values": __file__}},
            "train_exclude: it has no column 'url'",
        ),
        (
            {"train_exclude": {"column": "id", "values": TABLES}},
            "Give a text file with one value a line",
        ),
        ({"train_exclude": "banned.txt"}, "train_exclude must be"),
        ({"holdout": 1}, "holdout=1, but it must be a share"),
        ({"holdout": -0.1}, "holdout=-0.1"),
        ({"train_split": "train[:100]"}, "not one slice in percent"),
        ({"train_split": "train[:50%]", "new_files": "ignore"}, "would move the slice"),
    ],
)
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_bad_key_is_an_error_at_the_start(tmp_path, ending, keys, message):
    with pytest.raises(ip.ConfigError, match=message):
        numpy_iterator(write(tmp_path / f"a.{ending}", RECORDS[:9]), **keys)


def test_later_lines_may_leave_a_column_out_but_a_table_may_not(tmp_path, small_windows, caplog):
    records = [
        r | ({"meta": {"lang": "en"}} if i < 9 else {"meta": None} if i < 500 else {})
        for i, r in enumerate(RECORDS)
    ]
    filters = [["meta.lang", "==", "en"]]
    assert numbers_of(write(tmp_path / "a.jsonl", records), train_filters=filters)[0] == list(
        range(9)
    )
    (
        write(tmp_path / "tables" / "a.parquet", records[:9]),
        write(tmp_path / "tables" / "b.parquet", records[500:]),
    )
    with pytest.raises(ip.ConfigError, match="no column 'meta"):
        numbers_of(tmp_path / "tables", train_filters=filters)


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_ids_of_64_unsigned_bits_are_filtered_and_excluded(tmp_path, ending):
    hashes = [7, 2**63, 2**64 - 2, 2**64 - 1]
    records, path = (
        [r | {"id": id} for r, id in zip(RECORDS, hashes, strict=False)],
        tmp_path / f"a.{ending}",
    )
    table = pa.table(
        {"text": [each["text"] for each in records], "id": pa.array(hashes, pa.uint64())}
    )
    pq.write_table(table, path) if ending == "parquet" else write(path, records)
    (tmp_path / "banned.txt").write_text(str(hashes[2]))
    assert numbers_of(path, train_filters=[["id", ">", 7], ["id", "not in", [8]]])[0] == [1, 2, 3]
    assert numbers_of(path, train_exclude={"column": "id", "values": tmp_path / "banned.txt"})[
        0
    ] == [0, 1, 3]


def test_chats_and_plain_text_share_a_batch(tmp_path, hf_tokenizer):
    chats = write(tmp_path / "a.jsonl", [{"messages": chat("question", "reply")}] * 40)
    mixture = {
        "chat": {"path": chats, "task": "sft"},
        "web": write(tmp_path / "b.txt", ["plain"] * 400),
    }
    keys = {"tokenizer_path": hf_tokenizer, "max_target_length": 64, "add_source_column": True}
    train, _ = iterators(mixture=mixture, **keys)
    batch = take(train, 1)[0]
    learnt = [
        train.tokenizer.decode(batch["targets"][row][batch["targets_segmentation"][row] > 0])
        for row in np.argsort(batch["source"])
    ]
    assert all(text.startswith("reply") and "question" not in text for text in learnt[:4])
    assert all(text.startswith("plain") for text in learnt[4:])
    with pytest.raises(ip.ConfigError, match="'chat' and 'web' make different columns"):
        iterators(mixture=mixture, use_dpo=True, packing=False, **keys)


def banning(folder, name, *lines, column="id"):
    (folder / name).write_text("\n".join(lines))
    return {"column": column, "values": folder / name}


def table_of(path, rows_per_group=None, **columns):
    """A Parquet file of the first records, with these columns beside their text."""
    count = len(next(iter(columns.values())))
    pq.write_table(
        pa.table({"text": [each["text"] for each in RECORDS[:count]], **columns}),
        path,
        rows_per_group,
    )
    return path


def test_the_filters_and_exclusions_of_the_config_a_group_and_a_source_all_hold(tmp_path):
    files = write(
        tmp_path / "a.jsonl", [record | {"n": i} for i, record in enumerate(RECORDS[:40])]
    )
    source = {"path": files, "filters": [[["n", "<", 20]], [["n", ">", 35]]]}
    source["exclude"] = banning(tmp_path, "own.txt", "doc-11")
    group = {"mixture": {"a": source}, "filters": [["n", "!=", 12]]}
    group["exclude"] = banning(tmp_path, "group.txt", "doc-13")
    keys = {"train_filters": [[["n", ">=", 10]], [["n", "==", 1]]]}
    keys["train_exclude"] = banning(tmp_path, "all.txt", "doc-14")
    assert numbers_of("", mixture={"g": group}, **keys)[0] == [
        1,
        10,
        15,
        16,
        17,
        18,
        19,
        36,
        37,
        38,
        39,
    ]


def test_a_token_file_in_a_mixture_opts_out_of_the_inherited_filters_and_exclusions(tmp_path):
    text = write(tmp_path / "a.jsonl", RECORDS[:5])
    tokens = write_records(tmp_path / "tokens", "bin", RECORDS[5:9], 1)
    keys = {
        "train_filters": [["id", "!=", "doc-1"]],
        "train_exclude": banning(tmp_path, "banned.txt", "doc-2"),
    }
    keys |= {"stop_criterion": "all_datasets_exhausted", "packing": False}
    with pytest.raises(ip.ConfigError, match="is a token file"):
        numbers_of("", mixture={"a": text, "b": tokens}, **keys)
    mixture = {"a": text, "b": {"path": tokens, "filters": [], "exclude": None}}
    assert set(numbers_of("", mixture=mixture, **keys)[0]) == {0, 3, 4, 5, 6, 7, 8}


def test_eval_filters_replace_those_of_training_but_not_those_of_the_source(tmp_path):
    files = write(tmp_path / "a.jsonl", [record | {"n": i} for i, record in enumerate(RECORDS)])
    mixture = {"a": {"path": files, "filters": [["n", "<", 600]]}}
    _, held = both(
        "",
        mixture=mixture,
        holdout=0.5,
        train_filters=[["n", "<", 200]],
        eval_filters=[["n", ">", 300]],
    )
    numbers = [document[0] // 64 for document in documents_of(held)]
    assert min(numbers) > 300 and max(numbers) < 600


@pytest.mark.parametrize(
    ("ids", "lines", "kept"),
    [
        ([7.0, 1234567890123456.0, None, 8.0, 0.25], ["7", "1234567890123456", "0.250"], [2, 3]),
        ([7.0, 8.0, 1e15], ["7.0", "1e+15"], [1]),
        ([7, 8, 9, 10], ["7.0", '"8"', "009"], [3]),
        (
            ["a", "b c", 'd"e', "é", "f", '"g"'],
            ['"a"', "'b c',", '"d""e"', r'"\u00e9"', '"g"'],
            [4],
        ),
        (["2101.1", "2101.10", "7", "007"], ["2101.10", "7.0", "007"], [0, 2]),
        ([7, "7", "x", 2**70, 8.0, 9], ["7", str(2**70), "8"], [2, 5]),
    ],
)
def test_an_excluded_id_may_be_a_float_or_in_quotes_but_strings_match_by_their_letters(
    tmp_path, ids, lines, kept
):
    records = [{"text": record["text"], "id": id} for record, id in zip(RECORDS, ids, strict=False)]
    is_one_type = len({type(id) for id in ids if id is not None}) == 1
    for ending in ("jsonl", "parquet") if is_one_type else ("jsonl",):
        files = write(tmp_path / f"a.{ending}", records)
        assert numbers_of(files, train_exclude=banning(tmp_path, "banned.txt", *lines))[0] == kept


def test_ids_that_a_float_has_rounded_are_refused(tmp_path):
    files = table_of(tmp_path / "a.parquet", id=[float(2**60 + 1)])
    with pytest.raises(ip.ConfigError, match=r"train_exclude.*lost their last digits"):
        numbers_of(files, train_exclude=banning(tmp_path, "banned.txt", str(2**60 + 1)))


COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
}
COMPARISONS |= {">=": operator.ge, "in": lambda a, b: a in b, "not in": lambda a, b: a not in b}


@pytest.mark.parametrize("kind", ["groups of one", "nested", "tfrecord"])
def test_a_float32_compares_as_the_number_that_was_stored(tmp_path, kind):
    scores = [tenths / 10 for tenths in range(11)]
    column = pa.array(scores, pa.float32())
    if kind == "tfrecord":
        records = [
            {"text": record["text"], "score": [score]}
            for record, score in zip(RECORDS, scores, strict=False)
        ]
        files = write(tmp_path / "a.tfrecord", records)
    elif kind == "nested":
        files = table_of(
            tmp_path / "a.parquet", meta=pa.StructArray.from_arrays([column], ["score"])
        )
    else:
        files = table_of(tmp_path / "a.parquet", 1, score=column)
    name = "meta.score" if kind == "nested" else "score"
    for sign, compare in COMPARISONS.items():
        for value in (
            ([0.7, 0.3],) if "in" in sign else (0.7, 0.3)
        ):  # One is rounded down, and one up.
            expected = [i for i, score in enumerate(scores) if compare(score, value)]
            assert numbers_of(files, train_filters=[[name, sign, value]])[0] == expected, (
                sign,
                value,
            )


@pytest.mark.parametrize(("score", "sign"), [(0.7, ">="), (0.3, "<=")])
def test_statistics_keep_a_row_group_whose_float32_is_on_the_threshold(tmp_path, score, sign):
    files = table_of(tmp_path / "a.parquet", score=pa.array([score] * 3, pa.float32()))
    assert numbers_of(files, train_filters=[["score", sign, score]])[0] == [0, 1, 2]


def test_a_float64_compares_exactly(tmp_path):
    files = table_of(tmp_path / "a.parquet", score=[0.7, float(np.float32(0.7))], half=[0.5, 1.0])
    assert numbers_of(files, train_filters=[["score", ">=", 0.7]])[0] == [0]
    assert numbers_of(files, train_filters=[["half", ">=", 0.50000001]])[0] == [1]


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize("stray", [0, 17])
def test_a_stray_value_in_a_filters_column_is_a_bad_record(
    tmp_path, sentencepiece_model, ending, stray
):
    records = [{"text": f"n{i}", "score": "N/A" if i == stray else i} for i in range(30)]
    files = write(tmp_path / f"a.{ending}", records)
    keys = {"tokenizer_path": sentencepiece_model, "train_filters": [["score", "<", 20]]}
    stats = numbers_of(files, max_bad_records=1, **keys)[1]
    assert (stats["documents"], stats["records_filtered"], stats["records_skipped"]) == (19, 10, 1)
    with pytest.raises(ip.DataError, match=r"'N/A' in the column 'score'.*max_bad_records"):
        numbers_of(files, **keys)


@pytest.mark.parametrize("seed", range(8))
def test_a_record_is_bad_only_if_the_result_hangs_on_its_stray_value(tmp_path, seed):
    rng = random.Random(seed)
    values = [0, 1, 2, 2.5, 3, None, "N/A"]
    records = [record | {name: rng.choice(values) for name in "xy"} for record in RECORDS[:80]]

    def some_filters():
        conditions = [
            [rng.choice("xy"), rng.choice(["<", ">=", "!="]), rng.randint(1, 3)] for _ in range(4)
        ]
        return [conditions[:1], conditions[1 : rng.randint(2, 4)]]

    def passing(stray_meets):
        def meets(value, sign, limit):
            return (
                stray_meets
                if value == "N/A"
                else value is not None and COMPARISONS[sign](value, limit)
            )

        def passes(record, filters):
            return any(
                all(meets(record[name], *rest) for name, *rest in group) for group in filters
            )

        return [
            i for i, record in enumerate(records) if passes(record, shared) and passes(record, own)
        ]

    shared = some_filters()
    own = some_filters()
    mixture = {"a": {"path": write(tmp_path / "a.jsonl", records), "filters": own}}
    numbers, stats = numbers_of("", mixture=mixture, train_filters=shared, max_bad_records=80)
    assert numbers == passing(stray_meets=False)
    assert stats["records_skipped"] == len(passing(stray_meets=True)) - len(numbers)


def test_a_whole_number_in_a_csv_file_matches_however_the_list_spells_it(tmp_path, hf_tokenizer):
    (tmp_path / "a.csv").write_text("id,text\n7,a\n8,b\n9,c\n09,d\n")
    keys = {"tokenizer_path": hf_tokenizer, "train_exclude": banning(tmp_path, "x.txt", "7.0", "9")}
    with iterator(str(tmp_path / "a.csv"), **keys) as train:
        take(train)
        assert (train.stats()["documents"], train.stats()["documents_excluded"]) == (2, 2)
