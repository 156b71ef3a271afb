"""`min_tokens` and `max_tokens`, and sources whose tasks have different fields."""

import numpy as np
import pytest

import input_pipeline as ip
from tests.support import data
from tests.support.hosts import run_hosts, whole
from tests.support.loading import (
    config_for,
    digests,
    documents_of,
    iterator,
    rows_of,
    take,
    through_json,
)

pytestmark = pytest.mark.usefixtures("small_windows")
DOCUMENTS = [tuple(range(100 * i + 1, 100 * i + 2 + i % 40)) for i in range(200)]


@pytest.fixture
def files(tmp_path):
    return data.write(tmp_path / "a.jsonl", [list(ids) for ids in DOCUMENTS])


def on_host(mixture, **keys):
    return ip.create_host_iterator(config_for(mixture=mixture, **keys))[0]


def test_the_limits_are_inclusive_and_come_before_the_rule_for_long_records(files):
    train = on_host({"a": {"path": files, "min_tokens": 5, "max_tokens": 32}}, long_records="error")
    expected = [ids for ids in DOCUMENTS if 5 <= len(ids) <= 32]
    assert sorted(documents_of(take(train))) == expected
    assert train.stats()["records_filtered"] == len(DOCUMENTS) - len(expected)


def test_a_length_is_that_of_the_whole_document_with_its_bos_and_eos(tmp_path, hf_tokenizer):
    files = data.write(tmp_path / "a.jsonl", ["1" * 47, "2" * 48])
    train = on_host({"a": {"path": files, "min_tokens": 50}}, tokenizer_path=hf_tokenizer)
    assert sorted(map(len, documents_of(take(train)))) == [18, 32]


def test_a_member_inherits_its_groups_limits_unless_it_has_its_own(files):
    members = {"short": {"path": files, "min_tokens": None, "max_tokens": 2}, "long": files}
    mixture = {"all": {"min_tokens": 31, "max_tokens": 32, "mixture": members}}
    batches = take(on_host(mixture, stop_criterion="all_datasets_exhausted"))
    assert set(map(len, documents_of(batches))) == {1, 2, 31, 32}


def test_the_limits_may_change_at_a_resume(files):
    before = on_host({"a": {"path": files, "max_tokens": 30}}, global_batch_size=4)
    first = documents_of(take(before, 4))
    after = on_host({"a": {"path": files, "min_tokens": 10, "max_tokens": 20}}, global_batch_size=4)
    after.set_state(through_json(before.get_state()))
    expected = [ids for ids in DOCUMENTS if 10 <= len(ids) <= 20 and ids not in first]
    assert sorted(documents_of(take(after))) == expected


def test_a_fraction_of_an_unpacked_source_is_one_of_what_the_limits_keep(files):
    train = on_host({"a": {"path": files, "max_tokens": 10, "repetitions": 1.5}}, packing=False)
    assert len(documents_of(take(train))) == pytest.approx(75, abs=10)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"min_tokens": 9, "max_tokens": 8}, "keep no document"),
        ({"max_tokens": 0}, "a.max_tokens=0.*at least 1"),
        ({"min_tokens": True}, "a.min_tokens=True"),
    ],
)
def test_limits_that_cannot_work_are_refused(files, limits, message):
    with pytest.raises(ip.ConfigError, match=message):
        on_host({"a": {"path": files} | limits})


def test_a_flat_token_file_has_no_documents_to_limit(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000, dtype=np.uint16))
    with pytest.raises(ip.ConfigError, match="min_tokens needs documents"):
        on_host({"a": {"path": tmp_path / "a.npy", "min_tokens": 3}})


class Marks(ip.Task):
    """Gives each of its fields the document's first id."""

    def __init__(self, *fields):
        self.fields = fields

    def read(self, record, rng):
        ids = record["text"][:32]
        return {"tokens": ids} | {field.name: ids[0] for field in self.fields}

    def load(self, stored):
        return stored


class Doubles(Marks):
    def columns(self, batch):
        return batch | {"inputs": 2 * batch["inputs"]}


