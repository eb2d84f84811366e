"""How the server sees a run to its end, in fake time."""

import pytest
from support.stand_in_jobs import TASKS

import covey
from covey.model.control import ControlRequest, Status
from covey.model.task import Resources
from covey.model.worker import Worker
from covey.protocol.fair_share import DemandUpdate, ResourceRequest, ResourcesGranted
from covey.server import job_protocol as j
from covey.server.errors import Conflict, RequestError
from covey.server.index import RunIndex
from covey.server.runs import RunSupervisor

PAUSE = ControlRequest("pause")
STOP = ControlRequest("stop", reason="enough")
CLUSTER_LOST = j.ClusterUnreachable("no scheduler")


@pytest.fixture
def run(simulated):
    """The number of a run whose job reads its mailbox."""
    number = simulated.submit()
    simulated.job.send(j.RunReady())
    return number


def test_a_run_is_listed_only_once_its_job_has_accepted_it(simulated):
    submission = simulated.begin_submission()
    assert simulated.listed() == []
    simulated.job.accept()
    assert simulated.listed() == [submission.result().number]


def test_a_submission_that_is_repeated_before_its_answer_gets_the_same_run(simulated):
    submissions = [simulated.begin_submission(key="the same key") for _ in range(2)]
    simulated.job.accept()
    assert [submission.result().number for submission in submissions] == [1, 1]
    assert len(simulated.jobs) == 1


def test_a_submission_that_its_job_refuses_leaves_no_run(simulated):
    submission = simulated.begin_submission()
    simulated.job.send(j.JobFailed("too many tasks", 413))
    assert (str(submission.exception()), submission.exception().status) == ("too many tasks", 413)
    assert not simulated.operations.index.numbers(simulated.owner.id)
    assert not simulated.operations.runs.active


def test_a_finished_run_has_the_counts_of_its_store(simulated, run):
    simulated.job.finish()
    summary = simulated.summary(run)
    assert (summary.state, summary.counts, summary.problem) == ("finished", {"pass": TASKS}, "")


def test_a_run_is_not_green_because_its_job_says_so(simulated, run):
    simulated.job.report_progress(passed=TASKS)
    simulated.job.send(j.JobDone())
    assert simulated.summary(run).counts == {"cancelled": TASKS}


def test_a_crashed_job_is_replaced_by_one_that_resumes_the_run(simulated, run):
    simulated.job.crash()
    first, second = (job.received[0] for job in simulated.jobs)
    assert (first.number, first.limits) == (run, simulated.config.limits)
    assert (second.number, second.limits) == (run, None)


def test_three_crashes_without_progress_end_the_run(simulated, run):
    for _ in range(3):
        assert simulated.summary(run).state == "running"
        simulated.job.crash()
    assert simulated.summary(run).state == "stopped"
    assert "has crashed 3 times" in simulated.summary(run).problem
    assert len(simulated.jobs) == 3


def test_crashes_with_progress_between_them_do_not_add_up(simulated, run):
    for passed in range(1, 6):
        simulated.job.report_progress(passed)
        simulated.job.crash()
    assert simulated.summary(run).state == "running"


def test_a_job_that_fails_ends_the_run_with_its_reason(simulated, run):
    simulated.job.send(j.JobFailed("the suite is wrong", 400))
    assert (simulated.summary(run).state, simulated.summary(run).problem) == ("stopped", "the suite is wrong")
    assert len(simulated.jobs) == 1


def test_a_run_ends_even_if_the_server_meets_a_fault_of_its_own(simulated, run, monkeypatch, capsys):
    async def faulty(*_):
        raise KeyError("unforeseen")

    monkeypatch.setattr(RunSupervisor, "_run_job", faulty)
    simulated.restart()
    summary = simulated.summary(run)
    assert not simulated.operations.runs.active
    assert (summary.state, summary.counts) == ("stopped", {"cancelled": TASKS})
    assert "a fault of its own" in summary.problem
    assert "KeyError: 'unforeseen'" in capsys.readouterr().err


def test_a_lost_cluster_is_tried_again_after_two_seconds(simulated, clock, run):
    simulated.job.send(CLUSTER_LOST)
    clock.advance(1.8)
    assert len(simulated.jobs) == 1
    clock.advance(0.2)
    assert len(simulated.jobs) == 2


def test_a_run_waits_for_its_cluster_however_long_and_logs_that_once(simulated, clock, run, capsys):
    for _ in range(20):
        simulated.job.send(CLUSTER_LOST)
        clock.advance(2)
    assert (simulated.summary(run).state, simulated.summary(run).problem) == ("running", "no scheduler")
    assert capsys.readouterr().err == f"covey: run {run} waits: no scheduler\n"


def test_a_run_waits_no_more_once_a_job_is_ready(simulated, clock, run):
    simulated.job.send(CLUSTER_LOST)
    clock.advance(2)
    simulated.job.send(j.RunReady())
    assert simulated.summary(run).problem == ""


def test_a_run_waits_while_no_process_can_start(simulated, clock, run):
    simulated.can_start_jobs = False
    simulated.job.crash()
    clock.advance(60)
    assert simulated.summary(run).problem.startswith("the server cannot start a process: ")
    simulated.can_start_jobs = True
    clock.advance(2)
    simulated.job.finish()
    assert simulated.summary(run).state == "finished"


def test_a_run_ends_once_a_full_disk_has_space_for_that(simulated, clock, run, monkeypatch):
    def full(*_):
        raise covey.RunError("the disk is full")

    with monkeypatch.context() as patches:
        patches.setattr(RunIndex, "end", full)
        simulated.job.finish()
        clock.advance(60)
        assert (simulated.summary(run).state, simulated.summary(run).problem) == ("running", "the disk is full")
    clock.advance(2)
    assert simulated.summary(run).state == "finished"


