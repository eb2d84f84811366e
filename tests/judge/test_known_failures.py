"""What a mark on a task or a case may excuse, and what it must not hide."""

import os
import signal

import pytest
from support import require
from support.judging import judged

import covey
from covey.model.command import Command

pytestmark = pytest.mark.slow

LINES = "results = { format = 'lines', pattern = '^(?P<name>\\w+): (?P<verdict>\\w+)$'%s }\n"
KNOWN_B = "rules = { when.case = 'b', xfail = 'known' }\n"
OVERFLOW = "==1==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x1"


def driver(project, ending, results="", fields=""):
    project.write("driver", f"#!/bin/sh\necho 'a: pass'; echo 'b: fail'\n{ending}\n", executable=True)
    return project.task(f"run = ['./driver']\n{LINES % results}{KNOWN_B}{fields}")


def test_an_excused_status_is_noted(project):
    outcome = driver(project, "echo 'MemoryError: half-way' >&2; exit 1")
    assert outcome.status == 0
    assert "exit status 1 is put down to the known failure of b, but it also said: MemoryError: half-way" in outcome.out


@pytest.mark.parametrize(
    ("ending", "results", "fields", "reason"),
    [
        ("kill -SEGV $$", "", "", "killed by SIGSEGV"),
        ("exit 139", "", "", "exit status 139, a shell's way to report SIGSEGV"),
        ("printf 'panic: nil map\\ngoroutine 1:'; exit 1", "", "", "exit status 1: panic: nil map"),
        ("echo '!!! stopping after 1 failures !!!'; exit 1", "", "", "exit status 1, and the driver has stopped"),
        ("exit 139", "", "exit = 'any'", "exit status 139"),
        ("exit 2", ", exit = [1]", "", "exit status 2, which `results.exit` does not list"),
        (f"echo '{OVERFLOW}' >&2; exit 1", ", exit = [1]", "", "exit status 1: AddressSanitizer: heap-buffer-overflow"),
        (f"echo '{OVERFLOW}'; exit 1", "", "exit = [0, 1]", "exit status 1: AddressSanitizer"),
        (f"(seq 500000; echo '{OVERFLOW}'; seq 900000) >&2; exit 1", "", "", "exit status 1: AddressSanitizer"),
        (
            "echo 'a.c:1:2: runtime error: shift exponent 40' >&2; exit 1",
            "",
            "",
            "exit status 1: a.c:1:2: runtime error",
        ),
    ],
)
def test_a_known_case_does_not_excuse(project, ending, results, fields, reason):
    task = driver(project, ending, results, fields).only
    assert task["verdict"] == "fail"
    assert task["reason"].startswith(reason)


def test_a_listed_status_is_excused_only_by_a_failed_case(project):
    assert driver(project, "exit 2", ", exit = [1, 2]").status == 0
    assert project.task("run = 'echo a: pass; exit 1'\n" + LINES % ", exit = 1").only["verdict"] == "fail"


def test_the_status_of_a_crash_cannot_be_listed_as_that_of_a_failed_case(project):
    project.suite("[tasks.t]\nrun = 'true'\n" + LINES % ", exit = [139]")
    assert "no case can excuse it" in project.refusal("run")


@pytest.mark.parametrize("counts", ['tests="50" failures="1"', 'tests="2" failures="2"'])
def test_a_report_that_counts_more_than_it_has_excuses_nothing(project, counts):
    project.write("r", f'<testsuite {counts}><testcase name="a"/><testcase name="b"><failure/></testcase></testsuite>')
    fields = f"results.format = 'junit'\n{KNOWN_B}"
    assert project.task(fields + "run = 'cat r; exit 1'").only["verdict"] == "fail"
    assert "so cases may be missing" in project.task(fields + "run = 'cat r'").only["notes"][0]


def test_a_sanitizers_report_in_a_known_case_must_be_named_by_its_mark(project):
    failure = f"<failure/><system-out>{'noise ' * 9000}\n{OVERFLOW}</system-out>"
    project.write("r", f'<testsuite><testcase name="a"/><testcase name="b">{failure}</testcase></testsuite>')
    project.write("known", "t::b")
    fields = "run = 'cat r; exit 8'\nresults.format = 'junit'\nrules = { when.listed = 'known', xfail = 'known' }"
    assert project.task(fields).verdicts == {"t": "fail", "t::a": "pass", "t::b": "fail"}
    project.write("known", project.covey("report", "--known").out)
    assert project.task(fields).verdicts == {"t": "pass", "t::a": "pass", "t::b": "xfail"}


