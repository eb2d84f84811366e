"""Cases from TAP, JUnit and line patterns."""

import os
import re
import shutil
import zlib

import pytest
from hypothesis import given, strategies as st
from msgspec import msgpack
from support import REPOSITORY, require
from support.judging import judged

from covey.judge.junit import CHUNK_SIZE
from covey.model.attempt import Attempt, Case, pack_cases, set_cases
from covey.model.result import Result, ResultOrigin, TaskRecord
from covey.model.verdict import Verdict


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
        ("1..2\nok 1 - bug #8 # SKIP no disk\nnot ok 2 - bug #7 # TODO later", "xfail: bug #8=skip bug #7=xfail"),
        ("1..1\nnot ok a # remark # TODO", "fail: a # remark # TODO=fail"),
        ("1..2\nok a.js # time=12.5ms\nnot ok net: one # exit=1", "fail: a.js=pass net: one=fail"),
        ("1..3\nok a # XFAIL\nnot ok b # TIMEOUT 45 seconds\nnot ok c # ERROR x", "fail: a=xfail b=fail c=fail"),
        ("1..2\nok ends in 5ms\nok other", "pass: ends in 5ms=pass other=pass"),
        ("1..2\n\x1b[32mok\x1b[0m a\n\x07\x1b[31mnot ok \x1b(Bb\x1b[m", "fail: a=pass b=fail"),
        ("1..1\n    1..1\n    not ok x\nok s", "fail: s=fail"),
        ("1..1\n    1..2\n    ok x\nok s", "fail: s=fail"),
        ("1..1\n        not ok x\n    ok y\n    1..1\nok s", "fail: s=fail"),
        ("1..1\n        not ok x\n    not ok y # TODO\n    1..1\nok s", "pass: s=pass"),
        ("1..1\nok s\n    not ok x", "fail: s=pass"),
        ("1..2\nok a {\n    not ok x\n    1..1\n}\nok b {\n    ok y\n    1..1\n}", "fail: a=fail b=pass"),
        ("KTAP version 1\n1..1\n  KTAP version 1\n  1..1\n  not ok 1 x\nok 1 s", "fail: s=fail"),
    ],
)
def test_tap_gives_these_cases_and_this_verdict(tap, expected):
    assert summary(judged("tap", tap)) == expected


@pytest.mark.parametrize(
    ("tap", "status", "signal", "verdict"),
    [
        ("1..1\nok", 1, None, "fail"),
        ("1..0", 1, None, "fail"),
        ("1..2\nok\nnot ok # TODO", 1, None, "fail"),
        ("1..2\nok\nnot ok # TODO", None, 11, "fail"),
        ("1..3\nok\nnot ok # TODO", 1, None, "fail"),
        ("1..2\nok\nnot ok # TODO", 127, None, "error"),
    ],
)
def test_a_todo_excuses_no_bad_status(tap, status, signal, verdict):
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
        ('<testcase name="a" status="errored"/><testcase name="b" status="timeout"/>', "error: a=error b=timeout"),
        ('<testcase name="a"><skipped type="pytest.xfail"/></testcase><testcase name="a"/>', "pass: a=xfail a#2=pass"),
        ('<testcase name="a"><flakyFailure/></testcase>', "flaky: a=flaky"),
        ('<testcase name="a"/><error message="setup"/>', "error: a=pass s=error"),
        ('<testsuite failures="1"><testcase name="a"/></testsuite>', "fail: a=pass"),
        (
            '<testcase name="a" status="notrun"><skipped message="Unable to find executable"/></testcase>',
            "error: a=error",
        ),
        ('<testcase time="0.1"/>', "error: unnamed=error"),
        ('<testcase classname="" name=""/>', "pass: unnamed=pass"),
        ('<testcase name="a" status="notrun"><skipped message="Missing Configuration"/></testcase>', "error: a=error"),
        ('<testcase name="\x1b[1ma\x1b[0m"><failure>\0&#x1b;&#0;&#xD83D;</failure></testcase>', "fail: a=fail"),
        ('<testcase name="a"><skipped/><error message="teardown"/></testcase>', "error: a=error"),
        (
            '<testcase name="a"/></testsuite>\n<?xml version="1.0"?><testsuite name="u"><testcase name="a"/>',
            "pass: s/a=pass u/a=pass",
        ),
        ('<testcase name="a"/></testsuite>Aborted<testsuite>', "error: a=pass"),
        ("", "error: "),
        ('<testcase name="a"/><testcase', "error: a=pass"),
    ],
)
def test_junit_gives_these_cases_and_this_verdict(cases, expected):
    assert summary(judged("junit", f'<testsuite name="s">{cases}</testsuite>')) == expected


