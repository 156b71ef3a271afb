import dataclasses
import re
from pathlib import Path

import pytest
import yaml

import input_pipeline as ip
from input_pipeline._src.config.batch_sizes import batching_of, sizes_of
from input_pipeline._src.config.sources import sources_of
from input_pipeline._src.stream import choose_readers
from tests.support.data import write
from tests.support.loading import DEFAULTS, config_for, documents_of, iterator, take

CONFIGS = Path(__file__).parents[2] / "configs"


def test_base_yml_has_every_key_with_its_default():
    assert set(yaml.safe_load((CONFIGS / "base.yml").read_text())) == set(ip.Config.model_fields)
    assert dict(ip.load_config(CONFIGS / "base.yml")) == dict(ip.Config())


def test_later_layers_win_and_mappings_merge(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "tiny.yml").write_text("packing: false\nbase_emb_dim: 64")
    (tmp_path / "parent.yml").write_text(
        "base_config: base.yml\nnum_epoch: 2\nsteps: 5\ndpo: {algo: dpo}\nroot: /a"
    )
    (tmp_path / "child.yml").write_text(
        "base_config: parent.yml\nsteps: 6\nmodel_name: tiny\npacking: true\n"
        "weight_dtype: float32\n"
        "tokenizer_path: ${root}/t.model\nhf_name: None\ntrain_data_columns: body"
    )
    monkeypatch.setenv("M_ADD_BOS", "no")
    config = ip.load_config(
        tmp_path / "child.yml", "dpo.max_prompt_length=9", "root=/b", data_shuffle_seed=4
    )
    assert (config.num_epoch, config.steps, config.packing, config.add_bos) == (2, 6, False, False)
    assert config.dpo == {"algo": "dpo", "max_prompt_length": 9}
    assert (config.tokenizer_path, config.hf_name, config.train_data_columns) == (
        "/b/t.model",
        "",
        ["body"],
    )
    assert (config.base_emb_dim, config.data_shuffle_seed) == (64, 4)
    with pytest.raises(ip.ConfigError, match="override_model_config"):
        ip.load_config(tmp_path / "child.yml", "packing=true")
    with pytest.raises(ip.ConfigError, match="M_ADD_BOS"):
        ip.load_config("add_bos=true")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(tmp_path, encoding):
    (tmp_path / "a.yml").write_bytes("num_epoch: 3\r\n\r\nsteps: 4".encode(encoding))
    (tmp_path / "m.json").write_bytes(
        '{\r\n\t"é": {"path": "x", "weight": 1e-5}\r\n}'.encode(encoding)
    )
    config = ip.load_config(tmp_path / "a.yml", dataset_type="grain", mixture=tmp_path / "m.json")
    [source] = sources_of(config, train=True)
    assert (config.num_epoch, source.name, source.weight.at(0)) == (3, "é", 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_target_lenght: 8", "Did you mean 'max_target_length'"),
        ("grain_shards: 8", "'grain_shards' is not a key"),
        ("steps: 1\nsteps: 2", "'steps' is given twice"),
        ("base_config: a.yml", "circle"),
        ("base_config: gone.yml", "gone.yml"),
        ("steps: [1", "line 1 is not valid YAML"),
        ("- 1", "holds a list"),
        ("steps: ${nothing}", "refers to"),
        ("num_epoch: 0", "num_epoch=0"),
        ("per_device_batch_size: .nan", "finite"),
        ("stop_criterion: cycle_forevr", "Did you mean 'cycle_forever'"),
        ("{grain_train_files: a, dataset_type: synthetic}", "Set dataset_type=grain"),
        ("{hf_path: a/b, dataset_type: synthetic}", "Set dataset_type=hf"),
        ("{hf_path: a/b, grain_train_files: a}", "Set dataset_type="),
        ("filters: [[score, '>', 1]]", "Did you mean 'train_filters'"),
        ("exclude: {column: id, values: a.txt}", "Did you mean 'train_exclude'"),
        ("use_audio: true", "use_audio=True is not supported"),
        ("colocated_python_data_input: true", "colocated_python_data_input"),
        ("dataset_type: jsonl", "jsonl is not supported"),
        ("sa_ignore_segment_ids: true", "packing=false"),
        ("{use_dpo: true, packing: true}", "packing=false"),
        ("{global_batch_size: 6, gradient_accumulation_steps: 4}", "multiple of"),
        ("{end_of_data: stop_first, stop_criterion: cycle_forever}", "stop_first needs"),
        ("{num_epoch: 2, stop_criterion: cycle_forever}", "Remove one"),
        ("{generate_padding_batch_eval: true, eval_interval: 1}", "eval_steps"),
        ("skip_steps: [[5, 3]]", "backwards"),
    ],
)
def test_a_bad_file_is_refused_with_the_key_and_the_fix(tmp_path, text, message):
    (tmp_path / "a.yml").write_text(text)
    with pytest.raises(ip.ConfigError, match=message):
        ip.load_config(tmp_path / "a.yml")


