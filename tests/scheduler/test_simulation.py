"""The scheduler against random suites, users and workers."""

import random
from collections import Counter

import pytest
from support.scheduling import Tasks, ended, task

from covey.model.task import ONE_CPU, ChildTask, Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler


class Simulation:
    """Plays the workers and the user, and checks every instruction."""

    def __init__(self, rng):
        self.rng = rng
        self.returned = 0
        self.fan_ins = rng.choice([[0], [0, 0, 1, 3], [0, 0, 1, 3]])
        self.usual = rng.choice([ONE_CPU, None])
        self.is_cluster = rng.random() < 0.6
        self.workers = []
        self.removed = set()
        self.broken = set()
        self.tries = Counter()
        self.bad_workers = 0
        self.slot_queues = {}
        self.frozen = set()
        self.verdicts = {}
        self.closed = None
        self.needs = {}
        self.children = {}
        self.attempts = Counter()
        self.paused = False
        self.paused_tasks = set()
        self.stopped = False
        self.size = rng.randint(1, 40)
        fields = [self.fields() for _ in range(self.size)]
        edges = self.edges(self.size)
        self.needs |= {f"t[n={n}]": [f"t[n={need}]" for need in edges[n]] for n in edges}
        order = iter(rng.sample(range(self.size), self.size))
        tasks = Tasks(self.size, fields.__getitem__, edges)
        limit = rng.choice([None, None, None, 4])
        self.scheduler = Scheduler(m.SchedulerConfig(tasks, order, limit, worker_timeout=2 if self.is_cluster else 0))

    def join(self):
        rng = self.rng
        number = len(self.workers)
        capacity = Resources(rng.randint(1, 4), rng.randint(0, 4), rng.randint(0, 2))
        lacks = frozenset([b"cc"] if rng.random() < 0.2 else [])
        self.workers.append(
            Worker(str(number), capacity, {"os": [rng.choice("ab")]}, 10 * number, self.is_cluster, lacks)
        )
        if rng.random() < 0.2:
            self.broken.add(number)
        self.feed(m.WorkerAdded(self.workers[-1]))

    def lose(self, worker):
        self.removed.add(worker.name)
        self.feed(m.WorkerRemoved(worker.name, "is lost"))
        for slot in worker.slots:
            while slot in self.slot_queues:
                start = self.take(slot, 0)
                event = ended(start, Verdict.ERROR)
                event.attempt.lost = True
                self.feed(event)
                assert start.task.rerun or start.task.id in self.verdicts

    def take(self, slot, index):
        start = self.slot_queues[slot].pop(index)
        if not self.slot_queues[slot]:
            del self.slot_queues[slot]
        self.frozen.discard((start.slot, start.task.id))  # it may have ended just as it was frozen
        return start

    def fields(self):
        rng = self.rng
        demand = Resources(rng.choice([1, 1, 1, 2, 3, 0]), rng.choice([0, 0, 1, 3]), rng.choice([0, 0, 0, 1, 2]))
        skip = "no" if rng.random() < 0.05 else ""
        labelled = Resources(labels=(("os", (rng.choice("abc"),)),))
        demand = rng.choice([demand, labelled, ONE_CPU, ONE_CPU, self.usual or demand])
        return {
            "rerun": rng.random() < 0.9,
            "tools": rng.choice([[], [], [b"cc"]]),
            "demand": demand,
            "retries": rng.randint(0, 2),
            "skip": skip,
            "group": rng.random() < 0.1,
        }

    def edges(self, size):
        return {n: self.rng.sample(range(n), min(n, self.rng.choice(self.fan_ins))) for n in range(size)}

    def in_slots(self):
        return [start.task.id for queue in self.slot_queues.values() for start in queue]

    def feed(self, event):
        for instruction in self.scheduler.handle(event):
            getattr(self, f"on_{type(instruction).__name__}")(instruction)
        self.scheduler.validate()
        for worker in self.workers:
            running = [self.slot_queues[slot][0] for slot in worker.slots if slot in self.slot_queues]
            gpus = [gpu for start in running for gpu in start.gpus]
            assert sum(start.cpus for start in running) <= worker.capacity.cpus
            assert sum(start.task.demand.memory for start in running) <= worker.capacity.memory
            assert len(set(gpus)) == len(gpus)
            assert set(gpus) <= set(range(worker.capacity.gpus))

    def on_StartAttempt(self, start):
        key = start.task.id
        worker = self.workers[start.slot // 10]
        assert start.slot in worker.slots
        assert key not in self.in_slots()
        assert key not in self.verdicts
        assert worker.name not in self.removed
        assert worker.has(start.task.demand.labels)
        assert worker.lacks.isdisjoint(start.task.tools)
        assert start.task.rerun or not start.losses
        assert not self.stopped
        assert not self.paused
        assert not any(start.task.id.startswith(id) for id in self.paused_tasks)
        assert all(self.verdicts[need] in (Verdict.PASS, Verdict.FLAKY) for need in self.needs[key])
        assert (start.cpus, len(start.gpus)) == (start.task.demand.cpus or worker.capacity.cpus, start.task.demand.gpus)
        self.attempts[key] += 1
        assert start.attempt == self.attempts[key] <= start.task.retries + 1 + start.losses
        assert start.losses < 3
        queue = self.slot_queues.setdefault(start.slot, [])
        queue.append(start)
        assert len(queue) == 1 or all(
            each.task.rerun and each.cpus == 1 and not each.task.demand.memory for each in queue
        )

    def on_RecordResult(self, finish):
        key = finish.record.id
        verdict = finish.record.verdict
        assert key not in self.verdicts
        assert key not in self.in_slots()
        assert verdict.red or not any(self.verdicts[child].red for child in self.children.get(key, ()))
        attempts = finish.record.attempts
        if attempts and not verdict.red:
            assert not attempts[-1].lost
            assert len(attempts) == self.attempts[key]
            excused = sum(attempt.lost and attempt.verdict is Verdict.FAIL for attempt in attempts)
            assert self.bad_workers or not excused or attempts[-1].verdict is not Verdict.PASS
            assert (verdict is Verdict.FLAKY) == (attempts[-1].verdict is Verdict.PASS and self.tries[key] > excused)
        assert all(child in self.verdicts for child in self.children.get(key, ()))
        if verdict in (Verdict.PASS, Verdict.BLOCKED):
            assert any(self.verdicts[need].red for need in self.needs[key]) == verdict.red
        self.verdicts[key] = verdict

    def on_SendOrder(self, instruction):
        getattr(self, f"on_{type(instruction.order).__name__}")(instruction.slot, instruction.order)

    def on_CancelTask(self, slot, order):
        assert order.id in [start.task.id for start in self.slot_queues[slot]]
        self.frozen.discard((slot, order.id))

    def on_PauseTask(self, slot, order):
        assert order.id in [start.task.id for start in self.slot_queues[slot]]
        assert ((slot, order.id) in self.frozen) != order.paused
        self.frozen ^= {(slot, order.id)}

    def on_ReturnPrefetched(self, slot, _order):
        assert len(self.slot_queues[slot]) > 1

    def on_EmitEvent(self, instruction):
        if type(instruction.event).__name__ == "RunStopping":
            self.stopped = True
        elif type(instruction.event).__name__ == "WorkerLeft":
            self.removed.add(instruction.event.name)
            self.bad_workers += 1

    def on_Warn(self, instruction):
        self.bad_workers += 1

    def on_EndRun(self, close):
        assert not self.closed
        assert not self.in_slots()
        self.closed = close

    def end_one(self):
        rng = self.rng
        slot = rng.choice(sorted(self.slot_queues))
        is_returned = len(self.slot_queues[slot]) > 1 and rng.random() < 0.3
        start = self.take(slot, -1 if is_returned else 0)
        if is_returned:
            self.attempts[start.task.id] -= 1
            self.returned += 1
            self.feed(m.TaskReturned(start.position))
            return
        verdict = rng.choice([Verdict.PASS] * 8 + [Verdict.FAIL, Verdict.ERROR, Verdict.XFAIL])
        children = []
        verdict = Verdict.ERROR if slot // 10 in self.broken else verdict
        self.tries[start.task.id] += verdict is Verdict.FAIL
        if verdict is Verdict.PASS and rng.random() < 0.15:
            keys = self.children[start.task.id] = [f"{start.task.id}/{n}" for n in range(3)]
            for n, needs in self.edges(3).items():
                children.append(ChildTask(task(keys[n], **self.fields()), needs))
                self.needs[keys[n]] = [keys[need] for need in needs]
        event = ended(start, verdict, children, rng.choice([0, 1]))
        event.attempt.losses = start.losses
        self.feed(event)

    def step(self):
        rng = self.rng
        draw = rng.random()
        some = [rng.randrange(self.size)]
        if draw < 0.01:
            self.feed(m.StopRequested("stop", rng.random() < 0.5))
        elif draw < 0.05:
            self.feed(m.StopRequested("stop", positions=some))
        elif draw < 0.08:
            self.paused = True
            self.feed(m.PauseRequested(True))
        elif draw < 0.13:
            self.paused_tasks.add(f"t[n={some[0]}]")
            self.feed(m.PauseRequested(True, some))
        elif draw < 0.16:
            self.feed(m.ProcessSuspended(True))
            self.feed(m.ProcessSuspended(False))
        elif draw < 0.18 and self.is_cluster:
            self.join()
        elif draw < 0.2 and self.is_cluster:
            self.lose(rng.choice(self.workers))
        elif draw < 0.25:
            self.feed(m.TimePassed(0.5))
        elif self.slot_queues and draw < 0.4:
            self.feed(m.PacketBegan())
            for _ in range(rng.randint(1, 6)):
                if self.slot_queues:
                    self.end_one()
            self.feed(m.WorkContinued())
        elif self.slot_queues:
            self.end_one()
        else:
            self.paused = False
            self.paused_tasks = set()
            self.feed(m.PauseRequested(False))


@pytest.mark.parametrize(
    "seeds", [range(500), *(pytest.param(range(first, first + 500), marks=pytest.mark.slow) for first in (500, 1000))]
)
def test_each_task_gets_one_verdict_and_no_resource_is_exceeded(seeds):
    returned = bad_workers = 0
    for seed in seeds:
        simulation = Simulation(random.Random(seed))
        for _ in range(3 if simulation.is_cluster else 1):
            simulation.join()
        simulation.feed(m.RunOpened())
        for _ in range(2000):
            if not simulation.closed:
                simulation.step()
        assert simulation.closed, seed
        # A stopped run gives no verdict of its own to a task that never began; the store reads that as cancelled.
        must_end = [
            key
            for key in simulation.needs
            if not simulation.closed.stop_reason or simulation.attempts[key] or "/" in key
        ]
        assert all(key in simulation.verdicts for key in must_end), seed
        returned += simulation.returned
        bad_workers += simulation.bad_workers
    assert returned > 10
    assert bad_workers > 3
