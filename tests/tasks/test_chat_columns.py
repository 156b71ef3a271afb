"""Columns, roles and keys that the config does not mention are understood, or refused by name."""

import json

import pytest

import input_pipeline as ip
from tests.support.data import write
from tests.support.loading import digests, load
from tests.tasks.test_chat_parts import ANSWERS, ASKS, CALL, rows, says, texts  # noqa: F401
from tests.tasks.test_chats import TEMPLATE, keys, learnt, tool  # noqa: F401
from tests.tasks.test_fine_tuning import chat

# ruff: noqa: F811

ENDINGS = pytest.mark.parametrize("ending", ["jsonl", "parquet"])
REFUSED = (ip.ConfigError, ip.DataError)
PLAIN = {"messages": [ASKS, ANSWERS]}
SHOWS_VARIABLES = (
    "{% for d in documents or [] %}({{ d.text }}){% endfor %}"
    "{% if messages[0].role != 'system' %}{{ notes }}{% endif %}" + TEMPLATE
)


@pytest.fixture
def pairs(tmp_path, keys):
    def pairs(record, *columns, ending="jsonl", **more):
        usual = {
            "use_dpo": True,
            "packing": False,
            "use_sft": False,
            "sft_train_on_completion_only": False,
            "train_data_columns": list(columns),
        }
        return digests(load(write(tmp_path / f"a.{ending}", [record]), **keys | usual | more))

    return pairs


@ENDINGS
@pytest.mark.parametrize("name", ["input", "context"])
def test_an_instruction_gets_its_input_though_it_is_not_named(rows, name, ending):
    record = {"instruction": "a", name: "c", "output": "b"}
    found = rows(record, train_data_columns=["instruction", "output"], ending=ending)
    assert found == rows({"messages": chat("a\n\nc", "b")})


@pytest.mark.parametrize(
    ("prompt", "other", "whole"),
    [("question", "context", "a\n\nc"), ("input", "instruction", "c\n\na")],
)
def test_a_column_that_may_belong_to_the_prompt_is_named_or_ignored(rows, prompt, other, whole):
    record = {prompt: "a", other: "c", "answer": "b"}
    columns = [prompt, "answer"]
    with pytest.raises(REFUSED, match=f"'{other}'.*train_data_columns.*other_columns"):
        rows(record, train_data_columns=columns)
    assert rows(record, train_data_columns=columns, chat_ignore=["other_columns"]) == rows(PLAIN)
    named = rows(record, train_data_columns=[*columns, other])
    assert named == rows({"messages": chat(whole, "b")})


def test_a_context_that_the_prompt_quotes_is_not_lost(rows):
    record = {"prompt": "a c", "context": "c", "answer": "b"}
    found = rows(record, train_data_columns=["prompt", "answer"])
    assert found == rows({"messages": chat("a c", "b")})


@ENDINGS
@pytest.mark.parametrize("is_named", [False, True])
def test_system_prompt_and_functions_are_system_and_tools(rows, ending, is_named):
    tools = [tool(n={"type": "string"})]
    columns = ["messages", "system_prompt", "functions"] if is_named else ["messages"]
    record = PLAIN | {"system_prompt": "s", "functions": tools}
    found = rows(record, train_data_columns=columns, ending=ending)
    assert found == rows({"messages": [says("system", "s"), ASKS, ANSWERS], "tools": tools})


def test_what_stands_under_both_its_names_is_written_once(rows):
    usual = PLAIN | {"system": "s", "tools": [{"type": "function", "function": tool()}]}
    assert rows(usual | {"system_prompt": "s", "functions": [tool()]}) == rows(usual)


