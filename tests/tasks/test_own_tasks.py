"""Extra columns, a user's task, and the objectives that are built like one."""

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support.data import id_documents, write, write_shards
from tests.support.hosts import run_hosts, whole
from tests.support.loading import (
    check_resume_at_every_step,
    digests,
    documents_of,
    iterator,
    load,
    take,
)
from tests.support.threads import numpy_iterator
from tests.tasks.test_fine_tuning import chat

pytestmark = pytest.mark.usefixtures("small_windows")
IDS = id_documents(200, longest=70)
ODD_FLOATS = np.array([-0.0, 1e-42, np.inf, np.nan, -3.25, 0.1], np.float32)


def numbered(count=120):
    """Every token is different, so that it tells what belongs to it."""
    for i in range(count):
        ids = [100 * i + 1 + j for j in range(2 + i * 7 % 60)]
        yield {
            "text": ids,
            "gain": ODD_FLOATS[np.array(ids) % 6].tolist(),
            "rank": [-id for id in ids],
            "group": i - 5,
        }


def check_extra_columns(batches):
    for batch in batches:
        ids, real = batch["inputs"], batch["inputs_segmentation"] > 0
        assert [batch[name].dtype for name in ("gain", "rank", "group")] == [
            np.float32,
            np.int32,
            np.int32,
        ]
        assert batch["gain"].tobytes() == np.where(real, ODD_FLOATS[ids % 6], 0).tobytes()
        assert (batch["rank"] == -ids).all() and (
            batch["group"] == np.where(real, ids // 100 - 5, 0)
        ).all()
    return sum(map(len, documents_of(batches)))


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "arrow", "tfrecord"])
@pytest.mark.parametrize(
    "rows", [{}, {"long_records": "truncate"}, {"grain_packing_type": "concat_then_split"}]
)
def test_extra_columns_follow_their_tokens_bit_for_bit(tmp_path, ending, rows):
    records = [
        each | {"group": [each["group"]]} if ending == "tfrecord" else each for each in numbered()
    ]
    batches = load(
        write_shards(tmp_path, ending, records, 2), extra_columns=["gain", "rank", "group"], **rows
    )
    assert check_extra_columns(batches) == sum(
        min(len(each["text"]), 32 if "long_records" in rows else 99) for each in records
    )


def _extra_columns(files):
    keys = {
        "extra_columns": ["gain", "rank", "group"],
        "use_truncation": False,
        "expansion_factor_real_data": 2,
    }
    before = whole(first := iterator(files, **keys), 3)
    (train := iterator(files, max_target_length=48, **keys)).set_state(first.get_state())
    return check_extra_columns(before + whole(train))


@pytest.mark.processes
@pytest.mark.slow
def test_extra_columns_survive_the_exchange_and_a_new_row_length(tmp_path):
    files = write(tmp_path / "a.parquet", records := list(numbered()))
    assert (
        run_hosts(_extra_columns, 2, 2, files=files)
        == [sum(len(each["text"]) for each in records)] * 2
    )


def test_a_number_in_a_table_of_text_covers_its_documents_special_tokens(
    tmp_path, sentencepiece_model
):
    files = write(
        tmp_path / "a.csv", [{"text": "the river", "weight": 0.5}, {"text": "a stone", "weight": 2}]
    )
    [batch] = load(
        files,
        extra_columns="weight",
        tokenizer_path=sentencepiece_model,
        packing=False,
        enable_data_shuffling=False,
    )
    assert (batch["weight"][:2] == batch["inputs_segmentation"][:2] * [[0.5], [2]]).all()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2], "2 values for 'w', but needs 3"),
        ([1], "1 values"),
        (None, "null"),
        ("x", "other than numbers"),
        (0.5, "Declare it as float32"),
        (2**40, "which is int32"),
    ],
)
def test_an_extra_value_that_does_not_fit_is_a_bad_record(tmp_path, value, message):
    files = write(tmp_path / "a.jsonl", [{"text": [1, 2, 3], "w": each} for each in (1, value)])
    with pytest.raises(ip.DataError, match=f"line 2, has .*{message}"):
        load(files, extra_columns={"w": "int32"})
    assert len(documents_of(load(files, extra_columns={"w": "int32"}, max_bad_records=1))) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"extra_columns": "gian"}, "no column 'gian'.*Did you mean 'gain'"),
        ({"extra_columns": "inputs"}, "has already"),
        ({"extra_columns": "source"}, "the pipeline uses"),
        ({"extra_columns": {"gain": "int8"}}, "int32 or float32"),
        ({"extra_columns": "gain", "use_dpo": True, "packing": False}, "use_dpo"),
    ],
)
def test_extra_columns_that_cannot_work_are_refused(tmp_path, keys, message):
    with pytest.raises(ip.ConfigError, match=message):
        load(write(tmp_path / "a.jsonl", list(numbered(5))), **keys)


