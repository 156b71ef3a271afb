import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline._src.base import order

seeds = st.integers(0, 2**64 - 1)


@given(st.integers(1, 500), st.integers(1, 60), seeds)
def test_every_order_is_a_permutation(size, strata, seed):
    for result in (
        order.permutation(size, seed),
        order.stratified(size, strata, seed),
        order.balanced(np.arange(size) % 5, seed),
        order.permute(np.arange(size), size, seed),
    ):
        assert sorted(result.tolist()) == list(range(size))


@pytest.mark.parametrize("size", [65_536, 65_537, 262_145])
def test_a_long_permutation_loses_nothing_just_past_a_power_of_four(size):
    assert (np.sort(order.permute(np.arange(size), size, 1)) == np.arange(size)).all()


@given(st.integers(1, 5000), seeds)
def test_unpermute_finds_where_each_entry_went(size, seed):
    entries = order.permute(np.arange(size), size, seed)
    assert order.unpermute(entries, size, seed).tolist() == list(range(size))


@given(st.integers(1, 200), st.integers(1, 40))
def test_an_index_lies_between_the_edges_of_its_part(size, parts):
    for index in range(size):
        part = order.part_of(index, size, parts)
        assert size * part // parts <= index < size * (part + 1) // parts


@given(seeds)
def test_each_round_of_a_stratified_order_visits_every_stratum(seed):
    rounds = (order.stratified(120, 12, seed) // 10).reshape(10, 12)
    assert (np.sort(rounds, axis=1) == np.arange(12)).all()


@given(seeds)
def test_any_start_of_a_balanced_order_is_a_fair_sample(seed):
    values = np.repeat([1, 10], 100)
    drift = np.cumsum(values[order.balanced(values, seed)] - 5.5)
    assert np.abs(drift).max() <= 25  # A plain shuffle drifts by about 55.


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(sum), seeds)
def test_hands_are_the_parts_of_a_permutation(sizes, seed):
    dealt = np.repeat(np.arange(len(sizes)), sizes)[order.permutation(sum(sizes), seed).argsort()]
    assert (
        order.parts_of(np.arange(sum(sizes)), np.cumsum([0, *sizes]), seed).tolist()
        == dealt.tolist()
    )
