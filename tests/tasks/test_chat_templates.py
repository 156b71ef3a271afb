"""The rule that finds replies and the check for lost parts, against the templates in `trl`.

Run as a module, it prints how many templates give the right rows for each hard chat.
"""

import collections
import datetime
import functools
import importlib.util
import json
import re
from pathlib import Path
from unittest import mock

import jinja2
import pytest

from input_pipeline._src.rows import BadRecordError
from input_pipeline._src.tasks.chat.conversations import Conversation
from input_pipeline._src.tasks.chat.messages import messages_of
from input_pipeline._src.tasks.chat.outlines import KINDS
from input_pipeline._src.tasks.chat.renderer import ChatFormat
from input_pipeline._src.tasks.chat.replies import ReplyNotFound
from input_pipeline._src.tasks.chat.templates import ChatTemplate

TRL = importlib.util.find_spec("trl")
if not TRL:
    pytest.skip(
        "trl is not installed; `pip install --no-deps trl` is enough", allow_module_level=True
    )

TEMPLATES = {
    path.stem: path for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))
}
SETTINGS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
STOPS = {  # by family, besides the EOS
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gemma|diffusion_gemma": ["<end_of_turn>", "<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "phi": ["<|end|>"],
    "": ["<|im_end|>"],
}
NO_STOP = {"gptoss": "<|end|>", "deepseek": "<\uff5ctool▁call▁end\uff5c>"}  # where a turn has none
NO_HEADER = re.compile(
    r"deepseek(_r1_distill(_v2)?|v3(_v3)?)(_training)?"
)  # before a second round of calls


def user(text):
    return {"role": "user", "content": f"OTHER {text}"}


def reply(text, *calls, **more):
    functions = [
        {"name": f"OWN_{name}", "arguments": {"city": f"OWN {name}", "days": 41}} for name in calls
    ]
    made = [{"type": "function", "id": f["name"][-1] * 9, "function": f} for f in functions]
    return (
        {"role": "assistant", "content": text and f"OWN {text}"}
        | ({"tool_calls": made} if made else {})
        | more
    )


def result(name, content="OTHER result"):
    return {"role": "tool", "name": f"OWN_{name}", "tool_call_id": name * 9, "content": content}


SYSTEM = {"role": "system", "content": "OTHER system"}
CONVERSATIONS = {
    "one turn": [user("a"), reply("b")],
    "three turns": [user("a"), reply("b"), user("c"), reply("b"), user("d"), reply("e\n\nf")],
    "system": [SYSTEM, user("a"), reply("b"), user("c"), reply("d")],
    "unanswered": [user("a"), reply("b"), user("c")],
    "reasoning": [user("a"), reply("b", reasoning_content="OWN thought", thinking="OWN thought")],
    "a call": [user("a"), reply("", "f")],
    "a call with text": [user("a"), reply("b", "f"), result("f"), reply("c")],
    "two calls at once": [user("a"), reply("", "f", "g"), result("f"), result("g"), reply("c")],
    "two calls in a row": [
        user("a"),
        reply("", "f"),
        result("f"),
        reply("", "g"),
        result("g"),
        reply("c"),
    ],
    "two rounds of calls": [
        user("a"),
        reply("", "f"),
        result("f"),
        reply("b"),
        user("c"),
        reply("", "g"),
    ],
    "a result of numbers": [user("a"), reply("", "f"), result("f", {"OTHER": 1}), reply("c")],
}


