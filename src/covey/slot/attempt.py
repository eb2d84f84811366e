"""One attempt from end to end: workspace, processes, verdict, what is kept."""

import errno
import os
import re
import stat
import time
from typing import IO

from covey.files.blobs import store_folder
from covey.judge.evidence import Ending, Evidence, Finding, Judgement
from covey.judge.verdict import judge, judge_status
from covey.model.attempt import WORKSPACE, Attempt, Contents, add_content, set_cases, varying_paths
from covey.model.command import Command
from covey.model.errors import DISK_FULL, RunError
from covey.model.text import duration, escape_surrogates, size, to_text
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished, SlotConfig, StartTask, TasksReturned
from covey.slot.capture import OutputCapture
from covey.slot.inbox import Inbox, Interrupted
from covey.slot.monitor import ProxyControl, TaskMonitor
from covey.slot.results_files import FileSnapshot, ResultsFiles
from covey.slot.spawn import CannotStart, spawn
from covey.slot.workspace import Workspace
from covey.system.fs import remove_tree

LARGEST_CHILDREN = 32 << 20
JUDGING_SECONDS = 60
JUDGING_SECONDS_PER_MIB = 1


def run_attempt(
    start: StartTask, settings: SlotConfig, inbox: Inbox, workspace: Workspace
) -> AttemptFinished | TasksReturned:
    if start.stewards:
        from covey.slot.device import VisitingAttempt

        return VisitingAttempt(start, settings, inbox, workspace).run_or_return(start)
    return HostAttempt(start, settings, inbox, workspace).run(start)


