"""Feeds language-model training on many JAX hosts.

    import input_pipeline as ip

    config = ip.load_config("configs/base.yml", "per_device_batch_size=4")
    train, evaluation = ip.create_data_iterator(config, ip.create_mesh(config))
    batch = next(train)

The names in `__all__`, and `input_pipeline.maxtext.install`, are public. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from input_pipeline.batch_sizes import calculate_global_batch_sizes
from input_pipeline.config.keys import Config
from input_pipeline.config.loading import load_config
from input_pipeline.errors import ConfigError, DataError, StateError

if TYPE_CHECKING:
    from input_pipeline.devices.mesh import create_mesh
    from input_pipeline.iterator import create_data_iterator

__all__ = [
    "Config",
    "ConfigError",
    "DataError",
    "StateError",
    "calculate_global_batch_sizes",
    "create_data_iterator",
    "create_mesh",
    "load_config",
]

_NEED_JAX = {"create_data_iterator": "iterator", "create_mesh": "devices.mesh"}


def __getattr__(name: str) -> Any:
    if name in _NEED_JAX:
        return getattr(importlib.import_module(f"{__name__}.{_NEED_JAX[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
