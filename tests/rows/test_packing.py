import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline._src.rows import packing


@given(
    st.lists(st.integers(1, 50), max_size=60), st.integers(1, 20), st.integers(1, 6), st.booleans()
)
def test_packing_keeps_every_token_once_within_the_limits(lengths, row_length, most, whole):
    pack = packing.best_fit_decreasing if whole else packing.concatenate
    packed = pack(np.array(lengths, np.int64), row_length, most)
    pieces = packed.pieces.table()
    numbers = packed.rows
    rows = [pieces[numbers == row].tolist() for row in range(max(numbers, default=-1) + 1)]
    tokens = sorted(
        (document, i) for row in rows for document, start, stop in row for i in range(start, stop)
    )
    assert tokens == [
        (document, i) for document, length in enumerate(lengths) for i in range(length)
    ]
    assert all(
        0 < len(row) <= most and sum(stop - start for _, start, stop in row) <= row_length
        for row in rows
    )
