"""Decodes the system calls of an observed process."""

import os
import stat
import time
from collections.abc import Callable

from covey.files.digests import stamp_of
from covey.files.inputs import Uncacheable
from covey.model.text import to_text
from covey.observing.interruptions import ACTION, SignalHandlers
from covey.observing.paths import Look, PathTracker
from covey.observing.programs import interpreters_of, is_privileged
from covey.observing.sockets import SocketTracker
from covey.system.seccomp import ADDRESS_MASK, FIRST_ARGUMENT, NEW_LISTENER, SHORT_PATH, Call, MemoryReader, code_of

_CWD = 0xFFFFFF9C  # AT_FDCWD, as its register's lower half
_NOFOLLOW = 0x100
_FOLLOW = 0x400
_RENAME_EXCHANGE = 2
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SYSTEM_FOLDERS = (b"/usr", b"/lib", b"/etc/", b"/opt/", b"/bin/", b"/sbin/")  # which seldom change amid a task
_EXECVE = code_of("execve")
_MAX_INTERPRETERS = 5
_MAX_ADDRESS = 128
_MMSGHDR_BYTES = 64
_MAX_MESSAGES = 1024

Arguments = tuple[int, ...]


class CallDecoder:
    """Decodes each system call's arguments, and passes them to the trackers of paths and sockets."""

    def __init__(
        self, paths: PathTracker, own_folders: tuple[bytes, ...], on_disturbed: Callable[[int, str], object]
    ) -> None:
        """Calls `on_disturbed(pid, cause)` if a process is about to do something that observing would alter."""
        self._own_folders = own_folders  # which may be in one of the system's
        self._on_disturbed = on_disturbed
        self._deferred: set[tuple[bytes, int, int]] = set()  # each lookup's path, code and flags
        self._deferred_since = 0
        self.paths = paths
        self.sockets = SocketTracker(paths, lambda pid, path: self._absolute(pid, _CWD, path))
        self.uses_seccomp = False
        self.signal_handlers = SignalHandlers()
        self._memory = MemoryReader()
        self._programs_to_skip = -1  # negative once calls count

    def skip_until_program(self, number: int) -> None:
        """Ignores the calls of a new process until it runs its program with this number, counted from 0."""
        self._programs_to_skip = number or -1

    def handler(self) -> Callable[[Call], None]:
        return self.on_call if self._programs_to_skip < 0 else self._on_early_call

    def _on_early_call(self, call: Call) -> None:
        self._programs_to_skip -= call[2] == _EXECVE
        if self._programs_to_skip < 0:
            self.on_call(call)

    def on_call(self, call: Call) -> None:
        """Notes a call that a process is about to make."""
        pid = call[1]
        try:
            if lookup := _LOOKUPS.get(call[2]):  # by far the commonest, and most of them need no more than this
                path_index, flags_index, flags_mask = lookup
                fd = self._memory.fds.get(pid)
                address = call[path_index]
                start = os.pread(fd, SHORT_PATH, address & ADDRESS_MASK) if fd and address else b""
                path, end, _ = start.partition(b"\0")
                flags = call[flags_index] & flags_mask
                if (
                    end
                    and path.startswith(_SYSTEM_FOLDERS)
                    and not (flags & _WRITES or path.startswith(self._own_folders))
                ):
                    if self.paths.is_for_cache:
                        self._deferred.add((path, call[2], flags))
                    return
            self._note(pid, call[2], call[FIRST_ARGUMENT:])
        except PermissionError as error:
            self.paths.mark_uncacheable(f"covey may not look into {to_text(error.filename or b'one of its processes')}")
        except (OSError, ValueError):  # a bad address or descriptor, with which the call fails too
            return
        except RecursionError:
            self.paths.mark_uncacheable("it named a path that covey cannot follow")
        except Uncacheable as error:
            self.paths.mark_uncacheable(str(error))

    def _note(self, pid: int, code: int, arguments: Arguments) -> None:
        if code not in _LOOKUPS or (code in _OPENS and arguments[_OPENS[code]] & _WRITES):
            self._note_deferred()
        if handler := _HANDLERS_BY_CODE.get(code):
            handler(self, pid, arguments)
        elif code >> 32 != code_of("openat") >> 32:
            self.paths.mark_uncacheable("it ran a 32-bit program")
        else:
            self.paths.mark_uncacheable(f"it made the system call {code & 0xFFFFFFFF}, which covey does not know")

    def begin_serving(self) -> None:
        self._deferred_since = time.time_ns()

    def end_serving(self) -> None:
        self._memory.close()
        try:
            self._note_deferred()
        except (OSError, RecursionError, Uncacheable) as error:
            self.paths.mark_uncacheable(f"covey cannot follow one of its paths: {error}")

    def _note_deferred(self) -> None:
        """Notes the lookups in the system's folders. Many at once take a third of the time of each by itself."""
        if not self._deferred:
            return
        lookups: list[tuple[bytes, Look, bool]] = []
        for path, code, flags in self._deferred:
            look = _LOOKS[code]
            if look is Look.CONTENT:
                lookups.append((path, Look.STATUS if flags & os.O_PATH else look, not flags & os.O_NOFOLLOW))
            else:
                lookups.append((path, look, not (flags or code in _NEVER_FOLLOW)))
        self._deferred.clear()
        self.paths.look_deferred(lookups, self._deferred_since)

    def _absolute(self, pid: int, folder: int, path: bytes) -> bytes:
        if path.startswith(b"/"):
            return path
        folder &= 0xFFFFFFFF
        start = os.readlink(b"/proc/%d/cwd" % pid if folder == _CWD else b"/proc/%d/fd/%d" % (pid, folder))
        if not start.startswith(b"/"):
            raise NotADirectoryError
        return start + b"/" + path if path else start

    def path(self, pid: int, folder: int, address: int) -> bytes:
        """Reads the path at an address in a process, and makes it absolute. `folder` is a descriptor, or _CWD."""
        return self._absolute(pid, folder, self._memory.string(pid, address))

    def look(self, pid: int, folder: int, address: int, look: Look, flags: int = 0) -> None:
        self.paths.look(pid, self.path(pid, folder, address), look, follows=not flags & _NOFOLLOW)

    def open(self, pid: int, folder: int, address: int, flags: int) -> None:
        path = self.path(pid, folder, address)
        if flags & os.O_PATH:
            self.paths.look(pid, path, Look.STATUS, follows=not flags & os.O_NOFOLLOW)
        elif flags & _WRITES:
            self.paths.open_to_write(pid, path, flags)
        else:
            self.paths.look(pid, path, Look.CONTENT, follows=not flags & os.O_NOFOLLOW)

    def open_how(self, pid: int, a: Arguments) -> None:
        how = self._memory.read(pid, a[2], 24)
        if int.from_bytes(how[16:], "little") & 0x10:  # RESOLVE_IN_ROOT
            self.paths.mark_uncacheable("it opened a file below another root")
        self.open(pid, a[0], a[1], int.from_bytes(how[:8], "little"))

    def list_folder(self, pid: int, a: Arguments) -> None:
        self.paths.list_folder(self._absolute(pid, a[0], b""))

    def execute(self, pid: int, path: bytes, depth: int = 0) -> None:
        self._memory.close()
        self.paths.look(pid, path, Look.CONTENT)
        real, status = self.paths.resolve(pid, path, follows=True)
        if not (status and stat.S_ISREG(status.st_mode)) or depth > _MAX_INTERPRETERS:
            return
        if not self.paths.sandbox and is_privileged(pid, real, status):  # a sandbox grants no rights anyway
            self._on_disturbed(pid, f"it calls {to_text(real)}, which changes its rights")
        for interpreter in interpreters_of(self.paths.on_host(real), stamp_of(status)):
            self.execute(pid, self._absolute(pid, _CWD, interpreter), depth + 1)

    def rename(self, pid: int, old: bytes, new: bytes, flags: int = 0) -> None:
        if flags & _RENAME_EXCHANGE:
            self.paths.rename(pid, new, old)
        elif flags:  # RENAME_NOREPLACE, which fails if the target exists
            self.paths.look(pid, new, Look.PRESENCE, follows=False)
            if self.paths.resolve(pid, new.rstrip(b"/"), follows=False)[1]:
                self.paths.look(pid, old, Look.PRESENCE, follows=False)
                return
        self.paths.rename(pid, old, new)

    def link(self, pid: int, old: bytes, new: bytes, flags: int = 0) -> None:
        self.paths.modify(pid, old, follows=bool(flags & _FOLLOW))  # its time changes, and its new name may be written
        self.paths.create(pid, new)

    def address(self, pid: int, address: int, size: int) -> bytes:
        return self._memory.read(pid, address, min(size & 0xFFFFFFFF, _MAX_ADDRESS))

    def send_messages(self, pid: int, a: Arguments, number: int) -> None:
        for index in range(min(number, _MAX_MESSAGES)):
            header = self._memory.read(pid, a[1] + index * _MMSGHDR_BYTES, 12)
            if name := int.from_bytes(header[:8], "little"):
                self.sockets.on_connect(pid, a[0], self.address(pid, name, int.from_bytes(header[8:], "little")))

    def seccomp(self, pid: int, a: Arguments) -> None:
        if a[1] & NEW_LISTENER:
            self._on_disturbed(pid, "it observes processes itself")
        self.uses_seccomp = True

    def signal_action(self, pid: int, a: Arguments) -> None:
        self.signal_handlers.on_action(pid, a[0], a[1], self._memory.read(pid, a[1], ACTION.size))

    def shared_object(self, _pid: int, a: Arguments) -> None:
        if a[0] & 0xFFFFFFFF:  # not IPC_PRIVATE
            self.paths.mark_uncacheable("it used System V or POSIX IPC, which other programs may share")


