"""The ids that text gets, and where a tokenizer comes from."""

import base64
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sentencepiece

import input_pipeline as ip
from input_pipeline._src.tokenizers import loader, reference
from tests.frozen import corrected
from tests.support import data
from tests.support.data import text_documents, write
from tests.support.loading import digests, documents_of, iterator, iterators, load, take

ODD_TEXTS = [
    "a <s> b",
    "end</s>",
    "<|endoftext|> the",
    "<unk>",
    "  two  spaces ",
    "tab\tand\nline",
    "naïve 中文 😀 \0",
]


@pytest.mark.parametrize(("bos", "eos"), list(itertools.product([True, False], repeat=2)))
def test_bos_and_eos_are_exactly_as_asked(tmp_path, sentencepiece_model, hf_tokenizer, bos, eos):
    files = write(tmp_path / "a.txt", ["the river"])
    pieces, hf = (
        sentencepiece.SentencePieceProcessor(sentencepiece_model),
        data.hf_reference(Path(hf_tokenizer)),
    )
    for path, first, body, last in (
        (sentencepiece_model, 1, pieces.encode("the river"), 2),
        (
            hf_tokenizer,
            hf.token_to_id("<s>"),
            hf.encode("the river").ids[1:],
            hf.token_to_id("<|endoftext|>"),
        ),
    ):
        [batch] = load(files, tokenizer_path=path, add_bos=bos, add_eos=eos)
        expected = (*[first] * bos, *body, *[last] * eos)
        assert documents_of([batch]) == [expected]
        assert (batch["targets_segmentation"] > 0).sum() == len(
            expected
        ) - 1  # though the pad is the EOS


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_every_backend_gives_the_reference_ids(
    tmp_path, sentencepiece_model, hf_tokenizer, backend
):
    texts = ODD_TEXTS + text_documents(200)
    files = write(tmp_path / "a.array_record", texts)
    unigram = data.train_sentencepiece(
        tmp_path / "u.model",
        model_type="unigram",
        vocab_size=60,
        byte_fallback=False,
        hard_vocab_limit=False,
    )
    hf = data.hf_reference(Path(hf_tokenizer))
    for path, encode in (
        (sentencepiece_model, sentencepiece.SentencePieceProcessor(sentencepiece_model).encode),
        (unigram, sentencepiece.SentencePieceProcessor(unigram).encode),
        (hf_tokenizer, lambda text: hf.encode(text, add_special_tokens=False).ids),
    ):
        keys = {
            "add_bos": False,
            "add_eos": False,
            "max_target_length": 128,
            "tokenizer_backend": backend,
        }
        assert sorted(documents_of(load(files, tokenizer_path=path, **keys))) == sorted(
            tuple(encode(t)) for t in texts
        )


def test_a_text_that_has_its_bos_or_eos_already_gets_one_of_each(tmp_path, hf_tokenizer):
    hf = data.hf_reference(Path(hf_tokenizer))
    bos, eos = hf.token_to_id("<s>"), hf.token_to_id("<|endoftext|>")
    texts = [
        "<s>the",
        "the<|endoftext|>",
        "<s>the<|endoftext|>",
        "the",
        "<|endoftext|>the<s>",
        "<s>",
    ]
    files = write(tmp_path / "a.txt", texts)
    the = hf.token_to_id("the")
    expected = [(bos, the, eos)] * 4 + [(bos, eos, the, bos, eos), (bos, eos)]
    assert sorted(documents_of(load(files, tokenizer_path=hf_tokenizer))) == sorted(expected)
    as_written = documents_of(
        load(files, tokenizer_path=hf_tokenizer, add_bos=False, add_eos=False)
    )
    assert {(bos, the), (the, eos), (bos, the, eos)} <= set(as_written)


def test_add_eos_is_refused_if_the_tokenizer_has_none(tmp_path):
    files = write(tmp_path / "a.txt", ["the river"])
    path = data.train_sentencepiece(tmp_path / "t.model", eos_id=-1)
    with pytest.raises(ip.ConfigError, match=r"has no EOS token.*Set add_eos=false"):
        load(files, tokenizer_path=path)
    expected = sentencepiece.SentencePieceProcessor(path).encode("the river", add_bos=True)
    assert documents_of(load(files, tokenizer_path=path, add_eos=False)) == [tuple(expected)]


def test_a_tokenizer_with_no_bos_just_runs(tmp_path, caplog):
    path = data.train_sentencepiece(tmp_path / "t.model", bos_id=-1)
    expected = sentencepiece.SentencePieceProcessor(path).encode("the river", add_eos=True)
    assert documents_of(load(write(tmp_path / "a.txt", ["the river"]), tokenizer_path=path)) == [
        tuple(expected)
    ]
    assert "add_bos" not in caplog.text


def test_threads_that_ask_at_once_load_one_fast_tokenizer(
    tmp_path, sentencepiece_model, monkeypatch
):
    loads = []
    pytest.importorskip("gigatoken")
    monkeypatch.setattr(
        loader, "load_fast", lambda given, *_: loads.append(time.sleep(0.1)) or given
    )
    path = write(tmp_path / "a.jsonl", [{"text": [5, 6]}])
    tokenizer = iterator(
        path, tokenizer_path=sentencepiece_model, tokenize_train_data=False
    ).tokenizer
    model = sentencepiece.SentencePieceProcessor(sentencepiece_model)
    assert tokenizer.encode("the river").tolist() == model.encode("the river")
    assert not loads
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(tokenizer.encode, ["the river " * 300] * 8))
    assert [ids.tolist() for ids in results] == [model.encode("the river " * 300)] * 8
    assert len(loads) == 1


