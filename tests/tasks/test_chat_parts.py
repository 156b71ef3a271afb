"""Whatever a chat or a pair holds is trained on, left out because a key says so, or refused."""

import json
import random
import re
from pathlib import Path

import pytest

import input_pipeline as ip
from input_pipeline._src.tasks.chat.conversations import Conversation
from input_pipeline._src.tasks.chat.coverage import CoverageCheck
from input_pipeline._src.tasks.chat.renderer import ChatFormat
from input_pipeline._src.tasks.chat.templates import ChatTemplate
from tests.support import data
from tests.support.data import write
from tests.support.loading import (
    check_resume_at_every_step,
    digests,
    documents_of,
    iterator,
    load,
    take,
)
from tests.tasks.test_chats import TEMPLATE, keys, learnt, tool  # noqa: F401
from tests.tasks.test_fine_tuning import chat

# ruff: noqa: F811

THINKS = TEMPLATE.replace(
    "{{ m.content }}", "{{ '(' ~ m.thinking ~ ')' if m.thinking }}{{ m.content }}"
)
THINKS_LAST = THINKS.replace("if m.thinking", "if m.thinking and loop.last")
THINKS_INLINE = TEMPLATE.replace(
    "m.content", "m.content if loop.last else m.content.split('</think>')[-1]"
)
FUNCTION = {"name": "f", "arguments": {"n": "x"}}
CALL = {"type": "function", "function": FUNCTION}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


ASKS = says("user", "a")
RESULT = says("tool", "r")
ANSWERS = says("assistant", "b")
CALLS = says("assistant", "c", thinking="t", tool_calls=[CALL])
WITH_A_CALL = [ASKS, CALLS, RESULT, ANSWERS]


@pytest.fixture
def rows(tmp_path, keys):
    def rows(*records, ending="jsonl", **more):
        usual = {"chat_template": THINKS, "train_data_columns": ["messages"]}
        return digests(load(write(tmp_path / f"a.{ending}", records), **keys | usual | more))

    return rows


@pytest.fixture
def texts(tmp_path, keys):
    def texts(*records, **more):
        with iterator(write(tmp_path / "a.jsonl", records), **keys | more) as train:
            return sorted(train.tokenizer.decode(ids) for ids in documents_of(take(train)))

    return texts


SHAPES = {
    "Anthropic's parts": [
        ASKS,
        says(
            "assistant",
            [
                {"type": "thinking", "thinking": "t", "signature": "s"},
                {"type": "text", "text": "c"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"n": "x"}},
            ],
        ),
        says("user", [{"type": "tool_result", "tool_use_id": "1", "content": "r"}]),
        ANSWERS,
    ],
    "parts with values": [
        says("user", [{"type": "text", "value": "a"}]),
        says(
            "assistant",
            [
                {"type": "reasoning", "value": "t"},
                {"type": "text", "value": "c"},
                {"type": "tool_call", "value": json.dumps(FUNCTION)},
            ],
        ),
        says("tool", [{"type": "text", "value": "r"}]),
        says("assistant", [{"type": "text", "value": "b"}]),
    ],
    "function_call": [
        ASKS,
        says(
            "assistant", "c", reasoning="t", function_call={"name": "f", "arguments": '{"n": "x"}'}
        ),
        says("function", "r", name="f"),
        ANSWERS,
    ],
    "roles for calls": [
        ASKS,
        says("assistant", "c", reasoning_content="t"),
        says("tool_call", json.dumps(FUNCTION)),
        says("tool_response", "r"),
        ANSWERS,
    ],
    **{
        f"ShareGPT's {speaker}": [
            {"from": "human", "value": "a"},
            {"from": "gpt", "value": "c", "reasoning": "t"},
            {"from": "function_call", "value": json.dumps(FUNCTION)},
            {"from": speaker, "value": "r"},
            {"from": "gpt", "value": "b"},
        ]
        for speaker in ("observation", "tool")
    },
    "a struct of lists": {
        "role": ["user", "assistant", "tool", "assistant"],
        "content": ["a", "c", "r", "b"],
        "thinking": [None, "t", None, None],
        "tool_calls": [None, [CALL], None, None],
    },
}


