"""Runs the command that lists an axis's values."""

import contextlib
import os
import select
import signal
import subprocess

from covey.model.errors import InputError
from covey.model.ids import to_text
from covey.model.units import signal_name
from covey.runner.system import task_environment
from covey.suite.files import Complain, ListBuffer

_STDERR_KEPT = 2000


def output_lines(argv: list[bytes], folder: bytes, complain: Complain) -> list[str]:
    try:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            env=task_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise complain(f"cannot start {to_text(argv[0])}: {error.strerror}") from None
    output, errors = ListBuffer(complain), b""
    with process:
        try:
            pipes = [pipe for pipe in (process.stdout, process.stderr) if pipe]
            while pipes:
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
            status = process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    if status:
        ending = f"was killed by {signal_name(-status)}" if status < 0 else f"failed with exit status {status}"
        headline = complain(f"the command {ending}")
        raise InputError("\n  ".join([str(headline), *to_text(errors).splitlines()[-10:]]))
    return output.lines()
