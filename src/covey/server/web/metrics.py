"""What /metrics gives to Prometheus."""

import shutil
from collections import Counter

import prometheus_client as prometheus

from covey.server.operations import ServerOperations


class ServerMetrics:
    """The server's counters of requests, and the gauges that are set whenever they are read."""

    def __init__(self, operations: ServerOperations) -> None:
        self._operations = operations
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def gauge(name: str, description: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"covey_{name}", description, labels, registry=registry)

        self._requests = prometheus.Counter("covey_requests", "Answers to requests.", ["status"], registry=registry)
        self._seconds = prometheus.Histogram("covey_request_seconds", "Until an answer begins.", registry=registry)
        self._runs = gauge("runs", "Stored runs.", "state")
        self._tasks = gauge("tasks", "Tasks of the runs that go on, by verdict or as unfinished.", "verdict")
        self._cpus = gauge("cpus_held", "Cores that runs hold.", "user")
        self._stalled = gauge("runs_stalled", "Runs that cannot reach the cluster or the disk.")
        self._undelivered = gauge("notifications_undelivered", "Messages whose last attempt has failed.")
        self._free = gauge("state_free_bytes", "Free space where the state is.")

    def record_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def text(self) -> bytes:
        operations = self._operations
        runs = operations.runs.active.values()
        tasks = Counter[str](unfinished=0)
        self._runs.labels("running").set(len(runs))
        self._runs.labels("over").set(operations.index.count_ended())
        self._stalled.set(sum(bool(run.waits_for) for run in runs))
        self._undelivered.set(operations.index.count_undelivered())
        self._free.set(shutil.disk_usage(operations.state.folder).free)
        for summary in [run.summary.summary for run in runs if run.summary]:
            tasks.update({str(verdict): count for verdict, count in summary.counts.items()})
            tasks["unfinished"] += summary.tasks - sum(summary.counts.values())
        self._tasks.clear()
        for verdict, count in tasks.items():
            self._tasks.labels(verdict).set(count)
        self._cpus.clear()
        for name, cpus in operations.cpus_held().items():
            self._cpus.labels(name).set(cpus)
        return prometheus.generate_latest(self._registry)
