import pytest

from tests.preparing.support import files_in, prepare, records, write_config
from tests.preparing.transforms import SMALL_PARTS
from tests.support.data import write, write_shards


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("input_pipeline._src.preparing.preparation.PartSizes", SMALL_PARTS)


@pytest.fixture
def config(tmp_path, sentencepiece_model):
    """Has plain files, and a large one that can be read only from its start."""
    return write_config(
        tmp_path / "my.yml",
        mixture={
            "plain": {
                "path": write_shards(tmp_path / "text", "jsonl", records(400), 2),
                "holdout": 0.1,
            },
            "packed": write(tmp_path / "one.jsonl.gz", records(2500, 400)),
        },
        tokenizer_path=str(sentencepiece_model),
        train_filters=[["score", ">", 0.1]],
        train_transforms=["tests.preparing.transforms.Gate"],
        stop_criterion="all_datasets_exhausted",
        eval_interval=1,
    )


@pytest.fixture
def expected(tmp_path, config):
    """The files that one process writes."""
    prepare(config, tmp_path / "expected")
    files = files_in(tmp_path / "expected")
    assert len([name for name in files if name.endswith(".bin")]) > 6
    return files
