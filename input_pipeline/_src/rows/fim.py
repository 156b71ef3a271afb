"""Fill-in-the-middle: cuts documents into pieces, and moves the middle of some to their end.

A moved piece is one of these, between the BOS and the EOS that a document would have:

    PSM    <prefix> prefix <suffix> suffix <middle> middle
    SPM    <prefix> <suffix> suffix <middle> prefix middle

It happens just before packing, so that every moved piece lies whole in one row. A piece stands for
a range of its document's plain tokens. Only those ranges reach a state, which therefore resumes
under any row length.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from ..base import Ragged, order
from ..tokenizers import Continuations, TokenizerLoader
from .documents import Documents, trimmed_table
from .fields import TOKENS
from .packing import Pieces

_SEED = "seed"  # Documents carry their epoch's seed under this name.
_SLACK = 4  # tokens. Cutting a text twice seldom adds more.
_ATTEMPTS = 8
_SEARCHED_TOKENS = 16  # for the end of a character


class Markers(NamedTuple):
    """The ids that begin the parts of a moved piece."""

    prefix: int
    suffix: int
    middle: int


class Rearranged(NamedTuple):
    """Pieces as documents of their own, and the plain tokens that each stands for."""

    documents: Documents
    ranges: Pieces


class _Piece(NamedTuple):
    ids: np.ndarray
    stop: int  # among its document's plain tokens


class _Parts(NamedTuple):
    """The ids of a text that has been cut twice."""

    prefix: np.ndarray
    middle: np.ndarray
    suffix: np.ndarray


@dataclasses.dataclass(frozen=True)
class FillInTheMiddle:
    """Rearranges the documents of one source.

    Attributes:
        rate: the chance that a piece is moved.
        spm_rate: the chance that a moved piece has its suffix first.
        opening: the BOS, if documents have one.
        closing: the EOS, if documents have one.
    """

    tokenizer: TokenizerLoader
    markers: Markers
    rate: float
    spm_rate: float
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    row_length: int

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the loaded tokenizer, since a worker loads its own."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _texts(self) -> Continuations:
        return Continuations(self.tokenizer)

    @staticmethod
    def seeded(documents: Documents, epoch_seed: int) -> Documents:
        """Gives documents the seed that `rearrange` draws from, wherever they are packed."""
        count = len(documents.tokens)
        seeds = Ragged.cut(np.full(count, epoch_seed, np.uint64), np.arange(count + 1))
        return documents._replace(attached={_SEED: seeds})

    def rearrange(self, documents: Documents, places: np.ndarray, truncates: bool) -> Rearranged:
        """Cuts each document into pieces that fit a row, and moves some.

        Args:
            documents: as `seeded` gave them.
            places: for each, a line of integers that tells it from all others of its source.
            truncates: whether a document that is longer than a row keeps only its first piece.
        """
        all_ids = []
        ranges = []
        cut_tokens = []
        already_cut = documents.cut_tokens.tolist()
        for index, ids in enumerate(documents.tokens):
            epoch_seed = int(documents.attached[_SEED][index][0])
            seed = order.seed_of(epoch_seed, *places[index].tolist())
            is_truncated = truncates and len(ids) > self.row_length
            start = 0
            while start < len(ids):
                piece = self._first_piece(ids[start:], order.seed_of(seed, start))
                all_ids.append(piece.ids.astype(np.int32))
                ranges.append((index, start, start + piece.stop))
                start += piece.stop
                if is_truncated:
                    cut_tokens.append(already_cut[index] + len(ids) - start)
                    break
                cut_tokens.append(0)
        cut = np.array(cut_tokens, np.int64)
        trimmed = trimmed_table(added_padding=np.zeros_like(cut), cut_tokens=cut)
        return Rearranged(
            documents=Documents({TOKENS: Ragged.of(all_ids)}, trimmed=trimmed),
            ranges=Pieces(*np.array(ranges, np.int64).reshape(-1, 3).T),
        )

    def _first_piece(self, ids: np.ndarray, seed: int) -> _Piece:
        """Makes a piece of as many of these plain tokens as fit a row."""
        if _uniform(seed, "moves") < self.rate:
            moved = self._moved_piece(ids, seed)
            if moved:
                return moved
        stop = self._stop_within(ids, self.row_length)
        return _Piece(ids[:stop], stop)

    def _moved_piece(self, ids: np.ndarray, seed: int) -> _Piece | None:
        """Returns None if the piece could not be put together again from its parts."""
        start = 0
        if tuple(ids[:1].tolist()) == self.opening:
            start = 1
        body = ids[start:]
        if tuple(body[-1:].tolist()) == self.closing:
            body = body[:-1]
        room = self.row_length - len(self.opening) - len(self.markers) - len(self.closing)
        limit = room
        if len(body) > room:
            limit -= _SLACK

        for attempt in range(_ATTEMPTS):
            stop = self._stop_within(body, max(limit, 1))
            text = self._texts.whole_text(body[:stop])
            if not text:
                return None
            parts = self._parts_of(text, order.seed_of(seed, attempt))
            joined = np.concatenate(parts)
            if len(joined) > room:
                limit = stop - (len(joined) - room)
            elif self._texts.decode(joined) == text and not np.isin(joined, self.markers).any():
                is_last = stop == len(body)
                return _Piece(self._in_order(parts, seed), len(ids) if is_last else start + stop)
        return None

    def _stop_within(self, ids: np.ndarray, limit: int) -> int:
        """Counts the most tokens, up to `limit`, that end with a whole character."""
        if len(ids) <= limit:
            return len(ids)
        for stop in range(limit, max(limit - _SEARCHED_TOKENS, 0), -1):
            if self._texts.ends_character(ids[:stop]):
                return stop
        return limit

    def _parts_of(self, text: str, seed: int) -> _Parts:
        """Cuts a text at two characters, and tokenizes each part by itself."""
        start, stop = sorted(order.seed_of(seed, cut) % (len(text) + 1) for cut in range(2))
        return _Parts(*self._texts.encode([text[:start], text[start:stop], text[stop:]]))

    def _in_order(self, parts: _Parts, seed: int) -> np.ndarray:
        """Joins the parts and their markers, with the middle last."""
        marks = self.markers
        runs = [[marks.prefix], parts.prefix, [marks.suffix], parts.suffix, [marks.middle]]
        if _uniform(seed, "suffix first") < self.spm_rate:
            runs = [[marks.prefix, marks.suffix], parts.suffix, [marks.middle], parts.prefix]
        all_runs = [self.opening, *runs, parts.middle, self.closing]
        return np.concatenate([np.asarray(run, np.int32) for run in all_runs])


def _uniform(seed: int, purpose: str) -> float:
    """Draws a number of at least 0 and below 1."""
    return order.seed_of(seed, purpose) % 2**32 / 2**32
