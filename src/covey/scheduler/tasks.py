"""The state of each task of a run. A task that has not been looked at costs two bytes."""

import enum
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from msgspec import Struct

from covey.model.attempt import Attempt
from covey.model.ids import task_id
from covey.model.matrix import GroupMemo, NeedGroup, groups_of
from covey.model.task import ChildTask, Task
from covey.model.verdict import Verdict
from covey.scheduler.messages import SchedulerConfig
from covey.scheduler.resources import ANYWHERE, Allocation, Requirements


class TaskState(enum.IntEnum):
    """Where a task is on its way to its result."""

    NEW = 0  # its turn in the run's order has not come
    READY = 1  # it is to be looked at again, before any new task
    WAITING_ON_NEEDS = 2
    PAUSED = 3  # its turn came while `covey pause -k` held it
    QUEUED = 4  # it waits for resources
    UNSCHEDULABLE = 5  # no worker can take it, and it waits for one to join
    RUNNING = 6  # it has been sent to a slot, where it may still be queued
    ERROR_HELD = 7  # its attempt was an error, which may be the worker's fault
    WAITING_ON_CHILDREN = 8
    DONE = 9


_S = TaskState
_AFTER_ITS_TURN = {_S.WAITING_ON_NEEDS, _S.PAUSED, _S.QUEUED, _S.UNSCHEDULABLE, _S.RUNNING, _S.DONE}
TRANSITIONS: dict[int, set[TaskState]] = {
    _S.NEW: {_S.READY, *_AFTER_ITS_TURN},  # a child is ready as soon as it is added
    _S.READY: _AFTER_ITS_TURN,
    _S.WAITING_ON_NEEDS: {_S.READY, _S.DONE},
    _S.PAUSED: {_S.READY},
    _S.QUEUED: {_S.READY, _S.QUEUED, _S.RUNNING},
    _S.UNSCHEDULABLE: {_S.READY, _S.DONE},
    _S.RUNNING: {_S.READY, _S.ERROR_HELD, _S.WAITING_ON_CHILDREN, _S.DONE},
    _S.ERROR_HELD: {_S.READY, _S.DONE},
    _S.WAITING_ON_CHILDREN: {_S.DONE},
    _S.DONE: set(),
}
"""The states that may follow each state. `docs/architecture.md` says what causes each change."""

_VERDICTS: list[Verdict | None] = [None, *Verdict]
_VERDICT_CODES = {verdict: code for code, verdict in enumerate(_VERDICTS)}
_POSITION_BITS = 32
_POSITION_MASK = (1 << _POSITION_BITS) - 1


def position_of(key: int) -> int:
    """Returns the position in a priority key, which has a task's rank in the run's order above its position."""
    return key & _POSITION_MASK


class TaskEntry(Struct, gc=False):
    """What the scheduler knows of a task that has been made and has no result yet."""

    position: int
    key: int  # the lowest is the most urgent
    task: Task
    attempts: list[Attempt] = []
    allocation: Allocation | None = None  # while it is running
    frozen: bool = False
    stop_reason: str = ""
    children: range = range(0)
    open_children: int = 0
    requirements: Requirements = ANYWHERE
    load: float = 0.0  # the seconds that it is expected to add to its slot's prefetch queue
    members: list[Allocation] | None = None  # a gang's allocations by rank; `allocation` is the first
    losses: int = 0
    restarts: str = ""  # the `restart` of each discarded attempt; only tests with the same share a process
    excused: int = 0  # those of the losses that were failures, taken for its worker's fault
    avoided: frozenset[str] = frozenset()  # the workers on which it has failed
    may_leave_group: bool = False  # for a test, once its batch has been split
    cleanups: Sequence[int] = ()  # the positions of the tests that must run once this one has started


class ChildEntry(Struct):
    """What the scheduler knows of a child for the whole run, since the matrix does not have it."""

    id: str
    parent: int
    needs: list[int]  # all that it waits for
    required: list[int]  # those of them whose verdicts matter
    seconds: float | None


class UnschedulableTasks(Struct):
    """The priority keys of tasks with the same requirements that no worker meets, and how long they have waited."""

    keys: list[int] = []
    seconds: float = 0.0


