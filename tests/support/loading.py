"""Runs the pipeline in this process, and takes batches apart."""

import collections
import functools
import hashlib
import itertools
import json

import numpy as np

import input_pipeline as ip
from input_pipeline._src.sources.layout import LayoutSizes

SMALL = functools.partial(
    LayoutSizes, block_tokens=64, window_blocks=3, window_rows=4, open_bundles=4, buffer_windows=6
)
"""Cuts a few hundred short documents into many bundles and windows."""
DEFAULTS = {
    "dataset_type": "grain",
    "global_batch_size": 8,
    "max_target_length": 32,
    "tokenize_train_data": False,
}


def config_for(files="", **keys):
    tokenized = "tokenizer_path" in keys
    defaults = DEFAULTS | {
        "grain_train_files": files,
        "tokenize_train_data": tokenized,
        "tokenize_eval_data": tokenized,
    }
    return ip.Config(**defaults | keys)


def iterators(files="", **keys):
    config = config_for(files, **keys)
    return ip.create_data_iterator(config, ip.create_mesh(config))


def iterator(files="", **keys):
    return iterators(files, **keys)[0]


def take(batches, count=None):
    return [
        {name: np.asarray(column) for name, column in b.items()}
        for b in itertools.islice(batches, count)
    ]


def skip(batches, count):
    collections.deque(itertools.islice(batches, count), 0)


def load(files="", **keys):
    with iterator(files, **keys) as train:
        return take(train)


def rows_of(batches):
    """Each row that is not empty, as a list of its segments."""
    rows = []
    for batch in batches:
        for ids, segments in zip(batch["inputs"], batch["inputs_segmentation"], strict=True):
            if segments.max() > 0:
                numbers = range(1, segments.max() + 1)
                rows.append([tuple(ids[segments == number].tolist()) for number in numbers])
    return rows


def documents_of(batches):
    return [document for row in rows_of(batches) for document in row]


def digests(batches):
    return [
        hashlib.sha256(b"".join(b[name].tobytes() for name in sorted(b))).hexdigest()[:16]
        for b in batches
    ]


def through_json(state):
    return json.loads(json.dumps(state))


def check_resume_at_every_step(make, ahead=3):
    """Restores every state of a run into another iterator, and returns the unbroken batches."""
    with make() as unbroken, make() as resumed:
        states = [unbroken.get_state()]
        batches = []
        for batch in unbroken:
            batches += take([batch])
            states.append(unbroken.get_state())
        expected = digests(batches)
        for step, state in enumerate(states):
            resumed.set_state(through_json(state))
            assert resumed.get_state() == state
            count = None if step % 10 == 0 else ahead
            assert digests(take(resumed, count)) == expected[step:][:count], (
                f"resumed at step {step}"
            )
            if count and step + count < len(states):
                assert resumed.get_state() == states[step + count]
    return batches
