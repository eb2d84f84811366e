"""The reports of real test drivers."""

import subprocess
import sys

import pytest
from support import require
from support.judging import run_driver

pytestmark = pytest.mark.slow


def test_ctest_tests_that_cannot_start_are_no_skips(project):
    require("cmake", "ctest")
    project.write(
        "CMakeLists.txt",
        """cmake_minimum_required(VERSION 3.21)
        project(x NONE)
        enable_testing()
        add_test(NAME folder COMMAND true WORKING_DIRECTORY /no/such)
        add_test(NAME program COMMAND /no/such)
        add_test(NAME known COMMAND false)
        add_test(NAME status COMMAND sh -c "exit 77")
        add_test(NAME words COMMAND echo later)
        add_test(NAME off COMMAND true)
        set_tests_properties(status PROPERTIES SKIP_RETURN_CODE 77)
        set_tests_properties(words PROPERTIES SKIP_REGULAR_EXPRESSION later)
        set_tests_properties(off PROPERTIES DISABLED 1)
        """,
    )
    subprocess.run(["cmake", "-S", ".", "-B", "build"], check=True)
    outcome = run_driver(
        project, "ctest --test-dir build --output-junit {scratch}/r.xml", "junit", "{scratch}", "known.*"
    )
    verdicts = {name.partition(".")[0]: verdict for name, verdict in outcome.cases.items()}
    assert verdicts == {
        "folder": "error",
        "program": "error",
        "known": "xfail",
        "status": "skip",
        "words": "skip",
        "off": "skip",
    }


@pytest.mark.parametrize(
    ("options", "format"), [("--tap", "tap"), ("--tap -T", "tap"), ("-F tap13 -T", "tap"), ("-F junit", "junit")]
)
def test_bats_gives_the_same_cases_in_each_format(project, options, format):
    require("bats")
    tests = {"issue #12": "skip", "plain": "true", "coloured": r"printf '\033[31mred\n'; false"}
    project.write("a.bats", "".join(f'@test "{name}" {{ {body}; }}\n' for name, body in tests.items()))
    cases = run_driver(project, f"bats {options} a.bats", format).cases
    assert {name.removeprefix("a.bats."): cases[name] for name in cases} == {
        "issue #12": "skip",
        "plain": "pass",
        "coloured": "fail",
    }


@pytest.mark.parametrize("options", ["--tap", "--tap -T", "-F tap13"])
def test_a_todo_in_the_name_of_a_bats_test_hides_no_failure(project, options):
    require("bats")
    project.write("a.bats", '@test "keeps # TODO lines" { false; }\n@test "known" { false; }\n')
    assert run_driver(project, f"bats {options} a.bats", "tap", known="known").cases == {
        "keeps # TODO lines": "fail",
        "known": "xfail",
    }


NODE = r"""
const { test, describe, it } = require('node:test');
describe('A', () => { it('works', () => {}); it('later', { todo: true }, () => { throw new Error('known'); }); });
describe('B', () => { it('works', () => { if (process.env.BREAK) throw new Error('\x1b[31mno\x1b[0m'); }); });
test.todo('unwritten');
test('bug #3', () => {});
"""


@pytest.mark.parametrize(
    ("format", "cases", "broken"),
    [
        ("tap", {"A": "pass", "B": "pass", "unwritten": "skip", "bug #3": "pass"}, "B"),
        (
            "junit",
            {
                "A/test.works": "pass",
                "test.later": "xfail",
                "B/test.works": "pass",
                "test.unwritten": "skip",
                "test.bug #3": "pass",
            },
            "B/test.works",
        ),
    ],
)
def test_nodes_runner_gives_its_cases_in_each_format(project, format, cases, broken):
    require("node")
    project.write("a.js", NODE)
    command = f"node --test --test-reporter={format} a.js"
    outcome = run_driver(project, command, format)
    assert (outcome.status, outcome.cases, outcome.only["notes"]) == (0, cases, [])
    assert run_driver(project, f"BREAK=1 {command}", format).cases == cases | {broken: "fail"}


