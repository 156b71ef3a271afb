"""From fetched records to a window: decode, transform, tokenize and pack. It reads nothing, so a worker can do it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, HostMetrics, PipelineError, Ragged, describe, order
from ..config import SourceSpec
from ..formats import BadRecord, Column, Record, RecordBatch, WantedColumns
from ..rows import (
    LEARNT,
    BadRecordError,
    Documents,
    Provenance,
    RowRules,
    Rows,
    assemble,
    long_records,
)
from ..sources import ExcludedValues, SelectionMismatch, select
from ..tasks import Task, generator_of
from .bundles import Fetched
from .plan import WindowSummary

Origin = list[int]
"""A record's file, and its number in it."""
_TOLD_PER_WINDOW = 3


class RecordFault(Exception):
    """An error whose message must begin with where a record is, which only the holder of the files can say."""

    def __init__(self, kind: type[PipelineError], origin: Origin, rest: str) -> None:
        self.kind, self.origin, self.rest = kind, origin, rest


class BadRecords(NamedTuple):
    first: list[tuple[Origin, BadRecord]]
    are_mismatches: bool = (
        False  # No record gives a document, and all of them for a reason in the config.
    )


class EncodedWindow(NamedTuple):
    documents: Documents
    origins: np.ndarray  # [documents, 3]: the record's origin, and which of its documents this is
    bad: BadRecords
    summary: WindowSummary  # `pack` fills in what it learns.
    hashes: np.ndarray  # for each record its origin, then the hash of its value for each exclusion
    firsts: np.ndarray | None = None  # as in `Provenance`

    def parts(self, parts: Sequence[tuple[int, int, int]]) -> "EncodedWindow":
        """Each part is a document with a first and an end token."""
        chosen, starts, stops = np.array(parts, np.int64).reshape(-1, 3).T
        firsts, is_whole = (
            self._firsts()[chosen],
            stops - starts == self.documents.tokens.lengths[chosen],
        )
        firsts = np.where(is_whole, firsts, np.maximum(firsts, 0) + starts)
        documents = self.documents.parts(chosen, starts, stops)
        return self._replace(documents=documents, origins=self.origins[chosen], firsts=firsts)

    def _firsts(self) -> np.ndarray:
        return np.full(len(self.origins), -1) if self.firsts is None else self.firsts

    @classmethod
    def concatenate(cls, parts: Sequence["EncodedWindow"], last: bool) -> "EncodedWindow":
        counts = np.sum([part.summary for part in parts], axis=0).tolist()
        bad = BadRecords([each for part in parts for each in part.bad.first][:_TOLD_PER_WINDOW])
        documents = Documents.concatenate([part.documents for part in parts])
        origins = np.concatenate([part.origins for part in parts])
        summary, hashes = (
            WindowSummary(*counts)._replace(last=int(last)),
            np.concatenate([p.hashes for p in parts]),
        )
        firsts = (
            np.concatenate([p._firsts() for p in parts])
            if any(p.firsts is not None for p in parts)
            else None
        )
        return cls(documents, origins, bad, summary, hashes, firsts)


class Window(NamedTuple):
    rows: Rows
    origins: np.ndarray
    bad: BadRecords
    summary: WindowSummary
    firsts: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.origins.nbytes


class Job(NamedTuple):
    fetched: Fetched
    epoch_seed: int
    packs: bool = False
    packing_seed: int | None = None


@dataclass
class _LeftOut:
    """The records of a window that give no document, and the documents that do not fit a row."""

    bad: list[tuple[Origin, BadRecord]] = dataclasses.field(default_factory=list)
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0
    too_long: int = 0
    dropped: int = 0
    dropped_tokens: int = 0


