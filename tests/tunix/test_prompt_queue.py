"""The queue of prompts before a learner. These tests need no Tunix."""

import itertools

import pytest

import input_pipeline as ip
from input_pipeline._src.tunix.prompts import EvaluationPrompts, TrainingPrompts
from tests.support import data
from tests.support.loading import config_for, through_json

KEPT = [n for n in range(43) if n % 3]


@pytest.fixture
def make(tmp_path, hf_tokenizer):
    """Makes an iterator whose batches have empty rows, since a third of its prompts is excluded."""
    records = [{"prompt": f"q{n}", "id": str(n), "tests": [n] * (n % 4)} for n in range(43)]
    (tmp_path / "ids.txt").write_text("".join(f"{n}\n" for n in range(0, 43, 3)))
    keys = {
        "mixture": {"a": {"path": data.write(tmp_path / "a.jsonl", records), "task": "prompts"}},
        "train_exclude": {"column": "id", "values": str(tmp_path / "ids.txt")},
        "tokenizer_path": hf_tokenizer,
        "extra_columns": ["id", "tests"],
        "max_target_length": 64,
        "global_batch_size": 6,
    }
    return lambda **more: ip.create_host_iterator(config_for(**keys | more))[0]


def ids_in(batches):
    return [int(id) for batch in batches for id in batch["id"]]


def restored(iterator, place):
    iterator.set_state(through_json(place.state))
    prompts = TrainingPrompts(iterator)
    prompts.read_again(*through_json(place.metadata).values())
    return prompts


def test_every_batch_is_full_and_only_the_last_repeats_a_prompt(make):
    batches = list(TrainingPrompts(make()))
    assert [len(batch["prompts"]) for batch in batches] == [6] * 5
    ids = ids_in(batches)
    assert sorted(ids[:28]) == KEPT and ids[28:] == ids[24:26]
    assert [each for batch in batches for each in batch["tests"]] == [[n] * (n % 4) for n in ids]


def test_drop_remainder_also_drops_what_the_gaps_leave_over(make, caplog):
    real = sum(int(batch["prompt_mask"].max(axis=1).sum()) for batch in make(drop_remainder=True))
    assert real % 6
    ids = ids_in(TrainingPrompts(make(drop_remainder=True), drop_remainder=True))
    assert len(ids) == len(set(ids)) == real - real % 6
    assert f"dropping the last {real % 6} prompts" in caplog.text


def test_evaluation_has_each_prompt_once_in_every_pass(make):
    assert sorted(ids_in(EvaluationPrompts(make()))) == KEPT


def test_it_resumes_after_any_micro_batch(make):
    unbroken = TrainingPrompts(make())
    places = []
    ids = []
    for batch in unbroken.micro_batches(unbroken, 2):
        ids += ids_in([batch])
        places.append(unbroken.place())
    for count, place in enumerate(places, 1):
        resumed = restored(make(), place)
        expected = ids[2 * count : len(KEPT)]
        later = ids_in(resumed.micro_batches(resumed, 2))
        assert later[: len(expected)] == expected and set(later) == set(expected)


def test_another_batch_size_is_refused_while_prompts_wait(make):
    prompts = TrainingPrompts(make())
    list(itertools.islice(prompts.micro_batches(prompts, 2), 1))
    with pytest.raises(ip.StateError, match="in the middle of a batch"):
        restored(make(global_batch_size=12), prompts.place())
