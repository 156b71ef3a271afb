"""The loss of each source, among MaxText's metrics.

MaxText keeps only the total of its loss for each token, so we catch that array as it is made. Its steps drop what they
do not know, so the sums by source travel behind `z_loss`, which they copy untouched.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from ..base import warn_once

SOURCE = "source"
_SUMS = "input_pipeline/by_source"  # in a step's metrics: each source's summed loss, and its number of targets


class SourceLosses:
    def __init__(self) -> None:
        self.start((), ())

    def start(self, trained: Sequence[str], evaluated: Sequence[str]) -> None:
        self._names = {"train": trained, "eval": evaluated}
        self._source: jax.Array | None = None  # of the batch that Tunix is tracing
        self._waiting: dict[int | None, list[jax.Array]] = collections.defaultdict(
            list
        )  # by step; None: evaluation

    def loss(
        self,
        original: Callable,
        model: object,
        config: object,
        data: Any,
        *rest: object,
        **keywords: Any,
    ) -> Any:
        from maxtext.utils import max_utils

        source, losses, stock = (
            data.get(SOURCE, self._source),
            [],
            max_utils.cross_entropy_with_logits,
        )
        if source is None:
            return original(model, config, data, *rest, **keywords)

        def cross_entropy(*arguments: object, **keywords: object) -> Any:
            losses.append(stock(*arguments, **keywords))
            return losses[-1]

        # Multi-token prediction calls it within the model, so the last call is the one for the next token.
        with mock.patch.object(max_utils, "cross_entropy_with_logits", cross_entropy):
            loss, aux = original(model, config, data, *rest, **keywords)
        if not losses or isinstance(aux["xent_sum"], float):
            warn_once(
                "This model's step has no loss for each token, so the metrics have no loss by source."
            )
            return loss, aux
        counts = (data["targets_segmentation"] != 0) & (data.get("targets_loss_mask", 1) != 0)
        by_row = jnp.stack([jnp.where(counts, losses[-1][0], 0).sum(axis=1), counts.sum(axis=1)])
        names = self._names["train" if keywords.get("is_train", True) else "eval"]
        is_of = source[: len(counts), :1] == jnp.arange(len(names))
        sums = jax.lax.stop_gradient((by_row[:, :, None] * is_of).sum(axis=1))
        return loss, aux | {"z_loss": jnp.append(aux["z_loss"], sums)}

    def step(self, original: Callable, *arguments: object, **keywords: object) -> Any:
        result = original(*arguments, **keywords)
        metrics = result[1] if isinstance(result, tuple) else result
        for key in ("learning/z_loss", "evaluation/z_loss"):
            if jnp.ndim(both := metrics["scalar"].get(key, 0)):
                metrics["scalar"][key], metrics[_SUMS] = both[0], both[1:]
        return result

    def note_evaluation(self, original: Callable, logger: object, metrics: Any) -> object:
        if _SUMS in metrics:
            self._waiting[None].append(metrics[_SUMS])
        return original(logger, metrics)

    def write(
        self,
        original: Callable,
        logger: object,
        metrics: Any,
        step: int,
        metric_type: str = "train",
    ) -> object:
        """It runs a step late, so reading the sums does not hold up the devices."""
        if metrics and (names := self._names.get(metric_type)):
            is_training, scalars = metric_type == "train", metrics["scalar"]
            parts = (
                [metrics.pop(_SUMS)]
                if _SUMS in metrics
                else self._waiting.pop(step if is_training else None, [])
            )
            totals, counts = np.sum(
                jax.device_get(parts) or [np.zeros(2 * len(names))], axis=0
            ).reshape(2, -1)
            losses = {
                name: total / count
                for name, total, count in zip(names, totals, counts, strict=True)
                if count
            }
            if len(names) == 1 and not parts:
                whole = (
                    scalars.get("learning/lm_loss", scalars.get("learning/loss"))
                    if is_training
                    else None
                )
                losses = {names[0]: scalars["eval/avg_loss"] if whole is None else whole}
            kind = "data" if is_training else "eval"
            scalars.update(
                {f"{kind}/sources/{name}/loss": float(loss) for name, loss in losses.items()}
            )
        return original(logger, metrics, step, metric_type)

    def follow_tunix(self, original: Callable, trainer: Any, config: object) -> object:
        """Its loss takes the six columns by name, and its trainer is told of each micro batch."""

        def taking_source(stock: Callable) -> Callable:
            def loss(model: object, source: jax.Array, **columns: jax.Array) -> object:
                with mock.patch.object(self, "_source", source):
                    return stock(model, **columns)

            return loss

        def noting(step: Callable[[], int | None]) -> Callable[[Any], None]:
            return lambda aux: (
                self._waiting[step()].append(aux["z_loss"][1:]) if jnp.ndim(aux["z_loss"]) else None
            )

        trainer = original(trainer, config)
        trainer.loss_fn, trainer.eval_loss_fn = map(
            taking_source, (trainer.loss_fn, trainer.eval_loss_fn)
        )
        trainer._post_process_train_step = noting(lambda: trainer.train_steps + 1)
        trainer._post_process_eval_step = noting(lambda: None)
        return trainer
