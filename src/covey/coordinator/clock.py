"""Keeps the times of a run's attempts in line with each other when the wall clock is set during it."""

import time

from covey.model.attempt import Attempt

_LEAST_STEP = 1.0


class RunClock:
    """The wall clock as it would read if nobody had set it since the run began."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def correct(self, attempt: Attempt) -> None:
        """Takes a step of the wall clock out of the times of an attempt that has just ended."""
        now = time.monotonic() + self._offset
        step = time.time() - now
        if abs(step) < _LEAST_STEP or attempt.cached:
            return
        for each in (attempt, *(member.attempt for member in attempt.members)):
            # A time may have been read before the step or after it, and the likelier of the two counts.
            likely = now - each.seconds
            each.started = _nearest(likely, each.started, each.started - step)
            for phase in each.phases:
                phase.started = _nearest(each.started + each.seconds / 2, phase.started, phase.started - step)


def _nearest(target: float, *candidates: float) -> float:
    return min(candidates, key=lambda candidate: abs(candidate - target))
