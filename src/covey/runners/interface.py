"""What an adapter implements, and what its slot gives it."""

import abc
import contextlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from covey.model.found_test import FoundTest, Outcome, RunnerSpec
from covey.model.text import signal_name, to_bytes, to_text
from covey.model.verdict import Verdict


class RunnerError(Exception):
    """Raised by an adapter to make the listing, or the current test, an `error` with this reason."""

    def __init__(self, reason: str, output: bytes = b"") -> None:
        super().__init__(reason)
        self.output = output


class Process(Protocol):
    """A process that an adapter has started, with all its descendants."""

    has_ended: bool
    exit_status: int | None
    signal: int | None
    stopped: Outcome | None
    """Why covey ended it, such as a timeout."""

    def wait(self, until: Callable[[], object] = ...) -> None:
        """Reads its output until all of it has ended, or the condition holds. Limits, pauses and stops apply."""

    def watch(self, fd: int, on_data: Callable[[bytes], None]) -> None:
        """Has `wait` read a further descriptor, which the caller closes once the process has ended."""

    def take_output(self) -> bytes:
        """Returns what it has printed since the last call. Of several MiB, the middle is cut."""

    def kill(self) -> None: ...


class Host(Protocol):
    """The slot that an adapter runs in. It has one process at a time."""

    spec: RunnerSpec
    slot: int
    cwd: bytes
    environment: dict[bytes, bytes]
    """The worker's variables with the task's `env`."""
    is_batched: bool
    """Whether further tests may follow the current listing or test."""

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
    ) -> Process:
        """Starts a process, or raises RunnerError. `env` replaces the environment.

        Both streams go to `on_output`, or else to `take_output`; `on_stdout` takes standard output apart. With
        `may_leave_processes`, what it leaves running lives until the run ends. Else that may print for
        `linger` seconds more before it is killed. `timeout_signal` is a signal that it gets first when its time is up,
        with the seconds that it then has. It is pinned to so many `cores`, if the system can do that.
        With `is_interrupted_first`, a stop begins with SIGINT, so that the runner can clean up.
        """

    def limit(self, test: FoundTest | None, seconds: float | None = None) -> None:
        """Starts the clock anew: with that test's `timeout`, or with `seconds` if that is less, or with no limit."""

    def limit_for_loading(self) -> None:
        """Starts the clock anew, with the longer limit for a runner to start and find its tests."""

    def clock(self) -> float:
        """Returns a time in seconds that stands still during a pause."""

    def following(self) -> Sequence[FoundTest]:
        """Waits until the slot has the next test of the batch, and returns all that it has; none at the batch's end."""

    def whole_batch(self) -> Sequence[FoundTest]:
        """Waits for all further tests of a batch, and returns them. They stay in this slot."""

    def keep(self, number: int) -> None:
        """Keeps so many of the following tests from going to another slot."""

    def folder(self) -> bytes:
        """Returns a temporary folder that lasts as long as the adapter."""

    def exists(self, path: bytes) -> bool:
        """Says whether a path leads somewhere, and has the cache know that the result depends on that."""

    def opener(self, path: str | bytes, flags: int) -> int:
        """Is the `opener` to give `open` for a file that a suite names or can change. It keeps to the sandbox."""

    def allow_writes(self, folder: bytes) -> None:
        """Makes a folder of the user's, and lets an isolated task build in it. On a server it does nothing."""

    def note(self, text: str) -> None:
        """Adds a note to the current listing or test."""

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for work that may never end, such as a user's regex, while no process runs."""


class Runner(abc.ABC):
    """An adapter. One instance serves a listing, or a batch of tests, or a listing and then a batch."""

    RESIDENT = False
    """Whether its process takes one test after another. Its batches then grow while they run."""
    BUILDS = False
    """Whether listing builds the tests, which must then run where that was done."""
    HAS_BUILD_TREE = False
    """Whether its paths lead into a build tree, which works only at its own path."""
    CACHEABLE = False
    """Whether all that bears on its results is read by its processes, or looked for with `host.exists`."""
    SEVERAL_PATHS = False
    CONFIG_FILES: Sequence[str] = ()
    """The files that the runner looks for in its folder and above. They are shipped if they exist."""

    def __init__(self, host: Host) -> None:
        self.host = host

    @classmethod
    def detect(cls, folder: str) -> str | None:
        """Returns tasks for a covey.toml if the folder is a project with this runner's tests, for `covey init`."""
        return None

    @abc.abstractmethod
    def list_tests(self) -> list[FoundTest]: ...

    @abc.abstractmethod
    def run_test(self, test: FoundTest) -> Outcome:
        """Runs a test. If it is a batch's last, this must also judge the end of the runner's process."""

    def preload(self) -> None:  # noqa: B027
        """Starts a resident runner without waiting for it, in an idle slot, while another slot lists the tests."""

    def close(self) -> None:  # noqa: B027
        """Lets a process end that is still there. The slot then kills what is left."""

    def output_of(
        self, argv: Sequence[bytes], cwd: bytes | None = None, env: Mapping[bytes, bytes] | None = None
    ) -> bytes:
        """Runs a command that must succeed, and returns its standard output."""
        stdout = bytearray()
        process = self.host.start(argv, cwd=cwd, env=env, on_stdout=stdout.extend)
        process.wait()
        if process.stopped or process.exit_status != 0:
            ending = outcome_of_ending(process)
            output = ending.output or bytes(stdout[-1 << 20 :])
            raise RunnerError(f"{command_name(argv)} failed: {ending.reason}", output)
        return bytes(stdout)

    def refuse_options(self, names: Sequence[str], advice: str = "leave it out") -> None:
        """Raises RunnerError if `args` has one of these options."""
        for word in map(to_text, self.host.spec.args):
            if word.partition("=")[0] in names:
                raise RunnerError(f"covey cannot honour {word}; {advice}")

    def start_process_of(self, test: FoundTest, *args: bytes, on_output: Callable[[bytes], None] | None) -> Process:
        """Starts a test's `process`, with further arguments."""
        command = test.process
        assert command
        env = {**self.host.environment, **command.env}
        return self.host.start([*command.argv, *args], cwd=command.cwd, env=env, on_output=on_output)


def outcome_of_ending(process: Process, remark: str = "") -> Outcome:
    """Returns the red outcome of a test whose process has crashed, timed out or exited, with the latest output."""
    if process.stopped:
        return Outcome(process.stopped.verdict, process.stopped.reason, process.take_output())
    reason = f"killed by {signal_name(process.signal)}" if process.signal else f"exit status {process.exit_status}"
    return Outcome(
        Verdict.FAIL, reason + remark, process.take_output(), exit_status=process.exit_status, signal=process.signal
    )


def command_name(argv: Sequence[bytes]) -> str:
    """Returns the first words of a command, for a message."""
    words = [word for word in argv[1:3] if word != b"--config"]  # which says nothing without its value
    return "`" + shlex.join(map(to_text, [os.path.basename(argv[0]), *words]))[:100] + "`"


def exact_regex(name: str) -> bytes:
    """Returns a regex for just this name, which Python and CMake both read, with fewer backslashes than `re.escape`."""
    return b"^" + re.sub(rb"[][\\^$.|?*+(){}]", rb"\\\g<0>", to_bytes(name)) + b"$"
