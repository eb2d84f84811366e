"""--resume."""

import os
import random
import re
import signal
import subprocess
import time

import pytest
from support import COVEY, missing, require, require_observation, wait_until

import covey

pytestmark = pytest.mark.slow


HANGS_AT_C = """
    axes.f.glob = "in/*"
    tasks.t.run = "echo {f.name} >>log; test {f.name} != c || test -e go || sleep 99"
"""


def interrupt(project, number, *arguments):
    """Signals a run once one task has passed and the next hangs, and lets that one pass from then on."""
    process = project.start_run("-j1", *arguments)
    project.wait_for("sleep")
    wait_until(lambda: covey.open_run().counts["pass"] >= 1)
    process.send_signal(number)
    project.finish(process)
    wait_until(lambda: not project.processes())
    project.log()
    project.write("go")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_resume_matches_by_id(project, number):
    for name in "bcd":
        project.write(f"in/{name}")
    interrupt(project.suite(HANGS_AT_C), number)
    project.write("in/a")
    outcome = project.run("--resume", "-j1")
    assert project.log() == ["a", "c", "d"]
    assert outcome.verdicts == {f"t[f=in/{name}]": "pass" for name in "abcd"}
    assert "resumed with 3 of 4 tasks to go" in outcome.out
    assert [(run.number, run.state) for run in covey.list_runs()] == [(1, "finished")]
    assert (project.run("--resume").status, project.log()) == (0, [])


def test_resume_remembers_an_ad_hoc_command_its_selection_and_flags(project):
    script = "echo {n} >>log; test {n} != 3 || test -e go || sleep 99; test {n} != 5"
    interrupt(project, signal.SIGKILL, "-a", "n=1..6", "--shard", "1/2", "--retries", "1", "--", script)
    assert "(--shard 1/2); give no other" in project.refusal("run", "--resume", "-s", "n=1")
    assert list(project.run("--resume", "-j1").verdicts.values()) == ["pass", "pass", "fail"]
    assert project.log() == ["3", "5", "5"]


def test_resume_reruns_what_changed_and_what_needs_it(project):
    suite = """
        [tasks]
        build.run = "echo build >>log; echo WORD >{out}/f"
        test.run = "echo test >>log; cat {needs.build}/f"
        other.run = "echo other >>log; false"
    """
    project.suite(suite).run()
    project.log()
    outcome = project.suite(suite.replace("WORD", "new")).run("--resume")
    assert (project.log(), outcome.verdicts["other"], project.stdout("test")) == (["build", "test"], "fail", b"new\n")
    project.suite(suite.replace("WORD", "new").replace("cat", "wc -l <")).run("--resume")
    assert (project.log(), project.stdout("test").strip()) == (["test"], b"1")


def test_resume_keeps_finished_children(project):
    lines = [f'{{"name": "{n}", "run": "echo {n} >>log; test {n} = 1 || test -e go || sleep 99"}}' for n in (1, 2)]
    project.write("lines", "\n".join(lines))
    interrupt(project.suite("tasks.t.run = 'cat lines >{children}'"), signal.SIGKILL)
    assert project.run("--resume").verdicts == {"t": "pass", "t/1": "pass", "t/2": "pass"}
    assert project.log() == ["2"]
    assert (len(project.run("--resume").tasks), project.log()) == (3, [])


def test_resume_reruns_a_child_whose_definition_changed(project):
    project.write("lines", '{"name": "a", "run": "test {cc.flag} = ok"}\n{"name": "b", "run": "echo b >>log"}')
    suite = "axes.cc = [{ name = 'g', flag = 'ok' }]\ntasks.t = { run = 'cp lines {children}', over = 'cc' }"
    assert project.suite(suite).run().status == 0
    verdicts = project.suite(suite.replace("'ok'", "'bad'")).run("--resume").verdicts
    assert (verdicts, project.log()) == ({"t[cc=g]": "fail", "t[cc=g]/a": "fail", "t[cc=g]/b": "pass"}, ["b"])


def test_a_running_run_is_not_resumed(project):
    process = project.start("run", "--", "sleep", "99")
    project.wait_for("sleep")
    assert "still running" in project.refusal("run", "--resume")
    process.terminate()
    project.finish(process)


