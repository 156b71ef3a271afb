"""Fill-in-the-middle: every piece fits a row, and gives its text back exactly."""

import collections
import json
import random
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support import data
from tests.support.loading import (
    check_resume_at_every_step,
    config_for,
    digests,
    documents_of,
    rows_of,
    take,
    through_json,
)

PRE, SUF, MID = MARKERS = [500, 501, 502]
FIM = {"rate": 1, "tokens": MARKERS}
LIBRARY = Path(sysconfig.get_path("stdlib"))
CODE = [(LIBRARY / name).read_text() for name in ("bisect.py", "colorsys.py", "html/entities.py")]
CODE[-1] = CODE[-1][:3000]


def odd_texts(count, longest=150):
    """Texts with characters of every width, runs of spaces, and a mark for a lost character."""
    rng = random.Random(0)
    parts = ["the", " a", "  ", "\n", "\t", "é", "語", "🙂", "\ufffd", "x=1", " "]
    return ["".join(rng.choices(parts, k=rng.randint(1, longest))) + str(i) for i in range(count)]


def code(files, tokenizer, fim=FIM, **keys):
    keys = {"max_target_length": 64, "vocab_size": 512} | keys
    keys.setdefault("mixture", {"code": {"path": files, "fim": fim}})
    return ip.create_host_iterator(config_for(tokenizer_path=tokenizer, **keys))[0]


def is_moved(piece):
    return MID in piece


def in_plain_order(piece, tokenizer):
    """Undoes either order, and takes the BOS and the EOS off."""
    ids = [id for id in piece if id not in (tokenizer.bos_id, tokenizer.eos_id)]
    if not is_moved(piece):
        return ids
    assert [id for id in ids if id in MARKERS] == MARKERS
    assert piece[:2] == (tokenizer.bos_id, PRE) and piece[-1] == tokenizer.eos_id
    suffix_at = ids.index(SUF)
    middle_at = ids.index(MID)
    return ids[1:suffix_at] + ids[middle_at + 1 :] + ids[suffix_at + 1 : middle_at]


def characters_of(batches, tokenizer):
    texts = [tokenizer.decode(in_plain_order(each, tokenizer)) for each in documents_of(batches)]
    return collections.Counter("".join(texts))


@pytest.fixture(params=["bytes", "sentencepiece"])
def tokenizer_path(request, hf_tokenizer, sentencepiece_model):
    return {"bytes": hf_tokenizer, "sentencepiece": sentencepiece_model}[request.param]


@pytest.mark.parametrize("rate", [1, 0.5])
@pytest.mark.parametrize("texts", [CODE, odd_texts(60)], ids=["code", "odd characters"])
def test_the_pieces_give_the_text_back_exactly(tmp_path, tokenizer_path, texts, rate):
    files = data.write(tmp_path / "a.jsonl", texts)
    keys = {"enable_data_shuffling": False, "packing": False}
    train = code(files, tokenizer_path, FIM | {"rate": rate}, **keys)
    pieces = documents_of(take(train))
    tokenizer = train.tokenizer
    ids = [id for piece in pieces for id in in_plain_order(piece, tokenizer)]
    plain = np.concatenate([tokenizer.encode(text) for text in texts])
    assert tokenizer.decode(ids) == tokenizer.decode(plain)
    assert np.mean([is_moved(piece) for piece in pieces]) == pytest.approx(rate, abs=0.1)
    assert train.stats()["documents"] == len(texts)


@pytest.mark.slow
def test_a_megabyte_of_the_standard_library_comes_back_from_packed_rows(tmp_path, tokenizer_path):
    texts = [path.read_text() for path in sorted(LIBRARY.glob("[a-d]*.py"))]
    files = data.write(tmp_path / "a.jsonl", texts)
    train = code(files, tokenizer_path, max_target_length=1024, data_worker_processes=1)
    pieces = documents_of(take(train))
    everything = "\0".join(texts)
    restored = [train.tokenizer.decode(in_plain_order(each, train.tokenizer)) for each in pieces]
    assert all(map(is_moved, pieces)) and all(text in everything for text in restored)
    without_spaces = collections.Counter("".join(restored).replace(" ", ""))
    assert without_spaces == collections.Counter("".join(texts).replace(" ", ""))
    assert train.stats()["padding_fraction"] < 0.05


@pytest.mark.parametrize("spm_rate", [0, 0.3, 1])
def test_spm_rate_is_the_share_with_the_suffix_first(tmp_path, hf_tokenizer, spm_rate):
    files = data.write(tmp_path / "a.jsonl", [f"{i:050}" for i in range(400)])
    pieces = documents_of(take(code(files, hf_tokenizer, FIM | {"spm_rate": spm_rate})))
    # One cut in 25 is at the start, which looks the same in both orders.
    assert np.mean([piece[2] == SUF for piece in pieces]) == pytest.approx(spm_rate, abs=0.09)


