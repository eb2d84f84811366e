"""What changed between two runs."""

import json

import pytest

import covey

pytestmark = pytest.mark.slow

SUITE = """
    axes.f.glob = "t/*"
    tasks.t = { run = ["sh", "{f}"], results.format = "tap" }
"""


def write_tests(project, **scripts):
    for old in (project / "t").glob("*"):
        old.unlink()
    for name, points in scripts.items():
        lines = [f"echo '{point}'" for point in points.split(",")]
        project.write(f"t/{name}", "\n".join([f"echo 1..{len(lines)}", *lines]))
    return project.suite(SUITE)


def test_each_kind_of_change_is_found_for_tasks_and_cases(project):
    write_tests(project, breaks="ok a,ok b,ok c", heals="not ok a", goes="ok a", stays="not ok a", slows="ok a").run()
    write_tests(project, breaks="not ok a,ok b # SKIP,ok d", heals="ok a", comes="ok a", stays="not ok a", slows="ok a")
    project.write("t/slows", "sleep 1.5; echo 1..1; echo ok a")
    project.run()
    diff = covey.diff()
    kinds = ("newly_red", "fixed", "added", "gone", "newly_skipped", "slower")
    assert {kind: [change.id.removeprefix("t[f=t/") for change in getattr(diff, kind)] for kind in kinds} == {
        "newly_red": ["breaks]", "breaks]::a"],
        "fixed": ["heals]", "heals]::a"],
        "added": ["breaks]::d", "comes]"],
        "gone": ["breaks]::c", "goes]"],
        "newly_skipped": ["breaks]::b"],
        "slower": ["slows]"],
    }
    outcome = project.covey("diff")
    assert outcome.status == 1
    assert "Newly red (2)\n  pass -> fail  t[f=t/breaks]: 1 of 3 cases red" in outcome.out
    assert outcome.out.endswith("2 added, 1 lost in a failure, 1 gone, 1 newly skipped, 1 much slower, 2 still red\n")
    assert (
        "Exit status 1 for: 2 newly red, 1 lost in a failure, 1 gone, 1 passed before and now skipped\n" in outcome.out
    )


@pytest.mark.parametrize(
    ("after", "options", "status"),
    [
        ({"a": "not ok 1 x,ok 2 y", "b": "ok"}, [], 0),
        ({"a": "ok 1 x,ok 2 y", "b": "ok", "c": "ok"}, [], 0),
        ({"a": "not ok 1 x,not ok 2 y", "b": "ok"}, [], 1),
        ({"a": "not ok 1 x,ok 2 y", "b": "ok", "c": "not ok"}, [], 1),
        ({"a": "not ok 1 x,ok 2 y"}, [], 1),
        ({"a": "not ok 1 x", "b": "ok"}, [], 1),
        ({"a": "not ok 1 x,ok 2 y", "b": "ok"}, ["-s", "f=t/b"], 0),
        ({"a": "not ok 1 x,ok 2 y", "b": "ok"}, ["-j1", "--max-failures", "1"], 1),
    ],
)
def test_the_exit_status_is_the_same_for_runs_and_files(project, after, options, status):
    write_tests(project, a="not ok 1 x,ok 2 y", b="ok").covey("run", "--json", "a.jsonl")
    write_tests(project, **after).covey("run", "--json", "b.jsonl", *options)
    for sides in ([], ["1", "2"], ["1"], ["a.jsonl"], ["1", "b.jsonl"], ["a.jsonl", "b.jsonl", "--state", "none"]):
        assert project.covey("diff", *sides).status == status


def test_red_after_never_having_run_is_newly_red(project):
    write_tests(project, a="not ok", b="not ok").run("-j1", "--max-failures", "1")
    project.run()
    assert [change.id for change in covey.diff().newly_red] == ["t[f=t/b]"]


@pytest.fixture
def baseline(project):
    """Runs two tasks into the file `whole`, and returns its lines."""
    project.covey("run", "-a", "n=1,2", "--json", "whole", "--", "true")
    return (project / "whole").read_text().splitlines()


def test_a_baseline_may_have_been_saved_by_an_editor(project, baseline):
    project.write("saved", "\ufeff" + "\r\n\r\n".join(baseline))
    assert project.covey("diff", "saved").out == "From saved to run 1: no change\n"


def test_a_baseline_that_is_cut_short_is_unfinished(project, baseline):
    project.write("short", baseline[0])
    assert "short has only 1 of its 2 tasks" in project.covey("diff", "short", "short").out


def test_a_baseline_needs_only_ids_and_verdicts(project, baseline):
    project.write("minimal", json.dumps({"id": "other", "verdict": "pass"}))
    assert project.covey("diff", "minimal").status == 1