def test_resume_works_once_a_full_disk_has_room(project):
    require("unshare")
    (project / "small").mkdir()
    script = """
        mount -t tmpfs -o size=1m none small || exit 77
        "$@" -a n=1..50 -- 'head -c 100000 /dev/urandom; sleep 0.05'; test $? = 3 || exit 1
        mount -o remount,size=100m small; "$@" --resume
    """
    command = ["unshare", "-rm", "sh", "-c", script, "sh", *COVEY, "run", "--state", "small"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    if "Run 1" not in outcome.stdout:
        missing("a mount namespace")
    assert outcome.returncode == 0
    assert "Run 1 passed: 50 pass" in outcome.stdout


def test_twenty_kills_end_with_the_verdicts_of_an_undisturbed_run(project):
    project.write("lines", '{"name": "a", "run": "sleep 0.1"}\n{"name": "b", "needs": "a", "run": "test {cc} != 2"}')
    project.suite("""
        axes = { cc.range = [1, 5], n.range = [1, 60] }
        [tasks.build]
        run = "sleep 0.1; echo {cc} >{out}/id; test {cc} != 4"
        [tasks.tree]
        run = "cat lines >{children}"
        over = "cc"
        [tasks.test]
        run = "sleep 0.1; test $(cat {needs.build}/id) = {cc}; test $(({n} % 7)) != {cc}"
        retries = 1
        rules = [{ when.n = "1?", xfail = "known" }, { when.n = 5, skip = "no" }]
        [tasks.all]
        needs = ["test", "tree"]
        over = "cc"
    """)
    undisturbed = project.run("-j8", "--state", "other").verdicts
    assert set(undisturbed.values()) == {"pass", "fail", "xfail", "xpass", "skip", "blocked"}
    rng = random.Random(1)
    for _ in range(20):
        process = project.start("run", "-j2", "--resume")
        time.sleep(rng.uniform(0.05, 1.0))  # so that the kills fall at any moment of a run
        os.kill(process.pid, signal.SIGKILL)
        assert project.finish(process).status == -signal.SIGKILL
    assert project.run("-j8", "--resume").verdicts == undisturbed
    assert len(covey.list_runs()) == 1


def test_resume_runs_a_cached_task_again_if_one_of_its_files_has_changed(project):
    for name in "ab":
        project.write(f"in/{name}", "good")
    project.suite("""
        axes.f.glob = "in/*"
        tasks.t = { run = ["grep", "good", "{f}"], cache = true }
        tasks.after = { run = "echo {f} >>log", needs = "t" }
    """).run()
    project.log()
    project.write("in/a", "good")
    project.write("in/b", "bad")
    assert [*project.run("--resume").verdicts.values()] == ["pass", "fail", "pass", "blocked"]
    assert not project.log()


def test_warnings_tell_of_a_dropped_red_child_and_outlast_a_further_resume(project):
    project.write("lines", '{"name": "first", "run": "false"}\n{"name": "slow", "run": "sleep 99"}')
    killed = project.suite("tasks.p.run = 'cat lines >{children}'").start_run("-j1")
    project.wait_for("sleep")
    wait_until(lambda: covey.open_run().counts)
    killed.kill()
    project.finish(killed)
    project.write("lines", '{"name": "second", "run": "true"}')
    assert "the resume dropped p/first (fail)" in project.run("--resume").out
    assert "have run twice" in project.run("--resume").out


def test_a_resume_names_the_results_that_it_drops_also_later(project):
    project.write("a.sh", "true")
    project.write("b.sh", """echo '{"name": "c", "run": "false"}' >$1""")
    project.suite('axes.f.glob = "*.sh"\ntasks.t.run = "sh {f} {children}"').run()
    os.remove("b.sh")
    for _ in range(2):
        out = project.run("--resume", "-q").out
        assert "dropped the results of 2 tasks" in out
        assert "t[f=b.sh] (fail), t[f=b.sh]/c (fail)" in out


def test_a_resume_names_a_red_child_that_a_changed_parent_does_not_add(project):
    project.write("line", '{"name": "c", "run": "false"}')
    project.task('run = "cat line >{children}"')
    assert "the resume dropped t/c (fail)" in project.task('run = ": {children}"', "--resume").out


@pytest.mark.parametrize(
    ("fields", "edited"),
    [
        ("run = 'sh t.sh'\ninputs = '*.sh'", "t.sh"),
        ("run = 'sh t.sh'\ninputs = '*.sh'", "new.sh"),
        ("run = ['sh', 't.sh']", "t.sh"),
        ("run = 'sh'\nstdin = 't.sh'", "t.sh"),
        ("run = 'sh t.sh'\ncache = true\ntools = []\ninputs = 't.sh'\nretries = 1", "t.sh"),
    ],
)
def test_a_result_stands_only_while_its_files_are_unchanged(project, fields, edited):
    project.write("t.sh", "echo ran >>log")
    project.task(fields)
    project.write("t.sh", "echo ran >>log")
    project.run("--resume")
    assert project.log() == ["ran"]
    project.write(edited, "echo again >>log")
    assert re.search(r"1 result dropped, to run again: \S+.sh changed", project.run("--resume").out)
    assert len(project.log()) == 1


def test_a_red_result_goes_once_what_it_was_seen_to_read_is_mended(project):
    require_observation()
    project.write("t.sh", "false")
    project.task("run = 'sh t.sh'", "--cache")
    project.write("t.sh", "true")
    outcome = project.run("--resume")
    assert outcome.status == 0
    assert "warning" not in outcome.out


def test_an_output_that_its_argv_names_is_no_reason_to_run_again(project):
    project.write("model", "old")
    project.task("run = ['sh', '-c', 'echo ran >>log; echo new >$0', 'model']")
    project.run("--resume")
    assert project.log() == ["ran"]


def test_a_child_runs_again_once_its_parent_has_other_files(project):
    project.write("src", "true")
    project.write("lines", '{"name": "a", "run": "sh prog"}')
    project.task("run = ['sh', '-c', 'cp $0 prog; cp lines $1', 'src', '{children}']")
    project.write("src", "false")
    assert project.run("--resume").verdicts["t/a"] == "fail"


@pytest.mark.parametrize("has_git", [False, True])
def test_an_edit_that_no_task_has_declared_gets_a_warning(project, has_git):
    project.write("t.sh", "echo ran >made")
    if has_git:
        require("git")
        subprocess.run("git init -q . && git add t.sh", shell=True, check=True)
    project.task("run = 'sh t.sh; sleep 0.1'")
    assert "warning" not in project.run("--resume").out
    project.write("t.sh", "false")
    assert "warning: t.sh changed since run 1" in project.run("--resume").out


def test_a_pass_outlasts_new_limits_that_it_fits(project):
    suite = "axes.s = [0, 1]\n[tasks.t]\nrun = 'echo {s} >>log; sleep {s}'\n"
    project.suite(suite + "timeout = 0.5").run()
    assert sorted(project.log()) == ["0", "1"]
    outcome = project.suite(suite + "timeout = 60\ngrace = 1\nretries = 1\nmemory = '100M'").run("--resume")
    assert (outcome.status, project.log()) == (0, ["1"])
    assert "1 result dropped, to run again: its definition or its limits changed" in outcome.out
    assert project.run("--resume", "--timeout", "0.5", "--retries", "0").status == 1
    assert project.log() == ["1"]


def test_a_pass_goes_if_a_file_changed_while_it_ran(project):
    require_observation()
    project.write("f", "good")
    project.suite("tasks.t.run = 'grep -q good f; touch {root}/../read; until test -e ../go; do sleep 0.05; done'")
    time.sleep(0.1)  # so that its digest is not taken at once
    process = project.start_run("--cache")
    wait_until((project / "../read").exists)
    project.write("f", "bad!")
    project.write("../go")
    assert project.finish(process).status == 0
    assert project.run("--resume").status == 1


@pytest.mark.parametrize("cache", ["true", "'declared'"])
def test_a_cached_tasks_pass_goes_with_its_variables(project, monkeypatch, cache):
    require_observation()
    monkeypatch.setenv("MODE", "a")
    project.task(f"run = 'echo ran >>log; test $MODE = a'\ntools = []\ncache = {cache}")
    monkeypatch.setenv("SSH_TTY", "another")
    project.run("--resume")
    assert project.log() == ["ran"]
    monkeypatch.setenv("MODE", "b")
    outcome = project.run("--resume")
    assert outcome.status == 1
    assert "$MODE changed" in outcome.out


def test_an_edit_that_an_unobserved_task_may_depend_on_gets_a_warning_beside_observed_ones(project):
    require("git")
    require_observation()
    project.write(".gitignore", "f")
    project.write("f", "a")
    subprocess.run(["git", "init", "-q"], check=True)
    project.suite("tasks.seen.run = 'cat f'\ntasks.unseen = { run = 'cat f', cache = false }").run("--cache")
    time.sleep(0.05)
    project.write("f", "b")
    assert "warning: f changed since run 1" in project.run("--resume").out
