"""Under default keys, whatever a record holds is trained on, or the run is refused by name.

Every part of every record carries marks of its own. A mark is a word, and so one token.
"""

import collections
import json
import random

import pytest

import input_pipeline as ip
from tests.support.data import write
from tests.support.loading import take
from tests.support.threads import numpy_iterator

ROW = 256
MARKS = 2000  # The id of a mark is its number.
WORDS = ["[UNK]", "filler", "system", "user", "assistant", "tool"]
SPECIALS = ["<s>", "</s>", "<turn>"]
FULL_TEMPLATE = (  # As many do, it shows reasoning only after the last question.
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% for each in documents or [] %}{{ each.text }} {% endfor %}{{ instructions }} "
    "{% if tools %}<turn> system {{ tools | tojson }} </s>{% endif %}"
    "{% for m in messages %}<turn> {{ m.role }} {{ m.name }} "
    "{% if m.reasoning_content and loop.index > last.question %}"
    "{{ m.reasoning_content }} {% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    " {{ call.function | tojson }}{% endfor %} </s>{% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)
# It shows no tools, calls or reasoning, and only a system message that comes first.
POOR_TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
    "<turn> {{ m.role }} {{ m.content }} </s>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<turn> assistant {% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    vocabulary = {
        word: id for id, word in enumerate([*(f"m{i}" for i in range(MARKS)), *WORDS, *SPECIALS])
    }
    flags = {
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }
    content = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[name], "content": name, **flags} for name in SPECIALS],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
    )
    return str(folder)