@dataclass(frozen=True, eq=False)
class WindowEncoder:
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
        return self.task.is_random or any(
            hasattr(each, "random_map") for each in self.task.inputs.spec.transforms
        )

    @property
    def _kept_tokens(self) -> int | None:
        """Of each document, if the rest is truncated."""
        return self.rules.row_format.length if self.rules.long_records == "truncate" else None

    def run(self, job: Job, metrics: HostMetrics) -> EncodedWindow | Window:
        encoded = self.encode(job.fetched, job.epoch_seed, metrics)
        if job.packs:
            return self.pack(encoded, job.packing_seed, metrics)
        return encoded._replace(
            documents=encoded.documents.narrowed()
        )  # It will be held for a while.

    def encode(self, fetched: Fetched, epoch_seed: int, metrics: HostMetrics) -> EncodedWindow:
        skipped = fetched.blanks * self.task.inputs.file_class.skips_filtered
        left_out = _LeftOut(empty=fetched.blanks - skipped, filtered=skipped)
        with metrics.stage("decode"):
            batch, hashes = self._select(self._sound(fetched.records, left_out), left_out)
            origins, values = self._read(batch, epoch_seed, left_out)
        with metrics.stage("tokenize"):
            origins, documents = self._encode(origins, values, left_out)
        origins, documents = self._fit(origins, documents, left_out)
        self._check_vocabulary(documents.tokens, origins)
        if LEARNT in documents.fields:
            end = self._kept_tokens
            kept = np.flatnonzero([learnt[1:end].any() for learnt in documents.fields[LEARNT]])
            left_out.without_loss, documents, origins = (
                len(origins) - len(kept),
                documents.take(kept),
                origins[kept],
            )
        if (
            self.shuffles
        ):  # Sorted, a cached window does not depend on the epoch that first read it.
            in_order = np.lexsort(origins.T[::-1])
            documents, origins = documents.take(in_order), origins[in_order]
            left_out.bad.sort(key=lambda each: each[0])
        are_mismatches = not len(origins) + left_out.without_loss + left_out.dropped and all(
            bad.mismatch for _, bad in left_out.bad
        )
        summary = WindowSummary(
            span=fetched.span, last=int(fetched.last), **vars(left_out) | {"bad": len(left_out.bad)}
        )
        bad = BadRecords(left_out.bad[:_TOLD_PER_WINDOW], are_mismatches)
        return EncodedWindow(documents, origins, bad, summary, hashes)

    def check_columns(self, batch: RecordBatch) -> None:
        """Raises if the filters or the exclusions do not fit these records."""
        self._select(self._sound(batch, _LeftOut()), _LeftOut(), is_first=True)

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
        documents = encoded.documents
        provenance = Provenance(encoded.origins, encoded.firsts)
        with metrics.stage("pack"):
            if seed is not None and not self.rules.recuts(provenance):
                shuffled = order.permutation(len(encoded.origins), seed)
                documents = documents.take(shuffled)
                firsts = None if encoded.firsts is None else encoded.firsts[shuffled]
                provenance = Provenance(encoded.origins[shuffled], firsts)
            is_excluded = _are_excluded(provenance.origins, encoded.hashes, excluded)
            if self.rules.long_records == "error":
                self._refuse_long(documents, provenance.origins, is_excluded)
            rows = assemble(documents, provenance, self.rules, seed and seed ^ 1)
            tokens, count = rows.counts[-1, :2].tolist()
            summary = encoded.summary._replace(
                rows=len(rows.counts) - 1, tokens=tokens, documents=count, checksum=rows.checksum()
            )
            if self.rules.packing.method == "none":
                records = np.count_nonzero(provenance.origins[:, 2] == 0)
                summary = summary._replace(extra_rows=max(0, summary.rows - int(records)))
            if is_excluded.any():
                rows = assemble(
                    documents,
                    provenance._replace(is_excluded=is_excluded),
                    self.rules,
                    seed and seed ^ 1,
                )
        return Window(rows, provenance.origins, encoded.bad, summary, provenance.firsts)

    def _refuse_long(
        self, documents: Documents, origins: np.ndarray, is_excluded: np.ndarray
    ) -> None:
        is_long = long_records.too_long(documents, self.rules.row_format.length) & ~is_excluded
        if not is_long.any():
            return
        first = min(np.flatnonzero(is_long).tolist(), key=lambda index: origins[index].tolist())
        message = long_records.refusal(
            tokens=int(long_records.whole_lengths(documents)[first]),
            long_documents=int(is_long.sum()),
            documents=len(is_long),
            row_length=self.task.row_length,
            is_pair=self.task.inputs.settings.name == "dpo",
        )
        raise RecordFault(ConfigError, origins[first, :2].tolist(), message)

    def _fit(
        self, origins: np.ndarray, documents: Documents, left_out: _LeftOut
    ) -> tuple[np.ndarray, Documents]:
        """Gives each document its origin, and leaves out the empty ones and those dropped for their length."""
        owners = documents.owner_of_each()
        numbers_in_record = np.arange(len(owners)) - owners.searchsorted(owners)
        left_out.too_long += int(
            long_records.too_long(documents, self.rules.row_format.length).sum()
        )
        documents, is_dropped = long_records.fit(
            documents, self.rules.long_records, self.rules.row_format.length
        )
        has_tokens = documents.tokens.lengths > 0
        left_out.empty += len(origins) - len(np.unique(owners[has_tokens]))
        left_out.dropped += int(is_dropped.sum())
        left_out.dropped_tokens += int(long_records.whole_lengths(documents)[is_dropped].sum())
        origins = np.column_stack([origins[owners], numbers_in_record])
        kept = np.flatnonzero(has_tokens & ~is_dropped)
        if len(kept) == len(origins):
            return origins, documents
        return origins[kept], documents.take(kept)

    def _select(
        self, batch: RecordBatch, left_out: _LeftOut, is_first: bool = False
    ) -> tuple[RecordBatch, np.ndarray]:
        """The records that pass the filters, and the `hashes` of an `EncodedWindow`."""
        spec = self.task.inputs.spec
        try:
            selection = select(batch, spec, self.task.inputs.file_class, self.columns, is_first)
        except SelectionMismatch as mismatch:
            raise RecordFault(ConfigError, batch.origins[0].tolist(), f", {mismatch}") from None
        left_out.filtered += selection.filtered
        left_out.bad += selection.bad
        if not spec.exclusions:
            return selection.records, np.empty((0, 2), np.int64)
        return selection.records, np.column_stack([selection.records.origins, selection.hashes])

    def _sound(self, batch: RecordBatch, left_out: _LeftOut) -> RecordBatch:
        """The batch without its damaged records, and without those of files that are not data."""
        if self.left_out_files:
            batch = batch.take(np.flatnonzero(~np.isin(batch.origins[:, 0], self.left_out_files)))
        if isinstance(batch.stored, list) and BadRecord in map(type, batch.stored):
            damaged = np.array([type(item) is BadRecord for item in batch.stored])
            left_out.bad += [
                (batch.origins[i].tolist(), batch.stored[i]) for i in np.flatnonzero(damaged)
            ]
            batch = batch.take(np.flatnonzero(~damaged))
        return batch

    def _read(
        self, batch: RecordBatch, epoch_seed: int, left_out: _LeftOut
    ) -> tuple[np.ndarray, Column]:
        """The origins of the records that the task takes, and what it takes from each."""
        if (
            len(batch)
            and not self.task.inputs.spec.transforms
            and (column := self.task.read_all(batch)) is not None
        ):
            return batch.origins, column
        origins, values, spec = [], [], self.task.inputs.spec
        for origin, record in zip(
            batch.origins.tolist(),
            self.task.inputs.file_class.decode(batch, self.columns),
            strict=True,
        ):
            try:
                if isinstance(record, BadRecord):
                    left_out.bad.append((origin, record))
                elif record is None and not self.task.inputs.file_class.filters_itself:
                    left_out.empty += 1
                elif (
                    record is None
                    or (record := transformed(record, spec, origin, epoch_seed)) is None
                ):
                    left_out.filtered += 1
                elif (value := self._read_one(record, origin, epoch_seed)) is None:
                    left_out.empty += 1
                else:
                    origins.append(origin)
                    values.append(value)
            except BadRecordError as error:
                left_out.bad.append((origin, error.bad))
            except ConfigError:
                raise
            except Exception as error:
                culprit = (
                    "the task or a transform" if spec.has_user_task else "a transform or formatter"
                )
                raise RecordFault(
                    DataError, origin, f": {culprit} raised {describe(error)}"
                ) from error
        return np.array(origins, np.int64).reshape(-1, 2), values

    def _read_one(self, record: Record, origin: Origin, epoch_seed: int) -> object:
        rng = (
            generator_of(order.seed_of(epoch_seed, *origin, "task"))
            if self.task.is_random
            else None
        )
        try:
            return self.task.read(record, rng)
        except DataError as error:
            raise _as_bad_record(error) from None

    def _documents(self, values: Column) -> Documents:
        try:
            return self.task.documents(values, self._kept_tokens)
        except DataError as error:
            raise _as_bad_record(error) from None

    def _encode(
        self, origins: np.ndarray, values: Column, left_out: _LeftOut
    ) -> tuple[np.ndarray, Documents]:
        """Encodes all at once. If that fails, it looks for the records to blame and leaves them out."""
        try:
            return origins, self._documents(values)
        except ConfigError:
            raise
        except BaseException as failure:  # Rust libraries raise their panics outside `Exception`.
            good, values = [], list(values)
            culprit = "task" if self.task.inputs.spec.has_user_task else "tokenizer"
            for i, origin in enumerate(origins.tolist()):
                try:
                    self._documents([values[i]])
                    good.append(i)
                except BadRecordError as error:
                    left_out.bad.append((origin, error.bad))
                except BaseException as error:
                    raise RecordFault(
                        DataError, origin, f": the {culprit} raised {describe(error)}"
                    ) from error
            if len(good) == len(origins):
                raise DataError(f"The {culprit} raised {describe(failure)}") from failure
        return origins[good], self._documents([values[i] for i in good])

    def _check_vocabulary(self, tokens: Ragged, origins: np.ndarray) -> None:
        """JAX would clamp a larger id without a word."""
        if (
            self.vocabulary_limit
            and len(origins)
            and int(tokens.values.max()) >= self.vocabulary_limit
        ):
            for ids, origin in zip(tokens, origins[:, :2].tolist(), strict=True):
                if (largest := int(ids.max())) >= self.vocabulary_limit:
                    problem = f", has the id {largest}, but {self.vocabulary_name}{self.vocabulary_limit}."
                    advice = "Raise vocab_size, or check the tokenizer and how the ids were saved."
                    raise RecordFault(ConfigError, origin, f"{problem} {advice}")


