"""Connects a trainer of Tunix to the data that a config names."""

import importlib.metadata
from typing import Any

from jax.sharding import Mesh

from ..base import ConfigError
from ..config import as_config, sides_of, sources_of, task_settings
from .prompts import connect_learner
from .supervised import connect_trainer

_KNOWN_VERSION = "0.1.8"
_KEYS_FOR = {
    "documents": "Remove use_dpo and `task: prompts`",
    "pairs": "Set use_dpo=true",
    "prompts": "Give every source `task: prompts`",
}


def connect(trainer: Any, config: Any, mesh: Mesh | None = None) -> tuple[Any, Any]:
    """Returns the data for a trainer's method `train`: for training, and for evaluation or None.

    If the trainer has restored a checkpoint, the data goes on from there, and no batch is
    replayed. Its later checkpoints hold the data's state. Call it once, before `train`.

    Args:
        trainer: a `PeftTrainer`, a `DPOTrainer`, or a learner such as `GRPOLearner`.
        config: an `ip.Config`.
        mesh: for the batches of SFT and DPO. By default it is that of the trainer's model.

    Example:
        train, evaluation = input_pipeline.tunix.connect(trainer, config)
        trainer.train(train, evaluation)
    """
    _check_version()
    config = as_config(config)
    wanted = _kind_read_by(trainer)
    found = _kinds_in(config)
    if found != {wanted}:
        raise ConfigError(
            f"A {type(trainer).__name__} trains on {wanted}, but the config gives "
            f"{' and '.join(sorted(found))}. {_KEYS_FOR[wanted]}."
        )
    if wanted != "prompts":
        return connect_trainer(trainer, config, mesh)
    if mesh is not None:
        raise ConfigError("A learner takes its prompts as text, on no mesh. Leave `mesh` out.")
    return connect_learner(trainer, config)


def _check_version() -> None:
    """Refuses a Tunix that we do not know, since a resume leans on some of its private names."""
    try:
        version = importlib.metadata.version("google-tunix")
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    if version != _KNOWN_VERSION:
        raise ConfigError(
            f"input_pipeline.tunix needs google-tunix {_KNOWN_VERSION}, and found {version}. "
            "Run `pip install 'input-pipeline[tunix]'`."
        )


def _kind_read_by(trainer: Any) -> str:
    from tunix import DPOTrainer, PeftTrainer
    from tunix.rl.rl_learner import RLLearner

    if isinstance(trainer, RLLearner):
        return "prompts"
    if isinstance(trainer, DPOTrainer):
        return "pairs"
    if isinstance(trainer, PeftTrainer) and not trainer.is_managed_externally:
        return "documents"
    kind = type(trainer)
    raise ConfigError(
        f"connect was given a {kind.__module__}.{kind.__name__}. It takes a PeftTrainer, a "
        "DPOTrainer, or a learner of tunix.rl that is not agentic."
    )


def _kinds_in(config: Any) -> set[str]:
    """Says what the config's sources give: documents, pairs or prompts."""
    if config.dataset_type == "synthetic":
        return {"documents"}
    settings = task_settings(config)
    sources = [source for train in sides_of(config) for source in sources_of(config, train)]
    kinds = {"dpo": "pairs", "prompts": "prompts"}
    return {kinds.get(settings.of(source).name, "documents") for source in sources}
