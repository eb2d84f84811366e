"""The plugin that replaces pytest's main loop, and runs the tests that its slot names. See `runners/pytest.py`."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import covey_guest
import pytest

_SEVERITY = ["pass", "flaky", "xfail", "skip", "xpass", "fail", "timeout", "error"]
_REFUSED = {
    "collectonly": "--collect-only",
    "cov_fail_under": "--cov-fail-under, since each process sees only some tests",
    "lf": "--last-failed, since its processes would disagree",
    "looponfail": "--looponfail",
    "setuponly": "--setup-only",
    "stepwise": "--stepwise",
    "trace": "--trace",
    "usepdb": "--pdb",
}
_ORDER_MARKS = {"dependency", "depends", "incremental", "order", "run"}  # of plugins, and of a well-known recipe
_PARTIAL_REPORTS = {"xmlpath": "--junitxml", "cov_source": "--cov", "htmlpath": "--html"}
_GOES_DOWN_FROM_ROOT = hasattr(pytest, "Directory")


def _restore_environment() -> None:
    """Takes out what the adapter has added, so that a process that a test starts sees none of it."""
    own = os.path.dirname(__file__)
    # A script that starts pytest may have put further folders before it.
    rest = [path for path in os.environ.pop("PYTHONPATH", own).split(os.pathsep) if path != own]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    sys.path[:] = [path for path in sys.path if path != own]
    if os.environ.pop("COVEY_GUEST_SEED", ""):
        del os.environ["PYTHONHASHSEED"]


_restore_environment()
_ONLY_FILE = os.environ.pop("COVEY_GUEST_FILE", "")
_SLOT = os.environ.pop("COVEY_GUEST_SLOT", "0")
_reports: list[Any] = []  # those of the current test
_decided: list[dict[str, str]] = []  # the modules that failed or were skipped as they were collected
_notes: list[str] = []
_deselected: list[Any] = []
_sessions: list[Any] = []


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: Any) -> Iterator[None]:
    option = config.option
    if hasattr(option, "numprocesses"):  # covey takes xdist's place
        option.numprocesses = None
        option.dist = "no"
        option.distload = False
        option.tx = []
    if option.maxfail:
        _notes.append("pytest's -x and --maxfail are not applied; use covey's --max-failures")
        option.maxfail = 0
    if config.pluginmanager.hasplugin("django") and _SLOT != "0":  # pytest-django adds it to its databases' names
        os.environ["TOX_PARALLEL_ENV"] = os.environ.get("TOX_PARALLEL_ENV", "") + f"covey{_SLOT}"
    if option.basetemp:  # each process empties it
        os.makedirs(option.basetemp, exist_ok=True)
        option.basetemp = os.path.join(option.basetemp, f"covey-{os.getpid()}")
    for name, flag in _PARTIAL_REPORTS.items():
        if getattr(option, name, None) and not (name == "cov_source" and option.no_cov):
            _notes.append(f"the report of {flag} has only the tests of one of pytest's processes")
    yield


def pytest_sessionstart(session: Any) -> None:
    _sessions.append(session)


def pytest_ignore_collect(collection_path: Path, config: Any) -> bool | None:
    # From version 8, pytest goes down from its root folder, and asks the status of every file on the way. It drops
    # what is beside the paths that it was given, but for the cache each test would then depend on those files.
    if _sessions and _GOES_DOWN_FROM_ROOT and _is_beside_arguments(collection_path, _sessions[-1]):
        return True
    if _ONLY_FILE and collection_path.name != "__init__.py":
        wanted = Path(os.path.normpath(config.rootpath / _ONLY_FILE))
        return None if collection_path == wanted or collection_path in wanted.parents else True
    return None


def _is_beside_arguments(path: Path, session: Any) -> bool:
    is_on_the_way = session.isinitpath(path, with_parents=True)
    return not (is_on_the_way or any(session.isinitpath(folder) for folder in path.parents))


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        found = covey_guest.outcome("error", f"cannot be collected: {_message(report)}", _output([report]))
        _decided.append({"name": covey_guest.text(report.nodeid or "collection"), **found})
    elif report.skipped:
        _decided.append({"name": covey_guest.text(report.nodeid), **covey_guest.outcome("skip", _message(report))})


def pytest_deselected(items: list[Any]) -> None:
    _deselected.extend(items)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: Any) -> None:
    _reports.append(report)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: Any) -> bool:
    config = session.config
    items = covey_guest.index(session.items, lambda item: str(item.nodeid))
    ordered_files = {item.path for item in session.items if _ORDER_MARKS & {mark.name for mark in item.iter_markers()}}
    unrun = {item: None for item in session.items if item.path in ordered_files}

    def handle(order: dict[str, Any]) -> object:
        if order["do"] == "list":
            notes = [*_notes, f"pytest has deselected {len(_deselected):,}"] if _deselected else _notes
            tests = [_entry(item, is_ordered=item.path in ordered_files) for item in session.items]
            return {"tests": tests, "decided": _decided, "notes": notes}
        item = items.get(tuple(order["test"]))
        following = items.get(tuple(order["next"])) if order["next"] else None
        _reports.clear()
        if order["do"] == "prepare":
            return _tear_down(session, following)
        if not item:
            _tear_down(session, following)
            return covey_guest.NOT_FOUND
        config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        outcome = _judge(_reports)
        if item in unrun:
            has_missed_some = _ONLY_FILE or next(iter(unrun)) is not item
            del unrun[item]
            if has_missed_some and outcome["verdict"] == "skip" and " depends on " in outcome["reason"]:
                return covey_guest.outcome("error", f"{outcome['reason']}, which has not run in this process")
        if not following or following.parent is not item.parent:  # the teardown has ended shared fixtures too
            outcome["is_shared"] = any(report.failed and report.when == "teardown" for report in _reports)
        return outcome

    refused = [flag for name, flag in _REFUSED.items() if getattr(config.option, name, None)]
    with contextlib.suppress(AttributeError):
        if (
            config.option.cov_fail_under is None
            and config.pluginmanager.getplugin("_cov").cov_controller.cov.config.fail_under
        ):
            refused.append("coverage's fail_under, since each process sees only some tests")
    if getattr(config.option, "no_cov", False):
        refused = [flag for flag in refused if "cov" not in flag]
    _name_capture_files(config)
    with _without_progress(config), open(os.dup(2), "wb") as stderr:
        faulthandler.register(signal.SIGTERM, stderr, chain=True)  # shows where a test that times out was
        refusal = f"covey cannot honour {refused[0]}; leave it out" if refused else ""
        covey_guest.serve(refusal, handle, on_interrupt=lambda: _tear_down(session, None))
        faulthandler.unregister(signal.SIGTERM)
    session.testsfailed = 0  # so that a status other than 0 means a failure that no test has had
    return True


def _entry(item: Any, is_ordered: bool) -> dict[str, Any]:
    config = item.config
    marks = item.iter_markers("xdist_group")
    groups = sorted({str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")) for mark in marks})
    path = str(item.path)
    _, colons, inner = item.nodeid.partition("::")
    is_inside = path.startswith(str(config.invocation_params.dir) + os.sep)
    return {
        "name": covey_guest.text(item.nodeid),
        "key": covey_guest.key_of(item.nodeid),
        "file": covey_guest.text(os.path.relpath(path, config.rootpath)),
        "argument": covey_guest.text(
            (path[len(str(config.invocation_params.dir)) + 1 :] if is_inside else path) + colons + inner
        ),
        "xdist_group": covey_guest.text("@" + "_".join(groups) if groups else ""),
        "is_ordered": is_ordered,
    }


def _name_capture_files(config: Any) -> None:
    """Has pytest capture output in files that the slot can read if a test crashes or hangs."""
    capture = getattr(config.pluginmanager.getplugin("capturemanager"), "_global_capturing", None)
    for name in ("out", "err"):
        with contextlib.suppress(AttributeError, OSError):  # it captures nothing, or not in files
            target = getattr(capture, name).tmpfile.fileno()
            with open(f"{covey_guest.FOLDER}/{name}", "w+b") as file:
                os.dup2(file.fileno(), target, inheritable=False)


@contextlib.contextmanager
def _without_progress(config: Any) -> Iterator[None]:
    """Keeps the terminal's dots out of the tests' output, and their failures out of its summary."""
    terminal = config.pluginmanager.getplugin("terminalreporter")
    if not terminal:
        yield
        return
    writer = terminal._tw
    shown = writer._file
    with open(os.devnull, "w", encoding="utf-8") as writer._file:
        try:
            yield
        finally:
            writer._file = shown
            terminal.stats.clear()


def _tear_down(session: Any, following: Any) -> dict[str, str]:
    """Ends the fixtures that were kept for a test which has gone to another slot."""
    call = pytest.CallInfo.from_call(lambda: session._setupstate.teardown_exact(following), "teardown")
    if call.excinfo:
        return covey_guest.outcome("error", f"in teardown: {call.excinfo.exconly()}", str(call.excinfo.getrepr()))
    return covey_guest.outcome("pass")


def _judge(reports: list[Any]) -> dict[str, Any]:
    findings = [finding for finding in map(_finding, reports) if finding]
    if not findings:
        return covey_guest.outcome("error", "pytest reported no outcome for it")
    verdict, reason = max(findings, key=lambda finding: _SEVERITY.index(finding[0]))
    if any(verdict == "fail" for verdict, _ in findings) and verdict == "error":
        reason = next(reason for verdict, reason in findings if verdict == "fail") + "; " + reason
    return covey_guest.outcome(verdict, reason, _output(reports))


def _finding(report: Any) -> tuple[str, str] | None:
    """Returns the verdict and the reason that one phase or subtest of a test calls for."""
    is_subtest = hasattr(report, "context")
    if report.outcome == "rerun":
        return "flaky", f"passed on a rerun, after: {_message(report)}"
    if report.failed:
        message = _message(report)
        if message.startswith("[XPASS(strict)]"):
            return "xpass", message
        if message.startswith("Failed: Timeout"):
            return "timeout", message
        if report.when in ("setup", "teardown"):
            return "error", f"in {report.when}: {message}"
        return "fail", f"a subtest failed: {message}" if is_subtest else message
    if is_subtest:
        return None
    if hasattr(report, "wasxfail"):
        if report.passed:
            return "pass", f"it passed despite its xfail, which is not strict: {report.wasxfail}".rstrip(": ")
        return "xfail", report.wasxfail or "marked xfail"
    if report.skipped:
        return "skip", _message(report)
    return ("pass", "") if report.when == "call" else None


def _message(report: Any) -> str:
    longrepr = report.longrepr
    if isinstance(longrepr, tuple):
        return str(longrepr[2]).replace("Skipped: ", "", 1)
    if hasattr(longrepr, "reprlocation_lines"):
        location = longrepr.reprlocation_lines[0][0]
        return f"{location.message} in line {location.lineno} of {os.path.basename(location.path)}"
    crash = getattr(longrepr, "reprcrash", None)
    if crash:
        return str(crash.message).partition("\n")[0]
    lines = str(longrepr).strip().splitlines() or [""]
    return next((line[1:].strip() for line in reversed(lines) if line.startswith("E  ")), lines[0])


def _output(reports: list[Any]) -> str:
    """Returns the failures' tracebacks, and then what was captured. The last report has all of that."""
    parts = [report.longreprtext + "\n" for report in reports if report.failed or report.outcome == "rerun"]
    for title, content in reports[-1].sections:
        if content:
            parts.append(f"--- {title} ---\n{content.rstrip(chr(10))}\n")
    return "".join(parts)
