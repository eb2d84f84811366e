"""The adapter for CTest. It takes the tests from `ctest --show-only`, and runs and judges them by CTest's rules."""

import contextlib
import json
import os
import re
import signal
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from covey.model.command import SHELL, Command
from covey.model.found_test import FoundTest, Outcome
from covey.model.task import ALL_CPUS
from covey.model.text import size, to_bytes, to_text
from covey.model.verdict import Verdict
from covey.runners.interface import Process, Runner, RunnerError, exact_regex, outcome_of_ending

_REPEATS = ("--repeat", "--repeat-until-fail")
_REFUSED = (
    *("-D", "-M", "-N", "-S", "-T", "--build-and-test", "--dashboard", "--output-junit", "--resource-spec-file"),
    *("--script", "--show-only", "--stop-time", "--test-action", "--test-dir", "--test-model"),
)
_PASS = "PASS_REGULAR_EXPRESSION"
_FAIL = "FAIL_REGULAR_EXPRESSION"
_SKIP = "SKIP_REGULAR_EXPRESSION"
_RUN_TIME_PROPERTIES = (
    _PASS,
    _FAIL,
    _SKIP,
    "SKIP_RETURN_CODE",
    "WILL_FAIL",
    "TIMEOUT",
    "TIMEOUT_AFTER_MATCH",
    "TIMEOUT_SIGNAL_NAME",
    "TIMEOUT_SIGNAL_GRACE_PERIOD",
    "REQUIRED_FILES",
)
_SEPARATORS = {"string": b"", "path_list": b":", "cmake_list": b";"}
_LINGER_SECONDS = 5.0  # CTest also matches what a test's children print after its end
_TIMEOUT_SIGNAL_GRACE = 1.0
_MAX_MATCHED_BYTES = 512 << 20
_MATCHES_NOTHING = re.compile(b"(?!)")
_REGEX_TOKEN = re.compile(rb"\\.|\[\^?\]?[^\]]*\]|.", re.DOTALL)

_SUITE = """[tasks.build]
run = \"""
cmake -S {root} -B {work}
cmake --build {work} -j {cpus}
\"""
cpus = "all"
inputs = "*"

[tasks.ctest]
tests = { ctest = "{work.build}" }
"""


