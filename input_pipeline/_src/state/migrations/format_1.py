"""From format 1 to format 2."""

import json

from ...base import Json, order
from .present import Present


def migrate(content: dict[str, Json], present: Present) -> None:
    """Adds what format 1 lacked: recipes, joined windows and the calls of `set_weights`."""
    if "sources" not in content:  # synthetic data
        return
    content["tokenizer_revision"] = ""
    content["weights"] = {"calls": "[]", "known_from": 0}
    length = content["settings"]["max_target_length"]
    recipe = json.dumps([length, content["settings"]["dpo.max_prompt_length"], []])
    for source in content["sources"].values():
        source.update(
            recipe=recipe,
            layout_length=length,
            changes="[]",
            scale=1,
            done=0,
            without_loss=0,
            excluded=0,
        )
        if source["reading"].startswith("dataset"):  # Its fingerprint had the source's name in it.
            source["files"] = order.fingerprint(source["bytes"])
        _update_template(source, present)
    _find_renamed_sources(content["sources"])


def _update_template(source: dict[str, Json], present: Present) -> None:
    """Fingerprints all the present templates, where format 1 had only the one named `default`.

    Format 1 had no `chat_template_kwargs`, so with those the fingerprint stays, and differs.
    """
    now = present.tokenizer
    if now is None or "tool_use" not in now.templates or "arguments" in now.templates:
        return
    for then in now.with_other_special_ids():
        if source["tokenizer"] == then.fingerprint([now.templates["default"]]):
            source["tokenizer"] = now.fingerprint(list(now.templates.values()))
            return


def _find_renamed_sources(sources: dict[str, dict[str, Json]]) -> None:
    """Merges the two entries, a new and a removed one, of a source that was renamed at weight 0."""
    unused = [
        name for name, source in sources.items() if not source["sample"] and not source["rows"]
    ]
    for name in unused:
        if name not in sources:  # It was the removed entry of an earlier one.
            continue
        new = sources[name]
        for old_name, old in sources.items():
            is_removed = old["weight"] == "removed" and old_name != name
            is_same_data = old["files"] == new["files"] and old["reading"] == new["reading"]
            if is_removed and is_same_data:
                sources[name] = old | {"weight": new["weight"], "sample": ""}
                del sources[old_name]
                break
