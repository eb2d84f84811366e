"""What an isolated process sees of its host, and the command line by which bubblewrap sets that up."""

import enum
import errno
import functools
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

_SYSTEM = (
    *(b"/usr", b"/bin", b"/sbin", b"/lib", b"/lib32", b"/lib64", b"/libx32", b"/etc", b"/opt", b"/sys"),
    *(b"/nix/store", b"/gnu/store", b"/run/current-system", b"/var/cache/fontconfig"),
)
_TEMPORARY = (b"/tmp", b"/var/tmp")
_HARMLESS_DEVICES = (b"/dev/null", b"/dev/zero", b"/dev/random", b"/dev/urandom")
_PROBE_TIMEOUT = 30


class Mount(enum.Enum):
    """What stands at a path in a sandbox. The value is bubblewrap's option."""

    READ = b"--ro-bind-try"
    WRITE = b"--bind"
    DEVICE = b"--dev-bind-try"
    LINK = b"--symlink"  # the same one as on the host
    EMPTY = b"--tmpfs"
    NO_FILE = b"--dev-bind"  # /dev/null in its place
    OWN_DEVICES = b"--dev"
    OWN_PROCESSES = b"--proc"


_OF_THE_HOST = (Mount.READ, Mount.WRITE, Mount.DEVICE, Mount.LINK)


class Launch(Struct):
    """A call of bubblewrap. The caller passes it the descriptor `options`, and then closes that."""

    argv: list[bytes]
    environment: dict[bytes, bytes]
    options: int


class Sandbox:
    """The mounts and the network of an isolated process. Whatever it has of the host is at the host's own path."""

    def __init__(self, mounts: Mapping[bytes, Mount], has_network: bool, is_confined: bool) -> None:
        """A confined process must not learn of the host's other files, not even through covey."""
        self._mounts = dict(mounts)
        self._has_network = has_network
        self._is_confined = is_confined

    def add(self, path: bytes, mount: Mount) -> None:
        self._mounts[os.path.realpath(path)] = mount

    def add_writable(self, folder: bytes) -> None:
        self.add(folder, Mount.WRITE)

    def shows(self, path: bytes) -> bool:
        """Says whether a path without links means the same file as on the host."""
        return _mount_at(self._mounts, path) in _OF_THE_HOST

    def may_write(self, path: bytes) -> bool:
        return _mount_at(self._mounts, path) in (Mount.WRITE, Mount.DEVICE)

    def temporary_folders(self) -> list[bytes]:
        """Returns the folders whose files are in memory."""
        return [path for path, mount in self._mounts.items() if mount in (Mount.EMPTY, Mount.OWN_DEVICES)]

    def check(self, path: bytes, writes: bool = False) -> bytes:
        """Returns a path without its links, or raises OSError if covey must not open it on the process's behalf."""
        real = os.path.realpath(path)
        is_own = self.may_write(real) if writes else self.shows(real) and not real.startswith(b"/dev/")
        if self._is_confined and not (is_own or real in _HARMLESS_DEVICES):
            raise OSError(errno.EACCES, "it is outside the task's sandbox")
        return real

    def opener(self, path: str | bytes, flags: int) -> int:
        """Opens a file as `os.open` does, if `check` lets it."""
        if not self._is_confined:
            return os.open(path, flags, 0o666)
        writes = flags & os.O_ACCMODE != os.O_RDONLY
        fd = os.open(self.check(os.fsencode(path), writes), flags | os.O_NOFOLLOW, 0o666)
        try:
            self.check(os.readlink(b"/proc/self/fd/%d" % fd), writes)  # a folder may have become a link meanwhile
        except OSError:
            os.close(fd)
            raise
        return fd

    def launch(
        self, argv: Sequence[bytes], environment: Mapping[bytes, bytes], cwd: bytes, status_fd: int | None = None
    ) -> Launch:
        """Returns how to start a command here. Raises OSError.

        bubblewrap itself runs outside, so it gets none of the variables, of which LD_PRELOAD would run code there.
        """
        words = [b"--unshare-all", b"--cap-drop", b"ALL", b"--chdir", cwd]
        words += [b"--share-net"] if self._has_network else []
        words += [b"--json-status-fd", b"%d" % status_fd] if status_fd else []
        for path, mount in sorted(self._mounts.items()):
            words += [mount.value, *_source(path, mount), path]
        words += [b"--remount-ro", b"/"] if b"/" not in self._mounts else []
        for name, value in environment.items():
            is_gone = name == b"TMPDIR" and not self.may_write(os.path.realpath(value))
            words += [b"--setenv", name, b"/tmp" if is_gone else value]
        reader = _file_with(b"\0".join([*words, b""]))  # other accounts can read a command line
        marks = {name: value for name, value in environment.items() if name.startswith(b"COVEY_MARK_")}
        return Launch([_bubblewrap(), b"--args", b"%d" % reader, b"--", *argv], marks, reader)


def _mount_at(mounts: Mapping[bytes, Mount], path: bytes) -> Mount | None:
    while path:
        if mount := mounts.get(path):
            return mount
        path = path.rpartition(b"/")[0]
    return mounts.get(b"/")


