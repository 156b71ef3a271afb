"""Writes the config that trains on prepared data.

It is the config that was prepared, without the keys whose work is done, and with the folders in
the place of the files.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from ..base import ConfigError, Json, redact
from ..config import (
    USE_TRUNCATION,
    Config,
    FileOptions,
    Keys,
    maxtext_folder,
    merge,
    read_chain,
    split_arguments,
    yaml_files,
)
from ..config.references import keys_behind, resolve_references
from ..preparing import Preparation, write_small_file
from ..sources import PREPARED_CONFIG
from ..storage import Storage, is_remote, join_path, local_path

_HEADER = "# Written by `input-pipeline prepare`, which writes it anew each time that it runs.\n"
_BASE = "base.yml"

# The keys that name, choose or render records. The prepared data has their effect in it.
_SPENT_KEYS = re.compile(
    r"""
    dataset_(type|path|name)|eval_dataset_name|(train|eval)_split|hf_(path|name|data_dir|eval_split)
    |(grain|hf)_(train|eval)_files|grain_file_type|grain_train_mixture_config_path|mixture|eval_sets
    |(train|eval)_(data_columns|transforms|filters)|tokenize_(train|eval)_data|train_exclude|holdout
    |chat_template(_path|_kwargs)?|chat_ignore|formatting_func_(path|kwargs)
    |(train|eval)_image_column
    """,
    re.VERBOSE,
)
_SPENT_SOURCE_KEYS = {
    *("path", "mixture", "dataset_type", "format", "split", "hf_name", "hf_data_dir"),
    *FileOptions._fields,
    *("columns", "tokenize", "transforms", "filters", "exclude", "holdout"),
    *("min_tokens", "max_tokens"),
}
_SHARE_KEYS = ("weight", "repetitions")
_SECRET_NAME = re.compile(
    r"(?i)(.*[_-])?(token|secret|passw(or)?d|(api_?)?key|credentials?|auth(orization)?)"
)


class ConfigFile(NamedTuple):
    path: str
    secret_keys: list[str]  # those that were left out of it


def check_config_file(storage: Storage, output: str) -> None:
    """Refuses a folder that a config cannot name, or whose config `prepare` did not write."""
    special = re.search(r"[*?[]|\$\{", output)
    if special:
        raise ConfigError(
            f"--output {output} has {special[0]!r}, which would have another meaning in the "
            "config that names it. Choose another folder."
        )
    path = join_path(output, PREPARED_CONFIG)
    stored = storage.read_if_there(path)
    if stored is not None and not stored.startswith(_HEADER.encode()):
        raise ConfigError(
            f"{output} already holds a {PREPARED_CONFIG} that `prepare` did not write. "
            "Give --output an empty folder."
        )


def write_config_file(
    config: Config, arguments: Sequence[str], preparations: Sequence[Preparation], output: str
) -> ConfigFile:
    """Writes the config for these sources. `arguments` are those that `config` was loaded from."""
    trained = [each for each in preparations if each.source.settings.is_training]
    evaluated = [each for each in preparations if not each.source.settings.is_training]
    written = _written_keys(arguments)
    others = _other_keys(config, written, trained[0].encoder.maker.task.inputs.tokenizer.revision)

    keys: Keys = {}
    if _may_name_base(arguments, output):
        keys["base_config"] = _BASE
        others = _without_those_of_base(others)
    keys["dataset_type"] = "grain"
    keys |= _training_keys(config, trained)
    keys |= _evaluation_keys(config, trained, evaluated)
    if len(evaluated) > 1:  # Evaluation would otherwise follow training's unit.
        keys["eval_mixture_unit"] = evaluated[0].source.settings.schedule.unit
    secret_keys = _secret_keys(others, written)
    keys |= _without(others, [*keys, *secret_keys])

    text = _HEADER + yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, width=100)
    path = join_path(output, PREPARED_CONFIG)
    write_small_file(trained[0].storage, path, text.encode())
    return ConfigFile(path=path, secret_keys=secret_keys)


def _training_keys(config: Config, trained: Sequence[Preparation]) -> Keys:
    keys: Keys = {}
    mixture = _mixture(config.mixture or config.grain_train_mixture_config_path, trained)
    if _is_one_path(mixture, "train"):
        keys["grain_train_files"] = mixture["train"]["path"]
    else:
        keys["mixture"] = mixture
    settings = trained[0].source.settings
    if len(trained) > 1:  # Its default depends on the key that names the sources.
        keys["mixture_unit"] = settings.schedule.unit
    if settings.task.extra_columns:
        keys["extra_columns"] = dict(settings.task.extra_columns)
    return keys


def _evaluation_keys(
    config: Config, trained: Sequence[Preparation], evaluated: Sequence[Preparation]
) -> Keys:
    if not evaluated:
        return {}
    if not evaluated[0].source.spec.is_held_out:
        sets = _mixture(config.eval_sets, evaluated)
        if _is_one_path(sets, "eval"):
            return {"grain_eval_files": sets["eval"]["path"]}
        return {"eval_sets": sets}

    # A held-out part has the keys of its source, but each counts alike.
    mixture = _mixture(config.mixture or config.grain_train_mixture_config_path, trained)
    inherited = dict(_sources_in(mixture, prefix="", inherited={}))
    sets = {}
    for each in evaluated:
        keys = inherited[each.source.spec.name]
        sets[each.source.spec.name] = _without(keys, _SHARE_KEYS) | {"path": each.folder}
    if config.eval_filters and config.eval_filters != config.train_filters:
        return {"eval_sets": sets}
    # On the text, a later filter for training would hold for the held-out parts too.
    return {"eval_sets": sets, "train_filters": [], "eval_filters": "${train_filters}"}


def _mixture(entries: Json, preparations: Sequence[Preparation]) -> Keys:
    """Returns a mixture of these folders. `entries` is the one that named their sources, if any."""
    by_name = {each.source.spec.name: each for each in preparations}
    if entries:
        return _with_folders(entries, by_name, prefix="")
    mixture = {name: _source_keys(each) for name, each in by_name.items()}
    if len(mixture) > 1:
        for name, each in by_name.items():
            weight = each.source.spec.weight
            assert weight is not None
            mixture[name]["weight"] = weight.at(0)
    return mixture


def _with_folders(entries: Json, by_name: Mapping[str, Preparation], prefix: str) -> Keys:
    """Copies a mixture with its groups and weights, and gives each source its folder."""
    if isinstance(entries, str):
        entries = yaml_files.read(entries, "mixture", at=("mixture",))
    mixture = {}
    for name, entry in entries.items():
        if entry is None:
            continue
        if not isinstance(entry, Mapping):
            entry = {"path": entry}
        own = _without(entry, _SPENT_SOURCE_KEYS)
        if "mixture" in entry:
            members = _with_folders(entry["mixture"], by_name, prefix=f"{prefix}{name}/")
            mixture[name] = own | {"mixture": members}
        else:
            mixture[name] = _source_keys(by_name[f"{prefix}{name}"]) | own
    return mixture


def _source_keys(preparation: Preparation) -> Keys:
    source = preparation.source
    keys = {"path": preparation.folder}
    if source.spec.long_records == USE_TRUNCATION and source.long_records != "truncate":
        # use_truncation spares concatenated ids, but takes prepared data for text.
        keys["long_records"] = source.long_records
    return keys


def _sources_in(mixture: Keys, prefix: str, inherited: Keys) -> Iterator[tuple[str, Keys]]:
    """Yields each source's name and keys, with those that it has from its groups."""
    for name, entry in mixture.items():
        keys = inherited | _without(entry, ["mixture"])
        if "mixture" in entry:
            yield from _sources_in(entry["mixture"], f"{prefix}{name}/", keys)
        else:
            yield f"{prefix}{name}", keys


