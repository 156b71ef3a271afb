"""`find` gives exactly the steps and rows in which a run delivered a document."""

import copy
import random
import shutil

import pytest

from input_pipeline._src.sources import access
from tests.replay.support import Run, marked_records
from tests.support.data import write, write_shards
from tests.tasks.test_fine_tuning import chat

pytestmark = pytest.mark.usefixtures("small_windows")


def sources_in(folder, rng):
    paths = {
        "lines": write_shards(folder / "a", "jsonl", marked_records(300, 0, rng), 3),
        "table": write_shards(folder / "b", "parquet", marked_records(300, 300, rng), 2),
        "gzip": write_shards(folder / "c", "jsonl.gz", marked_records(150, 600, rng), 2),
        "tiny": write(folder / "d.jsonl", marked_records(12, 750, rng)),
    }
    return {name: {"path": path, "weight": 1} for name, path in paths.items()}


def changed(keys, rng, folder):
    keys = copy.deepcopy(keys)
    source = rng.choice(list(keys["mixture"].values()))
    for change in rng.sample(range(8), 2):
        if change == 0:
            keys["max_target_length"] = rng.choice([16, 32, 64])
        elif change == 1:
            keys["global_batch_size"] = rng.choice([4, 8, 12])
        elif change == 2:
            source["weight"] = rng.uniform(0.1, 3)
        elif change == 3:
            source["filters"] = [["score", rng.choice(["<", ">"]), rng.randint(3, 6)]]
        elif change == 4:
            keys["long_records"] = rng.choice(["split", "truncate", "drop"])
        elif change == 5:
            keys["mixture_unit"] = rng.choice(["rows", "documents"])
        elif change == 6:
            source["min_tokens"] = rng.randint(3, 12)
        else:
            (folder / "banned.txt").write_text("".join(f"doc-{n}\n" for n in range(0, 762, 5)))
            keys["train_exclude"] = {"column": "id", "values": str(folder / "banned.txt")}
    return keys


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, *range(2, 8)))]
)
@pytest.mark.large
def test_campaigns_with_changes_of_plan(tmp_path, capsys, monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 2:
        monkeypatch.setattr(access, "_BUFFERED_BYTES", 0)
    keys = {"mixture": sources_in(tmp_path, rng), "stop_criterion": "cycle_forever"}
    keys["enable_data_shuffling"] = seed != 6

    def steer(train, step):
        if step % 23 == 11:
            train.set_weights({"lines": rng.uniform(0.2, 4)})

    run = Run(tmp_path)
    for leg in range(4):
        run.leg(keys, rng.randint(16, 30), keeps_last=leg != 1, on_step=steer)
        keys = changed(keys, rng, tmp_path)
    expected = run.deliveries()
    few = [[f"doc-{rng.randrange(762)}"] for _ in range(3)]
    for ids in [*few, [f"doc-{number}" for number in range(762)]]:
        (tmp_path / "ids.txt").write_text("\n".join(ids))
        matches = run.ask(capsys, "find", f"--where-file=id={tmp_path}/ids.txt", "--json")[
            "matches"
        ]
        found = {match["columns"]["id"]: match["trained"] for match in matches}
        assert found == {each: expected[each] for each in ids}


@pytest.mark.parametrize(
    ("ending", "shuffle"),
    [
        ("jsonl", "block"),
        ("jsonl.gz", "stream"),
        pytest.param("parquet", "block", marks=pytest.mark.slow),
        pytest.param("array_record", "global", marks=pytest.mark.slow),
    ],
)
def test_only_the_steps_near_a_document_are_replayed(tmp_path, capsys, ending, shuffle):
    records = marked_records(1500, 0, random.Random(0))
    if ending == "array_record":
        records = [record | {"score": [0]} for record in records]
    files = write_shards(tmp_path / "data", ending, records, 5)
    run = Run(tmp_path)
    run.leg({"grain_train_files": files, "data_shuffle": shuffle}, 100, save_every=4)
    expected = run.deliveries()
    late = [name for name, own in expected.items() if own[0]["step"] > 50]
    for name in random.Random(0).sample(late, 5):
        report = run.ask(capsys, "find", f"--where=id={name}", "--json")
        assert [match["trained"] for match in report["matches"]] == [expected[name]]
        assert report["replayed_steps"] <= 24
    report = run.ask(capsys, "find", f"--where=id={late[0]}", "--json", with_checkpoints=False)
    assert report["matches"][0]["trained"] == expected[late[0]]


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
def test_a_window_that_is_open_at_many_checkpoints_is_not_replayed_whole(tmp_path, capsys, ending):
    """With one row a step, a window lasts for over a hundred steps."""
    rng = random.Random(0)
    records = [each | {"text": each["text"][:8]} for each in marked_records(900, 0, rng)]
    keys = {"grain_train_files": write_shards(tmp_path / "data", ending, records, 9)}
    run = Run(tmp_path)
    run.leg(keys | {"global_batch_size": 1, "packing": False}, 300, save_every=10)
    expected = run.deliveries()
    late = [name for name, own in expected.items() if own[0]["step"] > 100]
    for name in rng.sample(late, 3):
        report = run.ask(capsys, "find", f"--where=id={name}", "--json")
        assert [match["trained"] for match in report["matches"]] == [expected[name]]
        # the interval in which its window opens, and the one in which it comes
        assert report["replayed_steps"] <= 20


def test_it_says_why_a_document_was_not_trained_on(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", marked_records(400, 0, random.Random(0)))
    (tmp_path / "banned.txt").write_text("doc-1\ndoc-201\n")
    keys = {"grain_train_files": path, "holdout": 0.1, "train_filters": [["score", "!=", 9]]}
    keys["train_exclude"] = {"column": "id", "values": str(tmp_path / "banned.txt")}
    run = Run(tmp_path)
    run.leg(keys, 12)
    scores = [f"--where=score={score}" for score in range(10)]
    matches = run.ask(capsys, "find", *scores, "--json")["matches"]
    by_status = {}
    for match in matches:
        number = int(match["record"].removeprefix("line ")) - 1
        by_status.setdefault(match["status"], set()).add(number)
    assert len(matches) == 400
    assert {f"doc-{number}" for number in by_status["trained"]} == run.deliveries().keys()
    assert len(by_status["held_out"]) == pytest.approx(40, abs=8)
    assert by_status["filtered"] == set(range(9, 400, 10)) - by_status["held_out"]
    assert by_status["excluded"] == {1, 201} - by_status["held_out"]
    assert "passed" not in by_status

    run.leg(keys, 8)
    later = {int(name.removeprefix("doc-")) for name in run.deliveries()} - by_status["trained"]
    assert later and later <= by_status["to_come"]


def test_its_list_excludes_the_matches_and_the_past_stays_as_it_was(tmp_path, capsys):
    records = marked_records(200, 0, random.Random(0))
    odd_ids = ['"quoted"', "two\nlines", "naïve, 7", "'a'"]
    for index, name in enumerate(odd_ids):
        records[10 * index + 3]["id"] = name
    keys = {"grain_train_files": write(tmp_path / "a.jsonl", records), "num_epoch": 9}
    run = Run(tmp_path)
    run.leg(keys, 20)
    banned = tmp_path / "banned.txt"
    before = run.ask(capsys, "find", "--where=score=3", f"--write-exclusions=id={banned}", "--json")
    # 40 steps reach past the end of the third epoch, so every other record comes again.
    run.leg(keys | {"train_exclude": {"column": "id", "values": str(banned)}}, 40)
    after = {name for name, own in run.deliveries().items() if own[-1]["step"] >= 20}
    assert after == {f"doc-{number}" for number in range(200) if number % 10 != 3}
    again = run.ask(capsys, "find", "--where=score=3", "--json")["matches"]
    assert [each["trained"] for each in again] == [each["trained"] for each in before["matches"]]


def test_the_list_that_a_run_excludes_by_is_never_lost(tmp_path, capsys):
    banned = tmp_path / "banned.txt"
    banned.write_text("doc-1\ndoc-2")
    records = marked_records(40, 0, random.Random(0))
    keys = {"grain_train_files": write(tmp_path / "a.jsonl", records)}
    run = Run(tmp_path)
    run.leg(keys | {"train_exclude": {"column": "id", "values": str(banned)}}, 1)

    def write_list(column, path, status=0):
        asked = ["--where=id=doc-2", "--where=id=doc-3", f"--write-exclusions={column}={path}"]
        return run.ask(capsys, "find", *asked, status=status)

    assert "already excludes" in write_list("id", tmp_path / "other.txt")
    assert (tmp_path / "other.txt").read_text() == "doc-2\ndoc-3\n"
    assert "is the list of train_exclude" in write_list("id", banned, status=1)
    assert banned.read_text() == "doc-1\ndoc-2"


def test_checkpoints_with_several_iterators_need_the_name_of_one(tmp_path, capsys):
    run = Run(tmp_path)
    records = marked_records(80, 0, random.Random(0))
    run.leg({"grain_train_files": write(tmp_path / "a.jsonl", records)}, 8)
    for state in list((tmp_path / "run").glob("*/*.json")):
        for item in ("data", "eval"):
            (state.parent / item).mkdir()
            shutil.copy(state, state.parent / item)
        state.unlink()
    name, expected = next(iter(run.deliveries().items()))
    asked = ["find", f"--where=id={name}"]
    assert "several iterators: data, eval" in run.ask(capsys, *asked, status=1)
    pattern = f"--checkpoint={tmp_path}/run/*/data"
    report = run.ask(capsys, *asked, pattern, "--json", with_checkpoints=False)
    assert (report["until_step"], report["matches"][0]["trained"]) == (8, expected)


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv", "array_record", "txt"])
def test_a_phrase_is_found_as_it_is_written(tmp_path, capsys, sentencepiece_model, ending):
    texts = [f"river {number} stone" for number in range(60)]
    texts[7] = 'the "naïve" cost is $5.00 (a+b)* [red]\x1b[2J'
    texts[8] = 'the "naïve" cost is $5x00 ab'
    run = Run(tmp_path)
    keys = {"grain_train_files": write(tmp_path / f"a.{ending}", texts), "max_target_length": 128}
    run.leg(keys | {"tokenizer_path": sentencepiece_model, "tokenize_train_data": True}, 1)
    phrase = '"naïve" cost is $5.00 (a+b)* [red]\x1b[2J'
    (tmp_path / "phrases.txt").write_bytes("\ufeffriver 41 \r\n\r\nabsent\r\n".encode())
    asked = [f"--text={phrase}", f"--text-file={tmp_path}/phrases.txt"]
    matches = run.ask(capsys, "find", *asked, "--json")["matches"]
    assert [match["phrases"] for match in matches] == [[phrase], ["river 41"]]
    shown = run.ask(capsys, "find", *asked)
    assert "[red]\\x1b[2J" in shown and "\x1b[2J" not in shown


def test_a_phrase_is_found_in_a_chat(tmp_path, capsys, hf_tokenizer):
    chats = [{"messages": chat(f"question {n}?", f"answer {n}.")} for n in range(8)]
    keys = {"grain_train_files": write(tmp_path / "a.jsonl", chats), "max_target_length": 256}
    keys |= {"tokenizer_path": hf_tokenizer, "tokenize_train_data": True, "use_sft": True}
    run = Run(tmp_path)
    run.leg(keys | {"train_data_columns": ["messages"]}, 1)
    [match] = run.ask(capsys, "find", "--text=answer 5.", "--json")["matches"]
    assert (match["record"], match["status"]) == ("line 6", "trained")


def test_a_search_that_cannot_find_anything_is_refused(tmp_path, capsys):
    run = Run(tmp_path)
    records = marked_records(40, 0, random.Random(0))
    run.leg({"grain_train_files": write(tmp_path / "a.jsonl", records)}, 1)
    assert "No source has the column 'ID'" in run.ask(capsys, "find", "--where=ID=doc-1", status=1)
    assert "holds ids" in run.ask(capsys, "find", "--text=river", status=1)
    assert "holds ids" in run.ask(capsys, "find", "--where=id=doc-1", "--text=river", status=1)
    assert "Say what to find" in run.ask(capsys, "find", status=1)


def test_no_signature_is_printed(bucket, gcs, tmp_path, capsys):
    write(bucket[0] / "a.jsonl", marked_records(40, 0, random.Random(0)))
    run = Run(tmp_path)
    run.leg({"grain_train_files": f"{gcs.url}/web/{bucket[0].name}/a.jsonl?signature=sesame"}, 2)
    for words in (["find", "--where=id=doc-1"], ["inspect", "--step=0-1", "--columns", "id"]):
        shown = run.ask(capsys, *words) + str(run.ask(capsys, *words, "--json"))
        assert "a.jsonl" in shown and "sesame" not in shown


@pytest.mark.processes
def test_workers_find_what_threads_do(tmp_path, capsys):
    files = write_shards(tmp_path / "a", "parquet", marked_records(300, 0, random.Random(0)), 30)
    run = Run(tmp_path)
    run.leg({"grain_train_files": files}, 3)
    on_threads = run.ask(capsys, "find", "--where=score=4", "--json")
    run.keys["data_worker_processes"] = 2
    assert run.ask(capsys, "find", "--where=score=4", "--json") == on_threads


def test_a_phrase_is_found_in_any_column_that_a_chat_may_use(tmp_path, capsys, hf_tokenizer):
    chats = [{"system": f"rule {n}.", "messages": chat("why?", "so.")} for n in range(8)]
    keys = {"grain_train_files": write(tmp_path / "a.parquet", chats), "max_target_length": 256}
    keys |= {"tokenizer_path": hf_tokenizer, "tokenize_train_data": True, "use_sft": True}
    run = Run(tmp_path)
    run.leg(keys | {"train_data_columns": ["messages"]}, 1)
    [match] = run.ask(capsys, "find", "--text=rule 5.", "--json")["matches"]
    assert match["status"] == "trained"


class WithTitle:
    def map(self, record):
        return {"text": f"{record['title']} {record['text']}"}


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_phrase_is_found_in_what_a_transform_reads(tmp_path, capsys, hf_tokenizer, ending):
    records = [{"title": f"title {n}.", "text": "river"} for n in range(8)]
    keys = {
        "grain_train_files": write(tmp_path / f"a.{ending}", records),
        "tokenize_train_data": True,
    }
    run = Run(tmp_path)
    run.leg(
        keys | {"tokenizer_path": hf_tokenizer, "train_transforms": [f"{__name__}.WithTitle"]}, 1
    )
    [match] = run.ask(capsys, "find", "--text=title 5.", "--json")["matches"]
    assert match["status"] == "trained"


def test_it_names_a_source_that_was_trained_on_and_removed(tmp_path, capsys):
    sources = sources_in(tmp_path, random.Random(0))
    run = Run(tmp_path)
    run.leg({"mixture": {name: sources[name] for name in ("lines", "table")}}, 7)
    run.leg({"mixture": {"renamed": sources["lines"]}}, 4)
    expected = run.deliveries()
    name = next(name for name in expected if int(name.removeprefix("doc-")) >= 300)
    assert run.ask(capsys, "find", f"--where=id={name}", "--json")["removed_sources"] == ["table"]
    run.keys["mixture"]["table"] = sources["table"] | {"weight": 0}
    report = run.ask(capsys, "find", f"--where=id={name}", "--json")
    assert (report["removed_sources"], report["matches"][0]["trained"]) == ([], expected[name])


@pytest.mark.parametrize("change", ["batch size", "exclusions"])
def test_a_change_whose_checkpoint_is_not_there(tmp_path, capsys, change):
    (tmp_path / "banned.txt").write_text("".join(f"doc-{n}\n" for n in range(0, 400, 2)))
    records = marked_records(400, 0, random.Random(0))
    keys = {"grain_train_files": write(tmp_path / "a.jsonl", records)}
    run = Run(tmp_path)
    if change == "batch size":
        run.leg(keys, 7)
        run.leg(keys | {"global_batch_size": 4}, 5, keeps_last=False)
    else:
        run.leg(keys, 10, keeps_last=False)
        run.leg(keys | {"train_exclude": {"column": "id", "values": f"{tmp_path}/banned.txt"}}, 8)
    asked = [f"--where=score={score}" for score in range(10)]
    matches = run.ask(capsys, "find", *asked, f"--until={len(run.batches)}", "--json")["matches"]
    numbers = [int(match["record"].removeprefix("line ")) - 1 for match in matches]
    found = {f"doc-{n}": match["trained"] for n, match in zip(numbers, matches, strict=True)}
    assert {name: own for name, own in found.items() if own} == run.deliveries()


def test_a_document_of_evaluations_own_data_is_held_out(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", marked_records(300, 0, random.Random(0)))
    keys = {"grain_train_files": path, "grain_eval_files": path, "eval_interval": 5}
    run = Run(tmp_path)
    run.leg(keys | {"train_split": "train[:50%]", "eval_split": "train[50%:]"}, 3)
    [match] = run.ask(capsys, "find", "--where=id=doc-289", "--json")["matches"]
    assert (match["status"], match["trained"]) == ("held_out", [])


def test_each_piece_of_a_split_record_has_its_tokens(tmp_path, capsys):
    records = [{"id": "long", "text": list(range(2000, 2100))}]
    records += marked_records(60, 0, random.Random(0))
    run = Run(tmp_path)
    run.leg({"grain_train_files": write(tmp_path / "a.jsonl", records), "global_batch_size": 64}, 1)
    [match] = run.ask(capsys, "find", "--where=id=long", "--json")["matches"]
    assert sum(piece["tokens"] for piece in match["pieces"]) == 100
    for piece in match["pieces"]:
        row = run.batches[0]["inputs"][piece["row"]]
        first = 2000 + piece["first_token"]
        assert set(range(first, first + piece["tokens"])) <= set(row.tolist())


def test_a_source_that_got_other_filters_and_then_another_name(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", marked_records(400, 0, random.Random(0)))
    run = Run(tmp_path)
    for name, least in [("old", 1), ("old", 3), ("new", 3)]:
        run.leg({"mixture": {name: {"path": path, "filters": [["score", ">=", least]]}}}, 7)
    matches = run.ask(capsys, "find", "--where=score=5", "--json")["matches"]
    found = {f"doc-{int(each['record'][5:]) - 1}": each["trained"] for each in matches}
    assert found == {name: run.deliveries()[name] for name in found} and any(found.values())
