"""What an observer cannot see keeps a result out of the cache, and observing changes no verdict."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from support import COVEY, cache_line, missing, require, require_observation

from covey.observing.calls import HANDLERS
from covey.system.syscalls import NUMBERS

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def observation():
    require_observation()


def python(project, code, *options):
    project.write("t.py", code)
    return project.suite(f'tasks.t = {{ run = ["{sys.executable}", "-I", "t.py"], cache = true }}').run(*options)


@pytest.mark.parametrize("how", ["tcp", "udp", "sendmsg", "unix"])
def test_a_task_that_reaches_a_daemon_is_not_kept(project, how):
    family = socket.AF_UNIX if how == "unix" else socket.AF_INET
    kind = socket.SOCK_STREAM if how in ("tcp", "unix") else socket.SOCK_DGRAM
    with socket.socket(family, kind) as daemon:
        daemon.bind("daemon" if how == "unix" else ("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            daemon.listen()
        call = {"udp": "sendto(b'x', {})", "sendmsg": "sendmsg([b'x'], [], 0, {})"}.get(how, "connect({})")
        code = f"import socket; socket.socket({int(family)}, {int(kind)}).{call.format(repr(daemon.getsockname()))}"
        outcome = python(project, code)
        assert outcome.status == 0
        assert "1 not kept: it reached a daemon" in outcome.out
        assert not project.run().only["cached"]


@pytest.mark.parametrize("address", ["('127.0.0.1', 0)", "'\\0covey-test-%d' % os.getpid()"])
def test_a_task_may_talk_to_itself(project, address):
    code = f"""import os, socket
address = {address}
family = socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX
server = socket.socket(family); server.bind(address); server.listen()
socket.socket(family).connect(server.getsockname())"""
    python(project, code)
    assert project.run().only["cached"], cache_line(project, "t")


@pytest.mark.parametrize(
    ("code", "obstacle"),
    [
        ("import ctypes; ctypes.CDLL(None).syscall(425, 0, 0)", "io_uring"),
        ("import ctypes; ctypes.CDLL(None).syscall(9999)", "the system call 9999"),
        ("import os; os.listdir('/proc')", "it listed /proc"),
        ("open('/proc/diskstats').read()", "it used /proc/diskstats"),
        ("import os; os.open('pipe', os.O_NONBLOCK)", "the pipe pipe"),
    ],
)
def test_what_cannot_be_seen_is_named(project, code, obstacle):
    os.mkfifo("pipe")
    assert python(project, code).status == 0
    assert obstacle in cache_line(project, "t").partition("not kept: ")[2]


def test_a_setuid_program_keeps_its_rights(project):
    if os.geteuid():
        missing("root, to make a setuid program")
    shutil.copy(shutil.which("id"), "other")
    os.chown("other", 12345, 12345)
    os.chmod("other", 0o4755)
    project.write("t.sh", "echo started >>log; test $(./other -u) = 12345")
    outcome = project.suite("tasks.t = { run = 'sh t.sh', cache = true }").run()
    assert outcome.status == 0
    assert "it was started a second time, unobserved: it calls " in outcome.out
    assert project.log() == ["started"] * 2
    assert (project.run().status, project.log()) == (0, ["started"])
    assert "which changes its rights" in cache_line(project, "t")


def test_a_signal_does_not_fail_a_call(project):
    code = """import os, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
for _ in range(30000): os.stat("t.py")
signal.setitimer(signal.ITIMER_REAL, 0)"""
    assert python(project, code).only["verdict"] == "pass"


@pytest.mark.parametrize("shell", ["dash", "bash", "busybox sh"])
def test_a_script_with_pipelines_is_kept_and_never_started_twice(project, shell):
    require(shell.split()[0])
    project.write(
        "t.sh", "trap true EXIT\necho $1 >>log\nfor n in $(seq 60); do x=$(echo a | cat | cat); done; exit $1"
    )
    project.suite(f'axes = {{ n.range = [1, 4], status = [0, 1] }}\ntasks.t.run = "{shell} t.sh {{status}} {{n}}"')
    assert not any(task.get("notes") for task in project.run("--cache", "-j8").tasks)
    assert sorted(project.log()) == list("00001111")
    project.run("--cache", "-j8")
    assert project.log() == list("1111")


def test_a_failure_that_names_no_interrupted_call_stays_red(project):
    code = """import contextlib, os, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
with contextlib.suppress(InterruptedError):
    while True: os.stat("t.py")
