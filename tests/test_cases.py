"""Cases from TAP, JUnit and line patterns."""

import io
import os
import shutil

import pytest
from hypothesis import given, strategies as st
from support import REPOSITORY, require

from covey.judge.evidence import Ending, Evidence
from covey.judge.verdict import judge
from covey.model.task import CaseSource, Check


def judged(format, output, status=0, signal=None):
    evidence = Evidence(io.BytesIO(output.encode()), lambda _: None, str)
    ending = Ending(None if signal else status, signal, shell=False)
    return judge("t", Check(results=CaseSource(format)), ending, evidence)


def summary(judgement):
    return f"{judgement.verdict}: " + " ".join(f"{case.name}={case.verdict}" for case in judgement.cases)


@pytest.mark.parametrize(
    ("tap", "expected"),
    [
        ("1..2\nok 1 - a\nok b\n", "pass: a=pass b=pass"),
        ("ok\r\nnot ok\r1..2", "fail: 1=pass 2=fail"),
        ("1..3\nok - a\nok - a\nok - a,b]%", "pass: a=pass a#2=pass a%2Cb%5D%25=pass"),
        ("1..2\nok 2 b\nok 1 a\nokay\n ok\n# not ok", "pass: b=pass a=pass"),
        ("1..2\nok a # SKIP no disk\nnot ok b # Skipped: why", "skip: a=skip b=skip"),
        ("1..2\nok a\nnot ok b # todo later", "pass: a=pass b=xfail"),
        ("1..1\nok a # TODO", "xpass: a=xpass"),
        ("TAP version 14\n1..1\nnot ok a \\# TODO", "fail: a # TODO=fail"),
        ("1..1\nnot ok a#todo", "fail: a#todo=fail"),
        ("1..2\nnot ok a # todolist\nnot ok b #skipped", "fail: a # todolist=fail b #skipped=fail"),
        ("1..0 # SKIP nothing to do", "skip: "),
        ("", "error: "),
        ("1..2", "error: "),
        ("ok a", "fail: a=pass"),
        ("1..2\nok a", "fail: a=pass"),
        ("1..1\nok a\nok b", "fail: a=pass b=pass"),
        ("1..2\nok 1 a\nok 1 b", "fail: a=pass b=pass"),
        ("1..1\nok 2 a", "fail: a=pass"),
        ("1..1\nok a\nBail out! no disk", "fail: a=pass"),
        ("1..1\nok a\n  ---\n  text: |\n    Bail out!\n  ...", "pass: a=pass"),
        ("1..1\n# Subtest: s\n    1..1\n    not ok x\nnot ok s", "fail: s=fail"),
        ("1..1\nok a\n# Subtest: s\n    ok x", "fail: a=pass"),
        ("1..2000000", "error: "),
    ],
)
def test_tap(tap, expected):
    assert summary(judged("tap", tap)) == expected


@pytest.mark.parametrize(
    ("tap", "status", "signal", "verdict"),
    [
        ("1..1\nok", 1, None, "fail"),
        ("1..0", 1, None, "fail"),
        ("1..2\nok\nnot ok # TODO", 1, None, "pass"),
        ("1..2\nok\nnot ok # TODO", None, 11, "fail"),
        ("1..3\nok\nnot ok # TODO", 1, None, "fail"),
        ("1..2\nok\nnot ok # TODO", 127, None, "error"),
    ],
)
def test_only_a_known_failure_excuses_a_bad_status(tap, status, signal, verdict):
    assert judged("tap", tap, status, signal).verdict == verdict


