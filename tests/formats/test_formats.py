import codecs
import collections
import concurrent.futures
import gc
import gzip
import json
import lzma
import os
import random
import resource
import struct
import types
import zlib
from pathlib import Path

import fsspec
import grain
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece

import input_pipeline as ip
from input_pipeline._src.workers import WindowExecutor
from tests.support import data
from tests.support.data import EOD, id_documents, text_documents, write, write_shards
from tests.support.loading import (
    check_resume_at_every_step,
    digests,
    documents_of,
    iterator,
    load,
    rows_of,
    skip,
    take,
)
from tests.support.threads import numpy_iterator, run_threads

IDS, TEXTS = id_documents(300), text_documents(300)
EITHER = [
    "array_record",
    "tfrecord",
    "tfrecord.gz",
    "parquet",
    "arrow",
    "jsonl",
    "jsonl.gz",
    "jsonl.zst",
    "json.gz",
]
CASES = [(e, text) for e in EITHER for text in (True, False)] + [
    ("txt", True),
    ("txt.gz", True),
    ("bin", False),
    ("npy", False),
]
FAULTS = [
    {"status": 429, "rate": 0.025},
    {"status": 503, "rate": 0.025},
    {"cut": True, "times": 1, "match": "download"},
]


def case_keys(folder, ending, text, model):
    write_shards(folder, ending, TEXTS if text else IDS, 3)
    keys = {"mmap_eod_id": EOD, "packing_max_segments_per_sample": 0, "max_target_length": 64}
    return keys | ({"tokenizer_path": model} if text else {})


@pytest.mark.parametrize(("ending", "text"), CASES)
@pytest.mark.large
def test_a_format_gives_each_document_once_and_resumes_from_disk_and_a_faulty_bucket(
    bucket, gcs, small_windows, sentencepiece_model, ending, text
):
    folder, url = bucket
    keys = case_keys(folder, ending, text, sentencepiece_model)
    encode = sentencepiece.SentencePieceProcessor(sentencepiece_model).encode
    expected = [tuple(ids) for ids in encode(TEXTS, add_bos=True, add_eos=True)] if text else IDS
    batches = check_resume_at_every_step(lambda: numpy_iterator(folder, **keys))
    if ending in ("bin", "npy"):  # Their documents run on from row to row.
        assert sorted(id for piece in documents_of(batches) for id in piece) == sorted(
            id for ids in IDS for id in ids
        )
    else:
        assert sorted(documents_of(batches)) == sorted(expected)
    in_order = documents_of(
        load(folder, enable_data_shuffling=False, packing=ending == "npy", **keys)
    )
    assert [id for piece in in_order for id in piece] == [id for ids in expected for id in ids]
    gcs.set_faults(*FAULTS)
    with iterator(url, **keys) as first, iterator(url, **keys) as second:
        start = take(first, 3)
        second.set_state(first.get_state())
        assert digests(start + take(second)) == digests(batches)


def _all_formats(host, url, cases):
    return [
        digests(take(host.iterator(f"{url}/{name}", expansion_factor_real_data=1.5, **keys)))
        for name, keys in cases
    ]


@pytest.mark.large
@pytest.mark.slow
def test_every_format_gives_the_same_batches_on_three_hosts(
    bucket, gcs, small_windows, sentencepiece_model
):
    folder, url = bucket
    cases = [
        (f"{e}-{text}", case_keys(folder / f"{e}-{text}", e, text, sentencepiece_model))
        for e, text in CASES
    ]
    expected = [digests(load(folder / name, **keys)) for name, keys in cases]
    gcs.set_faults(*FAULTS)
    assert run_threads(_all_formats, 3, url=url, cases=cases) == [expected] * 3


@pytest.mark.parametrize(
    ("ending", "row_group"), [("parquet", 10**6), ("jsonl.gz", 0), ("parquet", 1), ("arrow", 10**6)]
)
@pytest.mark.large
@pytest.mark.slow
def test_one_stream_far_larger_than_a_window_is_read_once_and_shuffled(
    tmp_path, small_windows, ending, row_group
):
    files = write(tmp_path / f"a.{ending}", documents := id_documents(1500), row_group)
    found = documents_of(
        check_resume_at_every_step(lambda: numpy_iterator(files, global_batch_size=24), ahead=1)
    )
    assert sorted(found) == documents and found[:50] != sorted(found[:50])


