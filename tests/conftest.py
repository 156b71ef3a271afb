import gc
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import hypothesis
import pytest

from tests.support.fake_gcs import FakeGcs

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


def _start_offline():
    """Starts the fake server and points every client at it. Returns it and a temporary folder."""
    root = Path(tempfile.mkdtemp(prefix="input_pipeline_tests_"))
    server = FakeGcs(root)
    # Unpacked copies go there too, and so end with the tests.
    temporary = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="t")
    maxtext_keys = [name for name in os.environ if name.startswith("M_")]
    for name in ["HF_TOKEN", "HF_HUB_OFFLINE", *maxtext_keys]:
        os.environ.pop(name, None)
    os.environ.update(server.environment(), HF_HOME=str(root / "hf_home"), JAX_NUM_CPU_DEVICES="4")
    return server, temporary


# Clients read their variables at import, and pytest may import a folder's conftest before any hook.
_SERVER, _TEMPORARY = _start_offline()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not any(map(item.get_closest_marker, ("large", "processes", "slow"))):
            item.add_marker("quick")
    # The longest test must not start last.
    items.sort(key=lambda item: item.path.name != "test_docs.py")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Walking the objects of JAX and its kin again and again is slow.


@pytest.fixture(scope="session", autouse=True)
def compile_each_program_once():
    """Shares compiled exchanges among tests, since compiling is most of a small iterator's time."""
    from input_pipeline._src.devices.programs import BatchProgram

    compile_anew = BatchProgram.compile_alone
    programs = {}

    def compile_once(program):
        rows = program.layout.row_format
        if getattr(rows, "finishes", ()):
            return compile_anew(program)
        shape = (program.axes, program.rows, program.height)
        columns = (type(rows), vars(rows), program.layout._with_source)
        key = (program.mesh, repr(shape), repr(columns))
        if key not in programs:
            programs[key] = compile_anew(program)
        return programs[key]

    with mock.patch.object(BatchProgram, "compile_alone", compile_once):
        yield


def pytest_unconfigure():
    _SERVER.close()
    shutil.rmtree(_SERVER.root)
    shutil.rmtree(_TEMPORARY, ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_warnings():
    from input_pipeline._src.base.errors import warn_once

    warn_once.cache_clear()


@pytest.fixture(autouse=True)
def patient_reads(monkeypatch):
    """Keeps a busy machine from causing hedged reads, since tests count requests and bytes."""
    for name in ("_FIRST_DELAY_S", "_LEAST_DELAY_S"):
        monkeypatch.setattr(f"input_pipeline._src.storage.hedging.{name}", 15)


@pytest.fixture
def gcs():
    _SERVER.take_log()
    yield _SERVER
    _SERVER.set_faults()


@pytest.fixture
def bucket(gcs):
    """A folder, and its gs:// URL."""
    folder = gcs.root / f"b{uuid.uuid4().hex}"
    folder.mkdir()
    return folder, f"gs://{folder.name}"


@pytest.fixture
def small_windows(monkeypatch):
    from tests.support.loading import SMALL

    monkeypatch.setattr("input_pipeline._src.stream.opening.LayoutSizes", SMALL)


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    from tests.support.data import train_sentencepiece

    return train_sentencepiece(tmp_path_factory.mktemp("tokenizer") / "tokenizer.model")


@pytest.fixture(scope="session")
def hf_tokenizer(tmp_path_factory):
    from tests.support.data import write_hf_tokenizer

    return write_hf_tokenizer(tmp_path_factory.mktemp("hf_tokenizer"))