signal.setitimer(signal.ITIMER_REAL, 0)
os.mkdir("made")
raise SystemExit(1)"""
    task = python(project, code, "--timeout", "60").only
    assert (task["verdict"], task["reason"]) == ("fail", "exit status 1")
    assert "a signal interrupted one of its calls" in task["notes"][0]


@pytest.mark.parametrize(
    "attempt", ["os.system('mv -n new data/cfg')", "os.link('new', 'data/x'); os.rmdir('data/cfg')"]
)
def test_a_file_that_a_task_failed_to_replace_is_still_read(project, attempt):
    project.write("data/cfg", "good")
    code = f"""import contextlib, os
open("new", "w").close()
with contextlib.suppress(OSError): {attempt}
os.system("rm -f new data/x")
assert open("data/cfg").read() == "good" """
    python(project, code)
    project.write("data/cfg", "bad")
    assert project.run().only["verdict"] == "fail"


def test_sanitizers_and_debuggers_work(project):
    require("gcc", "gdb")
    project.write(
        "m.c", "#include <stdlib.h>\nint main(int n, char **v) { void *volatile p = n > 1 ? malloc(9) : 0; p = 0; }"
    )
    subprocess.run(["gcc", "-g", "-fsanitize=address", "m.c", "-o", "m"], check=True)
    project.suite("""
        tasks.clean.run = ["./m"]
        tasks.leak.run = ["./m", "x"]
        tasks.gdb.run = "gdb -nx -batch -ex 'break main' -ex run -ex 'print n' ./m >{scratch}/o; grep '= 1$' {scratch}/o"
    """)
    assert project.run("--cache").verdicts == project.run().verdicts == {"clean": "pass", "leak": "fail", "gdb": "pass"}


@pytest.mark.parametrize("where", ["portable", "nested"])
def test_without_an_observer_only_declared_tasks_are_cached(project, monkeypatch, where):
    project.write("t.sh", "true")
    project.suite("""
        tasks.argv = { run = ["sh", "t.sh"], cache = true }
        tasks.string = { run = "sh t.sh", cache = true }
        tasks.plain.run = ["true"]
        tasks.declared = { run = "sh t.sh", inputs = "t.sh", tools = ["sh"] }
    """)
    if where == "portable":
        monkeypatch.setenv("COVEY_PORTABLE", "1")
    else:
        project.launcher = [*COVEY, "run", "-vv", "--cache", "--no-cache", "--state", "../outer", "--"]
    project.run("--cache")
    outcome = project.run("--cache")
    assert outcome.out.count("warning: covey cannot see what tasks read") == 1
    assert [task["cached"] for task in outcome.tasks] == [True, False, False, True]
    project.write("t.sh", "false")
    assert list(project.run("--cache").verdicts.values()) == ["fail", "fail", "pass", "fail"]


@pytest.mark.parametrize(("column", "compiler"), [(0, "x86_64-linux-gnu-gcc"), (1, "aarch64-linux-gnu-gcc")])
def test_the_numbers_are_those_of_the_kernels_headers(column, compiler):
    require(compiler)
    assert HANDLERS.keys() == NUMBERS.keys()
    source = "".join(f"call_{name} __NR_{name}\n" for name in NUMBERS)
    command = [compiler, "-E", "-P", "-include", "asm/unistd.h", "-"]
    printed = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    theirs = {name: int(number) for name, number in re.findall(r"call_(\w+) (\d+)", printed)}
    ours = {name: numbers[column] for name, numbers in NUMBERS.items() if numbers[column] is not None}
    assert ours == {"fchmodat2": 452} | theirs  # which headers before Linux 6.6 lack


def test_a_task_that_listens_where_others_can_find_it_is_not_kept(project):
    listen = "import socket; server = socket.socket({}); server.bind({}); server.listen()"
    python(project, listen.format("", "('127.0.0.1', 0)"))  # as pytest-rerunfailures does
    assert project.run().only["cached"]
    python(project, listen.format("socket.AF_UNIX", "'door'"))
    assert re.search("not kept: it listened for others at .*/door", cache_line(project, "t"))


def test_a_timeout_that_observing_may_have_caused_gets_another_start(project):
    code = """import os
while "Seccomp_filters:\\t%d" not in open("/proc/self/status").read(): os.access("x", os.F_OK)"""
    with open("/proc/self/status") as status:
        filters = re.search(r"Seccomp_filters:\t(\d+)", status.read()) or missing("Linux 5.9")
    outcome = python(project, code % int(filters[1]), "--timeout", "2")
    assert outcome.status == 0
    assert "observing has slowed it" in outcome.only["notes"][0]
