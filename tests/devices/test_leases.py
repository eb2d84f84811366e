"""Leases and lifecycles, with devices that are nothing but their own commands."""

import contextlib
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import COVEY, TIMEOUT, cmdline, wait_until
from support.boards import declaration

import covey

pytestmark = pytest.mark.slow

LOGGED = {
    "kind": "command",
    "boot": "echo boot-{device.name} >>log; touch {device.name}.up",
    "health": "test -e {device.name}.up",
    "shutdown": "echo down-{device.name} >>log; rm -f {device.name}.up",
}
ON_EACH_TARGET = """
axes = { target = ["host", "rig"], n = [1, 2] }
tasks.t = { run = "echo {device.name}{n} >>log", device = "{target}" }
"""
ALONE = "mkdir {device.name}.busy; sleep 0.05; rmdir {device.name}.busy"


def rig(project, tasks="", **settings):
    """Writes a suite with these tasks, and a device that logs its boots and shutdowns."""
    return project.suite(f"{tasks}\n{declaration('rig', **LOGGED | settings)}")


def daemon_of(project):
    return next(each for each in project.processes() if "covey.devices.daemon" in " ".join(cmdline(each)))


@pytest.mark.parametrize(
    ("target", "log"), [("host", ["host1", "host2"]), ("rig", ["boot-rig", "rig1", "rig2", "down-rig"])]
)
def test_a_device_is_one_more_axis_and_is_booted_once_on_first_need(project, target, log):
    assert rig(project, ON_EACH_TARGET).run("-j1", "-s", f"target={target}").status == 0
    assert project.log() == log


def test_a_device_that_is_up_is_used_and_left_up(project):
    project.write("rig.up")
    assert rig(project, ON_EACH_TARGET).run("-s", "target=rig").status == 0
    assert project.log() == ["rig1", "rig2"]


def test_no_more_are_booted_than_are_needed(project):
    assert rig(project, 'tasks.t = { run = "true", device = "rig" }', count=4).run().status == 0
    assert project.log() == ["boot-rig-0", "down-rig-0"]


def test_two_runs_take_turns_and_never_share_a_device(project):
    rig(
        project,
        f'axes.n.range = [1, 40]\ntasks.t = {{ run = "{ALONE}; echo $RUN >>ran", device = "rig", over = "n" }}',
        count=2,
    )
    runs = [project.start("run", "-j3", env={**os.environ, "RUN": name}) for name in "ab"]
    assert [project.finish(run).status for run in runs] == [0, 0]
    assert len((project / "ran").read_text().split()) == 80
    assert not [*project.folder.glob("*.up")]


@contextlib.contextmanager
def run_behind_a_lease(project):
    """Holds the device, and yields the lease once task a of a run with one slot waits for it. The run must pass."""
    rig(project, 'tasks.a = { run = "true", device = "rig" }\ntasks.b.run = "touch b"')
    with covey.lease("rig") as held:
        process = project.start_run("-j1")
        wait_until(lambda: "a: waits for a device with the key rig (rig is held by " in project.covey("status").out)
        yield held
    assert project.finish(process).status == 0


def test_a_task_that_waits_for_a_device_holds_no_slot(project):
    with run_behind_a_lease(project):
        wait_until((project / "b").exists)


def test_the_list_of_devices_has_the_holder_and_the_queue(project):
    with run_behind_a_lease(project) as held:
        (status,) = covey.list_devices()
    assert (held.name, status.state, len(status.queue)) == ("rig", "leased", 1)
    assert f"pid {os.getpid()}" in status.holder


def test_a_device_stays_up_for_the_next_in_its_queue(project):
    with run_behind_a_lease(project):
        pass
    assert project.log() == ["boot-rig", "down-rig"]


def test_lease_gives_up_after_its_wait(project):
    rig(project)
    with covey.lease("rig"):
        assert project.covey("lease", "rig", "--wait", "0.2", "--", "true").status == 3


