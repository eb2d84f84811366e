"""Files by hash in a state folder. Slots write them; the store reads them."""

import contextlib
import os
import re
import stat
import time

from covey.model.attempt import KeptFile
from covey.model.ids import to_text, unicode
from covey.runner.walking import pass_over, walk

_CHUNK = 1 << 20


def path_of(state: bytes, digest: str) -> bytes:
    return b"%s/files/%s/%s" % (state, digest[:2].encode(), digest[2:].encode())


def keep_folder(folder: bytes, state: bytes, notes: list[str]) -> list[KeptFile]:
    """Stores what is below the folder. Links are recorded and never followed."""
    kept: list[KeptFile] = []
    if os.path.islink(folder) or not os.path.isdir(folder):
        return kept
    _make_readable(folder, os.R_OK | os.X_OK)
    for each in walk([folder]):
        for entry in each.entries:
            source = each.path + entry.name
            path = source[len(folder) + 1 :]
            mode = os.lstat(source).st_mode
            if stat.S_ISDIR(mode):
                _make_readable(source, os.R_OK | os.X_OK)
                kept.append(KeptFile(path, mode))
            elif stat.S_ISLNK(mode):
                kept.append(KeptFile(path, mode, link=os.readlink(source)))
            elif stat.S_ISREG(mode):
                _make_readable(source, os.R_OK)
                kept.append(KeptFile(path, mode, *_store(source, state)))
            else:
                notes.append(unicode(f"did not keep {{out}}/{to_text(path)}, which is no plain file"))
    return kept


def _make_readable(path: bytes, rights: int) -> None:
    if not os.access(path, rights):
        os.chmod(path, os.stat(path).st_mode | rights << 6)  # the owner's bits


def _store(source: bytes, state: bytes) -> tuple[int, str]:
    """A copy, since the task may have linked a file that changes later."""
    with open(source, "rb") as reader, contextlib.closing(Partial(state)) as copy:
        while chunk := reader.read(_CHUNK):
            copy.write(chunk)
        copy.keep()
        return copy.size, copy.digest()


class Partial:
    """A file on its way in. It gets its name only when it is whole and on the disk."""

    def __init__(self, state: bytes) -> None:
        import hashlib

        os.makedirs(state + b"/files", exist_ok=True)
        self._state, self._hash, self.size = state, hashlib.sha256(), 0
        self._path = b"%s/files/partial-%s" % (state, os.urandom(8).hex().encode())
        self._file = open(self._path, "xb")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += self._file.write(data)

    def digest(self) -> str:
        return self._hash.hexdigest()

    def keep(self) -> None:
        self._file.flush()
        if not is_kept(self._state, self.digest(), self.size):
            target, fd = path_of(self._state, self.digest()), self._file.fileno()
            os.fchmod(fd, 0o444 & os.fstat(fd).st_mode)
            os.fsync(fd)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.rename(self._path, target)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)


def is_kept(state: bytes, digest: str, size: int) -> bool:
    try:
        return os.stat(path_of(state, digest)).st_size == size
    except OSError:
        return False


def restore(file: KeptFile, path: bytes, state: bytes) -> None:
    import shutil

    if stat.S_ISDIR(file.mode):
        os.mkdir(path)
    elif file.digest:
        shutil.copyfile(path_of(state, file.digest), path)
        os.chmod(path, stat.S_IMODE(file.mode) & 0o777)
        before = time.time() - 10  # so that any later write shows, however coarse the clock
        os.utime(path, (before, before))
    else:
        os.symlink(file.link, path)


def stored_files(state: str) -> dict[str, str]:
    """Paths by digest, with the partial files that a crash left, and nothing of the user's."""
    top = os.fsencode(os.path.join(state, "files", ""))
    paths = {}
    for folder in walk([top], on_error=pass_over):
        for entry in folder.entries:
            path = folder.path + entry.name
            within = path[len(top) :]
            if not entry.is_folder and re.fullmatch(b"[0-9a-f]{2}/[0-9a-f]{62}|partial-[0-9a-f]{16}", within):
                paths[within.replace(b"/", b"").decode()] = os.fsdecode(path)
    return paths
