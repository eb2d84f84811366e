"""Where each task of the run stands. A task that has not been looked at costs one byte."""

import heapq
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from covey.dispatch.messages import Assignment
from covey.dispatch.pool import ANYWHERE, Grant, Want
from covey.dispatch.waiting import Waiting
from covey.model.attempt import Attempt
from covey.model.ids import task_id
from covey.model.needs import Group, PerGroup
from covey.model.task import Child, Task
from covey.model.verdict import Verdict

_VERDICTS: list[Verdict | None] = [None, *Verdict]
_CODES = {verdict: code for code, verdict in enumerate(_VERDICTS)}
_POSITION_BITS = 32
_POSITION_MASK = (1 << _POSITION_BITS) - 1


def position_of(ticket: int) -> int:
    """A ticket is a rank and a position in one number, so that the lowest is the most urgent."""
    return ticket & _POSITION_MASK


class Job(Struct):
    """A task that has been made and has no result yet."""

    position: int
    ticket: int
    task: Task
    attempts: list[Attempt] = []
    grant: Grant | None = None
    frozen: bool = False
    stop_reason: str = ""
    children: range = range(0)
    open_children: int = 0
    want: Want = ANYWHERE
    load: float = 0.0
    """Its share of its line's."""
    seats: list[Grant] | None = None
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


class Board:
    def __init__(self, assignment: Assignment) -> None:
        self.work, self.max_failures = assignment.work, assignment.max_failures
        self.expected, self.patience = assignment.expected, assignment.patience
        self._order = enumerate(assignment.order)
        self._verdicts = bytearray(max(self.work.matrix.extent, max(assignment.earlier, default=-1) + 1))
        for position, verdict in assignment.earlier.items():
            self._verdicts[position] = _CODES[verdict]
        self.jobs: dict[int, Job] = {}
        self.running: dict[int, Job] = {}
        self.added: dict[int, Added] = {}
        self.woken: list[int] = []
        """A heap of tickets to look at again."""
        self.queues: dict[Want, list[int]] = {}
        """Heaps of the tickets that wait for room."""
        self.queued = 0
        self.unseated: list[tuple[int, int]] = []
        """The position and rank of each member that waits for a new worker."""
        self.stranded: dict[Want, Stranded] = {}
        self.given_up: set[Want] = set()
        self.waiting = Waiting(self._verdicts.__getitem__)
        self.not_passed = PerGroup(self._not_passed)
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

    def _not_passed(self, group: Group) -> tuple[list[int], list[int]]:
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

    def job(self, ticket: int) -> Job:
        if not (job := self.jobs.get(position := position_of(ticket))):
            job = self.jobs[position] = Job(position, ticket, self.work.task(position))
        return job

    def enqueue(self, job: Job) -> None:
        heapq.heappush(self.queues.setdefault(job.want, []), job.ticket)
        self.queued += 1

    def first_queued(self, is_of_interest: Callable[[Want], bool]) -> Job | None:
        tickets = [queue[0] for want, queue in self.queues.items() if is_of_interest(want)]
        return self.job(min(tickets)) if tickets else None

    def dequeue(self, first: Job) -> list[int]:
        """Returns what is left of its queue."""
        heapq.heappop(queue := self.queues[first.want])
        self.queued -= 1
        if not queue:
            del self.queues[first.want]
        return queue

    def run_again(self, job: Job) -> None:
        """Its last attempt does not count."""
        last = job.attempts[-1]
        if not last.lost:
            last.lost, last.reason = True, f"on {last.worker}: {last.reason}"
        job.losses += 1
        heapq.heappush(self.woken, job.ticket)

    def strand(self, job: Job) -> None:
        self.stranded.setdefault(job.want, Stranded()).tickets.append(job.ticket)
        if not job.attempts and job.position not in self.added:
            del self.jobs[job.position]  # there may be a million

    def unstrand(self, has_hope: Callable[[Want], bool]) -> None:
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

    def add_children(self, parent: Job, children: Sequence[Child]) -> None:
        """They take their parent's rank, so that a started tree is finished first."""
        first = len(self._verdicts)
        self._verdicts += bytes(len(children))
        self.unfinished += len(children)
        parent.children, parent.open_children = range(first, len(self._verdicts)), len(children)
        for position, child in zip(parent.children, children, strict=True):
            ticket = parent.ticket - parent.position + position
            self.added[position] = Added(child.task.id, parent.position, [first + index for index in child.needs])
            self.jobs[position] = Job(position, ticket, child.task)
            heapq.heappush(self.woken, ticket)
        if parent.position in self.held:
            self.held.update(parent.children)

    def subtree(self, positions: Sequence[int]) -> Iterator[int]:
        """The unfinished ones of these and their descendants."""
        pending, seen = list(positions), set()
        for position in pending:
            if position not in seen and not self._verdicts[position]:
                seen.add(position)
                pending += self.jobs[position].children if position in self.jobs else ()
                yield position

    def reconsider(self) -> None:
        """Has every queued and held task looked at again."""
        self._wake([*self.set_aside, *(ticket for queue in self.queues.values() for ticket in queue)])
        self.set_aside, self.queues, self.queued = [], {}, 0
