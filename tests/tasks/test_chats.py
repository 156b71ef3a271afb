"""Conversations as people store them, through the public iterator."""

import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline._src.tasks.chat import masks
from input_pipeline._src.tokenizers import reference
from input_pipeline._src.tokenizers.files import TokenizerFiles
from tests.frozen.corrected import STOPS_ON_NEXT_TURN
from tests.support import data
from tests.support.data import write
from tests.support.loading import digests, documents_of, iterator, load, take
from tests.tasks.test_fine_tuning import chat, learnt_stretches

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def keys(tmp_path):
    folder = Path(data.write_hf_tokenizer(tmp_path / "tokenizer"))
    end = data.hf_reference(folder).token_to_id("<|im_end|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    flags = {
        "use_sft": True,
        "sft_train_on_completion_only": True,
        "train_data_columns": ["messages", "tools"],
    }
    return flags | {
        "tokenizer_path": str(folder),
        "max_target_length": 512,
        "chat_template": TEMPLATE,
    }


@pytest.fixture
def learnt(tmp_path, keys):
    def learnt(*records, ending="jsonl", **more):
        batches = load(write(tmp_path / f"a.{ending}", records), **keys | more)
        return learnt_stretches(batches, data.hf_reference(Path(keys["tokenizer_path"])).decode)

    return learnt


def with_call(arguments, content="", tools=None, wrap=lambda calls: calls):
    calls = wrap([{"function": {"name": "f", "arguments": arguments}}])
    messages = [*chat("a"), {"role": "assistant", "content": content, "tool_calls": calls}]
    return {"messages": [*messages, {"role": "tool", "content": "b"}], "tools": tools}


def tool(**properties):
    return {"name": "f", "parameters": {"properties": properties}}


def test_a_call_is_learnt_with_its_stop_token_and_its_result_is_not(learnt):
    assert learnt(with_call({"n": 1}, "c")) == [['c[f {"n": 1}]<|im_end|>']]
    assert learnt(with_call({"n": None}, None)) == [['[f {"n": null}]<|im_end|>']]


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_the_nulls_that_a_table_adds_are_left_out(tmp_path, keys, ending):
    records = [
        with_call({key: {key: "x"}}, tools=[tool(**{key: {"type": "object"}})])
        for key in ("city", "day")
    ]
    assert digests(load(write(tmp_path / f"a.{ending}", records), **keys)) == digests(
        load(write(tmp_path / "a.jsonl", records), **keys)
    )


def test_json_held_as_text_and_content_in_parts_give_the_same_rows(tmp_path, keys):
    def rows(record):
        return digests(load(write(tmp_path / "a.jsonl", [record]), **keys))

    arguments, tools = {"n": "é"}, [tool(n={"type": "string"})]
    for record in (
        with_call(json.dumps(arguments), "cd", tools),
        with_call(arguments, "cd", json.dumps(tools)),
        with_call(arguments, "cd", [json.dumps(tools[0])]),
        with_call(arguments, "cd", tools, wrap=json.dumps),
        with_call(arguments, [{"type": "text", "text": "c"}, {"type": "text", "text": "d"}], tools),
    ):
        assert rows(record) == rows(with_call(arguments, "cd", tools))
    assert rows(with_call({}, tools="")) == rows(with_call({}, tools="[]")) == rows(with_call({}))
    with pytest.raises(ip.ConfigError, match="line 1, has a part of the type 'image'"):
        rows(with_call({}, [{"type": "image"}]))


