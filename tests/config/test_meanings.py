"""Words stay as written, keys follow from others, and none that chooses data is ignored."""

import types
from pathlib import Path

import pytest

import input_pipeline as ip
from input_pipeline._src.config import resolve, sources_of
from tests.support import data
from tests.support.loading import config_for, documents_of, load

BASE = Path(__file__).parents[2] / "configs" / "base.yml"
WORDS = [
    "no",
    "Off",
    "true",
    "1.10",
    "010",
    "0x1f",
    "1_000",
    "1e3",
    "2024-01-02",
    "12:30",
    ".inf",
    "0",
]


@pytest.mark.parametrize("word", WORDS)
def test_a_word_in_a_key_for_text_stays_as_it_is_written(tmp_path, word):
    lines = [f"{key}: {word}" for key in ("hf_path", "hf_data_dir", "hf_train_files")]
    (tmp_path / "a.yml").write_text(
        "\n".join([*lines, f"train_data_columns: [{word}]", "add_bos: no"])
    )
    arguments = [line.replace(": ", "=") for line in lines] + [
        f"train_data_columns={word}",
        "add_bos=no",
    ]
    for config in (ip.load_config(tmp_path / "a.yml"), ip.load_config(*arguments)):
        [source] = sources_of(config, train=True)
        assert source.paths == source.hf_files == source.columns == (word,)
        assert source.hf_data_dir == word and config.add_bos is False


@pytest.mark.parametrize("word", WORDS)
def test_a_word_in_a_source_stays_as_it_is_written(tmp_path, word):
    keys = dict.fromkeys(
        ("path", "hf_name", "hf_data_dir", "split", "columns", "exclude.column"), word
    )
    keys |= {"exclude.values": word, "dataset_type": "hf", "tokenize": "no"}
    plain = ", ".join(f"{key}: {value}" for key, value in keys.items() if "." not in key)
    mixture = (
        f"{{g: {{mixture: {{{word}: {{{plain}, exclude: {{column: {word}, values: {word}}}}}}}}}}}"
    )
    (tmp_path / "mixture.yml").write_text(mixture)
    (tmp_path / "a.yml").write_text(f"mixture: {mixture}")
    configs = [ip.load_config(tmp_path / "a.yml"), ip.Config(mixture=tmp_path / "mixture.yml")]
    configs.append(ip.load_config(f"mixture={mixture}"))
    if not set(word) & set(".:"):  # An argument cannot name such a source.
        configs.append(
            ip.load_config(
                *(f"mixture.g.mixture.{word}.{key}={value}" for key, value in keys.items())
            )
        )
    for config in configs:
        [source] = sources_of(config, train=True)
        assert (source.name, source.tokenize) == (f"g/{word}", False)
        texts = {*source.paths, *source.columns, source.hf_name, source.hf_data_dir, source.split}
        assert texts | set(source.exclusions[0][:2]) == {word}


def test_an_anchor_is_text_only_where_text_belongs(tmp_path):
    (tmp_path / "a.yml").write_text(
        "add_bos: &a no\nhf_name: *a\nb: &b {path: 010}\nmixture: {x: {<<: *b}}"
    )
    config = ip.load_config(tmp_path / "a.yml")
    assert (config.add_bos, config.hf_name, config.mixture) == (False, "no", {"x": {"path": "010"}})


@pytest.mark.parametrize(
    "text",
    [
        "lang: no\nhf_data_dir: ${lang}",
        "lang: no\nhf_data_dir: data/${lang}",
        '{"hf_name": 1.10}',
        '{"mixture": {"a": {"path": "a", "dataset_type": "hf", "hf_data_dir": false}}}',
    ],
)
def test_a_word_whose_spelling_is_lost_is_refused(tmp_path, text):
    (tmp_path / "a.yml").write_text(text)
    with pytest.raises(ip.ConfigError, match="in quotes"):
        sources_of(ip.load_config(tmp_path / "a.yml"), train=True)


