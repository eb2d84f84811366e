"""The dispatcher against random mixes of gangs and small tasks."""

import random
from collections import Counter

from support.scheduling import Work, assigned, ended, gang, on_one_host, starts

from covey.model.task import Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler


class Hall:
    """Plays the workers, and checks every seat that is given."""

    def __init__(self, dice):
        self.dice, self.dispatcher, self.workers, self.gone = (
            dice,
            Scheduler(assigned(Work(24, self.fields))),
            [],
            set(),
        )
        self.seats, self.starts, self.verdicts, self.closed, self.moved = {}, {}, {}, False, 0

    def join(self):
        capacity, number = Resources(self.dice.randint(1, 4), self.dice.randint(0, 4)), len(self.workers)
        self.workers.append(
            Worker(str(number), capacity, {"host": [f"h{number // 2}"]}, 1000 * number, True, spare_slots=9)
        )
        self.feed(m.WorkerAdded(self.workers[-1]))

    def fields(self, _position):
        dice = self.dice
        shape = gang(dice.choice([0, 1, 2, 3, 5]), dice.random() < 0.2, dice.random() < 0.2)
        return {"demand": Resources(dice.choice([1, 1, 2]), dice.choice([0, 0, 1])), "gang": dice.choice([None, shape])}

    def feed(self, fact):
        for step in self.dispatcher.handle(fact):
            if isinstance(step, m.StartAttempt):
                shape, key = step.task.gang and step.task.gang.shape, step.task.id
                self.starts[key], self.seats[key] = step, [seat.slot for seat in step.seats] or [step.slot]
                assert not shape or len(step.seats) == (shape.size or len(step.seats))
                assert not self.gone & {slot // 1000 for slot in self.seats[key]}
            elif isinstance(step, m.MoveMember) and step.seat:
                self.seats[self.moving][step.rank] = step.seat.slot
                self.moved += 1
            elif isinstance(step, m.RecordResult):
                assert self.verdicts.setdefault(step.record.id, step.record) is step.record
            elif isinstance(step, m.EndRun):
                self.closed = True
        self.check()

    def check(self):
        slots, cpus, memory = [slot for own in self.seats.values() for slot in own], Counter(), Counter()
        assert len(set(slots)) == len(slots)
        for key, own in self.seats.items():
            task, on = self.starts[key].task, Counter(slot // 1000 for slot in own)
            if task.gang and task.gang.shape.spread:
                assert len({self.workers[slot // 1000].host for slot in own}) == len(own)
            for number, members in on.items():
                most = self.workers[number].capacity.cpus if task.gang and task.gang.shape.oversubscribe else 99
                cpus[number] += min(members * task.demand.cpus, most)
                memory[number] += members * task.demand.memory
        for number, worker in enumerate(self.workers):
            assert cpus[number] <= worker.capacity.cpus and memory[number] <= worker.capacity.memory

    def end(self, key):
        del self.seats[key]
        self.feed(ended(self.starts.pop(key)))

    def move_a_member(self, key):
        start, slots = self.starts[key], self.seats[key]
        if len(slots) > 1 and not start.task.gang.shape.oversubscribe:
            self.moving, before = key, slots[1]
            self.feed(m.MemberLost(start.position, 1))
            if slots[1] == before:
                self.end(key)


def test_gangs_get_all_their_seats_or_none_and_never_deadlock():
    moved = seated = 0
    for seed in range(400):
        hall = Hall(dice := random.Random(seed))
        for _ in range(dice.randint(1, 4)):
            hall.join()
        hall.feed(m.RunOpened())
        while hall.seats:
            key, throw = dice.choice(sorted(hall.seats)), dice.random()
            hall.join() if throw < 0.03 else hall.move_a_member(key) if throw < 0.2 else hall.end(key)
        assert hall.closed and len(hall.verdicts) == 24, seed
        assert all(r.verdict is Verdict.PASS or "needs" in r.reason for r in hall.verdicts.values()), seed
        moved, seated = moved + hall.moved, seated + sum(bool(r.attempts) for r in hall.verdicts.values())
    assert moved > 50 and seated > 5000


def test_a_stream_of_small_tasks_does_not_starve_a_gang():
    dispatcher, running = on_one_host(Work(1000, lambda at: {"gang": gang(4)} if at == 10 else {}), Resources(4))
    order = [start.position for start in running]
    while 10 not in order:
        running += (new := starts(dispatcher.handle(ended(running.pop(0)))))
        order += [start.position for start in new]
    assert order == [*range(11)]
