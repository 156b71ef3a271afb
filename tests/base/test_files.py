"""A file that is written atomically appears whole or not at all."""

import os

import pytest

from input_pipeline._src.base import write_atomically


def test_a_file_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "new" / "folder" / "data"
    with write_atomically(str(path)) as file:
        file.write(b"abc")
        file.flush()
        assert [each.name[0] for each in path.parent.iterdir()] == ["."]
    assert path.read_bytes() == b"abc"
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_two_writers_of_one_path_do_not_mix_their_bytes(tmp_path):
    path = tmp_path / "data"
    with write_atomically(path) as slow:
        slow.write(b"slow ")
        slow.flush()
        with write_atomically(path) as quick:
            quick.write(b"quick, and much longer")
        assert path.read_bytes() == b"quick, and much longer"
        slow.write(b"writer")
    assert path.read_bytes() == b"slow writer"


def test_all_bytes_are_synced_before_the_file_appears(tmp_path, monkeypatch):
    path = tmp_path / "data"
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, path.exists()))
    )
    with write_atomically(path) as file:
        file.write(b"abc")
    assert synced == [(3, False)]


def test_the_file_has_the_permissions_of_an_ordinary_one(tmp_path):
    (tmp_path / "ordinary").touch()
    with write_atomically(tmp_path / "atomic"):
        pass
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "ordinary").stat().st_mode
