"""What people and programs read of a run."""

import io
import json
import re
import subprocess
from xml.etree import ElementTree

import junitparser
import pytest
from support import COVEY, Terminal, wait_until

import covey
from covey.reports import junit
from covey.reports.live import ProgressDisplay

pytestmark = pytest.mark.slow

MIXED = """
    [axes]
    cc = ["gcc", "tcc"]
    n = { range = [1, 3] }
    [tasks.exec]
    run = "echo line; echo {cc}; echo complaint >&2"
    over = ["n"]
    expect = "expected"
"""


@pytest.fixture
def mixed(project):
    project.write("expected", "line\ngcc\n")
    return project.suite(MIXED)


def without_times(text):
    return re.sub(r"[0-9.]+m?s\b", "T", text)


def test_a_failure_shows_its_diff_output_and_command(mixed):
    assert without_times(mixed.run("-j1", "-s", "n=1").out) == (
        f"""\
Run 1: 2 tasks in 1 slot
FAIL    exec[cc=tcc,n=1] (T): output differs from expected
    --- expected
    +++ output
    @@ -1,2 +1,2 @@
     line
    -gcc
    +tcc
    stderr:
      complaint
    reproduce: (cd {mixed.folder} && /bin/sh -ec 'echo line; echo tcc; echo complaint >&2' </dev/null)

1 fail: output differs from expected: +tcc
    exec[cc=tcc,n=1]
All about one task: covey show ID

        pass  fail
cc=gcc     1     .
cc=tcc     .     1

Run 1 failed: 1 pass, 1 fail; 2 tasks in T
"""
    )


def test_a_failure_is_shown_while_the_run_goes_on(project):
    process = project.start_run("-j2", "-a", "n=1,2", "--", "test {n} = 2; until test -e seen; do sleep 0.02; done")
    while not process.stdout.readline().startswith(b"FAIL"):
        assert process.poll() is None
    project.write("seen")
    assert project.finish(process).status == 1


def test_thousands_of_failures_with_one_cause_take_a_screen(project):
    script = "test {n} != 1999 || { echo rare >&2; exit 1; }; echo cannot open /data/{n}.txt, line {n} >&2; exit 1"
    out = project.run("-a", "n=1..2000", "--", script).out
    assert len(out.splitlines()) < 60
    assert "1,999 fail, such as: exit status 1: cannot open" in out
    assert "      rare\n" in out


def test_thousands_of_causes_are_bounded_too(project):
    out = project.run("-a", "n=1..1500", "--", "echo {n} | tr 0-9 a-j >&2; false").out
    assert len(out.splitlines()) < 250
    assert "1,500 fail" in out


def test_the_table_finds_the_red_value_of_a_large_axis(project):
    out = project.run("-a", "n=1..40", "-a", "cc=a,b,c", "--", "test {n} != 33 -o {cc} = a").out
    assert "      pass  fail\ncc=a    40     .\ncc=b    39     1\ncc=c    39     1\nn=33     1     2\n" in out


def test_a_quiet_run_shows_only_failures_and_totals(mixed):
    assert without_times(mixed.run("-q", "-s", "cc=gcc").out) == "Run 1 passed: 3 pass; 3 tasks in T\n"
    assert "FAIL" in mixed.run("-q").out


def test_only_a_verbose_run_shows_what_passed(mixed):
    assert "PASS" not in mixed.run().out
    assert mixed.run("-v").out.count("PASS    exec[cc=gcc") == 3
    assert mixed.run("-vv", "-s", "cc=gcc").out.count("      complaint\n") == 3


def test_all_skipped_is_said_loudly(project):
    assert "ALL TASKS WERE SKIPPED" in project.task("run = 'x'\nskip = 'no'", "-q").out


def test_max_failures_cancels_the_rest(project):
    outcome = project.run("-j2", "--max-failures", "2", "-a", "n=1..6", "--", "test {n} = 1; sleep 99")
    assert list(outcome.verdicts.values()) == ["cancelled", "fail", "fail", "cancelled", "cancelled", "cancelled"]
    assert outcome.status == 1
    assert "--max-failures" in outcome.out


def test_a_terminal_gets_a_bar_with_the_longest_running_task(project):
    script = "test {n} = 1 || until test -e seen; do sleep 0.02; done"
    with Terminal([*COVEY, "run", "-a", "n=1,2", "--", script]) as terminal:
        terminal.wait_for(b"1s  cmd[n=2]")
        assert re.search(rb"\[\S*#{10}\S*-{10}\S*\] 1/2  \S*1 pass", terminal.seen)
        project.write("seen")
        assert terminal.wait() == 0
    assert b"#" not in terminal.seen.rpartition(b"\x1b[J")[2]


