"""A whole training loop on this pipeline: a small transformer, Optax, and Orbax checkpoints that resume on any cluster.

    python -m input_pipeline.example_trainer [file.yml] key=value ...

Besides the pipeline's keys it reads MaxText's `base_output_directory`, `run_name`, `checkpoint_period`,
`learning_rate`, `base_emb_dim`, `base_num_decoder_layers` and `init_weights_seed`.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec
from orbax.checkpoint import v1 as ocp

import input_pipeline as ip

Tree = Any  # a pytree of arrays
Batch = dict[str, jax.Array]
HEAD_SIZE = 32


def initial_parameters(seed: int, vocabulary: int, length: int, width: int, layers: int) -> Tree:
    rng = np.random.default_rng(seed)

    def matrix(*shape: int, scale: float = 0) -> np.ndarray:
        return rng.normal(0, scale or shape[0] ** -0.5, shape).astype(np.float32)

    blocks = [
        {
            "qkv": matrix(width, 3 * width),
            "out": matrix(width, width, scale=0.02),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width, scale=0.02),
        }
        for _ in range(layers)
    ]
    embeddings = {
        "tokens": matrix(vocabulary, width, scale=0.1),
        "positions": matrix(length, width, scale=0.02),
    }
    return embeddings | {"blocks": blocks, "head": matrix(width, vocabulary, scale=0.02)}


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def logits_of(parameters: Tree, batch: Batch) -> jax.Array:
    # A token sees the earlier tokens of its own document, and positions start anew in each.
    segments = batch["inputs_segmentation"]
    same_document = (segments[:, :, None] == segments[:, None, :])[:, None]
    x = parameters["tokens"][batch["inputs"]] + parameters["positions"][batch["inputs_position"]]
    for block in parameters["blocks"]:
        q, k, v = jnp.moveaxis(
            (normalize(x) @ block["qkv"]).reshape(*x.shape[:2], 3, -1, HEAD_SIZE), 2, 0
        )
        x += (
            jax.nn.dot_product_attention(q, k, v, mask=same_document, is_causal=True).reshape(
                x.shape
            )
            @ block["out"]
        )
        x += jax.nn.gelu(normalize(x) @ block["up"]) @ block["down"]
    return normalize(x) @ parameters["head"]


@jax.jit(static_argnums=2)
def losses_of(parameters: Tree, batch: Batch, sources: int) -> tuple[jax.Array, jax.Array]:
    """The mean loss over the targets with a segment above 0, and for each source their summed loss and number."""
    counts = batch["targets_segmentation"] > 0
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits_of(parameters, batch), batch["targets"]
    )
    by_row = jnp.stack([jnp.where(counts, losses, 0).sum(axis=1), counts.sum(axis=1)])
    by_source = (by_row[:, :, None] * jax.nn.one_hot(batch["source"], sources)).sum(axis=1)
    return by_row[0].sum() / jnp.maximum(counts.sum(), 1), by_source


@jax.jit
def loss_and_count(parameters: Tree, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The mean loss and the number of targets, for a batch that need not have the column `source`."""
    loss, totals = losses_of(
        parameters, batch | {"source": jnp.zeros(len(batch["inputs"]), int)}, 1
    )
    return loss, totals[1, 0].astype(int)


def means(by_source: np.ndarray, names: list[str], kind: str) -> dict[str, float]:
    """A source with no target in these batches has no loss."""
    each = zip(names, *by_source.tolist(), strict=True)
    return {f"sources/{name}/{kind}": total / count for name, total, count in each if count}


def evaluate(parameters: Tree, evaluation: Any) -> float:
    losses, counts = np.array(
        [jax.device_get(loss_and_count(parameters, batch)) for batch in evaluation]
    ).T
    return float(np.average(losses, weights=counts))


def evaluate_each(parameters: Tree, evaluation: Any) -> dict[str, float]:
    names = evaluation.source_names
    totals = np.sum(
        [jax.device_get(losses_of(parameters, batch, len(names))[1]) for batch in evaluation],
        axis=0,
    )
    return {"eval_loss": float(totals[0].sum() / totals[1].sum())} | means(
        totals, names, "eval_loss"
    )


def train(config: ip.Config) -> Iterator[tuple[int, Batch, dict[str, float]]]:
    """Trains on from the latest checkpoint, if any, and yields each step with its batch and metrics."""
    mesh = ip.create_mesh(config)
    data, evaluation = ip.create_data_iterator(ip.load_config(config, add_source_column=True), mesh)

    rate = float(getattr(config, "learning_rate", 5e-3))
    schedule = optax.warmup_cosine_decay_schedule(
        0, rate, config.steps // 10, config.steps, rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    shape = getattr(config, "base_emb_dim", 64), getattr(config, "base_num_decoder_layers", 2)
    seed = getattr(config, "init_weights_seed", 0)
    parameters = initial_parameters(seed, config.vocab_size, config.max_target_length, *shape)
    everywhere = NamedSharding(mesh, PartitionSpec())
    state = jax.jit(
        lambda p: {"parameters": p, "optimizer": optimizer.init(p)}, out_shardings=everywhere
    )(parameters)

    @jax.jit(donate_argnums=0, out_shardings=everywhere)
    def update(state: Tree, batch: Batch) -> tuple[Tree, jax.Array, jax.Array, jax.Array]:
        differentiate = jax.value_and_grad(losses_of, has_aux=True)
        (loss, by_source), gradients = differentiate(
            state["parameters"], batch, len(data.source_names)
        )
        changes, moments = optimizer.update(gradients, state["optimizer"], state["parameters"])
        updated = {
            "parameters": optax.apply_updates(state["parameters"], changes),
            "optimizer": moments,
        }
        return updated, loss, by_source, batch["inputs"].max()

    root = epath.Path(getattr(config, "base_output_directory", "runs")).resolve()
    folder = root / getattr(config, "run_name", "example")
    with data, ocp.training.Checkpointer(folder / "checkpoints") as checkpoints:
        first = 0
        if checkpoints.latest:
            # The iterator is restored in place, from one file, whatever the hosts were when it was saved.
            first = checkpoints.latest.step + 1
            state = checkpoints.load_checkpointables(first - 1, {"state": state, "data": data})[
                "state"
            ]
        for step, batch in zip(range(first, config.steps), data, strict=False):
            state, loss, by_source, largest_id = update(state, batch)
            if largest_id >= config.vocab_size:
                raise ip.ConfigError(
                    f"The data has the id {largest_id}. Raise vocab_size={config.vocab_size}."
                )
            metrics, done = (
                {"loss": float(loss)} | means(np.asarray(by_source), data.source_names, "loss"),
                step + 1,
            )
            if evaluation is not None and (
                done % config.eval_interval == 0 or done == config.steps
            ):
                metrics |= evaluate_each(state["parameters"], evaluation)
            if done % getattr(config, "checkpoint_period", 1000) == 0:
                checkpoints.save_checkpointables(step, {"state": state, "data": data})
            yield step, batch, metrics


if __name__ == "__main__":
    try:
        jax.distributed.initialize()
    except ValueError:  # JAX finds no cluster, so this host is alone, unless it was told of one.
        if "JAX_COORDINATOR_ADDRESS" in os.environ:
            raise
    for step, _, metrics in train(ip.load_config(*sys.argv[1:])):
        if jax.process_index() == 0:
            print(step, metrics)
