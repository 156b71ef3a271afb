"""Goes on from the middle of a window whose rows have been corrected since a format 1 state was saved.

Such a state says only how many of the window's rows were delivered. To learn which documents those held, the window
is made once more as the first release made it.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from ..base import DataError, warn_once
from ..formats import BadRecord, Column, Record, RecordBatch, text_or_bytes
from ..tasks import Documents, format_1_task
from .encoder import EncodedWindow, Window, WindowEncoder
from .files import SourceFiles
from .maker import WindowMaker


class _Format1Encoder(WindowEncoder):
    def _documents(self, values: Column) -> Documents:
        return self.task.documents(values)

    def _decode(self, batch: RecordBatch) -> Sequence[Record | BadRecord | None]:
        """Binary values became text if they could."""

        def decode(value: object) -> object:
            if isinstance(value, list) and value and isinstance(value[0], bytes):
                return [decode(item) for item in value]
            return text_or_bytes(value) if isinstance(value, bytes) else value

        records = super()._decode(batch)
        return [{k: decode(v) for k, v in each.items()} if isinstance(each, Mapping) else each for each in records]


def format_1_maker(maker: WindowMaker) -> WindowMaker:
    files = SourceFiles(maker.files.listing, maker.files.layout, maker.files.options._replace(format_1=True))
    encoder = dataclasses.replace(
        _Format1Encoder(**vars(maker.encoder)), task=format_1_task(maker.task), excluded_files=(), vocabulary_limit=None
    )
    return WindowMaker(files, encoder, maker.settings)


def carry_over(maker: WindowMaker, new: EncodedWindow, old: Window, delivered: int, seed: int | None) -> Window:
    """A window with the checksum of `old`: `delivered` empty rows, then what `old` had left, with corrected tokens."""
    if new.summary.bad and not maker.skips_bad_records:
        raise DataError(f"{maker.problems(new)[0]} Mend the data, or set max_bad_records to skip such records.")
    warn_once(
        f"The source {maker.spec.name!r} now gives other rows than when its state was saved, since a fault was "
        "corrected: see the upgrade notes. The run goes on with the corrected rows, and repeats or skips no document."
    )
    origins, border = [tuple(origin) for origin in old.origins.tolist()], old.rows.first_pieces[delivered]
    begun = {origins[document] for document in old.rows.pieces[:border, 0].tolist()}
    left: dict[tuple[int, ...], list[tuple[int, int]]] = {origin: [] for origin in begun}
    for document, start, stop in old.rows.pieces[border:].tolist():
        if origins[document] in begun:
            is_end = stop == old.rows.pieces[old.rows.pieces[:, 0] == document, 2].max()
            left[origins[document]].append(
                (start, 1 << 62 if is_end and not maker.encoder.rules.packing.truncate else stop)
            )
    lengths = new.documents.tokens.lengths.tolist()
    parts = [
        (document, start, min(stop, length))
        for document, (origin, length) in enumerate(zip(new.origins.tolist(), lengths, strict=True))
        for start, stop in left.get(tuple(origin), [(0, length)])
        if start < length
    ]
    rest = maker.pack(new.parts(parts), seed)
    rows = rest.rows.after_empty_rows(delivered)
    summary = rest.summary._replace(rows=delivered + rest.summary.rows, checksum=old.summary.checksum)
    return rest._replace(rows=rows, summary=summary._replace(documents=old.summary.documents))
