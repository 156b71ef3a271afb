"""Feeds Tunix's RL learners, which take each prompt as text, with the columns for its reward.

A learner needs batches with no empty row, and may save in the middle of one. So prompts wait in a
queue between the iterator and the learner. A checkpoint says which were waiting, and a resume
reads just their batches again.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import ConfigError, Json, StateError, log, order
from ..config import Config
from ..devices import CheckpointableIterator, create_host_iterator
from ..stream import Batch
from .checkpoints import SavedPlace, resume, save_with

_WAITING = "input_pipeline_waiting_prompts"  # in a checkpoint's metadata
_PLACEHOLDER_KEYS = ("batch_layout", "enable_rampup_batch_size", "generate_padding_batch_train")


class _Origin(NamedTuple):
    """How to read one batch again."""

    state: dict[str, Json]  # just before it
    checksum: str  # of its prompts


class _Prompt(NamedTuple):
    """One real row of a batch."""

    columns: dict[str, Any]
    origin: _Origin
    number: int  # among the batch's real rows


def connect_learner(learner: Any, config: Config) -> tuple["TrainingPrompts", Iterable | None]:
    """Does the work of `connect` for an RL learner."""
    if isinstance(getattr(learner._create_micro_batch_iterator, "__self__", None), TrainingPrompts):
        raise ConfigError("This learner has its data already. Connect a new one, and only once.")
    for key in _PLACEHOLDER_KEYS:
        if config.differs_from_default(key):
            raise ConfigError(f"Tunix's learners have no use for {key}. Remove it.")
    train, evaluation = create_host_iterator(config)
    prompts = TrainingPrompts(train, config.drop_remainder)
    actor = learner.rl_engine.actor_trainer
    if resume(actor, train, config.allow_data_restart):
        prompts.read_again(actor._restored_custom_metadata.get(_WAITING, []))
    save_with(actor, prompts.place)
    learner._iter_steps = learner._last_iter_step  # It would skip batches until the two are equal.
    learner._create_micro_batch_iterator = prompts.micro_batches
    if evaluation is None:
        return prompts, None
    return prompts, EvaluationPrompts(evaluation)


class TrainingPrompts:
    """The batches of prompts for a learner. It also offers what steers and describes the data."""

    def __init__(self, iterator: CheckpointableIterator, drop_remainder: bool = False) -> None:
        self.source_names = iterator.source_names
        self.tokenizer = iterator.tokenizer
        self.set_weights = iterator.set_weights
        self.stats = iterator.stats
        self.close = iterator.close
        self._iterator = iterator
        self._drop_remainder = drop_remainder
        self._rows = 0  # of a batch, once one has been read
        self._waiting = collections.deque[_Prompt]()
        self._latest: list[_Prompt] = []  # the last batch that the learner got
        self._taken = 0  # how many of those it has taken up

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        """Returns a full batch. The last one of the data is dropped, or repeats its prompts."""
        while not self._rows or len(self._waiting) < self._rows:
            try:
                self._waiting += self._read()
            except StopIteration:
                if self._waiting and self._drop_remainder:
                    log.warning("drop_remainder: dropping the last %d prompts.", len(self._waiting))
                    self._waiting.clear()
                if not self._waiting:
                    raise
                break
        count = min(self._rows, len(self._waiting))
        self._latest = [self._waiting.popleft() for _ in range(count)]
        self._taken = count
        filled = itertools.islice(itertools.cycle(self._latest), self._rows)
        return _batch_of([prompt.columns for prompt in filled])

    def micro_batches(self, batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
        """Cuts batches up in the learner's place, to know how far it has come within each.

        Its own way would also turn a column of lists into one array, or fail to.
        """
        for batch in batches:
            for start in range(0, self._rows, rows):
                self._taken = start + rows
                yield {name: column[start : start + rows] for name, column in batch.items()}

    def place(self) -> SavedPlace:
        """Returns the iterator's state, and the prompts that it has given and the learner lacks."""
        waiting = [*self._latest[self._taken :], *self._waiting]
        batches = []
        for origin, prompts in itertools.groupby(waiting, key=lambda prompt: prompt.origin):
            batches.append({**origin._asdict(), "first": next(prompts).number})
        return SavedPlace(self._iterator.get_state(), {_WAITING: batches})

    def read_again(self, batches: Sequence[Mapping[str, Json]]) -> None:
        """Puts the prompts that `place` listed back in the queue. The iterator ends as it was."""
        state = self._iterator.get_state()
        for batch in batches:
            self._iterator.set_state(batch["state"])
            prompts = self._read()
            if not prompts or prompts[0].origin.checksum != batch["checksum"]:
                raise StateError(
                    "This checkpoint was saved in the middle of a batch of prompts, and that batch "
                    "is another now. Resume with the keys that it was saved with, and change them "
                    "at a checkpoint that ends a batch."
                )
            self._waiting += prompts[batch["first"] :]
        if batches:
            self._iterator.set_state(state)

    def _read(self) -> list[_Prompt]:
        state = self._iterator.get_state()
        batch = next(self._iterator)
        self._rows = len(batch["prompts"])
        rows = _real_rows(batch)
        origin = _Origin(state, checksum=order.fingerprint([row["prompts"] for row in rows]))
        return [_Prompt(columns, origin, number) for number, columns in enumerate(rows)]


class EvaluationPrompts:
    """Each loop over it sees every prompt of the evaluation once. A batch may be short."""

    def __init__(self, iterator: CheckpointableIterator) -> None:
        self.source_names = iterator.source_names
        self.stats = iterator.stats
        self.close = iterator.close
        self._iterator = iterator

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._iterator:
            rows = _real_rows(batch)
            if rows:
                yield _batch_of(rows)


def _real_rows(batch: Batch) -> list[dict[str, Any]]:
    """Lists the rows that have a prompt, without their ids: a learner tokenizes by itself."""
    is_real = batch["prompt_mask"].max(axis=1) > 0
    names = [name for name in batch if name not in ("prompt_ids", "prompt_mask")]
    columns = [batch[name][is_real].tolist() for name in names]
    rows = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    if any(row["prompts"] is None for row in rows):
        raise ConfigError("A learner takes text, but these prompts are ids. Set tokenizer_path.")
    return rows


def _batch_of(rows: Sequence[Mapping[str, Any]]) -> Batch:
    """Makes each column an array of objects, which Tunix repeats and joins without a change."""
    return {name: np.fromiter((row[name] for row in rows), object, len(rows)) for name in rows[0]}