def test_cuts_fall_inside_tokens_and_differ_between_epochs(tmp_path, hf_tokenizer):
    files = data.write(tmp_path / "a.jsonl", ["the"])  # It is one token.
    keys = {"num_epoch": 80, "enable_data_shuffling": False}
    train = code(files, hf_tokenizer, FIM | {"spm_rate": 0}, **keys)
    pieces = documents_of(take(train))
    middles = {train.tokenizer.decode(piece[piece.index(MID) + 1 : -1]) for piece in pieces}
    assert middles == {"", "t", "h", "e", "th", "he", "the"}


def test_a_record_that_is_not_moved_has_its_usual_ids(tmp_path, sentencepiece_model):
    files = data.write(tmp_path / "a.jsonl", data.text_documents(80, longest=5))
    plain = documents_of(take(code(files, sentencepiece_model, fim=None)))
    mixed = documents_of(take(code(files, sentencepiece_model, FIM | {"rate": 0.5})))
    unmoved = [piece for piece in mixed if not is_moved(piece)]
    assert len(unmoved) > 20 and set(unmoved) < set(plain)


def test_it_mixes_with_plain_text_and_no_packing_parts_a_piece(tmp_path, hf_tokenizer):
    mixture = {
        "code": {"path": data.write(tmp_path / "a.jsonl", CODE), "fim": FIM},
        "web": data.write(tmp_path / "b.jsonl", data.text_documents(200)),
    }
    keys = {"add_source_column": True, "grain_packing_type": "concat_then_split"}
    train = code("", hf_tokenizer, mixture=mixture, **keys)
    for batch in take(train, 10):
        for source, row in zip(batch["source"], rows_of([batch]), strict=True):
            assert [is_moved(piece) for piece in row] == [source == 0] * len(row)
            assert all(in_plain_order(piece, train.tokenizer) for piece in row if source == 0)


def test_it_resumes_at_every_step(tmp_path, hf_tokenizer, small_windows):
    files = data.write(tmp_path / "a.jsonl", odd_texts(30))
    check_resume_at_every_step(lambda: code(files, hf_tokenizer, FIM | {"rate": 0.6}))


@pytest.mark.parametrize("lengths", [(64, 32, 128), (32, 200, 48)])
def test_a_new_row_length_repeats_and_skips_nothing(tmp_path, hf_tokenizer, small_windows, lengths):
    texts = odd_texts(60, longest=300)
    files = data.write(tmp_path / "a.jsonl", texts)
    batches = []
    state = None
    for length, steps in zip(lengths, (5, 3, None), strict=True):
        train = code(files, hf_tokenizer, FIM | {"rate": 0.7}, max_target_length=length)
        if state:
            train.set_state(through_json(state))
        batches += take(train, steps)
        state = train.get_state()
    assert characters_of(batches, train.tokenizer) == collections.Counter("".join(texts))


def test_other_keys_for_it_are_refused_at_a_resume(tmp_path, hf_tokenizer):
    files = data.write(tmp_path / "a.jsonl", CODE)
    state = code(files, hf_tokenizer).get_state()
    with pytest.raises(ip.StateError, match="fim=.*rate: 1.0.*fim=.*rate: 0.5"):
        code(files, hf_tokenizer, FIM | {"rate": 0.5}).set_state(state)


def test_truncation_keeps_one_whole_piece_and_counts_the_rest(tmp_path, hf_tokenizer):
    text = "0123456789" * 20
    train = code(data.write(tmp_path / "a.jsonl", [text]), hf_tokenizer, long_records="truncate")
    [piece] = documents_of(take(train))
    kept = train.tokenizer.decode(in_plain_order(piece, train.tokenizer))
    assert is_moved(piece) and len(kept) > 50 and text.startswith(kept)
    assert train.stats()["tokens_truncated"] == len(text) - len(kept) + 1  # and its EOS


def test_an_excluded_record_moves_no_other_piece(tmp_path, hf_tokenizer):
    records = [{"text": letter * 150, "id": letter} for letter in "bcd"]
    files = data.write(tmp_path / "a.jsonl", records)
    (tmp_path / "ids.txt").write_text("c\n")
    exclude = {"column": "id", "values": str(tmp_path / "ids.txt")}
    train = code(files, hf_tokenizer, train_exclude=exclude)
    whole = documents_of(take(code(files, hf_tokenizer)))
    excluded_id = train.tokenizer.id_of("c")
    assert documents_of(take(train)) == [piece for piece in whole if excluded_id not in piece]
    assert train.stats()["documents_excluded"] == 1