@functools.cache
def load(name, ignored=()):
    source = TEMPLATES[name].read_text()
    stops = [
        SETTINGS["eos_token"],
        *next(stops for family, stops in STOPS.items() if re.match(family, name)),
    ]
    stops += ["<|im_end|>"] * name.startswith("phi4")
    template = ChatTemplate(source, name, SETTINGS)
    return (
        template,
        ChatFormat(template, stops, re.findall(r"<[^<>\s'\"]{1,40}>", source), ignored),
        stops,
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_covers_all_that_the_assistant_generates_and_nothing_of_others(name):
    template, chat_format, stops = load(name)
    replies = chat_format.finder()
    endings = (*stops, *(ending for family, ending in NO_STOP.items() if name.startswith(family)))
    question = template.adapt([user("a")])
    has_generation_prompt = template.render(question, prompt=True) != template.render(question)
    checked = set()
    for title, messages in CONVERSATIONS.items():
        messages = template.adapt(messages_of(messages))
        try:
            rendered = template.render(messages)
        except (jinja2.TemplateError, TypeError):
            continue  # The template has no such role, or takes only text for a result.
        if title == "two rounds of calls" and NO_HEADER.fullmatch(name):
            with pytest.raises(ReplyNotFound):
                replies.find(messages, None, rendered)
            continue
        text, spans = replies.find(messages, None, rendered)
        assert text.removeprefix(rendered) in ("", *stops), title
        learnt = [text[start:stop] for _, start, stop in spans]
        edges = [0, *(edge for _, *span in spans for edge in span), len(text)]
        others = "".join(
            text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)
        )
        assert "OTHER" not in "".join(learnt) and "OWN " not in others and "41" not in others, (
            title,
            learnt,
        )
        assert {index for index, *_ in spans} == {
            i for i, m in enumerate(messages) if m["role"] == "assistant"
        }, title
        for at, stretch in enumerate(learnt):
            goes_on = (
                at and spans[at - 1][0] == spans[at][0]
            )  # Gemma 4 writes a call's text after its result.
            assert goes_on or stretch.endswith(endings), (title, stretch)
            assert sum(map(stretch.count, set(stops))) <= 1, (title, stretch)
        # What the model is given at inference is not learnt. All that follows it is, but for an
        # empty thought.
        if messages[-1]["role"] == "assistant":
            prompt, start = template.render(messages[:-1], prompt=True), spans[-1][1]
            # After a result the prompt may add nothing. After a call with text, Gemma 4 then joins
            # two replies.
            is_prompted = has_generation_prompt and title != "a call with text"
            if text.startswith(prompt) and (
                is_prompted or prompt != template.render(messages[:-1])
            ):
                skipped = text[len(prompt) : start]
                assert start >= len(prompt) and re.fullmatch(
                    r"(\s*(<think>)?\s*</think>\s*)?", skipped
                ), (
                    title,
                    skipped,
                )
        checked.add(title)
    assert {"one turn", "three turns", "unanswered"} <= checked


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_text_is_that_of_transformers(name, monkeypatch):
    utilities = pytest.importorskip(
        "transformers.utils.chat_template_utils", reason="it comes with MaxText"
    )
    template = ChatTemplate(source := TEMPLATES[name].read_text(), name, SETTINGS)
    monkeypatch.setattr(
        utilities, "datetime", mock.Mock(now=lambda: datetime.datetime(2024, 7, 26))
    )
    for title in ("three turns", "a call with text", "reasoning"):
        messages = template.adapt(CONVERSATIONS[title])
        if ours := template.attempt(CONVERSATIONS[title]):
            assert (
                ours
                == utilities.render_jinja_template([messages], chat_template=source, **SETTINGS)[0][
                    0
                ]
            )


# In these chats, each part has a word of its own. Those of the assistant start with "own".
def says(role, word, **more):
    return {"role": role, "content": word, **more}


def calls(*numbers, content="", **more):
    functions = [{"name": f"function{n}", "arguments": {"city": f"own_call{n}"}} for n in numbers]
    made = [
        {"type": "function", "id": str(n) * 9, "function": f}
        for n, f in zip(numbers, functions, strict=True)
    ]
    return says("assistant", content, tool_calls=made, **more)


def answers(number):
    return says(
        "tool", f"other_result{number}", name=f"function{number}", tool_call_id=str(number) * 9
    )


def turns(count, reply):
    return [
        message for n in range(count) for message in (says("user", f"other_question{n}"), reply(n))
    ]


def tools(*numbers):
    city = {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "A city"}},
        "required": ["city"],
    }
    functions = [
        {"name": f"function{n}", "description": f"other_tool{n}", "parameters": city}
        for n in numbers
    ]
    return [{"type": "function", "function": function} for function in functions]


QUESTION = says("user", "other_question8")
REPLY = says("assistant", "own_reply8")
PLAIN = turns(2, lambda n: says("assistant", f"own_reply{n}"))
HARD_CHATS = {
    "plain": Conversation(PLAIN),
    "system first": Conversation([says("system", "other_system1"), *PLAIN]),
    "system in mid-chat": Conversation([*PLAIN, says("system", "other_system1"), QUESTION, REPLY]),
    "reasoning as a key": Conversation(
        turns(3, lambda n: says("assistant", f"own_reply{n}", thinking=f"own_thought{n}"))
    ),
    "reasoning in <think>": Conversation(
        turns(3, lambda n: says("assistant", f"<think>\nown_thought{n}\n</think>\n\nown_reply{n}"))
    ),
    "a call": Conversation([QUESTION, calls(1), answers(1), REPLY], tools(1, 2)),
    "two calls at once": Conversation(
        [QUESTION, calls(1, 2), answers(1), answers(2), REPLY], tools(1, 2)
    ),
    "text beside a call": Conversation(
        [QUESTION, calls(1, content="own_text1"), answers(1), REPLY], tools(1)
    ),
    "all together": Conversation(
        [
            says("user", "other_question1"),
            calls(1, reasoning="own_thought1"),
            answers(1),
            says("assistant", "own_reply1", reasoning="own_thought2"),
            says("system", "other_system1"),
            QUESTION,
            REPLY | {"reasoning": "own_thought3"},
        ],
        tools(1),
    ),
}
WORD = re.compile(r"(?:own|other)_[a-z]+\d")


