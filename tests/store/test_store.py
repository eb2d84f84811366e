"""Nothing stored is lost, damaged or misread."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import time

import pytest
from support import COVEY, REPOSITORY, missing, read_entries, require, wait_until

import covey
from covey.store import database
from covey.store.mailbox import answer_requests

STORES = REPOSITORY / "tests/stores"


def sql(statement):
    with contextlib.closing(sqlite3.connect(".covey/store.sqlite", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def stuck_run(project):
    """The process of a run of which three tasks have passed, and the fourth never ends."""
    project.write("r.xml", "an earlier run's green report")
    command = "echo {n}; test {n} != 4 || sleep 99"
    process = project.start("run", "--junit", "r.xml", "-j1", "-a", "n=1..5", "--", command)
    project.wait_for("sleep")
    wait_until(lambda: covey.open_run().counts == {"pass": 3})
    yield process
    if process.poll() is None:
        kill(project, process)


def kill(project, process):
    process.kill()
    project.finish(process)


def test_the_report_of_a_run_that_goes_on_is_not_green(project, stuck_run):
    report = project.covey("report")
    assert report.status == 1
    assert "is still running" in report.out


def test_a_kill_keeps_what_ended_before_it(project, stuck_run):
    kill(project, stuck_run)
    run = covey.open_run()
    assert (run.state, run.counts, run.ok) == ("died", {"pass": 3, "cancelled": 2}, False)
    assert [result.stdout for result in run.results()] == [b"1\n", b"2\n", b"3\n", b"", b""]


def test_a_kill_leaves_no_earlier_runs_report(project, stuck_run):
    kill(project, stuck_run)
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
    assert passed
    assert all(result.stdout == f"{result.axes['n']}\n".encode() for result in passed)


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
    sql(f"PRAGMA user_version = {len(database.STEPS) + 1}")
    before = snapshot(project.folder)
    outcome = project.covey(*arguments)
    assert outcome.status == 3
    assert "from a newer covey" in outcome.err
    assert snapshot(project.folder) == before


def test_a_damaged_store_is_named_and_left(project):
    project.write(".covey/store.sqlite", "not a database" * 100)
    outcome = project.covey("run", "--", "true")
    assert outcome.status == 3
    assert "is damaged" in outcome.err
    assert (project / ".covey/store.sqlite").read_text() == "not a database" * 100


@pytest.fixture(params=range(1, len(database.STEPS) + 1))
def released(request, project):
    """The folder of a store of each released format, of which `state` is a copy."""
    shutil.copytree(STORES / f"format-{request.param}", "state")
    return STORES / f"format-{request.param}"


def test_a_released_store_gives_the_report_that_it_gave_then(released):
    covey.write_json(covey.open_run(1, state="state"), "now.jsonl")
    now = read_entries("now.jsonl")
    then = read_entries(released / "report.jsonl")
    assert list(now) == list(then)
    assert all(now[id].items() >= then[id].items() for id in then)


def test_a_released_store_has_its_files_attempts_diffs_and_metrics(released):
    run = covey.open_run(1, state="state")
    assert run.result("kept").read_file("file") == b"kept\n"
    assert run.result("flaky").attempt(1).stderr == b"first\n"
    assert b"+other" in run.result("differs").diff
    assert run.result("tree/child").metrics == {"loss": 0.5, "phase.a": 1}


def test_show_and_report_read_a_released_store(project, released):
    assert "reproduce: " in project.covey("show", "--state", "state", "differs").out
    assert project.covey("report", "--state", "state", "--html", "r.html", "--trace", "r.json").status == 1


def test_the_run_of_a_released_store_is_resumed(project, released):
    shutil.copy(STORES / "covey.toml", ".")
    assert project.run("--state", "state", "--resume").verdicts["never[cc=gcc,seed=1]"] == "pass"


def test_a_migration_happens_whole_or_not_at_all(project):
    project.run("--", "echo hi")
    released = list(database.STEPS)
    broken = database.STORE._replace(steps=[*released, ["ALTER TABLE runs ADD added", "NOT SQL"]])
    sound = database.STORE._replace(steps=[*released, ["ALTER TABLE runs ADD added"]])
    with pytest.raises(covey.RunError):
        database.Database(".covey", schema=broken)
    assert sql("PRAGMA user_version") == [(len(released),)]
    assert covey.Run(database.Database(".covey", schema=sound), 1).result("cmd").stdout == b"hi\n"
    assert sql("PRAGMA user_version") == [(len(released) + 1,)]


def test_a_store_that_stays_locked_points_to_state(project, monkeypatch):
    project.run("--", "true")
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.1)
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
    assert outcome.returncode == 3
    assert "the disk is full" in outcome.stderr
    assert "passed" not in outcome.stdout


def test_a_store_that_a_task_removes_is_exit_3(project):
    outcome = project.covey("run", "--", "rm -r .covey")
    assert outcome.status == 3
    assert "removed while in use" in outcome.err


def test_state_goes_where_it_is_told(project, monkeypatch):
    monkeypatch.setenv("COVEY_STATE", "by-variable")
    project.run("--", "true")
    assert "covey show --state by-flag ID" in project.run("--state", "by-flag", "--", "false").out
    assert (project.covey("report").status, project.covey("report", "--state", "by-flag").status) == (0, 1)
    assert not (project / ".covey").exists()


def test_a_store_among_the_users_files_does_not_hide_them_from_git(project):
    project.write("file")
    project.run("--state", ".", "--", "true")
    assert not (project / ".gitignore").exists()


def test_a_failure_while_a_request_is_carried_out_is_not_swallowed(tmp_path):
    (tmp_path / "request-1").write_bytes(b"stop")

    def answer(_request, _send):
        os.close(-1)

    with pytest.raises(OSError, match="Bad file descriptor"):
        answer_requests(str(tmp_path), answer)
