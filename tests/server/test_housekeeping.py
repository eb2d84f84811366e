"""Which runs and journals a server keeps, in fake time."""

from pathlib import Path

from support.stand_in_jobs import DAY

from covey.store.run import run_numbers

HOUR = 3600


def stored(simulated):
    return run_numbers(simulated.state.store(simulated.owner.id))


def sweep_after(clock, seconds):
    clock.skip(seconds)
    clock.advance(2)


def test_the_oldest_run_goes_when_one_too_many_has_ended(simulated, clock):
    simulated.config.retention.runs = 2
    for _ in range(3):
        simulated.finished_run()
    clock.advance(1)
    assert simulated.listed() == stored(simulated) == [2, 3]


def test_each_user_keeps_as_many_runs(simulated, clock):
    simulated.config.retention.runs = 1
    for user in (simulated.other, simulated.owner, simulated.owner):
        simulated.finished_run(user)
    clock.advance(1)
    assert simulated.listed() == [1, 3]


def test_a_run_goes_within_an_hour_after_its_time_is_up(simulated, clock):
    simulated.finished_run()
    sweep_after(clock, 90 * DAY - 60)
    assert simulated.listed() == [1]
    sweep_after(clock, HOUR)
    assert simulated.listed() == stored(simulated) == []


def test_a_run_that_goes_on_stays_however_old(simulated, clock):
    simulated.submit()
    sweep_after(clock, 100 * DAY)
    assert simulated.listed() == stored(simulated) == [1]


def test_a_new_server_removes_a_run_whose_removal_was_cut_short(simulated):
    simulated.operations.index.remove(simulated.finished_run())
    assert stored(simulated) == [1]
    simulated.restart()
    assert stored(simulated) == []


def test_only_the_journal_of_an_ended_run_goes(simulated, clock):
    journals = [Path(simulated.state.journal_path(run)) for run in (simulated.finished_run(), simulated.submit())]
    for journal in journals:
        journal.touch()
    sweep_after(clock, HOUR)
    assert [journal.exists() for journal in journals] == [False, True]