def test_an_argument_must_be_a_known_key():
    assert (
        ip.load_config("run_name=a", "grain_worker_count=4", "ici_model_parallelism=2").run_name
        == "a"
    )
    with pytest.raises(ip.ConfigError, match="'shuffle' is not a key"):
        ip.Config(shuffle=False)
    with pytest.raises(ip.ConfigError, match="not key=value"):
        ip.load_config("steps=1", "packing")


def test_keys_that_would_have_no_effect_do_not_pass_silently(tmp_path, caplog):
    (tmp_path / "a.yml").write_text("global_batch_size: 8\nmax_seq_length: 5")
    with pytest.raises(ip.ConfigError, match="global_batch_size=null"):
        ip.load_config(tmp_path / "a.yml", "per_device_batch_size=2")
    config = ip.load_config(tmp_path / "a.yml", "per_device_batch_size=2", "global_batch_size=null")
    assert "Did you mean 'max_target_length'" in caplog.text
    with pytest.raises(ip.ConfigError, match="cannot be changed"):
        config.steps = 1


def test_a_token_is_in_no_text(tmp_path):
    config = ip.load_config("hf_access_token=sesame")
    assert "sesame" not in repr(config_for("sftp://me:sesame@host/a"))
    assert config.hf_access_token.get_secret_value() == "sesame"
    assert "sesame" not in f"{config} {config!r} {config.model_dump()}"
    (tmp_path / "a.yml").write_text("hf_access_token: 'sesame\nsteps: 1")
    with pytest.raises(ip.ConfigError) as error:
        ip.load_config(tmp_path / "a.yml")
    assert "sesame" not in str(error.value)


def weights(step=0, **keys):
    return {
        source.name: source.weight.at(step) for source in sources_of(config_for(**keys), train=True)
    }


def test_maxtexts_mixture_keys_name_their_sources(tmp_path):
    assert weights(files="gs://b/web/*.ar,0.3; gs://b/code/*.ar,0.7") == {
        "web/*.ar": 0.3,
        "code/*.ar": 0.7,
    }
    (tmp_path / "m.json").write_text('{"a": {"path": "x", "weight": 2}}')
    assert weights(files="unused", grain_train_mixture_config_path=tmp_path / "m.json") == {"a": 2}


def test_weights_move_in_steps_or_lines():
    mixture = {"a": {"path": "x", "weight": {10: 1, 20: 3}}}
    assert [weights(step, mixture=mixture)["a"] for step in (0, 19, 20, 99)] == [1, 1, 3, 3]
    assert [
        weights(step, mixture=mixture, mixture_interpolation="linear")["a"] for step in (10, 15, 20)
    ] == [1, 2, 3]


def test_nested_weights_and_repetitions_multiply():
    inner = {"x": {"path": "x", "weight": 3}, "y": {"path": "y", "weight": 1}}
    mixture = {"a": {"path": "a", "weight": 0.5}, "g": {"weight": 0.5, "mixture": inner}}
    assert weights(mixture=mixture) == {"a": 0.5, "g/x": 0.375, "g/y": 0.125}
    mixture = {
        "a": "a",
        "g": {"repetitions": 2, "mixture": {"x": {"path": "x", "repetitions": 0.7}, "y": "y"}},
    }
    assert [
        float(source.repetitions) for source in sources_of(config_for(mixture=mixture), True)
    ] == [1, 1.4, 2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"weight": -1}, r"mixture.b.weight=-1"),
        ({"weight": "heavy"}, "must be a number"),
        ({"weight": float("nan")}, "must be a number"),
        ({"weight": float("inf")}, "must be a number"),
        ({"weight": {"0:1": None}}, "a space after each colon"),
        ({"weight": True}, "must be a number"),
        ({"weight": 0}, "Every weight of mixture is 0 at step 5"),
        ({"weight": {5: 1, 2: 1}}, "rising order"),
        ({"weight": {0.5: 1}}, "whole numbers"),
        ({"weight": lambda step: -1}, r"mixture.b.weight\(0\)=-1"),
        ({"weight": lambda step: 1 / step}, "ZeroDivisionError"),
        ({"repetitions": 2}, "both weights and repetitions"),
        ({"wieght": 1}, "Did you mean 'weight'"),
        ({"weight": 1, "format": "xml"}, "must be one of"),
        (
            {"weight": 1, "columns": ["a", 1]},
            r"columns=\['a', 1\], but it must be a name or a list of names",
        ),
        ({}, "mixture.b has no weight"),
    ],
)
def test_a_bad_mixture_is_refused(entry, message):
    with pytest.raises(ip.ConfigError, match=message):
        weights(mixture={"a": {"path": "a", "weight": {0: 1, 5: 0}}, "b": {"path": "b", **entry}})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"files": "a,1;a,2"}, "same name"),
        ({"files": "a,1;b"}, "pattern,weight"),
        ({"files": "a", "mixture": {"b": "b"}}, "both name the data"),
        (
            {"mixture": {"a": {"path": "a", "repetitions": 2}}, "num_epoch": 2},
            "num_epoch=2 is for weights",
        ),
        (
            {"mixture": {"a": {"path": "a", "repetitions": 2}}, "stop_criterion": "cycle_forever"},
            "is for weights",
        ),
        ({"mixture": {"a": None}}, "at least one source"),
        ({}, "Set grain_train_files"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, message):
    with pytest.raises(ip.ConfigError, match=message):
        weights(**keys)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((12, -1, 8, 1), (96, 96, 96)),
        ((2, 4, 8, 3), (192, 48, 16)),
        ((0.25, -1, 8, 1), (8, 2, 2)),
        ((0.5, 2, 8, 2), (32, 8, 4)),
        ((4, 0.5, 8, 1), (16, 32, 32)),
    ],
)
def test_batch_sizes_follow_maxtext(arguments, expected):
    assert ip.calculate_global_batch_sizes(*arguments) == expected