def test_a_log_gets_a_heartbeat_and_no_escape_code(project):
    log = io.StringIO()
    live = ProgressDisplay(log, 0, heartbeat=0.05)

    def listen(event):
        live(event)
        if isinstance(event, covey.AttemptStarted):
            wait_until(lambda: "running: t" in log.getvalue())

    covey.run(covey.Suite().task("t", run="true"), on_event=listen)
    live.close()
    assert re.search(r"^\.\.\. 0/1  \S+  running: t \(\S+\)$", log.getvalue(), re.MULTILINE)
    assert "\x1b" not in log.getvalue()


def test_hostile_bytes_are_stored_as_they_are_and_shown_safely(project):
    project.write("list", b"n\x1b[1m\xff]]>&\xc2\x9b\xef\xbf\xbe\n")
    project.suite(r"""
        axes.v = { lines = "list" }
        [tasks.t]
        run = '''printf 'a\0\033[1m\377]]>\033]0;title\007'; printf '\nnot ok %s\n' {v}; echo {v} >&2; false'''
        results.format = "tap"
        expect = "list"
    """)
    outcome = project.run("--junit", "r.xml", "-vv")
    assert project.stdout(outcome.only["id"]).startswith(b"a\0\x1b[1m\xff]]>")
    assert len(outcome.cases) == 1
    assert junitparser.JUnitXml.fromfile("r.xml").failures == 2
    for shown in (outcome, project.covey("show", outcome.only["id"]), project.covey("report"), project.covey("list")):
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", shown.bytes.decode())


def test_json_has_tasks_and_cases(project):
    project.suite("axes.n = [1]\ntasks.t = { run = 'echo ok a; echo 1..{n}', results.format = 'tap' }")
    outcome = project.covey("run", "--json", "-")
    task, case = map(json.loads, outcome.out.splitlines())
    assert "Run 1 passed" in outcome.err
    assert task.items() >= {"id": "t[n=1]", "kind": "task", "verdict": "pass", "axes": {"n": "1"}}.items()
    assert case.items() >= {"id": "t[n=1]::a", "kind": "case", "attempts": 1, "cached": False}.items()
    assert task.keys() & case.keys() >= {"axes", "reason", "seconds", "attempts", "cached", "worker"}


XUNIT_ATTRIBUTES = {
    "testsuites": ("", "name time tests failures errors"),
    "testsuite": ("name tests failures errors", "time skipped timestamp hostname"),
    "testcase": ("name", "time classname"),
    **dict.fromkeys(("failure", "error", "skipped"), ("", "type message")),
    "flakyFailure": ("type", "message"),
    "stackTrace": ("", ""),
}
"""What the schema of Jenkins' xUnit plugin requires and allows. The plugin drops a file that has anything else."""


def test_junit_has_every_verdict_where_ci_servers_look(project):
    project.suite("""
        [tasks]
        pass.run = "true"
        flaky = { run = "! mkdir once", retries = 1 }
        xfail = { run = "false", xfail = "known" }
        skip = { run = "false", skip = "no" }
        xpass = { run = "true", xfail = "known" }
        new = { run = "echo", expect = "none" }
        error.run = ["./missing"]
        cases = { run = "echo 1..2; echo ok a; echo ok a; false", results.format = "tap" }
    """).run("--junit", "deep/r.xml")
    for element in ElementTree.parse("deep/r.xml").iter():
        required, optional = XUNIT_ATTRIBUTES[element.tag]
        assert {*required.split()} <= element.attrib.keys() <= {*required.split(), *optional.split()}
    (suite,) = junitparser.JUnitXml.fromfile("deep/r.xml")
    assert {case.name: [type(result).__name__ for result in case.result] for case in suite} == {
        **{name: [] for name in ("pass", "flaky", "cases::a", "cases::a#2")},
        **{name: ["Skipped"] for name in ("xfail", "skip")},
        **{name: ["Failure"] for name in ("xpass", "new", "cases")},
        "error": ["Error"],
    }
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (10, 3, 1, 2)
    assert all(result.text for case in suite for result in case.result)
    assert "<flakyFailure" in (project / "deep/r.xml").read_text()


def test_junit_keeps_every_failure_when_details_run_out(project, monkeypatch):
    project.run("-a", "n=1..20", "--", "seq 1000; false")
    monkeypatch.setattr(junit, "DETAIL_BUDGET", 2000)
    covey.write_junit(covey.open_run(), "r.xml")
    assert junitparser.JUnitXml.fromfile("r.xml").failures == 20
    assert (project / "r.xml").stat().st_size < 10_000


