"""MaxText's block diffusion: in each block some tokens are masked, and those are the ones to be learnt."""

from typing import Any

import numpy as np

from ..config import DiffusionSettings
from ..formats import Record
from ..rows import LEARNT, TOKENS, Array, BadRecordError, Field
from .task import Task, Values, WrappingTask

_CORRUPTED, _LOSS, _COMPLETION = "corruption_mask", "targets_loss_mask", "completion_mask"


class BlockDiffusion(WrappingTask):
    reads_token_files = True

    def __init__(self, inner: Task, settings: DiffusionSettings) -> None:
        super().__init__(inner)
        self._settings, self.packs = settings, False
        self.fields = [
            Field(_CORRUPTED),
            Field(_LOSS),
            *[Field(_COMPLETION)] * settings.marks_completions,
        ]

    def read(self, record: Record, rng: Any) -> tuple[Any, np.random.Generator] | None:
        return None if (value := self.inner.read(record, rng)) is None else (value, rng)

    def encode(self, values: Values) -> list[list[dict[str, np.ndarray]]]:
        documents = self.inner.documents([value for value, _ in values])
        owners = documents.owner_of_each().tolist()
        noised: list[list[dict[str, np.ndarray]]] = [[] for _ in values]
        for ids, learnt, owner in zip(documents.tokens, documents.learnt, owners, strict=True):
            end = (
                len(ids) - learnt[::-1].argmax() if len(ids) else 0
            )  # Templates write a newline after the last reply.
            # The record's own generator is left as it is. It comes here twice when the bad records
            # of a window are being looked for.
            _, record_rng = values[owner]
            rng = np.random.default_rng(record_rng.bit_generator.jumped(1 + len(noised[owner])))
            document = {TOKENS: ids[:end], **self._noise(learnt[:end], rng)}
            if LEARNT in documents.fields:
                document[LEARNT] = learnt[:end]
            if self._settings.marks_completions:
                document[_COMPLETION] = learnt[:end]
            noised[owner].append(document)
        return noised

    def _noise(self, learnt: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Blocks count from the start of each row that the document may be cut into."""
        size, length = self._settings.block_size, self.row_length
        rows, places = np.divmod(np.arange(len(learnt)), length)
        blocks, is_first = rows * -(-length // size) + places // size, places % size == 0
        if (learnt[:-1] & ~learnt[1:] & ~is_first[1:]).any():
            raise BadRecordError(
                "has a prompt after a reply within one block, which would show it to that reply"
            )
        is_seed = is_first & self._settings.keeps_seeds
        eligible, count = learnt & ~is_seed, blocks.max(initial=0) + 1
        chosen = eligible & (
            rng.random(len(learnt)) < rng.uniform(self._settings.least_noise, 1, count)[blocks]
        )
        lots, best = np.where(eligible, rng.random(len(learnt)), -1), np.zeros(count)
        np.maximum.at(best, blocks, lots)
        chosen |= (lots == best[blocks]) & (np.bincount(blocks, chosen, count) == 0)[
            blocks
        ]  # Each block masks one.
        return {_CORRUPTED: chosen, _LOSS: chosen | (learnt & is_seed & (places > 0))}

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        clean = batch["inputs"]
        noised = clean.__array_namespace__().where(
            batch[_CORRUPTED] > 0, self._settings.mask_id, clean
        )
        return batch | {
            "inputs": noised,
            "targets": clean,
            "targets_segmentation": batch["inputs_segmentation"],
        }
