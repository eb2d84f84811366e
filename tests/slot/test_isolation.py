"""`isolate`, with real bubblewrap. tests/server/test_isolation.py has what a server adds."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import COVEY, REPOSITORY, missing, require, require_isolation, require_observation, wait_until
from support.runners import use_this_python, verdicts

from covey.system.memory_limits import ControlGroup, memory_limit

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def isolation():
    require_isolation()


def isolated(project, fields, *arguments):
    return project.task(f"isolate = true\n{fields}", *arguments).only


def test_a_task_has_its_own_tmp_and_processes_and_writes_only_to_its_folders(project):
    others = Path(os.environ["TMPDIR"], "others")
    others.touch()
    project.write("data", "read")
    script = f"""
        test ! -e {others}; test ! -e /proc/{os.getpid()}; test $$ = 2
        touch /tmp/a /var/tmp/a /dev/shm/a $(mktemp) {{scratch}}/a {{out}}/a {{work}}/a {{shared}}/a
        for folder in . /usr ~ .covey; do if touch $folder/isolated; then echo wrote $folder; fi; done
        cat data
    """
    assert isolated(project, f'run = """{script}"""')["verdict"] == "pass"
    assert project.stdout("t") == b"read"
    failed = isolated(project, 'run = "touch here"')
    assert "it is isolated, so it can write only to" in failed["notes"][0]
    assert "--isolate" in project.run("--isolate", "--", "false").only["reproduce"]


def test_tasks_have_a_loopback_each_unless_they_ask_for_the_network(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"import socket; socket.create_server(('127.0.0.1', {taken.getsockname()[1]}))"
        run = f'run = ["{sys.executable}", "-c", "{listen}"]'
        assert isolated(project, run)["verdict"] == "pass"
        assert "Address already in use" in isolated(project, f"{run}\nnetwork = true")["reason"]


@pytest.mark.parametrize(
    ("fields", "verdict", "reason"),
    [
        ('run = ["sh", "-c", "exit 3"]', "fail", "exit status 3"),
        ('run = ["sh", "-c", "exit 255"]\nexit = [255]', "pass", ""),
        ('run = ["perl", "-e", "kill SEGV, $$"]\nexit = "any"', "fail", "SIGSEGV"),
        ('run = "kill -ABRT $$"\nexit = "any"', "fail", "SIGABRT"),
        ('run = ["absent"]\nexit = [1]', "error", "cannot start absent: No such file or directory"),
        ('run = ["absent"]\nxfail = "known"', "error", "cannot start absent"),
        ('run = ["true"]\ncwd = "absent"\nexit = "any"', "error", "cannot enter"),
        ("run = \"trap 'sleep 0.2; echo cleaned >&2' TERM; sleep 99 & wait\"\ntimeout = 1", "timeout", "after 1s"),
    ],
)
def test_a_sandbox_changes_no_verdict(project, fields, verdict, reason):
    task = isolated(project, fields)
    assert (task["verdict"], reason in task["reason"]) == (verdict, True), task
    assert ("cleaned" in task.get("stderr", "")) == (verdict == "timeout")


def test_what_it_leaves_is_killed_and_named_and_its_use_is_measured(project):
    task = isolated(project, f'run = "setsid sleep 999 & {sys.executable} -c \'x = b\\"x\\" * (200 << 20)\'"')
    assert task["notes"] == ["killed 1 process (sleep) that it left running"]
    assert task["peak_memory"] > 200 << 20
    assert task["cpu_seconds"] > 0.01


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_can_be_paused_and_does_not_outlive_covey(project, number):
    process = project.start_run("--isolate", "--", "sleep", "999")
    (sleep,) = project.wait_for("sleep")
    assert project.covey("pause").status == 0
    wait_until(lambda: sleep.status() == psutil.STATUS_STOPPED)
    process.send_signal(number)
    process.communicate()
    wait_until(lambda: not project.processes())
    project.covey("clean")


@pytest.fixture(params=["cgroup", "watching"])
def either_limit(request, monkeypatch):
    if request.param == "watching":
        monkeypatch.setenv("COVEY_CGROUP", "none")
        return
    limit = memory_limit(1 << 30, [])
    limit.close()
    if not isinstance(limit, ControlGroup):
        missing("a control group for memory that this account may divide")


def python(code):
    return f"{sys.executable} -c '{code}'"


HOLD = python('import time; x = b"x" * (60 << 20); time.sleep(30)')
FORKS = python('import os, time; x = b"x" * (60 << 20); os.fork(); os.fork(); time.sleep(0.5)')


def test_memory_is_limited_for_all_its_processes_and_files_together(project, either_limit):
    scripts = {
        "one": python('b"x" * (400 << 20)'),
        "hidden": python('b"x" * (400 << 20)') + " || true",
        "several": f"{HOLD} & {HOLD} & {HOLD}",
        "files": "head -c 150000000 /dev/zero >/dev/shm/a; sleep 30",
        "forks": f"{FORKS}; sleep 0.5",
        "on_disk": "head -c 150000000 /dev/zero >{scratch}/a",
    }
    tasks = "".join(f"tasks.{name}.run = '''{script} '''\n" for name, script in scripts.items())
    outcome = project.suite(f'defaults = {{ isolate = true, memory = "100M" }}\n{tasks}').run("-j2")
    reasons = {id: entry["reason"] for id, entry in outcome.entries.items()}
    exceeded = dict.fromkeys(["one", "hidden", "several", "files"], "exceeded its `memory` of 100 MiB")
    assert reasons == exceeded | {"forks": "", "on_disk": ""}


def test_a_test_that_exceeds_its_memory_takes_no_other_along(project, monkeypatch, either_limit):
    use_this_python(monkeypatch)
    tests = "import time\ndef test_a(tmp_path): pass\ndef test_b(): x = b'x' * (900 << 20); time.sleep(30)\ndef test_c(): pass"
    project.write("test_x.py", tests)
    outcome = project.task('tests.pytest = "."\nisolate = true\nmemory = "300M"', "-j1")
    assert {name[-1]: verdict for name, verdict in verdicts(outcome).items()} == {"a": "pass", "b": "fail", "c": "pass"}
    assert "exceeded its `memory`" in outcome.out


def test_ctest_writes_to_its_build_and_a_crash_is_no_expected_failure(project):
    require("cmake", "make", "perl")
    tests = {"writes": "touch here", "fails": "false", "crashes": 'perl -e "kill SEGV, \\$\\$"'}
    tests["signalled"] = 'perl -e "kill 40, \\$\\$"'
    lines = [f"add_test(NAME {name} COMMAND {command})" for name, command in tests.items()]
    lines.append("set_tests_properties(fails crashes signalled PROPERTIES WILL_FAIL TRUE)")
    project.write(
        "CMakeLists.txt", "\n".join(["cmake_minimum_required(VERSION 3.22)\nproject(p NONE)\nenable_testing()", *lines])
    )
    subprocess.run(["cmake", "-B", "build"], check=True, capture_output=True)
    found = verdicts(project.run("--isolate", "--tests", "ctest=build"))
    assert found == verdicts(project.run("--tests", "ctest=build"))
    assert found == {"writes": "pass", "fails": "pass", "crashes": "fail", "signalled": "fail"}


@pytest.mark.parametrize("has_target_folder", [False, True])
def test_cargo_builds_in_its_workspace(project, monkeypatch, tmp_path, has_target_folder):
    require("cargo")
    if has_target_folder:
        monkeypatch.setenv("CARGO_TARGET_DIR", str(tmp_path / "elsewhere"))
    project.write("crate/Cargo.toml", '[package]\nname = "c"\nversion = "0.1.0"')
    project.write(
        "crate/src/main.rs",
        'fn main() {}\n#[test] fn good() {}\n#[test] fn bad() { std::fs::write("../x", "").unwrap() }',
    )
    assert verdicts(project.run("--isolate", "--tests", "cargo=crate")) == {"good": "pass", "bad": "fail"}


@pytest.mark.parametrize(
    ("command", "note"),
    [
        ("['awk', 'BEGIN {{ exit 139 }}']", "an exit with the status 139 would look like this signal"),
        (f"'kill -0 {os.getpid()}'", "can neither see nor signal"),
        ("['/var/tmp/tool']", "COVEY_VISIBLE"),
    ],
    ids=["signal", "process", "program"],
)
def test_a_failure_that_isolation_may_have_caused_says_so(project, command, note):
    assert note in project.task(f"isolate = true\nrun = {command}").out


def test_children_stay_isolated_and_gangs_and_services_reach_each_other(project):
    project.write("lines", '{"name": "c", "run": "touch here", "isolate": false}')
    fetch = "import urllib.request; urllib.request.urlopen('http://127.0.0.1:{web.port}')"
    outcome = project.suite(f"""
        defaults.isolate = true
        services.web = {{ run = "{sys.executable} -u -m http.server -b 127.0.0.1 0", ready = 'port (?P<port>\\d+)' }}
        devices.board = {{ kind = "command", prefix = ["env"] }}
        [tasks]
        parent.run = "cat lines >{{children}}"
        client.run = ["{sys.executable}", "-c", "{fetch}"]
        pair = {{ run = ["{sys.executable}", "-c", "import covey; covey.Node().barrier()"], gang.size = 2 }}
        flashed = {{ run = ["touch", "here"], device = "board" }}
    """).run("-j2")
    assert outcome.verdicts == {
        "parent": "fail",
        "parent/c": "fail",
        "client": "pass",
        "pair": "pass",
        "flashed": "fail",
    }
    project.suite('tasks.t = { run = "true", isolate = true, network = false, gang.size = 1 }')
    assert "need the host's network" in project.refusal("run")


@pytest.mark.parametrize(
    ("script", "memory"),
    [
        ("cat data", "0"),
        ("cat data", "1G"),
        ("ln -s $PWD /tmp/link; cat /tmp/link/data", "0"),
        ("mkdir /tmp/d; cp $(command -v cat) /tmp/d/cat; mv /tmp/d /tmp/e; /tmp/e/cat /proc/$$/cwd/data", "0"),
        ("(echo mine >data) || true; cat data", "0"),
    ],
)
def test_its_reads_are_observed(project, script, memory):
    require_observation()
    project.suite(f"tasks.t = {{ run = '{script}', isolate = true, cache = true, memory = '{memory}' }}")
    for text, is_cached in (("1", False), ("1", True), ("2", False)):
        project.write("data", text)
        outcome = project.run()
        assert (outcome.only["cached"], project.stdout("t")) == (is_cached, text.encode()), outcome
    assert "bwrap" not in project.covey("show", "t", "--reads").out


def test_a_pass_without_isolation_is_no_hit_with_it(project):
    project.suite('tasks.t = { run = ["touch", "made"], cache = "declared" }')
    assert (project.run().status, project.run("--isolate").status) == (0, 1)


def test_where_it_is_impossible_the_run_is_refused(project, monkeypatch):
    require("unshare")
    project.suite('tasks.t = { run = "touch ran", isolate = true }')
    no_namespaces = ["unshare", "-r", "sh", "-c", 'echo 0 >/proc/sys/user/max_net_namespaces && exec "$@"', "sh"]
    outcome = project.covey("run", launcher=no_namespaces)
    assert (outcome.status, "let this account make user namespaces" in outcome.err) == (2, True), outcome
    monkeypatch.setenv("PATH", str(project.folder))
    assert "install bubblewrap" in project.refusal("run")
    assert "install bubblewrap" in project.refusal("serve", "--state", "../state", "--isolate")


def test_it_works_without_root(project):
    """It runs a copy of covey as another account, with the system's Python."""
    if os.geteuid() or sys.version_info[:2] != (3, 11):
        missing("root, and Python 3.11 as the system has it")
    require("setpriv")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        shutil.copytree(REPOSITORY / "src/covey", folder / "covey")
        for package in ("click", "msgspec", "psutil"):
            shutil.copytree(Path(__import__(package).__file__).parent, folder / package)
        (folder / "data").write_text("1")
        (folder / "covey.toml").write_text(f"""
            defaults = {{ isolate = true, cache = true }}
            tasks.reads.run = "cat data; test $(id -u) = 47114; ! touch here"
            tasks.large = {{ run = '''{HOLD.replace(sys.executable, "/usr/bin/python3")} ''', memory = "30M" }}
        """)
        os.chown(folder, 47114, 47114)
        as_other = [
            "setpriv",
            "--reuid=47114",
            "--regid=47114",
            "--clear-groups",
            "/usr/bin/python3",
            *COVEY[1:],
            "run",
        ]
        for cached in ("", " (1 cached)"):
            done = subprocess.run(as_other, cwd=folder, env={"PATH": os.defpath}, capture_output=True, text=True)
            assert f"1 pass, 1 fail; 2 tasks{cached} in" in done.stdout, done
            assert "exceeded its `memory`" in done.stdout
