"""Several hosts, as real `jax.distributed` processes. Each runs the functions named with a _."""

import collections
import concurrent.futures
import itertools
import logging
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import input_pipeline as ip
from tests.support.data import id_documents, write, write_shards
from tests.support.hosts import ROOT, outcome, run_hosts, whole
from tests.support.loading import (
    config_for,
    digests,
    documents_of,
    iterator,
    iterators,
    load,
    rows_of,
    take,
)

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("small_windows")]
IDS = id_documents(900)


def _leg(keys, state, steps):
    train = iterator(**keys)
    if state:
        train.set_state(state)
    batches, stats = digests(whole(train, steps)), train.stats()
    return {"digests": batches, "state": train.get_state(), "stats": stats}


def test_a_mixture_resumes_from_4_to_2_to_3_hosts_and_only_readers_make_requests(bucket, gcs):
    folder, url = bucket
    write_shards(folder / "a", "array_record", IDS[:600], 3)
    write_shards(folder / "b", "jsonl", IDS[600:], 2)
    entries = {
        "a": {"path": f"{url}/a", "weight": {0: 3, 12: 1}},
        "b": {"path": f"{url}/b/*", "weight": 1},
    }
    keys = {
        "mixture": entries,
        "stop_criterion": "all_datasets_exhausted",
        "global_batch_size": 12,
        "num_epoch": 2,
    }
    unbroken = iterator(**keys)
    expected = digests(take(unbroken))
    found, state = [], None
    for hosts, devices, expansion, readers, steps in (
        (4, 1, 2, {"0", "2"}, 10),
        (2, 3, -1, {"0", "1"}, len(expected) - 11),
        (3, 1, 4, {"0"}, None),
    ):
        gcs.take_log()
        environments = [gcs.environment(str(host)) for host in range(hosts)]
        arguments = {
            "keys": keys | {"expansion_factor_real_data": expansion},
            "state": state,
            "steps": steps,
        }
        first, *others = run_hosts(_leg, hosts, devices, environments, **arguments)
        assert all(other == first for other in others)
        assert {entry["client"] for entry in gcs.take_log()} - {""} == readers
        found, state = found + first["digests"], first["state"]
    assert found == expected
    assert state == unbroken.get_state()


def _meshes(files):
    from input_pipeline._src.devices import routes

    devices, auto, explicit = (
        np.array(jax.devices()),
        jax.sharding.AxisType.Auto,
        jax.sharding.AxisType.Explicit,
    )
    scrambled = devices[[3, 0, 2, 1]]
    meshes = [
        (scrambled, ("data",), auto, {}, (2, 32)),
        (scrambled.reshape(2, 2), ("fsdp", "data"), explicit, {}, (2, 32)),
        (
            devices.reshape(2, 2),
            ("model", "data"),
            explicit,
            {"expansion_factor_real_data": 2},
            (4, 32),
        ),
        (devices.reshape(2, 2), ("seq", "x"), auto, {"data_sharding": [["x"], ["seq"]]}, (4, 16)),
        (devices[1:], ("data",), auto, {}, (8, 32)),
    ]
    results = []
    for i, (grid, axes, kind, keys, shard) in enumerate(meshes + meshes[1:3]):
        if i == len(
            meshes
        ):  # From here on, as in a pod: several stages, and too little room for some steps.
            (
                routes.STAGE_BYTES,
                routes.LEAST_SLAB_BYTES,
                routes._SLAB_LOAD,
                routes._REPEATED_SHARE,
            ) = -(10**9), 0, 0.6, 9
        mesh = jax.sharding.Mesh(grid, axes, axis_types=(kind,) * len(axes))
        with jax.set_mesh(mesh):
            batches = list(ip.create_data_iterator(config_for(files, **keys), mesh)[0])
        assert batches[0]["targets"].sharding.shard_shape((8, 32)) == shard
        gather = jax.jit(lambda batch: batch, out_shardings=jax.NamedSharding(mesh, jax.P()))
        results.append(digests(take(map(gather, batches))))
    config = config_for(files, num_slices=2)
    assert {axis: size for axis, size in ip.create_mesh(config).shape.items() if size > 1} == {
        "data": 2,
        "fsdp": 2,
    }
    return results


