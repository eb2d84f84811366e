"""This host: its way of tracking processes, and the environment that tasks get."""

import os
import sys
from typing import TYPE_CHECKING

# COVEY_PORTABLE lets the same tests run both twins on Linux.
if TYPE_CHECKING or (sys.platform == "linux" and not os.environ.get("COVEY_PORTABLE")):
    from covey.runner import linux as system
else:
    from covey.runner import portable as system

__all__ = ["devices_folder", "devices_with_traces", "system", "task_environment"]

_COERCED_LOCALES = (b"C.UTF-8", b"C.utf8", b"UTF-8")


def task_environment() -> dict[bytes, bytes]:
    environment = dict(os.environb)
    for secret in (b"COVEY_TOKEN", b"COVEY_GANG"):
        environment.pop(secret, None)
    # In the C locale Python sets LC_CTYPE for itself, which would change what `wc -m` or gcc print.
    if environment.get(b"LC_CTYPE") in _COERCED_LOCALES and b"LC_CTYPE" not in system.starting_environment():
        del environment[b"LC_CTYPE"]
    return environment


def devices_folder() -> str:
    """Not below $TMPDIR, since all users and jobs of a host must agree on it."""
    return os.path.abspath(os.environ.get("COVEY_LOCK_DIR") or "/tmp/covey-devices")


def devices_with_traces() -> list[str]:
    """The files that say what this user's covey has yet to undo on a device."""
    folder, ending = devices_folder(), f".{os.geteuid()}.traces"
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [os.path.join(folder, name) for name in names if name.endswith(ending)]
