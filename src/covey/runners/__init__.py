"""Adapters for other test runners. `docs/adapters.md` describes the names that this exports."""

from importlib import import_module
from typing import cast

from covey.model.command import Command
from covey.model.found_test import FoundTest, Outcome
from covey.model.verdict import Verdict
from covey.runners.interface import Host, Process, Runner, RunnerError

__all__ = ["Command", "FoundTest", "Host", "Outcome", "Process", "Runner", "RunnerError", "Verdict"]

BUILT_IN = {
    "cargo": "CargoRunner",
    "ctest": "CTestRunner",
    "gtest": "GoogleTestRunner",
    "lit": "LitRunner",
    "pytest": "PytestRunner",
}
"""For each kind, the adapter's class in the module of that name."""
_ENTRY_POINTS = "covey.runners"


def kinds() -> list[str]:
    from importlib.metadata import entry_points

    return [*BUILT_IN, *sorted(entry_points(group=_ENTRY_POINTS).names - BUILT_IN.keys())]


def runner_class(kind: str) -> type[Runner]:
    """Returns the adapter of a kind. Raises RunnerError."""
    if kind in BUILT_IN:
        return cast(type[Runner], getattr(import_module(f"{__name__}.{kind}"), BUILT_IN[kind]))
    from importlib.metadata import entry_points

    try:
        return cast(type[Runner], entry_points(group=_ENTRY_POINTS)[kind].load())
    except KeyError:
        raise RunnerError(f"no package that is installed here has an adapter for {kind}") from None
    except (Exception, SystemExit) as error:
        raise RunnerError(f"cannot load the adapter for {kind}: {error!r}") from None
