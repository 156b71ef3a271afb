"""States of runs that the first release got wrong go on to the corrected rows, with every document once."""

import json
import os

import pytest

import input_pipeline as ip
from tests.frozen import corrected
from tests.frozen.corrected import numbers_in
from tests.support.data import id_documents, write
from tests.support.loading import digests, documents_of, iterator, load, take, through_json

FROZEN = json.loads((corrected.V1 / "corrected.json").read_text())


def resumed(state, keys):
    train = iterator(**keys)
    train.set_state(through_json(state))
    return train


@pytest.mark.parametrize("name", corrected.CASES)
def test_an_old_state_goes_on_to_the_corrected_rows_with_a_warning(tmp_path, caplog, name):
    keys, (state, delivered) = corrected.CASES[name](tmp_path), FROZEN[name].values()
    assert state["version"] == 1
    right = load(**keys)
    caplog.clear()
    train, states, batches = resumed(state, keys), [], []
    for batch in train:
        batches += take([batch])
        states.append(train.get_state())
    assert "upgrade notes" in caplog.text or "leaving out" in caplog.text
    assert sorted(numbers_in(batches, keys)) == sorted(set(numbers_in(right, keys)) - set(delivered))
    if name == "dpo":
        rows = [{row.tobytes() for batch in run for row in batch["chosen_ids"]} for run in (batches, right)]
        assert rows[0] - {bytes(128)} <= rows[1]
    elif "tokenizer_path" in keys or name in ("padding", "bytes"):
        assert set(documents_of(batches)) <= set(documents_of(right))
    else:
        assert min(id for piece in documents_of(batches) for id in piece) >= 1000
    for step in (0, 1):  # A state from the middle of the change resumes exactly.
        assert digests(take(resumed(states[step], keys))) == digests(batches[step + 1 :])
    assert {source["carried"] for source in states[-1]["sources"].values()} == {""}


def test_a_source_that_the_first_release_lost_at_a_renaming_finds_its_place(tmp_path):
    keys, (state, delivered) = corrected.renamed_at_weight_0(tmp_path, "new", 1), FROZEN["renamed"].values()
    assert sorted(delivered + numbers_in(take(resumed(state, keys)), keys)) == list(range(1000, 1240))


def test_an_old_state_still_refuses_a_rewritten_file(tmp_path):
    keys = corrected.CASES["padding"](tmp_path)
    text = (tmp_path / "a.jsonl").read_text()
    (tmp_path / "a.jsonl").write_text(text[:4096] + text[4096:].replace("[1", "[2"))
    with pytest.raises(ip.StateError, match="rewritten"):
        take(resumed(FROZEN["padding"]["state"], keys))


def test_a_file_that_links_lead_to_twice_is_read_once(tmp_path, caplog):
    write(tmp_path / "data" / "real" / "a.jsonl", documents := id_documents(40))
    write(tmp_path / "outside.jsonl", id_documents(5, first=900))
    expected = digests(load(tmp_path / "data"))
    for name, target in (("sibling", "real"), ("real/up", ".."), ("top", ".."), ("b.jsonl", "real/a.jsonl")):
        os.symlink(target, tmp_path / "data" / name)
    assert digests(batches := load(tmp_path / "data")) == expected
    assert sorted(documents_of(batches)) == documents and "a link leads to a second time" in caplog.text
