"""The dispatcher against random suites, users and workers."""

import random
from collections import Counter

import pytest
from support.scheduling import Work, ended, task

from covey.model.task import ONE_CPU, ChildTask, Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler

pytestmark = pytest.mark.slow


class World:
    """Plays the workers and the user, and checks every instruction."""

    def __init__(self, dice):
        self.dice, self.returned, self.fan_ins = dice, 0, dice.choice([[0], [0, 0, 1, 3], [0, 0, 1, 3]])
        self.usual, self.is_cluster = dice.choice([ONE_CPU, None]), dice.random() < 0.6
        self.workers, self.out, self.broken, self.tries, self.set_aside = [], set(), set(), Counter(), 0
        self.lines, self.frozen, self.verdicts, self.closed = {}, set(), {}, None
        self.needs, self.children, self.attempts = {}, {}, Counter()
        self.paused, self.held, self.stopped, self.size = False, set(), False, dice.randint(1, 40)
        fields, edges = [self.fields() for _ in range(self.size)], self.edges(self.size)
        self.needs |= {f"t[n={n}]": [f"t[n={need}]" for need in edges[n]] for n in edges}
        order = iter(dice.sample(range(self.size), self.size))
        work, limit = Work(self.size, fields.__getitem__, edges), dice.choice([None, None, None, 4])
        self.dispatcher = Scheduler(m.SchedulerConfig(work, order, limit, patience=2 * self.is_cluster))

    def join(self):
        dice, number = self.dice, len(self.workers)
        capacity = Resources(dice.randint(1, 4), dice.randint(0, 4), dice.randint(0, 2))
        lacks = frozenset([b"cc"] if dice.random() < 0.2 else [])
        self.workers.append(
            Worker(str(number), capacity, {"os": [dice.choice("ab")]}, 10 * number, self.is_cluster, lacks)
        )
        self.broken |= {number} if dice.random() < 0.2 else set()
        self.feed(m.WorkerAdded(self.workers[-1]))

    def lose(self, worker):
        self.out.add(worker.name)
        self.feed(m.WorkerRemoved(worker.name, "is lost"))
        for slot in worker.slots:
            while slot in self.lines:
                fact = ended(start := self.take(slot, 0), Verdict.ERROR)
                fact.attempt.lost = True
                self.feed(fact)
                assert start.task.rerun or start.task.id in self.verdicts

    def take(self, slot, index):
        start = self.lines[slot].pop(index)
        if not self.lines[slot]:
            del self.lines[slot]
        self.frozen.discard((start.slot, start.task.id))  # it may have ended just as it was frozen
        return start

    def fields(self):
        dice = self.dice
        demand = Resources(dice.choice([1, 1, 1, 2, 3, 0]), dice.choice([0, 0, 1, 3]), dice.choice([0, 0, 0, 1, 2]))
        skip = "no" * (dice.random() < 0.05)
        labelled = Resources(labels=(("os", (dice.choice("abc"),)),))
        demand = dice.choice([demand, labelled, ONE_CPU, ONE_CPU, self.usual or demand])
        return {
            "rerun": dice.random() < 0.9,
            "tools": dice.choice([[], [], [b"cc"]]),
            "demand": demand,
            "retries": dice.randint(0, 2),
            "skip": skip,
            "group": dice.random() < 0.1,
        }

    def edges(self, size):
        return {n: self.dice.sample(range(n), min(n, self.dice.choice(self.fan_ins))) for n in range(size)}

    def given(self):
        return [start.task.id for line in self.lines.values() for start in line]

    def feed(self, fact):
        for step in self.dispatcher.handle(fact):
            getattr(self, f"on_{type(step).__name__.lower()}")(step)
        for worker in self.workers:
            running = [self.lines[slot][0] for slot in worker.slots if slot in self.lines]
            gpus = [gpu for start in running for gpu in start.gpus]
            assert sum(start.cpus for start in running) <= worker.capacity.cpus
            assert sum(start.task.demand.memory for start in running) <= worker.capacity.memory
            assert len(set(gpus)) == len(gpus) and set(gpus) <= set(range(worker.capacity.gpus))

    def on_start(self, start):
        key, worker = start.task.id, self.workers[start.slot // 10]
        assert start.slot in worker.slots and key not in self.given() and key not in self.verdicts
        assert worker.name not in self.out and worker.has(start.task.demand.labels)
        assert worker.lacks.isdisjoint(start.task.tools) and (start.task.rerun or not start.losses)
        assert not (self.stopped or self.paused)
        assert not any(start.task.id.startswith(id) for id in self.held)
        assert all(self.verdicts[need] in (Verdict.PASS, Verdict.FLAKY) for need in self.needs[key])
        assert (start.cpus, len(start.gpus)) == (start.task.demand.cpus or worker.capacity.cpus, start.task.demand.gpus)
        self.attempts[key] += 1
        assert start.attempt == self.attempts[key] <= start.task.retries + 1 + start.losses and start.losses < 3
        (line := self.lines.setdefault(start.slot, [])).append(start)
        assert len(line) == 1 or all(
            each.task.rerun and each.cpus == 1 and not each.task.demand.memory for each in line
        )

    def on_finish(self, finish):
        key, verdict = finish.record.id, finish.record.verdict
        assert key not in self.verdicts and key not in self.given()
        assert verdict.red or not any(self.verdicts[child].red for child in self.children.get(key, ()))
        if not verdict.red and (attempts := finish.record.attempts):
            assert not attempts[-1].lost and len(attempts) == self.attempts[key]
            assert (verdict is Verdict.FLAKY) == (attempts[-1].verdict is Verdict.PASS and self.tries[key] > 0)
        assert all(child in self.verdicts for child in self.children.get(key, ()))
        if verdict in (Verdict.PASS, Verdict.BLOCKED):
            assert any(self.verdicts[need].red for need in self.needs[key]) == verdict.red
        self.verdicts[key] = verdict

    def on_cancel(self, step):
        assert step.id in [start.task.id for start in self.lines[step.slot]]
        self.frozen.discard((step.slot, step.id))

    def on_freeze(self, step):
        assert step.id in [start.task.id for start in self.lines[step.slot]]
        assert ((step.slot, step.id) in self.frozen) != step.frozen
        self.frozen ^= {(step.slot, step.id)}

    def on_recall(self, step):
        assert len(self.lines[step.slot]) > 1

    def on_announce(self, step):
        if type(step.event).__name__ == "RunStopping":
            self.stopped = True
        elif type(step.event).__name__ == "WorkerLeft":
            self.out.add(step.event.name)
            self.set_aside += 1

    def on_close(self, close):
        assert not (self.closed or self.given())
        self.closed = close

    def end_one(self):
        dice = self.dice
        slot = dice.choice(sorted(self.lines))
        is_returned = len(self.lines[slot]) > 1 and dice.random() < 0.3
        start = self.take(slot, -1 if is_returned else 0)
        if is_returned:
            self.attempts[start.task.id] -= 1
            self.returned += 1
            self.feed(m.TaskReturned(start.position))
            return
        verdict, children = dice.choice([Verdict.PASS] * 8 + [Verdict.FAIL, Verdict.ERROR, Verdict.XFAIL]), []
        verdict = Verdict.ERROR if slot // 10 in self.broken else verdict
        self.tries[start.task.id] += verdict is Verdict.FAIL
        if verdict is Verdict.PASS and dice.random() < 0.15:
            keys = self.children[start.task.id] = [f"{start.task.id}/{n}" for n in range(3)]
            for n, needs in self.edges(3).items():
                children.append(ChildTask(task(keys[n], **self.fields()), needs))
                self.needs[keys[n]] = [keys[need] for need in needs]
        fact = ended(start, verdict, children, dice.choice([0, 1]))
        fact.attempt.losses = start.losses
        self.feed(fact)

    def step(self):
        dice = self.dice
        throw = dice.random()
        some = [dice.randrange(self.size)]
        if throw < 0.01:
            self.feed(m.StopRequested("stop", dice.random() < 0.5))
        elif throw < 0.05:
            self.feed(m.StopRequested("stop", positions=some))
        elif throw < 0.08:
            self.paused = True
            self.feed(m.PauseRequested(True))
        elif throw < 0.13:
            self.held.add(f"t[n={some[0]}]")
            self.feed(m.PauseRequested(True, some))
        elif throw < 0.16:
            self.feed(m.ProcessSuspended(True))
            self.feed(m.ProcessSuspended(False))
        elif throw < 0.18 and self.is_cluster:
            self.join()
        elif throw < 0.2 and self.is_cluster:
            self.lose(dice.choice(self.workers))
        elif throw < 0.25:
            self.feed(m.TimePassed(0.5))
        elif self.lines:
            self.end_one()
        else:
            self.paused, self.held = False, set()
            self.feed(m.PauseRequested(False))


@pytest.mark.parametrize("seeds", [range(first, first + 500) for first in (0, 500, 1000)])
def test_each_task_gets_one_verdict_and_no_resource_is_exceeded(seeds):
    returned = set_aside = 0
    for seed in seeds:
        world = World(random.Random(seed))
        for _ in range(1 + 2 * world.is_cluster):
            world.join()
        world.feed(m.RunOpened())
        for _ in range(2000):
            if not world.closed:
                world.step()
        assert world.closed, seed
        # A stopped run gives no verdict of its own to a task that never began; the store reads that as cancelled.
        owed = [key for key in world.needs if not world.closed.stop_reason or world.attempts[key] or "/" in key]
        assert all(key in world.verdicts for key in owed), seed
        returned, set_aside = returned + world.returned, set_aside + world.set_aside
    assert returned > 10 and set_aside > 3
