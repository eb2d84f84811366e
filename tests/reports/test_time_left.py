"""The estimate of the time that a run has left."""

from support import COVEY, Terminal

from covey.reports.live import TimeEstimate


def test_the_estimate_follows_history_and_progress():
    estimate = TimeEstimate({"long": 100, "a": 30, "b": 30}, slots=2)
    assert estimate.seconds_left(3, {"long": 10, "a": 10}, rate=0) == 90
    estimate.ended("long", 10)
    estimate.ended("unknown", 5)
    assert estimate.seconds_left(12, {}, rate=1) == (60 + 10 * 5) / 2


def test_the_bar_shows_the_time_left(project):
    project.run("-j1", "-a", "n=1,2", "--", "sleep 1")
    with Terminal([*COVEY, "run", "-j1", "-a", "n=1,2", "--", "sleep 99"]) as terminal:
        terminal.wait_for(b"s left")
        terminal.type(b"\x03")
        assert terminal.wait() == 130
