"""Makes the user's modules in a worker what they are in the trainer's process, or refuses.

A worker imports those modules anew, so it lacks what the program has done to them since:

- Changed variables, such as a set of blocked ids that `main()` has filled, are sent to it.
- Changed code, such as a patched method or a file that was edited during the run, is detected.
  The worker then raises, and the source stays on threads.
"""

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import pickle
import site
import sys
import sysconfig
import time
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ..base import DataError, order

_OWN_PACKAGE = __name__.partition(".")[0]
_STARTED_AT = time.time()  # about when the program imported its modules


class _Name(NamedTuple):
    """An attribute of a module, or of a class that the module defines."""

    class_name: str  # "" for the module's own
    attribute: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class ModuleSnapshot(NamedTuple):
    """What one module holds in the trainer's process."""

    module: str
    variables: dict[_Name, bytes]  # those that can be pickled, each by itself
    code: dict[_Name, str]  # a description of each function, class and other callable
    written_before: float  # the time after which its file must not have been written to

    @classmethod
    def of(cls, module: str) -> "ModuleSnapshot":
        """Of an installed module, it takes only the functions that the user has put there."""
        is_users = is_users_module(module)
        variables = {}
        code = {}
        for name, value in _attributes(module):
            if not is_users:
                if _is_users_function(value):
                    code[name] = _description(value)
            elif _is_code(value):
                code[name] = _description(value)
            elif not name.attribute.startswith("__"):
                with contextlib.suppress(Exception):  # A worker keeps its own lock or open file.
                    variables[name] = cloudpickle.dumps(value)
        return cls(module, variables, code, written_before=_STARTED_AT)

    def set_variables(self) -> None:
        """Imports the module in this process, and sets the variables that differ here."""
        module = importlib.import_module(self.module)
        here = dict(_attributes(self.module))
        for name, pickled in self.variables.items():
            with contextlib.suppress(Exception):
                if name not in here or cloudpickle.dumps(here[name]) != pickled:
                    owner = getattr(module, name.class_name) if name.class_name else module
                    setattr(owner, name.attribute, pickle.loads(pickled))

    def check_code(self) -> None:
        """Raises if the module has other code in this process.

        What it lacks altogether, such as a module that is imported late, raises when it is used.
        But a method that it lacks would be inherited without a word.
        """
        file = _file_of(self.module)
        if is_users_module(self.module) and os.path.getmtime(file) > self.written_before:
            raise DataError(f"{file} was written to after the program started")
        here = dict(_attributes(self.module))
        for name, description in self.code.items():
            if name not in here and not name.class_name:
                continue
            if name not in here or _description(here[name]) != description:
                raise DataError(f"{self.module}.{name} was patched after its import")


def modules_to_send(names: Iterable[str]) -> list[str]:
    """Returns these modules, and all that the user's own among them use, however indirectly.

    It leaves out this package, and `__main__`, whose code is pickled with its variables.
    """
    found: set[str] = set()
    to_visit = set(names)
    while to_visit:
        name = to_visit.pop()
        is_left_out = name == "__main__" or name.partition(".")[0] == _OWN_PACKAGE
        if name in found or is_left_out or name not in sys.modules:
            continue
        found.add(name)
        if is_users_module(name):
            used = map(module_of, list(vars(sys.modules[name]).values()))
            to_visit.update(each for each in used if each)
    return sorted(found)


def code_fingerprint(modules: Iterable[str]) -> str:
    """Hashes the files of these modules, and of the user's own that they use or import from."""
    named = set(modules)
    hashed: set[str] = set()
    to_visit = set(named)
    while to_visit:
        used = [name for name in modules_to_send(to_visit) if name not in hashed]
        new = {name for name in used if name in named or is_users_module(name)}
        hashed |= new
        to_visit = {each for name in new if is_users_module(name) for each in _imported_from(name)}
    files = filter(os.path.isfile, map(_file_of, sorted(hashed)))
    return order.fingerprint([Path(file).read_bytes().hex() for file in files])


def _imported_from(module: str) -> Iterator[str]:
    """Yields the module `x` of each top-level `from x import y`.

    It reads the source, since a plain value such as a set does not know which module made it.
    """
    file = _file_of(module)
    if not file.endswith(".py"):
        return
    for statement in ast.parse(Path(file).read_bytes()).body:
        if isinstance(statement, ast.ImportFrom):
            name = "." * statement.level + (statement.module or "")
            yield importlib.util.resolve_name(name, sys.modules[module].__package__)


def module_of(value: object) -> str | None:
    """Returns the name of a module, or of the module that defines a class or a function."""
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isclass(value) or inspect.isfunction(value):
        return value.__module__
    return None


def _attributes(module: str) -> Iterator[tuple[_Name, Any]]:
    """Yields what a module holds, and what the classes that it defines hold."""
    for name, value in list(vars(sys.modules[module]).items()):
        yield _Name("", name), value
        if isinstance(value, type) and value.__module__ == module:
            for attribute, inner in list(vars(value).items()):
                yield _Name(name, attribute), inner


def _function_of(value: object) -> object:
    """Returns the function inside a static method, a class method or a property."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    return value


def _is_code(value: object) -> bool:
    """Whether it is part of the program. A callable object, such as a tokenizer, is a variable."""
    return inspect.isroutine(_function_of(value)) or module_of(value) is not None


def _is_users_function(value: object) -> bool:
    function = _function_of(value)
    if not isinstance(function, types.FunctionType):
        return False
    module = function.__globals__.get("__name__", "")
    return module == "__main__" or is_users_module(module)


def _description(value: object) -> str:
    """Says where a function or a class was defined."""
    value = _function_of(value)
    if isinstance(value, types.FunctionType):
        code = value.__code__
        return f"{value.__module__} {code.co_qualname} at line {code.co_firstlineno}"
    return f"{module_of(value)} {getattr(value, '__name__', '')}"


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def is_users_module(module: str) -> bool:
    """Whether a module comes from a file that is not installed."""
    file = _file_of(module)
    is_ours = module.partition(".")[0] == _OWN_PACKAGE
    return bool(file) and not is_ours and not file.startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