def test_inspect_shows_extra_columns(tmp_path, capsys):
    files = write(tmp_path / "a.jsonl", [{"text": [4, 5], "w": [0.5, 2]}])
    words = [
        "inspect",
        "dataset_type=grain",
        f"grain_train_files={files}",
        "tokenize_train_data=false",
        "extra_columns=[w]",
    ]
    assert (
        main([*words, "--devices=1", "--step=0"]) == 0 and "w: [0.5 2. ]" in capsys.readouterr().out
    )


class Noisy(ip.Task):
    fields = (ip.Field("pair", (2,), np.float32, padding=-1),)

    def __init__(self, most=1000):
        self.most = most

    def read(self, record, rng):
        if record["text"][0] % 10 == 0:
            return None
        ids = [*record["text"][:20], rng.integers(self.most)]
        return {
            "tokens": ids,
            "learnt": np.arange(len(ids)) == len(ids) - 1,
            "pair": np.stack([ids, ids], 1) / 2,
        }

    def columns(self, batch):
        return batch | {"twice": 2 * batch["inputs"]}


def with_task(task, files, **keys):
    return {"mixture": {"a": {"path": files, "task": task, "tokenize": False}}} | keys


def test_a_task_draws_anew_in_each_epoch_and_resumes_exactly(tmp_path):
    keys = with_task(Noisy(10**6), write(tmp_path / "a.jsonl", IDS[:60]), num_epoch=2)
    batches = check_resume_at_every_step(lambda: numpy_iterator(**keys))
    documents = documents_of(batches)
    assert len(set(documents)) == 108 and len({each[:-1] for each in documents}) == 54
    assert sorted(
        id for b in batches for id in b["targets"][b["targets_segmentation"] > 0]
    ) == sorted(each[-1] for each in documents)
    for batch in batches:
        assert (
            batch["pair"]
            == np.where(batch["inputs_segmentation"], batch["inputs"] / 2, -1)[..., None]
        ).all()
        assert (batch["twice"] == 2 * batch["inputs"]).all()
    assert set(documents_of(load(**keys, data_shuffle_seed=1))).isdisjoint(documents)


@pytest.mark.processes
def test_a_task_runs_in_workers_whether_it_is_named_or_given(tmp_path, caplog):
    files = write(tmp_path / "a.jsonl", IDS)
    expected = digests(load(**with_task(Noisy, files, num_epoch=8, data_worker_processes=0)))
    with iterator(
        **with_task(f"{__name__}.Noisy", files, num_epoch=8, data_worker_processes=1)
    ) as train:
        assert digests(take(train)) == expected and train.metrics.totals()["worker_jobs"] > 0
    assert "stays on threads" not in caplog.text


def task_of(read, *fields, **members):
    members |= {"fields": fields, "read": lambda self, record, rng: read(record["text"])}
    return type("Mine", (ip.Task,), members)


def refuse_third(ids):
    if ids[0] == 1002:
        raise ip.DataError("It is too dull.")
    return {"tokens": ids}


