"""Keeps track of which workers are in a run, and tries each before it gets tasks."""

import bisect
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from covey.backends.backend import Backend, BackendEvent, WorkerConnected, WorkerLost
from covey.model.command import Command, late_mark
from covey.model.events import TasksWaiting
from covey.model.task import JudgeSpec, Labels, Task
from covey.model.text import escape_surrogates, join_truncated, to_text
from covey.model.verdict import Verdict
from covey.model.worker import GROUP_LABEL, Inspection, Worker, labels_text
from covey.protocol.fair_share import ReservedGroups
from covey.protocol.slot import AttemptFinished, StartTask

POLL_INTERVAL = 0.05
_VERSION_TIMEOUT = 10.0
_MAX_SETUP_LINES = 15
_NOTABLE_SETUP_SECONDS = 1.0
_TOOL_PREFIX = "the tool "


class WorkerPreflight:
    """The suite's checks on one worker, the `--version` of its tools, and then its set-ups, one after another.

    They run in its slots as tasks do.
    """

    def __init__(
        self,
        backend: Backend,
        connected: WorkerConnected,
        checks: list[Task],
        tools: list[bytes],
        setups: list[StartTask],
    ) -> None:
        self._setups = deque(setups)
        self.setup: StartTask | None = None  # the one that is running
        self.setup_began = 0.0
        self.setup_problem = ""
        self.setup_output: list[str] = []
        self._backend = backend
        self.worker = worker = connected.worker
        info = connected.info
        checks = [check for check in checks if worker.has(check.demand.labels)]
        self._tools = {_TOOL_PREFIX + escape_surrogates(to_text(tool)): tool for tool in tools}
        self.inspection = Inspection(
            worker.name,
            covey=info.covey,
            python=info.python,
            platform=info.platform,
            slots=info.capacity.cpus,
            memory=info.capacity.memory,
            gpus=info.capacity.gpus,
            scratch_free=info.scratch_free,
            sees_suite=not worker.gets_files,
            labels=worker.labels,
            tools=dict.fromkeys(id.removeprefix(_TOOL_PREFIX) for id in self._tools),
            checks=dict.fromkeys((check.id for check in checks), ""),
        )
        self._unsent = deque([*checks, *(_version_task(id, tool) for id, tool in self._tools.items())])
        self.unfinished = len(self._unsent)
        for slot in worker.slots[: min(self.unfinished, info.capacity.cpus)]:
            backend.send(slot, StartTask(self._unsent.popleft(), attempt=1))
        self._start_next_setup()

    def on_finished(self, finished: AttemptFinished) -> None:
        attempt = finished.attempt
        output = finished.contents[attempt.stdout.digest] if attempt.stdout else b""
        lines = [line.strip()[:200] for line in escape_surrogates(to_text(output)).splitlines() if line.strip()]
        if self.setup:
            self.setup = None
            if attempt.verdict is not Verdict.PASS:
                self.setup_problem = f"[{finished.id}] failed: {attempt.reason or attempt.verdict}"
                self.setup_output = lines[-_MAX_SETUP_LINES:]
        elif finished.id in self._tools and finished.id not in self.inspection.checks:
            if finished.lacked == "program":
                self.worker.lacks |= {self._tools[finished.id]}
            else:
                version = lines[0] if lines and attempt.exit_status == 0 else "(no --version)"
                self.inspection.tools[finished.id.removeprefix(_TOOL_PREFIX)] = version
        elif attempt.verdict is not Verdict.PASS:
            last_line = [line for line in lines[-1:] if line not in attempt.reason]  # a diagnosis has quoted it
            self.inspection.checks[finished.id] = ": ".join([attempt.reason or attempt.verdict, *last_line])
        self.unfinished -= 1
        if self._unsent:
            self._backend.send(attempt.slot, StartTask(self._unsent.popleft(), attempt=1))
        self._start_next_setup()

    def _start_next_setup(self) -> None:
        if self._setups and not (self.unfinished or self.setup_problem or any(self.inspection.checks.values())):
            self.setup = self._setups.popleft()
            self.setup_began = time.monotonic()
            self.unfinished += 1
            self._backend.send(self.worker.first_slot, self.setup)


def _version_task(id: str, tool: bytes) -> Task:
    command = Command(late_mark("scratch"), [tool, b"--version"], merged=True, late=["scratch"])
    return Task(id, command, JudgeSpec(any_exit=True), timeout=_VERSION_TIMEOUT, grace=0)