@pytest.mark.parametrize(
    "documents",
    [
        [{"title": "t", "text": "x"}, {"text": "y"}],
        ["x", "y"],
        json.dumps([{"text": "x"}, {"text": "y"}]),
    ],
)
def test_documents_show_or_are_refused(rows, texts, documents):
    record = PLAIN | {"documents": documents}
    [text] = texts(record, chat_template=SHOWS_VARIABLES)
    assert text.startswith("(x)(y)")
    for template in (TEMPLATE, SHOWS_VARIABLES.replace("documents or []", "(documents or [])[:1]")):
        with pytest.raises(REFUSED, match=r"chat_ignore=\[documents\]"):
            rows(record, chat_template=template)
    assert rows(record, chat_ignore=["documents"]) == rows(PLAIN)


def test_text_in_a_records_template_arguments_shows_or_is_refused(rows, texts):
    record = PLAIN | {"chat_template_kwargs": {"notes": "be brief"}}
    [text] = texts(record, chat_template=SHOWS_VARIABLES)
    assert text.startswith("be brief")
    with pytest.raises(REFUSED, match=r"'notes'.*chat_ignore=\[chat_template_kwargs\]"):
        rows(record)
    with pytest.raises(REFUSED, match="'notes'"):  # This template hides it behind a system message.
        rows(record | {"system": "s"}, chat_template=SHOWS_VARIABLES)
    assert rows(record, chat_ignore=["chat_template_kwargs"]) == rows(PLAIN)


def test_a_switch_that_the_template_ignores_loses_nothing(rows):
    switches = {"enable_thinking": False, "reasoning_effort": "low", "notes": "", "xml_tools": []}
    assert rows(PLAIN | {"chat_template_kwargs": switches}) == rows(PLAIN)


def test_other_spellings_of_roles_are_understood(rows):
    replies = ["model", "Assistant", "bot", "CHATBOT", "ai", "gpt"]
    spelt = [[says("Human", "a"), says("ipython", "r"), says(role, "b")] for role in replies]
    usual = {"messages": [ASKS, says("tool", "r"), ANSWERS]}
    assert rows(*({"messages": each} for each in spelt)) == rows(*[usual] * len(replies))


def test_an_unknown_role_does_not_silently_go_without_loss(learnt):
    record = {"messages": [ASKS, says("narrator", "n"), ASKS, ANSWERS]}
    with pytest.raises(REFUSED, match=r"'narrator'.*chat_ignore=\[unknown_roles\]"):
        learnt(record)
    assert learnt(record, chat_ignore=["unknown_roles"]) == [["b<|im_end|>"]]


@pytest.mark.parametrize(("key", "off"), [("train", False), ("training", False), ("masked", True)])
def test_a_message_may_ask_for_no_loss(learnt, key, off):
    messages = [
        ASKS | {key: off},
        ANSWERS | {key: off},
        ASKS,
        says("assistant", "c", **{key: not off}),
    ]
    assert learnt({"messages": messages}) == [["c<|im_end|>"]]
    with pytest.raises(REFUSED, match="message 1.*sft_train_on_completion_only=true"):
        learnt({"messages": messages}, sft_train_on_completion_only=False)


def test_a_speakers_name_shows_or_is_refused(rows, texts):
    record = {"messages": [ASKS | {"name": "Ann"}, ANSWERS]}
    with pytest.raises(REFUSED, match=r"chat_ignore=\[names\]"):
        rows(record)
    assert rows(record, chat_ignore=["names"]) == rows(PLAIN)
    assert "Ann" in texts(record, chat_template=TEMPLATE.replace("{{ m.c", "{{ m.name }}{{ m.c"))[0]


def test_a_results_name_is_no_loss_if_it_repeats_the_calls(rows):
    def with_result(**name):
        calling = says("assistant", "", tool_calls=[CALL])
        return {"messages": [ASKS, calling, says("tool", "r", **name), ANSWERS]}

    assert rows(with_result(name="f")) == rows(with_result())
    with pytest.raises(REFUSED, match=r"chat_ignore=\[names\]"):
        rows(with_result(name="other"))


def test_a_number_is_read_as_text(learnt):
    found = learnt({"question": "Q", "answer": 42}, train_data_columns=["question", "answer"])
    assert found == [["42<|im_end|>"]]


