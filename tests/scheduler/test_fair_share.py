"""Several dispatchers that share workers through an arbiter, with messages that take their time."""

import random
from collections import Counter, deque

from msgspec import msgpack
from support.scheduling import Work, assigned, ended, gang

from covey.model.task import Resources
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.fair_share import FairShareScheduler
from covey.scheduler.scheduler import Scheduler


def copied(message):
    return msgpack.decode(msgpack.encode(message), type=type(message))


class Pool:
    """Plays the workers and the lines between processes."""

    def __init__(self, *capacities, seed=0):
        self.dice, self.arbiter = random.Random(seed), FairShareScheduler()
        self.workers = [
            Worker(str(n), each, {"host": [str(n)]}, 1000 * n, True, spare_slots=9, address=f"at {n}")
            for n, each in enumerate(capacities)
        ]
        self.runs, self.up, self.down, self.running, self.verdicts = {}, {}, {}, [], {}

    def submit(self, run, user, work, priority=0, most_cpus=None):
        self.runs[run], self.up[run], self.down[run] = Scheduler(assigned(work), True, most_cpus), deque(), deque()
        self.arbiter.enter(run, user, priority)
        for worker in self.workers:
            self.feed(run, m.WorkerAdded(copied(worker)))
        self.feed(run, m.RunOpened())

    def feed(self, run, fact):
        dispatcher = self.runs[run]
        steps = dispatcher.handle(fact)
        while dispatcher.has_more:
            steps += dispatcher.handle(m.Continued())
        for step in steps:
            if isinstance(step, m.StartAttempt):
                self.running.append((run, step))
            elif isinstance(step, m.RecordResult):
                self.verdicts[run, step.record.id] = step.record.verdict
            elif isinstance(step, m.EndRun):
                self.up[run].append(None)
        if claim := dispatcher.claim():
            self.up[run].append(copied(claim))
        self.check()

    def check(self):
        cpus, memory, gpus = Counter(), Counter(), Counter()
        for _, start in self.running:
            crowds = start.task.gang and start.task.gang.shape.oversubscribe
            for rank, seat in enumerate(start.seats or [start]):
                cpus[seat.slot // 1000] += 0 if crowds and rank else seat.cpus
                memory[seat.slot // 1000] += start.task.demand.memory
                gpus.update((seat.slot // 1000, gpu) for gpu in seat.gpus)
        for number, worker in enumerate(self.workers):
            assert cpus[number] <= worker.capacity.cpus and memory[number] <= worker.capacity.memory
        assert max(gpus.values(), default=1) == 1

    def deliver_one(self):
        if not (lines := [(run, way) for way in (self.up, self.down) for run in way if way[run]]):
            return False
        run, way = self.dice.choice(lines)
        message = way[run].popleft()
        if way is self.down:
            self.feed(run, message)
            return True
        if message is None:
            del self.runs[run], self.up[run], self.down[run]
        for other, news in (self.arbiter.on_claim(run, message) if message else self.arbiter.leave(run)).items():
            self.down[other].append(copied(news))
        return True

    def settle(self):
        assert any(not self.deliver_one() for _ in range(2000)), "room goes to and fro"

    def end(self, attempt):
        self.running.remove(attempt)
        self.feed(attempt[0], ended(attempt[1]))

    def play(self, endings):
        for _ in range(endings):
            self.settle()
            self.end(self.running[0])
        self.settle()


def test_slots_are_divided_by_user_and_not_by_run():
    pool = Pool(Resources(4), Resources(2))
    for run in (1, 2, 3):
        pool.submit(run, "many", Work(1_000_000))
    pool.settle()
    pool.submit(4, "one", Work(100))
    pool.play(30)
    assert Counter(run for run, _ in pool.running) == {1: 3, 4: 3}


def test_priority_orders_only_ones_own_runs():
    pool = Pool(Resources(2))
    pool.submit(1, "a", Work(100))
    pool.submit(2, "a", Work(100), priority=9)
    pool.submit(3, "b", Work(100), priority=-9)
    pool.play(10)
    assert sorted(run for run, _ in pool.running) == [2, 3]


def test_a_run_keeps_to_its_limit_on_each_worker():
    pool = Pool(Resources(4), Resources(4))
    pool.submit(1, "a", Work(100), most_cpus=3)
    pool.play(20)
    assert Counter(start.slot // 1000 for _, start in pool.running) == {0: 3, 1: 3}


def test_small_tasks_starve_no_large_one_of_any_run():
    pool = Pool(Resources(4), Resources(4))
    pool.submit(1, "a", Work(1_000_000, lambda position: {"demand": Resources(4 if position == 20 else 1)}))
    pool.play(10)
    pool.submit(2, "b", Work(1, lambda _: {"gang": gang(8)}))
    pool.play(40)
    assert (2, "t[n=0]") in pool.verdicts and (1, "t[n=20]") in pool.verdicts


def test_no_room_is_used_twice_and_every_run_ends():
    for seed in range(150):
        dice = random.Random(seed)
        capacities = [
            Resources(dice.randint(1, 4), dice.randint(0, 4), dice.randint(0, 2)) for _ in range(dice.randint(1, 3))
        ]
        pool, sizes = Pool(*capacities, seed=seed), {run: dice.randint(1, 12) for run in range(1, dice.randint(2, 5))}

        def fields(_position, dice=dice):
            shape = gang(dice.choice([0, 2, 3]), dice.random() < 0.2, dice.random() < 0.2)
            demand = Resources(dice.choice([1, 1, 1, 2, 0]), dice.choice([0, 0, 2]), dice.choice([0, 0, 0, 1]))
            return {"demand": demand, "gang": shape if dice.random() < 0.25 else None}

        due = list(sizes)
        for _ in range(20_000):
            if due and dice.random() < 0.2:
                run = due.pop(0)
                pool.submit(run, dice.randint(1, 2), Work(sizes[run], fields), 0, dice.choice([None, None, 1, 2]))
            elif pool.running and dice.random() < 0.3:
                pool.end(dice.choice(pool.running))
            elif not (pool.deliver_one() or pool.running or due):
                break
        assert not pool.runs and len(pool.verdicts) == sum(sizes.values()), seed
