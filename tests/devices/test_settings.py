"""The settings with which a suite declares a device."""

import pytest
from support import require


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
