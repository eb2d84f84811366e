"""The dispatcher alone, fed with facts."""

import random
from collections import Counter

import pytest

from covey.dispatch import messages as m
from covey.dispatch.dispatcher import BATCH, Dispatcher
from covey.model.attempt import Attempt
from covey.model.matrix import Matrix, Span
from covey.model.task import ONE_CPU, Check, Child, Command, Demand, Task
from covey.model.verdict import Verdict


def task(id, group=False, **fields):
    return Task(id, Command(b"/", [] if group else [b"x"]), Check(), **fields)


class Work:
    def __init__(self, size, make=lambda position: {}, needs=None):
        self.matrix, self.make, self.edges, self.made = Matrix({"t": Span("n", 0, size)}), make, needs or {}, 0

    def task(self, position):
        self.made += 1
        return task(f"t[n={position}]", **self.make(position))

    def needs(self, position):
        return self.edges.get(position, ())


def submitted(work, run=1):
    return m.Submitted(run, work, iter(work.matrix.positions()))


def ended(start, verdict=Verdict.PASS, children=(), seconds=1):
    attempt = Attempt(start.attempt, verdict, slot=start.slot, seconds=seconds)
    return m.AttemptEnded(start.run, start.position, attempt, children)


def starts(steps):
    return [step for step in steps if isinstance(step, m.Start)]


def test_late_and_repeated_reports_are_ignored():
    dispatcher = Dispatcher(Demand(1))
    (first,) = dispatcher.handle(submitted(Work(1, lambda _: {"retries": 1})))
    (second,) = dispatcher.handle(ended(first, Verdict.FAIL))
    assert dispatcher.handle(ended(first)) == []
    finish, close = dispatcher.handle(ended(second))
    assert (finish.record.verdict, close) == (Verdict.FLAKY, m.Close(1, ""))
    assert dispatcher.handle(ended(second)) == []


def test_tasks_are_made_only_when_they_are_due():
    work = Work(10**7)
    assert len(Dispatcher(Demand(2)).handle(submitted(work))) == work.made == 2


def test_tasks_that_one_need_sets_free_are_made_one_by_one():
    work, dispatcher = Work(5000, needs={n: [0] for n in range(1, 5000)}), Dispatcher(Demand(2))
    (build,) = dispatcher.handle(submitted(work))
    while dispatcher.has_more:
        assert dispatcher.handle(m.Nudged()) == []
    assert len(starts(dispatcher.handle(ended(build)))) == 2
    assert (work.made, dispatcher.has_more) == (3, False)


def test_a_stop_is_heard_amid_skipped_tasks():
    dispatcher = Dispatcher(Demand(1))
    assert len(dispatcher.handle(submitted(Work(10**7, lambda _: {"skip": "no"})))) == BATCH
    assert dispatcher.has_more
    assert dispatcher.handle(m.StopAsked(1, "stop"))[-1] == m.Close(1, "stop")


@pytest.mark.parametrize(
    ("small", "large"), [(Demand(1), Demand(4)), (Demand(1, 1), Demand(1, 4)), (Demand(1, 0, 1), Demand(2, 0, 4))]
)
def test_small_tasks_do_not_starve_a_large_one(small, large):
    dispatcher = Dispatcher(Demand(4, 4, 4))
    order = starts(dispatcher.handle(submitted(Work(100, lambda n: {"demand": large if n == 2 else small}))))
    for start in order:
        order += starts(dispatcher.handle(ended(start)))
    assert [start.position for start in order[:3]] == [0, 1, 2] and len(order) == 100


def test_tasks_that_wait_for_a_gpu_leave_the_cores_to_others():
    work = Work(60, lambda n: {"demand": Demand(1, 0, int(n < 50))})
    assert [start.position for start in Dispatcher(Demand(3, 0, 1)).handle(submitted(work))] == [0, 50, 51]


