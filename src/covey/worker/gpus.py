"""Holds a worker's tasks back until it has locked their GPUs, which other runs on the host may have."""

import time
from collections.abc import Callable

from covey.devices.locks import DeviceLock
from covey.protocol import worker as p
from covey.protocol.slot import EndBatch, SlotOrder, StartTask, TasksReturned

_NOTABLE_SECONDS = 1.0


class GpuLocks:
    """Passes orders to the slots once their GPUs are locked. A task may get other GPUs than it was allocated."""

    def __init__(self, identities: list[str], purpose: str, send: Callable[[int, SlotOrder], None]) -> None:
        self._locks = [DeviceLock(identity) for identity in identities]
        self._purpose = purpose
        self._send = send
        self._held: dict[int, list[int]] = {}  # by slot, the indexes of its GPUs
        self.waiting: dict[int, list[StartTask | EndBatch]] = {}  # by slot, in order of arrival
        self._queued_at = 0.0
        self._has_warned = False
        self._replies: list[p.WorkerReply] = []

    def send(self, slot: int, order: SlotOrder) -> None:
        if isinstance(order, StartTask | EndBatch) and slot in self.waiting:
            self.waiting[slot].append(order)
        elif isinstance(order, StartTask) and order.gpus and slot not in self._held:
            self.waiting[slot] = [order]
            self._start_waiting()
        elif orders := self.waiting.pop(slot, None):  # a slot returns its queue at any other order
            self._replies.append(TasksReturned(slot, [each.task.id for each in orders if isinstance(each, StartTask)]))
            self._leave_queues()
        else:
            self._pass_on(slot, order)

    def update(self, is_idle: Callable[[int], bool], worker: str) -> list[p.WorkerReply]:
        """Frees the GPUs of idle slots, starts what then can start, and returns its replies."""
        for slot in [*filter(is_idle, self._held)]:
            for index in self._held.pop(slot):
                self._locks[index].release()
        self._start_waiting()
        if self._queued_at and time.monotonic() > self._queued_at + _NOTABLE_SECONDS and not self._has_warned:
            self._has_warned = True
            self._replies.append(p.GpusAwaited(worker))
        replies, self._replies = self._replies, []
        return replies

    def close(self) -> None:
        for lock in self._locks:
            lock.close()

    def _start_waiting(self) -> None:
        for slot, orders in list(self.waiting.items()):
            first = orders[0]
            assert isinstance(first, StartTask)
            if not self._acquire(slot, list(first.gpus)):
                return
            for order in self.waiting.pop(slot):
                self._pass_on(slot, order)

    def _acquire(self, slot: int, allocated: list[int]) -> bool:
        """Locks as many GPUs as were allocated, and says whether it could. If not, it queues for every GPU."""
        in_use = {index for indexes in self._held.values() for index in indexes}
        taken: list[int] = []
        for index in dict.fromkeys([*allocated, *range(len(self._locks))]):
            if len(taken) < len(allocated) and index not in in_use and self._locks[index].acquire():
                taken.append(index)
        if len(taken) == len(allocated):
            self._held[slot] = sorted(taken)
            self._leave_queues()
            return True
        for index in taken:
            self._locks[index].release()
        if not self._queued_at:
            self._queued_at = time.monotonic()
            ticket = time.time_ns()  # the same in each queue, so that two runs cannot block each other
            for lock in self._locks:
                lock.join_queue(self._purpose, ticket)
        return False

    def _leave_queues(self) -> None:
        self._queued_at = 0.0
        for lock in self._locks:
            lock.leave_queue()

    def _pass_on(self, slot: int, order: SlotOrder) -> None:
        if isinstance(order, StartTask) and order.gpus:
            order.gpus = self._held[slot]
        self._send(slot, order)