def test_plain_and_compressed_files_mix_in_one_source(tmp_path, small_windows):
    write(tmp_path / "a.jsonl", IDS[:200])
    write(tmp_path / "b.jsonl.gz", IDS[200:])
    assert sorted(documents_of(check_resume_at_every_step(lambda: iterator(tmp_path)))) == IDS


@pytest.mark.parametrize("ending", ["array_record", "bin"])
@pytest.mark.large
@pytest.mark.slow
def test_a_global_shuffle_mixes_record_by_record(tmp_path, small_windows, ending):
    files = write_shards(tmp_path, ending, IDS, 3)
    found = documents_of(
        check_resume_at_every_step(lambda: iterator(files, data_shuffle="global", packing=False))
    )
    assert sorted(found) == IDS
    with pytest.raises(ip.ConfigError, match="needs an index"):
        iterator(write(tmp_path / "x" / "a.jsonl", IDS), data_shuffle="global")


LINES = b"".join(json.dumps({"text": text}).encode() + b"\n" for text in TEXTS[:20])
UNTIDY = {
    "BOM.JSONL": codecs.BOM_UTF8 + LINES,
    "crlf.jsonl": LINES.replace(b"\n", b"\r\n"),
    "blank lines.jsonl": b"\n" + LINES.replace(b"\n", b"\n \t\r\n"),
    "no final newline [1].ndjson": LINES.rstrip(),
    "empty text.jsonl": b'{"text": ""}\n' + LINES,
    "other fields.jsonl": b"".join(
        line[:-1] + b', "x": %s}\n' % x
        for line, x in zip(LINES.splitlines(), [b"1", b'"a"', b"[{}]", b"NaN"] * 5, strict=True)
    ),
    "A.JSONL.GZ": gzip.compress(LINES[:99])
    + gzip.compress(codecs.BOM_UTF8[:0] + LINES[99:])
    + bytes(100),
    "crlf.txt": codecs.BOM_UTF8 + "\r\n\r\n".join(TEXTS[:20]).encode(),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_give_the_clean_result(tmp_path, sentencepiece_model, name):
    expected = digests(
        load(write(tmp_path / "clean.jsonl", TEXTS[:20]), tokenizer_path=sentencepiece_model)
    )
    (folder := tmp_path / "my data").mkdir()
    for each, content in {
        name: UNTIDY[name],
        "_SUCCESS": b"",
        f".{name}.crc": b"x",
        "SHA256SUMS": b"x",
        "README.md": b"x",
        f"{name}.bak": UNTIDY[name],
        f"{name}~": UNTIDY[name],
    }.items():
        (folder / each).write_bytes(content)
    for pattern in (folder, f"{folder}/*", folder / name):
        assert digests(load(pattern, tokenizer_path=sentencepiece_model)) == expected


@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.dictionary(pa.int8(), pa.string()), pa.binary(), pa.string_view()],
)
def test_parquet_text_of_any_type(tmp_path, sentencepiece_model, kind):
    pq.write_table(
        pa.table({"id": range(20), "text": pa.array(TEXTS[:20]).cast(kind)}), tmp_path / "a.parquet"
    )
    found, expected = (
        load(path, tokenizer_path=sentencepiece_model)
        for path in (tmp_path / "a.parquet", write(tmp_path / "b.txt", TEXTS[:20]))
    )
    assert digests(found) == digests(expected)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", ">u2"]
)
def test_ids_of_any_width(tmp_path, dtype):
    ids = np.arange(1, 65).astype(dtype).reshape(2, 32)
    np.save(tmp_path / "a.npy", ids)
    cases = [("a.npy", {})]
    if dtype[0] != ">":
        ids.tofile(tmp_path / "bare.npy")
        cases.append(("bare.npy", {"token_dtype": dtype}))
        item = pa.from_numpy_dtype(ids.dtype)
        for i, kind in enumerate((pa.list_(item), pa.large_list(item), pa.list_(item, 32))):
            pq.write_table(
                pa.table({"text": pa.array(ids.tolist(), kind)}), tmp_path / f"{i}.parquet"
            )
            cases.append((f"{i}.parquet", {}))
    for name, keys in cases:
        assert sorted(documents_of(load(tmp_path / name, **keys))) == [
            tuple(range(1, 33)),
            tuple(range(33, 65)),
        ]