def test_history_and_replies_of_weight_0_carry_no_loss(learnt):
    columns = {"train_data_columns": ["prompt", "completion"]}
    assert learnt({"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}, **columns) == [
        ["d<|im_end|>"]
    ]
    messages = chat("a", "b", "c", "d")
    for ending, weight in (("jsonl", 0), ("parquet", 0.0)):
        messages[1]["weight"] = weight
        assert learnt({"messages": messages}, ending=ending) == [["d<|im_end|>"]]
    messages[1]["weight"] = 0.5
    with pytest.raises(ip.ConfigError, match="weight 0.5, but only 0 and 1"):
        learnt({"messages": messages})


def test_a_conversation_whose_replies_are_all_cut_off_is_dropped_and_counted(tmp_path, keys):
    records = [{"messages": chat("x" * size, "b")} for size in (5, 600)]
    train = iterator(write(tmp_path / "a.jsonl", records), long_records="truncate", **keys)
    assert len(documents_of(take(train))) == train.stats()["records_without_loss"] == 1


def test_a_stop_token_is_added_where_it_would_start_the_next_turn_and_its_lack_is_warned_of(
    learnt, keys, caplog
):
    record = {"messages": chat("a", "b", "c", "d")}
    assert learnt(record, chat_template=STOPS_ON_NEXT_TURN) == [
        ["b<|endoftext|>", "d<|endoftext|>"]
    ]
    assert "learn to stop" not in caplog.text
    Path(keys["tokenizer_path"], "generation_config.json").unlink()
    assert learnt(record) == [["b<|im_end|>", "d<|im_end|>"]]
    assert "will not learn to stop" in caplog.text


@pytest.mark.parametrize("place", ["list", "folder"])
def test_chats_with_tools_use_the_template_named_tool_use(learnt, keys, place):
    folder, other = Path(keys["tokenizer_path"]), TEMPLATE.replace("<|im_end|>", "!<|im_end|>")
    if place == "list":
        named = [{"name": "tool_use", "template": other}, {"name": "default", "template": TEMPLATE}]
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(other)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    records = {"messages": chat("a", "b")}, {"messages": chat("a", "c"), "tools": [tool()]}
    assert learnt(*records, chat_template="") == [["b<|im_end|>"], ["c!<|im_end|>"]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "does not finish",
        ),
        (
            "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}",
            "does not finish",
        ),
        ("{{ 'a' * 10 ** 11 }}{{ 9 ** 999999999 }}", "does not finish"),
        ("{% if messages[2] %}{{ 9 ** 999999999 }}{% endif %}" + TEMPLATE, "does not finish"),
        (TEMPLATE.replace("m.content", "m.content[:9]"), "rewrites what the messages say"),
    ],
)
def test_a_template_that_never_ends_or_cannot_be_masked_is_refused_by_name(
    tmp_path, learnt, template, message
):
    (tmp_path / "mine.jinja").write_text(template)
    with pytest.raises(ip.ConfigError, match=f"mine.jinja {message}"):
        learnt(
            {"messages": chat("a", "b", "c", "d")},
            chat_template="",
            chat_template_path=tmp_path / "mine.jinja",
        )


def test_the_text_that_is_tokenized_grows_in_proportion_to_a_conversation(learnt, monkeypatch):
    sizes, encode = [], reference.HuggingFace.encode
    monkeypatch.setattr(
        reference.HuggingFace, "encode", lambda s, t: sizes.append(sum(map(len, t))) or encode(s, t)
    )
    costs = []
    for turns in (4, 200):
        sizes.clear()
        texts = data.text_documents(turns, first=100)
        [found] = learnt(
            {"messages": chat(*texts)}, max_target_length=20000, tokenizer_backend="reference"
        )
        assert found == [f"{text}<|im_end|>" for text in texts[1::2]]
        costs.append(sum(sizes) / sum(map(len, texts)))
    assert costs[1] < 2 * costs[0]


@given(st.lists(st.text(" \nthear<|>im_d", max_size=150), min_size=2, max_size=7), st.booleans())
def test_edges_found_from_nearby_text_are_those_found_from_whole_prefixes(
    hf_tokenizer, sentencepiece_model, parts, hf
):
    path = Path(hf_tokenizer, "tokenizer.json") if hf else Path(sentencepiece_model)
    files = TokenizerFiles(
        "", "huggingface" if hf else "sentencepiece", path.read_bytes(), lambda name: None
    )
    tokenizer = reference.load_reference(files)
    text, edges = "".join(parts), np.cumsum([len(part) for part in parts[:-1]]).tolist()
    [ids] = tokenizer.encode([text])
    assert masks.edges_from_nearby_text(tokenizer, ids, text, edges) in (
        [],
        masks.edges_from_prefixes(tokenizer, ids, text, edges),
    )


def test_dpo_has_the_ids_of_the_joined_text_with_a_bos_before_it_and_an_eos_after(
    tmp_path, sentencepiece_model
):
    files = write(tmp_path / "a.jsonl", [{"p": "the river", "c": " stone", "r": " light"}])
    keys = {
        "use_dpo": True,
        "packing": False,
        "train_data_columns": ["p", "c", "r"],
        "global_batch_size": 1,
    }
    [batch], encode = (
        load(files, tokenizer_path=sentencepiece_model, **keys),
        sentencepiece.SentencePieceProcessor(sentencepiece_model).encode,
    )
    found = [
        batch[f"{part}_ids"][batch[f"{part}_mask"] > 0].tolist()
        for part in ("prompt", "chosen", "rejected")
    ]
    prompt, chosen, rejected = found
    assert prompt == [1, *encode("the river")]
    assert prompt + chosen == [1, *encode("the river stone"), 2]
    assert prompt + rejected == [1, *encode("the river light"), 2]
