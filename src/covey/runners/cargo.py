"""The adapter for `cargo test`: the programs that it builds, and its doctests."""

import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from covey.model.command import Command
from covey.model.found_test import FoundTest, Outcome
from covey.model.text import to_bytes, to_text
from covey.model.verdict import Verdict
from covey.runners.batch import BatchOutput, BatchRunner, FinalReport
from covey.runners.interface import Host, Process, RunnerError, outcome_of_ending

_RECORDER = """import json, os, sys
if os.path.abspath(sys.argv[3]) not in json.load(open(sys.argv[1])):
    os.execv(sys.argv[3], sys.argv[3:])
with open(sys.argv[2], "a") as file:
    print(json.dumps([sys.argv[3], os.getcwd(), dict(os.environ)]), file=file)"""
"""A script that cargo starts in place of each test program, and that logs the program's folder and variables.

Any other program is run as usual.
"""
_REFUSED = ("--format", "--list", "--logfile", "--message-format", "--no-run", "--shuffle", "--shuffle-seed")
_TESTS_FAILED = 101  # libtest's exit status
_KEPT_TEST_OPTIONS = (b"--ignored", b"--include-ignored")
_LISTED = re.compile(r"^(.+): (?:test|benchmark|bench)$", re.MULTILINE)
_SUMMARY = re.compile(rb"\n(?:(?:successes|failures):\n(?s:.*)\n)?test result: (?:ok|FAILED)\. .*\n")
_END = re.compile(rb"(ok|FAILED|ignored)(?:(?<=ignored), .*)?\n\Z")
_VERDICTS = {b"ok": Verdict.PASS, b"FAILED": Verdict.FAIL, b"ignored": Verdict.SKIP}
_PANIC = re.compile(rb"panicked at (.*\n?.*)|^(Error: .*)|^(error\b.*)|(test did not panic.*)", re.MULTILINE)