def _are_excluded(
    origins: np.ndarray, hashes: np.ndarray, excluded: Sequence[ExcludedValues]
) -> np.ndarray:
    """Marks the documents whose record is in any of the lists. `hashes` are those of an `EncodedWindow`."""
    is_listed = np.zeros(len(hashes), bool)
    for index, values in enumerate(excluded):
        is_listed |= values.contains(hashes[:, 2 + index])
    if not is_listed.any():
        return np.zeros(len(origins), bool)
    listed = hashes[is_listed]
    return np.isin(origins[:, 0] * 2**42 + origins[:, 1], listed[:, 0] * 2**42 + listed[:, 1])


def transformed(record: Record, spec: SourceSpec, origin: Origin, epoch_seed: int) -> Record | None:
    """None if a transform filters it out."""
    if not spec.transforms:
        return record
    value = dict(record)
    for i, transform in enumerate(spec.transforms):
        if hasattr(transform, "filter"):
            if not transform.filter(value):
                return None
        elif hasattr(transform, "random_map"):
            value = transform.random_map(value, generator_of(order.seed_of(epoch_seed, *origin, i)))
        else:
            value = transform.map(value)
    return value if isinstance(value, Mapping) else {spec.columns[0]: value}


def _as_bad_record(error: DataError) -> BadRecordError:
    """A user's task raises the public error."""
    problem = f"is refused by the task: {str(error).removesuffix('.')}"
    return error if isinstance(error, BadRecordError) else BadRecordError(problem)
