"""`task: prompts`, extra columns of any type, and the public tokenizer's chat template."""

import datetime
import json

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support import data
from tests.support.loading import config_for, iterator, take, through_json

TEMPLATE = (
    "{% if tools %}[{{ tools[0].function.name }}]{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{{ 'hm' if enable_thinking }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def asked(text):
    return f"<|im_start|>user:{text}<|im_end|><|im_start|>assistant:"


@pytest.fixture
def keys_for(tmp_path, hf_tokenizer):
    def keys_for(records, name="a.jsonl", source=(), **keys):
        path = str(data.write(tmp_path / name, records))
        defaults = {
            "mixture": {"a": {"path": path, "task": "prompts", **dict(source)}},
            "tokenizer_path": hf_tokenizer,
            "chat_template": TEMPLATE,
            "max_target_length": 64,
            "global_batch_size": 4,
            "enable_data_shuffling": False,
        }
        return defaults | keys

    return keys_for


def on_host(keys):
    return ip.create_host_iterator(config_for(**keys))[0]


def values_of(batches, name):
    return [value for b in batches for value in b[name][b["prompt_mask"].any(axis=1)].tolist()]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Hi"}, asked("Hi")),
        ({"prompt": json.dumps(turns("Hi"))}, asked("Hi")),
        ({"prompt": turns("a", "b", "c")}, f"{asked('a')}b<|im_end|>{asked('c')}"),
        ({"prompt": "Hi", "system": "S"}, f"<|im_start|>system:S<|im_end|>{asked('Hi')}"),
        ({"prompt": "Hi", "tools": TOOLS}, f"[add]{asked('Hi')}"),
        ({"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": True}}, f"{asked('Hi')}hm"),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_prompt_ends_its_row_with_the_generation_prompt(keys_for, record, expected, name):
    if name.endswith("parquet") and "tools" in record:
        record = record | {"tools": json.dumps(TOOLS)}
    train = on_host(keys_for([record], name))
    [batch] = train
    ids = train.tokenizer.encode(expected).tolist()
    padding = [0] * (64 - len(ids))
    assert batch["prompts"].tolist() == [expected, "", "", ""]
    assert batch["prompt_ids"].tolist() == [padding + ids] + [[0] * 64] * 3
    assert batch["prompt_mask"].tolist() == [padding + [1] * len(ids)] + [[0] * 64] * 3
    assert train.stats()["tokens"] == len(ids)


def test_the_devices_get_the_same_prompts_with_a_number_for_each(keys_for):
    records = [{"prompt": "x" * i, "level": i} for i in range(1, 11)]
    keys = keys_for(records, extra_columns="level", enable_data_shuffling=True)
    train = on_host(keys)
    on_devices = iterator(**keys)
    for batch, expected in zip(take(train), take(on_devices), strict=True):
        del batch["prompts"]
        np.testing.assert_equal(batch, expected)
    assert train.get_state() == on_devices.get_state()


def test_extra_columns_arrive_as_they_are_stored(keys_for):
    answers = ["007", 12, 0.1, 2**70, None, [1, [2]], [], {"a": "é"}, True]
    records = [{"prompt": str(i), "answer": answer} for i, answer in enumerate(answers)]
    keys = keys_for(records, extra_columns="answer")
    assert json.dumps(values_of(take(on_host(keys)), "answer")) == json.dumps(answers)


def test_dates_and_bytes_arrive_too_but_not_on_devices(keys_for):
    record = {"prompt": "a", "day": datetime.date(2024, 2, 29), "blob": b"\0\xff\0"}
    keys = keys_for([record], "a.parquet", extra_columns=["day", "blob"])
    batch = next(on_host(keys))
    assert (batch["day"][0], batch["blob"][0]) == (record["day"], record["blob"])
    with pytest.raises(ip.ConfigError, match="'day'.*create_host_iterator"):
        iterator(**keys)


def test_pairs_and_unpacked_text_take_extra_columns_of_any_type(tmp_path):
    records = [{"text": [5, 6], "chosen": [1, 2], "rejected": [1, 3], "url": "u", "w": 0.5}]
    files = data.write(tmp_path / "a.jsonl", records)
    keys = {"grain_train_files": files, "extra_columns": ["url", "w"], "global_batch_size": 1}
    pairs = next(on_host(keys | {"use_dpo": True, "train_data_columns": ["chosen", "rejected"]}))
    assert (pairs["url"].tolist(), pairs["w"].tolist()) == (["u"], [0.5])
    text = next(on_host(keys | {"packing": False}))
    assert (text["url"].tolist(), text["w"][0, :3].tolist()) == (["u"], [0.5, 0.5, 0])


