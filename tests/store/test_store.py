"""Nothing stored is lost, damaged or misread."""

import contextlib
import shutil
import sqlite3
import subprocess
import time

import pytest
from support import COVEY, REPOSITORY, missing, read_entries, require, wait_until

import covey
from covey.store import database, schema

STORES = REPOSITORY / "tests/stores"


def sql(statement):
    with contextlib.closing(sqlite3.connect(".covey/store.sqlite", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_kill_keeps_what_ended_before_it(project):
    project.write("r.xml", "an earlier run's green report")
    process = project.start(
        "run", "--junit", "r.xml", "-j1", "-a", "n=1..5", "--", "echo {n}; test {n} != 4 || sleep 99"
    )
    project.wait_for("sleep")
    wait_until(lambda: covey.open_run().counts == {"pass": 3})
    running = project.covey("report")
    assert running.status == 1 and "is still running" in running.out
    process.kill()
    project.finish(process)
    run = covey.open_run()
    assert (run.state, run.counts, run.ok) == ("died", {"pass": 3, "cancelled": 2}, False)
    assert [result.stdout for result in run.results()] == [b"1\n", b"2\n", b"3\n", b"", b""]
    assert (project / "r.xml").read_text() == ""


@pytest.mark.slow
def test_kills_at_any_moment_never_damage_the_store(project):
    for moment in range(12):
        process = project.start("run", "-a", "n=1..100000", "--", "echo", "{n}")
        assert process.stdout.readline().startswith(b"Run ")
        time.sleep(moment * 0.083)
        process.kill()
        project.finish(process)
        assert sql("PRAGMA integrity_check") == [("ok",)]
    passed = [result for run in covey.list_runs()[-3:] for result in run.results() if result.verdict == "pass"]
    assert passed and all(result.stdout == f"{result.axes['n']}\n".encode() for result in passed)


def test_two_runs_and_a_report_share_a_new_store(project):
    runs = [project.start("run", "-a", "n=1..500", "--", "echo", "{n}") for _ in range(2)]
    while any(run.poll() is None for run in runs):
        report = project.covey("report", "--json", "-")
        assert report.status in (0, 1) or "there is no run" in report.err
    assert [project.finish(run).status for run in runs] == [0, 0]
    assert [run.counts for run in covey.list_runs()] == [{"pass": 500}] * 2


@pytest.mark.parametrize("arguments", [["run", "--", "touch ran"], ["report"], ["runs"], ["show", "cmd"]])
def test_a_newer_store_is_refused_untouched(project, arguments):
    project.run("--", "true")
    sql(f"PRAGMA user_version = {len(schema.STEPS) + 1}")
    before = snapshot(project.folder)
    outcome = project.covey(*arguments)
    assert outcome.status == 3 and "from a newer covey" in outcome.err
    assert snapshot(project.folder) == before


def test_a_damaged_store_is_named_and_left(project):
    project.write(".covey/store.sqlite", "not a database" * 100)
    outcome = project.covey("run", "--", "true")
    assert outcome.status == 3 and "is damaged" in outcome.err
    assert (project / ".covey/store.sqlite").read_text() == "not a database" * 100


@pytest.mark.parametrize("version", range(1, len(schema.STEPS) + 1))
def test_a_store_of_each_format_opens_whole(project, version):
    shutil.copytree(STORES / f"format-{version}", "state")
    run = covey.open_run(1, state="state")
    covey.write_json(run, "now.jsonl")
    now, then = read_entries("now.jsonl"), read_entries(STORES / f"format-{version}/report.jsonl")
    assert list(now) == list(then) and all(now[id].items() >= then[id].items() for id in then)
    assert run.result("kept").read_file("file") == b"kept\n"
    assert run.result("flaky").attempt(1).stderr == b"first\n"
    assert b"+other" in run.result("differs").diff
    assert run.result("tree/child").metrics == {"loss": 0.5, "phase.a": 1}
    assert "reproduce: " in project.covey("show", "--state", "state", "differs").out
    assert project.covey("report", "--state", "state", "--html", "r.html", "--trace", "r.json").status == 1
    shutil.copy(STORES / "covey.toml", ".")
    assert project.run("--state", "state", "--resume").verdicts["never[cc=gcc,seed=1]"] == "pass"


def test_a_migration_happens_whole_or_not_at_all(project):
    project.run("--", "echo hi")
    released = list(schema.STEPS)
    broken, sound = (
        schema.STORE._replace(steps=[*released, ["ALTER TABLE runs ADD added", *more]]) for more in (["NOT SQL"], [])
    )
    with pytest.raises(covey.RunError):
        database.Database(".covey", layout=broken)
    assert sql("PRAGMA user_version") == [(len(released),)]
    assert covey.Run(database.Database(".covey", layout=sound), 1).result("cmd").stdout == b"hi\n"
    assert sql("PRAGMA user_version") == [(len(released) + 1,)]


def test_a_store_that_stays_locked_points_to_state(project, monkeypatch):
    project.run("--", "true")
    monkeypatch.setattr(database, "LOCK_WAIT", 0.1)
    with contextlib.closing(sqlite3.connect(".covey/store.sqlite", isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.raises(covey.RunError, match=r"stays locked.*--state"):
            covey.run(covey.Suite().task("t", run="true"))


@pytest.mark.parametrize("script", ["head -c 100000 /dev/urandom", "head -c 100000 /dev/urandom >{out}/f"])
def test_a_full_disk_is_exit_3(project, script):
    require("unshare")
    (project / "small").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none small && exec "$@"', "sh"]
    if subprocess.call([*mounted, "true"], stderr=subprocess.DEVNULL):
        missing("a mount namespace")
    command = [*mounted, *COVEY, "run", "--state", "small", "-a", "n=1..50", "--", script]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 3 and "the disk is full" in outcome.stderr
    assert "passed" not in outcome.stdout


def test_a_store_that_a_task_removes_is_exit_3(project):
    outcome = project.covey("run", "--", "rm -r .covey")
    assert outcome.status == 3 and "removed while in use" in outcome.err


def test_state_goes_where_it_is_told(project, monkeypatch):
    monkeypatch.setenv("COVEY_STATE", "by-variable")
    project.run("--", "true")
    assert "covey show --state by-flag ID" in project.run("--state", "by-flag", "--", "false").out
    assert (project.covey("report").status, project.covey("report", "--state", "by-flag").status) == (0, 1)
    assert not (project / ".covey").exists()
    project.run("--state", ".", "--", "true")
    assert not (project / ".gitignore").exists()