def _source(path: bytes, mount: Mount) -> list[bytes]:
    if mount is Mount.LINK:
        return [os.readlink(path)]
    if mount is Mount.NO_FILE:
        return [b"/dev/null"]
    return [path] if mount in _OF_THE_HOST else []


def _file_with(data: bytes) -> int:
    import tempfile

    # A Python that was built for an old C library lacks memfd_create.
    make = getattr(os, "memfd_create", None)
    with open(make("options"), "w+b") if make else tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


@functools.cache
def _bubblewrap() -> bytes:
    if found := shutil.which("bwrap"):
        return os.fsencode(os.path.abspath(found))
    raise OSError(errno.ENOENT, "bubblewrap is not installed")


def visible_paths() -> list[bytes]:
    """Returns what this host's account shows to every sandbox, besides the system's folders."""
    return [path for path in os.fsencode(os.environ.get("COVEY_VISIBLE", "")).split(b":") if path.startswith(b"/")]


def _python_folders() -> list[bytes]:
    """Returns the folders of this Python and of covey, some of whose code runs within other runners."""
    covey = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [*map(os.fsencode, (sys.prefix, sys.base_prefix, covey))]


def _add_read_only(mounts: dict[bytes, Mount], paths: Iterable[bytes]) -> None:
    """Adds those of the paths that exist, and that the sandbox would lack."""
    for path in sorted(paths):
        real = os.path.realpath(path)
        place = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if not os.path.exists(path) or real == b"/":
            continue
        if os.path.islink(place) and _mount_at(mounts, place) not in _OF_THE_HOST:
            mounts[place] = Mount.LINK
        if _mount_at(mounts, real) not in _OF_THE_HOST:
            mounts.setdefault(real, Mount.DEVICE if real.startswith(b"/dev/") else Mount.READ)


def _own_mounts() -> dict[bytes, Mount]:
    temporary = [os.path.realpath(folder) for folder in _TEMPORARY if os.path.isdir(folder)]
    return {b"/proc": Mount.OWN_PROCESSES, b"/dev": Mount.OWN_DEVICES} | dict.fromkeys(temporary, Mount.EMPTY)


@functools.cache
def whole_host(needed: tuple[bytes, ...], has_network: bool) -> Mapping[bytes, Mount]:
    """Returns mounts that show all of the host to read, but for its temporary files other than the `needed` ones."""
    mounts = {b"/": Mount.READ} | _own_mounts()
    if not has_network and os.path.isdir(b"/run"):  # where daemons have their sockets
        mounts[b"/run"] = Mount.EMPTY
    programs = [folder for folder in os.environb.get(b"PATH", b"").split(b":") if folder.startswith(b"/")]
    prefixes = [os.path.dirname(folder) for folder in programs if folder.endswith(b"/bin")]
    _add_read_only(mounts, [*needed, *_SYSTEM, *_python_folders(), *programs, *prefixes, *visible_paths()])
    return mounts


@functools.cache
def system_alone(secrets: tuple[bytes, ...]) -> Mapping[bytes, Mount]:
    """Returns mounts that show only the system's programs and settings, without the `secrets` among those."""
    mounts = _own_mounts()
    _add_read_only(mounts, [*_SYSTEM, *_python_folders(), *visible_paths()])
    _add_read_only(mounts, [b"/etc/resolv.conf"])
    home = os.path.realpath(os.environb.get(b"HOME", b"/"))
    if home != b"/" and not home.startswith((b"/dev/", b"/proc/")) and home not in (*_SYSTEM, *visible_paths()):
        mounts[home] = Mount.EMPTY
    for path in sorted(map(os.path.realpath, secrets)):
        if _mount_at(mounts, path) in _OF_THE_HOST and os.path.exists(path):
            mounts[path] = Mount.EMPTY if os.path.isdir(path) else Mount.NO_FILE
    _add_read_only(mounts, [*_python_folders(), *visible_paths()])  # they may be within what has just been hidden
    return mounts


@functools.cache
def why_unavailable() -> str:
    """Tries a sandbox, and returns what keeps it from working here, with the fix; empty if it works."""
    if sys.platform != "linux":
        return "that needs Linux; use a Linux worker"
    import subprocess

    try:
        sandbox = Sandbox(system_alone(()), has_network=False, is_confined=True)
        launch = sandbox.launch([b"/bin/sh", b"-c", b"echo works"], {}, b"/", status_fd=2)
        with open(launch.options, "rb"):
            done = subprocess.run(
                launch.argv,
                env={},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                pass_fds=[launch.options],
                timeout=_PROBE_TIMEOUT,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{getattr(error, 'strerror', error)}; install bubblewrap 0.4 or later, from the system or conda-forge"
    if done.stdout == b"works\n":
        return ""
    lines = done.stderr.decode(errors="replace").splitlines()
    said = next((line for line in lines if not line.startswith("{")), "bubblewrap fails").rstrip(".")
    fix = "let this account make user namespaces: on Ubuntu by an AppArmor profile for bwrap, in Docker by --privileged"
    return f"{said}; {fix}"
