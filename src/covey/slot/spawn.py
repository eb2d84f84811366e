"""Starts a task's first process."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from covey.model.command import Command
from covey.model.text import to_text
from covey.protocol.slot import Prerequisite, SlotConfig
from covey.system.host import command_argv, find_program
from covey.system.limits import start_failure_cause
from covey.system.signals import IGNORED_BY_PYTHON

if TYPE_CHECKING:
    from covey.observing.observer import Observer
    from covey.slot.sandboxed import SandboxedProcess

_ADVICE = {errno.ENOEXEC: " (a script needs a #! line)", errno.E2BIG: " (put long values in a file)"}


class CannotStart(Exception):
    """Raised when a task cannot start, which makes its attempt an error."""

    def __init__(self, reason: str, lacked: Prerequisite | None = None) -> None:
        super().__init__(reason)
        self.lacked = lacked


def spawn(
    command: Command,
    config: SlotConfig,
    stdout: int,
    stderr: int,
    observer: "Observer | None" = None,
    sandboxed: "SandboxedProcess | None" = None,
) -> int:
    """Starts the command and returns its id. It leads a new session, so it has no terminal to disturb or wait for."""
    environment = config.environment
    if command.cwd != config.start_folder and b"PWD" in environment:
        environment = {**environment, b"PWD": command.cwd}
    if command.env:
        environment = {**environment, **command.env}
    argv = command_argv(command, environment)
    try:
        os.chdir(b"/" if sandboxed else command.cwd)  # a slot has one thread and one task
    except OSError as error:
        raise CannotStart(f"cannot enter {to_text(command.cwd)}: {error.strerror}", "folder") from None

    stdin = _open_stdin(command.stdin, sandboxed.sandbox.opener if sandboxed else os.open) if command.stdin else None
    launch = None
    try:
        if sandboxed:
            launch = sandboxed.launch(argv, environment, command.cwd)
            argv = launch.argv
            environment = launch.environment
        program = argv[0] if b"/" in argv[0] else find_program(argv[0], environment)
        if observer:
            observer.note_lookup(command.cwd)
            if program is not argv[0]:
                observer.note_search(argv[0], environment, command.cwd)
            streams = {1: stdout, 2: stderr} if stdin is None else {1: stdout, 2: stderr, 0: stdin}
            return observer.spawn(program, argv, environment, streams, sandboxed.programs_before if sandboxed else 0)
        start = _with_posix_spawn if _posix_spawn_has_setsid() else _with_subprocess
        return start(program, argv, environment, stdin, stdout, stderr)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.ENOMEM):
            raise CannotStart(f"cannot start {to_text(argv[0])}: {start_failure_cause(error)}", "process") from None
        advice = _ADVICE.get(error.errno or 0, "")
        if error.errno == errno.ENOENT and os.path.isfile(argv[0]):
            exists_here = b"/" not in argv[0]
            advice = " (it is not on PATH; put ./ before it)" if exists_here else " (check its #! line, and for CRLF)"
        raise CannotStart(f"cannot start {to_text(argv[0])}: {error.strerror}{advice}", "program") from None
    finally:
        if stdin is not None:
            os.close(stdin)
        if sandboxed and launch:
            sandboxed.on_started(launch)


def prepare_to_spawn() -> None:
    """Does once, before the slots are forked, what each would otherwise do for itself."""
    if not _posix_spawn_has_setsid():
        import subprocess  # noqa: F401


@functools.cache
def _posix_spawn_has_setsid() -> bool:
    """Says whether posix_spawn can start a session, which it cannot in conda-forge's or uv's Python."""
    try:
        # CPython looks at `setsid` first, and then the wrong signal ends the call before anything starts.
        with contextlib.suppress(ValueError):
            os.posix_spawn(os.devnull, [os.devnull], {}, setsid=True, setsigdef=[-1])
    except NotImplementedError:
        return False
    return True


def _with_posix_spawn(
    program: bytes, argv: list[bytes], environment: dict[bytes, bytes], stdin: int | None, stdout: int, stderr: int
) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, stdout, 1), (os.POSIX_SPAWN_DUP2, stderr, 2)]
    if stdin is not None:
        actions.append((os.POSIX_SPAWN_DUP2, stdin, 0))
    return os.posix_spawn(program, argv, environment, file_actions=actions, setsid=True, setsigdef=IGNORED_BY_PYTHON)


def _with_subprocess(
    program: bytes, argv: list[bytes], environment: dict[bytes, bytes], stdin: int | None, stdout: int, stderr: int
) -> int:
    """Starts the process with Popen, which uses vfork on Linux, where `os.fork` would copy the slot's page tables."""
    import subprocess

    process = subprocess.Popen(
        argv,
        executable=program,
        env=environment,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        close_fds=False,  # a slot has none that a child inherits, but for a sandbox's
        start_new_session=True,
    )
    process.returncode = 0  # the slot reaps it, so Popen must not
    return process.pid


def _open_stdin(candidates: Sequence[bytes], opener: Callable[[bytes, int], int]) -> int:
    for path in candidates:
        try:
            # Opening a FIFO would otherwise wait for a writer, deaf to timeouts and Ctrl-C.
            fd = opener(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise CannotStart(f"cannot read stdin from {to_text(path)}: {error.strerror}") from None
        if os.path.isdir(fd):
            os.close(fd)
            raise CannotStart(f"cannot read stdin from {to_text(path)}: it is a folder")
        os.set_blocking(fd, True)
        return fd
    names = ", ".join(map(to_text, candidates))
    raise CannotStart(f"no file for stdin: {names} (end the list with /dev/null to make it optional)")