Handler = Callable[[CallDecoder, int, Arguments], object]


def _uncacheable_because(obstacle: str) -> Handler:
    return lambda d, pid, a: d.paths.mark_uncacheable(obstacle)


_CHANGES_VIEW = _uncacheable_because("it changed its mounts or its root")
HANDLERS: dict[str, Handler] = {  # the most frequent first, since a filter tries them in turn
    "rt_sigaction": CallDecoder.signal_action,
    "openat": lambda d, pid, a: d.open(pid, a[0], a[1], a[2]),
    "newfstatat": lambda d, pid, a: d.look(pid, a[0], a[1], Look.STATUS, a[3]),
    "statx": lambda d, pid, a: d.look(pid, a[0], a[1], Look.STATUS, a[2]),
    "readlink": lambda d, pid, a: d.look(pid, _CWD, a[0], Look.PRESENCE, _NOFOLLOW),
    "readlinkat": lambda d, pid, a: d.look(pid, a[0], a[1], Look.PRESENCE, _NOFOLLOW),
    "open": lambda d, pid, a: d.open(pid, _CWD, a[0], a[1]),
    "creat": lambda d, pid, a: d.open(pid, _CWD, a[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "openat2": CallDecoder.open_how,
    "stat": lambda d, pid, a: d.look(pid, _CWD, a[0], Look.STATUS),
    "lstat": lambda d, pid, a: d.look(pid, _CWD, a[0], Look.STATUS, _NOFOLLOW),
    **dict.fromkeys(
        ["access", "chdir", "chown", "statfs", "getxattr"], lambda d, pid, a: d.look(pid, _CWD, a[0], Look.PRESENCE)
    ),
    **dict.fromkeys(["lchown", "lgetxattr"], lambda d, pid, a: d.look(pid, _CWD, a[0], Look.PRESENCE, _NOFOLLOW)),
    **dict.fromkeys(["faccessat2", "utimensat"], lambda d, pid, a: d.look(pid, a[0], a[1], Look.PRESENCE, a[3])),
    "faccessat": lambda d, pid, a: d.look(pid, a[0], a[1], Look.PRESENCE),
    "fchownat": lambda d, pid, a: d.look(pid, a[0], a[1], Look.PRESENCE, a[4]),
    "inotify_add_watch": lambda d, pid, a: d.look(pid, _CWD, a[1], Look.PRESENCE),
    **dict.fromkeys(["getdents64", "getdents"], CallDecoder.list_folder),
    "execve": lambda d, pid, a: d.execute(pid, d.path(pid, _CWD, a[0])),
    "execveat": lambda d, pid, a: d.execute(pid, d.path(pid, a[0], a[1])),
    "mkdir": lambda d, pid, a: d.paths.create(pid, d.path(pid, _CWD, a[0]), is_folder=True),
    "mkdirat": lambda d, pid, a: d.paths.create(pid, d.path(pid, a[0], a[1]), is_folder=True),
    "mknod": lambda d, pid, a: d.paths.create(pid, d.path(pid, _CWD, a[0])),
    "mknodat": lambda d, pid, a: d.paths.create(pid, d.path(pid, a[0], a[1])),
    "symlink": lambda d, pid, a: d.paths.create(pid, d.path(pid, _CWD, a[1])),
    "symlinkat": lambda d, pid, a: d.paths.create(pid, d.path(pid, a[1], a[2])),
    "link": lambda d, pid, a: d.link(pid, d.path(pid, _CWD, a[0]), d.path(pid, _CWD, a[1])),
    "linkat": lambda d, pid, a: d.link(pid, d.path(pid, a[0], a[1]), d.path(pid, a[2], a[3]), a[4]),
    **dict.fromkeys(["unlink", "rmdir"], lambda d, pid, a: d.paths.remove(pid, d.path(pid, _CWD, a[0]))),
    "unlinkat": lambda d, pid, a: d.paths.remove(pid, d.path(pid, a[0], a[1])),
    "rename": lambda d, pid, a: d.rename(pid, d.path(pid, _CWD, a[0]), d.path(pid, _CWD, a[1])),
    "renameat": lambda d, pid, a: d.rename(pid, d.path(pid, a[0], a[1]), d.path(pid, a[2], a[3])),
    "renameat2": lambda d, pid, a: d.rename(pid, d.path(pid, a[0], a[1]), d.path(pid, a[2], a[3]), a[4] & 0xFF),
    **dict.fromkeys(["chmod", "truncate"], lambda d, pid, a: d.paths.modify(pid, d.path(pid, _CWD, a[0]))),
    **dict.fromkeys(["fchmodat", "fchmodat2"], lambda d, pid, a: d.paths.modify(pid, d.path(pid, a[0], a[1]))),
    "bind": lambda d, pid, a: d.sockets.on_bind(pid, a[0], d.address(pid, a[1], a[2])),
    "listen": lambda d, pid, a: d.sockets.on_listen(pid, a[0]),
    "connect": lambda d, pid, a: d.sockets.on_connect(pid, a[0], d.address(pid, a[1], a[2])),
    "sendto": lambda d, pid, a: d.sockets.on_connect(pid, a[0], d.address(pid, a[4], a[5])),
    "sendmsg": lambda d, pid, a: d.send_messages(pid, a, 1),
    "sendmmsg": lambda d, pid, a: d.send_messages(pid, a, a[2] & 0xFFFFFFFF),
    "io_uring_setup": _uncacheable_because("it used io_uring, whose reads cannot be seen"),
    "open_by_handle_at": _uncacheable_because("it opened a file by its handle"),
    **dict.fromkeys(["mount", "chroot", "pivot_root", "setns", "open_tree", "move_mount"], _CHANGES_VIEW),
    **dict.fromkeys(["shmget", "msgget", "semget", "mq_open"], CallDecoder.shared_object),
    "seccomp": CallDecoder.seccomp,
    **dict.fromkeys(["exit_group", "tgkill"], lambda d, pid, a: None),  # so that a missed call before it is noticed
}
"""For each system call, what notes it. The parameters are the decoder, the calling thread and the call's arguments."""
_HANDLERS_BY_CODE = {code_of(name): handler for name, handler in HANDLERS.items()}

_OPEN_FLAGS = _WRITES | os.O_PATH | os.O_NOFOLLOW
_PLAIN_LOOKUPS = {  # the path's argument, the flags' argument, the flags that matter, and what the call tells
    "openat": (1, 2, _OPEN_FLAGS, Look.CONTENT),
    "open": (0, 1, _OPEN_FLAGS, Look.CONTENT),
    "newfstatat": (1, 3, _NOFOLLOW, Look.STATUS),
    "statx": (1, 2, _NOFOLLOW, Look.STATUS),
    "stat": (0, 0, 0, Look.STATUS),
    "lstat": (0, 0, 0, Look.STATUS),
    "access": (0, 0, 0, Look.PRESENCE),
    "faccessat": (1, 0, 0, Look.PRESENCE),
    "readlink": (0, 0, 0, Look.PRESENCE),
    "readlinkat": (1, 0, 0, Look.PRESENCE),
}
_LOOKUPS = {
    code_of(name): (FIRST_ARGUMENT + path, FIRST_ARGUMENT + flags, mask)
    for name, (path, flags, mask, _) in _PLAIN_LOOKUPS.items()
}
_LOOKS = {code_of(name): look for name, (_, _, _, look) in _PLAIN_LOOKUPS.items()}
_OPENS = {code_of("openat"): 2, code_of("open"): 1}  # with the flags' argument
_NEVER_FOLLOW = {code_of(name) for name in ("lstat", "readlink", "readlinkat")}