@pytest.mark.parametrize("gang", ["", "gang.size = 1"])
@pytest.mark.parametrize(
    ("script", "crash"), [("kill -SEGV $$", "SIGSEGV"), (f"echo {OVERFLOW}; exit 1", "heap-buffer-overflow")]
)
def test_a_known_failure_that_is_a_crash_is_noted_until_its_reason_says_so(project, script, crash, gang):
    project.write("known")
    fields = f"run = '{script}'\nrules = {{ when.listed = 'known', xfail = 'known' }}\n{gang}"
    project.task(fields)
    listed = project.covey("report", "--known").out
    project.write("known", "t  # exit status 1")
    outcome = project.task(fields)
    assert outcome.only["verdict"] == "xfail"
    assert f"say '{crash}' in the xfail's reason" in outcome.out
    project.write("known", listed)
    assert project.task(fields).only["notes"] == []


def test_a_tasks_mark_says_which_failing_cases_it_covers(project):
    outcome = project.task("run = 'echo a: fail; echo b: fail'\nxfail = 'known'\n" + LINES % "")
    assert outcome.status == 0
    assert "its xfail covers 2 failing cases (a, b)" in outcome.out


def test_many_notes_of_one_kind_hide_no_other(project):
    project.suite(f"""
        axes.n.range = [1, 30]
        [tasks.t]
        run = "echo a: pass; echo b{{n}}: fail; exit 1"
        {LINES % ""}
        rules = {{ when.case = "b*", xfail = "known" }}
        [tasks.u]
        run = "kill -ABRT $$"
        xfail = "known"
    """)
    shown = project.run().out
    assert "[and 29 more like it]" in shown
    assert "SIGABRT" in shown


def suites(*failing):
    cases = (
        f'<testsuite name="{name}"><testcase name="a">{"<failure/>" if fails else ""}</testcase></testsuite>'
        for name, fails in failing
    )
    return f"<testsuites>{''.join(cases)}</testsuites>"


def listed(project, format, report, entry):
    project.write("r", report)
    project.write("known", entry)
    return project.task(
        f"run = 'cat r'\nresults.format = '{format}'\nrules = {{ when.listed = 'known', xfail = 'known' }}"
    )


def test_a_mark_follows_a_namesake_by_its_suite(project):
    assert listed(project, "junit", suites(("x", 0), ("y", 1)), "t::y/a").cases == {"x/a": "pass", "y/a": "xfail"}
    assert listed(project, "junit", suites(("y", 0), ("x", 1)), "t::y/a").cases == {"y/a": "xpass", "x/a": "fail"}
    assert listed(project, "junit", suites(("y", 1)), "t::y/a").cases == {"a": "xfail"}


@pytest.mark.parametrize(
    ("format", "report", "entry", "name"),
    [
        ("junit", suites(("x", 0), ("y", 1)), "t::a#2", "y/a"),
        ("junit", suites(("x", 1), ("y", 0)), "t::a", "x/a"),
        ("tap", "1..1\nnot ok 1 one # exit=1", "t::one%20# exit=1", "one"),
        ("tap", "1..1\nnot ok 1 a.js # time=9ms", "t::a.js%20# time=12.5ms", "a.js"),
        ("tap", "1..1\nnot ok 1 plain in 43ms", "t::plain in *ms", "plain"),
        ("tap", "1..1\nnot ok 1 plain in 43ms", "t::plain in 7ms", "plain"),
        ("tap", "1..1\nnot ok 1 first {\n}", "t::first {", "first"),
        ("tap", "TAP version 13\n1..1\nnot ok 1 bug \\#3", "t::bug \\#3", "bug #3"),
        ("tap", "1..1\nnot ok 1 \x1b[1ma", "t::%1B[1ma", "a"),
    ],
)
def test_a_list_with_the_ids_of_the_first_release_still_applies(project, format, report, entry, name):
    outcome = listed(project, format, report, entry)
    assert outcome.status == 0
    assert outcome.cases[name] == "xfail"
    assert "matches nothing" not in outcome.out
    assert (f"write {name}" in outcome.out) == (format == "junit")


@pytest.mark.parametrize("script", ["exec sleep 99", "sleep 99; true"])
def test_a_signal_that_reaches_a_task_before_covey_leaves_no_result(project, script):
    require("sleep")
    project.suite(f"[tasks.t]\nrun = 'test -e again || {{ {script}; }}'\nxfail = 'known'")
    process = project.start_run()
    (sleep,) = project.wait_for("sleep")
    sleep.terminate()
    sleep.wait(30)
    os.kill(process.pid, signal.SIGTERM)
    assert project.finish(process).verdicts == {"t": "cancelled"}
    project.write("again")
    assert project.run("--resume").verdicts == {"t": "xpass"}


def test_what_a_task_makes_of_the_signal_that_stops_the_run_is_not_accepted_or_kept(project):
    project.suite("""
        tasks.other.run = "test -e again || sleep 99"
        [tasks.t]
        run = "echo first; test -e again || { sleep 0.3; exit; }; echo second"
        expect = "right"
    """)
    verdicts = []

    def on_event(event):
        if isinstance(event, covey.TaskEnded) and event.result.id == "t":
            verdicts.append(event.result.verdict)
            os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, lambda *_: None)  # covey passes the signal on to it
    try:
        covey.run(jobs=2, on_event=on_event)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert verdicts == ["new"]
    assert "it ended just as the run was stopped by SIGINT" in project.covey("accept").out
    project.write("again")
    project.run("--resume")
    assert project.stdout("t") == b"first\nsecond\n"


