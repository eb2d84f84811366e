"""Follows the paths that a task's processes name, and notes what they do to each file."""

import enum
import itertools
import os
import re
import stat
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.files.digests import DigestCache, seconds_until_settled, stamp_of
from covey.files.states import IGNORED_PATH, UNREADABLE, content_state, presence_state
from covey.model.text import to_text
from covey.observing.places import Places
from covey.observing.programs import SHELLS, argv_of, program_of
from covey.system.walk import LOCAL_FILES, NOT_THERE, FolderEntry

if TYPE_CHECKING:
    from covey.system.sandbox import Sandbox

_MAX_LINKS = 40
_CLOCK_TICK_NS = 10_000_000
_MAX_PATHS = 200_000
_SYSTEM = (b"/proc/", b"/sys/", b"/dev/")
_OF_THIS_PROCESS = (b"/proc/self", b"/proc/thread-self")
_HARMLESS = re.compile(
    rb"/dev/(?:null|zero|full|u?random|tty|ptmx|pts(?:/\d+)?|fd|std(?:in|out|err))"
    rb"|/proc/(?:\d+|self|thread-self|sys|net)(?:/.*)?"
    rb"|/proc/(?:cpuinfo|meminfo|stat|filesystems|mounts|cgroups|version|loadavg|uptime|vmstat|swaps|cmdline)"
    rb"|/sys/(?:devices(?:/system(?:/.*)?)?|fs(?:/(?:cgroup|selinux)(?:/.*)?)?|kernel(?:/mm(?:/.*)?)?)"
)
"""The kernel's files about the machine and the task itself. Like the clock, they do not count for the cache."""
_COMPILED = re.compile(rb"(.*)/__pycache__/([^/.]+)\.[^/]*\.pyc")
_DECIDING_PROGRAMS = re.compile(SHELLS + rb"|busybox|(?:python|pypy|perl|ruby|node|tclsh|lua)[\d.]*")
"""Shells and interpreters. If one checks a file before it writes it, a script may branch on that, unlike in cp."""
_BUILD_TOOLS = re.compile(rb"(?:.*-)?(?:g?make|ninja|cmake|cargo|rustc|rm|ar|ranlib|ld(?:\.\w+)?)(?:-[\d.]+)?")
"""The programs that come to the same result with or without their earlier products."""


class Look(enum.IntEnum):
    """How closely a task has looked at a file that it has not made."""

    NONE = 0
    PRESENCE = 1
    STATUS = 2  # which tells the size and the time, and so stands for the content
    CONTENT = 3


class Write(enum.IntEnum):
    """What a task has done to a file."""

    NONE = 0
    APPEND = 1
    MODIFY = 2
    REPLACE = 3  # it has made, emptied or removed it, so what it reads there afterwards is its own


class FileUse(Struct, gc=False):
    """The record of one resolved path: the state in which the task found it, and what the task has done to it."""

    path: bytes
    status: os.stat_result | None  # at its first read, or else `first_status`
    presence: bytes  # its state without its content
    first_status: os.stat_result | None  # when the task first named it
    content: bytes | None = None  # its state with its content, once that is known
    look: Look = Look.NONE
    write: Write = Write.NONE
    is_plain_output: bool = False  # whether its writer would have done the same whatever was there before
    is_decisive: bool = False  # whether a script has looked at it, or a program other than a build tool has read it
    entries: list[FolderEntry] | None = None  # of a listed folder
    listed_at: int = 0  # the folder's ctime at that listing, or 0 if it was too recent to rely on