def test_a_batch_of_no_rows_is_refused():
    with pytest.raises(ip.ConfigError, match="less than one row"):
        ip.calculate_global_batch_sizes(0.1, -1, 4, 1)


def test_global_batch_size_holds_on_any_number_of_devices():
    for devices in range(1, 200):
        for rows in (2, 6, 58, 1024):
            config = ip.Config(global_batch_size=rows, gradient_accumulation_steps=2)
            assert sizes_of(config, devices, train=True).global_batch_size_to_train_on == rows
            assert sizes_of(config, devices, train=False).global_batch_size_to_train_on == rows // 2


def test_ramp_up_stages_each_use_their_share_of_the_samples():
    keys = {
        "enable_rampup_batch_size": True,
        "per_device_batch_size_start": 2,
        "global_rampup_samples": 50,
    }
    batching = batching_of(ip.Config(per_device_batch_size=6, **keys), devices=4, train=True)
    assert [batching.rows_at(step) for step in range(8)] == [8, 8, 8, 8, 16, 16, 24, 24]
    with pytest.raises(ip.ConfigError, match="whole steps"):
        batching_of(ip.Config(per_device_batch_size=5, **keys), devices=4, train=True)


def test_readers_are_spread_over_hosts_and_slices():
    assert choose_readers([0] * 4, -1) == choose_readers([0] * 4, 0.5) == [0, 1, 2, 3]
    assert choose_readers([0] * 3, 8) == [0]
    assert choose_readers([0] * 7, 2) == [0, 2, 4]
    slices = [host % 8 for host in range(4096)]
    readers = choose_readers(slices, 64)
    assert sorted(slices[host] for host in readers) == sorted(list(range(8)) * 8)


def test_an_override_merges_into_a_config_however_its_mixture_is_written(tmp_path):
    (tmp_path / "m.yml").write_text("a: x\nb: {path: y, weight: 1}")
    for mixture in ({"a": {"path": "x"}, "b": {"path": "y", "weight": 1}}, tmp_path / "m.yml"):
        config = ip.load_config(config_for(mixture=mixture), "mixture.a.weight=2")
        assert {s.name: (s.paths, s.weight.at(0)) for s in sources_of(config, True)} == {
            "a": (("x",), 2),
            "b": (("y",), 1),
        }
    assert (
        ip.load_config(ip.Config(dpo={"algo": "dpo"}), dpo={"max_prompt_length": 4}).dpo["algo"]
        == "dpo"
    )
    with pytest.raises(ip.ConfigError, match="global_batch_size=null"):
        ip.load_config(config, per_device_batch_size=2)


