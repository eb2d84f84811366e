"""The reports of Catch2, GoogleTest and doctest, and what a known failure must not hide in them."""

import subprocess

import pytest
from support import missing, require
from support.judging import judged, run_driver

from covey.model.command import Command, Script

pytestmark = pytest.mark.slow

STOPPED = "the driver has stopped at a failure"

CATCH2 = """#include <catch2/catch.hpp>
TEST_CASE("should", "[!shouldfail]") { CHECK(1 == 2); }
TEST_CASE("may", "[!mayfail]") { CHECK(1 == 2); }
TEST_CASE("good") { CHECK(1); CHECK(2); CHECK(3); }
TEST_CASE("bad") { CHECK(0); CHECK(0); }
TEST_CASE("healed", "[!shouldfail]") { CHECK(1); }
TEST_CASE("worse") { CHECK(0); }
"""

GOOGLETEST = """#include <gtest/gtest.h>
static bool broken(std::string part) { return getenv("BROKEN") && part == getenv("BROKEN"); }
TEST(S, good) {}
TEST(S, known) { EXPECT_EQ(1, 2); }
TEST(S, skips) { GTEST_SKIP(); }
struct F : testing::Test {
  static void SetUpTestSuite() { if (broken("skip")) GTEST_SKIP(); ASSERT_FALSE(broken("set-up")); }
  static void TearDownTestSuite() { ASSERT_FALSE(broken("tear-down")); }
};
TEST_F(F, last) {}
struct World : testing::Environment { void TearDown() override { ASSERT_FALSE(broken("environment")); } };
static auto *world = testing::AddGlobalTestEnvironment(new World);
"""

DOCTEST = """#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>
TEST_CASE("good") { CHECK(1); }
TEST_CASE("should" * doctest::should_fail()) { CHECK(0); }
"""


def compiled(folders, framework, source, *libraries):
    require("g++")
    program = folders.mktemp("driver") / "t"
    program.with_suffix(".cpp").write_text(source)
    if subprocess.run(["g++", "t.cpp", "-o", "t", *libraries], cwd=program.parent).returncode:
        missing(framework)
    return program


@pytest.fixture(scope="module")
def catch2(tmp_path_factory):
    return compiled(tmp_path_factory, "Catch2, version 2", CATCH2, "-lCatch2WithMain")


@pytest.fixture(scope="module")
def googletest(tmp_path_factory):
    return compiled(tmp_path_factory, "GoogleTest", GOOGLETEST, "-lgtest_main", "-lgtest")


def test_catch2_tolerates_the_failures_that_it_marks(project, catch2):
    outcome = run_driver(project, f"{catch2} -r junit should,may,good", "junit")
    assert outcome.cases == {"t.global.should": "xfail", "t.global.may": "xfail", "t.global.good": "pass"}
    assert outcome.status == 0
    assert outcome.only["notes"] == []


def test_catch2s_count_of_assertions_is_no_count_of_missing_cases(project, catch2):
    assert run_driver(project, f"{catch2} -r junit may,good,bad", "junit", known="*.bad").status == 0


def test_a_catch2_test_that_should_fail_and_passes_is_red(project, catch2):
    assert run_driver(project, f"{catch2} -r junit may,good,healed", "junit").status == 1


@pytest.mark.parametrize("fields", ["", "exit = 'any'"])
def test_a_known_failure_hides_no_catch2_test_that_should_fail_and_passes(project, catch2, fields):
    task = run_driver(project, f"{catch2} -r junit good,bad,healed", "junit", known="*.bad", fields=fields).only
    assert task["verdict"] == "fail"
    assert "counts 3 failures, but has 2" in task["reason"]


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("./t -r junit -a good,bad,worse", "fail"),
        ("./t --abort --reporter junit good,bad,worse", "fail"),
        ("./t -ia \\\n -r junit good,bad,worse", "fail"),
        ("./t -r junit -x 2 good,bad,worse", "fail"),
        ("./t -r junit --abortx=3 good,bad", "pass"),
        ("test 1 -a 2 && ./t -r junit good,bad # without -a", "pass"),
    ],
)
def test_catch2_must_not_stop_at_a_known_failure(catch2, script, verdict):
    done = subprocess.run(["sh", "-c", script], cwd=catch2.parent, capture_output=True)
    command = Command(b"/", script=Script([script.encode()], []))
    judgement = judged("junit", done.stdout, done.returncode, known="*.bad", command=command)
    assert judgement.verdict == verdict
    assert (STOPPED in judgement.reason) == (verdict == "fail")


def test_the_judge_sees_the_command_that_the_task_ran(project, catch2):
    task = run_driver(project, f"{catch2} -r junit -a good,bad,worse", "junit", known="*.bad").only
    assert STOPPED in task["reason"]


def run_googletest(project, program, options="", broken="", known="S.known", fields=""):
    command = f"BROKEN={broken} {program} --gtest_output=xml:{{scratch}}/r.xml {options}"
    return run_driver(project, command, "junit", "{scratch}", known, fields)


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("--gtest_fail_fast --gtest_filter=S.*", ""),
        ("--gtest_fail_fast --gtest_filter=-S.skips", "env.TZ = 'EST5'"),
        ("", "env.GTEST_FAIL_FAST = '1'"),
        ("--gtest_fail_fast", "exit = [0, 1]"),
        ("--gtest_fail_fast || true", ""),
    ],
)
def test_googletest_must_not_stop_at_a_known_failure(project, googletest, options, fields):
    task = run_googletest(project, googletest, options, fields=fields).only
    assert task["verdict"] == "fail"
    assert STOPPED in task["reason"]


def test_googletests_own_skips_after_a_known_failure_are_no_stop(project, googletest):
    assert run_googletest(project, googletest, broken="skip").status == 0


@pytest.mark.parametrize("part", ["set-up", "tear-down"])
def test_a_known_failure_hides_no_broken_googletest_suite(project, googletest, part):
    """GoogleTest 1.12 leaves such a failure out of its report."""
    task = run_googletest(project, googletest, broken=part).only
    assert task["verdict"] == "fail"
    assert "suite F failed" in task["reason"] or task["reason"].endswith("red: F")


def test_a_failure_of_googletests_environment_is_named_after_its_suite(project, googletest):
    assert run_googletest(project, googletest, broken="environment").cases["NonTestSuiteFailure"] == "fail"


@pytest.mark.parametrize("known", ["F", "unnamed"])
def test_a_failure_of_a_googletest_suite_is_marked_by_its_present_or_former_name(project, known):
    """The report and the output are as GoogleTest 1.18 writes them."""
    project.write("r", '<testsuite name="F"><testcase name="" classname=""><failure/></testcase></testsuite>')
    script = 'cp r {scratch}/r.xml; echo "[  FAILED  ] F: SetUpTestSuite or TearDownTestSuite"; exit 1'
    outcome = run_driver(project, script, "junit", "{scratch}", known)
    assert outcome.verdicts == {"t": "xfail", "t::F": "xfail"}


def test_doctests_should_fail_is_red_until_a_rule_marks_it(project, tmp_path_factory):
    doctest = compiled(tmp_path_factory, "doctest", DOCTEST)
    assert run_driver(project, f"{doctest} -r=junit", "junit").cases["t.cpp.should"] == "fail"
    assert run_driver(project, f"{doctest} -r=junit", "junit", known="*.should").status == 0
