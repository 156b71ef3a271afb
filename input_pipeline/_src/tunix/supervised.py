"""Feeds Tunix's SFT and DPO trainers with batches that are on the devices already."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ..base import ConfigError
from ..config import BATCH_COLUMNS, Config, load_config
from ..devices import CheckpointableIterator, create_data_iterator
from ..stream import Batch
from .checkpoints import SavedPlace, resume, save_with

# Tunix would take placeholder rows for real ones, and compile its step anew for each size.
_FIXED_KEYS = ("batch_layout", "enable_rampup_batch_size", "training_objective")


def connect_trainer(
    trainer: Any, config: Config, mesh: Mesh | None
) -> tuple[CheckpointableIterator, CheckpointableIterator | None]:
    """Does the work of `connect` for a `PeftTrainer` or a `DPOTrainer`."""
    if trainer.data_hooks:
        raise ConfigError("This trainer has data hooks already. Connect a new one, and only once.")
    for key in _FIXED_KEYS:
        if config.differs_from_default(key):
            raise ConfigError(f"Tunix's trainers have no use for {key}. Remove it.")
    config = _with_trainers_keys(config, trainer.config)
    train, evaluation = create_data_iterator(config, mesh or _mesh_of(trainer.model))
    resume(trainer, train, config.allow_data_restart)
    save_with(trainer, lambda: SavedPlace(train.get_state()))
    trainer.with_data_hooks(_DataHooks(train, evaluation))
    if not config.use_dpo:
        _train_on_packed_rows(trainer)
    return train, evaluation


def _with_trainers_keys(config: Config, trainers: Any) -> Config:
    """Has each batch be one of the trainer's micro batches, sharded as it expects."""
    steps = trainers.gradient_accumulation_steps or 1
    if config.gradient_accumulation_steps not in (1, steps):
        raise ConfigError(
            f"gradient_accumulation_steps={config.gradient_accumulation_steps}, but the trainer "
            f"has {steps}. Make them equal, or leave it out of the data's config."
        )
    keys = {"gradient_accumulation_steps": steps, "use_tunix_gradient_accumulation": True}
    if not config.differs_from_default("data_sharding"):
        keys["data_sharding"] = [axes or [] for axes in trainers.data_sharding_axis]
    return load_config(config, **keys)


def _mesh_of(model: Any) -> Mesh:
    """Returns the mesh over which a model is sharded, or one of its only device."""
    from flax import nnx

    arrays = [each for each in jax.tree.leaves(nnx.state(model)) if isinstance(each, jax.Array)]
    for array in arrays:
        if isinstance(array.sharding, NamedSharding) and isinstance(array.sharding.mesh, Mesh):
            return array.sharding.mesh
    if jax.process_count() > 1:
        raise ConfigError("The model is not sharded over a mesh. Give connect the run's `mesh`.")
    return Mesh(np.array(list(arrays[0].devices())), ("fsdp",))


class _DataHooks:
    """Tunix's `DataHooks`. A trainer that has them skips no batches when it resumes."""

    def __init__(
        self, train: CheckpointableIterator, evaluation: CheckpointableIterator | None
    ) -> None:
        self._train = train
        self._evaluation = evaluation

    def load_next_train_batch(self, trainer: Any) -> Batch | None:
        max_steps = trainer.config.max_steps
        if max_steps is not None and trainer.train_steps >= max_steps:
            return None  # Tunix would read one more, and throw it away.
        return next(self._train, None)

    def load_next_eval_batch(self, trainer: Any) -> Batch | None:
        """Tunix has rewound the evaluation, by calling `iter` on it."""
        if self._evaluation is None:
            raise ConfigError(
                "The trainer was given data for evaluation, but the config has none. Name it "
                "there, and set eval_interval above 0."
            )
        return next(self._evaluation, None)


def _train_on_packed_rows(trainer: Any) -> None:
    """Has the trainer keep a row's documents apart. A loss of the user's own stays."""
    from tunix.sft import peft_trainer

    if trainer.loss_fn is peft_trainer._default_loss_fn:
        trainer.with_loss_fn(packed_loss)
    # The loss is looked up when the step is traced, since the user may yet set another.
    trainer.with_gen_model_input_fn(lambda batch: _arguments_for(trainer.loss_fn, batch))


def _arguments_for(loss: Callable, batch: Batch) -> Batch:
    """Gives a loss those of the model's inputs and of the batch's columns that it names."""
    offered = batch | model_inputs(batch)
    parameters = inspect.signature(loss).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return offered
    unused = sorted(batch.keys() - {*BATCH_COLUMNS, "source", *parameters})
    if unused:
        raise ConfigError(
            f"The batch has the column {unused[0]!r}, which the trainer's loss would ignore. Give "
            "`with_loss_fn` a function with a parameter of that name, or remove the column."
        )
    return {name: value for name, value in offered.items() if name in parameters}


def model_inputs(batch: Batch) -> Batch:
    """Gives packed rows under the names, and in the forms, that Tunix's models and losses take."""
    segments = batch["inputs_segmentation"]
    is_causal = jnp.tri(segments.shape[1], dtype=bool)
    # We mark the token before each target that is learnt, and Tunix marks the target itself.
    is_learnt = jnp.pad(batch["targets_segmentation"][:, :-1] > 0, ((0, 0), (1, 0)))
    return {
        "input_tokens": batch["inputs"],
        "input_mask": is_learnt,
        "positions": batch["inputs_position"],
        "attention_mask": (segments[:, :, None] == segments[:, None, :]) & is_causal,
        "segment_ids": segments,
    }


def packed_loss(
    model: Any,
    input_tokens: jax.Array,
    input_mask: jax.Array,
    positions: jax.Array,
    attention_mask: jax.Array,
    segment_ids: jax.Array,
) -> Any:
    """Computes Tunix's usual loss, with the segments for a model that takes them.

    Its flash attention reads only those, so the mask alone would not keep documents apart.
    """
    from tunix.sft import peft_trainer

    if "segment_ids" in inspect.signature(model.__call__).parameters:
        model = functools.partial(model, segment_ids=segment_ids)
    return peft_trainer._default_loss_fn(model, input_tokens, input_mask, positions, attention_mask)