def _is_one_path(mixture: Keys, name: str) -> bool:
    """Whether MaxText's key for files can say the same. It gives `,` and `;` a meaning."""
    if list(mixture) != [name] or list(mixture[name]) != ["path"]:
        return False
    return not re.search("[,;]", mixture[name]["path"])


def _written_keys(arguments: Sequence[str]) -> Keys:
    """Returns the keys with their `${...}` references still in them."""
    path, written = split_arguments(arguments)
    if path:
        return merge(read_chain(path), written)
    return written


def _other_keys(config: Config, written: Keys, tokenizer_revision: str) -> Keys:
    """Returns the keys that are set and still have work to do, the trainer's among them."""
    keys = {}
    for key, value in config:
        if key not in config.model_fields_set or _SPENT_KEYS.fullmatch(key):
            continue
        keys[key] = value
        if key == "tokenizer_path":
            keys[key] = _pinned_tokenizer(value, tokenizer_revision)
        if key == "hf_access_token":
            keys[key] = value.get_secret_value()
        if _comes_from_a_variable(key, written):
            keys[key] = written[key]  # The variable may hold a secret, whatever the key is called.
    return keys


def _comes_from_a_variable(key: str, written: Keys) -> bool:
    """Tells whether a key of the trainer's takes an environment variable, by way of such keys."""
    trainers = _without(written, Config.model_fields)
    return any("${oc.env:" in str(trainers.get(each)) for each in keys_behind(key, trainers))


