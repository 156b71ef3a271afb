"""A run changes its mind at a resume, and nothing is repeated or skipped."""

import collections
import json
import os
import random

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.stream.reader import Reader
from input_pipeline._src.windows import WindowEncoder
from tests import frozen
from tests.support.data import write, write_shards
from tests.support.loading import SMALL, digests, documents_of, take, through_json
from tests.support.threads import numpy_iterator, run_threads

pytestmark = pytest.mark.usefixtures("small_windows")
WITH_COLUMNS = ["array_record", "tfrecord", "tfrecord.gz", "parquet", "arrow", "jsonl", "jsonl.zst"]


def numbered(count, first=0, longest=40):
    """Records whose tokens are all different: those of record i are 64 * i + 1, + 2 and so on."""
    rng = random.Random(first)
    return [
        {
            "text": [64 * i + 1 + j for j in range(rng.randint(2, longest))],
            "id": f"doc-{i}",
            "score": i * 7 % 10,
        }
        for i in range(first, first + count)
    ]


def write_records(folder, ending, records, shards=3):
    if "record" in ending:  # A tf.train.Example has only lists.
        records = [record | {"score": [record["score"]]} for record in records]
    return write_shards(
        folder, ending, records if ending in WITH_COLUMNS else [r["text"] for r in records], shards
    )


def tokens_of(batches):
    return [
        id for batch in batches for id in batch["inputs"][batch["inputs_segmentation"] > 0].tolist()
    ]


def stage(state, steps, hosts=1, weights=None, **keys):
    """Resumes, takes some steps, and returns their batches with the state after them."""

    def run(host):
        with host.iterator(**keys) as train:
            if state:
                train.set_state(through_json(state))
            if weights:
                train.set_weights(weights)
            return take(train, steps), train.get_state()

    results = run_threads(run, hosts)
    assert all(each[1] == results[0][1] for each in results)
    return results[0]


@pytest.mark.large
@pytest.mark.parametrize("seed", range(18))
def test_random_changes_repeat_and_skip_no_token(tmp_path, monkeypatch, seed):
    rng, ending = random.Random(seed), [*WITH_COLUMNS, "bin", "npy"][seed % 9]
    if seed % 2:  # These windows are joined when the rows grow.
        monkeypatch.setattr(
            "input_pipeline._src.stream.opening.LayoutSizes", lambda: SMALL(window_rows=24)
        )
    records, has_columns = numbered(700), ending in WITH_COLUMNS
    write_records(tmp_path / "a", ending, records[:500], rng.choice([1, 4]))
    write_records(tmp_path / "b", "jsonl", records[500:])
    keys = {
        "stop_criterion": "all_datasets_exhausted",
        "use_truncation": False,
        "new_files": "ignore",
    }
    keys |= {
        "grain_packing_type": rng.choice(["first_fit", "concat_then_split"]),
        "holdout": rng.choice([0, 0.1]),
    }
    keys |= {"enable_data_shuffling": seed % 5 > 0, "global_batch_size": 6, "mmap_eod_id": 0}
    a, b = {"path": str(tmp_path / "a"), "weight": 2}, {"path": str(tmp_path / "b"), "weight": 1}
    owed = set(tokens_of(stage(None, None, mixture={"a": a, "b": b}, **keys)[0]))
    everything = {id for record in records for id in record["text"]}
    assert owed <= everything and len(owed) == pytest.approx(
        len(everything) * (1 - keys["holdout"]), rel=0.04
    )

    state, seen, least, banned = None, [], 0, []
    for turn in range(7):
        weights = None
        for change in rng.sample(
            ["length", "length", "filter", "exclude", "weights", "batch", "files"], 3 * bool(turn)
        ):
            if change == "length":
                keys["max_target_length"] = rng.choice([7, 16, 32, 50, 128])
            elif change == "filter":
                least += 1
            elif change == "exclude":
                banned += rng.sample(range(700), 15)
            elif change == "weights":
                weights = {"a": rng.random() + 0.1, "b": rng.random() + 0.1}
            elif change == "batch":
                keys["global_batch_size"] = rng.randint(2, 9)
            else:
                write_records(
                    tmp_path / "a" / f"new{turn}", ending, numbered(20, first=800 + 20 * turn), 1
                )
        (tmp_path / "banned.txt").write_text("".join(f"doc-{i}\n" for i in banned))
        chosen = {
            "filters": [["score", ">=", least]],
            "exclude": {"column": "id", "values": tmp_path / "banned.txt"},
        }
        for i in range(0 if has_columns else 500, 700):
            if records[i]["score"] < least or i in banned:
                owed -= set(records[i]["text"])
        steps = None if turn == 6 else rng.choice([0, 1, 1, 3, 6])
        mixture = {"a": a | chosen if has_columns else a, "b": b | chosen}
        batches, state = stage(state, steps, rng.randint(1, 3), weights, mixture=mixture, **keys)
        given = tokens_of(batches)
        assert set(given) <= owed, turn
        seen, owed = seen + given, owed - set(given)
    assert not owed and len(seen) == len(set(seen))


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "npy"])
def test_a_state_from_any_step_of_a_transition_resumes_to_the_same_batches(
    tmp_path, ending, caplog
):
    keys = {
        "files": write_records(tmp_path, ending, numbered(200)),
        "use_truncation": False,
        "num_epoch": 2,
    }
    _, state = stage(None, 5, **keys)
    with numpy_iterator(**keys, max_target_length=80) as train:
        train.set_state(state)
        states, batches = [train.get_state()], []
        for batch in train:
            batches, states = [*batches, batch], [*states, train.get_state()]
        assert "max_target_length goes from 32 to 80" in caplog.text
        sources = [each["sources"]["train"] for each in states]
        assert [each["changes"] != "[]" for each in sources] == [True] + [False] * len(batches)
        assert sources[0]["remainders"] == sources[-1]["remainders"] == "null"
        assert sources[1]["remainders"] != "null" or ending == "npy"  # There, one step drains them.
        for step, each in enumerate(states):
            train.set_state(through_json(each))
            assert train.get_state() == each and digests(take(train, 3)) == digests(
                batches[step:][:3]
            )
        assert train.stats()["documents"] == (400 if ending != "npy" else 0)


