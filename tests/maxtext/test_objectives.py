"""Images, distillation and block diffusion, beside MaxText's own code and under its trainers."""

import importlib.util
import inspect
import json
import shutil

import numpy as np
import pytest

import input_pipeline as ip
from tests.maxtext.running import CONFIGS, train
from tests.support.data import image, text_documents, write
from tests.support.loading import load, take
from tests.tasks.test_own_tasks import DIFFUSION, teacher_rows

pytestmark = pytest.mark.processes
TOKENIZERS = CONFIGS.parent / "assets" / "tokenizers"
VISION = [
    "use_multimodal=true",
    "use_sft=true",
    "sft_train_on_completion_only=true",
    "packing=false",
]
VISION += ["dataset_type=grain", "grain_file_type=parquet", "train_data_columns=[query,label]"]
FAMILIES = {  # the model, its tokenizer and the tokenizer's type
    "gemma3": ("gemma3-4b", TOKENIZERS / "tokenizer.gemma3", "sentencepiece"),
    "gemma4": ("gemma4-26b", TOKENIZERS / "tokenizer_gemma4.model", "sentencepiece"),
    "llama4": ("llama4-17b-16e", None, "huggingface"),
    "qwen3-vl": ("qwen3-vl-2b", TOKENIZERS / "qwen3-tokenizer", "huggingface"),
    "qwen3-omni": ("qwen3-omni-30b-a3b", TOKENIZERS / "qwen3-tokenizer", "huggingface"),
}


def write_charts(path, count, sizes=((90, 60), (500, 340))):
    def picture(i):
        return {"bytes": image(i, sizes[i % len(sizes)], "JPEG"), "path": None}

    records = [
        {"query": text, "label": f"about {i}", "image": picture(i), "more": picture(i + 1)}
        for i, text in enumerate(text_documents(count, longest=5))
    ]
    return write(path, records)


def like_llama_4(hf_tokenizer, folder):
    """MaxText has no copy of that tokenizer. Its processor needs only the id of the placeholder."""
    shutil.copytree(hf_tokenizer, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    vocabulary |= {f"<unused {id}>": id for id in range(len(vocabulary), 200090)} | {
        "<|image|>": 200090
    }
    tokenizer["added_tokens"].append(
        tokenizer["added_tokens"][0] | {"id": 200090, "content": "<|image|>"}
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"post_processor": None}))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_batches_with_images_equal_those_of_maxtexts_pipeline(
    tmp_path, stock_config, hf_tokenizer, family
):
    from maxtext.input_pipeline import grain_data_processing
    from maxtext.multimodal import utils

    utils.normalize_images = inspect.unwrap(
        utils.normalize_images
    )  # An earlier iterator of ours has wrapped it.
    model, tokenizer, kind = FAMILIES[family]
    files = write_charts(tmp_path / "a.parquet", 4)
    keys = [
        f"model_name={model}",
        f"tokenizer_path={tokenizer or like_llama_4(hf_tokenizer, tmp_path / 't')}",
        f"tokenizer_type={kind}",
    ]
    keys += [
        f"grain_train_files={files}",
        "enable_data_shuffling=false",
        "grain_worker_count=0",
        "per_device_batch_size=1",
    ]
    keys += [
        "max_target_length=1024",
        "override_model_config=true",
        "scan_layers=false",
        "use_audio=false",
    ]
    keys += ["train_image_column=[image,more]"] * (family == "gemma3")
    config = stock_config(
        *VISION, *keys, f"max_num_images_per_example={-1 if family == 'gemma3' else 1}"
    )
    mesh = ip.create_mesh(config)
    [theirs] = take(grain_data_processing.make_grain_train_iterator(config, mesh, [0]), 1)
    [ours] = take(ip.create_data_iterator(config, mesh)[0])
    assert {name: (each.shape, each.dtype) for name, each in ours.items()} == {
        name: (each.shape, each.dtype) for name, each in theirs.items()
    }
    real, learnt = ours["inputs_segmentation"] > 0, ours["targets_segmentation"] > 0
    assert learnt.any(axis=1).all() and (learnt == (theirs["targets_segmentation"] > 0)).all()
    assert (real == (theirs["inputs_segmentation"] == 1)).all()
    for name in ours:  # MaxText fills what is not used with its pad id.
        used = ... if "image" in name else learnt if name.startswith("targets") else real
        assert np.array_equal(ours[name][used], theirs[name][used]), name


@pytest.mark.slow
def test_a_record_may_have_no_image_and_several_are_refused_where_they_would_lose_their_row(
    tmp_path,
):
    records = [
        {"query": "what?", "label": ["this", "that"], "image": each, "more": each}
        for each in (image(0), None)
    ]
    words = [
        *VISION,
        f"grain_train_files={write(tmp_path / 'a.parquet', records)}",
        "global_batch_size=2",
        "enable_data_shuffling=false",
    ]
    words += [
        "model_name=qwen3-vl-2b",
        f"tokenizer_path={FAMILIES['qwen3-vl'][1]}",
        "tokenizer_type=huggingface",
    ]
    with pytest.raises(
        ip.ConfigError, match=r"2 different responses.*chat_ignore=\[other_responses\]"
    ):
        next(ip.create_data_iterator(ip.load_config(*words))[0])
    words.append("chat_ignore=[other_responses]")
    [batch] = take(ip.create_data_iterator(ip.load_config(*words))[0])
    assert [pixels.any() for pixels in batch["images"]] == [True, False]
    assert (batch["inputs"] == 151655).sum(axis=1).tolist() == [576, 0] and batch[
        "targets_segmentation"
    ].any(axis=1).all()
    for key in ("max_num_images_per_example=2", "train_image_column=[image,more]"):
        with pytest.raises(ip.ConfigError, match="would part several images from their row"):
            ip.create_data_iterator(ip.load_config(*words, key))


