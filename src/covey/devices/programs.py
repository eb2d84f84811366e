"""How a steward runs programs, and ends those that carry a mark."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

from covey.model.command import SHELL
from covey.model.errors import RunError
from covey.model.text import duration, escape_surrogates, to_text
from covey.system.host import native, task_environment
from covey.system.limits import start_failure_cause
from covey.system.processes import end_marked, send_signal

_patience = threading.local()


class Abandoned(Exception):
    """Whoever wanted it has gone."""


def give_up_when(condition: Callable[[], object] | None) -> None:
    """For the waits of this thread."""
    _patience.condition = condition


@contextlib.contextmanager
def patiently() -> Iterator[None]:
    """For cleaning up, which nobody calls off."""
    before = getattr(_patience, "condition", None)
    _patience.condition = None
    try:
        yield
    finally:
        _patience.condition = before


def pause(seconds: float) -> None:
    if (condition := getattr(_patience, "condition", None)) and condition():
        raise Abandoned
    time.sleep(seconds)


def call(
    argv: Sequence[str | bytes],
    timeout: float,
    env: Mapping[bytes, bytes] | None = None,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
    cwd: bytes | None = None,
) -> str:
    """Returns its output. A daemon that it starts lives on, and holds up nothing."""
    name = escape_surrogates(os.path.basename(os.fsdecode(argv[0])))
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors, _status_file() as status_file:
        if status_file:
            if b"/" not in os.fsencode(argv[0]) and not shutil.which(argv[0]):
                raise RunError(f"cannot start {name}: No such file or directory")
            argv = [SHELL, b"-c", b'"$@"; echo $? >"$0"', status_file.name, *argv]
        streams = {"stdin": stdin or subprocess.DEVNULL, "stdout": stdout or output, "stderr": errors}
        try:
            environment = {**task_environment(), **(env or {})}
            process = subprocess.Popen(argv, env=environment, cwd=cwd, start_new_session=True, **streams)  # type: ignore[call-overload]
        except OSError as error:
            raise RunError(f"cannot start {name}: {start_failure_cause(error)}") from None
        try:
            nap = 0.001
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise RunError(f"{name} did not end within {duration(timeout)}")
                pause(nap := min(nap * 1.2, 0.05))
        finally:
            if process.poll() is None:
                send_signal([-process.pid], signal.SIGKILL)
                process.wait()
        said, complained = (
            escape_surrogates(to_text(os.pread(file.fileno(), 16 << 20, 0))) for file in (output, errors)
        )
        status = int(status_file.read() or 128 + signal.SIGKILL) if status_file else process.returncode
    if status:
        words = " ".join((complained.strip() or said.strip()).splitlines()[-3:])[-500:]
        raise RunError(f"{name} ended with exit status {status}" + (words and f": {words}"))
    return said


def _status_file() -> contextlib.AbstractContextManager[IO[bytes] | None]:
    """Opens a file for the exit status, if the calling program ignores SIGCHLD or may reap in a handler."""
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_DFL:
        return contextlib.nullcontext()
    return tempfile.NamedTemporaryFile()


def private_folder(mark: str) -> str:
    """The folder of the steward with this mark. It is not below $TMPDIR, since a socket's path must be short."""
    return f"/tmp/covey-{mark.rpartition('_')[2]}"


def note_started(mark: str, pid: int) -> None:
    """Records a process of a steward's for `end_started`, since macOS hides the variables of its own programs."""
    with contextlib.suppress(OSError):  # the mark remains
        os.symlink(native.start_time(pid), os.path.join(private_folder(mark), f"pid-{pid}"))


def end_started(mark: str, grace: float) -> None:
    """Ends the processes that the steward with this mark has started. The steward itself may be dead."""
    folder = private_folder(mark)
    noted = {}
    with contextlib.suppress(OSError):
        if os.lstat(folder).st_uid == os.geteuid():
            names = [name for name in os.listdir(folder) if name.startswith("pid-")]
            noted = {int(name.removeprefix("pid-")): os.readlink(os.path.join(folder, name)) for name in names}
    end_marked(mark, grace, known=noted)