class _GroupWait(Struct):
    """The priority keys of the tasks that wait for one group of needs, so that it is checked once for all."""

    group: NeedGroup
    unknown: int  # the members from this index on have ended; the last is likely to end last
    keys: list[int] = []


class TaskTable:
    """The state of every task, and the container for each state. Only its methods change a state.

    A cancelled task is not searched for in a container: its entry there is passed over when it comes up.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        matrix = config.source.matrix
        self._order = enumerate(config.order)
        self._verdicts = bytearray(max(matrix.extent, max(config.earlier, default=-1) + 1))
        self._states = bytearray(len(self._verdicts))
        for position, verdict in config.earlier.items():
            self._verdicts[position] = _VERDICT_CODES[verdict]
            self._states[position] = TaskState.DONE
        self.entries: dict[int, TaskEntry] = {}
        self.children: dict[int, ChildEntry] = {}
        self.ready: list[int] = []  # a heap of priority keys
        self.waiting_on_needs: dict[int, list[_GroupWait]] = {}  # each under one member that has not ended
        self._paused_keys: list[int] = []
        self.queues: dict[Requirements, list[int]] = {}  # heaps of priority keys
        self.queued_count = 0
        self.unschedulable: dict[Requirements, UnschedulableTasks] = {}
        self.running: dict[int, TaskEntry] = {}
        self._wait_for = GroupMemo(lambda group: _GroupWait(group, len(group)))
        self.timed_out: set[Requirements] = set()  # those for which no worker has joined in time
        self.lost_members: list[tuple[int, int]] = []  # the position and rank of each that waits for a slot
        self.paused_positions: set[int] = set()
        self.unfinished = len(matrix.positions()) - sum(position < matrix.extent for position in config.earlier)
        self.places = dict(config.work_places)
        """By a task's id, the worker that has its {work} or has listed its tests."""
        self.set_aside: dict[str, set[str]] = {}  # by a task's name, the workers on which such tasks only fail
        self.pins: dict[str, str] = {}  # by a task's id, the worker on whose host it lingers
        self.due_cleanups: set[int] = set()  # their positions; they run even after a stop
        self.lock_holders = Counter[str]()
        self.is_work_locked = False
        self.is_paused = False
        self.is_suspended = False
        self.stop_reason = ""

    def put_first(self, positions: Collection[int]) -> None:
        """Moves these tasks to the front of the run's order, before any has been looked at."""
        rest = (position for position in self.config.order if position not in positions)
        self._order = enumerate(itertools.chain(list(positions), rest))

    def count(self, *states: TaskState) -> int:
        return sum(map(self._states.count, states))

    def state(self, position: int) -> TaskState:
        return TaskState(self._states[position])

    def verdict(self, position: int) -> Verdict | None:
        return _VERDICTS[self._verdicts[position]]

    def id(self, position: int) -> str:
        child = self.children.get(position)
        return child.id if child else task_id(*self.config.source.matrix.at(position))

    def needs(self, position: int) -> Sequence[int]:
        return self.children[position].needs if position in self.children else self.config.source.needs(position)

    def expected_seconds(self, entry: TaskEntry) -> float:
        child = self.children.get(entry.position)
        if child or entry.task.runner:
            return (child and child.seconds) or 0.0
        return self.config.expected.get(entry.task.id, 0.0)

    def lacks_lock(self, requirements: Requirements) -> str:
        """Returns a lock that a task cannot have now; empty if there is none."""
        if requirements.uses_work and self.is_work_locked:
            return "on {work}, which another run holds"
        return next((name for name, most in requirements.locks if self.lock_holders[name] >= most), "")

    def entry(self, key: int) -> TaskEntry:
        """Returns the entry for a priority key, and makes the task if that has not been done."""
        position = position_of(key)
        entry = self.entries.get(position)
        if not entry:
            entry = self.entries[position] = TaskEntry(position, key, self.config.source.task(position))
        return entry

    def next_key(self) -> int | None:
        """Takes the priority key of the next task to look at: a ready one, or else a new one."""
        if self.ready:
            return heapq.heappop(self.ready)
        rank, position = next(self._order, (0, None))
        return None if position is None else rank << _POSITION_BITS | position

    def unfinished_subtrees(self, positions: Sequence[int]) -> Iterator[int]:
        """Yields those of these tasks and their descendants that have no result."""
        pending = list(positions)
        seen = set()
        for position in pending:
            if position not in seen and not self._verdicts[position]:
                seen.add(position)
                if position in self.entries:
                    pending += self.entries[position].children
                yield position

    def make_ready(self, key: int) -> None:
        """Has a task looked at again, unless it was cancelled meanwhile."""
        if not self._verdicts[position_of(key)]:
            self._transition(position_of(key), TaskState.READY)
            heapq.heappush(self.ready, key)

    def run_again(self, entry: TaskEntry) -> None:
        """Makes a task ready whose last attempt does not count, since its worker or device was lost or at fault."""
        last = entry.attempts[-1]
        if not last.lost:
            entry.excused += 1
            last.lost = True
            last.reason = f"on {last.worker}: {last.reason}"
        entry.losses += 1
        self.make_ready(entry.key)

    def reconsider(self) -> None:
        """Makes every queued or paused task ready."""
        for keys in (self._paused_keys, *self.queues.values()):
            for key in keys:
                self.make_ready(key)
        self._paused_keys = []
        self.queues = {}
        self.queued_count = 0

    def wait_on_needs(self, key: int, needs: Sequence[int]) -> bool:
        """Has the task wait if one of its needs has not ended, and says whether it does."""
        for group in reversed(groups_of(needs)):
            wait = self._wait_for(group)
            if wait.keys or self._index_wait(wait):
                wait.keys.append(key)
                self._transition(position_of(key), TaskState.WAITING_ON_NEEDS)
                return True
        return False

    def pause(self, key: int) -> None:
        self._transition(position_of(key), TaskState.PAUSED)
        self._paused_keys.append(key)

    def enqueue(self, entry: TaskEntry) -> None:
        self._transition(entry.position, TaskState.QUEUED)
        heapq.heappush(self.queues.setdefault(entry.requirements, []), entry.key)
        self.queued_count += 1

    def first_queued(self, is_eligible: Callable[[Requirements], bool]) -> TaskEntry | None:
        keys = [queue[0] for requirements, queue in self.queues.items() if is_eligible(requirements)]
        return self.entry(min(keys)) if keys else None

    def dequeue(self, first: TaskEntry) -> list[int]:
        """Takes the first task off its queue, and returns the rest. The caller starts it, or queues it again."""
        queue = self.queues[first.requirements]
        heapq.heappop(queue)
        self.queued_count -= 1
        if not queue:
            del self.queues[first.requirements]
        return queue

    def mark_unschedulable(self, entry: TaskEntry) -> None:
        self._transition(entry.position, TaskState.UNSCHEDULABLE)
        self.unschedulable.setdefault(entry.requirements, UnschedulableTasks()).keys.append(entry.key)
        if not entry.attempts and entry.position not in self.children:
            del self.entries[entry.position]  # there may be a million

    def retry_unschedulable(self, may_fit: Callable[[Requirements], bool]) -> None:
        """Makes the unschedulable tasks ready that a new worker may be able to take."""
        self.timed_out = {each for each in self.timed_out if not may_fit(each)}
        for requirements in list(filter(may_fit, self.unschedulable)):
            for key in self.unschedulable.pop(requirements).keys:
                self.make_ready(key)

    def age_unschedulable(self, seconds: float) -> None:
        """Makes the unschedulable tasks ready that have waited long enough, so that they become errors."""
        for requirements, waiting in list(self.unschedulable.items()):
            waiting.seconds += seconds
            if waiting.seconds >= self.config.worker_timeout:
                self.timed_out.add(requirements)
                for key in self.unschedulable.pop(requirements).keys:
                    self.make_ready(key)

    def start(self, entry: TaskEntry, allocation: Allocation) -> None:
        self._transition(entry.position, TaskState.RUNNING)
        entry.allocation = allocation
        self.running[entry.position] = entry
        if entry.cleanups:
            self.due_cleanups.update(each for each in entry.cleanups if not self._verdicts[each])

    def hold_error(self, entry: TaskEntry) -> None:
        self._transition(entry.position, TaskState.ERROR_HELD)

    def add_children(self, parent: TaskEntry, children: Sequence[ChildTask]) -> None:
        """Adds a task's children. They take its rank in the order, so that a started tree is finished first."""
        self._transition(parent.position, TaskState.WAITING_ON_CHILDREN)
        first = len(self._verdicts)
        self._verdicts += bytes(len(children))
        self._states += bytes(len(children))
        self.unfinished += len(children)
        parent.children = range(first, first + len(children))
        parent.open_children = len(children)
        for position, child in zip(parent.children, children, strict=True):
            key = parent.key - parent.position + position
            needs = [first + index for index in child.needs]
            awaited = list(dict.fromkeys([*needs, *(first + index for index in child.after)])) if child.after else needs
            self.children[position] = ChildEntry(child.task.id, parent.position, awaited, needs, child.seconds)
            cleanups = [first + index for index in child.cleanups] or ()
            self.entries[position] = TaskEntry(position, key, child.task, cleanups=cleanups)
            self.make_ready(key)
        if parent.position in self.paused_positions:
            self.paused_positions.update(parent.children)

    def finish(self, position: int, verdict: Verdict) -> None:
        """Gives a task its verdict, and makes the tasks ready that waited for it last."""
        self._transition(position, TaskState.DONE)
        self._verdicts[position] = _VERDICT_CODES[verdict]
        self.unfinished -= 1
        self.entries.pop(position, None)
        if self.due_cleanups:
            self.due_cleanups.discard(position)
        if position not in self.waiting_on_needs:
            return
        for wait in self.waiting_on_needs.pop(position):
            if not self._index_wait(wait):
                for key in wait.keys:
                    self.make_ready(key)
                wait.keys = []

    def validate(self, held_errors: Iterable[int]) -> None:
        """Raises AssertionError unless each task is in the container of its state, once, and in no other."""
        waits = [wait for group in self.waiting_on_needs.values() for wait in group]
        containers: dict[TaskState, Iterable[int]] = {
            TaskState.READY: self.ready,
            TaskState.WAITING_ON_NEEDS: (key for wait in waits for key in wait.keys),
            TaskState.PAUSED: self._paused_keys,
            TaskState.QUEUED: (key for queue in self.queues.values() for key in queue),
            TaskState.UNSCHEDULABLE: (key for waiting in self.unschedulable.values() for key in waiting.keys),
            TaskState.RUNNING: self.running,
            TaskState.ERROR_HELD: held_errors,
            TaskState.WAITING_ON_CHILDREN: (entry.position for entry in self.entries.values() if entry.open_children),
        }
        for state, keys in containers.items():
            positions = [position for position in map(position_of, keys) if not self._verdicts[position]]
            assert all(self._states[position] == state for position in positions), f"{state.name} has others"
            assert len(set(positions)) == len(positions) == self._states.count(state), f"{state.name} miscounts"
        assert self.queued_count == sum(map(len, self.queues.values())) == self._states.count(TaskState.QUEUED)
        assert self._states.count(TaskState.DONE) == len(self._verdicts) - self._verdicts.count(0)
        assert self.running.keys() == {position for position, entry in self.entries.items() if entry.allocation}

    def _transition(self, position: int, state: TaskState) -> None:
        if state not in TRANSITIONS[self._states[position]]:
            raise AssertionError(f"{self.id(position)} cannot go from {self.state(position).name} to {state.name}")
        self._states[position] = state

    def _index_wait(self, wait: _GroupWait) -> bool:
        """Files a wait under a member of its group that has not ended. Returns False if all have."""
        while wait.unknown and self._verdicts[wait.group[wait.unknown - 1]]:
            wait.unknown -= 1
        if wait.unknown:
            self.waiting_on_needs.setdefault(wait.group[wait.unknown - 1], []).append(wait)
        return bool(wait.unknown)
