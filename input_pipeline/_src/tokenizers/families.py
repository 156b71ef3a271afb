"""The tokenizer classes that `transformers` 5 has for Llama, Gemma, Qwen and GPT-2.

Such a class takes only the vocabulary and the merges from `tokenizer.json`, and has its own rules
for normalizing and splitting text. A model is served with those rules, so it is trained with them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ..base import Json

Keys = Mapping[str, Json]

SPACE = "\u2581"  # how sentencepiece writes a space


@dataclass(frozen=True)
class Family:
    """What one class of `transformers` puts in the place of a folder's own rules."""

    steps: Callable[
        [Keys], dict[str, Json]
    ]  # from the tokenizer's config to keys of `tokenizer.json`
    default_tokens: Mapping[str, str]  # for those that the config does not mention
    falls_back_to_bytes: bool = False
    uses_unknown_token: bool = False
    resets_special_tokens: bool = False  # so that they match only as they are spelt


def _llama_steps(config: Keys) -> dict[str, Json]:
    decoders = _space_decoders()
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if config.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _gemma_steps(config: Keys) -> dict[str, Json]:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        "pre_tokenizer": None,  # Gemma splits at spaces, of which the normalizer leaves none.
        "decoder": {"type": "Sequence", "decoders": _space_decoders()},
    }


def _qwen_steps(pattern: str, config: Keys) -> dict[str, Json]:
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    to_bytes = _byte_level(config, splits=False)
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes]},
        "decoder": to_bytes,
    }


def _gpt2_steps(config: Keys) -> dict[str, Json]:
    to_bytes = _byte_level(config, splits=True)
    return {"normalizer": None, "pre_tokenizer": to_bytes, "decoder": to_bytes}


def _space_decoders() -> list[Json]:
    to_space = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    return [to_space, {"type": "ByteFallback"}, {"type": "Fuse"}]


def _byte_level(config: Keys, splits: bool) -> dict[str, Json]:
    adds_space = bool(config.get("add_prefix_space"))
    return {
        "type": "ByteLevel",
        "add_prefix_space": adds_space,
        "trim_offsets": False,
        "use_regex": splits,
    }


_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")

_FAMILIES = {
    "LlamaTokenizer": Family(
        steps=_llama_steps,
        default_tokens={"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
        falls_back_to_bytes=True,
    ),
    "GemmaTokenizer": Family(
        steps=_gemma_steps,
        default_tokens={
            f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")
        },
        falls_back_to_bytes=True,
        uses_unknown_token=True,
    ),
    "Qwen2Tokenizer": Family(
        steps=partial(_qwen_steps, _QWEN2_PATTERN),
        default_tokens=_QWEN_TOKENS,
        resets_special_tokens=True,
    ),
    "Qwen3_5Tokenizer": Family(
        steps=partial(_qwen_steps, _QWEN3_5_PATTERN), default_tokens=_QWEN_TOKENS
    ),
    "GPT2Tokenizer": Family(
        steps=_gpt2_steps,
        default_tokens=dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    ),
}

# The class of a folder that names none, by patterns for the `model_type` in its config.json.
_USUAL_CLASSES = {
    r"gemma(2|3n?(_text)?)?": "GemmaTokenizer",
    r"gpt2": "GPT2Tokenizer",
    r"qwen3_5.*|qwen4.*": "Qwen3_5Tokenizer",
    r"qwen[23].*": "Qwen2Tokenizer",
}
# The types that get their usual class even if the folder names another.
_ALWAYS_USUAL = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp")
# Any other model keeps the rules of its tokenizer.json. So does Mistral's in `transformers`.
_MODELS_WITH_CLASSES = ("llama", "gemma", "qwen", "gpt2")


def family_of(tokenizer: Keys, tokenizer_config: Keys, model_config: Keys) -> Family | None:
    """Chooses as `AutoTokenizer` does. None means that `tokenizer.json` keeps its own rules."""
    model_type = model_config.get("model_type") or ""
    if model_type and not model_type.startswith(_MODELS_WITH_CLASSES):
        return None
    if "merges" not in tokenizer["model"]:  # All these classes are for BPE.
        return None

    name = tokenizer_config.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    name = name.removesuffix("Fast")
    if not name or model_type in _ALWAYS_USUAL:
        name = _usual_class(model_type)

    steps = steps_of(tokenizer.get("pre_tokenizer")) + steps_of(tokenizer.get("decoder"))
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if (
        name == "LlamaTokenizer" and is_byte_level
    ):  # Llama 3's vocabulary, under the name of Llama 2's class
        return None
    return _FAMILIES.get(name)


def _usual_class(model_type: str) -> str:
    for pattern, name in _USUAL_CLASSES.items():
        if re.fullmatch(pattern, model_type):
            return name
    return ""


def steps_of(stage: Keys | None) -> list[Keys]:
    """Lists the steps of a normalizer, pre-tokenizer or decoder of `tokenizer.json`."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    parts = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or []
    return [step for part in parts for step in steps_of(part)]
