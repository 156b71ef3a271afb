"""What a window had left when its source's recipe changed."""

import collections

from ..base import StateError
from .encoder import EncodedWindow, Window
from .plan import Cursor, WindowSummary


def left_over(new: EncodedWindow, old: Window, cursor: Cursor, source: str) -> EncodedWindow:
    """The documents and pieces of `new` that `old`, of the same records under the old recipe, had not delivered."""
    _, _, row, checksum = cursor
    if old.summary.checksum != checksum:
        raise changed_rows(source)
    origins, border = list(map(tuple, old.origins.tolist())), old.rows.first_pieces[row]
    begun = {origins[document] for document in old.rows.pieces[:border, 0].tolist()}
    begun |= {origins[document] for document in (() if old.firsts is None else (old.firsts >= 0).nonzero()[0])}
    left = collections.defaultdict[tuple[int, ...], list[list[int]]](list)
    for document, start, stop in sorted(old.rows.pieces[border:].tolist(), key=lambda piece: piece[1]):
        if (stretches := left[origins[document]]) and stretches[-1][1] == start:
            stretches[-1][1] = stop
        else:
            stretches.append([start, stop])

    parts, found = [], set()
    firsts = [0] * len(new.origins) if new.firsts is None else new.firsts.clip(0).tolist()
    for document, (origin, length) in enumerate(zip(new.origins.tolist(), new.documents.tokens.lengths, strict=True)):
        if (key := tuple(origin)) in left:
            found.add(key)
            # One that has not begun is taken whole, since a longer row may now hold what was truncated.
            stretches = (
                [[at - firsts[document] for at in each] for each in left[key]] if key in begun else [[0, length]]
            )
            parts += [(document, max(a, 0), min(b, length)) for a, b in stretches if max(a, 0) < min(b, length)]
    # Its bad, empty and filtered records were counted when the window was entered.
    span = old.summary.span * (old.summary.rows - row) // max(old.summary.rows, 1)
    gone = len(left) - len(found)
    without_loss = min(gone, max(new.summary.without_loss - old.summary.without_loss, 0))
    summary = WindowSummary(span=span, last=new.summary.last, filtered=gone - without_loss, without_loss=without_loss)
    return new.parts(parts)._replace(summary=summary, bad=new.bad._replace(first=[]))


def changed_rows(source: str) -> StateError:
    return StateError(
        f"The rows of the source {source!r} are not those that the state was saved with: one of its files was "
        "rewritten, or a transform has changed. Restore it, or start the data anew."
    )