class CargoRunner(BatchRunner):
    """An adapter that has cargo build the tests, and then starts their programs itself, as cargo would."""

    BUILDS = True
    CONFIG_FILES = (".cargo/config.toml", ".cargo/config", "Cargo.toml", "rust-toolchain.toml")
    START_MARKER = re.compile(rb"test (\S+)(?: - should panic)? \.\.\. ")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        spec = host.spec
        split = spec.args.index(b"--") if b"--" in spec.args else len(spec.args)
        path = os.path.join(host.cwd, spec.paths[0])
        self._folder = os.path.normpath(os.path.dirname(path) if path.endswith(b".toml") else path)
        self._manifest = b"--manifest-path=" + self._folder + b"/Cargo.toml"
        self._cargo = [*(spec.program or [b"cargo"]), b"test"]
        self._cargo_args = [word for word in spec.args[:split] if word not in (b"-q", b"--quiet")]
        host.environment[b"CARGO_TERM_QUIET"] = b"false"  # or a doctest's outcome is a dot without a name
        self._test_args = spec.args[split + 1 :]
        self._allow_building()
        self._kept_args = [word for word in self._test_args if word in _KEPT_TEST_OPTIONS]

    def _allow_building(self) -> None:
        """Lets cargo write its lock file and its build, which lie at the top of the workspace unless it is told."""
        folders = [self._folder, *map(os.fsencode, Path(os.fsdecode(self._folder)).parents)]
        top = next((each for each in folders if self.host.exists(each + b"/Cargo.lock")), self._folder)
        if self.host.exists(top + b"/Cargo.toml"):
            self.host.allow_writes(top)
        if target := self.host.environment.get(b"CARGO_TARGET_DIR"):
            self.host.allow_writes(os.path.join(self._folder, target))

    @classmethod
    def detect(cls, folder: str) -> str | None:
        return '[tasks.cargo]\ntests = { cargo = "." }\n' if os.path.exists(f"{folder}/Cargo.toml") else None

    def list_tests(self) -> list[FoundTest]:
        self.refuse_options(_REFUSED)
        self.host.limit(None)  # a test's timeout is no measure for a build
        targets = {} if b"--doc" in self._cargo_args else self._build()
        log = self.host.folder() + b"/started.jsonl"
        programs = self.host.folder() + b"/programs.json"
        opener = self.host.opener
        open(log, "w", opener=opener).close()
        with open(programs, "w", encoding="utf-8", opener=opener) as file:
            json.dump([*targets], file)
        recorder = json.dumps([sys.executable, "-ISc", _RECORDER, to_text(programs), to_text(log)])
        listing = [*self._cargo, b"--config", to_bytes(f"target.'cfg(all())'.runner={recorder}"), *self._cargo_args]
        doctests = self._listed_names([*listing, b"--", *self._test_args], self._folder)
        with open(log, encoding="utf-8", opener=opener) as file:
            started = [json.loads(line) for line in file]
        if len(started) != len(targets):
            raise RunnerError("covey cannot honour the `runner` that cargo is configured with; leave it out")
        tests = [test for each in started for test in self._list_program(targets, *each)]
        return [*tests, *(self._doctest(name, doctests) for name in doctests)]

    def _build(self) -> dict[str, dict[str, Any]]:
        """Builds the test programs, and returns cargo's message on each by its path."""
        argv = [*self._cargo, b"--no-run", b"--message-format=json-render-diagnostics", *self._cargo_args]
        messages = [json.loads(line) for line in self.output_of(argv, self._folder).splitlines() if line[:1] == b"{"]
        return {each["executable"]: each for each in messages if each.get("executable") and each["profile"]["test"]}

    def _listed_names(self, argv: list[bytes], cwd: bytes, env: dict[bytes, bytes] | None = None) -> list[str]:
        return _LISTED.findall(self.output_of([*argv, b"--list"], cwd, env).decode(errors="replace"))

    def _list_program(
        self, targets: dict[str, dict[str, Any]], path: str, cwd: str, variables: dict[str, str]
    ) -> Iterator[FoundTest]:
        message = targets[os.path.normpath(os.path.join(cwd, path))]
        environment = {to_bytes(name): to_bytes(value) for name, value in variables.items() if name != "LC_CTYPE"}
        added = {name: value for name, value in environment.items() if self.host.environment.get(name) != value}
        process = Command(to_bytes(cwd), [to_bytes(message["executable"])], env=added)
        package = variables["CARGO_PKG_NAME"]
        target = message["target"]["name"]
        kind = next((kind for kind in message["target"]["kind"] if kind in ("bin", "test", "bench", "example")), "lib")
        scope = package if kind == "lib" else f"{package}/{kind}/{target}"
        chosen = ["--lib"] if kind == "lib" else [f"--{kind}", target]
        reproduce = [*self._cargo, self._manifest, *self._build_options(), *map(to_bytes, chosen)]
        if not _has_harness(self.host, message["manifest_path"], kind, target):
            process.argv += self._test_args
            yield FoundTest(target, reproduce, process, {"whole": True}, scope=f"{package}/{kind}")
            return
        listing = [*process.argv, *self._test_args, *self._name_filters()]
        env = self.host.environment | added
        ignored = () if self._kept_args else set(self._listed_names([*listing, b"--ignored"], process.cwd, env))
        for name in self._listed_names(listing, process.cwd, env):
            own = [*reproduce, b"--", *self._kept_args, b"--exact", to_bytes(name)]
            outcome = Outcome(Verdict.SKIP, "ignored") if name in ignored else None
            yield FoundTest(name, own, process, outcome=outcome, scope=scope, batch=scope)

    def _split_args(self) -> Iterator[list[bytes]]:
        """Yields each of cargo's options with its value, and each other word alone."""
        takes_value = (
            rb"-[pFjZ]|--(package|exclude|features|jobs|profile|target(-dir)?|config|color|bin|test|bench|example)"
        )
        words = iter(self._cargo_args)
        for word in words:
            yield [word, next(words, b"")] if re.fullmatch(takes_value, word) else [word]

    def _name_filters(self) -> list[bytes]:
        return [words[0] for words in self._split_args() if not words[0].startswith(b"-")]

    def _build_options(self) -> list[bytes]:
        """Returns cargo's options, without those that choose targets or tests. Other packages would change features."""
        choosing = rb"[^-].*|--(all-targets|lib|doc|(bin|test|bench|example)s?)(=.*)?"
        return [word for words in self._split_args() if not re.fullmatch(choosing, words[0]) for word in words]

    def _doctest(self, name: str, all_names: list[str]) -> FoundTest:
        # rustdoc splits its filters at spaces, so the rarest word of the name must do.
        word = min(name.split(), key=lambda word: (word.startswith("-"), sum(word in other for other in all_names)))
        options = [each for words in self._split_args() if words[0][:1] == b"-" for each in words if each != b"--doc"]
        argv = [*self._cargo, self._manifest, b"--doc", b"--no-fail-fast", *options]
        argv += [b"--", *self._kept_args, to_bytes(word)]
        return FoundTest(name, argv, Command(self._folder, argv), {"doc": True}, scope="doc")

    def run_test(self, test: FoundTest) -> Outcome:
        if not test.data:
            return super().run_test(test)
        # A doctest, or a program without Rust's harness, has a process to itself.
        process = self.start_process_of(test, on_output=None)
        process.wait()
        outcome = outcome_of_ending(process)
        if process.stopped:
            return outcome
        if "whole" in test.data:
            return outcome if process.exit_status != 0 else Outcome(Verdict.PASS, output=outcome.output)
        name = re.escape(to_bytes(test.name))
        line = re.search(rb"^test %s(?: - [a-z ]+)? \.\.\. (ok|FAILED|ignored)" % name, outcome.output, re.MULTILINE)
        if not line:
            return Outcome(Verdict.ERROR, f"cargo did not run it ({outcome.reason})", outcome.output)
        return _outcome(_VERDICTS[line[1]], _failure_text(test.name, outcome.output))

    def start_batch(self, tests: Sequence[FoundTest], output: BatchOutput) -> Process:
        options = [*self._kept_args, b"--test-threads=1", b"--nocapture", b"--color=never", b"--exact"]
        return self.start_process_of(tests[0], *options, *(to_bytes(test.name) for test in tests), on_output=output.add)

    def outcome_in(self, name: str, part: bytes) -> Outcome | None:
        if summary := _SUMMARY.search(part):
            part = part[: summary.start()]
        end = _END.search(part, max(0, len(part) - 1000))
        return _outcome(_VERDICTS[end[1]], part[: end.start()]) if end else None

    def final_report(self, process: Process, output: BatchOutput) -> FinalReport | None:
        summary = _SUMMARY.search(output.parts[output.running])
        if not summary:
            return None
        failure_list = summary[0].rpartition(b"\nfailures:\n")[2].decode(errors="replace")
        failed = set(re.findall(r"^    (\S+)$", failure_list, re.MULTILINE))
        outcomes = {}
        names = list(output.started)
        for name, following in zip(names, [*names[1:], None], strict=False):
            part = bytes(output.parts[name])
            outcome = self.outcome_in(name, part) or Outcome(Verdict.PASS, output=part)
            if name in failed:  # the summary decides, since a thread may have printed after the test's last word
                outcome = _outcome(Verdict.FAIL, outcome.output + _failure_text(name, summary[0]))
            outcome.seconds = output.seconds(name) - (output.seconds(following) if following else 0)
            outcomes[name] = outcome
        return FinalReport(outcomes, explains_exit=process.exit_status == (_TESTS_FAILED if failed else 0))


def _failure_text(name: str, summary: bytes) -> bytes:
    """Returns what libtest says of a failed test at its end."""
    found = re.search(
        rb"---- %s stdout ----\n(.*?)\n(?:---- |\nfailures:\n)" % re.escape(to_bytes(name)), summary, re.S
    )
    return found[1] if found else b""


def _outcome(verdict: Verdict, output: bytes) -> Outcome:
    if verdict is not Verdict.FAIL:
        return Outcome(verdict, "ignored" if verdict is Verdict.SKIP else "", output)
    panic = _PANIC.search(output)
    return Outcome(verdict, " ".join(to_text(panic[panic.lastindex or 0]).split()) if panic else "failed", output)


def _has_harness(host: Host, manifest: str, kind: str, name: str) -> bool:
    """Says whether a target uses Rust's own test harness, which cargo's messages do not tell."""
    with open(manifest, "rb", opener=host.opener) as file:
        declared = tomllib.load(file).get(kind, [])
    tables = [declared] if isinstance(declared, dict) else [each for each in declared if each.get("name") == name]
    return all(table.get("harness", True) for table in tables)
