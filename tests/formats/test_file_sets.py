"""A source's files hold each record once, and stay as they were listed."""

import gzip
import io
import os
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.base import HostMetrics
from input_pipeline._src.config import resolve
from input_pipeline._src.formats.token_widths import likely_width
from input_pipeline._src.sources import list_source, options_of
from input_pipeline._src.storage import Storage
from tests.support.data import id_documents, image, write, write_shards
from tests.support.loading import config_for, documents_of, take
from tests.support.threads import numpy_iterator

IDS = id_documents(120)


def read(files, **keys):
    with numpy_iterator(files, **keys) as train:
        return sorted(documents_of(train))


def test_the_caches_of_a_saved_data_set_are_left_out(tmp_path):
    datasets = pytest.importorskip("datasets")
    folder = tmp_path / "saved"
    datasets.Dataset.from_dict({"text": IDS}).save_to_disk(folder, num_shards=2)
    datasets.load_from_disk(folder).map(lambda record: {"text": record["text"][:2]})
    [cache] = folder.glob("cache-*.arrow")
    assert read(folder) == read(f"{folder}/*.arrow") == IDS
    assert read("", dataset_type="hf", hf_path=folder, hf_train_files="*.arrow") == IDS
    assert read("", dataset_type="hf", hf_path=folder, hf_train_files="data-00000-*") == IDS[:60]
    assert read(cache) == read(f"{folder}/cache-*") == [ids[:2] for ids in IDS]


def write_numbered(folder, documents, total, name="a-{:05}-of-{:05}.jsonl", first=0):
    for i in range(total):
        write(folder / name.format(first + i, total), documents[i::total])


def test_two_sets_of_shards_are_refused_unless_each_is_named(tmp_path):
    write_numbered(tmp_path, IDS[:60], 2)
    write_numbered(tmp_path, IDS[60:], 3)
    for keys in ({"files": tmp_path}, {"files": "", "dataset_type": "hf", "hf_path": tmp_path}):
        with pytest.raises(ip.ConfigError, match=r"a-\*-of-00002.jsonl and .*a-\*-of-00003.jsonl"):
            read(**keys)
    assert read(f"{tmp_path}/*-of-00002.jsonl") == IDS[:60]
    assert read(f"{tmp_path}/*-of-{{00002,00003}}.jsonl") == IDS


def test_shards_of_different_names_or_folders_are_one_source(tmp_path):
    write_numbered(tmp_path, IDS[:40], 2)
    write_numbered(tmp_path, IDS[40:80], 3, "b-{:05}-of-{:05}.jsonl", first=1)
    write_numbered(tmp_path / "more", IDS[80:], 4)
    assert read(tmp_path) == IDS


def test_a_file_beside_its_compressed_copy_is_refused(tmp_path):
    path = Path(write(tmp_path / "a.jsonl", IDS))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(ip.ConfigError, match=r"a\.jsonl and its copy .*a\.jsonl\.gz"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a-{:05}-of-{:05}.jsonl", "a-{0}-of-{1}-{0:016x}.jsonl"])
@pytest.mark.parametrize("lost", [0, 5, 11])
def test_a_missing_shard_is_refused_with_a_pattern_for_the_rest(tmp_path, name, lost):
    write_numbered(tmp_path, IDS, 12, name)
    (tmp_path / name.format(lost, 12)).unlink()
    for pattern in (tmp_path, f"{tmp_path}/a-*"):
        with pytest.raises(
            ip.DataError, match=f"a-0*{lost}-of-.* is missing.*11 of its 12"
        ) as error:
            read(pattern)
    rest = re.search(r"set grain_train_files to (\S+)", str(error.value)).group(1)
    assert read(rest) == sorted(set(IDS) - set(IDS[lost::12]))


def test_a_pattern_may_choose_shards(tmp_path):
    write_numbered(tmp_path, IDS, 4)
    assert read(f"{tmp_path}/a-0000[0-2]-*") == sorted(set(IDS) - set(IDS[3::4]))


def test_markdown_beside_text_files_is_not_dropped(tmp_path, sentencepiece_model):
    for name in ("a.txt", "b.md", "README.md"):
        (tmp_path / name).write_text("the river\n")
    keys = {"tokenizer_path": sentencepiece_model}
    with pytest.raises(ip.ConfigError, match=r"b\.md, which may be data or a note"):
        read(tmp_path, **keys)
    assert len(read([f"{tmp_path}/*.txt", f"{tmp_path}/*.md"], grain_file_type="text", **keys)) == 2


def test_an_empty_file_is_refused_if_it_should_be_compressed(tmp_path):
    write(tmp_path / "a.jsonl", IDS)
    (tmp_path / "b.jsonl").touch()
    assert read(tmp_path) == IDS
    (tmp_path / "c.jsonl.gz").touch()
    with pytest.raises(ip.DataError, match=r"c\.jsonl\.gz is empty"):
        read(tmp_path)


def test_a_named_file_of_another_format_is_not_dropped_from_a_hub_source(tmp_path):
    write_shards(tmp_path, "jsonl", IDS, 2)
    write(tmp_path / "extra.parquet", IDS)
    with pytest.raises(ip.ConfigError, match="'extra.parquet'.*another format"):
        read("", dataset_type="hf", hf_path=tmp_path, hf_train_files=["*.jsonl", "extra.parquet"])


def write_tar(path, names):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name in names:
            content = image(0) if name.endswith("png") else b'{"text": [5, 6]}'
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_tar_sorted_by_ending_is_refused_before_any_fragment(tmp_path, small_windows, name):
    path = write_tar(
        tmp_path / name, [f"{i}.{ending}" for ending in ("json", "png") for i in range(500)]
    )
    with pytest.raises(
        ip.DataError, match=r"0\.json and 0\.png are one sample, but are not neighbours"
    ):
        take(numpy_iterator(path, enable_data_shuffling=False), 1)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0.json 0.png 1.json 2.json 2.png 1.png", r"1\.json and 1\.png are one sample"),
        ("0.json 0.json", r"0\.json twice"),
    ],
)
def test_a_tar_whose_samples_are_not_whole_is_refused(tmp_path, names, message):
    with pytest.raises(ip.DataError, match=message):
        read(write_tar(tmp_path / "a.tar", names.split()))