def outcome(name, chat, replies_only=True):
    """Whether a template gives a chat's right rows or refuses it. Anything else fails."""
    chat = chat._replace(messages=messages_of(chat.messages))
    words = set(WORD.findall(json.dumps([chat.messages, chat.tools])))
    ignored = ()
    while True:
        try:
            documents = load(name, ignored)[1].documents(chat, replies_only)
            break
        except BadRecordError as error:
            named = re.search(r"chat_ignore=\[(.*)\]", str(error))
            if not named:
                assert "is refused by the chat template" in str(error) and not ignored
                return "refused by the template"
            assert set(ignored) < set(named[1].split(", ")) <= set(KINDS)
            ignored = tuple(named[1].split(", "))
    if ignored:  # The key has settled the refusal, which was no false alarm.
        assert words - {word for document in documents for word in WORD.findall(document.text)}
        return "refused, naming chat_ignore"
    assert {word for document in documents for word in WORD.findall(document.text)} == words
    learnt = collections.Counter()
    for text, stretches, _ in documents:
        for start, stop in [(0, len(text))] if stretches is None else stretches:
            learnt.update(WORD.findall(text[start:stop]))
    own = {word: 1 for word in words if word.startswith("own")}
    if replies_only:
        assert learnt == own
    else:
        assert learnt.keys() == words and {word: learnt[word] for word in own} == own
    return "right"


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_template_loses_a_part_silently(name):
    for title, chat in HARD_CHATS.items():
        found = outcome(name, chat)
        assert outcome(name, chat, replies_only=False) == found, title
        assert found == "right" or title != "plain"


@pytest.mark.parametrize(
    ("name", "title", "expected"),
    [
        *(("qwen3", title, "right") for title in HARD_CHATS),
        ("gptoss", "reasoning as a key", "right"),
        ("gptoss", "text beside a call", "right"),
        ("gptoss", "two calls at once", "refused, naming chat_ignore"),
        ("gptoss", "system in mid-chat", "refused, naming chat_ignore"),
        ("deepseek_r1_distill", "reasoning in <think>", "refused, naming chat_ignore"),
        ("llama3_1", "text beside a call", "refused, naming chat_ignore"),
        ("gemma3", "system in mid-chat", "refused, naming chat_ignore"),
        ("qwen3_6", "system in mid-chat", "refused, naming chat_ignore"),
        ("llama3_1", "two calls at once", "refused by the template"),
        ("smollm2", "a call", "refused, naming chat_ignore"),
    ],
)
def test_well_known_templates_give_rows_wherever_they_can(name, title, expected):
    assert outcome(name, HARD_CHATS[title]) == expected


def learnt_texts(name, messages, tools=None):
    documents = load(name)[1].documents(
        Conversation(messages_of(messages), tools), replies_only=True
    )
    return [[text[start:stop] for start, stop in stretches] for text, stretches, _ in documents]


@pytest.mark.parametrize("title", ["reasoning as a key", "reasoning in <think>"])
def test_qwen_3_learns_each_reply_once_with_its_reasoning(title):
    expected = [[f"<think>\nown_thought{n}\n</think>\n\nown_reply{n}<|im_end|>"] for n in range(3)]
    assert learnt_texts("qwen3", HARD_CHATS[title].messages) == expected


def test_a_turn_with_calls_stays_in_one_document_if_the_template_shows_all_its_reasoning():
    messages, tools, *_ = HARD_CHATS["all together"]
    assert [len(stretches) for stretches in learnt_texts("qwen3", messages, tools)] == [2, 1]


def test_a_header_that_the_model_must_write_after_a_result_is_learnt():
    [[_, last]] = learnt_texts("diffusion_gemma", [QUESTION, calls(1), answers(1), REPLY])
    assert last == "<|turn>model\nown_reply8<turn|>"


@pytest.mark.parametrize("name", ["llama3_1", "gptoss", "gemma4", "qwen3", "glm5"])
def test_calls_and_tools_need_not_lie_under_function_and_a_result_may_be_an_object(name):
    call = calls(1)
    call["tool_calls"] = [each["function"] for each in call["tool_calls"]]
    result = answers(1) | {"content": {"weather": "other_result1"}}
    assert (
        outcome(name, Conversation([QUESTION, call, result, REPLY], [tools(1)[0]["function"]]))
        == "right"
    )


if __name__ == "__main__":
    for title, chat in HARD_CHATS.items():
        outcomes = collections.Counter(outcome(name, chat) for name in TEMPLATES)
        print(f"{title}: {dict(sorted(outcomes.items()))}")
