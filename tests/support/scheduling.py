"""Builds schedulers and their events, with no process."""

from covey.model.attempt import Attempt
from covey.model.command import Command
from covey.model.gang import Gang, GangShape
from covey.model.matrix import Matrix, RangeAxis
from covey.model.task import JudgeSpec, Task
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler


def task(id, group=False, **fields):
    return Task(id, Command(b"/", [] if group else [b"x"]), JudgeSpec(), **fields)


class Work:
    def __init__(self, size, make=lambda position: {}, needs=None):
        self.matrix, self.make, self.edges, self.made = Matrix({"t": RangeAxis("n", 0, size)}), make, needs or {}, 0

    def task(self, position):
        self.made += 1
        return task(f"t[n={position}]", **self.make(position))

    def needs(self, position):
        return self.edges.get(position, ())


def assigned(work, **terms):
    return m.SchedulerConfig(work, iter(work.matrix.positions()), **terms)


def ended(start, verdict=Verdict.PASS, children=(), seconds=1):
    attempt = Attempt(start.attempt, verdict, slot=start.slot, seconds=seconds)
    return m.AttemptEnded(start.position, attempt, children)


def on_one_host(work, capacity, **terms):
    return opened(work, [Worker("host", capacity)], **terms)


def starts(steps):
    return [step for step in steps if isinstance(step, m.StartAttempt)]


def gang(size, spread=False, oversubscribe=False):
    return Gang({"member": size}, GangShape(size, spread, oversubscribe), [], 0, None, False, {}, False)


def opened(work, workers, **terms):
    """The dispatcher, and its first instructions."""
    dispatcher = Scheduler(assigned(work, **terms))
    for worker in workers:
        assert dispatcher.handle(m.WorkerAdded(worker)) == []
    return dispatcher, dispatcher.handle(m.RunOpened())
