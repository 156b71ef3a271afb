"""`training_objective=block_diffusion`: some tokens of each block are masked, and then learnt.

A block here is the model's: `causal_block_size` successive tokens of a row.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..base import ConfigError
from ..config import Config, IdleKeys, Keys, Preset, SourceSpec
from ..formats import Record
from ..rows import LEARNT, TOKENS, Array, BadRecordError, Field
from ..tasks import Task, Values, WrappingTask

_OBJECTIVE = "block_diffusion"
_CORRUPTED = "corruption_mask"
_LOSS = "targets_loss_mask"
_COMPLETION = "completion_mask"
_KEYS = ("block_diffusion_mask_id", "block_diffusion_min_noise", "block_diffusion_canvas_policy")
_STAND_IN = "(read by input_pipeline)"


@dataclasses.dataclass(frozen=True)
class DiffusionPreset(Preset):
    """Adds noise to the documents of whatever task a source has."""

    block_size: int
    mask_id: int
    least_noise: float
    keeps_seeds: bool  # whether a block's first token, its seed, is never masked
    marks_completions: bool  # whether the batch says which tokens are replies

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return config.training_objective == _OBJECTIVE

    @classmethod
    def from_config(cls, config: Config) -> Self:
        keeps_seeds = config.block_diffusion_canvas_policy == "seed_and_mask"
        if keeps_seeds and config.causal_block_size < 2:
            raise ConfigError(
                "block_diffusion_canvas_policy=seed_and_mask needs a causal_block_size of "
                "at least 2."
            )
        return cls(
            block_size=config.causal_block_size,
            mask_id=config.block_diffusion_mask_id,
            least_noise=config.block_diffusion_min_noise,
            keeps_seeds=keeps_seeds,
            marks_completions=config.use_sft,
        )

    @classmethod
    def idle_keys(cls, config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
        if not cls.is_chosen(config):
            yield IdleKeys(_KEYS, "training_objective=causal_lm")

    @classmethod
    def shown_to_maxtext(cls, keys: Keys) -> Keys:
        if keys.get("training_objective") != _OBJECTIVE:
            return {}
        # MaxText allows this objective only with its Hugging Face pipeline.
        return {
            "dataset_type": "hf",
            "hf_path": _STAND_IN,
            "hf_eval_split": _STAND_IN,
            "grain_worker_count": 1,
        }

    def shared(self) -> Keys:
        return {"block_diffusion_*": dataclasses.astuple(self)}

    def wrap_task(self, task: Task) -> Task:
        return BlockDiffusion(task, self)


class _Read(NamedTuple):
    """What the inner task read from a record, and the record's generator."""

    value: Any
    rng: np.random.Generator


class BlockDiffusion(WrappingTask):
    """Chooses the tokens to mask in each document, and masks them in the batch."""

    reads_token_files = True

    def __init__(self, inner: Task, settings: DiffusionPreset) -> None:
        super().__init__(inner)
        self._settings = settings
        self.packs = False
        fields = [Field(_CORRUPTED), Field(_LOSS)]
        if settings.marks_completions:
            fields.append(Field(_COMPLETION))
        self.fields = fields

    def read(self, record: Record, rng: Any) -> _Read | None:
        value = self.inner.read(record, rng)
        if value is None:
            return None
        return _Read(value=value, rng=rng)

    def encode(self, values: Values) -> list[list[dict[str, np.ndarray]]]:
        """Returns the documents of each record, with the masks of their noise."""
        documents = self.inner.documents([each.value for each in values])
        owners = documents.owner_of_each().tolist()
        by_record: list[list[dict[str, np.ndarray]]] = [[] for _ in values]
        for ids, learnt, owner in zip(documents.tokens, documents.learnt, owners, strict=True):
            # Each document gets a generator of its own, and the record's is left as it is. A record
            # comes here twice when the bad ones of a window are being looked for.
            jumps = 1 + len(by_record[owner])
            rng = np.random.default_rng(values[owner].rng.bit_generator.jumped(jumps))
            learnt = _through_last_learnt(learnt)
            document = {TOKENS: ids[: len(learnt)], **self._noise(learnt, rng)}
            if LEARNT in documents.fields:
                document[LEARNT] = learnt
            if self._settings.marks_completions:
                document[_COMPLETION] = learnt
            by_record[owner].append(document)
        return by_record

    def _noise(self, learnt: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns which tokens of a document are masked, and which carry loss."""
        # Blocks count from the start of each row that the document may be cut into.
        size = self._settings.block_size
        blocks_per_row = (self.row_length + size - 1) // size
        rows, places = np.divmod(np.arange(len(learnt)), self.row_length)
        blocks = rows * blocks_per_row + places // size
        starts_block = places % size == 0

        reply_ends = learnt[:-1] & ~learnt[1:]
        if (reply_ends & ~starts_block[1:]).any():
            raise BadRecordError(
                "has a prompt after a reply within one block, which would show it to that reply"
            )
        is_seed = starts_block & self._settings.keeps_seeds
        is_masked = self._choose_masked(learnt & ~is_seed, blocks, rng)
        # A seed is predicted from the block before it, which the first of a row does not have.
        has_loss = is_masked | (learnt & is_seed & (places > 0))
        return {_CORRUPTED: is_masked, _LOSS: has_loss}

    def _choose_masked(
        self, is_eligible: np.ndarray, blocks: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Masks each eligible token at its block's random rate, and at least one in each block.

        The order of the three draws decides the batches, so it must not change.
        """
        block_count = blocks.max(initial=0) + 1
        draws = rng.random(len(blocks))
        rates = rng.uniform(self._settings.least_noise, 1, block_count)
        is_masked = is_eligible & (draws < rates[blocks])

        # A block in which none is masked yet masks the token with the highest lot.
        lots = np.where(is_eligible, rng.random(len(blocks)), -1)
        highest = np.zeros(block_count)
        np.maximum.at(highest, blocks, lots)
        has_none = np.bincount(blocks[is_masked], minlength=block_count) == 0
        return is_masked | ((lots == highest[blocks]) & has_none[blocks])

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        """Puts the mask token in the inputs. The targets are the clean tokens, unshifted."""
        clean = batch["inputs"]
        xp = clean.__array_namespace__()
        return batch | {
            "inputs": xp.where(batch[_CORRUPTED] > 0, self._settings.mask_id, clean),
            "targets": clean,
            "targets_segmentation": batch["inputs_segmentation"],
        }


def _through_last_learnt(learnt: np.ndarray) -> np.ndarray:
    """Cuts off what follows the last learnt token, such as a template's newline after a reply."""
    if not len(learnt):
        return learnt
    return learnt[: len(learnt) - learnt[::-1].argmax()]
