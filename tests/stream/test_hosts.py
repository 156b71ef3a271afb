"""Several hosts as threads. tests/devices/test_hosts.py has them as `jax.distributed` processes."""

import pytest

from tests.support.data import id_documents, write, write_shards
from tests.support.hosts import outcome
from tests.support.loading import digests, iterator, load, take
from tests.support.threads import run_threads

pytestmark = pytest.mark.usefixtures("small_windows")
IDS = id_documents(400)


def leg(host, keys, state, steps):
    stream = host.iterator(**keys)
    if state:
        stream.set_state(state)
    batches = digests(take(stream, steps))
    return (
        batches,
        stream.get_state(),
        stream.stats(),
        stream.metrics.totals().get("requests", 0) > 0,
    )


def test_a_run_moves_between_clusters_and_only_readers_read(tmp_path):
    first = {"path": write_shards(tmp_path / "a", "tfrecord", IDS[:300], 3), "weight": {0: 3, 6: 1}}
    mixture = {"a": first, "b": {"path": write(tmp_path / "b.jsonl.gz", IDS[300:]), "weight": 1}}
    keys = {
        "mixture": mixture,
        "stop_criterion": "all_datasets_exhausted",
        "num_epoch": 2,
        "skip_steps": [[4, 5]],
    }
    unbroken, found, state = iterator(**keys), [], None
    for hosts, expansion, readers, steps in (
        (8, 4, [0, 4], 7),
        (3, 1, [0, 1, 2], 9),
        (5, 9, [0], None),
    ):
        results = run_threads(
            leg,
            hosts,
            keys=keys | {"expansion_factor_real_data": expansion},
            state=state,
            steps=steps,
        )
        assert [host for host, result in enumerate(results) if result[3]] == readers
        assert all(result[:3] == results[0][:3] for result in results)
        found, state = found + results[0][0], results[0][1]
    assert found == digests(take(unbroken)) and state == unbroken.get_state()


def test_a_bad_record_stops_every_host_at_the_same_step_and_again_after_a_retry(tmp_path):
    files = write(tmp_path / "a.jsonl", [*IDS[:300], {"text": None}, *IDS[300:]])

    def drain(host):
        stream = host.iterator(files, enable_data_shuffling=False, expansion_factor_real_data=2)
        errors = [outcome(lambda: take(stream)), outcome(stream.next)]
        stream.set_state(state := stream.get_state())
        errors.append(outcome(stream.next))  # Another reader may now have that file.
        return [[kind, message.partition(" (on host")[0]] for kind, message in errors], state[
            "step"
        ]

    (errors, step), *others = run_threads(drain, 4)
    assert others == [(errors, step)] * 3 and errors == [errors[0]] * 3 and step > 10
    assert errors[0][0] == "DataError" and "a.jsonl, line 301, has null" in errors[0][1]


@pytest.mark.parametrize("call", ["set_state", "reset"])
@pytest.mark.parametrize("steps", [0, 1, 2, 5, None])
def test_a_call_that_one_host_makes_alone_is_an_error_on_all(tmp_path, call, steps):
    expected = digests(load(files := write(tmp_path / "a.jsonl", IDS)))

    def go_on(host):
        stream = host.iterator(files)
        start, batches = stream.get_state(), take(stream, steps)
        if host.index == 1:
            stream.set_state(start) if call == "set_state" else stream.reset()
        error = outcome(lambda: [batches.extend(take(stream, 1)) for _ in range(4)])
        stream.set_state(start)
        return error, digests(batches), digests(take(stream))

    (error, batches, recovered), *others = run_threads(go_on, 3)
    assert others == [(error, batches, recovered)] * 2
    assert (
        error[0] == "StateError" and batches == expected[: len(batches)] and recovered == expected
    )


def test_hosts_that_rewind_together_go_on_together(tmp_path):
    files = write(tmp_path / "a.jsonl", IDS)

    def twice(stream):
        first = take(stream)
        stream.reset()
        return digests(first + take(stream))

    assert run_threads(lambda host: twice(host.iterator(files)), 3) == [twice(iterator(files))] * 3