def test_a_curriculum_over_sources_with_their_own_columns_resumes_exactly(
    tmp_path, keys_for, small_windows
):
    easy = [{"prompt": f"e{i}", "answer": str(i), "ok": i % 5 > 0} for i in range(100)]
    hard = [{"question": turns(f"h{i}"), "tests": [i] * (i % 3)} for i in range(100)]
    members = {
        "easy": {"path": data.write(tmp_path / "e.jsonl", easy), "filters": [["ok", "==", True]]},
        "hard": {"path": data.write(tmp_path / "h.parquet", hard), "columns": "question"},
    }
    keys = keys_for(easy, extra_columns=["answer", "tests"], enable_data_shuffling=True)
    keys |= {"mixture": {"rl": {"task": "prompts", "mixture": members}}, "holdout": 0.2}
    keys |= {"eval_interval": 1, "stop_criterion": "all_datasets_exhausted"}
    train, evaluation = ip.create_host_iterator(config_for(**keys))
    batches = take(train, 3)
    train.set_weights({"rl/easy": 1, "rl/hard": 3})
    resumed = on_host(keys)
    resumed.set_state(through_json(train.get_state()))
    later = take(train)
    np.testing.assert_equal(take(resumed), later)
    assert sum(answer is None for answer in values_of(later[:4], "answer")) == 12

    batches += later + take(evaluation)
    rows = zip(*(values_of(batches, name) for name in ("prompts", "answer", "tests")), strict=True)
    expected = [(asked(f"e{i}"), str(i), None) for i in range(100) if i % 5]
    expected += [(asked(f"h{i}"), None, [i] * (i % 3)) for i in range(100)]
    assert sorted(rows) == sorted(expected)


def test_a_long_prompt_is_refused_dropped_or_cut_at_its_start(keys_for):
    records = [{"prompt": "short"}, {"prompt": "0123456789" * 10}]
    with pytest.raises(ip.ConfigError, match="line 2.*drop or truncate"):
        take(on_host(keys_for(records)))
    for keys in ({"long_records": "drop"}, {"source": {"max_tokens": 64}}):
        assert values_of(take(on_host(keys_for(records, **keys))), "prompts") == [asked("short")]
    train = on_host(keys_for(records, long_records="truncate"))
    batch = next(train)
    kept = train.tokenizer.encode(asked(records[1]["prompt"]))[-64:]
    assert batch["prompt_ids"][1].tolist() == kept.tolist()
    assert batch["prompts"][1] == train.tokenizer.decode(kept)
    assert train.stats()["documents_truncated"] == 1


def test_a_chat_that_holds_its_answer_is_refused_until_a_key_takes_that_off(keys_for):
    keys = keys_for([{"prompt": turns("2+2?", "4")}])
    with pytest.raises(ip.ConfigError, match=r"chat_ignore=\[last_reply\]"):
        next(on_host(keys))
    assert next(on_host(keys | {"chat_ignore": "last_reply"}))["prompts"][0] == asked("2+2?")


def test_an_input_is_in_the_prompt_beside_it_or_refused(keys_for):
    records = [{"prompt": "Sort", "input": "3 1"}]
    with pytest.raises(ip.ConfigError, match="'input' that its prompt does not hold"):
        next(on_host(keys_for(records)))
    joined = next(on_host(keys_for(records, source={"columns": ["prompt", "input"]})))
    assert joined["prompts"][0] == asked("Sort\n\n3 1")
    beside = next(on_host(keys_for(records, extra_columns="input")))
    assert (beside["prompts"][0], beside["input"][0]) == (asked("Sort"), "3 1")


def as_question(record):
    return turns(f"{record['x']}?")


def test_a_formatting_function_makes_the_prompt(keys_for):
    keys = keys_for([{"x": 5}], formatting_func_path=f"{__name__}.as_question")
    assert next(on_host(keys))["prompts"][0] == asked("5?")


def with_the_last_word_as_answer(record):
    return {"prompt": record["x"], "answer": record["answer"].split()[-1]}