def test_parquet_fetches_only_the_wanted_column(bucket, gcs):
    rng = random.Random(0)
    write(
        bucket[0] / "a.parquet",
        [{"text": ids, "image": rng.randbytes(20000)} for ids in IDS],
        row_group=100,
    )
    assert sorted(documents_of(load(bucket[1]))) == IDS
    assert sum(entry["bytes"] for entry in gcs.take_log()) < 300_000  # of 6 MB


POINTER = (
    b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"
)
BROKEN = {
    "array.jsonl": (
        json.dumps([{"text": "a"}] * 3, indent=1).encode(),
        "holds a JSON array. End its name in .json",
    ),
    "cut.json": (json.dumps([{"text": "a"}] * 3).encode()[:-1], "truncated or not valid JSON"),
    "numbers.json": (b"[1]", "element 1 of its array, is not a JSON object"),
    "cut.csv": (b'text\na\n"b\nc', "truncated or has a stray quote in the record on line 3"),
    "ragged.csv": (b'id,text\n1,"a\nb"\n2,b,c\n', "line 4, has 3 fields"),
    "twice.csv": (b"text,text\na,b\n", "column name twice"),
    "latin.csv": (
        "text\ncafé\n".encode("latin-1"),
        "line 2, has text in the column 'text' that is not UTF-8",
    ),
    "wide.tsv": ("text\na\n".encode("utf-16"), "UTF-16"),
    "zlib.tfrecord": (
        zlib.compress(data.tfrecord_bytes([b"a"] * 50)),
        "holds ZLIB data. End its name in .zlib",
    ),
    "packed.parquet.gz": (gzip.compress(LINES), "holds gzip data. Unpack it"),
    "packed.npy": (gzip.compress(LINES), "holds gzip data. Unpack it"),
    "packed.bin": (gzip.compress(LINES), "holds gzip data. Unpack it"),
    "a.dat": (LINES, "no ending that names a format.*grain_file_type"),
    "a.xlsx": (LINES, "which is not read.*grain_file_type"),
    **{
        f"pointer.{ending}": (POINTER, "Git LFS pointer")
        for ending in ("txt", "jsonl.gz", "parquet", "bin", "ar")
    },
    **{
        f"cut.jsonl{ending}": (data.compress(LINES, ending)[:-5], "truncated")
        for ending in (".xz", ".bz2", ".lz4")
    },
    "wide.jsonl": (LINES.decode().encode("utf-16"), "UTF-16"),
    "wide.txt": (LINES.decode().encode("utf-16-le"), "UTF-16"),
    "mac.txt": (b"one\rtwo\rthree\r", "lone CR"),
    "latin.txt": (
        "a\ncafé\n".encode("latin-1"),
        "line 2, has text in the column 'text' that is not UTF-8",
    ),
    "null.jsonl": (LINES + b'{"text": null}\n', "line 21, has null"),
    "half.jsonl": (LINES + b'{"text": "\\ud800"}\n', "line 21.*not UTF-8"),
    "cut.jsonl": (LINES[:-9], "line 20, is not valid JSON"),
    "packed.jsonl": (gzip.compress(LINES), "holds gzip data"),
    "xz.jsonl": (lzma.compress(LINES), "holds xz data. End its name in .xz"),
    "plain.jsonl.gz": (LINES, "not gzip"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-5], "truncated"),
    "cut.jsonl.zst": (data.compress(LINES, ".zst")[:-5], "truncated"),
    "cut.tfrecord": (data.tfrecord_bytes([data.example({"text": "a"})] * 2)[:-1], "truncated"),
    "packed.tfrecord": (gzip.compress(LINES), "is compressed"),
    "other.tfrecord": (data.tfrecord_bytes([b"\xff" * 5]), "not a tf.train.Example"),
    "junk.parquet": (LINES, "not Parquet"),
    "junk.arrow": (LINES, "not Arrow"),
    "junk.array_record": (LINES * 500, "not ArrayRecord"),
    "nothing.array_record": (b"", "has 0 bytes"),
    "lone.bin": (b"abcd", "lone.idx is missing"),
    "bare.npy": (b"abcd", "token_dtype"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_cause(tmp_path, sentencepiece_model, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises((ip.DataError, ip.ConfigError), match=message) as error:
        load(tmp_path / name, tokenizer_path=sentencepiece_model)
    assert name.partition(".")[0] in str(error.value)


def test_hidden_and_temporary_folders_are_left_out_on_disk_and_in_a_bucket(bucket):
    for name in ("license.jsonl", ".ipynb_checkpoints/a.jsonl", "_temporary/0/a.jsonl"):
        write(bucket[0] / ".cache" / name, IDS[:5])
    for root in bucket:
        for pattern in (".cache", ".cache/", ".cache/**/*.jsonl"):
            assert sorted(documents_of(load(f"{root}/{pattern}"))) == IDS[:5]


def test_an_arrow_file_cut_between_batches_is_refused(tmp_path):
    path = Path(write(tmp_path / "a.arrow", IDS[:7]))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ip.DataError, match="truncated"):
        load(path)


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_a_null_id_or_a_run_of_mismatches_spoils_only_those_records(
    tmp_path, small_windows, ending
):
    files = write(
        tmp_path / f"a.{ending}", [*IDS[:99], [1, None], *[[-1]] * 200, *IDS[99:]], row_group=10**6
    )
    batches = check_resume_at_every_step(
        lambda: iterator(files, max_bad_records=201, enable_data_shuffling=False)
    )
    assert sorted(documents_of(batches)) == IDS


def test_a_pattern_must_match_files_of_one_format(tmp_path):
    with pytest.raises(ip.ConfigError, match=r"grain_train_files=.*matches no data file"):
        iterator(f"{tmp_path}/*.jsonl")
    write(tmp_path / "a.jsonl", IDS)
    (tmp_path / "notes.csv").write_text("x")
    with pytest.raises(ip.ConfigError, match=r"several formats.*notes\.csv"):
        iterator(tmp_path)


@pytest.mark.large
def test_a_record_of_no_sane_size_is_refused_at_once(tmp_path):
    length = struct.pack("<Q", 1 << 40)
    header = data.tfrecord_bytes([length])[12:24]
    (tmp_path / "lie.tfrecord").write_bytes(header + bytes(100))
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b"a" * (1 << 24)) * 4096)  # 64 GiB
    for name, limit in (("lie.tfrecord", 256), ("bomb.jsonl.gz", 32)):
        with pytest.raises(ip.DataError, match=f"limit of {limit} MiB"):
            load(tmp_path / name, max_bad_records=10)


