"""Runs `prepare`, and reads the documents that a config gives."""

import collections
import random
import sys
from pathlib import Path

import yaml

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support.data import text_documents, write_shards
from tests.support.loading import documents_of

ROOT = Path(__file__).parents[2]
WITH_SMALL_PARTS = [sys.executable, "-m", "tests.preparing.transforms"]
"""Starts `input-pipeline` with the parts of these tests."""


def records(count, first=0):
    """Texts with columns. Each text starts with its record's number."""
    rng = random.Random(first)
    return [
        {"text": text, "id": f"doc-{number}", "score": rng.randrange(10) / 10, "year": number % 7}
        for number, text in enumerate(text_documents(count, first), first)
    ]


def write_records(folder, ending, count, shards):
    """Writes `records` in several files. A `tf.Example` holds each number in a list."""
    lines = records(count)
    if ending in ("array_record", "tfrecord"):
        lines = [each | {"score": [each["score"]], "year": [each["year"]]} for each in lines]
    return write_shards(folder, ending, lines, shards)


def write_config(path, **keys):
    keys = {"global_batch_size": 8, "max_target_length": 64, "data_worker_processes": 0} | keys
    path.write_text(yaml.safe_dump(_plain(keys), sort_keys=False))
    return path


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value)
    return value


def prepare(config, output, *more, status=0):
    """Returns the path of the config that it writes."""
    assert main(["prepare", str(config), f"--output={output}", *map(str, more)]) == status
    return f"{output}/config.yml"


def batches_of(config, **keys):
    """Returns all the batches of training, and those of evaluation."""
    sides = []
    for batches in ip.create_host_iterator(ip.load_config(config, **keys)):
        if batches is None:
            sides.append([])
            continue
        with batches:
            sides.append(list(batches))
    return sides


def documents(config, **keys):
    """Returns how often each document comes in training, and in evaluation."""
    return [collections.Counter(documents_of(each)) for each in batches_of(config, **keys)]


def files_in(folder):
    """Returns all that a folder holds. Its own path, which the config has, is left out."""
    return {
        str(path.relative_to(folder)): path.read_bytes().replace(str(folder).encode(), b"")
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file()
    }
