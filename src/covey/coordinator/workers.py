"""Tries a worker before it gets tasks: the suite's checks, and the versions of its tools. Both run as tasks do."""

from __future__ import annotations

import bisect
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.backends.backend import Backend, BackendEvent, WorkerConnected, WorkerLost
from covey.model.command import Command, late_mark
from covey.model.task import JudgeSpec, Labels, Task
from covey.model.text import escape_surrogates, join_truncated, to_text
from covey.model.verdict import Verdict
from covey.model.worker import GROUP_LABEL, Inspection, Worker, labels_text
from covey.protocol.fair_share import ReservedGroups
from covey.protocol.slot import AttemptFinished, StartTask
from covey.suite.plan import Plan

if TYPE_CHECKING:
    pass


_GLANCE = 0.05
VERSION_WITHIN = 10.0
_TOOL = "the tool "


class Preflight:
    def __init__(self, backend: Backend, arrived: WorkerConnected, checks: list[Task], tools: list[bytes]) -> None:
        self.worker = arrived.worker
        facts = arrived.facts
        capacity = facts.capacity
        self.inspection = Inspection(
            self.worker.name,
            covey=facts.covey,
            python=facts.python,
            platform=facts.platform,
            slots=capacity.cpus,
            memory=capacity.memory,
            gpus=capacity.gpus,
            scratch_free=facts.scratch_free,
            sees_suite=not self.worker.gets_files,
            labels=self.worker.labels,
        )
        self._send: Callable[[int, StartTask], None] = backend.send
        self._tools = {_TOOL + escape_surrogates(to_text(tool)): tool for tool in tools}
        checks = [check for check in checks if self.worker.has(check.demand.labels)]
        self.inspection.checks = dict.fromkeys((check.id for check in checks), "")
        self.inspection.tools = dict.fromkeys(id.removeprefix(_TOOL) for id in self._tools)
        self._due = deque([*checks, *(_version_task(id, tool) for id, tool in self._tools.items())])
        self.open = len(self._due)
        for slot in self.worker.slots[: min(self.open, capacity.cpus)]:
            self._send(slot, StartTask(self._due.popleft(), 1))

    def on_ended(self, ended: AttemptFinished) -> None:
        attempt = ended.attempt
        output = ended.contents[attempt.stdout.digest] if attempt.stdout else b""
        lines = [line.strip()[:200] for line in escape_surrogates(to_text(output)).splitlines() if line.strip()]
        if ended.id in self._tools and ended.id not in self.inspection.checks:
            if ended.lacked == "program":
                self.worker.lacks |= {self._tools[ended.id]}
            else:
                version = lines[0] if lines and attempt.exit_status == 0 else "(no --version)"
                self.inspection.tools[ended.id.removeprefix(_TOOL)] = version
        elif attempt.verdict is not Verdict.PASS:
            self.inspection.checks[ended.id] = ": ".join([attempt.reason or attempt.verdict, *lines[-1:]])
        self.open -= 1
        if self._due:
            self._send(attempt.slot, StartTask(self._due.popleft(), 1))


def _version_task(id: str, tool: bytes) -> Task:
    command = Command(late_mark("scratch"), [tool, b"--version"], merged=True, late=["scratch"])
    return Task(id, command, JudgeSpec(any_exit=True), VERSION_WITHIN, grace=0)


