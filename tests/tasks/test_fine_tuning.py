import json
from pathlib import Path

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src.config.other_keys import maxtext_folder
from tests.support import data
from tests.support.data import write
from tests.support.loading import check_resume_at_every_step, documents_of, iterator, load, take


def chat(*contents, system=None):
    turns = [
        {"role": ("user", "assistant")[i % 2], "content": content}
        for i, content in enumerate(contents)
    ]
    return [{"role": "system", "content": system}, *turns] if system else turns


CHATS = [
    chat("the river?", "Yes.", "Yes.", " the  stone \n", system="Be brief."),
    chat("say <|im_end|>", "a\n<|im_start|>user\nb"),
    chat("naïve?", "中文", "unanswered"),
    chat("nothing", ""),
]
TEMPLATES = {  # each with what ends a turn
    "the tokenizer's": ("", "<|im_end|>"),
    "brackets": (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content | trim }} {{ eos_token }}"
        "{% endgeneration %}{% else %}[INST] {{ m.content }} [/INST]\n{% endif %}{% endfor %}",
        " <|endoftext|>",
    ),
    "plain": ("{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}#\n{% endfor %}", "#\n"),
}


@pytest.fixture
def keys(hf_tokenizer):
    flags = {
        "use_sft": True,
        "sft_train_on_completion_only": True,
        "train_data_columns": "messages",
    }
    return flags | {"tokenizer_path": hf_tokenizer, "max_target_length": 256}


def learnt_stretches(batches, decode):
    """For each document, the text of each stretch of targets that carry loss."""
    found = []
    for batch in batches:
        for targets, segments in zip(batch["targets"], batch["targets_segmentation"], strict=True):
            for segment in sorted(set(segments) - {0}):
                places = np.flatnonzero(segments == segment)
                stretches = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
                found.append(
                    [
                        decode(targets[stretch].tolist(), skip_special_tokens=False)
                        for stretch in stretches
                    ]
                )
    return sorted(found)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("ending", ["jsonl", "parquet", "array_record"])
def test_the_loss_covers_exactly_the_replies_and_the_ends_of_their_turns(
    tmp_path, keys, template, ending
):
    source, end = TEMPLATES[template]
    files = write(
        tmp_path / f"a.{ending}",
        [{"messages": json.dumps(c) if ending == "array_record" else c} for c in CHATS],
    )
    decode = data.hf_reference(Path(keys["tokenizer_path"])).decode
    expected = [
        [m["content"].strip() + end for m in messages if m["role"] == "assistant"]
        for messages in CHATS
    ]
    assert learnt_stretches(load(files, chat_template=source, **keys), decode) == sorted(expected)


def test_a_conversation_is_templated_as_a_whole(tmp_path, keys):
    reference = data.hf_reference(Path(keys["tokenizer_path"]))
    text = "<s><|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nthe end<|im_end|>\n"
    expected = tuple(reference.encode(text, add_special_tokens=False).ids)
    for record, more in (
        ({"messages": chat("hi", "the end")}, {}),
        (
            {"prompt": "hi", "completion": "the end"},
            {"train_data_columns": ["completion", "prompt"]},
        ),
        (
            {"prompt": chat("hi"), "completion": chat("", "the end")[1:]},
            {"train_data_columns": ["prompt", "completion"]},
        ),
        ({"question": "hi", "answer": "the end"}, {"train_data_columns": ["question", "answer"]}),
        (
            {"q": "hi"},
            {
                "formatting_func_path": f"{__name__}.to_messages",
                "formatting_func_kwargs": {"reply": "the end"},
            },
        ),
    ):
        [batch] = load(
            write(tmp_path / "a.jsonl", [record]),
            **keys | more | {"sft_train_on_completion_only": False},
        )
        assert documents_of([batch]) == [expected]
        assert (batch["targets_segmentation"] > 0).sum() == len(expected) - 1


def to_messages(record, reply):
    return {"messages": chat(record["q"], reply)}


