"""Packs a {checkpoint} into one blob, in which it travels between a coordinator and a worker."""

import contextlib
import os
import stat
import tarfile
from typing import IO, cast

from covey.files.blobs import BlobWriter
from covey.model.attempt import FileEntry
from covey.system.walk import ignore_error, raise_error, walk

_BUFFER = 1 << 20


def pack(folder: bytes, store: bytes) -> FileEntry:
    """Stores the folder as a blob. That equals no other, so whoever is done with it may remove it. Raises OSError."""
    unique = {"comment": os.urandom(16).hex()}
    top = os.fsdecode(folder)
    with contextlib.closing(BlobWriter(store)) as blob:
        with tarfile.open(mode="w|", fileobj=cast(IO[bytes], blob), bufsize=_BUFFER, pax_headers=unique) as archive:
            for parent, folders, files, fd in os.fwalk(top, onerror=raise_error):
                for name in sorted([*folders, *files]):
                    _add(archive, top, os.path.join(parent, name), fd)
        blob.commit()
        return FileEntry(b"{checkpoint}", stat.S_IFREG, blob.size, blob.digest())


def _add(archive: tarfile.TarFile, top: str, path: str, parent_fd: int) -> None:
    """Adds one entry. It goes by descriptors, since a running task may put a link in a file's or a folder's place."""
    name = os.path.basename(path)
    status = os.lstat(name, dir_fd=parent_fd)
    member = tarfile.TarInfo(os.path.relpath(path, top))
    member.mode = stat.S_IMODE(status.st_mode)
    member.mtime = status.st_mtime
    if stat.S_ISREG(status.st_mode):
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent_fd), "rb") as file:
            archive.addfile(archive.gettarinfo(arcname=member.name, fileobj=file), file)
    elif stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
        archive.addfile(member)
    elif stat.S_ISLNK(status.st_mode):
        member.type = tarfile.SYMTYPE
        member.linkname = os.readlink(name, dir_fd=parent_fd)
        if (member.linkname + "/").startswith(top + "/"):  # the folder will be elsewhere
            member.linkname = os.path.relpath(member.linkname, os.path.dirname(path))
        archive.addfile(member)


def unpack(path: bytes, folder: bytes) -> None:
    """Fills an empty folder from a file that `pack` has made. Raises OSError."""
    try:
        with tarfile.open(os.fsdecode(path), "r:") as archive:
            archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # Python has it from 3.11.4 on
            archive.extractall(os.fsdecode(folder))
    except tarfile.TarError as error:
        raise OSError(0, str(error)) from None


def stamps_of(folder: bytes) -> dict[bytes, tuple[int, int, int]]:
    """Returns what differs after any change within the folder."""
    stamps = {}
    for each in walk([folder], on_error=ignore_error):
        for entry in each.entries:
            with contextlib.suppress(OSError):
                status = os.lstat(each.path + entry.name)
                stamps[each.path + entry.name] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps
