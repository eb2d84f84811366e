"""Packs a {checkpoint} into one blob, in which it travels between a coordinator and a worker."""

import contextlib
import os
import stat
import tarfile
from typing import IO, cast

from covey.files.blobs import BlobWriter
from covey.model.attempt import FileEntry
from covey.system.walk import ignore_error, walk

_BUFFER = 1 << 20


def pack(folder: bytes, store: bytes) -> FileEntry:
    """Stores the folder as a blob. That equals no other, so whoever is done with it may remove it. Raises OSError."""
    unique = {"comment": os.urandom(16).hex()}
    top = os.fsdecode(folder)

    def with_relative_link(member: tarfile.TarInfo) -> tarfile.TarInfo:
        if member.issym() and (member.linkname + "/").startswith(top + "/"):  # the folder will be elsewhere
            member.linkname = os.path.relpath(member.linkname, os.path.dirname(os.path.join(top, member.name)))
        return member

    with contextlib.closing(BlobWriter(store)) as blob:
        with tarfile.open(mode="w|", fileobj=cast(IO[bytes], blob), bufsize=_BUFFER, pax_headers=unique) as archive:
            for name in sorted(os.listdir(top)):
                archive.add(os.path.join(top, name), name, filter=with_relative_link)
        blob.commit()
        return FileEntry(b"{checkpoint}", stat.S_IFREG, blob.size, blob.digest())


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
