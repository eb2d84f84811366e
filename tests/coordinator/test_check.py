"""`covey check` on this host."""

import os
import subprocess
import sys

import pytest
from support import missing, require

import covey


@pytest.mark.parametrize(
    ("mount", "status"), [("tmpfs -o size=64k", 1), ("tmpfs -o nr_inodes=1", 1), ("tmpfs -o size=64m", 0), ("ramfs", 0)]
)
def test_a_host_whose_scratch_folder_is_full_is_not_ready(project, mount, status):
    require("unshare", "mount")
    launcher = ["unshare", "-m", "sh", "-ec", f'mount -t {mount} none "$TMPDIR"; exec "$@"', "sh"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        missing("the right to mount")
    outcome = project.covey("check", launcher=launcher)
    assert outcome.status == status
    assert ("has no room for scratch folders" in outcome.out) == bool(status)


def test_check_shows_this_host_alone_and_needs_no_suite(project):
    assert project.covey("check").out.splitlines()[-1].startswith("1 of 1 worker ready")


def test_check_probes_tools_and_runs_shipped_checks_but_leaves_no_file(project):
    project.write("probe.sh", "#!/bin/sh\nexit 0\n", executable=True)
    suite = (
        covey.Suite().check("own", ["./probe.sh"]).task("t", run="true", tools=["absent", "./probe.sh", sys.executable])
    )
    for host in covey.check(suite, ship=True):
        assert host.tools == {"absent": None, sys.executable: f"Python {host.python}"}
        assert not host.ok
        assert host.checks == {"own": ""}
    assert sorted(os.listdir()) == ["probe.sh"]
