"""Replaces one function of MaxText, after checking that it is as we know it."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from ..base import ConfigError


def hook(module: str, name: str, parameters: tuple[str, ...], ours: Callable) -> Callable[[], None]:
    """Checks a function of `module`, and returns a function that replaces it when it is called.

    `name` may be that of a method, as `Class.method`. Its first parameters must be `parameters`.
    The replacement calls `ours(original, ...)`. These are two steps, so that a caller can check
    several functions before it touches any.
    """
    *path, attribute = name.split(".")
    try:
        owner = functools.reduce(getattr, path, importlib.import_module(module))
        original = getattr(owner, attribute)
        original = getattr(original, "stock", original)  # We may have replaced it before.
        found = tuple(inspect.signature(original).parameters)[: len(parameters)]
    except (ImportError, AttributeError) as error:
        found = (str(error),)
    if found != parameters:
        raise ConfigError(
            f"This MaxText has no {module}.{name}({', '.join(parameters)}, ...); "
            f"found {', '.join(found)}. Its hooks have moved. "
            "Install maxtext==0.2.7, and for Tunix google-tunix==0.1.8."
        )

    @functools.wraps(original)  # Flax looks at the signature.
    def replacement(*arguments: object, **keywords: object) -> Any:
        return ours(original, *arguments, **keywords)

    replacement.stock = original  # type: ignore[attr-defined]
    return lambda: setattr(owner, attribute, replacement)
