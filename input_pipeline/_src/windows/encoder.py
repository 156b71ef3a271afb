"""From fetched records to a window: select, decode, tokenize and pack. It reads no file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, HostMetrics, describe, order
from ..formats import Column, RecordBatch, WantedColumns
from ..rows import LEARNT, BadRecordError, Documents, Provenance, RowRules, assemble, long_records
from ..sources import ExcludedValues, SelectionMismatch, select
from ..sources.selection import Selection
from ..tasks import Task
from .bundles import Fetched
from .decoding import Decoder, LeftOut, as_bad_record, without_damaged
from .encoded import TOLD_PER_WINDOW, BadRecords, EncodedWindow, RecordFault, Window
from .plan import WindowSummary

_RECORDS_PER_FILE = 2**42  # more than any record's number, so that an origin fits one integer


class _TracedDocuments(NamedTuple):
    """Documents, each with where it came from."""

    documents: Documents
    origins: np.ndarray  # [documents, 3], as in `EncodedWindow`

    def take(self, indices: np.ndarray) -> "_TracedDocuments":
        return _TracedDocuments(self.documents.take(indices), self.origins[indices])


@dataclass(frozen=True, eq=False)
class WindowEncoder:
    """Makes the windows of one source. The same records and seeds always give the same rows."""

    task: Task
    rules: RowRules
    columns: WantedColumns
    shuffles: bool
    left_out_files: Sequence[int]
    vocabulary_limit: int | None
    vocabulary_name: str  # what sets that limit, as it stands before the number in a message

    @property
    def is_random(self) -> bool:
        """Whether a record gives another document in each epoch."""
        transforms = self.task.inputs.spec.transforms
        has_random_transform = any(hasattr(each, "random_map") for each in transforms)
        return self.task.is_random or has_random_transform or self.rules.fim is not None

    @property
    def _source_name(self) -> str:
        return self.task.inputs.spec.name

    @property
    def _kept_tokens(self) -> int | None:
        """How many tokens of each document are kept, if the rest is truncated."""
        if self.rules.long_records == "truncate":
            return self.rules.row_format.length
        return None

    def check_columns(self, batch: RecordBatch) -> None:
        """Raises if the filters or the exclusions do not fit a source's first records."""
        self._select(batch, LeftOut(), is_first=True)

    def encode(self, fetched: Fetched, epoch_seed: int, metrics: HostMetrics) -> EncodedWindow:
        """Turns records into documents, and counts those that give none."""
        left_out = LeftOut(empty=fetched.blanks)
        if self.task.inputs.file_class.skips_filtered:
            left_out = LeftOut(filtered=fetched.blanks)

        with metrics.stage("decode", self._source_name):
            selection = self._select(fetched.records, left_out, is_first=False)
            batch = selection.records
            decoder = Decoder(self.task, self.columns, epoch_seed, left_out)
            taken = decoder.values_of(batch)
        for name, seconds in decoder.seconds_by_transform().items():
            metrics.add(**{f"sources/{self._source_name}/transforms/{name}/seconds": seconds})
        with metrics.stage("tokenize", self._source_name):
            traced = self._tokenize(taken.values, batch.origins[taken.indices], left_out)
        traced = self._fit(traced, left_out)
        self._check_vocabulary(traced)
        traced = self._with_loss(traced, left_out)
        if self.shuffles:  # Sorted, a cached window does not depend on the epoch that read it.
            traced = traced.take(np.lexsort(traced.origins.T[::-1]))
            left_out.bad.sort(key=lambda each: each[0])

        if self.rules.fim:
            traced = traced._replace(documents=self.rules.fim.seeded(traced.documents, epoch_seed))

        had_documents = len(traced.origins) or left_out.without_loss or left_out.dropped
        are_mismatches = not had_documents and all(bad.mismatch for _, bad in left_out.bad)
        hashes = np.empty((0, 2), np.int64)
        if self.task.inputs.spec.exclusions:
            hashes = np.column_stack([batch.origins, selection.hashes])
        return EncodedWindow(
            documents=traced.documents,
            origins=traced.origins,
            bad=BadRecords(first=left_out.bad[:TOLD_PER_WINDOW], are_mismatches=are_mismatches),
            summary=_summary_of(fetched, left_out),
            hashes=hashes,
        )

    def _select(self, batch: RecordBatch, left_out: LeftOut, is_first: bool) -> Selection:
        """Drops the records that are not data, are damaged, or fail the filters."""
        if self.left_out_files:
            is_data = np.isin(batch.origins[:, 0], self.left_out_files, invert=True)
            batch = batch.take(np.flatnonzero(is_data))
        batch = without_damaged(batch, left_out)
        inputs = self.task.inputs
        try:
            selection = select(batch, inputs.spec, inputs.file_class, self.columns, is_first)
        except SelectionMismatch as mismatch:
            raise RecordFault(ConfigError, batch.origins[0].tolist(), f", {mismatch}") from None
        left_out.filtered += selection.filtered
        left_out.bad += selection.bad
        return selection

    def _tokenize(self, values: Column, origins: np.ndarray, left_out: LeftOut) -> _TracedDocuments:
        """Makes the documents of all the values at once. `origins` are those of their records."""
        try:
            documents = self._documents(values)
        except ConfigError:
            raise
        except BaseException as failure:  # Rust libraries raise their panics outside `Exception`.
            values = list(values)
            good = self._good_values(values, origins, left_out)
            if len(good) == len(values):
                raise DataError(f"The {self._culprit} raised {describe(failure)}") from failure
            origins = origins[good]
            documents = self._documents([values[index] for index in good])
        owners = documents.owner_of_each()
        left_out.empty += len(origins) - len(np.unique(owners))
        numbers_in_record = np.arange(len(owners)) - owners.searchsorted(owners)
        return _TracedDocuments(documents, np.column_stack([origins[owners], numbers_in_record]))

    def _good_values(self, values: list, origins: np.ndarray, left_out: LeftOut) -> list[int]:
        """Tries each value by itself, and returns the indices of those that are not bad."""
        good = []
        for index, origin in enumerate(origins.tolist()):
            try:
                self._documents([values[index]])
            except BadRecordError as error:
                left_out.bad.append((origin, error.bad))
            except BaseException as error:
                problem = f": the {self._culprit} raised {describe(error)}"
                raise RecordFault(DataError, origin, problem) from error
            else:
                good.append(index)
        return good

    @property
    def _culprit(self) -> str:
        """What a message blames if documents cannot be made."""
        return "task" if self.task.inputs.spec.has_user_task else "tokenizer"

    def _documents(self, values: Column) -> Documents:
        try:
            return self.task.documents(values, self._kept_tokens)
        except DataError as error:
            raise as_bad_record(error) from None

    def _fit(self, traced: _TracedDocuments, left_out: LeftOut) -> _TracedDocuments:
        """Applies the limits on length and the rule for long records, and drops empty documents."""
        length = self.rules.row_format.length
        owners = traced.documents.owner_of_each()
        is_filtered = long_records.outside(traced.documents, self.task.inputs.spec.lengths)
        is_filtered &= traced.documents.tokens.lengths > 0
        left_out.filtered += int(is_filtered.sum())
        is_long = long_records.too_long(traced.documents, length) & ~is_filtered
        left_out.too_long += int(is_long.sum())
        documents, is_dropped = long_records.fit(traced.documents, self.rules.long_records, length)
        is_dropped = is_dropped & ~is_filtered
        left_out.dropped += int(is_dropped.sum())
        left_out.dropped_tokens += int(long_records.whole_lengths(documents)[is_dropped].sum())
        has_tokens = documents.tokens.lengths > 0
        if not has_tokens.all():
            left_out.empty += len(np.setdiff1d(owners, owners[has_tokens]))

        fitted = traced._replace(documents=documents)
        is_kept = has_tokens & ~is_dropped & ~is_filtered
        if is_kept.all():
            return fitted
        return fitted.take(np.flatnonzero(is_kept))

    def _check_vocabulary(self, traced: _TracedDocuments) -> None:
        """Refuses an id that the model does not have. JAX would clamp it without a word."""
        limit = self.vocabulary_limit
        tokens = traced.documents.tokens
        if not limit or not len(tokens) or int(tokens.values.max()) < limit:
            return
        offenders = np.flatnonzero(tokens.any(tokens.values >= limit))
        if not len(offenders):  # The id is in a part that was left out.
            return
        first = int(offenders[0])
        raise RecordFault(
            ConfigError,
            traced.origins[first, :2].tolist(),
            f", has the id {int(tokens[first].max())}, but {self.vocabulary_name}{limit}. "
            "Raise vocab_size, or check the tokenizer and how the ids were saved.",
        )

    def _with_loss(self, traced: _TracedDocuments, left_out: LeftOut) -> _TracedDocuments:
        """Leaves out the documents in which no token is learnt. The first is never a target."""
        if LEARNT not in traced.documents.fields:
            return traced
        end = self._kept_tokens
        kept = np.flatnonzero([learnt[1:end].any() for learnt in traced.documents.fields[LEARNT]])
        left_out.without_loss = len(traced.origins) - len(kept)
        return traced.take(kept)

    def pack(
        self,
        encoded: EncodedWindow,
        seed: int | None,
        metrics: HostMetrics,
        excluded: Sequence[ExcludedValues] = (),
    ) -> Window:
        """Packs the documents into rows. Without a seed, the documents and rows keep their order.

        Exclusions change the rows, but not the summary.
        """
        with metrics.stage("pack", self._source_name):
            provenance = Provenance(encoded.origins, encoded.firsts)
            if seed is not None and not self.rules.recuts(provenance):
                encoded = _shuffled(encoded, seed)
                provenance = Provenance(encoded.origins, encoded.firsts)
            is_excluded = _are_excluded(encoded, excluded)
            if self.rules.long_records == "error":
                self._refuse_long(encoded, is_excluded)

            row_seed = seed ^ 1 if seed else seed
            rows = assemble(encoded.documents, provenance, self.rules, row_seed)
            tokens, documents = rows.counts[-1, :2].tolist()
            summary = encoded.summary._replace(
                rows=len(rows.counts) - 1,
                tokens=tokens,
                documents=documents,
                checksum=rows.checksum(),
            )
            if self.rules.packing.method == "none":
                records = int(np.count_nonzero(encoded.origins[:, 2] == 0))
                summary = summary._replace(extra_rows=max(0, summary.rows - records))
            if is_excluded.any():
                provenance = provenance._replace(is_excluded=is_excluded)
                rows = assemble(encoded.documents, provenance, self.rules, row_seed)
        return Window(
            rows=rows,
            origins=encoded.origins,
            bad=encoded.bad,
            summary=summary,
            firsts=encoded.firsts,
        )

    def _refuse_long(self, encoded: EncodedWindow, is_excluded: np.ndarray) -> None:
        """Raises for the first document in its files that is longer than a row."""
        documents = encoded.documents
        origins = encoded.origins
        is_long = long_records.too_long(documents, self.rules.row_format.length) & ~is_excluded
        if not is_long.any():
            return
        first = min(np.flatnonzero(is_long).tolist(), key=lambda index: origins[index].tolist())
        message = long_records.refusal(
            tokens=int(long_records.whole_lengths(documents)[first]),
            long_documents=int(is_long.sum()),
            documents=len(is_long),
            row_length=self.task.row_length,
            task=self.task.inputs.settings.name,
        )
        raise RecordFault(ConfigError, origins[first, :2].tolist(), message)


