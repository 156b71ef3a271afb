"""The schedule over made-up windows: a row here is (source, epoch, bundle, window, row)."""

import collections
import itertools
import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import input_pipeline as ip
from tests.support.simulation import World, cut, play, realistic, schedule_of, simulated_loop

CRITERIA = [
    "first_dataset_exhausted",
    "all_datasets_exhausted",
    "cycle_until_all_datasets_exhausted",
    "cycle_forever",
]
bundles = st.lists(
    st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=7
).filter(lambda bundles: any(map(any, bundles)))
worlds = st.lists(bundles, min_size=1, max_size=4).map(
    lambda sources: World(sources, [1, 3, 2, 5][: len(sources)])
)


def counts(batches, sources=2):
    found = collections.Counter(row[0] for batch in batches for row in batch)
    return [found[source] for source in range(sources)]


def check_nothing_is_repeated_or_lost(world, batches):
    rows = [row for batch in batches for row in batch]
    assert len(set(rows)) == len(rows)
    seen = collections.Counter()
    for batch in batches:
        seen.update(row[:2] for row in batch)
        assert all(
            seen[source, epoch - 1] == world.size(source) for source, epoch, *_ in batch if epoch
        )


@settings(max_examples=300)
@given(worlds, st.data())
def test_no_change_of_weights_batch_or_criterion_repeats_or_loses_a_row(world, data):
    position, batches, count = None, [], len(world.sources)
    rules = {
        "seed": data.draw(st.sampled_from([None, 1])),
        "passes": data.draw(st.integers(1, 3)),
        "open_bundles": 3,
    }
    for _ in range(3):
        weights = data.draw(
            st.lists(st.sampled_from([0, 0.01, 1, 2.5]), min_size=count, max_size=count).filter(any)
        )
        more = {
            "criterion": data.draw(st.sampled_from(CRITERIA)),
            "unit": data.draw(st.sampled_from(["rows", "documents"])),
        }
        rows = data.draw(st.integers(1, 17))
        part, position = play(
            world,
            world.scheduled(weights),
            rows,
            position,
            data.draw(st.integers(0, 9)),
            **rules | more,
        )
        assert all(len(batch) == rows for batch in part[:-1])
        assert not any(weights[row[0]] == 0 for batch in part for row in batch)
        batches += part
    batches += play(
        world, world.scheduled(), 5, position, criterion="all_datasets_exhausted", **rules
    )[0]
    check_nothing_is_repeated_or_lost(world, batches)
    assert all(
        given >= world.size(i) * rules["passes"] for i, given in enumerate(counts(batches, count))
    )


@settings(max_examples=150)
@given(worlds, st.integers(1, 17), st.data())
@pytest.mark.slow
def test_a_blend_gives_each_source_its_repetitions_and_can_be_raised_later(world, rows, data):
    count = len(world.sources)
    repetitions = data.draw(
        st.lists(st.sampled_from([0.3, 1, 1.5, 3]), min_size=count, max_size=count)
    )
    batches, position = play(world, world.scheduled(repetitions=repetitions), rows)
    assert counts(batches, count) == [
        math.floor(Fraction(str(r)) * world.size(i)) for i, r in enumerate(repetitions)
    ]
    assert all(len(batch) == rows for batch in batches[:-1])
    batches += play(world, world.scheduled(repetitions=[4] * count), rows, position)[0]
    assert counts(batches, count) == [4 * world.size(i) for i in range(count)]
    check_nothing_is_repeated_or_lost(world, batches)


@given(st.lists(st.floats(0.001, 100), min_size=2, max_size=8), st.integers(1, 70))
def test_every_batch_and_the_whole_run_hold_each_share_to_about_a_row(weights, rows):
    world = World([cut(50)] * len(weights))
    batches, _ = play(world, world.scheduled(weights), rows, steps=60, criterion="cycle_forever")
    shares = [weight / sum(weights) * rows for weight in weights]
    for batch in batches:
        assert all(
            abs(got - share) < 1 + 1e-9
            for got, share in zip(counts([batch], len(weights)), shares, strict=True)
        )
    assert all(
        abs(got - 60 * share) < 1.5
        for got, share in zip(counts(batches, len(weights)), shares, strict=True)
    )