@pytest.mark.parametrize(
    "doctype",
    ['[<!ENTITY a "xx"><!ENTITY e "&a;&a;">]', '[<!ENTITY e SYSTEM "file:///etc/passwd">]', 'SYSTEM "other.dtd"'],
)
def test_xml_with_entities_is_refused(doctype):
    judgement = judged("junit", f'<!DOCTYPE testsuite {doctype}><testsuite><testcase name="&e;"/></testsuite>')
    assert summary(judgement) == "error: "
    assert "DTD" in judgement.reason


@pytest.mark.slow
def test_more_than_a_million_cases_are_refused(project):
    task = project.task("run = 'yes ok | head -n 1000001'\nresults.format = 'tap'").only
    assert task["verdict"] == "error"
    assert "1,000,000 cases" in task["reason"]


def test_perls_tap_is_read(project):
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
    assert outcome.verdicts == {"t": "error"}
    assert "did not write it" in outcome.only["reason"]
    assert project.task(JUNIT_FILE + "run = 'cp same.xml r.xml'").only["verdict"] == "pass"
    assert project.task(JUNIT_FILE + "run = 'chmod u+x r.xml'").only["verdict"] == "error"


@pytest.mark.parametrize("script", ["ln -s {root}/old.xml r", "ln {root}/old.xml r", "mkfifo r", "ln -s /dev/zero r"])
def test_a_results_file_that_is_a_link_or_no_file_is_an_error(project, script):
    os.utime(project.write("old.xml", GREEN_XML), (1e9, 1e9))
    fields = f"run = '{script}'\ncwd = '{{scratch}}'\nresults = {{ format = 'junit', file = '{{scratch}}/r' }}"
    assert project.task(fields).verdicts == {"t": "error"}


@pytest.mark.parametrize(
    ("second", "verdict", "cases"),
    [
        ("1..2\nok a\nok b", "flaky", {"a": "pass", "b": "flaky"}),
        ("1..1\nok b", "flaky", {"a": "pass", "b": "flaky"}),
        ("1..2\nok a\nok b # SKIP", "fail", {"a": "pass", "b": "fail"}),
        ("1..1\nok a", "fail", {"a": "pass", "b": "fail"}),
        ("1..2\nok a\nok c", "fail", {"a": "pass", "b": "fail", "c": "pass"}),
        ("1..1\nnot ok c # TODO", "fail", {"a": "pass", "b": "fail", "c": "xfail"}),
        ("1..0", "fail", {"a": "pass", "b": "fail"}),
    ],
)
def test_a_retry_must_run_the_case_that_failed_and_loses_no_other(project, second, verdict, cases):
    project.write("first", "1..2\nok a\nnot ok b")
    project.write("second", second)
    outcome = project.task("run = 'cat first; cp second first'\nresults.format = 'tap'\nretries = 1")
    assert (outcome.only["verdict"], outcome.cases) == (verdict, cases)


def test_a_lost_attempt_makes_no_case_flaky():
    contents = {}
    attempts = [Attempt(1, Verdict.ERROR, lost=True), Attempt(2, Verdict.PASS, losses=1)]
    for attempt in attempts:
        set_cases(attempt, [Case("a", attempt.verdict)], contents)
    result = Result(
        TaskRecord(0, "t", Verdict.PASS, attempts=attempts), ResultOrigin("", 1, contents.get, request=None)
    )
    assert [case.verdict for case in result.cases()] == ["pass"]