def test_a_job_that_does_not_end_is_killed_after_fifteen_seconds(simulated, clock, run):
    simulated.job.hangs = True
    simulated.job.finish()
    clock.advance(14.5)
    assert not simulated.job.was_killed
    clock.advance(1)
    assert simulated.job.was_killed
    assert simulated.summary(run).state == "finished"


def test_the_cores_of_a_crashed_job_go_to_a_waiting_run(simulated):
    worker = Worker("w", Resources(cpus=1), address="w")
    for user in (simulated.owner, simulated.other):
        simulated.submit(user)
        simulated.job.send(DemandUpdate([worker], {}, [ResourceRequest(1, Resources())]))
    holder, waiting = simulated.jobs
    assert simulated.operations.cpus_held() == {"owner": 1, "other": 0, "admin": 0}
    holder.crash()
    assert simulated.operations.cpus_held() == {"owner": 0, "other": 1, "admin": 0}
    assert isinstance(waiting.received[-1], ResourcesGranted)


def test_a_restarted_server_resumes_only_the_unfinished_runs(simulated, run):
    simulated.finished_run()
    simulated.restart()
    assert [job.received[0].number for job in simulated.jobs if not job.has_ended] == [run]


def test_the_run_of_a_removed_user_is_stopped(simulated, clock, run):
    simulated.operations.accounts.remove("owner")
    clock.advance(10)
    assert simulated.mailbox == [ControlRequest("stop", reason="its owner was removed")]


# Pauses and stops


def test_a_stop_ends_a_run_that_waits_for_its_cluster(simulated, clock, run):
    simulated.job.send(CLUSTER_LOST)
    simulated.control(run, STOP)
    clock.advance(2)
    summary = simulated.summary(run)
    assert (summary.state, summary.stop_reason, summary.problem) == ("stopped", "enough", "")
    assert len(simulated.jobs) == 1


def test_a_stop_holds_if_the_job_that_took_it_loses_its_cluster(simulated, run):
    simulated.control(run, STOP)
    simulated.job.send(CLUSTER_LOST)
    assert (simulated.summary(run).state, simulated.summary(run).stop_reason) == ("stopped", "enough")


def test_a_stop_ends_a_job_that_has_no_mailbox_yet(simulated):
    number = simulated.submit()
    simulated.control(number, STOP)
    assert simulated.job.has_ended
    assert simulated.summary(number).stop_reason == "enough"


@pytest.mark.parametrize(
    ("requests", "pending"),
    [
        ([PAUSE], [PAUSE]),
        ([PAUSE, ControlRequest("unpause")], []),
        ([ControlRequest("stop", ["a"]), PAUSE, ControlRequest("unpause")], [ControlRequest("stop", ["a"])]),
    ],
)
def test_the_job_after_a_restart_gets_the_requests_that_still_hold(simulated, run, requests, pending):
    for request in requests:
        simulated.control(run, request)
    simulated.restart()
    simulated.job.send(j.RunReady())
    assert simulated.job.received[-1] == j.PendingRequests(pending)


def test_a_request_that_the_run_refuses_does_not_hold(simulated, run):
    simulated.reply_error = "no task matches"
    with pytest.raises(RequestError, match="no task matches"):
        simulated.control(run, ControlRequest("stop", ["nothing"]))
    assert simulated.operations.index.control_requests(run) == []


def test_a_run_that_is_over_cannot_be_paused(simulated):
    with pytest.raises(Conflict, match="nothing to pause: run 1 is over"):
        simulated.control(simulated.finished_run(), PAUSE)


# The status


def test_a_request_for_the_status_waits_for_the_mailbox(simulated, clock):
    number = simulated.submit()
    status = clock.start(simulated.operations.control_run(simulated.owner, number, ControlRequest("status")))
    clock.advance(19)
    simulated.job.send(j.RunReady())
    assert status.result() == Status(number, unfinished=1)


def test_the_server_gives_the_status_itself_after_twenty_seconds_without_a_mailbox(simulated, clock):
    number = simulated.submit()
    began = clock.now
    assert simulated.control(number, ControlRequest("status")) == Status(number, unfinished=TASKS)
    assert 20 < clock.now - began < 21


def cached_status(simulated, run):
    return simulated.clock.call(simulated.operations.runs.cached_status, simulated.entry(run))


def test_a_page_gets_the_last_status_and_never_waits_for_the_next(simulated, clock, run):
    assert cached_status(simulated, run) == Status(run)
    clock.advance(1)
    assert cached_status(simulated, run).unfinished == 1
    assert cached_status(simulated, run).unfinished == 2


@pytest.mark.parametrize(("reply_seconds", "lifetime"), [(0, 1), (0.5, 10)])
def test_pages_ask_a_run_for_its_status_the_less_often_the_slower_it_is(simulated, clock, run, reply_seconds, lifetime):
    simulated.reply_seconds = reply_seconds
    began = clock.now
    while clock.now < began + 2.5 * lifetime:
        cached_status(simulated, run)
    assert len(simulated.mailbox) == 3


def test_a_run_that_is_slow_to_start_is_then_asked_as_often_as_any(simulated, clock):
    run = simulated.submit()
    cached_status(simulated, run)
    clock.advance(3)
    simulated.job.send(j.RunReady())
    clock.advance(1.5)
    cached_status(simulated, run)
    assert len(simulated.mailbox) == 2


def test_a_pause_drops_the_cached_status(simulated, run):
    cached_status(simulated, run)
    simulated.control(run, PAUSE)
    assert cached_status(simulated, run) == Status(run)
    assert cached_status(simulated, run).unfinished == 3