class HostAttempt:
    """One attempt of a task whose processes run on this host."""

    def __init__(self, start: StartTask, settings: SlotConfig, inbox: Inbox, workspace: Workspace) -> None:
        self.task = start.task
        self.settings = settings
        self.inbox = inbox
        self.record = Attempt(start.attempt, Verdict.ERROR, "", settings.worker, settings.slot, time.time())
        self.contents: Contents = {}
        self.workspace = workspace
        self.min_seconds = start.min_seconds
        self.results_files: ResultsFiles | None = None
        self.expected_files: FileSnapshot | None = None
        check = start.task.judging
        is_judged = check.expect or check.metrics or check.case_rules or (check.results and check.results.file is None)
        self.stdout = OutputCapture(settings.spool if is_judged else None)
        self.stderr = OutputCapture(settings.spool if check.metrics or check.case_rules else None)

    def run(self, start: StartTask) -> AttemptFinished:
        record = self.record
        workspace = self.workspace
        lacked = None
        try:
            self.prepare(start)
            finding = self.judge(self.execute())
            record.verdict = finding.verdict
            record.reason = finding.reason
            record.failure = finding.kind
            if "out" in workspace.values:
                self.keep_files(workspace.values["out"])
            if "children" in workspace.values:
                self.keep_children(workspace.values["children"])
        except CannotStart as error:
            record.reason = escape_surrogates(str(error).replace(to_text(workspace.values.get(WORKSPACE, b"")), ""))
            lacked = error.lacked
        finally:
            self.stdout.close()
            self.stderr.close()
            if self.results_files:
                self.results_files.close()
            if workspace.values:
                os.chdir("/")
                record.late = workspace.values
                record.notes += workspace.remove()
        return AttemptFinished(self.task.id, record, self.contents, None, lacked)

    def prepare(self, start: StartTask) -> None:
        if start.values:
            self.workspace.values |= start.values
        for name, value in start.fallback_env.items():
            self.task.command.env.setdefault(name, self.settings.environment.get(name, value))
        if self.task.command.late:
            self.task = self.workspace.prepare(start, self.settings)
        if start.env:
            self.task.command.env |= start.env
        check = self.task.judging
        if check.results and (place := check.results.file):
            is_private = self.workspace.is_private(place)
            self.results_files = ResultsFiles(check.results, place, is_private, self.settings.state, self.inbox)
        if check.expect:
            paths = (entry.path for entry in check.expect if entry.path != os.devnull.encode())
            self.expected_files = FileSnapshot(path for path in paths if not self.workspace.is_private(path))

    def execute(self) -> Ending:
        if self.inbox.cancel and (self.inbox.cancel.at_once or not self.min_seconds):
            return Ending(None, None, False, Finding(Verdict.CANCELLED, self.inbox.cancel.reason))
        return self.keep_ending(self.start_and_watch(self.task.command, None))

    def start_and_watch(self, command: Command, proxy: ProxyControl | None) -> Ending:
        task = self.task
        record = self.record
        stderr = self.stderr
        out_reader, out_writer = os.pipe()
        pipes = {out_reader: self.stdout}
        err_writer = out_writer
        if not task.command.merged:
            err_reader, err_writer = os.pipe()
            pipes[err_reader] = stderr
        started = self.inbox.clock()
        try:
            watch = TaskMonitor(task, spawn(command, self.settings, out_writer, err_writer), pipes, self.inbox, proxy)
            record.seconds = watch.run(started, self.min_seconds)
        finally:
            # The writing ends stay open until now, or each pipe's end would wake the slot once more.
            for fd in {*pipes, out_writer, err_writer}:
                os.close(fd)
        record.cpu_seconds = watch.tree.cpu_seconds
        record.peak_memory = watch.tree.peak_memory()
        record.notes = watch.notes
        code = None if watch.tree.wait_status is None else os.waitstatus_to_exitcode(watch.tree.wait_status)
        if code and code < 0:
            return Ending(None, -code, command.is_shell, watch.interrupted)
        return Ending(code, None, command.is_shell, watch.interrupted)

    def keep_ending(self, ending: Ending) -> Ending:
        record = self.record
        record.stdout = self.stdout.keep(self.contents)
        record.stderr = self.stderr.keep(self.contents)
        record.exit_status = ending.exit_status
        record.signal = ending.signal
        return ending

    def judge(self, ending: Ending) -> Finding:
        check = self.task.judging
        metrics_file = self.settings.environment[b"COVEY_METRICS"]
        has_metrics = os.access(metrics_file, os.F_OK)
        try:
            needs_judging = check.expect or check.results or check.xfail or check.metrics or has_metrics
            needs_judging = needs_judging or self.may_have_diagnosis(ending)
            if not needs_judging or ((self.stdout.problem or self.stderr.problem) and ending.interrupted):
                return judge_status(check, ending)
            return self.judge_in_full(ending, metrics_file if has_metrics else None)
        finally:
            if has_metrics:
                remove_tree(metrics_file)

    def may_have_diagnosis(self, ending: Ending) -> bool:
        if ending.interrupted or not (self.stderr.size or self.stdout.size):
            return False
        return bool(self.stderr.size or self.task.command.merged or ending.exit_status != 0)

    def judge_in_full(self, ending: Ending, metrics_file: bytes | None) -> Finding:
        check = self.task.judging
        if check.case_rules and (script := self.task.command.script):
            written = b"x".join(self.task.command.written or script.texts).replace(b"\\\n", b"")
            ending.has_several_steps = bool(re.search(rb"\S\s*(?:[;\n]|&&)\s*[^\s#]", written))
        output = self.stdout.whole()
        evidence = Evidence(
            output,
            _open,
            self.label,
            varying_paths(self.workspace.values),
            errors=output if self.task.command.merged else self.stderr.whole(),
            metrics_file=metrics_file,
            rewritten=self.expected_files.changed() if self.expected_files else [],
        )
        limit = JUDGING_SECONDS + JUDGING_SECONDS_PER_MIB * ((self.stdout.size + self.stderr.size) >> 20)
        try:
            with self.inbox.interruptible(limit):
                if self.results_files:
                    evidence.results, evidence.stale_results = self.results_files.fresh_and_stale()
                judgement = judge(self.task.id, check, ending, evidence)
        except Interrupted:
            if self.inbox.cancel:
                return ending.interrupted or Finding(Verdict.CANCELLED, self.inbox.cancel.reason)
            reason = f"judging took more than {duration(limit)}; look for a regex that backtracks"
        except OSError as error:
            name = self.label(error.filename) if error.filename else "a file"
            reason = escape_surrogates(f"cannot read {name}: {error.strerror}")
        else:
            self.keep_judgement(judgement)
            return judgement
        return ending.interrupted or Finding(Verdict.ERROR, reason)

    def label(self, path: bytes) -> str:
        for folder, placeholder in varying_paths(self.workspace.values):
            path = path.replace(folder, placeholder)
        return to_text(path.removeprefix(self.settings.users_folder + b"/"))

    def keep_judgement(self, judgement: Judgement) -> None:
        record = self.record
        record.matched_rules = judgement.matched_rules
        record.compared = judgement.compared
        record.metrics = judgement.metrics
        record.phases = judgement.phases
        record.notes += judgement.notes
        record.is_diagnosed = bool(judgement.diagnosis)
        record.missing_expected = judgement.missing_expected
        if judgement.diff:
            record.diff = add_content(self.contents, judgement.diff)
        if judgement.cases:
            set_cases(record, judgement.cases, self.contents)

    def keep_children(self, path: bytes) -> None:
        record = self.record
        if record.verdict in (Verdict.TIMEOUT, Verdict.ERROR, Verdict.CANCELLED):
            return  # the list may be half written
        try:
            if not (file := _open(path)):
                raise OSError(0, "the task removed it")
            with file:
                data = file.read(LARGEST_CHILDREN + 1)
        except OSError as error:
            record.verdict = Verdict.ERROR
            record.reason = f"cannot read {{children}}: {error.strerror}"
            return
        if len(data) > LARGEST_CHILDREN:
            record.verdict = Verdict.ERROR
            record.reason = f"{{children}} has more than {size(LARGEST_CHILDREN)}"
        elif data:
            for prefix, reading in varying_paths(self.workspace.values):
                data = data if reading else data.replace(prefix, b"")
            record.children = add_content(self.contents, data)

    def keep_files(self, folder: bytes) -> None:
        try:
            self.record.files = store_folder(folder, self.settings.state, self.record.notes)
        except OSError as error:
            cause = DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
            reason = escape_surrogates(f"cannot keep {{out}} in {to_text(self.settings.state)}: {cause}")
            if (error.filename or b"").startswith(folder):  # the task's doing, not the store's
                self.record.verdict = Verdict.ERROR
                self.record.reason = reason
            else:
                raise RunError(f"{self.task.id}: {reason}") from None


def _open(path: bytes) -> IO[bytes] | None:
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise OSError(0, "it is a link that leads nowhere", path) from None
        return None
    if not stat.S_ISREG(mode) and path != os.devnull.encode():  # a FIFO or a device might never end
        raise OSError(0, "it is no plain file", path)
    return open(path, "rb")
