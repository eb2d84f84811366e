"""Needs, groups and children."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

BUILD_AND_TEST = """
    axes = { cc = ["gcc", "tcc"], n = [1, 2] }
    [tasks]
    all.needs = ["test"]
    test.run = "{needs.build}/bin/prog {n}"
    [tasks.build]
    run = '''
    mkdir {out}/bin; printf '#!/bin/sh\\necho %s $1' {cc} >{out}/real; chmod +x {out}/real; ln -s ../real {out}/bin/prog
    test ! -e broken-{cc}'''
"""


def test_a_task_gets_the_out_of_the_one_that_it_needs(project):
    assert project.suite(BUILD_AND_TEST).run().status == 0
    assert project.stdout("test[cc=tcc,n=2]") == b"tcc 2\n"


def test_the_reproduce_line_brings_the_out_of_a_need(project):
    project.suite(BUILD_AND_TEST).run()
    line = project.covey("show", "test[cc=tcc,n=2]").out.partition("reproduce: ")[2]
    environment = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    assert subprocess.check_output(line, shell=True, cwd="/", env=environment) == b"tcc 2\n"


def test_red_blocks_only_what_needs_it(project):
    project.write("broken-tcc")
    outcome = project.suite(BUILD_AND_TEST).run()
    assert list(outcome.verdicts.values()) == ["pass", "fail", "pass", "pass", "blocked", "blocked", "blocked"]
    assert outcome.entries["test[cc=tcc,n=1]"]["reason"] == "needs build[cc=tcc] (fail)"


@pytest.mark.parametrize("fields", ["skip = 'no'", "xfail = 'known'"])
def test_what_needs_a_skip_or_a_known_failure_is_skipped(project, fields):
    project.suite(f"tasks.a = {{ run = 'false', {fields} }}\ntasks.b = {{ run = 'false', needs = ['a'] }}")
    assert project.run().verdicts["b"] == "skip"


def test_a_selection_brings_what_it_needs(project):
    project.suite(BUILD_AND_TEST)
    assert project.ids("-k", "test[cc=tcc,n=1]") == project.ids("-t", "test", "--shard", "3/4")
    assert project.ids("-k", "test[cc=tcc,n=1]") == ["build[cc=tcc]", "test[cc=tcc,n=1]"]
    assert project.ids("-t", "all", "-s", "cc=gcc", "-s", "n=2") == ["build[cc=gcc]", "test[cc=gcc,n=2]", "all"]


def test_needs_match_on_the_axes_that_both_have(project):
    project.suite("""
        axes = { a = [1, 2], b = { range = [1, "{a}"] }, c = ["x", "y"] }
        tasks.first.run = "test {a}{b} != 22"
        tasks.by_a = { run = "echo {a}{c}", needs = "first" }
    """)
    assert [verdict for id, verdict in project.run().verdicts.items() if "by_a" in id] == ["pass"] * 2 + ["blocked"] * 2


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ("a.needs = ['b']\nb.run = 'ls {needs.c}'\nc.needs = 'b'", "tasks need each other in a circle: b -> c -> b"),
        ("a = { run = 'x', needs = 'a' }", "circle: a -> a"),
        ("build.run = 'x'\nb.run = 'ls {needs.biuld}'", "there is no such task; did you mean 'build'?"),
        ("a.run = 'x'\ng = { needs = 'a', expect = 'f' }", "a group has no command"),
    ],
)
def test_a_mistake_in_needs_is_refused(project, tasks, message):
    assert message in project.suite(f"[tasks]\n{tasks}").refusal("run")


def test_a_task_that_spoils_its_needed_files_harms_no_other(project):
    project.suite("""
        axes.spoil = ["echo bad >f", "rm f", "touch g", "chmod 0 f", "true"]
        tasks.build.run = "echo one >{out}/f"
        tasks.t.run = 'test "$(echo * $(cat f) $(find f -perm -400))" = "f one f"; eval {spoil}'
        tasks.t.cwd = "{needs.build}"
    """)
    assert project.run("-j1").status == 0


def test_a_needs_out_can_be_the_expected_file(project):
    project.suite("""
        axes = { n = [1, 2, 3], cc = ["same", "other"] }
        tasks.ref.run = "test {n} = 3 || echo same {n} >{out}/out"
        tasks.t = { run = "test {n} = 3 || echo {cc} {n}", expect = "{needs.ref}/out" }
    """)
    outcome = project.run("-t", "t", "-s", "n=1,3")
    assert list(outcome.verdicts.values()) == ["pass", "pass", "pass", "fail", "error", "error"]
    assert "--- {needs.ref}/out" in outcome.out


def with_children(project, *children, fields=""):
    project.write("lines", "\n".join(c if isinstance(c, str) else json.dumps(c) for c in children))
    script = "echo made >{out}/f; cat lines >>{children}"
    return project.suite(f"axes.n = [7]\n[tasks.t]\nrun = '{script}'\nover = 'n'\n{fields}").run()


@pytest.fixture
def tree(project):
    """The outcome of a task whose children need each other, and one of which has a child that fails."""
    project.write("more", '{"name": "deep", "run": "exit 3"}')
    return with_children(
        project,
        {"name": "b", "run": "cat {needs.a}/g {needs.parent}/f"},
        {"name": "a", "run": "echo {n} >{out}/g", "timeout": 9.5},
        {"name": "x::[y]", "run": "cat more >{children}"},
        {"name": "after", "run": ["true"], "needs": ["x::[y]"]},
    )


def test_children_run_and_their_parent_ends_with_them(tree):
    assert tree.verdicts == {
        "t[n=7]": "fail",
        "t[n=7]/b": "pass",
        "t[n=7]/a": "pass",
        "t[n=7]/x%3A%3A%5By%5D": "fail",
        "t[n=7]/after": "blocked",
        "t[n=7]/x%3A%3A%5By%5D/deep": "fail",
    }
    assert tree.entries["t[n=7]"]["reason"].startswith("2 of 4 children red")


def test_a_child_gets_the_out_of_its_parent_and_of_a_sibling(project, tree):
    assert project.stdout("t[n=7]/b") == b"7\nmade\n"


def test_failed_reruns_the_red_children_with_their_parents(project, tree):
    assert project.run("--failed").verdicts == {id: word for id, word in tree.verdicts.items() if word != "pass"}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("{", "line 2 of {children}: not JSON"),
        ('{"name": "b", "run": "false", "run": "true"}', "a key comes twice"),
        ("[]", "expected a table"),
        ('{"run": "true"}', 'has no "name"'),
        ('{"name": "a", "run": "true"}', "comes twice"),
        ('{"name": "b"}', 'has no "run"'),
        ('{"name": "b", "rn": "x"}', "did you mean 'run'"),
        ('{"name": "b", "run": "x", "needs": "b"}', "circle: b -> b"),
    ],
)
def test_a_bad_line_is_an_error_and_adds_nothing(project, line, reason):
    task = with_children(project, {"name": "a", "run": "true"}, line).only
    assert task["verdict"] == "error"
    assert reason in task["reason"]


@pytest.mark.parametrize("spoil", ["mkfifo", "mkdir", "true"])
def test_a_children_file_that_is_no_file_is_an_error(project, spoil):
    outcome = project.run("-j1", "-a", "n=1,2", "--", f"test {{n}} = 2 || {{ rm {{children}}; {spoil} {{children}}; }}")
    assert list(outcome.verdicts.values()) == ["error", "pass"]


def test_children_count_in_their_parents_row_of_the_table(project):
    project.write("lines", "\n".join(json.dumps({"name": str(n), "run": "true"}) for n in range(3)))
    out = project.suite("tasks.u.run = 'true'\ntasks.t.run = 'cat lines >{children}'").run().out
    assert "\n        pass\ntask u     1\ntask t     3\n\n" in out


def test_only_the_last_attempt_adds_children(project):
    script = """echo '{"name": "c", "run": "echo c >>log"}' >>{children}; ! mkdir once"""
    assert project.task(f"run = '''{script}'''\nretries = 1").verdicts == {"t": "flaky", "t/c": "pass"}
    assert project.log() == ["c"]


def test_children_that_add_themselves_for_ever_are_refused(project):
    project.write("line", '{"name": "c", "run": "cat line >{children}"}')
    assert "nested more than 100 deep" in project.task("run = 'cat line >{children}'").tasks[-1]["reason"]


def test_the_summary_tells_of_tasks_that_a_known_failure_has_switched_off(project):
    outcome = project.suite("""
        tasks.b = { run = "false", xfail = "known" }
        tasks.all.needs = "b"
        tasks.gate = { run = "false", needs = "all" }
    """).run()
    assert "1 task did not run for a need that is skip, xfail or quarantined; gate: needs all (skip)" in outcome.out


def test_a_task_that_is_to_run_on_a_device_must_have_one(project):
    assert "add device =" in project.suite("tasks.t = { run = 'true', where = 'device' }").refusal("run")


def test_a_child_that_is_to_run_on_a_device_must_have_one(project):
    project.write("line", '{"name": "c", "run": "true", "where": "device"}')
    assert "add device =" in project.task("run = 'cat line >{children}'").only["reason"]
