"""A test is a task like any other: for selecting, rules, reports and resuming. So is every child."""

import json
import os
import re
import signal
import textwrap

import junitparser
import pytest
from support import wait_until
from support.runners import verdicts

import covey

pytestmark = pytest.mark.slow

ADAPTER = """
import os
from covey.runners import FoundTest, Outcome, Runner, Verdict

class Scripts(Runner):
    def list_tests(self):
        names = self.output_of([b"cat", *self.host.spec.paths]).decode().splitlines()
        return [FoundTest(name, reproduce=[b"sh", b"run", name.encode()]) for name in names]

    def run_test(self, test):
        process = self.host.start([b"sh", b"run", test.name.encode()])
        process.wait()
        return process.stopped or Outcome(Verdict.PASS if process.exit_status == 0 else Verdict.FAIL)
"""
NAMES = ["a::good", "a::bad[1,2]", "b/c::good"]
SUITE = '[axes]\ncc = ["gcc", "tcc"]\n[tasks.t]\ntests = { scripts = "names" }\nover = "cc"\n'


@pytest.fixture(autouse=True)
def scripts(project, tmp_path, monkeypatch):
    """Installs a package with an adapter, whose tests fail if their name has `bad` in it."""
    (tmp_path / "site/scripts-1.dist-info").mkdir(parents=True)
    (tmp_path / "site/scripts-1.dist-info/METADATA").write_text("Name: scripts\nVersion: 1\n")
    (tmp_path / "site/scripts-1.dist-info/entry_points.txt").write_text("[covey.runners]\nscripts = scripts:Scripts\n")
    (tmp_path / "site/scripts.py").write_text(ADAPTER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    project.write("names", "\n".join(NAMES))
    project.write(
        "run", 'echo "$1" >>log; case $1 in *bad*) test -e fixed;; *slow*) test -e fixed || exec sleep 99;; esac'
    )


def run(project, *arguments):
    return project.run("--tests", "scripts=names", *arguments)


def test_list_prints_the_tests_and_runs_none(project):
    assert project.ids("--tests", "scripts=names") == [f"scripts/{name}" for name in NAMES]
    assert project.log() == []


@pytest.mark.parametrize("pattern", ["a::bad[1,2]", "scripts/a::bad[1,2]", "scripts/a%3A%3Abad%5B1%2C2%5D", "*bad*"])
def test_a_test_is_selected_and_shown_however_it_is_spelled(project, pattern):
    assert verdicts(run(project, "-k", pattern)) == {"a::bad[1,2]": "fail"}
    assert project.covey("show", pattern).out.startswith("FAIL    scripts/a::bad[1,2] (")


def test_a_pattern_with_a_task_lists_only_that_tasks_tests(project):
    outcome = project.suite(SUITE).run("-k", "t[cc=tcc]/a::good")
    assert outcome.verdicts == {"t[cc=tcc]": "pass", "t[cc=tcc]/a%3A%3Agood": "pass"}


def test_a_pattern_that_matches_no_test_is_red(project):
    outcome = project.suite(SUITE).run("-k", "a::good", "-k", "absent")
    assert outcome.status == 1
    assert "-k absent matches no task, child or test" in outcome.out


def test_a_pattern_that_matches_nothing_is_red_beside_one_for_the_whole_task(project):
    project.write("fixed")
    assert run(project, "-k", "scripts", "-k", "absent").status == 1


def test_failed_runs_only_the_red_test(project):
    run(project)
    project.write("fixed")
    assert verdicts(project.run("--failed")) == {"a::bad[1,2]": "pass"}
    assert "--failed selects nothing" in project.refusal("run", "--failed")


def test_failed_runs_all_if_a_red_test_has_gone(project):
    run(project)
    project.write("names", "a::good\nbad, renamed")
    outcome = project.run("--failed")
    assert "--failed did not find scripts/a::bad[1,2] any more" in outcome.out
    assert verdicts(outcome) == {"a::good": "pass", "bad, renamed": "fail"}


def test_a_resume_finds_a_new_test(project):
    project.write("names", "a::good")
    run(project)
    project.log()
    project.write("names", "a::good\nbad")
    assert verdicts(project.run("--resume")) == {"a::good": "pass", "bad": "fail"}
    assert project.log() == ["bad"]


def test_a_repeated_test_never_runs_beside_itself(project):
    project.write("run", "mkdir held && sleep 0.1 && rmdir held")
    assert run(project, "-k", "a::good", "--repeat", "3", "-j3").status == 0


def test_repeat_repeats_one_test(project):
    run(project, "-k", "a::good", "--repeat", "3")
    assert project.log() == ["a::good"] * 3


def test_shards_share_the_tests_out(project):
    project.write("names", "\n".join(map(str, range(10))))
    shards = [list(verdicts(run(project, "--shard", f"{n}/3"))) for n in (1, 2, 3)]
    assert sorted(map(len, shards)) == [3, 3, 4]
    assert sorted(name for shard in shards for name in shard) == list(map(str, range(10)))


def test_a_resume_runs_only_the_tests_without_a_result(project):
    project.write("names", "first\nslow\nlast")
    process = project.start_run("--tests", "scripts=names", "-j1")
    project.wait_for("sleep")
    os.kill(process.pid, signal.SIGINT)
    project.finish(process)
    project.log()
    project.write("fixed")
    assert verdicts(project.run("--resume")) == dict.fromkeys(["first", "slow", "last"], "pass")
    assert sorted(project.log()) == ["last", "slow"]


def test_last_times_red_test_goes_first(project):
    run(project)
    project.log()
    run(project, "-j1")
    assert project.log()[0] == "a::bad[1,2]"


@pytest.mark.parametrize("line", ["a::bad[1,2]", "t[cc=*]/a::bad[1,2]", "*::bad*"])
def test_a_known_list_names_a_test_as_its_runner_does(project, line):
    project.write("known", f"{line}  # bug 7\nno::such\n")
    outcome = project.suite(SUITE + 'rules = [{ when.listed = "known", xfail = true }]').run()
    assert outcome.status == 0
    assert {task["reason"] for task in outcome.tasks if task["verdict"] == "xfail"} == {"bug 7"}
    assert [line for line in outcome.out.splitlines() if "warning" in line] == [
        "warning: known:2: no::such matches nothing"
    ]


def test_the_list_that_report_writes_covers_the_failures(project):
    project.write("known")
    project.suite(SUITE + 'rules = [{ when.listed = "known", xfail = true }]').run()
    project.write("known", project.covey("report", "--known").out)
    assert project.run().status == 0


def test_counts_are_of_tests_and_not_of_their_parent(project):
    outcome = run(project, "--junit", "junit.xml")
    assert "Run 1 failed: 2 pass, 1 fail; 3 tasks in" in outcome.out
    (suite,) = junitparser.JUnitXml.fromfile("junit.xml")
    assert sorted(case.name for case in suite) == sorted(f"scripts/{name}" for name in NAMES)


def test_the_list_of_runs_and_the_timing_are_of_tests_by_their_names(project):
    run(project)
    assert project.covey("runs").out.splitlines()[-1].split()[-5:] == ["3", "2", "pass,", "1", "fail"]
    assert "scripts/a::bad[1,2] " in project.covey("report", "--timing").out


def test_the_page_has_the_tests_by_their_names(project):
    run(project, "--html", "page.html")
    data = json.loads(re.search(r'id="part-tasks"[^>]*>(.*?)</script>', (project / "page.html").read_text())[1])
    assert sorted(label or id for id, label, *_ in data["rows"]) == sorted(f"scripts/{name}" for name in NAMES)


def test_diff_names_the_test_and_not_its_parent(project):
    project.write("fixed")
    run(project)
    (project / "fixed").unlink()
    run(project)
    assert [change.id for change in covey.diff().newly_red] == ["scripts/a%3A%3Abad%5B1%2C2%5D"]
    assert "scripts/a::bad[1,2]" in project.covey("diff").out


def test_from_python(project):
    suite = covey.Suite().task("t", tests={"scripts": "names"})
    assert [result.test for result in covey.run(suite, match="b/*").results()] == [None, "b/c::good"]


def test_a_written_child_is_selected_alone_too(project):
    lines = "".join(f'{{"name": "{name}", "run": "echo {name} >>log; test {name} = x"}}\n' for name in "xy")
    project.write("children", lines)
    project.task('run = "cp children {children}"')
    project.log()
    project.run("--failed")
    project.run("-k", "t/x")
    assert project.log() == ["y", "x"]
    assert project.covey("list", "-k", "t/y").out.split() == ["t/y"]
    assert project.covey("list").out.split() == ["t"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('tests = { ctset = "b" }', "there is no runner 'ctset'; did you mean"),
        ('tests = "b"', "name one runner"),
        ('tests = { ctest = ["a", "b"] }', "ctest takes one path"),
        ('tests = { ctest = "b" }\nrun = "true"', "`tests` stands in place of `run`"),
        ('tests = { ctest = "b" }\nexpect = "x"', "`expect` does not go with `tests`"),
        ('tests = { ctest = "{out}" }', "tests share a process"),
    ],
)
def test_a_mistake_in_the_field_is_refused(project, fields, message):
    assert message in project.suite(f"[tasks.t]\n{fields}").refusal("run")


