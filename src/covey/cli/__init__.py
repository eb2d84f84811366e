"""The command line, which is one caller of the Python API."""

import contextlib
import gc
import os
import signal
import sys

from covey.cli.older_reports import OlderReports
from covey.cli.streams import open_standard_streams
from covey.system.helpers import discard_prefork, prefork


def main() -> None:
    """Ends the process."""
    if sys.getfilesystemencoding() != "utf-8":  # ids and suites are UTF-8, whatever the locale
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    open_standard_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every exit status reads 0
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for a Ctrl-C amid the imports
    gc.disable()  # importing makes no garbage, and collecting meanwhile is a tenth of the start-up
    if sys.argv[1:2] == ["run"]:
        prefork()
    status = _execute(sys.argv[1:])
    discard_prefork()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # the reader has left
            stream.flush()
    if job := sys.modules.get("covey.backends.mpi"):
        job.leave_job()
        sys.exit(status)  # MPICH takes its leave in an exit handler, without which mpiexec may report 0 for any status
    os._exit(status)  # nothing is left to tidy, and taking the interpreter down is another tenth


def _execute(arguments: list[str]) -> int:
    from covey.cli.group import execute

    older_reports = OlderReports(arguments)
    status = None
    try:
        status = execute(arguments)
    finally:
        if status not in (0, 1):
            older_reports.empty()
    return status
