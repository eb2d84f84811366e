"""lit's suites."""

import pytest
from support import require_modules
from support.runners import old_runner, use_this_python, verdicts, write_files

pytestmark = pytest.mark.slow

CONFIG = """
import os, lit.formats
config.name = "demo"
config.suffixes = [".t"]
config.test_format = lit.formats.ShTest()
config.available_features.add("here")
config.substitutions.append(("%word", lit_config.params.get("word", "none")))
lit_config.parallelism_groups["one"] = 1
config.parallelism_group = lambda test: "one" if "alone" in test.path_in_suite[-1] else None
with open(os.path.join(os.path.dirname(__file__), "..", "log"), "a") as file: print("loaded", file=file)
"""


@pytest.fixture(autouse=True)
def suite(project, monkeypatch):
    require_modules("lit")
    use_this_python(monkeypatch)
    project.write("t/lit.cfg", CONFIG)


@pytest.mark.parametrize("version", ["newest", "oldest"])
def test_each_test_has_lits_verdict_from_one_load(project, monkeypatch, version):
    if version == "oldest":
        monkeypatch.setenv("PATH", str(old_runner("lit").parent), prepend=":")
    tests = {
        "pass": "REQUIRES: here\nRUN: test %word = given",
        "fail": "RUN: false",
        "xfail": "XFAIL: here\nRUN: false",
        "xpass": "XFAIL: *\nRUN: true",
        "skip": "REQUIRES: absent\nRUN: false",
        "error": "no line to run",
        "flaky": "ALLOW_RETRIES: 1\nRUN: sh -c 'test -e %t || ! touch %t'",
    }
    write_files(project, {f"t/{verdict}.t": text for verdict, text in tests.items()})
    outcome = project.run("--tests", "lit=t", "-j1", "--", "-Dword=given")
    assert verdicts(outcome) == {f"demo :: {verdict}.t": verdict for verdict in tests}
    assert project.log() == ["loaded"]


def test_a_hang_is_a_timeout_and_the_rest_still_run(project):
    write_files(project, {"t/a.t": "RUN: sleep 99", "t/b.t": "RUN: true"})
    outcome = project.run("--tests", "lit=t", "-j1", "--timeout", "2")
    assert verdicts(outcome) == {"demo :: a.t": "timeout", "demo :: b.t": "pass"}


def test_a_parallelism_group_is_kept(project):
    script = "RUN: sh -c 'mkdir %S/held && sleep 0.2 && rmdir %S/held'"
    write_files(project, {f"t/alone{n}.t": script for n in range(5)})
    assert list(verdicts(project.run("--tests", "lit=t", "-j4")).values()) == ["pass"] * 5


@pytest.mark.parametrize(
    "config", ["raise OSError", CONFIG + "lit_config.error('no tool')", CONFIG + "config.suffixes = []"]
)
def test_a_failed_listing_is_an_error(project, config):
    write_files(project, {"t/lit.cfg": config, "t/a.t": "RUN: true"})
    assert project.run("--tests", "lit=t").only["verdict"] == "error"


def test_a_path_without_tests_is_an_error_beside_one_with(project):
    project.write("t/a.t", "RUN: true")
    assert project.run("--tests", "lit=t/a.t", "--tests", "lit=absent").only["reason"] == "lit found no tests in absent"


def test_two_configurations_in_one_tree_do_not_share_a_tests_files(project):
    project.write("t/a.t", "RUN: echo %word >%t\nRUN: sleep 1\nRUN: grep good %t")
    project.suite('axes.word = ["bad", "good"]\ntasks.t.tests = { lit = "t", args = ["-Dword={word}"] }')
    found = project.run("-j4").verdicts
    assert (found["t[word=bad]/demo %3A%3A a.t"], found["t[word=good]/demo %3A%3A a.t"]) == ("fail", "pass")


def test_nor_do_two_tasks_of_which_one_names_a_part_of_the_others_tree(project):
    project.write("t/a.t", "RUN: echo %word >%t\nRUN: sleep 1\nRUN: grep good %t")
    outcome = project.suite("""
        tasks.bad.tests = { lit = "./t/a.t", args = ["-Dword=bad"] }
        tasks.good.tests = { lit = "t/", args = ["-Dword=good"] }
    """).run("-j4")
    assert [outcome.verdicts[f"{task}/demo %3A%3A a.t"] for task in ("bad", "good")] == ["fail", "pass"]
    assert outcome.out.startswith("Run 1: 2 tasks and their tests in 4 slots")


def test_turns_follow_each_other_although_each_has_its_own_build(project):
    project.write("t/a.t", f"RUN: mkdir {project / 'lock'}\nRUN: sleep 1\nRUN: rmdir {project / 'lock'}")
    project.suite('tasks.build.run = "cp -r t {work}"\ntasks.t.tests = { lit = "{work.build}/t" }')
    assert set(project.run("-j4", "--repeat", "2").verdicts.values()) == {"pass"}
