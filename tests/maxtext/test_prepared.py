"""The config that `prepare` writes, under MaxText."""

from pathlib import Path

import pytest

import input_pipeline as ip
from tests.maxtext.running import train
from tests.preparing.support import prepare, records, write_config
from tests.support.data import write


@pytest.fixture
def config(tmp_path, sentencepiece_model):
    return write_config(
        tmp_path / "my.yml",
        base_config="base.yml",
        mixture={
            "a": {"path": write(tmp_path / "a.jsonl", records(600)), "weight": {0: 3, 2: 1}},
            "b": {"path": write(tmp_path / "b.parquet", records(600, 600)), "weight": 1},
        },
        tokenizer_path=str(sentencepiece_model),
        holdout=0.2,
        eval_interval=2,
        eval_steps=1,
        steps=3,
        adam_b1=0.8,
    )


def test_the_config_has_the_trainers_keys_and_repeats_few(tmp_path, config):
    prepared = prepare(config, tmp_path / "out")
    assert ip.load_config(prepared).model_extra == ip.load_config(config).model_extra
    assert len(Path(prepared).read_text().splitlines()) < 60


@pytest.mark.processes
@pytest.mark.slow
def test_maxtext_trains_and_evaluates_on_it(tmp_path, config):
    prepared = prepare(config, tmp_path / "out")
    process, losses, _ = train(tmp_path, "run", prepared, "enable_checkpointing=false")
    assert process.returncode == 0, process.stderr[-3000:]
    assert sorted(losses) == [0, 1, 2]
