"""Replaces the loop in which lit runs the tests that it has found and selected. `runners/lit.py` is the other end."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import sys
from typing import Any

import covey_guest
import lit.run
import lit.worker

_VERDICTS = {
    "FLAKYPASS": "flaky",
    "XFAIL": "xfail",
    "UNSUPPORTED": "skip",
    "SKIPPED": "skip",
    "EXCLUDED": "skip",
    "XPASS": "xpass",
    "TIMEOUT": "timeout",
    "UNRESOLVED": "error",
}
_CAUSE = re.compile(r"^(?:# \| )?(.*\berror: .*)", re.MULTILINE)


def install(config: Any) -> None:
    """Replaces lit's main loop. The configuration of covey's empty suite calls this."""
    config.name = "covey"
    lit.run.Run.execute = _serve


def _serve(run: Any) -> None:
    ordered = sorted(run.tests, key=lambda test: (test.getFullName(), test.getSourcePath()))
    tests = covey_guest.index(ordered, lambda test: str(test.getFullName()))
    config = run.lit_config

    def handle(order: dict[str, Any]) -> object:
        if order["do"] == "list":
            return {"tests": [_entry(test, config) for test in ordered], "decided": [], "notes": []}
        if order["do"] == "prepare":
            return covey_guest.outcome("pass")
        test = tests.get(tuple(order["test"]))
        return _run(test, config) if test else covey_guest.NOT_FOUND

    errors = config.numErrors
    covey_guest.serve(
        f"lit's configuration has reported {errors} error(s); run lit to see them" if errors else "", handle
    )
    sys.exit(0)  # before lit reports the tests that it has not run


def _entry(test: Any, config: Any) -> dict[str, object]:
    group = test.config.parallelism_group
    group = group(test) if callable(group) else group
    limit = config.parallelism_groups.get(group)
    return {
        "name": covey_guest.text(test.getFullName()),
        "key": covey_guest.key_of(test.getFullName()),
        "locks": {str(group): limit} if limit else {},
        "seconds": getattr(test, "previous_elapsed", None) or None,
    }


def _run(original: Any, config: Any) -> dict[str, str]:
    # lit gives each test a pickled copy, and formats rely on that.
    test = _copy(original)
    test.config = _copy(original.config)
    test.setResult(lit.worker._execute(test, config))
    if getattr(test, "gtest_json_file", None):
        with contextlib.suppress(OSError):
            os.unlink(test.gtest_json_file)
    code = test.result.code
    output = test.result.output or ""
    verdict = _VERDICTS.get(code.name, "fail" if code.isFailure else "pass")
    if code.name == "PASS":
        return covey_guest.outcome(verdict, output=output)
    reason = code.name
    if code.name in ("UNSUPPORTED", "UNRESOLVED") and output.strip():
        reason += ": " + output.strip().splitlines()[-1]
    elif verdict == "fail":
        found = _CAUSE.search(output) or re.search(r"^(Exit Code: .*)", output, re.MULTILINE)
        reason += f": {found[1]}" if found else ""
    return covey_guest.outcome(verdict, reason, output)


def _copy(value: Any) -> Any:
    """Returns a copy of an object that has its own lists, sets and dicts."""
    own = copy.copy(value)
    for name, attribute in vars(value).items():
        if type(attribute) in (list, set, dict):
            vars(own)[name] = attribute.copy()
    return own