def test_any_mesh_gives_the_same_batches(tmp_path):
    files = write(tmp_path / "a.jsonl", IDS[:200])
    assert run_hosts(_meshes, 2, 2, files=files) == [[digests(load(files))] * 7] * 2


def _four_hosts(one, three, pairs):
    result = {}
    for layout in ("trained", "loaded"):
        keys = {
            "global_batch_size": None,
            "per_device_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "packing": False,
        }
        [batch] = whole(iterator(one, batch_layout=layout, expansion_factor_real_data=2, **keys), 1)
        # As MaxText's step does: micro batch g takes every second row from g,
        # and keeps the first 8.
        result[layout] = [batch["inputs"][g::2][:8, 0].tolist() for g in range(2)]
    for name, files in (("one", one), ("three", three)):
        train = iterator(files, packing=False, global_batch_size=64)
        result[name] = sorted(document[0] for document in documents_of(whole(train)))
        result[f"{name} requests"] = train.metrics.totals()["requests"]

    compiled = []
    handler = logging.Handler()
    handler.emit = compiled.append
    logging.getLogger("jax").addHandler(handler)
    trains = [
        iterator(one, global_batch_size=64, num_epoch=2, enable_data_shuffling=shuffle)
        for shuffle in (True, False)
    ]
    with jax.log_compiles():
        result["steps"] = [len(list(train)) for train in trains]
    result["compiled"] = [record.getMessage() for record in compiled]
    result["pairs"] = digests(whole(iterator(**pairs)))
    result["synthetic"] = digests(whole(iterator(dataset_type="synthetic"), 1))
    return result


@pytest.mark.slow
def test_four_hosts_share_few_files_keep_placeholders_out_and_compile_nothing_late(tmp_path):
    documents = id_documents(1600)
    one, three = (
        write(tmp_path / "one.jsonl", documents),
        write_shards(tmp_path / "three", "array_record", documents, 3),
    )
    pairs = {
        "files": write(tmp_path / "pairs.jsonl", [{"a": ids, "b": ids[:2]} for ids in IDS[:30]])
    }
    pairs |= {
        "use_dpo": True,
        "packing": False,
        "train_data_columns": ["a", "b"],
        "add_source_column": True,
        "long_records": "truncate",
    }
    for result in run_hosts(_four_hosts, 4, one=one, three=three, pairs=pairs):
        assert result["trained"] == result["loaded"]
        assert len({first for micro in result["loaded"] for first in micro if first >= 1000}) == 16
        assert result["one"] == result["three"] == list(range(1000, 2600))
        assert result["one requests"] > 50
        assert result["compiled"] == [] and min(result["steps"]) > 15
        assert result["pairs"] == digests(load(**pairs))
        assert result["synthetic"] == digests(take(iterator(dataset_type="synthetic"), 1))


def _evaluate_and_save(files, eval_files, folder):
    import orbax.checkpoint as v0
    from orbax.checkpoint import v1

    keys = {
        "global_batch_size": 4,
        "packing": False,
        "eval_interval": 1,
        "grain_eval_files": eval_files,
    }
    train, evaluation = iterators(files, **keys)
    rounds = []
    for _ in range(2):
        evaluation.reset()
        rounds.append(whole(evaluation))
    whole(train, 3)
    with v0.CheckpointManager(f"{folder}/v0") as manager:
        manager.save(3, args=v0.args.Composite(data=v0.args.JsonSave(train.get_state())))
    saving = v1.save_checkpointables_async(f"{folder}/v1", {"data": train})
    whole(train, 2)  # Training goes on while it writes.
    saving.result()
    return [[digests(batches), len(rows_of(batches))] for batches in rounds]