def test_the_one_form_learns_reasoning_text_and_calls(learnt):
    found = learnt({"messages": WITH_A_CALL}, chat_template=THINKS)
    assert found == [['(t)c[f {"n": "x"}]<|im_end|>', "b<|im_end|>"]]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_stored_shape_gives_the_rows_of_the_one_form(rows, shape):
    expected = rows({"messages": WITH_A_CALL})
    assert rows({"messages": SHAPES[shape]}) == expected
    assert rows({"messages": json.dumps(SHAPES[shape])}, ending="csv") == expected
    if shape != "Anthropic's parts":  # A table cannot mix text and lists in one field.
        assert rows({"messages": SHAPES[shape]}, ending="parquet") == expected


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (
            says("assistant", [{"type": "redacted_thinking", "data": "x"}]),
            "a part of the type 'redacted_thinking'",
        ),
        (says("assistant", {"verdict": "x"}), "a part with the keys verdict"),
        (says("tool_call", "f(1)"), "a tool call that is not JSON"),
    ],
)
def test_what_cannot_be_brought_to_the_one_form_is_refused(rows, reply, message):
    with pytest.raises((ip.ConfigError, ip.DataError), match=f"line 1, has {message}"):
        rows({"messages": [ASKS, reply]})


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize("named", [[], ["system", "history", "tools"]])
def test_system_history_and_tools_are_used_named_or_not(rows, ending, named):
    expected = rows({"messages": chat("q", "r", "a", "b", system="s"), "tools": [tool()]})
    assert expected != rows({"messages": chat("q", "r", "a", "b", system="s")})
    others = {"system": "s", "history": [["q", "r"]], "tools": json.dumps([tool()])}
    for record in ({"messages": chat("a", "b")}, {"instruction": "a", "response": "b"}):
        assert (
            rows(record | others, ending=ending, train_data_columns=[*named, *record]) == expected
        )


def test_a_system_prompt_and_history_that_the_messages_repeat_come_once(rows):
    messages = chat("q", "r", "a", "b", system="s")
    expected = rows({"messages": messages})
    assert rows({"messages": messages, "system": "s", "history": chat("q", "r")}) == expected
    assert rows({"messages": messages, "system": "", "history": [], "tools": None}) == expected


def test_an_empty_list_of_tools_is_no_tools(rows):
    template = "{{ 'Use tools.' if tools is not none }}" + TEMPLATE
    expected = rows({"messages": chat("a", "b")}, chat_template=template)
    for tools in ("[]", []):
        assert (
            rows({"messages": chat("a", "b"), "tools": tools}, chat_template=template) == expected
        )


FIRST_SYSTEM = TEMPLATE.replace(
    "m in messages", "m in messages if m.role != 'system' or m is sameas messages[0]"
)
RAISES = (
    "{{ raise_exception('Too late') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
    + TEMPLATE
)
LATE_SYSTEM = {"messages": [*chat("a", "b", system="s"), says("system", "late"), *chat("c", "d")]}
TWO_CALLS = {"messages": [ASKS, says("assistant", "", tool_calls=[CALL, CALL])]}
LOSSES = [
    ("tools", data.CHAT_TEMPLATE, {"messages": chat("a", "b"), "tools": [tool()]}),
    (
        "tools",
        TEMPLATE.replace("tools or []", "(tools or [])[:1]"),
        {"messages": chat("a", "b"), "tools": [tool()] * 3},
    ),
    ("tool_calls", TEMPLATE.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), TWO_CALLS),
    (
        "tool_calls",
        data.CHAT_TEMPLATE,
        {"messages": [ASKS, says("assistant", "c", function_call=FUNCTION)]},
    ),
    (
        "tool_results",
        THINKS.replace("m in messages", "m in messages if m.role != 'tool'"),
        {"messages": WITH_A_CALL},
    ),
    (
        "text_beside_calls",
        THINKS.replace("m.content", "m.content if not m.tool_calls"),
        {"messages": WITH_A_CALL},
    ),
    ("reasoning", TEMPLATE, {"messages": WITH_A_CALL}),
    (
        "reasoning",
        TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"),
        {"messages": chat("a", "<think>t</think>b")},
    ),
    ("content", THINKS_INLINE, {"messages": chat("What does </think> mean?", "b")}),
    ("system", FIRST_SYSTEM, LATE_SYSTEM),
    ("system", RAISES, LATE_SYSTEM),
]