def test_tfrecords_within_a_record_are_never_taken_for_records(tmp_path, small_windows):
    inner = data.tfrecord_bytes([data.example({"text": ids}) for ids in IDS[:50]])
    with pytest.raises(ip.DataError, match="holds TFRecord data itself"):
        load(write(tmp_path / "a.tfrecord", [{"text": IDS[99], "attachment": inner}]))


def read_all(path, **keys):
    """The documents, one a row, and the count of skipped records, with no JAX."""
    stream = numpy_iterator(path, packing=str(path).endswith("npy"), global_batch_size=64, **keys)
    rows = [tuple(id for segment in row for id in segment) for row in rows_of(stream)]
    return rows, stream.stats()["records_skipped"]


@pytest.mark.parametrize(
    "name",
    [
        "a.tfrecord",
        "a.tfrecord.gz",
        "a.jsonl.gz",
        "a.array_record",
        "a.idx",
        "a.jsonl",
        "a.npy",
        "a.parquet",
    ],
)
@pytest.mark.large
@pytest.mark.slow
def test_fuzzed_files_raise_our_errors_and_checksummed_ones_lose_nothing_silently(
    tmp_path, small_windows, name
):
    path, rng = write(tmp_path / name.replace(".idx", ".bin"), IDS[:60]), random.Random(name)
    original, outcomes = (tmp_path / name).read_bytes(), collections.Counter()
    places = [i for i in range(len(original)) if any(original[i : i + 16])]
    for _ in range(150):
        at, content = rng.choice(places), bytearray(original)
        kind = rng.choice(["flip", "flip", "cut", "insert", "zero"])
        content[at : len(content) if kind == "cut" else at + 1] = {
            "flip": bytes([content[at] ^ 1 << rng.randrange(8)]),
            "cut": b"",
            "insert": rng.randbytes(rng.randint(2, 40)),
            "zero": b"\0",
        }[kind]
        (tmp_path / name).write_bytes(content)
        try:
            found, skipped = read_all(path, max_bad_records=100)
        except (ip.DataError, ip.ConfigError):
            outcomes["refused"] += 1
            continue
        outcomes["skipped" if skipped else "read"] += 1
        if name not in ("a.jsonl", "a.npy", "a.parquet") and kind != "cut":
            assert len(set(found)) == len(found) and set(found) <= set(IDS)
            assert skipped or len(found) == 60
    assert outcomes["refused"] + outcomes["skipped"] > 50


