"""Runs one attempt from end to end: its workspace, its processes, its verdict, and what is stored of it."""

import errno
import functools
import os
import re
import stat
import time
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Protocol

from msgspec.structs import replace

from covey.files.blobs import store_folder
from covey.judge.evidence import CheckFinding, JudgeInput, Judgement, ProcessExit
from covey.judge.verdict import judge, judge_status
from covey.model.attempt import WORKSPACE, Attempt, Contents, add_content, pack_series, set_cases, varying_paths
from covey.model.command import Command
from covey.model.errors import DISK_FULL, RunError
from covey.model.text import duration, escape_surrogates, size, to_text
from covey.model.verdict import Verdict
from covey.protocol.slot import (
    Answer,
    AttemptFinished,
    CheckpointCopied,
    PeekTask,
    Question,
    SlotConfig,
    StartTask,
    TasksReturned,
)
from covey.slot.capture import OutputCapture
from covey.slot.inbox import SlotInbox, SlotInterrupted
from covey.slot.monitor import OutputSink, ProxyControl, TaskMonitor
from covey.slot.results_files import FileSnapshot, ResultsFiles
from covey.slot.spawn import CannotStart, spawn
from covey.slot.workspace import Workspace
from covey.system.fs import remove_tree

if TYPE_CHECKING:
    from covey.observing.observer import Observer
    from covey.system.sandbox import Sandbox

_MAX_CHILDREN_BYTES = 32 << 20
_HINT_BYTES = 1 << 14
_JUDGING_SECONDS = 60
_JUDGING_SECONDS_PER_MIB = 1


class CommandWrapper(Protocol):
    """A layer between a slot and a task, such as the one that runs the task on a device. Each method calls `inner`."""

    def run(self, inner: Callable[[], AttemptFinished | TasksReturned]) -> AttemptFinished | TasksReturned:
        """Surrounds the whole attempt. It may add placeholder values before, and amend the result after."""

    def execute(self, inner: Callable[[Command], ProcessExit], command: Command) -> ProcessExit:
        """Surrounds the task's processes. It may start another command in place of this one, and amend the ending."""