@pytest.mark.parametrize(("name", "template", "record"), LOSSES, ids=[each[0] for each in LOSSES])
@pytest.mark.parametrize("replies_only", [True, False])
def test_a_part_that_a_template_leaves_out_is_refused_until_it_is_ignored(
    rows, name, template, record, replies_only
):
    more = {"chat_template": template, "sft_train_on_completion_only": replies_only}
    with pytest.raises(ip.DataError, match=rf"line 2, .*chat_ignore=\[{name}\]"):
        rows({"messages": chat("a", "b")}, record, **more)
    assert rows(record, chat_ignore=[name], **more)


def test_the_name_of_a_call_must_show_if_the_chat_has_a_choice_of_function(learnt):
    template = TEMPLATE.replace("{{ c.function.name }} ", "")
    one = {"messages": [ASKS, says("assistant", "", tool_calls=[CALL])]}
    assert learnt(one, chat_template=template) == [['[{"n": "x"}]<|im_end|>']]
    two = {
        "messages": [
            ASKS,
            says("assistant", "", tool_calls=[CALL, {"function": FUNCTION | {"name": "g"}}]),
        ]
    }
    for record in (two, one | {"tools": [tool()]}):
        with pytest.raises(ip.ConfigError, match=r"chat_ignore=\[tool_calls\]"):
            learnt(record, chat_template=template)


def test_a_text_that_a_template_shortens_is_refused(rows):
    more = {
        "chat_template": TEMPLATE.replace("m.content", "m.content[:50]"),
        "sft_train_on_completion_only": False,
    }
    with pytest.raises(ip.DataError, match=r"line 2, .*chat_ignore=\[content\]"):
        rows({"messages": chat("a", "b")}, {"messages": chat("a" * 51, "b")}, **more)


def test_a_system_message_at_which_a_template_raises_is_removed_only_where_it_must_be(texts):
    found = texts(LATE_SYSTEM, chat_template=RAISES, chat_ignore=["system"])
    assert found == texts({"messages": chat("a", "b", "c", "d", system="s")})


def test_a_reply_of_which_nothing_shows_is_not_learnt_as_an_empty_one(learnt):
    record = {"messages": [*TWO_CALLS["messages"], RESULT, ANSWERS]}
    assert learnt(record, chat_template=data.CHAT_TEMPLATE, chat_ignore=["tool_calls"]) == [
        ["b<|im_end|>"]
    ]


def test_chat_ignore_refuses_an_unknown_name_and_may_be_added_at_a_resume(tmp_path, keys):
    files = write(
        tmp_path / "a.jsonl", [{"messages": chat(text, "b")} for text in data.text_documents(200)]
    )
    with pytest.raises(ip.ConfigError, match="chat_ignore has 'tool'.*'tools'"):
        load(files, chat_ignore=["tool"], **keys)
    with iterator(files, **keys) as first, iterator(files, chat_ignore=["tools"], **keys) as second:
        next(first)
        second.set_state(first.get_state())
        assert digests(take(second, 2)) == digests(take(first, 2))


def thinking_chat(*thoughts):
    turns = [
        (says("user", f"q{n}"), says("assistant", f"a{n}", thinking=each))
        for n, each in enumerate(thoughts)
    ]
    return [message for turn in turns for message in turn]