@pytest.mark.large
@pytest.mark.parametrize(
    ("ending", "length"), [("bin", 512), ("bin", 131072), ("npy", 65536), ("parquet", 32768)]
)
def test_rows_stay_full_through_a_new_length(tmp_path, monkeypatch, ending, length):
    monkeypatch.undo()
    documents = [np.arange(at, at + 50 + at % 900).tolist() for at in range(1, 30_000, 7)]
    write(tmp_path / f"0.{ending}", documents, row_group=500)
    for copy in range(1, 6):
        for path in tmp_path.glob("0.*"):
            os.link(path, path.with_stem(str(copy)))
    keys = {"files": str(tmp_path), "use_truncation": False}
    before, state = stage(None, 25, max_target_length=2048, global_batch_size=64, **keys)
    rows = max(1, 131072 // length)
    after, _ = stage(state, None, max_target_length=length, global_batch_size=rows, **keys)
    fills = [np.count_nonzero(batch["inputs_segmentation"]) for batch in after]
    assert np.mean(fills[:40]) > 0.95 * rows * length < np.mean(fills)
    assert sum(fills) + len(tokens_of(before)) == 6 * sum(map(len, documents))
    if ending == "npy":  # The longer rows hold longer stretches of the file.
        assert max(batch["inputs_position"].max() for batch in after) > 10_000


@pytest.mark.large
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_the_cost_of_a_resume_and_its_state_stay_level_over_50_changes(
    tmp_path, monkeypatch, ending
):
    monkeypatch.setattr(
        "input_pipeline._src.stream.opening.LayoutSizes", lambda: SMALL(block_tokens=256)
    )
    records = numbered(4000)
    keys = {"files": write_records(tmp_path, ending, records), "global_batch_size": 4}
    encoded = []
    encode = WindowEncoder.encode

    def counting(encoder, fetched, *rest):
        encoded.append(len(fetched.records))
        return encode(encoder, fetched, *rest)

    monkeypatch.setattr(WindowEncoder, "encode", counting)
    monkeypatch.setattr(
        Reader, "start", lambda reader, needed=(): start_only_what_is_needed(reader, needed)
    )
    batches, state = stage(None, 3, **keys)
    costs = []
    sizes = []
    for change in range(50):
        encoded.clear()
        more, state = stage(state, 3, max_target_length=[48, 24, 64][change % 3], **keys)
        batches += more
        costs.append(sum(encoded))
        sizes.append(len(json.dumps(state)))
    assert max(costs[25:]) <= 1.5 * max(costs[:5]) < len(records) / 2
    assert max(sizes[25:]) <= 1.5 * max(sizes[:5])
    batches += stage(state, None, **keys)[0]
    assert sorted(tokens_of(batches)) == [id for record in records for id in record["text"]]


def start_only_what_is_needed(reader, needed):
    """Leaves out the look-ahead, whose work depends on timing."""
    for key in needed:
        if key not in reader.futures:
            reader._submit(key)


def test_a_longer_row_holds_what_a_shorter_one_would_have_truncated(tmp_path):
    records = numbered(300)
    files = write_records(tmp_path, "jsonl", records)
    before, state = stage(None, 4, files=files, max_target_length=16, long_records="truncate")
    after, _ = stage(state, None, files=files, max_target_length=64, long_records="truncate")
    firsts = {document[0] for document in documents_of(before)}
    assert sorted(documents_of(after)) == [
        tuple(r["text"]) for r in records if r["text"][0] not in firsts
    ]


@pytest.mark.parametrize("name", ["jsonl.gz", "npy", "bin", "sft", "dpo"])
def test_a_state_of_the_first_release_takes_a_new_length(name):
    case = json.loads((frozen.HERE / "v1" / "cases.json").read_text())[name]
    keys = frozen.resolve(case["keys"], "")
    same, end = stage(case["state"], None, **keys)
    longer, longer_end = stage(
        case["state"], None, **keys | {"max_target_length": 2 * keys.get("max_target_length", 32)}
    )
    assert longer_end["sources"]["train"]["documents"] == end["sources"]["train"]["documents"]
    if name not in ("sft", "dpo"):
        assert sorted(tokens_of(longer)) == sorted(tokens_of(same))


def test_a_fraction_of_an_epoch_ends_at_the_same_place_after_a_change(tmp_path):
    records = numbered(2000)
    keys = {
        "mixture": {"a": {"path": write_records(tmp_path, "jsonl", records), "repetitions": 0.5}}
    }
    before, state = stage(None, 30, use_truncation=False, **keys)
    after, _ = stage(state, None, use_truncation=False, max_target_length=64, **keys)
    assert len(tokens_of(before + after)) == pytest.approx(
        sum(len(r["text"]) for r in records) / 2, rel=0.06
    )


def test_a_rewritten_file_is_noticed_through_a_change(tmp_path):
    records = numbered(300, first=200)
    files = write(tmp_path / "a.jsonl", records)
    _, state = stage(None, 3, files=files)
    write(
        tmp_path / "a.jsonl", records[:40] + [r | {"text": r["text"][::-1]} for r in records[40:]]
    )
    with pytest.raises(ip.StateError, match="not those that the state was saved with"):
        stage(state, 9, files=files, max_target_length=64)


@pytest.mark.parametrize("names", [["z"], ["0", "part-001b", "z"]], ids=["last", "scattered"])
def test_new_files_are_refused_ignored_or_taken_in_with_the_next_epoch(tmp_path, names):
    old, new = numbered(200, longest=20), numbered(30 * len(names), first=200, longest=20)
    keys = {"files": write_records(tmp_path, "jsonl", old), "num_epoch": 2}
    before, state = stage(None, 3, **keys)
    expected, _ = stage(state, None, **keys)
    for i, name in enumerate(names):
        os.utime(
            write(tmp_path / f"{name}.jsonl", new[30 * i :][:30]), (0, 0)
        )  # as if all had been copied anew
    with pytest.raises(ip.StateError, match="added.*new_files=ignore or new_files=next_epoch"):
        stage(state, 1, **keys)
    assert digests(stage(state, None, 2, new_files="ignore", **keys)[0]) == digests(expected)

    keys["new_files"] = "next_epoch"
    whole, end = stage(state, None, **keys)
    assert digests(whole[:5]) == digests(expected[:5])
    assert sorted(documents_of(before + whole)) == sorted(tuple(r["text"]) for r in old * 2 + new)
    for steps in (2, len(whole) - 3):
        assert digests(stage(stage(state, steps, **keys)[1], None, 2, **keys)[0]) == digests(
            whole[steps:]
        )
    assert end["sources"]["train"]["file_count"] == 3 + len(names)
    (tmp_path / "part-000.jsonl").unlink()
    with pytest.raises(ip.StateError, match="removed|rewritten"):
        stage(state, 1, **keys)


@pytest.mark.large
def test_the_youngest_of_many_files_are_found_from_a_small_state(tmp_path):
    for i in range(0, 600, 2):
        os.utime(write(tmp_path / f"{i:04}.parquet", numbered(3, first=3 * i)), (i, i))
        if i == 500:  # Past 256 files, Parquet is laid out in another way.
            _, state = stage(None, 2, files=str(tmp_path))
            expected, _ = stage(state, 9, files=str(tmp_path))
    for i in range(1, 500, 10):
        write(tmp_path / f"{i:04}.parquet", numbered(3, first=3 * i))
    batches, after = stage(state, 9, files=str(tmp_path), new_files="next_epoch")
    assert digests(batches) == digests(expected) and len(json.dumps(after)) < 2500


def test_a_source_that_is_named_by_its_pattern_is_known_when_the_pattern_grows(tmp_path):
    web = numbered(300, longest=20)
    write_records(tmp_path / "web", "jsonl", web)
    code = write_records(tmp_path / "code", "jsonl", numbered(100, first=300, longest=20))
    old, new = (f"{tmp_path}/web/part-00[0-{last}].jsonl,0.7;{code},0.3" for last in (1, 2))
    keys = {"stop_criterion": "all_datasets_exhausted"}
    _, state = stage(None, 3, files=old, **keys)
    expected, _ = stage(state, None, files=old, **keys)
    with pytest.raises(ip.StateError, match="added.*new_files=ignore or new_files=next_epoch"):
        stage(state, 1, files=new, **keys)
    batches, after = stage(state, 2, 2, files=new, new_files="ignore", **keys)
    batches += stage(after, None, files=new, new_files="ignore", **keys)[0]
    assert digests(batches) == digests(expected)


def test_an_excluded_document_becomes_padding_and_every_other_keeps_its_row(tmp_path):
    records = numbered(300, longest=20)
    files = write_records(tmp_path / "data", "parquet", records)
    _, state = stage(None, 3, files=files)
    expected, _ = stage(state, None, files=files)
    banned = {
        document[0] // 64 for document in documents_of(expected[:1]) + documents_of(expected)[::7]
    }
    (tmp_path / "banned.txt").write_bytes(
        b"\xef\xbb\xbf" + b"".join(b"doc-%d \r\n\r\n" % i for i in banned)
    )
    with numpy_iterator(
        files, train_exclude={"column": "id", "values": tmp_path / "banned.txt"}
    ) as train:
        train.set_state(state)
        batches = take(train)
        assert (
            train.stats()["documents_excluded"] == len(banned) == 300 - train.stats()["documents"]
        )
    assert len(batches) == len(expected) and not batches[0]["targets_segmentation"].any()
    for batch, whole in zip(batches, expected, strict=True):
        for row in range(8):
            kept = (whole["inputs_segmentation"][row] > 0) & ~np.isin(
                whole["inputs"][row] // 64, list(banned)
            )
            for name in ("inputs", "inputs_position"):
                assert batch[name][row].tolist() == [
                    *whole[name][row, kept],
                    *[0] * (32 - kept.sum()),
                ]
            learnt = (batch["targets_segmentation"][row] > 0).tolist()
            assert learnt == [
                *(whole["targets_segmentation"][row, kept] > 0),
                *[False] * (32 - kept.sum()),
            ]


def test_a_state_that_waits_for_its_files_has_its_stats_and_takes_weights(tmp_path):
    mixture = {
        name: write_records(tmp_path / name, "jsonl", numbered(300, 300 * i, 32))
        for i, name in enumerate("ab")
    }
    batches, state = stage(None, 5, mixture=mixture)
    write(tmp_path / "a" / "z.jsonl", numbered(9, 900))
    mixture = {name: {"path": path, "weight": 1 + (name == "a")} for name, path in mixture.items()}
    with numpy_iterator(mixture=mixture, new_files="ignore", add_source_column=True) as train:
        train.set_state(state)
        assert (train.stats()["batches"], train.stats()["documents"]) == (
            5,
            len(documents_of(batches)),
        )
        train.set_weights({"a": 0})
        assert all(batch["source"].all() for batch in take(train, 3))


def test_chats_that_a_shorter_row_leaves_without_loss_are_counted_as_that(tmp_path):
    records = [{"input_ids": [i + 1] * 24, "labels": [-100] * 20 + [i + 1] * 4} for i in range(40)]
    records += [{"input_ids": [50] * 9, "labels": [50] * 9}] * 5
    keys = {
        "files": write(tmp_path / "a.jsonl", records),
        "use_sft": True,
        "train_data_columns": list(records[0]),
    }
    keys["long_records"] = "truncate"
    with numpy_iterator(**keys, max_target_length=16) as train:
        train.set_state(stage(None, 1, **keys)[1])
        take(train)
        stats = train.stats()
    assert (stats["records_filtered"], stats["records_without_loss"] + stats["documents"]) == (
        0,
        45,
    )


def steered(host, disagree=False, **keys):
    with host.iterator(**keys) as train:
        batches, states = take(train, 2), []
        for weights in ({"a": 0}, {"a": 3 + host.index * disagree, "b": 1}, None):
            train.set_weights(weights)
            states.append(train.get_state())
            batches += take(train, 3)
        return (
            [int(batch["source"].sum()) for batch in batches],
            states,
            digests(batches),
            train.metrics.totals(),
        )


def test_weights_from_the_running_job_hold_from_the_next_batch_and_across_a_resume(
    tmp_path, caplog
):
    mixture = {
        name: write_records(tmp_path / name, "jsonl", numbered(300, 300 * i))
        for i, name in enumerate("ab")
    }
    keys = {"mixture": mixture, "add_source_column": True}
    rows_of_b, states, expected, _ = run_threads(steered, 1, **keys)[0]
    assert rows_of_b == [4, 4, 8, 8, 8, 2, 2, 2, 4, 4, 4]
    assert [result[1:3] for result in run_threads(steered, 3, **keys)] == [(states, expected)] * 3
    assert digests(stage(states[1], 3, **keys)[0]) == expected[5:8]

    reweighted = {
        name: {"path": path, "weight": 1 + 2 * (name == "b")} for name, path in mixture.items()
    }
    assert stage(states[1], 1, **keys | {"mixture": reweighted})[0][0]["source"].sum() == 6
    assert "take the place of those from set_weights" in caplog.text
    with pytest.raises(ip.StateError, match="hosts disagree"):
        run_threads(steered, 2, disagree=True, **keys)
    with numpy_iterator(**keys) as train:
        for weights, message in (
            ({"c": 1}, "'c'"),
            ({"a": -1}, "0 or more"),
            ({"a": 0, "b": 0}, "every weight 0"),
        ):
            with pytest.raises(ip.ConfigError, match=message):
                train.set_weights(weights)


def test_steering_at_every_step_reads_nothing_twice_and_keeps_the_state_small(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("input_pipeline._src.schedule.overrides._MOST_WEIGHTS", 30)
    records = numbered(600, longest=20)
    mixture = {
        name: write_records(tmp_path / name, "parquet", records[i::2])
        for i, name in enumerate("ab")
    }
    with numpy_iterator(mixture=mixture, stop_criterion="all_datasets_exhausted") as train:
        reader, batches = train.loop.reader, []
        for batch in train:
            batches.append(batch)
            train.set_weights({"a": 1 + len(batches) % 3})
        assert (
            train.loop.reader is reader
            and len(json.loads(train.get_state()["weights"]["calls"])) == 15
        )
    assert collections.Counter(documents_of(batches)) == collections.Counter(
        tuple(r["text"]) for r in records
    )
