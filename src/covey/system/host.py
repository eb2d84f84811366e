"""Facts about this host, and the environment and the programs that tasks get on it.

`native` is `linux.py` on Linux, and `portable.py` on every other system.
"""

import errno
import os
import sys
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING

from covey.model.command import Command

# COVEY_PORTABLE lets the same tests run both implementations on Linux.
if TYPE_CHECKING or (sys.platform == "linux" and not os.environ.get("COVEY_PORTABLE")):
    from covey.system import linux as native
else:
    from covey.system import portable as native

__all__ = ["native"]

_COERCED_LOCALES = (b"C.UTF-8", b"C.utf8", b"UTF-8")

VOLATILE_VARIABLES = """
_ PWD OLDPWD SHLVL TMPDIR HOSTNAME COLUMNS LINES WINDOWID LS_COLORS TERM_* TMUX* STY SSH_* XDG_SESSION_* DBUS_*
VSCODE_* INVOCATION_ID JOURNAL_STREAM SLURM_* GITHUB_* RUNNER_* ACTIONS_* CI_* GITLAB_* BUILDKITE_* JENKINS_* BUILD_ID
BUILD_NUMBER BUILD_TAG BUILD_URL GIT_COMMIT GIT_BRANCH COVEY_STATE COVEY_CACHE_SIZE COVEY_KEEP_RUNS COVEY_DEBUG
COVEY_HISTORY_SIZE
""".split()  # noqa: SIM905 (a list would take a line for each)
"""The variables that differ between terminals or CI jobs, and that hardly any result depends on."""


def task_environment() -> dict[bytes, bytes]:
    """Returns this process's environment, without what a task must not inherit."""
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
    first = native.starting_environment()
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


def user_cache_folder() -> str:
    """Returns covey's folder within this user's cache."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "covey")


def devices_folder() -> str:
    """Returns the folder of device and port locks. It is not below $TMPDIR, since all users must agree on it."""
    return os.path.abspath(os.environ.get("COVEY_LOCK_DIR") or "/tmp/covey-devices")


def device_undo_logs() -> list[str]:
    """Returns the paths of the files that say what this user's covey has yet to undo on a device."""
    folder = devices_folder()
    ending = f".{os.geteuid()}.traces"
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [os.path.join(folder, name) for name in names if name.endswith(ending)]


def command_argv(command: Command, environment: Mapping[bytes, bytes]) -> list[bytes]:
    """Returns the words that start the command on this host, where it will have this environment."""
    return command.to_argv(native.variables_lost_by_shell(environment) if command.script else ())


def find_program(name: bytes, environment: Mapping[bytes, bytes], cwd: bytes = b".") -> bytes:
    """Looks the name up in the PATH of `environment`, where posix_spawnp would use ours. Raises OSError."""
    for folder in environment.get(b"PATH", os.defpath.encode()).split(b":"):
        path = (folder if folder.startswith(b"/") else cwd + b"/" + folder) + b"/" + name
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