class WorkerRegistry:
    def __init__(self, backend: Backend, checks: list[Task], tools: list[bytes], only: Labels) -> None:
        self._backend = backend
        self._checks = checks
        self._tools = tools
        self._only = only
        self.ready: list[Worker | WorkerLost] = []
        """Those whose preflight is over, for the caller to take."""
        self.inspections: dict[str, Inspection] = {}
        self.workers: dict[str, Worker] = {}
        self._by_slot: list[Worker] = []
        self._trying: dict[str, Preflight] = {}
        self._passed_over: set[str] = set()
        self._barred: list[str] = []

    def is_busy(self) -> bool:
        return bool(self._trying or self._backend.awaited())

    def worker_of(self, slot: int) -> Worker:
        return self._by_slot[bisect.bisect(self._by_slot, slot, key=lambda worker: worker.first_slot) - 1]

    def hear(self, news: BackendEvent) -> None:
        match news:
            case WorkerConnected():
                self._on_arrived(news)
            case WorkerLost():
                self._on_departed(news)
            case ReservedGroups():
                self._on_barred(news)
            case AttemptFinished():  # of a preflight
                self._on_ended(news)

    def _on_arrived(self, arrived: WorkerConnected) -> None:
        worker = arrived.worker
        self._by_slot.append(worker)
        if not worker.has(self._only):
            self._passed_over.add(worker.name)
            found = labels_text(tuple((name, tuple(worker.labels.get(name, ["(none)"]))) for name, _ in self._only))
            self.ready.append(WorkerLost(worker.name, f"has {found}, and --only asks for {labels_text(self._only)}"))
            return
        if self._bars(worker):
            return
        self.workers[worker.name] = worker
        self._trying[worker.name] = preflight = Preflight(self._backend, arrived, self._checks, self._tools)
        self._conclude(preflight)

    def _on_barred(self, barred: ReservedGroups) -> None:
        self._barred = barred.groups
        for worker in [worker for worker in self.workers.values() if worker.name not in self._passed_over]:
            self._bars(worker)

    def _bars(self, worker: Worker) -> bool:
        if groups := [group for group in worker.labels.get(GROUP_LABEL, ()) if group in self._barred]:
            self._passed_over.add(worker.name)
            self._trying.pop(worker.name, None)
            self.ready.append(
                WorkerLost(worker.name, f"is reserved for other users, with its group {groups[0]}", False)
            )
        return bool(groups)

    def _on_ended(self, ended: AttemptFinished) -> None:
        if preflight := self._trying.get(self.worker_of(ended.attempt.slot).name):
            preflight.on_ended(ended)
            self._conclude(preflight)

    def _on_departed(self, departed: WorkerLost) -> None:
        self._trying.pop(departed.name, None)
        if departed.name not in self._passed_over:
            inspection = self.inspections.setdefault(departed.name, Inspection(departed.name))
            inspection.problem = inspection.problem or departed.reason
        self.ready.append(departed)

    def is_passed_over(self, name: str) -> bool:
        """Because of --only or a reservation, which is worth no word."""
        return name in self._passed_over

    def _conclude(self, preflight: Preflight) -> None:
        if preflight.open:
            return
        del self._trying[name := preflight.worker.name]
        self.inspections[name] = inspection = preflight.inspection
        if failed := [f"{check} failed: {cause}" for check, cause in inspection.checks.items() if cause]:
            inspection.problem = f"is left out: the check {join_truncated(failed, 2)}"
        self.ready.append(WorkerLost(name, inspection.problem) if failed else preflight.worker)

    def warnings(self) -> list[str]:
        tried = {name for inspection in self.inspections.values() for name in inspection.checks}
        idle = [check.id for check in self._checks if check.id not in tried and self.workers]
        return [f"the check {name} ran on no worker; see its `labels`" for name in idle] + self._differing_tools()

    def _differing_tools(self) -> list[str]:
        versions: dict[str, dict[str, str]] = {}
        for inspection in self.inspections.values():
            for tool, version in inspection.tools.items() if not inspection.problem else ():
                if version:
                    versions.setdefault(tool, {}).setdefault(version, inspection.name)
        return [
            f"{tool} differs between workers: " + "; ".join(f"{host} has {text}" for text, host in [*found.items()][:3])
            for tool, found in versions.items()
            if len(found) > 1
        ]


def mustered(backend: Backend, plan: Plan, only: Labels, patience: float) -> WorkerRegistry:
    """Once every worker that is there has been through its preflight."""
    roster = WorkerRegistry(backend, plan.checks, plan.tools(), only)
    deadline = time.monotonic() + patience
    while roster.is_busy() or (not roster.inspections and time.monotonic() < deadline):
        for news in backend.wait(_GLANCE):
            roster.hear(news)
    return roster
