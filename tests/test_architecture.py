import ast
import doctest
import importlib
from pathlib import Path

import pytest

import input_pipeline as ip

PACKAGE = Path(ip.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}
INSIDE = {name: path for name, path in MODULES.items() if name.count(".") >= 3}
FOLDERS = [
    "base",
    "config",
    "storage",
    "tokenizers",
    "formats",
    "rows",
    "tasks",
    "sources",
    "windows",
]
FOLDERS += ["presets", "workers", "schedule", "state", "stream", "devices", "maxtext", "commands"]


def folder_of(module):
    return module.split(".")[2]


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_each_folder_imports_only_from_earlier_ones_and_jax_stays_at_the_end():
    assert {folder_of(module) for module in INSIDE} == set(FOLDERS)
    for module in INSIDE:
        level = FOLDERS.index(folder_of(module))
        for name in imports_of(module):
            top, *parts = name.split(".")
            assert top not in ("tensorflow", "torch"), module
            if top == "input_pipeline" and module != "input_pipeline._src.config.preset":
                assert level >= FOLDERS.index(parts[1] if parts[:1] == ["_src"] else "commands"), (
                    module,
                    name,
                )
            if top in ("jax", "grain"):
                assert level >= FOLDERS.index("devices"), (module, name)


def test_no_stage_reads_the_config():
    for module in INSIDE:
        if folder_of(module) in FOLDERS[2 : FOLDERS.index("devices")] and ".presets." not in module:
            assert not [
                name for name in imports_of(module) if name.endswith((".Config", "as_config"))
            ], module


def test_the_schedule_and_the_devices_know_no_format_and_no_task():
    for module, path in INSIDE.items():
        if path.parent.name == "schedule" or path.stem in (
            "exchange",
            "collectives",
            "loop",
            "status",
        ):
            assert not [
                name for name in imports_of(module) if ".formats." in name or ".tasks." in name
            ], module


def test_the_public_surface():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == [
        "__init__.py",
        "__main__.py",
        "example_trainer.py",
        "maxtext.py",
    ]
    assert sorted(ip.__all__) == [
        *(
            "Config",
            "ConfigError",
            "DataError",
            "Field",
            "StateError",
            "Task",
            "calculate_global_batch_sizes",
        ),
        *("create_data_iterator", "create_mesh", "estimate_steps", "load_config"),
    ]
    assert all(callable(getattr(ip, name)) for name in ip.__all__)
    assert callable(importlib.import_module("input_pipeline.maxtext").install)


@pytest.mark.parametrize(
    "module", [name for name, path in sorted(MODULES.items()) if ">>>" in path.read_text()]
)
def test_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed
