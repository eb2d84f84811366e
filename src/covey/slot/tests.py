"""Runs the attempts that an adapter serves: the listing of another runner's suite, and each of its tests."""

import contextlib
import math
import os
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.judge.diagnosis import diagnose
from covey.judge.evidence import CheckFinding, ProcessExit
from covey.model import failure
from covey.model.attempt import WORKSPACE, add_content
from covey.model.command import Command, late_mark, map_words
from covey.model.found_test import FoundTest, Outcome, pack_tests
from covey.model.task import NEEDS_PREFIX, WORK, Task
from covey.model.text import escape_surrogates, signal_name, to_text
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished, SlotConfig, StartTask, TasksReturned
from covey.runners import RunnerError, runner_class
from covey.slot.attempt import AttemptRunner
from covey.slot.capture import OutputCapture
from covey.slot.inbox import SlotInbox, SlotInterrupted
from covey.slot.runner_process import RunnerProcess, TimeLimit, pinned
from covey.slot.spawn import CannotStart
from covey.slot.workspace import Workspace
from covey.system.fs import make_folder, remove_tree

if TYPE_CHECKING:
    from covey.slot.sandboxed import SandboxedProcess

_MIN_LOAD_SECONDS = 30
_LOAD_TIMEOUTS = 10  # loading may take so many times a test's `timeout`
_CLOSE_SECONDS = 10
_JUDGING_SECONDS = 60
_MAX_REASON = 500


