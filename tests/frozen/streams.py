"""Runs at the usual sizes, whose batches from step 0 and from saved states are frozen.

The release that `v1/streams.json` describes wrote it, with `python -m tests.frozen.streams`.
"""

import json
import tempfile
from pathlib import Path

import grain

from tests.frozen import generated
from tests.support.data import CHAT_TEMPLATE
from tests.support.loading import digests, iterators, take

V1 = Path(__file__).parent / "v1"
STEPS = 8  # unless a case gives its own; None runs to the end


class Short(grain.transforms.Filter):
    def filter(self, record):
        return len(record["text"]) < 400


class Backwards(grain.transforms.Map):
    def map(self, record):
        return {"text": record["text"][::-1]}


class Tagged(grain.transforms.RandomMap):
    def random_map(self, record, rng):
        return {"text": [*record["text"], int(rng.bit_generator.random_raw() % 1000)]}


def _counted(name, **keys):
    return {"files": f"counted://{name}", "token_dtype": "uint16"} | keys


def _pair(folders, first=1, second=1, key="weight", **keys):
    sources = {
        "a": {"path": folders["array_record"], key: first},
        "b": {"path": folders["bin"], key: second},
    }
    return {"mixture": sources, "global_batch_size": 192, "steps": None} | keys


def _parquet(folders, count, **keys):
    files = sorted(map(str, Path(folders["parquet"]).iterdir()))[:count]
    return {
        "files": files,
        "tokenizer_path": str(V1 / "data" / "tokenizer.model"),
        "max_target_length": 512,
    } | keys


def _chats(folders, *columns, **keys):
    found = {
        "files": folders["chats"],
        "train_data_columns": list(columns),
        "max_target_length": 128,
    }
    return found | ({} if "p" in columns else {"tokenizer_path": str(V1 / "data" / "hf")}) | keys


def _nested(folders):
    group = {
        "x": {"path": folders["tfrecord"], "weight": {0: 1, 5: 4}},
        "y": {"path": folders["bin"], "weight": 2},
    }
    return {
        "group": {"mixture": group, "weight": {0: 0.2, 3: 1, 7: 0.1}},
        "late": {"path": folders["array_record"], "weight": lambda step: 0.37 * (step > 1)},
    }


