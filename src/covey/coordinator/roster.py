"""Which workers are in a run: sees each through its preflight, and remembers what became of it."""

import bisect

from covey.backends.backend import Arrived, Backend, Barred, Departed, News
from covey.coordinator.preflight import Preflight
from covey.model.errors import listing
from covey.model.inspection import Inspection
from covey.model.task import Labels, Task
from covey.model.worker import GROUP, Worker, labels_text
from covey.runner.messages import Ended


class Roster:
    def __init__(self, backend: Backend, checks: list[Task], tools: list[bytes], only: Labels) -> None:
        self._backend, self._checks, self._tools, self._only = backend, checks, tools, only
        self.ready: list[Worker | Departed] = []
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

    def hear(self, news: News) -> None:
        match news:
            case Arrived():
                self._on_arrived(news)
            case Departed():
                self._on_departed(news)
            case Barred():
                self._on_barred(news)
            case Ended():  # of a preflight
                self._on_ended(news)

    def _on_arrived(self, arrived: Arrived) -> None:
        worker = arrived.worker
        self._by_slot.append(worker)
        if not worker.has(self._only):
            self._passed_over.add(worker.name)
            found = labels_text(tuple((name, tuple(worker.labels.get(name, ["(none)"]))) for name, _ in self._only))
            self.ready.append(Departed(worker.name, f"has {found}, and --only asks for {labels_text(self._only)}"))
            return
        if self._bars(worker):
            return
        self.workers[worker.name] = worker
        self._trying[worker.name] = preflight = Preflight(self._backend, arrived, self._checks, self._tools)
        self._conclude(preflight)

    def _on_barred(self, barred: Barred) -> None:
        self._barred = barred.groups
        for worker in [worker for worker in self.workers.values() if worker.name not in self._passed_over]:
            self._bars(worker)

    def _bars(self, worker: Worker) -> bool:
        if groups := [group for group in worker.labels.get(GROUP, ()) if group in self._barred]:
            self._passed_over.add(worker.name)
            self._trying.pop(worker.name, None)
            self.ready.append(Departed(worker.name, f"is reserved for other users, with its group {groups[0]}", False))
        return bool(groups)

    def _on_ended(self, ended: Ended) -> None:
        if preflight := self._trying.get(self.worker_of(ended.attempt.slot).name):
            preflight.on_ended(ended)
            self._conclude(preflight)

    def _on_departed(self, departed: Departed) -> None:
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
            inspection.problem = f"is left out: the check {listing(failed, 2)}"
        self.ready.append(Departed(name, inspection.problem) if failed else preflight.worker)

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
