"""covey with other builds of Python, another libc, an old SQLite, and shims for the ways of macOS."""

import os
import signal
import socket
import subprocess
import sys
import types

import pytest
from support import missing, mpiexec, require, shims, wait_until
from support.boards import board
from support.servers import Served

from covey.tvm.wire import TvmConnection


@pytest.mark.parametrize("shim", [shims.NO_SETSID_IN_POSIX_SPAWN, shims.MUSL], ids=["old glibc", "musl"])
def test_the_first_commands_work(project, monkeypatch, shim):
    shims.install(project, monkeypatch, shim)
    assert project.covey("init").status == 0
    assert project.run().status == 0
    assert project.covey("check").status == 0


@pytest.mark.parametrize("options", [[], ["--ship"]])
def test_the_cache_works_on_musl(project, monkeypatch, options):
    shims.install(project, monkeypatch, shims.MUSL)
    project.suite('tasks.t = { run = "true", cache = true, tools = [] }').run(*options)
    assert project.run(*options).only["cached"]


def test_a_task_starts_alike_without_setsid_in_posix_spawn(project, monkeypatch):
    shims.install(project, monkeypatch, shims.NO_SETSID_IN_POSIX_SPAWN)
    project.write("in", "input\n")
    project.write("no-interpreter", "true\n", executable=True)
    outcome = project.suite(f"""
        [tasks]
        session.run = ["{sys.executable}", "-c", "import os; assert os.getsid(0) == os.getpid()"]
        streams = {{ run = "cat; echo $E >&2", stdin = "in", env.E = "e" }}
        descriptors.run = "for fd in 3 4 5 6 7 8 9; do if (: <&$fd) 2>/dev/null; then exit 1; fi; done"
        status.run = "sleep 0.1; exit 7"
        sigpipe.run = "kill -PIPE $$"
        script.run = ["./no-interpreter"]
    """).run("-j1")
    passed = [id for id, verdict in outcome.verdicts.items() if verdict == "pass"]
    assert passed == ["session", "streams", "descriptors"]
    assert project.stdout("streams") == b"input\n"
    assert project.covey("show", "--stderr", "streams").out == "e\n"
    assert outcome.entries["status"]["exit_status"] == 7
    assert outcome.entries["sigpipe"]["signal"] == "SIGPIPE"
    assert "a script needs a #! line" in outcome.entries["script"]["reason"]


