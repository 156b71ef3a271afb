"""From format 2 to format 3."""

import ast
import json
import re

from ...base import Json
from ...config import USE_TRUNCATION
from ...sources import NOT_KNOWN
from .present import Present

_REVISION = 1  # of the stream, under formats 1 and 2
_READING = r"""
    (?P<format>\w+)\ (?P<holds>text|ids)
    (?:\ from\ (?P<columns>{columns}.*?))?
    (?P<token_file_keys>
        (?:\ (?:mmap_\w+|reset_attention_mask|eod_mask_loss|packing_max\w+|token_dtype)=\S+)*
    )
    (?:\ slice=(?P<slice>\S+))?
    (?:\ holdout=(?P<holdout>\S+))?
    (?P<held_out>\ \(held\ out\))?
    (?:\ for\ (?P<task>\w+))?
    (?:\ with\ seed\ (?P<seed>\d+),\ split\ (?P<split>\[.*?\]),\ weights\ (?P<weights>\[.*?\]))?
    (?P<blend>,\ blend_index_dir)?
    (?:\ at\ max_target_length=(?P<length>\d+))?
    (?:\ for\ c4_mlperf\ with\ use_stream_chunking=(?P<chunking>\w+))?
"""


def migrate(content: dict[str, Json], present: Present) -> None:
    """Adds the stream's revision and the rule for long records, and parses each `reading`."""
    if "sources" not in content:  # synthetic data
        return
    settings = content["settings"]
    content["stream_revision"] = _REVISION
    content["schedule"] = ""
    content["geometry"]["first_window_divisor"] = 1
    content["geometry"]["least_buffer_windows"] = 3
    content["capacity"] = content.pop("slots") * _tokens_in_a_row(settings)
    # Pairs were cut whatever the key said.
    was_truncating = settings.pop("use_truncation") or settings["use_dpo"]
    rule = USE_TRUNCATION if was_truncating else "split"
    if present.tokenizer and present.tokenizer.eos is None:
        settings["add_eos"] = False  # None was added.
    for source in content["sources"].values():
        source["reading"] = _parse_reading(source["reading"], present)
        source["recipe"] = json.dumps([*json.loads(source["recipe"]), rule])
        changes = [_change(change, rule) for change in json.loads(source["changes"])]
        source["changes"] = json.dumps(changes)
        source["default_long_records"] = rule if was_truncating else ""
        source["tokenizer"] = _tokenizer(source["tokenizer"], content, present)
        source.update(exact_share="", exclusions=NOT_KNOWN)
        source.update(access="direct", checksums="", remainders="null", older_windows="[]")
        source.update(
            truncated_documents=0, dropped=0, dropped_tokens=0, repeated=0, seen_extra_rows=0
        )


def _tokens_in_a_row(settings: dict[str, Json]) -> int:
    """Returns a row's room for tokens. The two replies of a pair share their prompt."""
    if settings["use_dpo"]:
        return 2 * settings["max_target_length"] - settings["dpo.max_prompt_length"]
    return settings["max_target_length"]


def _change(change: list[Json], rule: str) -> dict[str, Json]:
    """Names the parts of a change. Format 2 joined the windows of each change anew."""
    recipe, join_factor, cursors, _ = change
    return {
        "recipe": [*recipe, rule],
        "scale": join_factor,
        "cursors": cursors,
        "older_windows": [],
        "keeps_joins": True,
    }


def _tokenizer(saved: str, content: dict[str, Json], present: Present) -> str:
    """Returns the saved fingerprint, or "" if it is of the present tokenizer before a fix."""
    now = present.tokenizer
    if now is None or not saved:
        return saved
    templates = list(now.templates.values())
    is_unchanged = saved in (now.fingerprint(templates), now.fingerprint([""]))
    if is_unchanged and not content["settings"]["use_dpo"]:
        return saved
    if content["tokenizer_revision"] not in ("", present.tokenizer_revision):
        # The state names a commit on the Hub, which is loaded later and decides all that.
        return ""
    for then in now.with_other_special_ids():
        # Plain text has no template, and that of pairs was not noted.
        if saved in (then.fingerprint(templates), then.fingerprint([""])):
            return ""
    return saved


def _parse_reading(text: str, present: Present) -> dict[str, Json]:
    """Turns the sentence in which format 2 said how a source was read into keys and values."""
    # The present columns are tried first, since a column's name may look like the words after it.
    columns = "".join(re.escape(",".join(names)) + "|" for names in present.columns)
    match = re.fullmatch(_READING.format(columns=columns), text, re.VERBOSE | re.DOTALL)
    assert match, text
    reading: dict[str, Json] = {"format": match["format"], "tokenize": match["holds"] == "text"}
    for pair in match["token_file_keys"].split():
        key, value = pair.split("=")
        reading[key] = value if key == "token_dtype" else ast.literal_eval(value)
    if match["columns"] is not None:
        reading["columns"] = match["columns"]
    if match["slice"]:
        reading["slice"] = match["slice"]
    if match["holdout"]:
        reading["holdout"] = match["holdout"]
    if match["held_out"]:
        reading["is_held_out"] = True
    if match["task"]:
        reading["task"] = match["task"]
    if match["seed"]:
        reading["data_shuffle_seed"] = int(match["seed"])
        reading["mmap_npy_split"] = ast.literal_eval(match["split"])
        reading["weights"] = ast.literal_eval(match["weights"])
        reading["blend_index_dir"] = match["blend"] is not None
    if match["length"]:
        reading["max_target_length"] = int(match["length"])
    if match["chunking"]:
        reading["use_stream_chunking"] = ast.literal_eval(match["chunking"])
    return reading