def test_tiktoken_keeps_special_strings_as_text_and_survives_a_huge_word(tmp_path):
    ranks = [bytes([byte]) for byte in range(256)] + [b"aa"]
    (tmp_path / "t.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(ranks))
    )
    files = write(tmp_path / "a.txt", ["<|end_of_text|>", "a" * 500_001])
    keys = {
        "tokenizer_path": tmp_path / "t.tiktoken",
        "max_target_length": 300_000,
        "global_batch_size": 1,
    }
    assert sorted(documents_of(load(files, **keys))) == [
        (257, *b"<|end_of_text|>", 258),
        (257, *[256] * 250_000, 97, 258),
    ]


def test_a_rank_file_is_followed_by_256_special_ids(tmp_path):
    (tmp_path / "t.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(bytes([i])), i) for i in range(256))
    )
    tokenizer = iterator(
        write(tmp_path / "a.txt", ["a"]), tokenizer_path=tmp_path / "t.tiktoken"
    ).tokenizer
    assert tokenizer.vocab_size == 512
    assert tokenizer.decode([256 + 9, 511]) == "<|eot_id|><|reserved_special_token_247|>"


def test_a_tokenizer_comes_from_a_bucket_or_the_hub(
    tmp_path, bucket, gcs, hf_tokenizer, sentencepiece_model
):
    files = write(tmp_path / "a.txt", text_documents(5))
    data.write_hf_tokenizer(bucket[0] / "hf")
    data.write_hf_tokenizer(gcs.root / "hub" / "maker" / "model" / ("a" * 40))
    (bucket[0] / "t.model").write_bytes(Path(sentencepiece_model).read_bytes())
    expected = digests(load(files, tokenizer_path=hf_tokenizer))
    for path in (f"{bucket[1]}/hf", f"{bucket[1]}/hf/tokenizer.json", "maker/model"):
        assert digests(load(files, tokenizer_path=path, tokenizer_type="huggingface")) == expected
    assert digests(load(files, tokenizer_path=f"{bucket[1]}/t.model")) == digests(
        load(files, tokenizer_path=sentencepiece_model)
    )
    for keys, message in (
        ({"tokenizer_path": "maker/absent", "tokenizer_type": "huggingface"}, "maker/absent"),
        ({"tokenizer_path": "gone.model"}, "does not exist"),
        ({"tokenizer_path": files}, "is not a sentencepiece tokenizer"),
    ):
        with pytest.raises(ip.ConfigError, match=message):
            iterator(files, **keys)


def test_an_error_never_looks_like_the_end(tmp_path, sentencepiece_model, monkeypatch):
    encode = reference.SentencePiece.encode
    monkeypatch.setattr(
        reference.SentencePiece,
        "encode",
        lambda s, texts: next(iter(())) if "x" in texts else encode(s, texts),
    )
    train = iterator(
        write(tmp_path / "a.txt", ["a", "x"]),
        tokenizer_path=sentencepiece_model,
        tokenizer_backend="reference",
    )
    for _ in range(2):
        with pytest.raises(
            ip.DataError, match=r"a\.txt, line 2: the tokenizer raised StopIteration"
        ):
            next(train)


def test_a_sentencepiece_model_in_a_bucket_is_used_also_with_dataset_type_hf(
    tmp_path, bucket, sentencepiece_model
):
    files = write(tmp_path / "a.txt", text_documents(5))
    (bucket[0] / "tokenizer.llama2").write_bytes(Path(sentencepiece_model).read_bytes())
    keys = {
        "dataset_type": "hf",
        "hf_path": "text",
        "hf_train_files": files,
        "tokenizer_type": "sentencepiece",
    }
    assert digests(load(tokenizer_path=f"{bucket[1]}/tokenizer.llama2", **keys)) == digests(
        load(files, tokenizer_path=sentencepiece_model)
    )


@pytest.mark.parametrize("names", [["vocab.json", "merges.txt"], ["spiece.model"]])
def test_a_tokenizer_with_only_older_files_is_refused_by_their_names(tmp_path, names):
    (tmp_path / "tokenizer").mkdir()
    for name in names:
        (tmp_path / "tokenizer" / name).write_text("{}")
    with pytest.raises(ip.ConfigError, match=f"has {' and '.join(names)}, but no tokenizer.json"):
        iterator(write(tmp_path / "a.txt", ["a"]), tokenizer_path=tmp_path / "tokenizer")


def test_special_tokens_that_only_the_models_config_names_are_added(tmp_path):
    keys = corrected.CASES["bos in config.json"](tmp_path)
    assert {(document[0], document[-1]) for document in documents_of(load(**keys))} == {(263, 264)}


def test_a_resume_uses_the_revision_of_the_tokenizer_in_its_state(tmp_path, gcs, small_windows):
    files, repo = write(tmp_path / "a.txt", text_documents(99)), f"maker/{tmp_path.name}"
    data.write_hf_tokenizer(gcs.root / "hub" / repo / ("a" * 40))
    keys = {"tokenizer_type": "huggingface", "grain_eval_files": files, "eval_interval": 1}
    train, evaluation = iterators(files, tokenizer_path=repo, **keys)
    take(train, 2)
    state, expected = train.get_state(), [digests(take(each)) for each in (train, evaluation)]
    data.write_hf_tokenizer(moved := gcs.root / "hub" / repo / ("b" * 40))
    (moved / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    assert (
        digests(take(iterators(files, tokenizer_path=f"{repo}@{'a' * 40}", **keys)[1]))
        == expected[1]
    )
    train, evaluation = iterators(files, tokenizer_path=repo, **keys)
    assert digests(take(evaluation)) != expected[1]
    train.set_state(state)
    assert [digests(take(each)) for each in (train, evaluation)] == expected