def test_a_results_file_of_another_task_is_never_read(project):
    project.write("same.xml", GREEN_XML)
    project.suite(f"[defaults]\n{JUNIT_FILE}[tasks]\nidle.run = 'sleep 0.5'\nbusy.run = 'sleep 0.1; cp same.xml r.xml'")
    assert project.run("-j2").verdicts == {"idle": "error", "busy": "pass", "busy::a": "pass"}


def test_a_timeout_outranks_green_cases(project):
    outcome = project.task("run = 'echo 1..1; echo ok; sleep 99'\nresults.format = 'tap'\ntimeout = 1")
    assert outcome.verdicts == {"t": "timeout", "t::1": "pass"}


def test_an_unknown_word_and_a_stray_line_are_error_cases(project):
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
    project.write("tests.sh", f"#!/bin/sh\nmkdir out; cat {project / 'log'}", executable=True)
    assert project.run("-s", "engine=niti").cases == dict(NIT.values())


def test_the_nit_example_runs_the_driver_in_a_folder_of_its_own_and_keeps_its_diffs(project):
    project.write("lib/core")
    project.write("tests/a.nit")
    project.write("tests/out/old")
    shutil.copy(REPOSITORY / "examples/nit/covey.toml", "tests")
    driver = "test -f ../lib/core; test ! -e out; mkdir out; echo +wrong >out/a.diff.sav.log; : >out/b.diff.sav.log"
    line = "=> a: . [======= fail out/a.res sav/a.res =======]"
    project.write("tests/tests.sh", f"#!/bin/sh -e\n{driver}; echo '{line}'; exit 1", executable=True)
    outcome = project.run("tests", "-s", "engine=niti")
    assert outcome.cases == {"a": "fail"}
    assert outcome.only["files"] == {"a.diff.sav.log": 7}
    assert "+wrong" in outcome.out
    assert os.listdir("tests/out") == ["old"]


@pytest.mark.parametrize(
    "tap",
    [
        "1..2\nnot ok 1 a\n# about a\nnot ok 2 b\n# about b",
        "KTAP version 1\n1..2\n# about a\nnot ok 1 a\n# about b\nnot ok 2 b",
        "TAP version 13\n1..2\n# about a\nnot ok 1 a\n# about b\nnot ok 2 b\n# Totals: pass:0 fail:2",
        "1..2\nnot ok 1 a {\n    not ok 1 about a\n}\nnot ok 2 b {\n    not ok 1 about b\n}",
        "1..2\n    not ok 1 about a\nnot ok 1 a\n# Subtest: b\n    not ok 1 about b\nnot ok 2 b",
        "1..2\nnot ok 1 a\n  ---\n  x: about a\n  ...\n# about b\nnot ok 2 b\n  ---\n  x: about b\n  ...",
    ],
)
def test_a_red_tap_point_shows_its_own_output(tap):
    assert [re.findall("about (.)", case.output) for case in judged("tap", tap).cases] == [["a"], ["b"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "iso-8859-1", "shift_jis"])
def test_junit_is_read_in_any_encoding(encoding):
    declared = encoding.removesuffix("-sig")
    text = f'<?xml version="1.0" encoding="{declared}"?><testsuite><testcase name="§"/></testsuite>'
    assert summary(judged("junit", text.encode(encoding))) == "pass: §=pass"


@given(st.integers(0, 40), st.binary(max_size=8))
def test_no_byte_in_a_message_loses_a_case_wherever_a_chunk_ends(shift, noise):
    noise = noise.translate(None, b"<&]")
    start = b'<testsuite><testcase name="a"><failure>'.ljust(CHUNK_SIZE - shift)
    text = start + b"&#27;[1m" + noise + b'</failure></testcase></testsuite><testsuite><testcase name="b"/></testsuite>'
    assert summary(judged("junit", text)) == "fail: a=fail b=pass"


LOG_OF_LINES = "run = 'cat log'\nresults = { format = 'lines', pattern = '^(?P<name>\\S+): (?P<verdict>\\w+)' }"


