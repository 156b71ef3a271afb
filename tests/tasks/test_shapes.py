"""The usual shapes of fine-tuning data give the batches of the same chats as `messages`."""

import json

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support import data
from tests.support.data import write
from tests.support.loading import digests, documents_of, iterator, load, take
from tests.tasks.test_fine_tuning import chat

TEXTS = data.text_documents(40, longest=4)
IN_ORDER = {"enable_data_shuffling": False, "packing": False}
THINKING = data.CHAT_TEMPLATE.replace(
    "{{ bos_token }}", "{{ bos_token }}{% if mood is defined %}[{{ mood }}]{% endif %}"
)


@pytest.fixture
def keys(hf_tokenizer):
    return {
        "use_sft": True,
        "sft_train_on_completion_only": True,
        "tokenizer_path": hf_tokenizer,
        "max_target_length": 256,
    } | IN_ORDER


def as_messages(folder, chats, **keys):
    return digests(
        load(
            write(folder / "m.jsonl", [{"messages": each} for each in chats]),
            train_data_columns="messages",
            **keys,
        )
    )


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "array_record"])
def test_sharegpt(tmp_path, keys, ending):
    chats = [
        chat(text, text[::-1], "and?", "no", system="Be brief." * (i % 2))
        for i, text in enumerate(TEXTS)
    ]
    speakers = [{"user": "human", "assistant": "gpt"}, {}]
    stored = [
        [{"from": speakers[i % 2].get(m["role"], m["role"]), "value": m["content"]} for m in c]
        for i, c in enumerate(chats)
    ]
    files = write(
        tmp_path / f"a.{ending}",
        [{"conversations": json.dumps(c) if "record" in ending else c} for c in stored],
    )
    assert digests(load(files, train_data_columns="conversations", **keys)) == as_messages(
        tmp_path, chats, **keys
    )


def test_an_unknown_speaker_is_a_bad_record_that_names_it(tmp_path, keys):
    good = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    files = write(
        tmp_path / "a.jsonl",
        [{"conversations": each} for each in (good, [{"from": "bing", "value": "a"}])],
    )
    with pytest.raises(ip.DataError, match="line 2, has the unknown speaker 'bing'"):
        load(files, train_data_columns="conversations", **keys)


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_alpaca(tmp_path, keys, ending):
    inputs = ["some words", "", None] * 10
    files = write(
        tmp_path / f"a.{ending}",
        [
            {"instruction": t, "input": i, "output": t[::-1]}
            for t, i in zip(TEXTS, inputs, strict=False)
        ],
    )
    chats = [chat(f"{t}\n\n{i}" if i else t, t[::-1]) for t, i in zip(TEXTS, inputs, strict=False)]
    found = load(files, train_data_columns=["instruction", "input", "output"], **keys)
    assert digests(found) == as_messages(tmp_path, chats, **keys)


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_records_arguments_for_the_template_go_over_the_keys(tmp_path, keys, ending, caplog):
    own = [{"mood": "wry"}, None, {"other": 1}]
    files = write(
        tmp_path / f"a.{ending}",
        [{"messages": chat("a", "b"), "chat_template_kwargs": each} for each in own],
    )
    keys |= {"chat_template": THINKING, "chat_template_kwargs": {"mood": "calm"}}
    train = iterator(files, train_data_columns=["messages", "chat_template_kwargs"], **keys)
    [batch] = take(train)
    assert [
        train.tokenizer.decode(ids).partition("]")[0][-3:] for ids in documents_of([batch])
    ] == [
        "wry",
        "alm",
        "alm",
    ]
    assert len({int(row.sum()) for row in batch["targets_segmentation"][:3]}) == 1
    assert "does not use 'other'" in caplog.text
    other = iterator(
        files,
        train_data_columns=["messages", "chat_template_kwargs"],
        **keys | {"chat_template_kwargs": {}},
    )
    with pytest.raises(ip.StateError, match="another tokenizer"):
        other.set_state(train.get_state())
    with pytest.raises(ip.ConfigError, match="chat_template_kwargs has 'messages'"):
        iterator(files, **keys | {"chat_template_kwargs": {"messages": []}})


def pairs(shape):
    for text in TEXTS:
        prompt = chat(text, "so", "well?", system="Be brief.")
        chosen, rejected = (
            [{"role": "assistant", "content": f"The {word}"}] for word in ("yes", "no")
        )
        whole = {"chosen": prompt + chosen, "rejected": prompt + rejected}
        yield {
            "explicit": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
            "shared": whole,
            "repeated": {"prompt": "well?"} | whole,
            "repeated as messages": {"prompt": prompt} | whole,
        }[shape]


@pytest.mark.parametrize("shape", ["explicit", "shared", "repeated", "repeated as messages"])
@pytest.mark.parametrize("workers", [0, 1])
def test_dpo_on_messages_splits_the_templated_conversation_at_the_generation_prompt(
    tmp_path, hf_tokenizer, shape, workers, caplog
):
    records = list(pairs(shape))
    keys = {
        "use_dpo": True,
        "tokenizer_path": hf_tokenizer,
        "max_target_length": 400,
        "data_worker_processes": workers,
    }
    train = iterator(
        write(tmp_path / "a.parquet", records),
        train_data_columns=list(records[0]),
        **keys | IN_ORDER,
    )
    batches = take(train)
    for name, expected in (
        ("prompt", None),
        ("chosen", "The yes<|im_end|>\n"),
        ("rejected", "The no<|im_end|>\n"),
    ):
        rows = [
            ids[mask > 0].tolist()
            for b in batches
            for ids, mask in zip(b[f"{name}_ids"], b[f"{name}_mask"], strict=True)
        ]
        for text, ids in zip(TEXTS, rows, strict=True):
            turns = "".join(
                f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n"
                for m in chat(text, "so", "well?", system="Be brief.")
            )
            assert (
                ids
                == train.tokenizer.encode(expected or f"<s>{turns}<|im_start|>assistant\n").tolist()
            )
    assert "stays on threads" not in caplog.text


