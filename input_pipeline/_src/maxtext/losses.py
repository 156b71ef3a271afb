"""Adds the loss of each source to MaxText's metrics.

MaxText keeps only the total of its loss for each token, so we catch that array as it is made, and
sum it by source. Its steps drop what they do not know, but copy `z_loss` untouched. So the sums are
appended to that on their way out of the compiled step, and taken off again afterwards.

The sums of a batch are one flat array: each source's total loss, then each one's count of targets.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from ..base import warn_once

SOURCE = "source"
_SUMS = "input_pipeline/by_source"  # their name in a step's metrics


class SourceLosses:
    """The hooks that carry the sums from the loss function to the logger."""

    def __init__(self) -> None:
        self.start((), ())

    def start(self, trained: Sequence[str], evaluated: Sequence[str]) -> None:
        """Begins a run whose iterators have the sources of these names."""
        self._names = {"train": trained, "eval": evaluated}
        self._source: jax.Array | None = None  # the column of the batch that Tunix is tracing
        self._training_sums: dict[int, list[jax.Array]] = collections.defaultdict(list)  # by step
        self._evaluation_sums: list[jax.Array] = []

    def loss(
        self,
        original: Callable,
        model: object,
        config: object,
        data: Any,
        *rest: object,
        **keywords: Any,
    ) -> Any:
        """Runs MaxText's loss function, and appends the sums to its `z_loss`."""
        from maxtext.utils import max_utils

        source = data.get(SOURCE, self._source)
        if source is None:
            return original(model, config, data, *rest, **keywords)
        stock = max_utils.cross_entropy_with_logits
        caught = []

        def cross_entropy(*arguments: object, **keywords: object) -> Any:
            token_losses, z_losses = stock(*arguments, **keywords)
            caught.append(token_losses)
            return token_losses, z_losses

        with mock.patch.object(max_utils, "cross_entropy_with_logits", cross_entropy):
            loss, aux = original(model, config, data, *rest, **keywords)
        if not caught or isinstance(aux["xent_sum"], float):
            warn_once(
                "This model's step has no loss for each token, so the metrics have no loss by "
                "source."
            )
            return loss, aux
        names = self._names["train" if keywords.get("is_train", True) else "eval"]
        # Multi-token prediction calls it within the model, so the last call is for the next token.
        sums = _sums_by_source(caught[-1], data, source, len(names))
        return loss, aux | {"z_loss": jnp.append(aux["z_loss"], sums)}

    def step(self, original: Callable, *arguments: object, **keywords: object) -> Any:
        """Runs a step of training or evaluation, and moves the sums to a metric of their own."""
        result = original(*arguments, **keywords)
        metrics = result
        if isinstance(result, tuple):  # Training gives the new state first.
            metrics = result[1]
        for key in ("learning/z_loss", "evaluation/z_loss"):
            z_loss = metrics["scalar"].get(key, 0)
            if _has_sums(z_loss):
                metrics["scalar"][key] = z_loss[0]
                metrics[_SUMS] = z_loss[1:]
        return result

    def note_evaluation(self, original: Callable, logger: object, metrics: Any) -> object:
        """Keeps the sums of one batch of evaluation until its metrics are written."""
        if _SUMS in metrics:
            self._evaluation_sums.append(metrics[_SUMS])
        return original(logger, metrics)

    def write(
        self,
        original: Callable,
        logger: object,
        metrics: Any,
        step: int,
        metric_type: str = "train",
    ) -> object:
        """Adds each source's mean loss to the metrics.

        MaxText calls this a step late, so reading the sums does not hold up the devices.
        """
        names = self._names.get(metric_type)
        if metrics and names:
            is_training = metric_type == "train"
            sums = self._take_sums(metrics, step, is_training)
            scalars = metrics["scalar"]
            losses = {}
            if sums:
                losses = _mean_losses(sums, names)
            elif len(names) == 1:
                losses = {names[0]: _whole_loss(scalars, is_training)}
            prefix = "data" if is_training else "eval"
            for name, loss in losses.items():
                scalars[f"{prefix}/sources/{name}/loss"] = float(loss)
        return original(logger, metrics, step, metric_type)

    def _take_sums(self, metrics: Any, step: int, is_training: bool) -> list[jax.Array]:
        """Returns the sums of each batch that these metrics stand for, and forgets them."""
        if _SUMS in metrics:
            return [metrics.pop(_SUMS)]
        if is_training:
            return self._training_sums.pop(step, [])
        sums = self._evaluation_sums
        self._evaluation_sums = []
        return sums

    def follow_tunix(self, original: Callable, trainer: Any, config: object) -> object:
        """Does the same for Tunix's trainer, which tells of each micro batch by a callback."""

        def note_training(aux: Any) -> None:
            if _has_sums(aux["z_loss"]):
                self._training_sums[trainer.train_steps + 1].append(aux["z_loss"][1:])

        def note_evaluation(aux: Any) -> None:
            if _has_sums(aux["z_loss"]):
                self._evaluation_sums.append(aux["z_loss"][1:])

        trainer = original(trainer, config)
        trainer.loss_fn = self._taking_source(trainer.loss_fn)
        trainer.eval_loss_fn = self._taking_source(trainer.eval_loss_fn)
        trainer._post_process_train_step = note_training
        trainer._post_process_eval_step = note_evaluation
        return trainer

    def _taking_source(self, stock: Callable) -> Callable:
        """Wraps Tunix's loss function, which takes only the six usual columns, by name."""

        def loss(model: object, source: jax.Array, **columns: jax.Array) -> object:
            with mock.patch.object(self, "_source", source):
                return stock(model, **columns)

        return loss


def _has_sums(z_loss: Any) -> bool:
    return jnp.ndim(z_loss) > 0


def _sums_by_source(
    token_losses: jax.Array, data: Any, source: jax.Array, sources: int
) -> jax.Array:
    """Returns each source's total loss and its count of targets, in the shape [2, sources]."""
    is_target = (data["targets_segmentation"] != 0) & (data.get("targets_loss_mask", 1) != 0)
    row_losses = jnp.where(is_target, token_losses, 0).sum(axis=1)
    by_row = jnp.stack([row_losses, is_target.sum(axis=1)])
    # A row has one source, and MaxText has sliced off the rows that are only loaded.
    row_is_of_source = source[: len(is_target), :1] == jnp.arange(sources)
    sums = jnp.where(row_is_of_source, by_row[:, :, None], 0).sum(axis=1)
    return jax.lax.stop_gradient(sums)


def _mean_losses(sums: list[jax.Array], names: Sequence[str]) -> dict[str, float]:
    """Returns the mean loss of each source that has any targets in these batches."""
    totals, counts = np.sum(jax.device_get(sums), axis=0).reshape(2, -1)
    return {
        name: total / count
        for name, total, count in zip(names, totals, counts, strict=True)
        if count
    }


def _whole_loss(scalars: Mapping[str, Any], is_training: bool) -> Any:
    """Returns MaxText's own loss, without its auxiliary terms if it tells them apart."""
    if is_training:
        for key in ("learning/lm_loss", "learning/loss"):
            if key in scalars:
                return scalars[key]
    return scalars["eval/avg_loss"]
