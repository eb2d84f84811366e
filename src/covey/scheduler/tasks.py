"""Holds tasks until their needs have ended."""

import heapq
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from covey.model.attempt import Attempt
from covey.model.ids import task_id
from covey.model.matrix import GroupMemo, NeedGroup, groups_of
from covey.model.task import ChildTask, Task
from covey.model.verdict import Verdict
from covey.scheduler.messages import SchedulerConfig
from covey.scheduler.resources import ANYWHERE, Allocation, Requirements


class _Wait(Struct):
    """The tasks that wait for one group."""

    group: NeedGroup
    unknown: int
    """The members from this index on have ended. The last is likely to end last, so it is looked at first."""
    tickets: list[int] = []


class Waiting:
    """Tasks that need the same group wait for it together, so each of its members is looked at once for all."""

    def __init__(self, has_ended: Callable[[int], object]) -> None:
        self._has_ended = has_ended
        self._wait_for = GroupMemo(lambda group: _Wait(group, len(group)))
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


_VERDICTS: list[Verdict | None] = [None, *Verdict]
_CODES = {verdict: code for code, verdict in enumerate(_VERDICTS)}
_POSITION_BITS = 32
_POSITION_MASK = (1 << _POSITION_BITS) - 1


def position_of(ticket: int) -> int:
    """A ticket is a rank and a position in one number, so that the lowest is the most urgent."""
    return ticket & _POSITION_MASK


class TaskEntry(Struct):
    """A task that has been made and has no result yet."""

    position: int
    ticket: int
    task: Task
    attempts: list[Attempt] = []
    grant: Allocation | None = None
    frozen: bool = False
    stop_reason: str = ""
    children: range = range(0)
    open_children: int = 0
    want: Requirements = ANYWHERE
    load: float = 0.0
    """Its share of its line's."""
    seats: list[Allocation] | None = None
    """A gang's grants by rank; `grant` is the first."""
    losses: int = 0
    not_on: frozenset[str] = frozenset()


class Stranded(Struct):
    """Tasks that no worker can take."""

    tickets: list[int] = []
    seconds: float = 0.0


class Added(Struct):
    id: str
    parent: int
    needs: list[int]