def test_a_quiet_run_shows_the_notes_too(project):
    assert "is a crash (SIGSEGV)" in project.task("run = 'kill -SEGV $$'\nxfail = 'known'", "-q").out


def test_a_cached_result_keeps_its_notes(project):
    fields = "run = 'kill -SEGV $$'\nxfail = 'known'\ncache = true\ntools = []"
    first = project.task(fields).only
    second = project.task(fields).only
    assert second["cached"]
    assert second["notes"] == first["notes"] != []


@pytest.mark.parametrize("statuses", ["1", "'any'", "{ 1 = 'xfail' }"])
def test_a_sanitizers_report_is_noted_where_its_status_is_allowed(project, statuses):
    outcome = project.task(f"run = 'echo {OVERFLOW} >&2; exit 1'\nexit = {statuses}")
    assert outcome.status == 0
    assert "it exited with 1 after a sanitizer's report" in outcome.out


@pytest.mark.parametrize(("script", "is_noted"), [("sh first", False), ("sh first; sh second", True)])
def test_the_note_says_if_a_script_may_have_steps_left(project, script, is_noted):
    project.write("first", "echo b: fail; exit 1")
    assert ("may not be its last" in project.task(f"run = '{script}'\n{LINES % ''}{KNOWN_B}").out) == is_noted


def test_a_further_failure_within_a_known_subtest_is_shown(project):
    listed(project, "tap", "1..1\n    not ok a\n    ok b\nnot ok s", "t::s")
    assert (
        "covers 2 failing subtests" in listed(project, "tap", "1..1\n    not ok a\n    not ok b\nnot ok s", "t::s").out
    )
    assert project.covey("diff").status == 1


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("ctest --stop-on-failure", "fail"),
        ("mocha --bail", "fail"),
        ("go test -failfast", "fail"),
        ("./t -r=junit --abort-after=1", "fail"),
        ("./t -r=junit -aa=2", "pass"),
        ("./t -r tap -a", "fail"),
        ("xvfb-run -a ./t -r tap", "pass"),
        ("prove -a", "pass"),
        ("cargo test --no-fail-fast", "pass"),
    ],
)
def test_a_known_failure_is_red_under_an_option_that_stops_the_driver_there(command, verdict):
    argv = command.encode().split()
    assert judged("tap", "ok a\nnot ok b\n1..2", 1, known="b", command=Command(b"/", argv)).verdict == verdict


def test_a_driver_that_stopped_early_is_red_also_where_its_status_is_allowed(project):
    task = driver(project, "echo '!!! stopping after 1 failures !!!'; exit 1", fields="exit = [0, 1]").only
    assert task["verdict"] == "fail"


@pytest.mark.parametrize("shell", ["dash", "busybox sh", "zsh"])
def test_a_shell_that_cannot_fork_is_no_known_failure(project, shell):
    require("prlimit", "setpriv", shell.split()[0])
    as_nobody = "setpriv --reuid=65534 " if os.geteuid() == 0 else ""  # the limit does not hold for root
    task = project.task(f"run = '{as_nobody}prlimit --nproc=0 {shell} -ec \"echo | cat\"'\nxfail = 'known'").only
    assert task["verdict"] == "error"
    assert task["reason"].startswith("a shell could not start a process")


BASH_CANNOT_FORK = "bash: fork: retry: Resource temporarily unavailable"


@pytest.mark.parametrize(
    ("script", "fields", "verdict"),
    [
        ("exit 254", "xfail = 'known'", "error"),
        ("exit 254", "exit = 'any'", "error"),
        ("exit 2", "exit = { 2 = 'xfail' }", "error"),
        ("echo wrong", "expect = 'right'\nxfail = 'known'", "error"),
        ("echo a: pass; echo b: fail", LINES % "" + KNOWN_B, "error"),
        ("true", "", "pass"),
    ],
)
def test_a_failure_to_fork_is_an_error_unless_the_task_plainly_passes(project, script, fields, verdict):
    """The message is a stand-in, since bash tries again for 15 seconds."""
    project.write("right", "right")
    assert project.task(f"run = 'echo {BASH_CANNOT_FORK} >&2; {script}'\n{fields}").only["verdict"] == verdict


def test_a_case_that_could_not_fork_is_no_known_failure():
    report = (
        '<testsuite><testcase name="b"><failure/><system-out>sh: 1: Cannot fork</system-out></testcase></testsuite>'
    )
    assert [case.verdict for case in judged("junit", report, known="b").cases] == ["error"]
