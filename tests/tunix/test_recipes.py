"""Runs the pages of the manual that need Tunix or Keras."""

import importlib.util
import itertools
import math
import re

import pytest

import input_pipeline as ip
from input_pipeline._src.commands import sample_data
from tests.test_docs import GRPO, KERAS, TUNIX, run_examples, write_qwen

pytestmark = pytest.mark.slow


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"it needs {package}")


@needs("tunix")
@pytest.mark.parametrize("page", [TUNIX, GRPO], ids=lambda page: page.name)
def test_the_page_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    write_qwen(tmp_path / "Qwen" / "Qwen3-0.6B")
    monkeypatch.chdir(tmp_path)
    run_examples(page)
    [shown] = re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL)
    printed = capsys.readouterr().out.splitlines()
    assert [line for line in printed if line.startswith(shown[:10])] == shown.splitlines()


@needs("keras")
def test_keras_resumes_and_trains_on_each_batch_once(tmp_path, monkeypatch):
    sample_data.make(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    _, names = run_examples(KERAS)

    by_hand = names["make_model"]()
    for batch in itertools.islice(ip.create_host_iterator(names["config"])[0], 20):
        loss = by_hand.train_on_batch(*names["for_keras"](batch))
    assert loss < math.log(1024)
    fitted = names["make_model"]()
    fitted.load_weights(f"{names['stopped']}/20.weights.h5")
    for ours, expected in zip(fitted.get_weights(), by_hand.get_weights(), strict=True):
        assert ours == pytest.approx(expected, abs=1e-4)
