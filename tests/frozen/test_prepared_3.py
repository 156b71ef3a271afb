"""Prepared data of format 3 opens. Never write the folders in `prepared-3` anew.

Line `n + 1` of the text behind `ids` had `n + 2` times the id `n + 1`, the score `n / 4` and the
weight `n / 2`. Its `id` was `n` if that is even, and else `doc-n`. Line `n + 1` behind `pairs` had
a prompt of `n + 1` times the id `n + 1`, and the replies `[20, 21 + n]` and `[30]`.
"""

import json
from pathlib import Path

from input_pipeline._src.commands import main
from tests.support.loading import load

FOLDER = Path(__file__).parent / "prepared-3"
IN_ORDER = {"enable_data_shuffling": False, "packing": False, "max_target_length": 8}


def test_the_columns_of_format_3_are_read(tmp_path):
    (tmp_path / "banned.txt").write_text("2\ndoc-3\n")
    [batch] = load(
        FOLDER / "ids",
        train_filters=[["score", ">", 0]],
        train_exclude={"column": "id", "values": str(tmp_path / "banned.txt")},
        extra_columns=["weight"],
        **IN_ORDER,
    )
    is_filled = batch["inputs_segmentation"].any(axis=1)
    assert batch["inputs"][is_filled].tolist() == [
        [2, 2, 2, 0, 0, 0, 0, 0],
        [5, 5, 5, 5, 5, 5, 0, 0],
        [6, 6, 6, 6, 6, 6, 6, 0],
    ]
    assert batch["weight"][is_filled, 0].tolist() == [0.5, 2, 2.5]


def test_the_origins_and_counts_of_format_3_are_read(capsys):
    keys = [f"grain_train_files={FOLDER / 'ids'}", "global_batch_size=8", "--json"]
    keys += [f"{key}={value}" for key, value in IN_ORDER.items()]
    assert main(["inspect", *keys, "--step=0"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    origins = [(each["file"], each["record"]) for row in rows for each in row["documents"]]
    assert origins == [("memory://corpus/ids.jsonl", f"line {n + 1}") for n in range(6)]
    assert main(["plan", *keys]) == 0
    [source] = json.loads(capsys.readouterr().out)["sources"]
    assert (source["estimated_tokens"], source["tokens_are_exact"]) == (27, True)


def test_the_pairs_of_format_3_are_read():
    [batch] = load(FOLDER / "pairs", use_dpo=True, **IN_ORDER)
    assert batch["prompt_ids"][:3].tolist() == [[0, 0, 0, 1], [0, 0, 2, 2], [0, 3, 3, 3]]
    assert batch["chosen_ids"][:3].tolist() == [[20, 21, 0, 0], [20, 22, 0, 0], [20, 23, 0, 0]]
    assert batch["rejected_ids"][:3].tolist() == [[30, 0, 0, 0]] * 3
