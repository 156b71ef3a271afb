"""Runs of commit 1339c31 with a state from the middle of each, in `v2/campaigns.json`.

That commit wrote the file, the data in `v2/data` and the prepared data there, with
`python -m tests.frozen.campaigns`. A run is a list of legs, and each leg resumes the one before.
"""

import functools
import json
import random
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import input_pipeline as ip
from tests.frozen import corrected
from tests.support import data
from tests.support.loading import SMALL, digests, iterators, take

V1 = Path(__file__).parent / "v1" / "data"
V2 = Path(__file__).parent / "v2"
DATA = V2 / "data"
RECORDS = 300
FROZEN_STEPS = 40
REASONING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Doubled(ip.Task):
    def read(self, record, rng):
        return {"tokens": np.repeat(record["text"], 2)}


def numbered_records():
    """The tokens of record i are 64 * i + 1, 64 * i + 2 and so on."""
    return [
        {
            "text": [64 * i + 1 + j for j in range(2 + i * i % 41)],
            "id": f"doc-{i}",
            "score": i * 7 % 10,
        }
        for i in range(RECORDS)
    ]


def _chat(i):
    first = {"role": "assistant", "content": "yes", "reasoning_content": "since"}
    second = {"role": "assistant", "content": "x" * (i % 9 + 1), "reasoning_content": "so"}
    return [
        {"role": "user", "content": f"#{i}#"},
        first,
        {"role": "user", "content": "and"},
        second,
    ]


def _write_data():
    records = numbered_records()
    for ending in ("jsonl", "jsonl.gz", "jsonl.zst", "parquet"):
        data.write_shards(DATA / ending, ending, records, 3)
    for ending in ("tfrecord.gz", "npy"):
        data.write_shards(DATA / ending, ending, [record["text"] for record in records], 2)
    texts = [f"#{i}#" + " the" * (i * i % 37) for i in range(RECORDS)]
    data.write_shards(DATA / "csv", "csv", texts, 2)
    data.write(DATA / "tar" / "a.tar.gz", [{"txt": text} for text in texts[:150]])
    data.write(DATA / "bos.jsonl", [f"<s>#{i}# a" for i in range(RECORDS)])
    data.write(DATA / "reasoning.jsonl", [{"messages": _chat(i)} for i in range(100)])
    scores = pa.array([record["score"] / 10 for record in records], pa.float32())
    table = pa.table({"text": [record["text"] for record in records], "score": scores})
    pq.write_table(table, DATA / "float32.parquet", row_group_size=50)
    saved = DATA / "saved_to_disk"
    data.write(saved / "data-00000-of-00001.arrow", records[:150])
    shutil.copy(saved / "data-00000-of-00001.arrow", saved / "cache-0123456789abcdef.arrow")
    (saved / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})
    )
    (saved / "dataset_info.json").write_text("{}")
    (DATA / "banned.txt").write_text("".join(f"doc-{i}\n" for i in range(0, RECORDS, 11)))


def _files(name, **keys):
    return {"files": str(DATA / name)} | keys


def _legs(keys, *changes):
    """Each change is a number of steps, and the keys that change before them."""
    legs = []
    for steps, changed in changes:
        keys = keys | changed
        legs.append((steps, keys))
    return legs


def _length(length):
    return {"max_target_length": length}


def _least(score):
    return {"train_filters": [["score", ">=", score]]}


def _random_campaign(seed):
    rng = random.Random(seed)
    ending = ["jsonl", "jsonl.gz", "parquet", "npy"][seed % 4]
    keys = _files(ending, global_batch_size=3, num_epoch=2, joins=seed % 3 > 0)
    keys |= {"grain_packing_type": rng.choice(["first_fit", "concat_then_split"])}
    keys |= {"use_truncation": False} if seed % 2 else {}
    changes = [(3, {})]
    for turn in range(3):
        filters = _least(turn + 1) if ending != "npy" and rng.random() < 0.4 else {}
        changes.append((rng.choice([0, 1, 2, 3]), _length(rng.choice([8, 16, 48, 100])) | filters))
    return _legs(keys, *changes)


def _two_sources(weight):
    first = {"path": str(DATA / "jsonl"), "weight": weight}
    return {"mixture": {"a": first, "b": {"path": str(DATA / "parquet"), "weight": 1}}}


_TEXT = {"tokenizer_path": str(V1 / "hf")}
_CHATS = _TEXT | {"files": str(V1 / "chat.jsonl"), "train_data_columns": ["prompt", "completion"]}
_REPLIES_ONLY = {"use_sft": True, "sft_train_on_completion_only": True}
_EXCLUDED = {"train_exclude": {"column": "id", "values": str(DATA / "banned.txt")}}