@pytest.mark.parametrize("seed", [0, None])
def test_sources_are_spread_over_the_batch(seed):
    world = World([cut(4000)] * 2)
    batches, _ = play(world, world.scheduled([1, 3]), 64, steps=50, seed=seed)
    for quarter in range(4):
        assert counts(batch[16 * quarter : 16 * quarter + 16] for batch in batches)[
            0
        ] == pytest.approx(200, abs=35)


@pytest.mark.parametrize(
    ("criterion", "expected", "steps"),
    [
        (CRITERIA[0], [10, 10], 3),
        (CRITERIA[1], [10, 300], 39),
        (CRITERIA[2], [300, 300], 75),
        (CRITERIA[3], [400, 400], 100),
    ],
)
def test_sources_of_10_and_300_rows_are_exact_under_every_criterion(criterion, expected, steps):
    world = World([cut(10), cut(300)])
    batches, _ = play(world, world.scheduled(), 8, steps=100, criterion=criterion)
    assert (counts(batches), len(batches)) == (expected, steps)


def test_the_data_ends_when_a_source_ends_with_a_full_batch():
    world = World([cut(8), cut(300)])
    assert counts(play(world, world.scheduled(), 8)[0]) == [8, 8]


def test_the_data_ends_when_a_source_runs_out_just_before_its_weight_does():
    world = World([cut(5), cut(300)])
    assert [len(batch) for batch in play(world, world.scheduled([{0: 1, 2: 0}, 1]), 8)[0]] == [8, 2]


def test_survivors_keep_their_relative_weights():
    world = World([cut(4), cut(400), cut(400)])
    batches, _ = play(
        world, world.scheduled([4, 1, 3]), 8, steps=20, criterion="all_datasets_exhausted"
    )
    assert all(counts([batch], 3) == [0, 2, 6] for batch in batches[1:])


def test_cycling_waits_for_a_source_that_is_weighted_later():
    world = World([cut(8), cut(8)])
    batches, _ = play(world, world.scheduled([1, {0: 0, 10: 1}]), 4, criterion=CRITERIA[2])
    assert counts(batches) == [48, 8]


def test_a_tiny_weight_gets_its_ten_rows_in_a_million():
    world = World([realistic(50, 4), cut(100)])
    assert (
        counts(
            play(
                world,
                world.scheduled([0.99999, 0.00001]),
                1000,
                steps=1000,
                criterion="cycle_forever",
            )[0]
        )[1]
        == 10
    )


def test_a_hundred_sources_get_one_percent_each():
    world = World([cut(100)] * 100)
    assert counts(play(world, world.scheduled([0.01] * 100), 32, steps=100)[0], 100) == [32] * 100


@pytest.mark.parametrize("weight", [{0: 0, 5: 1, 7: 0}, lambda step: (5 <= step < 7 and 1) or 0])
def test_a_weight_is_in_force_at_exactly_its_step(weight):
    world = World([cut(400)] * 2)
    batches, _ = play(world, world.scheduled([1, weight]), 8, steps=9)
    assert [counts([batch])[1] for batch in batches] == [0, 0, 0, 0, 0, 4, 4, 0, 0]


def test_weights_that_are_all_zero_later_are_an_error_at_that_step():
    world = World([cut(400)])
    _, position = play(world, world.scheduled([lambda step: int(step < 3)]), 8, steps=3)
    with pytest.raises(ip.ConfigError, match="0 at step 3"):
        play(world, world.scheduled([lambda step: int(step < 3)]), 8, position)


def test_the_sources_of_a_blend_end_together():
    world = World([cut(1000), cut(100), cut(333)])
    batches, _ = play(world, world.scheduled(repetitions=[0.5, 3, 1]), 16)
    assert counts(batches[:35], 3) == pytest.approx(
        [560 * n / 1133 for n in (500, 300, 333)], abs=2
    )
    assert all(counts(batches[-2:], 3))


