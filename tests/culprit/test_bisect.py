"""`covey bisect`, with real repositories."""

import os
import re
import signal
import sys

import pytest
from support import read_until, require, require_observation
from support.repositories import Repository

import covey

pytestmark = pytest.mark.slow

SUITE = """
    [tasks.build]
    run = "test ! -e unbuildable; cp state {work}/state; echo build >>$LOG"
    [tasks.t]
    run = "sh {work.build}/state"
    [tasks.other]
    run = "echo other >>$LOG"
"""


@pytest.fixture
def repository(project, monkeypatch):
    monkeypatch.setenv("LOG", str(project / "log"))
    repository = Repository(project)
    yield repository
    assert len(repository.git("worktree", "list").splitlines()) == 1


def history(repository, *steps, suite=SUITE):
    """Makes a good commit and then each step, with others between. Returns the good commit and those of the steps."""
    commits = [repository.commit({"covey.toml": suite, "state": "true"})]
    for files in steps:
        repository.commits(3)
        commits.append(repository.commit(files))
    repository.commits(3)
    return commits


def culprit_of(project, *arguments):
    outcome = project.covey("bisect", *arguments)
    assert outcome.status == 0, outcome
    return outcome.out.splitlines()[-1]


def no_culprit(project, *arguments):
    outcome = project.covey("bisect", *arguments)
    assert outcome.status == 1, outcome
    return outcome.out


def test_the_last_pass_is_the_good_end_and_nothing_of_the_users_changes(project, repository):
    good = repository.commit({"covey.toml": SUITE, "state": "true"})
    project.run()
    repository.commits(20)
    culprit = repository.commit({"state": "false"})
    repository.commits(10)
    project.run()
    project.write("state", "exit 9")
    project.write("notes")
    project.log()

    def users_side():
        files = {name: os.stat(name).st_mtime_ns for name in ("state", "notes", ".git/index", ".git/HEAD")}
        return files, [run.number for run in covey.list_runs()], covey.history("t"), repository.git("for-each-ref")

    before = users_side()
    outcome = project.covey("bisect", "t", "-j1")
    assert outcome.out.splitlines()[-1] == culprit
    assert f"in 31 commits from {good[:10]}" in outcome.out
    assert "changes that are not committed" in outcome.out
    assert users_side() == before
    log = project.log()
    assert set(log) == {"build"}
    assert len(log) <= 5 + 3 + 2  # the culprit and its parent once more, from nothing


def test_without_a_pass_it_searches_backwards(project, repository):
    _, culprit, _ = history(repository, {"state": "false"}, {})
    assert culprit_of(project, "t") == culprit


def test_commits_that_do_not_build_or_fail_otherwise_are_skipped(project, repository):
    steps = {"unbuildable": ""}, {"unbuildable": None, "state": "kill -SEGV $$"}, {"state": "true"}, {"state": "false"}
    good, *_, culprit = history(repository, *steps)
    outcome = project.covey("bisect", "t", "--good", good, "--parallel", "3")
    assert outcome.out.splitlines()[-1] == culprit
    assert "skipped: build has failed: exit status 1" in outcome.out
    assert "skipped: another kind of failure, fail (SIGSEGV)" in outcome.out


def test_skipped_commits_may_hide_the_culprit(project, repository):
    good, first, last = history(repository, {"unbuildable": ""}, {"unbuildable": None, "state": "false"})
    (finding,) = covey.bisect("t", good=good).findings
    assert (finding.culprit, finding.suspects[0], finding.suspects[-1], len(finding.suspects)) == (None, last, first, 5)


@pytest.mark.parametrize("where", ["branch", "merge"])
def test_a_fault_from_a_side_branch_or_from_the_merge_itself(project, repository, where):
    good = repository.commit({"covey.toml": 'tasks.t.run = "test ! -e a || test ! -e b"'})
    repository.git("checkout", "--quiet", "-b", "side")
    repository.commits(2)
    on_branch = repository.commit({"a": "", **({"b": ""} if where == "branch" else {})})
    repository.commits(2)
    repository.git("checkout", "--quiet", "main")
    repository.commit({"b": ""})
    repository.git("merge", "--quiet", "--no-edit", "side")
    merge = repository.git("rev-parse", "HEAD")
    repository.commits(2)
    assert culprit_of(project, "t", "--good", good) == (on_branch if where == "branch" else merge)