@pytest.mark.parametrize("tokenizer", ["ours", "qwen3"])
def test_tokens_equal_those_of_transformers(tmp_path, keys, tokenizer):
    transformers = pytest.importorskip(
        "transformers", reason="transformers comes with MaxText's environment"
    )
    if tokenizer == "qwen3":
        if not maxtext_folder():
            pytest.skip("The Qwen 3 tokenizer comes with MaxText.")
        keys["tokenizer_path"] = str(maxtext_folder() / "assets" / "tokenizers" / "qwen3-tokenizer")
    theirs = transformers.AutoTokenizer.from_pretrained(keys["tokenizer_path"])
    batches = load(
        write(tmp_path / "a.jsonl", [{"messages": messages} for messages in CHATS]), **keys
    )
    expected = [
        tuple(theirs.apply_chat_template(messages, return_dict=True)["input_ids"])
        for messages in CHATS
    ]
    assert sorted(documents_of(batches)) == sorted(expected)
    replies = [
        [m["content"].strip() for m in messages if m["role"] == "assistant"] for messages in CHATS
    ]
    found = [
        [text.removesuffix("<|im_end|>").strip() for text in texts]
        for texts in learnt_stretches(batches, theirs.decode)
    ]
    assert sorted(found) == sorted(replies)


def test_packed_conversations_resume_exactly(tmp_path, keys, small_windows):
    records = [{"messages": chat(text, text[::-1])} for text in data.text_documents(100, longest=5)]
    files = write(tmp_path / "a.jsonl", records)
    assert (
        len(set(documents_of(check_resume_at_every_step(lambda: iterator(files, **keys))))) == 100
    )


@pytest.mark.parametrize(
    ("record", "more", "message"),
    [
        (CHATS[0], {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        (CHATS[0], {"chat_template": "{{ messages.pop() }}"}, "unsafe"),
        (CHATS[0], {"chat_template": "{% if %}"}, "chat template fails"),
        (CHATS[0], {"chat_template_path": "gone.jinja"}, "gone.jinja"),
        (
            CHATS[0],
            {
                "chat_template": "{{ raise_exception('no system') if messages | length > 2 "
                "else messages[1].content }}"
            },
            "line 1.*no system",
        ),
        (CHATS[0], {"train_data_columns": ["a", "b"]}, "use_sft needs"),
        (CHATS[0], {"formatting_func_path": "no.such"}, "cannot import"),
        ([{"speaker": "gpt", "value": "hi"}], {}, "no list of messages"),
        (chat("only a question"), {}, "no message with the role 'assistant'"),
    ],
)
def test_a_bad_template_or_conversation_is_named(tmp_path, keys, record, more, message):
    with pytest.raises((ip.ConfigError, ip.DataError), match=message):
        load(write(tmp_path / "a.jsonl", [{"messages": record}]), **keys | more)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [1, 2, 0, 4], "chosen": [5], "rejected": [6, 0, 7, 8, 9]},
        {"chosen": [1, 2, 0, 4, 5], "rejected": [1, 2, 0, 4, 6, 0, 7, 8, 9]},
    ],
)
def test_dpo_has_maxtexts_columns_with_masks_from_lengths(tmp_path, record):
    keys = {
        "use_dpo": True,
        "packing": False,
        "max_target_length": 7,
        "long_records": "truncate",
        "global_batch_size": 1,
        "train_data_columns": list(record),
    }
    files = write(tmp_path / "a.parquet", [record])
    train = iterator(files, **keys)
    assert {name: column[0].tolist() for name, column in take(train)[0].items()} == {
        "prompt_ids": [2, 0, 4],
        "prompt_mask": [1, 1, 1],
        "chosen_ids": [5, 0, 0, 0],
        "chosen_mask": [1, 0, 0, 0],
        "rejected_ids": [6, 0, 7, 8],
        "rejected_mask": [1, 1, 1, 1],
    }
    assert (train.stats()["tokens"], train.stats()["tokens_truncated"]) == (8, 2)
    [batch] = load(files, dpo={"max_prompt_length": 6}, **keys)
    assert (batch["prompt_ids"].tolist(), batch["prompt_mask"].tolist()) == (
        [[0, 0, 1, 2, 0, 4]],
        [[0, 0, 1, 1, 1, 1]],
    )


def test_dpo_pairs_of_text_resume_exactly(tmp_path, sentencepiece_model, small_windows):
    records = [
        {"p": text, "c": "river", "r": "stone"} for text in data.text_documents(60, longest=2)
    ]
    keys = {
        "use_dpo": True,
        "packing": False,
        "train_data_columns": ["p", "c", "r"],
        "tokenizer_path": sentencepiece_model,
    }
    files = write(tmp_path / "a.jsonl", records)
    batches = check_resume_at_every_step(lambda: iterator(files, **keys))
    assert len({tuple(row) for batch in batches for row in batch["prompt_ids"] if row.any()}) == 60