def test_whole_samples_of_a_tar_may_share_a_name(tmp_path):
    assert (
        read(write_tar(tmp_path / "a.tar", ["0.json", "1.json", "1.png", "0.json"])) == [(5, 6)] * 3
    )


@pytest.mark.parametrize(
    ("stored", "given", "vocabulary"),
    [
        ("uint32", "uint16", 50_000),
        ("uint32", "uint16", 260_000),
        ("uint16", "uint32", 65),
        ("int64", "int32", 999),
    ],
)
def test_ids_of_another_width_than_token_dtype_are_refused(tmp_path, stored, given, vocabulary):
    ids = np.random.default_rng(0).integers(1, vocabulary, 6400)
    ids.astype(stored).tofile(tmp_path / "a.npy")
    with pytest.raises(
        ip.ConfigError, match=f"holds u?{stored.removeprefix('u')}, and not {given}.*token_dtype"
    ):
        read(tmp_path, token_dtype=given)
    assert sorted(np.concatenate(read(tmp_path, token_dtype=stored))) == sorted(ids)


def test_a_file_that_only_starts_like_wider_ids_is_read(tmp_path):
    ids = np.concatenate([np.tile([300, 0], 2000), np.arange(1, 9000)])
    ids.astype("uint16").tofile(tmp_path / "a.npy")
    assert sorted(np.concatenate(read(tmp_path, token_dtype="uint16", mmap_eod_id=9999))) == sorted(
        ids
    )


@pytest.mark.parametrize(
    "vocabulary", [4, 16, 65, 256, 32_000, 65_536, 128_256, 262_144, 50_000_000]
)
def test_the_width_of_ids_shows_whatever_the_vocabulary(vocabulary):
    rng = np.random.default_rng(vocabulary)
    for _ in range(30):
        frequent_first = (vocabulary ** rng.random(1024)).astype(np.int64) - 1
        padded = np.where(
            np.arange(1024) % 256 < 40, frequent_first, rng.choice([0, vocabulary - 1])
        )
        for ids in (frequent_first, rng.integers(0, vocabulary, 1024), padded):
            widths = [width for width in (2, 4, 8) if vocabulary <= 256**width]
            for width in widths:
                sample = ids.astype(f"<u{width}").tobytes()
                assert likely_width(sample, width) == width
                if ids is not padded and 16 < vocabulary < 1 << 20:
                    assert all(
                        likely_width(sample, given) != given for given in {2, 4, 8} - {width}
                    )


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "array_record", "bin"])
def test_a_local_file_that_is_rewritten_at_its_size_during_a_run_is_refused(
    tmp_path, small_windows, ending
):
    path = Path(write(tmp_path / f"a.{ending}", id_documents(4000), row_group=50))
    with numpy_iterator(path, enable_data_shuffling=False) as train:
        take(train, 1)
        before = path.stat()
        with path.open("r+b") as file:
            file.write(path.read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))  # Clocks may be coarse.
        with pytest.raises(ip.DataError, match=f"a.{ending} was written to"):
            take(train)


def checksums_of(files):
    settings = resolve(config_for(files), True, 1)
    options = options_of(settings.sources[0], settings, Storage(settings.storage, HostMetrics()))
    return list_source(settings.sources[0], options, False, "").checksums()


def test_checksums_follow_the_content_of_objects_and_not_their_place(bucket):
    folder, url = bucket
    write_shards(folder / "one", "jsonl", IDS, 3)
    shutil.copytree(folder / "one", folder / "two")
    first = checksums_of(f"{url}/one")
    assert first and checksums_of(f"{url}/two") == first
    changed = folder / "one" / "part-001.jsonl"
    changed.write_bytes(changed.read_bytes().replace(b"1050", b"1051"))
    assert checksums_of(f"{url}/one") not in ("", first)
    assert checksums_of(folder / "two") == checksums_of([f"{url}/one", folder / "two"]) == ""