def test_a_sick_device_is_rebooted_and_then_set_aside_without_blame(project):
    break_it = "rm rig-0.up; [ ! -e once ] || touch dead; touch once; false"
    wait = f"until {shlex.join(COVEY)} devices | grep -q 'set aside'; do sleep 0.1; done"
    run = f"if [ {{device.name}} = rig-0 ]; then {break_it}; else {wait}; fi"
    boot = "echo boot-{device.name} >>log; [ {device.name} = rig-0 -a -e dead ] || touch {device.name}.up"
    tasks = f'axes.n.range = [1, 3]\ntasks.t = {{ run = "{run}", device = "rig", over = "n", timeout = 60 }}'
    outcome = rig(project, tasks, count=2, boot=boot, boot_timeout=1).run("-j2")
    assert outcome.status == 0, outcome
    assert sum(task["lost_attempts"] for task in outcome.tasks) == 2
    assert {task["device"] for task in outcome.tasks} == {"rig-1"}
    assert project.log().count("boot-rig-0") == 3
    assert "warning: the device rig-0 is set aside: its `health` failed" in outcome.out
    assert "rig-0: set aside: its `health` failed" in project.covey("devices").out


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("gir", "none is declared"),
        ("rig", "none works (rig: its `boot` failed: sh ended with exit status 1: no power)"),
    ],
)
def test_a_task_without_a_working_device_is_an_error_that_says_why(project, key, reason):
    task = rig(project, f'tasks.t = {{ run = "true", device = "{key}" }}', boot="echo no power; false").run().only
    assert task["verdict"] == "error"
    assert reason in task["reason"]


def test_lease_runs_a_command_with_the_devices_fields(project):
    outcome = rig(project).covey(
        "lease", "rig", "--", "echo {device.name} $COVEY_DEVICE_KIND; setsid sleep 99 & exit 7"
    )
    assert (outcome.status, outcome.out, project.log()) == (7, "rig command\n", ["boot-rig", "down-rig"])


def test_lease_suggests_a_key_for_an_unknown_one(project):
    assert (
        rig(project).refusal("lease", "rgi", "--", "true") == "no device has the key or name 'rgi'; did you mean 'rig'?"
    )


def test_a_killed_holders_lease_lapses_after_its_programs(project, either_system):
    holder = rig(project).start("lease", "rig", "--", "setsid sleep 99 & env -i sleep 98")
    (sleep,) = project.wait_for("sleep")
    below = psutil.Process(holder.pid).children(True)
    holder.kill()
    with covey.lease("rig"):
        assert not any(
            each.is_running() and each.status() != "zombie" and each.name() == "sleep" for each in (sleep, *below)
        )
    project.finish(holder)


@pytest.mark.parametrize("then", [["clean"], ["run", "--", "true"], ["lease", "rig", "--", "true"]])
def test_what_a_crash_left_is_put_back(project, then):
    holder = rig(project).start("lease", "rig", "--", "sleep", "99")
    project.wait_for("sleep")
    holder.send_signal(signal.SIGSTOP)
    daemon_of(project).kill()
    holder.kill()
    holder.wait()
    assert project.covey(*then).status == 0
    assert project.log() == ["boot-rig", "down-rig"]
    project.finish(holder)


SCRIPT = """
import covey, signal, time
signal.signal(signal.SIGINT, signal.{})
try:
    with covey.lease("rig"):
        open("holding", "w").close()
        time.sleep(99)
except covey.RunError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ([*COVEY, "lease", "rig", "--", "touch holding; sleep 99"], 3),
        ([sys.executable, "-c", SCRIPT.format("default_int_handler")], 0),
        pytest.param([sys.executable, "-c", SCRIPT.format("SIG_IGN")], -signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_revoked_holder_is_stopped_before_the_next_grant(project, command, status):
    rig(project)
    holder = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_until((project / "holding").exists)
    assert project.covey("lease", "--revoke", "rig").out.startswith("Took rig from ")
    assert not project.processes("sleep")
    output = holder.communicate(timeout=TIMEOUT)[0]
    assert holder.returncode == status
    assert b"was revoked" in output or status < 0
    assert project.covey("lease", "--revoke", "rig").out == "Nobody holds rig\n"


def test_a_task_whose_device_is_revoked_runs_again(project):
    process = rig(project, 'tasks.t = { run = "[ -e once ] || { touch once; sleep 99; }", device = "rig" }').start_run()
    project.wait_for("sleep")
    assert [status.name for status in covey.revoke("rig")] == ["rig"]
    task = project.finish(process).only
    assert (task["verdict"], task["lost_attempts"]) == ("pass", 1)


def test_a_second_release_frees_nothing(project):
    rig(project)
    first = covey.lease("rig")
    first.__enter__()
    first.__exit__(None, None, None)
    with covey.lease("rig"):
        first.__exit__(None, None, None)
        assert covey.list_devices()[0].state == "leased"
        assert (project / "rig.up").exists()


def test_a_lease_that_is_lost_just_before_its_end_says_so(project):
    rig(project)
    with pytest.raises(covey.RunError, match="revoked, or lost"), covey.lease("rig"):
        daemon_of(project).kill()
    project.covey("clean")


def test_500_contended_leases_with_killed_holders_never_overlap_or_strand_a_device(project):
    """The lock that `flock` takes lasts as long as any process of the holder's."""
    rig(project, count=2)
    work = "flock -n -E 99 {device.name}.use sh -c 'test -e $0.up; touch held-$1; sleep $2' {device.name} $1 $2"

    def hold(number):
        rng = random.Random(number)
        victim = rng.choice([None, None, None, "holder", "holder", "daemon", "both", "early"])
        script = f"set -- {number} {99 if victim else 0.01}; {work} || [ $? != 99 ] || touch overlap"
        holder = project.start("lease", "rig", "--", script)
        if victim == "early":
            time.sleep(rng.random())
        elif victim:
            wait_until(lambda: (project / f"held-{number}").exists() or holder.poll() is not None, 120)
        with contextlib.suppress(psutil.Error):
            daemons = [each for each in psutil.Process(holder.pid).children() if "-P" in each.cmdline()]
            if victim in ("daemon", "both"):
                for each in daemons:
                    each.kill()
        if victim not in (None, "daemon"):
            holder.kill()
        assert holder.wait(120) == {None: 0, "daemon": 3}.get(victim, -signal.SIGKILL), holder.stderr.read()
        holder.stdout.close()
        holder.stderr.close()

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(hold, range(500)))
    wait_until(lambda: {status.state for status in covey.list_devices()} == {"free"})
    project.covey("clean")
    wait_until(lambda: not project.processes())
    assert not (project / "overlap").exists()
    assert not [*project.folder.glob("*.up")]
    assert len([*project.folder.glob("held-*")]) > 400