def test_a_side_that_is_empty_broken_or_missing_is_refused(project, baseline):
    assert "has no results" in project.refusal("diff", "whole", str(project.write("empty")))
    assert "broken:2: not a line" in project.refusal("diff", project.write("broken", baseline[0] + "\n{").name)
    assert "no run before run 1" in project.refusal("diff")


def test_joined_shards_count_as_the_whole_run(project):
    write_tests(project, a="ok", b="ok", c="ok", d="ok").covey("run", "--json", "base")
    write_tests(project, a="ok", b="ok", c="ok")
    shards = [project.covey("run", "--json", "-", "--shard", f"{n}/3").out for n in (1, 2, 3)]
    outcome = project.covey("diff", "base", project.write("all", "".join(shards)).name)
    assert outcome.status == 1
    assert outcome.out.endswith(": 1 gone\n")
    assert "only 2 of 3 shards" in project.covey("diff", "all", project.write("two", "".join(shards[:2])).name).out
    assert "more than one run" in project.refusal("diff", project.write("twice", shards[0] * 2).name)


def test_a_new_xfail_mark_is_no_fix(project):
    project.task("run = 'false'")
    project.task("run = 'false'\nxfail = 'known'")
    assert project.covey("diff").out.endswith(": 1 newly xfail\n")


@pytest.fixture
def two_pythons(project):
    project.suite("""
        axes = { py = ["old", "n,ew"], mod = ["a", "b"] }
        [tasks.t]
        results.format = "tap"
        run = "echo 1..2; echo ok only {py}; test {mod}{py} = bn,ew && echo not ok 'x[py=old]' || echo ok 'x[py=old]'"
    """).run()


def test_two_values_of_an_axis_are_compared_within_a_run(two_pythons):
    found = covey.diff("py=old", "py=n,ew")
    assert [change.id for change in found.newly_red] == ["t[mod=b,py=n%2Cew]", "t[mod=b,py=n%2Cew]::x[py=old%5D"]
    assert len(found.added) == 2
    assert not found.unfinished
    assert [change.id for change in found.gone] == ["t[mod=a,py=old]::only old", "t[mod=b,py=old]::only old"]
    assert covey.diff("py=old", r"py=n\,ew").newly_red == found.newly_red


def test_cases_that_only_one_value_has_are_no_problem(project, two_pythons):
    outcome = project.covey("diff", "py=n,ew", "py=old", "--run", "1")
    assert outcome.status == 0
    assert outcome.out.endswith("to py=old: 2 fixed, 2 added, 2 only in py=n,ew\n")


def test_the_sides_must_be_two_known_values_of_one_axis(project, two_pythons):
    assert "did you mean 'old'" in project.refusal("diff", "py=olt", "py=old")
    assert "two values of one axis" in project.refusal("diff", "py=old", "mod=a")


def test_failures_are_listed_as_known_and_that_fixes_nothing(project):
    project.write("known.txt")
    project.suite("""
        defaults.rules = [{ when.listed = "known.txt", xfail = "known" }]
        tasks.cases = { run = "echo 1..4; echo ok a; echo not ok 'a*'; echo not ok 'b # c'; echo ok abc", results.format = "tap" }
        tasks.plain.run = "false"
        tasks.broken.run = ["./missing"]
    """).run("--repeat", "2")
    lines = project.covey("report", "--known").out
    assert lines == "\ncases::a%2A  # not ok\ncases::b%20# c  # not ok\nplain  # exit status 1\n# error: broken\n"
    project.run()
    project.write("known.txt", lines)
    assert [task["verdict"] for task in project.run().tasks] == ["pass", "xfail", "error"]
    assert not covey.diff().fixed
    assert len(covey.diff().newly_xfail) == 3
    assert project.covey("show", "cases::b*").out.startswith("XFAIL   cases::b # c")


def test_a_diff_says_what_is_red_in_another_way_and_what_was_not_tried(project):
    project.suite("""
        axes.cc = ["a", "b"]
        tasks.build.run = "test {cc} = b"
        tasks.use = { run = "true {cc}", needs = "build" }
        tasks.worse.run = "test {cc} = a && exit 1; ./missing"
    """).run()
    outcome = project.covey("diff", "cc=a", "cc=b")
    assert "Red in another way (1)\n  fail -> error  worse[cc=b]" in outcome.out
    assert outcome.status == 0
    assert outcome.out.endswith(": 1 fixed, 1 red in another way, 1 not tried in cc=a, 1 still red\n")
    assert "1 task did not run" in project.covey("report", "--known").err


def test_a_known_failure_marks_no_case_with_a_like_name(project):
    project.write("known.txt", "t[v=?]::other")
    project.write("tap", "1..6\nnot ok p?\nok p1\nnot ok *p\nok **p\nnot ok a\u202e\nok ab\n")
    project.suite("""
        defaults.rules = [{ when.listed = "known.txt", xfail = "known" }]
        axes.v = ["*", "x"]
        tasks.t = { run = "cat tap", results.format = "tap", over = "v" }
        tasks.u.run = "test {v} = x"
    """).run()
    lines = project.covey("report", "--known").out
    project.write("known.txt", "t[v=?]::other" + lines)
    assert project.run().status == 0
    assert covey.open_run().counts == {"pass": 3, "xfail": 1}
    project.write("known.txt", "t[*]::p%3F\nt[*]::%2Ap\n*::a%E2%80%AE\nu[v=%2A]")
    assert project.run().status == 0


