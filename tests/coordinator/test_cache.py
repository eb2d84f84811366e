"""With `cache = "declared"`, a task is served only if nothing that it has declared has changed."""

import os

import pytest
from support import cache_line, wait_until

import covey

pytestmark = pytest.mark.slow

SUITE = """
    axes.f.glob = "src/*"
    tasks.build.run = "cat version >{out}/v"
    [tasks.t]
    run = "echo ran >>log; mytool; cat {f} {needs.build}/v >{out}/kept; echo hello $FLAVOUR >&2"
    stdin = ["first.in", "second.in"]
    expect = ["special.out", "general.out"]
    inputs = ["include/**/*.h", "data"]
    tools = ["mytool"]
    cache = "declared"
"""


@pytest.fixture
def warm(project, monkeypatch):
    """A project whose task is in the cache."""
    for name in ("src/a", "version", "second.in", "general.out", "include/a/b.h", "data/deep/x", "unrelated"):
        project.write(name)
    project.write("bin/mytool", "#!/usr/bin/env myshell\n", executable=True)
    project.write("bin/myshell", "#!/bin/sh\n", executable=True)
    monkeypatch.setenv("PATH", f"{project / 'early'}:{project / 'bin'}:{os.environ['PATH']}")
    assert project.suite(SUITE).run().status == 0
    assert project.log() == ["ran"]
    return project


def test_a_hit_brings_output_and_files(warm):
    warm.write("unrelated", "changed")
    os.utime(warm / "src/a")
    outcome = warm.run()
    assert (warm.log(), [task["cached"] for task in outcome.tasks]) == ([], [False, True])
    assert "(1 cached)" in outcome.out
    assert cache_line(warm, "t[f=src/a]").startswith("cache: hit")
    result = covey.open_run().result("t[f=src/a]")
    assert (result.stderr, result.files()) == (b"hello\n", {"kept": 0})


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("src/a", "x", "src/a"),
        ("second.in", "x", "second.in"),
        ("first.in", "", "first.in"),
        ("general.out", "x", "general.out"),
        ("special.out", "", "special.out"),
        ("include/a/b.h", "x", "include/a/b.h"),
        ("include/new.h", "", "include/new.h"),
        ("data/deep/y", "", "data"),
        ("version", "2", "{needs.build}"),
        ("early/mytool", "#!/bin/sh\n", "the program mytool"),
        ("bin/myshell", "#!/bin/sh\n:", "the program mytool"),
        ("covey.toml", SUITE + "env.X = 1", "its definition"),
    ],
)
def test_a_change_misses_and_is_named(warm, file, content, named):
    warm.write(file, content, executable="my" in file)
    warm.run()
    assert warm.log() == ["ran"]
    assert cache_line(warm, "t[f=src/a]") == f"cache: missed: {named} changed"


@pytest.mark.parametrize(("name", "runs"), [("FLAVOUR", ["ran"]), ("LD_LIBRARY_PATH", ["ran"]), ("OTHER", [])])
def test_variables_count_if_they_are_named_or_known_to_matter(warm, monkeypatch, name, runs):
    monkeypatch.setenv(name, "/x")
    warm.run()
    assert warm.log() == runs


@pytest.mark.parametrize("options", [["--no-cache"], ["--repeat", "1"]])
def test_no_cache_and_repeat_run_the_task_again(warm, options):
    warm.run(*options)
    assert warm.log() == ["ran"]


def test_the_program_of_an_argv_is_in_the_key(project):
    project.write("tool", "#!/bin/sh\nexit 0", executable=True)
    project.task("run = ['./tool']\ncache = 'declared'")
    project.write("tool", "#!/bin/sh\nexit 1", executable=True)
    assert project.run().status == 1


@pytest.mark.parametrize("edits", [["new"], ["new", "old"]])
def test_nothing_is_cached_if_an_input_changes_meanwhile(project, edits):
    project.write("in", "old")
    script = "echo ran >>log; until test -e go; do sleep 0.02; done; cat in"
    process = project.suite(
        f"tasks.t = {{ run = '{script}', inputs = 'in', tools = [], cache = 'declared' }}"
    ).start_run()
    wait_until((project / "log").exists)
    for content in edits:
        project.write("in", content)
    project.write("go")
    project.finish(process)
    assert "not kept: in changed while it ran" in cache_line(project, "t")
    for content in ("old", "new"):
        project.write("in", content)
        assert not project.run().only["cached"]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ("run = ['false']\nxfail = 'known'", True),
        ("run = ['false']", False),
        ("run = ['false']\nexit = { 1 = 'skip' }", False),
        ("run = 'if mkdir once; then false; else rmdir once; fi'\nretries = 1\ntools = []", False),
    ],
)
def test_only_pass_and_xfail_are_kept(project, fields, kept):
    project.task(f"{fields}\ncache = 'declared'")
    assert project.run().only["cached"] is kept


