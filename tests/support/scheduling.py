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


class Tasks:
    """The tasks t[n=0], t[n=1] and so on. `fields` gives each one's fields by its position."""

    def __init__(self, size, fields=lambda position: {}, needs=None):
        self.matrix = Matrix({"t": RangeAxis("n", 0, size)})
        self.fields = fields
        self.edges = needs or {}
        self.made = 0

    def task(self, position):
        self.made += 1
        return task(f"t[n={position}]", **self.fields(position))

    def needs(self, position):
        return self.edges.get(position, ())


def task(id, group=False, **fields):
    return Task(id, Command(b"/", [] if group else [b"x"]), JudgeSpec(), **fields)


def gang(size, spread=False, oversubscribe=False):
    return Gang({"member": size}, GangShape(size, spread, oversubscribe))


def scheduler_for(tasks, **config):
    return Scheduler(m.SchedulerConfig(tasks, iter(tasks.matrix.positions()), **config))


def opened(tasks, workers, **config):
    """Returns a scheduler with these workers, and its first instructions."""
    scheduler = scheduler_for(tasks, **config)
    for worker in workers:
        assert scheduler.handle(m.WorkerAdded(worker)) == []
    return scheduler, scheduler.handle(m.RunOpened())


def on_one_host(tasks, capacity, **config):
    return opened(tasks, [Worker("host", capacity)], **config)


def ended(start, verdict=Verdict.PASS, children=(), seconds=1):
    attempt = Attempt(start.attempt, verdict, slot=start.slot, seconds=seconds)
    return m.AttemptEnded(start.position, attempt, children)


def starts(instructions):
    return [each for each in instructions if isinstance(each, m.StartAttempt)]
