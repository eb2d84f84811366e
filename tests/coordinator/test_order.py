"""What earlier runs decide: the order of tasks and --failed; and --repeat."""

import pytest

import covey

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
    assert {first[0], second[0]} == {"long[k=a]", "long[k=b]"}
    assert first[1] != second[1]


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


def test_failed_reruns_what_was_red_with_what_it_needs(project):
    project.suite("""
        axes.n = { range = [1, 4], default = [1] }
        tasks.build = { run = "echo b{n} >>log" }
        tasks.test = { run = "echo t{n} >>log; test {n} -lt 3 -o -e fixed{n}", needs = "build" }
    """)
    project.run("-s", "n=all")
    project.write("fixed3")
    project.log()
    assert (project.run("--failed").status, sorted(project.log())) == (1, ["b3", "b4", "t3", "t4"])
    project.write("fixed4")
    assert (project.run("--failed").status, project.log()) == (0, ["b4", "t4"])
    assert "run 3 has no red task" in project.refusal("run", "--failed")


def test_failed_needs_an_earlier_run(project):
    assert "needs an earlier run" in project.suite('tasks.t.run = "true"').refusal("run", "--failed")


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
    outcome = project.run("--repeat", "3", "-k", "t[n=1]", "-k", "t[n=2]", "-k", "build")
    assert [task["id"] for task in outcome.tasks if task["verdict"] == "fail"] == ["t[n=1,repeat=2]"]
    assert len(outcome.tasks) == 9
    assert "warning" not in outcome.out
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
