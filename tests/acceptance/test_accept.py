"""`covey accept` changes no other task's verdict, and writes nowhere but in the suite."""

import pytest

import covey

SUITE = """
    axes.cc = {{ values = ["gcc", "tcc"], default = {default} }}
    [tasks.t]
    run = "cat says/{{cc}}"
    expect = {expect}
"""
BOTH = '["want/{cc}/out", "want/out"]'


def prepare(project, gcc, tcc, general=None, expect=BOTH, default='"*"'):
    project.write("says/gcc", gcc)
    project.write("says/tcc", tcc)
    if general is not None:
        project.write("want/out", general)
    return project.suite(SUITE.format(expect=expect, default=default)).run()


def wanted(project):
    top = project / "want"
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("gcc", "tcc", "general", "files"),
    [
        ("a", "a", None, {"out": "a"}),
        ("a", "a", "old", {"out": "a"}),
        ("a", "b", None, {"gcc/out": "a", "tcc/out": "b"}),
        ("a", "b", "old", {"out": "old", "gcc/out": "a", "tcc/out": "b"}),
        ("old", "b", "old", {"out": "old", "tcc/out": "b"}),
        ("", "b", None, {"tcc/out": "b"}),
    ],
)
def test_it_writes_the_most_general_file_that_all_agree_on(project, gcc, tcc, general, files):
    assert prepare(project, gcc, tcc, general).status == 1
    outcome = project.covey("accept")
    assert outcome.status == 0
    assert wanted(project) == files
    assert all(f"want/{name} from t[" in outcome.out for name in files if files[name] != "old")
    assert "Nothing to accept" in project.covey("accept").out
    assert project.run().status == 0


def test_a_task_that_was_not_run_keeps_its_file(project):
    prepare(project, "a", "a", "old", default='"gcc"')
    assert "also judges t[cc=tcc], and it was not in the run" in project.covey("accept").out
    assert wanted(project) == {"out": "old", "gcc/out": "a"}


def test_k_narrows_it(project):
    prepare(project, "a", "b", "old")
    project.covey("accept", "-k", "*tcc*")
    assert wanted(project) == {"out": "old", "tcc/out": "b"}
    assert "matches no task" in project.refusal("accept", "-k", "tcc")


def refusals(project):
    before = wanted(project)
    outcome = project.covey("accept")
    assert outcome.status == 1
    assert wanted(project) == before
    return outcome.out


def test_without_a_more_specific_file_it_refuses(project):
    prepare(project, "old", "b", "old", expect='"want/out"')
    assert "names no more specific file" in refusals(project)


@pytest.mark.parametrize("general", ["old", None])
def test_a_file_that_changed_since_is_left(project, general):
    prepare(project, "a", "a", general)
    project.write("want/out", "by hand")
    assert "has changed since it was judged" in refusals(project)


def test_a_suite_that_changed_since_is_refused(project):
    prepare(project, "a", "a")
    project.write("covey.toml", (project / "covey.toml").read_text().replace("cat", "tac"))
    assert "the suite has changed" in refusals(project)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("run = 'echo a; exit 2'", "it ended badly: exit status 2"),
        ("run = 'echo a; sleep 99'\ntimeout = 0.5", "it timed out"),
        ("run = 'echo 1..1; echo not ok'\nresults.format = 'tap'", "some of its cases are red"),
        ("run = 'echo x=nan'\nmetrics.x = 'x=(.*)'", "the metric x is missing or NaN"),
        ("run = 'seq 1000000'", "too long to keep whole"),
    ],
)
def test_output_that_cannot_be_trusted_is_refused(project, fields, reason):
    project.task(f"{fields}\nexpect = 'want/out'")
    assert reason in refusals(project)


def test_a_flaky_output_under_repeat_is_refused(project):
    project.task("run = 'echo {repeat}'\nexpect = 'want/out'", "--repeat", "2")
    assert "also judges t[repeat=2], and its output is another" in refusals(project)


def test_known_wrong_files_are_left_to_a_person(project):
    prepare(project, "a", "a", "wrong", expect='[{ xfail = "want/out" }, "want/right"]')
    assert "known-wrong" in refusals(project)


@pytest.mark.parametrize("path", ["../outside/out", "folder-link/out", "file-link", "folder-link/new/out"])
def test_it_writes_nothing_outside_the_suite(project, path):
    outside = project.write("../outside/out", "old")
    (project / "folder-link").symlink_to(outside.parent)
    (project / "file-link").symlink_to(outside)
    prepare(project, "a", "a", expect=f'"{path}"')
    assert "outside the suite's folder" in refusals(project)
    assert [path.read_text() for path in outside.parent.iterdir()] == ["old"]


def test_what_varies_is_scrubbed_and_near_is_accepted(project):
    project.write("want/out", "at N {scratch}\n").chmod(0o640)
    suite = covey.Suite().task(
        "t", run="echo note; echo at $$ {scratch}", expect="want/out", scrub=[[r"at \d+", "at N"]], loose="note"
    )
    assert covey.run(suite).counts == {"near": 1}
    assert covey.accept(suite=suite) == [covey.Accepted("t", "want/out")]
    assert wanted(project) == {"out": "note\nat N {scratch}\n"}
    assert (project / "want/out").stat().st_mode & 0o777 == 0o640


def test_a_task_that_its_needs_have_skipped_objects_to_no_general_file(project):
    project.suite("""
        axes.cc = ["gcc", "tcc"]
        tasks.build = { run = "test {cc} = gcc", rules = [{ when.cc = "tcc", xfail = "known" }] }
        tasks.t = { run = "echo hi", needs = "build", expect = ["{cc}.out", "all.out"] }
    """).run()
    assert [each.path for each in covey.accept()] == ["all.out"]
