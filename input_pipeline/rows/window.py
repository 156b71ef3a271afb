"""From fetched records to a window: decode, transform, tokenize and pack."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from input_pipeline import order
from input_pipeline.config.datasets import SourceSpec
from input_pipeline.errors import ConfigError, DataError, describe, log, redact
from input_pipeline.rows.assembly import RowRules, Rows, assemble
from input_pipeline.rows.record_checks import BadRecord
from input_pipeline.rows.tasks import Documents, Pretraining, Task
from input_pipeline.sources.reader import Bad
from input_pipeline.sources.source import Fetched, Record, Source
from input_pipeline.summary import Summary

_LOGGED_PER_WINDOW = 3


class Encoded(NamedTuple):
    documents: Documents
    origins: np.ndarray  # each document's file, and its number in it
    problem: str  # the first bad record
    summary: Summary  # but for what packing decides


class Window(NamedTuple):
    rows: Rows
    origins: np.ndarray
    problem: str
    summary: Summary


class WindowMaker:
    """`tolerant` says that bad records are being skipped, so each must be logged. Ids must be below `vocabulary`."""

    def __init__(
        self, spec: SourceSpec, source: Source, task: Task, rules: RowRules, tolerant: bool, vocabulary: int | None
    ) -> None:
        self.spec, self.source, self.rules, self.tolerant = spec, source, rules, tolerant
        self._task, self._vocabulary = task, vocabulary
        self._muted = {i for i, file in enumerate(source.files) if file.muted and not source.options.format_1}
        self._meter = source.options.storage.meter

    def encode(self, fetched: Fetched, seed: int) -> Encoded:
        """`seed` is that of the epoch."""
        with self._meter.stage("decode"):
            records, taken, bad, empty, filtered = self._take(fetched.records, seed)
        with self._meter.stage("tokenize"):
            documents = self._encode(records, taken, bad)
        origins = np.array([[record[0] for record in records], [record[1] for record in records]], np.int64).T
        if len(kept := np.flatnonzero(documents.ids.lengths)) < len(origins):  # texts that gave no tokens
            empty += len(origins) - len(kept)
            documents, origins = documents.select(kept), origins[kept]
        self._check_vocabulary(documents, origins)
        without_loss = 0
        if documents.only_flagged and len(kept := self._with_loss(documents)) < len(origins):
            without_loss, documents, origins = len(origins) - len(kept), documents.select(kept), origins[kept]
        problems = [f"{self.source.where(record)}, {what.problem}" for record, what in bad[:_LOGGED_PER_WINDOW]]
        problems = [redact(problem if problem.endswith("?") else f"{problem}.") for problem in problems]
        if bad and not len(origins) and all(what.misfit for _, what in bad) and not without_loss and not self.tolerant:
            raise ConfigError(problems[0])
        for problem in problems if self.tolerant else ():
            log.warning("Skipping a bad record (one of %d in its window): %s", len(bad), problem)
        counts = {"bad": len(bad), "empty": empty, "filtered": filtered, "without_loss": without_loss}
        summary = Summary(span=fetched.span, last=int(fetched.last), **counts)
        return Encoded(documents, origins, problems[0] if problems else "", summary)

    def _check_vocabulary(self, documents: Documents, origins: np.ndarray) -> None:
        """JAX would clamp a larger id without a word."""
        if self._vocabulary and len(origins) and int(documents.ids.values.max()) >= self._vocabulary:
            for ids, (file, number) in zip(documents.ids, origins.tolist(), strict=True):
                if (largest := int(ids.max())) >= self._vocabulary:
                    raise ConfigError(
                        f"{self.source.where((file, number, None))}, has the id {largest}, but vocab_size="
                        f"{self._vocabulary}. Raise vocab_size, or check the tokenizer and how the ids were saved."
                    )

    def _with_loss(self, documents: Documents) -> np.ndarray:
        """The documents that still have a target to learn once they are truncated."""
        end = self.rules.length if self.rules.truncate else None
        return np.flatnonzero([flags[1:end].any() for flags in documents.flags or ()])

    def pack(self, encoded: Encoded, seed: int | None) -> Window:
        """`seed` is the window's own, or None to keep the order."""
        documents, origins = encoded.documents, encoded.origins
        with self._meter.stage("pack"):
            if seed is not None:
                shuffled = order.permutation(len(origins), seed)
                documents, origins = documents.select(shuffled), origins[shuffled]
            rows = assemble(documents, self.rules, seed and seed ^ 1)
            checksum = google_crc32c.extend(google_crc32c.value(rows.tokens), rows.counts.tobytes()) or 1
        summary = encoded.summary._replace(
            rows=len(rows.offsets) - 1, documents=int(rows.counts[-1, 1]), checksum=checksum
        )
        return Window(rows, origins, encoded.problem, summary)

    def _take(self, fetched: list[Record], seed: int) -> tuple[list[Record], Any, list, int, int]:
        source, task = self.source, self._task
        if self._muted:
            fetched = [record for record in fetched if record[0] not in self._muted]
        bad = [(record, record[2]) for record in fetched if type(record[2]) is Bad]
        if bad:
            fetched = [record for record in fetched if type(record[2]) is not Bad]
        items = [record[2] for record in fetched]
        if isinstance(task, Pretraining) and not self.spec.transforms:
            column = source.format.column(items, task.name, task.column.holds_ids)
            if column is not None:
                return list(fetched), column, bad, 0, 0
        records, taken, empty, filtered = [], [], 0, 0
        for record, value in zip(fetched, self._decode(items), strict=True):
            try:
                if type(value) is Bad:
                    bad.append((record, value))
                elif value is None and self.spec.dataset is None:
                    empty += 1
                elif value is None or (
                    self.spec.transforms and (value := self._transform(value, record, seed)) is None
                ):
                    filtered += 1
                elif (value := task.take(value)) is None:  # type: ignore[arg-type]
                    empty += 1
                else:
                    records.append(record)
                    taken.append(value)
            except BadRecord as error:
                bad.append((record, error.bad))
            except ConfigError:
                raise
            except Exception as error:
                raise DataError(f"{source.where(record)}: a transform or formatter raised {describe(error)}") from error
        return records, taken, bad, empty, filtered

    def _decode(self, items: list[Any]) -> list[Any]:
        return self.source.format.decode(items, self.source.options)

    def _transform(self, columns: Any, record: Record, seed: int) -> Any:
        value: Any = dict(columns)
        for i, transform in enumerate(self.spec.transforms):
            if hasattr(transform, "filter"):
                if not transform.filter(value):
                    return None
            elif hasattr(transform, "random_map"):
                rng = np.random.Generator(np.random.Philox(key=order.seed_of(seed, record[0], record[1], i)))
                value = transform.random_map(value, rng)
            else:
                value = transform.map(value)
        return value if isinstance(value, Mapping) else {self.spec.columns[0]: value}

    def _encode(self, records: list[Record], taken: Any, bad: list[tuple[Record, Bad]]) -> Documents:
        """Encodes all at once. If that fails it looks for the records to blame, and moves them to `bad`."""
        try:
            return self._task.encode(taken)
        except BaseException as failure:  # Rust libraries raise their panics outside `Exception`.
            good = []
            for record, value in zip(records, taken, strict=True):
                try:
                    self._task.encode([value])
                    good.append((record, value))
                except BadRecord as error:
                    bad.append((record, error.bad))
                except BaseException as error:
                    raise DataError(f"{self.source.where(record)}: the tokenizer raised {describe(error)}") from error
            if len(good) == len(records):
                raise DataError(f"The tokenizer raised {describe(failure)}") from failure
        records[:] = [record for record, _ in good]
        return self._task.encode([value for _, value in good])