def test_a_passing_todo_of_perls_is_red_unless_told_otherwise(project):
    require("perl")
    project.write("a.t", 'use Test::More; TODO: { local $TODO = "later"; ok 1, "bug #1" } done_testing')
    assert run_driver(project, "perl a.t", "tap").cases == {"bug #1": "xpass"}
    assert project.task("run = 'perl a.t'\nresults = { format = 'tap', verdicts.xpass = 'pass' }").cases == {
        "bug #1": "pass"
    }


@pytest.fixture
def pytest_command(project):
    project.write(
        "test_a.py",
        "import atexit, os, pytest\n"
        "def test_sub(subtests):\n"
        "    for n in range(3):\n"
        "        with subtests.test(n=n):\n"
        "            assert n\n"
        "def test_good(): pass\n"
        "@pytest.mark.xfail\n"
        "def test_own():\n"
        "    atexit.register(os._exit, 3)\n"
        "    assert False\n",
    )
    return f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -B -m pytest -p no:cacheprovider --junitxml={{scratch}}/r.xml"


def test_pytests_count_of_subtests_is_no_count_of_missing_cases(project, pytest_command):
    assert run_driver(project, f'{pytest_command} -k "not own"', "junit", "{scratch}", known="*sub").status == 0


def test_pytests_own_xfail_excuses_no_bad_status(project, pytest_command):
    outcome = run_driver(project, f'{pytest_command} -k "not sub"', "junit", "{scratch}")
    assert outcome.only["verdict"] == "fail"
    assert "own xfail or TODO does not explain" in outcome.only["reason"]


SUREFIRE = """<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" version="3.0" name="org.x.{0}Test" time="0.03"
    tests="1" errors="0" skipped="0" failures="0">
  <properties><property name="line.separator" value="&#10;"/></properties>
  <testcase name="adds" classname="org.x.{0}Test" time="0.01">{1}</testcase>
</testsuite>
"""


@pytest.mark.parametrize("file", ["target/surefire-reports", "**/TEST-*.xml", ""])
def test_files_are_read_as_surefire_writes_them(project, file):
    project.write("made/TEST-org.x.ATest.xml.in", SUREFIRE.format("A", ""))
    project.write(
        "made/TEST-org.x.BTest.xml.in", SUREFIRE.format("B", '<flakyFailure type="E"><stackTrace/></flakyFailure>')
    )
    project.write("target/surefire-reports/org.x.ATest.txt", "Tests run: 1")
    run = "for f in made/*; do tee target/surefire-reports/$(basename $f .in) <$f; done"
    outcome = run_driver(project, run, "junit", file)
    assert outcome.verdicts == {"t": "flaky", "t::org.x.ATest.adds": "pass", "t::org.x.BTest.adds": "flaky"}


@pytest.mark.parametrize(
    ("later", "kind"), [("kill -SEGV $$", "SIGSEGV"), ("kill -ABRT $$", "SIGABRT"), ("exec sleep 99", "timeout")]
)
@pytest.mark.parametrize("runner", ["ctest", "bats"])
def test_a_known_case_that_begins_to_crash_or_hang_is_shown(project, runner, later, kind):
    require(runner)
    project.write("CTestTestfile.cmake", "add_test(known sh t.sh)\nset_tests_properties(known PROPERTIES TIMEOUT 2)")
    project.write("a.bats", 'BATS_TEST_TIMEOUT=2\n@test "known" { sh t.sh; }\n')
    how = {
        "ctest": ("ctest --output-junit {scratch}/r.xml", "junit", "{scratch}"),
        "bats": ("bats --tap a.bats", "tap"),
    }
    for script in ("exit 1", later):
        project.write("t.sh", script)
        outcome = run_driver(project, *how[runner], known="known*")
    assert outcome.status == 0
    assert f"is a crash ({kind})" in outcome.out
    assert f"now {kind}" in project.covey("diff").out
