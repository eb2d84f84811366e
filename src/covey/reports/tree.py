"""Writes a run's outputs and kept files as a tree of folders, for `covey fetch` and `covey show --out`."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator, Sequence
from typing import IO

from covey.files.blobs import open_blob
from covey.judge.expect import digest_of
from covey.model.errors import InputError, RunError
from covey.model.ids import parse_task_id, root_id
from covey.model.result import Result, members_by_rank, origin_of, record_of
from covey.model.text import file_name, to_bytes, to_text
from covey.system.fs import copy_sparsely


def write_result(result: Result, top: bytes) -> bytes:
    """Writes one result below `top`, and returns its folder: TASK/AXIS=VALUE/..., or children/NAME below that."""
    root = root_id(result.id)
    name, values = parse_task_id(root)
    parts = [name, *(f"{axis}={value}" for axis, value in values.items())]
    if root != result.id:
        parts += ["children", result.id.removeprefix(f"{root}/")]
    folders = [*map(file_name, parts)]
    verdict = f"{result.id}\n{result.verdict}" + (f": {result.reason}\n" if result.reason else "\n")
    files = {"verdict": to_bytes(verdict), "stdout": result.stdout, "stderr": result.stderr, "diff": result.diff}
    for file, data in files.items():
        if data or (file != "diff" and result.attempts):
            _write_file(top, [*folders, file.encode()], io.BytesIO(data), 0o666)
    for rank, member in members_by_rank(result).items():
        for file, data in {"stdout": member.stdout, "stderr": member.stderr}.items():
            _write_file(top, [*folders, b"rank-%d" % rank, file.encode()], io.BytesIO(data), 0o666)
    write_out(result, top, [*folders, b"out"])
    return os.path.join(top, *folders)


def write_out(result: Result, top: bytes, below: Sequence[bytes] = ()) -> None:
    """Writes the files that the task kept in {out}. `below` is the path from `top` to their folder."""
    attempts = record_of(result).attempts
    download = origin_of(result).download
    state = origin_of(result).folder
    files = attempts[-1].files if attempts else []
    for file in files:
        parts = [*below, *file.path.split(b"/")]
        if stat.S_ISDIR(file.mode):
            with _parent_folder(top, [*parts, b""]):
                pass
        elif file.digest:
            with download(file.digest) if download else open_blob(to_bytes(state), file.digest) as source:
                _write_file(top, parts, source, file.mode & 0o777 | 0o400)
        else:
            with _parent_folder(top, parts) as folder:
                path = os.path.join(top, *parts)
                if not (os.path.islink(path) and os.readlink(path) == file.link):
                    os.symlink(file.link, parts[-1], dir_fd=folder)


@contextlib.contextmanager
def _parent_folder(top: bytes, parts: Sequence[bytes]) -> Iterator[int]:
    """Opens the folder of the last part, step by step and through no link."""
    path = to_text(os.path.join(top, *parts))
    if b".." in parts:
        raise RunError(f"the store names a file outside its folder: {path}")
    with contextlib.ExitStack() as opened:
        try:
            os.makedirs(top, exist_ok=True)
            folder = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
            opened.callback(os.close, folder)
            for part in parts[:-1]:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(part, dir_fd=folder)
                folder = os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                opened.callback(os.close, folder)
            yield folder
        except (FileExistsError, NotADirectoryError):
            problem = "a file or link is in the way, and is left as it is; name an empty folder"
            raise InputError(f"{path}: {problem}") from None
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}") from None


def _write_file(top: bytes, parts: Sequence[bytes], source: IO[bytes], mode: int) -> None:
    """Makes a file with the source's content. A file that is there already is fine if it is the same."""
    with _parent_folder(top, parts) as folder:
        try:
            fd = os.open(parts[-1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
        except FileExistsError:
            if stat.S_ISREG(os.stat(parts[-1], dir_fd=folder, follow_symlinks=False).st_mode):
                with open(os.open(parts[-1], os.O_RDONLY, dir_fd=folder), "rb") as there:
                    if digest_of(there) == digest_of(source):
                        return
            raise
        try:
            with open(fd, "wb") as target:
                copy_sparsely(source, target)
        except BaseException:  # a part must not pass for the whole, or be in the next try's way
            os.unlink(parts[-1], dir_fd=folder)
            raise