def test_a_coloured_line_is_a_case(project):
    project.write("log", "a: pass\nb: \x1b[31mfail\x1b[0m\n\x1b[1mc\x1b[0m: pass\n")
    assert project.task(LOG_OF_LINES).cases == {"a": "pass", "b": "fail", "c": "pass"}


def test_a_failure_that_the_pattern_misses_is_noted(project):
    project.write("log", "a: pass\nb c: fail\nno failure here\n")
    assert "misses 1 line with a word for a failure, such as 'b c: fail'" in project.task(LOG_OF_LINES).out


def report_of(suite, name, body=""):
    return f'<testsuite name="{suite}" tests="1"><testcase classname="C" name="{name}">{body}</testcase></testsuite>'


@pytest.mark.parametrize("file", ["reports", "reports/TEST-*.xml", "**/TEST-?.xml", "{scratch}", "{scratch}/*/T*.xml"])
def test_results_come_from_a_glob_or_a_folder(project, file):
    project.write("new/a", report_of("A", "a"))
    project.write("new/b", report_of("B", "b", "<failure/>"))
    script = "mkdir reports; cp new/a reports/TEST-A.xml; cp new/b reports/TEST-B.xml; echo x >reports/A.txt; cp -R reports {scratch}"
    assert project.task(f"run = '{script}'\nresults = {{ format = 'junit', file = '{file}' }}").cases == {
        "C.a": "pass",
        "C.b": "fail",
    }


def test_older_files_in_a_results_folder_are_left_out_and_counted(project):
    project.write("r/old.xml", report_of("A", "old"))
    project.write("new", report_of("A", "new"))
    fields = "results = { format = 'junit', file = 'r' }\n"
    assert project.task(fields + "run = 'true'").only["verdict"] == "error"
    outcome = project.task(fields + "run = 'cp new r/new.xml'")
    assert outcome.cases == {"C.new": "pass"}
    assert "left out 1 results file" in outcome.out


def test_one_broken_file_is_an_error_and_the_others_still_show(project):
    project.write("a", report_of("A", "a"))
    outcome = project.task(
        "run = 'cp a {scratch}/2.xml; : >{scratch}/1.xml'\nresults = { format = 'junit', file = '{scratch}' }"
    )
    assert outcome.verdicts == {"t": "error", "t::C.a": "pass"}
    assert outcome.only["reason"].startswith("1.xml is not")


def test_namesakes_in_suites_of_one_name_are_told_apart_by_their_files(project):
    project.write("a", report_of("S", "a"))
    outcome = project.task(
        "run = 'cp a {scratch}/x.xml; cp a {scratch}/y.xml'\nresults = { format = 'junit', file = '{scratch}' }"
    )
    assert [*outcome.cases] == ["x.xml/S/C.a", "y.xml/S/C.a"]


def test_a_wildcard_in_a_value_is_text_in_a_results_path(project):
    project.write("a", report_of("S", "a"))
    project.suite(
        "axes.v = ['*']\n[tasks.t]\nrun = 'cp a {scratch}/b.xml'\nresults = { format = 'junit', file = '{scratch}/{v}.xml' }"
    )
    assert project.run().only["verdict"] == "error"


def test_a_format_that_is_not_in_the_table_is_an_error():
    result = judged("subunit", "ok\n")
    assert (result.verdict, result.reason) == (
        "error",
        "this version of covey cannot read the results format 'subunit'",
    )


def test_too_many_cases_are_an_error_also_under_a_rule():
    assert summary(judged("tap", "ok a\n1..2000000", known="b")) == "error: "


@pytest.mark.parametrize("size", [0, 10_000, 25_001])
def test_any_number_of_cases_is_packed_as_one_list(size):
    cases = [Case(f"c{n}", Verdict.FAIL if n % 7 else Verdict.PASS, "why" * (n % 2)) for n in range(size)]
    assert msgpack.decode(zlib.decompress(pack_cases(cases)), type=list[Case]) == cases