_EVALUATION = {
    "files": "counted://1x1",
    "token_dtype": "uint16",
    "eval_interval": 1,
    "evaluate": True,
    "steps": None,
}
_RAMP = {
    "per_device_batch_size_start": 2,
    "per_device_batch_size_increment": 7,
    "global_rampup_samples": 150,
}
CASES = {
    **{
        name: lambda f, name=name: {"files": f[name]}
        for name in ("jsonl", "tfrecord", "array_record", "bin", "arrow")
    },
    "another seed": lambda f: {
        "files": f["bin"],
        "data_shuffle_seed": 12345,
        "num_epoch": 2,
        "global_batch_size": 300,
    },
    "cut documents": lambda f: {
        "files": f["tfrecord"],
        "max_target_length": 256,
        "use_truncation": False,
    },
    "concatenated": lambda f: {"files": f["tfrecord"], "grain_packing_type": "concat_then_split"},
    "few segments": lambda f: {
        "files": f["tfrecord"],
        "max_segments_per_seq": 3,
        "mask_document_boundaries": False,
    },
    "unshuffled": lambda f: {"files": f["array_record"], "enable_data_shuffling": False},
    "tiny files": lambda f: {"files": f["tiny"], "global_batch_size": 16},
    "many compressed files": lambda f: {"files": f["many_gz"], "global_batch_size": 16},
    "one compressed file": lambda f: {"files": f["one_gz"], "global_batch_size": 32, "steps": None},
    "part of a compressed file": lambda f: {
        "mixture": {"a": {"path": f["many_gz"], "repetitions": 0.4}},
        "global_batch_size": 4,
        "steps": None,
    },
    "256 parquet files": lambda f: _parquet(f, 256),
    "257 parquet files": lambda f: _parquet(f, 257),
    "many large files": lambda f: _counted("2000x8"),
    "huge files": lambda f: _counted("4x64000"),
    "large batches": lambda f: _counted("40x100", max_target_length=256, global_batch_size=256),
    "long rows": lambda f: _counted("3x10", max_target_length=8192, global_batch_size=8),
    "very long rows": lambda f: _counted("2x10", max_target_length=65536, global_batch_size=4),
    "evaluation": lambda f: (
        _EVALUATION | {"grain_eval_files": f["tfrecord"], "global_batch_size": 128}
    ),
    "evaluation sets": lambda f: (
        _EVALUATION
        | _pair(
            f,
            files="",
            eval_sets={"x": f["tfrecord"], "y": f["bin"]},
            eval_steps=6,
            add_source_column=True,
        )
    ),
    "ramp-up": lambda f: {"files": f["bin"], "enable_rampup_batch_size": True, "steps": 16} | _RAMP,
    "skipped steps": lambda f: {"files": f["bin"], "skip_steps": [[0, 0], [3, 6]]},
    "transforms": lambda f: {
        "files": f["tfrecord"],
        "train_transforms": [Short(), Backwards(), Tagged()],
    },
    "map dataset": lambda f: {"files": grain.MapDataset.range(5000).map(generated.ids)},
    "global shuffle": lambda f: {"files": f["bin"], "data_shuffle": "global"},
    "sft": lambda f: _chats(f, "messages", use_sft=True, sft_train_on_completion_only=True),
    "sft with a date": lambda f: _chats(
        f, "messages", use_sft=True, chat_template="{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE
    ),
    "dpo on ids": lambda f: _chats(f, "p", "c", "r", use_dpo=True, packing=False),
    "dpo on texts": lambda f: _chats(f, "chosen", "rejected", use_dpo=True, packing=False),
    "tiktoken": lambda f: {
        "files": f"{f['tiktoken']}/*.txt",
        "tokenizer_path": f"{f['tiktoken']}/ranks",
        "tokenizer_type": "tiktoken",
        "use_truncation": False,
        "global_batch_size": 16,
        "steps": None,
    },
    "nested weights": lambda f: {"mixture": _nested(f), "global_batch_size": 20, "steps": 16},
    "linear weights": lambda f: {"mixture": _nested(f), "mixture_interpolation": "linear"},
    "weights by documents": lambda f: {"files": f"{f['tfrecord']},0.3;{f['bin']},0.7"},
    "first exhausted": lambda f: _pair(f, 2, 1),
    "stop first": lambda f: _pair(f, 1, 3, end_of_data="stop_first"),
    "all exhausted": lambda f: _pair(
        f, 2, 1, stop_criterion="all_datasets_exhausted", drop_remainder=True
    ),
    "cycle until": lambda f: _pair(f, 1, 1, stop_criterion="cycle_until_all_datasets_exhausted"),
    "cycle for ever": lambda f: _pair(f, 3, 1, stop_criterion="cycle_forever", steps=12),
    "padding batches": lambda f: _pair(f, 3, 1, generate_padding_batch_train=True, steps=9),
    "repetitions": lambda f: _pair(f, 1.5, 0.25, "repetitions"),
    "a small fraction": lambda f: {
        "mixture": {
            "a": {"path": "counted://2x10", "repetitions": 0.02},
            "b": {"path": "counted://1x3", "repetitions": 1},
        },
        "token_dtype": "uint16",
    },
    "a second pass": lambda f: _pair(f, 2, 1, second_pass=True),
    "synthetic": lambda f: {"dataset_type": "synthetic"},
}


def start(name, folders, as_released=False):
    """A case's iterator, and how many batches of it are frozen.

    With `as_released`, it sets the keys that were then the default. A run from a state needs none.
    """
    keys = {"max_target_length": 2048, "global_batch_size": 64} | CASES[name](folders)
    if as_released:
        keys.setdefault("use_truncation", True)
        keys.setdefault("data_shuffle", "stream")
    steps = keys.pop("steps", STEPS)
    evaluate = keys.pop("evaluate", False)
    second_pass = keys.pop("second_pass", False)
    train, evaluation = iterators(**keys)
    batches = evaluation if evaluate else train
    if second_pass:
        take(batches)
        batches.reset()
    return batches, steps


def _freeze(name, folders):
    batches, steps = start(name, folders)
    states = [batches.get_state()]
    found = []
    while len(found) != steps:
        batch = next(batches, None)
        if batch is None:
            break
        found += digests(take([batch]))
        states.append(batches.get_state())
    return {"digests": found, "states": {step: states[step] for step in (1, len(found) // 2)}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, (V1 / "streams.json").open("x") as file:
        frozen = {name: _freeze(name, generated.Folders(Path(scratch))) for name in CASES}
        lines = [f'"{name}": {json.dumps(case)}' for name, case in frozen.items()]
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
