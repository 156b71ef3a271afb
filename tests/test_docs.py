"""Runs the docs' examples: python and yaml blocks, and the `input-pipeline` lines of sh blocks.

A `text` block is what the example before it prints, and is checked. A `console` block is not.
"""

import argparse
import contextlib
import importlib
import io
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import input_pipeline as ip
from input_pipeline._src.commands import COMMANDS, main, sample_data
from input_pipeline._src.config import maxtext_folder, other_keys
from input_pipeline._src.config.sources import sources_of
from input_pipeline._src.formats import FORMATS
from tests.support import data
from tests.support.hosts import run_hosts, whole
from tests.support.loading import digests, documents_of, load, take
from tests.tasks.test_fine_tuning import chat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FLAX = ROOT / "docs" / "recipes" / "flax.md"
CAMPAIGN = ROOT / "docs" / "recipes" / "campaign.md"
TUNIX = ROOT / "docs" / "tunix.md"
GRPO = ROOT / "docs" / "recipes" / "grpo.md"
KERAS = ROOT / "docs" / "recipes" / "keras.md"
TESTED_APART = (FLAX, CAMPAIGN, TUNIX, GRPO, KERAS)
SHOWN_WITH_PYTHON = (3, 12, 1)  # The demo's data is the standard library, so it varies with this.
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}"
    "{{ '/no' if enable_thinking is false }}<|im_end|>\n"
    "{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_qwen(folder):
    """Writes a small stand-in for Qwen 3's tokenizer, with tools and the markers for code."""
    data.write_hf_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(WITH_TOOLS)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    markers = [f"<|fim_{part}|>" for part in ("prefix", "middle", "suffix")]
    settings["extra_special_tokens"] = markers
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def run_examples(page):
    """Runs a page's examples, and returns how many ran and the names that they defined."""
    names = {}
    printed = ""
    blocks = re.findall(r"^```(python|yaml|sh|text)\n(.*?)^```", page.read_text(), re.S | re.M)
    for kind, text in blocks:
        if kind == "text":
            if sys.version_info[:3] == SHOWN_WITH_PYTHON:
                check_output(text, printed)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            run_block(kind, text, page, names)
        printed = out.getvalue()
        print(printed, end="")
    return len(blocks), names


def run_block(kind, text, page, names):
    if kind == "python":
        exec(compile(text, page.name, "exec"), names)
    elif kind == "yaml":
        run_yaml(text)
    else:
        for line in re.findall(r"^input-pipeline (.*)", text.replace("\\\n", ""), re.MULTILINE):
            expected_status = 1 if line.endswith("# fails") else 0
            status = main(shlex.split(line, comments=True))
            assert status == expected_status, (line, sys.stdout.getvalue())


def check_output(shown, printed):
    """The parts between the shown text's ellipses must be printed in that order, spacing aside."""
    rest = " ".join(printed.replace(f"{os.getcwd()}/", "").split())
    for part in shown.split("..."):
        part = " ".join(part.split())
        assert part in rest, f"The page shows:\n{part}\nbut this was printed:\n{printed}"
        rest = rest[rest.index(part) + len(part) :]


def run_yaml(text):
    """Saves a block that starts with a file's name under that name. Any other must give a batch."""
    named = re.match(r"# (\S+\.yml)\n", text)
    if named:
        Path(named[1]).write_text(text)
        return
    Path("example.yml").write_text(text)
    config = ip.load_config("example.yml")
    assert take(ip.create_data_iterator(config, ip.create_mesh(config))[0], 1)


