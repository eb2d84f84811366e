"""The command line, which is one caller of the Python API."""

import gc
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    if sys.getfilesystemencoding() != "utf-8":  # ids and suites are UTF-8, whatever the locale
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    gc.disable()  # importing makes no garbage, and collecting meanwhile is a tenth of the start-up
    from covey.cli.group import execute

    gc.freeze()
    gc.enable()
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # closed by the caller; the next file opened would take its number
            setattr(sys, name, open(os.devnull, "w" if fd else "r"))  # noqa: SIM115
        elif fd:
            getattr(sys, name).reconfigure(encoding="utf-8", errors="backslashreplace")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every exit status reads 0
    status = execute(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # the reader has left; Python would say so once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