UNCHANGED = {
    **{f"random changes {seed}": _random_campaign(seed) for seed in range(16)},
    "saved before the first step of a change": _legs(_files("jsonl"), (3, {}), (0, _length(50))),
    "a change at weight 0": _legs(
        _two_sources(1), (3, {}), (3, _two_sources({0: 0, 9: 1}) | _length(20))
    ),
    "a change of filters": _legs(_files("parquet"), (3, _least(5)), (1, _least(2))),
    "a change with exclusions": _legs(_files("jsonl", **_EXCLUDED), (3, {}), (1, _length(64))),
    "a change in a fraction of an epoch": _legs(
        {"mixture": {"a": {"path": str(DATA / "jsonl"), "repetitions": 0.6}}},
        (3, {}),
        (2, _length(48)),
    ),
    **{
        f"holdout {ending}": _legs(_files(ending, holdout=0.2), (2, {}))
        for ending in ("jsonl.gz", "jsonl.zst", "tfrecord.gz")
    },
    **{
        f"holdout {ending}": _legs(_files(ending, holdout=0.2, **_TEXT), (2, {}))
        for ending in ("csv", "tar")
    },
    "the held-out part": _legs(
        _files("jsonl.zst", holdout=0.4, eval_interval=1, evaluate=True), (2, {})
    ),
    "truncated ids": _legs(_files("jsonl", **_length(16)), (3, {})),
    "truncated text": _legs(_files("csv", **_TEXT, **_length(16)), (3, {})),
    "truncated concatenated text": _legs(
        _files("csv", grain_packing_type="concat_then_split", **_TEXT), (3, {})
    ),
    "truncated rows of one document": _legs(
        {"mixture": {"a": {"path": str(DATA / "parquet"), "repetitions": 0.5}}, "packing": False},
        (3, {}),
    ),
    "truncated chats": _legs(_CHATS | _REPLIES_ONLY | _length(64), (2, {})),
    "truncated documents of a task": _legs(
        {"mixture": {"a": {"path": str(DATA / "jsonl"), "task": Doubled}}}, (3, {})
    ),
    "whole chats": _legs(
        _CHATS | _REPLIES_ONLY | _length(256) | {"use_truncation": False}, (1, {})
    ),
    "prepared text": _legs(_files("prepared", **_TEXT), (2, {})),
}
"""Later releases go on from these states to the same batches."""

_OWN_FILTER = {"a": {"path": str(DATA / "jsonl"), "filters": [["score", "<", 8]]}}
_FLOAT32 = _files("float32.parquet", use_truncation=False, **_least(0.7))
CORRECTED = {
    "both filters": _legs({"mixture": _OWN_FILTER, "use_truncation": False} | _least(2), (3, {})),
    "float32": _legs(_FLOAT32, (2, {})),
    "float32 through a change": _legs(_FLOAT32, (2, {}), (1, _length(24))),
    "a cache file": _legs(_files("saved_to_disk", use_truncation=False), (3, {})),
    "two BOS": _legs(_files("bos.jsonl", **_TEXT), (2, {})),
    "reasoning": _legs(
        _files(
            "reasoning.jsonl",
            train_data_columns="messages",
            chat_template=REASONING_TEMPLATE,
            global_batch_size=2,
        )
        | _TEXT
        | _REPLIES_ONLY
        | _length(256),
        (2, {}),
    ),
}
"""That commit gave wrong rows for these."""

PREPARE = [
    "dataset_type=grain",
    f"grain_train_files={DATA / 'csv'}",
    f"tokenizer_path={V1 / 'hf'}",
    "holdout=0.1",
    'train_filters=[[text, "!=", "#0#"]]',
]


def open_leg(keys):
    """Opens one part of a campaign.

    `joins` asks for windows that are joined when the rows grow, and `evaluate` for evaluation.
    """
    keys = dict(keys)
    layout_sizes = functools.partial(SMALL, window_rows=24) if keys.pop("joins", False) else SMALL
    evaluate = keys.pop("evaluate", False)
    with mock.patch("input_pipeline._src.stream.opening.LayoutSizes", layout_sizes):
        train, evaluation = iterators(**keys)
    return evaluation if evaluate else train


def marks_in(batches, keys):
    """Every id, or in text the number of every document."""
    ids = [
        id for batch in batches for id in batch["inputs"][batch["inputs_segmentation"] > 0].tolist()
    ]
    if "tokenizer_path" not in keys:
        return ids
    text = data.hf_reference(Path(keys["tokenizer_path"])).decode(ids)
    return [int(number) for number in re.findall(r"#(\d+)#", text)]


def _freeze(legs, is_corrected):
    state = None
    delivered = []
    for steps, keys in legs:
        batches = open_leg(keys)
        if state:
            batches.set_state(state)
        delivered += marks_in(take(batches, steps), keys)
        state = batches.get_state()
    if is_corrected:
        return {"state": state, "delivered": delivered}
    return {"state": state, "digests": digests(take(batches, FROZEN_STEPS))}


def _left_by_carried_states():
    """The documents that each state of `carried.json` had still to deliver."""
    left = {}
    for name, case in json.loads((V2 / "carried.json").read_text()).items():
        with tempfile.TemporaryDirectory() as folder:
            keys = corrected.CASES[name](Path(folder))
            train, _ = iterators(**keys)
            train.set_state(case["state"])
            left[name] = corrected.numbers_in(take(train), keys)
    return left


if __name__ == "__main__":
    from input_pipeline._src.commands import main

    with (V2 / "campaigns.json").open("x") as file:
        _write_data()
        assert main(["prepare", *PREPARE, "--output", str(DATA / "prepared")]) == 0
        frozen = {
            name: _freeze(legs, name in CORRECTED) for name, legs in (UNCHANGED | CORRECTED).items()
        }
        frozen["carried"] = _left_by_carried_states()
        file.write(
            "{\n"
            + ",\n".join(f'"{name}": {json.dumps(case)}' for name, case in frozen.items())
            + "\n}\n"
        )