@pytest.mark.processes
@pytest.mark.slow
def test_the_demo_passes_and_keeps_the_sample_data(tmp_path):
    demo = subprocess.run(
        [sys.executable, "-m", "input_pipeline", "demo", "--keep=data"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "WARNING" not in demo.stderr
    assert "40 of 40 batches are identical" in demo.stdout
    assert len(re.findall(r"receives +0 ", demo.stdout)) == 3
    sample_data.make(tmp_path / "sample")
    assert set(os.listdir(tmp_path / "sample")) <= set(os.listdir(tmp_path / "data"))


@pytest.fixture(scope="module")
def demo_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "data"
    sample_data.make(folder)
    return folder


WITH_EXAMPLES = [
    page
    for page in PAGES
    if page not in TESTED_APART
    and re.search(
        r"^```(python|yaml)$|^```sh\n[^`]*^input-pipeline ", page.read_text(), re.MULTILINE
    )
]


@pytest.mark.processes
@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_a_pages_examples_print_what_it_shows(tmp_path, monkeypatch, gcs, demo_data, page):
    shutil.copytree(demo_data, tmp_path / "data")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    if not (gcs.root / "my-bucket").exists():
        shutil.copytree(demo_data, gcs.root / "my-bucket" / "data")
    data.write_hf_tokenizer(
        gcs.root / "hub" / "HuggingFaceTB" / "SmolLM2-135M-Instruct" / ("a" * 40)
    )
    write_qwen(gcs.root / "hub" / "Qwen" / "Qwen3-0.6B" / ("a" * 40))
    monkeypatch.chdir(tmp_path)
    assert run_examples(page)[0]


def _phase(folder, keys, state, steps):
    os.chdir(folder)
    train, _ = ip.create_data_iterator(ip.load_config("campaign.yml", *keys))
    if state:
        train.set_state(state)
    return documents_of(whole(train, steps)), train.get_state()


@pytest.mark.processes
@pytest.mark.slow
def test_each_phase_of_the_campaign_goes_alike_on_its_hosts_and_no_page_comes_twice(
    tmp_path, monkeypatch, gcs
):
    data.write_hf_tokenizer(
        gcs.root / "hub" / "HuggingFaceTB" / "SmolLM2-135M-Instruct" / ("a" * 40)
    )
    monkeypatch.chdir(tmp_path)
    _, names = run_examples(CAMPAIGN)
    first, _, *later = names["history"]  # The recipe goes back on its second phase.
    Path("crawl/2.jsonl").rename("2.jsonl")
    documents = []
    for hosts, steps, keys, before, after in (first, *later):
        if keys[-1:] == ["new_files=next_epoch"]:
            Path("2.jsonl").rename("crawl/2.jsonl")
        results = run_hosts(
            _phase, hosts, small=False, folder=str(tmp_path), keys=keys, state=before, steps=steps
        )
        assert results == [[results[0][0], after]] * hosts
        documents += map(tuple, results[0][0])
    assert len(set(documents)) == len(documents) > 1000


@pytest.mark.large
@pytest.mark.skipif(not maxtext_folder(), reason="Flax comes with MaxText's environment")
@pytest.mark.slow
def test_the_flax_recipe_resumes_to_the_same_loss(tmp_path, monkeypatch):
    sample_data.make(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    assert run_examples(FLAX)[1]["fit"]("longer", 40) < math.log(1024) - 0.5


def test_the_format_of_the_contributors_guide_reaches_the_batch(
    tmp_path, monkeypatch, hf_tokenizer
):
    _, names = run_examples(ROOT / "CONTRIBUTING.md")
    texts = data.text_documents(60, longest=5)
    expected = digests(
        load(
            data.write(tmp_path / "a.txt", texts),
            tokenizer_path=hf_tokenizer,
            enable_data_shuffling=False,
        )
    )
    (tmp_path / "a.fixed").write_bytes(b"".join(text.encode().ljust(64, b"\0") for text in texts))
    monkeypatch.setitem(FORMATS, "tsv", names["FixedWidth"])  # any name that the config knows
    keys = {
        "grain_file_type": "tsv",
        "tokenizer_path": hf_tokenizer,
        "enable_data_shuffling": False,
    }
    assert digests(load(tmp_path / "a.fixed", **keys)) == expected


def test_the_reference_has_every_public_name_key_and_flag():
    assert (ROOT / "configs" / "base.yml").read_text() in (ROOT / "docs" / "keys.md").read_text()
    api = (ROOT / "docs" / "api.md").read_text()
    commands = (ROOT / "docs" / "commands.md").read_text()
    assert [name for name in ip.__all__ if f"`ip.{name}" not in api] == []
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"input_pipeline._src.commands.{name}").configure(parser)
        flags = re.findall(r"--[\w-]+", parser.format_usage())
        assert [word for word in (name, *flags) if f"`{word}" not in commands] == []


def test_inside_words_stay_in_the_design():
    found = {
        page.name: re.findall(r"\b(?:window|bundle|slab)s?\b", page.read_text()) for page in PAGES
    }
    assert {name for name, words in found.items() if words} == {"design.md"}


def test_the_demos_documents_are_distinct():
    documents = sample_data.documents()
    assert len(set(documents)) == len(documents) > 5000


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


def test_the_page_for_maxtext_users_names_every_key_that_is_not_honoured():
    text = (ROOT / "docs" / "maxtext.md").read_text()
    assert [
        key
        for key in (*other_keys.TUNING, *other_keys.REFUSED)
        if f"`{key.removesuffix('_eval')}`" not in text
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

    config = ip.load_config(
        ROOT / "configs" / "pretrain_anneal.yml", tokenizer_path=sentencepiece_model, **keys
    )
    assert [source.weight.at(95000) for source in sources_of(config, True)] == pytest.approx(
        [0.55, 0.2, 0.1875, 0.0625]
    )
    train, evaluation = ip.create_data_iterator(config, ip.create_mesh(config))
    take(train, 1)
    take(evaluation)
    assert (train.stats()["sources/web/rows"], evaluation.stats()["documents"]) == (8, 80)

    config = ip.load_config(
        ROOT / "configs" / "finetune_blend.yml", tokenizer_path=hf_tokenizer, packing=False, **keys
    )
    train, _ = ip.create_data_iterator(config, ip.create_mesh(config))
    take(train)
    assert [train.stats()[f"sources/{name}/documents"] for name in ("chat", "math")] == [20, 120]
