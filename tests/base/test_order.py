import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline._src.base import order
from input_pipeline._src.windows import packing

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


@given(seeds)
def test_each_round_of_a_stratified_order_visits_every_stratum(seed):
    rounds = (order.stratified(120, 12, seed) // 10).reshape(10, 12)
    assert (np.sort(rounds, axis=1) == np.arange(12)).all()


@given(seeds)
def test_any_start_of_a_balanced_order_is_a_fair_sample(seed):
    values = np.repeat([1, 10], 100)
    drift = np.cumsum(values[order.balanced(values, seed)] - 5.5)
    assert np.abs(drift).max() <= 25  # A plain shuffle drifts by about 55.


@given(st.lists(st.integers(1, 50), max_size=60), st.integers(1, 20), st.integers(1, 6), st.booleans())
def test_packing_keeps_every_token_once_within_the_limits(lengths, row_length, most, whole):
    pack = packing.best_fit_decreasing if whole else packing.concatenate
    pieces, numbers = pack(np.array(lengths, np.int64), row_length, most)
    rows = [pieces[numbers == row].tolist() for row in range(max(numbers, default=-1) + 1)]
    tokens = sorted((document, i) for row in rows for document, start, stop in row for i in range(start, stop))
    assert tokens == [(document, i) for document, length in enumerate(lengths) for i in range(length)]
    assert all(0 < len(row) <= most and sum(stop - start for _, start, stop in row) <= row_length for row in rows)