class RunnerHost:
    """The implementation of `runners.Host`, with its adapter. It lasts from a listing or a batch's start to its end."""

    def __init__(self, attempt: AttemptRunner) -> None:
        task = attempt.task
        assert task.runner
        self.spec = task.runner
        self.slot = attempt.config.slot
        self.cwd = task.command.cwd
        self.environment = {**attempt.config.environment, **task.command.env}
        self.workspace = attempt.workspace
        self.observer = attempt.observer
        self._sandbox = attempt.sandbox
        self.first = attempt.start
        self.batch = attempt.start.batch
        self.is_batched = bool(self.batch)
        self.task = task  # the current one
        self.notes: list[str] = []
        self.process: RunnerProcess | None = None
        self._config = replace(attempt.config, environment={})
        self._inbox = attempt.inbox
        self._limit = TimeLimit()
        self._folder = b""
        self._core_locks = contextlib.ExitStack()
        self._timeouts: dict[str, float | None] = {}  # those of a whole batch's tests, by name
        self.runner = runner_class(self.spec.kind)(self)

    def can_run(self, start: StartTask) -> bool:
        """Says whether an order goes on with its batch, or begins one that the process of its listing can serve."""
        if self.batch or not start.batch:
            return bool(self.batch) and start.batch == self.batch
        return _setting(start) == _setting(self.first) and not start.joins_batch

    def begin(self, start: StartTask, task: Task) -> None:
        self.task = task
        self.batch = start.batch
        self.is_batched = bool(start.batch) if task.test else self.spec.batch
        self.notes = []
        if task.test:
            if not self._is_amid_batch():
                self.limit(task.test)
        else:
            self.limit_for_loading()

    def _is_amid_batch(self) -> bool:
        """Says whether a process runs tests ahead of the slot, so that the clock is that of a later one."""
        return bool(self.process and not self.process.has_ended and not self.runner.RESIDENT)

    def start(
        self,
        argv: Sequence[bytes],
        *,
        cwd: bytes | None = None,
        env: Mapping[bytes, bytes] | None = None,
        on_output: Callable[[bytes], None] | None = None,
        on_stdout: Callable[[bytes], None] | None = None,
        may_leave_processes: bool = False,
        linger: float = 0.0,
        timeout_signal: tuple[int, float] | None = None,
        cores: int = 0,
        is_interrupted_first: bool = False,
    ) -> RunnerProcess:
        self.end_process()
        command = Command(cwd or self.cwd, list(argv), env=dict(self.environment if env is None else env))
        if b"PWD" in command.env and command.cwd != self._config.start_folder:
            command.env = {**command.env, b"PWD": command.cwd}
        try:
            with pinned(cores, self._config.run_folder, self._core_locks):
                self.process = RunnerProcess(
                    self.task,
                    command,
                    self._config,
                    self._inbox,
                    self._limit,
                    on_output=on_output,
                    on_stdout=on_stdout,
                    may_leave_processes=may_leave_processes,
                    linger=linger,
                    timeout_signal=timeout_signal,
                    is_interrupted_first=is_interrupted_first,
                    observer=self.observer,
                    sandboxed=self._sandboxed(),
                )
        except CannotStart as error:
            raise RunnerError(str(error)) from None
        return self.process

    def _sandboxed(self) -> "SandboxedProcess | None":
        if not self._sandbox:
            return None
        from covey.slot.sandboxed import SandboxedProcess

        return SandboxedProcess(self._sandbox, self.task.demand.memory)

    def limit(self, test: FoundTest | None, seconds: float | None = None) -> None:
        own = self._timeouts.get(test.name, self.task.timeout) if test else None
        self._limit.seconds = min(own or math.inf, seconds or math.inf)
        self._limit.deadline = self.clock() + self._limit.seconds

    def limit_for_loading(self) -> None:
        timeout = self.task.timeout
        self.limit(None, timeout and max(_MIN_LOAD_SECONDS, _LOAD_TIMEOUTS * timeout))

    def clock(self) -> float:
        return self._inbox.clock()

    def following(self) -> Sequence[FoundTest]:
        inbox = self._inbox
        self._wait(lambda: inbox.prefetched or inbox.ended_batch == self.batch)
        return _QueuedTests(inbox)

    def whole_batch(self) -> Sequence[FoundTest]:
        inbox = self._inbox
        self._wait(lambda: inbox.ended_batch == self.batch)
        inbox.kept = len(inbox.prefetched) if self.batch else 0
        tasks = [order.task for order in inbox.prefetched if isinstance(order, StartTask) and order.batch]
        self._timeouts = {task.test.name: task.timeout for task in (self.task, *tasks) if task.test}
        return [task.test for task in tasks if task.test]

    def keep(self, number: int) -> None:
        self._inbox.kept = min(max(self._inbox.kept, number), len(self._inbox.prefetched))

    def folder(self) -> bytes:
        if not self._folder:
            self._folder = make_folder(self._config.scratch_prefix, "runner")
            if self._sandbox:
                self._sandbox.add_writable(self._folder)
        return self._folder

    def exists(self, path: bytes) -> bool:
        path = os.path.join(self.cwd, path)
        if self.observer:
            self.observer.note_lookup(path)
        return os.path.exists(path) and (not self._sandbox or self._sandbox.shows(os.path.realpath(path)))

    def opener(self, path: str | bytes, flags: int) -> int:
        return self._sandbox.opener(path, flags) if self._sandbox else os.open(path, flags, 0o666)

    def allow_writes(self, folder: bytes) -> None:
        if self._sandbox and not self._config.is_confined:
            with contextlib.suppress(OSError):  # the runner will say that it cannot write there
                os.makedirs(folder, exist_ok=True)
                self._sandbox.add_writable(folder)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        return self._inbox.interruptible(_JUDGING_SECONDS, outlasts_cancel=False)

    def end_process(self) -> None:
        if self.process:
            self.process.kill()
            self.notes += self.process.notes
            self.process = None
        self._core_locks.close()

    def close(self) -> list[str]:
        """Ends the adapter with its process and folders, and returns notes on that."""
        self.notes = []
        self.limit(None, _CLOSE_SECONDS)
        if self._inbox.channel.closed:
            self.end_process()
        try:
            self.runner.close()
        finally:
            self.end_process()
            if self.observer:
                self.observer.close()
        with contextlib.suppress(OSError):
            if self._folder:
                remove_tree(self._folder)
        return self.notes + self.workspace.remove()

    def _wait(self, until: Callable[[], object]) -> None:
        """Waits for an order of the scheduler's, which costs a test none of its time."""
        inbox = self._inbox
        if not self.batch or until():
            return
        left = self._limit.deadline - self.clock()
        self._limit.deadline = math.inf
        if self.process:
            self.process.wait(until)
        while not (until() or inbox.cancel):
            for fd, _ in inbox.poller.poll():
                inbox.handle_ready(fd)
        self._limit.deadline = self.clock() + left