@pytest.mark.parametrize("file", ["covey.toml", "ci/covey.toml"])
def test_old_commits_may_lack_the_suite(project, repository, file):
    repository.commit({"state": "true"})
    repository.commits(2)
    culprit = repository.commit({"state": "false"})
    repository.commits(2)
    repository.commit({file: f'tasks.t.run = "sh {"../" * file.count("/")}state"'})
    assert culprit_of(project, "t", "--suite", file) == culprit


def test_a_change_of_the_suite_can_be_to_blame(project, repository):
    _, culprit = history(repository, {"covey.toml": 'tasks.t.run = "false"'})
    assert culprit_of(project, "t") == culprit


def test_a_new_test_is_blamed_on_its_commit_unless_every_commit_gets_it(project, repository):
    suite = 'axes.f.glob = "tests/*"\naxes.f.optional = true\ntasks.t.run = "sh {f}"'
    _, broke, added = history(repository, {"state": "false"}, {"tests/new": ". ./state"}, suite=suite)
    assert culprit_of(project, "t[f=tests/new]") == added
    assert culprit_of(project, "*new*", "--with", "tests/new") == broke


FLAKY = "n=$(cat $LOG.n || echo 0); echo $((n + 1)) >$LOG.n; test $((n * n % 13)) -gt 1"  # fails 3 times of 13


def test_a_flaky_task_is_traced_to_what_has_broken_it(project, repository, monkeypatch):
    monkeypatch.setenv("LOG", str(project.folder.parent / "log"))
    good, _, culprit, _ = history(repository, {"state": FLAKY}, {"state": "false"}, {})
    (finding,) = covey.bisect("t", good=f"{culprit}~3", jobs=1).findings
    assert (finding.culprit, finding.confidence > 0.99) == (culprit, True)
    out = no_culprit(project, "t", "--good", f"{culprit}~4", "--bad", f"{culprit}~1", "-j1")
    assert "No commit is to blame" in out
    assert "So it is flaky" in out
    assert "has made it flaky" in project.covey("bisect", "t", "--good", good, "--bad", f"{culprit}~1", "-j1").out


def test_no_commit_is_to_blame_for_what_passes_or_has_always_failed(project, repository):
    good, _ = history(repository, {}, suite='tasks.t.run = "test -z \\"$BROKEN\\""')
    assert "It passed 20 of 20" in no_culprit(project, "t")
    os.environ["BROKEN"] = "1"
    try:
        assert "outside the repository" in no_culprit(project, "t", "--good", good)
    finally:
        del os.environ["BROKEN"]


def test_all_that_is_newly_red_shares_its_builds(project, repository):
    suite = (
        SUITE
        + """
    [axes]
    n.range = [1, 6]
    [tasks.many]
    run = "cat {work.build}/state; test ! -e $(({n} % 3))"
    [tasks.tap]
    run = "echo 1..2; echo ok a; test ! -e 2 || printf 'not '; echo ok b"
    results.format = "tap"
    """
    )
    repository.commit({"covey.toml": suite, "state": "true"})
    project.run()
    repository.commits(5)
    first = repository.commit({"1": ""})
    repository.commits(5)
    second = repository.commit({"2": ""})
    project.run()
    project.log()
    found = covey.bisect(newly_red=True)
    assert {finding.id: finding.culprit for finding in found.findings} == {
        **dict.fromkeys(["many[n=1]", "many[n=4]"], first),
        **dict.fromkeys(["many[n=2]", "many[n=5]", "tap::b"], second),
    }
    assert found.culprit == second
    assert len(project.log()) <= 10 + 4


