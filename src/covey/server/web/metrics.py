"""What Prometheus reads."""

import shutil
from collections import Counter as Tally

import prometheus_client as prometheus

from covey.server.service import Operations


class Metrics:
    def __init__(self, service: Operations) -> None:
        self._service = service
        self._registry = (registry := prometheus.CollectorRegistry())
        prometheus.ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"covey_{name}", meaning, labels, registry=registry)

        self._requests = prometheus.Counter("covey_requests", "Answers to requests.", ["status"], registry=registry)
        self._seconds = prometheus.Histogram("covey_request_seconds", "Until an answer begins.", registry=registry)
        self._runs = gauge("runs", "Stored runs.", "state")
        self._tasks = gauge("tasks", "Tasks of the runs that go on, by verdict or as unfinished.", "verdict")
        self._cpus = gauge("cpus_held", "Cores that runs hold.", "user")
        self._stalled = gauge("runs_stalled", "Runs that cannot reach the cluster or the disk.")
        self._free = gauge("state_free_bytes", "Free space where the state is.")

    def note_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def text(self) -> bytes:
        service = self._service
        runs = self._service.runs
        tasks = Tally[str](unfinished=0)
        self._runs.labels("running").set(len(runs.active))
        self._runs.labels("over").set(service.register.count_ended())
        self._stalled.set(sum(bool(run.waits_for) for run in runs.active.values()))
        self._free.set(shutil.disk_usage(service.state.folder).free)
        for summary in [run.tally.summary for run in runs.active.values() if run.tally]:
            tasks.update({str(verdict): count for verdict, count in summary.counts.items()})
            tasks["unfinished"] += summary.tasks - sum(summary.counts.values())
        self._tasks.clear()
        for verdict, count in tasks.items():
            self._tasks.labels(verdict).set(count)
        self._cpus.clear()
        for name, cpus in service.cpus_held().items():
            self._cpus.labels(name).set(cpus)
        return prometheus.generate_latest(self._registry)
