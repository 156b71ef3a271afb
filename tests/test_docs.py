"""Runs the examples of the docs: blocks marked python or yaml, and the `input-pipeline` lines of those marked sh."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import input_pipeline as ip
from input_pipeline.cli import main, sample_data
from input_pipeline.config import other_keys
from input_pipeline.config.datasets import sources_of
from tests.support import data
from tests.support.loading import take
from tests.test_fine_tuning import chat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_demo_passes_and_the_examples_run_on_its_data(tmp_path, monkeypatch):
    demo = subprocess.run(
        [sys.executable, "-m", "input_pipeline", "demo", "--keep=data"], cwd=tmp_path, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert "40 of 40 batches are identical" in demo.stdout
    assert len(re.findall(r"placeholders +0 ", demo.stdout)) == 3
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    ran = 0
    for page in PAGES:
        names = {}
        for kind, text in re.findall(r"```(python|yaml|sh)\n(.*?)```", page.read_text(), re.DOTALL):
            ran += 1
            if kind == "python":
                exec(compile(text, page.name, "exec"), names)
            elif kind == "yaml":
                Path("example.yml").write_text(text)
                config = ip.load_config("example.yml")
                assert take(ip.create_data_iterator(config, ip.create_mesh(config))[0], 1)
            for line in re.findall(r"^input-pipeline (.*)", text, re.MULTILINE) if kind == "sh" else ():
                assert main(shlex.split(line)) == 0, line
    assert ran >= 12


def test_the_demos_documents_are_distinct():
    documents = sample_data.documents()
    assert len(set(documents)) == len(documents) > 5000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_page_for_maxtext_users_names_every_key_that_is_not_honoured():
    text = (ROOT / "docs" / "maxtext.md").read_text()
    assert [
        key for key in (*other_keys.TUNING, *other_keys.REFUSED) if f"`{key.removesuffix('_eval')}`" not in text
    ] == []


def test_the_example_configs_run(tmp_path, sentencepiece_model, hf_tokenizer):
    texts = data.text_documents(40)
    for name in (
        "web/a.array_record",
        "books/a.jsonl.gz",
        "papers/a.jsonl",
        "held_out/web.jsonl",
        "held_out/books.jsonl",
    ):
        data.write(tmp_path / name, texts)
    data.write(tmp_path / "code" / "a.parquet", [{"content": text} for text in texts])
    data.write(tmp_path / "chat" / "a.parquet", [{"messages": chat(text, text)} for text in texts])
    data.write(tmp_path / "math.jsonl", [{"question": text, "answer": "7"} for text in texts])
    keys = {"data_root": str(tmp_path), "global_batch_size": 10, "max_target_length": 256}

    config = ip.load_config(ROOT / "configs" / "pretrain_anneal.yml", tokenizer_path=sentencepiece_model, **keys)
    assert [source.weight.at(95000) for source in sources_of(config, True)] == pytest.approx(
        [0.55, 0.2, 0.1875, 0.0625]
    )
    train, evaluation = ip.create_data_iterator(config, ip.create_mesh(config))
    take(train, 1), take(evaluation)
    assert (train.stats()["sources/web/rows"], evaluation.stats()["documents"]) == (8, 80)

    config = ip.load_config(ROOT / "configs" / "finetune_blend.yml", tokenizer_path=hf_tokenizer, packing=False, **keys)
    train, _ = ip.create_data_iterator(config, ip.create_mesh(config))
    take(train)
    assert [train.stats()[f"sources/{name}/documents"] for name in ("chat", "math")] == [20, 120]