def _summary_of(fetched: Fetched, left_out: LeftOut) -> WindowSummary:
    """Makes what is known of a window's summary before it is packed."""
    return WindowSummary(
        span=fetched.span,
        last=int(fetched.last),
        bad=len(left_out.bad),
        empty=left_out.empty,
        filtered=left_out.filtered,
        without_loss=left_out.without_loss,
        too_long=left_out.too_long,
        dropped=left_out.dropped,
        dropped_tokens=left_out.dropped_tokens,
    )


def _shuffled(encoded: EncodedWindow, seed: int) -> EncodedWindow:
    """Shuffles a window's documents."""
    indices = order.permutation(len(encoded.origins), seed)
    firsts = encoded.firsts
    if firsts is not None:
        firsts = firsts[indices]
    return encoded._replace(
        documents=encoded.documents.take(indices), origins=encoded.origins[indices], firsts=firsts
    )


def _are_excluded(encoded: EncodedWindow, excluded: Sequence[ExcludedValues]) -> np.ndarray:
    """Marks the documents whose record is in any of the lists."""
    record_origins = encoded.hashes[:, :2]
    hashes = encoded.hashes[:, 2:]
    is_listed = np.zeros(len(hashes), bool)
    for index, values in enumerate(excluded):
        is_listed |= values.contains(hashes[:, index])
    if not is_listed.any():
        return np.zeros(len(encoded.origins), bool)
    return np.isin(_record_ids(encoded.origins), _record_ids(record_origins[is_listed]))


def _record_ids(origins: np.ndarray) -> np.ndarray:
    """Turns each origin's file and number into one integer."""
    return origins[:, 0] * _RECORDS_PER_FILE + origins[:, 1]
