"""States and prepared data of each format version, with digests of the batches that follow them.

A version's folder never changes once it is released. `python -m tests.frozen` writes the
folder of a new version.
"""

import functools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

from input_pipeline._src.state.codec import VERSION
from tests.presets.test_fixed_rows import write_olmo
from tests.sources.test_catalogues import write_tfds
from tests.support import data
from tests.support.loading import SMALL, digests, iterator, take

HERE = Path(__file__).parent
# Prepared data has its fixtures in `prepared` in this folder, and in `prepared-2` in `HERE`.
DATA = HERE / "v1" / "data"
ENDINGS = [
    "array_record",
    "tfrecord",
    "tfrecord.gz",
    "parquet",
    "arrow",
    "jsonl",
    "jsonl.gz",
    "jsonl.zst",
    "bin",
    "npy",
]
BEFORE = 3  # batches before a state is saved
AFTER = 12  # batches frozen after it


def counted_documents(count):
    """Ids from arithmetic alone, so that a large data set need not be stored."""
    return [
        [(i * 7919 + j * j * 31) % 50000 for j in range(20 + i * i % 613)] for i in range(count)
    ]


def write_large(folder):
    """Writes many bundles at the usual sizes, in the formats whose bytes no library decides."""
    documents = counted_documents(12000)
    for ending in ("jsonl", "bin"):
        data.write_shards(folder / ending, ending, documents, 5)
    write_olmo(folder, np.arange(32 * 300).reshape(300, 32) ** 2 // 900 % 50000, 32)
    write_tfds(folder, "tfrecord")


def resolve(keys, large):
    return json.loads(json.dumps(keys).replace("$DATA", str(DATA)).replace("$LARGE", str(large)))


def cases():
    text = {"tokenizer_path": "$DATA/tokenizer.model"}
    chat = {"tokenizer_path": "$DATA/hf", "max_target_length": 128}
    chat |= {"long_records": "truncate"}
    found = {ending: {"files": f"$DATA/{ending}", "mmap_eod_id": data.EOD} for ending in ENDINGS}
    moving = {
        "a": {"path": "$DATA/jsonl", "weight": {0: 1, 9: 0.1}},
        "b": {"path": "$DATA/parquet", "weight": 0.37},
    }
    blend = {
        "a": {"path": "$DATA/jsonl.gz", "repetitions": 0.7},
        "b": {"path": "$DATA/tfrecord", "repetitions": 1.5},
    }
    fim = {"rate": 0.7, "spm_rate": 0.5, "tokens": [3, 4, 5]}
    found |= {
        "txt": {"files": "$DATA/txt", "use_truncation": False, **text},
        "prepared": {"files": "$DATA/prepared", **text},
        "global": {"files": "$DATA/array_record", "data_shuffle": "global"},
        "unshuffled": {
            "files": "$DATA/jsonl",
            "enable_data_shuffling": False,
            "grain_packing_type": "concat_then_split",
        },
        "mixture": {
            "mixture": moving,
            "mixture_interpolation": "linear",
            "stop_criterion": "cycle_forever",
        },
        "documents": {"files": "$DATA/jsonl,0.3;$DATA/bin,0.7"},
        "blend": {"mixture": blend},
        "fim": {"mixture": {"a": {"path": "$DATA/txt", "fim": fim}}, **text},
        "lengths": {"mixture": {"a": {"path": "$DATA/jsonl", "min_tokens": 5, "max_tokens": 20}}},
        "small first windows": {"files": "$DATA/jsonl", "sizes": {"first_window_divisor": 3}},
        "sft": {
            "files": "$DATA/chat.jsonl",
            "train_data_columns": ["prompt", "completion"],
            "use_sft": True,
            **chat,
        }
        | {"sft_train_on_completion_only": True},
        "dpo": {
            "files": "$DATA/chat.jsonl",
            "train_data_columns": ["prompt", "completion"],
            "use_dpo": True,
            **chat,
        }
        | {"packing": False},
    }
    large = {"max_target_length": 2048, "global_batch_size": 96}
    found |= _changed_cases(found) | _maxtext_cases(found)
    return found | {
        f"large {ending}": {"files": f"$LARGE/{ending}", **large} for ending in ("jsonl", "bin")
    }


def _changed_cases(cases):
    """`before` has the keys of an earlier part of the run, and `weights` goes to `set_weights`."""
    return {
        "longer rows": cases["jsonl"]
        | {"max_target_length": 48, "before": {"max_target_length": 32}},
        "shorter rows": cases["npy"]
        | {"max_target_length": 24, "before": {"max_target_length": 32}},
        "another rule": cases["parquet"]
        | {"long_records": "drop", "max_target_length": 16, "before": {"long_records": "split"}},
        "steered": cases["mixture"] | {"weights": {"a": 1, "b": 3}},
        **{
            f"holdout {name}": cases[name] | {"holdout": 0.2}
            for name in ("jsonl", "jsonl.gz", "parquet", "npy")
        },
        "slice": cases["tfrecord"] | {"train_split": "train[15%:]"},
    }


def _maxtext_cases(cases):
    blend = "$LARGE/cache|$DATA/bin,0.6;$LARGE/cache|$LARGE/bin,0.4"
    olmo = {"olmo_index_path": "$LARGE/index.json", "olmo_path_remap_from": "gs://elsewhere"}
    mlperf = {
        "dataset_path": "$LARGE",
        "dataset_name": "sample:1.0.0",
        "tokenizer_path": "$DATA/tokenizer.model",
    }
    diffusion = {
        "training_objective": "block_diffusion",
        "block_diffusion_mask_id": 9,
        "causal_block_size": 8,
    }
    return {
        "mmap_npy": {
            "files": blend,
            "grain_file_type": "mmap_npy",
            "mmap_eod_id": data.EOD,
            "steps": 90,
        },
        "olmo_grain": olmo | {"dataset_type": "olmo_grain", "olmo_path_remap_to": "$LARGE"},
        "c4_mlperf": mlperf
        | {"dataset_type": "c4_mlperf", "tokenize_train_data": False, "vocab_size": 50000},
        "diffusion": cases["jsonl"] | diffusion | {"packing": False},
        "prepared chats": cases["sft"] | {"files": "$DATA/../../prepared-2"},
    }


def freeze(scratch):
    folder = HERE / f"v{VERSION}"
    folder.mkdir()
    write_large(scratch)
    frozen = {}
    for name, keys in cases().items():
        before = keys.pop("before", {})
        weights = keys.pop("weights", None)
        # Small windows make the small data reach every rule. A state carries its sizes, so a test
        # that resumes it needs no patch.
        sizes = SMALL.func if name.startswith("large") else SMALL
        sizes = functools.partial(sizes, **keys.pop("sizes", {}))
        with mock.patch("input_pipeline._src.stream.opening.LayoutSizes", sizes):
            earlier = iterator(**resolve(keys | before, scratch))
            train = iterator(**resolve(keys, scratch))
        take(earlier, BEFORE - 1)
        train.set_state(earlier.get_state())
        if weights:
            train.set_weights(weights)
        take(train, 1)
        frozen[name] = {
            "keys": keys,
            "state": train.get_state(),
            "digests": digests(take(train, AFTER)),
        }
    _write(folder / "cases.json", frozen)
    shutil.rmtree(scratch)


def _write(path, cases):
    lines = [f'"{name}": {json.dumps(case)}' for name, case in cases.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
