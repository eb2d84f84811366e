"""The log of the scheduler's events and instructions."""

import re

import pytest

import covey

SUITE = """
[tasks]
a = { run = "true", env = { TOKEN = "a secret" } }
b = { run = "exit 1", needs = "a" }
"""
BREAKS = """
[tasks]
a = { run = "true" }
b = { run = "rm -rf .covey/files; touch .covey/files {out}/f", needs = "a" }
"""


def test_covey_debug_prints_each_event_and_its_instructions(project, monkeypatch):
    monkeypatch.setenv("COVEY_DEBUG", "1")
    names = re.findall(r"(?m)^covey: scheduler: .{12} (\w+)\(", project.suite(SUITE).run().err)
    after_a = ["AttemptEnded", "RecordResult", "StartAttempt"]
    assert names == ["WorkerAdded", "RunOpened", "StartAttempt", *after_a, "AttemptEnded", "RecordResult", "EndRun"]


def test_the_log_has_no_command_and_no_variable(project, monkeypatch):
    monkeypatch.setenv("COVEY_DEBUG", "1")
    assert not re.search("secret|exit 1", project.suite(SUITE).run().err)


def test_a_run_that_ends_well_or_red_leaves_no_log(project):
    assert project.suite(SUITE).run().err == ""
    assert not (project / ".covey/logs").exists()


def test_a_run_that_breaks_leaves_its_last_events_and_says_where(project):
    outcome = project.suite(BREAKS).run()
    assert outcome.status == 3
    assert "the scheduler's last events are in .covey/logs/1.log" in outcome.out
    assert "StartAttempt(slot=0, position=1, task=Task(id='b')" in (project / ".covey/logs/1.log").read_text()


def test_the_event_that_the_scheduler_fails_on_is_the_last_in_the_log(project, monkeypatch):
    monkeypatch.setattr("covey.scheduler.results.TaskFinalizer.finish", lambda *_: 1 / 0)
    project.suite(SUITE)
    with pytest.raises(ZeroDivisionError):
        covey.run()
    assert " AttemptEnded(position=0," in (project / ".covey/logs/1.log").read_text().splitlines()[-1]


def test_the_log_goes_with_its_run(project):
    project.suite(BREAKS).run()
    (project / ".covey/files").unlink()
    assert project.covey("rm", "1").status == 0
    assert not (project / ".covey/logs/1.log").exists()