def test_none_is_null_only_as_the_whole_value_of_a_key_or_source():
    kept = {
        "chat_template_kwargs": {"reasoning_effort": "none"},
        "formatting_func_kwargs": {"a": ["None"]},
    }
    kept |= {"train_filters": [["license", "!=", "none"]], "train_data_columns": ["none"]}
    mixture = {"a": {"path": "a", "compression": "none", "exclude": "none"}, "b": "none"}
    config = ip.load_config("hf_name=none", "dpo.max_prompt_length=none", mixture=mixture, **kept)
    assert {key: getattr(config, key) for key in kept} == kept
    assert config.mixture == {"a": {"path": "a", "compression": "none", "exclude": None}, "b": None}
    assert (config.hf_name, config.dpo) == ("", {"max_prompt_length": None})


@pytest.mark.parametrize("first", [(), (BASE,)])
@pytest.mark.parametrize(
    ("argument", "key", "implied"),
    [
        ("grain_train_files=a", "dataset_type", "grain"),
        ("mixture.a=a", "dataset_type", "grain"),
        ("hf_path=a/b", "dataset_type", "hf"),
        ("olmo_index_path=a", "dataset_type", "olmo_grain"),
        ("use_dpo=true", "packing", False),
        ("use_multimodal=true", "packing", False),
    ],
)
def test_a_key_that_has_only_one_possible_value_need_not_be_set(first, argument, key, implied):
    assert getattr(ip.load_config(*first, argument), key) == implied


def test_an_implied_key_is_worked_out_again_when_the_config_changes():
    config = ip.load_config(
        ip.Config(grain_train_files="a", use_dpo=True), grain_train_files="", hf_path="a/b"
    )
    assert (config.dataset_type, config.packing) == ("hf", False)
    assert ip.load_config(config, use_dpo=False).packing


def test_a_name_on_the_hub_needs_no_tokenizer_type(tmp_path, gcs):
    files = data.write(tmp_path / "a.txt", ["some text"])
    folder = gcs.root / "hub" / "maker" / tmp_path.name / ("a" * 40)
    data.write_hf_tokenizer(folder)
    by_name = load(files, tokenizer_path=f"maker/{tmp_path.name}")
    assert documents_of(by_name) == documents_of(load(files, tokenizer_path=folder))


def test_the_defaults_in_maxtexts_config_object_do_not_count_as_set(caplog):
    listed = {
        "use_truncation": True,
        "mmap_eod_id": 0,
        "eval_data_columns": ["text"],
        "tokenize_eval_data": True,
    }
    own = {"grain_train_files": "a", "grain_eval_files": "b", "train_data_columns": ["ids"]}
    theirs = types.SimpleNamespace(dataset_type="grain", tokenize_train_data=False, **listed, **own)
    assert ip.load_config(theirs, long_records="drop").long_records == "drop" and not caplog.text
    settings = resolve(ip.load_config(theirs), train=False, devices=1)
    [source] = settings.sources
    assert (source.long_records, source.columns, source.tokenize) == (None, ("ids",), False)
    assert not settings.knows_eod_id and "long_records" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"files": "a", "dataset_type": "hf", "hf_path": "a/b"},
            "grain_train_files is set.*read hf_path",
        ),
        ({"files": "a", "hf_train_files": "b"}, "hf_train_files is set.*dataset_type=hf"),
        (
            {"dataset_type": "hf", "hf_path": "a/b", "grain_eval_files": "a"},
            "grain_eval_files is set",
        ),
        ({"files": "a", "olmo_index_path": "b"}, "olmo_index_path is set"),
        ({"files": "data/*", "train_split": "test"}, "train_split .* all of grain_train_files"),
        (
            {"mixture": {"g": {"split": "test[:5%]", "mixture": {"a": "a"}}}},
            "plain files have no splits",
        ),
        (
            {"dataset_type": "hf", "mixture": {"a": "a/b"}, "hf_data_dir": "en"},
            "hf_data_dir .* Move it",
        ),
        ({"files": "a.bin", "mmap_npy_split": "99,1"}, "all of it would train"),
        (
            {"dataset_type": "c4_mlperf", "dataset_path": "a", "train_data_columns": ["a", "b"]},
            "reads one column",
        ),
    ],
)
def test_a_key_is_refused_if_other_data_would_be_read_than_it_names(keys, message):
    with pytest.raises(ip.ConfigError, match=message):
        resolve(config_for(**keys), train="grain_eval_files" not in keys, devices=1)