class _QueuedTests(Sequence[FoundTest]):
    """A view of the tests in a slot's queue, which may be thousands."""

    def __init__(self, inbox: SlotInbox) -> None:
        self._orders = inbox.prefetched

    def __len__(self) -> int:
        first = self._orders[0] if self._orders else None
        return len(self._orders) if isinstance(first, StartTask) and first.batch else 0

    def __getitem__(self, index: int) -> FoundTest:  # type: ignore[override]
        order = self._orders[index]
        assert isinstance(order, StartTask) and order.task.test
        return order.task.test


def _setting(start: StartTask) -> tuple[object, ...]:
    """Returns all that a runner's process has from the order that started it."""
    task = start.task
    env = {name: value for name, value in task.command.env.items() if name not in start.gpu_env}
    places = task.command.cwd, task.command.late, task.command.needs, start.work, start.files
    observing = start.observation and start.observation.is_for_cache
    isolation = task.isolate and (task.network, task.demand.memory)
    return task.runner, env, places, start.cpus, start.gpus, observing, isolation


class RunnerSlot:
    """The part of a slot that keeps an adapter from one attempt to the next."""

    def __init__(self, config: SlotConfig, inbox: SlotInbox) -> None:
        self._config = config
        self._inbox = inbox
        self.host: RunnerHost | None = None

    def attempt(self, start: StartTask, workspace: Workspace) -> AttemptRunner:
        """Returns what runs an order, and first ends an adapter that the order has no use for."""
        if self.host and not self.host.can_run(start):
            self.close()
        if not start.task.runner:
            return AttemptRunner(start, self._config, self._inbox, workspace)
        return _AdapterAttempt(self, start, self._config, self._inbox, self.host.workspace if self.host else workspace)

    def preload(self, listing: StartTask, workspace: Workspace) -> None:
        """Starts a runner for tests that are likely to come. If that fails, they will meet the same fault."""
        self.close()
        attempt = AttemptRunner(listing, self._config, self._inbox, workspace)
        try:
            attempt.prepare()
            self.host = RunnerHost(attempt)
            self.host.runner.preload()
        except Exception:
            self.close()
            workspace.remove()

    def close(self) -> list[str]:
        host, self.host = self.host, None
        return host.close() if host else []