def test_a_row_has_padding_in_the_fields_of_other_sources(files):
    mixture = {
        "plain": files,
        "weighted": {"path": files, "task": Marks(ip.Field("w", dtype=np.float32, padding=np.nan))},
        "labelled": {"path": files, "task": Marks(ip.Field("label", per="row", padding=-1))},
        "pictured": {"path": files, "task": Marks(ip.Field("image", shape=(2,), late=True))},
    }
    keys = {"mixture": mixture, "add_source_column": True}
    most_documents = [0] * 4
    for batch, on_devices in zip(take(on_host(**keys), 8), take(iterator(**keys), 8), strict=True):
        np.testing.assert_equal(batch, on_devices)
        for number, row in enumerate(rows_of([batch])):
            source = batch["source"][number]
            most_documents[source] = max(most_documents[source], len(row))
            weights = np.full(32, np.nan)
            if source == 1:
                firsts = [ids[0] for ids in row for _ in ids]
                weights[: len(firsts)] = firsts
            np.testing.assert_array_equal(batch["w"][number], weights)
            assert batch["label"][number] == (row[0][0] if source == 2 else -1)
            assert batch["image"][number].tolist() == [row[0][0] if source == 3 else 0] * 2
    assert min(most_documents[:2]) > 1 and most_documents[2:] == [1, 1]


def _keys_of_many_tasks(files, texts, tokenizer):
    """Returns the keys of a run with fields of its own and moved pieces, and of one of prompts."""
    keys = {"tokenizer_path": tokenizer, "vocab_size": 30_000, "expansion_factor_real_data": 2}
    documents = {
        "code": {"path": texts, "fim": {"tokens": [500, 501, 502]}},
        "labelled": {"path": files, "task": Marks(ip.Field("label", per="row", padding=-1))},
        "pictured": {"path": files, "task": Marks(ip.Field("image", shape=(2,), late=True))},
    }
    prompts = {"a": {"path": files, "task": "prompts", "columns": "text", "tokenize": False}}
    prompts["a"]["max_tokens"] = 32
    return [keys | {"mixture": documents}, keys | {"mixture": prompts}]


def _on_two_hosts(**paths):
    return [digests(whole(iterator(**keys), 6)) for keys in _keys_of_many_tasks(**paths)]


@pytest.mark.processes
@pytest.mark.slow
def test_a_host_that_does_not_read_gets_all_these_batches_too(files, tmp_path, hf_tokenizer):
    texts = data.write(tmp_path / "b.jsonl", data.text_documents(100))
    paths = {"files": str(files), "texts": str(texts), "tokenizer": hf_tokenizer}
    expected = []
    for keys in _keys_of_many_tasks(**paths):
        batches = take(on_host(**keys), 6)
        expected.append(digests([{k: b[k] for k in b if k != "prompts"} for b in batches]))
    assert run_hosts(_on_two_hosts, 2, **paths) == [expected] * 2


def test_a_field_of_objects_reaches_only_the_host(files):
    mixture = {"plain": files, "own": {"path": files, "task": Marks(ip.Field("id", dtype=object))}}
    batch = next(on_host(mixture, add_source_column=True))
    assert batch["id"].tolist() == (batch["inputs"][:, 0] * batch["source"]).tolist()
    with pytest.raises(ip.ConfigError, match="'id'.*create_host_iterator"):
        iterator(mixture=mixture)


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (Marks(ip.Field("w")), Marks(ip.Field("w", padding=1)), "both have a field 'w'"),
        (Marks(ip.Field("targets")), None, "replaces the column 'targets'"),
        (Doubles(), None, "would change the rows of the other"),
        ("prompts", None, "cannot share a batch"),
    ],
)
def test_tasks_that_would_spoil_each_others_rows_are_refused(files, one, other, message):
    with pytest.raises(ip.ConfigError, match=message):
        on_host({"a": {"path": files, "task": one}, "b": {"path": files, "task": other}})