class AttemptRunner:
    """One attempt in a slot. A caller may `wrap` it, and then calls `run`."""

    def __init__(self, start: StartTask, config: SlotConfig, inbox: SlotInbox, workspace: Workspace) -> None:
        self.start = start
        self.task = start.task  # with its late placeholders filled, once the workspace is made
        self.config = config
        self.inbox = inbox
        self.workspace = workspace
        self.record = Attempt(start.attempt, Verdict.ERROR, worker=config.worker, slot=config.slot, started=time.time())
        self.contents: Contents = {}
        self.proxy: ProxyControl | None = None
        self.observer: Observer | None = None
        self.sandbox: Sandbox | None = None  # once its folders are made
        self.monitor: TaskMonitor | None = None  # once its process has started
        self.copy_checkpoint: Callable[[], CheckpointCopied] | None = None
        spec = start.task.judging
        is_judged = spec.expect or spec.metrics or spec.case_rules or (spec.results and spec.results.file is None)
        self.stdout = OutputCapture(config.spool if is_judged else None)
        self.stderr = OutputCapture(config.spool if spec.metrics or spec.case_rules else None)
        self._results_files: ResultsFiles | None = None
        self._expected_files: FileSnapshot | None = None
        self._wrappers: list[CommandWrapper] = []

    def wrap(self, wrapper: CommandWrapper) -> None:
        """Puts a wrapper around the attempt, and around those that it has already."""
        self._wrappers.append(wrapper)

    def run(self) -> AttemptFinished | TasksReturned:
        run: Callable[[], AttemptFinished | TasksReturned] = self._run_unwrapped
        for wrapper in self._wrappers:
            run = functools.partial(wrapper.run, run)
        return run()

    def answer(self, question: Question) -> Answer:
        if isinstance(question, PeekTask):
            from covey.slot.peeking import peek

            metrics_file = self.config.environment[b"COVEY_METRICS"]
            return peek(question, self.record, self.task, self.live_outputs(), metrics_file, self._open_plain_file)
        return self.copy_checkpoint() if self.copy_checkpoint else CheckpointCopied(self.config.slot, question.id)

    def live_outputs(self) -> tuple[OutputCapture, OutputCapture]:
        return self.stdout, self.stderr

    def has_process(self) -> bool:
        """Says whether a process of the attempt lives on for the next."""
        return False

    def end_earlier_process(self) -> None:
        """Ends the process that an earlier attempt has left for this one."""

    def _run_unwrapped(self) -> AttemptFinished:
        record = self.record
        values = self.workspace.values
        lacked = None
        try:
            self.prepare()
            ending = self._execute()
            finding = self._judge(ending)
            record.verdict = finding.verdict
            record.reason = finding.reason
            record.failure = finding.kind
            if self._has_ended_normally(ending.interrupted) and finding.verdict is not Verdict.CANCELLED:
                record.exit_status = record.signal = None  # covey's signal is no part of its failure
            if "out" in values:
                self._store_files(values["out"])
            if "children" in values:
                self._store_children(values["children"])
        except CannotStart as error:
            record.reason = escape_surrogates(str(error).replace(to_text(values.get(WORKSPACE, b"")), ""))
            lacked = error.lacked
            if lacked == "process":
                record.interference = record.reason
        finally:
            if self.sandbox and (record.verdict.red or record.signal):
                from covey.slot.isolation import hints

                record.notes += hints(record, self.stdout.tail(_HINT_BYTES) + self.stderr.tail(_HINT_BYTES))
            self.stdout.close()
            self.stderr.close()
            if self._results_files:
                self._results_files.close()
            if values:
                os.chdir("/")
                record.late = values
            record.notes += self._release_workspace()
        return AttemptFinished(self.task.id, record, self.contents, lacked=lacked)

    def _release_workspace(self) -> list[str]:
        """Removes the attempt's folders, and returns notes on that."""
        return self.workspace.remove() if self.workspace.values else []

    def prepare(self) -> None:
        """Makes the workspace, and fills the task's late placeholders. Raises CannotStart."""
        start = self.start
        if start.gang_values:
            self.workspace.values.update(start.gang_values)
        if start.fallback_env:
            fallbacks = {name: self.config.environment.get(name, value) for name, value in start.fallback_env.items()}
            self.task.command.env = {**fallbacks, **self.task.command.env}
        if self.task.command.late:
            self.task = self.workspace.prepare(start, self.config)
        if start.gpu_env:
            self.task.command.env = {**self.task.command.env, **start.gpu_env}
        if self.task.isolate or self.config.is_confined:
            from covey.slot.isolation import sandbox_of

            self.sandbox = sandbox_of(self.task, start, self.config, self.workspace)
            if self.observer:
                self.observer.use_sandbox(self.sandbox)
        spec = self.task.judging
        if spec.results and (place := spec.results.file):
            is_private = self.workspace.is_private(place)
            self._results_files = ResultsFiles(spec.results, place, is_private, self.config.store, self.inbox)
        if spec.expect:
            paths = (entry.path for entry in spec.expect if entry.path != os.devnull.encode())
            shared = (path for path in paths if not self.workspace.is_private(path))
            self._expected_files = FileSnapshot(shared, with_contents=True)

    def _execute(self) -> ProcessExit:
        """Runs the task's command through the wrappers. This is the one way by which a task's process starts."""
        cancel = self.inbox.cancel
        if cancel and (cancel.at_once or not self.start.min_seconds):
            return ProcessExit(None, None, shell=False, interrupted=CheckFinding(Verdict.CANCELLED, cancel.reason))
        execute: Callable[[Command], ProcessExit] = self._spawn_and_monitor
        for wrapper in self._wrappers:
            execute = functools.partial(wrapper.execute, execute)
        record = self.record
        try:
            ending = execute(self.task.command)
        finally:
            record.stdout = self.stdout.store(self.contents)
            record.stderr = self.stderr.store(self.contents)
        record.exit_status = ending.exit_status
        record.signal = ending.signal
        return ending

    def _spawn_and_monitor(self, command: Command) -> ProcessExit:
        record = self.record
        out_reader, out_writer = os.pipe()
        pipes: dict[int, OutputSink] = {out_reader: self.stdout}
        err_writer = out_writer
        if not self.task.command.merged:
            err_reader, err_writer = os.pipe()
            pipes[err_reader] = self.stderr
        started = self.inbox.clock()
        sandboxed = None
        try:
            if self.sandbox:
                from covey.slot.sandboxed import SandboxedProcess

                sandboxed = SandboxedProcess(self.sandbox, self.task.demand.memory)
            pid = spawn(command, self.config, out_writer, err_writer, self.observer, sandboxed)
            self.inbox.cancel = self.inbox.cancel or self.start.cancel
            monitor = self.monitor = TaskMonitor(self.task, pid, pipes, self.inbox, self.proxy, sandboxed)
            record.seconds = monitor.run(started, self.start.min_seconds)
            record.exit_status, record.signal = monitor.ending()
        finally:
            if sandboxed:
                sandboxed.close()
            # The writing ends stay open until now, or each pipe's end would wake the slot once more.
            for fd in {*pipes, out_writer, err_writer}:
                os.close(fd)
        tree = monitor.tree
        record.cpu_seconds = tree.cpu_seconds
        record.peak_memory = tree.peak_memory()
        record.notes = monitor.notes
        if 0 < self.task.demand.memory < (record.peak_memory or 0) and not sandboxed:
            declared = size(self.task.demand.memory)
            record.notes.append(f"it took {size(record.peak_memory or 0)} of memory, but declares {declared}")
        return ProcessExit(record.exit_status, record.signal, command.is_shell, monitor.interrupted)

    def _judge(self, ending: ProcessExit) -> CheckFinding:
        spec = self.task.judging
        metrics_file = self.config.environment[b"COVEY_METRICS"]
        has_metrics = os.access(metrics_file, os.F_OK)
        try:
            needs_more_than_status = spec.expect or spec.results or spec.xfail or spec.metrics or has_metrics
            if ending.interrupted and (problem := self.stdout.problem or self.stderr.problem):
                return self._unjudged(ending, problem)
            if not (needs_more_than_status or self._may_have_diagnosis(ending)):
                return judge_status(spec, ending)
            return self._judge_in_full(ending, metrics_file if has_metrics else None)
        finally:
            if has_metrics:
                remove_tree(metrics_file)

    def _may_have_diagnosis(self, ending: ProcessExit) -> bool:
        if (ending.interrupted and not self.task.is_member) or not (self.stderr.size or self.stdout.size):
            return False
        return bool(self.stderr.size or self.task.command.merged or ending.exit_status != 0)

    def _judge_in_full(self, ending: ProcessExit, metrics_file: bytes | None) -> CheckFinding:
        spec = self.task.judging
        command = self.task.command
        if spec.case_rules and command.script:
            written = b"x".join(command.written or command.script.texts).replace(b"\\\n", b"")
            ending.has_several_steps = bool(re.search(rb"\S\s*(?:[;\n]|&&)\s*[^\s#]", written))
        output = self.stdout.whole()
        evidence = JudgeInput(
            output=output,
            open_file=self._open_plain_file,
            label=self._label,
            folders=varying_paths(self.workspace.values),
            errors=output if command.merged else self.stderr.whole(),
            metrics_file=metrics_file,
            command=command,
            rewritten=self._expected_files.changed() if self._expected_files else [],
        )
        limit = _JUDGING_SECONDS + _JUDGING_SECONDS_PER_MIB * ((self.stdout.size + self.stderr.size) >> 20)
        try:
            # A gang can pass although a member was stopped, so what that one reported must not go unread.
            with self.inbox.interruptible(limit, outlasts_cancel=self.task.is_member):
                if self._results_files:
                    evidence.results, evidence.stale_results = self._results_files.fresh_and_stale()
                    if self.sandbox:  # even their names would tell something
                        for path in (*evidence.results, *evidence.stale_results):
                            self.sandbox.check(path)
                judgement = judge(self.task.id, spec, ending, evidence)
                if ending.interrupted:
                    self._judge_as_if_ended(judgement, evidence)
        except SlotInterrupted:
            cancel = self.inbox.cancel
            if cancel and not cancel.is_normal_end:
                return ending.interrupted or CheckFinding(Verdict.CANCELLED, cancel.reason)
            reason = f"judging took more than {duration(limit)}; look for a regex that backtracks"
        except OSError as error:
            name = self._label(error.filename) if error.filename else "a file"
            reason = escape_surrogates(f"cannot read {name}: {error.strerror}")
        else:
            self._store_judgement(judgement)
            return judgement
        return self._unjudged(ending, reason)

    def _unjudged(self, ending: ProcessExit, reason: str) -> CheckFinding:
        """Returns the finding on an attempt whose output cannot be judged."""
        if ending.interrupted and not self._has_ended_normally(ending.interrupted):
            return ending.interrupted
        return CheckFinding(Verdict.ERROR, reason)

    def _has_ended_normally(self, interruption: CheckFinding | None) -> bool:
        """Says whether the task is a helper that covey has stopped only because the rest of its gang was done."""
        cancel = self.inbox.cancel
        return bool(interruption and interruption.verdict is Verdict.CANCELLED and cancel and cancel.is_normal_end)

    def _judge_as_if_ended(self, judgement: Judgement, evidence: JudgeInput) -> None:
        """Judges the output of a task that covey has ended, as if it had exited with 0.

        Any stopped member gets the notes from that. A red verdict replaces the task's own only where ignoring it could
        lead to a pass: for a helper at its normal end, and for a timeout whose retry would match a rewritten file.
        """
        has_rewritten = evidence.rewritten and judgement.verdict is Verdict.TIMEOUT
        is_stopped_member = self.task.is_member and judgement.verdict is Verdict.CANCELLED
        if not (has_rewritten or is_stopped_member):
            return
        counts = has_rewritten or self._has_ended_normally(judgement)
        spec = self.task.judging
        spec = replace(spec, expect=spec.expect if counts else [], exit=None, results=None, metrics={}, xfail="")
        found = judge(self.task.id, spec, ProcessExit(0, None, shell=False), replace(evidence, metrics_file=None))
        judgement.notes += [note.replace("it exited with 0", "it was stopped") for note in found.notes]
        if counts and found.verdict.red and found.verdict is not Verdict.NEW:  # a helper needs no expected file
            judgement.verdict = found.verdict
            judgement.reason = found.reason
            judgement.kind = found.kind
            judgement.compared = found.compared
            judgement.diff = found.diff

    def _label(self, path: bytes) -> str:
        """Returns a path as messages name it."""
        for folder, placeholder in varying_paths(self.workspace.values):
            path = path.replace(folder, placeholder)
        return to_text(path.removeprefix(self.config.users_folder + b"/"))

    def _store_judgement(self, judgement: Judgement) -> None:
        record = self.record
        record.matched_rules = judgement.matched_rules
        record.compared = judgement.compared
        record.metrics = judgement.metrics
        record.phases = judgement.phases
        if judgement.series:
            record.series = add_content(self.contents, pack_series(judgement.series))
        record.notes += judgement.notes
        record.is_diagnosed = bool(judgement.diagnosis)
        record.missing_expected = judgement.missing_expected
        if judgement.diff:
            record.diff = add_content(self.contents, judgement.diff)
        if judgement.cases:
            set_cases(record, judgement.cases, self.contents)
            judgement.cases.clear()  # or a cycle through their reader would keep them while the result is sent

    def _store_children(self, path: bytes) -> None:
        record = self.record
        if record.verdict in (Verdict.TIMEOUT, Verdict.ERROR, Verdict.CANCELLED):
            return  # the list may be half written
        try:
            file = self._open_plain_file(path)
            if not file:
                raise OSError(0, "the task removed it")
            with file:
                data = file.read(_MAX_CHILDREN_BYTES + 1)
        except OSError as error:
            record.set_error(f"cannot read {{children}}: {error.strerror}")
            return
        if len(data) > _MAX_CHILDREN_BYTES:
            record.set_error(f"{{children}} has more than {size(_MAX_CHILDREN_BYTES)}")
        elif data:
            for prefix, placeholder in varying_paths(self.workspace.values):
                if not placeholder:
                    data = data.replace(prefix, b"")
            record.children = add_content(self.contents, data)

    def _store_files(self, folder: bytes) -> None:
        try:
            self.record.files = store_folder(folder, self.config.store, self.record.notes)
        except OSError as error:
            cause = DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
            reason = escape_surrogates(f"cannot keep {{out}} in {to_text(self.config.store)}: {cause}")
            if not (error.filename or b"").startswith(folder):  # the store's doing, not the task's
                raise RunError(f"{self.task.id}: {reason}") from None
            self.record.set_error(reason)

    def _open_plain_file(self, path: bytes) -> IO[bytes] | None:
        """Opens a file, or returns None if there is none. It refuses a FIFO or a device, which might never end."""
        try:
            mode = os.stat(self.sandbox.check(path) if self.sandbox else path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):
                raise OSError(0, "it is a link that leads nowhere", path) from None
            return None
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        if not stat.S_ISREG(mode) and path != os.devnull.encode():
            raise OSError(0, "it is no plain file", path)
        return open(path, "rb", opener=self.sandbox.opener if self.sandbox else None)