class World:
    """Plays the workers and the user, and checks every instruction."""

    def __init__(self, dice):
        self.dice, self.returned, self.fan_ins = dice, 0, dice.choice([[0], [0, 0, 1, 3], [0, 0, 1, 3]])
        self.capacity = Demand(dice.randint(1, 4), dice.randint(0, 4), dice.randint(0, 2))
        self.dispatcher, self.usual = Dispatcher(self.capacity), dice.choice([ONE_CPU, None])
        self.lines, self.frozen, self.verdicts, self.closed = {}, set(), {}, {}
        self.needs, self.children, self.attempts = {}, {}, Counter()
        self.paused, self.held, self.stopped, self.sizes = set(), set(), set(), {}

    def fields(self):
        dice = self.dice
        demand = Demand(dice.choice([1, 1, 1, 2, 3, 0]), dice.choice([0, 0, 1, 3]), dice.choice([0, 0, 0, 1, 2]))
        skip = "no" * (dice.random() < 0.05)
        demand = dice.choice([demand, ONE_CPU, self.usual or demand])
        return {"demand": demand, "retries": dice.randint(0, 2), "skip": skip, "group": dice.random() < 0.1}

    def edges(self, size):
        return {n: self.dice.sample(range(n), min(n, self.dice.choice(self.fan_ins))) for n in range(size)}

    def submit(self, run):
        size = self.sizes[run] = self.dice.randint(1, 25)
        fields, edges = [self.fields() for _ in range(size)], self.edges(size)
        self.needs |= {(run, f"t[n={n}]"): [(run, f"t[n={need}]") for need in edges[n]] for n in edges}
        order = iter(self.dice.sample(range(size), size))
        self.feed(m.Submitted(run, Work(size, fields.__getitem__, edges), order, self.dice.choice([None, None, 4])))

    def given(self):
        return [(start.run, start.task.id) for line in self.lines.values() for start in line]

    def feed(self, fact):
        for step in self.dispatcher.handle(fact):
            getattr(self, f"on_{type(step).__name__.lower()}")(step)
        running = [line[0] for line in self.lines.values()]
        gpus = [gpu for start in running for gpu in start.gpus]
        assert sum(start.cpus for start in running) <= self.capacity.cpus
        assert sum(start.task.demand.memory for start in running) <= self.capacity.memory
        assert len(set(gpus)) == len(gpus) and set(gpus) <= set(range(self.capacity.gpus))

    def on_start(self, start):
        key = start.run, start.task.id
        assert start.slot < self.capacity.cpus and key not in self.given() and key not in self.verdicts
        assert start.run not in self.stopped | self.paused
        assert not any(run == start.run and start.task.id.startswith(id) for run, id in self.held)
        assert all(self.verdicts[need] in (Verdict.PASS, Verdict.FLAKY) for need in self.needs[key])
        assert (start.cpus, len(start.gpus)) == (start.task.demand.cpus or self.capacity.cpus, start.task.demand.gpus)
        self.attempts[key] += 1
        assert start.attempt == self.attempts[key] <= start.task.retries + 1
        (line := self.lines.setdefault(start.slot, [])).append(start)
        assert len(line) == 1 or all(each.task.demand is ONE_CPU for each in line)

    def on_finish(self, finish):
        key, verdict = (finish.run, finish.record.id), finish.record.verdict
        assert key not in self.verdicts and key not in self.given()
        assert verdict.red or not any(self.verdicts[child].red for child in self.children.get(key, ()))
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

    def on_announce(self, step):
        if type(step.event).__name__ == "RunStopping":
            self.stopped.add(step.run)

    def on_close(self, close):
        assert close.run not in self.closed and all(run != close.run for run, _ in self.given())
        self.closed[close.run] = close.stop_reason

    def end_one(self):
        dice = self.dice
        line = self.lines[dice.choice(sorted(self.lines))]
        is_returned = len(line) > 1 and dice.random() < 0.3
        start = line.pop(-1 if is_returned else 0)
        if not line:
            del self.lines[start.slot]
        self.frozen.discard((start.slot, start.task.id))  # it may have ended just as it was frozen
        if is_returned:
            self.attempts[start.run, start.task.id] -= 1
            self.returned += 1
            self.feed(m.Returned(start.run, start.position))
            return
        verdict, children = dice.choice([Verdict.PASS] * 8 + [Verdict.FAIL, Verdict.ERROR, Verdict.XFAIL]), []
        if verdict is Verdict.PASS and dice.random() < 0.15:
            keys = self.children[start.run, start.task.id] = [(start.run, f"{start.task.id}/{n}") for n in range(3)]
            for n, needs in self.edges(3).items():
                children.append(Child(task(keys[n][1], **self.fields()), needs))
                self.needs[keys[n]] = [keys[need] for need in needs]
        self.feed(ended(start, verdict, children, dice.choice([0, 1])))

    def step(self):
        dice = self.dice
        run, throw = dice.choice([*self.sizes]), dice.random()
        some = [dice.randrange(self.sizes[run])]
        if throw < 0.01:
            self.feed(m.StopAsked(run, "stop", dice.random() < 0.5))
        elif throw < 0.05:
            self.feed(m.StopAsked(run, "stop", positions=some))
        elif throw < 0.08:
            self.paused.add(run)
            self.feed(m.PauseAsked(run, True))
        elif throw < 0.13:
            self.held.add((run, f"t[n={some[0]}]"))
            self.feed(m.PauseAsked(run, True, some))
        elif throw < 0.16:
            self.feed(m.Suspended(run, True))
            self.feed(m.Suspended(run, False))
        elif self.lines:
            self.end_one()
        else:
            self.paused.discard(run)
            self.held = {pair for pair in self.held if pair[0] != run}
            self.feed(m.PauseAsked(run, False))


@pytest.mark.parametrize("seeds", [range(first, first + 500) for first in (0, 500, 1000)])
def test_each_task_gets_one_verdict_and_no_resource_is_exceeded(seeds):
    returned = 0
    for seed in seeds:
        world = World(random.Random(seed))
        for run in (1, 2)[: 1 + seed % 2]:
            world.submit(run)
        for _ in range(2000):
            if len(world.closed) < len(world.sizes):
                world.step()
        assert len(world.closed) == len(world.sizes), seed
        # A stopped run gives no verdict of its own to a task that never began; the store reads that as cancelled.
        owed = [key for key in world.needs if not world.closed[key[0]] or world.attempts[key] or "/" in key[1]]
        assert all(key in world.verdicts for key in owed), seed
        returned += world.returned
    assert returned > 20