@pytest.mark.parametrize(
    ("file", "kind"),
    [("CMakeLists.txt", "ctest"), ("tests/test_a.py", "pytest"), ("test/lit.cfg.py", "lit"), ("Cargo.toml", "cargo")],
)
def test_init_recognises_a_runner(project, file, kind):
    project.write(file)
    assert project.covey("init").status == 0
    assert f"[tasks.{kind}]\ntests = {{ {kind} = " in (project / "covey.toml").read_text()


WORK = """
    [tasks.build]
    run = "echo built >>{work}/count; echo {work} >>log"
    [tasks.use]
    run = "cat {work.build}/count"
    """


def test_work_lasts_across_runs_at_one_path_until_it_is_cleaned(project):
    project.suite(WORK).run()
    project.run("-t", "use")
    assert project.stdout("use") == b"built\nbuilt\n"
    assert project.covey("clean", "--work").status == 0
    project.run()
    assert project.stdout("use") == b"built\n"
    assert len(set(project.log())) == 1


def test_a_second_run_waits_for_the_first_to_be_done_with_work(project):
    use = "echo use >>log; until [ -e go ]; do sleep 0.05; done; echo used >>log; cat"
    project.suite(textwrap.dedent(WORK).replace("echo {work}", "echo build").replace("cat", use))
    first = project.start("run")
    wait_until(lambda: (project / "log").exists() and "use" in (project / "log").read_text())
    second = project.start("run")
    wait_until(lambda: "which another run holds" in project.covey("status", "2").out)
    project.write("go")
    assert [project.finish(process).status for process in (first, second)] == [0, 0]
    assert project.log() == ["build", "use", "used"] * 2


def test_an_axis_named_work_keeps_its_meaning(project):
    project.suite('[axes]\nwork = ["a"]\n[tasks.t]\nrun = "echo {work}"').run()
    assert project.stdout("t[work=a]") == b"a\n"


def test_a_cached_task_runs_again_once_its_work_is_gone(project):
    project.suite("[defaults]\ncache = true\ntools = []\n" + textwrap.dedent(WORK).replace(">>{work}", ">{work}")).run()
    project.covey("clean", "--work")
    assert not project.run().entries["build"]["cached"]
    assert project.stdout("use") == b"built\n"


def test_an_adapter_that_exits_as_it_is_loaded_is_no_success(project, tmp_path):
    (tmp_path / "site/scripts.py").write_text("raise SystemExit(0)")
    assert "cannot load the adapter for scripts" in project.suite(SUITE).refusal("run")
