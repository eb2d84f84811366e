"""covey's cost for each task on Dask and MPI, and its coordinator against a large simulated fleet."""

import contextlib
import importlib.util
import resource
import subprocess
import sys
import time
from collections import deque

from measure import BIN, COVEY, TRUE, Usage, in_turns, main, measure, print_ratios, xargs

import covey
from covey.backends.backend import WorkerConnected
from covey.backends.factory import BackendFactory
from covey.coordinator.loop import CoordinatorConfig
from covey.coordinator.run import execute
from covey.model.attempt import Attempt
from covey.model.request import RunOptions, RunRequest, Selection
from covey.model.task import Resources
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, StartTask, TasksReturned
from covey.store.database import Database
from covey.suite.plan import Plan
from covey.suite.suite import source_of
from covey.system.host import native
from covey.worker.host import host_info

TASKS = 20_000

HYPERQUEUE = f"""
import time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster() as cluster:
    for _ in range(2):
        cluster.start_worker(WorkerConfig(cores=1))
    client = cluster.client()
    time.sleep(2)
    started, job = time.perf_counter(), Job()
    for n in range({TASKS}):
        job.program([{TRUE!r}, str(n)], stdout=None, stderr=None)
    assert client.wait_for_jobs([client.submit(job)])
    print(time.perf_counter() - started)
"""


@contextlib.contextmanager
def running(*arguments):
    with subprocess.Popen([COVEY, *arguments], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.terminate()


def backends(folder):
    print(f"{TASKS:,} × {TRUE} on two workers of one slot")
    join = folder / "cluster/join.json"

    def on(where, *launcher):
        usage = measure(
            [*launcher, COVEY, "run", "--on", where, "-j1", "-a", f"n=1..{TASKS}", "--", TRUE, "{n}"], folder
        )
        run = covey.open_run(state=folder / ".covey")
        assert (run.counts, run.slots) == ({"pass": TASKS}, 2)
        return usage

    def dask():
        """The cluster is up before the clock starts, and gone while the others run."""
        worker = ("worker", join, "-j1", "--dir", folder / "worker")
        with running("scheduler", "--dir", join.parent), running(*worker), running(*worker):
            return on(join)

    def hyperqueue():
        output = subprocess.check_output([sys.executable, "-c", HYPERQUEUE], cwd=folder, stderr=subprocess.DEVNULL)
        return Usage(float(output.split()[-1]))

    contenders = {
        "xargs": xargs(folder, TASKS, 2),
        "covey on Dask": dask,
        "covey on MPI": lambda: on("mpi", BIN / "mpiexec", "-n", "3"),
    }
    print_ratios(in_turns(contenders, 3), "xargs")
    if importlib.util.find_spec("hyperqueue"):
        print_ratios(in_turns({"xargs": contenders["xargs"], "HyperQueue": hyperqueue}, 1), "xargs")
    else:
        print("  HyperQueue is not installed")


class SimulatedCluster:
    """Each task passes at once, and is said to have taken `seconds`. Slots answer in turn."""

    def __init__(self, workers, slots, seconds):
        info = host_info(Resources(slots), ".")
        self.events = [
            WorkerConnected(Worker(f"w{n}", Resources(slots), {}, n * slots, True), info) for n in range(workers)
        ]
        self.queues, self.busy = [deque() for _ in range(workers * slots)], deque()
        self.slots, self.seconds = slots, seconds

    def pending_workers(self):
        return [""] * len(self.events)

    def send(self, slot, order):
        queue = self.queues[slot]
        if isinstance(order, StartTask):
            self.busy += [] if queue else [slot]
            queue.append(order)
        else:
            self.events.append(TasksReturned(slot, [queue.pop().task.id for _ in range(len(queue) - 1)]))

    def wait(self, _seconds):
        events, self.events = self.events, []
        for _ in range(min(1000, len(self.busy))):
            start = (queue := self.queues[slot := self.busy.popleft()]).popleft()
            self.busy += [slot] if queue else []
            attempt = Attempt(1, covey.Verdict.PASS, "", f"w{slot // self.slots}", slot, time.time(), self.seconds)
            events.append(AttemptFinished(start.task.id, attempt))
        return events

    def close(self):
        pass


def simulate(folder, seconds, size=1000):
    suite = covey.Suite(folder).axis("a", range(size)).axis("b", range(1000)).task("t", run=[TRUE, "{a}", "{b}"])
    factory = BackendFactory(
        open=lambda *_: SimulatedCluster(1000, 32, seconds), scratch_root=str(folder), is_cluster=True
    )
    started, state = time.perf_counter(), f"{folder}/{seconds}"
    plan, request = Plan(suite, Selection(), {}), RunRequest(source_of(suite), Selection())
    execute(
        plan, request, Database(state, create=True), CoordinatorConfig(factory, RunOptions(), covey.Control()), None
    )
    rate = size * 1000 / (time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * native.MAXRSS_UNIT
    assert covey.open_run(state=state).counts == {"pass": size * 1000}
    print(f"  tasks of {seconds} s: {rate:,.0f} results a second, {peak / 1e6:.0f} MB")


def fleet(folder):
    print("coordinator, scheduler and store against 1,000 simulated workers × 32 slots, 1,000,000 tasks")
    for seconds in (2, 0.001):
        script = f"from clusters import simulate; simulate({str(folder)!r}, {seconds})"
        subprocess.run([sys.executable, "-c", script], cwd=sys.path[0], check=True)


if __name__ == "__main__":
    main(backends, fleet)