def test_bad_records_are_skipped_counted_and_logged_up_to_the_limit(
    tmp_path, small_windows, caplog
):
    lines = [json.dumps({"text": ids}) for ids in IDS]
    for at, line in ((30, "{broken"), (150, '{"text": null}'), (280, '{"other": 1}')):
        lines[at] = line
    (files := tmp_path / "a.jsonl").write_text("\n".join(lines))
    batches = check_resume_at_every_step(lambda: iterator(files, max_bad_records=3, num_epoch=2))
    assert sorted(documents_of(batches)) == sorted(
        [ids for i, ids in enumerate(IDS) if i not in (30, 150, 280)] * 2
    )
    assert "a.jsonl, line 151, has null" in caplog.text
    strict, tolerant = iterator(files, max_bad_records=2), iterator(files, max_bad_records=3)
    with pytest.raises(ip.DataError, match=r"a\.jsonl, line \d+.*max_bad_records=2"):
        take(strict)
    tolerant.set_state(strict.get_state())
    take(tolerant)
    assert (tolerant.stats()["records_skipped"], tolerant.stats()["documents"]) == (3, 297)


def test_grain_reads_the_tfrecord_files_that_the_tests_write(tmp_path):
    files = write(tmp_path / "a.tfrecord", IDS[:5])
    assert list(grain.experimental.TFRecordIterDataset(files)) == [
        data.example({"text": ids}) for ids in IDS[:5]
    ]


def test_examples_with_unpacked_integers_are_read(tmp_path):
    integers = b"\x08\x05\x08\x81\x01"  # 5 and 129, each with a tag of its own
    feature = b"\x1a" + bytes([len(integers)]) + integers
    entry = b"\x0a\x04text\x12" + bytes([len(feature)]) + feature
    record = b"\x0a" + bytes([len(entry) + 2]) + b"\x0a" + bytes([len(entry)]) + entry
    (tmp_path / "a.tfrecord").write_bytes(
        data.tfrecord_bytes([record, data.example({"text": [3]})])
    )
    assert sorted(documents_of(load(tmp_path))) == [(3,), (5, 129)]


@pytest.mark.parametrize("ending", ["bin", "npy"])
@pytest.mark.parametrize(
    ("keys", "segments", "positions", "loss"),
    [
        ({}, "11122333", "01201012", "11010110"),
        ({"mask_document_boundaries": False}, "11122333", "01201012", "11111110"),
        (
            {"mask_document_boundaries": False, "eod_mask_loss": True},
            "11122333",
            "01201012",
            "11010110",
        ),
        (
            {"mask_document_boundaries": False, "reset_attention_mask": False},
            "11111111",
            "01234567",
            "11111110",
        ),
        ({"packing_max_segments_per_sample": 4}, "11122222", "01201234", "11010110"),
        ({"max_segments_per_seq": 2}, "11122222", "01201234", "11010110"),
    ],
)
def test_token_files_follow_maxtexts_mmap_keys(tmp_path, ending, keys, segments, positions, loss):
    files = write(tmp_path / f"a.{ending}", [(1, 2, 9), (3, 9), (4, 0, 9)])
    [batch] = load(
        files,
        mmap_eod_id=9,
        max_target_length=8,
        global_batch_size=1,
        enable_data_shuffling=False,
        **keys,
    )
    columns = (
        batch["inputs"],
        batch["inputs_segmentation"],
        batch["inputs_position"],
        batch["targets_segmentation"] > 0,
    )
    assert ["".join(str(int(value)) for value in column[0]) for column in columns] == [
        "12939409",
        segments,
        positions,
        loss,
    ]


