"""Follows the bubblewrap that runs a command in a sandbox: whether it has started that, and what memory it takes."""

import contextlib
import os
import re
import signal
import time

from covey.model.text import to_text
from covey.protocol.slot import Prerequisite
from covey.system.memory_limits import ControlGroup, memory_limit
from covey.system.processes import ProcessTree
from covey.system.sandbox import Launch, Sandbox

_MIN_WATCH_INTERVAL = 0.025
_WATCH_COST = 0.05  # the share of a core that watching may take
_SIGNALS = range(1, signal.NSIG)


class SandboxedProcess:
    """One call of bubblewrap: a process outside, its child that is the sandbox's process 1, and then the command."""

    def __init__(self, sandbox: Sandbox, memory: int) -> None:
        self.sandbox = sandbox
        self.memory = memory
        self._limit = memory_limit(memory, sandbox.temporary_folders()) if memory else None
        self._status_reader, self._status_writer = os.pipe()
        os.set_blocking(self._status_reader, False)
        self._status = b""
        self._next_look = 0.0

    def launch(self, argv: list[bytes], environment: dict[bytes, bytes], cwd: bytes) -> Launch:
        """Returns what to start. A child inherits its descriptors until `on_started`."""
        launch = self.sandbox.launch(argv, environment, cwd, self._status_writer)
        for fd in (launch.options, self._status_writer):
            os.set_inheritable(fd, True)
        launch.argv = self._limit.wrap(launch.argv) if self._limit else launch.argv
        return launch

    def on_started(self, launch: Launch) -> None:
        os.close(launch.options)
        os.set_inheritable(self._status_writer, False)

    @property
    def programs_before(self) -> int:
        """How many programs the first process runs before the command."""
        return 2 if isinstance(self._limit, ControlGroup) else 1

    def helpers(self, first: int) -> list[int]:
        """Returns bubblewrap's own processes."""
        return [first, *map(int, re.findall(rb'"child-pid": (\d+)', self._read_status()))]

    def is_over_limit(self, tree: ProcessTree, has_ended: bool = False) -> bool:
        """Says whether it has exceeded its memory. While it runs, that is looked into only at intervals."""
        if not self._limit or (time.monotonic() < self._next_look and not has_ended):
            return False
        began = time.monotonic()
        is_watched = not isinstance(self._limit, ControlGroup)
        is_exceeded = self._limit.is_exceeded(tree.own_members() if is_watched and not has_ended else [])
        now = time.monotonic()
        self._next_look = now + max(_MIN_WATCH_INTERVAL, (now - began) / _WATCH_COST)
        return is_exceeded or (is_watched and (tree.peak_memory() or 0) > self.memory)

    def start_failure(self, said: bytes) -> tuple[str, Prerequisite | None] | None:
        """Returns why the command did not start and what it lacked, given the output of a bubblewrap that is over."""
        if b'"exit-code"' in self._read_status():
            return None
        cause = to_text(said.strip().rpartition(b"\n")[2].removeprefix(b"bwrap: "))
        if cause.startswith("execvp "):
            return f"cannot start {cause.removeprefix('execvp ')} in its sandbox", "program"
        if cause.startswith("Can't chdir to "):
            return f"cannot enter {cause.split(' ', 3)[3]} in its sandbox", "folder"
        return f"cannot make its sandbox: {cause}", "process"

    def signal_in(self, exit_status: int) -> int | None:
        """Returns the signal that an exit status stands for. bubblewrap reports one as a shell does."""
        return exit_status - 128 if exit_status - 128 in _SIGNALS else None

    def close(self) -> None:
        os.close(self._status_reader)
        os.close(self._status_writer)
        if self._limit:
            self._limit.close()

    def _read_status(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            self._status += os.read(self._status_reader, 1 << 16)
        return self._status