def test_each_worker_offers_its_own_devices(project, cluster):
    file = project.write("b.toml", declaration("rig", **LOGGED))
    cluster.workers("a")
    cluster.workers("b", options=["--devices", file])
    outcome = project.suite('axes.n.range = [1, 4]\ntasks.t = { run = ": {n}", device = "rig" }').run()
    assert {(task["worker"], task["device"], task["verdict"]) for task in outcome.tasks} == {("b", "rig", "pass")}
    assert project.log() == ["boot-rig", "down-rig"]
    assert project.covey("devices", "--on", cluster.join).out.split()[7:] == ["b", "rig", "rig", "command", "free"]


def test_a_driver_comes_through_an_entry_point(project, monkeypatch):
    project.write("../site/own-1.dist-info/METADATA", "Name: own\nVersion: 1")
    project.write("../site/own-1.dist-info/entry_points.txt", "[covey.drivers]\nloud = own:Loud")
    code = "import covey\nclass Loud(covey.Driver):\n SETTINGS = {'word': str}\n"
    project.write(
        "../site/own.py", code + " def launch(self, argv, env): return ['echo', self.settings['word'], *argv], env"
    )
    monkeypatch.setenv("PYTHONPATH", str(project.folder.parent / "site"))
    project.suite('devices.d = { kind = "loud", word = "hey" }\ntasks.t = { run = ["x"], device = "d" }')
    assert project.covey("run").status == 0
    assert project.stdout("t") == b"hey x\n"
    assert '"word"' in project.covey("schema").out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('devices.d.kind = "shh"', "devices.d.kind: there is no kind 'shh'; did you mean 'ssh'?"),
        ('devices.d.kind = "ssh"', "devices.d: a device of the kind ssh needs `host`"),
        ('devices.host.kind = "command"', "devices.host: the key 'host' means no device"),
        ('devices.d = { kind = "command", prefx = [] }', "devices.d.prefx: unknown key; did you mean 'prefix'?"),
        (
            'devices.d = { kind = "command", prefix = "qemu -L x" }',
            'devices.d.prefix: give the words as a list, such as ["qemu", "-L", "x"]',
        ),
        ('services.s.run = "x"', "services.s: add `ready`"),
        (
            'services.s = { run = "x {s.port}", ready = "(?P<prot>.)" }',
            "services.s.run: {s.port}: the service's `ready` has no group",
        ),
        ('defaults.services = "db"', "defaults.services: there is no service 'db'"),
    ],
)
def test_a_mistake_in_a_device_or_service_is_named(project, text, message):
    assert project.suite(f'{text}\ntasks.t.run = "true"').refusal("run").startswith(f"covey.toml:1: {message}")