def test_megatron_sentences_are_joined_into_documents(tmp_path):
    data.write_megatron(tmp_path / "a", [(1, 2), (3,), (4, 0, 5)], "int32", boundaries=[0, 2, 3])
    assert sorted(documents_of(load(tmp_path / "a", packing=False))) == [(1, 2), (3,), (4, 0, 5)]
    assert sorted(documents_of(load(tmp_path / "a", mmap_split_sentences=True))) == [
        (1, 2, 3),
        (4, 0, 5),
    ]


class Odd(grain.transforms.Filter):
    def filter(self, record):
        return record["number"] % 2


class Double(grain.transforms.Map):
    def map(self, record):
        return {"text": [record["number"]] * 2}


class AddNoise(grain.transforms.RandomMap):
    def random_map(self, record, rng):
        return {"text": [*record["text"], int(rng.integers(2**30))]}


@pytest.mark.parametrize("kind", ["dataset", "factory", "file"])
@pytest.mark.large
def test_grain_transforms_run_seeded_by_record_and_epoch(tmp_path, small_windows, kind):
    records = [{"number": i} for i in range(100)]
    dataset = grain.MapDataset.source(records)
    source = {
        "dataset": dataset,
        "factory": lambda: dataset,
        "file": write(tmp_path / "a.parquet", records),
    }[kind]
    keys = {
        "train_transforms": [Odd(), f"{__name__}.Double", AddNoise()],
        "num_epoch": 2,
        "packing": False,
    }
    found = documents_of(check_resume_at_every_step(lambda: iterator(source, **keys)))
    assert sorted(document[:2] for document in found) == sorted(
        [(i, i) for i in range(1, 100, 2)] * 2
    )
    assert len({document[2] for document in found}) == 100
    train = iterator(source, global_batch_size=3, **keys)
    assert sorted(documents_of(take(train))) == sorted(found)
    assert train.stats()["records_filtered"] == 100


class KeepTokens(grain.transforms.Filter):
    def filter(self, record):
        return len(record["tokens"])


def test_transforms_see_bare_values_under_the_configured_column(tmp_path):
    for source in (write(tmp_path / "a.npy", IDS[:1]), grain.MapDataset.source(IDS[:1])):
        assert (
            documents_of(load(source, train_data_columns="tokens", train_transforms=[KeepTokens()]))
            == IDS[:1]
        )


def test_a_map_dataset_may_hold_bare_values_and_filters():
    dataset = grain.MapDataset.source([np.array(ids) for ids in IDS]).filter(lambda ids: ids[0] % 2)
    assert sorted(documents_of(load(mixture={"mine": {"path": dataset}}))) == IDS[1::2]
    with pytest.raises(ip.ConfigError, match="repeats for ever"):
        iterator(dataset.repeat())
    with pytest.raises(ip.DataError, match="no rows in a whole epoch"):
        load(dataset.filter(lambda ids: False), stop_criterion="cycle_forever")
    with pytest.raises(ip.DataError, match=r"record \d+: a transform or formatter raised KeyError"):
        load(dataset, train_transforms=[Double()])


@pytest.mark.large
@pytest.mark.slow
def test_open_files_and_held_windows_stay_flat_over_200_files(tmp_path, small_windows, monkeypatch):
    def submit_and_wait(executor, plan, submit=WindowExecutor.submit):
        concurrent.futures.wait([future := submit(executor, plan)], 60)
        return future

    # The look-ahead guesses the size of a window that is not done, so its counts would depend
    # on timing.
    monkeypatch.setattr(WindowExecutor, "submit", submit_and_wait)
    files = write_shards(tmp_path, "array_record", id_documents(6000), 200)
    train, samples = (
        iterator(files, packing=False, global_batch_size=2, enable_data_shuffling=False),
        [],
    )
    for steps in (300, 1800):
        skip(train, steps)
        loop, held = train._stream.loop, []
        for _ in range(300):
            next(train)
            held.append((len(loop.reader.futures), len(loop.summaries.owners)))
        gc.collect()
        opened = [
            file for file in psutil.Process().open_files() if Path(file.path).parent == tmp_path
        ]
        samples.append((len(opened), *np.mean(held, axis=0)))
    assert samples[1] == pytest.approx(samples[0], rel=0.1, abs=2)
    assert 0 < samples[1][0] < 20
    train.close()
    gc.collect()
    assert not [
        file for file in psutil.Process().open_files() if Path(file.path).parent == tmp_path
    ]


