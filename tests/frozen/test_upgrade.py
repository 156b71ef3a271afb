"""States of runs that a release got wrong go on to the corrected rows.

A window whose rows differ now is delivered again. So nothing is skipped, and the repeats are told.
"""

import collections
import json
import os

import pytest

import input_pipeline as ip
from tests.frozen import campaigns, corrected
from tests.frozen.corrected import numbers_in
from tests.support.data import id_documents, write
from tests.support.loading import digests, documents_of, iterator, load, take, through_json

FROZEN = json.loads((corrected.V1 / "corrected.json").read_text())
CARRIED = json.loads((campaigns.V2 / "carried.json").read_text())
CAMPAIGNS = json.loads((campaigns.V2 / "campaigns.json").read_text())


def resumed(state, keys):
    train = iterator(**keys)
    train.set_state(through_json(state))
    return train


def check_nothing_is_skipped(train, delivered, right, marks_in, caplog, passed_over=()):
    """Runs to the end, and checks that no mark is missing.

    `right` are the marks of a whole new run, and `marks_in` finds those of some batches.
    `passed_over` are marks that the release may have left out before it saved the state.
    """
    states = []
    batches = []
    for batch in train:
        batches += take([batch])
        states.append(train.get_state())
    given = collections.Counter(marks_in(batches))
    assert set(right) - set(delivered) - set(passed_over) <= set(given)
    assert given <= collections.Counter(right)
    repeated_rows = train.stats()["rows_repeated"]
    assert bool(repeated_rows) == ("come again" in caplog.text)
    if not repeated_rows:
        assert not set(given) & set(delivered)
    for step in (0, 1):  # A state from the middle of that resumes exactly.
        train.set_state(through_json(states[step]))
        assert digests(take(train)) == digests(batches[step + 1 :])
    return batches


@pytest.mark.parametrize("name", corrected.CASES)
def test_a_state_of_format_1_goes_on_to_the_corrected_rows(tmp_path, caplog, name):
    keys = corrected.CASES[name](tmp_path)
    state, delivered = FROZEN[name].values()
    assert state["version"] == 1
    right = load(**{"use_truncation": True} | keys)
    batches = check_nothing_is_skipped(
        resumed(state, keys),
        delivered,
        numbers_in(right, keys),
        lambda batches: numbers_in(batches, keys),
        caplog,
    )
    if name == "dpo":
        rows = [
            {row.tobytes() for batch in run for row in batch["chosen_ids"]}
            for run in (batches, right)
        ]
        assert rows[0] - {bytes(128)} <= rows[1]
    elif "tokenizer_path" in keys or name in ("padding", "bytes"):
        assert set(documents_of(batches)) <= set(documents_of(right))
    else:
        assert min(id for piece in documents_of(batches) for id in piece) >= 1000


@pytest.mark.parametrize("name", CARRIED)
def test_a_state_of_format_2_from_the_middle_of_a_correction_skips_nothing(tmp_path, caplog, name):
    keys = corrected.CASES[name](tmp_path)
    right = numbers_in(load(**keys, use_truncation=True), keys)
    delivered = set(right) - set(CAMPAIGNS["carried"][name])
    train = resumed(CARRIED[name]["state"], keys)
    check_nothing_is_skipped(
        train, delivered, right, lambda batches: numbers_in(batches, keys), caplog
    )


@pytest.mark.parametrize("name", campaigns.CORRECTED)
def test_a_state_of_format_2_goes_on_to_the_corrected_rows(caplog, name):
    _, keys = campaigns.CORRECTED[name][-1]
    state, delivered = CAMPAIGNS[name].values()
    with campaigns.open_leg(keys) as train:
        right = campaigns.marks_in(take(train), keys)
        train.set_state(state)
        on_the_border = [
            id
            for record in campaigns.numbered_records()
            if record["score"] == 7
            for id in record["text"]
        ]
        passed_over = on_the_border if name.startswith("float32") else []
        batches = check_nothing_is_skipped(
            train,
            delivered,
            right,
            lambda batches: campaigns.marks_in(batches, keys),
            caplog,
            passed_over,
        )
    assert not passed_over or set(passed_over) & set(campaigns.marks_in(batches, keys))


def test_a_run_that_truncated_by_default_goes_on_so_until_a_key_says_otherwise(caplog):
    _, keys = campaigns.UNCHANGED["truncated ids"][-1]
    state = CAMPAIGNS["truncated ids"]["state"]
    with campaigns.open_leg(keys) as train:
        for _ in range(2):
            caplog.clear()
            train.set_state(state)
            before = train.stats()["tokens_truncated"]
            take(train, 2)
            assert "long_records=auto" in caplog.text and train.stats()["tokens_truncated"] > before
            state = train.get_state()
    with campaigns.open_leg(keys | {"long_records": "auto"}) as train:
        train.set_state(state)
        before = train.stats()["tokens_truncated"]
        take(train, 1)
        state = train.get_state()
    with campaigns.open_leg(keys) as train:
        train.set_state(state)
        take(train)
        assert train.stats()["tokens_truncated"] == before
        assert train.stats()["documents"] == campaigns.RECORDS


def test_a_state_of_format_2_refuses_another_tokenizer_and_new_arguments_for_its_template():
    _, keys = campaigns.UNCHANGED["truncated chats"][-1]
    other_template = {"chat_template": corrected.WITH_CALLS}
    for change in ({"chat_template_kwargs": {"bos_token": "<|im_end|>"}}, other_template):
        with pytest.raises(ip.StateError, match="chat template or chat_template_kwargs"):
            campaigns.open_leg(keys | change).set_state(CAMPAIGNS["truncated chats"]["state"])


def test_a_source_that_the_first_release_lost_at_a_renaming_finds_its_place(tmp_path):
    keys, (state, delivered) = (
        corrected.renamed_at_weight_0(tmp_path, "new", 1),
        FROZEN["renamed"].values(),
    )
    assert sorted(delivered + numbers_in(take(resumed(state, keys)), keys)) == list(
        range(1000, 1240)
    )


def test_a_window_that_differs_under_the_same_revision_is_refused(tmp_path):
    keys = corrected.CASES["padding"](tmp_path)
    train = resumed(FROZEN["padding"]["state"], keys)
    take(train, 1)
    while not corrected.is_inside_a_window(train.get_state()):
        take(train, 1)
    text = (tmp_path / "a.jsonl").read_text()
    (tmp_path / "a.jsonl").write_text(text[:4096] + text[4096:].replace("[1", "[2"))
    with pytest.raises(ip.StateError, match="rewritten"):
        take(resumed(train.get_state(), keys))


def test_a_file_that_links_lead_to_twice_is_read_once(tmp_path, caplog):
    documents = id_documents(40)
    write(tmp_path / "data" / "real" / "a.jsonl", documents)
    write(tmp_path / "outside.jsonl", id_documents(5, first=900))
    expected = digests(load(tmp_path / "data"))
    for name, target in (
        ("sibling", "real"),
        ("real/up", ".."),
        ("top", ".."),
        ("b.jsonl", "real/a.jsonl"),
    ):
        os.symlink(target, tmp_path / "data" / name)
    batches = load(tmp_path / "data")
    assert digests(batches) == expected
    assert sorted(documents_of(batches)) == documents
    assert "a link leads to a second time" in caplog.text
