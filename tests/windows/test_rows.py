"""What is in a batch, through the public iterator on one host."""

import base64
import collections
import itertools
import logging
from pathlib import Path

import jax
import numpy as np
import pytest
import sentencepiece

import input_pipeline as ip
from input_pipeline._src.tokenizers import fast, reference
from tests.frozen import corrected
from tests.support import data
from tests.support.data import id_documents, text_documents, write
from tests.support.loading import config_for, digests, documents_of, iterator, iterators, load, rows_of, take

ODD_TEXTS = ["a <s> b", "end</s>", "<|endoftext|> the", "<unk>", "  two  spaces ", "tab\tand\nline", "naïve 中文 😀 \0"]


@pytest.mark.parametrize(("masked", "crossing"), [(True, 0), (False, 2)])
def test_the_six_columns(tmp_path, masked, crossing):
    files = write(tmp_path / "a.array_record", [(5, 0, 7), (0, 9)])
    [batch] = load(files, max_target_length=7, global_batch_size=2, mask_document_boundaries=masked)
    expected = {
        "inputs": [5, 0, 7, 0, 9, 0, 0],
        "inputs_position": [0, 1, 2, 0, 1, 0, 0],
        "inputs_segmentation": [1, 1, 1, 2, 2, 0, 0],
        "targets": [0, 7, 0, 9, 0, 0, 0],
        "targets_position": [0, 1, 2, 0, 1, 0, 0],
        "targets_segmentation": [1, 1, crossing, 2, 0, 0, 0],
    }
    assert {name: column.tolist() for name, column in batch.items()} == {k: [v, [0] * 7] for k, v in expected.items()}
    assert {column.dtype for column in batch.values()} == {np.dtype("int32")}


@pytest.mark.parametrize("length", [32767, 32768, 70000])
def test_very_long_rows_count_positions_and_segments(tmp_path, length):
    files = write(tmp_path / "a.jsonl", [[3] * length, *[[4]] * length])
    [batch] = load(files, max_target_length=length, global_batch_size=8, enable_data_shuffling=False)
    assert batch["inputs_position"][0].tolist() == list(range(length))
    ones = batch["inputs_segmentation"][1:][batch["inputs_segmentation"][1:] > 0]
    assert ones.tolist() == [n for row in batch["inputs_segmentation"][1:] for n in range(1, row.max() + 1)]
    assert len(ones) == length


def test_a_long_document_is_cut_into_pieces_or_counted_as_truncated(tmp_path):
    files = write(tmp_path / "a.array_record", [range(100, 125)])
    pieces = documents_of(load(files, max_target_length=8, use_truncation=False))
    assert sorted(pieces) == [tuple(range(start, min(start + 8, 125))) for start in (100, 108, 116, 124)]
    train = iterator(files, max_target_length=8)
    assert documents_of(take(train)) == [tuple(range(100, 108))]
    assert train.stats()["tokens_truncated"] == 17


def test_concatenating_leaves_no_gaps(tmp_path):
    documents = [range(100 * size, 101 * size) for size in range(10, 20)]
    rows = rows_of(
        load(
            write(tmp_path / "a.jsonl", map(list, documents)),
            max_target_length=7,
            grain_packing_type="concat_then_split",
        )
    )
    assert sorted(sum(map(len, row)) for row in rows) == [5] + [7] * 20
    assert sorted(id for row in rows for piece in row for id in piece) == [id for ids in documents for id in ids]


@pytest.mark.parametrize("packing", ["first_fit", "best_fit", "concat_then_split"])
def test_a_row_has_at_most_max_segments(tmp_path, packing):
    files = write(tmp_path / "a.jsonl", [(i, i) for i in range(20)])
    assert [len(row) for row in rows_of(load(files, max_segments_per_seq=4, grain_packing_type=packing))] == [4] * 5


def test_rows_of_web_like_lengths_are_over_99_percent_full(tmp_path):
    lengths = np.random.default_rng(0).lognormal(5.6, 1.14, 4000).astype(int) + 5
    rng = np.random.default_rng(1)
    files = write(tmp_path / "a.array_record", [rng.integers(0, 3000, length).tolist() for length in lengths])
    batches = load(files, max_target_length=2048)[:-1]
    assert np.mean([batch["inputs_segmentation"] > 0 for batch in batches]) > 0.99


def test_tuning_keys_never_change_the_batches(tmp_path):
    files = write(tmp_path / "a.array_record", id_documents(34))
    runs = [digests(load(files, global_batch_size=16, packing=False, grain_worker_count=n)) for n in (0, 1, 4)]
    assert runs[0] == runs[1] == runs[2]
    assert len(runs[0]) == 3