def test_two_hosts_evaluate_alike_and_orbax_saves_one_file_that_restores_on_one(tmp_path):
    import orbax.checkpoint as v0
    from orbax.checkpoint import v1

    files = write(tmp_path / "train.jsonl", IDS)
    write(tmp_path / "eval" / "a.jsonl", IDS[:10])
    write(tmp_path / "eval" / "b.jsonl", IDS[10:17])
    results = run_hosts(
        _evaluate_and_save, 2, files=files, eval_files=str(tmp_path / "eval"), folder=str(tmp_path)
    )
    batches, rows = results[0][0]
    assert results == [[[batches, 17]] * 2] * 2 and (len(batches), rows) == (5, 17)
    assert [path.name for path in (tmp_path / "v1" / "data").iterdir()] == ["input_pipeline.json"]
    unbroken, first, second = (
        iterator(files, global_batch_size=4, packing=False) for _ in range(3)
    )
    with v0.CheckpointManager(tmp_path / "v0") as manager:
        first.set_state(
            manager.restore(3, args=v0.args.Composite(data=v0.args.JsonRestore()))["data"]
        )
    v1.load_checkpointables(tmp_path / "v1", {"data": second})
    assert digests(take(first, 5)) == digests(take(second, 5)) == digests(take(unbroken, 8))[3:]


def _failures(folder):
    me, results = jax.process_index(), {}
    good = f"{folder}/good"

    def drain(files, **keys):
        train = iterator(files, **keys)
        first = outcome(lambda: collections.deque(train, 0))
        return [*first, outcome(lambda: next(train)) == first, train.get_state()["step"]]

    for name in ("damaged", "truncated"):
        results[name] = drain(f"{folder}/{name}")
    results["column"] = drain(good, train_data_columns="txt", expansion_factor_real_data=2)
    results["pattern"] = outcome(lambda: iterator(f"{folder}/none-*", expansion_factor_real_data=2))
    results["empty"] = outcome(lambda: iterator(f"{folder}/empty", expansion_factor_real_data=2))
    results["batch"] = outcome(
        lambda: iterator(good, global_batch_size=None, per_device_batch_size=0.1)
    )
    results["config"] = outcome(lambda: iterator(good, global_batch_size=8 + 8 * me))
    results["one host's config"] = outcome(lambda: iterator(mixture=f"{folder}/mixture{me}.yml"))
    results["files"] = outcome(lambda: iterator([good, f"{folder}/damaged/part-000*"][me]))

    train = iterator(good)
    states = [train.get_state(), (next(train), train.get_state())[1]]
    train.set_state(states[me])
    results["state"] = outcome(lambda: next(train))
    train.set_state(states[1])
    results["recovered"] = digests(whole(train))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results["thread"] = pool.submit(outcome, lambda: next(train)).result()
    results["weights"] = drain(
        "",
        mixture={
            n: {"path": good, "weight": lambda s, n=n: 1 + 3 * (me and s > 3 and n == "a")}
            for n in "ab"
        },
    )[:2]
    return results


def test_every_host_raises_the_same_error_at_the_same_step(tmp_path):
    for name in ("good", "damaged", "truncated", "empty"):
        write_shards(tmp_path / name, "array_record", IDS, 9)
    damaged = bytearray((tmp_path / "damaged" / "part-004.array_record").read_bytes())
    damaged[3000] ^= 1
    (tmp_path / "damaged" / "part-004.array_record").write_bytes(damaged)
    (tmp_path / "truncated" / "part-005.array_record").write_bytes(damaged[:100_000])
    (tmp_path / "empty" / "part-006.array_record").write_bytes(b"")
    (tmp_path / "mixture0.yml").write_text(f"a: {tmp_path}/good")
    first, second = run_hosts(_failures, 2, folder=str(tmp_path))
    assert first == second
    assert first.pop("recovered") == digests(load(tmp_path / "good"))[1:]
    expected = {
        "damaged": ("DataError", "part-004.array_record, record"),
        "truncated": ("DataError", "part-005.array_record is truncated"),
        "column": ("ConfigError", "Did you mean 'text'"),
        "pattern": ("ConfigError", "matches no data file"),
        "empty": ("DataError", "part-006.array_record is empty"),
        "batch": ("ConfigError", "less than one row"),
        "config": ("ConfigError", "different configs"),
        "one host's config": ("ConfigError", "mixture1.yml"),
        "files": ("ConfigError", "different files"),
        "state": ("StateError", "hosts disagree"),
        "thread": ("RuntimeError", "on the thread that made"),
        "weights": ("StateError", "hosts disagree"),
    }
    for name, (kind, words) in expected.items():
        assert (
            first[name][0] == kind and words in first[name][1] and first[name][2:3] in ([], [True])
        ), first[name]


