"""A slow loader says where its time goes, and names only cures that apply."""

import json
import time

import pytest

from input_pipeline._src.commands import main
from input_pipeline._src.stream import diagnose, slow_start
from tests.support.data import id_documents, text_documents, write
from tests.support.loading import iterator, take
from tests.support.threads import numpy_iterator

IDS = id_documents(300)


class Quick:
    def map(self, record):
        return record


class Dawdle:
    def map(self, record):
        time.sleep(0.005)
        return record


def test_the_benchmark_names_one_slow_transform_among_three_sources(tmp_path, capsys):
    mixture = {name: {"path": write(tmp_path / f"{name}.jsonl", IDS)} for name in "abc"}
    mixture["a"]["transforms"] = [f"{__name__}.Quick"]
    mixture["b"]["transforms"] = [f"{__name__}.Quick", f"{__name__}.Dawdle"]
    keys = ["dataset_type=grain", "tokenize_train_data=false", "max_target_length=32"]
    keys += [f"mixture={json.dumps(mixture)}", "data_worker_processes=0"]
    assert main(["benchmark", *keys, "--json"]) == 0
    [host] = json.loads(capsys.readouterr().out)["hosts"]
    assert (host["slowest"]["source"], host["slowest"]["transform"]) == ("b", "Dawdle")
    assert host["source_seconds"]["b"]["transforms"].keys() == {"0:Quick", "1:Dawdle"}
    assert main(["benchmark", *keys]) == 0
    assert "for the source 'b', in its transform Dawdle" in capsys.readouterr().out


def advice(train, stage, hosts=1):
    timed_as = "fetch" if stage == "read" else stage
    spent = {"seconds/wait": 5, f"seconds/{stage}": 40, f"sources/train/seconds/{timed_as}": 40}
    return str(diagnose(spent, 10, train.situation()._replace(hosts=hosts)))


def test_only_the_cures_that_apply_are_named(tmp_path, bucket, sentencepiece_model):
    texts = write(tmp_path / "a.jsonl", text_documents(50))
    keys = {"tokenizer_path": sentencepiece_model, "tokenizer_backend": "reference"}
    with numpy_iterator(texts, **keys) as train:
        assert "tokenizer_backend=auto" in advice(train, "tokenize")
        assert "prepare" in advice(train, "tokenize")
        assert "expansion_factor" not in advice(train, "tokenize")
        assert "expansion_factor" in advice(train, "tokenize", hosts=2)
        assert "data_worker_processes" not in advice(train, "tokenize")
        assert "region" not in advice(train, "read")
    write(bucket[0] / "a.bin", IDS)
    with numpy_iterator(bucket[1], data_shuffle="global") as train:
        assert "prepare" not in advice(train, "decode")
        assert "region" in advice(train, "read") and "data_shuffle=block" in advice(train, "read")


def test_a_run_that_waits_says_so_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("input_pipeline._src.stream.StarvationWarning._SECONDS", 0)
    train = iterator(write(tmp_path / "a.jsonl", IDS), stop_criterion="cycle_forever")
    for _ in range(200):
        train.metrics.add(**{"seconds/wait": 1e3, "seconds/tokenize": 1e6})
        next(train)
    assert caplog.text.count("The slowest stage is tokenize") == 1


def test_a_hosts_own_figures_are_apart_from_those_of_all(bucket, gcs, sentencepiece_model):
    write(bucket[0] / "a.jsonl", text_documents(300))
    gcs.set_faults({"status": 503, "times": 2})
    with iterator(bucket[1], tokenizer_path=sentencepiece_model, num_epoch=1000) as train:
        take(train, 3)
        own = train.stats(this_host=True)
        assert not own.keys() & train.stats().keys()
    assert own["retries"] == 2 and own["bytes"] >= (bucket[0] / "a.jsonl").stat().st_size
    assert own["sources/train/seconds/tokenize"] == pytest.approx(own["seconds/tokenize"])
    assert own["tokenizer_backend"] in ("gigatoken", "sentencepiece") and own["steps_ahead"] > 0


@pytest.mark.large
def test_a_long_start_says_what_it_is_doing(bucket, gcs, monkeypatch, caplog):
    monkeypatch.setattr(slow_start, "FIRST_AFTER_S", 0)
    write(bucket[0] / "a.jsonl", IDS)
    gcs.set_faults({"delay": 2.5, "match": "/o/?$"})
    with iterator(f"{bucket[1]}/*") as train:
        assert (
            "Still starting after" in caplog.text and "listing and opening 'train'" in caplog.text
        )
        next(train)
    assert "making the first rows of 'train'" in caplog.text
