"""Services on the host, apps on the stand-in for simctl, and TVM's launcher on top of both."""

import plistlib
import signal
import sys
import urllib.request

import pytest
from support import require, wait_until
from support.boards import simulators
from support.runners import use_this_python, verdicts

import covey

pytestmark = pytest.mark.slow

WEB = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "0"]
DIES_WHEN_ASKED = """
    [services.db]
    run = "echo up; until test -e asked; do sleep 0.02; done; rm asked; echo $$ >pid; exit 9"
    ready = "up"
    [tasks.t]
    services = "db"
"""
KILL_IT = "touch asked; until test -s pid; do sleep 0.02; done; until ps -o stat= $(cat pid) | grep -q Z; do sleep 0.02; done; rm pid"
DEATH = "the service db ended with exit status 9 during the task"


@pytest.mark.parametrize("options", [[], ["--ship"]])
def test_a_service_starts_once_and_after_those_that_it_names(project, monkeypatch, options):
    monkeypatch.setenv("LOG", str(project / "log"))
    project.write(
        "db.sh", '#!/bin/sh\necho db >>$LOG; touch "$1/data"; echo "port 5 at $1"; echo up; exec sleep 99', True
    )
    outcome = project.suite(r"""
        axes.n.range = [1, 6]
        services.api = { run = "echo api >>$LOG; printf 'url=x:%s; login: ' {db.port}; sleep 99", ready = ['url=(?P<url>\S+);', "login: $"] }
        services.db = { run = ["./db.sh", "{scratch}"], ready = ['^up$', 'port (?P<port>\d+) at (?P<folder>.*)'] }
        services.unused = { run = "echo unused >>$LOG", ready = [] }
        tasks.t.run = "echo {n} {api.url}; test -e {db.folder}/data"
    """).run("-j3", *options)
    assert outcome.status == 0
    assert project.log() == ["db", "api"]
    assert project.stdout("t[n=6]") == b"6 x:5\n"


def test_an_unfinished_line_can_mean_a_crash_but_gives_no_half_value(project):
    outcome = project.suite(r"""
        [services.s]
        run = "printf 'port 12'; sleep 0.6; echo 34; until [ -e asked ]; do sleep 0.02; done; printf panic; touch said; sleep 99"
        ready = 'port (?P<port>\d+)'
        failed = "panic"
        [tasks.t]
        run = "echo {s.port}; touch asked; until [ -e said ]; do sleep 0.02; done; sleep 0.2"
    """).run()
    assert (outcome.only["verdict"], project.stdout("t")) == ("error", b"1234\n")


@pytest.mark.parametrize(
    "call",
    [lambda: covey.service(device="d", run="true", ready=[]), lambda: covey.lease(None)],
    ids=["service", "lease"],
)
def test_a_wrong_type_of_device_is_refused(project, call):
    with pytest.raises(covey.InputError), call():
        pass


def test_a_service_that_died_is_started_again_with_those_that_use_it(project):
    require("ps")
    outcome = project.suite(r"""
        services.db = { run = "echo db >>log; echo pid $$; exec sleep 99", ready = 'pid (?P<pid>\d+)' }
        services.api = { run = "echo api >>log; echo up {db.pid}; sleep 99", ready = 'up' }
        tasks.a = { run = "kill {db.pid}; while ps -o stat= {db.pid} | grep -qv Z; do sleep 0.02; done", services = "api" }
        tasks.b = { run = "kill -0 {db.pid}", needs = "a", services = "api" }
    """).run()
    assert outcome.status == 0
    assert project.log() == ["db", "api"] * 2
    assert outcome.entries["a"]["notes"][0].startswith("the service db was killed by SIGTERM during the task")


@pytest.mark.parametrize(
    ("run", "timeout", "reason"),
    [
        ("echo one; echo panic: x; sleep 99", 60, "printed 'panic: x' before it was ready"),
        ("echo one; setsid sleep 99 &", 60, "ended with exit status 0 before it was ready"),
        ("echo one; echo ready; trap '' TERM; sleep 99", 1, "did not print 'set' within 1s"),
    ],
)
def test_a_service_that_never_gets_ready_is_an_error_with_its_console(project, run, timeout, reason):
    outcome = project.suite(f"""
        axes.n.range = [1, 5]
        services.s = {{ run = "echo try >>log; {run}", ready = ["ready", "set"], failed = "panic", timeout = {timeout}, grace = 0.1 }}
        tasks.t = {{ run = "echo {{n}} >>log", services = ["s"], xfail = "known" }}
    """).run()
    assert {(task["verdict"], task["reason"]) for task in outcome.tasks} == {("error", f"the service s {reason}")}
    assert project.covey("show", "--stderr", "t[n=5]").out.startswith("one\n")
    assert project.log() == ["try", "try"]


