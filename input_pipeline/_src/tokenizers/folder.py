"""Joins the files of a Hugging Face folder into the one tokenizer that `transformers` 5 loads."""

import json
from dataclasses import dataclass

from ..base import Json
from .families import Family, Keys, family_of
from .files import TokenizerFiles

# In the order in which those that the vocabulary lacks get their ids.
_NAMED_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)


@dataclass(frozen=True)
class Folder:
    tokenizer: dict[str, Json]  # a tokenizer.json that needs no other file
    settings: dict[
        str, Json
    ]  # the special tokens as strings, the chat template and other keys that are set


def read_folder(files: TokenizerFiles) -> Folder:
    """Applies the configs beside a `tokenizer.json` to it: its class and added tokens."""
    tokenizer = json.loads(files.model)
    config = files.json("tokenizer_config.json")
    family = family_of(tokenizer, config, files.json("config.json"))

    if config.get("additional_special_tokens") and not config.get("extra_special_tokens"):
        # These win over those of special_tokens_map.json.
        config["extra_special_tokens"] = config["additional_special_tokens"]
    listed: dict[int, Keys]
    if "added_tokens_decoder" in config:
        listed = {int(id): _as_token(token) for id, token in config["added_tokens_decoder"].items()}
    else:  # An older folder spreads the same facts over three files.
        config |= files.json("special_tokens_map.json")
        listed = _tokens_of_older_folder(files, tokenizer, config)

    if family:
        config = dict(family.default_tokens) | config
        tokenizer |= family.steps(config)
        tokenizer["model"] = _model_of(family, tokenizer["model"], config)
        tokenizer["added_tokens"] = []

    added = _AddedTokens(tokenizer)
    for id in sorted(listed):
        added.put(listed[id])
    for special in _special_tokens(config):
        if family and family.resets_special_tokens:
            added.put(_as_token(special["content"]))
        elif special["content"] not in added.by_content:
            added.put(special)
    tokenizer["added_tokens"] = list(added.by_content.values())

    # BOS and EOS, padding and cutting are the pipeline's own work.
    tokenizer |= {"post_processor": None, "padding": None, "truncation": None}
    settings = {key: _content_of(value) for key, value in config.items() if value or value == 0}
    return Folder(tokenizer=tokenizer, settings=settings)


class _AddedTokens:
    """The tokens that are matched in the text before the model runs."""

    def __init__(self, tokenizer: Keys) -> None:
        self._vocabulary = vocabulary_of(tokenizer)
        self.by_content = {token["content"]: token for token in tokenizer.get("added_tokens", [])}
        highest = max((token["id"] for token in self.by_content.values()), default=-1)
        self._free_id = max(len(self._vocabulary), highest + 1)

    def put(self, token: Keys) -> None:
        """Adds a token, or replaces its flags. A new one always gets the next free id."""
        content = token["content"]
        if content in self.by_content:
            id = self.by_content[content]["id"]
        elif content in self._vocabulary:
            id = self._vocabulary[content]
        else:
            id = self._free_id
            self._free_id += 1
        self.by_content[content] = {"id": id, **token}


def vocabulary_of(tokenizer: Keys) -> dict[str, int]:
    """Gives the ids of the model's own tokens, without the added ones."""
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, dict):
        return vocabulary
    return {piece: id for id, (piece, _score) in enumerate(vocabulary)}


def _model_of(family: Family, model: Keys, config: Keys) -> dict[str, Json]:
    unknown = _content_of(config["unk_token"]) if family.uses_unknown_token else None
    return {
        "type": "BPE",
        "unk_token": unknown,
        "fuse_unk": family.falls_back_to_bytes,
        "byte_fallback": family.falls_back_to_bytes,
        "vocab": model["vocab"],
        "merges": model["merges"],
    }


def _tokens_of_older_folder(
    files: TokenizerFiles, tokenizer: Keys, config: Keys
) -> dict[int, Keys]:
    specials = {token["content"] for token in _special_tokens(config)}
    tokens: dict[int, Keys] = {}
    for content, id in files.json("added_tokens.json").items():
        tokens[id] = _as_token({"content": content, "special": content in specials})
    for token in tokenizer.get("added_tokens", []):
        tokens[token["id"]] = _as_token(token)
    return tokens


def _special_tokens(config: Keys) -> list[Keys]:
    """Lists the tokens of a config: the usual ones, those of the model, and the extra ones."""
    values = [config.get(key) for key in _NAMED_TOKENS]
    values += [
        value
        for key, value in config.items()
        if key.endswith("_token") and key not in _NAMED_TOKENS
    ]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    values += extra.values() if isinstance(extra, dict) else extra

    tokens: list[Keys] = []
    for value in values:
        if isinstance(value, dict):
            tokens.append(_as_token(value | {"special": True}))
        elif value and isinstance(value, str):  # `add_bos_token` is a flag.
            tokens.append(_as_token(value))
    return tokens


def _as_token(stored: str | Keys) -> dict[str, Json]:
    """Spells out all the flags of a token. A bare string is a special token."""
    if isinstance(stored, str):
        stored = {"content": stored, "special": True}
    is_special = stored.get("special", False)
    return {
        "content": stored["content"],
        "single_word": stored.get("single_word", False),
        "lstrip": stored.get("lstrip", False),
        "rstrip": stored.get("rstrip", False),
        "normalized": stored.get("normalized", not is_special),
        "special": is_special,
    }


def _content_of(value: Json) -> Json:
    if isinstance(value, dict) and "content" in value:
        return value["content"]
    return value
