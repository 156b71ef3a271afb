import os

import pytest

from input_pipeline._src.base import usable_cores, usable_memory


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "5000"},
            3,
            5000,
        ),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 96, None),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job",
            {
                "cpu/cpu.cfs_quota_us": "800",
                "cpu/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "7000",
            },
            8,
            7000,
        ),
    ],
)
def test_the_tightest_cgroup_limits_cores_and_memory(
    tmp_path, monkeypatch, membership, files, cores, memory
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(96))
    for name, text in (
        {f"sys/fs/cgroup/{name}": files[name] for name in files} | {"proc/self/cgroup": membership}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
    assert usable_memory(tmp_path) == (memory or usable_memory(tmp_path / "no cgroups"))
