"""Several schedulers that share workers through a fair-share scheduler, with messages that take their time."""

import random
from collections import Counter, deque

from msgspec import msgpack
from support.scheduling import Tasks, ended, gang, scheduler_for

from covey.model.task import Resources
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.fair_share import FairShareScheduler


def copied(message):
    return msgpack.decode(msgpack.encode(message), type=type(message))


class Simulation:
    """Plays the workers and the connections between processes."""

    def __init__(self, *capacities, seed=0):
        self.rng = random.Random(seed)
        self.fair_share = FairShareScheduler()
        self.workers = [
            Worker(str(n), each, {"host": [str(n)]}, 1000 * n, True, spare_slots=9, address=f"at {n}")
            for n, each in enumerate(capacities)
        ]
        self.runs = {}
        self.from_runs = {}
        self.to_runs = {}
        self.running = []
        self.verdicts = {}

    def submit(self, run, user, tasks, priority=0, max_cpus=None):
        self.runs[run] = scheduler_for(tasks, shares_workers=True, max_cpus=max_cpus)
        self.from_runs[run] = deque()
        self.to_runs[run] = deque()
        self.fair_share.enter(run, user, priority)
        for worker in self.workers:
            self.feed(run, m.WorkerAdded(copied(worker)))
        self.feed(run, m.RunOpened())

    def feed(self, run, event):
        scheduler = self.runs[run]
        instructions = scheduler.handle(event)
        while scheduler.has_more:
            instructions += scheduler.handle(m.WorkContinued())
        for instruction in instructions:
            if isinstance(instruction, m.StartAttempt):
                self.running.append((run, instruction))
            elif isinstance(instruction, m.RecordResult):
                self.verdicts[run, instruction.record.id] = instruction.record.verdict
            elif isinstance(instruction, m.EndRun):
                self.from_runs[run].append(None)
        if update := scheduler.demand_update():
            self.from_runs[run].append(copied(update))
        scheduler.validate()
        self.check()

    def check(self):
        cpus = Counter()
        memory = Counter()
        gpus = Counter()
        for _, start in self.running:
            oversubscribes = start.task.gang and start.task.gang.shape.oversubscribe
            for rank, member in enumerate(start.members or [start]):
                cpus[member.slot // 1000] += 0 if oversubscribes and rank else member.cpus
                memory[member.slot // 1000] += start.task.demand.memory
                gpus.update((member.slot // 1000, gpu) for gpu in member.gpus)
        for number, worker in enumerate(self.workers):
            assert cpus[number] <= worker.capacity.cpus
            assert memory[number] <= worker.capacity.memory
        assert max(gpus.values(), default=1) == 1

    def deliver_one(self):
        """Delivers the next message of a random connection, and says whether there was one."""
        connections = [(run, queues) for queues in (self.from_runs, self.to_runs) for run in queues if queues[run]]
        if not connections:
            return False
        run, queues = self.rng.choice(connections)
        message = queues[run].popleft()
        if queues is self.to_runs:
            self.feed(run, message)
            return True
        if message is None:
            del self.runs[run], self.from_runs[run], self.to_runs[run]
            grants = self.fair_share.leave(run)
        else:
            grants = self.fair_share.on_demand(run, message)
        for other, granted in grants.items():
            self.to_runs[other].append(copied(granted))
        return True

    def settle(self):
        assert any(not self.deliver_one() for _ in range(2000)), "resources are granted and returned for ever"

    def end(self, attempt):
        self.running.remove(attempt)
        self.feed(attempt[0], ended(attempt[1]))

    def play(self, endings):
        for _ in range(endings):
            self.settle()
            self.end(self.running[0])
        self.settle()


def test_slots_are_divided_by_user_and_not_by_run():
    simulation = Simulation(Resources(4), Resources(2))
    for run in (1, 2, 3):
        simulation.submit(run, "many", Tasks(1_000_000))
    simulation.settle()
    simulation.submit(4, "one", Tasks(100))
    simulation.play(30)
    assert Counter(run for run, _ in simulation.running) == {1: 3, 4: 3}


def test_priority_orders_only_ones_own_runs():
    simulation = Simulation(Resources(2))
    simulation.submit(1, "a", Tasks(100))
    simulation.submit(2, "a", Tasks(100), priority=9)
    simulation.submit(3, "b", Tasks(100), priority=-9)
    simulation.play(10)
    assert sorted(run for run, _ in simulation.running) == [2, 3]


def test_a_run_keeps_to_its_limit_on_each_worker():
    simulation = Simulation(Resources(4), Resources(4))
    simulation.submit(1, "a", Tasks(100), max_cpus=3)
    simulation.play(20)
    assert Counter(start.slot // 1000 for _, start in simulation.running) == {0: 3, 1: 3}


def test_small_tasks_starve_no_large_one_of_any_run():
    simulation = Simulation(Resources(4), Resources(4))
    simulation.submit(1, "a", Tasks(1_000_000, lambda position: {"demand": Resources(4 if position == 20 else 1)}))
    simulation.play(10)
    simulation.submit(2, "b", Tasks(1, lambda _: {"gang": gang(8)}))
    simulation.play(40)
    assert (2, "t[n=0]") in simulation.verdicts
    assert (1, "t[n=20]") in simulation.verdicts


def test_no_resource_is_used_twice_and_every_run_ends():
    for seed in range(150):
        rng = random.Random(seed)
        capacities = [
            Resources(rng.randint(1, 4), rng.randint(0, 4), rng.randint(0, 2)) for _ in range(rng.randint(1, 3))
        ]
        simulation = Simulation(*capacities, seed=seed)
        sizes = {run: rng.randint(1, 12) for run in range(1, rng.randint(2, 5))}

        def fields(_position, rng=rng):
            shape = gang(rng.choice([0, 2, 3]), rng.random() < 0.2, rng.random() < 0.2)
            demand = Resources(rng.choice([1, 1, 1, 2, 0]), rng.choice([0, 0, 2]), rng.choice([0, 0, 0, 1]))
            return {"demand": demand, "gang": shape if rng.random() < 0.25 else None}

        due = list(sizes)
        for _ in range(20_000):
            if due and rng.random() < 0.2:
                run = due.pop(0)
                simulation.submit(
                    run, rng.randint(1, 2), Tasks(sizes[run], fields), max_cpus=rng.choice([None, None, 1, 2])
                )
            elif simulation.running and rng.random() < 0.3:
                simulation.end(rng.choice(simulation.running))
            elif not (simulation.deliver_one() or simulation.running or due):
                break
        assert not simulation.runs, seed
        assert len(simulation.verdicts) == sum(sizes.values()), seed
