"""How much longer a run will take."""

from collections.abc import Mapping


class Estimate:
    """Tasks that history knows count with their earlier time; the others with the mean of their like so far."""

    def __init__(self, expected: Mapping[str, float], slots: int) -> None:
        self._pending = dict(expected)
        self.slots = max(1, slots)
        self._others = 0
        self._seconds_of_others = 0.0

    def ended(self, id: str, seconds: float) -> None:
        if self._pending.pop(id, None) is None:
            self._others += 1
            self._seconds_of_others += seconds

    def seconds_left(self, unfinished: int, running: Mapping[str, float], rate: float) -> float | None:
        """`running` has each running task's seconds so far; `rate` is the tasks that have ended per second."""
        pending = dict(self._pending)
        if not pending:
            return unfinished / rate if rate and self._others >= 10 else None
        left = [max(0.0, seconds - running.get(id, 0.0)) for id, seconds in pending.items()]
        mean = self._seconds_of_others / self._others if self._others else 0.0
        return max(*left, (sum(left) + mean * max(0, unfinished - len(left))) / self.slots)
