"""An axis's command leaves no process behind."""

import os
import signal

import pytest
from support import require, wait_until

import covey
from covey.system.helpers import HelperProcess
from covey.system.ipc import Channel

pytestmark = [pytest.mark.usefixtures("either_system"), pytest.mark.slow]


@pytest.mark.parametrize("command", ["sleep 99 & wait", "exec >&- 2>&-; sleep 99 & wait"])
def test_a_stop_while_an_axis_is_listed_leaves_nothing(project, command):
    project.suite(f'axes.n = {{ command = "{command}" }}\ntasks.t.run = "echo {{n}}"')
    process = project.start_run()
    project.wait_for("sleep")
    process.terminate()
    assert project.finish(process).status == 143
    wait_until(lambda: not project.processes(), seconds=10)


def test_a_kill_while_an_axis_is_listed_leaves_nothing(project):
    until_covey_reads = "head -c 2000000 /dev/zero >&2"
    project.suite(f'axes.n.command = "{until_covey_reads}; sleep 99 & wait"\ntasks.t.run = "echo {{n}}"')
    process = project.start_run()
    project.wait_for("sleep")
    process.kill()
    project.finish(process)
    wait_until(lambda: not project.processes())


@pytest.mark.parametrize("moment", ["start", "end"])
def test_a_stop_just_as_an_axis_command_starts_or_ends_leaves_nothing(project, monkeypatch, moment):
    project.suite('axes.n = { command = "sleep 99 & echo 1" }\ntasks.t.run = "echo {n}"')
    send = Channel.send

    def send_then_stop(channel, message):
        send(channel, message)
        if os.getpid() == test_process:
            signal.raise_signal(signal.SIGINT)

    def stop(_channel):
        signal.raise_signal(signal.SIGINT)

    test_process = os.getpid()
    if moment == "start":
        monkeypatch.setattr(Channel, "send", send_then_stop)
    else:
        monkeypatch.setattr(HelperProcess, "close", stop)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(covey.list_tasks(project / "covey.toml"))
    finally:
        signal.signal(signal.SIGINT, before)
    wait_until(lambda: not project.processes(), seconds=10)


def test_a_daemon_of_an_axis_command_is_killed(project):
    require("setsid")
    project.suite("""
        axes.n.command = "(setsid sh -c 'touch detached; sleep 99' &); until test -e detached; do sleep 0.02; done; echo 1"
        tasks.t.run = "echo {n}"
    """)
    assert project.ids() == ["t[n=1]"]
    assert not project.processes()
