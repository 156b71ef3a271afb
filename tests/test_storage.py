import random
import shutil
import traceback

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import input_pipeline as ip
from input_pipeline.errors import redact
from tests.support.data import WORDS, id_documents, write, write_shards
from tests.support.loading import digests, documents_of, iterator, load, take

IDS = id_documents(250)


@pytest.mark.parametrize("ending", ["array_record", "jsonl", "tfrecord", "parquet"])
def test_a_request_brings_50_records_and_each_byte_comes_about_once(bucket, gcs, sentencepiece_model, ending):
    rng = random.Random(0)
    texts = [
        " ".join(f"{rng.choice(WORDS)}{rng.randrange(10**4)}" for _ in range(rng.randint(20, 380))) for _ in range(6000)
    ]
    folder, url = bucket
    write_shards(folder, ending, texts, 3, row_group=500)
    with iterator(url, tokenizer_path=sentencepiece_model, global_batch_size=512) as train:
        take(train)
        assert train.stats()["documents"] == 6000
    log = gcs.take_log()
    assert 6000 / len(log) >= 50
    assert sum(entry["bytes"] for entry in log) < 1.15 * sum(path.stat().st_size for path in folder.iterdir())


def test_listings_are_paged(bucket, gcs):
    write_shards(bucket[0] / "many", "jsonl", IDS, 250)
    assert sorted(documents_of(load(f"{bucket[1]}/many/part-*"))) == IDS
    assert sum(entry["kind"] == "list" for entry in gcs.take_log()) >= 3


@pytest.mark.parametrize(
    "fault", [{"status": 408}, {"status": 429}, {"status": 500}, {"status": 502}, {"cut": True}], ids=str
)
def test_a_passing_fault_is_retried(bucket, gcs, fault):
    write(bucket[0] / "a.jsonl", IDS)
    gcs.set_faults(fault | {"times": 3, "match": "a.jsonl"}, {"status": 503, "times": 2, "match": "/o/?$"})
    assert sorted(documents_of(load(f"{bucket[1]}/*.jsonl"))) == IDS


@pytest.mark.parametrize("ending", ["array_record", "jsonl", "parquet"])
@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_lasting_refusal_names_the_object_after_few_requests_and_the_state_stays_good(bucket, gcs, ending, status):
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
    assert digests(load(f"memory://{tmp_path}/*.parquet")) == digests(load(f"file://{tmp_path}/a.parquet"))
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
        fsspec.filesystem("memory").put(write(tmp_path / "a.jsonl", IDS), f"{tmp_path}/{folder}/a.jsonl")
    root = f"guarded://me:sesame@host{tmp_path}"
    assert sorted(documents_of(load(f"{root}/open/*"))) == IDS
    with pytest.raises(ip.DataError, match=r"\*\*\*@host.*403") as error:
        load(f"{root}/secret/*")
    assert "sesame" not in "".join(traceback.format_exception(error.value))


def test_messages_hide_credentials_and_control_characters():
    text = "https://me:p/w@host/a?X-Goog-Signature=abc Bearer xyz hf_" + "a" * 30 + " \x1b[2J part-?.json"
    assert redact(text) == "https://***@host/a?*** Bearer *** *** \\x1b[2J part-?.json"
