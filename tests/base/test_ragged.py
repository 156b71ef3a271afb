import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline._src.base import Blobs, Ragged

short, long = (
    st.lists(st.integers(0, 99), max_size=5),
    st.lists(st.integers(0, 99), min_size=60, max_size=70),
)
edges = st.lists(st.integers(100, 102), max_size=2)


@given(st.lists(short) | st.lists(long | short, max_size=5), edges, edges, st.randoms())
def test_a_compact_copy_holds_the_chosen_arrays_between_their_edges(lists, before, after, rng):
    chosen = [rng.randrange(len(lists)) for _ in lists]
    copy = (
        Ragged.of([np.array(each, np.int32) for each in lists])
        .take(np.array(chosen, int))
        .compact(before, after)
    )
    expected = [before + lists[i] + after for i in chosen]
    assert [each.tolist() for each in copy] == expected
    assert copy.values.tolist() == [value for each in expected for value in each]
    assert copy.any(copy.values < 20).tolist() == [
        any(value < 20 for value in each) for each in expected
    ]


@given(st.text(min_size=1), st.integers(0, 50))
def test_bytes_are_texts_only_if_each_is_utf8_by_itself(text, at):
    parts = [text.encode()[:at], text.encode()[at:]]
    texts = Blobs.join(parts).as_texts()
    if all(part.decode(errors="ignore").encode() == part for part in parts):
        assert "".join(texts) == text
    else:
        assert texts is None