def test_a_variable_in_arithmetic_is_in_the_key(project, monkeypatch):
    assert project.task("run = 'test $((NUMBER + 0)) = 0'\ncache = 'declared'\ntools = []").status == 0
    monkeypatch.setenv("NUMBER", "3")
    assert project.run().status == 1


@pytest.mark.parametrize("check", [["--no-cache"], ["--no-cache", "--timeout", "50"], ["--repeat", "2"]])
def test_a_red_result_takes_the_green_one_out(project, check):
    project.task("run = 'test ! -e undeclared'\ntools = []\ncache = 'declared'")
    project.write("undeclared")
    assert [project.run(*options).status for options in ([], check, [])] == [0, 1, 1]


@pytest.mark.parametrize("run", ["'make'", "['bash', '-ec', 'make']"])
def test_a_cached_shell_string_must_declare_its_tools(project, run):
    assert "add tools = " in project.suite(f"tasks.t = {{ run = {run}, cache = 'declared' }}").refusal("run")


def test_an_input_that_matches_nothing_is_noted(project):
    outcome = project.task("run = ['true']\ninputs = 'scr/*.c'\ncache = 'declared'")
    assert "no file matches scr/*.c of its `inputs`" in outcome.out


def test_a_cached_parent_adds_its_children_again(project):
    project.write("lines", '{"name": "c", "run": "echo c >>log"}')
    project.task("run = 'echo t >>log; cat lines >{children}'\ninputs = 'lines'\ntools = []\ncache = 'declared'")
    assert (project.run().verdicts, project.log()) == ({"t": "pass", "t/c": "pass"}, ["t", "c", "c"])


def test_the_least_recently_used_go_past_the_cap(project, monkeypatch):
    monkeypatch.setenv("COVEY_CACHE_SIZE", "290K")
    project.suite("""
        axes.n = [1, 2, 3]
        tasks.t = { run = "head -c 100000 /dev/urandom >{out}/f", over = "n", tools = ["head"], cache = "declared" }
    """)
    for n in (1, 2, 1, 3):
        project.run("-s", f"n={n}")
    covey.clean(keep=0)
    assert [task["cached"] for task in project.run().tasks] == [True, False, True]
    assert all(len(result.read_file("f")) == 100_000 for result in covey.open_run().results())


def test_a_file_that_its_argv_names_is_in_the_key(project):
    project.write("t.sh", "true")
    project.task("run = ['sh', 't.sh']\ncache = 'declared'")
    assert project.run().only["cached"]
    project.write("t.sh", "false")
    assert project.run().status == 1


@pytest.mark.parametrize("cache", ["'declared'", "false"])
def test_a_plain_need_is_in_the_key(project, cache):
    project.write("src", "true")
    project.suite(f"""
        defaults = {{ cache = "declared", tools = [] }}
        tasks.build = {{ run = "cp src prog", inputs = "src", cache = {cache} }}
        tasks.all.needs = "build"
        tasks.t = {{ run = "sh prog", needs = "all" }}
    """).run()
    assert project.run().entries["t"]["cached"] is (cache != "false")
    project.write("src", "false")
    assert project.run().verdicts["t"] == "fail"


def test_a_variable_that_its_service_names_is_in_the_key(project, monkeypatch):
    project.suite("""
        services.s = { run = "echo is $MODE.; exec sleep 99", ready = 'is (?P<mode>\\d)' }
        tasks.t = { run = "test {s.mode} = 1", tools = [], cache = "declared" }
    """)
    for mode, status in [("1", 0), ("2", 1)]:
        monkeypatch.setenv("MODE", mode)
        assert project.run().status == status


def test_a_hit_must_fit_the_present_limits(project):
    project.task("run = ['sleep', '0.5']\ncache = 'declared'")
    assert project.run("--timeout", "60", "--retries", "2").only["cached"]
    assert project.run("--timeout", "0.1").only["verdict"] == "timeout"


def test_tasks_share_the_record_of_one_glob(project):
    for n in range(300):
        project.write(f"t/{n}")
    project.suite("axes.f.glob = 't/*'\ntasks.t = { run = ['true', '{f}'], inputs = 't/**', cache = 'declared' }").run()
    assert (project / ".covey/store.sqlite").stat().st_size < 300 * 5000
    assert all(task["cached"] for task in project.run().tasks)
    project.write("t/7", "x")
    assert "300 missed: t, t/7 changed" in project.run().out