@pytest.mark.parametrize(
    ("task", "error", "message"),
    [
        (
            task_of(refuse_third),
            ip.DataError,
            "line 3, is refused by the task: It is too dull. Mend",
        ),
        (
            task_of(lambda ids: 1 / 0),
            ip.DataError,
            "the task or a transform raised ZeroDivisionError",
        ),
        (task_of(lambda ids: ids), ip.ConfigError, "gave a value of type int with no 'tokens'"),
        (
            task_of(lambda ids: {"tokens": ids, "wieght": 1}, ip.Field("weight")),
            ip.ConfigError,
            "Did you mean 'weight'",
        ),
        (task_of(lambda ids: {"tokens": [-1]}), ip.ConfigError, "id below 0"),
        (task_of(lambda ids: {"tokens": [0.5]}), ip.ConfigError, "0.5 for 'tokens'"),
        (task_of(dict, ip.Field("a", dtype=np.float64)), ip.ConfigError, "must be int32, float32"),
        (task_of(dict, ip.Field("a", (2**30,), per="row")), ip.ConfigError, "limit of 2 GiB"),
        (task_of(dict, ip.Field("a"), ip.Field("a")), ip.ConfigError, "two columns named 'a'"),
        (
            task_of(lambda ids: {"tokens": ids, "a": 1}, ip.Field("a", late=True)),
            ip.ConfigError,
            "no method `load`",
        ),
        (ip.Task, ip.ConfigError, "cannot make the task"),
        (task_of(dict, "a"), ip.ConfigError, "must be a list of ip.Field"),
        (task_of(dict, ip.Field("a", dtype="whole")), ip.ConfigError, "must be int32, float32"),
        (task_of(lambda ids: {"tokens": [[1], [2]]}), ip.DataError, r"has the shape \(2, 1\)"),
        (
            task_of(dict, columns=lambda self, batch: None),
            ip.ConfigError,
            "must return a dict of arrays",
        ),
        (
            task_of(dict, columns=lambda self, batch: {"a": 1}),
            ip.ConfigError,
            "an entry for every row",
        ),
        (
            task_of(dict, setup=lambda self: {}["a"]),
            ip.ConfigError,
            "`setup` of the task Mine raised KeyError",
        ),
        (
            task_of(dict, setup=lambda self: setattr(self, "rows", [])),
            ip.ConfigError,
            "sets self.rows",
        ),
        (
            task_of(dict, __init__=lambda self: setattr(self, "inputs", 1)),
            ip.ConfigError,
            "sets self.inputs",
        ),
    ],
)
def test_a_faulty_task_is_told_what_is_wrong(tmp_path, task, error, message):
    with pytest.raises(error, match=message):
        load(**with_task(task, write(tmp_path / "a.jsonl", IDS[:5]), long_records="split"))


@pytest.mark.parametrize("held_out", [False, True])
def test_evaluation_that_goes_without_the_task_is_warned_of(tmp_path, caplog, held_out):
    keys = (
        {"holdout": 0.2} if held_out else {"grain_eval_files": write(tmp_path / "b.jsonl", IDS[:5])}
    )
    iterator(**with_task(Noisy(10**6), write(tmp_path / "a.jsonl", IDS), eval_interval=1, **keys))
    assert ("give eval_sets a `task`" in caplog.text) != held_out


def test_a_field_for_the_row_keeps_documents_apart_and_goes_with_each_piece(tmp_path):
    task = task_of(
        lambda ids: {"tokens": [ids[0]] * len(ids), "label": [ids[0] % 256] * 3},
        ip.Field("label", 3, np.uint8, per="row"),
    )
    batches = load(**with_task(task, write(tmp_path / "a.jsonl", IDS), use_truncation=False))
    assert sum(map(len, documents_of(batches))) == sum(map(len, IDS))
    for batch in batches:
        assert (
            batch["inputs_segmentation"].max() == 1
            and (batch["label"] == batch["inputs"][:, :1] % 256).all()
        )


DIFFUSION = {
    "training_objective": "block_diffusion",
    "block_diffusion_mask_id": 7777,
    "causal_block_size": 8,
    "packing": False,
}