class CTestRunner(Runner):
    """An adapter that gives each test a process, as CTest does."""

    CACHEABLE = True
    HAS_BUILD_TREE = True

    @classmethod
    def detect(cls, folder: str) -> str | None:
        return _SUITE if os.path.exists(f"{folder}/CMakeLists.txt") else None

    @property
    def _build(self) -> bytes:
        return os.path.normpath(os.path.join(self.host.cwd, self.host.spec.paths[0]))

    @property
    def _ctest(self) -> list[bytes]:
        return self.host.spec.program or [b"ctest"]

    @property
    def _configuration(self) -> bytes | None:
        return self._option(b"-C", b"--build-config")

    def list_tests(self) -> list[FoundTest]:
        self.refuse_options(_REPEATS, "use covey's --repeat or --retries")
        self.refuse_options(_REFUSED)
        self._check_build()
        entries = self._entries(self.host.spec.args)
        properties = [{each["name"]: each["value"] for each in entry.get("properties", ())} for entry in entries]
        by_fixture: dict[tuple[str, str], list[str]] = defaultdict(list)
        for entry, own in zip(entries, properties, strict=True):
            for role in ("SETUP", "REQUIRED", "CLEANUP"):
                for fixture in own.get(f"FIXTURES_{role}", ()):
                    by_fixture[role, fixture].append(entry["name"])
        timeout = self._default_timeout()
        return self._unavailable(entries) + [
            self._test(entry, {"TIMEOUT": timeout, **own}, by_fixture)
            for entry, own in zip(entries, properties, strict=True)
        ]

    def _unavailable(self, entries: Sequence[Mapping[str, Any]]) -> list[FoundTest]:
        """Returns the tests of another configuration, which fail under CTest, but which its JSON leaves out."""
        if "CMAKE_CONFIGURATION_TYPES:" not in self._read("CMakeCache.txt"):
            return []
        printed = self.output_of([*self._ctest, *self.host.spec.args, b"-N"], self._build).decode(errors="replace")
        names = Counter(re.findall(r"^ +Test +#\d+: (.*?)(?: \(Disabled\))?$", printed, re.MULTILINE))
        names -= Counter(entry["name"] for entry in entries)
        outcome = Outcome(Verdict.ERROR, 'not run: name a configuration of the build, as in args = ["-C", "Debug"]')
        return [FoundTest(name, outcome=outcome) for name in names.elements()]

    def _check_build(self) -> None:
        """Raises RunnerError unless the folder is a build with tests, and has nothing that the listing leaves out."""
        label = to_text(self.host.spec.paths[0])
        if not os.path.exists(self._build + b"/CTestTestfile.cmake"):
            raise RunnerError(f"{label} has no CTestTestfile.cmake; name a build folder, and call enable_testing()")
        for file in ("CTestCustom.cmake", "CTestCustom.ctest", "CTestTestfile.cmake"):
            setting = r"^\s*(?i:set|list)\s*\((?:APPEND )?\s*(CTEST_CUSTOM_P(?:RE|OST)_TEST|CTEST_RESOURCE_SPEC_FILE)\b"
            if found := re.search(setting + r'\s*(?!""\s*\))[^\s)]', self._read(file), re.MULTILINE):
                raise RunnerError(f"covey cannot honour {found[1]} in {label}/{file}; use a fixture or RESOURCE_LOCK")

    def _read(self, file: str) -> str:
        path = self._build + b"/" + file.encode()
        with contextlib.suppress(FileNotFoundError), open(path, "rb", opener=self.host.opener) as opened:
            return to_text(opened.read())
        return ""

    def _entries(self, args: Sequence[bytes]) -> list[dict[str, Any]]:
        """Returns the tests that CTest selects with these options, as its JSON describes them."""
        output = self.output_of([*self._ctest, *args, b"--show-only=json-v1"], self._build)
        start = re.search(rb"^\{", output, re.MULTILINE)  # a test file may print messages
        try:
            listing, _ = json.JSONDecoder().raw_decode(output[start.start() if start else 0 :].decode(errors="replace"))
            entries: list[dict[str, Any]] = listing["tests"]
        except (ValueError, KeyError):
            raise RunnerError("ctest printed no list of tests; covey needs CMake 3.14 or later", output) from None
        return entries

    def _option(self, *names: bytes) -> bytes | None:
        """Returns the value that `args` gives an option."""
        words = iter(self.host.spec.args)
        for word in words:
            name, equals, value = word.partition(b"=")
            if name in names:
                return value if equals else next(words, None)
            if len(names[0]) == 2 and word.startswith(names[0]):
                return word[2:]
        return None

    def _default_timeout(self) -> float:
        configured = re.search(r"^TimeOut: *([\d.]+)", self._read("DartConfiguration.tcl"), re.MULTILINE)
        return float(self._option(b"--timeout") or (configured[1] if configured else 0))

    def _options_for_only(self, name: str) -> list[bytes]:
        """Returns the options with which CTest runs only this test and its fixtures."""
        config = self._configuration
        return [*([b"-C", config] if config else []), b"-R", exact_regex(name)]

    def _test(
        self, entry: Mapping[str, Any], own: Mapping[str, Any], by_fixture: Mapping[tuple[str, str], list[str]]
    ) -> FoundTest:
        """Makes a test of an entry and its `own` properties. `by_fixture` has test names by role and fixture."""
        name = entry["name"]
        if "GENERATED_RESOURCE_SPEC_FILE" in own:
            raise RunnerError(f"covey cannot honour GENERATED_RESOURCE_SPEC_FILE of the test {name}")

        def tests_with(role: str, own_role: str) -> list[str]:
            fixtures = own.get(f"FIXTURES_{own_role}", ())
            return [other for fixture in fixtures for other in by_fixture.get((role, fixture), ()) if other != name]

        test = FoundTest(
            name, [*self._ctest, b"--test-dir", self._build, b"--output-on-failure", *self._options_for_only(name)]
        )
        cwd = os.path.join(self._build, to_bytes(own.get("WORKING_DIRECTORY", ".")))
        assignments = (each.partition("=") for each in own.get("ENVIRONMENT", ()))
        env = {to_bytes(variable): to_bytes(value) for variable, equals, value in assignments if equals}
        test.process = Command(cwd, [*map(to_bytes, entry.get("command", ()))], env=env)
        unset = [f"{each}=unset:" for each in own.get("ENVIRONMENT", ()) if each and "=" not in each]
        test.data = {key: own[key] for key in _RUN_TIME_PROPERTIES if own.get(key) or own.get(key) == 0}
        if changes := [*unset, *own.get("ENVIRONMENT_MODIFICATION", ())]:
            test.data["changes"] = changes
        if own.get("FIXTURES_SETUP"):
            test.data["is_setup"] = True
        if own.get("PROCESSOR_AFFINITY"):
            test.data["cores"] = own.get("PROCESSORS", 1)
        if own.get("DISABLED"):
            test.outcome = Outcome(Verdict.SKIP, "disabled")
        test.cpus = ALL_CPUS if own.get("RUN_SERIAL") else own.get("PROCESSORS")
        test.locks = dict.fromkeys(own.get("RESOURCE_LOCK", ()), 1)
        test.needs = tests_with("SETUP", "REQUIRED")
        test.cleanups = tests_with("CLEANUP", "REQUIRED") + tests_with("CLEANUP", "SETUP")
        test.after = [*own.get("DEPENDS", ()), *tests_with("REQUIRED", "CLEANUP"), *tests_with("SETUP", "CLEANUP")]
        test.is_stateful = any(key.startswith("FIXTURES_") for key in own)
        return test

    def run_test(self, test: FoundTest) -> Outcome:
        host = self.host
        rules = test.data
        assert test.process
        cwd = test.process.cwd
        for file in rules.get("REQUIRED_FILES", ()):
            if not host.exists(os.path.join(cwd, to_bytes(file))):
                raise RunnerError(f"not run: the required file {file} does not exist")
        argv = test.process.argv or self._command_now(test)
        env = self._environment(test.process.env, rules.get("changes", ()))
        output = bytearray()
        is_matched = any(key in rules for key in (_PASS, _FAIL, _SKIP, "TIMEOUT_AFTER_MATCH"))
        host.limit(test, rules.get("TIMEOUT") or None)
        process = host.start(
            [SHELL, *argv] if _is_bare_script(os.path.join(cwd, argv[0])) else argv,
            cwd=cwd,
            env=env,
            on_output=output.extend if is_matched else None,
            may_leave_processes="is_setup" in rules,
            linger=_LINGER_SECONDS if is_matched else 0.0,
            timeout_signal=_timeout_signal(rules),
            cores=rules.get("cores", 0),
        )
        if is_matched:
            self._wait_with_output(process, test, output)
        else:
            process.wait()
        outcome = outcome_of_ending(process)
        outcome.output = outcome.output or bytes(output)
        return outcome if process.stopped or process.signal else self._judge(rules, outcome)

    def _command_now(self, test: FoundTest) -> list[bytes]:
        """Looks for a test's program again, since a fixture may have built it."""
        entries = self._entries(self._options_for_only(test.name))
        if command := next((entry.get("command") for entry in entries if entry["name"] == test.name), None):
            return [*map(to_bytes, command)]
        raise RunnerError("not run: CTest cannot find its program; build it")

    def _environment(self, added: Mapping[bytes, bytes], changes: Sequence[str]) -> dict[bytes, bytes]:
        """Returns a test's variables: the host's, then ENVIRONMENT, then each ENVIRONMENT_MODIFICATION."""
        before = {**self.host.environment, b"CTEST_INTERACTIVE_DEBUG_MODE": b"1"}
        if config := self._configuration:
            before[b"CMAKE_CONFIG_TYPE"] = config
        before |= added
        env = before.copy()
        for change in changes:
            parts = re.fullmatch(
                r"([^=]*)=(reset|set|unset|(string|path_list|cmake_list)_(?:ap|pre)pend):(.*)", change, re.S
            )
            if not parts:
                raise RunnerError(f"not run: ENVIRONMENT_MODIFICATION has {change!r}, which is no NAME=OPERATION:VALUE")
            name = to_bytes(parts[1])
            value = to_bytes(parts[4])
            old = env.pop(name, b"")
            if parts[2] == "reset" and name in before:
                env[name] = before[name]
            elif parts[3] and old:
                env[name] = _SEPARATORS[parts[3]].join([old, value] if parts[2].endswith("append") else [value, old])
            elif parts[2] not in ("reset", "unset"):
                env[name] = value
        return env

    def _wait_with_output(self, process: Process, test: FoundTest, output: bytearray) -> None:
        if after_match := test.data.get("TIMEOUT_AFTER_MATCH"):
            searched = 0

            def has_matched() -> bool:
                nonlocal searched
                complete = output.rfind(b"\n") + 1
                is_new = complete > searched
                searched = complete
                return is_new and bool(_first_match(after_match["regex"], _as_matched(output[:complete])))

            process.wait(lambda: len(output) > _MAX_MATCHED_BYTES or has_matched())
            self.host.limit(test, after_match["timeout"] or None)
        process.wait(lambda: len(output) > _MAX_MATCHED_BYTES)
        if not process.has_ended:
            raise RunnerError(f"more than {size(_MAX_MATCHED_BYTES)} of output, which is the limit for a regex")

    def _judge(self, rules: Mapping[str, Any], ending: Outcome) -> Outcome:
        """Returns the outcome of a test that has exited."""
        matched = {}
        if rules.keys() & {_PASS, _FAIL, _SKIP}:
            with self.host.interruptible():
                text = _as_matched(ending.output)
                matched = {key: _first_match(rules[key], text) for key in (_PASS, _FAIL, _SKIP) if key in rules}
        if matched.get(_SKIP):
            return Outcome(Verdict.SKIP, f"the output matches {matched[_SKIP]}", ending.output)
        if rules.get("SKIP_RETURN_CODE") == ending.exit_status:
            return Outcome(Verdict.SKIP, ending.reason, ending.output, exit_status=ending.exit_status)
        failure = None
        if matched.get(_FAIL):
            failure = Outcome(Verdict.FAIL, f"the output matches {matched[_FAIL]}", ending.output)
        elif _PASS in matched and not matched[_PASS]:
            wanted = " or ".join(map(repr, rules[_PASS]))
            failure = Outcome(Verdict.FAIL, f"the output does not match {wanted} ({ending.reason})", ending.output)
        elif _PASS not in matched and ending.exit_status:
            failure = ending
        if rules.get("WILL_FAIL"):
            failure = None if failure else Outcome(Verdict.FAIL, "it succeeded, but has WILL_FAIL", ending.output)
        return failure or Outcome(Verdict.PASS, output=ending.output, exit_status=ending.exit_status)


