"""The fast backend gives the reference library's ids, and is used where it may be."""

import pickle
import sys

import numpy as np
import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2 as schema

import input_pipeline as ip
from input_pipeline._src.base import Ragged, Texts
from input_pipeline._src.tokenizers import fast
from input_pipeline._src.tokenizers.coverage import Coverage
from tests.support.data import write
from tests.support.loading import iterator
from tests.tokenizers import support
from tests.tokenizers.support import (
    ids_of,
    loader_of,
    maxtext_tokenizer,
    odd_texts,
    train_sentencepiece,
)

pytest.importorskip("gigatoken")

RUNS_OF_SPACES = ["▁" * length for length in range(2, 9)]
USER_PIECES = {
    "none": [],
    "tags": ["<sep>", "<sep>x", "ive", "\n", "\n\n", "中"],
    "spaced": ["▁river", "the▁Other", "<sep>"],
    "runs": [*RUNS_OF_SPACES, "\n", "<sep>"],
    "runs with holes": ["▁▁", "▁▁▁▁▁", "<sep>"],
}
EXTRA = ["<sep>", "<sep>x", "<ctl>", "the Other", "the▁Other", "▁river"]


def assert_same_ids(loader, expected, texts):
    """Checks the trainer's process, and a worker, which calls gigatoken in another way."""
    assert ids_of(loader.fastest, texts) == expected
    assert ids_of(pickle.loads(pickle.dumps(loader)).fastest, texts) == expected


def covered_share(loader, texts):
    return loader.fastest.coverage.covers(Texts.encode(texts)).mean()


@pytest.mark.parametrize("pieces", ["none", "tags"])
@pytest.mark.parametrize("removes_spaces", [False, True])
@pytest.mark.parametrize("normalizer", ["identity", "nmt_nfkc", "nfkc", "nmt_nfkc_cf", "nfkc_cf"])
def test_each_normalizer_gives_the_ids_of_sentencepiece(
    tmp_path, normalizer, removes_spaces, pieces
):
    path = train_sentencepiece(
        tmp_path / "t.model",
        normalization_rule_name=normalizer,
        remove_extra_whitespaces=removes_spaces,
        user_defined_symbols=USER_PIECES[pieces],
    )
    loader = loader_of(path, tmp_path)
    texts = odd_texts(1, 100, EXTRA)
    assert_same_ids(loader, sentencepiece.SentencePieceProcessor(str(path)).encode(texts), texts)
    is_plain = normalizer == "identity" and not removes_spaces
    assert (loader.backend.name == "gigatoken") == is_plain
    assert normalizer == "identity" or normalizer in loader.backend.reason


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("pieces", USER_PIECES)
def test_user_defined_pieces_give_the_ids_of_sentencepiece(tmp_path, pieces, prefix):
    path = train_sentencepiece(
        tmp_path / "t.model",
        user_defined_symbols=USER_PIECES[pieces],
        control_symbols=["<ctl>"],
        add_dummy_prefix=prefix,
    )
    loader = loader_of(path, tmp_path)
    texts = odd_texts(2, 300, EXTRA)
    assert_same_ids(loader, sentencepiece.SentencePieceProcessor(str(path)).encode(texts), texts)
    if prefix and pieces.startswith("runs"):  # The prefix and one space are such a piece.
        assert loader.backend.name == "sentencepiece"
    else:
        assert 0.1 < covered_share(loader, texts) < 1


@pytest.mark.parametrize(
    "options",
    [
        {"split_by_whitespace": False},
        {"allow_whitespace_only_pieces": True, "split_digits": True},
        {"split_by_unicode_script": False, "split_by_number": False, "character_coverage": 0.99},
        {"treat_whitespace_as_suffix": True},
        {"byte_fallback": False},
        {"model_type": "unigram"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_train_give_the_ids_of_sentencepiece(tmp_path, options):
    path = train_sentencepiece(tmp_path / "t.model", **options)
    texts = odd_texts(3, 200)
    assert_same_ids(
        loader_of(path, tmp_path),
        sentencepiece.SentencePieceProcessor(str(path)).encode(texts),
        texts,
    )


@pytest.mark.parametrize(
    ("pieces", "type", "reason"),
    [
        (["aab", "baa", "bab"], "NORMAL", "equal scores"),
        (["a§"], "NORMAL", "character"),
        (["aab"], "UNUSED", "unused"),
    ],
)
def test_a_model_that_was_extended_by_hand_gives_the_ids_of_sentencepiece(
    tmp_path, pieces, type, reason
):
    path = train_sentencepiece(tmp_path / "t.model")
    model = schema.ModelProto.FromString(path.read_bytes())
    known = {piece.piece for piece in model.pieces}
    for piece in sorted(set(pieces) - known):
        model.pieces.add(piece=piece, score=0, type=type)
    path.write_bytes(model.SerializeToString())
    loader = loader_of(path, tmp_path)
    texts = odd_texts(4, 50, ["baab", "a§", "aabab"])
    assert_same_ids(loader, sentencepiece.SentencePieceProcessor(str(path)).encode(texts), texts)
    assert reason in loader.backend.reason


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.llama2",
        "tokenizer.mistral-v3",
        pytest.param("tokenizer.gemma3", marks=pytest.mark.large),
    ],
)
def test_real_models_get_the_fast_backend_for_text_with_spaces_and_lines(tmp_path, name):
    path = maxtext_tokenizer(name)
    loader = loader_of(path, tmp_path)
    texts = odd_texts(
        5,
        300,
        ["<start_of_turn>", "[INST]", "<table>", "<unused1>", "\n" * 40, "\t" * 33, " " * 70],
    )
    assert ids_of(loader.fastest, texts) == sentencepiece.SentencePieceProcessor(str(path)).encode(
        texts
    )
    assert covered_share(loader, ["def f():\n\n    return  \u201cx\u201d < 2\t\U0001f600"]) == 1


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "name", ["LlamaTokenizer", "GemmaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer", "", "bytes"]
)
def test_folders_give_the_ids_of_tokenizers(tmp_path, name, legacy):
    tokenizer = (
        support.spaced_bpe()
        if name in ("LlamaTokenizer", "GemmaTokenizer", "")
        else support.byte_bpe()
    )
    config = {"tokenizer_class": name, "legacy": legacy, "pad_token": "<K>"}
    loader = loader_of(
        support.write_folder(tmp_path / "t", tokenizer, tokenizer_config=config), tmp_path
    )
    texts = odd_texts(6, 200, ["<K>", "<\u212a>"])
    assert_same_ids(loader, ids_of(loader.reference, texts), texts)
    assert loader.backend.name == ("tokenizers" if loader.reference.compiled else "gigatoken")


