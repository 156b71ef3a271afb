"""Reads each layer of a config, and merges one onto another.

From the bottom up they are: a file's `base_config`, the file, the model's file, the arguments, and
the variables `M_<KEY>`.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..base import ConfigError, Json, redact
from . import yaml_files
from .keys import Config, Keys
from .other_keys import maxtext_folder
from .text_keys import MIXTURES

LISTED_DEFAULTS: Keys = {
    "use_truncation": True,
    "mmap_eod_id": 0,
    "vocab_size": 32000,
    "tokenizer_type": "sentencepiece",
    "eval_data_columns": ["text"],
    "eval_image_column": "image",
    "tokenize_eval_data": True,
}
"""Keys that mean more once the user has set them, with the values that MaxText always lists."""

# The same for the keys that our own base.yml lists with their defaults.
_OUR_LISTED_KEYS = ("dataset_type", "long_records", "packing", "eval_image_column")
_STARTS_WITH_KEY = re.compile(r"\w[\w.-]*=")
_MAXTEXT_CHECKOUT = "src/maxtext/"


def without_listed_defaults(keys: Keys) -> Keys:
    """Leaves out the values that MaxText lists for every run, so that they do not count as set."""
    return _without(keys, LISTED_DEFAULTS)


def _without(keys: Keys, defaults: Keys) -> Keys:
    """Leaves out the keys that have their value in `defaults`."""
    return {
        key: value for key, value in keys.items() if key not in defaults or value != defaults[key]
    }


def read_chain(path: str, children: tuple[str, ...] = ()) -> Keys:
    """Returns the keys of a file, on top of those of its `base_config`.

    `children` are the real paths of the files that led here.
    """
    path = _in_installed_maxtext(path)
    if os.path.realpath(path) in children:
        raise ConfigError(
            f"base_config goes round in a circle through {path}. Remove it from one of the files."
        )
    content = yaml_files.read(path, key="base_config" if children else "config")
    keys = {str(key): value for key, value in content.items()}
    base = keys.pop("base_config", None)
    if not base and Path(path).name == "base.yml":  # It lists every key, chosen or not.
        our_defaults = {key: Config.model_fields[key].default for key in _OUR_LISTED_KEYS}
        return _without(without_listed_defaults(keys), our_defaults)
    if not base:
        return keys

    candidates = [folder / str(base) for folder in _folders_to_search(path)]
    found = [file for file in candidates if file.is_file()]
    if base == "base.yml" and all(file.samefile(path) for file in found):
        return keys  # There is no such file, but our defaults are those of base.yml.
    parent = (found or candidates)[0]
    return merge(read_chain(str(parent), (*children, os.path.realpath(path))), keys)


def _in_installed_maxtext(path: str) -> str:
    """Finds a file that is named as in a checkout of MaxText, which its guides all do."""
    maxtext = maxtext_folder()
    if maxtext and _MAXTEXT_CHECKOUT in path and not Path(path).exists():
        return str(maxtext / path.split(_MAXTEXT_CHECKOUT)[1])
    return path


def _folders_to_search(path: str) -> list[Path]:
    """Returns the folders in which the file at `path` may have its base and its model."""
    folders = [Path(path).parent, Path(path).parent.parent]
    maxtext = maxtext_folder()
    if maxtext:
        folders.append(maxtext / "configs")
    return folders


def model_keys(path: str, keys: Keys, given: Keys) -> Keys:
    """Returns the keys in the file of `model_name`, which the arguments `given` must not change."""
    name = str(keys.get("model_name", "default")).replace("-Instruct", "")
    files = [folder / "models" / f"{name}.yml" for folder in _folders_to_search(path or ".")]
    file = next(filter(Path.is_file, files), None)
    if file is None:
        return {}
    model = yaml_files.read(str(file), "model_name")
    clashes = [key for key in given if key in model and model[key] != given[key]]
    if clashes and not keys.get("override_model_config"):
        raise ConfigError(
            f"{file} sets {clashes[0]} too. Set override_model_config=true to overrule it."
        )
    return model


def split_arguments(arguments: Sequence[str | os.PathLike]) -> tuple[str, Keys]:
    """Returns the file of `[file.yml] key=value ...`, or "", and then its keys.

    >>> split_arguments(["run.yml", "mixture.web.weight=2"])
    ('run.yml', {'mixture': {'web': {'weight': 2}}})
    """
    words = [os.fspath(argument) for argument in arguments]
    path = ""
    if words and not _STARTS_WITH_KEY.match(words[0]):
        path = words.pop(0)
    keys: Keys = {}
    for word in words:
        keys = merge(keys, _parse_argument(word))
    return path, keys


def _parse_argument(word: str) -> Keys:
    """Parses `a.b=value` into `{"a": {"b": value}}`."""
    key, equals, text = word.partition("=")
    if not equals or not key:
        raise ConfigError(
            f"The argument {redact(word)!r} is not key=value. Only the first may be a file."
        )
    if key.count(".") > yaml_files.DEEPEST:
        raise ConfigError(
            f"{key[:60]}... nests deeper than the limit of {yaml_files.DEEPEST} levels. Flatten it."
        )
    nested = _parse_value(key, text)
    for part in reversed(key.split(".")):
        nested = {part: nested}
    return nested


def _parse_value(key: str, text: str) -> Json:
    """Parses the value of an argument or a variable as YAML, unless it can only be text."""
    field = Config.model_fields.get(key)
    takes_text = key == "hf_access_token" or (field is not None and field.annotation is str)
    is_pattern = text.startswith("*")  # YAML would take it for an alias.
    is_quoted = text.startswith(("'", '"'))
    if (takes_text or is_pattern) and not is_quoted and text != "null":
        return text
    return yaml_files.parse(text, key, at=tuple(key.split(".")))


def environment_keys(keys: set[str], given: Keys) -> Keys:
    """Returns those of `keys` that a variable `M_<KEY>` sets. None may be among `given` too."""
    found = {}
    for key in sorted(keys):
        variable = f"M_{key.upper()}"
        if variable not in os.environ:
            continue
        if key in given:
            raise ConfigError(
                f"{key} is set both as an argument and by the variable {variable}. Remove one."
            )
        found[key] = _parse_value(key, os.environ[variable])
    return found


def merge(
    base: Mapping[Json, Json], top: Mapping[Json, Json], parent: object = None
) -> dict[Json, Json]:
    """Puts the keys of `top` onto those of `base`. `parent` is the key that both stand under.

    Mappings merge, and all else is replaced. A weight's `{step: weight}` is one value, so it is
    replaced too. `OmegaConf.merge` would join two such weights, lose the bare path of a source that
    gets a weight, and refuse a list in the place of a mapping.

    >>> merge({"mixture": {"web": "web/*"}}, {"mixture": {"web": {"weight": 2}}})
    {'mixture': {'web': {'path': 'web/*', 'weight': 2}}}
    """
    merged = dict(base)
    for key, value in top.items():
        merged[key] = value
        if isinstance(value, Mapping) and key != "weight":
            old = _as_mapping(base.get(key), value, key, parent)
            if old:
                merged[key] = merge(old, value, key)
        elif parent in MIXTURES:
            _refuse_lost_keys(key, base.get(key), value)
    return merged


def _as_mapping(
    old: Json, new: Mapping[Json, Json], key: Json, parent: object
) -> Mapping[Json, Json] | None:
    """Returns the old value as a mapping for `new` to merge into, or None if `new` replaces it.

    A source that is a bare path, and a mixture that is a file, are mappings written another way.
    """
    if old is None or isinstance(old, Mapping):
        return old
    if parent in MIXTURES and _is_partial(new):
        return {"path": old}
    is_mixture_file = key in MIXTURES and isinstance(old, str | os.PathLike)
    if is_mixture_file and any(map(_is_partial, new.values())):
        return yaml_files.read(os.fspath(old), key, at=("mixture",))
    return None


def _refuse_lost_keys(name: Json, old: Json, new: Json) -> None:
    """Refuses a bare path in the place of a source that has more keys, such as its exclusions."""
    is_removed = new is None or str(new).lower() == "none"
    if is_removed or not isinstance(old, Mapping) or "path" not in old:
        return
    lost = [str(key) for key in old if key != "path"]
    if lost:
        raise ConfigError(
            f"A bare path for the source {name!r} would remove its {', '.join(lost)}. "
            f"Give it as {name}.path, which keeps them."
        )


def _is_partial(source: object) -> bool:
    """Tells whether an entry of a mixture only changes or removes a source."""
    if source is None:
        return True
    if not isinstance(source, Mapping):
        return False
    if isinstance(source.get("mixture"), Mapping):
        return any(map(_is_partial, source["mixture"].values()))
    return "path" not in source and "mixture" not in source