def test_each_reply_is_learnt_once_with_its_reasoning(learnt):
    record = {"messages": thinking_chat("t0", "", "t2", "")}
    found = learnt(record, chat_template=THINKS_LAST)
    assert found == [["(t0)a0<|im_end|>"], ["a1<|im_end|>", "(t2)a2<|im_end|>"], ["a3<|im_end|>"]]
    assert learnt(record, chat_template=THINKS_LAST, chat_ignore=["reasoning"]) == found
    assert len(learnt(record, chat_template=THINKS)) == 1
    inline = {"messages": chat("q", "<think>t0</think>a0", "q", "<think>t1</think>a1")}
    assert learnt(inline, chat_template=THINKS_INLINE) == [
        [f"<think>t{n}</think>a{n}<|im_end|>"] for n in (0, 1)
    ]


def test_when_all_is_learnt_a_later_document_learns_only_what_is_new(learnt):
    found = learnt(
        {"messages": thinking_chat("t0", "t1")},
        chat_template=THINKS_LAST,
        sft_train_on_completion_only=False,
    )
    assert found == [
        ["\n<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\n(t1)a1<|im_end|>\n"],
        ["user\nq0<|im_end|>\n<|im_start|>assistant\n(t0)a0<|im_end|>\n"],
    ]


def test_chats_of_several_documents_resume_exactly(tmp_path, keys, small_windows):
    records = [{"messages": thinking_chat(f"x{n}", f"y{n}", f"z{n}")} for n in range(30)]
    files = write(tmp_path / "a.jsonl", records)
    keys |= {"chat_template": THINKS_LAST, "max_target_length": 128}
    documents = documents_of(check_resume_at_every_step(lambda: iterator(files, **keys)))
    assert len(documents) == len(set(documents)) == 90


@pytest.mark.parametrize("flag", [{"loss": False}, {"weight": 0}])
def test_a_reply_without_loss_is_only_context(learnt, flag):
    messages = thinking_chat("t0", "t1")
    messages[1] |= flag
    assert learnt({"messages": messages}, chat_template=THINKS_LAST) == [["(t1)a1<|im_end|>"]]
    [[before, after]] = learnt(
        {"messages": messages}, chat_template=THINKS, sft_train_on_completion_only=False
    )
    assert before == "user\nq0<|im_end|>\n<|im_start|>assistant\n"
    assert after == "\n<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\n(t1)a1<|im_end|>\n"


def test_a_reply_that_ends_with_a_stop_token_gets_no_second_one(rows, learnt):
    expected = rows({"messages": chat("a", "b", "c", "d")})
    assert rows({"messages": chat("a", "b<|im_end|>", "c", "d<|endoftext|>\n")}) == expected
    endless = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert learnt({"messages": chat("a", "b<|endoftext|>")}, chat_template=endless) == [
        ["b<|endoftext|>"]
    ]


@pytest.mark.parametrize("replies_only", [True, False])
def test_whole_turns_ends_a_chat_after_the_last_reply_that_fits(texts, replies_only):
    record = {"messages": chat("a", "b", "c", "d", "e", "f" * 600)}
    [whole] = texts({"messages": chat("a", "b", "c", "d")})
    found = texts(record, long_records="whole_turns", sft_train_on_completion_only=replies_only)
    assert found == [whole.removesuffix("\n")]


def test_chats_of_one_shape_share_the_check(monkeypatch):
    template = ChatTemplate(THINKS_LAST, "The template", {})
    check = CoverageCheck(template)
    check.check(Conversation(chat("a", "b")), frozenset({1}))
    monkeypatch.setattr(template, "render", None)
    assert check.check(Conversation(chat("<b>other</b>", "words")), frozenset({1})).documents == [
        range(2)
    ]


