"""Fills a slot with tests that share a runner's process, and moves tests from a busy slot to an idle one."""

import math
from collections.abc import Callable

from msgspec import Struct

from covey.protocol.slot import EndBatch, ReturnPrefetched
from covey.scheduler import messages as m
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.resources import Allocation, Requirements
from covey.scheduler.tasks import TaskEntry, TaskTable, position_of

_MIN_TEST_SECONDS = 0.0002
_QUEUE_SECONDS = 0.5  # the work that a slot is given at a time
_STARTS_PER_BATCH = 10  # a batch is worth so many starts of its process, unless that leaves slots idle
_MAX_QUEUE_SECONDS = 5.0
_MAX_TESTS = 1000
_GROWTH = 8  # without a history, a batch is at most so many times the tests that have been timed
_SPLIT_GROUP_SECONDS = 1.0  # what taking a group apart must gain, since its fixtures are then set up twice
_SPLIT_SECONDS = 0.02


class _Timing(Struct):
    """What the tests with the same requirements have taken in this run."""

    start_seconds: float  # as their listing took
    tests: int = 0
    seconds: float = 0.0


class _Batch(Struct):
    """The tests that one allocation runs, from its first until an EndBatch."""

    number: int
    requirements: Requirements
    allocation: Allocation
    timing: _Timing
    is_resident: bool
    entries: dict[int, TaskEntry] = {}  # by position, those that the slot has, the running one first
    recent_seconds: float = 0.0  # a moving average of its tests' times
    running_for: float = 0.0
    total_seconds: float = 0.0
    has_ended: bool = False
    must_end: bool = False  # since another run is to have the slot
    is_recalled: bool = False


