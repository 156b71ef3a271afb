import builtins
import errno
import os
import random
import shutil
import time
import traceback
import types

import fsspec
import google.auth.exceptions
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs.credentials import GoogleCredentials
from gcsfs.retry import HttpError

import input_pipeline as ip
from input_pipeline._src.base import HostMetrics
from input_pipeline._src.base.errors import redact
from input_pipeline._src.config import storage_settings
from input_pipeline._src.storage import Storage, retries
from tests.support.data import WORDS, example, id_documents, write, write_shards
from tests.support.hosts import outcome
from tests.support.loading import digests, documents_of, iterator, iterators, load, take

IDS = id_documents(250)


@pytest.mark.parametrize("ending", ["array_record", "jsonl", "tfrecord", "parquet"])
@pytest.mark.large
def test_a_request_brings_50_records_and_each_byte_comes_about_once(
    bucket, gcs, sentencepiece_model, ending
):
    rng = random.Random(0)
    texts = [
        " ".join(f"{rng.choice(WORDS)}{rng.randrange(10**4)}" for _ in range(rng.randint(20, 380)))
        for _ in range(6000)
    ]
    folder, url = bucket
    write_shards(folder, ending, texts, 3, row_group=500)
    with iterator(url, tokenizer_path=sentencepiece_model, global_batch_size=512) as train:
        take(train)
        assert train.stats()["documents"] == 6000
    log = gcs.take_log()
    assert 6000 / len(log) >= 50
    assert sum(entry["bytes"] for entry in log) < 1.15 * sum(
        path.stat().st_size for path in folder.iterdir()
    )


def test_listings_are_paged(bucket, gcs):
    write_shards(bucket[0] / "many", "jsonl", IDS, 250)
    assert sorted(documents_of(load(f"{bucket[1]}/many/part-*"))) == IDS
    assert sum(entry["kind"] == "list" for entry in gcs.take_log()) >= 3


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 401},
        {"status": 408},
        {"status": 429},
        {"status": 500},
        {"status": 502},
        {"cut": True},
    ],
    ids=str,
)
@pytest.mark.large
def test_a_passing_fault_is_retried(bucket, gcs, fault):
    write(bucket[0] / "a.jsonl", IDS)
    gcs.set_faults(
        fault | {"times": 3, "match": "a.jsonl"}, {"status": 503, "times": 2, "match": "/o/?$"}
    )
    assert sorted(documents_of(load(f"{bucket[1]}/*.jsonl"))) == IDS


@pytest.mark.parametrize("ending", ["array_record", "jsonl", "parquet"])
@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.large
def test_a_lasting_refusal_names_the_object_after_few_requests_and_the_state_stays_good(
    bucket, gcs, monkeypatch, ending, status
):
    monkeypatch.setattr(retries, "UNAUTHORIZED_PAUSES_S", [0] * len(retries.UNAUTHORIZED_PAUSES_S))
    folder, url = bucket
    write(folder / f"a.{ending}", IDS)
    train = iterator(f"{url}/*", max_bad_records=1000)
    gcs.set_faults({"status": status, "match": f"a.{ending}"})
    with pytest.raises(ip.DataError, match=rf"{url}/a\.{ending}.*\({status}\)"):
        next(train)
    assert len(gcs.take_log()) <= 6
    gcs.set_faults()
    train.set_state(train.get_state())
    assert digests(take(train)) == digests(load(folder))


def test_a_missing_bucket_and_a_transcoded_object_are_refused(bucket):
    with pytest.raises(ip.ConfigError, match="matches no data file"):
        iterator("gs://no-such-bucket/*.jsonl")
    write(bucket[0] / "transcoded.jsonl", IDS)
    with pytest.raises(ip.DataError, match="Content-Encoding"):
        iterator(bucket[1])


def test_a_listing_that_hangs_times_out(bucket, gcs):
    write(bucket[0] / "a.jsonl", IDS)
    gcs.set_faults({"delay": 4, "times": 1})
    with pytest.raises(ip.DataError, match=r"data_stall_timeout_s=0\.5"):
        iterator(bucket[1], data_stall_timeout_s=0.5)


def test_a_file_that_shrinks_or_goes_after_the_listing_is_named(tmp_path):
    train = iterator(write(tmp_path / "a.jsonl", IDS))
    write(tmp_path / "a.jsonl", IDS[:9])
    with pytest.raises(ip.DataError, match=r"a\.jsonl gave .* changed since it was listed"):
        next(train)
    (tmp_path / "a.jsonl").unlink()
    train.set_state(train.get_state())
    with pytest.raises(ip.DataError, match=r"a\.jsonl\. It does not exist"):
        next(train)


