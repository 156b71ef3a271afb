"""How files are cut into parts, and how a part's files are laid out."""

import io
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline._src.formats import FileInfo, mmap
from input_pipeline._src.preparing.parts import PartSizes, cut_into_parts
from tests.support.data import write_megatron

FILES = st.lists(
    st.builds(
        lambda size, entries: FileInfo("", size, data_bytes=size, sequential_parts=entries),
        st.integers(1, 50_000),
        st.sampled_from([0, 0, 1, 2, 9]),
    ),
    min_size=1,
    max_size=12,
)


@given(FILES)
def test_the_parts_have_every_share_of_every_file_once_and_in_order(files):
    parts = cut_into_parts(files, PartSizes(block=300, smallest_part=2000, largest_part=2000))
    pieces = [piece for part in parts for piece in part.pieces]
    assert [piece.file for piece in pieces] == sorted(piece.file for piece in pieces)
    for index, file in enumerate(files):
        own = [piece for piece in pieces if piece.file == index]
        [shares] = {piece.shares for piece in own}
        assert [n for piece in own for n in range(piece.start, piece.stop)] == list(range(shares))
        assert sum(piece.bytes for piece in own) == file.size
        if file.sequential_parts:
            assert len(own) == shares <= file.sequential_parts
    for part in parts:
        is_one_sequential = len(part.pieces) == 1 and files[part.pieces[0].file].sequential_parts
        assert part.bytes <= 4000 or is_one_sequential


def test_an_index_that_is_written_a_few_entries_at_a_time_is_megatrons(tmp_path):
    for count in (1, 2, 3, 4, 10):
        documents = [[7] * (number % 4 + 1) for number in range(count)]
        write_megatron(tmp_path / "a.bin", documents)
        lengths = np.array([len(each) for each in documents], "<i4")
        written = io.BytesIO()
        with mock.patch.object(mmap, "_WRITTEN_TOGETHER", 3):
            mmap.write_index(written, io.BytesIO(lengths.tobytes()), np.dtype("<u2"))
        assert written.getvalue() == (tmp_path / "a.idx").read_bytes()
