"""Shows a worker's copies of the coordinator's folders at their original paths, in a mount namespace of its own.

A build tree needs that, since its files hold absolute paths. Nothing outside the agent's processes sees the mounts.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

from covey.files.inputs import is_within
from covey.model.errors import RunError
from covey.model.text import to_text
from covey.system.fs import make_folder
from covey.system.helpers import discard_prefork, prefork

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_MOVE = 0x2000
_MS_REC = 0x4000
_MS_UNBINDABLE = 0x20000
_MS_PRIVATE = 0x40000
_MS_SLAVE = 0x80000
_MNT_DETACH = 2


def enter_namespace(folders: list[bytes], in_use: list[str]) -> None:
    """Gives this process, which must have one thread, mounts of its own. Raises RunError."""
    if sys.platform != "linux":
        raise _refusal(folders[0], "that needs Linux")
    for folder in folders:
        if hidden := [path for path in (*in_use, *sys.path) if is_within(os.fsencode(path), folder)]:
            raise _refusal(folder, f"that would hide {hidden[0]}, which covey needs")
        if os.path.realpath(folder) != folder:
            raise _refusal(folder, "a link is on the way to it")
    discard_prefork()
    user = os.geteuid()
    group = os.getegid()
    try:
        try:
            _call("unshare", _CLONE_NEWNS)
        except PermissionError:
            _call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            ):
                with open(f"/proc/self/{name}", "w") as file:
                    file.write(text)
        _mount(b"none", b"/", _MS_REC | _MS_SLAVE)
    except OSError as error:
        raise _refusal(folders[0], f"it allows no user namespace with mounts ({error.strerror})") from None


@contextlib.contextmanager
def mount_mirror(folders: list[bytes], scratch_prefix: bytes) -> Iterator[bytes]:
    """Yields a new folder, below which each of these paths is mounted at that path itself. Raises RunError."""
    mirror = make_folder(scratch_prefix, "mirror") + b"/files"
    with contextlib.ExitStack() as mounts:
        for folder in folders:
            try:
                os.makedirs(mirror + folder)
                if not os.path.isdir(folder):
                    _make_mount_point(folder, make_folder(scratch_prefix, "mount"), mounts)
                _mount(mirror + folder, folder, _MS_BIND)
            except OSError as error:
                raise _refusal(folder, f"mounting fails ({error.strerror})") from None
            mounts.callback(_call, "umount2", folder, _MNT_DETACH)
        prefork()
        yield mirror


def _make_mount_point(folder: bytes, stage: bytes, mounts: contextlib.ExitStack) -> None:
    """Makes a missing folder exist in this namespace alone.

    The empty folder `stage` gets the entries of the nearest existing ancestor and the rest of the path. It is then
    mounted over that ancestor.
    """
    ancestor = folder
    while not os.path.isdir(ancestor):
        ancestor = os.path.dirname(ancestor)
    if ancestor == b"/":  # which cannot be uncovered, so nothing may be left in the stage's own folder
        _mount(b"tmpfs", stage, 0, kind=b"tmpfs")
    else:
        _mount(stage, stage, _MS_BIND)
    try:
        _mount(b"none", stage, _MS_UNBINDABLE)  # or the entry that has the stage in it would bring a copy along
        with contextlib.suppress(PermissionError):  # it is another user's
            for entry in [entry for entry in os.scandir(ancestor) if entry.path != stage]:
                _bind_entry(entry, os.path.join(stage, entry.name))
        os.makedirs(os.path.join(stage, os.path.relpath(folder, ancestor)))
        _mount(b"none", stage, _MS_PRIVATE)
        os.chdir(stage)
        _mount(stage, ancestor, _MS_MOVE)
    except OSError:
        _call("umount2", stage, _MNT_DETACH)  # before the stage is removed with all that is in it
        raise
    if ancestor == b"/":
        os.chroot(".")
    else:
        mounts.callback(_call, "umount2", ancestor, _MNT_DETACH)
    os.chdir("/")


def _bind_entry(entry: "os.DirEntry[bytes]", place: bytes) -> None:
    """Makes a file, folder or link appear at `place` too."""
    with contextlib.suppress(FileNotFoundError, PermissionError):  # it has gone, or is not this user's to see
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), place)
            return
        if entry.is_dir():
            os.mkdir(place)
        else:
            open(place, "xb").close()
        _mount(entry.path, place, _MS_BIND | _MS_REC)


def _mount(source: bytes, target: bytes, flags: int, kind: bytes | None = None) -> None:
    _call("mount", source, target, kind, ctypes.c_ulong(flags), None)


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _refusal(folder: bytes, cause: str) -> RunError:
    advice = "build there with {work}, or give it the same folder on a shared filesystem"
    return RunError(f"the tests need {to_text(folder)} at that path, and {cause}; {advice}")
