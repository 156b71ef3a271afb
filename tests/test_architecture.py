import ast
import doctest
import importlib
from pathlib import Path

import pytest

import input_pipeline as ip

PACKAGE = Path(ip.__file__).parent
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
LAYERS = [  # A module imports from earlier layers, and from its own folder.
    ["errors", "marks", "meter", "order", "ragged", "summary", "threads"],
    ["config"],
    ["batch_sizes", "sources"],
    ["devices", "rows", "schedule"],
    ["feed", "checkpointable"],
    ["synthetic"],
    ["iterator"],
    ["__init__", "maxtext"],
    ["example_trainer"],
    ["cli"],
    ["__main__"],
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", sorted(MODULES))
def test_imports_run_one_way_and_jax_stays_at_the_end(module):
    own = module.split(".")[1]
    for name in imports_of(MODULES[module]):
        top, part, *_ = [*name.split("."), "__init__"]
        assert top not in ("tensorflow", "torch")
        if top == "input_pipeline":
            assert part == own or LEVELS[part] < LEVELS[own], name
        if top in ("jax", "grain"):
            assert own in ("devices", "checkpointable") or LEVELS[own] > LEVELS["feed"], name


def test_the_public_surface():
    assert sorted(ip.__all__) == [
        *("Config", "ConfigError", "DataError", "StateError", "calculate_global_batch_sizes"),
        *("create_data_iterator", "create_mesh", "load_config"),
    ]
    assert all(callable(getattr(ip, name)) for name in ip.__all__)


@pytest.mark.parametrize("module", [name for name, path in sorted(MODULES.items()) if ">>>" in path.read_text()])
def test_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed
