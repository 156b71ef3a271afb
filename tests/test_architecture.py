import ast
import doctest
import importlib
import io
import re
import tokenize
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
    "presets",
    "workers",
    "schedule",
    "state",
    "stream",
    "preparing",
    "replay",
    "devices",
    "tunix",
    "maxtext",
    "commands",
]
SEAM = "input_pipeline._src.config.preset"
"""It declares the hooks of a preset and finds their list, so it alone may look ahead."""

PRESET_NAMES = {
    "megatron": r"mmap_npy|megatron('s)?.?(order|sample|blend|preset)|\.megatron\b",
    "olmo": r"olmo",
    "mlperf": r"mlperf",
}
"""How each of these presets may be named. Megatron's .bin and .idx files are a format instead."""

MAY_NAME_PRESETS = ("presets.__init__", "config.keys", "state.migrations")
RETIRED_WORDS = """bequeath chapter credit dither fanin geometry heir lane misfit parcel portion
    salt steering stretch witness""".split()  # noqa: SIM905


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


def words_of_identifiers(text):
    """Returns the words in some code's names, so `_OpenBundle` gives "open" and "bundle"."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    names = " ".join(token.string for token in tokens if token.type == tokenize.NAME)
    names = re.sub(r"(?i)fan_in\b", "fanin", names)
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", names)}


def retired_words_in(text):
    pattern = re.compile(f"({'|'.join(RETIRED_WORDS)})(e?s|ed)?")
    return sorted(filter(pattern.fullmatch, words_of_identifiers(text)))


def test_each_folder_imports_only_from_earlier_ones_and_jax_stays_at_the_end():
    assert {folder_of(module) for module in INSIDE} == set(FOLDERS)
    for module in INSIDE:
        level = FOLDERS.index(folder_of(module))
        if module == SEAM:
            level = FOLDERS.index("presets")
        for name in imports_of(module):
            top, *parts = name.split(".")
            assert top not in ("tensorflow", "torch"), module
            if top == "input_pipeline":
                imported = parts[1] if parts[:1] == ["_src"] else "commands"
                assert level >= FOLDERS.index(imported), (module, name)
            if top in ("jax", "grain"):
                assert level >= FOLDERS.index("devices"), (module, name)


def test_no_stage_reads_the_config():
    stages = set(FOLDERS[FOLDERS.index("storage") : FOLDERS.index("devices")])
    stages.remove("presets")  # Each checks its own keys.
    stages.remove("replay")  # It is no stage: it resolves a config under each past set of keys.
    for module in INSIDE:
        if folder_of(module) in stages:
            assert not [
                name for name in imports_of(module) if name.endswith((".Config", "as_config"))
            ], module


def test_the_core_reaches_the_presets_only_through_their_list():
    imports = {
        (module, name)
        for module in INSIDE
        for name in imports_of(module)
        if folder_of(module) != "presets" and "._src.presets" in name
    }
    assert imports == {(SEAM, "input_pipeline._src.presets.PRESETS")}


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_a_preset_is_named_only_by_its_own_modules_the_list_and_the_keys(preset):
    naming = {
        module.removeprefix("input_pipeline._src.")
        for module, path in MODULES.items()
        if re.search(PRESET_NAMES[preset], path.read_text(), re.IGNORECASE)
    }
    own = {module for module in naming if module.startswith(f"presets.{preset}")}
    assert own
    assert {module for module in naming - own if not module.startswith(MAY_NAME_PRESETS)} == set()


def test_no_identifier_has_a_retired_word():
    code = "class _OpenLanes: MOST_STRETCHES = fan_in + plane  # salt"
    assert retired_words_in(code) == ["fanin", "lanes", "stretches"]
    found = {module: retired_words_in(path.read_text()) for module, path in MODULES.items()}
    assert {module: words for module, words in found.items() if words} == {}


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
        "tunix.py",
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
        *("create_data_iterator", "create_host_iterator", "create_mesh"),
        *("estimate_steps", "load_config"),
    ]
    assert all(callable(getattr(ip, name)) for name in ip.__all__)
    assert callable(importlib.import_module("input_pipeline.maxtext").install)
    assert callable(importlib.import_module("input_pipeline.tunix").connect)


@pytest.mark.parametrize(
    "module", [name for name, path in sorted(MODULES.items()) if ">>>" in path.read_text()]
)
def test_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed
