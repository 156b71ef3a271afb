"""Goes on from the middle of a window whose rows have been corrected since a format 1 state was saved.

Such a state says only how many of the window's rows were delivered. To learn which documents those held, the window
is made once more as the first release made it. Nothing that is made here is ever delivered.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from input_pipeline import order
from input_pipeline.errors import DataError, describe, warn_once
from input_pipeline.ragged import Ragged
from input_pipeline.rows.chat_template import Message
from input_pipeline.rows.conversation import Conversations
from input_pipeline.rows.recipe import Recipe, prompt_length, tokenizes
from input_pipeline.rows.record_checks import BadRecord, as_text
from input_pipeline.rows.sandbox import compile_template
from input_pipeline.rows.tasks import Column, Documents, Preferences, Pretraining, Task, mask_of
from input_pipeline.rows.window import Encoded, Window, WindowMaker
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.reader import text_or_bytes
from input_pipeline.sources.source import Source

_STAND_IN = {"role": "assistant", "content": "\ue000\ue001"}


def tokenizer_fingerprint(recipe: Recipe) -> str:
    template = recipe.template_texts[1]["default"] if recipe.config.use_sft else ""
    return order.fingerprint(recipe.files.fingerprint, *_specials(recipe), template)


def first_release_maker(maker: WindowMaker, recipe: Recipe, listing: Listing) -> WindowMaker:
    config, spec = recipe.config, maker.spec
    tokenizer = recipe.tokenizer if tokenizes(spec, listing) else None
    bos, eos = _specials(recipe) if tokenizer else (None, None)
    column = _Column(spec, tokenizer, bos if config.add_bos else None, eos if config.add_eos else None)
    task: Task
    if config.use_sft:
        task = _Chat(_Conversations(spec, recipe.formatter(), False), recipe)
    elif config.use_dpo:
        task = Preferences(spec, column, config.max_target_length, prompt_length(config))
    else:
        task = Pretraining(spec, column)
    source = Source(listing, maker.source.layout, dataclasses.replace(maker.source.options, format_1=True))
    return _Maker(spec, source, task, maker.rules, maker.tolerant, None)


def carry_over(maker: WindowMaker, new: Encoded, old: Window, delivered: int, seed: int | None) -> Window:
    """A window with the checksum of `old`: `delivered` empty rows, then what `old` had left, with corrected tokens."""
    if new.summary.bad and not maker.tolerant:
        raise DataError(f"{new.problem} Mend the data, or set max_bad_records to skip such records.")
    warn_once(
        f"The source {maker.spec.name!r} now gives other rows than when its state was saved, since a fault was "
        "corrected: see the upgrade notes. The run goes on with the corrected rows, and repeats or skips no document."
    )
    origins, border = [tuple(origin) for origin in old.origins.tolist()], old.rows.first_pieces[delivered]
    begun = {origins[document] for document in old.rows.pieces[:border, 0].tolist()}
    left: dict[tuple[int, ...], list[tuple[int, int]]] = {origin: [] for origin in begun}
    for document, start, stop in old.rows.pieces[border:].tolist():
        if origins[document] in begun:
            is_end = not maker.rules.truncate and stop == old.rows.pieces[old.rows.pieces[:, 0] == document, 2].max()
            left[origins[document]].append((start, 1 << 62 if is_end else stop))
    lengths = new.documents.ids.lengths.tolist()
    parts = [
        (document, start, min(stop, length))
        for document, (origin, length) in enumerate(zip(new.origins.tolist(), lengths, strict=True))
        for start, stop in left.get(tuple(origin), [(0, length)])
        if start < length
    ]
    chosen, starts, stops = np.array(parts, np.int64).reshape(-1, 3).T
    documents = new.documents.select(chosen)._replace(ids=new.documents.ids.parts(chosen, starts, stops))
    if new.documents.flags is not None:
        documents = documents._replace(flags=new.documents.flags.parts(chosen, starts, stops))
    rest = maker.pack(new._replace(documents=documents, origins=new.origins[chosen]), seed)
    rows = rest.rows._replace(
        offsets=[0] * delivered + rest.rows.offsets,
        counts=np.pad(rest.rows.counts, ((delivered, 0), (0, 0))),
        first_pieces=np.pad(rest.rows.first_pieces, (delivered, 0)),
    )
    summary = rest.summary._replace(rows=delivered + rest.summary.rows, checksum=old.summary.checksum)
    return rest._replace(rows=rows, summary=summary._replace(documents=old.summary.documents))


def _specials(recipe: Recipe) -> tuple[int | None, int | None]:
    """The model's config.json was not read."""
    return getattr(recipe.reference, "own_specials", (recipe.reference.bos, recipe.reference.eos))


class _Maker(WindowMaker):
    def _decode(self, items: list[Any]) -> list[Any]:
        """Binary values became text if they could."""

        def decode(value: Any) -> Any:
            if isinstance(value, list) and value and isinstance(value[0], bytes):
                return [decode(item) for item in value]
            return text_or_bytes(value) if isinstance(value, bytes) else value

        records = super()._decode(items)
        return [{k: decode(v) for k, v in each.items()} if isinstance(each, Mapping) else each for each in records]


class _Column(Column):
    """Padding was kept, and every text had both special tokens."""

    def take(self, record: Mapping[str, Any], column: str) -> Any:
        return super().take({key: record[key] for key in record if key == column or key != mask_of(column)}, column)

    def encode(self, values: Any, column: str, opens: bool = True, closes: bool = True) -> Ragged:
        return super().encode(values, column)


class _Conversations(Conversations):
    """Messages and tools went to the template as they were stored."""

    def tidy(self, message: Message) -> Message:
        return message

    def tidy_tools(self, tools: Any) -> Any:
        return tools


class _Chat:
    """Only the tokens matter here, and which records were bad."""

    def __init__(self, conversations: Conversations, recipe: Recipe) -> None:
        name, texts = recipe.template_texts
        self._render = compile_template(texts["default"], name, getattr(recipe.reference, "settings", {}))
        self._conversations, self._recipe = conversations, recipe

    def take(self, record: Mapping[str, Any]) -> Any:
        messages, tools, _ = self._conversations.take(record)
        if not messages:
            return None
        try:
            tools = json.loads(tools) if isinstance(tools, str | bytes) else tools
            text = self._render(messages, tools)
            if self._recipe.config.sft_train_on_completion_only:  # Each reply was found by replacing it.
                replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
                texts = [self._render([*messages[:i], _STAND_IN, *messages[i + 1 :]], tools) for i in replies]
                if not any(_STAND_IN["content"] in each for each in texts):
                    raise ValueError("it has no reply")
        except Exception as error:
            raise BadRecord(f"was refused by the first release ({describe(error)})") from None
        return as_text(text, self._conversations.columns[0], self._conversations.spec)

    def encode(self, taken: list[str]) -> Documents:
        return Documents(Ragged.of(self._recipe.tokenizer.encode(taken)))
