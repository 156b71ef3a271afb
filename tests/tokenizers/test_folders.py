"""A Hugging Face folder gives the ids that `transformers` 5 gives."""

import json
import random

import pytest

from tests.support.data import write
from tests.support.loading import documents_of, load
from tests.tokenizers.support import (
    added_token,
    byte_bpe,
    ids_of,
    loader_of,
    maxtext_tokenizer,
    odd_texts,
    spaced_bpe,
    write_folder,
)

NEW_TOKENS = ["<new>", "<end>", "<image>", "<extra>", "<mask>", "<bos>", "<eos>", "river", "the"]
SPACED_MODELS = {
    "LlamaTokenizer": [None, "llama", "mistral", "mixtral"],
    "GemmaTokenizer": [None, "gemma", "gemma2", "gemma3_text", "gemma4"],
}
BYTE_MODELS = {
    "Qwen2Tokenizer": [None, "qwen2", "qwen3", "qwen3_moe", "qwen3_5"],
    "GPT2Tokenizer": [None, "gpt2", "llama"],
    "LlamaTokenizer": [None, "llama", "mistral", "qwen2"],
}


def test_an_eos_that_only_the_config_adds_is_a_token_and_ends_documents(tmp_path):
    tokenizer = byte_bpe()
    end = tokenizer["added_tokens"][-1]["id"] + 1
    config = {"eos_token": "<end>", "added_tokens_decoder": {end: added_token("<end>")}}
    folder = write_folder(tmp_path / "t", tokenizer, tokenizer_config=config)
    the = tokenizer["model"]["vocab"]["the"]
    assert documents_of(
        load(write(tmp_path / "a.txt", ["the<end>the"]), tokenizer_path=folder)
    ) == [(the, end, the, end)]
    assert loader_of(folder, tmp_path).reference.size == end + 1


@pytest.mark.parametrize(
    ("decoder", "eos"), [({}, "<|im_end|>"), ({"added_tokens_decoder": {}}, "<|endoftext|>")]
)
def test_the_map_of_special_tokens_counts_only_beside_an_older_config(tmp_path, decoder, eos):
    config = {"eos_token": "<|endoftext|>"} | decoder
    files = {"tokenizer_config": config, "special_tokens_map": {"eos_token": "<|im_end|>"}}
    reference = loader_of(write_folder(tmp_path / "t", byte_bpe(), **files), tmp_path).reference
    assert reference.decode([reference.eos]) == eos
    assert reference.settings["eos_token"] == eos


@pytest.mark.parametrize(("legacy", "last"), [(False, "the"), (True, "▁the")])
def test_llama_puts_a_space_after_a_special_token_only_if_legacy(tmp_path, legacy, last):
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    loader = loader_of(
        write_folder(tmp_path / "t", spaced_bpe(), tokenizer_config=config), tmp_path
    )
    vocabulary = spaced_bpe()["model"]["vocab"]
    assert ids_of(loader.fastest, ["the</s>the"]) == [
        [vocabulary[token] for token in ("▁the", "</s>", last)]
    ]


def test_an_eos_that_is_matched_in_normalized_text_has_its_id(tmp_path):
    tokenizer = spaced_bpe()
    end = len(tokenizer["model"]["vocab"])
    config = {
        "eos_token": "<end>",
        "added_tokens_decoder": {end: added_token("<end>", normalized=True)},
    }
    reference = loader_of(
        write_folder(tmp_path / "t", tokenizer, tokenizer_config=config), tmp_path
    ).reference
    assert reference.eos == end
    assert reference.stops() == ["<end>"]


def random_folder(folder, rng):
    """Writes a folder of one of the five families, as `transformers` or a user might."""
    make, models = rng.choice([(spaced_bpe, SPACED_MODELS), (byte_bpe, BYTE_MODELS)])
    tokenizer = make()
    name = rng.choice(list(models))
    model_type = rng.choice(models[name])
    own = [token["content"] for token in tokenizer["added_tokens"]]

    def flagged(content):
        return added_token(
            content, **{flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "normalized")}
        )

    def some(keys):
        return {key: value for key, value in keys.items() if rng.random() < 0.4}

    classes = [name, name, f"{name}Fast", "PreTrainedTokenizerFast"]
    config = {"tokenizer_class": rng.choice(classes), "eos_token": rng.choice([own[-1], "<end>"])}
    if model_type and rng.random() < 0.2:
        del config["tokenizer_class"]
    config |= some(
        {
            "bos_token": rng.choice([None, own[0], {"__type": "AddedToken"} | flagged("<bos>")]),
            "pad_token": rng.choice([None, own[0], "<pad>"]),
            "legacy": rng.random() < 0.5,
            "add_prefix_space": rng.random() < 0.5,
            "add_bos_token": True,
            "image_token": "<image>",
            "additional_special_tokens": ["<extra>", own[0]],
            "split_special_tokens": rng.random() < 0.2,
        }
    )
    files = some(
        {
            "special_tokens_map": some(
                {
                    "eos_token": flagged("<eos>"),
                    "bos_token": own[0],
                    "additional_special_tokens": ["<mask>"],
                }
            ),
            "added_tokens": {"<new>": 900, "river": 901},
        }
    )
    if rng.random() < 0.5:
        decoder = {token["id"]: flagged(token["content"]) for token in tokenizer["added_tokens"]}
        decoder |= {
            900: flagged("<end>"),
            901: added_token("the", special=False),
            902: flagged("<new>"),
        }
        config["added_tokens_decoder"] = {
            id: token for id, token in decoder.items() if rng.random() < 0.8
        }
    if model_type:
        files["config"] = {"model_type": model_type}
    return write_folder(folder, tokenizer, tokenizer_config=config, **files)


def assert_as_in_transformers(folder, tmp_path, texts):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    loader = loader_of(folder, tmp_path)
    reference = loader.reference
    assert (reference.bos, reference.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    assert reference.pad == theirs.pad_token_id
    assert reference.size == max(theirs.get_vocab().values()) + 1
    expected = theirs(texts, add_special_tokens=False)["input_ids"]
    assert ids_of(reference, texts) == expected
    assert ids_of(loader.fastest, texts) == expected


@pytest.mark.parametrize(
    "seed", [*range(100), 200, 282]
)  # The last two have two lists of extra tokens.
def test_any_folder_of_the_five_families_has_the_ids_of_transformers(tmp_path, seed):
    folder = random_folder(tmp_path / "t", random.Random(seed))
    assert_as_in_transformers(folder, tmp_path, odd_texts(seed, 25, NEW_TOKENS))


def test_qwen_3_has_the_ids_of_transformers(tmp_path):
    texts = odd_texts(0, 100, ["<think>", "<tool_call>", "<|im_start|>"])
    assert_as_in_transformers(maxtext_tokenizer("qwen3-tokenizer"), tmp_path, texts)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "class_name"),
    [("tokenizer.llama2", "LlamaTokenizer"), ("tokenizer.gemma3", "GemmaTokenizer")],
)
def test_a_real_model_saved_as_a_folder_has_the_ids_of_transformers(tmp_path, name, class_name):
    transformers = pytest.importorskip("transformers")
    source = tmp_path / "source"
    source.mkdir()
    (source / "tokenizer.model").write_bytes(maxtext_tokenizer(name).read_bytes())
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path / "t")
    assert_as_in_transformers(
        tmp_path / "t", tmp_path, odd_texts(0, 100, ["<start_of_turn>", "<eos>"])
    )