def test_a_crash_during_a_task_is_an_error_although_the_task_passed(project):
    task = (
        project.suite("""
        services.s = { run = "echo up; seq 200000; until [ -e hit ]; do sleep 0.02; done; echo panic; touch done; sleep 99", ready = "up", failed = "panic" }
        tasks.t = { run = "touch hit; until [ -e done ]; do sleep 0.02; done; sleep 0.3", services = "s" }
    """)
        .run()
        .only
    )
    assert (task["verdict"], task["reason"]) == ("error", "the service s printed 'panic' during the task")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_a_service_that_is_still_starting(project, number):
    project.suite(
        'services.s = { run = "setsid sleep 99 & sleep 99", ready = "up" }\ntasks.t = { run = "true", services = "s" }'
    )
    process = project.start_run()
    project.wait_for("sleep", 2)
    process.send_signal(number)
    assert project.finish(process).verdicts == ({"t": "cancelled"} if number == signal.SIGINT else {})
    wait_until(lambda: not project.processes())


def test_the_context_manager_serves_a_program_that_would_buffer_its_output(project):
    project.write("page", "hello")
    with covey.service(run=WEB, ready=r"port (?P<port>\d+)") as web:
        assert urllib.request.urlopen(f"http://127.0.0.1:{web['port']}/page").read() == b"hello"


def test_the_context_manager_raises_with_the_console_of_a_service_that_ends(project):
    failing = covey.service(run="echo oops; exit 4", ready="up")
    with (
        pytest.raises(covey.RunError, match=r"^the service ended with exit status 4 before it was ready\n  oops$"),
        failing,
    ):
        pytest.fail("it is not ready")


@pytest.fixture
def apple(project, monkeypatch):
    """A project with stand-ins for simulators, and an app whose script the test writes."""
    top = project.folder.parent / "simulators"
    top.mkdir()
    simulators(top, monkeypatch)
    project.write("My Apps/rpc.app/Info.plist", plistlib.dumps({"CFBundleIdentifier": "org.example.rpc"}))
    monkeypatch.setenv("BUNDLE_PATH", "My Apps/rpc.app")
    project.app = lambda script: project.write("My Apps/rpc.app/app", f"#!/bin/sh\n{script}", executable=True)
    project.calls = lambda: (top / "log").read_text().splitlines()
    project.top = top
    yield project
    assert not [*top.glob("*/org.example.rpc")]


@pytest.mark.parametrize(
    ("settings", "udid"),
    [
        ({}, "newest"),
        ({"model": "*mini"}, "mini"),
        ({"model": "ipad*"}, "pad"),
        ({"version": "17.2"}, "earlier"),
        ({"version": 9}, "old"),
        ({"os": "watchOS"}, "watch"),
        ({"os": "tvos"}, "tv"),
    ],
)
def test_a_simulator_is_chosen_by_system_and_model(apple, settings, udid):
    with covey.lease("sim", covey.Suite().device("sim", "simctl", **settings)) as held:
        assert held.fields["udid"] == udid
    assert apple.calls() == [f"bootstatus {udid}", f"shutdown {udid}"]


def test_an_unknown_simulator_is_missing_with_a_list_of_the_others(apple):
    (status,) = covey.list_devices(covey.Suite().device("sim", "simctl", udid="nope"))
    assert status.state == "missing"
    assert status.note.startswith("no simulator matches; there are Apple TV 4K (tvOS 17.2)")


def test_a_simulator_has_one_holder_at_a_time(apple):
    with covey.lease("ios"), pytest.raises(covey.RunError, match="came free"), covey.lease("ios", wait=0):
        pytest.fail("it is held")


def test_a_simulator_that_was_booted_is_left_up(apple):
    apple.write("../simulators/newest/state", "Booted")
    with covey.lease("ios"):
        pass
    assert (apple.top / "newest/state").exists()