@given(st.lists(st.sampled_from(["ok", "not ok", "1..2", "# x", "  ---", "  ...", "    ok", "# Subtest", "x", ""])))
def test_tap_passes_only_if_plan_and_points_agree(lines):
    if not judged("tap", "\n".join(lines)).verdict.red:
        assert (lines.count("1..2"), lines.count("ok"), lines.count("not ok")) == (1, 2, 0)


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        ('<testcase classname="C" name="a" time="1,234.5"/>', "pass: C.a=pass"),
        ('<testsuite><testcase name="a"><failure/><failure/></testcase></testsuite>', "fail: a=fail"),
        ('<testcase name="a"><error/></testcase>', "error: a=error"),
        ('<testcase name="a"><failure/><skipped/></testcase>', "fail: a=fail"),
        ('<testcase name="a" status="notrun"/><testcase name="b" result="skipped"/>', "skip: a=skip b=skip"),
        ('<testcase name="a"><skipped type="pytest.xfail"/></testcase><testcase name="a"/>', "pass: a=xfail a#2=pass"),
        ('<testcase name="a"><flakyFailure/></testcase>', "pass: a=flaky"),
        ('<testcase name="a"/><error message="setup"/>', "error: a=pass s=error"),
        ('<testsuite failures="1"><testcase name="a"/></testsuite>', "fail: a=pass"),
        (
            '<testcase name="a" status="notrun"><skipped message="Unable to find executable"/></testcase>',
            "error: a=error",
        ),
        ('<testcase time="0.1"/>', "error: unnamed=error"),
        ("", "error: "),
        ('<testcase name="a"/><testcase', "error: a=pass"),
    ],
)
def test_junit(cases, expected):
    assert summary(judged("junit", f'<testsuite name="s">{cases}</testsuite>')) == expected


@pytest.mark.parametrize(
    "doctype",
    ['[<!ENTITY a "xx"><!ENTITY e "&a;&a;">]', '[<!ENTITY e SYSTEM "file:///etc/passwd">]', 'SYSTEM "other.dtd"'],
)
def test_xml_with_entities_is_refused(doctype):
    judgement = judged("junit", f'<!DOCTYPE testsuite {doctype}><testsuite><testcase name="&e;"/></testsuite>')
    assert summary(judgement) == "error: " and "DTD" in judgement.reason


@pytest.mark.slow
def test_more_than_a_million_cases_are_refused(project):
    task = project.task("run = 'yes ok | head -n 1000001'\nresults.format = 'tap'").only
    assert task["verdict"] == "error" and "1,000,000 cases" in task["reason"]


def test_real_tap_from_perl(project):
    require("perl")
    project.write(
        "a.t", 'use Test::More; ok 1, "a"; is 1, 2, "b"; subtest c => sub { ok 1; done_testing }; done_testing'
    )
    outcome = project.task("run = ['perl', 'a.t']\nresults.format = 'tap'")
    assert outcome.cases == {"a": "pass", "b": "fail", "c": "pass"}


JUNIT_FILE = "results = { format = 'junit', file = 'r.xml' }\n"
GREEN_XML = "<testsuite><testcase name='a'/></testsuite>"


def test_a_results_file_from_before_is_never_read(project):
    project.write("r.xml", GREEN_XML)
    project.write("same.xml", GREEN_XML)
    outcome = project.task(JUNIT_FILE + "run = 'true'")
    assert outcome.verdicts == {"t": "error"} and "did not write it" in outcome.only["reason"]
    assert project.task(JUNIT_FILE + "run = 'cp same.xml r.xml'").only["verdict"] == "pass"
    assert project.task(JUNIT_FILE + "run = 'chmod u+x r.xml'").only["verdict"] == "error"


@pytest.mark.parametrize("script", ["ln -s {root}/old.xml r", "ln {root}/old.xml r", "mkfifo r", "ln -s /dev/zero r"])
def test_a_results_file_that_is_a_link_or_no_file_is_an_error(project, script):
    os.utime(project.write("old.xml", GREEN_XML), (1e9, 1e9))
    fields = f"run = '{script}'\ncwd = '{{scratch}}'\nresults = {{ format = 'junit', file = '{{scratch}}/r' }}"
    assert project.task(fields).verdicts == {"t": "error"}


def test_a_status_that_a_todo_excuses_is_noted(project):
    outcome = project.task("run = 'echo 1..2; echo ok; echo not ok \\# TODO; exit 7'\nresults.format = 'tap'")
    assert outcome.status == 0 and "exit status 7 is put down to a case that marks itself" in outcome.out


