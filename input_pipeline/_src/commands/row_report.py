"""Describes the documents in one row of a window: where they came from, and what is learnt."""

import itertools
from collections.abc import Mapping

import numpy as np

from ..base import redact
from ..formats import DataFile
from ..rows import LATE, SEGMENTS, TOKENS, Rows, late_values, object_column
from ..tasks import StoredImage
from ..tokenizers import Tokenizer
from ..windows import Window, WindowMaker
from .terminal import Report, plain


def describe_documents(
    maker: WindowMaker, window: Window, row: int, fields: Mapping[tuple[int, int], object]
) -> list[Report]:
    """`fields` has the columns to show of the records, by their origins."""
    rows = window.rows
    contents = _RowContents(maker, rows, row)
    images = [
        {"width": image.size[0], "height": image.size[1], "bytes": len(image.data)}
        for image in _images(rows, row)
    ]
    documents = []
    open_files: dict[int, DataFile] = {}
    offset = 0  # of the next document in the row
    own = slice(rows.first_pieces[row], rows.first_pieces[row + 1])
    lengths = rows.piece_lengths[own].tolist()
    for (document, start, _), length in zip(rows.pieces[own].tolist(), lengths, strict=True):
        file, record = window.origins[document, :2].tolist()
        places = offset + np.flatnonzero(contents.is_real[offset : offset + length])
        offset += length
        origin = maker.files.open(file, holder=open_files).origin(record)
        report = {
            "file": redact(origin.path),
            "record": origin.record,
            "first_token": start,
            "tokens": len(places),
            "spans": contents.spans(places),
        }
        if fields.get((file, record)):
            report["fields"] = plain(fields[file, record])
        columns = contents.extra_columns(places)
        if columns:
            report["columns"] = columns
        if contents.values:
            report["values"] = contents.values
        if images:
            report["images"] = images
        documents.append(report)
    return documents


class _RowContents:
    """One row as the trainer gets it. Places are offsets in the row."""

    def __init__(self, maker: WindowMaker, rows: Rows, row: int) -> None:
        inputs = maker.task.inputs
        self._tokenizer = None
        if inputs.settings.tokenizer.path or inputs.tokenizes:
            self._tokenizer = inputs.tokenizer.reference

        row_format = maker.task.rows
        self._fields = {}  # each as a batch of one row
        for field in row_format.fields:
            if not field.late:
                words = rows.fields[field.name][row].astype(np.int32)
                padded = np.pad(words, (0, row_format.words_of(field) - len(words)))
                self._fields[field.name] = row_format.read(field, padded[None])
        if inputs.spec.has_user_task:  # Its `columns` may need JAX, which would take the devices.
            batch = row_format.derived(self._fields)
        else:
            batch = row_format.columns(self._fields)
        self.is_real, self._is_learnt = row_format.real_and_learnt(self._fields, batch)
        self._extra_fields = [
            field
            for field in row_format.fields
            if field.name in batch and field.name not in (TOKENS, SEGMENTS)
        ]
        self.values = {
            field.name: plain(object_column(field, [rows.fields[field.name][row]]).tolist()[0])
            for field in row_format.object_fields
        }
        self._part_at = {
            place: name
            for name, part in row_format.parts.items()
            for place in range(part.start, part.stop)
        }

    def spans(self, places: np.ndarray) -> list[Report]:
        """Cuts the tokens at these places wherever the loss or the named part changes."""
        spans = []
        runs = itertools.groupby(
            places.tolist(), key=lambda place: (self._is_learnt[place], self._part_at.get(place))
        )
        for (is_learnt, part), run in runs:
            ids = self._fields[TOKENS][0, list(run)].tolist()
            span = {"loss": bool(is_learnt), "ids": ids, "text": _text(self._tokenizer, ids)}
            if part:
                span["part"] = part
            spans.append(span)
        return spans

    def extra_columns(self, places: np.ndarray) -> Report:
        columns = {}
        for field in self._extra_fields:
            values = self._fields[field.name][0]
            if field.per == "token":
                values = values[places]
            columns[field.name] = values.tolist()
        return columns


def _images(rows: Rows, row: int) -> list[StoredImage]:
    if LATE not in rows.fields:
        return []
    found = []
    for value in late_values(rows.fields[LATE][row]).values():
        if type(value) in (list, tuple):
            found += value
        else:
            found.append(value)
    return [each for each in found if isinstance(each, StoredImage)]


def _text(tokenizer: Tokenizer | None, ids: list[int]) -> str:
    """Decodes the ids. It also shows those that decode to nothing, and unknown ones."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    texts = []
    for label, group in itertools.groupby(ids, key=lambda each: _label(tokenizer, each)):
        run = list(group)
        texts.append(label * len(run) or tokenizer.decode(run))
    return "".join(texts)


def _label(tokenizer: Tokenizer, token: int) -> str:
    """Returns what stands for an id that has no text, or ""."""
    if token >= tokenizer.size:
        return f"<unknown id {token}>"
    for special, label in ((tokenizer.bos, "<bos>"), (tokenizer.eos, "<eos>")):
        if token == special and not tokenizer.decode([token]):
            return label
    return ""
