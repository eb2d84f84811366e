"""Holds tasks until their needs have ended."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from covey.model.needs import Group, PerGroup, groups_of


class _Wait(Struct):
    """The tasks that wait for one group."""

    group: Group
    unknown: int
    """The members from this index on have ended. The last is likely to end last, so it is looked at first."""
    tickets: list[int] = []


class Waiting:
    """Tasks that need the same group wait for it together, so each of its members is looked at once for all."""

    def __init__(self, has_ended: Callable[[int], object]) -> None:
        self._has_ended = has_ended
        self._wait_for = PerGroup(lambda group: _Wait(group, len(group)))
        self.by_need: dict[int, list[_Wait]] = {}
        """Each wait is filed under one member that has not ended."""

    def holds(self, ticket: int, needs: Sequence[int]) -> bool:
        """Keeps the ticket if one of the needs has not ended, and says so."""
        for group in reversed(groups_of(needs)):
            wait = self._wait_for(group)
            if wait.tickets or self._file(wait):
                wait.tickets.append(ticket)
                return True
        return False

    def released_by(self, position: int) -> list[int]:
        """Returns the tickets that waited for a group of which this task was the last to end."""
        released = []
        for wait in self.by_need.pop(position, ()):
            if not self._file(wait):
                released += wait.tickets
                wait.tickets = []
        return released

    def _file(self, wait: _Wait) -> bool:
        """Returns False if all of the group has ended."""
        while wait.unknown and self._has_ended(wait.group[wait.unknown - 1]):
            wait.unknown -= 1
        if wait.unknown:
            self.by_need.setdefault(wait.group[wait.unknown - 1], []).append(wait)
        return bool(wait.unknown)
