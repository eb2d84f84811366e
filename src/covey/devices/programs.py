"""How a device daemon runs programs on the host, waits for them, and ends those that it has started."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from covey.model.command import SHELL
from covey.model.errors import RunError
from covey.model.text import duration, escape_surrogates, to_text
from covey.system.host import native, task_environment
from covey.system.limits import start_failure_cause
from covey.system.processes import end_marked, send_signal

TRANSFER_TIMEOUT = 3600
"""The seconds that copying files to or from a device may take."""
_MAX_OUTPUT_BYTES = 16 << 20

_thread_state = threading.local()


class WaitAborted(Exception):
    """Raised by a wait once whoever wanted its result has gone."""


def abort_waits_when(condition: Callable[[], object] | None) -> None:
    """Makes this thread's waits raise WaitAborted once the condition holds."""
    _thread_state.condition = condition


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Lets this thread's waits run to their end, for cleaning up."""
    before = getattr(_thread_state, "condition", None)
    _thread_state.condition = None
    try:
        yield
    finally:
        _thread_state.condition = before


def sleep(seconds: float) -> None:
    """Sleeps, or raises WaitAborted."""
    condition = getattr(_thread_state, "condition", None)
    if condition and condition():
        raise WaitAborted
    time.sleep(seconds)


def run_program(
    argv: Sequence[str | bytes],
    timeout: float,
    *,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
    cwd: bytes | None = None,
) -> str:
    """Returns a program's output, or raises RunError. A daemon that it starts lives on, and holds up nothing."""
    name = escape_surrogates(os.path.basename(os.fsdecode(argv[0])))
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors, _status_file() as status_file:
        if status_file:
            if b"/" not in os.fsencode(argv[0]) and not shutil.which(argv[0]):
                raise RunError(f"cannot start {name}: No such file or directory")
            argv = [SHELL, b"-c", b'"$@"; echo $? >"$0"', status_file.name, *argv]
        try:
            process = subprocess.Popen(
                argv,
                stdin=stdin or subprocess.DEVNULL,
                stdout=stdout or output,
                stderr=errors,
                env=task_environment(),
                cwd=cwd,
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"cannot start {name}: {start_failure_cause(error)}") from None
        try:
            interval = 0.001
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise RunError(f"{name} did not end within {duration(timeout)}")
                interval = min(interval * 1.2, 0.05)
                sleep(interval)
        finally:
            if process.poll() is None:
                send_signal([-process.pid], signal.SIGKILL)
                process.wait()
        printed = _text_of(output)
        errors_text = _text_of(errors)
        status = int(status_file.read() or 128 + signal.SIGKILL) if status_file else process.returncode
    if status:
        words = " ".join((errors_text.strip() or printed.strip()).splitlines()[-3:])[-500:]
        raise RunError(f"{name} ended with exit status {status}" + (words and f": {words}"))
    return printed


def _text_of(file: IO[bytes]) -> str:
    return escape_surrogates(to_text(os.pread(file.fileno(), _MAX_OUTPUT_BYTES, 0)))


def _status_file() -> contextlib.AbstractContextManager[IO[bytes] | None]:
    """Opens a file for the exit status, if the calling program ignores SIGCHLD or may reap in a handler."""
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_DFL:
        return contextlib.nullcontext()
    return tempfile.NamedTemporaryFile()


def daemon_folder(mark: str) -> str:
    """Returns the folder of the daemon with this mark. It is not below $TMPDIR, as a socket's path must be short."""
    return f"/tmp/covey-{mark.rpartition('_')[2]}"


def record_process(mark: str, pid: int) -> None:
    """Records a daemon's process for `end_recorded`, since macOS hides the variables of its own programs."""
    with contextlib.suppress(OSError):  # the mark remains
        os.symlink(native.start_time(pid), os.path.join(daemon_folder(mark), f"pid-{pid}"))


def end_recorded(mark: str, grace: float) -> None:
    """Ends the processes that the daemon with this mark has started. The daemon itself may be dead."""
    folder = daemon_folder(mark)
    recorded = {}
    with contextlib.suppress(OSError):
        if os.lstat(folder).st_uid == os.geteuid():
            names = [name for name in os.listdir(folder) if name.startswith("pid-")]
            recorded = {int(name.removeprefix("pid-")): os.readlink(os.path.join(folder, name)) for name in names}
    end_marked(mark, grace, known=recorded)
