"""The program that ssh runs on a host: it installs the packages that are missing there, and relays for an agent.

Its source is sent over the connection, so until the packages are there it has only the standard library.
"""

import contextlib
import os
import select
import socket
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES

_UNUSED_SECONDS = 30 * 24 * 3600  # after which a version of a package is removed
_WAKE_INTERVAL = 0.25


def main(name: str, marker: str, packages: list[str]) -> None:
    """Writes the marker and one line about this host, reads a ZIP file for each package that it lacks, and serves."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    top = os.environ.get("COVEY_WORKER_DIR") or os.path.join(cache, "covey")
    tags = platform_tags()
    folders = {package: os.path.join(top, "packages", "-".join([package, *tags])) for package in packages}
    missing = [package for package, folder in folders.items() if not os.path.isdir(folder)]
    os.write(1, f"{marker} {' '.join([*tags, *missing])}\n".encode())
    for package in missing:
        data = sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8)))
        if not data:
            return
        try:
            _install(data, folders[package])
        except OSError as error:
            sys.exit(f"cannot put covey in {top}: {error.strerror}; name another folder in COVEY_WORKER_DIR there")
    for folder in folders.values():
        with contextlib.suppress(OSError):
            os.utime(folder)
    sys.path[:0] = folders.values()
    _serve(name)


def platform_tags() -> list[str]:
    """Returns what decides which wheels work here: Python's ABI, the system, the machine, and the system's version."""
    abi = f"cp{sys.version_info[0]}{sys.version_info[1]}{sys.abiflags}"
    if sys.platform == "darwin":
        return [abi, "macosx", os.uname().machine, os.uname().release.partition(".")[0]]
    with contextlib.suppress(ValueError, OSError):
        return [abi, "manylinux", os.uname().machine, (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2]]
    return [abi, "musllinux" if "musl" in EXTENSION_SUFFIXES[0] else sys.platform, os.uname().machine, "1.2"]


def _install(data: bytes, folder: str) -> None:
    """Unpacks a package whole or not at all, since hosts that share a home may do that at once."""
    import io
    import shutil
    import tempfile
    import zipfile

    parent = os.path.dirname(folder)
    os.makedirs(parent, 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as partial:
        zipfile.ZipFile(io.BytesIO(data)).extractall(partial + "/package")
        try:
            os.rename(partial + "/package", folder)
        except OSError:
            if not os.path.isdir(folder):
                raise
    for entry in os.scandir(parent):
        with contextlib.suppress(FileNotFoundError):
            if entry.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(entry.path, ignore_errors=True)


def _serve(name: str) -> None:
    """Starts the agent in a session of its own, where it can outlast the connection, and relays for it."""
    ours, theirs = socket.socketpair()
    errors, their_errors = os.pipe()  # sshd keeps a session open for as long as any process has its streams
    agent = os.fork()
    if not agent:
        ours.close()
        os.close(errors)
        os.setsid()
        for fd in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
        os.dup2(their_errors, 2)
        os.close(their_errors)
        _become_agent(theirs, name)
    theirs.close()
    import signal
    import threading

    threading.Thread(target=_forward_input, args=[ours], daemon=True).start()
    with contextlib.suppress(OSError):
        while True:
            ready = select.select([ours.fileno(), errors], [], [], _WAKE_INTERVAL)[0]
            if not ready:
                os.kill(agent, signal.SIGCONT)  # a stopped agent's tasks would outlast the run
            elif errors in ready:
                os.write(2, os.read(errors, select.PIPE_BUF))
            elif data := ours.recv(1 << 20):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
            else:
                break
    os._exit(0)


def _forward_input(agent: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 20):
            agent.sendall(data)
    with contextlib.suppress(OSError):
        agent.shutdown(socket.SHUT_WR)


def _become_agent(connection: socket.socket, name: str) -> None:
    import gc

    gc.disable()  # importing makes no garbage
    from covey.system.helpers import prefork

    prefork()
    from covey.model.worker import WorkerConfig
    from covey.worker import agent, host

    gc.enable()
    hosts = [*host.labels_of(WorkerConfig())["host"], name.rpartition("@")[2]]
    config = WorkerConfig(name=name, labels={"host": list(dict.fromkeys(hosts))})
    config.reached_at = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3])
    agent.serve(connection.detach(), config)
