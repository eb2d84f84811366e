"""What `covey check` says of free space, and the settings of a device that could have no effect."""

import subprocess

import pytest
from support import missing, require

from covey.model.worker import Inspection
from covey.reports.hosts import host_lines
from covey.reports.text import Palette

GIB = 1 << 30


def test_hosts_share_a_column_only_if_their_free_space_is_nearly_equal():
    spaces = {"a": 100 * GIB, "b": 2 * GIB, "c": 104 * GIB, "d": 0}
    workers = [Inspection(name, covey="1", slots=1, scratch_free=free) for name, free in spaces.items()]
    lines = [" ".join(line.split()) for line in host_lines(None, workers, Palette(False))]
    assert lines[0] == "a, c b d"
    assert "scratch free 100 GiB to 104 GiB 2 GiB 0 bytes" in lines
    assert lines[-2:] == ["d has no room for scratch folders (0 bytes free)", "3 of 4 workers ready, with 3 slots"]


@pytest.mark.parametrize(
    ("mount", "status"), [("tmpfs -o size=64k", 1), ("tmpfs -o nr_inodes=1", 1), ("tmpfs -o size=64m", 0), ("ramfs", 0)]
)
def test_a_host_whose_scratch_folder_is_full_is_not_ready(project, mount, status):
    require("unshare", "mount")
    launcher = ["unshare", "-m", "sh", "-ec", f'mount -t {mount} none "$TMPDIR"; exec "$@"', "sh"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        missing("the right to mount")
    outcome = project.covey("check", launcher=launcher)
    assert outcome.status == status and ("has no room for scratch folders" in outcome.out) == bool(status)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('kind = "ssh", host = "board.invalid", count = 2', "devices.d.count: `host` names one device"),
        ('kind = "adb", serial = "S1", count = 2', "devices.d.count: `serial` names one device"),
        ('kind = "simctl", udid = "U", count = 2', "devices.d.count: `udid` names one device"),
        ('kind = "ssh", host = "board.invalid", port = 0', "devices.d.port: give a port"),
        ('kind = "command", shutdown = "true"', "devices.d.shutdown: covey shuts down only what it has booted"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(project, settings, message):
    project.suite(f'devices.d = {{ {settings} }}\ntasks.t = {{ run = "true", device = "d" }}')
    assert message in project.refusal("list")


def test_a_count_numbers_the_hosts_of_boards(project):
    project.suite('devices.d = { kind = "ssh", host = "b{device.index}.invalid", count = 2 }\ntasks.t.run = "true"')
    require("ssh")
    assert project.covey("devices").out.count("free") == 2