def test_an_app_is_a_service_of_its_simulator(apple):
    apple.app('echo "got $1 $GREETING"; sleep 99')
    outcome = apple.suite("""
        axes.n = [1, 2]
        services.app = { bundle = "My Apps/rpc.app", args = ["{device.udid}"], env.GREETING = "hi", ready = "got (?P<what>.*)" }
        tasks.t = { run = "echo {n} {app.what}", device = "ios", where = "host" }
    """).run("--ship")
    assert outcome.status == 0
    assert apple.stdout("t[n=2]") == b"2 newest hi\n"
    assert [call.split()[0] for call in apple.calls()] == [
        "bootstatus",
        "install",
        "launch",
        "terminate",
        "uninstall",
        "shutdown",
    ]


@pytest.mark.parametrize(
    ("mode", "ip", "address"),
    [("standalone", "unknown", ("127.0.0.1", 9093)), ("proxy", "x", ("head", 9190)), ("tracker", "x", ("head", 9190))],
)
def test_tvms_app_is_launched_and_its_output_drained(apple, mode, ip, address):
    markers = f"echo '[IOS-RPC] IP: {ip}'; echo '[IOS-RPC] PORT: 9093'; echo '[IOS-RPC] STATE: 2'"
    apple.app(
        f"{markers}; seq 100000; printf '%s\\n' \"$@\" >{apple.folder}/log; touch {apple.folder}/drained; sleep 99"
    )
    with covey.tvm.ios_server(mode, "head", 9190, "k") as found:
        wait_until((apple / "drained").exists)
    options = ["--host_url=head", "--host_port=9190", "--key=k", f"--server_mode={mode}"]
    assert found == address
    assert apple.log() == ["--immediate_connect", *options, "--verbose"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo starting; sleep 99", "did not print"),
        ("echo starting; exit 1", "ended with exit status 0 before it was ready"),
        ("echo '[IOS-RPC] ERROR: no route'; sleep 99", "no route"),
        ("echo '*** First throw call stack:'; sleep 99", "First throw call stack"),
    ],
)
def test_an_app_that_hangs_ends_or_crashes_is_an_error_and_is_uninstalled(apple, script, message):
    apple.app(script)
    timeout = 2 if message == "did not print" else 60
    with pytest.raises(covey.RunError, match=message), covey.tvm.ios_server("proxy", "head", 1, "k", timeout=timeout):
        pytest.fail("it is not ready")
    assert apple.calls()[-2:] == ["uninstall newest", "shutdown newest"]


def test_a_result_is_not_cached_if_its_service_ended_meanwhile(project):
    require("ps")
    project.suite(
        f'{DIES_WHEN_ASKED.replace("exit 9", "exit 0")}run = "{KILL_IT}"\ncache = "declared"\ntools = []'
    ).run()
    assert "not kept: one of its services ended" in project.covey("show", "t").out


def test_a_note_that_is_not_about_its_service_keeps_no_result_out_of_the_cache(project):
    project.suite("""
        services.s = { run = "echo up; sleep 300", ready = "up" }
        tasks.t = { run = "echo ran >> log; sleep 300 &", services = "s", cache = true, tools = [] }
    """).run()
    assert "left running" in project.covey("show", "t").out
    project.run()
    assert (project.folder / "log").read_text() == "ran\n"


@pytest.mark.parametrize(
    ("ending", "fields"),
    [
        ("exit 1", 'xfail = "known"'),
        ("exit 77", 'exit = { 77 = "skip" }'),
        ("echo 1..1; echo not ok 1 a '# TODO'", 'results.format = "tap"'),
        ("echo 1..1; echo not ok 1 a", 'results.format = "tap"\nrules = [{ when.case = "a", xfail = "known" }]'),
        ("exit 1", 'xfail = "known"\ngang.size = 1'),
    ],
)
def test_nothing_excuses_a_failure_while_a_service_died(project, ending, fields):
    require("ps")
    outcome = project.suite(f'{DIES_WHEN_ASKED}run = """{KILL_IT}; {ending}"""\n{fields}').run()
    assert outcome.only["verdict"] == "error"
    assert DEATH in outcome.only["reason"]
    assert "xfail" not in outcome.cases.values()


@pytest.fixture
def failed_by_a_dead_service(project):
    """A run whose task printed the wrong output because its service died. With the file `healthy` it would pass."""
    require("ps")
    project.write("expected", "answer\n")
    script = f"if test -e healthy; then echo answer; else {KILL_IT}; echo refused; fi"
    assert project.suite(f'{DIES_WHEN_ASKED}run = "{script}"\nexpect = "expected"').run().only["verdict"] == "fail"


