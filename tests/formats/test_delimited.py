"""CSV, TSV and JSON files as people write them, and the keys of a source that say how."""

import csv
import gzip
import io
import json
import random
import zlib

import pytest
import sentencepiece

import input_pipeline as ip
from input_pipeline._src.formats.json_document import read_as_lines
from input_pipeline._src.storage import Inflater
from tests.support import data
from tests.support.loading import check_resume_at_every_step, documents_of
from tests.support.threads import numpy_iterator, run_threads

TEXTS = ["the river, a stone", "seven; light", "quiet march"]


def keys_for(path, model, **source):
    mixture = {"a": {"path": str(path), **source}}
    return {
        "mixture": mixture,
        "tokenizer_path": model,
        "max_target_length": 128,
        "enable_data_shuffling": False,
    }


def texts_of(batches, model):
    decode = sentencepiece.SentencePieceProcessor(model).decode
    return sorted(decode(list(ids)) for ids in documents_of(batches))


@pytest.fixture
def read(tmp_path, sentencepiece_model):
    """Writes a file, and gives the sorted texts of a source with these keys."""

    def read(name, content, **source):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with numpy_iterator(**keys_for(tmp_path / name, sentencepiece_model, **source)) as train:
            return texts_of(train, sentencepiece_model)

    return read


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ";"), ("a.csv", "\t"), ("a.csv", "|"), ("a.tsv", ",")]
)
def test_the_header_shows_the_delimiter(read, name, delimiter, quoting):
    content = table([("id", "text"), *enumerate(TEXTS)], delimiter=delimiter, quoting=quoting)
    assert read(name, content) == sorted(TEXTS)


@pytest.mark.parametrize(
    "content",
    [
        "text\na;b\n",
        "x;y;z,text\n1,a;b\n",
        'sep=;\nid;text\n1;"a;b"\n',
        ",,\n\nid,text\n1,a;b\n",
        'id, text\n1, "a;b"\n',
        "ID,Text \n1,a;b\n",
        "Text,text\nother,a;b\n",
        "id,text\n1,a;b\nid,text\n",
    ],
)
def test_an_untidy_header_gives_the_one_text(read, content):
    assert read("a.csv", content) == ["a;b"]


def test_a_delimiter_that_no_header_shows_is_given_by_its_key(read):
    assert read("a.csv", "id:text\n1:a,b\n", delimiter=":") == ["a,b"]
    assert read("a.csv", "id\ttext\n1\ta,b\n", delimiter="\\t") == ["a,b"]


@pytest.mark.parametrize(
    "title",
    ["Report of May", "Report of May,,", "Details,,Values", "Made by Ann, in May\n\nsecond line"],
)
def test_a_title_above_the_header_is_named_as_the_cause(read, title):
    with pytest.raises(ip.DataError, match="a.csv has a title above its header.*'id,text,score'"):
        read("a.csv", f"{title}\nid,text,score\n1,a,2\n")


def test_a_filter_finds_its_column_in_another_case_if_only_one_fits(read):
    filters = [["score", ">", 1]]
    assert read("a.csv", "text;Score\na;1\nb;2\n", filters=filters) == ["b"]
    with pytest.raises(ip.ConfigError, match="no column 'score'"):
        read("a.csv", "text,Score,SCORE\na,1,2\n", filters=filters)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop, he said', "a stone", 'it is 5"'],
        ['"Stop," he said'],
        ['"Stop"', 'he said "no"'],
        ['"Stop'],
    ],
)
def test_a_tsv_file_with_bare_quotation_marks_needs_the_key_quoting(read, texts):
    content = "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))
    with pytest.raises(ip.DataError, match="`quoting` to `none`"):
        read("a.tsv", content)
    assert read("a.tsv", content, quoting="none") == sorted(texts)


def test_a_tsv_file_that_may_be_quoted_is_read_so_by_its_key(read):
    assert read("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', quoting="minimal") == ["a\n2\tb"]


@pytest.mark.parametrize("seed", range(5))
def test_tsv_files_of_either_kind_need_no_key_where_they_show_it(read, seed):
    rng = random.Random(seed)
    quoted = ["a" + "".join(rng.choices('ab"\n,', k=9)) for _ in range(40)]
    assert read("a.tsv", table([("id", "text"), *enumerate(quoted)], delimiter="\t")) == sorted(
        quoted
    )
    bare = [text.replace("\n", "") for text in quoted]
    assert read("b.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in bare)) == sorted(bare)


RECORDS = [{"text": text, "n": 1} for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "pack", "compression"),
    [
        ("a.tfrecord", zlib.compress, "ZLIB"),
        ("a.tfrecord", gzip.compress, "gzip"),
        ("a.tfrecord.gz", bytes, "none"),
    ],
)
def test_the_key_compression_overrules_the_name(read, name, pack, compression):
    content = pack(data.tfrecord_bytes([data.example({"text": text}) for text in TEXTS]))
    with pytest.raises(ip.DataError, match="the source's compression"):
        read(name, content)
    assert read(name, content, compression=compression) == sorted(TEXTS)


def test_a_list_of_exclusions_is_not_compressed_like_its_source(read, tmp_path):
    (tmp_path / "banned.txt").write_text("1\n")
    exclude = {"column": "id", "values": str(tmp_path / "banned.txt")}
    assert read(
        "a.csv", gzip.compress(b"id,text\n1,a\n2,b\n"), compression="gzip", exclude=exclude
    ) == ["b"]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("a.jsonl", {"delimiter": ";"}, "sets delimiter.*jsonl"),
        ("a.csv", {"field": "data"}, "sets field.*csv"),
        ("a.parquet", {"compression": "gzip"}, "sets compression.*parquet"),
        ("a.csv", {"compression": "rar"}, "compression='rar'"),
        ("a.csv", {"delimiter": ";;"}, "delimiter=';;'"),
        ("a.csv", {"quoting": "some"}, "quoting='some'"),
    ],
)
def test_a_key_that_the_format_cannot_use_is_refused(read, name, source, message):
    with pytest.raises(ip.ConfigError, match=message):
        read(name, "text\na\n", **source)


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_indented_objects_are_a_record_each(read, name):
    pack = gzip.compress if name.endswith(".gz") else bytes
    for count in (1, 3):
        content = "\n".join(json.dumps(record, indent=2) for record in RECORDS[:count])
        assert read(name, pack(content.encode())) == sorted(TEXTS[:count])


