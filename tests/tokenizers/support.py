"""Odd texts, small models trained on them, and a loader without a run around it."""

import importlib.util
import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece

from input_pipeline._src.tokenizers import TokenizerLoader
from tests.support.data import text_documents, write
from tests.support.loading import iterator

WORDS = [
    *(
        "the",
        "river",
        "Other",
        "aaa",
        "aaaaaaa",
        "abab",
        "it's",
        "WE'LL",
        "12",
        "34567",
        "==",
        "...",
        "<",
        ">",
        "> </",
    ),
    *(
        "Vi\u1ec7t",
        "Vie\u0323\u0302t",
        "tie\u0302\u0301ng",
        "caf\u00e9",
        "cafe\u0301",
        "\ufb01n",
        "\uff21\u2460",
        "İß",
    ),
    *("中文", "한국", "\u1112\u1161\u11ab", "हिन्दी", "ไทย", "\U0001f600", "\u2019", "\u212a"),
]
GAPS = [
    "",
    "",
    " ",
    " ",
    " ",
    " ",
    "  ",
    "   ",
    "\n",
    "\n\n",
    "\t",
    "\r\n",
    " " * 9,
    " " * 37,
    "\u00a0",
    "\u3000",
]
RARE = [
    *(
        "<s>",
        "</s>",
        "<unk>",
        "<pad>",
        "<0x41>",
        "<|endoftext|>",
        "<|im_end|>",
        "\u2581",
        "\u2581\u2581",
        "\0",
        "\x7f",
    ),
    *(
        "\u200b",
        "\ufeff",
        "\ufffd",
        "\x85",
        "\u0301\u08ca\u0323",
        "\u0301\u1acf\u0323",
        "\U00016ff0",
        "\U00031350",
    ),
]


def odd_texts(seed, count, extra=()):
    """Seeded texts of up to some 10 kB. Half have nothing rare in them, and none of `extra`."""
    rng = random.Random(seed)
    texts = ["", " ", "\n", *extra]
    for _ in range(count):
        words = WORDS + rng.choice([[], [], rng.sample([*RARE, *extra], 2), list(extra)])
        length = rng.choice([1, 2, 3, 5, 10, 30, 100, 1000])
        texts.append(
            "".join(rng.choice(GAPS) + rng.choice(words) for _ in range(length)) + rng.choice(GAPS)
        )
    return texts


def train_sentencepiece(path, **options):
    """Trains a model like Llama 2's on prose and odd texts, unless the options say otherwise."""
    sentences = text_documents(50) + [text[:300] for text in odd_texts(0, 60) if text.strip()]
    llama = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}
    llama |= {"normalization_rule_name": "identity", "vocab_size": 600, "hard_vocab_limit": False}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **llama | options,
    )
    path.write_bytes(model.getvalue())
    return path


def loader_of(path, tmp_path, **keys) -> TokenizerLoader:
    """The loader of a run that has had no use for it yet."""
    files = write(tmp_path / "ids.jsonl", [{"text": [5, 6]}])
    train = iterator(files, tokenizer_path=str(path), tokenize_train_data=False, **keys)
    return train.tokenizer._loader


def ids_of(tokenizer, texts):
    return [ids.tolist() for ids in tokenizer.encode(texts)]


def maxtext_tokenizer(name):
    spec = importlib.util.find_spec("maxtext")
    if spec is None:
        pytest.skip("MaxText has the real tokenizers")
    return Path(spec.submodule_search_locations[0], "assets", "tokenizers", name)


def write_folder(folder, tokenizer, **files):
    """Writes `tokenizer.json`, and each of `files` as JSON beside it."""
    folder.mkdir()
    for name, content in {"tokenizer": tokenizer, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def added_token(content, **flags):
    plain = {
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }
    return {"content": content} | plain | flags


def spaced_bpe():
    """A `tokenizer.json` of the kind that Llama 2's was first published as."""
    specials = ["<unk>", "<s>", "</s>"]
    merges = [["t", "h"], ["th", "e"], ["▁", "the"], ["▁", "a"], ["e", "r"], ["▁", "▁"], ["a", "a"]]
    tokens = [
        *specials,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁theraiv<>s/",
        *map("".join, merges),
    ]
    marks = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    model = {
        "type": "BPE",
        "unk_token": "<unk>",
        "fuse_unk": True,
        "byte_fallback": True,
        "merges": merges,
    }
    return {
        "version": "1.0",
        "added_tokens": [{"id": id} | added_token(name) for id, name in enumerate(specials)],
        "normalizer": {"type": "Sequence", "normalizers": marks},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": None,
        "model": model | {"vocab": {token: id for id, token in enumerate(tokens)}},
    }


def byte_bpe():
    """A `tokenizer.json` like GPT-2's, with merges that show where text is split and normalized."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(byte) for byte in plain] + [chr(256 + i) for i in range(256 - len(plain))]
    merges = [
        ["t", "h"],
        ["th", "e"],
        ["Ġ", "the"],
        ["1", "2"],
        ["Ġ", "Ġ"],
        ["'", "L"],
        ["Ċ", "Ċ"],
        ["¹", "à"],
    ]
    vocabulary = {token: id for id, token in enumerate([*letters, *map("".join, merges)])}
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    specials = enumerate(["<|endoftext|>", "<|im_end|>"], len(vocabulary))
    return {
        "version": "1.0",
        "added_tokens": [{"id": id} | added_token(name) for id, name in specials],
        "normalizer": None,
        "pre_tokenizer": to_bytes,
        "post_processor": None,
        "decoder": to_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
