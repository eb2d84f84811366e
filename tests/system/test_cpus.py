"""How many cores covey takes a host to have."""

import os
import sys

import pytest
from support import missing


def test_default_slots_follow_the_affinity(project):
    if not hasattr(os, "sched_setaffinity"):
        missing("CPU affinity")
    one_core = [min(os.sched_getaffinity(0))]
    outcome = project.run("-a", "n=1..4", "--", "true", preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert "in 1 slot\n" in outcome.out


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, [2]),
        ("0::/not/visible", {"cpu.max": "50000 100000"}, [1]),
        (
            "3:cpu,cpuacct:/j\n2:memory:/",
            {"cpu/j/cpu.cfs_quota_us": "300000", "cpu/j/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_limits_are_read(project, membership, files, quotas):
    from covey.system.linux import cpu_quotas

    for name, content in files.items():
        project.write(f"mount/{name}", content)
    assert list(cpu_quotas(str(project.write("cgroup", membership)), "mount")) == quotas