@pytest.mark.large
def test_qwen_gives_the_ids_of_tokenizers_for_every_covered_character(tmp_path):
    loader = loader_of(maxtext_tokenizer("qwen3-tokenizer"), tmp_path)
    characters = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
    covered = np.flatnonzero(loader.fastest.coverage.covers(Texts.encode(characters)))
    assert len(covered) > 50_000
    texts = ["a_s _1_. '_x\u0301_\u0323 __\n".replace("_", characters[index]) for index in covered]
    assert ids_of(loader.fastest, texts) == ids_of(loader.reference, texts)


def test_coverage_is_that_of_a_plain_search():
    coverage = Coverage(strings=frozenset(["<s>", "中文", "the Other"]), characters="▁\U0001f600")
    texts = odd_texts(7, 300, EXTRA)
    barred = [*coverage.strings, *coverage.characters]
    assert coverage.covers(Texts.encode(texts)).tolist() == [
        not any(part in text for part in barred) for text in texts
    ]


def test_texts_that_are_part_of_a_larger_buffer_get_their_own_ids(tmp_path):
    path = train_sentencepiece(
        tmp_path / "t.model", user_defined_symbols=RUNS_OF_SPACES, add_dummy_prefix=False
    )
    tokenizer = loader_of(path, tmp_path).fastest
    texts = Texts.encode(odd_texts(8, 40, EXTRA))
    for chosen in (slice(12, 30), np.array([30, 12, 12, 7]), slice(0, 1), slice(0, 0)):
        part = texts.take(chosen)
        assert ids_of(tokenizer, part) == [
            sentencepiece.SentencePieceProcessor(str(path)).encode(one) for one in part
        ]


def spoil_texts_with(word, monkeypatch):
    unchecked = fast.FastTokenizer.unchecked

    def spoilt(self, texts):
        pairs = zip(unchecked(self, texts), texts, strict=True)
        return Ragged.of([ids[1:] if word in text else ids for ids, text in pairs])

    monkeypatch.setattr(fast.FastTokenizer, "unchecked", spoilt)


def test_a_spot_check_that_fails_ends_the_run(tmp_path, sentencepiece_model, monkeypatch):
    spoil_texts_with("river", monkeypatch)
    train = iterator(
        write(tmp_path / "a.txt", ["the river " * 150]), tokenizer_path=sentencepiece_model
    )
    for _ in range(2):
        with pytest.raises(
            ip.ConfigError, match=r"other ids than sentencepiece.*Set tokenizer_backend=reference"
        ):
            next(train)
    assert train.tokenizer._loader.backend.name == "gigatoken"


def test_spot_checks_look_at_long_texts(tmp_path, sentencepiece_model, monkeypatch):
    spoil_texts_with("a" * 3000, monkeypatch)
    with pytest.raises(ip.ConfigError, match=r"the text of 3,\d+ bytes"):
        loader_of(sentencepiece_model, tmp_path).fastest.encode(
            ["a" * length for length in range(3001, 3600)]
        )


def test_the_loader_says_why_it_keeps_to_the_reference(tmp_path, sentencepiece_model, monkeypatch):
    backend = loader_of(sentencepiece_model, tmp_path, tokenizer_backend="reference").backend
    assert str(backend) == "sentencepiece (tokenizer_backend=reference)"
    spoil_texts_with("fox", monkeypatch)
    backend = loader_of(sentencepiece_model, tmp_path).backend
    assert str(backend) == "sentencepiece (gigatoken gives other ids for this model)"