@pytest.mark.parametrize("policy", ["all_masked", "seed_and_mask"])
def test_block_diffusion_masks_some_of_every_block_and_resumes_exactly(tmp_path, policy):
    keys = DIFFUSION | {
        "files": write(tmp_path / "a.jsonl", IDS[:80]),
        "block_diffusion_canvas_policy": policy,
    }
    keys["long_records"] = "truncate"
    batches = check_resume_at_every_step(lambda: numpy_iterator(**keys))
    batch = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
    real, masked, is_seed = (
        batch["inputs_segmentation"] > 0,
        batch["corruption_mask"] > 0,
        (np.arange(32) % 8 == 0) & (policy != "all_masked"),
    )
    assert sorted(tuple(ids[kept]) for ids, kept in zip(batch["targets"], real, strict=True)) == [
        each[:32] for each in IDS[:80]
    ]
    assert (batch["inputs"] == np.where(masked, 7777, batch["targets"])).all() and (
        batch["targets_segmentation"] == real
    ).all()
    assert (masked.reshape(-1, 8).any(1) == (real & ~is_seed).reshape(-1, 8).any(1)).all() and not (
        masked & (is_seed | ~real)
    ).any()
    assert (batch["targets_loss_mask"] == masked | (real & is_seed & (np.arange(32) > 0))).all()


def test_block_diffusion_on_chats_masks_only_replies(tmp_path, hf_tokenizer):
    keys = DIFFUSION | {
        "use_sft": True,
        "sft_train_on_completion_only": True,
        "tokenizer_path": hf_tokenizer,
    }
    keys |= {"train_data_columns": "messages", "max_target_length": 128}
    train = iterator(
        write(
            tmp_path / "a.jsonl", [{"messages": chat("the river?", "It runs down to the sea.")}] * 8
        ),
        **keys,
    )
    [batch] = take(train)
    reply = train.tokenizer.encode("It runs down to the sea.<|im_end|>")
    assert (batch["targets"][batch["completion_mask"] > 0].reshape(8, -1) == reply).all()
    assert (
        0
        < batch["corruption_mask"].sum()
        == (batch["corruption_mask"] * batch["completion_mask"]).sum()
    )
    with pytest.raises(ip.DataError, match="prompt after a reply within one block"):
        load(
            write(tmp_path / "b.jsonl", [{"messages": chat("a", "b", "c", "d")}]),
            **keys | {"causal_block_size": 128},
        )


def teacher_rows(count, length=32, width=4):
    rng = np.random.default_rng(0)
    for i in range(count):
        segments = np.repeat([1, 2, 0], [10, length - 13, 3])
        ids = rng.integers(1, 400, length) * (segments > 0)
        yield {
            "inputs": ids.tolist(),
            "targets": np.append(ids[1:], 0).tolist(),
            "inputs_position": (np.r_[:10, : length - 10] * (segments > 0)).tolist(),
            "inputs_segmentation": segments.tolist(),
            "targets_segmentation": np.append(segments[1:], 0).tolist(),
            "top_k_logits": (
                rng.normal(size=(length, width)).astype("f4") * (segments > 0)[:, None] + 0.0
            )
            .ravel()
            .tolist(),
            "top_k_indices": ((i + np.arange(width)) * (segments > 0)[:, None]).ravel().tolist(),
        }


def test_distillation_gives_the_teachers_rows_back(tmp_path):
    records = list(teacher_rows(8))
    keys = {
        "is_offline_distillation": True,
        "train_data_columns": "inputs",
        "enable_data_shuffling": False,
    }
    [batch] = load(write(tmp_path / "a.array_record", records), **keys)
    assert (batch["top_k_logits"].shape, batch["top_k_logits"].dtype) == ((8, 32, 4), np.float32)
    for name in records[0]:
        assert batch[name].reshape(8, -1).tolist() == [each[name] for each in records], name
    with pytest.raises(ip.ConfigError, match="first record .* no column 'top_k_logits'"):
        load(write(tmp_path / "b.jsonl", [{"inputs": [1]}]), **keys)
