"""Runs that the first release got wrong, with states that it saved in the middle of them.

That release wrote them to `v1/corrected.json`, with `python -m tests.frozen.corrected`. Every
document carries a number.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import grain
import numpy as np

from tests.support import data
from tests.support.loading import SMALL, iterator, take

V1 = Path(__file__).parent / "v1"
COUNT = 120
BEFORE = 3
WITH_CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STOPS_ON_NEXT_TURN = (
    "{% for m in messages %}{{ eos_token if m.role == 'user' else '<|im_start|>' }}"
    "{{ m.content }}{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt }}"
)


def _texts(folder, record, **keys):
    files = data.write(
        folder / "a.jsonl", [record(f"#{i}#", "x" * (i * i % 23)) for i in range(COUNT)]
    )
    return {
        "files": files,
        "tokenizer_path": str(V1 / "data" / "hf"),
        "max_target_length": 64,
        "global_batch_size": 3,
    } | keys


def _chats(folder, reply, template=WITH_CALLS, question=lambda number, text: number):
    def record(number, text):
        return {
            "messages": [
                {"role": "user", "content": question(number, text)},
                {"role": "assistant", **reply(text)},
            ]
        }

    keys = {
        "use_sft": True,
        "sft_train_on_completion_only": True,
        "train_data_columns": "messages",
        "max_target_length": 128,
    }
    return _texts(folder, record, chat_template=template, **keys)


def _call(text):
    return {
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": json.dumps({"a": text})}}],
    }


def _without_named_specials(folder):
    tokenizer = folder / "hf"
    tokenizer.mkdir()
    shutil.copy(V1 / "data" / "hf" / "tokenizer.json", tokenizer)
    text = (tokenizer / "tokenizer.json").read_text()
    (tokenizer / "tokenizer.json").write_text(text.replace("<s>", "<start>"))
    (tokenizer / "config.json").write_text('{"bos_token_id": 263}')
    return _texts(folder, lambda number, text: number + text) | {"tokenizer_path": str(tokenizer)}


def _padded(folder, **keys):
    """Here every id is a number, and a long document has several."""
    records = []
    first = 1000
    while first < 1000 + COUNT * 4:
        size = min(1 + first * first % 23, 1000 + COUNT * 4 - first)
        ids = [*range(first, first + size), *[0] * (24 - size)]
        records.append({"input_ids": ids, "attention_mask": [int(id > 0) for id in ids]})
        first += size
    return {
        "files": data.write(folder / "a.jsonl", records),
        "train_data_columns": "input_ids",
    } | keys


def _flat(folder, head=b"", beside=b""):
    (folder / "train.bin").write_bytes(
        head + np.arange(1000, 1000 + COUNT * 4, dtype="<u2").tobytes()
    )
    if beside:
        (folder / "meta.pkl").write_bytes(beside)
    return {
        "files": str(folder),
        "grain_file_type": "npy",
        "token_dtype": "uint16",
        "global_batch_size": 1,
    }


def _two_token_files(folder):
    ids = np.arange(1000, 1000 + COUNT * 4)
    short = data.write(folder / "4.bin", ids[:240].reshape(-1, 4))
    long = data.write(folder / "40.bin", ids[240:].reshape(-1, 40))
    return {
        "files": f"{short},1;{long},1",
        "stop_criterion": "all_datasets_exhausted",
        "global_batch_size": 1,
    }


class Measure(grain.transforms.Map):
    def map(self, record):
        return {"text": [record["number"], *[7] * len(record["blob"])]}


def _blobs(folder):
    records = [{"number": 1000 + i, "blob": "é".encode() * (i % 7)} for i in range(COUNT)]
    return {
        "files": grain.MapDataset.source(records),
        "train_transforms": [Measure()],
        "global_batch_size": 1,
        "max_target_length": 16,
    }


CASES = {
    "tool calls": lambda f: _chats(f, _call),
    "no stop token": lambda f: _chats(f, lambda text: {"content": f"{text}."}, STOPS_ON_NEXT_TURN),
    "prompts longer than a row": lambda f: _chats(
        f, lambda text: {"content": "a"}, question=lambda n, t: n + t * 9
    ),
    "dpo": lambda f: _texts(
        f,
        lambda number, text: {"p": number, "c": text, "r": "no"},
        use_dpo=True,
        packing=False,
        train_data_columns=["p", "c", "r"],
    ),
    "bos in config.json": _without_named_specials,
    "padding": _padded,
    "padding, cut": lambda f: _padded(f, max_target_length=10, use_truncation=False),
    "padding, concatenated": lambda f: _padded(
        f, grain_packing_type="concat_then_split", global_batch_size=3
    ),
    "llm.c": lambda f: _flat(
        f, head=np.array([20240520, 1, COUNT * 4, *[0] * 253], "<i4").tobytes()
    ),
    "meta.pkl": lambda f: _flat(f, beside=b"\1\0" * 200),
    "weights over token files": _two_token_files,
    "bytes": _blobs,
}


def numbers_in(batches, keys):
    if "tokenizer_path" not in keys:
        return [
            id
            for batch in batches
            for id in batch["inputs"].ravel().tolist()
            if 1000 <= id < 1000 + COUNT * 4
        ]
    decode = data.hf_reference(Path(keys["tokenizer_path"])).decode
    rows = (row for batch in batches for row in batch.get("inputs", batch.get("prompt_ids")))
    return [int(number) for row in rows for number in re.findall(r"#(\d+)#", decode(row.tolist()))]


def renamed_at_weight_0(folder, name, weight):
    first = data.write(folder / "0.jsonl", data.id_documents(COUNT, 0))
    second = data.write(folder / "1.jsonl", data.id_documents(COUNT, COUNT))
    mixture = {name: {"path": first, "weight": weight}, "other": {"path": second, "weight": 1}}
    return {"mixture": mixture, "stop_criterion": "all_datasets_exhausted"}


def is_inside_a_window(state):
    return any(
        not cursor.endswith(".0")
        for each in state["sources"].values()
        for cursor in each["cursors"].split()
    )


def _freeze(*legs):
    state = None
    numbers = []
    for keys in legs:
        with mock.patch("input_pipeline._src.stream.opening.LayoutSizes", SMALL):
            train = iterator(**keys)
        if state:
            train.set_state(state)
        numbers += numbers_in(take(train, BEFORE), keys)
        while not is_inside_a_window(train.get_state()):
            numbers += numbers_in(take([next(train)]), keys)
        state = train.get_state()
    return {"state": state, "delivered": numbers}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, (V1 / "corrected.json").open("x") as file:
        frozen = {
            name: _freeze(case(Path(tempfile.mkdtemp(dir=scratch)))) for name, case in CASES.items()
        }
        frozen["renamed"] = _freeze(
            *(renamed_at_weight_0(Path(scratch), *leg) for leg in (("old", 1), ("new", 0)))
        )
        lines = [f'"{name}": {json.dumps(case)}' for name, case in frozen.items()]
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
