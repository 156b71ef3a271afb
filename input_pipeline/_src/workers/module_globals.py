"""Gives a worker the global variables that the user's modules have in the trainer's process.

A worker imports those modules anew. Without this, a transform would not see what the program has
done to them since, such as filling a module's set of blocked ids in `main()`.
"""

import contextlib
import functools
import importlib
import inspect
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterable
from typing import NamedTuple

import cloudpickle

_OWN_PACKAGE = __name__.partition(".")[0]


class ModuleGlobals(NamedTuple):
    """The variables of one module that can be pickled, each by itself."""

    module: str
    pickles: dict[str, bytes]

    @classmethod
    def of(cls, module: str) -> "ModuleGlobals":
        pickles = {}
        for name, value in list(vars(sys.modules[module]).items()):
            if not name.startswith("__") and module_of(value) is None:
                with contextlib.suppress(Exception):  # A worker keeps its own lock or open file.
                    pickles[name] = cloudpickle.dumps(value)
        return cls(module, pickles)

    def apply(self) -> None:
        """Imports the module in this process, and sets the variables that differ here."""
        variables = vars(importlib.import_module(self.module))
        for name, pickled in self.pickles.items():
            with contextlib.suppress(Exception):
                if name not in variables or cloudpickle.dumps(variables[name]) != pickled:
                    variables[name] = pickle.loads(pickled)


def module_of(value: object) -> str | None:
    """Returns the name of a module, or of the module that defines a class or a function."""
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isclass(value) or inspect.isfunction(value):
        return value.__module__
    return None


def user_modules(names: Iterable[str]) -> list[str]:
    """Returns those of these modules that are the user's own, and the user's that they import."""
    found: set[str] = set()
    to_visit = set(names)
    while to_visit:
        name = to_visit.pop()
        if name not in found and _is_users(name):
            found.add(name)
            used = map(module_of, list(vars(sys.modules[name]).values()))
            to_visit.update(each for each in used if each)
    return sorted(found)


def _is_users(name: str) -> bool:
    """Whether a module is not installed. What `__main__` defines is pickled with its globals."""
    if name == "__main__" or name.partition(".")[0] == _OWN_PACKAGE:
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return isinstance(file, str) and not file.startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
