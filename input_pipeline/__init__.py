"""Feeds language-model training on many JAX hosts.

    import input_pipeline as ip

    config = ip.load_config("configs/base.yml", "per_device_batch_size=4")
    train, evaluation = ip.create_data_iterator(config)
    batch = next(train)

The names in `__all__` are public, and so are `input_pipeline.maxtext.install` and
`input_pipeline.tunix.connect`. All else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from input_pipeline._src.base import ConfigError, DataError, StateError
from input_pipeline._src.config import Config, calculate_global_batch_sizes, load_config

if TYPE_CHECKING:
    from input_pipeline._src.devices import (
        create_data_iterator,
        create_host_iterator,
        create_mesh,
        estimate_steps,
    )
    from input_pipeline._src.rows import Field
    from input_pipeline._src.tasks import Task

__all__ = [
    "Config",
    "ConfigError",
    "DataError",
    "Field",
    "StateError",
    "Task",
    "calculate_global_batch_sizes",
    "create_data_iterator",
    "create_host_iterator",
    "create_mesh",
    "estimate_steps",
    "load_config",
]
_IMPORT_JAX = ("create_data_iterator", "create_host_iterator", "create_mesh", "estimate_steps")


def __getattr__(name: str) -> Any:
    """Imports the heavy parts of the package when they are first used."""
    if name in _IMPORT_JAX:
        return getattr(importlib.import_module("input_pipeline._src.devices"), name)
    if name == "Field":
        return importlib.import_module("input_pipeline._src.rows").Field
    if name == "Task":
        return importlib.import_module("input_pipeline._src.tasks").Task
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