@pytest.mark.parametrize(
    ("second", "verdict"), [("1..2\nok a\nok b", "flaky"), ("1..2\nok a\nok b # SKIP", "fail"), ("1..1\nok a", "fail")]
)
def test_a_retry_must_run_the_case_that_failed(project, second, verdict):
    project.write("first", "1..2\nok a\nnot ok b")
    project.write("second", second)
    fields = "run = 'cat first; cp second first'\nresults.format = 'tap'\nretries = 1"
    assert project.task(fields).only["verdict"] == verdict


def test_a_results_file_of_another_task_is_never_read(project):
    project.write("same.xml", GREEN_XML)
    project.suite(f"[defaults]\n{JUNIT_FILE}[tasks]\nidle.run = 'sleep 0.5'\nbusy.run = 'sleep 0.1; cp same.xml r.xml'")
    assert project.run("-j2").verdicts == {"idle": "error", "busy": "pass", "busy::a": "pass"}


def test_a_timeout_outranks_green_cases(project):
    outcome = project.task("run = 'echo 1..1; echo ok; sleep 99'\nresults.format = 'tap'\ntimeout = 1")
    assert outcome.verdicts == {"t": "timeout", "t::1": "pass"}


def test_lines_with_unknown_words_and_strays(project):
    project.write("log", "a: good\n\nnoise\nb: odd\nSegmentation fault\n")
    outcome = project.task(r"""
        run = "cat log"
        [tasks.t.results]
        format = "lines"
        pattern = '^(?P<name>\w+): (?P<verdict>\w+)'
        verdicts = { good = "pass" }
        ignore = "^noise"
    """)
    assert outcome.cases == {"a": "pass", "b": "error", "line 5": "error"}


NIT = {
    "=> a: . [ok] out/a.res sav//a.res": ("a", "pass"),
    "=> a_alt2: ! [ok] out/a_alt2.res sav//a_alt2.res": ("a_alt2", "pass"),
    "=> a_1alt1_alt3: nocc [0k] out/a_1alt1_alt3.res is empty": ("a_1alt1_alt3", "pass"),
    "==> a args 1 [ok] out/a_args1.res sav//a_args1.res": ("a args 1", "pass"),
    "==> a_alt2 args 12 [======= fail out/x.res sav/x.res =======]": ("a_alt2 args 12", "fail"),
    "=>   a args 2: [skip]": ("a args 2", "skip"),
    "=> b: _ [fixme] out/b.res sav/fixme/b.res": ("b", "xfail"),
    "=> c: _ no exec by exec.skip; [todo] out/c.res -> not yet implemented": ("c", "xfail"),
    "=> d: [skip exec]": ("d", "skip"),
    "=> e: [skip os]": ("e", "skip"),
    "=> f: [skip hostname]": ("f", "skip"),
    "=> g: [skip gitlab ci]": ("g", "skip"),
    "=> h: . [*ok*] out/h.res sav/h.res - but sav/fixme/h.res remains!": ("h", "xpass"),
    "=> i: . [*fixme*] out/i.res sav/fixme/i.res - but sav/niti/i.res remains!": ("i", "fail"),
    "=> j: . [=== no sav ===] out/j.res is not empty": ("j", "new"),
    "=> k: ! [======= soso out/k.res sav/k.res =======]": ("k", "near"),
    "=> l: [======= fixme soso out/l.res sav/fixme/l.res =======]": ("l", "near"),
    "=> m: . [======= changed out/m.res sav/fixme/m.res ======]": ("m", "fail"),
    "=> n: . [soso] out/n.res sav/n.res": ("n", "near"),
    "=> o: . [fixme soso] out/o.res sav/fixme/o.res": ("o", "near"),
    "File 'p.nit' does not exist.": ("line 21", "error"),
}


def test_the_nit_example_reads_every_result_line(project):
    """A script that prints the driver's lines stands in for Nit itself."""
    shutil.copy(REPOSITORY / "examples/nit/covey.toml", ".")
    project.write("a.nit")
    project.write("log", "\n".join(NIT))
    project.write("tests.sh", f"#!/bin/sh\ncat {project / 'log'}", executable=True)
    assert project.run("-s", "engine=niti").cases == dict(NIT.values())