class BatchFeeder:
    """The part of the scheduler that decides which tests follow each other in a slot.

    A batch that is not resident is sent whole. A resident one grows as long as there are tests, and its slot waits
    for either a further test or the EndBatch before it runs its last.
    """

    def __init__(
        self,
        table: TaskTable,
        cluster: ClusterResources,
        instructions: list[m.Instruction],
        start: Callable[[TaskEntry, Allocation, int], None],
    ) -> None:
        self._table = table
        self._cluster = cluster
        self._instructions = instructions
        self._start = start
        self.batches: dict[int, _Batch] = {}  # by slot
        self._hungry: dict[int, _Batch] = {}  # those that may need more tests, or their end
        self._timings: dict[Requirements, _Timing] = {}
        self._count = 0
        self._has_time_passed = False

    def begin(self, entry: TaskEntry, allocation: Allocation) -> None:
        """Starts a batch with its first test. `feed` must follow before another slot gets one."""
        parent = self._table.entries[self._table.children[entry.position].parent]
        timing = self._timings.setdefault(entry.requirements, _Timing(parent.attempts[-1].seconds))
        self._count += 1
        batch = _Batch(self._count, entry.requirements, allocation, timing, entry.task.is_resident)
        self.batches[allocation.slot] = self._hungry[allocation.slot] = batch
        batch.entries[entry.position] = entry
        self._start(entry, allocation, batch.number)

    def on_released(self, entry: TaskEntry, allocation: Allocation) -> None:
        batch = self.batches[allocation.slot]
        del batch.entries[entry.position]
        if not batch.entries:
            del self.batches[allocation.slot]
            self._hungry.pop(allocation.slot, None)
        elif not batch.has_ended:
            self._hungry[allocation.slot] = batch

    def on_attempt(self, entry: TaskEntry, slot: int, seconds: float, may_keep_slot: bool) -> None:
        """Learns from the time of a test that has just been released."""
        timing = self._timings[entry.requirements]
        timing.tests += 1
        timing.seconds += seconds
        batch = self.batches.get(slot)
        if not batch:
            return
        batch.recent_seconds += (seconds - batch.recent_seconds) * (0.3 if batch.total_seconds else 1)
        batch.total_seconds += seconds
        batch.running_for = 0.0
        batch.is_recalled = False
        batch.must_end |= not may_keep_slot and batch.total_seconds > _STARTS_PER_BATCH * batch.timing.start_seconds

    def on_time_passed(self, seconds: float) -> None:
        self._has_time_passed = True
        for batch in self.batches.values():
            batch.running_for += seconds

    def feed(self) -> None:
        """Gives more tests to the slots that are short of them, or ends their batches. No test may be READY."""
        for slot, batch in list(self._hungry.items()):
            takes_more = batch.allocation.resources.is_open and not (self._table.stop_reason or batch.must_end)
            if takes_more:
                self._fill(batch)
            if batch.is_resident and takes_more:
                if len(batch.entries) > 1:
                    del self._hungry[slot]
                    continue
                if self._recall_for(batch.requirements, start_seconds=0.0, asking=batch):
                    continue
            del self._hungry[slot]
            batch.has_ended = True
            self._instructions.append(m.SendOrder(slot, EndBatch(batch.number)))

    @property
    def is_hungry(self) -> bool:
        return bool(self._hungry)

    def recall_for_idle_slots(self, can_start: Callable[[Requirements], bool]) -> None:
        """Gets tests back for a slot that has no batch. It looks only once a tick, since that reads whole queues."""
        if not self._has_time_passed:
            return
        self._has_time_passed = False
        for requirements in {batch.requirements for batch in self.batches.values() if batch.is_resident}:
            if requirements not in self._table.queues and can_start(requirements):
                self._recall_for(requirements, self._timings[requirements].start_seconds, asking=None)

    def _fill(self, batch: _Batch) -> None:
        table = self._table
        allocation = batch.allocation
        queue = table.queues.get(batch.requirements)
        if not queue:
            return
        timing = batch.timing
        seconds = _QUEUE_SECONDS
        if not batch.is_resident:
            seconds = min(max(seconds, _STARTS_PER_BATCH * timing.start_seconds), _MAX_QUEUE_SECONDS)
        elif len(batch.entries) > 2 and allocation.load > seconds / 2:
            return
        share = -(-(len(queue) + 1) // self._cluster.cpus)  # so that slots end together
        most = min(_MAX_TESTS, share, _GROWTH * timing.tests or 1)
        least = 2 if batch.is_resident else 1
        last = next(reversed(batch.entries.values()))
        while queue:
            entry = table.entries[position_of(queue[0])]
            load = self._expected(entry, timing.seconds / timing.tests if timing.tests else 0.0)
            is_full = len(batch.entries) >= most or allocation.load + load > seconds
            if is_full and len(batch.entries) >= least and not _belong_together(last, entry):
                return
            if len(batch.entries) == 1 and self._is_for_idle_slot(batch, last, entry, len(queue)):
                return
            table.dequeue(entry)
            batch.is_recalled = False
            entry.load = load
            allocation.tasks += 1
            allocation.load += load
            last = batch.entries[entry.position] = entry
            self._start(entry, allocation, batch.number)

    def _is_for_idle_slot(self, batch: _Batch, running: TaskEntry, entry: TaskEntry, waiting: int) -> bool:
        """Says whether a batch should do without its next test, since each waiting one can have a slot of its own."""
        cluster = self._cluster
        if waiting >= cluster.cpus or _belong_together(running, entry) or self._table.lacks_lock(batch.requirements):
            return False
        is_long = self._expected(running, otherwise=math.inf) > batch.timing.start_seconds
        is_known_quick = batch.total_seconds and not self._table.children[running.position].seconds
        idle = sum(each.cpus for each in cluster.workers.values() if each.fits(batch.requirements))
        return waiting <= idle and (entry.may_leave_group or (is_long and not is_known_quick))

    def _expected(self, entry: TaskEntry, otherwise: float) -> float:
        return max(self._table.children[entry.position].seconds or otherwise, _MIN_TEST_SECONDS)

    def _recall_for(self, requirements: Requirements, start_seconds: float, asking: _Batch | None) -> bool:
        """Has a slot return its queue if sharing that pays. Says whether tests are on their way back."""
        others = [each for each in self.batches.values() if each.requirements == requirements and each is not asking]
        others = [each for each in others if len(each.entries) > 1]
        if any(each.is_recalled for each in others):
            return True
        for batch in sorted(others, key=lambda each: -each.allocation.load):
            if self._pays_to_split(batch, start_seconds, is_for_idle_slot=not asking):
                batch.is_recalled = True
                for entry in batch.entries.values():
                    entry.may_leave_group = True
                self._instructions.append(m.SendOrder(batch.allocation.slot, ReturnPrefetched()))
                return True
        return False

    def _pays_to_split(self, batch: _Batch, start_seconds: float, is_for_idle_slot: bool) -> bool:
        running, *queued = batch.entries.values()
        assert running.task.test
        is_loading = not batch.total_seconds and batch.running_for < batch.timing.start_seconds
        unknown = max(batch.recent_seconds, 0.0 if is_loading else batch.running_for)
        movable = queued if is_for_idle_slot else queued[1:]  # else it would get the next one back
        if running.task.test.is_group_whole:
            movable = [entry for entry in movable if not _belong_together(running, entry)]
        seconds = sum(self._expected(entry, unknown) for entry in movable)
        return seconds > start_seconds + (_SPLIT_GROUP_SECONDS if running.task.test.group else _SPLIT_SECONDS)


def _belong_together(first: TaskEntry, second: TaskEntry) -> bool:
    assert first.task.test and second.task.test
    test = second.task.test
    return bool(
        test.group and test.group == first.task.test.group and (test.is_group_whole or not second.may_leave_group)
    )
