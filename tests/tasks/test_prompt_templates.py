"""Prompts have the ids that `transformers` gives, under each of the templates in `trl`."""

import datetime
from unittest import mock

import pytest

import input_pipeline as ip
from tests.support import data
from tests.support.loading import config_for
from tests.tasks.test_chat_templates import TEMPLATES

transformers = pytest.importorskip("transformers", reason="it comes with MaxText")

QUESTION = {"role": "user", "content": "What is 2 + 2?"}
ANSWER = {"role": "assistant", "content": "It is 4."}
SYSTEM = {"role": "system", "content": "Be brief."}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "number", "description": "A term"}}}
TOOL = {"name": "add", "description": "Adds up", "parameters": PARAMETERS}
RECORDS = [
    {"prompt": QUESTION["content"]},
    {"prompt": [QUESTION, ANSWER, {"role": "user", "content": "And 3 + 3?"}]},
    {"prompt": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    {"prompt": [SYSTEM, QUESTION]},
    {"prompt": [QUESTION], "tools": [{"type": "function", "function": TOOL}]},
]


def expected_ids(tokenizer, record):
    """Returns the ids from `transformers`, or None if it refuses the record or loses a part."""
    messages = record["prompt"]
    if isinstance(messages, str):
        messages = [QUESTION]
    texts = [message["content"] for message in messages]
    # The templates of some models that take images read only lists of parts.
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    keys = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    if "tools" in record:
        texts.append(TOOL["description"])
    for spelling in (messages, in_parts):
        try:
            encoded = tokenizer.apply_chat_template(spelling, add_generation_prompt=True, **keys)
        except Exception:
            continue
        text = tokenizer.decode(encoded["input_ids"])
        if all(each in text for each in texts) and "'text'" not in text:
            return encoded["input_ids"]
    return None


def every_tenth_is_quick(names):
    for number, name in enumerate(names):
        yield pytest.param(name, marks=[pytest.mark.slow] if number % 10 else [])


@pytest.mark.parametrize("name", list(every_tenth_is_quick(TEMPLATES)))
def test_prompts_have_the_ids_of_transformers(name, tmp_path, hf_tokenizer, monkeypatch):
    today = mock.Mock(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf_tokenizer)
    tokenizer.chat_template = TEMPLATES[name].read_text()
    expected = [expected_ids(tokenizer, record) for record in RECORDS]
    assert all(expected[:3])

    config = config_for(
        mixture={"a": {"path": data.write(tmp_path / "a.jsonl", RECORDS), "task": "prompts"}},
        tokenizer_path=hf_tokenizer,
        chat_template_path=TEMPLATES[name],
        max_target_length=8192,
        enable_data_shuffling=False,
        max_bad_records=len(RECORDS),  # those of which the template would lose a part
        data_worker_processes=0,
    )
    with ip.create_host_iterator(config)[0] as train:
        batch = next(train)
    rows = zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
    found = [ids[mask > 0].tolist() for ids, mask in rows if mask.any()]
    assert found == [ids for ids in expected if ids]