@pytest.mark.parametrize("indent", [None, 1])
def test_records_under_a_key_need_the_key_field(read, indent):
    content = json.dumps({"version": 1, "data": RECORDS}, indent=indent)
    with pytest.raises((ip.ConfigError, ip.DataError), match="`field` to data"):
        read("a.json", content)
    assert read("a.json", content, field="data") == sorted(TEXTS)
    with pytest.raises(ip.DataError, match=r"'rows'.*\['version', 'data'\]"):
        read("a.json", content, field="rows")


def repository(folder, name, content, options):
    folder.mkdir()
    (folder / name).write_text(content)
    config = {"config_name": "default", "data_files": name, **options}
    (folder / "README.md").write_text(f"---\nconfigs: [{json.dumps(config)}]\n---\n")
    return folder


UNQUOTED = 'id:text\n1:"a\n2:b"\n'


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", UNQUOTED, {"sep": ":", "quoting": 3}),
        ("a.csv", UNQUOTED, {"delimiter": ":", "header": 0}),
        ("a.json", json.dumps({"data": RECORDS}), {"field": "data"}),
        ("a.json", json.dumps({"data": TEXTS}), {"field": "data"}),
        ("a.json", json.dumps({"data": {"text": TEXTS, "n": [1, 2, 3]}}), {"field": "data"}),
        ("a.json", json.dumps(RECORDS[0], indent=4), {}),
    ],
    ids=["unquoted", "quoted", "records", "texts", "columns", "indented"],
)
def test_a_card_is_followed_as_datasets_follows_it(
    tmp_path, sentencepiece_model, name, content, options
):
    datasets = pytest.importorskip("datasets")
    folder = repository(tmp_path / "repo", name, content, options)
    expected = sorted(
        row["text"] for row in datasets.load_dataset(str(folder), streaming=True)["train"]
    )
    keys = keys_for(folder, sentencepiece_model, dataset_type="hf")
    assert (
        texts_of(check_resume_at_every_step(lambda: numpy_iterator(**keys)), sentencepiece_model)
        == expected
    )


def _texts_on_a_host(host, keys):
    return texts_of(host.iterator(**keys), keys["tokenizer_path"])


def test_every_host_reads_by_the_sources_keys_and_then_the_cards(tmp_path, sentencepiece_model):
    folder = repository(tmp_path / "repo", "a.csv", UNQUOTED, {"sep": ":", "quoting": 0})
    keys = keys_for(folder, sentencepiece_model, dataset_type="hf", quoting="none")
    assert run_threads(_texts_on_a_host, 2, keys=keys) == [['"a', 'b"']] * 2


@pytest.mark.parametrize(
    "option", [{"quotechar": "'"}, {"comment": "#"}, {"encoding": "latin-1"}, {"header": None}]
)
def test_a_card_that_asks_for_another_reading_is_refused(tmp_path, sentencepiece_model, option):
    folder = repository(tmp_path / "repo", "a.csv", "text\na\n", option)
    with pytest.raises(ip.ConfigError, match=f"sets {next(iter(option))}"):
        numpy_iterator(**keys_for(folder, sentencepiece_model, dataset_type="hf"))


def test_an_array_of_strings_is_read_as_texts(read):
    assert read("a.json", json.dumps(TEXTS)) == sorted(TEXTS)


@pytest.mark.parametrize("record", [r'1,"she said \"go\" twice"', r"1,the river\, a stone"])
def test_backslash_escapes_are_named_as_the_cause(read, record):
    with pytest.raises(ip.DataError, match=r"line 2.*escapes with backslashes"):
        read("a.csv", f"id,text\n{record}\n")


@pytest.mark.parametrize("content", ['["a" "b"]', '["a",]', '["a"', '["a"]]', b'["\xff"]'])
def test_a_malformed_array_is_refused(read, content):
    with pytest.raises(ip.DataError, match="truncated or not valid JSON"):
        read("a.json", content)


def test_the_elements_of_an_array_are_what_python_reads_from_the_whole():
    records = [{"text": "naïve 😀 \u2028"}, {"é": [1.5, None, {"a": "\\]"}]}, {"text": "plain"}]
    for indent in (None, 2):
        content = ("\ufeff" + json.dumps(records, ensure_ascii=False, indent=indent)).encode()
        file = Inflater("a.json", len(content), lambda a, b, data=content: data[a:b], None)
        lines = read_as_lines(file, None, "a.json")
        assert list(lines) == [json.dumps(record).encode() for record in records]
