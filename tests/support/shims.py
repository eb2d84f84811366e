"""Puts another system's behaviour into every Python process that a test starts."""

import os
import textwrap

NO_SETSID_IN_POSIX_SPAWN = """
    import os
    def posix_spawn(*arguments, real=os.posix_spawn, **options):
        if options.get("setsid"):
            raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
        return real(*arguments, **options)
    os.posix_spawn = posix_spawn
"""
"""A Python that was built for a glibc before 2.26."""

MUSL = """
    import errno, os
    def confstr(name, real=os.confstr):
        if name == "CS_GNU_LIBC_VERSION":
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(name)
    os.confstr = confstr
"""

MACOS_SOCKETS = """
    import socket
    def socketpair(real=socket.socketpair):
        pair = real()
        for end in pair:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return pair
    def send(self, data, flags=0, real=socket.socket.send):
        return real(self, data, flags & ~socket.MSG_DONTWAIT)
    socket.socketpair = socketpair
    socket.socket.send = send
"""
"""A local socket holds 8 KiB, and MSG_DONTWAIT does not keep `send` from waiting."""

MACOS_SOCKETS_IN_FLIGHT = """
    import glob, os, socket, time
    def recv_fds(*arguments, real=socket.recv_fds):
        time.sleep(0.1)
        received = real(*arguments)
        held = set(map(os.path.realpath, glob.glob(f"/proc/{os.getppid()}/fd/*")))
        for fd in received[1]:
            if not any(path.endswith(os.readlink(f"/proc/self/fd/{fd}")) for path in held):
                with socket.socket(fileno=os.dup(fd)) as dead:
                    dead.shutdown(socket.SHUT_RDWR)
        return received
    socket.recv_fds = recv_fds
"""
"""A socket arrives dead if its sender has closed it meanwhile."""

MACOS_HIDDEN_VARIABLES = """
    import psutil
    def environ(self, real=psutil.Process.environ):
        return {} if self.name() in ("sh", "sleep", "ssh") else real(self)
    psutil.Process.environ = environ
"""
"""Nobody can read the environment of the system's own programs."""

MACOS_PROTECTED_SHELL = """
    import os, subprocess
    def purged(program, environment):
        if program != b"/bin/sh":
            return environment
        return {name: value for name, value in environment.items() if not name.startswith(b"DYLD_")}
    def posix_spawn(program, argv, environment, real=os.posix_spawn, **options):
        return real(program, argv, purged(program, environment), **options)
    class Popen(subprocess.Popen):
        def __init__(self, argv, env=None, **options):
            super().__init__(argv, env=purged(argv[0], env), **options)
    os.posix_spawn = posix_spawn
    subprocess.Popen = Popen
"""
"""/bin/sh does not get the dynamic linker's variables."""


def install(project, monkeypatch, shim):
    folder = project.folder.parent / "shim"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(textwrap.dedent(shim))
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    if shim in (MACOS_SOCKETS_IN_FLIGHT, MACOS_HIDDEN_VARIABLES, MACOS_PROTECTED_SHELL):
        monkeypatch.setenv("COVEY_PORTABLE", "1")