def test_known_failures_have_a_tasks_own_fault_and_leave_out_what_is_flaky(project):
    project.suite("""
        defaults.results.format = "tap"
        tasks.crash.run = "echo 1..1; echo not ok a; kill -SEGV $$"
        tasks.short.run = "echo 1..2; echo not ok a"
        tasks.flaky.run = "echo 1..1; mkdir once && echo ok a || echo not ok a"
    """).run("--repeat", "2")
    lines = project.covey("report", "--known").out.splitlines()[1:]
    assert [line.split("  #")[0] for line in lines] == ["crash::a", "crash", "short::a", "short", "# flaky: flaky::a"]
    assert lines[1] == "crash  # the task and all its cases: killed by SIGSEGV"


def diff_of(project, fields, before, after, *options):
    """Runs one task with each script, and checks that runs and files give the same diff."""
    project.suite(f"axes.n = [1, 2]\n[tasks.t]\nover = 'n'\nrun = 'sh script'\n{fields}")
    for name, script, own in (("a", before, ()), ("b", after, options)):
        project.write("script", script)
        project.covey("run", "--json", name, *own)
    outcome = project.covey("diff")
    of_files = project.covey("diff", "a", "b")
    assert (of_files.status, of_files.out.count("\n")) == (outcome.status, outcome.out.count("\n"))
    return outcome


@pytest.mark.parametrize(
    ("fields", "before", "after", "status", "words"),
    [
        ("expect = 'e'", "echo 2", "kill -SEGV $$", 1, "Exit status 1 for: 2 newly crashing"),
        ("", "exit 1", "exit 2", 0, "was exit status 1, now exit status 2"),
        ("", "kill -SEGV $$", "exit 1", 0, "was SIGSEGV, now exit status 1"),
        ("", "echo 1 >&2; exit 1", "echo 2 >&2; exit 1", 0, "no change"),
        ("xfail = 'known'", "exit 1", "kill -KILL $$", 1, "was exit status 1, now SIGKILL"),
        (
            "xfail = 'known'\nresults.format = 'tap'",
            "echo 1..1; echo ok; exit 3",
            "echo 1..1; echo not ok",
            1,
            "now failing cases",
        ),
        (
            "xfail = 'known'\nresults.format = 'tap'",
            "printf '1..2\nok\nnot ok'",
            "printf '1..2\nnot ok\nnot ok'",
            1,
            "xfail covers it",
        ),
        ("exit = { 0 = 'pass', 77 = 'skip' }", "true", "exit 77", 1, "2 passed before and now skipped"),
    ],
)
def test_a_failure_of_another_kind_is_a_change(project, fields, before, after, status, words):
    project.write("e", "1")
    outcome = diff_of(project, fields, before, after)
    assert outcome.status == status, outcome
    assert words in outcome.out, outcome


def test_cases_that_a_crash_loses_count_under_any_selection(project):
    outcome = diff_of(
        project, "results.format = 'tap'", "printf '1..2\nok a\nnot ok b'", "echo 1..1; echo not ok b", "-s", "n=1"
    )
    assert outcome.status == 1
    assert "Exit status 1 for: 1 lost in a failure\n" in outcome.out


def test_a_skip_that_the_suite_asks_for_counts_only_if_nothing_is_left(project):
    suite = "axes.n = [1, 2]\n[tasks.t]\nrun = 'true {n}'\n"
    project.suite(suite).run()
    project.suite(suite + "rules = { when.n = 1, skip = 'slow' }").run()
    assert project.covey("diff").status == 0
    project.suite(suite + "skip = 'slow'").run()
    assert project.covey("diff").status == 1


def test_runs_of_what_failed_are_passed_over(project):
    project.suite("axes.n = [1, 2]\ntasks.t.run = 'test ! -e broken{n}'").run()
    project.write("broken2")
    project.run()
    project.run("--failed")
    outcome = project.covey("diff")
    assert outcome.status == 1
    assert "for --failed or another suite, name or selection: run 3" in outcome.out
    assert "From run 1 to run 2" in outcome.out
    project.run()
    assert "From run 2 to run 4: no change" in project.covey("diff").out
    assert "From run 2 to run 3" in project.covey("diff", "2", "3").out


def test_a_file_without_line_ends_is_refused(project):
    with open("zeros", "wb") as file:
        file.truncate(3 << 30)
    assert "more than 128 MiB, which is the limit" in project.refusal("diff", "zeros", "zeros")
