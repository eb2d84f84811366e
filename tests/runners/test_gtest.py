"""GoogleTest programs."""

import re
import subprocess

import pytest
from support import missing, require, wait_until
from support.runners import entry, verdicts

pytestmark = pytest.mark.slow

SOURCE = r"""
#include <gtest/gtest.h>
#include <fstream>
#include <unistd.h>
static void note(const char *word) { std::ofstream("log", std::ios::app) << word << "\n"; }
struct Many : testing::TestWithParam<int> {};
TEST_P(Many, Passes) {
  std::string mode = getenv("MODE") ? getenv("MODE") : "";
  note(std::to_string(GetParam()).c_str());
  printf("number %d", GetParam());
  fflush(stdout);
  static int ran = 0;
  if (mode == "together" && ++ran == 2) atexit([] { _exit(7); });
  if (GetParam() != 25) return;
  if (mode == "crash") abort();
  if (mode == "exit") exit(0);
  if (mode == "hang") pause();
  if (mode == "fail") FAIL() << "wrong";
  if (mode == "at-exit") atexit([] { _exit(23); });
}
INSTANTIATE_TEST_SUITE_P(All, Many, testing::Range(0, 60));
template <class T> struct Typed : testing::Test {};
using Types = testing::Types<int, char>;
TYPED_TEST_SUITE(Typed, Types);
TYPED_TEST(Typed, IsWide) { EXPECT_GT(sizeof(TypeParam), 1u); }
TEST(Kinds, Skips) { GTEST_SKIP() << "not here"; }
TEST(Kinds, DISABLED_Off) { FAIL(); }
TEST(Kinds, Imitates) { puts("[       OK ] Kinds.Imitates (0 ms)"); FAIL(); }
TEST(KindsDeathTest, Dies) { EXPECT_DEATH(abort(), ""); }
TEST(KindsDeathTest, Lives) { EXPECT_DEATH((void)0, ""); }
struct BadSuite : testing::Test { static void SetUpTestSuite() { FAIL(); } };
TEST_F(BadSuite, First) {}
int main(int argc, char **argv) {
  testing::InitGoogleTest(&argc, argv);
  auto &listeners = testing::UnitTest::GetInstance()->listeners();
  if (getenv("SILENT")) delete listeners.Release(listeners.default_result_printer());
  note("start");
  return RUN_ALL_TESTS();
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    require("g++")
    path = tmp_path_factory.mktemp("gtest") / "unit"
    if subprocess.run(["g++", "-xc++", "-", "-o", path, "-lgtest", "-pthread"], input=SOURCE.encode()).returncode:
        missing("GoogleTest")
    return path


def run(project, program, *arguments):
    return project.run("--tests", f"gtest={program}", "-j1", *arguments)


def test_each_kind_of_test_has_its_verdict(project, program):
    assert verdicts(run(project, program, "--", "--gtest_filter=-All/*")) == {
        "KindsDeathTest.Dies": "pass",
        "KindsDeathTest.Lives": "fail",
        "Typed/0.IsWide": "pass",
        "Typed/1.IsWide": "fail",
        "Kinds.Skips": "skip",
        "Kinds.DISABLED_Off": "skip",
        "Kinds.Imitates": "fail",
        "BadSuite.First": "fail",
    }


def test_tests_share_processes_but_not_output(project, program):
    assert run(project, program, "-k", "All/*").status == 0
    assert project.log().count("start") < 8
    assert project.stdout("All/Many.Passes/7") == b"number 7"


def test_without_batches_each_test_has_a_process(project, program):
    project.task(f'tests = {{ gtest = "{program}", batch = false }}', "-k", "All/*/1?")
    assert project.log().count("start") == 11


@pytest.mark.parametrize("printer", ["USUAL", "SILENT"])
@pytest.mark.parametrize(
    ("mode", "verdict", "reason"),
    [
        ("crash", "fail", "killed by SIGABRT"),
        ("exit", "fail", "exit status 0 before the test had ended"),
        ("hang", "timeout", "still running after 3s"),
        ("fail", "fail", "wrong"),
        ("at-exit", "fail", "exit status 23 after the test had ended"),
    ],
)
def test_a_bad_end_in_mid_batch_is_the_right_tests(project, program, monkeypatch, printer, mode, verdict, reason):
    monkeypatch.setenv("MODE", mode)
    monkeypatch.setenv(printer, "1")
    outcome = run(project, program, "-k", "All/*", "--timeout", "3")
    assert verdicts(outcome) == {f"All/Many.Passes/{n}": verdict if n == 25 else "pass" for n in range(60)}
    assert reason in entry(outcome, "All/Many.Passes/25")["reason"]
    if printer == "USUAL" and mode != "at-exit":
        assert sorted(int(word) for word in project.log() if word != "start") == list(range(60))


def test_a_failure_that_no_test_has_alone_outlasts_a_retry(project, program, monkeypatch):
    monkeypatch.setenv("MODE", "together")
    assert "error" in verdicts(run(project, program, "-k", "All/*", "--retries", "1")).values()


def test_a_hanging_test_is_seen_to_run_and_can_be_stopped_alone(project, program, monkeypatch):
    monkeypatch.setenv("MODE", "hang")
    process = project.start_run("--tests", f"gtest={program}", "-j1", "-k", "All/*")
    wait_until(lambda: re.search(r"running.*Passes/25|Passes/25.*running", project.covey("status").out))
    assert project.covey("stop", "-k", "All/Many.Passes/25").status == 0
    assert verdicts(project.finish(process)) == {
        f"All/Many.Passes/{n}": "cancelled" if n == 25 else "pass" for n in range(60)
    }


def test_a_program_that_is_no_googletest_is_an_error(project):
    task = project.run("--tests", "gtest=/bin/true").only
    assert (task["verdict"], task["reason"]) == (
        "error",
        "/bin/true lists no tests; is it a program of GoogleTest 1.8.1 or later?",
    )


def test_tests_with_a_service_share_no_process_that_would_run_on_without_it(project, program):
    project.suite(f"""
        services.db = {{ run = "echo up; exec sleep 99", ready = "up" }}
        tasks.t = {{ tests.gtest = "{program}", services = "db" }}
    """)
    assert project.run("-j1", "-k", "*Passes/?").status == 0
    words = project.log()
    assert words[words.index("0") :] == " start ".join("0123456789").split()