@pytest.mark.slow
def test_a_vision_model_trains_on_two_hosts_with_one_reading_and_resumes_on_one(tmp_path):
    tiny = """model_name=qwen3-vl-2b override_model_config=true scan_layers=false
        max_target_length=640 base_emb_dim=64 out_hidden_size_for_vit=64 hidden_size_for_vit=32
        intermediate_size_for_vit=64 num_attention_heads_for_vit=2 num_hidden_layers_for_vit=1
        deepstack_visual_indexes_for_vit=[0] head_dim=128 vocab_size=151936""".split()  # noqa: SIM905
    keys = [
        CONFIGS / "post_train" / "sft-vision-chartqa.yml",
        *tiny,
        "global_batch_size=2",
        "checkpoint_period=2",
    ]
    keys += [
        f"grain_train_files={write_charts(tmp_path / 'a.parquet', 12)}",
        f"tokenizer_path={FAMILIES['qwen3-vl'][1]}",
    ]
    unbroken, expected, _ = train(
        tmp_path, "unbroken", *keys, "steps=4", "enable_checkpointing=false"
    )
    assert unbroken.returncode == 0, unbroken.stderr[-3000:]
    first, before, _ = train(
        tmp_path, "run", *keys, "steps=2", "expansion_factor_real_data=2", hosts=2, devices=1
    )
    assert first.returncode == 0, first.stderr[-3000:]
    second, after, _ = train(tmp_path, "run", *keys, "steps=4")
    assert second.returncode == 0, second.stderr[-3000:]
    assert (list(before), list(after)) == ([0, 1], [2, 3]) and expected[3][1] < expected[0][1]
    for step, figures in (before | after).items():
        assert figures == pytest.approx(expected[step], abs=0.0011)


@pytest.mark.parametrize(
    ("policy", "alignment"), [("all_masked", "same_position"), ("seed_and_mask", "shifted")]
)
def test_the_noise_of_block_diffusion_has_maxtexts_distribution(tmp_path, policy, alignment):
    from maxtext.diffusion.block_diffusion.corruption import corrupt_tokens

    keys = DIFFUSION | {
        "block_diffusion_canvas_policy": policy,
        "block_diffusion_min_noise": 0.1,
        "global_batch_size": 4000,
    }
    [ours] = load(write(tmp_path / "a.jsonl", [[5] * 27] * 4000), **keys)
    options = {
        "block_size": 8,
        "mask_id": 7777,
        "min_noise": 0.1,
        "logit_alignment": alignment,
        "canvas_policy": policy,
    }
    theirs = corrupt_tokens(
        ours["targets"], ours["inputs_segmentation"], np.random.default_rng(0), **options
    )
    for name in ("corruption_mask", "targets_loss_mask"):
        masks = ours[name], getattr(theirs, name)
        assert masks[0].mean(axis=0) == pytest.approx(masks[1].mean(axis=0), abs=0.045)
        by_block = [
            [np.bincount(sums, minlength=9) / 4000 for sums in each.reshape(-1, 4, 8).sum(axis=2).T]
            for each in masks
        ]
        assert np.abs(np.subtract(*by_block)).max() < 0.045


@pytest.mark.slow
def test_block_diffusion_trains_on_files(tmp_path):
    keys = [
        f"{key}={value}" for key, value in (DIFFUSION | {"block_diffusion_mask_id": 511}).items()
    ]
    keys += [
        "attention_type=block_diffusion",
        "dataset_type=grain",
        "tokenize_train_data=false",
        "global_batch_size=4",
    ]
    files = write(tmp_path / "a.jsonl", [[5] * 100] * 64)
    process, steps, _ = train(
        tmp_path,
        "run",
        *keys,
        f"grain_train_files={files}",
        "steps=4",
        "enable_checkpointing=false",
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert all(52 <= weights < 400 for weights, _ in steps.values()) and steps[3][1] < steps[0][1]


@pytest.mark.skipif(not importlib.util.find_spec("tunix"), reason="Tunix is not installed")
@pytest.mark.slow
def test_offline_distillation_resumes_at_its_place_in_the_data_with_tunix(tmp_path, hf_tokenizer):
    files = write(tmp_path / "a.array_record", list(teacher_rows(64, 128)))
    model = {
        "model_name": "default",
        "per_device_batch_size": 2,
        "max_target_length": 128,
        "gradient_accumulation_steps": 2,
    }
    model |= {
        "vocab_size": 512,
        "skip_jax_distributed_system": True,
        "hardware": "cpu",
        "log_config": False,
    }
    model |= {"base_output_directory": str(tmp_path), "jax_cache_dir": "none"}
    (config := tmp_path / "run.yml").write_text(
        json.dumps(
            {"base_config": "base.yml", "teacher_overrides": model, "offline_data_dir": files}
        )
    )
    keys = [
        config,
        "per_device_batch_size=2",
        "gradient_accumulation_steps=2",
        f"tokenizer_path={hf_tokenizer}",
        "tokenizer_type=huggingface",
    ]
    for steps in (2, 3):
        process, _, _ = train(
            tmp_path, "run", *keys, f"steps={steps}", "dataset_type=hf", "hf_path=unused"
        )
        assert process.returncode == 0, process.stderr[-3000:]
        last = max((tmp_path / "run" / "checkpoints").glob("*/iter/input_pipeline.json"))
        assert json.loads(last.read_text())["sources"]["train"]["rows"] == 8 * steps
