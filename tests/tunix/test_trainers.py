"""Real Tunix trains, is stopped, and resumes with the batches of an unbroken run."""

import importlib.util
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from input_pipeline.tunix import connect
from tests.support import data
from tests.support.hosts import run_hosts
from tests.support.loading import config_for, digests, take
from tests.tasks.test_fine_tuning import chat

if not importlib.util.find_spec("tunix"):
    pytest.skip("Tunix is not installed", allow_module_level=True)

from tests.tunix import models

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def quick_compilation():
    """Compiling is most of these tests' time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def keys_for(kind, folder, tokenizer):
    keys = {"tokenizer_path": tokenizer, "max_target_length": 128, "global_batch_size": 4}
    if kind == "sft":
        records = [{"messages": chat(f"{n}+{n}?", "=" * (n % 9) + str(2 * n))} for n in range(200)]
        keys |= {"use_sft": True, "sft_train_on_completion_only": True}
        keys |= {"train_data_columns": ["messages"]}
    else:
        records = [{"prompt": f"{n}+{n}=", "chosen": 2 * n, "rejected": n} for n in range(200)]
        keys |= {"use_dpo": True, "train_data_columns": ["prompt", "chosen", "rejected"]}
    return keys | {"grain_train_files": str(data.write(folder / "a.jsonl", records))}


def run(kind, config, folder, max_steps, devices=1, fails_at=None, **keys):
    """Returns the batches that the trainer took, its losses, and how many batches were read."""
    mesh = models.mesh_of(devices)
    trainer = models.trainer_of(kind, mesh, folder, max_steps, **keys)
    train, evaluation = connect(trainer, config)
    batches = []
    prepare = trainer._prepare_inputs

    def note(batch):
        if trainer._mode == "train":
            if len(batches) == fails_at:
                raise KeyboardInterrupt
            batches.append(batch)
        return prepare(batch)

    trainer._prepare_inputs = note
    with mesh:
        try:
            trainer.train(train, evaluation)
        except KeyboardInterrupt:
            trainer.close()
    losses = trainer.metrics_logger.get_metric_history("", "loss", "train")
    return batches, [float(loss) for loss in losses], trainer


@pytest.mark.parametrize("kind", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_a_stopped_trainer_resumes_to_the_same_batches_and_losses(
    kind, tmp_path, hf_tokenizer, capsys
):
    keys = keys_for(kind, tmp_path, hf_tokenizer) | {"gradient_accumulation_steps": 2}
    config = config_for(**keys)
    accumulating = {"gradient_accumulation_steps": 2}
    batches, losses, _ = run(kind, config, None, 5, **accumulating)
    assert len(batches) == 10 and len(set(losses)) == 5
    halves = config_for(**keys, use_tunix_gradient_accumulation=True)
    assert digests(take(batches)) == digests(take(ip.create_host_iterator(halves)[0], 10))

    # It is stopped half way through its third step.
    folder = tmp_path / "checkpoints"
    _, first_losses, _ = run(kind, config, folder, 5, fails_at=5, **accumulating)
    later, later_losses, _ = run(kind, config, folder, 5, **accumulating)
    assert digests(take(later)) == digests(take(batches[4:]))
    assert first_losses + later_losses == losses

    (tmp_path / "my.yml").write_text(json.dumps(keys | {"use_tunix_gradient_accumulation": True}))
    capsys.readouterr()
    arguments = [str(tmp_path / "my.yml"), f"--checkpoint={folder}", "--step=3", "--json"]
    assert main(["inspect", *arguments]) == 0
    assert json.loads(capsys.readouterr().out)["replayed_from"] == 2  # which is batch 4


@pytest.mark.slow
def test_the_loss_of_packed_rows_is_that_of_each_chat_by_itself(tmp_path, hf_tokenizer):
    config = config_for(**keys_for("sft", tmp_path, hf_tokenizer))
    [batch], [loss], _ = run("sft", config, None, 1)
    [batch] = take([batch])
    assert batch["inputs_segmentation"].max() > 1
    model = models.tiny_model(models.mesh_of(1))
    losses = []
    for row, segments in enumerate(batch["inputs_segmentation"]):
        for segment in range(1, segments.max() + 1):
            own = segments == segment
            ids = np.zeros((1, 128), np.int32)
            ids[0, : own.sum()] = batch["inputs"][row, own]
            logits, _ = model(ids, np.arange(128)[None], None, np.tri(128, dtype=bool)[None])
            logits = np.asarray(logits[0], np.float64)
            for place in np.flatnonzero(batch["targets_segmentation"][row, own]):
                losses.append(
                    np.log(np.exp(logits[place]).sum()) - logits[place, ids[0, place + 1]]
                )
    assert loss == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.slow
def test_each_evaluation_is_whole_and_a_loss_gets_the_columns_that_it_names(tmp_path, hf_tokenizer):
    files = data.write(tmp_path / "a.jsonl", [{"text": "a" * 9, "gain": 3.0}] * 80)
    keys = {"tokenizer_path": hf_tokenizer, "holdout": 0.3, "eval_interval": 1}
    config = config_for(files, extra_columns="gain", **keys)
    mesh = models.mesh_of(1)
    with pytest.raises(ip.ConfigError, match="'gain', which the trainer's loss would ignore"):
        run("sft", config, None, 1)

    trainer = models.trainer_of("sft", mesh, None, 2)
    trainer.config.eval_every_n_steps = 1
    train, evaluation = connect(trainer, config)
    trainer.with_loss_fn(lambda model, gain, segment_ids: gain.max() + segment_ids.max())
    trainer.train(train, evaluation)
    assert trainer.metrics_logger.get_metric_history("", "loss", "eval").tolist() == [5, 5, 5]


@pytest.mark.slow
def test_a_checkpoint_without_the_datas_state_is_refused_until_a_key_allows_it(
    tmp_path, hf_tokenizer
):
    keys = keys_for("sft", tmp_path, hf_tokenizer)
    batches, _, _ = run("sft", config_for(**keys), tmp_path / "run", 1)
    (tmp_path / "run" / "1" / "iter").rename(tmp_path / "elsewhere")
    with pytest.raises(ip.StateError, match="allow_data_restart=true"):
        run("sft", config_for(**keys), tmp_path / "run", 2)
    again, _, _ = run("sft", config_for(**keys, allow_data_restart=True), tmp_path / "run", 2)
    assert digests(take(again)) == digests(take(batches))


def _train_on_hosts(keys, folder, max_steps):
    _, losses, _ = run("sft", config_for(**keys), folder, max_steps, devices=jax.device_count())
    return losses


@pytest.mark.slow
@pytest.mark.processes
def test_a_run_on_two_hosts_resumes_on_one(tmp_path, hf_tokenizer):
    keys = keys_for("sft", tmp_path, hf_tokenizer)
    _, losses, _ = run("sft", config_for(**keys), None, 4)
    folder = str(tmp_path / "checkpoints")
    first, other = run_hosts(_train_on_hosts, 2, small=False, keys=keys, folder=folder, max_steps=2)
    _, later, _ = run("sft", config_for(**keys), folder, 4, devices=2)
    assert first == other
    assert first + later == pytest.approx(losses, rel=1e-4)


def run_grpo(config, tokenizer_path, folder, max_steps, **keys):
    """Returns the prompt and the columns of each completion that was rewarded in training."""
    import transformers

    rewarded = []

    def reward(prompts, completions, mode, answer, **others):
        if mode == "train":
            rewarded.extend(zip(prompts, answer, strict=True))
            if any(each == [] for each in answer):
                train.set_weights({"easy": 1, "hard": 3})
        return [len(set(text)) for text in completions]

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_path)
    mesh = models.mesh_of(1)
    learner = models.learner_of(mesh, tokenizer, reward, folder, max_steps, **keys)
    train, evaluation = connect(learner, config)
    with mesh:
        learner.train(train, evaluation)
    return rewarded


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{}, {"mini_batch_size": 2, "train_micro_batch_size": 1, "num_iterations": 2}],
    ids=["whole batches", "micro batches, each learnt twice"],
)
def test_a_stopped_grpo_learner_resumes_to_the_same_prompts(tmp_path, hf_tokenizer, keys):
    easy = [{"prompt": f"e{n}", "answer": str(n)} for n in range(60)]
    hard = [{"prompt": f"h{n}", "answer": [n] * (n % 2)} for n in range(60)]
    mixture = {
        "easy": {"path": data.write(tmp_path / "e.jsonl", easy), "task": "prompts"},
        "hard": {"path": data.write(tmp_path / "h.jsonl", hard), "task": "prompts"},
    }
    config = config_for(
        mixture=mixture,
        tokenizer_path=hf_tokenizer,
        extra_columns="answer",
        global_batch_size=4,
        max_target_length=64,
        holdout=0.03,
        eval_interval=1,
    )
    steps = 16 if keys else 4
    unbroken = run_grpo(config, hf_tokenizer, tmp_path / "unbroken", steps, **keys)
    assert len(unbroken) == 4 * 4 * 2
    stored = {record["prompt"]: record["answer"] for record in easy + hard}
    for text, answer in unbroken:
        assert answer == stored[text.split("user\n")[1].split("<")[0]]
    assert sum("user\nh" in text for text, _ in unbroken) > len(unbroken) / 2

    first = run_grpo(config, hf_tokenizer, tmp_path / "stopped", steps // 2, **keys)
    later = run_grpo(config, hf_tokenizer, tmp_path / "stopped", steps, **keys)
    assert first + later == unbroken


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dpo": True}, "PeftTrainer trains on documents, but the config gives pairs"),
        ({"gradient_accumulation_steps": 2}, "but the trainer has 1"),
        ({"batch_layout": "loaded"}, "no use for batch_layout"),
    ],
)
def test_a_config_that_does_not_fit_the_trainer_is_refused(keys, message):
    trainer = models.trainer_of("sft", models.mesh_of(1), None, 1)
    with pytest.raises(ip.ConfigError, match=message):
        connect(trainer, config_for("a.jsonl", **keys))


@pytest.mark.slow
@pytest.mark.processes
def test_it_trains_where_maxtext_cannot_be_imported():
    program = """
import sys
sys.modules["maxtext"] = None
import input_pipeline as ip, input_pipeline.tunix
from tests.tunix import models
trainer = models.trainer_of("sft", models.mesh_of(1), None, 2)
config = ip.Config(global_batch_size=2, max_target_length=16, vocab_size=256)
trainer.train(*input_pipeline.tunix.connect(trainer, config))
assert trainer.train_steps == 2
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