BOMBS = {
    "anchors": "a0: &a0 [x, x]\n"
    + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
    "merges": "a0: &a0 {x: 1}\n"
    + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)),
    "a circle": "a: &a [*a, *a]",
    "deep yaml": "a: " + "[" * 5000 + "]" * 5000,
    "deep json": '{"a": ' + "[" * 500 + "]" * 500 + "}",
    "deep anchors": "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(900)),
    "references": "a0: xxxx\n"
    + "".join(f"a{i + 1}: " + f"${{a{i}}}" * 10 + "\n" for i in range(18)),
    "size": "#" * (17 << 20),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_config_past_a_limit_is_refused(tmp_path, name):
    (tmp_path / "a.yml").write_text(BOMBS[name])
    with pytest.raises(ip.ConfigError, match="the limit"):
        ip.load_config(tmp_path / "a.yml")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"mixture": {"a": {"path": "a.jsonl", "split": "dev[:90%]"}}},
            r"mixture\.a\.split=.*no effect on files",
        ),
        ({"mixture": {"a": {"path": "a", "split": "test"}}}, "no effect on files"),
        ({"mixture": {"a": {"path": "a", "hf_name": "en"}}}, r"mixture\.a\.hf_name"),
        (
            {"mixture": {"a": {"path": "a", "dataset_type": "tfds", "format": "jsonl"}}},
            "no effect on tfds",
        ),
        ({"mixture": {"a": {"path": ["a", "b"], "dataset_type": "hf"}}}, "is a list"),
        (
            {"mixture": {"g": {"mixture": {"a": "a"}, "split": "train[:9]"}}},
            "not one slice in percent",
        ),
        (
            {"files": "a.jsonl", "train_split": "train[:10%]+train[90%:]"},
            "not one slice in percent",
        ),
        (
            {
                "dataset_type": "hf",
                "hf_path": "json",
                "hf_train_files": "a",
                "train_split": "train[5:]",
            },
            "not one slice",
        ),
        ({"files": "a", "dpo": {"max_prompt_len": 5}}, "Did you mean 'max_prompt_length'"),
    ],
)
def test_a_key_that_would_choose_other_data_is_not_ignored(keys, message):
    with pytest.raises(ip.ConfigError, match=message):
        weights(**keys)


def test_keys_that_the_rest_of_the_config_leaves_idle_are_warned_of(tmp_path, caplog):
    files = write(tmp_path / "a.jsonl", [[1]])
    iterator(files)
    assert caplog.text == ""
    idle = {"hf_path": "a/b", "train_split": "test", "token_dtype": "uint16", "chat_template": "x"}
    idle |= {"grain_eval_files": files, "global_rampup_samples": 9, "dpo": {"max_prompt_length": 3}}
    iterator(files, **idle)
    assert sorted(re.findall(r"(\w+) is set, but has no effect", caplog.text)) == sorted(idle)
    iterator(files, grain_eval_files=files, eval_interval=1)
    assert "gives evaluation the same data as training has" in caplog.text


def test_synthetic_data_that_is_asked_for_runs_beside_a_dataset_path():
    config = ip.load_config(
        CONFIGS / "base.yml",
        "dataset_type=synthetic",
        "dataset_path=gs://data",
        "max_target_length=8",
    )
    assert next(ip.create_data_iterator(config, ip.create_mesh(config))[0])["inputs"].shape == (
        48,
        8,
    )
    with pytest.raises(ip.ConfigError, match="Set dataset_type=tfds"):
        ip.load_config(CONFIGS / "base.yml", "dataset_path=gs://data")


def test_only_a_vocab_size_that_the_user_set_binds_the_ids(tmp_path):
    keys = DEFAULTS | {"grain_train_files": write(tmp_path / "a.jsonl", [[1, 2], [3, 40000]])}

    def documents(config):
        return sorted(
            documents_of(take(ip.create_data_iterator(config, ip.create_mesh(config))[0]))
        )

    unset = ip.load_config(CONFIGS / "base.yml", **keys)
    for config in (unset, ip.load_config(unset, steps=1), ip.load_config(unset, vocab_size=40001)):
        assert documents(config) == [(1, 2), (3, 40000)]
    for size in (32000, 40000):
        with pytest.raises(
            ip.ConfigError, match=f"a.jsonl, line 2, has the id 40000, but vocab_size={size}"
        ):
            documents(
                ip.load_config(CONFIGS / "base.yml", vocab_size=size, max_bad_records=5, **keys)
            )


@pytest.mark.parametrize(
    "default", ["~/x.jsonl", "part-[0-3]", "gs://b/date=2024/*", "a,0.3;b,0.7", "1.10", ""]
)
def test_the_default_of_a_variable_is_taken_as_it_is_written(default):
    assert ip.load_config(run_name=f"${{oc.env:NOT_SET,{default}}}").run_name == default


def test_a_reference_leaves_the_objects_beside_it_alone():
    transform = dataclasses.make_dataclass("Scale", ["by"], namespace={"map": print})(2)
    mixture = {"a": {"path": "${run_name}/a", "transforms": [transform]}}
    [source] = sources_of(
        ip.load_config(dataset_type="grain", run_name="x", mixture=mixture), train=True
    )
    assert (source.paths, source.transforms) == (("x/a",), (transform,))


def test_idle_keys_are_warned_of_with_synthetic_data_too(caplog):
    iterator(dataset_type="synthetic", dataset_name="x")
    assert "dataset_name is set, but has no effect" in caplog.text