@pytest.mark.parametrize("replies_only", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_random_chats_learn_each_word_of_the_assistant_exactly_once(seed, replies_only):
    rng = random.Random(seed)
    source = THINKS.replace("if m.thinking", f"if m.thinking and loop.revindex0 <= {seed}")
    chat_format = ChatFormat(ChatTemplate(source, "The template", {}), ["<|im_end|>"], [])
    for _ in range(100):
        messages = [says("user", "other")]
        expected = []
        for n in range(rng.randint(1, 8)):
            reply = says(
                "assistant", f"own{n}text", reasoning_content=rng.choice(["", f"own{n}thought"])
            )
            reply["loss"] = rng.random() < 0.8
            if reply["loss"]:
                expected += filter(None, (reply["content"], reply["reasoning_content"]))
            messages += [reply, *rng.choice([[], [says("tool", "other")], [says("user", "other")]])]
        documents = chat_format.documents(Conversation(messages), replies_only)
        stretches = [
            text[slice(*each)]
            for text, own, _ in documents
            for each in ([(None,)] if own is None else own)
        ]
        assert sorted(re.findall(r"own\d(?:text|thought)", " ".join(stretches))) == sorted(expected)


@pytest.fixture
def pairs(tmp_path, hf_tokenizer):
    def pairs(*records, ending="jsonl", **more):
        """The prompt and the two replies of each pair, as text."""
        usual = {
            "use_dpo": True,
            "packing": False,
            "tokenizer_path": hf_tokenizer,
            "max_target_length": 256,
        }
        usual["train_data_columns"] = ["prompt", "chosen", "rejected"]
        batches = load(write(tmp_path / f"a.{ending}", records), **usual | more)
        decode = data.hf_reference(Path(hf_tokenizer)).decode
        return [
            [
                decode(
                    batch[f"{part}_ids"][row][batch[f"{part}_mask"][row] > 0].tolist(),
                    skip_special_tokens=False,
                )
                for part in ("prompt", "chosen", "rejected")
            ]
            for batch in batches
            for row in range(len(batch["prompt_ids"]))
            if batch["chosen_mask"][row].any()
        ]

    return pairs


PAIR = {"prompt": "p", "chosen": "c", "rejected": "r"}
PLAIN_PAIR = [["<s>p", "c<|endoftext|>", "r<|endoftext|>"]]
CHAT_PAIR = PAIR | {"chosen": says("assistant", "c"), "rejected": says("assistant", "r")}


def rendered_pair(before=""):
    return [
        [
            f"<s>{before}<|im_start|>user\np<|im_end|>\n<|im_start|>assistant\n",
            "c<|im_end|>\n",
            "r<|im_end|>\n",
        ]
    ]


@pytest.mark.parametrize(
    "order", [["chosen", "rejected", "prompt"], ["rejected", "prompt", "chosen"]]
)
def test_dpo_knows_its_columns_by_name(pairs, order):
    assert pairs(PAIR, train_data_columns=order) == PLAIN_PAIR


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_dpo_reads_a_reply_that_is_one_message_and_a_system_column(pairs, ending):
    assert pairs(CHAT_PAIR, ending=ending) == rendered_pair()
    assert pairs(CHAT_PAIR | {"system": "s"}, ending=ending) == rendered_pair(
        "<|im_start|>system\ns<|im_end|>\n"
    )


def test_dpo_on_plain_texts_asks_what_to_do_with_a_system_column(pairs):
    assert pairs(PAIR | {"system": ""}) == PLAIN_PAIR
    with pytest.raises(
        ip.ConfigError, match=r"'system'.*train_data_columns.*chat_ignore=\[system\]"
    ):
        pairs(PAIR | {"system": "s"})
    assert pairs(PAIR | {"system": "s"}, chat_ignore=["system"]) == PLAIN_PAIR
    named = pairs(PAIR | {"system": "s"}, train_data_columns=["system", *PAIR])
    assert named == rendered_pair("<|im_start|>system\ns<|im_end|>\n")


def to_pair(record):
    return {"prompt": record["q"], "chosen": record["ranked"][0], "rejected": record["ranked"][1]}


def test_dpo_uses_the_formatting_function(pairs):
    more = {"formatting_func_path": f"{__name__}.to_pair", "train_data_columns": ["q"]}
    assert pairs({"q": "p", "ranked": ["c", "r"]}, **more) == PLAIN_PAIR


def test_dpo_refuses_a_reply_whose_reasoning_would_be_lost_but_not_a_prompt_that_is_served_without(
    pairs,
):
    with pytest.raises(ip.ConfigError, match=r"chat_ignore=\[reasoning\]"):
        pairs(CHAT_PAIR | {"rejected": says("assistant", "r", thinking="t")})
    [[prompt, *_]] = pairs(
        CHAT_PAIR | {"prompt": [*thinking_chat("t0"), ASKS]}, chat_template=THINKS_LAST
    )
    assert "a0" in prompt and "t0" not in prompt


def test_dpo_drops_a_pair_that_the_cut_makes_equal(pairs):
    same = {"prompt": "p", "chosen": "x" * 200 + "c", "rejected": "x" * 200 + "r"}
    assert pairs(same, PAIR, long_records="truncate") == PLAIN_PAIR


def test_a_state_of_dpo_is_refused_under_other_template_arguments(tmp_path, hf_tokenizer):
    files = write(tmp_path / "a.jsonl", [CHAT_PAIR])
    keys = {
        "use_dpo": True,
        "packing": False,
        "tokenizer_path": hf_tokenizer,
        "max_target_length": 256,
    }
    keys["train_data_columns"] = list(PAIR)
    with (
        iterator(files, **keys) as first,
        iterator(files, chat_template_kwargs={"bos_token": ""}, **keys) as second,
    ):
        take(first, 1)
        with pytest.raises(ip.StateError, match="another tokenizer"):
            second.set_state(first.get_state())


LANGCHAINS = {"name": "f", "args": {"n": "x"}}


@pytest.mark.parametrize(
    "reply",
    [
        says("assistant", "", tool_calls=[LANGCHAINS | {"type": "tool_call"}]),
        says("assistant", [LANGCHAINS | {"type": "tool_call"}]),
        says("assistant", "", function_call=LANGCHAINS),
        says("tool_call", json.dumps(LANGCHAINS)),
    ],
)
def test_arguments_are_also_found_under_args(learnt, reply):
    assert learnt({"messages": [ASKS, reply]}, train_data_columns=["messages"]) == [
        ['[f {"n": "x"}]<|im_end|>']
    ]


@pytest.mark.parametrize("key", ["function_call", "tool_calls"])
def test_arguments_under_an_unknown_key_are_refused(rows, key):
    reply = says("assistant", "", **{key: {"name": "f", "kwargs": {"n": "x"}}})
    with pytest.raises(ip.ConfigError, match="tool call with 'kwargs', but with no 'arguments'"):
        rows({"messages": [ASKS, reply]})


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (says("tool", []), "[]"),
        (says("user", [{"type": "tool_result", "content": 0}]), "0"),
        (says("user", [{"type": "tool_result", "output": "sunny"}]), "sunny"),
    ],
)
def test_a_result_that_is_empty_or_zero_is_shown(texts, result, shown):
    messages = [ASKS, says("assistant", "", tool_calls=[CALL]), result, ANSWERS]
    [text] = texts({"messages": messages}, train_data_columns=["messages"])
    [expected] = texts(
        {"messages": [*messages[:2], says("tool", shown), ANSWERS]}, train_data_columns=["messages"]
    )
    assert text == expected


def test_history_is_learnt_after_a_system_message_in_the_prompt(learnt):
    record = {"prompt": [says("system", "s"), ASKS], "history": [["q", "h"]], "response": "b"}
    assert learnt(record, train_data_columns=["prompt", "response"]) == [
        ["h<|im_end|>", "b<|im_end|>"]
    ]