def test_work_is_kept_so_that_a_real_build_is_incremental(project, repository):
    require("cmake", "ninja", "gcc")
    files = {
        "covey.toml": """
            [tasks.build]
            run = "cmake -S . -B {work} -G Ninja && cmake --build {work} >>$LOG"
            cpus = "all"
            [tasks.native]
            tests.ctest = "{work.build}"
        """,
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.20)
            project(p C)
            add_executable(a a.c stable.c)
            enable_testing()
            add_test(NAME a COMMAND a)
            add_test(NAME b COMMAND false)
        """,
        "stable.c": "int stable;",
    }
    commits = [repository.commit(files | {"a.c": f"int main() {{ return {n} > 4; }}"}) for n in range(8)]
    project.run()
    project.log()
    assert culprit_of(project, "a", "--good", commits[0]) == commits[5]
    assert sum(word.endswith("stable.c.o") for word in project.log()) == 1 + 2


@pytest.mark.parametrize("parallel", [1, 3])
def test_what_another_commit_has_left_in_work_decides_nothing(project, repository, parallel):
    suite = """
        tasks.build.run = "test -e {work}/state || cp state {work}/state"
        tasks.t.run = "sh {work.build}/state"
    """
    good, culprit = history(repository, {"state": "false"}, suite=suite)
    for _ in range(2):
        assert covey.bisect("t", good=good, parallel=parallel).culprit == culprit


def test_a_commit_before_a_known_pass_is_not_blamed(project, repository):
    good, _ = history(repository, {"state": "test -e data", ".gitignore": "data"})
    project.write("data")
    project.run()
    culprit = repository.commit({"state": "false"})
    assert "a file that is not committed" in no_culprit(project, "t", "--good", good)
    assert "a file that is not committed" in no_culprit(project, "t")
    assert culprit_of(project, "t", "--good", good, "--with", "data") == culprit


NOISY = "tasks.t.run = 'echo ms $(($(cat ms) + $(od -An -N1 -tu1 /dev/urandom) % 10)) >>{metrics}'"


def test_a_metrics_step_is_traced_to_its_commit(project, repository):
    for ms in ("1000", "1001", "1002"):
        repository.commit({"covey.toml": NOISY, "ms": ms})
        project.run()
    repository.commits(6)
    culprit = repository.commit({"ms": "1500"})
    for _ in range(3):
        repository.commits(2)
        project.run()
    outcome = project.covey("bisect", "t", "--metric", "ms")
    assert outcome.out.splitlines()[-1] == culprit
    assert "has not changed by more than 2.0%" in no_culprit(project, "t", "--metric", "ms", "--good", culprit)
    assert "It has no other at" in no_culprit(project, "t", "--metric", "other", "--good", culprit)


def test_a_slow_drift_is_not_blamed_on_one_commit_alone(project, repository):
    commits = [repository.commit({"covey.toml": NOISY, "ms": str(1000 + 100 * n)}) for n in range(6)]
    (finding,) = covey.bisect("t", good=commits[0], metric="ms").findings
    assert finding.culprit == commits[3]
    assert "but makes only" in finding.explanation


def test_probes_use_the_stores_cache(project, repository):
    suite = """
        tasks.tool = { run = "echo tool >>$LOG", cache = "declared", tools = [] }
        tasks.t = { run = "sh state", needs = "tool" }
    """
    _, culprit = history(repository, {"state": "false"}, suite=suite)
    project.run()
    project.log()
    assert culprit_of(project, "t") == culprit
    assert project.log() == []


def test_a_test_of_pytests_is_bisected_unless_it_imports_the_users_checkout(project, repository, monkeypatch):
    require_observation()
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    test = "import lib, pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test(n): assert lib.x < 4 or n == 1"
    commits = [
        repository.commit({"src/lib.py": f"x = {n}", "test_a.py": test, ".gitignore": "*.pyc"}) for n in range(6)
    ]
    monkeypatch.setenv("PYTHONPATH", str(project / "src"))
    project.run("--tests", "pytest=test_a.py")
    assert "has read src/lib.py from your checkout" in project.covey("bisect", "test_a.py::test[2]").err
    monkeypatch.setenv("PYTHONPATH", "src")
    assert culprit_of(project, "test_a.py::test[2]") == commits[4]


def test_a_submodule_is_at_each_commits_version(project, repository):
    library = Repository(project, project.folder.parent / "library")
    versions = [library.commit({"state": state}) for state in ("true", "false")]
    repository.git("submodule", "--quiet", "add", str(library.folder), "lib")
    commits = []
    for version in (0, 0, 1, 1):
        repository.git("-C", "lib", "checkout", "--quiet", versions[version])
        commits.append(repository.commit({"covey.toml": 'tasks.t.run = "sh lib/state"'}))
    assert culprit_of(project, "t") == commits[2]
    assert len(repository.git("-C", "lib", "worktree", "list").splitlines()) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_nothing_in_the_way_of_the_next_bisection(project, repository, monkeypatch, number):
    good, culprit = history(repository, {"state": "false"}, suite='tasks.t.run = "sh state; sleep $PAUSE"')
    monkeypatch.setenv("PAUSE", "99")
    process = project.start("bisect", "t", "--good", good, text=True)
    read_until(process, "failed 3 of 3")
    project.wait_for("sleep")
    assert "another `covey bisect`" in project.covey("bisect", "t").err
    process.send_signal(number)
    out, _ = process.communicate(timeout=30)
    if number == signal.SIGINT:
        assert (process.returncode, "Stopped" in out) == (130, True)
        assert len(repository.git("worktree", "list").splitlines()) == 1
        assert not project.processes()
    monkeypatch.setenv("PAUSE", "0")
    assert culprit_of(project, "t", "--good", good) == culprit
    assert covey.list_runs() == []


def test_a_git_hook_that_calls_it_keeps_its_index(project, repository, monkeypatch):
    _, culprit = history(repository, {"state": "false"})
    index = (project / ".git/index").read_bytes()
    with monkeypatch.context() as hook:
        hook.setenv("GIT_DIR", str(project / ".git"))
        hook.setenv("GIT_INDEX_FILE", str(project / ".git/index"))
        assert culprit_of(project, "t") == culprit
    assert (project / ".git/index").read_bytes() == index


def test_mistakes_are_refused(project, repository):
    good, _ = history(repository, {"state": "false"})
    assert "either the id" in project.refusal("bisect")
    assert "did you mean 'other'" in project.refusal("bisect", "othr")
    assert "--good nope: the repository has no such commit" in project.refusal("bisect", "t", "--good", "nope")
    assert "--good is the earlier" in project.refusal("bisect", "t", "--good", "HEAD", "--bad", good)
    assert "within the checkout" in project.refusal("bisect", "t", "--with", "..")


def test_on_a_server(project, repository, server):
    suite = 'tasks.t = { run = "sh state", inputs = "state" }'
    repository.commit({"covey.toml": suite, "state": "true"})
    owner = server.connect()
    owner.run()
    _, culprit = history(repository, {"state": "false"}, suite=suite)
    owner.run()
    lines = []
    assert owner.bisect(newly_red=True, on_progress=lines.append).culprit == culprit
    assert "up to 2 commits at once" in lines[0]
    assert [run.number for run in owner.list_runs()] == [1, 2]
    assert len(owner.history("t").entries) == 2


def test_a_file_that_a_server_does_not_get_is_named(project, repository, server):
    require_observation()
    good, _ = history(repository, {"state": "false"}, suite='tasks.t.run = "sh state"')
    outcome = project.covey("bisect", "t", "--good", good)
    assert outcome.status == 1
    assert re.search("It cannot be tried at .*: it looked for state, which was not uploaded", outcome.out), outcome


def test_on_a_cluster(project, repository, cluster):
    cluster.workers("one", "two")
    good, culprit = history(repository, {"state": "false"}, suite='tasks.t = { run = "sh state", inputs = "state" }')
    outcome = project.covey("bisect", "t", "--good", good, "--on", cluster.join)
    assert outcome.out.splitlines()[-1] == culprit, outcome
    assert "up to 2 commits at once" in outcome.out