def _timeout_signal(rules: Mapping[str, Any]) -> tuple[int, float] | None:
    if name := rules.get("TIMEOUT_SIGNAL_NAME"):
        return signal.Signals[name], float(rules.get("TIMEOUT_SIGNAL_GRACE_PERIOD", _TIMEOUT_SIGNAL_GRACE))
    return None


def _is_bare_script(path: bytes) -> bool:
    """Says whether a program is a script without #!, which CTest gives to the shell."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        head = file.read(64)
        return not head.startswith(b"#!") and b"\0" not in head and os.access(path, os.X_OK)
    return False


def _as_matched(output: bytes | bytearray) -> bytes:
    """Returns output as CTest matches it: CRLF and NUL become LF, and the last line ends with LF."""
    text = re.sub(rb"\r*[\n\0]", b"\n", output)
    return text if not text or text.endswith(b"\n") else text + b"\n"


def _first_match(patterns: Sequence[str], text: bytes) -> str:
    """Returns the first pattern that is found in the text, in quotes."""
    return next((repr(pattern) for pattern in patterns if cmake_regex(pattern).search(text)), "")


def cmake_regex(pattern: str) -> re.Pattern[bytes]:
    """Compiles a regex in CMake's dialect. One that is invalid matches nothing, as in CTest."""
    parts: list[bytes] = []
    for token in _REGEX_TOKEN.findall(to_bytes(pattern)):
        if (token in b"*+?" and parts[-1:] in ([b"*"], [b"+"], [b"?"], [b"("])) or token in (b"[", b"\\"):
            return _MATCHES_NOTHING
        if token in b"^.|?*+()":
            parts.append(token)
        elif token == b"$":
            parts.append(rb"\Z")
        elif token.startswith(b"["):  # a backslash is plain in a set
            parts.append(b"[" + re.sub(rb"[][\\&~|]", rb"\\\g<0>", token[1:-1]) + b"]")
        else:
            parts.append(re.escape(token[-1:]))
    if parts[:2] == [b".", b"*"]:  # it changes nothing, but would make each search quadratic
        del parts[:2]
    try:
        return re.compile(b"".join(parts), re.DOTALL)
    except re.error:
        return _MATCHES_NOTHING