@pytest.mark.parametrize(
    "ending",
    [
        "csv",
        "tsv.gz",
        "array.json",
        "array.json.gz",
        "jsonl.xz",
        "jsonl.bz2",
        "jsonl.lz4",
        "txt.xz",
        "tfrecord.zlib",
    ],
)
def test_other_ordinary_files_are_read_and_resume(
    tmp_path, small_windows, sentencepiece_model, ending
):
    texts = TEXTS[:150] + ([] if "txt" in ending else ['a, "b"\tc\r\nd\n', "é" * 200_000])
    files = write_shards(tmp_path, ending, texts, 2)
    encode = sentencepiece.SentencePieceProcessor(sentencepiece_model).encode
    keys = {"tokenizer_path": sentencepiece_model, "max_target_length": 64, "global_batch_size": 16}
    keys["long_records"] = "truncate"
    expected = sorted(tuple(ids[:64]) for ids in encode(texts, add_bos=True, add_eos=True))
    assert (
        sorted(documents_of(check_resume_at_every_step(lambda: iterator(files, **keys), ahead=1)))
        == expected
    )


@pytest.mark.parametrize("ending", [".xz", ".bz2", ".lz4", ".zlib", ".zst", ".gz"])
def test_a_compressed_file_that_inflates_a_thousandfold_loses_nothing(tmp_path, ending):
    line = json.dumps({"text": [1, 2], "unused": "x" * 100_000}).encode() + b"\n"
    (tmp_path / f"a.jsonl{ending}").write_bytes(data.compress(line * 70, ending))
    assert documents_of(load(tmp_path)) == [(1, 2)] * 70


def test_a_json_array_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("input_pipeline._src.formats.json_document.MAX_OBJECT_BYTES", 1 << 19)
    monkeypatch.setattr("input_pipeline._src.formats.json_document.MAX_ARRAY_BYTES", 1 << 20)
    with pytest.raises(ip.DataError, match="JSON array that is larger than the limit of 1 MiB"):
        load(write(tmp_path / "a.array.json", [[1] * 9999] * 30))


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_an_arrow_file_of_polars_is_read(tmp_path, sentencepiece_model, compression):
    import polars

    polars.DataFrame({"text": TEXTS}).write_ipc(tmp_path / "a.arrow", compression=compression)
    found, expected = (
        load(path, tokenizer_path=sentencepiece_model)
        for path in (tmp_path / "a.arrow", write(tmp_path / "a.txt", TEXTS))
    )
    assert sorted(documents_of(found)) == sorted(documents_of(expected))


@pytest.mark.parametrize("ending", [*EITHER[:7], "array.json", "bin", "npy"])
def test_a_file_that_is_cut_in_half_during_a_run_is_refused(
    tmp_path, small_windows, monkeypatch, ending
):
    monkeypatch.setattr("input_pipeline._src.storage.inflate._REQUEST_BYTES", 4096)
    path = Path(write(tmp_path / f"a.{ending}", id_documents(4000), row_group=50))
    train = iterator(path, enable_data_shuffling=False, max_bad_records=10**6)
    take(train, 0 if ending == "array.json" else 1)  # An array is read whole.
    os.truncate(path, path.stat().st_size // 3)
    with pytest.raises(ip.DataError, match=f"a.{ending}.*truncated"):
        take(train)


def test_zeros_in_an_arrow_file_are_not_taken_for_its_end(tmp_path):
    content = Path(write(tmp_path / "a.arrow", IDS, row_group=50)).read_bytes()
    reader = pa.ipc.open_stream(file := pa.BufferReader(content))
    reader.read_next_batch()
    for at, message in (
        (file.tell(), "record batches stop at byte"),
        (file.tell() + 330, "damaged"),
    ):
        (tmp_path / "a.arrow").write_bytes(content[:at] + bytes(4096) + content[at + 4096 :])
        with pytest.raises(ip.DataError, match=message):
            load(tmp_path)


def test_arrow_files_hold_no_descriptors(tmp_path):
    files = write_shards(tmp_path, "arrow", id_documents(1200), 300, row_group=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 100, limits[1])
    )
    try:
        assert len(documents_of(load(files))) == 1200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("ending", ["jsonl", "bin"])
