"""Tries a worker before it gets tasks: the suite's checks, and the versions of its tools. Both run as tasks do."""

from collections import deque
from collections.abc import Callable

from covey.backends.backend import Arrived, Backend
from covey.model.command import Command, late_mark
from covey.model.ids import to_text, unicode
from covey.model.inspection import Inspection
from covey.model.task import Check, Task
from covey.model.verdict import Verdict
from covey.runner.messages import Ended, Start

VERSION_WITHIN = 10.0
_TOOL = "the tool "


class Preflight:
    def __init__(self, backend: Backend, arrived: Arrived, checks: list[Task], tools: list[bytes]) -> None:
        self.worker, facts = arrived.worker, arrived.facts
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
        self._send: Callable[[int, Start], None] = backend.send
        self._tools = {_TOOL + unicode(to_text(tool)): tool for tool in tools}
        checks = [check for check in checks if self.worker.has(check.demand.labels)]
        self.inspection.checks = dict.fromkeys((check.id for check in checks), "")
        self.inspection.tools = dict.fromkeys(id.removeprefix(_TOOL) for id in self._tools)
        self._due = deque([*checks, *(_version_task(id, tool) for id, tool in self._tools.items())])
        self.open = len(self._due)
        for slot in self.worker.slots[: min(self.open, capacity.cpus)]:
            self._send(slot, Start(self._due.popleft(), 1))

    def on_ended(self, ended: Ended) -> None:
        attempt = ended.attempt
        output = ended.contents[attempt.stdout.digest] if attempt.stdout else b""
        lines = [line.strip()[:200] for line in unicode(to_text(output)).splitlines() if line.strip()]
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
            self._send(attempt.slot, Start(self._due.popleft(), 1))


def _version_task(id: str, tool: bytes) -> Task:
    command = Command(late_mark("scratch"), [tool, b"--version"], merged=True, late=["scratch"])
    return Task(id, command, Check(any_exit=True), VERSION_WITHIN, grace=0)