@pytest.mark.parametrize("ending", ["array_record", "jsonl", "tfrecord", "parquet", "bin", "idx"])
def test_an_object_that_is_replaced_after_the_listing_is_not_read(bucket, tmp_path, ending):
    write(bucket[0] / f"a.{ending}".replace("idx", "bin"), IDS)
    write(tmp_path / f"a.{ending}".replace("idx", "bin"), IDS[::-1])
    train = iterator(bucket[1])
    shutil.copyfile(tmp_path / f"a.{ending}", bucket[0] / f"a.{ending}")
    with pytest.raises(ip.DataError, match=rf"a\.{ending}.*replaced after it was listed"):
        next(train)


def test_any_fsspec_url_is_read(tmp_path):
    write(tmp_path / "a.parquet", IDS)
    fsspec.filesystem("memory").put(str(tmp_path / "a.parquet"), f"{tmp_path}/a.parquet")
    assert digests(load(f"memory://{tmp_path}/*.parquet")) == digests(
        load(f"file://{tmp_path}/a.parquet")
    )
    with pytest.raises(ip.ConfigError, match="nosuch://a/b"):
        iterator("nosuch://a/b")


class Guarded(MemoryFileSystem):
    """Like sftp: the server is in the URL, and not in the names that come back."""

    protocol = "guarded"

    @classmethod
    def _strip_protocol(cls, path):
        return ("/" + path.split("/", 3)[3] if "://" in path else path).rstrip("/")

    def cat_file(self, path, **options):
        if not path.startswith("guarded://me:sesame@host/") or "/secret/" in path:
            raise PermissionError(path)
        return super().cat_file(path, **options)


def test_a_url_keeps_its_server_and_its_password_is_in_no_traceback(tmp_path):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    for folder in ("open", "secret"):
        fsspec.filesystem("memory").put(
            write(tmp_path / "a.jsonl", IDS), f"{tmp_path}/{folder}/a.jsonl"
        )
    root = f"guarded://me:sesame@host{tmp_path}"
    assert sorted(documents_of(load(f"{root}/open/*"))) == IDS
    with pytest.raises(ip.DataError, match=r"\*\*\*@host.*403") as error:
        load(f"{root}/secret/*")
    assert "sesame" not in "".join(traceback.format_exception(error.value))


def test_messages_hide_credentials_and_control_characters():
    text = (
        "https://me:p/w@host/a?X-Goog-Signature=abc Bearer xyz hf_"
        + "a" * 30
        + " \x1b[2J part-?.json"
    )
    assert redact(text) == "https://***@host/a?*** Bearer *** *** \\x1b[2J part-?.json"


def test_a_fault_on_one_page_of_a_listing_repeats_only_that_page(bucket, gcs, monkeypatch):
    write_shards(bucket[0] / "pages", "jsonl", IDS, 250)
    monkeypatch.setattr(
        retries, "LISTING_PATIENCE_S", 1
    )  # The listing has run for longer when the fault comes.
    gcs.set_faults(
        {"match": "page 100", "delay": 1.1}, {"match": "page 200", "status": 503, "times": 2}
    )
    iterator(f"{bucket[1]}/pages")
    assert (
        sum((entry["kind"], entry["name"]) == ("list", "pages/") for entry in gcs.take_log()) == 3
    )


@pytest.mark.parametrize("retryable", [True, False])
def test_a_refresh_of_the_token_is_retried_while_its_error_is_retryable(
    bucket, monkeypatch, retryable
):
    write(bucket[0] / "a.jsonl", IDS)
    failures = [google.auth.exceptions.RefreshError("unavailable", retryable=retryable)] * 3

    def refresh(*arguments):
        if failures:
            raise HttpError({"code": 401, "message": "Invalid Credentials"}) from failures.pop()

    train = iterator(bucket[1])
    monkeypatch.setattr(retries, "UNAUTHORIZED_PAUSES_S", ())
    monkeypatch.setattr(GoogleCredentials, "maybe_refresh", refresh)
    assert outcome(lambda: take(train))[0] == ("no error" if retryable else "DataError")


@pytest.mark.parametrize("header", [{"Retry-After": "77"}, {"RateLimit": '"resolvers";r=0;t=77'}])
def test_a_server_that_says_how_long_to_wait_is_heeded(header):
    error = OSError()
    error.response = types.SimpleNamespace(status_code=429, headers=header)
    assert retries.Backoff(is_remote=True, is_listing=True, patience_s=600).pause_after(error) == 77