@pytest.mark.parametrize(("bos", "eos"), list(itertools.product([True, False], repeat=2)))
def test_bos_and_eos_are_exactly_as_asked(tmp_path, sentencepiece_model, hf_tokenizer, bos, eos):
    files = write(tmp_path / "a.txt", ["the river"])
    pieces, hf = sentencepiece.SentencePieceProcessor(sentencepiece_model), data.hf_reference(Path(hf_tokenizer))
    for path, first, body, last in (
        (sentencepiece_model, 1, pieces.encode("the river"), 2),
        (hf_tokenizer, hf.token_to_id("<s>"), hf.encode("the river").ids[1:], hf.token_to_id("<|endoftext|>")),
    ):
        [batch] = load(files, tokenizer_path=path, add_bos=bos, add_eos=eos)
        expected = (*[first] * bos, *body, *[last] * eos)
        assert documents_of([batch]) == [expected]
        assert (batch["targets_segmentation"] > 0).sum() == len(expected) - 1  # though the pad is the EOS


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_every_backend_gives_the_reference_ids(tmp_path, sentencepiece_model, hf_tokenizer, backend):
    texts = ODD_TEXTS + text_documents(200)
    files = write(tmp_path / "a.array_record", texts)
    unigram = data.train_sentencepiece(
        tmp_path / "u.model", model_type="unigram", vocab_size=60, byte_fallback=False, hard_vocab_limit=False
    )
    hf = data.hf_reference(Path(hf_tokenizer))
    for path, encode in (
        (sentencepiece_model, sentencepiece.SentencePieceProcessor(sentencepiece_model).encode),
        (unigram, sentencepiece.SentencePieceProcessor(unigram).encode),
        (hf_tokenizer, lambda text: hf.encode(text, add_special_tokens=False).ids),
    ):
        keys = {"add_bos": False, "add_eos": False, "max_target_length": 128, "tokenizer_backend": backend}
        assert sorted(documents_of(load(files, tokenizer_path=path, **keys))) == sorted(tuple(encode(t)) for t in texts)


def test_the_fast_tokenizer_is_used_until_a_spot_check_fails(tmp_path, sentencepiece_model, monkeypatch, caplog):
    pytest.importorskip("gigatoken")
    train = iterator(write(tmp_path / "a.txt", ["the river"]), tokenizer_path=sentencepiece_model)
    assert isinstance(train._stream._tasks.tokenizer.fastest, fast.CheckedTokenizer)
    monkeypatch.setattr(fast.CheckedTokenizer, "unchecked", lambda self, texts: [np.array([9])] * len(texts))
    expected = sentencepiece.SentencePieceProcessor(sentencepiece_model).encode("the river", add_bos=True, add_eos=True)
    assert documents_of(take(train)) == [tuple(expected)]
    assert "disagrees with the reference" in caplog.text
    probed = iterator(str(tmp_path / "a.txt"), tokenizer_path=sentencepiece_model)._stream._tasks.tokenizer.fastest
    assert isinstance(probed, reference.SentencePiece)


def test_tiktoken_keeps_special_strings_as_text_and_survives_a_huge_word(tmp_path):
    ranks = [bytes([byte]) for byte in range(256)] + [b"aa"]
    (tmp_path / "t.tiktoken").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(ranks)))
    files = write(tmp_path / "a.txt", ["<|end_of_text|>", "a" * 500_001])
    keys = {"tokenizer_path": tmp_path / "t.tiktoken", "max_target_length": 300_000, "global_batch_size": 1}
    assert sorted(documents_of(load(files, **keys))) == [
        (257, *b"<|end_of_text|>", 258),
        (257, *[256] * 250_000, 97, 258),
    ]


def test_a_tokenizer_comes_from_a_bucket_or_the_hub(tmp_path, bucket, gcs, hf_tokenizer, sentencepiece_model):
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
        reference.SentencePiece, "encode", lambda s, texts: next(iter(())) if "x" in texts else encode(s, texts)
    )
    train = iterator(
        write(tmp_path / "a.txt", ["a", "x"]), tokenizer_path=sentencepiece_model, tokenizer_backend="reference"
    )
    for _ in range(2):
        with pytest.raises(ip.DataError, match=r"a\.txt, line 2: the tokenizer raised StopIteration"):
            next(train)


