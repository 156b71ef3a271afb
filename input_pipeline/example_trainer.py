"""A whole training loop on this pipeline.

It has a small transformer, Optax, and Orbax checkpoints that resume on any cluster.

    python -m input_pipeline.example_trainer [file.yml] key=value ...

Besides the pipeline's keys it reads MaxText's `base_output_directory`, `run_name`,
`checkpoint_period`, `learning_rate`, `base_emb_dim`, `base_num_decoder_layers` and
`init_weights_seed`.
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
    """Draws the transformer's weights. Every host draws the same."""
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
    """Divides each vector by its root mean square."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def logits_of(parameters: Tree, batch: Batch) -> jax.Array:
    """Runs the transformer on packed rows."""
    # A token sees the earlier tokens of its own document, and positions start anew in each.
    segments = batch["inputs_segmentation"]
    same_document = (segments[:, :, None] == segments[:, None, :])[:, None]
    x = parameters["tokens"][batch["inputs"]] + parameters["positions"][batch["inputs_position"]]
    for block in parameters["blocks"]:
        heads = (normalize(x) @ block["qkv"]).reshape(*segments.shape, 3, -1, HEAD_SIZE)
        q, k, v = jnp.moveaxis(heads, 2, 0)
        attended = jax.nn.dot_product_attention(q, k, v, mask=same_document, is_causal=True)
        x += attended.reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(normalize(x) @ block["up"]) @ block["down"]
    return normalize(x) @ parameters["head"]


@jax.jit(static_argnums=2)
def losses_of(parameters: Tree, batch: Batch, sources: int) -> tuple[jax.Array, jax.Array]:
    """Computes the mean loss over the targets with a segment above 0.

    It also gives `[2, sources]`: each source's summed loss, and its number of targets.
    """
    has_loss = batch["targets_segmentation"] > 0
    logits = logits_of(parameters, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    row_losses = jnp.where(has_loss, losses, 0).sum(axis=1)
    by_row = jnp.stack([row_losses, has_loss.sum(axis=1)])
    by_source = (by_row[:, :, None] * jax.nn.one_hot(batch["source"], sources)).sum(axis=1)
    return row_losses.sum() / jnp.maximum(has_loss.sum(), 1), by_source


@jax.jit
def loss_and_count(parameters: Tree, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Gives the mean loss and the number of targets. The batch need not have a `source`."""
    one_source = batch | {"source": jnp.zeros(len(batch["inputs"]), int)}
    loss, (_, counts) = losses_of(parameters, one_source, 1)
    return loss, counts[0].astype(int)


def means(by_source: np.ndarray, names: list[str], kind: str) -> dict[str, float]:
    """Names the mean loss of each source. One with no target in these batches has none."""
    totals, counts = by_source.tolist()
    return {
        f"sources/{name}/{kind}": total / count
        for name, total, count in zip(names, totals, counts, strict=True)
        if count
    }


def evaluate(parameters: Tree, evaluation: Any) -> float:
    """Computes the mean loss over one pass of the evaluation data."""
    results = [jax.device_get(loss_and_count(parameters, batch)) for batch in evaluation]
    losses, counts = np.array(results).T
    return float(np.average(losses, weights=counts))


def evaluate_each(parameters: Tree, evaluation: Any) -> dict[str, float]:
    """Computes the evaluation loss of all the data, and of each source."""
    names = evaluation.source_names
    results = []
    for batch in evaluation:
        _, batch_by_source = losses_of(parameters, batch, len(names))
        results.append(jax.device_get(batch_by_source))
    by_source = np.sum(results, axis=0)
    total, count = by_source.sum(axis=1)
    return {"eval_loss": float(total / count)} | means(by_source, names, "eval_loss")


def optimizer_of(config: ip.Config) -> optax.GradientTransformation:
    """Makes AdamW with clipping, a warm-up and a cosine decay."""
    rate = float(getattr(config, "learning_rate", 5e-3))
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=0,
        peak_value=rate,
        warmup_steps=config.steps // 10,
        decay_steps=config.steps,
        end_value=rate / 10,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def train(config: ip.Config) -> Iterator[tuple[int, Batch, dict[str, float]]]:
    """Trains on from the latest checkpoint, if any. Yields each step, its batch and its metrics."""
    mesh = ip.create_mesh(config)
    data, evaluation = ip.create_data_iterator(ip.load_config(config, add_source_column=True), mesh)
    optimizer = optimizer_of(config)
    parameters = initial_parameters(
        seed=getattr(config, "init_weights_seed", 0),
        vocabulary=config.vocab_size,
        length=config.max_target_length,
        width=getattr(config, "base_emb_dim", 64),
        layers=getattr(config, "base_num_decoder_layers", 2),
    )
    everywhere = NamedSharding(mesh, PartitionSpec())

    @jax.jit(out_shardings=everywhere)
    def initial_state(parameters: Tree) -> Tree:
        return {"parameters": parameters, "optimizer": optimizer.init(parameters)}

    @jax.jit(donate_argnums=0, out_shardings=everywhere)
    def update(state: Tree, batch: Batch) -> tuple[Tree, jax.Array, jax.Array, jax.Array]:
        """Gives the next state, the two results of `losses_of`, and the batch's largest id."""
        differentiate = jax.value_and_grad(losses_of, has_aux=True)
        sources = len(data.source_names)
        (loss, by_source), gradients = differentiate(state["parameters"], batch, sources)
        changes, moments = optimizer.update(gradients, state["optimizer"], state["parameters"])
        updated = {
            "parameters": optax.apply_updates(state["parameters"], changes),
            "optimizer": moments,
        }
        return updated, loss, by_source, batch["inputs"].max()

    state = initial_state(parameters)
    root = epath.Path(getattr(config, "base_output_directory", "runs")).resolve()
    folder = root / getattr(config, "run_name", "example")
    with data, ocp.training.Checkpointer(folder / "checkpoints") as checkpoints:
        first = 0
        if checkpoints.latest:
            # The iterator is restored in place, whatever the hosts were when it was saved.
            latest = checkpoints.latest.step
            restored = checkpoints.load_checkpointables(latest, {"state": state, "data": data})
            state = restored["state"]
            first = latest + 1
        for step, batch in zip(range(first, config.steps), data, strict=False):
            state, loss, by_source, largest_id = update(state, batch)
            if largest_id >= config.vocab_size:
                raise ip.ConfigError(
                    f"The data has the id {largest_id}. Raise vocab_size={config.vocab_size}."
                )
            metrics = {"loss": float(loss)}
            metrics |= means(np.asarray(by_source), data.source_names, "loss")
            done = step + 1
            is_last = done == config.steps
            if evaluation is not None and (done % config.eval_interval == 0 or is_last):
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
