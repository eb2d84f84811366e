"""Commits and names of runs, `covey history`, and `covey flaky`."""

import os
import random
import shutil
import subprocess
import time
from collections import Counter

import pytest
from support import COVEY, REPOSITORY, require
from support.repositories import Repository

import covey
from covey.model.history import wilson_interval
from covey.store.database import Database
from covey.store.history_writer import history_size

pytestmark = pytest.mark.slow

EVERY_OTHER = "if mkdir {shared}/odd; then false; else rmdir {shared}/odd; fi"


@pytest.fixture
def repository(project):
    return Repository(project)


def flaky():
    return {row.id: (row.failures, row.attempts) for row in covey.flaky().rows}


def test_a_run_records_its_commit_branch_and_changes(project, repository):
    commit = repository.commit({"a": "1"})
    project.write("untracked")
    task = project.run("--name", "nightly", "--", "true").only
    assert (task["commit"], task["branch"], task["dirty"], task["run_name"]) == (commit, "main", False, "nightly")
    project.write("a", "2")
    assert project.run("--", "true").only["dirty"]
    assert f"{commit[:10]}+ on main" in project.covey("runs").out


def test_a_run_outside_git_has_no_commit(project):
    assert project.run("--", "true").only["commit"] is None


def test_a_detached_checkout_in_ci_has_the_jobs_branch(project, repository, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", repository.commit())
    monkeypatch.setenv("GITHUB_HEAD_REF", "topic")
    repository.git("checkout", "--quiet", "--detach")
    assert project.run("--", "true").only["branch"] == "topic"


def test_a_run_that_is_resumed_at_another_commit_is_dirty(project, repository):
    repository.commit()
    project.run("--name", "kept", "--", "true")
    commit = repository.commit()
    task = project.run("--resume").only
    assert (task["commit"], task["dirty"], task["run_name"]) == (commit, True, "kept")


def test_a_name_or_a_commit_stands_for_the_latest_such_run(project, repository):
    suite = covey.Suite().task("t", run="true")
    first = repository.commit()
    covey.run(suite, name="nightly")
    covey.run(suite)
    repository.commit()
    covey.run(suite, name="nightly")
    covey.run(suite)
    numbers = {text: covey.open_run(text).number for text in ("nightly", "HEAD~1", first[:8], "main", "1")}
    assert numbers == {"nightly": 3, "HEAD~1": 2, first[:8]: 2, "main": 4, "1": 1}
    assert "From run 2 to run 3" in project.covey("diff", "HEAD~1", "nightly").out
    assert "run: 3" in project.covey("show", "t", "--run", "nightly").out
    assert project.refusal("report", "nighty") == "there is no run called 'nighty'; did you mean 'nightly'?"
    assert covey.remove_runs("nightly").runs == [3]


def test_diff_takes_the_last_comparable_run(project):
    suite = covey.Suite().axis("n", [1, 2]).task("t", run="echo {n}")
    covey.run(suite, name="nightly")
    covey.run(suite, name="nightly", select={"n": 1})
    covey.run(suite)
    assert covey.diff().before == "run 2"  # none is comparable
    covey.run(suite, name="nightly", repeat=2)
    found = covey.diff()
    assert (found.before, found.passed_over, found.added, found.gone) == ("run 1", [2, 3], [], [])


def test_history_says_since_when_a_task_is_red(project, repository):
    commits = []
    for fields in ('run = "true"', 'run = "false"', 'run = "false"\nskip = "off"', 'run = "exit 3"'):
        commits.append(repository.commit({"covey.toml": f"[tasks.t]\n{fields}"}))
        covey.run()
    found = covey.history("t")
    assert [(entry.verdict, entry.commit) for entry in found.entries] == [
        *zip(("pass", "fail", "skip", "fail"), commits, strict=True)
    ]
    assert (found.red_since.run, found.last_pass.run, found.entries[-1].reason) == (2, 1, "exit status 3")
    last = project.covey("history", "t").out.splitlines()[-1]
    assert last.startswith("t has been red since run 2")
    assert commits[0][:10] in last.partition("it last passed in run 1")[2]


def test_history_follows_cases_children_and_metrics(project):
    project.suite("""
        axes = { a = [1], b = ["x,y"] }
        tasks.tap = { run = "echo 1..1; echo not ok one # {a} {b}", results.format = "tap" }
        tasks.tree.run = '''echo '{"name": "a::b[1]", "run": "echo loss 0.{{repeat}} >{{metrics}}"}' >{children}'''
    """)
    project.run("--repeat", "3")
    assert covey.history("tap[b=x%2Cy,a=1]::one").entries[0].failures == 3
    assert covey.history("a::b[1]").entries[0].metrics == {"loss": pytest.approx(0.2)}
    assert covey.history("tap*").id == "tap[a=1,b=x%2Cy]"
    assert " 0.2\n" in project.covey("history", "tree/*", "--metric", "loss").out
    assert "did you mean 'loss'" in project.refusal("history", "tree/*", "--metric", "los")
    assert "is not one id" in project.refusal("history", "t*")
    assert "did you mean 'tree'" in project.refusal("history", "trea")


def test_history_outlasts_runs_unless_they_are_removed_by_name(project, monkeypatch):
    monkeypatch.setenv("COVEY_KEEP_RUNS", "1")
    for _ in range(4):
        covey.run(covey.Suite().task("t", run="true"))
    assert len(covey.list_runs()) == 1
    assert [entry.run for entry in covey.history("t").entries] == [1, 2, 3, 4]
    covey.remove_runs(4)
    assert [entry.run for entry in covey.history("t").entries] == [1, 2, 3]


def test_a_resumed_run_has_one_entry_with_its_new_result(project):
    project.task('run = "false"')
    assert covey.history("t").red_since
    project.task('run = "true"', "--resume")
    assert [entry.verdict for entry in covey.history("t").entries] == ["pass"]


def test_history_stays_within_its_size_even_if_every_run_has_new_ids(project, monkeypatch):
    monkeypatch.setenv("COVEY_HISTORY_SIZE", "300K")
    for run in range(8):
        rows = (f'{{"id": "t[seed={run}-{n}]", "verdict": "pass"}}\n' for n in range(1024))
        covey.merge(project.write("r.jsonl", "".join(rows)))
    assert 100_000 < history_size(Database(".covey")) <= 300 << 10
    assert covey.history("t[seed=7-5]").entries
    with pytest.raises(covey.InputError):
        covey.history("t[seed=0-5]")


@pytest.mark.parametrize("format", [1, 2])
def test_a_store_that_may_not_be_written_is_read(project, format):
    require("unshare", "mount")
    shutil.copytree(REPOSITORY / f"tests/stores/format-{format}", "state")
    script = 'mount --bind -o ro state state && "$@" show kept --state state && "$@" flaky --state state'
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", *COVEY], capture_output=True, text=True)
    assert "1 has both passed and failed" in done.stdout, done.stderr


def test_flaky_counts_retries_and_turns_without_git(project):
    project.task(f'run = "{EVERY_OTHER}"\nretries = 1')
    project.task(f'run = "{EVERY_OTHER}"', "--repeat", "4", "-j1")
    project.task('run = "false"', "--repeat", "2")
    assert flaky() == {"t": (3, 6)}
    assert "Of 3 runs, only retries and repeats count" in project.covey("flaky").out


def test_flaky_counts_runs_of_the_same_code_and_marks_a_later_failure(project, repository):
    repository.commit({"covey.toml": f'tasks.t.run = "echo x >>made; {EVERY_OTHER}"'})
    assert "known to be flaky" not in project.run().out
    project.run()
    assert flaky() == {"t": (1, 2)}
    repository.commit()
    outcome = project.run()
    assert outcome.status == 1
    assert "Red, but known to be flaky (1)\n    t: failed 1 of 2, last in run 1" in outcome.out
    assert "[known flaky: failed 1 of 2, last in run 1]" in project.covey("diff").out
    assert covey.flaky(last=2).rows == []


CHANGES = {
    "tracked": "echo 3 >a",
    "mode": "chmod +x a",
    "untracked": "touch new.py",
    "data": "echo {} >data.jsonl",
    "older copy": "touch -t 200001010000 old.py",
    "removed": "rm old.py",
    "ignored": "touch x.so",
    "build": "touch build/bin/new",
}


@pytest.mark.parametrize("change", [*CHANGES, "commit", "variable", "timeout"])
def test_a_fix_is_no_flake(project, repository, monkeypatch, change):
    repository.commit({"covey.toml": f'tasks.t.run = "{EVERY_OTHER}"', "a": "1", ".gitignore": "*.so\nbuild/"})
    for name in ("a", "old.py", "build/bin/old"):
        project.write(name, "2")
    covey.run()
    time.sleep(0.02)  # files' times are coarse
    if change == "commit":
        repository.commit()
    elif change == "variable":
        monkeypatch.setenv("CC", "other")
    elif change != "timeout":
        subprocess.run(CHANGES[change], shell=True, check=True)
    assert covey.run(timeout=50 if change == "timeout" else None).ok
    assert flaky() == {}


def test_an_edit_during_a_run_is_no_flake(project, repository):
    repository.commit({"covey.toml": 'tasks.t.run = "sleep 1.1; test ! -s a"', "a": ""})
    assert covey.run().ok
    assert not covey.run(on_event=lambda _: project.write("a", "edited")).ok
    assert flaky() == {}


def test_a_baseline_is_never_the_run_itself_or_a_dirty_one(project, repository):
    repository.commit({"covey.toml": 'tasks.t.run = "sh a"', "a": "true"})
    project.run()
    repository.commit({"a": "false"})
    project.run()
    assert project.covey("report", "--baseline", "main").status == project.covey("diff", "main").status == 1
    assert "other than run 2" in project.refusal("diff", "HEAD")
    assert "is the run that is to be judged" in project.refusal("run", "--resume", "--baseline", "2")
    repository.commit({"a": "true"})
    project.write("a", "exit 2")
    project.run()
    assert "had changes that were not committed" in project.refusal("run", "--baseline", "HEAD")


def test_a_flaky_case_is_listed_without_its_task_and_can_be_quarantined(project):
    project.write("flaky.txt")
    project.suite("""
        [tasks.t]
        run = "echo 1..2; echo ok a; if test {repeat} = 1; then echo not ok 'b*'; else echo ok 'b*'; fi"
        results.format = "tap"
        rules = [{ when.listed = "flaky.txt", quarantine = true }]
    """)
    assert "Flaky (1)\n    t::b*: failed in 1 of 3 turns" in project.run("--repeat", "3").out
    assert "known to be flaky (1)\n    t::b*:" in project.run().out
    assert covey.diff(project.write("b.jsonl", '{"id": "t", "verdict": "pass"}')).newly_red[0].flaky
    listed = project.covey("flaky", "--known").out
    assert listed == "t::b%2A  # flaky: failed 1 of 3\n"
    project.write("flaky.txt", listed)
    assert project.run().verdicts == {"t": "pass", "t::a": "pass", "t::b*": "quarantined"}


def test_flaky_agrees_with_a_plain_count_over_random_runs(project):
    rng = random.Random(1)
    chances = {f"t[n={n}]": rng.choice([0, 0, 0.05, 0.5, 1]) for n in range(1500)}
    passes = Counter()
    failures = Counter()
    for _ in range(12):
        code = rng.choice("abcd")
        rows = ""
        for id in rng.sample(sorted(chances), 900):
            has_failed = rng.random() < chances[id]
            (failures if has_failed else passes)[id, code] += 1
            verdict = "fail" if has_failed else "pass"
            rows += f'{{"id": "{id}", "verdict": "{verdict}", "attempts": 1, "commit": "c", "code": "{code}"}}\n'
        covey.merge(project.write("r.jsonl", rows))
    expected = {}
    for id in chances:
        if failed := sum(failures[id, code] for code in "abcd" if passes[id, code]):
            expected[id] = failed, failed + sum(passes[id, code] for code in "abcd")
    assert len(expected) > 200
    assert flaky() == expected
    lows = [row.low for row in covey.flaky().rows]
    assert lows == sorted(lows, reverse=True)


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # an example of Newcombe's, 1998


def test_a_server_has_each_users_history_of_each_folder(project, repository, server):
    commit = repository.commit({"covey.toml": f'tasks.t.run = "{EVERY_OTHER}"'})
    owner = server.connect()
    runs = [owner.run(name="nightly") for _ in range(3)]
    assert (runs[0].commit, owner.open_run(commit[:8]).number) == (commit, 3)
    owner.edit(1, name="first")
    assert [(entry.name, entry.verdict) for entry in owner.history("t").entries[:2]] == [
        ("first", "fail"),
        ("nightly", "pass"),
    ]
    assert [(row.failures, row.attempts) for row in owner.flaky().rows] == [(2, 3)]
    assert owner.diff().newly_red[0].flaky.attempts == 2
    owner.share("nightly", "reader", "read")
    assert server.http("reader").get("/api/v1/runs/3/flaky").json() == []
    assert server.connect("reader").flaky().runs == 0
    assert "known flaky" in server.http().get("/api/v1/runs/3/reports/markdown").text
    owner.remove_runs(1)
    os.chdir(project.write("other/covey.toml", 'tasks.t.run = "true"').parent)
    owner.run()
    assert [entry.run for entry in owner.history("t").entries] == [4]
    os.chdir(project.folder)
    assert [entry.run for entry in owner.history("t").entries] == [2, 3]
