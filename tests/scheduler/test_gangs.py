"""The scheduler against random mixes of gangs and small tasks."""

import random
from collections import Counter

from support.scheduling import Tasks, ended, gang, on_one_host, scheduler_for, starts

from covey.model.task import Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m


class Simulation:
    """Plays the workers, and checks every slot that is given."""

    def __init__(self, rng):
        self.rng = rng
        self.scheduler = scheduler_for(Tasks(24, self.fields))
        self.workers = []
        self.slots_of = {}
        self.starts = {}
        self.verdicts = {}
        self.closed = False
        self.moved = 0

    def join(self):
        capacity = Resources(self.rng.randint(1, 4), self.rng.randint(0, 4))
        number = len(self.workers)
        self.workers.append(
            Worker(str(number), capacity, {"host": [f"h{number // 2}"]}, 1000 * number, True, spare_slots=9)
        )
        self.feed(m.WorkerAdded(self.workers[-1]))

    def fields(self, _position):
        rng = self.rng
        shape = gang(rng.choice([0, 1, 2, 3, 5]), rng.random() < 0.2, rng.random() < 0.2)
        return {"demand": Resources(rng.choice([1, 1, 2]), rng.choice([0, 0, 1])), "gang": rng.choice([None, shape])}

    def feed(self, event):
        for instruction in self.scheduler.handle(event):
            if isinstance(instruction, m.StartAttempt):
                shape = instruction.task.gang and instruction.task.gang.shape
                key = instruction.task.id
                self.starts[key] = instruction
                self.slots_of[key] = [member.slot for member in instruction.members] or [instruction.slot]
                if shape:
                    assert len(instruction.members) == (shape.size or self.places_for(instruction.task))
                else:
                    assert not instruction.members
            elif isinstance(instruction, m.MoveMember) and instruction.placement:
                self.slots_of[self.moving][instruction.rank] = instruction.placement.slot
                self.moved += 1
            elif isinstance(instruction, m.RecordResult):
                assert self.verdicts.setdefault(instruction.record.id, instruction.record) is instruction.record
            elif isinstance(instruction, m.EndRun):
                self.closed = True
        self.scheduler.validate()
        self.check()

    def places_for(self, task):
        """Counts the members of a gang with size = "all": one for each worker that can take one, or for each host."""
        able = [
            w for w in self.workers if w.capacity.cpus >= task.demand.cpus and w.capacity.memory >= task.demand.memory
        ]
        return len({worker.host for worker in able} if task.gang.shape.spread else able)

    def check(self):
        slots = [slot for own in self.slots_of.values() for slot in own]
        cpus = Counter()
        memory = Counter()
        assert len(set(slots)) == len(slots)
        for key, own in self.slots_of.items():
            task = self.starts[key].task
            on = Counter(slot // 1000 for slot in own)
            if task.gang and task.gang.shape.spread:
                assert len({self.workers[slot // 1000].host for slot in own}) == len(own)
            for number, members in on.items():
                most = self.workers[number].capacity.cpus if task.gang and task.gang.shape.oversubscribe else 99
                cpus[number] += min(members * task.demand.cpus, most)
                memory[number] += members * task.demand.memory
        for number, worker in enumerate(self.workers):
            assert cpus[number] <= worker.capacity.cpus
            assert memory[number] <= worker.capacity.memory

    def end(self, key):
        del self.slots_of[key]
        self.feed(ended(self.starts.pop(key)))

    def move_a_member(self, key):
        start = self.starts[key]
        slots = self.slots_of[key]
        if len(slots) > 1 and not start.task.gang.shape.oversubscribe:
            self.moving = key
            before = slots[1]
            self.feed(m.MemberLost(start.position, 1))
            if slots[1] == before:
                self.end(key)


def test_gangs_get_all_their_slots_or_none_and_never_deadlock():
    moved = started = 0
    for seed in range(400):
        rng = random.Random(seed)
        simulation = Simulation(rng)
        for _ in range(rng.randint(1, 4)):
            simulation.join()
        simulation.feed(m.RunOpened())
        while simulation.slots_of:
            key = rng.choice(sorted(simulation.slots_of))
            draw = rng.random()
            if draw < 0.03:
                simulation.join()
            elif draw < 0.2:
                simulation.move_a_member(key)
            else:
                simulation.end(key)
        assert simulation.closed, seed
        assert len(simulation.verdicts) == 24, seed
        assert all(r.verdict is Verdict.PASS or "needs" in r.reason for r in simulation.verdicts.values()), seed
        moved += simulation.moved
        started += sum(bool(r.attempts) for r in simulation.verdicts.values())
    assert moved > 50
    assert started > 5000


def test_a_stream_of_small_tasks_does_not_starve_a_gang():
    scheduler, running = on_one_host(Tasks(1000, lambda at: {"gang": gang(4)} if at == 10 else {}), Resources(4))
    order = [start.position for start in running]
    while 10 not in order:
        new = starts(scheduler.handle(ended(running.pop(0))))
        running += new
        order += [start.position for start in new]
    assert order == [*range(11)]