def test_junit_of_a_running_run_is_red(project):
    process = project.start("run", "--", "sleep", "99")
    project.wait_for("sleep")
    covey.write_junit(covey.open_run(), "r.xml")
    process.terminate()
    project.finish(process)
    assert junitparser.JUnitXml.fromfile("r.xml").errors == 1


def test_report_repeats_a_stored_run(mixed):
    mixed.run("--junit", "first.xml")
    first = mixed.report.read_bytes()
    mixed.run("-s", "cc=gcc")
    again = mixed.covey("report", "1", "--json", "-", "--junit", "again.xml")
    assert (again.status, again.bytes) == (1, first)
    assert (mixed / "again.xml").read_bytes() == (mixed / "first.xml").read_bytes()
    assert "+tcc" in again.err
    assert "covey show --run 1 ID" in again.err


def test_report_takes_the_last_run_or_one_that_exists(mixed, two_runs):
    assert mixed.covey("report").status == 0
    assert "there is no run 9" in mixed.refusal("report", "9")


def test_runs_lists_each_run_with_its_counts(mixed, two_runs):
    rows = [line.split() for line in mixed.covey("runs").out.splitlines()[1:]]
    assert [(row[0], row[3], " ".join(row[5:])) for row in rows] == [
        ("1", "finished", "6 3 pass, 3 fail"),
        ("2", "finished", "3 3 pass"),
    ]


@pytest.fixture
def two_runs(mixed):
    mixed.run()
    mixed.run("-s", "cc=gcc")


def test_show_finds_a_task_in_the_last_run_that_has_it(mixed, two_runs):
    shown = mixed.covey("show", "exec[n=2,cc=tcc]").out
    for part in (
        "FAIL    exec[cc=tcc,n=2]",
        "run: 1,",
        "command: echo line;",
        "+tcc",
        "stdout:\n  line",
        "reproduce: ",
    ):
        assert part in shown


def test_show_takes_a_pattern(mixed, two_runs):
    assert mixed.covey("show", "*n=3*").out.startswith("PASS    exec[cc=gcc,n=3]")


def test_show_suggests_ids_for_one_that_is_ambiguous_or_unknown(mixed, two_runs):
    assert "could mean exec[cc=gcc,n=1], " in mixed.refusal("show", "exec")
    assert "did you mean" in mixed.refusal("show", "exec[cc=gcc,n=7]")


def test_show_finds_a_case(project):
    project.task("run = 'echo 1..1; echo not ok C::m; echo \"# got 2\"'\nresults.format = 'tap'")
    assert project.covey("show", "t::C::m").out.startswith("FAIL    t::C::m: not ok\n  # got 2\n")
    assert "did you mean 'C::m'" in project.refusal("show", "t::C::n")


def test_a_reader_that_leaves_loses_nothing(project):
    for command, status in (("run", 1), ("list", 141)):
        process = project.start(command, "-a", "n=1..300", "--", "false")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)
        process.stderr.close()
    assert covey.open_run().counts == {"fail": 300}


def test_a_report_to_dev_stdout_erases_no_log(project):
    with open(project.write("log", "earlier\n"), "a") as log:
        project.covey("run", "--json", "/dev/stdout", "--", "true", stdout=log)
    assert (project / "log").read_text().startswith('earlier\n{"id":"cmd"')


def test_the_table_colours_each_figure_by_its_verdict(project, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    out = project.run("-a", "n=1,2", "--", "test {n} = 1").out
    assert "\nn=2  \x1b[2m   .\x1b[0m  \x1b[31m   1\x1b[0m\n" in out


def test_the_table_says_how_many_more_values_have_red(project):
    assert "\nn=5     1\n[n has 8 more values with red]\n" in project.run("-j1", "-a", "n=1..13", "--", "false").out


def test_wide_characters_keep_the_table_straight(project):
    assert "\nn=日本語     1\nn=b          1\n" in project.run("-a", "n=日本語,b", "--", "true").out


def test_closed_standard_streams_do_no_harm(project):
    assert subprocess.call(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *COVEY, "run", "--", "echo hi"]) == 0
    assert project.stdout("cmd") == b"hi\n"


def test_one_reports_failure_spares_the_other(project):
    outcome = project.run("--junit", "gone/r.xml", "--", "touch gone")
    assert outcome.status == 3
    assert "cannot write gone/r.xml" in outcome.err
    assert outcome.verdicts == {"cmd": "pass"}


def test_init_writes_a_suite_that_passes(project):
    assert project.covey("init").status == 0
    assert project.run().status == 0
