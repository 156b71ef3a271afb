"""Tunix's own trainers around a tiny Qwen 3."""

import jax
import numpy as np
import optax
import tunix
from flax import nnx
from tunix.models.qwen3 import model as qwen3

SHAPE = qwen3.ModelConfig(
    num_layers=1,
    vocab_size=272,
    embed_dim=16,
    hidden_dim=32,
    num_heads=2,
    head_dim=8,
    num_kv_heads=1,
    rope_theta=10_000,
    norm_eps=1e-6,
)


def mesh_of(devices):
    return jax.sharding.Mesh(np.array(jax.devices()[:devices]).reshape(-1, 1), ("fsdp", "tp"))


def tiny_model(mesh):
    """Returns the same model every time, sharded over the mesh."""
    with mesh:
        model = qwen3.Qwen3(SHAPE, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)

    def drawn(weights, sharding):
        values = rng.normal(0, 0.5, weights.shape).astype(np.float32)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    state = nnx.state(model)
    nnx.update(model, jax.tree.map(drawn, state, nnx.get_named_sharding(state, mesh)))
    return model


def trainer_of(kind, mesh, folder, max_steps, **keys):
    """Returns a trainer for "sft" or "dpo". It has restored the last checkpoint in the folder."""
    keys |= {"eval_every_n_steps": 100, "max_steps": max_steps}
    if folder:
        keys["checkpoint_root_directory"] = str(folder)
    if kind == "sft":
        return tunix.PeftTrainer(tiny_model(mesh), optax.adam(0.01), tunix.TrainingConfig(**keys))
    models = (tiny_model(mesh), tiny_model(mesh))
    return tunix.DPOTrainer(*models, optax.adam(0.01), tunix.DPOTrainingConfig(**keys))


def learner_of(mesh, tokenizer, reward, folder, max_steps, num_iterations=1, **keys):
    training = tunix.RLTrainingConfig(
        actor_optimizer=optax.adam(0.01),
        eval_every_n_steps=100,
        max_steps=max_steps,
        checkpoint_root_directory=str(folder),
        **keys,
    )
    rollout = tunix.RolloutConfig(
        max_tokens_to_generate=4, max_prompt_length=64, kv_cache_size=80, return_logprobs=True
    )
    roles = (tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT)
    cluster = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        rollout_engine="vanilla",
        training_config=training,
        rollout_config=rollout,
    )
    engine = tunix.RLEngine(
        actor=tiny_model(mesh),
        reference=tiny_model(mesh),
        tokenizer=tokenizer,
        cluster_config=cluster,
    )
    algorithm = tunix.GRPOConfig(num_generations=2, num_iterations=num_iterations, beta=0)
    return tunix.GRPOLearner(rl_engine=engine, algo_config=algorithm, reward_fns=reward)