def test_stop_first_leaves_the_rest_to_lead_the_next_pass():
    world = World([[[4], [15, 15], [15, 15]]])
    first, position = play(world, world.scheduled(), 6, stop_first=True)
    assert counts(first, 1) == [12]
    position = schedule_of(world, world.scheduled(), 6).next_pass(position)
    second, _ = play(world, world.scheduled(), 6, position, stop_first=True)
    assert [row[1] for batch in second[:8] for row in batch] == [0] * 48
    assert {row[1] for row in second[-1]} == {1}
    check_nothing_is_repeated_or_lost(world, first + second)


def test_the_last_windows_of_an_epoch_end_together():
    world = World([[[40], [200], [90]]])
    batches, _ = play(world, world.scheduled(), 10)
    assert {row[2] for batch in batches[-3:] for row in batch} == {0, 1, 2}


def test_a_dropped_last_batch_is_counted_once():
    world = World([cut(21)])
    batches, position = play(world, world.scheduled(), 8, drop_remainder=True)
    assert (len(batches), position.dropped) == (2, 5)
    assert play(world, world.scheduled(), 8, position, drop_remainder=True)[1] == position


STEADY = {
    "epochs": (World([realistic(20, 2)]), [1]),
    "a jump in weight": (
        World([realistic(60, 2), realistic(60, 2, 1)]),
        [{0: 1, 200: 0.01}, {0: 0, 200: 1}],
    ),
    "a spike": (
        World([realistic(60, 2), realistic(60, 2, 1)]),
        [1, lambda step: 50 * (step % 170 == 169)],
    ),
    "tiny cycling sources": (World([realistic(60, 2), cut(1), cut(3)]), [1, 1, 1]),
    "bundles of unforeseen length": (World([[[200] * (1 + i * 7 % 4) for i in range(40)]]), [1]),
    "a hundred sources": (
        World([realistic(5, 2, seed) for seed in range(100)]),
        [1 / (1 + i) for i in range(100)],
    ),
}


@pytest.mark.parametrize("rows", [32, 512])
@pytest.mark.parametrize("case", STEADY)
@pytest.mark.large
@pytest.mark.slow
def test_steady_state_needs_no_synchronous_exchange(case, rows):
    world, weights = STEADY[case]
    loop, cluster, _ = simulated_loop(
        world, world.scheduled(weights), rows, readers=4, criterion="cycle_forever"
    )
    for step in range(400):
        loop.next()
        if step == 20:
            at_first = loop.totals.synchronous_exchanges
    assert loop.totals.synchronous_exchanges == at_first
    assert len(cluster.requested) - len(set(cluster.requested)) <= 0.05 * len(cluster.requested)


def test_survivors_need_no_synchronous_exchange_when_a_heavy_source_ends():
    world = World([realistic(50, 2), realistic(200, 2, 1)])
    loop, _, _ = simulated_loop(
        world, world.scheduled([99, 1]), 256, criterion="all_datasets_exhausted"
    )
    assert (
        len(
            list(
                itertools.takewhile(
                    lambda batch: batch is not None, (loop.next() for _ in range(300))
                )
            )
        )
        == 300
    )
    assert loop.totals.synchronous_exchanges == 1


def test_a_source_of_weight_zero_is_not_read_until_it_is_near():
    world = World([realistic(60, 2)] * 2)
    loop, cluster, _ = simulated_loop(world, world.scheduled([1, {0: 0, 400: 1}]), 32)
    for steps, sources in ((250, {0}), (149, {0, 1})):
        for _ in range(steps):
            loop.next()
        assert {key[0] for key in cluster.requested} == sources


@pytest.mark.large
def test_a_thousand_readers_share_the_work_evenly():
    world = World([realistic(4000, 3)])
    loop, cluster, _ = simulated_loop(world, world.scheduled(), 4096, readers=256)
    for _ in range(200):
        loop.next()
    assert max(cluster.fullest) <= 2 * 4096 // 256
