"""Starts each task when its needs are met and there is room, or lines it up behind a short one."""

import heapq

from covey.model.device import DeviceState
from covey.model.events import TasksWaiting
from covey.model.task import ONE_CPU
from covey.model.verdict import Verdict
from covey.scheduler import messages as m, results
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.gangs import shunned
from covey.scheduler.resources import ANYWHERE, Allocation, DeviceEntry, Requirements, WorkerResources
from covey.scheduler.results import Finalizer
from covey.scheduler.tasks import TaskEntry, TaskTable, position_of

BATCH = 256
"""How many tasks one answer looks at, so that a stop is heard amid a million that are skipped."""
LOOKAHEAD = 20_000
"""How many tasks may wait for room before it stops looking for one that fits."""
SPARE_KINDS = 64
"""Likewise for their different wants, beyond one for each worker and device. Each is tried after every result."""
_ALONE_AFTER = 2
"""Lost so often, a task gets a worker to itself, so that one that kills workers takes no other with it."""
_MAX_LINED_UP = 100_000
START_COST = 0.001


class Placer:
    def __init__(self, board: TaskTable, fleet: ClusterResources, ledger: Finalizer) -> None:
        self._board = board
        self._fleet = fleet
        self._ledger = ledger
        self.leaders: dict[int, Allocation] = {}
        """The slots whose tasks others may be lined up behind."""
        self.lines: dict[Requirements, dict[int, Allocation]] = {}
        """The slots in which tasks wait, by what the last of them wants."""

    def fill(self) -> bool:
        """Returns whether there is more to do."""
        board = self._board
        fleet = self._fleet
        no_room_for: set[Requirements] = set()
        firsts = sorted(queue[0] for queue in board.queues.values()) if board.queues and fleet.has_room() else []
        for _ in range(BATCH + len(firsts)):
            # With no worker at all, one task is looked at, so that the run says what it waits for.
            if board.stop_reason or not (fleet.has_room() or not (fleet.pools or board.stranded)):
                return False
            if firsts and not (board.woken and board.woken[0] < firsts[0]):
                queued = board.job(heapq.heappop(firsts))
                if queued.want in no_room_for or not self._try_to_start(queued):
                    no_room_for.add(queued.want)
                elif queue := board.dequeue(queued):
                    heapq.heappush(firsts, queue[0])
            elif (board.queues and not firsts and self._has_looked_far()) or (due := board.next_ticket()) is None:
                return False
            elif (job := self._admit(due)) and (job.want in no_room_for or not self._try_to_start(job)):
                board.enqueue(job)
                no_room_for.add(job.want)
        return True

    def look_ahead(self) -> bool:
        """Queues tasks although there is no room, to know what to ask an arbiter for. Returns whether there is more."""
        board = self._board
        for _ in range(BATCH):
            if board.stop_reason or self._has_looked_far() or len(board.queues.get(ANYWHERE, ())) >= self._fleet.cpus:
                return False
            if (due := board.next_ticket()) is None:
                return False
            if job := self._admit(due):
                board.enqueue(job)
        return True

    def line_up(self, slot: int, pace: float) -> None:
        """`pace` is the seconds of the slot's last task. Lines shrink towards the end, so that slots end together."""
        board = self._board
        if not ((grant := self.leaders.get(slot)) and grant.pool.is_open):
            return
        pool = grant.pool
        packing = grant.pool.packing
        most = min(packing.tasks, 1 + min(board.unfinished // 2, _MAX_LINED_UP) // self._fleet.cpus)
        for _ in range(BATCH):
            if grant.users >= most or grant.load >= packing.seconds or board.stop_reason:
                return
            if not (job := self._next_for(pool)):
                return
            seconds = board.expected.get(job.task.id, pace)
            if seconds >= packing.short or not _may_wait_in_line(job):
                board.enqueue(job)
                return
            job.load = seconds + START_COST
            grant.users += 1
            grant.load += job.load
            self.lines.setdefault(job.want, {})[grant.slot] = grant
            self._start(job, grant)

    def recall_for_idle_slots(self) -> None:
        for want, lines in list(self.lines.items()):
            while lines and self._fleet.has_room_for(want):
                if (grant := lines.pop(next(iter(lines)))).users > 1:
                    self._ledger.out.append(m.Recall(grant.slot))
                    break
            if not lines:
                del self.lines[want]

    def recall_from(self, pool: WorkerResources) -> None:
        for lines in self.lines.values():
            for slot in pool.worker.slots:
                if (grant := lines.pop(slot, None)) and grant.users > 1:
                    self._ledger.out.append(m.Recall(slot))

    def reseat(self) -> None:
        """Moves members whose workers are lost. Waiting for the room of another gang could be a deadlock."""
        board = self._board
        fleet = self._fleet
        waiting = board.unseated
        board.unseated = []
        may_wait = not all(job.seats for job in board.running.values())
        for position, rank in waiting:
            job = board.running[position]
            assert job.seats
            others = [grant.pool for index, grant in enumerate(job.seats) if index != rank]
            want = Requirements(job.want.demand, job.want.tools, shunned(job.want, others, fleet.pools.values()))
            if grant := fleet.take(want):
                fleet.give_back(job.seats[rank])
                job.seats[rank] = grant
            elif may_wait and not fleet.why_never(want):
                board.unseated.append((position, rank))
                continue
            self._ledger.out.append(m.MoveMember(job.task.id, rank, _seat(job, grant) if grant else None))

    def want_of(self, job: TaskEntry) -> Requirements:
        task = job.task
        lacked = self._fleet.lacked
        if task.demand is ONE_CPU and not (lacked or job.losses or task.gang):
            return ANYWHERE
        tools = frozenset(() if b"PATH" in task.command.env else task.tools) & lacked
        if task.gang:
            return Requirements(task.demand, tools, shape=task.gang.shape)
        return Requirements(task.demand, tools, job.not_on, job.losses >= _ALONE_AFTER)

    def _has_looked_far(self) -> bool:
        board = self._board
        fleet = self._fleet
        return board.queued >= LOOKAHEAD or len(board.queues) >= SPARE_KINDS + len(fleet.pools) + len(fleet.berths)

    def _next_for(self, pool: WorkerResources) -> TaskEntry | None:
        """The most urgent job that the pool could take and that has no room anywhere."""
        board = self._board
        for _ in range(BATCH):
            queued = board.first_queued(pool.suits) if board.queues else None
            if queued and not (board.woken and board.woken[0] < queued.ticket):
                board.dequeue(queued)
                return queued
            # A task that waits for its needs may soon be ready, and is more urgent than any that come after it.
            if board.waiting.by_need or self._has_looked_far() or board.stop_reason or self._fleet.has_room():
                return None
            if (due := board.next_ticket()) is None:
                return None
            if job := self._admit(due):
                if pool.suits(job.want):
                    return job
                board.enqueue(job)
        return None

    def _admit(self, ticket: int) -> TaskEntry | None:
        """The job, if all that it lacks is room."""
        board = self._board
        position = position_of(ticket)
        if board.verdict(position):
            return None
        needs = board.needs(position)
        if needs and board.waiting.holds(ticket, needs):
            return None
        if position in board.held:
            board.set_aside.append(ticket)
            return None
        job = board.job(ticket)
        finish = self._ledger.finish
        task = job.task
        if task.skip:
            finish(job, Verdict.SKIP, task.skip)
        elif needs and (unmet := results.of_needs(board, needs)):
            finish(job, *unmet)
        elif task.is_group:
            finish(job, *((Verdict.PASS, "") if needs else (Verdict.SKIP, "the group is empty")))
        else:
            job.want = self.want_of(job)
            if not (never := self._fleet.why_never(job.want)):
                return job
            self._strand(job, never)
        return None

    def _strand(self, job: TaskEntry, reason: str) -> None:
        board = self._board
        if job.not_on:  # a witness, which probation will soon let run anywhere
            board.enqueue(job)
        elif not board.patience or job.want in board.given_up:
            self._ledger.finish(job, Verdict.ERROR, reason)
            self._ledger.count_failure()
        else:
            if job.want not in board.stranded:
                self._ledger.out.append(m.EmitEvent(TasksWaiting(job.task.id, reason, board.patience)))
            board.strand(job)

    def _try_to_start(self, job: TaskEntry) -> bool:
        if job.want.shape:
            if seats := self._fleet.seat(job.want):
                job.seats = seats
                self._start(job, seats[0])
            return bool(seats)
        if grant := self._fleet.take(job.want):
            if _may_wait_in_line(job):
                self.leaders[grant.slot] = grant
            self._start(job, grant)
        return grant is not None

    def _start(self, job: TaskEntry, grant: Allocation) -> None:
        job.grant = grant
        self._board.running[job.position] = job
        task = job.task
        number = len(job.attempts) + 1
        cpus = task.demand.cpus or grant.cpus
        start = m.StartAttempt(grant.slot, job.position, task, number, cpus, grant.gpus, job.losses)
        if grant.berth:
            start.device = grant.berth.name
        if job.seats:
            start.seats = [_seat(job, each) for each in job.seats]
        self._ledger.out.append(start)


def _seat(job: TaskEntry, grant: Allocation) -> m.MemberPlacement:
    return m.MemberPlacement(grant.slot, job.task.demand.cpus or grant.pool.capacity.cpus, grant.gpus)


def _may_wait_in_line(job: TaskEntry) -> bool:
    """The cache reads a task's files just before it starts; and when a worker is lost, all of a line may have run."""
    task = job.task
    demand = job.task.demand
    is_small = demand is ONE_CPU or (demand.cpus, demand.memory, demand.gpus, demand.device) == (1, 0, 0, "")
    return is_small and task.rerun and not (task.cache or task.services or task.gang or job.losses)


_ON_THEIR_WAY = (DeviceState.BOOTING, DeviceState.READY)


def lend(fleet: ClusterResources, board: TaskTable) -> list[m.Lend]:
    orders = []
    for pool, berth in fleet.berths:
        if berth.state == DeviceState.CONTENDED and not berth.is_in_use:
            berth.state = DeviceState.IDLE
            orders.append(m.Lend(pool.worker.first_slot, berth.name, False))
    if board.paused or board.suspended or board.stop_reason:
        return orders
    waiting = {want: len(queue) for want, queue in board.queues.items() if want.demand.device}
    for want, tasks in waiting.items():
        berths = [(pool, berth) for pool, berth in fleet.berths if berth.key == want.demand.device and pool.suits(want)]
        tasks -= sum(berth.state in _ON_THEIR_WAY and not berth.is_in_use for _, berth in berths)
        for pool, berth in berths:
            if tasks > 0 and berth.state == DeviceState.IDLE and _may_ask(fleet, pool, berth):
                berth.state = DeviceState.BOOTING
                tasks = tasks - 1
                orders.append(m.Lend(pool.worker.first_slot, berth.name, True))
    return orders


def _may_ask(fleet: ClusterResources, pool: WorkerResources, berth: DeviceEntry) -> bool:
    """Not for more than the worker has slots. Several workers may reach one device, and no lock spans hosts."""
    if (
        berth.is_in_use
        or sum(b.state in _ON_THEIR_WAY for b in pool.berths if b.key == berth.key) >= pool.capacity.cpus
    ):
        return False
    twins = (other for home, other in fleet.berths if other.identity == berth.identity and home is not pool)
    return pool.is_open and all(twin.state.is_released and not twin.is_in_use for twin in twins)