def _secret_keys(keys: Keys, written: Keys) -> list[str]:
    """Lists the keys that hold a secret, and those that refer to one of them."""
    holders = {key for key, value in keys.items() if _holds_secret(key, value)}
    return [key for key in keys if holders & keys_behind(key, written)]


def _pinned_tokenizer(path: str, revision: str) -> str:
    """Returns a name that finds the same tokenizer from any folder, and at any later time."""
    if revision:
        return f"{path.partition('@')[0]}@{revision}"
    if path and os.path.exists(local_path(path)):
        return os.path.abspath(local_path(path))
    return path


def _holds_secret(name: object, value: Json) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_secret(*item) for item in value.items())
    if isinstance(value, list | tuple):
        return any(_holds_secret(name, item) for item in value)
    if not isinstance(value, str) or not value or re.fullmatch(r"\$\{oc\.env:\w+\}", value):
        return False
    words = value.split()  # `redact` would also change the line breaks between them.
    return bool(_SECRET_NAME.fullmatch(str(name))) or redact(" ".join(words)).split() != words


def _may_name_base(arguments: Sequence[str], output: str) -> bool:
    """Whether to write `base_config: base.yml`, which MaxText's trainers need.

    A file of that name near the output would be taken for it, and might name the text again.
    """
    if any((folder / _BASE).exists() for folder in (Path(output), Path(output).parent)):
        return False
    path, _ = split_arguments(arguments)
    if not path or Path(path).name == _BASE:
        return True
    is_among_maxtexts = not is_remote(path) and not Path(path).exists()
    return is_among_maxtexts or "base_config" in yaml_files.read(path, "config")


def _without_those_of_base(keys: Keys) -> Keys:
    """Leaves out the hundreds of keys that only repeat MaxText's base.yml."""
    folder = maxtext_folder()
    if folder is None:
        return keys
    base = resolve_references(read_chain(str(folder / "configs" / _BASE)))
    defaults = dict(Config())
    defaults["hf_access_token"] = ""

    def is_repeated(key: str, value: Json) -> bool:
        # One of our keys must have the same value on a machine without MaxText.
        return key in base and value == base[key] and value == defaults.get(key, value)

    return {key: value for key, value in keys.items() if not is_repeated(key, value)}


def _without(keys: Mapping[str, Json], names: Collection[str]) -> Keys:
    return {key: value for key, value in keys.items() if key not in names}