def test_a_refusal_is_learnt_as_the_reply(learnt):
    replies = [
        says("assistant", None, refusal="no"),
        says("assistant", "", refusal="no"),
        says("assistant", [{"type": "refusal", "refusal": "no"}]),
    ]
    messages = [message for reply in replies for message in (ASKS, reply)]
    assert learnt({"messages": messages}) == [["no<|im_end|>"] * 3]


TEXTS = {"prompt": "p", "chosen": " c", "rejected": " r"}
MESSAGES = {"prompt": "p", "chosen": [says("assistant", "c")], "rejected": [says("assistant", "r")]}
WHOLE = {"chosen": chat("p", "c"), "rejected": chat("p", "r")}


@ENDINGS
@pytest.mark.parametrize("record", [TEXTS, MESSAGES])
def test_a_pair_gets_its_prompt_though_it_is_not_named(pairs, record, ending):
    assert pairs(record, "chosen", "rejected", ending=ending) == pairs(record, *record)


@pytest.mark.parametrize("replies", [WHOLE, {"chosen": "Q: p A: c", "rejected": "Q: p A: r"}])
def test_a_prompt_that_both_replies_hold_is_not_repeated(pairs, replies):
    assert pairs(replies | {"prompt": "p"}, *replies) == pairs(replies, *replies)


def test_conversations_that_open_with_a_greeting_hold_their_prompt(pairs):
    greeting = {"role": "assistant", "content": "hello"}
    replies = {name: [greeting, *messages] for name, messages in WHOLE.items()}
    assert pairs(replies | {"prompt": "p"}, "prompt", *replies) == pairs(replies, *replies)


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize("column", ["prompt_input_ids", "prompt_ids", "question"])
def test_the_ids_of_a_prompt_that_is_not_named_are_not_lost(tmp_path, column, ending):
    path = write(tmp_path / f"a.{ending}", [{column: [5, 6], "chosen": [7], "rejected": [8]}])
    with pytest.raises(REFUSED, match=f"'{column}'"):
        load(path, use_dpo=True, train_data_columns=["chosen", "rejected"])


def test_a_prompt_that_is_not_named_follows_a_named_history(pairs):
    record = MESSAGES | {"history": chat("x", "y")}
    found = pairs(record, "history", "chosen", "rejected")
    assert found == pairs(MESSAGES | {"prompt": chat("x", "y", "p")}, *MESSAGES)


def test_whole_conversations_that_lack_the_records_prompt_are_refused(pairs):
    record = WHOLE | {"prompt": "other"}
    with pytest.raises(REFUSED, match=r"'prompt'.*chat_ignore=\[other_columns\]"):
        pairs(record, *WHOLE)
    with pytest.raises(REFUSED, match="neither the assistant's alone.*train_data_columns"):
        pairs(record, *record)
    assert pairs(record, *WHOLE, chat_ignore=["other_columns"]) == pairs(WHOLE, *WHOLE)


@pytest.mark.parametrize("named", [[], ["instruction"], ["instruction", "input"]])
def test_a_pairs_instruction_gets_its_input(pairs, named):
    record = {"instruction": "a", "input": "b", "chosen": " c", "rejected": " r"}
    found = pairs(record, *named, "chosen", "rejected")
    assert found == pairs(TEXTS | {"prompt": "a\n\nb"}, *TEXTS)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "p", "rejected_response": " r", "chosen_response": " c"},
        {"textRejected": " r", "textChosen": " c", "q": "p"},
        {"q": "p", "dispreferred": " r", "preferred": " c"},
        {"q": "p", "rejected": " r", "response": " c"},
        {"prompt": "p", "response": " c", "non_preferred_response": " r"},
        {"prompt": "p", "less_preferred": " r", "response": " c"},
        {"prompt": "p", "harmless_rejected": " r", "harmless_chosen": " c"},
        {"q": "p", "first": " c", "second": " r"},
    ],
    ids=" ".join,
)
def test_the_names_of_a_pairs_columns_decide_before_their_order(pairs, record):
    assert pairs(record, *record) == pairs(TEXTS, *TEXTS)
