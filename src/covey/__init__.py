"""Runs a matrix of commands, judges every result, and says what is wrong.

The names here are the whole public API; the modules below may change in any release.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from covey.api import list_runs, list_tasks, open_run, run
    from covey.coordinator.control import Control
    from covey.model.errors import CoveyError, InputError, RunError
    from covey.model.events import AttemptStarted, Event, RunPaused, RunStarted, RunStopping, RunUnpaused, TaskEnded
    from covey.model.result import CaseResult, Result
    from covey.model.verdict import Verdict
    from covey.reports.json_lines import write_json
    from covey.reports.junit import write_junit
    from covey.store.run import Run
    from covey.suite.suite import Suite, load

__version__ = "0.1.0"

__all__ = [
    "AttemptStarted",
    "CaseResult",
    "Control",
    "CoveyError",
    "Event",
    "InputError",
    "Result",
    "Run",
    "RunError",
    "RunPaused",
    "RunStarted",
    "RunStopping",
    "RunUnpaused",
    "Suite",
    "TaskEnded",
    "Verdict",
    "list_runs",
    "list_tasks",
    "load",
    "open_run",
    "run",
    "write_json",
    "write_junit",
]

# Loaded on first use, since every process of covey's imports this file.
_HOMES = ("model.errors", "model.verdict", "model.result", "model.events", "api", "reports.json_lines", "reports.junit")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if name in vars(module := import_module(f"covey.{home}")):
                globals()[name] = vars(module)[name]
                return globals()[name]
        raise AttributeError(f"module 'covey' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