def test_markers_may_be_strings_and_a_text_that_quotes_one_stays_plain(tmp_path):
    names = ["<PRE>", "<SUF>", "<MID>"]
    model = data.train_sentencepiece(tmp_path / "t.model", user_defined_symbols=names)
    files = data.write(tmp_path / "a.jsonl", ["a b c", "<MID><MID><MID>"])
    fim = {"rate": 1, "tokens": names}
    train = code(files, model, fim, enable_data_shuffling=False, packing=False)
    moved, quoting = documents_of(take(train))
    assert [id for id in moved if id in (3, 4, 5)] == [3, 4, 5]  # after <unk>, <s> and </s>
    assert list(quoting[1:-1]) == train.tokenizer.encode("<MID><MID><MID>").tolist()


def test_a_tokenizer_that_drops_spaces_loses_none_at_a_cut(tmp_path):
    model = data.train_sentencepiece(tmp_path / "t.model", remove_extra_whitespaces=True)
    train = code(data.write(tmp_path / "a.jsonl", ["a b c d e f g h"]), model, num_epoch=40)
    pieces = documents_of(take(train))
    texts = {train.tokenizer.decode(in_plain_order(each, train.tokenizer)) for each in pieces}
    assert texts == {"a b c d e f g h"} and sum(map(is_moved, pieces)) > 25


@pytest.mark.processes
def test_workers_give_the_same_batches(tmp_path, sentencepiece_model, small_windows):
    files = data.write(tmp_path / "a.jsonl", odd_texts(60))
    expected = digests(take(code(files, sentencepiece_model, data_worker_processes=0)))
    assert digests(take(code(files, sentencepiece_model, data_worker_processes=1))) == expected


def test_inspect_shows_the_pieces_as_they_are_trained_on(tmp_path, hf_tokenizer, capsys):
    files = data.write(tmp_path / "a.jsonl", odd_texts(40, longest=8))
    keys = {"mixture": {"code": {"path": str(files), "fim": FIM}}, "tokenizer_path": hf_tokenizer}
    keys |= {"max_target_length": 64, "vocab_size": 512, "global_batch_size": 8}
    (tmp_path / "my.yml").write_text(json.dumps(keys))
    assert main(["inspect", str(tmp_path / "my.yml"), "--step=0", "--json"]) == 0
    shown = [
        [tuple(id for span in each["spans"] for id in span["ids"]) for each in row["documents"]]
        for row in json.loads(capsys.readouterr().out)["rows"]
    ]
    assert shown == rows_of(take(code(files, hf_tokenizer), 1))


def test_a_fim_outside_any_source_is_not_left_to_the_trainer(tmp_path):
    (tmp_path / "my.yml").write_text(json.dumps({"fim": FIM}))
    with pytest.raises(ip.ConfigError, match="mixture.NAME.fim"):
        ip.load_config(tmp_path / "my.yml")


def test_prepared_text_is_moved_when_it_is_read(tmp_path, hf_tokenizer):
    texts = odd_texts(30)
    source = {"path": str(data.write(tmp_path / "a.jsonl", texts)), "fim": FIM}
    keys = {"mixture": {"code": source}, "tokenizer_path": hf_tokenizer, "vocab_size": 512}
    keys |= {"max_target_length": 64, "global_batch_size": 8, "data_worker_processes": 0}
    (tmp_path / "my.yml").write_text(json.dumps(keys))
    assert main(["prepare", str(tmp_path / "my.yml"), f"--output={tmp_path / 'out'}"]) == 0
    train, _ = ip.create_host_iterator(ip.load_config(tmp_path / "out" / "config.yml"))
    batches = take(train)
    assert np.mean([is_moved(piece) for piece in documents_of(batches)]) > 0.9
    assert characters_of(batches, train.tokenizer) == collections.Counter("".join(texts))


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ({"fim": {"rate": 1}}, {}, r"code.fim.tokens=None"),
        ({"fim": FIM | {"rate": 2}}, {}, r"code.fim.rate=2"),
        ({"fim": FIM | {"spmrate": 0}}, {}, "Did you mean 'spm_rate'"),
        ({"fim": FIM | {"tokens": [500, 500, 502]}}, {}, "three that differ"),
        ({"fim": FIM | {"tokens": [500, 501, 512]}}, {}, "the id 512"),
        ({"fim": FIM | {"tokens": [500, 501, "<mid>"]}}, {}, "fim.tokens.*no single token"),
        ({"fim": FIM, "tokenize": False}, {}, "holds ids"),
        ({"fim": FIM, "task": "sft"}, {}, "task: pretrain"),
        ({"fim": FIM}, {"extra_columns": {"w": "int32"}}, "no extra_columns"),
        ({"fim": FIM}, {"max_target_length": 8}, "at least 16"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, hf_tokenizer, source, keys, message):
    files = data.write(tmp_path / "a.jsonl", ["text"])
    with pytest.raises(ip.ConfigError, match=message):
        code("", hf_tokenizer, mixture={"code": {"path": files} | source}, **keys)
