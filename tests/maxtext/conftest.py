from unittest import mock

import pytest


@pytest.fixture
def stock_config(tmp_path):
    """Loads a config as stock MaxText does."""
    from maxtext.configs import pyconfig
    from maxtext.input_pipeline import multihost_dataloading

    from tests.maxtext.running import CONFIGS, QUIET

    local = [
        "hardware=cpu",
        "skip_jax_distributed_system=true",
        "run_name=test",
        "jax_cache_dir=none",
    ]
    local.append(f"base_output_directory={tmp_path}")
    # Its iterators would signal every orphaned multiprocessing process on the machine.
    with mock.patch.object(multihost_dataloading, "_cleanup_orphaned_multiprocessing_processes"):
        yield lambda *keys: pyconfig.initialize(
            ["", str(CONFIGS / "base.yml"), *QUIET, *local, *keys]
        )
