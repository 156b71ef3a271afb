"""From fetched records to a window: decode, transform, tokenize and pack."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import google_crc32c
import numpy as np

from ..base import ConfigError, DataError, Ragged, describe, log, order, redact
from ..config import SourceSpec
from ..formats import BadRecord, Column, Record, RecordBatch
from ..tasks import LEARNT, TOKENS, BadRecordError, Documents, Task
from .assembly import RowRules, Rows, assemble
from .bundles import Fetched, SourceFiles
from .plan import WindowPlan, WindowSummary

_LOGGED_PER_WINDOW = 3


class EncodedWindow(NamedTuple):
    documents: Documents
    origins: np.ndarray  # each document's file, and its number in it
    problem: str  # the first bad record
    summary: WindowSummary  # `pack` fills in its rows, documents and checksum.


class Window(NamedTuple):
    rows: Rows
    origins: np.ndarray
    problem: str
    summary: WindowSummary


@dataclass
class _LeftOut:
    """The records of a window that give no document."""

    bad: list[tuple[list[int], BadRecord]] = dataclasses.field(default_factory=list)  # each with its origin
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0


@dataclass(frozen=True)
class WindowMaker:
    files: SourceFiles
    task: Task
    rules: RowRules
    skips_bad_records: bool
    vocabulary_limit: int | None

    @property
    def spec(self) -> SourceSpec:
        return self.task.inputs.spec

    def seed_of(self, plan: WindowPlan) -> int | None:
        """The seed that shuffles a window's documents and rows, or None if they keep their order."""
        return order.seed_of(plan.epoch_seed, plan.key.bundle, plan.key.window) if self.files.layout.shuffle else None

    def encode(self, fetched: Fetched, epoch_seed: int) -> EncodedWindow:
        metrics, left_out = self.files.options.storage.metrics, _LeftOut()
        with metrics.stage("decode"):
            origins, values = self._read(self._sound(fetched.records, left_out), epoch_seed, left_out)
        with metrics.stage("tokenize"):
            origins, documents = self._encode(origins, values, left_out)
        if len(kept := np.flatnonzero(documents.tokens.lengths)) < len(origins):  # Some texts give no tokens.
            left_out.empty += len(origins) - len(kept)
            documents, origins = documents.take(kept), origins[kept]
        self._check_vocabulary(documents.tokens, origins)
        if LEARNT in documents.fields:
            end = self.rules.row_format.length if self.rules.packing.truncate else None
            kept = np.flatnonzero([learnt[1:end].any() for learnt in documents.fields[LEARNT]])
            left_out.without_loss, documents, origins = len(origins) - len(kept), documents.take(kept), origins[kept]
        problem = self._report(left_out, has_documents=len(origins) + left_out.without_loss > 0)
        counts = vars(left_out) | {"bad": len(left_out.bad)}
        return EncodedWindow(
            documents, origins, problem, WindowSummary(span=fetched.span, last=int(fetched.last), **counts)
        )

    def pack(self, encoded: EncodedWindow, seed: int | None) -> Window:
        documents, origins = encoded.documents, encoded.origins
        with self.files.options.storage.metrics.stage("pack"):
            if seed is not None:
                shuffled = order.permutation(len(origins), seed)
                documents, origins = documents.take(shuffled), origins[shuffled]
            rows = assemble(documents, self.rules, seed and seed ^ 1)
            checksum = google_crc32c.extend(google_crc32c.value(rows.fields[TOKENS]), rows.counts.tobytes()) or 1
        summary = encoded.summary._replace(
            rows=len(rows.offsets) - 1, documents=int(rows.counts[-1, 1]), checksum=checksum
        )
        return Window(rows, origins, encoded.problem, summary)

    def _sound(self, batch: RecordBatch, left_out: _LeftOut) -> RecordBatch:
        """The batch without its damaged records, and without those of excluded files."""
        if self.files.excluded:
            batch = batch.take(np.flatnonzero(~np.isin(batch.origins[:, 0], self.files.excluded)))
        if isinstance(batch.stored, list) and BadRecord in map(type, batch.stored):
            damaged = np.array([type(item) is BadRecord for item in batch.stored])
            left_out.bad += [(batch.origins[i].tolist(), batch.stored[i]) for i in np.flatnonzero(damaged)]
            batch = batch.take(np.flatnonzero(~damaged))
        return batch

    def _read(self, batch: RecordBatch, epoch_seed: int, left_out: _LeftOut) -> tuple[np.ndarray, Column]:
        """The origins of the records that the task takes, and what it takes from each."""
        if not self.spec.transforms and (column := self.task.read_all(batch)) is not None:
            return batch.origins, column
        origins, values = [], []
        for origin, record in zip(batch.origins.tolist(), self._decode(batch), strict=True):
            try:
                if isinstance(record, BadRecord):
                    left_out.bad.append((origin, record))
                elif record is None and self.spec.dataset is None:
                    left_out.empty += 1
                elif record is None or (record := self._transform(record, origin, epoch_seed)) is None:
                    left_out.filtered += 1
                elif (value := self.task.read(record)) is None:
                    left_out.empty += 1
                else:
                    origins.append(origin)
                    values.append(value)
            except BadRecordError as error:
                left_out.bad.append((origin, error.bad))
            except ConfigError:
                raise
            except Exception as error:
                where = self.files.where(*origin)
                raise DataError(f"{where}: a transform or formatter raised {describe(error)}") from error
        return np.array(origins, np.int64).reshape(-1, 2), values

    def _decode(self, batch: RecordBatch) -> Sequence[Record | BadRecord | None]:
        return self.files.file_class.decode(batch, self.files.options)

    def _transform(self, record: Record, origin: list[int], epoch_seed: int) -> Record | None:
        if not self.spec.transforms:
            return record
        value = dict(record)
        for i, transform in enumerate(self.spec.transforms):
            if hasattr(transform, "filter"):
                if not transform.filter(value):
                    return None
            elif hasattr(transform, "random_map"):
                rng = np.random.Generator(np.random.Philox(key=order.seed_of(epoch_seed, *origin, i)))
                value = transform.random_map(value, rng)
            else:
                value = transform.map(value)
        return value if isinstance(value, Mapping) else {self.spec.columns[0]: value}

    def _encode(self, origins: np.ndarray, values: Column, left_out: _LeftOut) -> tuple[np.ndarray, Documents]:
        """Encodes all at once. If that fails, it looks for the records to blame and leaves them out."""
        try:
            return origins, self.task.encode(values)
        except BaseException as failure:  # Rust libraries raise their panics outside `Exception`.
            good = []
            for i, origin in enumerate(origins.tolist()):
                try:
                    self.task.encode([values[i]])
                    good.append(i)
                except BadRecordError as error:
                    left_out.bad.append((origin, error.bad))
                except BaseException as error:
                    raise DataError(f"{self.files.where(*origin)}: the tokenizer raised {describe(error)}") from error
            if len(good) == len(origins):
                raise DataError(f"The tokenizer raised {describe(failure)}") from failure
        return origins[good], self.task.encode([values[i] for i in good])

    def _check_vocabulary(self, tokens: Ragged, origins: np.ndarray) -> None:
        """JAX would clamp a larger id without a word."""
        if self.vocabulary_limit and len(origins) and int(tokens.values.max()) >= self.vocabulary_limit:
            for ids, origin in zip(tokens, origins.tolist(), strict=True):
                if (largest := int(ids.max())) >= self.vocabulary_limit:
                    raise ConfigError(
                        f"{self.files.where(*origin)}, has the id {largest}, but vocab_size={self.vocabulary_limit}. "
                        "Raise vocab_size, or check the tokenizer and how the ids were saved."
                    )

    def _report(self, left_out: _LeftOut, has_documents: bool) -> str:
        """Describes the first bad record, and logs the first few if they are being skipped."""
        problems = [f"{self.files.where(*origin)}, {bad.problem}" for origin, bad in left_out.bad[:_LOGGED_PER_WINDOW]]
        problems = [redact(problem if problem.endswith("?") else f"{problem}.") for problem in problems]
        if self.skips_bad_records:
            for problem in problems:
                log.warning("Skipping a bad record (one of %d read together): %s", len(left_out.bad), problem)
        elif problems and not has_documents and all(bad.misfit for _, bad in left_out.bad):
            raise ConfigError(problems[0])
        return problems[0] if problems else ""
