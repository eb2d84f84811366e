"""Files by hash in a state folder. Slots write them; the store reads them."""

import contextlib
import os
import stat

from covey.model.attempt import KeptFile
from covey.model.ids import to_text, unicode

_CHUNK = 1 << 20


def path_of(state: bytes, digest: str) -> bytes:
    return b"%s/files/%s/%s" % (state, digest[:2].encode(), digest[2:].encode())


def keep_folder(folder: bytes, state: bytes, notes: list[str]) -> list[KeptFile]:
    """Stores what is below the folder. Links are recorded and never followed."""
    kept = []
    pending = [b""] if os.path.isdir(folder) and not os.path.islink(folder) else []
    for parent in pending:
        _make_readable(folder + b"/" + parent, stat.S_IRWXU)
        for entry in sorted(os.scandir(folder + b"/" + parent), key=lambda entry: entry.name):
            path, mode = parent + entry.name, entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISDIR(mode):
                kept.append(KeptFile(path, mode))
                pending.append(path + b"/")
            elif stat.S_ISLNK(mode):
                kept.append(KeptFile(path, mode, link=os.readlink(entry.path)))
            elif stat.S_ISREG(mode):
                _make_readable(entry.path, stat.S_IRUSR)
                kept.append(KeptFile(path, mode, *_store(entry.path, state)))
            else:
                notes.append(unicode(f"did not keep {{out}}/{to_text(path)}, which is no plain file"))
    return kept


def _make_readable(path: bytes, rights: int) -> None:
    mode = os.stat(path).st_mode
    if mode & rights != rights:
        os.chmod(path, mode | rights)


def _store(source: bytes, state: bytes) -> tuple[int, str]:
    """A copy, since the task may have linked a file that changes later."""
    import hashlib

    os.makedirs(state + b"/files", exist_ok=True)
    partial = b"%s/files/partial-%s" % (state, os.urandom(8).hex().encode())
    digest = hashlib.sha256()
    try:
        with open(source, "rb") as reader, open(partial, "xb") as writer:
            while chunk := reader.read(_CHUNK):
                digest.update(chunk)
                writer.write(chunk)
            writer.flush()
            target = path_of(state, digest.hexdigest())
            if not os.path.exists(target):
                os.fchmod(writer.fileno(), 0o444 & os.stat(partial).st_mode)
                os.fsync(writer.fileno())
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.rename(partial, target)
            return writer.tell(), digest.hexdigest()
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