@pytest.mark.parametrize("ending", ["csv", "tfrecord"])
@pytest.mark.parametrize("shape", ["explicit", "shared", "repeated"])
def test_dpo_reads_messages_that_are_stored_as_json(tmp_path, hf_tokenizer, shape, ending):
    records = list(pairs(shape))
    keys = {
        "use_dpo": True,
        "tokenizer_path": hf_tokenizer,
        "train_data_columns": list(records[0]),
    } | IN_ORDER
    keys["max_target_length"] = 400
    stored = [
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in each.items()} for each in records
    ]
    expected = digests(load(write(tmp_path / "a.jsonl", records), **keys))
    assert digests(load(write(tmp_path / f"a.{ending}", stored), **keys)) == expected


def test_sft_parses_json_messages_in_both_columns_but_a_reply_may_quote_a_chat(tmp_path, keys):
    prompt, reply = (json.dumps([message]) for message in chat("a", "b"))
    files = write(
        tmp_path / "a.csv",
        [{"prompt": each, "completion": reply} for each in (prompt, "Write a chat.")],
    )
    found = digests(load(files, train_data_columns=["prompt", "completion"], **keys))
    assert found == as_messages(tmp_path, [chat("a", "b"), chat("Write a chat.", reply)], **keys)


def test_alpaca_names_an_input_column_that_a_table_lacks(tmp_path, keys):
    files = write(tmp_path / "a.parquet", [{"instruction": "a", "context": "b", "output": "c"}])
    with pytest.raises(ip.ConfigError, match="'input'"):
        load(files, train_data_columns=["instruction", "input", "output"], **keys)


def test_dpo_finds_a_repeated_prompt_that_opens_with_the_assistant(tmp_path, hf_tokenizer, capsys):
    prompt = [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "well?"}]
    replies = {
        name: [*prompt, {"role": "assistant", "content": name}] for name in ("chosen", "rejected")
    }
    files = write(tmp_path / "a.jsonl", [{"prompt": prompt} | replies])
    keys = [
        "dataset_type=grain",
        f"grain_train_files={files}",
        f"tokenizer_path={hf_tokenizer}",
        "use_dpo=true",
    ]
    keys += [
        "train_data_columns=[prompt,chosen,rejected]",
        "global_batch_size=1",
        "max_target_length=200",
        "packing=false",
    ]
    assert main(["inspect", *keys, "--step=0", "--json"]) == 0
    spans = json.loads(capsys.readouterr().out)["rows"][0]["documents"][0]["spans"]
    assert [(each["part"], each["text"]) for each in spans[1:]] == [
        (name, f"{name}<|im_end|>\n") for name in replies
    ]


def test_dpo_refuses_conversations_that_do_not_hold_their_prompt(tmp_path, hf_tokenizer):
    record = next(pairs("repeated")) | {"prompt": "something else"}
    with pytest.raises(ip.ConfigError, match="conversations that share its prompt"):
        load(
            write(tmp_path / "a.jsonl", [record]),
            train_data_columns=list(record),
            use_dpo=True,
            tokenizer_path=hf_tokenizer,
            **IN_ORDER,
        )


def labelled(batches):
    """The rows of unpacked batches, as `transformers` would store them, padded on the left."""
    for batch in batches:
        for ids, real, learnt in zip(
            *(batch[n] for n in ("inputs", "inputs_segmentation", "targets_segmentation")),
            strict=True,
        ):
            if count := int(real.sum()):
                labels = np.where(np.append(0, learnt[:-1]), ids, -100)[:count].tolist()
                yield {
                    "input_ids": [7, *ids[:count].tolist()],
                    "labels": [-100, *labels],
                    "attention_mask": [0] + [1] * count,
                }


@pytest.mark.parametrize(
    "rows",
    [{"packing": False}, {"packing": True}, {"long_records": "split", "max_target_length": 24}],
)
def test_labels_and_prepared_chats_keep_their_masks_through_packing_and_cutting(
    tmp_path, keys, rows
):
    chats = [chat(text, text[::-1], "and?", "no") for text in TEXTS]
    source = write(tmp_path / "source.jsonl", [{"messages": each} for each in chats])
    files = write(
        tmp_path / "a.parquet",
        list(labelled(load(source, train_data_columns="messages", **keys))),
        99,
    )
    expected = as_messages(tmp_path, chats, **keys | rows)
    assert (
        digests(
            load(
                files,
                train_data_columns=["input_ids", "labels"],
                **keys | rows | {"tokenize_train_data": False},
            )
        )
        == expected
    )
    words = [f"{key}={value}" for key, value in keys.items()] + [
        "dataset_type=grain",
        "train_data_columns=[messages]",
    ]
    assert main(["prepare", *words, f"grain_train_files={source}", f"--output={tmp_path}/out"]) == 0
    assert digests(load(tmp_path / "out", **keys | rows)) == expected
    assert digests(load(tmp_path / "out", **keys | rows | {"use_sft": False})) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [([-100, 2], "2 labels for 3 ids"), ([2, 3, -100], "neither its ids nor -100")],
)
def test_labels_that_do_not_fit_their_ids_are_a_bad_record(tmp_path, labels, message):
    files = write(
        tmp_path / "a.jsonl",
        [{"input_ids": [1, 2, 3], "labels": each} for each in ([1, 2, 3], labels)],
    )
    with pytest.raises(ip.DataError, match=f"line 2, has .*{message}"):
        load(files, use_sft=True, train_data_columns=["input_ids", "labels"])