def test_a_formatting_function_may_repeat_an_extra_column_but_not_change_it(keys_for):
    keys = {"formatting_func_path": f"{__name__}.with_the_last_word_as_answer"}
    keys["extra_columns"] = ["answer"]
    assert next(on_host(keys_for([{"x": "q", "answer": "72"}], **keys)))["answer"][0] == "72"
    with pytest.raises(ip.ConfigError, match="another 'answer' from formatting_func_path"):
        next(on_host(keys_for([{"x": "q", "answer": "so it is 72"}], **keys)))


def test_without_a_template_a_text_follows_the_bos(keys_for, sentencepiece_model):
    keys = {"tokenizer_path": sentencepiece_model, "chat_template": ""}
    train = on_host(keys_for([{"prompt": "a b"}], **keys))
    batch = next(train)
    ids = batch["prompt_ids"][0][batch["prompt_mask"][0] > 0].tolist()
    assert ids == [train.tokenizer.bos_id, *train.tokenizer.encode("a b")]
    assert batch["prompts"][0] == "a b" and train.tokenizer.chat_template is None
    with pytest.raises(ip.ConfigError, match="Conversations need"):
        next(on_host(keys_for([{"prompt": "a b", "system": "S"}], **keys)))


def test_stored_ids_are_a_prompt_as_they_are(keys_for):
    train = on_host(keys_for([{"prompt": [32, 33]}], source={"tokenize": False}))
    batch = next(train)
    assert batch["prompt_ids"][0, -3:].tolist() == [0, 32, 33] and batch["prompts"][0] == "AB"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": {"columns": ["prompt", "answer"]}}, "An answer belongs in extra_columns"),
        ({"extra_columns": "anser"}, "no column 'anser'"),
        ({"extra_columns": {"prompt_ids": "any"}}, "has already"),
        ({"long_records": "split"}, "cannot split a prompt"),
        ({"chat_template": TEMPLATE.replace("if tools", "if false")}, r"chat_ignore=\[tools\]"),
        ({"training_objective": "block_diffusion", "block_diffusion_mask_id": 1}, "cannot go with"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys_for, keys, message):
    with pytest.raises(ip.ConfigError, match=message):
        next(on_host(keys_for([{"prompt": "a", "answer": "b", "tools": TOOLS}], **keys)))


@pytest.mark.processes
def test_workers_give_the_same_prompts_and_answers(keys_for, small_windows):
    records = [{"prompt": str(i), "answer": {"n": [i]}} for i in range(300)]
    keys = keys_for(records, extra_columns="answer", data_worker_processes=1)
    assert values_of(take(on_host(keys)), "answer") == [record["answer"] for record in records]


def test_the_commands_read_prompts_with_their_answers(tmp_path, keys_for, capsys):
    keys = keys_for([{"prompt": "Hi", "answer": ["a"]}], extra_columns="answer")
    config = tmp_path / "my.yml"
    config.write_text(json.dumps(keys))
    assert main(["inspect", str(config), "--step=0", "--json"]) == 0
    [document] = json.loads(capsys.readouterr().out)["rows"][0]["documents"]
    assert [(span["text"], span["loss"]) for span in document["spans"]] == [(asked("Hi"), False)]
    assert document["values"]["answer"] == ["a"]
    assert main(["plan", str(config), "--hosts=1"]) == 0
    assert main(["prepare", str(config), f"--output={tmp_path / 'out'}"]) != 0
    assert "has the task prompts" in " ".join(capsys.readouterr().err.split())


def test_the_public_tokenizer_has_the_template_and_the_padding_id(keys_for):
    keys = keys_for([{"prompt": "a"}], chat_template_kwargs={"enable_thinking": True})
    tokenizer = on_host(keys).tokenizer
    apply = tokenizer.apply_chat_template
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer.pad_id == tokenizer.id_of("<|endoftext|>")
    assert apply(turns("a", "b")) == f"{asked('a')}b<|im_end|>"
    assert apply(turns("a"), tools=TOOLS, add_generation_prompt=True) == f"[add]{asked('a')}hm"
    ids = apply(turns("a"), add_generation_prompt=True, tokenize=True, enable_thinking=False)
    assert ids.tolist() == tokenizer.encode(asked("a")).tolist()
    with pytest.raises(ip.DataError, match="reasoning"):
        apply([*turns("a"), {"role": "assistant", "content": "b", "reasoning_content": "c"}])
