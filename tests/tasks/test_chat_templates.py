"""The rule that finds replies, against the real templates in the installed `trl` package."""

import datetime
import importlib.util
import re
from pathlib import Path
from unittest import mock

import jinja2
import pytest

from input_pipeline._src.tasks.chat_template import ChatTemplate
from input_pipeline._src.tasks.replies import ReplyFinder, ReplyNotFound

TRL = importlib.util.find_spec("trl")
if not TRL:
    pytest.skip("trl is not installed; `pip install --no-deps trl` is enough", allow_module_level=True)

TEMPLATES = {path.stem: path for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))}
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
NO_HEADER = re.compile(r"deepseek(_r1_distill(_v2)?|v3(_v3)?)(_training)?")  # before a second round of calls


def user(text):
    return {"role": "user", "content": f"OTHER {text}"}


def reply(text, *calls, **more):
    functions = [{"name": f"OWN_{name}", "arguments": {"city": f"OWN {name}", "days": 41}} for name in calls]
    made = [{"type": "function", "id": f["name"][-1] * 9, "function": f} for f in functions]
    return {"role": "assistant", "content": text and f"OWN {text}"} | ({"tool_calls": made} if made else {}) | more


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
    "two calls in a row": [user("a"), reply("", "f"), result("f"), reply("", "g"), result("g"), reply("c")],
    "two rounds of calls": [user("a"), reply("", "f"), result("f"), reply("b"), user("c"), reply("", "g")],
    "a result of numbers": [user("a"), reply("", "f"), result("f", {"OTHER": 1}), reply("c")],
}


def load(name):
    source = TEMPLATES[name].read_text()
    stops = [SETTINGS["eos_token"], *next(stops for family, stops in STOPS.items() if re.match(family, name))]
    stops += ["<|im_end|>"] * name.startswith("phi4")
    template = ChatTemplate(source, name, SETTINGS)
    return template, ReplyFinder(template, stops, re.findall(r"<[^<>\s'\"]{1,40}>", source)), stops


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_covers_all_that_the_assistant_generates_and_nothing_of_others(name):
    template, replies, stops = load(name)
    endings = (*stops, *(ending for family, ending in NO_STOP.items() if name.startswith(family)))
    checked = set()
    for title, messages in CONVERSATIONS.items():
        messages = template.adapt(messages)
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
        others = "".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
        assert "OTHER" not in "".join(learnt) and "OWN " not in others and "41" not in others, (title, learnt)
        assert {index for index, *_ in spans} == {i for i, m in enumerate(messages) if m["role"] == "assistant"}, title
        for at, stretch in enumerate(learnt):
            goes_on = at and spans[at - 1][0] == spans[at][0]  # Gemma 4 writes a call's text after its result.
            assert goes_on or stretch.endswith(endings), (title, stretch)
            assert sum(map(stretch.count, set(stops))) <= 1, (title, stretch)
        # What the model is given at inference is not learnt, and all that follows it is, but for an empty thought.
        if messages[-1]["role"] == "assistant":
            prompt, start = template.render(messages[:-1], prompt=True), spans[-1][1]
            if text.startswith(prompt) and prompt != template.render(messages[:-1]):
                skipped = text[len(prompt) : start]
                assert start >= len(prompt) and re.fullmatch(r"(\s*(<think>)?\s*</think>\s*)?", skipped), (
                    title,
                    skipped,
                )
        checked.add(title)
    assert {"one turn", "three turns", "unanswered"} <= checked


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_text_is_that_of_transformers(name, monkeypatch):
    utilities = pytest.importorskip("transformers.utils.chat_template_utils", reason="it comes with MaxText")
    template = ChatTemplate(source := TEMPLATES[name].read_text(), name, SETTINGS)
    monkeypatch.setattr(utilities, "datetime", mock.Mock(now=lambda: datetime.datetime(2024, 7, 26)))
    for title in ("three turns", "a call with text", "reasoning"):
        messages = template.adapt(CONVERSATIONS[title])
        if ours := template.attempt(CONVERSATIONS[title]):
            assert ours == utilities.render_jinja_template([messages], chat_template=source, **SETTINGS)[0][0]
