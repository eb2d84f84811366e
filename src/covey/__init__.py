"""Runs a matrix of commands, judges every result, and says what changed.

The names here are the whole public API; the modules below may change in any release.
"""

from importlib import import_module

from covey.version import __version__ as __version__

# Loaded on first use, since every process of covey's imports this file, as do tasks that report metrics.
_NAMES_BY_MODULE = {
    "acceptance": ["Accepted"],
    "api.accepting": ["accept"],
    "api.devices": ["lease", "list_devices", "revoke", "service"],
    "devices.lease": ["Lease"],
    "api.bisecting": ["bisect"],
    "api.following": ["tail"],
    "api.reading": ["compare", "diff", "fetch", "flaky", "history", "write_markdown"],
    "culprit.findings": ["Bisection", "Finding"],
    "model.history": ["Flaky", "FlakyTable", "History", "HistoryEntry", "MetricStep"],
    "api.running": ["list_tasks", "run"],
    "api.server": ["Server", "connect"],
    "api.control": ["pause", "status", "stop", "unpause"],
    "api.stored": ["clean", "list_runs", "merge", "open_run", "remove_runs"],
    "api.workers": ["check"],
    "coordinator.control": ["Control"],
    "devices.driver": ["Driver", "ShellDriver"],
    "measuring": ["metric", "phase"],
    "model.device": ["DeviceStatus"],
    "model.errors": ["CoveyError", "InputError", "RunError"],
    "model.events": [
        "AttemptStarted",
        "DeviceChanged",
        "Event",
        "FilesMoved",
        "RunPaused",
        "RunStarted",
        "RunStopping",
        "RunUnpaused",
        "TaskEnded",
        "TasksAdded",
        "TasksWaiting",
        "WorkerJoined",
        "WorkerLeft",
    ],
    "model.worker": ["Inspection"],
    "model.result": ["CaseResult", "MemberResult", "Result"],
    "model.control": ["Status", "TaskStatus"],
    "model.verdict": ["Verdict"],
    "node.messages": ["HandlerError", "NodeTimeout"],
    "node.node": ["Node"],
    "client.runs": ["ServerRun"],
    "reports.comparison": ["ComparedCell", "Comparison"],
    "reports.csv_table": ["write_csv"],
    "reports.diff": ["Change", "Diff"],
    "reports.html": ["write_html"],
    "reports.json_lines": ["write_json"],
    "reports.junit": ["write_junit"],
    "reports.metrics": ["MetricRow", "MetricTable", "metric_table"],
    "reports.timing": ["TimeShare", "Timing", "timing"],
    "reports.trace": ["write_trace"],
    "store.run": ["Run"],
    "store.maintenance": ["Cleaned"],
    "suite.suite": ["Suite", "load"],
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from covey.acceptance import Accepted as Accepted
    from covey.api.accepting import accept as accept
    from covey.api.bisecting import bisect as bisect
    from covey.api.control import pause as pause, status as status, stop as stop, unpause as unpause
    from covey.api.devices import lease as lease, list_devices as list_devices, revoke as revoke, service as service
    from covey.api.following import tail as tail
    from covey.api.reading import (
        compare as compare,
        diff as diff,
        fetch as fetch,
        flaky as flaky,
        history as history,
        write_markdown as write_markdown,
    )
    from covey.api.running import list_tasks as list_tasks, run as run
    from covey.api.server import Server as Server, connect as connect
    from covey.api.stored import (
        clean as clean,
        list_runs as list_runs,
        merge as merge,
        open_run as open_run,
        remove_runs as remove_runs,
    )
    from covey.api.workers import check as check
    from covey.client.runs import ServerRun as ServerRun
    from covey.coordinator.control import Control as Control
    from covey.culprit.findings import Bisection as Bisection, Finding as Finding
    from covey.devices.driver import Driver as Driver, ShellDriver as ShellDriver
    from covey.devices.lease import Lease as Lease
    from covey.measuring import metric as metric, phase as phase
    from covey.model.control import Status as Status, TaskStatus as TaskStatus
    from covey.model.device import DeviceStatus as DeviceStatus
    from covey.model.errors import CoveyError as CoveyError, InputError as InputError, RunError as RunError
    from covey.model.events import (
        AttemptStarted as AttemptStarted,
        DeviceChanged as DeviceChanged,
        Event as Event,
        FilesMoved as FilesMoved,
        RunPaused as RunPaused,
        RunStarted as RunStarted,
        RunStopping as RunStopping,
        RunUnpaused as RunUnpaused,
        TaskEnded as TaskEnded,
        TasksAdded as TasksAdded,
        TasksWaiting as TasksWaiting,
        WorkerJoined as WorkerJoined,
        WorkerLeft as WorkerLeft,
    )
    from covey.model.history import (
        Flaky as Flaky,
        FlakyTable as FlakyTable,
        History as History,
        HistoryEntry as HistoryEntry,
        MetricStep as MetricStep,
    )
    from covey.model.result import CaseResult as CaseResult, MemberResult as MemberResult, Result as Result
    from covey.model.verdict import Verdict as Verdict
    from covey.model.worker import Inspection as Inspection
    from covey.node.messages import HandlerError as HandlerError, NodeTimeout as NodeTimeout
    from covey.node.node import Node as Node
    from covey.reports.comparison import ComparedCell as ComparedCell, Comparison as Comparison
    from covey.reports.csv_table import write_csv as write_csv
    from covey.reports.diff import Change as Change, Diff as Diff
    from covey.reports.html import write_html as write_html
    from covey.reports.json_lines import write_json as write_json
    from covey.reports.junit import write_junit as write_junit
    from covey.reports.metrics import MetricRow as MetricRow, MetricTable as MetricTable, metric_table as metric_table
    from covey.reports.timing import TimeShare as TimeShare, Timing as Timing, timing as timing
    from covey.reports.trace import write_trace as write_trace
    from covey.store.maintenance import Cleaned as Cleaned
    from covey.store.run import Run as Run
    from covey.suite.suite import Suite as Suite, load as load
else:
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)

    def __getattr__(name: str) -> object:
        if name == "tvm":
            return import_module("covey.tvm")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(import_module(f"covey.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'covey' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