@pytest.mark.parametrize("ending", ["array_record", "parquet", "jsonl"])
@pytest.mark.parametrize(
    ("documents", "keys", "message"),
    [
        ([(1, 2)], {"tokenize_train_data": True}, "token ids in the column 'text'. Set tokenize_train_data=false"),
        (["a b"], {}, "text in the column 'text'. Set tokenize_train_data=true"),
        (
            ["a b"],
            {"train_data_columns": "txt"},
            r"columns text, but train_data_columns=\['txt'\]. Did you mean 'text'",
        ),
        ([(1, 2**31)], {}, "id 2147483648 in the column 'text'.*int32.*train_data_columns"),
        ([(1, -100)], {}, "id -100"),
    ],
)
def test_a_flag_that_disagrees_with_the_data_is_named(tmp_path, sentencepiece_model, ending, documents, keys, message):
    files = write(tmp_path / f"a.{ending}", documents * 3)
    with pytest.raises(ip.ConfigError, match=message):
        load(files, **{"tokenizer_path": sentencepiece_model, "tokenize_train_data": False} | keys)


def test_loaded_rows_follow_the_real_ones_as_minus_one(tmp_path):
    files = write(tmp_path / "a.jsonl", id_documents(50))
    trained, loaded = (
        load(files, batch_layout=layout, expansion_factor_real_data=2) for layout in ("trained", "loaded")
    )
    assert digests({name: column[:8] for name, column in batch.items()} for batch in loaded) == digests(trained)
    assert all(column.shape == (16, 32) and (column[8:] == -1).all() for batch in loaded for column in batch.values())


@pytest.mark.parametrize(("rows", "shard"), [(8, (2, 32)), (6, (3, 32)), (3, (3, 32))])
def test_trailing_axes_are_left_out_until_the_batch_divides(tmp_path, rows, shard):
    keys = {"ici_data_parallelism": 2, "global_batch_size": rows}
    batch = next(iterator(write(tmp_path / "a.jsonl", id_documents(50)), **keys))
    assert {column.sharding.shard_shape(column.shape) for column in batch.values()} == {shard}


def test_create_mesh_follows_maxtexts_keys():
    def shape(**keys):
        return {axis: size for axis, size in ip.create_mesh(ip.Config(**keys)).shape.items() if size > 1}

    assert shape() == {"fsdp": 4}
    assert shape(ici_pipeline_parallelism=2) == {"stage": 2, "fsdp": 2}
    assert shape(mesh_axes=["batch", "model"], ici_model_parallelism=2) == {"batch": 2, "model": 2}
    for keys in (
        {"ici_tensor_parallelism": 3},
        {"ici_data_parallelism": -1},
        {"ici_tensr_parallelism": 2},
        {"num_slices": 2},
    ):
        with pytest.raises(ip.ConfigError, match=r"parallelism|num_slices"):
            shape(**keys)


def test_synthetic_data_is_one_fixed_batch_that_resumes():
    keys = {"dataset_type": "synthetic", "vocab_size": 50, "eval_interval": 1, "eval_steps": 2}
    train, evaluation = iterators(**keys)
    first, second = take(train, 2)
    assert digests([first]) == digests([second])
    assert set(first["inputs"].ravel()) <= set(range(50)) and len(set(first["inputs"].ravel())) > 40
    assert (first["targets"][:, :-1] == first["inputs"][:, 1:]).all()
    assert len(list(evaluation)) == len(list(evaluation)) == 2
    other = iterator(**keys)
    other.set_state(train.get_state())
    assert other.stats()["batches"] == 2


def test_next_compiles_nothing_also_in_another_mesh_context(tmp_path, small_windows, caplog):
    keys = {"enable_rampup_batch_size": True, "per_device_batch_size_start": 1, "per_device_batch_size_increment": 1}
    config = config_for(write(tmp_path / "a.jsonl", id_documents(300)), global_rampup_samples=20, **keys)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        train, _ = ip.create_data_iterator(config, jax.make_mesh((4,), ("x",)))
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            sizes = collections.Counter(len(batch["inputs"]) for batch in train)
    assert sizes[4] == 5 and sizes[8] > 5
    assert "ompil" not in caplog.text


def test_a_sentencepiece_model_in_a_bucket_is_used_also_with_dataset_type_hf(tmp_path, bucket, sentencepiece_model):
    files = write(tmp_path / "a.txt", text_documents(5))
    (bucket[0] / "tokenizer.llama2").write_bytes(Path(sentencepiece_model).read_bytes())
    keys = {"dataset_type": "hf", "hf_path": "text", "hf_train_files": files, "tokenizer_type": "sentencepiece"}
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
    assert digests(take(iterators(files, tokenizer_path=f"{repo}@{'a' * 40}", **keys)[1])) == expected[1]
    train, evaluation = iterators(files, tokenizer_path=repo, **keys)
    assert digests(take(evaluation)) != expected[1]
    train.set_state(state)
    assert [digests(take(each)) for each in (train, evaluation)] == expected