class WorkerRegistry:
    """A registry of the backend's workers that match --only. It runs each one's preflight."""

    def __init__(self, backend: Backend, checks: list[Task], tools: list[bytes], only: Labels) -> None:
        self.backend = backend
        self._checks = checks
        self._tools = tools
        self._only = only
        self.setups: list[Task] = []
        self.setup_folders: Callable[[Worker], dict[str, bytes]] = lambda _: {}
        self._setup_failures: dict[tuple[str, ...], list[str]] = {}  # the workers, by the end of their output
        self.changes: list[Worker | WorkerLost] = []  # those that may now get tasks, or no more; the caller takes them
        self.inspections: dict[str, Inspection] = {}
        self.workers: dict[str, Worker] = {}
        self.excluded: set[str] = set()  # by --only or a reservation, which is worth no warning
        self._by_slot: list[Worker] = []
        self._first_slots: list[int] = []  # of those
        self._preflights: dict[str, WorkerPreflight] = {}
        self._reserved_groups: list[str] = []

    def is_busy(self) -> bool:
        """Says whether a worker has yet to connect, or to finish its preflight."""
        return bool(self._preflights or self.backend.pending_workers())

    def slow_setups(self) -> Iterator[TasksWaiting]:
        """Yields an event for each set-up that has become worth telling of."""
        for name, preflight in self._preflights.items():
            if preflight.setup and time.monotonic() > preflight.setup_began + _NOTABLE_SETUP_SECONDS:
                preflight.setup_began = math.inf
                yield TasksWaiting(name, f"[{preflight.setup.task.id}] is running there", 0)

    def wait_for_preflights(self, seconds: float) -> None:
        """Outside a run, waits for all workers that are there, and at most so long for a first one to join."""
        deadline = time.monotonic() + seconds
        while self.is_busy() or (not self.inspections and time.monotonic() < deadline):
            for event in self.backend.wait(POLL_INTERVAL):
                self.handle(event)

    def was_left_out(self, lost: WorkerLost) -> bool:
        """Says whether a worker was of no use already, so that its loss is no news."""
        problem = self.inspections[lost.name].problem if lost.name in self.inspections else ""
        return problem.startswith("is left out") and problem != lost.reason

    def worker_of(self, slot: int) -> Worker:
        return self._by_slot[bisect.bisect(self._first_slots, slot) - 1]

    def handle(self, event: BackendEvent) -> None:
        match event:
            case WorkerConnected():
                self._on_connected(event)
            case WorkerLost():
                self._preflights.pop(event.name, None)
                if event.name not in self.excluded:
                    inspection = self.inspections.setdefault(event.name, Inspection(event.name))
                    inspection.problem = inspection.problem or event.reason
                self.changes.append(event)
            case ReservedGroups():
                self._reserved_groups = event.groups
                for worker in self.workers.values():
                    if worker.name not in self.excluded:
                        self._exclude_if_reserved(worker)
            case AttemptFinished():
                if preflight := self._preflights.get(self.worker_of(event.attempt.slot).name):
                    preflight.on_finished(event)
                    self._finish_if_done(preflight)

    def warnings(self) -> list[str]:
        """Names the checks that ran nowhere, silent workers, failed set-ups, and tools whose versions differ."""
        tried = {name for inspection in self.inspections.values() for name in inspection.checks}
        idle = [check.id for check in self._checks if check.id not in tried and self.workers]
        warnings = [f"the check {name} ran on no worker; see its `labels`" for name in idle]
        warnings += [f"{name} had not answered when the run ended" for name in self.backend.pending_workers() if name]
        for output, names in self._setup_failures.items():
            warnings.append("\n    ".join([f"the set-up on {join_truncated(names, 5)} ended with:", *output]))
        versions: dict[str, dict[str, str]] = {}
        for inspection in self.inspections.values():
            for tool, version in inspection.tools.items():
                if version and not inspection.problem:
                    versions.setdefault(tool, {}).setdefault(version, inspection.name)
        for tool, found in versions.items():
            if len(found) > 1:
                examples = [f"{worker} has {version}" for version, worker in found.items()]
                warnings.append(f"{tool} differs between workers: {'; '.join(examples[:3])}")
        return warnings

    def _on_connected(self, connected: WorkerConnected) -> None:
        worker = connected.worker
        self._by_slot.append(worker)
        self._first_slots.append(worker.first_slot)
        if not worker.has(self._only):
            self.excluded.add(worker.name)
            found = labels_text(tuple((name, tuple(worker.labels.get(name, ["(none)"]))) for name, _ in self._only))
            self.changes.append(WorkerLost(worker.name, f"has {found}, and --only asks for {labels_text(self._only)}"))
        elif not self._exclude_if_reserved(worker):
            self.workers[worker.name] = worker
            folders = self.setup_folders(worker)
            setups = [StartTask(setup, attempt=1, setups=folders, is_setup=True) for setup in self.setups]
            preflight = WorkerPreflight(self.backend, connected, self._checks, self._tools, setups)
            self._preflights[worker.name] = preflight
            self._finish_if_done(preflight)

    def _exclude_if_reserved(self, worker: Worker) -> bool:
        if groups := [group for group in worker.labels.get(GROUP_LABEL, ()) if group in self._reserved_groups]:
            self.excluded.add(worker.name)
            self._preflights.pop(worker.name, None)
            reason = f"is reserved for other users, with its group {groups[0]}"
            self.changes.append(WorkerLost(worker.name, reason, is_gone=False))
        return bool(groups)

    def _finish_if_done(self, preflight: WorkerPreflight) -> None:
        if preflight.unfinished:
            return
        name = preflight.worker.name
        del self._preflights[name]
        inspection = self.inspections[name] = preflight.inspection
        if failed := [f"{check} failed: {cause}" for check, cause in inspection.checks.items() if cause]:
            inspection.problem = f"is left out: the check {join_truncated(failed, 2)}"
        elif preflight.setup_problem:
            inspection.problem = f"is left out: {preflight.setup_problem}"
            if preflight.setup_output:
                self._setup_failures.setdefault(tuple(preflight.setup_output), []).append(name)
        elif inspection.is_full and preflight.worker.is_remote:
            inspection.problem = "is left out: it has no room for scratch folders; free some, or see --scratch"
        self.changes.append(WorkerLost(name, inspection.problem) if inspection.problem else preflight.worker)
