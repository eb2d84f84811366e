"""The adapter for GoogleTest programs."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from covey.model.command import Command
from covey.model.found_test import FoundTest, Outcome
from covey.model.text import to_bytes, to_text
from covey.model.verdict import Verdict
from covey.runners.batch import BatchOutput, BatchRunner, FinalReport
from covey.runners.interface import Host, Process, RunnerError

_REFUSED = ("brief", "fail_fast", "flagfile", "list_tests", "output", "repeat")
_IGNORED_VARIABLES = (b"BRIEF", b"COLOR", b"FAIL_FAST", b"OUTPUT", b"REPEAT", b"SHARD_INDEX", b"TOTAL_SHARDS")
_DISABLED = re.compile(r"(?:^|[./])DISABLED_")
_END = re.compile(rb"(?:\x1b\[[\d;]*m)?\[ +(OK|FAILED|SKIPPED) +\] (?:\x1b\[m)?([^\s,]+).*?(?: \((\d+) ms\))?\n")
_VERDICTS = {b"OK": Verdict.PASS, b"FAILED": Verdict.FAIL, b"SKIPPED": Verdict.SKIP}
_MESSAGE = re.compile(rb"^(?:\S*/)?(.*): (Failure|Skipped)\n((?:.+\n?){0,5})", re.MULTILINE)
_FAILURE_OUTSIDE_TESTS = re.compile(rb": Failure\n|SetUpTestSuite or TearDownTestSuite|ERROR: \w+Sanitizer")


class GoogleTestRunner(BatchRunner):
    """An adapter that takes verdicts from the JSON report, and each test's output from between its two lines."""

    HAS_BUILD_TREE = True
    SEVERAL_PATHS = True
    START_MARKER = re.compile(rb"\[ RUN      \] (?:\x1b\[m)?(\S+)\n")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._report = host.folder() + b"/report.json"
        for name in _IGNORED_VARIABLES:
            host.environment.pop(b"GTEST_" + name, None)

    def list_tests(self) -> list[FoundTest]:
        self.refuse_options([f"--gtest_{name}" for name in _REFUSED])
        return [test for path in self.host.spec.paths for test in self._list_program(path)]

    def _list_program(self, path: bytes) -> Iterator[FoundTest]:
        host = self.host
        spec = host.spec
        program = [*spec.program, os.path.join(host.cwd, path)]
        self.output_of([*program, *spec.args, b"--gtest_list_tests", self._new_report()])
        entries = self._read_report()
        if not entries:
            cause = "is it a program of GoogleTest 1.8.1 or later?" if entries is None else "correct `args`"
            raise RunnerError(f"{to_text(path)} lists no tests; {cause}")
        argv = [*program, *(word for word in spec.args if not word.startswith(b"--gtest_filter="))]
        runs_disabled = any(re.fullmatch(rb"--gtest_also_run_disabled_tests(=[^0fF].*)?", word) for word in argv)
        runs_disabled |= host.environment.get(b"GTEST_ALSO_RUN_DISABLED_TESTS", b"0") != b"0"
        process = Command(host.cwd, argv)
        are_names_unique = len(set(map(os.path.basename, spec.paths))) == len(spec.paths)
        label = os.path.basename(path) if are_names_unique else path
        scope = label.decode(errors="backslashreplace") if len(spec.paths) > 1 else ""
        for name in entries:
            test = FoundTest(name, [*argv, b"--gtest_filter=" + to_bytes(name)], process, scope=scope)
            test.batch = str(spec.paths.index(path))
            if _DISABLED.search(name) and not runs_disabled:
                test.outcome = Outcome(Verdict.SKIP, "disabled")
            yield test

    def start_batch(self, tests: Sequence[FoundTest], output: BatchOutput) -> Process:
        # ? stands for a character that has a meaning in a filter.
        names = b":".join(re.sub(rb"[-:*]", b"?", to_bytes(test.name)) for test in tests)
        return self.start_process_of(tests[0], b"--gtest_filter=" + names, self._new_report(), on_output=output.add)

    def outcome_in(self, name: str, part: bytes) -> Outcome | None:
        end = _end_of(name, part)
        if not end:
            return None
        return _outcome(_VERDICTS[end[1]], part[: end.start()], int(end[3] or 0) / 1000)

    def final_report(self, process: Process, output: BatchOutput) -> FinalReport | None:
        entries = self._read_report()
        if entries is None:
            return None
        outcomes = {}
        outside = [bytes(output.parts[""]) if output.running else b""]  # the output between tests
        for name, entry in entries.items():
            if entry.get("status") != "RUN":
                continue
            part = bytes(output.parts.get(name, b""))
            if end := _end_of(name, part):
                outside.append(part[end.end() :])
                part = part[: end.start()]
            verdict = Verdict.SKIP if entry.get("result") == "SKIPPED" else Verdict.PASS
            if failures := entry.get("failures"):
                verdict = Verdict.FAIL
                if b": Failure\n" not in part:  # the program has replaced the default printer
                    for failure in failures:
                        part += to_bytes(failure["failure"].replace("\n", ": Failure\n", 1) + "\n")
            outcomes[name] = _outcome(verdict, part, float(entry["time"].rstrip("s")))
        has_failed = any(outcome.verdict.red for outcome in outcomes.values())
        is_explained = process.exit_status == 0 or (
            process.exit_status == 1 and has_failed and not any(map(_FAILURE_OUTSIDE_TESTS.search, outside))
        )
        return FinalReport(outcomes, explains_exit=is_explained)

    def _new_report(self) -> bytes:
        """Removes the last report, and returns the option that asks for one."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._report)
        return b"--gtest_output=json:" + self._report

    def _read_report(self) -> dict[str, dict[str, Any]] | None:
        """Returns the report's tests by name, or None if there is no whole report."""
        try:
            with open(self._report, encoding="utf-8", errors="replace", opener=self.host.opener) as file:
                suites = json.load(file, strict=False)["testsuites"]
        except (OSError, ValueError):
            return None
        return {f"{suite['name']}.{test['name']}": test for suite in suites for test in suite["testsuite"]}


def _end_of(name: str, part: bytes) -> re.Match[bytes] | None:
    """Finds the line, such as `[  FAILED  ] NAME`, that ends a test in its part of the output."""
    wanted = to_bytes(name)
    return next((found for found in _END.finditer(part) if found[2] == wanted), None)


def _outcome(verdict: Verdict, output: bytes, seconds: float) -> Outcome:
    if verdict is Verdict.PASS:
        return Outcome(verdict, output=output, seconds=seconds)
    word = b"Skipped" if verdict is Verdict.SKIP else b"Failure"
    message = next((found for found in _MESSAGE.finditer(output) if found[2] == word), None)
    reason = " ".join(to_text(message[1] + b": " + message[3]).split()).rstrip(":") if message else ""
    return Outcome(verdict, reason or ("skipped" if verdict is Verdict.SKIP else "failed"), output, seconds)
