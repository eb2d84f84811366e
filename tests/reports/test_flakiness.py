"""--repeat, quarantine, and the values that explain failures."""

import sys
import xml.etree.ElementTree as ElementTree

import pytest

import covey

BUILD_AND_TESTS = """
    axes.n = [1, 2]
    tasks.build.run = "echo build >>log; echo built >{out}/f; echo built >{work}/f"
    tasks.t.run = "cat {needs.build}/f {work.build}/f; echo {n}/{repeat} >>log; test {n} = 1 && test {repeat} != 2"
    tasks.all.needs = "t"
"""


@pytest.mark.parametrize("task", ["t", "all"])
def test_turns_are_interleaved_and_a_need_runs_once(project, task):
    outcome = project.suite(BUILD_AND_TESTS).run("-t", task, "--repeat", "3", "-j1")
    assert project.log() == ["build", "1/1", "2/1", "1/2", "2/2", "1/3", "2/3"]
    assert outcome.verdicts["build"] == "pass"
    assert (
        "Flaky (1)\n    t[n=1]: failed in 1 of 3 turns\nBroken (1)\n    t[n=2]: failed in 3 of 3 turns" in outcome.out
    )


def test_a_selected_need_is_repeated_with_each_turn_that_uses_it(project):
    project.suite(BUILD_AND_TESTS).run("--repeat", "2", "-s", "n=1")
    assert project.log().count("build") == 2


def test_a_need_that_runs_once_comes_from_the_cache(project):
    project.suite("""
        tasks.build = { run = "true", cache = "declared", tools = [] }
        tasks.t = { run = "true", needs = "build", cache = "declared", tools = [] }
    """).run()
    assert [task["cached"] for task in project.run("-t", "t", "--repeat", "2").tasks] == [True, False, False]


def test_a_repeated_run_lines_up_with_plain_ones(project):
    project.suite(BUILD_AND_TESTS).run("-t", "t")
    project.run("-t", "t", "--repeat", "3")
    for found in (covey.diff(), covey.diff(1, project.report)):
        assert [(change.id, change.reason) for change in found.newly_red] == [
            ("t[n=1]", "in 1 of 3 turns: exit status 1")
        ]
        assert (found.added, found.gone, found.still_red, found.same_selection) == ([], [], 1, True)
    shown = project.covey("show", "t[n=1]").out
    assert shown.startswith("FAIL    t[n=1,repeat=2]")
    assert "turns: 2 pass, 1 fail\nrecent: fail 1 of 3 (2), pass (1)" in shown
    assert [change.id for change in covey.diff("repeat=1", "repeat=2").newly_red] == ["t[n=1,repeat=2]"]


@pytest.mark.parametrize(
    "fields", ['run = "false"', 'run = "sleep 9"\ntimeout = 0.05', 'run = "kill -SEGV $$"', 'run = "nope"']
)
def test_a_quarantined_failure_is_green_and_named(project, fields):
    outcome = project.task(f'{fields}\nquarantine = "issue 7"', "-q", "--junit", "r.xml", "--max-failures", "1")
    assert (outcome.status, outcome.only["verdict"]) == (0, "quarantined")
    assert outcome.only["reason"].endswith("(quarantine: issue 7)")
    assert "quarantine: 1 failed without failing the run (t)" in outcome.out
    assert ElementTree.parse("r.xml").find(".//skipped").get("message").startswith("quarantined: ")


def test_a_quarantined_task_that_passes_is_counted(project):
    outcome = project.task('run = "true"\nquarantine = true')
    assert outcome.only["verdict"] == "pass"
    assert "quarantine: 1 passed" in outcome.out


def test_a_quarantine_covers_cases_and_children_but_no_other_task(project):
    outcome = project.suite("""
        tasks.tap = { run = "echo 1..1; echo not ok a", results.format = "tap", quarantine = true }
        tasks.tree = { run = '''echo '{"name": "c", "run": "false"}' >{children}''', quarantine = true }
        tasks.after = { run = "true", needs = "tap" }
        tasks.other.run = "false"
        tasks.blocked = { run = "true", needs = "other", quarantine = true }
    """).run()
    assert outcome.verdicts == {
        **dict.fromkeys(["tap", "tap::a", "tree/c"], "quarantined"),
        "tree": "pass",
        "after": "skip",
        "other": "fail",
        "blocked": "blocked",
    }


def test_the_quarantine_of_a_case_hides_no_crash_of_its_task(project):
    fields = """
        run = "echo 1..2; echo not ok a; kill -SEGV $$"
        results.format = "tap"
        rules = [{ when.case = "a", quarantine = true }]
    """
    assert project.task(fields).verdicts == {"t": "fail", "t::a": "quarantined"}


def test_a_quarantine_is_neither_a_fix_nor_a_loss(project):
    tap = 'results.format = "tap"\nrun = "echo 1..2; echo ok a; '
    project.task(tap + 'echo not ok b"')
    project.task(tap + 'kill -SEGV $$"\nquarantine = true')
    found = covey.diff()
    assert (found.ok, found.fixed, [change.id for change in found.newly_quarantined]) == (True, [], ["t"])


@pytest.mark.slow
def test_a_quarantine_covers_a_runners_tests_but_not_their_listing(project):
    project.write("test_a.py", "def test_a(): assert False\ndef test_b(): assert False")
    project.write("flaky.txt", "test_a.py::test_a")
    tests = f'tests = {{ pytest = "test_a.py", program = ["{sys.executable}", "-m", "pytest"] }}\n'
    outcome = project.task(tests + 'rules = [{ when.listed = "flaky.txt", quarantine = true }]')
    assert [task["verdict"] for task in outcome.tasks if task["test"]] == ["quarantined", "fail"]
    assert project.task(tests.replace("test_a.py", "absent") + "quarantine = true").status == 1


def explanation(project, condition, other="true"):
    project.suite(f"""
        axes = {{ cc = ["gcc", "clang"], opt = ["O0", "O3"], n.range = [1, 10] }}
        tasks.t.run = "cc={{cc}} opt={{opt}} n={{n}}; if {condition}; then exit 1; fi; {other}"
    """)
    return [line for line in project.run().out.splitlines() if ": all " in line]


@pytest.mark.parametrize(
    ("condition", "line"),
    [
        ("test $cc = clang", "20 red: all 20 have cc=clang; no task with it has passed"),
        ("test $cc$opt = clangO3 -a $n -lt 8", "7 red: all 7 have cc=clang and opt=O3; the other 3 with both pass"),
        ("test $n = 3", "4 red: all 4 have n=3; no task with it has passed"),
        ("test $cc$opt = clangO3 -a $n -lt 3", None),  # which chance explains
        ("test $n -lt 3", None),
    ],
)
def test_the_summary_names_the_values_that_explain_the_failures(project, condition, line):
    assert explanation(project, condition) == ([line] if line else [])


def test_each_cause_gets_its_own_explanation(project):
    assert explanation(project, "test $cc$opt = clangO3", other="test $cc$n != gcc1 || exit 2") == [
        "10 fail (exit status 1): all 10 have cc=clang and opt=O3; no task with both has passed",
        "2 fail (exit status 2): all 2 have cc=gcc and n=1; no task with both has passed",
    ]


@pytest.mark.slow
def test_the_summary_names_the_worker_that_explains_the_failures(project, cluster):
    cluster.workers("good", "bad")
    project.suite("""
        axes.n.range = [1, 40]
        tasks.t.run = "sleep 0.1; test $WORKER = good || test $(({n} % 3)) = 0"
        tasks.t.rerun = false
    """)
    assert " ran on bad; the other " in project.run("--on", cluster.join).out