class PathTracker:
    """Records the files that one observer's processes use. It hears of each system call before that is made."""

    def __init__(self, digests: DigestCache, places: Places, is_for_cache: bool) -> None:
        self._digests = digests
        self._checkout = places.workspace + places.checkout
        self._is_private = places.is_private
        self._is_copy = places.is_copy
        self._is_store_file = places.is_store_file
        self.is_for_cache = is_for_cache
        self.obstacle = ""
        self.uses: dict[bytes, FileUse] = {}
        self.unreported: dict[bytes, FileUse] = {}  # those whose latest look is in no read set yet
        self.written: dict[bytes, FileUse] = {}
        self.unstable: set[bytes] = set()  # those that somebody else has changed, and that have not been reported
        self._folders: dict[bytes, bytes] = {b"": b""}  # the real path of each that was on the way to a file
        self._seen: set[tuple[bytes, Look, bool]] = set()
        self._unreadable: set[bytes] = set()
        self._pid = 0  # of the current call
        self.sandbox: Sandbox | None = None

    def on_host(self, path: bytes) -> bytes:
        """Translates a resolved path of the calling process into one by which covey reaches the same file."""
        process = b"/proc/%d" % self._pid
        if not self._is_sandbox_only(path) or path == b"/" or (path + b"/").startswith(process + b"/"):
            return path
        return process + b"/root" + path

    def _is_sandbox_only(self, path: bytes) -> bool:
        """Says whether a path exists only in the sandbox. Such a file is the task's own, or the same in each run."""
        return self.sandbox is not None and not self.sandbox.shows(path)

    def mark_uncacheable(self, obstacle: str) -> None:
        """Keeps the result out of the cache. The first reason is the one that is reported."""
        self.obstacle = self.obstacle or obstacle

    def forget_lookups(self) -> None:
        """Has each path resolved again when it is next named, since it may lead elsewhere now."""
        self._folders = {b"": b""}
        self._seen.clear()

    def look(self, pid: int, path: bytes, look: Look, follows: bool = True) -> None:
        key = path, look, follows
        if key in self._seen:
            return
        if not path.startswith(_SYSTEM):  # where a path means another file for each process
            self._seen.add(key)
        self._note_look(*self.resolve(pid, path, follows), look)

    def look_deferred(self, lookups: list[tuple[bytes, Look, bool]], since: int) -> None:
        """Notes lookups that were made after the time `since`. A file that is newer than that counts as changed."""
        known = len(self.uses)
        for path, look, follows in lookups:
            self.look(0, path, look, follows)
        since -= _CLOCK_TICK_NS
        folders = set()
        for use in itertools.islice(reversed(self.uses.values()), len(self.uses) - known):
            if not use.status:
                folders.add(use.path.rpartition(b"/")[0])
            elif use.status.st_ctime_ns >= since and not stat.S_ISDIR(use.status.st_mode):
                self.mark_changed(use.path)
        for folder in folders:  # from which what is absent may just have been removed
            while not (status := self.status_of(folder or b"/")):
                folder = folder.rpartition(b"/")[0]
            if status.st_ctime_ns >= since:
                self.mark_changed(folder)

    def list_folder(self, path: bytes) -> None:
        if self._is_sandbox_only(path):
            return
        if path in (b"/proc", b"/sys", b"/dev"):
            self.mark_uncacheable(f"it listed {to_text(path)}")
            return
        status = self.status_of(path)
        use = self._note_look(path, status, Look.PRESENCE)
        if not (use and status) or (use.entries is not None and use.listed_at == status.st_ctime_ns):
            return
        use.listed_at = 0 if seconds_until_settled(status) else status.st_ctime_ns
        entries = LOCAL_FILES.entries(path)
        if use.entries is None:
            use.entries = entries
            self.unreported[path] = use
            return
        for name in {each.name for each in entries} ^ {each.name for each in use.entries}:
            if path + b"/" + name not in self.written and not IGNORED_PATH.search(path + b"/" + name):
                self.mark_changed(path)

    def open_to_write(self, pid: int, path: bytes, flags: int) -> None:
        is_exclusive = flags & os.O_EXCL and flags & os.O_CREAT
        real, status = self.resolve(pid, path, follows=not (is_exclusive or flags & os.O_NOFOLLOW))
        reads = flags & os.O_ACCMODE != os.O_WRONLY
        if status and not stat.S_ISREG(status.st_mode):
            self._note_look(real, status, Look.CONTENT)
        elif (status and is_exclusive) or not (status or flags & os.O_CREAT):  # it will fail
            self._note_look(real, status, Look.PRESENCE)
        elif flags & os.O_TRUNC or is_exclusive:
            if not flags & os.O_CREAT:
                self._note_look(real, status, Look.PRESENCE)
            self._note_write(real, status, Write.REPLACE)
        elif flags & os.O_APPEND and not reads:
            self._note_write(real, status, Write.APPEND)
        else:
            if status or reads or self._is_copy(real):  # as for `touch`, where the original may be there
                self._note_look(real, status, Look.CONTENT)
            self._note_write(real, status, Write.MODIFY if status else Write.REPLACE)

    def modify(self, pid: int, path: bytes, follows: bool = True) -> None:
        real, status = self.resolve(pid, path, follows)
        self._note_look(real, status, Look.CONTENT)
        if status:
            self._note_write(real, status, Write.MODIFY)

    def create(self, pid: int, path: bytes, is_folder: bool = False) -> None:
        """Notes a call such as mkdir or symlink, which fails if there is something."""
        real, status = self.resolve(pid, path.rstrip(b"/"), follows=False)
        is_checked = not is_folder or _is_plain_mkdir(pid)
        if status or is_checked:
            self._note_look(real, status, Look.PRESENCE)
        if not status and (use := self._note_write(real, status, Write.REPLACE)) and is_folder:
            use.is_plain_output = not is_checked
        self.forget_lookups()

    def remove(self, pid: int, path: bytes) -> None:
        real, status = self.resolve(pid, path.rstrip(b"/"), follows=False)
        if status and stat.S_ISDIR(status.st_mode):
            self.list_folder(real)  # it goes only if it is empty
        self._note_look(real, status, Look.PRESENCE)
        if status and (use := self._note_write(real, status, Write.REPLACE)):
            use.is_plain_output = False
        if status and not stat.S_ISREG(status.st_mode):
            self.forget_lookups()

    def rename(self, pid: int, old: bytes, new: bytes) -> None:
        source, status = self.resolve(pid, old.rstrip(b"/"), follows=False)
        target, replaced = self.resolve(pid, new.rstrip(b"/"), follows=False)
        self._move(source, status, target, replaced)
        if status and not stat.S_ISREG(status.st_mode):
            self.forget_lookups()

    def _move(
        self, source: bytes, status: os.stat_result | None, target: bytes, replaced: os.stat_result | None
    ) -> None:
        self._note_look(source, status, Look.CONTENT)
        if not status or self._is_sandbox_only(source):
            return
        if stat.S_ISDIR(status.st_mode):
            self.list_folder(source)
            for name in os.listdir(source):
                inner = source + b"/" + name
                self._move(inner, self.status_of(inner), target + b"/" + name, None)
        self._note_write(source, status, Write.REPLACE)
        self._note_write(target, replaced, Write.REPLACE)

    def resolve(self, pid: int, path: bytes, follows: bool) -> tuple[bytes, os.stat_result | None]:
        """Returns the path without links and its status, and notes each link on the way."""
        self._pid = pid
        for _ in range(_MAX_LINKS):
            folder, _, name = path.rpartition(b"/")
            real_folder = self._folders.get(folder)
            if real_folder is None:
                real_folder = self.resolve(pid, folder, follows=True)[0].rstrip(b"/")
                if not folder.startswith(_SYSTEM):
                    self._folders[folder] = real_folder
            if name == b"..":
                self._note_look(real_folder, self.status_of(real_folder or b"/"), Look.PRESENCE)
                path = os.path.dirname(real_folder) or b"/"
            else:
                path = real_folder + b"/" + name if name and name != b"." else real_folder or b"/"
            if path in _OF_THIS_PROCESS:
                path = b"/proc/%d" % pid
            status = self.status_of(path)
            if not (follows and status and stat.S_ISLNK(status.st_mode)):
                return path, status
            self._note_look(path, status, Look.PRESENCE)
            path = os.path.join(real_folder + b"/", os.readlink(self.on_host(path)))
        return path, None

    def content_of(self, use: FileUse) -> bytes:
        """Returns the state with its content that a file had when the task found it."""
        status = use.status
        if use.content is None:
            is_hashed = status and self.is_for_cache and stat.S_ISREG(status.st_mode)
            use.content = content_state(use.path, status, self._digests) if status and is_hashed else use.presence
        return use.content

    def check_unchanged(self, use: FileUse, status: os.stat_result | None) -> None:
        """Marks a file as changed if it is not as the task first found it. `status` is its present one."""
        before = use.status
        if before and status and stat.S_ISREG(before.st_mode) and use.look >= Look.STATUS:
            has_changed = stamp_of(before) != stamp_of(status)
        else:
            has_changed = (before and before.st_mode) != (status and status.st_mode)
        if has_changed:
            self.mark_changed(use.path)

    def mark_changed(self, path: bytes) -> None:
        self.unstable.add(path)
        self.mark_uncacheable(f"{self.label(path)} changed while it ran")

    def label(self, path: bytes) -> str:
        return to_text(path.removeprefix(self._checkout + b"/"))

    def status_of(self, path: bytes) -> os.stat_result | None:
        try:
            return os.lstat(self.on_host(path) if self.sandbox else path)
        except OSError as error:
            if error.errno not in NOT_THERE:
                self._unreadable.add(path)
            return None

    def _use_of(self, path: bytes, status: os.stat_result | None) -> FileUse | None:
        """Returns the record of a path, or None if the path does not count."""
        if use := self.uses.get(path):
            if not use.write:
                self.check_unchanged(use, status)
            return use
        if self._is_private(path) or IGNORED_PATH.search(path) or self._is_sandbox_only(path):
            return None
        if path.startswith(_SYSTEM) and (path.startswith(b"/proc/") or _HARMLESS.fullmatch(path)):
            return None
        if len(self.uses) >= _MAX_PATHS:
            self.mark_uncacheable(f"it used more than {_MAX_PATHS:,} paths")
            return None
        presence = presence_state(path, status, self._checkout) if path not in self._unreadable else UNREADABLE
        use = self.uses[path] = FileUse(path, status, presence, first_status=status)
        return use

    def _note_look(self, path: bytes, status: os.stat_result | None, look: Look) -> FileUse | None:
        if self._is_store_file(path) and (look is not Look.CONTENT or (status and stat.S_ISDIR(status.st_mode))):
            return None  # a search of the checkout has only passed through the store
        use = self._use_of(path, status)
        if status and path.startswith(_SYSTEM) and not path.startswith(b"/dev/shm"):
            if look is Look.CONTENT and not _HARMLESS.fullmatch(path) and not stat.S_ISDIR(status.st_mode):
                self.mark_uncacheable(f"it used {to_text(path)}")
            look = Look.PRESENCE
        if not use:
            if compiled := path.endswith(b".pyc") and _COMPILED.fullmatch(path):  # Python then reads no source
                source = b"%s/%s.py" % compiled.groups()
                self._note_look(*self.resolve(self._pid, source, follows=True), Look.STATUS)
            return None
        if use.write is Write.REPLACE and _is_same_file(use.first_status, status):  # the call must have failed
            look = max(look, use.look)
            use.look = Look.NONE
            use.write = Write.NONE
            self.written.pop(path, None)
        if look > use.look and use.write is not Write.REPLACE:
            use.look = look
            self.unreported[path] = use
            if self._pid and not use.is_decisive and (look is not Look.CONTENT or self._is_copy(path)):
                program = program_of(self._pid)
                is_read = look is Look.CONTENT and not _BUILD_TOOLS.fullmatch(program)
                use.is_decisive = bool(is_read or _DECIDING_PROGRAMS.fullmatch(program))
            if status and look >= Look.STATUS and use.content is None:
                self._on_first_read(use, status, look)
        return use

    def _on_first_read(self, use: FileUse, status: os.stat_result, look: Look) -> None:
        if use.write is Write.APPEND and use.status:
            self.mark_uncacheable(f"it read {self.label(use.path)}, and added to it")
        elif stat.S_ISFIFO(status.st_mode) and look is Look.CONTENT:
            self.mark_uncacheable(f"it opened the pipe {self.label(use.path)}")
        elif not use.write:
            use.status = status
            if seconds_until_settled(status):  # its times would not show a write
                self.content_of(use)

    def _note_write(self, path: bytes, status: os.stat_result | None, write: Write) -> FileUse | None:
        if self.sandbox and not self.sandbox.may_write(path):  # it will fail, so the file stays the host's
            self._note_look(path, status, Look.PRESENCE)
            return None
        use = self._use_of(path, status)
        if not use:
            return None
        if not status:
            folder = os.path.dirname(path)
            self._note_look(folder, self.status_of(folder), Look.PRESENCE)
        if use.look is Look.CONTENT or (use.look is Look.STATUS and write is not Write.REPLACE):
            self.content_of(use)
        if write is Write.REPLACE and use.look:
            use.is_plain_output = not (use.is_decisive or _DECIDING_PROGRAMS.fullmatch(program_of(self._pid)))
        use.write = max(use.write, write)
        self.written[path] = use
        return use


def _is_same_file(before: os.stat_result | None, now: os.stat_result | None) -> bool:
    """Says whether a plain file with some content is untouched."""
    return bool(before and now and now.st_size and stat.S_ISREG(now.st_mode) and stamp_of(before) == stamp_of(now))


def _is_plain_mkdir(pid: int) -> bool:
    """Says whether the process is mkdir without -p, which scripts use to learn whether a folder was there."""
    words = argv_of(pid)
    return os.path.basename(words[0]) == b"mkdir" and not any(re.match(rb"-\w*p|--p", word) for word in words)
