"""Runs the command that lists an axis's values."""

import contextlib
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from covey.model.errors import InputError
from covey.model.ids import to_text
from covey.model.script import SHELL
from covey.model.signals import STOP_SIGNALS
from covey.model.units import signal_name
from covey.runner.system import task_environment
from covey.suite.files import Complain, ListBuffer

_STDERR_KEPT = 2000
_GUARD = b'read group && { read _; kill -s KILL -- "-$group"; }'


def output_lines(argv: list[bytes], folder: bytes, complain: Complain) -> list[str]:
    output, errors = ListBuffer(complain), b""
    # A stop amid the start or the killing would leave the command running.
    with _stops_held() as let_stops_through, _started(argv, folder, complain) as process:
        pipes = [pipe for pipe in (process.stdout, process.stderr) if pipe]
        while pipes:
            let_stops_through()
            # What it left in the background may hold the pipes open for ever.
            ended = process.poll() is not None
            ready = select.select(pipes, [], [], 0 if ended else 0.05)[0]
            if ended and not ready:
                break
            for pipe in ready:
                if not (chunk := os.read(pipe.fileno(), 1 << 16)):
                    pipes.remove(pipe)
                elif pipe is process.stdout:
                    output.add(chunk)
                else:
                    errors = (errors + chunk)[-_STDERR_KEPT:]
        while (status := process.poll()) is None:
            let_stops_through()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
    if status:
        ending = f"was killed by {signal_name(-status)}" if status < 0 else f"failed with exit status {status}"
        headline = complain(f"the command {ending}")
        raise InputError("\n  ".join([str(headline), *to_text(errors).splitlines()[-10:]]))
    return output.lines()


@contextlib.contextmanager
def _started(argv: list[bytes], folder: bytes, complain: Complain) -> Iterator[subprocess.Popen[bytes]]:
    """Kills the command's group at the end. If covey is killed first, a guard sees its input end, and does so."""
    with contextlib.ExitStack() as stack:
        try:
            guard = stack.enter_context(_start([SHELL, b"-c", _GUARD], b"/", subprocess.PIPE, subprocess.DEVNULL))
            stack.callback(guard.kill)
            process = stack.enter_context(_start(argv, folder, subprocess.DEVNULL, subprocess.PIPE))
        except OSError as error:
            raise complain(f"cannot start {to_text(argv[0])}: {error.strerror}") from None
        try:
            assert guard.stdin
            os.write(guard.stdin.fileno(), b"%d\n" % process.pid)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _start(argv: list[bytes], folder: bytes, stdin: int, output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        argv, cwd=folder, env=task_environment(), stdin=stdin, stdout=output, stderr=output, start_new_session=True
    )


@contextlib.contextmanager
def _stops_held() -> Iterator[Callable[[], None]]:
    """A handler may raise, so it runs only when the yielded function is called, or at the end.

    Blocking the signals would not do: a child inherits the mask, and another thread could take them.
    """
    held: list[tuple[int, FrameType | None]] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {int(n): handler for n in STOP_SIGNALS if is_main and callable(handler := signal.getsignal(n))}

    def let_through() -> None:
        while held:
            number, frame = held.pop(0)
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: held.append((number, frame)))
        yield let_through
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        let_through()