def test_what_came_of_a_dead_service_is_not_accepted(project, failed_by_a_dead_service):
    assert DEATH in project.covey("accept").out
    assert (project / "expected").read_text() == "answer\n"


def test_what_came_of_a_dead_service_is_not_kept_by_resume(project, failed_by_a_dead_service):
    project.write("healthy")
    assert project.run("--resume").only["verdict"] == "pass"


def test_resume_tries_a_service_again_that_did_not_start(project):
    project.suite("""
        services.s = { run = "test -e mended; echo up; sleep 99", ready = "up" }
        tasks.t = { run = "true", services = "s" }
    """)
    assert project.run().only["verdict"] == "error"
    project.write("mended")
    assert project.run("--resume").only["verdict"] == "pass"


DIES_SLOWLY_AFTER_A_CLIENT = """
import socket, time
server = socket.create_server(("127.0.0.1", 0))
print("port", server.getsockname()[1], "ok", flush=True)
server.accept()[0].close()
time.sleep(0.5)
raise SystemExit(1)
"""


CLIENT = f"{sys.executable} -c 'import socket, sys; sys.exit(not socket.create_connection((\"127.0.0.1\", {{s.port}})).recv(1))'"


def test_a_service_that_ends_just_after_a_known_failure_gets_a_warning(project):
    project.write("server.py", DIES_SLOWLY_AFTER_A_CLIENT)
    project.suite(f"""
        services.s = {{ run = ["{sys.executable}", "server.py"], ready = 'port (?P<port>\\d+) ok' }}
        tasks.t = {{ run = '''{CLIENT} ''', xfail = "known" }}
        tasks.u = {{ run = "sleep 2" }}
    """)
    outcome = project.run("-j1")
    assert "warning: the service s ended with exit status 1 just after t, and may have failed it" in outcome.out


def test_a_known_failure_of_a_task_with_a_service_is_not_cached(project):
    project.suite("""
        services.s = { run = "echo up; sleep 99", ready = "up" }
        tasks.t = { run = "exit 1", services = "s", xfail = "known", cache = true, tools = [] }
    """).run()
    assert not project.run().only["cached"]


def test_a_flaky_task_names_the_service_that_died_in_its_first_attempt(project):
    project.suite("""
        services.s = { run = "echo pid $$.; exec sleep 99", ready = 'pid (?P<pid>.*)[.]' }
        tasks.t = { run = "test -e once && exit; touch once; kill {s.pid}; exit 1", retries = 1 }
    """)
    assert "(the service s was killed by SIGTERM during the task)" in project.run().only["reason"]


@pytest.mark.parametrize(("field", "is_cached"), [("", False), ("cache = true", True), ('cache = "declared"', True)])
@pytest.mark.parametrize("run", ['["sh", "db.sh"]', '"sh db.sh"'])
def test_no_pass_outlasts_an_edit_of_its_services_script(project, field, is_cached, run):
    project.write("db.sh", "echo good; exec sleep 99")
    project.suite(f"""
        services.db = {{ run = {run}, ready = '(?P<word>[a-z]+)$' }}
        [tasks.t]
        run = ["test", "{{db.word}}", "=", "good"]
        {field}
    """)
    assert project.run("--cache").only["verdict"] == "pass"
    assert project.run("--cache").only["cached"] == is_cached
    project.write("db.sh", "echo evil; exec sleep 99")
    assert project.run("--resume").only["verdict"] == "fail"
    assert project.run("--cache").only["verdict"] == "fail"


@pytest.mark.parametrize("options", [[], ["--ship"]])
def test_tests_that_share_a_process_get_the_values_of_a_restarted_service(project, monkeypatch, options):
    use_this_python(monkeypatch)
    project.write(
        "test_a.py",
        "import os, psutil, time\n"
        "service = psutil.Process(int(os.environ['PID']))\n"
        "def is_up(): return service.is_running() and service.status() != 'zombie'\n"
        "def test_1():\n"
        "    service.kill()\n"
        "    while is_up(): time.sleep(0.02)\n"
        "def test_2(): assert is_up()\n"
        "def test_3(): assert is_up()\n",
    )
    outcome = project.suite(r"""
        services.db = { run = "echo $$; exec sleep 99", ready = '(?P<pid>\d+)$' }
        tasks.t = { tests.pytest = "test_a.py", env.PID = "{db.pid}" }
    """).run("-j1", *options)
    assert verdicts(outcome) == {f"test_a.py::test_{n}": "pass" for n in (1, 2, 3)}
