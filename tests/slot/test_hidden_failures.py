"""Failures that lie beside a task's own exit: in its expected file, its service or its gang's helper."""

import sys

import pytest

SLOWLY_DYING = """
import socket, time
server = socket.create_server(("127.0.0.1", 0))
print("port", server.getsockname()[1], "ok", flush=True)
server.accept()[0].close()
time.sleep(0.5)
raise SystemExit(1)
"""
CLIENT = f"{sys.executable} -c 'import socket, sys; sys.exit(not socket.create_connection((\"127.0.0.1\", {{s.port}})).recv(1))'"
HELPED = """
gang = {{ roles = {{ srv = 1, w = 1 }}, helpers = ["srv"], oversubscribe = true }}
run = 'if [ {{gang.role}} = srv ]; then {helper}; touch up; exec sleep 99; fi; until [ -e up ]; do sleep 0.05; done; echo w'
"""


def test_an_expected_file_that_was_rewritten_before_a_timeout_is_an_error_and_no_retry_passes(project):
    project.write("f.out", "hi\n")
    fields = (
        'run = "grep -q no f.out || { echo no >f.out; sleep 99; }; echo no"\ntimeout = 1\nexpect = "f.out"\nretries = 1'
    )
    task = project.task(fields.replace("{ ", "{{ ").replace(" }", " }}")).only
    assert (task["verdict"], task["attempts"]) == ("error", 1)


def test_a_rewrite_of_the_expected_file_that_restores_its_time_is_an_error(project):
    project.write("f.out", "hi\n")
    assert (
        project.task('run = "touch -r f.out t; echo no >f.out; touch -r t f.out; echo no"\nexpect = "f.out"').only[
            "verdict"
        ]
        == "error"
    )


def test_a_chmod_of_the_expected_file_is_no_rewrite(project):
    project.write("f.out", "hi\n")
    assert project.task('run = "chmod 600 f.out; echo hi"\nexpect = "f.out"').only["verdict"] == "pass"


def test_a_service_that_ends_just_after_a_known_failure_gets_a_warning(project):
    project.write("server.py", SLOWLY_DYING)
    project.suite(f"""
        services.s = {{ run = ["{sys.executable}", "server.py"], ready = 'port (?P<port>\\d+) ok' }}
        tasks.t = {{ run = '''{CLIENT} ''', xfail = "known" }}
        tasks.u = {{ run = "sleep 2" }}
    """)
    assert (
        "warning: the service s ended with exit status 1 just after t, and may have failed it" in project.run("-j1").out
    )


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


@pytest.mark.parametrize(("printed", "verdict"), [("srv", "pass"), ("wrong", "fail")])
def test_a_stopped_helpers_output_is_compared_with_its_expected_file(project, printed, verdict):
    project.write("srv.out", "srv\n")
    project.write("w.out", "w\n")
    fields = HELPED.format(helper=f"echo {printed}") + 'expect = "{gang.role}.out"'
    assert project.task(fields).only["verdict"] == verdict


def test_a_sanitizers_report_from_a_stopped_helper_gets_a_note(project):
    report = "a.c:3:9: runtime error: signed integer overflow"
    (note,) = project.task(HELPED.format(helper=f"echo {report} >&2")).only["notes"]
    assert note == f"rank 0 (srv): it was stopped after a sanitizer's report: {report}"


def test_an_xfail_that_covers_a_helpers_failure_says_so(project):
    task = project.task(HELPED.format(helper="exit 1") + 'xfail = "known"').only
    assert (task["verdict"], task["notes"]) == ("xfail", ["the xfail covers a helper, rank 0 (srv): exit status 1"])
