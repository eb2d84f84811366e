"""Tells a broken worker from broken tasks.

An error on a remote worker is held back for a moment. After several in a row the worker gets no more tasks, and one
of them, the witness, runs on a healthy worker. If it does not err there, the worker is at fault and all run again.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from covey.model.verdict import Verdict
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.resources import WorkerResources
from covey.scheduler.tasks import TaskEntry, TaskTable

STREAK = 5
HOLD = 1.0


class ErrorStreak(Struct):
    errors: int = 0
    enough: int = STREAK
    held: list[TaskEntry] = []
    held_for: float = 0.0
    witness: TaskEntry | None = None
    evidence: str = ""


class BadWorkerDetector:
    def __init__(
        self,
        board: TaskTable,
        fleet: ClusterResources,
        settle: Callable[[TaskEntry], None],
        condemn: Callable[[str, str], None],
    ) -> None:
        """`settle` makes a job's last attempt its result; `condemn` takes a worker out."""
        self._board = board
        self._fleet = fleet
        self._settle = settle
        self._condemn = condemn
        self.doubts: dict[WorkerResources, ErrorStreak] = {}
        self._condemned: set[WorkerResources] = set()

    def on_other_verdict(self, job: TaskEntry, pool: WorkerResources) -> None:
        """After an attempt that was no error. The errors that this lets go may stop the run."""
        self._hear_witness(job)
        if (doubt := self.doubts.get(pool)) and not doubt.witness:
            self._release(self.doubts.pop(pool))

    def holds(self, job: TaskEntry, pool: WorkerResources) -> bool:
        """Takes note of an error, and says whether it must wait to become the result."""
        board = self._board
        attempt = job.attempts[-1]
        self._hear_witness(job)
        may_rerun = job.task.rerun and not job.losses and not (job.stop_reason or board.stop_reason)
        if pool in self._condemned:
            if may_rerun:
                board.run_again(job)
            return may_rerun
        doubt = self.doubts.setdefault(pool, ErrorStreak())
        doubt.errors += 1
        if not may_rerun or (len(self._fleet.pools) < 2 and not doubt.witness):
            return False
        if doubt.errors >= doubt.enough and not doubt.witness:
            suspects = frozenset(suspect.worker.name for suspect in self.doubts)
            if self._fleet.why_never(replace(job.want, not_on=suspects)):
                self._release(doubt)
                return False
            job.not_on = suspects
            doubt.witness = job
            doubt.evidence = attempt.reason
            self._fleet.set_open(pool, False)
            board.run_again(job)
            return True
        doubt.held.append(job)
        return True

    def tick(self, seconds: float) -> None:
        for pool, doubt in list(self.doubts.items()):
            if job := doubt.witness:
                if self._board.verdict(job.position) or self._fleet.why_never(replace(job.want, not_on=job.not_on)):
                    self._rule(pool, is_at_fault=False)
                    self._board.reconsider()
            elif doubt.held:
                doubt.held_for += seconds
                if doubt.held_for >= HOLD:
                    self._release(doubt)

    def _hear_witness(self, job: TaskEntry) -> None:
        for accused, case in list(self.doubts.items()) if job.not_on else ():
            if case.witness is job:
                self._rule(accused, is_at_fault=job.attempts[-1].verdict not in (Verdict.ERROR, Verdict.CANCELLED))

    def _rule(self, pool: WorkerResources, is_at_fault: bool) -> None:
        doubt = self.doubts[pool]
        if doubt.witness:
            doubt.witness.not_on = frozenset()
            doubt.witness = None
        if not is_at_fault:
            doubt.enough = 2 * doubt.errors
            self._fleet.set_open(pool, True)
            self._release(doubt)
            return
        del self.doubts[pool]
        self._condemned.add(pool)
        self._condemn(pool.worker.name, f"is set aside: {doubt.errors} errors in a row, such as: {doubt.evidence}")
        for job in doubt.held:
            if not self._board.verdict(job.position):
                self._board.run_again(job)

    def _release(self, doubt: ErrorStreak) -> None:
        held = doubt.held
        doubt.held = []
        doubt.held_for = 0.0
        for job in held:
            if not self._board.verdict(job.position):
                self._settle(job)