class Marks:
    """Hands out marked parts, and notes what must become of them."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.learnt = []
        self.context = []
        self.may_be_long = self.rng.random() < 0.4
        self.has_long_part = False
        self.needs_full_template = False

    def word(self, is_learnt):
        mark = len(self.learnt) + len(self.context) + 1  # 0 is padding
        (self.learnt if is_learnt else self.context).append(mark)
        return f"m{mark}"

    def text(self, is_learnt):
        is_long = self.may_be_long and self.rng.random() < 0.1
        self.has_long_part |= is_long
        fillers = self.rng.randint(ROW, 3 * ROW) if is_long else self.rng.randint(0, 3)
        return " ".join(
            ["filler", self.word(is_learnt), *["filler"] * fillers, self.word(is_learnt)]
        )

    def ids(self, is_learnt):
        words = self.text(is_learnt).split()
        return [MARKS + 1 if word == "filler" else int(word[1:]) for word in words]


def plain_text(marks):
    return {"text": marks.text(True)}


def stored_ids(marks):
    return {"text": marks.ids(True)}


def labelled_ids(marks):
    prompt, reply = marks.ids(False), marks.ids(True)
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def prompt_and_completion(marks):
    return {
        "prompt": marks.text(False),
        "completion": marks.text(True),
        "system": marks.text(False),
    }


def alpaca(marks):
    history = [[marks.text(False), marks.text(True)]]
    return {
        "instruction": marks.text(False),
        "input": marks.text(False),
        "output": marks.text(True),
        "history": history,
    }


def _call(marks):
    marks.needs_full_template = True
    return {"name": marks.word(True), "arguments": {"key": marks.word(True)}}


def _tools(marks):
    return json.dumps(
        [
            {
                "type": "function",
                "function": {"name": marks.word(False), "description": marks.word(False)},
            }
        ]
    )


def _reasoning(marks):
    marks.needs_full_template = True
    return marks.text(True)


def _said(role, marks):
    return {"role": role, "content": marks.text(role == "assistant")}


def plain_messages(marks):
    roles = ["system", *["user", "assistant"] * marks.rng.randint(1, 3)]
    return {"messages": [_said(role, marks) for role in roles]}


def system_in_mid_chat(marks):
    marks.needs_full_template = True
    return {
        "messages": [
            _said(role, marks) for role in ("user", "assistant", "system", "user", "assistant")
        ]
    }


def reasoning_in_every_turn(marks):
    key = marks.rng.choice(["reasoning_content", "thinking", "reasoning"])
    turns = [
        [_said("user", marks), _said("assistant", marks) | {key: _reasoning(marks)}]
        for _ in range(3)
    ]
    return {"messages": [message for turn in turns for message in turn]}


def typed_parts(marks):
    call = _call(marks)
    parts = [
        {"type": "thinking", "thinking": _reasoning(marks)},
        {"type": "text", "value": marks.text(True)},
        {"type": "tool_use", "id": "1", "name": call["name"], "input": call["arguments"]},
    ]
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "1", "content": marks.text(False)}],
    }
    messages = [
        _said("user", marks),
        {"role": "assistant", "content": parts},
        result,
        _said("assistant", marks),
    ]
    return {"messages": json.dumps(messages), "tools": _tools(marks)}


def tool_calls(marks):
    calls = [{"type": "function", "function": _call(marks)} for _ in range(2)]
    calling = {"role": "assistant", "content": None, "tool_calls": calls}
    messages = [
        _said("user", marks),
        calling,
        _said("tool", marks),
        _said("tool", marks),
        _said("assistant", marks),
    ]
    return {"messages": messages, "tools": _tools(marks)}


def older_function_call(marks):
    calling = {"role": "assistant", "content": "", "function_call": _call(marks)}
    return {
        "messages": [
            _said("user", marks),
            calling,
            _said("tool_response", marks),
            _said("assistant", marks),
        ]
    }


def sharegpt(marks):
    said = [
        ("human", marks.text(False)),
        ("function_call", json.dumps(_call(marks))),
        ("observation", marks.text(False)),
        ("gpt", marks.text(True)),
    ]
    return {
        "messages": [{"from": speaker, "value": value} for speaker, value in said],
        "tools": _tools(marks),
    }


def struct_of_lists(marks):
    return {
        "messages": {
            "role": ["user", "assistant"],
            "content": [marks.text(False), marks.text(True)],
        }
    }


def dolly(marks):
    return {
        "instruction": marks.text(False),
        "context": marks.text(False),
        "response": marks.text(True),
        "system_prompt": marks.text(False),
    }


def older_functions(marks):
    return older_function_call(marks) | {"functions": _tools(marks)}


def template_variables(marks):
    marks.needs_full_template = True
    return plain_messages(marks) | {
        "documents": [{"text": marks.text(False)}],
        "chat_template_kwargs": {"instructions": marks.text(False), "enable_thinking": False},
    }


def other_roles_and_keys(marks):
    marks.needs_full_template = True
    messages = [
        {"role": "human", "content": marks.text(False), "name": marks.word(False)},
        {"role": "model", "content": marks.text(False), "masked": True},
        {"role": "User", "content": marks.text(False)},
        {"role": "bot", "content": None, "refusal": marks.text(True)},
    ]
    return {"messages": json.dumps(messages)}


def pair_with_unnamed_prompt(marks):
    return {
        "instruction": marks.text(False),
        "input": marks.text(False),
        "rejected_response": " " + marks.text(True),
        "chosen_response": " " + marks.text(True),
    }


def pair_of_texts(marks):
    return {
        "chosen": " " + marks.text(True),
        "rejected": " " + marks.text(True),
        "prompt": marks.text(False),
    }


def pair_of_messages(marks):
    replies = {"chosen": _said("assistant", marks), "rejected": _said("assistant", marks)}
    return replies | {"prompt": [_said("user", marks)], "system": marks.text(False)}


def two_texts_for_a_task(marks):
    return {"first": marks.text(True), "second": marks.text(True)}


class Both(ip.Task):
    def read(self, record, rng):
        return [{"tokens": self.tokenizer.encode(record[name])} for name in ("first", "second")]


CHAT = {"use_sft": True, "sft_train_on_completion_only": True, "train_data_columns": "messages"}
PAIR = {"use_dpo": True, "train_data_columns": ["chosen", "rejected", "prompt"], "packing": False}
NESTED = ["jsonl", "parquet", "jsonl.gz", "arrow"]
SHAPES = {
    plain_text: ({}, [*NESTED, "csv", "txt", "tfrecord", "array_record"]),
    stored_ids: ({"tokenize_train_data": False}, [*NESTED, "tfrecord"]),
    labelled_ids: (
        CHAT | {"tokenize_train_data": False, "train_data_columns": ["input_ids", "labels"]},
        NESTED,
    ),
    prompt_and_completion: (
        CHAT | {"train_data_columns": ["prompt", "completion"]},
        [*NESTED, "csv", "tfrecord"],
    ),
    alpaca: (CHAT | {"train_data_columns": ["instruction", "input", "output"]}, NESTED),
    plain_messages: (CHAT, NESTED),
    system_in_mid_chat: (CHAT, NESTED),
    reasoning_in_every_turn: (CHAT, NESTED),
    typed_parts: (CHAT, [*NESTED, "csv"]),
    tool_calls: (CHAT, NESTED),
    older_function_call: (CHAT, NESTED),
    sharegpt: (CHAT, NESTED),
    struct_of_lists: (CHAT, NESTED),
    dolly: (CHAT | {"train_data_columns": ["instruction", "response"]}, [*NESTED, "csv"]),
    older_functions: (CHAT, NESTED),
    template_variables: (CHAT, NESTED),
    other_roles_and_keys: (CHAT, NESTED),
    pair_with_unnamed_prompt: (
        PAIR | {"train_data_columns": ["rejected_response", "chosen_response"]},
        NESTED,
    ),
    pair_of_texts: (PAIR, NESTED),
    pair_of_messages: (PAIR, NESTED),
    two_texts_for_a_task: ({"task": Both}, NESTED),
}


def given_and_learnt(batches):
    given = collections.Counter()
    learnt = collections.Counter()
    for batch in batches:
        if "inputs" in batch:
            given.update(batch["inputs"][batch["inputs_segmentation"] > 0].tolist())
            learnt.update(batch["targets"][batch["targets_segmentation"] > 0].tolist())
            continue
        given.update(batch["prompt_ids"][batch["prompt_mask"] > 0].tolist())
        for side in ("chosen", "rejected"):
            ids = batch[f"{side}_ids"][batch[f"{side}_mask"] > 0].tolist()
            given.update(ids)
            learnt.update(ids)
    return given, learnt


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
def test_every_mark_arrives_and_is_learnt_once_or_the_run_is_refused_by_name(
    tmp_path, tokenizer, shape
):
    outcomes = collections.Counter()
    for seed in range(12):
        marks = Marks(f"{shape.__name__} {seed}")
        keys, endings = SHAPES[shape]
        keys = keys | {
            "tokenizer_path": tokenizer,
            "max_target_length": ROW,
            "global_batch_size": 4,
        }
        files = write(
            tmp_path / f"{seed}.{marks.rng.choice(endings)}", [shape(marks) for _ in range(12)]
        )
        is_text = shape in (plain_text, stored_ids)
        is_poor = marks.rng.random() < 0.3
        if is_text:
            keys["grain_packing_type"] = marks.rng.choice(["first_fit", "concat_then_split"])
        else:
            keys["chat_template"] = POOR_TEMPLATE if is_poor else FULL_TEMPLATE
        keys |= (
            {"mixture": {"a": {"path": files, "task": keys.pop("task")}}}
            if "task" in keys
            else {"files": files}
        )
        due = []
        if marks.has_long_part and not is_text:
            due.append("long_records")
        if marks.needs_full_template and is_poor:
            due.append("chat_ignore")

        if due:
            with (
                pytest.raises((ip.ConfigError, ip.DataError), match="|".join(due)),
                numpy_iterator(**keys) as train,
            ):
                take(train)
            outcomes["refused"] += 1
            continue
        with numpy_iterator(**keys) as train:
            batches = take(train)
        given, learnt = given_and_learnt(batches)
        if is_text:  # The first token of a row follows nothing, and so is no target.
            assert [given[mark] for mark in marks.learnt] == [1] * len(marks.learnt), seed
            learnt.update(
                id
                for batch in batches
                for id in batch["inputs"][batch["inputs_position"] == 0].tolist()
            )
        assert [mark for mark in marks.context if not given[mark] or learnt[mark]] == [], seed
        assert [learnt[mark] for mark in marks.learnt] == [1] * len(marks.learnt), seed
        outcomes["delivered"] += 1
    assert outcomes["delivered"] >= 3 and (outcomes["refused"] or shape in (plain_text, stored_ids))