@pytest.mark.parametrize(
    "keys",
    [
        {"files": "data/test-*", "train_split": "test"},
        {"files": "a", "hf_path": "a/b", "train_split": "sft"},
    ],
)
def test_a_split_that_the_paths_choose_or_that_belongs_to_a_replaced_data_set_is_harmless(keys):
    assert resolve(config_for(**keys), train=True, devices=1).sources[0].paths == (keys["files"],)


def test_a_bare_path_may_not_remove_the_other_keys_of_a_source(tmp_path):
    (tmp_path / "a.yml").write_text("mixture: {web: {path: a*, holdout: 0.01}, code: {path: c*}}")
    with pytest.raises(ip.ConfigError, match=r"would remove its holdout\. Give it as web\.path"):
        ip.load_config(tmp_path / "a.yml", "mixture.web=b*")
    config = ip.load_config(tmp_path / "a.yml", "mixture.web=none", "mixture.code=d*")
    assert config.mixture == {"web": None, "code": "d*"}


def test_a_variable_merges_and_may_name_the_model(tmp_path, monkeypatch):
    (tmp_path / "a.yml").write_text("chat_template_kwargs: {a: 1, b: 2}")
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "tiny.yml").write_text("vocab_size: 77")
    monkeypatch.setenv("M_CHAT_TEMPLATE_KWARGS", "{b: 3}")
    monkeypatch.setenv("M_MODEL_NAME", "tiny")
    config = ip.load_config(tmp_path / "a.yml")
    assert (config.chat_template_kwargs, config.vocab_size) == ({"a": 1, "b": 3}, 77)


def test_the_access_token_may_come_from_a_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "sesame")
    config = ip.load_config("hf_access_token=${oc.env:MY_TOKEN}")
    assert config.hf_access_token.get_secret_value() == "sesame"


def test_long_records_auto_contradicts_truncation_unless_base_yml_lists_it():
    with pytest.raises(ip.ConfigError, match="contradicts long_records=auto"):
        sources_of(config_for("a", long_records="auto", use_truncation=True), train=True)
    base = Path(__file__).parents[2] / "configs" / "base.yml"
    config = ip.load_config(base, "grain_train_files=a", "use_truncation=true")
    assert sources_of(config, train=True)[0].long_records == "use_truncation=true"


def test_weights_inside_a_group_do_not_change_the_groups_share():
    plain = {"mixture": {"x": "x", "y": "y"}}
    weighted = {"mixture": {"p": {"path": "p", "weight": 3}, "q": {"path": "q", "weight": 1}}}
    sources = sources_of(config_for(mixture={"a": plain, "b": weighted}), train=True)
    assert [source.weight.at(0) for source in sources] == [0.5, 0.5, 0.75, 0.25]


def test_hf_eval_split_is_not_ignored_for_a_set_on_the_hub():
    sets = {"a": {"path": "org/set", "dataset_type": "hf"}}
    config = config_for("a", eval_sets=sets, eval_interval=1, hf_eval_split="test")
    with pytest.raises(ip.ConfigError, match=r"would read 'validation'\. Set eval_split"):
        sources_of(config, train=False)


def test_a_formatting_function_that_no_task_calls_gets_a_warning(tmp_path, caplog):
    path = data.write(tmp_path / "a.jsonl", [[1, 2]])
    load(mixture={"a": {"path": path, "task": "pretrain"}}, formatting_func_path="json.loads")
    assert "formatting_func_path is set, but has no effect: no source has chats" in caplog.text


def test_no_error_shows_a_password():
    error = ip.ConfigError("The tokenizer https://me:sesame@host/a.model has no such token.")
    assert str(error) == "The tokenizer https://***@host/a.model has no such token."
