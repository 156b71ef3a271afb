"""`plan` and `estimate_steps` use the counts that `prepare` stored."""

import json
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline._src.commands import main
from input_pipeline._src.sources import Counts
from tests.preparing.support import batches_of, prepare, write_config
from tests.support.data import write


@pytest.fixture
def lengths():
    """Sorted, so that no few places are a fair sample."""
    rng = random.Random(0)
    return sorted(min(2 + int(rng.expovariate(1 / 12)), 100) for _ in range(3000))


@pytest.fixture
def prepared(tmp_path, lengths, small_windows):
    lines = [{"text": [5] * length, "is_long": length > 9} for length in lengths]
    config = write_config(
        tmp_path / "my.yml",
        grain_train_files=write(tmp_path / "a.jsonl", lines),
        tokenize_train_data=False,
        max_target_length=32,
    )
    return prepare(config, tmp_path / "out", "--keep-columns=is_long")


def test_plan_gives_the_exact_tokens_under_each_rule(tmp_path, prepared, lengths, capsys):
    def tokens(*keys):
        capsys.readouterr()
        assert main(["plan", prepared, *keys, "--json"]) == 0
        [source] = json.loads(capsys.readouterr().out)["sources"]
        return source["estimated_tokens"], source["tokens_are_exact"]

    assert tokens() == (sum(lengths), True)
    assert tokens("max_target_length=30", "packing=false") == (sum(lengths), True)
    assert tokens("long_records=truncate") == (sum(min(each, 32) for each in lengths), True)
    assert tokens("long_records=drop") == (sum(each for each in lengths if each <= 32), True)

    long_tokens = pytest.approx(sum(each for each in lengths if each > 9), rel=0.05)
    assert tokens("train_filters=[[is_long, ==, true]]") == (long_tokens, False)
    assert not tokens("long_records=truncate", "max_target_length=30")[1]
    assert not tokens(f"grain_train_files={tmp_path}/out/part-00001")[1]


def test_the_steps_are_exact_without_packing_and_near_with_it(prepared, lengths):
    def estimate(**keys):
        return ip.estimate_steps(ip.load_config(prepared, **keys))

    assert estimate(packing=False, long_records="truncate") == len(lengths) // 8
    short = [each for each in lengths if each <= 32]
    assert estimate(packing=False, long_records="drop") == math.ceil(len(short) / 8)
    assert estimate() == pytest.approx(len(batches_of(prepared)[0]), rel=0.02)


@given(st.lists(st.lists(st.integers(1, 300)), max_size=4), st.integers(0, 9))
def test_the_total_of_some_counts_is_that_of_all_their_documents(parts, power):
    counts = Counts.total(Counts.of_documents(np.array(part, np.int64), 2) for part in parts)
    counts = Counts.from_json(json.loads(json.dumps(counts.to_json())))
    everything = [length for part in parts for length in part]
    long = [length for length in everything if length > 2**power]
    assert (counts.documents, counts.bytes) == (len(everything), 2 * sum(everything))
    assert vars(counts.longer_than(2**power)) == {"documents": len(long), "tokens": sum(long)}