def test_brackets_in_a_name_and_braces_in_a_pattern(bucket, ending):
    write_shards(bucket[0] / "run[v2]", ending, IDS, 10)
    fsspec.filesystem("memory").pipe(
        {str(path): path.read_bytes() for path in (bucket[0] / "run[v2]").iterdir()}
    )
    for root in (*bucket, f"memory://{bucket[0]}"):
        for pattern, count in (
            ("", 300),
            ("/*", 300),
            (f"/part-00[0-1].{ending}", 60),
            (f"/part-{{000..004}}.{ending}", 150),
        ):
            assert (
                sorted(documents_of(load(f"{root}/run[v2]{pattern}", packing=False))) == IDS[:count]
            )
        with pytest.raises(ip.ConfigError, match=r"part-010.*matches no data file"):
            iterator(f"{root}/run[v2]/part-{{000..010}}.{ending}")


def test_a_missing_part_of_megatrons_data_is_refused(tmp_path):
    write_shards(tmp_path / "tokens", "bin", IDS, 3)
    (tmp_path / "tokens" / "part-001.bin").unlink()
    with pytest.raises(ip.DataError, match=r"part-001\.bin is missing"):
        iterator(tmp_path / "tokens")


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "uint16"), (20240801, "uint32")])
def test_only_the_ids_of_a_token_file_become_tokens(tmp_path, magic, dtype):
    ids = np.arange(1, 1001, dtype=dtype)
    content = np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()
    (tmp_path / "train.bin").write_bytes(content)
    (tmp_path / "meta.pkl").write_bytes(b"abc")
    for keys in ({}, {"token_dtype": dtype, "max_target_length": 600}):
        found = documents_of(
            load(tmp_path, grain_file_type="npy", enable_data_shuffling=False, **keys)
        )
        assert [id for piece in found for id in piece] == ids.tolist()
    with pytest.raises(ip.ConfigError, match=f"llm.c's header for {dtype}"):
        load(tmp_path, grain_file_type="npy", token_dtype="uint8")
    (tmp_path / "train.bin").write_bytes(content[:-4])
    with pytest.raises(ip.DataError, match="truncated"):
        load(tmp_path, grain_file_type="npy")


@pytest.mark.parametrize("ending", ["parquet", "arrow", "jsonl", "array_record"])
def test_saved_padding_is_left_out(tmp_path, ending):
    records = [
        {"input_ids": [2, 5, 2, 2], "attention_mask": mask}
        for mask in ([1, 1, 1, 0], [0, 1, 1, 1], [0] * 4)
    ]
    assert sorted(
        documents_of(load(write(tmp_path / f"a.{ending}", records), train_data_columns="input_ids"))
    ) == [
        (2, 5, 2),
        (5, 2, 2),
    ]
    with pytest.raises(ip.DataError, match="'attention_mask' has another length"):
        load(
            write(tmp_path / f"a.{ending}", [records[0] | {"input_ids": [1]}]),
            train_data_columns="input_ids",
        )


class Kinds(grain.transforms.Map):
    def map(self, record):
        return {
            "text": [
                {str: 1, bytes: 2}[type(value)]
                for value in (record["s"], record["b"], record["list"][0])
            ]
        }


def test_a_transform_gets_binary_columns_as_bytes(tmp_path):
    records = [{"s": "a", "b": b"a", "list": [b"a"]}]
    for source in (
        *(write(tmp_path / f"a.{e}", records) for e in ("parquet", "arrow")),
        grain.MapDataset.source(records),
    ):
        assert documents_of(load(source, train_transforms=[Kinds()])) == [(1, 2, 2)]


def test_files_of_one_source_may_store_ids_in_different_types(tmp_path):
    for name, kind, documents in (("a", pa.uint64(), IDS[:9]), ("b", pa.int32(), IDS[9:20])):
        pq.write_table(
            pa.table({"text": pa.array(documents, pa.list_(kind))}), tmp_path / f"{name}.parquet"
        )
    for transforms in ([], [types.SimpleNamespace(map=lambda record: record)]):
        assert sorted(documents_of(load(tmp_path, train_transforms=transforms))) == IDS[:20]
