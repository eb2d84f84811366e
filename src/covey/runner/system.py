"""This host: its way of tracking processes, and the environment that tasks get."""

import os
import sys
from collections.abc import MutableMapping
from typing import TYPE_CHECKING

# COVEY_PORTABLE lets the same tests run both twins on Linux.
if TYPE_CHECKING or (sys.platform == "linux" and not os.environ.get("COVEY_PORTABLE")):
    from covey.runner import linux as system
else:
    from covey.runner import portable as system

__all__ = ["devices_folder", "devices_with_traces", "libc_version", "restore_locale", "system", "task_environment"]

_COERCED_LOCALES = (b"C.UTF-8", b"C.utf8", b"UTF-8")


def task_environment() -> dict[bytes, bytes]:
    environment = dict(os.environb)
    for secret in (b"COVEY_TOKEN", b"COVEY_GANG"):
        environment.pop(secret, None)
    environment.pop(b"PMI_FD", None)  # a task lacks the descriptor, so an MPI program would abort
    restore_locale(environment)
    return environment


def restore_locale(environment: MutableMapping[bytes, bytes]) -> None:
    """Undoes the LC_CTYPE that Python sets for itself in the C locale, which would change what `wc -m` or gcc print."""
    if environment.get(b"LC_CTYPE") not in _COERCED_LOCALES:
        return
    first = system.starting_environment()
    # The C locale also turns UTF-8 mode on, unless that is forbidden. Otherwise the calling program set the variable.
    is_forbidden = b"PYTHONUTF8" in first or "utf8" in sys._xoptions
    if first.get(b"LC_ALL") or not (sys.flags.utf8_mode or is_forbidden):
        return
    if b"LC_CTYPE" in first:
        environment[b"LC_CTYPE"] = first[b"LC_CTYPE"]
    else:
        del environment[b"LC_CTYPE"]


def libc_version() -> str:
    """Names glibc's version. Where there is another libc, the kernel's release stands for it."""
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or os.uname().release
    except (ValueError, OSError):  # macOS does not know the name; musl does, and refuses it
        return os.uname().release


def devices_folder() -> str:
    """Not below $TMPDIR, since all users and jobs of a host must agree on it."""
    return os.path.abspath(os.environ.get("COVEY_LOCK_DIR") or "/tmp/covey-devices")


def devices_with_traces() -> list[str]:
    """The files that say what this user's covey has yet to undo on a device."""
    folder, ending = devices_folder(), f".{os.geteuid()}.traces"
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [os.path.join(folder, name) for name in names if name.endswith(ending)]