def _stall(urls):
    slow = [digests(whole(iterator(f"{url}/slow", data_stall_timeout_s=30))) for url in urls]
    return slow, [
        outcome(lambda url=url: whole(iterator(f"{url}/stuck", data_stall_timeout_s=3)))
        for url in urls
    ]


def test_a_slow_reader_changes_nothing_and_a_stalled_one_is_named_on_every_host(bucket, gcs):
    (folder, root), endings = bucket, ("array_record", "jsonl")
    for ending, name in itertools.product(endings, ("slow", "stuck")):
        write_shards(folder / ending / name, ending, IDS[:300], 4)
    slow = [{"match": f"^1 .*{ending}/slow/part", "delay": 2.5, "times": 2} for ending in endings]
    gcs.set_faults(*slow, {"match": "^1 .*stuck/part", "delay": 60})
    urls = [f"{root}/{ending}" for ending in endings]
    first, second = run_hosts(
        _stall, 2, environments=[gcs.environment("0"), gcs.environment("1")], urls=urls
    )
    assert first == second
    assert first[0] == [digests(load(folder / ending / "slow")) for ending in endings]
    for url, (kind, message) in zip(urls, first[1], strict=True):
        assert (
            kind == "DataError"
            and "reader on host 1 has stalled" in message
            and f"{url}/stuck/part-" in message
        )


RUNNER = """
import signal, sys
from tests.support.loading import iterator
# A shell's background jobs inherit it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
keys = {"stop_criterion": "cycle_forever", "max_target_length": 2048}
keys["data_worker_processes"] = int(sys.argv[3])
train = iterator(sys.argv[1], **keys)
next(train)
print(flush=True)
while sys.argv[2] != "None":
    next(train)
"""


@pytest.mark.parametrize(
    "workers", [0, 2]
)  # Whether `auto` has started any depends on the machine's load.
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, None])
def test_a_process_ends_cleanly_and_leaves_nothing(tmp_path, monkeypatch, sent, workers):
    import psutil

    files = write_shards(
        tmp_path / "data", "array_record", id_documents(3000, shortest=500, longest=900), 2
    )
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = [sys.executable, "-c", RUNNER, files, str(sent), str(workers)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"\n"
            if sent:
                assert len(psutil.Process(process.pid).children()) == workers
                process.send_signal(sent)
            process.communicate(
                timeout=60
            )  # It returns once the workers, which share the pipe, are gone too.
            assert process.returncode == (-sent if sent else 0)
        finally:
            process.kill()
    assert list(Path(scratch).iterdir()) == []


def _reweighted(keys):
    train = iterator(**keys)
    batches = whole(train, 2)
    train.set_weights({"a": 1, "b": 3})
    batches += whole(train, 3)
    state = train.get_state()
    train.set_weights({"a": 1 + jax.process_index(), "b": 1})
    return digests(batches), state, outcome(lambda: whole(train, 3))


def test_weights_from_the_running_job_hold_on_all_hosts_and_hosts_that_disagree_fail_together(
    tmp_path,
):
    mixture = {name: write(tmp_path / f"{name}.jsonl", IDS[i::2]) for i, name in enumerate("ab")}
    keys = {"mixture": mixture, "expansion_factor_real_data": 2}
    first, second = run_hosts(_reweighted, 2, keys=keys)
    assert first == second and first[:2] == list(_reweighted(keys)[:2])
    assert first[2][0] == "StateError" and "hosts disagree" in first[2][1]
