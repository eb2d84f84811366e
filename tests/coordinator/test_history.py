"""The order from history, --resume, --failed and --repeat."""

import os
import random
import signal
import subprocess
import time

import pytest
from support import COVEY, Terminal, missing, require, wait_until

import covey
from covey.reports.live import TimeEstimate

pytestmark = pytest.mark.slow


def started(suite, **options):
    events = []
    covey.run(suite, on_event=events.append, **options)
    return [(event.id, event.slot) for event in events if isinstance(event, covey.AttemptStarted)]


def test_the_long_ones_start_first_on_different_slots(project):
    suite = covey.Suite().axis("n", range(20)).axis("k", ["a", "b"])
    suite.task("short", run=["true", "{n}"]).task("long", run="sleep 1", over="k")
    assert started(suite, jobs=2)[0][0] == "short[n=0]"
    first, second, *_ = started(suite, jobs=2)
    assert {first[0], second[0]} == {"long[k=a]", "long[k=b]"} and first[1] != second[1]


def test_red_tasks_come_first_and_then_the_critical_path(project):
    project.suite("""
        [tasks]
        middle.run = "sleep 0.5"
        build.run = "true"
        slow = { run = "sleep 1.2", needs = "build" }
        red.run = "test -e fixed"
    """).run()
    project.write("fixed")
    assert [id for id, _ in started(".", jobs=1)] == ["red", "build", "slow", "middle"]
    assert [id for id, _ in started(".", jobs=1)] == ["build", "slow", "middle", "red"]


def test_history_leads_in_a_large_suite_too(project):
    suite = covey.Suite().axis("n", range(1500)).task("t", run="test {n} != 1400")
    covey.run(suite)
    assert started(suite, jobs=1, max_failures=1) == [("t[n=1400]", 0)]


def test_the_estimate_follows_history_and_progress():
    estimate = TimeEstimate({"long": 100, "a": 30, "b": 30}, slots=2)
    assert estimate.seconds_left(3, {"long": 10, "a": 10}, rate=0) == 90
    estimate.ended("long", 10)
    estimate.ended("unknown", 5)
    assert estimate.seconds_left(12, {}, rate=1) == (60 + 10 * 5) / 2


def test_the_bar_shows_the_time_left(project):
    project.run("-j1", "-a", "n=1,2", "--", "sleep 1")
    with Terminal([*COVEY, "run", "-j1", "-a", "n=1,2", "--", "sleep 99"]) as terminal:
        terminal.wait_for(b"s left")
        terminal.type(b"\x03")
        assert terminal.wait() == 130


HANGS_AT_C = """
    axes.f.glob = "in/*"
    tasks.t.run = "echo {f.name} >>log; test {f.name} != c || test -e go || sleep 99"
"""


def interrupt(project, number, *arguments):
    process = project.start_run("-j1", *arguments)
    project.wait_for("sleep")
    time.sleep(0.05)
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
    assert (list(verdicts.values()), project.log()) == (["fail", "fail", "pass"], ["b"])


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
    assert outcome.returncode == 0 and "Run 1 passed: 50 pass" in outcome.stdout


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
    dice = random.Random(1)
    for _ in range(20):
        process = project.start("run", "-j2", "--resume")
        time.sleep(dice.uniform(0.05, 1.0))
        os.kill(process.pid, signal.SIGKILL)
        assert project.finish(process).status == -signal.SIGKILL
    assert project.run("-j8", "--resume").verdicts == undisturbed
    assert len(covey.list_runs()) == 1


def test_failed_reruns_what_was_red_with_what_it_needs(project):
    project.suite("""
        axes.n = { range = [1, 4], default = [1] }
        tasks.build = { run = "echo b{n} >>log" }
        tasks.test = { run = "echo t{n} >>log; test {n} -lt 3 -o -e fixed{n}", needs = "build" }
    """)
    assert "needs an earlier run" in project.refusal("run", "--failed")
    project.run("-s", "n=all")
    project.write("fixed3")
    project.log()
    assert (project.run("--failed").status, sorted(project.log())) == (1, ["b3", "b4", "t3", "t4"])
    project.write("fixed4")
    assert (project.run("--failed").status, project.log()) == (0, ["b4", "t4"])
    assert "run 3 has no red task" in project.refusal("run", "--failed")


def test_repeat_finds_a_flake(project):
    project.write("known", "t[n=2]::a")
    project.suite("""
        axes.n = [1, 2, 3]
        tasks.build.run = "echo {repeat} >{out}/r"
        [tasks.t]
        run = "echo 1..1; test {n} != 2 || printf 'not '; echo ok a; test $(cat {needs.build}/r){n} != 21"
        results.format = "tap"
        rules = [{ when.listed = "known", xfail = "x" }]
    """)
    outcome = project.run("--repeat", "3", "-k", "t[n=1]", "-k", "t[n=2]")
    assert [task["id"] for task in outcome.tasks if task["verdict"] == "fail"] == ["t[n=1,repeat=2]"]
    assert len(outcome.tasks) == 9 and "warning" not in outcome.out
    assert [task["id"] for task in project.run("--failed").tasks] == ["build", "t[n=1]"]


def test_show_has_recent_verdicts(project):
    for script in ("true", "false", "true"):
        project.run("--", script)
    assert "recent: pass (3), fail (2), pass (1)\n" in project.covey("show", "cmd").out


def test_what_a_narrowed_failed_leaves_out_is_still_red(project):
    project.suite('axes.n = [1, 2, 3, 4]\ntasks.t.run = "test -e ok{n}"').write("ok4")
    project.run()
    project.write("ok1")
    assert project.run("--failed", "-s", "n=1").status == 0
    assert project.run("--failed").verdicts == {"t[n=2]": "fail", "t[n=3]": "fail"}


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
    assert [*project.run("--resume").verdicts.values()] == ["pass", "fail", "pass", "blocked"] and not project.log()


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