class _AdapterAttempt(AttemptRunner):
    """An attempt whose work an adapter does, in place of the task's command."""

    def __init__(
        self, slot: RunnerSlot, start: StartTask, config: SlotConfig, inbox: SlotInbox, workspace: Workspace
    ) -> None:
        super().__init__(start, config, inbox, workspace)
        self._slot = slot
        self.observer = slot.host.observer if slot.host else None

    def has_process(self) -> bool:
        return bool(self._slot.host and self._slot.host.observer is self.observer)

    def end_earlier_process(self) -> None:
        self._slot.close()

    def live_outputs(self) -> tuple[OutputCapture, OutputCapture]:
        """A process that runs several tests has no output that is this one's before its end."""
        host = self._slot.host
        if host and host.process and not host.is_batched:
            return host.process.capture, self.stderr
        return super().live_outputs()

    def run(self) -> AttemptFinished | TasksReturned:
        start = self.start
        if start.joins_batch and not self._slot.host:  # the first was returned, and only that had the files
            return TasksReturned(self.config.slot, [start.task.id])
        return super().run()

    def _release_workspace(self) -> list[str]:
        host = self._slot.host
        if not host:
            return super()._release_workspace()
        if self.task.test:
            has_more = self.inbox.prefetched or self.inbox.ended_batch != self.start.batch
            goes_on = self.start.batch and has_more and not self.inbox.cancel
        else:
            goes_on = host.runner.RESIDENT and host.spec.batch and self.record.verdict is Verdict.PASS
        return [] if goes_on else self._slot.close()

    def _spawn_and_monitor(self, command: Command) -> ProcessExit:
        record = self.record
        task = self.task = replace(self.task, command=command)
        started = self.inbox.clock()
        outcome = task.test.outcome if task.test and task.test.outcome else self._ask_adapter(task)
        record.seconds = self.inbox.clock() - started if outcome.seconds is None else outcome.seconds
        record.started = time.time() - record.seconds
        record.notes += [self._plain(note) for note in outcome.notes]
        self.stdout.add(outcome.output)
        reason = self._plain(outcome.reason)
        if self.inbox.cancel and outcome.verdict.red and not (outcome.is_shared and outcome.verdict is Verdict.ERROR):
            return ProcessExit(None, None, False, CheckFinding(Verdict.CANCELLED, self.inbox.cancel.reason))
        if outcome.is_shared and outcome.verdict is not Verdict.CANCELLED:
            finding = CheckFinding(
                Verdict.ERROR, reason, kind=failure.SHARED_FAILURE, is_of_status=bool(outcome.signal)
            )
            return ProcessExit(outcome.exit_status, outcome.signal, shell=False, reported=finding)
        if outcome.verdict in (Verdict.TIMEOUT, Verdict.CANCELLED):
            return ProcessExit(None, None, False, CheckFinding(outcome.verdict, reason))
        finding = CheckFinding(outcome.verdict, reason)
        if outcome.verdict.red and (outcome.signal or outcome.exit_status is not None):
            finding.is_of_status = True
            status = f"{failure.EXIT_STATUS}{outcome.exit_status}"
            finding.kind = signal_name(outcome.signal) if outcome.signal else status
        elif outcome.verdict in (Verdict.FAIL, Verdict.XFAIL):
            finding.kind = failure.FAILED_TEST
        return ProcessExit(outcome.exit_status, outcome.signal, shell=False, reported=finding)

    def _ask_adapter(self, task: Task) -> Outcome:
        host = self._slot.host
        try:
            host = self._slot.host = host or RunnerHost(self)
            host.begin(self.start, task)
            outcome = host.runner.run_test(task.test) if task.test else self._list(host)
        except RunnerError as error:
            cause = diagnose(to_text(error.output[-1 << 16 :]))
            outcome = Outcome(Verdict.ERROR, f"{error}: {cause.text}" if cause else str(error), error.output)
        except SlotInterrupted:
            outcome = Outcome(Verdict.ERROR, "judging took more than a minute; look for a regex that backtracks")
        except Exception as error:  # it may be another package's code, or have met output that it did not expect
            outcome = Outcome(Verdict.ERROR, f"the adapter failed: {error!r}", traceback.format_exc().encode())
        else:
            if host.process and host.process.has_ended:
                if not task.test or not host.batch:
                    self.record.cpu_seconds = host.process.tree.cpu_seconds
                    self.record.peak_memory = host.process.tree.peak_memory()
                host.end_process()
            return replace(outcome, notes=[*outcome.notes, *host.notes])
        if host:
            host.end_process()
        return outcome

    def _list(self, host: RunnerHost) -> Outcome:
        tests = host.runner.list_tests()
        if not tests:
            raise RunnerError(f"{host.spec.kind} found no tests in {to_text(b' '.join(host.spec.paths))}")
        values = self.workspace.values
        folders = [
            (values[name], late_mark(name)) for name in values if name.startswith((WORK, NEEDS_PREFIX, "scratch"))
        ]
        folders = [(folder, mark) for folder, mark in folders if folder.startswith(b"/")]
        if WORKSPACE in values:
            folders.insert(0, (values[WORKSPACE], b""))

        def portable(text: bytes) -> bytes:
            for folder, mark in folders:
                text = text.replace(folder, mark)
            return text

        for test in tests if folders else ():
            test.reproduce = [*map(portable, test.reproduce)]
            test.process = test.process and map_words(test.process, portable)
        self.record.children = add_content(self.contents, pack_tests(tests))
        return Outcome(Verdict.PASS)

    def _plain(self, text: str) -> str:
        if workspace := self.workspace.values.get(WORKSPACE):
            text = text.replace(to_text(workspace), "")
        return escape_surrogates(text if len(text) <= _MAX_REASON else text[:_MAX_REASON] + "...")