@pytest.fixture
def old_sqlite(project, monkeypatch):
    """Has covey's processes use the library that COVEY_TEST_OLD_SQLITE names, which `.ci/run` installs."""
    require("gcc")
    library = os.environ.get("COVEY_TEST_OLD_SQLITE") or missing("an old libsqlite3.so in COVEY_TEST_OLD_SQLITE")
    # Python's module was built for a later SQLite, and does not load without these. covey calls neither.
    stubs = project.folder.parent / "stubs.so"
    source = b"void abort(void); void sqlite3_serialize(void) { abort(); } void sqlite3_deserialize(void) { abort(); }"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-o", stubs, "-"], input=source, check=True)
    monkeypatch.setenv("LD_PRELOAD", f"{library}:{stubs}")
    version = subprocess.check_output([sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"])
    assert version.startswith(b"3.26.")


@pytest.mark.slow
def test_the_store_works_with_sqlite_3_26(project, old_sqlite, monkeypatch):
    monkeypatch.setenv("COVEY_KEEP_RUNS", "2")
    project.suite("""
        axes.n.range = [1, 1200]
        tasks.many = { run = "echo {n}", cache = true, tools = [] }
        tasks.red = { run = "echo new", expect = "expected" }
    """)
    for options in ([], ["--failed"], ["--no-cache"], []):
        assert project.run(*options).status == 1
    monkeypatch.setenv("COVEY_CACHE_SIZE", "1K")
    for command in ("runs", "show red", "diff", "accept", "run", "report", "rm 4", "clean"):
        outcome = project.covey(*command.split())
        assert outcome.status == 0, (command, outcome)


@pytest.mark.slow
def test_the_server_works_with_sqlite_3_26(project, old_sqlite, monkeypatch):
    monkeypatch.setenv("COVEY_LABELS", "lab")
    with Served(project, monkeypatch, "-j2", "--trust-users") as server:
        assert project.run("--", "true").status == 0
        server.act_as("admin")
        for command in ("runs", "show cmd --run 1", "share 1 reader read", "reserve lab owner", "reserve", "rm 1"):
            outcome = project.covey(*command.split())
            assert outcome.status == 0, (command, outcome)
        assert project.covey("backup", "--state", server.state, project / "copy").status == 0


@pytest.mark.parametrize("backend", ["local", "ship", pytest.param("mpi", marks=pytest.mark.slow)])
def test_large_orders_and_results_pass_each_other_in_small_sockets(project, monkeypatch, backend):
    shims.install(project, monkeypatch, shims.MACOS_SOCKETS)
    if backend == "mpi":
        project.launcher = mpiexec(2)
    options = {"local": [], "ship": ["--ship"], "mpi": ["--on", "mpi"]}[backend]
    project.suite(f"""
        axes.n.range = [1, 100]
        tasks.t = {{ run = "head -c 60000 /dev/urandom", over = "n", env.LARGE = "{"x" * 10_000}" }}
    """)
    assert project.run("-j1", *options).status == 0


def test_a_slots_socket_stays_open_until_the_fork_server_has_it(project, monkeypatch):
    shims.install(project, monkeypatch, shims.MACOS_SOCKETS_IN_FLIGHT)
    assert project.run("-j3", "-a", "n=1..3", "--", "true {n}").status == 0


def test_the_linkers_variables_reach_a_shell_string(project, monkeypatch):
    shims.install(project, monkeypatch, shims.MACOS_PROTECTED_SHELL)
    monkeypatch.setenv("DYLD_FRAMEWORK_PATH", "inherited")
    project.suite("""
        axes.v = ["value"]
        services.s = { run = "echo has $DYLD_FRAMEWORK_PATH.; sleep 99", ready = 'has (?P<path>.*)[.]' }
        [tasks.t]
        run = "printenv DYLD_LIBRARY_PATH DYLD_FRAMEWORK_PATH; echo {v} {s.path} $#"
        env.DYLD_LIBRARY_PATH = "my lib/$(x)"
    """).run()
    assert project.stdout("t*") == b"my lib/$(x)\ninherited\nvalue inherited 0\n"


def test_the_task_of_a_killed_slot_is_found_without_its_variables(project, monkeypatch):
    shims.install(project, monkeypatch, shims.MACOS_HIDDEN_VARIABLES)
    assert project.run("--", "sleep 99 & sleep 0.2; kill -9 $PPID; wait").only["verdict"] == "error"
    assert not project.processes()


def test_a_service_gets_its_grace_without_its_variables(project, monkeypatch):
    shims.install(project, monkeypatch, shims.MACOS_HIDDEN_VARIABLES)
    project.suite("""
        services.s = { run = "trap 'sleep 0.3; touch tidied; exit' TERM; echo up; sleep 99 & wait", ready = "up", grace = 30 }
        tasks.t = { run = "true", services = "s" }
    """).run()
    assert (project / "tidied").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kills_daemon", [False, True])
def test_the_connection_to_a_board_ends_without_its_variables(project, monkeypatch, kills_daemon):
    shims.install(project, monkeypatch, shims.MACOS_HIDDEN_VARIABLES)
    with board("ssh", project, monkeypatch):
        seconds = 99 if kills_daemon else 0
        process = project.suite(f'tasks.t = {{ run = "sleep {seconds}", device = "board", rerun = false }}').start_run()
        if kills_daemon:
            project.wait_for("sleep")
            (master,) = [each for each in project.processes("ssh") if "-M" in each.cmdline()]
            master.parent().send_signal(signal.SIGKILL)
        project.finish(process)
        wait_until(lambda: not project.processes("ssh"), seconds=10)
        assert project.covey("clean").status == 0


def test_tvm_sets_the_idle_time_under_the_name_that_macos_has_for_it(monkeypatch):
    option = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
    monkeypatch.delattr(socket, "TCP_KEEPIDLE", raising=False)
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", option, raising=False)
    with socket.socket() as connection:
        TvmConnection(None, types.SimpleNamespace(get_extra_info={"socket": connection}.get))
        assert connection.getsockopt(socket.IPPROTO_TCP, option) == 20
