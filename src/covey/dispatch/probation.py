"""Tells a broken worker from broken tasks.

An error on a remote worker is held back for a moment. After several in a row the worker gets no more tasks, and one
of them, the witness, runs on a healthy worker. If it does not err there, the worker is at fault and all run again.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from covey.dispatch.board import Board, Job
from covey.dispatch.fleet import Fleet
from covey.dispatch.pool import Pool
from covey.model.verdict import Verdict

STREAK = 5
HOLD = 1.0


class _Doubt(Struct):
    errors: int = 0
    enough: int = STREAK
    held: list[tuple[Board, Job]] = []
    held_for: float = 0.0
    witness: tuple[Board, Job] | None = None
    evidence: str = ""


class Probation:
    def __init__(self, fleet: Fleet, settle: Callable[[Board, Job], None], condemn: Callable[[str, str], None]) -> None:
        """`settle` makes a job's last attempt its result; `condemn` takes a worker out."""
        self._fleet, self._settle, self._condemn = fleet, settle, condemn
        self.doubts: dict[Pool, _Doubt] = {}
        self._condemned: set[Pool] = set()

    def holds(self, board: Board, job: Job, pool: Pool) -> bool:
        """Takes note of the attempt that has just ended, and says whether its result must wait."""
        attempt = job.attempts[-1]
        for accused, case in list(self.doubts.items()) if job.not_on else ():
            if case.witness and case.witness[1] is job:
                self._rule(accused, is_at_fault=attempt.verdict not in (Verdict.ERROR, Verdict.CANCELLED))
        if attempt.verdict is not Verdict.ERROR:
            if (doubt := self.doubts.get(pool)) and not doubt.witness:
                self._release(self.doubts.pop(pool))
            return False
        may_rerun = job.task.rerun and not job.losses and not (job.stop_reason or board.stop_reason)
        if pool in self._condemned:
            if may_rerun:
                board.run_again(job)
            return may_rerun
        doubt = self.doubts.setdefault(pool, _Doubt())
        doubt.errors += 1
        if not may_rerun or (len(self._fleet.pools) < 2 and not doubt.witness):
            return False
        if doubt.errors >= doubt.enough and not doubt.witness:
            suspects = frozenset(suspect.worker.name for suspect in self.doubts)
            if self._fleet.why_never(replace(job.want, not_on=suspects)):
                self._release(doubt)
                return False
            job.not_on, doubt.witness, doubt.evidence = suspects, (board, job), attempt.reason
            self._fleet.set_open(pool, False)
            board.run_again(job)
            return True
        doubt.held.append((board, job))
        return True

    def tick(self, seconds: float) -> None:
        for pool, doubt in list(self.doubts.items()):
            if doubt.witness:
                board, job = doubt.witness
                if board.verdict(job.position) or self._fleet.why_never(replace(job.want, not_on=job.not_on)):
                    self._rule(pool, is_at_fault=False)
                    board.reconsider()
            elif doubt.held:
                doubt.held_for += seconds
                if doubt.held_for >= HOLD:
                    self._release(doubt)

    def _rule(self, pool: Pool, is_at_fault: bool) -> None:
        doubt = self.doubts[pool]
        if doubt.witness:
            doubt.witness[1].not_on, doubt.witness = frozenset(), None
        if not is_at_fault:
            doubt.enough = 2 * doubt.errors
            self._fleet.set_open(pool, True)
            self._release(doubt)
            return
        del self.doubts[pool]
        self._condemned.add(pool)
        self._condemn(pool.worker.name, f"is set aside: {doubt.errors} errors in a row, such as: {doubt.evidence}")
        for board, job in doubt.held:
            if not board.verdict(job.position):
                board.run_again(job)

    def _release(self, doubt: _Doubt) -> None:
        held, doubt.held, doubt.held_for = doubt.held, [], 0.0
        for board, job in held:
            if not board.verdict(job.position):
                self._settle(board, job)
