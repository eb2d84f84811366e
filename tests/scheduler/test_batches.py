"""Batches of tests, against slots that keep the protocol and act at random."""

import random
from collections import Counter, defaultdict

from support.scheduling import Tasks, ended, scheduler_for, task

from covey.model.found_test import FoundTest
from covey.model.task import ChildTask, Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import EndBatch
from covey.scheduler import messages as m


class Simulation:
    """Plays the slots. One finishes a batch's last test only once it has the EndBatch."""

    def __init__(self, rng):
        self.rng = rng
        self.scheduler = scheduler_for(Tasks(3))
        self.queues = defaultdict(list)
        self.ended_batches = set()
        self.replies = []  # on their way to the scheduler
        self.results = {}
        self.tests = 0
        self.recalls = 0
        self.is_over = False
        self.feed(m.WorkerAdded(Worker("host", Resources(rng.randint(1, 4)))))
        self.feed(m.RunOpened())

    def children(self, parent):
        rng = self.rng
        is_resident = rng.random() < 0.7
        size = rng.choice([1, 4, 30])
        children = []
        for n in range(rng.randint(1, 40)):
            test = FoundTest(
                str(n), batch=rng.choice(["", "", "", None]), group=rng.choice([str(n // size)] * 3 + [""])
            )
            test.locks = {"one": 1} if rng.random() < 0.1 else {}
            child = task(f"{parent}/{n}", test=test, is_resident=is_resident, retries=rng.randint(0, 1))
            children.append(ChildTask(child, after=[n - 1] if n and rng.random() < 0.05 else []))
            if n % 10 == 9:
                children[-2].cleanups = [n]
                children[-1].after = [n - 1]
                test.batch = None
        self.tests += len(children)
        return children

    def feed(self, event):
        for instruction in self.scheduler.handle(event):
            if isinstance(instruction, m.StartAttempt):
                assert instruction.batch not in self.ended_batches
                self.queues[instruction.slot].append(instruction)
            elif isinstance(instruction, m.SendOrder) and isinstance(instruction.order, EndBatch):
                self.ended_batches.add(instruction.order.batch)
            elif isinstance(instruction, m.SendOrder):
                queue = self.queues[instruction.slot]
                if queue and queue[0].task.is_resident:
                    self.recalls += len(queue) > 1
                    self.replies += [m.TaskReturned(start.position) for start in queue[1:]]
                    del queue[1:]
            elif isinstance(instruction, m.RecordResult):
                assert self.results.setdefault(instruction.record.id, instruction.record) is instruction.record
            elif isinstance(instruction, m.EndRun):
                self.is_over = True
        self.scheduler.validate()
        running = [queue[0].task.test for queue in self.queues.values() if queue]
        assert Counter(name for test in running if test for name in test.locks)["one"] <= 1

    def can_finish(self, queue):
        first = queue[0]
        return not first.batch or first.batch in self.ended_batches or (first.task.is_resident and len(queue) > 1)

    def step(self):
        """Does one thing, and says whether anything could be done."""
        rng = self.rng
        able = [queue for queue in self.queues.values() if queue and self.can_finish(queue)]
        if self.scheduler.has_more:
            self.feed(m.WorkContinued())
        elif len(self.replies) > 1 and rng.random() < 0.5:
            packet, self.replies = self.replies, []
            for event in (m.PacketBegan(), *packet, m.WorkContinued()):
                self.feed(event)
        elif self.replies and (not able or rng.random() < 0.7):
            self.feed(self.replies.pop(0))
        elif not able:
            return False
        elif rng.random() < 0.1:
            self.feed(m.TimePassed(0.5))
        elif rng.random() < 0.02:
            self.feed(m.PauseRequested(True))
            self.feed(m.PauseRequested(False))
        else:
            start = rng.choice(able).pop(0)
            if start.task.test:
                verdict = Verdict.FAIL if rng.random() < 0.1 else Verdict.PASS
                self.replies.append(ended(start, verdict, seconds=rng.choice([0.001, 0.001, 0.1, 2])))
            else:
                self.replies.append(ended(start, children=self.children(start.task.id), seconds=0.2))
        return True


def test_every_test_gets_one_result_and_no_slot_waits_for_ever():
    recalls = 0
    for seed in range(150):
        simulation = Simulation(random.Random(seed))
        while not simulation.is_over:
            assert simulation.step(), seed
        assert len(simulation.results) == 3 + simulation.tests, seed
        recalls += simulation.recalls
    assert recalls > 50


def test_a_stop_ends_the_run_with_the_cleanups_that_are_due():
    cleaned = 0
    for seed in range(150):
        rng = random.Random(seed)
        simulation = Simulation(rng)
        for _ in range(rng.randint(0, 100)):
            simulation.step()
        table = simulation.scheduler.table
        due = [*map(table.id, table.due_cleanups - table.running.keys())]
        simulation.feed(m.StopRequested("enough"))
        while not simulation.is_over:
            assert simulation.step(), seed
        assert all(simulation.results[id].attempts for id in due), seed
        cleaned += len(due)
    assert cleaned > 10


class QuickGroups(Simulation):
    """Has six groups of three tests under each parent."""

    def children(self, parent):
        tests = [FoundTest(str(n), batch="", group=f"{parent}/{n // 3}") for n in range(18)]
        return [ChildTask(task(f"{parent}/{test.name}", test=test, is_resident=True)) for test in tests]


def test_the_quick_tests_of_a_group_stay_in_one_slot():
    for seed in range(30):
        simulation = QuickGroups(random.Random(seed))
        slots = defaultdict(set)
        while not simulation.is_over:
            queue = simulation.rng.choice(
                [each for each in simulation.queues.values() if each and simulation.can_finish(each)]
            )
            start = queue.pop(0)
            if start.task.test:
                slots[start.task.test.group].add(start.slot)
                simulation.feed(ended(start, seconds=0.001))
            else:
                simulation.feed(ended(start, children=simulation.children(start.task.id), seconds=0.2))
        assert [*map(len, slots.values())] == [1] * 18, seed