def failing(monkeypatch, owner, name, path, code, times):
    original, left = getattr(owner, name), [times]

    def call(target, *arguments, **keywords):
        if str(target) == str(path) and left[0]:
            left[0] -= 1
            raise OSError(code, os.strerror(code), str(path))
        return original(target, *arguments, **keywords)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("ending", ["jsonl", "arrow", "parquet"])
def test_a_mount_that_fails_for_a_moment_is_retried(tmp_path, monkeypatch, ending):
    path = write(tmp_path / "inner" / f"a.{ending}", IDS)
    failing(monkeypatch, os, "scandir", tmp_path / "inner", errno.EIO, 2)
    train = iterator(tmp_path)
    failing(monkeypatch, builtins, "open", path, errno.EIO, 2)
    assert sorted(documents_of(take(train))) == IDS


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
@pytest.mark.parametrize("pattern", ["", "/*/*.jsonl", "/**/*.jsonl"])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(
    tmp_path, monkeypatch, code, pattern
):
    for name in "ab":
        write(tmp_path / name / "a.jsonl", IDS)
    monkeypatch.setattr(retries, "DISK_PATIENCE_S", 0.1)
    failing(monkeypatch, os, "scandir", tmp_path / "b", code, 10**6)
    with pytest.raises(ip.DataError, match=f"{os.strerror(code)} in {tmp_path}/b"):
        iterator(f"{tmp_path}{pattern}")


@pytest.mark.parametrize("server", ["web", "no-ranges"])
@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet"])
def test_a_file_on_the_web_is_read_and_resumes_with_another_signature(
    bucket, gcs, small_windows, server, ending
):
    expected = digests(load(write(bucket[0] / f"a.{ending}", IDS)))
    url = f"{gcs.url}/{server}/{bucket[0].name}/a.{ending}"
    first, second = iterator(f"{url}?signature=a/b.txt"), iterator(url)
    start = take(first, 2)
    second.set_state(first.get_state())
    assert digests(start + take(second)) == expected
    with pytest.raises(ip.DataError, match=r"\(404\)"):
        iterator(f"{url}.gone")


def test_a_large_file_on_a_server_that_ignores_ranges_is_refused(bucket, gcs, monkeypatch):
    write(bucket[0] / "a.jsonl", IDS)
    monkeypatch.setattr("input_pipeline._src.storage.finding.WHOLE_FILE_BYTES", 100)
    assert sorted(documents_of(load(f"{gcs.url}/web/{bucket[0].name}/a.jsonl"))) == IDS
    with pytest.raises(ip.DataError, match="ignores ranges"):
        iterator(f"{gcs.url}/no-ranges/{bucket[0].name}/a.jsonl")


def test_a_large_group_of_array_record_is_fetched_once(bucket, gcs, caplog):
    rng, writer = (
        random.Random(0),
        ArrayRecordWriter(str(bucket[0] / "a.array_record"), "group_size:65536,uncompressed"),
    )
    for i in range(2000):
        writer.write(example({"text": [i], "unused": rng.randbytes(1500)}))
    writer.close()
    assert sorted(documents_of(load(bucket[1]))) == [(i,) for i in range(2000)]
    assert (
        sum(entry["bytes"] for entry in gcs.take_log())
        < 2 * (bucket[0] / "a.array_record").stat().st_size
    )
    assert "group_size:1" in caplog.text


def test_a_short_evaluation_reads_little_more_than_it_uses(bucket, gcs, tmp_path, small_windows):
    write(bucket[0] / "a.jsonl", id_documents(5000, shortest=20))
    keys = {"grain_eval_files": bucket[1], "eval_interval": 1, "eval_steps": 2, "packing": False}
    _, evaluation = iterators(write(tmp_path / "a.jsonl", IDS), **keys)
    gcs.take_log()
    assert len(take(evaluation)) == 2
    assert (
        len(gcs.take_log()) <= 5 * 3
    )  # A window has three blocks and about seven of these documents.


def test_closing_ends_the_session(bucket):
    folder, url = bucket
    (folder / "a.txt").write_bytes(b"abc")
    storage = Storage(storage_settings(ip.Config()), HostMetrics())
    assert storage.read(f"{url}/a.txt", 1, 3) == b"bc"
    session = storage.filesystem(url).session
    storage.close()
    deadline = time.monotonic() + 30
    while not session.closed and time.monotonic() < deadline:
        time.sleep(0.01)
    assert session.closed
