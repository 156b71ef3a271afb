"""What becomes of our keys on their way through MaxText's own loader."""

import importlib
from unittest import mock

import pytest

import input_pipeline as ip
from input_pipeline._src.config import resolve
from input_pipeline._src.maxtext.hooks import hook
from input_pipeline._src.maxtext.keys import KeyKeeper
from tests.maxtext.running import CONFIGS, QUIET, train
from tests.support.data import write
from tests.support.loading import documents_of, take

pytestmark = pytest.mark.processes
LONG = list(range(1, 301))


@pytest.fixture
def launched(tmp_path):
    """Loads a config with the hooks of `install` on MaxText's loader, and returns ours."""
    pyconfig = importlib.import_module("maxtext.configs.pyconfig")
    keeper = KeyKeeper()
    hooks = {
        "_resolve_or_infer_config": keeper.note_arguments,
        "_prepare_for_pydantic": keeper.take,
    }
    local = [
        "hardware=cpu",
        "skip_jax_distributed_system=true",
        "run_name=test",
        "jax_cache_dir=none",
    ]
    local.append(f"base_output_directory={tmp_path}")

    def load(*words, file=CONFIGS / "base.yml"):
        return keeper.config_of(pyconfig.initialize(["", str(file), *QUIET, *local, *words]))

    with mock.patch.multiple(pyconfig, **{name: getattr(pyconfig, name) for name in hooks}):
        for name, ours in hooks.items():
            hook(pyconfig.__name__, name, (), ours)()
        yield load


@pytest.mark.parametrize("where", ["nowhere", "arguments", "file", "variables"])
def test_maxtexts_defaults_count_only_where_the_user_wrote_them(
    tmp_path, launched, monkeypatch, where
):
    own = {"use_truncation": "true", "mmap_eod_id": "0"}
    words = [
        f"grain_train_files={write(tmp_path / 'a.jsonl', [LONG])}",
        "tokenize_train_data=false",
    ]
    lines = ["base_config: base.yml", "max_target_length: 128"]
    for key, value in own.items():
        if where == "arguments":
            words.append(f"{key}={value}")
        elif where == "file":
            lines.append(f"{key}: {value}")
        elif where == "variables":
            monkeypatch.setenv(f"M_{key.upper()}", value)
    (tmp_path / "run.yml").write_text("\n".join(lines))
    config = launched(*words, file=tmp_path / "run.yml")
    ids = sorted(
        id for document in documents_of(take(ip.create_data_iterator(config)[0])) for id in document
    )
    assert ids == (LONG if where == "nowhere" else LONG[:128])
    assert resolve(config, train=True, devices=1).knows_eod_id == (where != "nowhere")


def test_our_keys_pass_through_as_they_are_written(tmp_path, launched):
    lines = [
        "base_config: base.yml",
        "mixture: {no: {path: a/b, dataset_type: hf, hf_name: 1.10, hf_data_dir: no}}",
    ]
    lines.append("chat_template_kwargs: {reasoning_effort: none, thinking: no}")
    (tmp_path / "run.yml").write_text("\n".join(lines))
    words = [
        "long_records=drop",
        "chat_ignore=[reasoning]",
        "allow_eval_overlap=true",
        "use_dpo=true",
    ]
    config = launched(*words, file=tmp_path / "run.yml")
    assert (config.long_records, config.chat_ignore, config.allow_eval_overlap) == (
        "drop",
        ["reasoning"],
        True,
    )
    assert config.mixture == {
        "no": {"path": "a/b", "dataset_type": "hf", "hf_name": "1.10", "hf_data_dir": "no"}
    }
    assert config.chat_template_kwargs == {"reasoning_effort": "none", "thinking": False}
    assert (config.dataset_type, config.packing) == ("grain", False)
    assert launched("hf_path=a/b", "hf_data_dir=no").hf_data_dir == "no"


def test_the_launcher_splits_long_records_and_names_the_key(tmp_path):
    keys = [f"grain_train_files={write(tmp_path / 'a.jsonl', [LONG])}", "tokenize_train_data=false"]
    keys += [
        f"grain_eval_files={write(tmp_path / 'e.jsonl', [LONG[:50]])}",
        "eval_interval=1",
        "eval_steps=1",
    ]
    process, steps, _ = train(
        tmp_path, "run", *keys, "steps=1", "global_batch_size=4", "enable_checkpointing=false"
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert steps[0][0] == len(LONG) - 3  # The first token of each of the three pieces is no target.
    assert "long_records=truncate" in process.stderr