class TaskTable:
    def __init__(self, assignment: SchedulerConfig) -> None:
        self.work = assignment.work
        self.max_failures = assignment.max_failures
        self.expected = assignment.expected
        self.patience = assignment.patience
        self._order = enumerate(assignment.order)
        self._verdicts = bytearray(max(self.work.matrix.extent, max(assignment.earlier, default=-1) + 1))
        for position, verdict in assignment.earlier.items():
            self._verdicts[position] = _CODES[verdict]
        self.jobs: dict[int, TaskEntry] = {}
        self.running: dict[int, TaskEntry] = {}
        self.added: dict[int, Added] = {}
        self.woken: list[int] = []
        """A heap of tickets to look at again."""
        self.queues: dict[Requirements, list[int]] = {}
        """Heaps of the tickets that wait for room."""
        self.queued = 0
        self.unseated: list[tuple[int, int]] = []
        """The position and rank of each member that waits for a new worker."""
        self.stranded: dict[Requirements, Stranded] = {}
        self.given_up: set[Requirements] = set()
        self.waiting = Waiting(self._verdicts.__getitem__)
        self.not_passed = GroupMemo(self._not_passed)
        """For a group of needs that has ended, it gives the red ones, and those that are skip or xfail."""
        self.held: set[int] = set()
        self.set_aside: list[int] = []
        """Tickets that came up while their tasks were held."""
        self.unfinished = len(self.work.matrix.positions()) - sum(
            at < self.work.matrix.extent for at in assignment.earlier
        )
        self.failures = assignment.failures
        self.paused = self.suspended = False
        self.stop_reason = ""

    def verdict(self, position: int) -> Verdict | None:
        return _VERDICTS[self._verdicts[position]]

    def id(self, position: int) -> str:
        return self.added[position].id if position in self.added else task_id(*self.work.matrix.at(position))

    def needs(self, position: int) -> Sequence[int]:
        return self.added[position].needs if position in self.added else self.work.needs(position)

    def _not_passed(self, group: NeedGroup) -> tuple[list[int], list[int]]:
        red = []
        excused = []
        for need in group:
            verdict = self.verdict(need)
            if verdict in (Verdict.SKIP, Verdict.XFAIL):
                excused.append(need)
            elif verdict and verdict.red:
                red.append(need)
        return red, excused

    def next_ticket(self) -> int | None:
        if self.woken:
            return heapq.heappop(self.woken)
        for rank, position in self._order:
            return rank << _POSITION_BITS | position
        return None

    def job(self, ticket: int) -> TaskEntry:
        if not (job := self.jobs.get(position := position_of(ticket))):
            job = self.jobs[position] = TaskEntry(position, ticket, self.work.task(position))
        return job

    def enqueue(self, job: TaskEntry) -> None:
        heapq.heappush(self.queues.setdefault(job.want, []), job.ticket)
        self.queued += 1

    def first_queued(self, is_of_interest: Callable[[Requirements], bool]) -> TaskEntry | None:
        tickets = [queue[0] for want, queue in self.queues.items() if is_of_interest(want)]
        return self.job(min(tickets)) if tickets else None

    def dequeue(self, first: TaskEntry) -> list[int]:
        """Returns what is left of its queue."""
        heapq.heappop(queue := self.queues[first.want])
        self.queued -= 1
        if not queue:
            del self.queues[first.want]
        return queue

    def run_again(self, job: TaskEntry) -> None:
        """Its last attempt does not count."""
        last = job.attempts[-1]
        if not last.lost:
            last.lost = True
            last.reason = f"on {last.worker}: {last.reason}"
        job.losses += 1
        heapq.heappush(self.woken, job.ticket)

    def strand(self, job: TaskEntry) -> None:
        self.stranded.setdefault(job.want, Stranded()).tickets.append(job.ticket)
        if not job.attempts and job.position not in self.added:
            del self.jobs[job.position]  # there may be a million

    def unstrand(self, has_hope: Callable[[Requirements], bool]) -> None:
        self.given_up -= {*filter(has_hope, self.given_up)}
        for want in [*filter(has_hope, self.stranded)]:
            self._wake(self.stranded.pop(want).tickets)

    def wait_for_workers(self, seconds: float) -> None:
        for want, stranded in [] if self.paused or self.suspended else [*self.stranded.items()]:
            stranded.seconds += seconds
            if stranded.seconds >= self.patience:
                self.given_up.add(want)
                self._wake(self.stranded.pop(want).tickets)

    def _wake(self, tickets: list[int]) -> None:
        self.woken += tickets
        heapq.heapify(self.woken)

    def record(self, position: int, verdict: Verdict) -> None:
        self._verdicts[position] = _CODES[verdict]
        self.unfinished -= 1
        self.jobs.pop(position, None)
        if position in self.waiting.by_need:
            for ticket in self.waiting.released_by(position):
                heapq.heappush(self.woken, ticket)

    def add_children(self, parent: TaskEntry, children: Sequence[ChildTask]) -> None:
        """They take their parent's rank, so that a started tree is finished first."""
        first = len(self._verdicts)
        self._verdicts += bytes(len(children))
        self.unfinished += len(children)
        parent.children = range(first, len(self._verdicts))
        parent.open_children = len(children)
        for position, child in zip(parent.children, children, strict=True):
            ticket = parent.ticket - parent.position + position
            self.added[position] = Added(child.task.id, parent.position, [first + index for index in child.needs])
            self.jobs[position] = TaskEntry(position, ticket, child.task)
            heapq.heappush(self.woken, ticket)
        if parent.position in self.held:
            self.held.update(parent.children)

    def subtree(self, positions: Sequence[int]) -> Iterator[int]:
        """The unfinished ones of these and their descendants."""
        pending = list(positions)
        seen = set()
        for position in pending:
            if position not in seen and not self._verdicts[position]:
                seen.add(position)
                pending += self.jobs[position].children if position in self.jobs else ()
                yield position

    def reconsider(self) -> None:
        """Has every queued and held task looked at again."""
        self._wake([*self.set_aside, *(ticket for queue in self.queues.values() for ticket in queue)])
        self.set_aside = []
        self.queues = {}
        self.queued = 0
